"""Exact elementwise arithmetic on numbers and on bits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.core.graph import Graph, Op, Var, map_subgraphs
from murni.core.types import ArrayType
from murni.primitives.base import broadcast_shapes, common_dtype
from murni.primitives.elementwise import (
    Elementwise,
    complex_,
    conj,
    convert,
    elementwise,
    eq,
    ge,
    in_float32_if_half,
    lt,
    real,
    select,
)
from murni.primitives.shapes import broadcast_to, full

NUMBERS = "iufc"


def _same(value: Array, *_: Any) -> Array:
    return value


def _negative(value: Array, *_: Any) -> Array:
    return neg(value)


def _jvp_sub(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    result, (left, right) = sub(*primals), tangents
    tangent = left if right is None else neg(right) if left is None else sub(left, right)
    return result, broadcast_to(tangent, result.shape)


def _evaluate_div(x: NumpyArray, y: NumpyArray) -> NumpyArray:
    """Integers divide toward zero; dividing one by zero sets every bit."""
    if x.dtype.kind == "c" and (is_tiny := np.abs(y) < np.finfo(x.dtype).tiny).any():  # NumPy takes its reciprocal.
        scale = np.where(is_tiny, 2.0**60, 1).astype(x.real.dtype)
        return np.where(is_tiny, (x * scale) / (y * scale), x / y)
    if not dtypes.is_integer(x.dtype):
        return np.true_divide(x, y)
    return np.where(y == 0, np.invert(np.zeros((), x.dtype)), np.floor_divide(x - np.fmod(x, y), y))


def _evaluate_rem(x: NumpyArray, y: NumpyArray) -> NumpyArray:
    return np.where(y == 0, x, np.fmod(x, y)) if dtypes.is_integer(x.dtype) else np.fmod(x, y)


neg: Elementwise = elementwise("neg", np.negative, NUMBERS, tangents=[_negative], cotangents=[_negative])
add: Elementwise = elementwise("add", np.add, NUMBERS, tangents=[_same, _same], cotangents=[_same, _same])
sub: Elementwise = elementwise("sub", np.subtract, NUMBERS, jvp=_jvp_sub, cotangents=[_same, _negative])
mul: Elementwise = elementwise(
    "mul",
    np.multiply,
    NUMBERS,
    tangents=[lambda t, _, x, y: mul(t, y), lambda t, _, x, y: mul(t, x)],
    cotangents=[lambda c, x, y: mul(c, y), lambda c, x, y: mul(c, x)],
    scales=True,
)
div: Elementwise = elementwise(
    "div",
    _evaluate_div,
    NUMBERS,
    tangents=[lambda t, _, x, y: div(t, y), lambda t, result, x, y: mul(div(neg(t), y), result)],
    cotangents=[lambda c, x, y: div(c, y), None],
    scales=True,
)
rem: Elementwise = elementwise(
    "rem",
    in_float32_if_half(_evaluate_rem),
    "iuf",
    tangents=[_same, lambda t, result, x, y: mul(neg(t), round_(div(sub(x, result), y)))],
)


def _share_of_extreme(tangent: Array, result: Array, own: Array, other: Array) -> Array:
    """A tie gives each operand half."""
    half, one = full((), 0.5, result.dtype, True), full((), 1, result.dtype, True)
    return mul(tangent, select(eq(own, result), select(eq(other, result), half, one), 0))


_EXTREME_TANGENTS = [_share_of_extreme, lambda t, result, x, y: _share_of_extreme(t, result, y, x)]
max_ = elementwise("max", in_float32_if_half(np.maximum), "biuf", tangents=_EXTREME_TANGENTS)
min_ = elementwise("min", in_float32_if_half(np.minimum), "biuf", tangents=_EXTREME_TANGENTS)


def clamp(x: Array, low: Any, high: Any) -> Array:
    return min_(max_(x, low), high)


def _abs_tangent(tangent: Array, result: Array, x: Array) -> Array:
    if dtypes.kind(x.dtype) == "f":
        return select(ge(x, 0), tangent, neg(tangent))
    return div(real(mul(tangent, conj(x))), select(eq(result, 0), 1, result))


def _evaluate_sign(x: NumpyArray) -> NumpyArray:
    if x.dtype.kind == "c":  # NumPy's modulus would overflow, or lose the digits of subnormal parts.
        shift = -np.frexp(np.maximum(np.abs(x.real), np.abs(x.imag)))[1]
        parts = np.stack([np.ldexp(x.real, shift), np.ldexp(x.imag, shift)], -1)
        x = parts.view(x.dtype)[..., 0]
    return np.where(x == 0, x, np.sign(x))


abs_ = elementwise("abs", np.abs, NUMBERS, dtype=dtypes.real_part, tangents=[_abs_tangent])
sign = elementwise("sign", in_float32_if_half(_evaluate_sign), NUMBERS)
floor = elementwise("floor", np.floor, "f")
ceil = elementwise("ceil", np.ceil, "f")
round_: Elementwise = elementwise("round", np.rint, "f")  # Halves go to the even neighbour.


def is_finite(x: Array) -> Array:
    return eq(x, x) if dtypes.lacks_infinity(x.dtype) else lt(abs_(x), float("inf"))


def to_complex(x: Array) -> Array:
    return x if dtypes.kind(x.dtype) == "c" else complex_(convert(x, dtypes.computed_in(x.dtype)), 0)


def _power(x: Any, exponent: int, multiply: Callable[[Any, Any], Any]) -> Any:
    """`x` to a positive power, by repeated squaring."""
    result = None
    while exponent:
        if exponent & 1:
            result = x if result is None else multiply(result, x)
        exponent >>= 1
        x = multiply(x, x) if exponent else x
    return result


def _infer_integer_pow(x: ArrayType, exponent: int) -> ArrayType:
    common_dtype([x], NUMBERS)
    if exponent < 0 and dtypes.is_integer(x.dtype):
        raise TypeError(f"an integer cannot be raised to the negative power {exponent}. Convert it to a float first.")
    return x


def _evaluate_integer_pow(x: NumpyArray, exponent: int) -> NumpyArray:
    power = _power(x, abs(exponent), np.multiply) if exponent else np.ones_like(x)
    return 1 / power if exponent < 0 else power


def _expand_integer_pow(x: Array, exponent: int) -> Array:
    wide = convert(x, dtypes.computed_in(x.dtype))
    power = _power(wide, abs(exponent), mul) if exponent else full(x.shape, 1, wide.dtype)
    return convert(div(1, power) if exponent < 0 else power, x.dtype)


def integer_pow(x: Array, exponent: int) -> Array:
    if exponent == 0:
        return full(x.shape, 1, x.dtype, x.type.weak)
    return x if exponent == 1 else integer_pow_p.bind(x, exponent=exponent)


integer_pow_p = elementwise(
    "integer_pow",
    in_float32_if_half(_evaluate_integer_pow),
    infer=_infer_integer_pow,
    tangents=[lambda t, _, x, exponent: mul(t, mul(exponent, integer_pow(x, exponent - 1)))],
    expand=_expand_integer_pow,
)


def _exact_sum(x: NumpyArray, y: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """The rounded sum, and what it lost."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _evaluate_fma(x: NumpyArray, y: NumpyArray, z: NumpyArray) -> NumpyArray:
    if x.dtype.itemsize < 8:
        return x.astype(np.float64) * y + z
    # Boldo and Melquiond (2008): an exact product and sum, whose small parts are added with rounding to odd.
    x_high, y_high = (v * (2**27 + 1) - (v * (2**27 + 1) - v) for v in (x, y))
    x_low, y_low, product = x - x_high, y - y_high, x * y
    total, lost = _exact_sum(product, z)
    small, lost = _exact_sum(lost, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low)
    small = np.where((lost != 0) & (small.view(np.int64) & 1 == 0), np.nextafter(small, lost * np.inf), small)
    return np.where(np.isfinite(small) & (small != 0), total + small, x.astype(np.longdouble) * y + z)


