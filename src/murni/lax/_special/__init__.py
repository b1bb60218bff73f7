"""The special functions of `lax`. Their operands share one real floating dtype."""

from typing import Any

from murni.core.array import Array
from murni.lax._special.bessel import bessel_i0e_p, bessel_i1e_p
from murni.lax._special.gamma import digamma_p, lgamma_p, polygamma_p, zeta_p
from murni.lax._special.incomplete import betainc_p, igamma_p, igamma_slope, igammac_p, quantile_slope
from murni.lax._special.quantiles import erf_inv_p
from murni.primitives.base import common_dtype, same_dtype

__all__ = [
    "bessel_i0e",
    "bessel_i1e",
    "betainc",
    "digamma",
    "erf_inv",
    "igamma",
    "igamma_grad_a",
    "igammac",
    "lgamma",
    "polygamma",
    "random_gamma_grad",
    "zeta",
]


def erf_inv(x: Any) -> Array:
    """The inverse of the error function."""
    return erf_inv_p(x)


def lgamma(x: Any) -> Array:
    """log |gamma(x)|."""
    return lgamma_p(x)


def digamma(x: Any) -> Array:
    """The derivative of `lgamma`."""
    return digamma_p(x)


def polygamma(m: Any, x: Any) -> Array:
    """Derivative number `m` of `digamma`. The order is a whole number in the dtype of `x`."""
    return polygamma_p(m, x)


def zeta(x: Any, q: Any) -> Array:
    """Hurwitz's zeta function: the sum of (q + k) ** -x over k from 0."""
    return zeta_p(x, q)


def igamma(a: Any, x: Any) -> Array:
    """The regularised lower incomplete gamma function."""
    return igamma_p(a, x)


def igammac(a: Any, x: Any) -> Array:
    """The regularised upper incomplete gamma function, 1 - igamma(a, x)."""
    return igammac_p(a, x)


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


def betainc(a: Any, b: Any, x: Any) -> Array:
    """The regularised incomplete beta function."""
    return betainc_p(a, b, x)


def bessel_i0e(x: Any) -> Array:
    """The modified Bessel function of order 0, times exp(-|x|)."""
    return bessel_i0e_p(x)


def bessel_i1e(x: Any) -> Array:
    """The modified Bessel function of order 1, times exp(-|x|)."""
    return bessel_i1e_p(x)
