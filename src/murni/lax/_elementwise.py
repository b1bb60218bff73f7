"""Elementwise arithmetic, comparison and selection. Operands share a dtype; only weak ones give way."""

import builtins
import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes, tree
from murni.core.array import Array, as_array, is_array_like
from murni.core.skeleton import split
from murni.lax._common import ArrayLike, matched, require
from murni.primitives import arithmetic, control, elementwise, transcendental
from murni.primitives.elementwise import and_, convert, or_, where
from murni.primitives.shapes import broadcast_to, zeros
from murni.transforms.custom.derivatives import custom_jvp


class RoundingMethod(enum.IntEnum):
    """Where `round` sends a half."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


class AccuracyMode(enum.Enum):
    """A request for accuracy. Murni has one implementation of each function, and always uses it."""

    HIGHEST = 1
    DEFAULT = 2


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The error that a caller would accept from a function."""

    atol: float = 0.0
    rtol: float = 0.0
    ulps: int = 0


def _named(function: Any, name: str, doc: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, operation: Callable[..., Array], doc: str) -> Callable[..., Array]:
    return _named(lambda x: operation(as_array(x)), name, doc)


def _approximate(name: str, operation: Callable[..., Array], doc: str) -> Callable[..., Array]:
    return _named(lambda x, *, accuracy=None: operation(as_array(x)), name, doc)


def _binary(name: str, operation: Callable[..., Array], doc: str) -> Callable[..., Array]:
    return _named(lambda x, y: operation(*matched(x, y)), name, doc)


def _extreme(operation: Callable[..., Array], beats: Callable[..., Array]) -> Callable[..., Array]:
    def extreme(x: Array, y: Array) -> Array:
        if dtypes.kind(x.dtype) != "c":
            return operation(x, y)
        (a, b), (c, d) = ((elementwise.real(z), elementwise.imag(z)) for z in (x, y))
        wins = elementwise.select(elementwise.eq(a, c), beats(b, d), beats(a, c))
        return elementwise.select(or_(wins, elementwise.ne(x, x)), x, y)

    return extreme


def _conj(x: Array) -> Array:
    return elementwise.conj(x) if dtypes.kind(x.dtype) == "c" else elementwise.complex_(x, 0)


neg = _unary("neg", arithmetic.neg, "-x.")
sign = _unary("sign", arithmetic.sign, "-1, 0 or 1; zeros and NaN stay as they are, and a complex x gives x / |x|.")
abs = _unary("abs", arithmetic.abs_, "|x|.")
floor = _unary("floor", arithmetic.floor, "The greatest whole number that is not above x.")
ceil = _unary("ceil", arithmetic.ceil, "The least whole number that is not below x.")
is_finite = _unary("is_finite", arithmetic.is_finite, "Whether x is neither infinite nor NaN.")
square = _unary("square", lambda x: arithmetic.integer_pow(x, 2), "x * x.")
reciprocal = _unary("reciprocal", lambda x: arithmetic.integer_pow(x, -1), "1 / x.")
real = _unary("real", elementwise.real, "The real part of a complex x.")
imag = _unary("imag", elementwise.imag, "The imaginary part of a complex x.")
conj = _unary("conj", _conj, "The complex conjugate, which is complex even for a real x.")
bitwise_not = _unary("bitwise_not", elementwise.not_, "Every bit of x flipped.")
population_count = _unary("population_count", arithmetic.population_count, "How many bits of x are set.")
clz = _unary("clz", arithmetic.clz, "How many zero bits stand before the first set bit of x.")
asin = _unary("asin", transcendental.asin, "The inverse sine.")
acos = _unary("acos", transcendental.acos, "The inverse cosine.")
atan = _unary("atan", transcendental.atan, "The inverse tangent.")
sinh = _unary("sinh", transcendental.sinh, "The hyperbolic sine.")
cosh = _unary("cosh", transcendental.cosh, "The hyperbolic cosine.")
asinh = _unary("asinh", transcendental.asinh, "The inverse hyperbolic sine.")
acosh = _unary("acosh", transcendental.acosh, "The inverse hyperbolic cosine.")
atanh = _unary("atanh", transcendental.atanh, "The inverse hyperbolic tangent.")
erf = _unary("erf", transcendental.erf, "The error function.")
erfc = _approximate("erfc", transcendental.erfc, "1 - erf(x), accurate for large x.")
sqrt = _approximate("sqrt", transcendental.sqrt, "The square root.")
rsqrt = _approximate("rsqrt", transcendental.rsqrt, "1 / sqrt(x).")
cbrt = _approximate("cbrt", transcendental.cbrt, "The cube root.")
exp = _approximate("exp", transcendental.exp, "e ** x.")
exp2 = _approximate("exp2", lambda x: transcendental.pow_(2, x), "2 ** x.")
expm1 = _approximate("expm1", transcendental.expm1, "exp(x) - 1, accurate near zero.")
log = _approximate("log", transcendental.log, "The natural logarithm.")
log1p = _approximate("log1p", transcendental.log1p, "log(1 + x), accurate near zero.")
logistic = _approximate("logistic", transcendental.logistic, "1 / (1 + exp(-x)).")
sin = _approximate("sin", transcendental.sin, "The sine.")
cos = _approximate("cos", transcendental.cos, "The cosine.")
tan = _approximate("tan", transcendental.tan, "The tangent.")
tanh = _approximate("tanh", transcendental.tanh, "The hyperbolic tangent.")
add = _binary("add", arithmetic.add, "x + y.")
sub = _binary("sub", arithmetic.sub, "x - y.")
div = _binary("div", arithmetic.div, "x / y. Integers round toward zero, and one over zero has every bit set.")
rem = _binary("rem", arithmetic.rem, "The remainder of `div`, which has the sign of x.")
max = _binary("max", _extreme(arithmetic.max_, elementwise.gt), "The greater one, or NaN. Real parts decide first.")
min = _binary("min", _extreme(arithmetic.min_, elementwise.lt), "The lesser one, or NaN. Real parts decide first.")
atan2 = _binary("atan2", transcendental.atan2, "The angle of the point with ordinate x and abscissa y.")
complex = _binary("complex", elementwise.complex_, "x + iy.")
eq = _binary("eq", elementwise.eq, "x == y.")
ne = _binary("ne", elementwise.ne, "x != y.")
lt = _binary("lt", elementwise.lt, "x < y.")
le = _binary("le", elementwise.le, "x <= y.")
gt = _binary("gt", elementwise.gt, "x > y.")
ge = _binary("ge", elementwise.ge, "x >= y.")
bitwise_and = _binary("bitwise_and", and_, "x & y.")
bitwise_or = _binary("bitwise_or", or_, "x | y.")
bitwise_xor = _binary("bitwise_xor", elementwise.xor, "x ^ y.")
shift_left = _binary("shift_left", arithmetic.shift_left, "x << y.")
shift_right_logical = _binary("shift_right_logical", arithmetic.shift_right_logical, "x >> y, filling with zeros.")
shift_right_arithmetic = _binary(
    "shift_right_arithmetic", arithmetic.shift_right_arithmetic, "x >> y, filling with the top bit."
)


