"""The error function and its relatives."""

import functools
import math
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, from_numpy
from murni.lax._special.quantiles import erf_inv_p, ndtri_p, scaled_erfc
from murni.lax._special.series import INF, Fit, is_narrow, polynomial, special_function, typed_like
from murni.numpy._promotion import as_inexact, promote_inexact, widened
from murni.primitives import transcendental
from murni.primitives.arithmetic import abs_, min_, rem, sign
from murni.primitives.elementwise import convert, imag, select, where
from murni.primitives.reductions import reduce
from murni.primitives.shapes import reshape
from murni.primitives.transcendental import cos, exp, log, log1p, sin

_ROOT_HALF, _ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)


def erf(x: Any) -> Array:
    """The error function."""
    return transcendental.erf(as_inexact(x))


def erfc(x: Any) -> Array:
    """1 - erf(x), accurate where that is small."""
    return transcendental.erfc(as_inexact(x))


def erfinv(x: Any) -> Array:
    """The inverse of `erf`."""
    return erf_inv_p(as_inexact(x))


def ndtr(x: Any) -> Array:
    """The distribution function of the standard normal."""
    x = as_inexact(x)
    return typed_like(0.5 * transcendental.erfc(widened(x) * -_ROOT_HALF), x)


def ndtri(p: Any) -> Array:
    """The inverse of `ndtr`."""
    return ndtri_p(as_inexact(p))


def _erfcx(x: Array) -> Array:
    positive = scaled_erfc(abs_(x))
    return select(x < 0, 2 * exp(x * x) - positive, positive)


erfcx_p = special_function("erfcx", "erfcx", _erfcx, [None])


def erfcx(x: Any) -> Array:
    """exp(x ** 2) * erfc(x), which does not underflow."""
    return erfcx_p(as_inexact(x))


def _log_ndtr(x: Array) -> Array:
    scaled, exponent = 0.5 * _erfcx(abs_(x) * _ROOT_HALF), -0.5 * x * x
    return select(x < 0, log(scaled) + exponent, log1p(-scaled * exp(exponent)))


def _log_ndtr_slope(y: Array, x: Array) -> Array:
    return where(x < 0, 2 / erfcx_p(x * -_ROOT_HALF), exp(-0.5 * x * x - y)) * (_ROOT_HALF / _ROOT_PI)


log_ndtr_p = special_function("log_ndtr", "log_ndtr", _log_ndtr, [_log_ndtr_slope])


def log_ndtr(x: Any, series_order: int = 3) -> Array:
    """log(ndtr(x)), without underflow. `series_order` needs no action: the result always has full precision."""
    return log_ndtr_p(as_inexact(x))


_dawson_near = Fit(0, 7, lambda special, x: special.dawsn(x) / x * (1 + 2 * x * x))
_dawson_far = Fit(0, 1 / 49, lambda special, t: special.dawsn(t**-0.5) * t**-0.5)


def _dawsn(x: Array) -> Array:
    near = abs_(x) < 7
    inverse = 1 / select(near, 1 + 2 * x * x, x)
    return select(near, x * _dawson_near(abs_(x)), _dawson_far(inverse * inverse)) * inverse


dawsn_p = special_function("dawsn", "dawsn", _dawsn, [None])


def dawsn(x: Any) -> Array:
    """Dawson's integral: exp(-x ** 2) times the integral of exp(t ** 2) from 0 to x."""
    return dawsn_p(as_inexact(x))


@functools.cache
def _weideman(terms: int = 42) -> tuple[float, list[float]]:
    """The scale and the coefficients of Weideman's rational series for the Faddeeva function (1994)."""
    scale, angles = math.sqrt(terms * _ROOT_HALF), np.arange(1 - 2 * terms, 2 * terms) * math.pi / (2 * terms)
    t = scale * np.tan(angles / 2)
    values = np.exp(-t * t) * (scale * scale + t * t)
    return scale, (np.cos(np.outer(np.arange(1, terms + 1), angles)) @ values / (4 * terms)).tolist()


