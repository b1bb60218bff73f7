"""The tail of the error function, its inverse, and the quantiles of the normal distribution."""

import math
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.lax._special.series import INF, Fit, first_of, polynomial, special_function
from murni.primitives.arithmetic import abs_, add, min_, mul, neg, sub
from murni.primitives.elementwise import eq, lt, select
from murni.primitives.transcendental import exp, log, sqrt

# Giles, "Approximating the erfinv function" (2010): erfinv(x) / x in single precision, in terms of -log(1 - x**2).
_CENTRE_32 = (
    1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087,
    -4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08,
)  # fmt: skip
_TAIL_32 = (
    2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773,
    -0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257,
)  # fmt: skip


_erfc_envelope = Fit(0, 1, lambda special, t: special.erfcx(2 / t - 2) / t)


def scaled_erfc(x: Array) -> Array:
    """exp(x ** 2) * erfc(x), for `x` of 0 or more."""
    t = 2 / (2 + x)
    return t * _erfc_envelope(t)


def _erf_inv_ratio(special: Any, w: NumpyArray) -> NumpyArray:
    x = np.sqrt(-np.expm1(-w))
    return np.where(w < 1, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


_centre_64 = Fit(0, 5, _erf_inv_ratio)
_tail_64 = Fit(2.2, 6.1, lambda special, root: _erf_inv_ratio(special, root * root))


def _erf_inv(x: Array) -> Array:
    w = neg(log(mul(sub(1, x), add(1, x))))
    if x.dtype == dtypes.float32:
        centre, tail = polynomial(sub(w, 2.5), _CENTRE_32), polynomial(sub(sqrt(w), 3), _TAIL_32)
    else:
        centre, tail = _centre_64(w), _tail_64(sqrt(w))
    return mul(x, select(lt(w, 5), centre, select(eq(w, INF), INF, tail)))


erf_inv_p = special_function(
    "erf_inv", "erfinv", _erf_inv, [lambda y, x: math.sqrt(math.pi) / 2 * exp(y * y)], wide=False
)

# The quantile over r = sqrt(-log(p)), in terms of log(r), from p = 0.25 down to the smallest float64.
_normal_tail = Fit(0.16, 3.31, lambda special, t: -special.ndtri_exp(-np.exp(2 * t)) * np.exp(-t))


def _ndtri(p: Array) -> Array:
    beyond = min_(p, 1 - p)
    root = sqrt(-log(beyond))
    tail = select(eq(beyond, 0), INF, root * _normal_tail(log(root)))
    return first_of((abs_(p - 0.5) <= 0.25, math.sqrt(2) * _erf_inv(2 * p - 1)), (p < 0.5, -tail), tail)


ndtri_p = special_function("ndtri", "ndtri", _ndtri, [lambda y, p: math.sqrt(2 * math.pi) * exp(0.5 * y * y)], False)


def erf_inv(x: Any) -> Array:
    """The inverse of the error function."""
    return erf_inv_p(x)
