"""Elementwise functions whose results are rounded approximations."""

import math
from collections.abc import Callable

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.core.primitive import Rule
from murni.primitives.arithmetic import add, div, integer_pow, mul, neg, sub
from murni.primitives.base import scipy_module
from murni.primitives.elementwise import Elementwise, and_, elementwise, eq, in_float32_if_half, select


def _rounded(name: str, evaluate: Rule, tangents: list[Rule], kinds: str = "fc") -> Elementwise:
    return elementwise(name, in_float32_if_half(evaluate), kinds, tangents=tangents, costly=True)


def _function(name: str, evaluate: Rule, slope: Callable[[Array, Array], Array], kinds: str = "fc") -> Elementwise:
    """A function of one operand x, whose derivative is `slope(x, result)`."""
    return _rounded(name, evaluate, [lambda t, y, x: mul(t, slope(x, y))], kinds)


def _square(x: Array) -> Array:
    return integer_pow(x, 2)


def _one_minus_square(x: Array) -> Array:
    return mul(sub(1, x), add(1, x))


def _evaluate_logistic(x: NumpyArray) -> NumpyArray:
    if dtypes.kind(x.dtype) == "c":
        return 1 / (1 + np.exp(-x))
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _evaluate_log1p(x: NumpyArray) -> NumpyArray:
    # NumPy's complex log1p loses the real part of small operands.
    return scipy_module("special").log1p(x) if dtypes.kind(x.dtype) == "c" else np.log1p(x)


def _gaussian(x: Array, sign: int) -> Array:
    return mul(sign * 2 / math.sqrt(math.pi), exp(neg(_square(x))))


sqrt = _function("sqrt", np.sqrt, lambda x, y: div(0.5, y))
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x), lambda x, y: mul(mul(-0.5, y), _square(y)))
cbrt = _function("cbrt", np.cbrt, lambda x, y: div(1 / 3, _square(y)), "f")
exp: Elementwise = _function("exp", np.exp, lambda x, y: y)
expm1 = _function("expm1", np.expm1, lambda x, y: exp(x))
log = _rounded("log", np.log, [lambda t, y, x: div(t, x)])
log1p = _rounded("log1p", _evaluate_log1p, [lambda t, y, x: div(t, add(x, 1))])
logistic = _function("logistic", _evaluate_logistic, lambda x, y: mul(y, sub(1, y)))
sin: Elementwise = _function("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = _function("cos", np.cos, lambda x, y: neg(sin(x)))
tan = _function("tan", np.tan, lambda x, y: add(1, _square(y)))
asin = _function("asin", np.arcsin, lambda x, y: rsqrt(_one_minus_square(x)))
acos = _function("acos", np.arccos, lambda x, y: neg(rsqrt(_one_minus_square(x))))
atan = _function("atan", np.arctan, lambda x, y: div(1, add(1, _square(x))))
sinh: Elementwise = _function("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = _function("cosh", np.cosh, lambda x, y: sinh(x))
tanh = _function("tanh", np.tanh, lambda x, y: sub(1, _square(y)))
asinh = _function("asinh", np.arcsinh, lambda x, y: div(1, cosh(y)))
acosh = _function("acosh", np.arccosh, lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(add(x, 1))))
atanh = _function("atanh", np.arctanh, lambda x, y: div(1, _one_minus_square(x)))
erf = _function("erf", lambda x: scipy_module("special").erf(x), lambda x, y: _gaussian(x, 1), "f")
erfc = _function("erfc", lambda x: scipy_module("special").erfc(x), lambda x, y: _gaussian(x, -1), "f")
atan2 = _rounded(
    "atan2",
    np.arctan2,
    [
        lambda t, _, y, x: mul(t, div(x, add(_square(x), _square(y)))),
        lambda t, _, y, x: mul(t, div(neg(y), add(_square(x), _square(y)))),
    ],
    "f",
)


def _pow_base_tangent(tangent: Array, result: Array, x: Array, y: Array) -> Array:
    # x ** 0 is constant even at x = 0, where x ** -1 is not finite.
    return mul(tangent, mul(y, pow_(select(and_(eq(x, 0), eq(y, 0)), 1, x), sub(y, 1))))


pow_: Elementwise = _rounded(
    "pow",
    np.power,
    [_pow_base_tangent, lambda t, result, x, y: mul(t, mul(log(select(eq(x, 0), 1, x)), result))],
)