def wofz(z: Any) -> Array:
    """The Faddeeva function, exp(-z ** 2) * erfc(-1j * z)."""
    (given,), (scale, coefficients) = promote_inexact(z), _weideman()
    z = convert(given, dtypes.complex128)
    below = imag(z) < 0
    turned = 1j * select(below, -z, z)
    inverse = 1 / (scale - turned)
    above = inverse * (2 * inverse * polynomial((scale + turned) * inverse, coefficients) + 1 / _ROOT_PI)
    result = where(below, 2 * exp(-z * z) - above, above)
    return convert(result, dtypes.promote((given.dtype, False), (dtypes.complex64, False))[0])


def _fresnel_envelope(special: Any, t: NumpyArray) -> NumpyArray:
    """x (g + if) at x = 1 / sqrt(t), for the auxiliary functions f and g."""
    return (1 + 1j) / 2 * special.wofz((1 + 1j) * _ROOT_PI / 2 * t**-0.5) * t**-0.5


_fresnel_f = Fit(0, 1 / 1.5**2, lambda special, t: _fresnel_envelope(special, t).imag)
_fresnel_g = Fit(0, 1 / 1.5**2, lambda special, t: _fresnel_envelope(special, t).real)


def _phase(x: Array) -> Array:
    return math.pi / 2 * rem(x * x, 4)


def _fresnel(x: Array, odd: int) -> Array:
    """S for an `odd` of 1, and C for 0."""
    angle = math.pi / 2 * x * x
    series = [(-1) ** k / (math.factorial(2 * k + odd) * (4 * k + 2 * odd + 1)) for k in range(16)]
    near = (x * angle if odd else x) * polynomial(angle * angle, series)
    f, g, sine, cosine = _fresnel_f(1 / (x * x)), _fresnel_g(1 / (x * x)), sin(_phase(x)), cos(_phase(x))
    ripple = (-f * cosine - g * sine if odd else f * sine - g * cosine) / x
    return select(abs_(x) < 1.5, near, 0.5 * sign(x) + select(x * x == INF, 0, ripple))


fresnel_s_p = special_function(
    "fresnel_s", lambda special, x: special.fresnel(x)[0], lambda x: _fresnel(x, 1), [lambda y, x: sin(_phase(x))]
)
fresnel_c_p = special_function(
    "fresnel_c", lambda special, x: special.fresnel(x)[1], lambda x: _fresnel(x, 0), [lambda y, x: cos(_phase(x))]
)


def fresnel(x: Any) -> tuple[Array, Array]:
    """The integrals (S, C) of sin and cos of pi * t ** 2 / 2, from 0 to a real `x`."""
    x = as_inexact(x)
    return fresnel_s_p(x), fresnel_c_p(x)


def _owens_integral(h: Array, a: Array) -> Array:
    """Owen's T for `a` in [0, 1], by Gauss-Legendre quadrature over the part where the integrand is not negligible."""
    nodes, weights = (from_numpy(x, h.dtype) for x in np.polynomial.legendre.leggauss(16 if is_narrow() else 32))
    half = min_(a, (7 if is_narrow() else 9) / h) / 2
    spread = 1 + (reshape(half, (*h.shape, 1)) * (nodes + 1)) ** 2
    values = exp(-0.5 * reshape(h * h, (*h.shape, 1)) * spread) / spread
    return reduce(values * weights, "sum", [h.ndim]) * half / (2 * math.pi)


def _owens_t(h: Array, a: Array) -> Array:
    h, slope = abs_(h), abs_(a)
    steep, far = slope > 1, select(h == 0, 0, slope * h)
    integral = _owens_integral(select(steep, far, h), select(steep, 1 / slope, slope))
    return sign(a) * select(steep, (ndtr(-h) + ndtr(-far)) / 2 - ndtr(-h) * ndtr(-far) - integral, integral)


owens_t_p = special_function(
    "owens_t",
    "owens_t",
    _owens_t,
    [
        lambda y, h, a: exp(-0.5 * h * h) * erf(a * h * _ROOT_HALF) * (-_ROOT_HALF / _ROOT_PI / 2),
        lambda y, h, a: exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a)),
    ],
)


def owens_t(h: Any, a: Any) -> Array:
    """Owen's T function: the probability that two standard normals satisfy x > h and 0 < y < a * x."""
    return owens_t_p(*promote_inexact(h, a))
