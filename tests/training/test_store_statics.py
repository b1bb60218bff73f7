"""Checkpoints keep what is static in a tree: numbers, strings, tuples and the names of functions."""

import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import logging
import pathlib
import types
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import murni
import murni.numpy as jnp
from murni import nn, optim, random, store, tree
from murni.store import CheckpointError

FIXTURE = pathlib.Path(__file__).with_name("version3.safetensors")
KEY = random.key(0)
Mode = enum.Enum("Mode", "sum mean")
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Config:
    width: Any
    activation: Any = jnp.tanh


class Scaler:
    def __init__(self, mean):
        self.mean, self.log, self.itself = mean, logging.getLogger("scaler"), self

    def __repr__(self):
        return f"Scaler({self.mean!r})"


class Holder(nn.Module):
    value: Any
    weight: Any = dataclasses.field(default_factory=lambda: jnp.ones(2))


PAIRS = [
    (37.5, 0.0), (float("nan"), 1.0), (-float("inf"), float("inf")), (1 << 70, 3), (2j, 1j), (True, False),
    (None, 1), (1, None), ("é\n", "e"), (b"\0", b""), (np.float32(0.1), np.float32(0.2)), (np.int64(3), 4),
    (("cat", "dog"), ("dog", "cat")), ((np.str_("a"),), ()), ([1, [2.5, None]], []), ({"a": 0, 2: (1,)}, {"a": 1}),
    ({1, 2}, {1}), (frozenset("a"), frozenset()), (slice(1, None), slice(2)), (range(3), range(4)),
    (Mode.mean, Mode.sum), ((Mode.mean, Mode.sum), (Mode.sum,)), (np.dtype(jnp.bfloat16), jnp.float32),
    (pathlib.Path("a/b"), pathlib.Path()), (fractions.Fraction(1, 3), 0.5), (datetime.date(2020, 2, 1), None),
    (Point(1, 2), Point(2, 1)), (Config(8), Config(16)), (types.SimpleNamespace(a=1), types.SimpleNamespace(a=2)),
    (Scaler(np.array([[1.5, np.nan]])), Scaler(None)), (Config(jnp.arange(2)), Config(0)),
    (functools.partial(nn.leaky_relu, negative_slope=0.2), functools.partial(nn.leaky_relu, negative_slope=0.1)),
]  # fmt: skip


def everything(side):
    """The tree that the fixture holds, for side 0."""
    layers = [
        nn.MultiheadAttention(1 + side, 4, key=KEY, rotary=True, causal=not side),
        nn.Conv1d(1, 1, 2, key=KEY),
        nn.ConvTranspose1d(1, 1, 2, key=KEY),
        nn.MLP(1, 1, 1, 1, key=KEY),
        nn.Stack([nn.LayerNorm(1, eps=0.5)]),
        *(
            nn.RMSNorm(1),
            nn.GroupNorm(1, 1),
            nn.BatchNorm(1, "batch"),
            nn.Embedding(1, 1, key=KEY),
            nn.Dropout(side / 2),
        ),
        *(nn.GRUCell(1, 1, key=KEY), nn.LSTMCell(1, 1, key=KEY), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1), nn.gelu),
    ]
    return {"values": [Holder(pair[side]) for pair in PAIRS], "layers": nn.Sequential(layers)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(("saved", "other"), PAIRS)
def test_a_value_that_differs_is_refused_until_a_side_is_named(path, saved, other):
    store.save(path, {"model": Holder([Holder(saved, jnp.arange(2.0))])})
    like = {"model": Holder([Holder(other)])}
    with pytest.raises(CheckpointError, match=r"'model.value.0.value' is .* in the file, but .* in the tree.*static="):
        store.load(path, like)
    for side, expected in (("file", saved), ("like", other)):
        (found,) = store.load(path, like, static=side)["model"].value
        assert repr(found.value) == repr(expected) and found.weight.tolist() == [0, 1]
    assert store.load(path, {"model": Holder([Holder(saved)])})["model"].value[0].value is saved


def test_version_3_files_stay_readable():
    assert_array_equal(store.load(FIXTURE, everything(0))["values"][0].weight, [1, 1])
    found, expected = store.load(FIXTURE, everything(1), static="file"), everything(0)
    assert [repr(x.value) for x in found["values"]] == [repr(x.value) for x in expected["values"]]
    assert tree.structure(found["layers"]) == tree.structure(expected["layers"])


def test_the_saved_heads_give_the_saved_function_and_training_goes_on(path):
    def run(heads, seed):
        model = nn.Stack([nn.MultiheadAttention(heads, 16, key=key) for key in random.split(random.key(seed))])
        return model, optim.adam(0.1).init(model)

    store.save(path, saved := run(4, 0))
    with pytest.raises(CheckpointError, match=r"(?s)'0.layers.num_heads' is 4 in the file, but 8 in the tree.*run\(8"):
        store.load(path, run(8, 1))
    found, x = store.load(path, murni.eval_shape(lambda: run(8, 1)), static="file"), random.normal(KEY, (3, 16))
    assert tree.structure(found) == tree.structure(saved)
    assert_array_equal(found[0](x), saved[0](x))
    assert safetensors.numpy.load_file(path).keys() == store.load(path).keys()


def test_equal_values_of_other_types_are_no_difference(path):
    store.save(path, Holder((1, 0.5, (2, 3), np.float32, {1}, lambda x: x, murni.make_mesh([1], ["a"]))))
    value = [1.0, np.float32(0.5), [2, 3], jnp.float32, frozenset({1}), lambda y: y, murni.make_mesh([2], ["a"])]
    assert store.load(path, Holder(value)).value is value


def test_how_a_model_is_run_comes_from_like(path):
    def make(remat):
        return nn.Sequential([nn.Stack([nn.BatchNorm(2, "batch")], remat), nn.Dropout()])

    store.save(path, nn.inference_mode(nn.init_state(make(True))[0]))
    for side in (None, "file"):
        assert tree.structure(store.load(path, nn.freeze(make(False)), static=side)) == tree.structure(
            nn.freeze(make(False))
        )


LINEAR = nn.Linear(2, 2, key=KEY)


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        ([LINEAR, nn.relu], [LINEAR, nn.gelu], "'value.1' is relu in the file, but gelu in the tree"),
        ([LINEAR, nn.relu], [LINEAR], "'value.1' is relu in the file, but not in the tree"),
        ([LINEAR], [LINEAR, nn.relu], "'value.1' is relu in the tree, but not in the file"),
        ([LINEAR], [LINEAR, nn.Dropout()], "'value.1.p' is 0.5 in the tree, but not in the file"),
        (nn.MaxPool1d(2), nn.AvgPool1d(2), "is MaxPool in the file, but AvgPool in the tree"),
        (None, nn.Dropout(), "'value' is None in the file, but not in the tree"),
        (Mode.sum, None, r"'value' is Mode.sum \(1\) in the file, but None"),
        (Scaler(np.zeros(70_000)), Scaler(np.ones(70_000)), "'value' is .* in the file"),
    ],
)
def test_other_code_is_refused_and_cannot_come_from_the_file(path, saved, like, message):
    store.save(path, Holder(saved))
    for side in (None, "file"):
        with pytest.raises(CheckpointError, match=message):
            store.load(path, Holder(like), static=side)
    assert repr(store.load(path, Holder(like), static="like").value) == repr(Holder(like).value)


