"""The regularised incomplete gamma and beta functions."""

import functools
import math
from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, adopt
from murni.lax._special.gamma import ASYMPTOTIC, digamma_p, lgamma_p, stirling_remainder
from murni.lax._special.series import (
    INF,
    NAN,
    continued_fraction,
    first_of,
    hypergeometric_sum,
    in_working_precision,
    partial_derivative,
    polynomial,
    special_function,
    value_and_slope,
)
from murni.primitives.arithmetic import clamp, floor, is_finite, max_, min_
from murni.primitives.base import common_dtype, same_dtype
from murni.primitives.elementwise import select, where
from murni.primitives.transcendental import erfc, exp, log, log1p, rsqrt, sqrt
from murni.transforms.large import always_compiled

_HUGE = 1e5  # Above this shape the series would be long, and two terms of Temme's expansion are exact.


def _uses_series(a: Array, x: Array) -> Array:
    return x < a + 1


def _scaled_tail(a: Array, x: Array) -> Array:
    """P(a, x) where `_uses_series`, else Q(a, x), over x**a exp(-x) / gamma(a)."""
    usable, lower = (a > 0) & (a <= _HUGE) & (x >= 0) & (x < INF), _uses_series(a, x)
    a = select(usable, a, 1)
    series = hypergeometric_sum(select(usable & lower, x, 0), [], [a + 1]) / a
    far = select(usable & ~lower, x, 1e30) + 1 - a
    return select(lower, series, continued_fraction(far, lambda n: (a - n, n, far + 2 * n)))


def _temme_tail(a: Array, x: Array, upper: bool) -> Array:
    excess = clamp((x - a) / a, -0.14, 0.14)  # Further out, the tail is below the smallest float64.
    eta = excess * sqrt(polynomial(-excess, [2 / k for k in range(2, 22)]))
    terms = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515])
    terms = terms + polynomial(eta, [-1 / 540, -1 / 288, 1 / 378]) / a
    remainder, sign = exp(-0.5 * a * eta * eta) * rsqrt(2 * math.pi * a) * terms, 1 if upper else -1
    return 0.5 * erfc(sign * eta * sqrt(a / 2)) + sign * remainder


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    tail = exp(a * log(x) - x - lgamma_p(a)) * _scaled_tail(a, x)
    invalid = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == INF)))
    return first_of(
        (invalid, NAN),
        ((x == 0) | (a == INF), float(upper)),
        ((a == 0) | (x == INF), float(not upper)),
        (a > _HUGE, _temme_tail(a, x, upper)),
        (_uses_series(a, x) != upper, tail),
        1 - tail,
    )


def _reference_gamma(special: Any, a: NumpyArray, x: NumpyArray, upper: bool) -> NumpyArray:
    result, huge = (special.gammaincc if upper else special.gammainc)(a, x), (a > _HUGE) & (a < INF) & (x >= 0)
    # For such shapes SciPy stops its series too early, a few standard deviations below the mean.
    return (
        np.where(huge, _temme_tail(adopt(np.asarray(a)), adopt(np.asarray(x)), upper), result) if huge.any() else result
    )


def _gamma_density(a: Array, x: Array) -> Array:
    power = (a - 1) * log(where((a == 1) & (x == 0), 1, x))
    return where(x == INF, 0, exp(power - x - lgamma_p(a)))


_lower_gamma, _upper_gamma = (functools.partial(_incomplete_gamma, upper=upper) for upper in (False, True))
_density = in_working_precision(_gamma_density)
igamma_p = special_function(
    "igamma", functools.partial(_reference_gamma, upper=False), _lower_gamma, [None, lambda y, a, x: _density(a, x)]
)
igammac_p = special_function(
    "igammac", functools.partial(_reference_gamma, upper=True), _upper_gamma, [None, lambda y, a, x: -_density(a, x)]
)
igamma_slope = always_compiled(in_working_precision(partial_derivative(_lower_gamma, 0)))


def _log_quantile_slope(a: Array, log_x: Array) -> Array:
    x = exp(log_x)
    tail, slope = value_and_slope(_scaled_tail, 0, a, x)
    change = tail * (log_x - digamma_p(a)) + slope
    excess = (x - a) / a
    asymptotic = (select(excess == 0, 1, log1p(excess) / excess) + 1 / (6 * a)) / a
    return first_of((~(a > 0), NAN), (a > _HUGE, asymptotic), (_uses_series(a, x), -change), change)


