"""Arrays as Python objects: conversion, sharing of memory, operators and the array API standard."""

import copy
import io
import pickle
import types

import jax
import numpy as np
import pytest

import murni
import murni.numpy as mnp


def test_every_name_of_jax_numpy_exists():
    names = {name for name in dir(jax.numpy) if not name.startswith("_")}
    assert names - set(mnp.__all__) == set()


@pytest.mark.parametrize(
    "hand_over",
    [
        mnp.array,
        mnp.asarray,
        mnp.from_dlpack,
        mnp.positive,
        mnp.ravel,
        lambda data: mnp.astype(data, "float32"),
        lambda data: mnp.frombuffer(data, "float32"),
        lambda data: mnp.asarray(memoryview(data)),
        lambda data: mnp.zeros(3).at[:].set(data),
        lambda data: mnp.full(3, data),
        murni.jit(lambda x: x),
    ],
)
def test_changing_numpy_data_never_changes_an_array(hand_over):
    data = np.float32([1, 2, 3])
    x = hand_over(data)
    data[:] = 0
    assert x.tolist() == [1, 2, 3]


def test_an_index_that_changes_after_tracing_is_seen():
    index = np.int32([2, 0])
    pick = murni.jit(lambda x: x[index])
    assert pick(mnp.arange(3)).tolist() == [2, 0]
    index[:] = 1
    assert pick(mnp.arange(3)).tolist() == [1, 1]


def test_exports_share_memory_and_are_read_only():
    x = mnp.arange(4.0) + 1
    for exported in (np.asarray(x), np.from_dlpack(x, copy=False)):
        assert exported.ctypes.data == x.unsafe_buffer_pointer()
        assert not exported.flags.writeable
    assert mnp.from_dlpack(jax.numpy.arange(3)).tolist() == jax.numpy.from_dlpack(mnp.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="without a copy"):
        mnp.asarray(np.ones(2), copy=False)


def test_bfloat16_passes_through_dlpack():
    values = [1.5, -3.0, 2.0**100]
    theirs, ours = jax.numpy.array(values, "bfloat16"), mnp.array(values, mnp.bfloat16)
    versioned = types.SimpleNamespace(__dlpack__=lambda **_: ours.__dlpack__(max_version=(1, 0)))
    for passed in (mnp.from_dlpack(theirs), jax.numpy.from_dlpack(ours), mnp.from_dlpack(versioned)):
        assert (passed.dtype, passed.tolist()) == (ours.dtype, values)
    assert mnp.from_dlpack(np.ones(2, np.uint16)).dtype == np.uint16


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), mnp.copy])
def test_a_copy_keeps_its_type_and_outlives_the_original(duplicate):
    for x in (mnp.asarray(1.5), mnp.arange(3, dtype="bfloat16"), mnp.float64([0.1])):
        values, found = x.tolist(), duplicate(x)
        assert found.type is x.type
        x.delete()
        assert (found * 1).tolist() == values


