"""Elementwise arithmetic."""

import math
import operator
from typing import Any

import numpy as np

from murni.core import dtypes, settings
from murni.core.array import Array, Concrete, NumpyArray, as_array, scalar
from murni.numpy._arguments import refuse_out
from murni.numpy._logic import greater, isinf, isnan
from murni.numpy._promotion import (
    as_inexact,
    inexact_pair,
    joined_type,
    kind,
    overflows,
    promote_numeric,
    promote_pair,
    require_real,
    strong,
    widened,
)
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives import shapes
from murni.primitives import transcendental as tr
from murni.primitives.base import broadcast_shapes
from murni.primitives.reductions import reduce
from murni.transforms.control.while_loop import while_loop
from murni.transforms.jit.fast_eager import fast_eager


def add(x: Any, y: Any, /) -> Array:
    """x + y, elementwise. For booleans it is `or`."""
    x, y = promote_pair(x, y)
    return (ew.or_ if x.type.dtype.kind == "b" else ar.add).bind(x, y)


def subtract(x: Any, y: Any, /) -> Array:
    """x - y, elementwise."""
    return ar.sub.bind(*promote_pair(x, y))


def multiply(x: Any, y: Any, /) -> Array:
    """x * y, elementwise. For booleans it is `and`."""
    a, b = promote_pair(x, y)
    if (a is not x or b is not y) and not settings.current().strict and dtypes.kind(a.type.dtype) == "f":
        # XLA turns a product with a mask of its own shape into a selection. jax-md needs that to drop infinities.
        for mask, other in ((x, b), (y, a)):
            if _is_mask(mask) and broadcast_shapes(a.shape, b.shape) == mask.shape:
                return ew.select(mask, other, scalar(0.0, other.type.dtype, True))
    return (ew.and_ if a.type.dtype.kind == "b" else ar.mul).bind(a, b)


def _is_mask(x: Any) -> bool:
    return isinstance(x, Array | np.ndarray) and x.dtype.kind == "b" and x.ndim > 0


def divide(x1: Any, x2: Any, /) -> Array:
    """x1 / x2, elementwise, in floating point."""
    return ar.div.bind(*inexact_pair(x1, x2))


def negative(x: Any, /) -> Array:
    """-x, elementwise."""
    return ar.neg.bind(as_array(x))


def positive(x: Any, /) -> Array:
    """`x` as an Array."""
    return as_array(x)


def reciprocal(x: Any, /) -> Array:
    """1 / x, elementwise, in floating point."""
    return ar.div(1, as_inexact(x))


def square(x: Any, /) -> Array:
    """x * x, elementwise."""
    return ar.integer_pow(_numeric(x), 2)


def _numeric(x: Any) -> Array:
    return x if isinstance(x, Array) and kind(x) != "b" else promote_numeric(x)[0]


def absolute(x: Any, /) -> Array:
    """The magnitude of each element."""
    x = as_array(x)
    return x if kind(x) in "bu" else ar.abs_.bind(x)


def fabs(x: Any, /) -> Array:
    """The magnitude of each real element, in floating point."""
    require_real("fabs", x := as_inexact(x))
    return ar.abs_.bind(x)


def sign(x: Any, /) -> Array:
    """-1, 0 or 1 for real elements, and x / |x| for complex ones."""
    return ar.sign.bind(as_array(x))


def _refuse_overflow(x1: Any, x2: Any) -> None:
    """For operations where wrapping a Python integer would change the answer."""
    for value, other in ((x1, x2), (x2, x1)):
        if overflows(value, other):
            raise OverflowError(f"The integer {value} does not fit in {other.dtype}. Convert the array with .astype.")


def _division_operands(name: str, x1: Any, x2: Any) -> list[Array]:
    _refuse_overflow(x1, x2)
    operands = promote_numeric(x1, x2)
    require_real(name, *operands)
    return operands


def _is_positive(x: Array) -> bool:
    """Whether `x` is known to be a positive scalar, which spares a division its special cases."""
    return isinstance(x, Concrete) and not x.ndim and bool(x.buffer > 0)


