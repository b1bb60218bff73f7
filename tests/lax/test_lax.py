"""Corners of lax that the table cannot express: exact bits, 64-bit dtypes, errors, and what JAX cannot run."""

import inspect

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from table import floats, ints

import murni
from murni import lax
from murni.core.array import from_numpy

X = floats(3, 4)


def exact(data):
    return from_numpy(data, data.dtype)


def eager_and_compiled(function, *arrays):
    return function(*arrays), murni.jit(function)(*arrays)


def test_nearly_every_function_of_jax_exists():
    names = [name for name, value in vars(jax.lax).items() if inspect.isfunction(value) and name[0] != "_"]
    assert sum(name in lax.__all__ for name in names) >= 0.95 * len(names)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_nextafter_steps_through_zero_and_infinity(dtype):
    info = ml_dtypes.finfo(dtype)
    values = np.array([0.0, -0.0, 1, -1, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = np.nextafter(x, y)
    for found in eager_and_compiled(lax.nextafter, exact(x), exact(y)):
        assert_array_equal(np.asarray(found).astype(np.float64), expected.astype(np.float64))


def test_reduce_precision_rounds_like_a_narrow_type():
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, -1e6, 6.2e-5, np.inf, np.nan, *floats(50) * 1e3])
    with np.errstate(all="ignore"):
        assert_array_equal(lax.reduce_precision(x, 5, 10), x.astype(np.float16).astype(np.float32))
    assert_array_equal(lax.reduce_precision(x, 8, 7), x.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert np.signbit(tiny := np.asarray(lax.reduce_precision(np.float32(-1e-6), 5, 10))) and tiny == 0


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_mulhi_matches_python_integers(dtype):
    info = np.iinfo(dtype)
    x, y = (np.random.default_rng(seed).integers(info.min, info.max, 40, dtype, endpoint=True) for seed in (0, 1))
    x[:3], y[:3] = [info.min, info.max, info.min], [info.min, info.max, info.max]
    assert lax.mulhi(exact(x), exact(y)).tolist() == [(a * b) >> info.bits for a, b in zip(x.tolist(), y.tolist())]


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int64, np.uint64, np.float16, np.float64, np.complex128]
)
def test_sort_orders_every_dtype_like_numpy(dtype):
    x = (ints(40, low=-100, high=100, dtype=np.int64) * (2**40 if np.dtype(dtype).itemsize > 4 else 1)).astype(dtype)
    found, order = lax.sort((exact(x), np.arange(40)))
    assert found.dtype == dtype
    assert_array_equal(order, np.argsort(x, kind="stable"))


def test_sort_tells_subnormals_from_zero_and_puts_every_nan_last():
    x = np.float32([1e-44, -np.nan, 0, -1e-44, np.inf])
    for order in eager_and_compiled(lambda x: lax.sort_key_val(x, lax.iota(np.int32, 5))[1], x):
        assert order.tolist() == [3, 2, 0, 4, 1]


def test_empty_arrays_pass_through():
    empty = np.zeros((0, 3), np.float32)
    assert lax.sort(empty, 0).shape == lax.cumlogsumexp(empty).shape == lax.map(lax.sin, empty, batch_size=2).shape
    assert lax.top_k(X, 0)[0].shape == (3, 0)
    assert lax.reduce(empty, 7.0, lambda a, b: lax.add(lax.mul(a, 1.0), b), [0]).tolist() == [7] * 3
    assert lax.reduce_window(X, -np.inf, lax.max, (5, 1)).shape == (0, 4)
    assert lax.conv(floats(1, 2, 2), floats(3, 2, 4), (1,), "VALID").shape == (1, 3, 0)


def test_python_numbers_keep_their_digits_beside_64_bit_arrays():
    x = exact(np.float64([1, 3]))
    assert lax.mul(x, 0.1).tolist() == [0.1, 3 * 0.1]
    assert lax.add(x, np.float64([0.1, 0.1])).tolist() == [1.1, 3.1]
    assert lax.full((), 0.1, np.float64).item() == lax.pad(x, 0.1, [(1, 0, 0)]).item(0) == 0.1
    assert lax.pow(x, 0.1).tolist() == pytest.approx([1, 3**0.1], rel=1e-15)
    assert lax.convert_element_type(2**40 + 1, np.int64).item() == 2**40 + 1
    assert lax.bitwise_and(np.uint32(2**31 + 1), 0xFFFFFFFE).item() == 2**31


def test_the_unselected_side_has_no_gradient():
    assert murni.grad(lambda x: lax.select(lax.gt(x, 1.0), lax.log(x), lax.mul(x, 3.0)))(0.0) == 3
    assert murni.grad(lambda x: lax.select_n(1, lax.log(x), lax.mul(x, 3.0), lax.sqrt(x)))(0.0) == 3


def test_cumlogsumexp_at_infinities_and_ties():
    assert_allclose(
        lax.cumlogsumexp(np.float32([-np.inf, -np.inf, 900, 900, np.inf, np.inf])),
        [-np.inf, -np.inf, 900, 900 + np.log(2), np.inf, np.inf],
    )
    curvature = murni.hessian(lambda x: lax.index_in_dim(lax.cumlogsumexp(x), 1, 0, False))(np.zeros(2, np.float32))
    assert_allclose(curvature, [[0.25, -0.25], [-0.25, 0.25]])


def test_reduce_keeps_the_order_of_a_function_that_does_not_commute():
    def first_nonzero(a, b):
        return lax.select(lax.ne(a, 0), a, b)

    assert lax.reduce(np.int32([[0, 0, 0, 5, 6, 7, 8], [0] * 6 + [9]]), 0, first_nonzero, [1]).tolist() == [5, 9]


