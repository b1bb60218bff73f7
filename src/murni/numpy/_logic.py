"""Comparisons, and operations on truth values and bits."""

import math
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.numpy._arguments import refuse_out
from murni.numpy._promotion import as_bool, kind, overflows, promote_numeric, promote_pair, require_real
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives.shapes import full
from murni.primitives.small_types import widen_small


def _compare(primitive: ew.Elementwise, x: Any, y: Any) -> Array:
    if overflows(y, x) or overflows(x, y):  # The answer is the same for every element, so take it from a zero.
        array, left, right = (x, 0, y) if isinstance(x, Array) else (y, x, 0)
        return full(array.shape, primitive.evaluate(float(left), float(right)), dtypes.bool_)
    x, y = promote_pair(x, y)
    if kind(x) == "k":
        x, y = ew.bitcast(x, dtypes.uint64), ew.bitcast(y, dtypes.uint64)
    elif kind(x) == "c" and primitive in (ew.lt, ew.le):  # Real parts decide, and imaginary parts break ties.
        left, right = ew.real(x), ew.real(y)
        return ew.select(ew.eq(left, right), primitive(ew.imag(x), ew.imag(y)), primitive(left, right))
    return primitive.bind(x, y)


def equal(x: Any, y: Any, /) -> Array:
    """x == y, elementwise."""
    return _compare(ew.eq, x, y)


def not_equal(x: Any, y: Any, /) -> Array:
    """x != y, elementwise."""
    return _compare(ew.ne, x, y)


def less(x: Any, y: Any, /) -> Array:
    """x < y, elementwise."""
    return _compare(ew.lt, x, y)


def less_equal(x: Any, y: Any, /) -> Array:
    """x <= y, elementwise."""
    return _compare(ew.le, x, y)


def greater(x: Any, y: Any, /) -> Array:
    """x > y, elementwise."""
    return _compare(ew.lt, y, x)


def greater_equal(x: Any, y: Any, /) -> Array:
    """x >= y, elementwise."""
    return _compare(ew.le, y, x)


def logical_and(x: Any, y: Any, /) -> Array:
    """Whether both are nonzero."""
    return ew.and_.bind(as_bool(x), as_bool(y))


def logical_or(x: Any, y: Any, /) -> Array:
    """Whether either is nonzero."""
    return ew.or_.bind(as_bool(x), as_bool(y))


def logical_xor(x: Any, y: Any, /) -> Array:
    """Whether exactly one is nonzero."""
    return ew.xor.bind(as_bool(x), as_bool(y))


def logical_not(x: Any, /) -> Array:
    """Whether `x` is zero."""
    return ew.not_.bind(as_bool(x))


def bitwise_and(x: Any, y: Any, /) -> Array:
    """x & y, elementwise."""
    return ew.and_.bind(*promote_pair(x, y))


def bitwise_or(x: Any, y: Any, /) -> Array:
    """x | y, elementwise."""
    return ew.or_.bind(*promote_pair(x, y))


def bitwise_xor(x: Any, y: Any, /) -> Array:
    """x ^ y, elementwise."""
    return ew.xor.bind(*promote_pair(x, y))


def invert(x: Any, /) -> Array:
    """~x, elementwise."""
    return ew.not_.bind(as_array(x))


def left_shift(x: Any, y: Any, /) -> Array:
    """x << y, elementwise."""
    return ar.shift_left.bind(*promote_numeric(x, y))


def right_shift(x1: Any, x2: Any, /) -> Array:
    """x1 >> x2, elementwise. A signed integer keeps its sign."""
    x1, x2 = promote_numeric(x1, x2)
    return (ar.shift_right_logical if kind(x1) == "u" else ar.shift_right_arithmetic).bind(x1, x2)


def bitwise_count(x: Any, /) -> Array:
    """The number of bits set in the absolute value of `x`."""
    (x,) = promote_numeric(x)
    return ew.convert(ar.population_count(ar.abs_(x) if kind(x) == "i" else x), dtypes.uint8)


def _everywhere(x: Array, value: bool) -> Array:
    return full(x.shape, value, dtypes.bool_)


def isnan(x: Any, /) -> Array:
    """Whether each element is NaN."""
    x = as_array(x)
    return ew.ne.bind(x, x) if kind(x) in "fc" else _everywhere(x, False)


def isfinite(x: Any, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    x = as_array(x)
    if kind(x) == "c":
        return ew.and_(ar.is_finite(ew.real(x)), ar.is_finite(ew.imag(x)))
    return ar.is_finite(x) if kind(x) == "f" else _everywhere(x, True)


def isinf(x: Any, /) -> Array:
    """Whether each element is infinite."""
    x = as_array(x)
    if kind(x) == "c":
        return ew.or_(isinf(ew.real(x)), isinf(ew.imag(x)))
    return ew.eq(ar.abs_(widen_small(x)), math.inf) if kind(x) == "f" else _everywhere(x, False)


def _is_infinity(name: str, x: Array, infinity: float, out: Any) -> Array:
    refuse_out(name, out)
    require_real(name, x)
    return ew.eq(x, infinity) if kind(x) == "f" else _everywhere(x, False)


def isposinf(x: Any, /, out: None = None) -> Array:
    """Whether each element is positive infinity."""
    return _is_infinity("isposinf", widen_small(as_array(x)), math.inf, out)


def isneginf(x: Any, /, out: None = None) -> Array:
    """Whether each element is negative infinity."""
    return _is_infinity("isneginf", widen_small(as_array(x)), -math.inf, out)


def iscomplex(x: Any) -> Array:
    """Whether each element has an imaginary part other than zero."""
    x = as_array(x)
    return ew.ne(ew.imag(x), 0) if kind(x) == "c" else _everywhere(x, False)


def isreal(x: Any) -> Array:
    """Whether each element has no imaginary part."""
    return ew.not_(iscomplex(x))
