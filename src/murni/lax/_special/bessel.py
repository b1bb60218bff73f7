"""The modified Bessel functions of orders 0 and 1, scaled by exp(-|x|)."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.core.primitive import Rule
from murni.lax._special.series import Fit, in_working_precision, partial_derivative, polynomial, special_function
from murni.primitives.arithmetic import abs_, min_, sign
from murni.primitives.elementwise import Elementwise, select, where
from murni.primitives.transcendental import exp, rsqrt, sqrt
from murni.transforms.custom.derivatives import custom_jvp

_NEAR = 8
_CANCELS = 40  # Beyond this, a slope as the difference of the two functions would lose two digits or more.
_KNEE, _I1E_PEAK = 4, 1.5451272579925421  # The middle of a fit over all x, and the zero of the slope of i1e.
# The factors make each fitted function nearly constant, so that its absolute error is also its relative one.
_i0_near = Fit(0, _NEAR, lambda special, x: special.i0e(x) * np.sqrt(1 + x))
_i1_near = Fit(0, _NEAR, lambda special, x: special.i1e(x) / x * (1 + x) ** 1.5)
_i0_far = Fit(0, 1 / _NEAR, lambda special, t: special.i0e(1 / t) / np.sqrt(t))
_i1_far = Fit(0, 1 / _NEAR, lambda special, t: special.i1e(1 / t) / np.sqrt(t))


def _i0e(x: Array) -> Array:
    z = abs_(x)
    return select(z < _NEAR, _i0_near(z) * rsqrt(1 + z), _i0_far(1 / z) * rsqrt(z))


def _i1e(x: Array) -> Array:
    z = abs_(x)
    return select(z < _NEAR, _i1_near(z) * rsqrt(1 + z) * x / (1 + z), _i1_far(1 / z) * rsqrt(z) * sign(x))


def _hankel_slope(order: int) -> list[float]:
    """Hankel's expansion of the scaled function, differentiated term by term, in 1 / x and without its x ** -1.5."""
    terms = itertools.accumulate(
        (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 18)), operator.mul, initial=1.0
    )
    return [-(k + 0.5) * term / math.sqrt(2 * math.pi) for k, term in enumerate(terms)]


def _far_slope(x: Array, order: int) -> Array:
    z = abs_(x)
    return polynomial(1 / z, _hankel_slope(order)) * rsqrt(z) / (z if order else x)


@in_working_precision
def _i0e_slope(x: Array) -> Array:
    return where(abs_(x) > _CANCELS, _far_slope(x, 0), bessel_i1e_p(x) - sign(x) * bessel_i0e_p(x))


@in_working_precision
def _i1e_slope(x: Array) -> Array:
    y = bessel_i1e_p(x)
    series = polynomial(x * x, [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(4)])
    over_x = where(abs_(x) < 0.01, series * exp(-sign(x) * x), y / x)
    return where(abs_(x) > _CANCELS, _far_slope(x, 1), bessel_i0e_p(x) - over_x - sign(x) * y)


def _slope_rule(order: int, wide: Rule) -> Rule:
    """For float32 one fit of the slope replaces four of the values. Its derivatives are those of `wide`."""

    def envelope(special: Any, t: NumpyArray) -> NumpyArray:
        x = _KNEE / t - _KNEE
        slope = special.i0e(x) - special.i1e(x) * (1 + 1 / x) if order else special.i1e(x) - special.i0e(x)
        slope = np.where(x > _CANCELS, np.polynomial.polynomial.polyval(1 / x, _hankel_slope(order)) * x**-1.5, slope)
        return slope / (t**1.5 * (t * (x - _I1E_PEAK) if order else 1))

    fit = Fit(0, 1, envelope)

    @custom_jvp
    @in_working_precision
    def single(x: Array) -> Array:
        z = min_(abs_(x), 1e39)
        t = _KNEE / (z + _KNEE)
        return fit(t) * (t * (z - _I1E_PEAK) if order else sign(x)) * sqrt(t) * t

    single.defjvps(lambda t, _, x: t * partial_derivative(wide, 0)(x))
    return lambda _, x: single(x) if x.dtype == dtypes.float32 else wide(x)


bessel_i0e_p: Elementwise = special_function("bessel_i0e", "i0e", _i0e, [_slope_rule(0, _i0e_slope)], wide=False)
bessel_i1e_p: Elementwise = special_function("bessel_i1e", "i1e", _i1e, [_slope_rule(1, _i1e_slope)], wide=False)


def bessel_i0e(x: Any) -> Array:
    """The modified Bessel function of order 0, times exp(-|x|)."""
    return bessel_i0e_p(x)


def bessel_i1e(x: Any) -> Array:
    """The modified Bessel function of order 1, times exp(-|x|)."""
    return bessel_i1e_p(x)