def test_a_long_value_is_shown_where_it_differs(path):
    store.save(path, Holder(tuple(range(1000))))
    with pytest.raises(CheckpointError, match=r"is \.\.\..{0,40}499, 500, 501.{0,40} in the file.*499, -1, 501"):
        store.load(path, Holder((*range(500), -1, *range(501, 1000))))


def test_a_class_may_gain_a_field_but_not_lose_one_in_silence(path):
    class Wider(Holder):
        scale: float = 2.0

    store.save(path, Holder(1))
    assert store.load(path, Wider(1)).scale == 2
    assert store.load(path, {"weight": jnp.zeros(2)})["weight"].tolist() == [1, 1]
    store.save(path, Wider(1, scale=3.0))
    with pytest.raises(CheckpointError, match=r"'scale' is 3.0 in the file, but not in the tree"):
        store.load(path, Holder(1))


def test_static_parts_of_other_nodes_are_kept(path):
    @murni.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Record:
        x: Any
        unit: str = dataclasses.field(metadata={"static": True})

    class Scaled:
        def __init__(self, x, scale):
            self.x, self.scale = x, scale

    murni.tree_util.register_pytree_node(Scaled, lambda s: ([s.x], s.scale), lambda scale, xs: Scaled(*xs, scale))
    store.save(path, Record(Scaled(Holder({"w": jnp.ones(1), "k": 1}), 10.0), "km"))
    like = Record(Scaled(Holder({"w": jnp.ones(1), "k": 2}), 1.0), "m")
    assert [*store.load_partial(path, like)[1].mismatched] == ["unit", "x.__static__", "x.0.value.k"]
    found = store.load(path, like, static="file")
    assert (found.unit, found.x.scale, found.x.x.value["k"]) == ("km", 10, 1)


def test_a_dtype_or_a_function_among_the_leaves_is_kept(path):
    store.save(path, {"dtype": jnp.bfloat16, "f": nn.relu})
    assert store.load(path, {"dtype": jnp.float32, "f": nn.relu}, static="file")["dtype"] == jnp.bfloat16
    with pytest.raises(CheckpointError, match="'f' is relu in the file, but tanh"):
        store.load(path, {"dtype": jnp.bfloat16, "f": jnp.tanh})


def test_values_follow_the_renamed_leaves_beside_them(path):
    store.save(path, {"old": Holder(nn.Dropout(0.25)), "other": Holder(7)})
    rename = {"old.weight": "weight", "other.weight": None}.__getitem__
    with pytest.raises(CheckpointError, match=r"tree: 'value.p' is 0.25 in the file, but 0.5 in the tree\. "):
        store.load(path, Holder(nn.Dropout()), rename=rename)
    assert store.load(path, Holder(nn.Dropout()), rename=rename, static="file").value.p == 0.25


def test_a_partial_load_reports_values_and_leaves_a_new_head_alone(path):
    store.save(path, {"body": Holder(37.5), "head": LINEAR, "unused": nn.LayerNorm(2)})
    like = {"body": Holder(0.0), "head": nn.Linear(2, 5, key=KEY), "new": nn.MLP(2, 2, 2, 1, key=KEY)}
    found, report = store.load_partial(path, like)
    assert found["body"].value == 0 and [*report.mismatched] == ["head.weight", "head.bias", "body.value"]
    found, report = store.load_partial(path, like, static="file")
    assert (found["body"].value, found["head"].out_features, len(report.mismatched)) == (37.5, 5, 2)
    with pytest.raises(ValueError, match='"file" or "like"'):
        store.load(path, like, static=True)


def test_every_altered_byte_is_noticed(path):
    store.save(path, Holder(4))
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        with pytest.raises(CheckpointError):
            store.load(path, Holder(4), static="file")