def test_bfloat16_survives_a_file():
    mnp.save(file := io.BytesIO(), mnp.bfloat16([1.5, 2]))
    loaded = mnp.load(io.BytesIO(file.getvalue()))
    assert (loaded.dtype, loaded.tolist()) == (mnp.bfloat16, [1.5, 2])


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: mnp.array([[1, 2], [3]]), ValueError),
        (lambda: mnp.array([mnp.ones(2), mnp.ones(3)]), ValueError),
        (lambda: mnp.array([1, None]), ValueError),
        (lambda: mnp.array("text"), TypeError),
        (lambda: mnp.array(["1"], float), TypeError),
        (lambda: mnp.array([2**40]), OverflowError),
        (lambda: mnp.uint8(-1), OverflowError),
        (lambda: mnp.arange(300, dtype="uint8"), OverflowError),
        (lambda: mnp.zeros((2.0, 3)), TypeError),
        (lambda: mnp.zeros(-1), TypeError),
        (lambda: mnp.zeros(2, device="gpu"), ValueError),
        (lambda: mnp.sin([1.0]), TypeError),
        (lambda: mnp.ones(2) * [1, 2], TypeError),
        (lambda: mnp.ones(2) + None, TypeError),
        (lambda: mnp.ones(2).sum(out=np.ones(())), NotImplementedError),
        (lambda: mnp.ones(2).sum(1), ValueError),
        (lambda: mnp.ones((2, 2)).sum((0, -2)), ValueError),
        (lambda: mnp.ones(0).max(), ValueError),
        (lambda: mnp.ones(6).reshape(4, -1), TypeError),
        (lambda: mnp.split(mnp.ones(5), 2), ValueError),
        (lambda: mnp.ones((2, 1)) @ mnp.ones((3, 2)), TypeError),
        (lambda: mnp.ones((2, 1, 1)) @ mnp.ones((3, 1, 1)), ValueError),
        (lambda: mnp.einsum("ij,j", mnp.ones((2, 3)), mnp.ones(2)), ValueError),
        (lambda: mnp.einsum("i->j", mnp.ones(2)), ValueError),
        (lambda: list(mnp.float32(1)), TypeError),
        (lambda: murni.jit(mnp.arange)(3), murni.errors.ConcretizationTypeError),
        (lambda: murni.jit(mnp.zeros)(3), murni.errors.ConcretizationTypeError),
        (lambda: murni.jit(mnp.repeat)(np.ones(2), np.int32([1, 2])), murni.errors.ConcretizationTypeError),
    ],
)
def test_bad_input_raises(make, error):
    with pytest.raises(error):
        make()


def test_operators_work_from_either_side():
    x, data = mnp.array([3, 4]), np.array([1, 2])
    for expression in ("a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "a ** b", "a & b", "a << b", "a >= b"):
        for a, b in ((x, data), (data, x), (2, x), (np.int32(2), x)):
            found = eval(expression, {"a": a, "b": b})
            assert isinstance(found, murni.Array)
            np.testing.assert_allclose(found, eval(expression, {"a": np.asarray(a), "b": np.asarray(b)}), 1e-6)
    assert (x == None, x != "text", 4 in x, 5 in x) == (False, True, True, False)  # noqa: E711


def test_methods_match_numpy():
    data = np.float32([[3, 1.25, 2], [0, -5, 4]])
    calls = """all() any(0) argmax(1) argmin() argsort() astype(int) clip(0,2) compress(np.array([False,True]),0) conj()
        copy() cumprod(1) cumsum() diagonal() dot(np.ones(3)) flatten("F") max(0) mean(1) min() nonzero() prod(0)
        ravel().searchsorted(9) repeat(2,0) reshape(3,2) reshape((-1,)) round(1) squeeze() std() sum(1,keepdims=True)
        swapaxes(0,1) take(np.array([4,0])) trace() transpose() transpose(1,0) transpose((0,1)) var(0) T mT real imag"""
    for call in calls.split():
        found, expected = (eval(f"x.{call}", {"x": x, "np": np}) for x in (mnp.array(data), data))
        np.testing.assert_allclose(found, expected, 1e-6, err_msg=call)
    assert [row.tolist() for row in mnp.array(data)] == data.tolist()
    assert list(mnp.array(data).flat) == list(data.flat)
    assert mnp.array(data).sort().tolist() == np.sort(data).tolist()


def test_the_array_api_finds_the_namespace_and_the_device():
    x = mnp.ones(2)
    info = x.__array_namespace__().__array_namespace_info__()
    assert x.__array_namespace__(api_version=mnp.__array_api_version__) is mnp
    assert {x.device} == x.devices() <= set(info.devices())
    assert mnp.zeros_like(x, device=x.device).to_device(info.default_device()).tolist() == [0, 0]
    assert info.default_dtypes()["real floating"] == mnp.float32
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]
    with pytest.raises(ValueError, match="not available"):
        x.__array_namespace__(api_version="1999.01")