def _rounds_up(rest: Array, divisor: Array) -> Array:
    """Where division toward zero, which left `rest`, is above the floor."""
    if _is_positive(divisor):
        return ew.lt(rest, 0)
    return ew.and_(ew.ne(rest, 0), ew.ne(ew.lt(rest, 0), ew.lt(divisor, 0)))


def _truncated_rest(x1: Array, x2: Array) -> Array:
    is_safe = kind(x1) == "f" or _is_positive(x2)
    return ar.rem(x1, x2 if is_safe else ew.select(ew.eq(x2, 0), 1, x2))


@fast_eager
def fmod(x1: Any, x2: Any, /) -> Array:
    """The remainder of division toward zero, which has the sign of `x1`."""
    return _truncated_rest(*_division_operands("fmod", x1, x2))


@fast_eager
def remainder(x1: Any, x2: Any, /) -> Array:
    """x1 % x2, which has the sign of `x2`. An integer modulo zero is zero."""
    x1, x2 = _division_operands("remainder", x1, x2)
    rest = _truncated_rest(x1, x2)
    return rest if kind(rest) == "u" else ew.select(_rounds_up(rest, x2), ar.add(rest, x2), rest)


@fast_eager
def floor_divide(x1: Any, x2: Any, /) -> Array:
    """x1 // x2, elementwise. An integer divided by zero is zero."""
    x1, x2 = _division_operands("floor_divide", x1, x2)
    dtype, is_float, x1, x2 = x1.dtype, kind(x1) == "f", widened(x1), widened(x2)
    if kind(x1) == "u":
        quotient = ar.div(x1, x2)
    else:
        rest = ar.rem(x1, x2)
        quotient = ar.round_(ar.div(ar.sub(x1, rest), x2)) if is_float else ar.div(x1, x2)
        quotient = ew.select(_rounds_up(rest, x2), ar.sub(quotient, 1), quotient)
    if not _is_positive(x2):
        quotient = ew.select(ew.eq(x2, 0), ar.floor(ar.div(x1, x2)) if is_float else 0, quotient)
    return ew.convert(quotient, dtype, quotient.type.weak)


def divmod(x1: Any, x2: Any, /) -> tuple[Array, Array]:
    """(x1 // x2, x1 % x2)."""
    return floor_divide(x1, x2), remainder(x1, x2)


_MOST_SQUARED = 64  # Repeated squaring of a float loses about half this many ULP.


def _evaluate_wrapping_pow(base: NumpyArray, exponent: NumpyArray) -> NumpyArray:
    negative = exponent < 0
    return np.power(base, np.where(negative, exponent & 1, exponent)) * (~negative | (np.abs(base) == 1))


def _expand_wrapping_pow(base: Array, exponent: Array) -> Array:
    bits = 8 * base.itemsize - 2  # The powers of an odd number repeat after 2 ** bits of them.
    result, factor = ew.select(ew.ne(ew.and_(exponent, 1), 0), base, 1), base
    for bit in range(1, bits):
        factor = ar.mul(factor, factor)
        result = ew.select(ew.ne(ew.and_(exponent, 1 << bit), 0), ar.mul(result, factor), result)
    # Large powers of even numbers wrap to zero, and negative powers round to it.
    vanishes = ew.and_(ew.ge(exponent, 1 << bits), ew.eq(ew.and_(base, 1), 0))
    if kind(base) == "i":
        vanishes = ew.or_(vanishes, ew.and_(ew.lt(exponent, 0), ew.ne(ar.abs_(base), 1)))
    return ew.select(vanishes, 0, result)


_wrapping_pow = ew.elementwise("wrapping_pow", _evaluate_wrapping_pow, "iu", costly=True, expand=_expand_wrapping_pow)