def test_pooling_has_second_derivatives_and_a_traced_initial_value():
    def pooled(x, floor):
        return lax.reduce_sum(lax.reduce_window(lax.square(x), floor, lax.max, (2,), (2,)), [0])

    x = np.float32([1, 3, 2, -2, 0, 0])
    assert_array_equal(np.diag(murni.hessian(pooled)(x, -1.0)), [0, 2, 2, 0, 2, 0])
    assert murni.jit(pooled)(x, 5.0) == 19


def test_collectives_in_groups_and_over_two_names():
    x, groups = np.float32([1, 2, 4, 8]), [[3, 0], [1, 2]]

    def each(x):
        pair = lax.stack([x, lax.neg(x)])
        grouped = [
            f(v, "i", axis_index_groups=groups)
            for f, v in ((lax.psum, x), (lax.all_gather, x), (lax.psum_scatter, pair))
        ]
        return *grouped, lax.ppermute(x, "i", [(0, 2)]), lax.psum(lax.gt(x, 1.0), "i")

    assert [y.tolist() for y in murni.vmap(each, axis_name="i")(x)] == [
        [9, 6, 6, 9],
        [[8, 1], [2, 4], [2, 4], [8, 1]],
        [-9, 6, -6, 9],
        [0, 0, 1, 0],
        [3] * 4,
    ]

    def both(x):
        assert lax.psum(1, ("i", "j")) == 12
        return lax.axis_index(("i", "j")), lax.all_gather(x, ("j", "i")), lax.psum(x, "i")

    index, every, column = murni.vmap(murni.vmap(murni.jit(both), axis_name="j"), axis_name="i")(X)
    assert_array_equal(index, np.arange(12).reshape(3, 4))
    assert_array_equal(np.asarray(every)[1, 2], X.T.ravel())
    assert_allclose(np.asarray(column)[0], X.sum(0), 1e-6)


ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
REFUSED = {
    "mixed dtypes": (lambda: lax.add(X, ints(3, 4)), TypeError, "one dtype"),
    "a fraction beside integers": (lambda: lax.mul(ints(3), 0.5), TypeError, "one dtype"),
    "a fraction as padding": (lambda: lax.pad(ints(3), 0.5, [(1, 1, 0)]), TypeError, "one dtype"),
    "a list": (lambda: lax.sin([1.0]), TypeError, "murni.numpy.array"),
    "integer sine": (lambda: lax.sin(ints(3)), TypeError, "floating"),
    "squeezing data": (lambda: lax.squeeze(X, [0]), ValueError, "size one"),
    "a repeated axis": (lambda: lax.rev(X, [0, -2]), ValueError, "twice"),
    "a short split": (lambda: lax.split(X, [1, 1]), ValueError, "make up"),
    "a static index": (lambda: lax.index_in_dim(X, 3), IndexError, "out of range"),
    "too few starts": (lambda: lax.dynamic_slice(X, [0], (1, 1)), ValueError, "one start"),
    "a floating start": (lambda: lax.dynamic_slice(X, [0.5, 0], (1, 1)), TypeError, "integer"),
    "a large k": (lambda: lax.top_k(X, 5), ValueError, "no 5 elements"),
    "a wide collapsed axis": (lambda: lax.gather(X, ints(2, 1), ROWS, (2, 4)), TypeError, "does not describe"),
    "a mode": (lambda: lax.gather(X, ints(2, 1), ROWS, (1, 4), mode="wrap"), ValueError, "mode"),
    "axes summed twice": (lambda: lax.dot_general(X, X, (((0, 0), (0, 1)), ((), ()))), TypeError, "distinct"),
    "channels": (lambda: lax.conv(floats(1, 2, 5), floats(3, 4, 2), (1,), "SAME"), ValueError, "features"),
    "a padding's name": (lambda: lax.reduce_window(X, 0.0, lax.add, (1, 1), (1, 1), "FULL"), ValueError, "padding"),
    "a zero stride": (lambda: lax.reduce_window(X, 0.0, lax.add, (1, 1), (1, 0)), TypeError, "positive"),
    "a reduction's dtype": (lambda: lax.reduce(X, 0.0, lax.lt, [0]), TypeError, "must return"),
    "a bitcast's last axis": (lambda: lax.bitcast_convert_type(X, np.float64), TypeError, "last axis"),
    "an unbound name": (lambda: lax.psum(X, "i"), NameError, "axis_name='i'"),
    "a sharding": (lambda: lax.reshape(X, (12,), out_sharding="x"), NotImplementedError, "sharding"),
}


@pytest.mark.parametrize(("call", "error", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("starts", [[2, 3, 2, 19, -1], [], list(range(20))])
def test_scatter_apply_applies_once_for_each_window(starts, mode):
    x, numbers = np.arange(20, dtype=np.float32), lax.ScatterDimensionNumbers((1,), (), (0,))
    expected = x.copy()
    for start in np.clip(starts, 0, 17) if mode == "clip" else [start for start in starts if 0 <= start <= 17]:
        expected[start : start + 3] = 2 * expected[start : start + 3] + 1

    def apply(x, places):
        return lax.scatter_apply(x, places, lambda v: 2 * v + 1, numbers, update_shape=(len(starts), 3), mode=mode)

    for function in (apply, murni.jit(apply)):
        np.testing.assert_array_equal(function(x, np.int32(starts).reshape(-1, 1)), expected)
