"""Elementwise functions whose results are rounded approximations."""

import math
from collections.abc import Callable

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.core.primitive import Rule
from murni.primitives.arithmetic import abs_, add, div, integer_pow, max_, mul, neg, sign, sub
from murni.primitives.base import scipy_module
from murni.primitives.elementwise import (
    Elementwise,
    and_,
    complex_,
    convert,
    elementwise,
    eq,
    gt,
    imag,
    in_float32_if_half,
    real,
    select,
)
from murni.primitives.shapes import full


def _rounded(name: str, evaluate: Rule, tangents: list[Rule], kinds: str = "fc") -> Elementwise:
    return elementwise(name, in_float32_if_half(evaluate), kinds, tangents=tangents, costly=True)


def _function(name: str, evaluate: Rule, slope: Callable[[Array, Array], Array], kinds: str = "fc") -> Elementwise:
    """A function of one operand x, whose derivative is `slope(x, result)`."""
    return _rounded(name, evaluate, [lambda t, y, x: mul(t, slope(x, y))], kinds)


def _in_float32(tangent: Rule) -> Rule:
    """A tangent rule of (t, *operands), for one whose parts would overflow or lose their digits in a half type."""

    def rule(t: Array, result: Array, *operands: Array) -> Array:
        wide = [convert(x, dtypes.computed_in(x.dtype), x.type.weak) for x in (t, *operands)]
        share = tangent(*wide)
        return convert(share, result.dtype, share.type.weak)

    return rule


def _is_complex(x: Array) -> bool:
    return dtypes.kind(x.dtype) == "c"


def _square(x: Array) -> Array:
    return integer_pow(x, 2)


def _one_plus(x: Array) -> Array:
    return sub(x, -1)  # Unlike a sum, this keeps an imaginary part of -0, which picks the side of a branch cut.


def _one_minus(x: Array) -> Array:
    return neg(sub(x, 1))


def _asin_slope(x: Array) -> Array:
    if _is_complex(x):
        return mul(rsqrt(_one_minus(x)), rsqrt(_one_plus(x)))
    return rsqrt(mul(sub(1, x), add(1, x)))


def _atanh_slope(x: Array) -> Array:
    return div(div(1, sub(1, x)), add(1, x))


def _times_i(z: Array) -> Array:
    return complex_(neg(imag(z)), real(z))


def _asinh_tangent(t: Array, x: Array) -> Array:
    if _is_complex(x):
        return mul(t, _asin_slope(_times_i(x)))
    huge = gt(abs_(x), 1e9)  # From here on, 1 + x * x rounds to x * x.
    return div(t, select(huge, abs_(x), sqrt(add(1, _square(select(huge, 0, x))))))


def _atan_tangent(t: Array, x: Array) -> Array:
    return mul(t, _atanh_slope(_times_i(x))) if _is_complex(x) else div(t, add(1, _square(x)))