def _narrow_exponent(exponent: Array, base: Array) -> Array:
    """An exponent that fits the type of `base` and gives the same wrapped power."""
    period = 1 << (8 * base.itemsize - 2)
    large = ew.or_(ew.and_(exponent, period - 1), period)
    small = ar.max_(exponent, ew.or_(exponent, -2)) if kind(exponent) == "i" else exponent  # -1 or -2 if negative.
    return ew.select(ew.ge(exponent, period), large, small)


@fast_eager
def _whole_power(base: Array, exponent: Any) -> Array:
    """A real float to an integer power, whose parity survives even where the float type cannot hold the integer."""
    wide = widened(base)
    rounded: Any = (
        ew.convert(exponent, wide.dtype, exponent.type.weak) if isinstance(exponent, Array) else float(exponent)
    )
    mirrored = ew.and_(ew.lt(wide, 0), as_array(abs(rounded) >= 2.0 ** np.finfo(wide.dtype).nmant))
    result = tr.pow_(ew.select(mirrored, ar.neg(wide), wide), rounded)
    result = ew.select(ew.and_(mirrored, as_array(exponent & 1 == 1)), ar.neg(result), result)
    return ew.convert(result, base.dtype, result.type.weak)


def power(x1: Any, x2: Any, /) -> Array:
    """x1 ** x2, elementwise. A small static integer exponent becomes multiplications. Integers wrap."""
    if isinstance(x2, int | np.integer):
        base, count = _numeric(x1), operator.index(x2)
        is_long = abs(count) > _MOST_SQUARED and kind(base) == "f"
        return _whole_power(base, count) if is_long else ar.integer_pow(base, count)
    if type(x2) is float and x2 == 2 and isinstance(x1, Array) and kind(x1) in "fc":
        return ar.integer_pow(x1, 2)
    base, exponent = promote_numeric(x1, x2)
    is_whole = dtypes.is_integer(joined_type(x2)[0])
    if kind(base) in "iu":
        if is_whole and (given := as_array(x2)).itemsize > base.itemsize:
            exponent = ew.convert(_narrow_exponent(given, base), base.dtype, exponent.type.weak)
        return _wrapping_pow.bind(base, exponent)
    if is_whole and kind(base) == "f":
        return _whole_power(base, as_array(x2))
    # As in JAX, a strong integer exponent makes the result strong.
    return tr.pow_.bind(base, exponent if joined_type(x2)[1] else strong(exponent))


def float_power(x: Any, y: Any, /) -> Array:
    """x ** y, elementwise, in floating point."""
    return tr.pow_.bind(*inexact_pair(x, y))


def maximum(x: Any, y: Any, /) -> Array:
    """The larger of each pair. NaN wins."""
    _refuse_overflow(x, y)
    x, y = promote_pair(x, y)
    return ew.select(ew.or_(greater(x, y), isnan(x)), x, y) if kind(x) == "c" else ar.max_.bind(x, y)


def minimum(x: Any, y: Any, /) -> Array:
    """The smaller of each pair. NaN wins."""
    _refuse_overflow(x, y)
    x, y = promote_pair(x, y)
    return ew.select(ew.or_(greater(y, x), isnan(x)), x, y) if kind(x) == "c" else ar.min_.bind(x, y)


@fast_eager
def fmax(x1: Any, x2: Any) -> Array:
    """The larger of each pair. NaN loses."""
    x1, x2 = promote_pair(x1, x2)
    return ew.where(ew.or_(greater(x1, x2), isnan(x2)), x1, x2)


@fast_eager
def fmin(x1: Any, x2: Any) -> Array:
    """The smaller of each pair. NaN loses."""
    x1, x2 = promote_pair(x1, x2)
    return ew.where(ew.or_(greater(x2, x1), isnan(x2)), x1, x2)


def _rounded(primitive: ew.Elementwise, x: Any) -> Array:
    x = as_array(x)
    return x if kind(x) in "biu" else primitive.bind(x)


def floor(x: Any, /) -> Array:
    """Each element rounded down."""
    return _rounded(ar.floor, x)


def ceil(x: Any, /) -> Array:
    """Each element rounded up."""
    return _rounded(ar.ceil, x)