# x * y + z with one rounding.
fma = elementwise(
    "fma", _evaluate_fma, "f", tangents=[lambda t, _, x, y, z: mul(t, y), lambda t, _, x, y, z: mul(t, x), _same]
)


# The identity. A product that passes through it is rounded, as the compiler cannot fuse it with a sum.
rounded: Elementwise = elementwise("rounded", lambda x: x, "fc", tangents=[_same], cotangents=[_same])


def uncontracted(graph: Graph) -> Graph:
    """`graph` such that every copy of it rounds alike, whatever else the copy computes."""

    def make() -> Graph:
        ops = []
        for op in graph.ops:
            if op.primitive in (mul, integer_pow_p) and dtypes.is_inexact(op.output.type.dtype):
                ops.append(Op(op.primitive, op.inputs, op.params, [Var(op.output.type)], op.source))
                ops.append(Op(rounded, ops[-1].outputs, {}, op.outputs, op.source))
            else:
                ops.append(Op(op.primitive, op.inputs, map_subgraphs(op.params, uncontracted), op.outputs, op.source))
        return Graph(graph.inputs, ops, graph.outputs)

    return graph.derived("uncontracted", make)


def _bits(x: NumpyArray) -> NumpyArray:
    return x.view(dtypes.unsigned(x.dtype))