def _over_squares(x: Array, y: Array) -> Array:
    """x / (x * x + y * y), with the operands scaled by a power of two where their squares would leave the range."""
    size, limit = max_(abs_(x), abs_(y)), 2.0 ** (3 * np.finfo(x.dtype).maxexp // 8)
    scale = select(gt(size, limit), limit**-2, select(gt(size, 1 / limit), 1, full((), limit**2, x.dtype, True)))
    x, y = (mul(select(eq(size, math.inf), sign(v), v), scale) for v in (x, y))
    return mul(div(x, add(_square(x), _square(y))), select(eq(size, math.inf), 0, scale))


def _evaluate_logistic(x: NumpyArray) -> NumpyArray:
    if dtypes.kind(x.dtype) == "c":
        small = np.exp(np.where(x.real < 0, x, -x))
        return np.where(x.real < 0, small, 1) / (1 + small)
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _evaluate_log1p(x: NumpyArray) -> NumpyArray:
    # NumPy's complex log1p loses the real part of small operands.
    return scipy_module("special").log1p(x) if dtypes.kind(x.dtype) == "c" else np.log1p(x)


def _evaluate_expm1(x: NumpyArray) -> NumpyArray:
    if dtypes.kind(x.dtype) != "c":
        return np.expm1(x)
    return np.where(x.real < 1, np.expm1(x), np.exp(x) - 1)  # NumPy's multiplies an overflow by zero.


def _gaussian(direction: int) -> Rule:
    return _in_float32(lambda t, x: mul(t, mul(direction * 2 / math.sqrt(math.pi), exp(neg(_square(x))))))


def _saturating_slope(name: str, formula: Rule, exact: Rule, growth: Callable[[Array], Array]) -> Rule:
    """The slope of a function whose result y levels off, where a formula in y alone would cancel to nothing.

    It is a primitive of (x, y), so that its own slope, which is `growth(y)` times itself, cancels no more.
    """

    def expand(x: Array, y: Array) -> Array:
        return convert(exact(*(convert(own, dtypes.computed_in(x.dtype)) for own in (x, y))), x.dtype)

    def evaluate(x: NumpyArray, y: NumpyArray) -> NumpyArray:
        return formula(np.exp(-np.abs(x)))

    tangents = [lambda t, slope, x, y: mul(t, mul(slope, growth(y))), None]
    return elementwise(name, in_float32_if_half(evaluate), "f", tangents=tangents, costly=True, expand=expand)


_real_tanh_slope = _saturating_slope(
    "tanh_slope",
    lambda small: np.square(2 * small / (1 + small * small)),
    lambda x, y: mul(exp(mul(abs_(x), -2)), _square(add(abs_(y), 1))),
    lambda y: mul(y, -2),
)
_real_logistic_slope = _saturating_slope(
    "logistic_slope",
    lambda small: small / np.square(1 + small),
    lambda x, y: mul(exp(neg(abs_(x))), _square(max_(y, sub(1, y)))),
    lambda y: sub(1, mul(y, 2)),
)


def _tanh_slope(x: Array, y: Array) -> Array:
    return _real_tanh_slope(x, y) if dtypes.kind(x.dtype) == "f" else _square(div(1, cosh(x)))


def _logistic_slope(x: Array, y: Array) -> Array:
    return _real_logistic_slope(x, y) if dtypes.kind(x.dtype) == "f" else mul(y, logistic(neg(x)))


sqrt = _function("sqrt", np.sqrt, lambda x, y: div(0.5, y))
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x), lambda x, y: mul(mul(-0.5, y), _square(y)))
cbrt = _function("cbrt", np.cbrt, lambda x, y: div(1 / 3, _square(y)), "f")
exp: Elementwise = _function("exp", np.exp, lambda x, y: y)
expm1 = _function("expm1", _evaluate_expm1, lambda x, y: exp(x))
log = _rounded("log", np.log, [lambda t, y, x: div(t, x)])
log1p = _rounded("log1p", _evaluate_log1p, [lambda t, y, x: div(t, add(x, 1))])
logistic = _function("logistic", _evaluate_logistic, _logistic_slope)
sin: Elementwise = _function("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = _function("cos", np.cos, lambda x, y: neg(sin(x)))
tan = _function("tan", np.tan, lambda x, y: _square(div(1, cos(x))) if _is_complex(x) else add(1, _square(y)))
asin = _function("asin", np.arcsin, lambda x, y: _asin_slope(x))
acos = _function("acos", np.arccos, lambda x, y: neg(_asin_slope(x)))
atan = _rounded("atan", np.arctan, [_in_float32(_atan_tangent)])
sinh: Elementwise = _function("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = _function("cosh", np.cosh, lambda x, y: sinh(x))
tanh = _function("tanh", np.tanh, _tanh_slope)
asinh = _rounded("asinh", np.arcsinh, [_in_float32(_asinh_tangent)])
acosh = _function("acosh", np.arccosh, lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(_one_plus(x))))
atanh = _function("atanh", np.arctanh, lambda x, y: _atanh_slope(x))
erf = _rounded("erf", lambda x: scipy_module("special").erf(x), [_gaussian(1)], "f")
erfc = _rounded("erfc", lambda x: scipy_module("special").erfc(x), [_gaussian(-1)], "f")
atan2 = _rounded(
    "atan2",
    np.arctan2,
    [
        _in_float32(lambda t, y, x: mul(t, _over_squares(x, y))),
        _in_float32(lambda t, y, x: mul(t, neg(_over_squares(y, x)))),
    ],
    "f",
)


def _pow_base_tangent(tangent: Array, x: Array, y: Array) -> Array:
    # x ** 0 is constant even at x = 0, where x ** -1 is not finite.
    return mul(tangent, mul(y, pow_(select(and_(eq(x, 0), eq(y, 0)), 1, x), sub(y, 1))))


pow_: Elementwise = _rounded(
    "pow",
    np.power,
    [_in_float32(_pow_base_tangent), lambda t, result, x, y: mul(t, mul(log(select(eq(x, 0), 1, x)), result))],
)