@fast_eager
def trunc(x: Any) -> Array:
    """Each element rounded toward zero."""
    x = as_array(x)
    return x if kind(x) in "biu" else ew.select(ew.lt(x, 0), ar.ceil(x), ar.floor(x))


def rint(x: Any, /) -> Array:
    """Each element rounded to the nearest integer, with halves to even, in floating point."""
    x = as_array(x)
    return round(x) if kind(x) in "fc" else ew.convert(x, dtypes.float64 if x.itemsize == 8 else dtypes.default_float())


@fast_eager
def round(a: Any, decimals: int = 0, out: None = None) -> Array:
    """Each element rounded to `decimals` places, with halves to even."""
    refuse_out("round", out)
    a, decimals = as_array(a), operator.index(decimals)
    if kind(a) == "c":
        return ew.complex_(round(ew.real(a), decimals), round(ew.imag(a), decimals))
    if kind(a) != "f":
        return a if decimals >= 0 else _round_integers(a, 10**-decimals)
    if decimals == 0:
        return ar.round_.bind(a)
    wide = widened(a)
    factor = 10.0 ** min(abs(decimals), int(math.log10(np.finfo(wide.dtype).max)))
    forth, back = (ar.mul, ar.div) if decimals > 0 else (ar.div, ar.mul)
    scaled = forth(wide, factor)
    rounded = ew.select(isinf(scaled), ar.round_(wide), back(ar.round_(scaled), factor))
    return ew.convert(rounded, a.dtype, a.type.weak)


def _round_integers(a: Array, unit: int) -> Array:
    if overflows(unit, a):
        return shapes.zeros(a.type)
    quotient, rest = divmod(a, unit)
    up = ew.gt(ar.add(rest, ew.and_(quotient, 1)), unit // 2)
    return ar.mul(ew.select(up, ar.add(quotient, 1), quotient), unit)


def modf(x: Any, /, out: None = None) -> tuple[Array, Array]:
    """The fractional and the integral part of each element, both with its sign."""
    refuse_out("modf", out)
    whole = trunc(x := as_inexact(x))
    return ew.select(isinf(x), 0, ar.sub(x, whole)), whole


def gcd(x1: Any, x2: Any) -> Array:
    """The greatest common divisor of each pair of integers."""
    x1, x2 = promote_pair(x1, x2)
    if kind(x1) not in "iu":
        raise ValueError(f"gcd and lcm take integers, not {x1.dtype}. Convert them with .astype(int).")

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        done = ew.eq(pair[1], 0)
        return ew.select(done, *pair), ew.select(done, 0, ar.rem(*pair))

    shape = broadcast_shapes(x1.shape, x2.shape)
    start = tuple(shapes.broadcast_to(ew.convert(x, x.dtype, x1.type.weak and x2.type.weak), shape) for x in (x1, x2))
    return absolute(while_loop(lambda pair: reduce(ew.ne(pair[1], 0), "or", range(len(shape))), step, start)[0])


def lcm(x1: Any, x2: Any) -> Array:
    """The least common multiple of each pair of integers."""
    x1, x2 = promote_pair(x1, x2)
    return ar.mul(absolute(x1), absolute(floor_divide(x2, gcd(x1, x2))))


def real(val: Any, /) -> Array:
    """The real part of each element."""
    val = as_array(val)
    return ew.real.bind(val) if kind(val) == "c" else val


def imag(val: Any, /) -> Array:
    """The imaginary part of each element."""
    val = as_array(val)
    return ew.imag.bind(val) if kind(val) == "c" else shapes.zeros(val.type)


def conjugate(x: Any, /) -> Array:
    """The complex conjugate of each element."""
    return ew.conj(as_array(x))


@fast_eager
def heaviside(x1: Any, x2: Any, /) -> Array:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x1, x2 = inexact_pair(x1, x2)
    return ew.select(ew.eq(x1, 0), x2, ar.max_(ar.sign(x1), 0))
