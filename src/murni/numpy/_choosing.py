"""Choosing between arrays elementwise, and testing whether they agree."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from murni.core import dtypes, sizes
from murni.core.array import Array, as_array
from murni.numpy import _reductions
from murni.numpy._arithmetic import absolute, add, maximum, minimum, multiply, subtract
from murni.numpy._conversion import asarray
from murni.numpy._logic import equal, isfinite, isnan, less_equal
from murni.numpy._promotion import as_bool, kind, overflows, promote, promote_inexact, promote_pair, widened
from murni.primitives import elementwise as ew
from murni.primitives.indexing import gather
from murni.primitives.shapes import full, iota, move_axis
from murni.primitives.slicing import slice_
from murni.transforms.jit.fast_eager import fast_eager


def where(condition: Any, x: Any, y: Any, /) -> Array:
    """`x` where `condition` holds, else `y`. The unselected side contributes exactly zero to a gradient."""
    return ew.select_p.bind(as_bool(condition), *promote_pair(x, y), masks=True)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    """For each element, the choice of the first condition that holds, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"select needs one choice for each condition, but got {len(choicelist)} for {len(condlist)}.")
    result, *choices = promote(default, *choicelist)
    for condition, choice in zip(reversed(list(condlist)), reversed(choices)):
        result = where(condition, choice, result)
    return result


@fast_eager
def clip(arr: Any = None, /, min: Any = None, max: Any = None) -> Array:
    """`arr` raised to at least `min`, then lowered to at most `max`. Either may be None."""
    if arr is None:
        raise ValueError("clip needs an array as its first argument.")
    arr = as_array(arr) if min is None and max is None else arr
    # A bound beyond the range of an integer type cuts nothing off.
    if min is not None and not (overflows(min, arr) and min < 0):
        arr = maximum(arr, min)
    if max is not None and not (overflows(max, arr) and max > 0):
        arr = minimum(arr, max)
    if kind(arr) == "c":
        raise ValueError("Complex numbers have no order to clip by. Clip .real and .imag separately.")
    return arr


@fast_eager
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    """Whether |a - b| <= atol + rtol * |b|, elementwise. An infinity is close only to itself."""
    if isinstance(a, Array) and kind(a) == "k":
        return equal(a, b)
    a, b = (widened(x) for x in promote_inexact(a, b))
    near = less_equal(absolute(subtract(a, b)), add(atol, multiply(rtol, absolute(b))))
    close = ew.or_(ew.and_(near, isfinite(b)), ew.eq(a, b))
    return ew.or_(close, ew.and_(isnan(a), isnan(b))) if equal_nan else close


@fast_eager
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere."""
    return _reductions.all(isclose(a, b, rtol, atol, equal_nan))


@fast_eager
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and elements."""
    a1, a2 = asarray(a1), asarray(a2)
    if a1.shape != a2.shape:
        if a1.ndim != a2.ndim or not (a1.type.is_symbolic or a2.type.is_symbolic):
            return full((), False, dtypes.bool_)
        fits = functools.reduce(ew.and_, map(equal, a1.shape, a2.shape))
        common = [*map(sizes.lesser, a1.shape, a2.shape)]
        a1, a2 = (slice_(x, [0] * x.ndim, common) for x in (a1, a2))
        return fits & array_equal(a1, a2, equal_nan)
    same = equal(a1, a2)
    return _reductions.all(ew.or_(same, ew.and_(isnan(a1), isnan(a2))) if equal_nan else same)


def array_equiv(a1: Any, a2: Any) -> Array:
    """Whether two arrays broadcast together and then have the same elements."""
    a1, a2 = asarray(a1), asarray(a2)
    fits, is_empty = full((), True, dtypes.bool_), full((), False, dtypes.bool_)
    for axis, m, n in zip(itertools.count(-1, -1), a1.shape[::-1], a2.shape[::-1]):
        if m != n and 1 not in (m, n):
            if not sizes.is_symbolic(m, n):
                return full((), False, dtypes.bool_)
            fits, is_empty = fits & (equal(m, n) | equal(m, 1) | equal(n, 1)), equal(m, 0) | equal(n, 0) | is_empty
            places = iota(dtypes.int32, (sizes.greater(m, n),), 0)  # An index clamps, so one element is repeated.
            a1, a2 = (move_axis(gather(x, [places], [x.ndim + axis]), 0, x.ndim + axis) for x in (a1, a2))
    return fits & (_reductions.all(equal(a1, a2)) | is_empty)
