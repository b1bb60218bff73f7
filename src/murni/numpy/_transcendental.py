"""Elementwise roots, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

from murni import lax
from murni.core.array import Array
from murni.lax._logarithms import log2_p, log10_p
from murni.numpy._arithmetic import imag, real
from murni.numpy._floats import binade
from murni.numpy._logic import greater_equal, isinf
from murni.numpy._promotion import as_inexact, inexact_pair, kind, require_real, widened
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives import transcendental as tr
from murni.transforms.jit.fast_eager import fast_eager


def _function(name: str, primitive: ew.Elementwise, meaning: str) -> Callable[[Any], Array]:
    def function(x: Any, /) -> Array:
        return primitive.bind(as_inexact(x))

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = f"The {meaning} of each element.", "murni.numpy"
    return function


sqrt = _function("sqrt", tr.sqrt, "square root")
cbrt = _function("cbrt", tr.cbrt, "real cube root")
exp = _function("exp", tr.exp, "exponential")
expm1 = _function("expm1", tr.expm1, "exponential, less one,")
log = _function("log", tr.log, "natural logarithm")
log1p = _function("log1p", tr.log1p, "natural logarithm of one more than the value")
log2 = _function("log2", log2_p, "base-2 logarithm")
log10 = _function("log10", log10_p, "base-10 logarithm")
sin = _function("sin", tr.sin, "sine")
cos = _function("cos", tr.cos, "cosine")
tan = _function("tan", tr.tan, "tangent")
arcsin = _function("arcsin", tr.asin, "inverse sine")
arccos = _function("arccos", tr.acos, "inverse cosine")
arctan = _function("arctan", tr.atan, "inverse tangent")
sinh = _function("sinh", tr.sinh, "hyperbolic sine")
cosh = _function("cosh", tr.cosh, "hyperbolic cosine")
tanh = _function("tanh", tr.tanh, "hyperbolic tangent")
arcsinh = _function("arcsinh", tr.asinh, "inverse hyperbolic sine")
arccosh = _function("arccosh", tr.acosh, "inverse hyperbolic cosine")
arctanh = _function("arctanh", tr.atanh, "inverse hyperbolic tangent")


def exp2(x: Any, /) -> Array:
    """2 ** x, elementwise."""
    return tr.pow_(2, as_inexact(x))


def arctan2(x1: Any, x2: Any, /) -> Array:
    """The angle of the point with ordinate `x1` and abscissa `x2`."""
    return tr.atan2.bind(*inexact_pair(x1, x2))


def angle(z: Any, deg: bool = False) -> Array:
    """The argument of each complex element, in radians or in degrees."""
    z = as_inexact(z)
    radians = tr.atan2(imag(z), real(z))
    return rad2deg(radians) if deg else radians


def deg2rad(x: Any, /) -> Array:
    """Degrees as radians."""
    return ar.mul(as_inexact(x), math.pi / 180)


def rad2deg(x: Any, /) -> Array:
    """Radians as degrees."""
    return ar.mul(as_inexact(x), 180 / math.pi)


def _narrowed(result: Array, like: Array) -> Array:
    return ew.convert(result, like.dtype, result.type.weak)


@fast_eager
def hypot(x1: Any, x2: Any, /) -> Array:
    """sqrt(x1 ** 2 + x2 ** 2), without overflow or underflow on the way. Its gradient at the origin is zero."""
    x1, x2 = inexact_pair(x1, x2)
    require_real("hypot", x1)
    x, y = widened(x1), widened(x2)
    scale = ar.max_(ar.abs_(ew.stop_gradient(x)), ar.abs_(ew.stop_gradient(y)))
    at_origin = ew.eq(scale, 0)
    power, inverse = binade(scale)
    squares = ar.add(ar.integer_pow(ar.mul(x, inverse), 2), ar.integer_pow(ar.mul(y, inverse), 2))
    length = ar.mul(ew.select(at_origin, 0, power), tr.sqrt(ew.select(at_origin, 1, squares)))
    return _narrowed(ew.select(ew.or_(isinf(x), isinf(y)), math.inf, length), x1)


def _add_exponentials(x1: Any, x2: Any, log_of_base: float) -> Array:
    x1, x2 = inexact_pair(x1, x2)
    x, y = widened(x1), widened(x2)
    # One comparison picks both, so each side is the same smooth function and every derivative holds at x == y.
    first = greater_equal(x, y)
    high, low = ew.select(first, x, y), ew.select(first, y, x)
    gap = ew.select(ew.and_(ew.eq(x, y), isinf(x)), 0, ar.sub(low, high))
    if log_of_base == 1:
        result = ar.add(high, tr.log1p(tr.exp(gap)))
    else:
        result = ar.add(high, ar.div(tr.log1p(exp2(gap)), log_of_base))  # Exact for equal operands.
    if kind(result) == "c":
        turn, phase = 2 * math.pi / log_of_base, ew.imag(result)
        result = ew.complex_(ew.real(result), ar.sub(phase, ar.mul(ar.round_(ar.div(phase, turn)), turn)))
    return _narrowed(result, x1)


@fast_eager
def logaddexp(x1: Any, x2: Any, /) -> Array:
    """log(exp(x1) + exp(x2)), without overflow."""
    return _add_exponentials(x1, x2, 1)


@fast_eager
def logaddexp2(x1: Any, x2: Any, /) -> Array:
    """log2(2 ** x1 + 2 ** x2), without overflow."""
    return _add_exponentials(x1, x2, math.log(2))


def _even_function(x: Array, coefficient: Callable[[int], float], formula: Callable[[Array], Array]) -> Array:
    """`formula(x)`, but near zero, where its derivatives fail, the series with these coefficients of x ** (2 n)."""
    near = ew.lt(ar.abs_(x), 0.5)
    square, terms = ar.integer_pow(ew.select(near, x, 0), 2), 9 if x.itemsize >= 8 else 6
    series: Any = coefficient(terms - 1)
    for n in reversed(range(terms - 1)):
        series = ar.add(ar.mul(series, square), coefficient(n))
    return ew.select(near, series, formula(ew.select(near, 1, x)))


@fast_eager
def sinc(x: Any, /) -> Array:
    """sin(pi x) / (pi x), which is 1 at zero."""
    x = as_inexact(x)
    arc = ar.mul(widened(x), math.pi)
    value = _even_function(arc, lambda n: (-1) ** n / math.factorial(2 * n + 1), lambda t: ar.div(tr.sin(t), t))
    return _narrowed(value, x)


@fast_eager
def i0(x: Any) -> Array:
    """The modified Bessel function of the first kind and order zero."""
    require_real("i0", x := as_inexact(x))

    def unscaled(t: Array) -> Array:
        root = tr.exp(ar.mul(ar.abs_(t), 0.5))  # exp(|t|) alone would overflow before the result does.
        return ew.select(isinf(t), math.inf, ar.mul(ar.mul(lax.bessel_i0e(t), root), root))

    return _narrowed(_even_function(widened(x), lambda n: (2**n * math.factorial(n)) ** -2, unscaled), x)
