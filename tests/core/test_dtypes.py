"""Promotion, the switches, and Arrays as Python objects."""

import concurrent.futures
import copy
import itertools
import pickle

import jax
import numpy as np
import pytest

import murni
from murni import config, dtypes
from murni import numpy as jnp
from murni.core.dtypes import KINDS, SMALL

NUMERIC = [dtype for dtype, kind in KINDS.items() if kind != "k" and dtype not in SMALL]
SCALARS = [True, 1, 1.0, 1j]


@pytest.mark.parametrize("x64", [False, True])
def test_the_promotion_table_is_that_of_jax(x64):
    operands = [dtype for dtype in NUMERIC if x64 or dtypes.canonicalize_dtype(dtype) == dtype] + SCALARS
    with config.enable_x64(x64), jax.enable_x64(x64):
        for group in [*itertools.product(operands, repeat=2), *itertools.combinations(operands, 3)]:
            ours, theirs = (m.dtypes.result_type(*group, return_weak_type_flag=True) for m in (murni, jax))
            assert ours == theirs, group


def test_an_explicit_64_bit_dtype_promotes_as_jax_does_with_x64():
    for wide, other in itertools.product([np.int64, np.float64, np.complex128], NUMERIC):
        with jax.enable_x64():
            expected = jax.dtypes.result_type(wide, other)
        assert dtypes.result_type(wide, other) == expected


def test_categories_match_jax():
    categories = [np.generic, np.number, np.inexact, np.floating, np.complexfloating, np.integer, np.unsignedinteger]
    for dtype, category in itertools.product(NUMERIC, [*categories, np.float32, dtypes.bfloat16]):
        assert dtypes.issubdtype(dtype, category) == jax.dtypes.issubdtype(dtype, category), (dtype, category)
    key = murni.random.key(0).dtype
    assert [dtypes.issubdtype(key, c) for c in (dtypes.prng_key, dtypes.extended, np.number)] == [True, True, False]
    assert [dtypes.scalar_type_of(x) for x in (np.uint8(1), jnp.ones(1, dtypes.bfloat16), True)] == [int, float, bool]


def test_a_block_sets_a_switch_for_its_own_thread_only():
    with config.enable_x64(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert jnp.ones(1).dtype == np.float64
        assert pool.submit(config.read, "x64").result() is False
    assert jnp.ones(1).dtype == np.float32


def test_update_sets_a_switch_for_the_process():
    config.update("strict", False)
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: jnp.arange(3)[jnp.int32(7)]).result() == 2
    finally:
        config.update("strict", True)
    with pytest.raises(ValueError, match="no switch"):
        config.update("x46", True)
    with pytest.raises(TypeError, match="True or False"):
        config.update("x64", "false")


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_arrays_copy_and_pickle_with_their_types(clone):
    for x in (jnp.asarray(1.5), jnp.arange(3, dtype=np.int64), jnp.ones((2, 2), dtypes.bfloat16).T):
        assert (clone(x).type, clone(x).tolist()) == (x.type, x.tolist())


def test_data_goes_in_as_a_copy_and_comes_out_read_only():
    data = np.ones(3)
    placed = murni.device_put({"x": data, "name": "text"}, murni.devices()[0])
    data[:] = 0
    fetched = murni.device_get(murni.block_until_ready(placed))
    assert (fetched["x"].tolist(), fetched["x"].dtype, fetched["name"]) == ([1, 1, 1], np.float32, "text")
    assert not fetched["x"].flags.writeable
    with pytest.raises(RuntimeError, match="gpu"):
        murni.devices("gpu")
