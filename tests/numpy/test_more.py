"""Sorting, sets, statistics, signals, padding and index helpers against NumPy, at corners that the table lacks."""

import itertools

import numpy as np
import pytest
from table import bools, complexes, floats, ints

import murni
import murni.numpy as mnp

NAN, INF = np.nan, np.inf
EMPTY, SPECIAL = np.zeros(0, np.float32), np.float32([2, NAN, -INF, -0.0, 0, INF, NAN, 2])


def assert_like_numpy(name, *args, **kwargs):
    found, expected = getattr(mnp, name)(*args, **kwargs), getattr(np, name)(*args, **kwargs)
    for ours, theirs in zip(murni.tree.leaves(found), murni.tree.leaves(expected), strict=True):
        assert ours.shape == np.shape(theirs), (name, args, kwargs)
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=f"{name}{args}{kwargs}")


CALLS = [
    ("sort", EMPTY), ("argsort", SPECIAL[1:4]), ("sort", bools(5)), ("lexsort", ints(2, 3, 4, high=2), 0),
    ("searchsorted", EMPTY, floats(2)), ("searchsorted", np.sort(np.tile(SPECIAL, 4)), SPECIAL),
    ("searchsorted", np.sort(complexes(20).round()), complexes(9).round(), "right"), ("digitize", floats(3), EMPTY),
    ("unique", EMPTY, True, True, True), ("unique", SPECIAL, True, True, True), ("unique", bools(6)),
    ("unique", ints(2, 7, 2, high=2), True, True, True, 1), ("unique", complexes(9).round()), ("unique", np.int32(3)),
    ("isin", np.tile(SPECIAL, 5), np.tile(SPECIAL[:4], 9)), ("isin", floats(2), EMPTY),
    ("intersect1d", EMPTY, floats(2), False, True), ("setdiff1d", EMPTY, floats(2)), ("setxor1d", ints(5), ints(5)),
    ("setdiff1d", np.int32([5, 2, 3]), np.int32([2]), True), ("union1d", SPECIAL, EMPTY),
    ("nonzero", np.zeros((2, 0))), ("argwhere", np.float32(1)), ("argwhere", np.float32(0)), ("extract", EMPTY, EMPTY),
    ("compress", np.array([1, 0, 1, 0]), floats(3)), ("choose", ints(5, high=2, dtype=np.uint8), floats(2, 5)),
    ("bincount", np.zeros(0, np.int32)), ("bincount", ints(9, high=256, dtype=np.uint8)),
    ("histogram", EMPTY, 2), ("histogram", np.ones(3), 3), ("histogram", SPECIAL, 2, (-2, 2)),
    ("histogram2d", floats(9), floats(9, seed=1), [-2, 0, 1, 2]), ("histogramdd", floats(9, 2), [[-2, 0, 1], 2]),
    ("median", np.float32([3e38, 3e38, 3e38])), ("median", np.float32([1, INF, INF])), ("median", floats(2, 3), ()),
    ("quantile", floats(7), [0, 0.5, 1]), ("percentile", np.float32(3), 10), ("nanmedian", SPECIAL),
    ("cov", floats(1, 4), None, False, False, 0), ("cov", ints(5), ints(5, seed=1)), ("corrcoef", complexes(2, 5)),
    ("diff", floats(2), 5), ("ediff1d", EMPTY), ("gradient", floats(2)),
    ("trapezoid", floats(3, 4), floats(3, 4), 1, 0),
    ("unwrap", np.float32([0, 3, 7, 1, 30]), 5), ("interp", floats(4), np.ones(1), floats(1)),
    ("interp", np.float32([0, 1, 2, NAN]), np.float32([0, 1, 1, 2, 2]), floats(5)),
    ("interp", floats(4), np.float32([-1, 1]), complexes(2)), ("interp", 1e-31, np.float32([0, 1e-30]), floats(2)),
    ("hanning", 0), ("kaiser", 1, 3), ("kaiser", 5, 200), ("poly", EMPTY), ("poly", floats(3, 3)),
    ("roots", np.float32([0, 0, 2, 1])), ("roots", np.zeros(2)), ("polyval", EMPTY, floats(2)),
    ("polyder", floats(2), 3), ("polyfit", floats(8), floats(8, 2), 2, None, False, None, True), ("vander", ints(3), 0),
    ("insert", floats(5), slice(0, 4, 2), floats(2)), ("insert", floats(2, 2), [1], floats(2, 3), 1),
    ("insert", floats(3), [], 1), ("insert", EMPTY, 0, floats(2)), ("delete", floats(4), [0, -4, 2]),
    ("delete", floats(4), []), ("delete", floats(2, 4), bools(4), -1), ("delete", floats(4), 1),
    ("resize", EMPTY, (2,)), ("resize", floats(3), 0), ("trim_zeros", np.zeros(3), "f"),
    ("trim_zeros", np.zeros(3), "b"),
    ("packbits", ints(3, 9, high=3)), ("unpackbits", np.uint8([5]), None, 11), ("ix_", bools(4), ints(2)),
    ("indices", ()), ("pad", np.float32(1), 2), ("pad", EMPTY, 2), ("pad", bools(2), 1, "maximum"),
    ("ravel_multi_index", (np.int8([100]), np.int8([100])), (200, 200)), ("unravel_index", np.uint8(200), (2, 300)),
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_corners_agree_with_numpy(call):
    assert_like_numpy(*call)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric", "linear_ramp", "minimum", "mean", "median"])
def test_padding_wider_than_the_array(mode):
    for shape, widths in itertools.product([(1, 2), (4, 3)], [0, (11, 2), ((1, 7), (0, 9))]):
        assert_like_numpy("pad", floats(*shape), widths, mode)
        assert_like_numpy("pad", ints(*shape, low=-9), widths, mode)
    if mode in ("reflect", "symmetric"):
        assert_like_numpy("pad", floats(3, 1), (9, 8), mode, reflect_type="odd")


def test_padding_by_a_function():
    def mark(vector, widths, axis, options):
        return vector.at[: widths[0]].set(options["value"] + axis)

    assert mnp.pad(np.ones((1, 1)), 1, mark, value=5).tolist() == [[6, 5, 5], [6, 1, 0], [6, 0, 0]]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_convolutions_of_all_parities(name):
    for first, second, mode in itertools.product([1, 4, 5], [2, 3, 5, 6], ["full", "same", "valid"]):
        assert_like_numpy(name, complexes(first), complexes(second, seed=1), mode)


def test_options_that_jax_lacks():
    assert_like_numpy("gradient", floats(6), np.cumsum(floats(6, low=0.5)), edge_order=2)
    expected = np.zeros((8, 3), np.float32)
    np.fill_diagonal(expected, [1, 2], wrap=True)
    np.testing.assert_array_equal(
        mnp.fill_diagonal(mnp.zeros((8, 3)), mnp.array([1, 2]), True, inplace=False), expected
    )


def test_weighted_quantiles_skip_weightless_values():
    weights = np.float32([0, 2, 0, 1, 3])
    assert_like_numpy("quantile", np.arange(5.0), [0, 0.4, 1], method="inverted_cdf", weights=weights)


def test_narrow_types_count_far_and_wide_types_keep_their_digits():
    assert mnp.histogram(mnp.zeros(1024, mnp.bfloat16), 1)[0].tolist() == [1024]
    assert mnp.median(mnp.arange(5001).astype(mnp.float16)) == 2500
    assert mnp.quantile(mnp.asarray([0, 1], "float64"), 0.1).item() == 0.1
    assert mnp.pad(mnp.zeros(1, "float64"), 1, constant_values=0.1)[0].item() == 0.1


REFUSED = [
    (ValueError, "between 0 and 1", lambda x: mnp.quantile(x, x[2])),
    (ValueError, "choices", lambda x: mnp.choose(x.astype(int), [x, x])),
    (ValueError, "outside an axis", lambda x: mnp.ravel_multi_index((x.astype(int),), (2,))),
    (ValueError, "outside the shape", lambda x: mnp.unravel_index(x.astype(int), (2,))),
    (ValueError, "must not decrease", lambda x: mnp.histogram(x, -x)),
    (IndexError, "out of bounds", lambda x: mnp.insert(x, x.astype(int) * 2, 1)),
    (IndexError, "out of bounds", lambda x: mnp.delete(x, 3)),
    (ValueError, "inplace=False", lambda x: mnp.place(x, x > 0, x)),
    (ValueError, "negative", lambda x: mnp.pad(x, -1)),
    (ValueError, "does not take", lambda x: mnp.pad(x, 1, "edge", constant_values=1)),
    (ValueError, "kth", lambda x: mnp.partition(x, 3)),
]


@pytest.mark.parametrize(("error", "words", "function"), REFUSED)
def test_bad_input_is_refused_eagerly_and_under_jit(error, words, function):
    for callee in (function, murni.jit(function)):
        with pytest.raises(error, match=words):
            callee(mnp.arange(3.0))


@pytest.mark.parametrize("name", ["unique", "nonzero"])
def test_a_length_that_depends_on_traced_data_is_refused_only_under_vmap(name):
    x = np.int32([2, 0, 2])
    np.testing.assert_array_equal(murni.jit(getattr(mnp, name))(x), getattr(np, name)(x))
    with pytest.raises(murni.errors.ConcretizationTypeError, match="with size="):
        murni.vmap(getattr(mnp, name))(x[None])


def test_a_length_that_has_no_bound_names_its_remedy():
    with pytest.raises(murni.errors.ConcretizationTypeError, match="Pass length="):
        murni.jit(mnp.bincount)(mnp.arange(3))
