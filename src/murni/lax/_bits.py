"""Conversions between dtypes, and functions that work on the bits of numbers."""

import operator
from typing import Any

import ml_dtypes
import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray, adopt, as_array, from_numpy, host_data, is_array_like
from murni.core.dtypes import DType
from murni.core.primitive import context
from murni.core.sizes import Condition, Size
from murni.core.tracing import EAGER, under
from murni.lax._common import ArrayLike, matched, require
from murni.primitives.arithmetic import add, mul, shift_left, shift_right_arithmetic, shift_right_logical, sub
from murni.primitives.base import common_dtype
from murni.primitives.elementwise import (
    Elementwise,
    and_,
    bitcast,
    convert,
    elementwise,
    eq,
    gt,
    le,
    lt,
    ne,
    or_,
    select,
    widen,
    xor,
)
from murni.primitives.reductions import reduce
from murni.primitives.shapes import iota, reshape
from murni.primitives.small_types import widen_small


def dtype(x: Any) -> DType:
    """The dtype of an array or number, or the one that a type names."""
    return as_array(x).dtype if is_array_like(x) else dtypes.explicit(x)


def convert_element_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """`operand` in another dtype. Floats saturate to integers, and complex numbers lose their imaginary part."""
    target = dtypes.explicit(new_dtype)
    if isinstance(operand, Array | Size | Condition) or not is_array_like(operand):
        return widen(as_array(operand), target)
    data = host_data(operand)  # Straight from its own width, so that no digits are lost on the way.
    if data.dtype == object:
        return from_numpy(data, target)
    with under(EAGER):
        return convert(
            from_numpy(data, data.dtype.newbyteorder("=") if not data.dtype.isnative else data.dtype), target
        )


def bitcast_convert_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """The same bits in another dtype. A narrower one adds a last axis, low part first, and a wider one consumes it."""
    x, target = as_array(operand), dtypes.explicit(new_dtype)
    if dtypes.bits(x.dtype) == dtypes.bits(target):
        return bitcast(x, target)
    require(
        {dtypes.kind(x.dtype), dtypes.kind(target)} <= set("iuf"),
        f"bitcast_convert_type cannot read {x.type} as {target}. Both must be real numbers.",
    )
    narrow, wide = sorted((x.dtype, target), key=dtypes.bits)
    parts = dtypes.bits(wide) // dtypes.bits(narrow)
    require(
        6 not in map(dtypes.bits, (narrow, wide)),
        f"bitcast_convert_type cannot read {x.type} as {target}. Types of 6 bits do not pack.",
    )
    splits, narrow, wide = x.dtype == wide, _of_same_width(narrow), dtypes.unsigned(wide)
    shifts, bits = mul(iota(wide, (parts,), 0), dtypes.bits(narrow)), bitcast(x, _of_same_width(x.dtype))
    if splits:
        bits = convert(bits, wide)
        return bitcast(convert(shift_right_logical(reshape(bits, (*x.shape, 1)), shifts), narrow), target)
    require(x.shape[-1:] == (parts,), f"To be read as {target}, {x.type} needs a last axis of size {parts}.")
    return bitcast(reduce(shift_left(convert(bits, wide), shifts), "or", [x.ndim - 1]), target)


def _of_same_width(dtype: DType) -> DType:
    return np.dtype(f"uint{dtypes.bits(dtype)}")


def sign_bit(dtype: DType) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def infinity_bits(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(dtypes.unsigned(dtype)))