def _quantile_slope(a: Array, x: Array) -> Array:
    return select(x == 0, 0, x * _log_quantile_slope(a, log(x)))


# How a gamma variate x, or its logarithm, moves with the shape a while its quantile stays fixed.
quantile_slope = always_compiled(in_working_precision(_quantile_slope))
log_quantile_slope = always_compiled(in_working_precision(_log_quantile_slope))


def log_beta(a: Array, b: Array) -> Array:
    """log |B(a, b)|, without the cancellation between the two large terms."""
    ordered = a < b
    small, large = select(ordered, a, b), select(ordered, b, a)
    is_far = (large >= ASYMPTOTIC) & (small > 0)
    near, far = select(is_far, small, 1), select(is_far, large, ASYMPTOTIC)
    stirling = stirling_remainder(far) - stirling_remainder(near + far) - near * log(far)
    stirling = stirling + near - (near + far - 0.5) * log1p(near / far)
    plain = lgamma_p(large) - lgamma_p(small + large)
    return lgamma_p(small) + first_of((is_far & (large == INF), -INF), where(is_far, stirling, plain))


def _betainc_limits(a: Any, b: Any, x: Any) -> tuple[Any, Any, Any]:
    """Where the function is undefined, where it is 0, and where it is 1."""
    invalid = ~((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)) | ((a == b) & ((a == 0) | (a == INF)))
    return invalid, (x == 0) | (((b == 0) | (a == INF)) & (x < 1)), (x == 1) | (a == 0) | (b == INF)


def _betainc(a: Array, b: Array, x: Array) -> Array:
    scale = exp(a * log(x) + b * log1p(-x) - log_beta(a, b))
    direct = x < (a + 1) / (a + b + 2)
    p, q = select(direct, a, b), select(direct, b, a)
    z = select(is_finite(scale), min_(max_(select(direct, x, 1 - x), 0), 1), 0)

    def terms(n: Array) -> tuple[Array, Array, int]:
        m = floor(n / 2)
        even, common = n == 2 * m, z / ((p + n - 1) * (p + n))
        return select(even, q - m, -1), common * select(even, m, (p + m) * (p + q + m)), 1

    tail = scale * continued_fraction(z * 0 + 1, terms) / p
    invalid, empty, whole = _betainc_limits(a, b, x)
    return first_of((invalid, NAN), (empty, 0), (whole, 1), (direct, tail), 1 - tail)


def _reference_betainc(special: Any, a: NumpyArray, b: NumpyArray, x: NumpyArray) -> NumpyArray:
    return np.select(_betainc_limits(a, b, x), [np.nan, 0, 1], special.betainc(a, b, x))


@in_working_precision
def _beta_density(a: Array, b: Array, x: Array) -> Array:
    left, right = where((a == 1) & (x == 0), 1, x), where((b == 1) & (x == 1), 0, x)
    return exp((a - 1) * log(left) + (b - 1) * log1p(-right) - log_beta(a, b))


betainc_p = special_function(
    "betainc", _reference_betainc, _betainc, [None, None, lambda y, a, b, x: _beta_density(a, b, x)]
)


def igamma(a: Any, x: Any) -> Array:
    """The regularised lower incomplete gamma function."""
    return igamma_p(a, x)


def igammac(a: Any, x: Any) -> Array:
    """The regularised upper incomplete gamma function, 1 - igamma(a, x)."""
    return igammac_p(a, x)


def betainc(a: Any, b: Any, x: Any) -> Array:
    """The regularised incomplete beta function."""
    return betainc_p(a, b, x)


def _floats(name: str, *operands: Any) -> list[Array]:
    arrays = list(same_dtype(*operands))
    try:
        common_dtype([x.type for x in arrays], "f")
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    return arrays


def igamma_grad_a(a: Any, x: Any) -> Array:
    """The derivative of `igamma` by `a`."""
    return igamma_slope(*_floats("igamma_grad_a", a, x))


def random_gamma_grad(a: Any, x: Any) -> Array:
    """How a draw `x` from the gamma distribution moves with the shape `a`, when its quantile is held fixed."""
    return quantile_slope(*_floats("random_gamma_grad", a, x))
