"""Outside `jit`, large calls compile, and frequent ones are replayed with the bits of their first call."""

import functools

import jax
import numpy as np
import pytest
from table import families

import murni
import murni.numpy as mnp
from murni import random
from murni.core import settings
from murni.core.array import as_array
from murni.core.tracing import EagerTrace
from murni.transforms.jit import fast_eager as policy
from murni.transforms.jit.fast_eager import FREQUENT, LARGE, fast_eager

SPECIAL = np.array([[0.0, -0.0, 1e-41, -1e-41, 2e-41, 3.5], [np.inf, -np.inf, np.nan, -2.0, 3e38, 1.0]], np.float32)


def resolve(case):
    return functools.reduce(getattr, case.name.split("."), murni)


def is_replayed(function):
    return getattr(function, "__code__", None) is fast_eager(abs).__code__


def bits(value):
    return [(x.type, x.buffer.tobytes()) for x in murni.tree.leaves(value)]


@pytest.fixture
def recording_at_once(monkeypatch):
    monkeypatch.setattr(policy, "FREQUENT", 0)


@pytest.mark.parametrize(
    "case",
    {case.name: case for cases in families().values() for case in cases if is_replayed(resolve(case))}.values(),
    ids=lambda case: case.name,
)
def test_a_replay_on_other_data_has_the_bits_of_a_first_call(case, monkeypatch):
    def call(function, change):
        args, kwargs = jax.tree.map(
            lambda x: as_array(change(x)) if isinstance(x, np.ndarray) else x, (case.args, case.kwargs)
        )
        return case.via(function, murni, *args, **kwargs) if case.via else function(*args, **kwargs)

    plain = resolve(case).__wrapped__
    function = fast_eager(plain)
    with settings.using(strict=False):
        expected = bits(call(plain, np.copy))
        monkeypatch.setattr(policy, "FREQUENT", 0)
        call(function, lambda x: np.flip(x).copy())
        assert bits(call(function, np.copy)) == expected


@pytest.mark.parametrize("dtype", [mnp.float32, mnp.bfloat16])
@pytest.mark.parametrize("function", [mnp.sort, mnp.argsort, mnp.argmax, mnp.tril, mnp.spacing, mnp.nan_to_num])
def test_special_values_survive_a_replay_which_binds_no_primitive(function, dtype, monkeypatch):
    x, replayed = mnp.asarray(SPECIAL, dtype), fast_eager(function.__wrapped__)
    expected = bits(function.__wrapped__(x))
    monkeypatch.setattr(policy, "FREQUENT", 0)
    replayed(x)
    monkeypatch.setattr(EagerTrace, "process", None)
    assert bits(replayed(x)) == expected


def test_equal_numbers_of_other_types_or_signs_are_other_signatures(recording_at_once):
    x = mnp.arange(3)
    assert [mnp.remainder(x, y).dtype for y in (1, 1, 1.0)] == [np.int32, np.int32, np.float32]
    assert [bool(mnp.signbit(mnp.copysign(x, y))[1]) for y in (0.0, 0.0, -0.0)] == [False, False, True]


def test_an_array_that_serves_as_an_axis_is_read_at_every_call(recording_at_once):
    x = mnp.ones((2, 3))
    assert [mnp.mean(x, mnp.asarray(axis)).shape for axis in (0, 0, 1)] == [(3,), (3,), (2,)]


def test_indices_are_still_checked(recording_at_once):
    x = mnp.arange(3)
    assert [int(mnp.take(x, mnp.asarray(i))) for i in (0, 1, 2)] == [0, 1, 2]
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        mnp.take(x, mnp.asarray(3))


def test_only_large_untransformed_work_is_traced():
    seen = []
    function = fast_eager(lambda x, shape=(): seen.append(repr(x).startswith("Traced")) or x, jit_from=LARGE)
    function(mnp.ones(3))
    function(mnp.ones(LARGE))
    function(mnp.ones(3), shape=(LARGE,))
    murni.jvp(function, [mnp.ones(LARGE)], [mnp.ones(LARGE)])
    assert seen == [False, True, True, False]


@pytest.mark.parametrize("size", [3, 5000])
def test_a_frequent_draw_is_recorded_once_and_keeps_its_bits(size):
    seen, key = [], random.key(0)
    function = fast_eager(
        lambda key: seen.append(repr(key).startswith("Traced")) or random.normal(key, (size,)), jit_from=LARGE
    )
    assert len({function(key).buffer.tobytes() for _ in range(FREQUENT + 5)}) == 1
    assert seen == [False] * FREQUENT + [True]
