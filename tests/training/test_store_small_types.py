"""Checkpoints of floats of at most 8 bits and integers of at most 4."""

import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch

import murni.numpy as jnp
from murni import store
from murni.core import dtypes

FIXTURE = pathlib.Path(__file__).with_name("version4.safetensors")
NAMED = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def every_value():
    """The tree that the fixture holds."""
    codes = {dtype.name: np.arange(2 ** dtypes.bits(dtype), dtype=np.uint8).view(dtype) for dtype in dtypes.SMALL}
    return {"numpy": codes["int4"], **{name: jnp.asarray(data) for name, data in codes.items()}}


def test_every_value_is_kept_and_version_4_files_stay_readable(tmp_path):
    expected = every_value()
    store.save(tmp_path / "new", expected)
    for found in (store.load(tmp_path / "new", expected), store.load(FIXTURE, expected), store.load(FIXTURE)):
        for name, leaf in expected.items():
            assert (type(found[name]), found[name].dtype) == (type(leaf), leaf.dtype)
            assert found[name].tobytes() == leaf.tobytes()


def test_safetensors_reads_and_writes_the_types_that_it_names(tmp_path):
    ours = every_value()
    theirs = safetensors.torch.load_file(FIXTURE)
    safetensors.torch.save_file({name: theirs[name] for name in NAMED}, tmp_path / "plain")
    loaded = store.load(tmp_path / "plain")
    for name in NAMED:
        assert theirs[name].dtype == getattr(torch, name) and loaded[name].dtype == name
        assert theirs[name].view(torch.uint8).numpy().tobytes() == ours[name].tobytes() == loaded[name].tobytes()


@pytest.mark.parametrize(
    ("source", "target", "too_large"),
    [("float32", "float4_e2m1fn", 100), ("float8_e5m2", "float8_e4m3fn", 1024), ("uint4", "int4", 9)],
)
def test_casting_refuses_what_does_not_fit(tmp_path, source, target, too_large):
    store.save(tmp_path / "fits", jnp.array([1, 3]).astype(source))
    assert store.load(tmp_path / "fits", jnp.zeros(2, target), cast=True).tolist() == [1, 3]
    store.save(tmp_path / "large", jnp.array([1, too_large]).astype(source))
    with pytest.raises(store.CheckpointError):
        store.load(tmp_path / "large", jnp.zeros(2, target), cast=True)