def mul(x: ArrayLike, y: ArrayLike, *, out_dtype: Any = None) -> Array:
    """x * y, computed in `out_dtype` if that is given."""
    operands = matched(x, y)
    if out_dtype is not None:
        operands = [convert(operand, dtypes.explicit(out_dtype)) for operand in operands]
    return arithmetic.mul(*operands)


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """x ** y for a floating or complex x. The exponent may be of an integer type."""
    if dtypes.is_integer(dtypes.inferred(y.dtype) if hasattr(y, "dtype") else dtypes.bool_):
        y = convert(as_array(y), as_array(x).dtype, True)
    return transcendental.pow_(*matched(x, y))


def integer_pow(x: ArrayLike, y: int) -> Array:
    """x ** y for a static integer y, by repeated multiplication."""
    return arithmetic.integer_pow(as_array(x), operator.index(y))


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """The nearest whole number."""
    x = elementwise.stop_gradient(as_array(x))
    even = arithmetic.round_(x)
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return even
    return elementwise.select(eq(abs(sub(x, even)), 0.5), add(x, mul(sign(x), 0.5)), even)


@custom_jvp
def _clamp(low: Array, x: Array, high: Array) -> Array:
    return arithmetic.clamp(x, low, high)


@_clamp.defjvp
def _clamp_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (low, x, high), result = primals, _clamp(*primals)
    tangent = zeros(result.type)
    for active, own in zip((and_(lt(x, low), lt(low, high)), and_(lt(low, x), lt(x, high)), lt(high, x)), tangents):
        tangent = elementwise.select(active, own, tangent)
    return result, tangent


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """x moved into the range from `min` to `max`. Exactly at a bound, the derivative is zero."""
    low, x, high = matched(min, x, max)
    return _clamp(low, x, high) if dtypes.is_inexact(x.dtype) else arithmetic.clamp(x, low, high)


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """`on_true` where the boolean `pred` is true, else `on_false`. The other side gets exactly zero gradient."""
    return where(as_array(pred), *matched(on_true, on_false))


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """For each element, `cases[which]`. A number out of range chooses the first or the last."""
    which = as_array(which)
    is_boolean = which.dtype == dtypes.bool_
    require(
        cases and (len(cases) <= 2 or not is_boolean), "select_n needs one case or more; two at most for a boolean."
    )
    require(
        is_boolean or dtypes.is_integer(which.dtype), f"select_n chooses by integers or booleans, not {which.type}."
    )
    options = matched(*cases)

    def among(start: int, stop: int) -> Array:
        if stop - start == 1:
            return options[start]
        middle = (start + stop) // 2
        return where(which if is_boolean else ge(which, middle), among(middle, stop), among(start, middle))

    result = among(0, builtins.min(len(options), int(dtypes.highest(which.dtype)) + 1))
    return broadcast_to(result, which.shape) if which.ndim > result.ndim else result


def stop_gradient(x: Any) -> Any:
    """The tree `x`, which differentiation treats as a constant."""

    def stopped(leaf: Any) -> Any:
        if not is_array_like(leaf):
            return leaf
        array = as_array(leaf)
        return elementwise.stop_gradient(array) if dtypes.is_inexact(array.dtype) else leaf

    return tree.tree_map(stopped, x)


def optimization_barrier(operand: Any, /) -> Any:
    """The tree `operand`, unchanged. The compiler shares and moves nothing across this point."""
    arrays, skeleton = split(operand)
    return skeleton.fill(control.barrier(*arrays))
