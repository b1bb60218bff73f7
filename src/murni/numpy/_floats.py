"""Functions of the sign, exponent and mantissa of floating-point numbers."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from murni import lax
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.dtypes import DType
from murni.numpy._logic import isinf, isnan
from murni.numpy._promotion import as_inexact, cast, inexact_pair, kind, require_real, widened
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives.indexing import as_position
from murni.primitives.small_types import widen_small
from murni.transforms.jit.fast_eager import fast_eager


def _signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def float_bits(x: Array) -> Array:
    """The bits of a float as a signed integer."""
    return ew.bitcast(x, _signed(x.dtype))


def signbit(x: Any, /) -> Array:
    """Whether the sign bit of each element is set, as it is for -0.0."""
    require_real("signbit", x := as_array(x))
    return ew.lt(float_bits(widen_small(x)) if kind(x) == "f" else x, 0)


@fast_eager
def copysign(x1: Any, x2: Any, /) -> Array:
    """The magnitude of `x1` with the sign of `x2`."""
    x1, x2 = inexact_pair(x1, x2)
    require_real("copysign", x1)
    return ew.convert(
        ew.select(ew.ne(signbit(x1), signbit(x2)), ar.neg(x1), x1), x1.dtype, x1.type.weak and x2.type.weak
    )


@fast_eager
def nextafter(x: Any, y: Any, /) -> Array:
    """The representable number next to `x` in the direction of `y`."""
    x, y = inexact_pair(x, y)
    require_real("nextafter", x)
    weak, x, y = x.type.weak and y.type.weak, ew.stop_gradient(x), ew.stop_gradient(y)
    if x.type.is_small:
        return lax.nextafter(x, y)
    own, target, top = float_bits(x), float_bits(y), dtypes.lowest(_signed(x.dtype))
    # Only bits are compared, because compiled code may read subnormal numbers as zero.
    size, goal = ew.and_(own, ~top), ew.and_(target, ~top)
    shrinks = ew.or_(ew.lt(goal, size), ew.lt(ew.xor(own, target), 0))
    moved = ew.select(shrinks, ar.sub(own, 1), ar.add(own, 1))
    moved = ew.select(ew.eq(size, 0), ew.or_(ew.and_(target, top), 1), moved)
    moved = ew.select(ew.or_(ew.eq(own, target), ew.eq(ew.or_(size, goal), 0)), target, moved)
    return ew.convert(ew.select(ew.or_(isnan(x), isnan(y)), math.nan, ew.bitcast(moved, x.dtype)), x.dtype, weak)


@fast_eager
def spacing(x: Any, /) -> Array:
    """The signed distance from each element to its neighbour away from zero."""
    require_real("spacing", x := ew.stop_gradient(as_inexact(x)))
    away = ew.select(ew.lt(x, 0), cast(dtypes.lowest(x.dtype), x.dtype, True), dtypes.highest(x.dtype))
    return ar.sub(nextafter(x, away), x)


def binade(size: Array) -> tuple[Array, Array]:
    """A normal power of two that is near `size`, and its inverse, for scaling without a division."""
    info, size = ml_dtypes.finfo(size.dtype), ew.stop_gradient(size)
    if size.type.weak:  # It may turn out to be a float64, so its bits are not known yet.
        power = ar.clamp(ar.abs_(size), float(info.tiny), 1 / float(info.tiny))
        return power, ar.div(1, power)
    ones = (1 << info.nexp) - 1
    field = ar.clamp(ew.and_(float_bits(size), ones << info.nmant), 1 << info.nmant, (ones - 2) << info.nmant)
    power, inverse = (ew.bitcast(part, size.dtype) for part in (field, ar.sub((ones - 1) << info.nmant, field)))
    return ew.convert(power, size.dtype, True), ew.convert(inverse, size.dtype, True)


def _scaled(x: Array, exponent: Array) -> Array:
    """x * 2 ** exponent, in three steps whose factors are all normal numbers."""
    info = ml_dtypes.finfo(x.dtype)
    exponent = ew.convert(ar.clamp(exponent, 3 * info.minexp + 6, -3 * info.minexp - 6), _signed(x.dtype))
    third = ar.div(exponent, 3)
    for part in (third, third, ar.sub(exponent, ar.add(third, third))):
        factor = ew.bitcast(ar.shift_left(ar.add(part, info.maxexp - 1), info.nmant), x.dtype)
        x = ar.mul(x, ew.convert(factor, x.dtype, True))
    return x


@fast_eager
def ldexp(x1: Any, x2: Any, /) -> Array:
    """x1 * 2 ** x2, for integers `x2`."""
    x1, x2 = as_inexact(x1), as_array(x2)
    if kind(x1) == "c" or kind(x2) not in "biu":
        raise ValueError(f"ldexp takes real numbers and integer exponents, not {x1.dtype} and {x2.dtype}.")
    exponent = as_position(ew.convert(x2, dtypes.int32) if kind(x2) == "b" else x2)
    return ew.convert(_scaled(widened(x1), exponent), x1.dtype, x1.type.weak)


def frexp(x: Any, /) -> tuple[Array, Array]:
    """The mantissa, of magnitude in [0.5, 1), and the exponent for which x == mantissa * 2 ** exponent."""
    require_real("frexp", x := as_inexact(x))
    wide = widened(x)
    info, size = ml_dtypes.finfo(wide.dtype), ar.abs_(ew.stop_gradient(wide))
    subnormal = ew.lt(size, float(info.tiny))
    bits = float_bits(ew.select(subnormal, ar.mul(size, 2.0**info.nmant), size))
    exponent = ew.convert(ar.sub(ar.shift_right_logical(bits, info.nmant), info.maxexp - 2), dtypes.int32)
    exponent = ew.select(subnormal, ar.sub(exponent, info.nmant), exponent)
    exponent = ew.select(ew.and_(ar.is_finite(size), ew.ne(size, 0)), exponent, 0)
    return ew.convert(_scaled(wide, ar.neg(exponent)), x.dtype), exponent


@fast_eager
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    """`x` with NaN and infinities replaced, by default with zero and the extreme finite numbers."""
    x = as_array(x)
    if kind(x) == "c":
        return ew.complex_(*(nan_to_num(part(x), copy, nan, posinf, neginf) for part in (ew.real, ew.imag)))
    if kind(x) != "f":
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    infinite = ew.select(ew.gt(x, 0), cast(high, x.dtype, True), cast(low, x.dtype, True))
    return ew.where(isnan(x), cast(nan, x.dtype, True), ew.where(isinf(x), infinite, x))