def nextafter(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The floating-point number next to `x1` in the direction of `x2`."""
    x, toward = matched(x1, x2)
    dtype = common_dtype([x.type, toward.type], "f")
    if x.type.is_small:
        return convert(_next_small(x, toward), dtype, x.type.weak and toward.type.weak)
    if context.trace is EAGER and type(x) is type(toward) is Concrete and dtype.itemsize >= 4:
        with np.errstate(all="ignore"):
            return adopt(np.asarray(np.nextafter(x.buffer, toward.buffer)), x.type.weak and toward.type.weak)
    # Integers decide, because compiled comparisons of floats may take subnormals for zero.
    sign, (bits, goal) = sign_bit(dtype), (bitcast(v, dtypes.unsigned(dtype)) for v in (x, toward))
    size, goal_size = and_(bits, sign - 1), and_(goal, sign - 1)
    outward = and_(lt(xor(bits, goal), sign), lt(size, goal_size))
    moved = select(eq(size, 0), or_(and_(goal, sign), 1), select(outward, add(bits, 1), sub(bits, 1)))
    moved = select(or_(eq(bits, goal), eq(or_(size, goal_size), 0)), goal, moved)
    result = select(or_(ne(x, x), ne(toward, toward)), float("nan"), bitcast(moved, dtype))
    return convert(result, dtype, x.type.weak and toward.type.weak)


def _next_small(x: Array, toward: Array) -> Array:
    """The same for formats that may lack a sign, a negative zero or NaN."""
    format = dtypes.FLOAT_FORMATS[x.dtype]
    sign = 1 << format.exponent_bits + format.mantissa_bits
    code, here, goal = convert(bitcast(x, dtypes.uint8), dtypes.int32), widen_small(x), widen_small(toward)
    moved = select(eq(gt(here, 0), gt(goal, here)), add(code, 1), sub(code, 1))
    moved = select(eq(here, 0), or_(mul(convert(lt(goal, 0), dtypes.int32), sign), 1), moved)
    moved = select(eq(moved, sign), 0, moved) if format.nan == sign else moved
    result = select(or_(lt(here, goal), gt(here, goal)), bitcast(convert(moved, dtypes.uint8), x.dtype), toward)
    return select(ne(here, here), x, result)


def mulhi(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The upper half of the bits of the full product of two integers."""
    x, y = matched(x, y)
    dtype = common_dtype([x.type, y.type], "iu")
    high = shift_right_arithmetic if dtypes.kind(dtype) == "i" else shift_right_logical
    if dtype.itemsize < 8:
        wide = np.dtype(f"{dtypes.kind(dtype)}{2 * dtype.itemsize}")
        return convert(high(mul(convert(x, wide), convert(y, wide)), dtypes.bits(dtype)), dtype)
    (x0, x1), (y0, y1) = ((and_(v, 0xFFFFFFFF), high(v, 32)) for v in (x, y))
    first = add(mul(x1, y0), shift_right_logical(mul(x0, y0), 32))
    second = add(mul(x0, y1), and_(first, 0xFFFFFFFF))
    return add(mul(x1, y1), add(high(first, 32), high(second, 32)))


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """`operand` rounded as a narrower format without subnormals would round it, but still in its own dtype."""
    exponent_bits, mantissa_bits = operator.index(exponent_bits), operator.index(mantissa_bits)
    require(exponent_bits >= 1 and mantissa_bits >= 0, "A format needs exponent_bits >= 1 and mantissa_bits >= 0.")
    return _reduce_precision_p(as_array(operand), exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)


def _with_fewer_bits(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    info, sign = ml_dtypes.finfo(x.dtype), sign_bit(x.dtype)
    bits = bitcast(x, dtypes.unsigned(x.dtype))
    size = and_(bits, sign - 1)
    if (dropped := info.nmant - mantissa_bits) > 0:  # Adding just under a half, and the last kept bit, rounds to even.
        size = add(size, add(and_(shift_right_logical(size, dropped), 1), (1 << (dropped - 1)) - 1))
        size = and_(size, sign - (1 << dropped))
    if exponent_bits < info.nexp:
        exponent, bias, reach = shift_right_logical(size, info.nmant), info.maxexp - 1, (1 << (exponent_bits - 1)) - 1
        size = select(gt(exponent, bias + reach), infinity_bits(x.dtype), select(le(exponent, bias - reach), 0, size))
    return select(ne(x, x), x, bitcast(or_(and_(bits, sign), size), x.dtype))


def _evaluate_reduce_precision(x: NumpyArray, **params: int) -> NumpyArray:
    with under(EAGER):
        return np.asarray(_with_fewer_bits(adopt(x), **params))


_reduce_precision_p: Elementwise = elementwise(
    "reduce_precision",
    _evaluate_reduce_precision,
    "f",
    tangents=[lambda tangent, *_, **params: _reduce_precision_p(tangent, **params)],
    cotangents=[lambda cotangent, _, **params: _reduce_precision_p(cotangent, **params)],
    expand=_with_fewer_bits,
)