def _shift(function: Any, signed: bool) -> Callable[[NumpyArray, NumpyArray], NumpyArray]:
    """Shifting by the width or more, or by a negative count, shifts every bit out."""

    def evaluate(x: NumpyArray, count: NumpyArray) -> NumpyArray:
        width = 8 * x.dtype.itemsize
        operand = x.view(f"i{x.dtype.itemsize}") if signed else _bits(x)
        result = function(operand, np.minimum(_bits(count), width - 1).astype(operand.dtype))
        return np.asarray(result if signed else result * (_bits(count) < width)).view(x.dtype)

    return evaluate


def _evaluate_clz(x: NumpyArray) -> NumpyArray:
    bits, width = _bits(x), 8 * x.dtype.itemsize
    for step in range(width.bit_length() - 1):
        bits = bits | (bits >> (1 << step))
    return width - np.bitwise_count(bits)


shift_left = elementwise("shift_left", _shift(np.left_shift, False), "iu")
shift_right_logical = elementwise("shift_right_logical", _shift(np.right_shift, False), "iu")
shift_right_arithmetic = elementwise("shift_right_arithmetic", _shift(np.right_shift, True), "iu")
population_count = elementwise("population_count", lambda x: np.bitwise_count(_bits(x)), "iu")
clz = elementwise("clz", _evaluate_clz, "iu")

THREEFRY_PARITY = 0x1BD11BDA
THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _evaluate_threefry(key: NumpyArray, counter: NumpyArray) -> NumpyArray:
    def halves(x: NumpyArray) -> list[Any]:
        return [(x >> 32).astype(np.uint32), x.astype(np.uint32)]

    keys = halves(key)
    keys.append(keys[0] ^ keys[1] ^ np.uint32(THREEFRY_PARITY))
    x, y = (word + k for word, k in zip(halves(counter), keys))
    for group in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x += y
            y = ((y << rotation) | (y >> (32 - rotation))) ^ x
        x += keys[group % 3]
        y += keys[(group + 1) % 3] + np.uint32(group)
    return (x.astype(np.uint64) << 32) | y


def _infer_threefry(key: ArrayType, counter: ArrayType) -> ArrayType:
    common_dtype([key, counter, ArrayType((), dtypes.uint64)])
    return ArrayType(broadcast_shapes(key.shape, counter.shape), dtypes.uint64)


# Threefry-2x32 with 20 rounds (Salmon et al., 2011). Each uint64 holds a pair of words, the first in its high half.
threefry = elementwise("threefry", _evaluate_threefry, infer=_infer_threefry, costly=True)
