"""Continuous distributions of one variable, each in its standard form: location 0 and scale 1."""

import math
from typing import Any

from murni import numpy as mnp
from murni.core.array import Array
from murni.lax._special.densities import log1p_square, log_beta_density, log_gamma_density, log_t_density
from murni.lax._special.incomplete import BETA, GAMMA, Tails
from murni.lax._special.series import INF, NAN, in_working_precision, log_complement
from murni.primitives.arithmetic import abs_, sign
from murni.primitives.elementwise import select, where
from murni.primitives.transcendental import atan2, exp, expm1, log, log1p, sin, tan
from murni.scipy import special
from murni.scipy.stats._family import Formula, continuous, exponential, mirrored

_LOG_TWO_PI, _ROOT_HALF = math.log(2 * math.pi), math.sqrt(0.5)


def _within(low: float, high: float, below: float, above: float, formula: Formula) -> Formula:
    """`formula` on [low, high], and constants outside."""
    return lambda z, *shapes: where(z < low, below, where(z > high, above, formula(z, *shapes)))


def _quantile(formula: Formula) -> Formula:
    return _within(0, 1, NAN, NAN, formula)


def _tails(low: float, high: float, cdf: Formula, sf: Formula, logcdf: Formula, logsf: Formula) -> dict[str, Any]:
    """The distribution and survival functions and their logarithms, from formulas that hold on the support."""
    return {
        "cdf": _within(low, high, 0, 1, cdf),
        "sf": _within(low, high, 1, 0, sf),
        "logcdf": _within(low, high, -INF, 0, logcdf),
        "logsf": _within(low, high, 0, -INF, logsf),
    }


def _from_log_survival(low: float, logsf: Formula) -> dict[str, Any]:
    return _tails(
        low, INF, lambda *xs: -expm1(logsf(*xs)), exponential(logsf), lambda *xs: log_complement(logsf(*xs)), logsf
    )


def _log_normal_density(z: Array) -> Array:
    return -0.5 * (z * z) - _LOG_TWO_PI / 2


norm = continuous(
    "norm",
    "normal",
    wide_inverses=True,  # As in JAX.
    logpdf=_log_normal_density,
    cdf=special.ndtr,
    sf=mirrored(special.ndtr),
    logcdf=special.log_ndtr,
    logsf=mirrored(special.log_ndtr),
    ppf=special.ndtri,
    isf=lambda q: -special.ndtri(q),
)


def _peak(a: Array, b: Array) -> Array:
    """Where the normal density is greatest between `a` and `b`."""
    return where(a > 0, a, where(b < 0, b, 0))


def _log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the normal mass between `a` and `b`, over the density at their `_peak`."""
    a, b = select(b < 0, -b, a), select(b < 0, -a, b)
    width, middle, peak = b - a, (a + b) / 2, _peak(a, b)
    beyond = where(b == INF, 0, exp(-width * middle) * special.erfcx(b * _ROOT_HALF))
    central = where(b == INF, 1, special.erf(b * _ROOT_HALF)) - where(a == -INF, -1, special.erf(a * _ROOT_HALF))
    mass = where(a > 0, special.erfcx(a * _ROOT_HALF) - beyond, central) * math.sqrt(math.pi / 2)
    tilt, square = (width * middle) ** 2, width * width
    series = (tilt - square) / 24 + (tilt * tilt - 6 * tilt * square + 3 * square * square) / 1920
    narrow = log(width) + log1p(series) + _log_density_ratio(middle, peak)
    return where(tilt + square < 1e-4, narrow, log(mass))


def _log_density_ratio(z: Array, other: Array) -> Array:
    return -0.5 * (z - other) * (z + other)


def _truncated_logpdf(z: Array, a: Array, b: Array) -> Array:
    inside = _log_density_ratio(z, _peak(a, b)) - _log_normal_mass(a, b)
    return select(a < b, where((z < a) | (z > b), -INF, inside), NAN)


def _truncated_logcdf(z: Array, a: Array, b: Array) -> Array:
    peak, whole = _peak(a, b), _log_normal_mass(a, b)
    below, above = (
        _log_normal_mass(*ends) + _log_density_ratio(_peak(*ends), peak) - whole for ends in ((a, z), (z, b))
    )
    inside = where(below < above, below, log1p(-exp(above)))
    return select(a < b, where(z <= a, -INF, where(z >= b, 0, inside)), NAN)


def _truncated_logsf(z: Array, a: Array, b: Array) -> Array:
    return _truncated_logcdf(-z, -b, -a)


@in_working_precision
def _truncated_ppf(q: Array, a: Array, b: Array) -> Array:
    def from_below(start: Array, end: Array) -> Array:
        """The normal mass below the quantile is a mean of those below the bounds."""
        first, second = (where(abs_(x) == INF, select(x < 0, -INF, 0 * q), special.log_ndtr(x)) for x in (start, end))
        return special.ndtri_exp(mnp.logaddexp(log1p(-q) + first, log(q) + second))

    left = from_below(a, b)
    inside = mnp.clip(where(left < 0, left, -from_below(-a, -b)), a, b)
    return select((a < b) & (q >= 0) & (q <= 1), where(q == 0, a, where(q == 1, b, inside)), NAN)


truncnorm = continuous(
    "truncnorm",
    "truncated normal",
    ["a", "b"],
    wide=True,
    logpdf=_truncated_logpdf,
    cdf=exponential(_truncated_logcdf),
    sf=exponential(_truncated_logsf),
    logcdf=_truncated_logcdf,
    logsf=_truncated_logsf,
    ppf=_truncated_ppf,
    isf=lambda q, a, b: -_truncated_ppf(q, -b, -a),
)


def _gennorm_cdf(z: Array, beta: Array) -> Array:
    power = abs_(z) ** beta
    tail = special.gammaincc(1 / beta, power) / 2
    # Near zero the density is flat, and the power may underflow.
    return where(power < 1e-18, 0.5 + z / (2 * special.gamma(1 + 1 / beta)), select(z < 0, tail, 1 - tail))


gennorm = continuous(
    "gennorm",
    "generalised normal",
    ["beta"],
    logpdf=lambda z, beta: log(beta / 2) - special.gammaln(1 / beta) - abs_(z) ** beta,
    cdf=_gennorm_cdf,
)


t = continuous(
    "t", "Student's t", ["df"], logpdf=lambda z, df: where(df == INF, _log_normal_density(z), log_t_density(df, z))
)


def _cauchy_cdf(z: Array) -> Array:
    return atan2(1, -z) / math.pi


def _cauchy_logcdf(z: Array) -> Array:
    left = where(z < -1e9, -log(-z) - math.log(math.pi), log(_cauchy_cdf(z)))
    return where(z > 0, log1p(-_cauchy_cdf(-z)), left)


def _cauchy_ppf(q: Array) -> Array:
    tail = sign(q - 0.5) / tan(math.pi * select(q < 0.5, q, 1 - q))
    return where(abs_(q - 0.5) < 0.25, tan(math.pi * (q - 0.5)), tail)


cauchy = continuous(
    "cauchy",
    "Cauchy",
    logpdf=lambda z: -math.log(math.pi) - log1p_square(z),
    ppf=_quantile(_cauchy_ppf),
    isf=_quantile(lambda q: -_cauchy_ppf(q)),
    **_tails(-INF, INF, _cauchy_cdf, mirrored(_cauchy_cdf), _cauchy_logcdf, mirrored(_cauchy_logcdf)),
)

laplace = continuous(
    "laplace",
    "Laplace",
    logpdf=lambda z: -abs_(z) - math.log(2),
    cdf=lambda z: where(z <= 0, exp(z) / 2, 1 - exp(-z) / 2),
)


def _logistic_cdf(z: Array) -> Array:
    return where(z > 0, 1 - special.expit(-z), special.expit(z))  # Its slope keeps its digits in both tails.


logistic = continuous(
    "logistic",
    "logistic",
    level="x",
    logpdf=lambda z: -2 * mnp.logaddexp(z / 2, -z / 2),
    cdf=_logistic_cdf,
    sf=mirrored(_logistic_cdf),
    ppf=special.logit,
    isf=lambda q: -special.logit(q),
)

# Right of this the survival function is zero, and its slope must not be zero times an overflow.
_GUMBEL_END = 10
_LEFT_GUMBEL: dict[str, Any] = {
    "logpdf": lambda z: where(z == INF, -INF, z - exp(z)),
    "pdf": _within(-INF, _GUMBEL_END, 0, 0, lambda z: exp(z - exp(z))),
    "cdf": _within(-INF, _GUMBEL_END, 0, 1, lambda z: -expm1(-exp(z))),
    "sf": _within(-INF, _GUMBEL_END, 1, 0, lambda z: exp(-exp(z))),
    "logcdf": _within(-INF, _GUMBEL_END, -INF, 0, lambda z: where(z < -40, z, log_complement(-exp(z)))),
    "logsf": lambda z: -exp(z),
}
_MIRRORS = {"cdf": "sf", "sf": "cdf", "logcdf": "logsf", "logsf": "logcdf"}
_RIGHT_GUMBEL: dict[str, Any] = {_MIRRORS.get(kind, kind): mirrored(formula) for kind, formula in _LEFT_GUMBEL.items()}

gumbel_l = continuous("gumbel_l", "left-skewed Gumbel", level="p", ppf=lambda q: log(-log1p(-q)), **_LEFT_GUMBEL)
gumbel_r = continuous("gumbel_r", "right-skewed Gumbel", level="p", ppf=lambda q: -log(-log(q)), **_RIGHT_GUMBEL)

uniform = continuous(
    "uniform",
    "uniform",
    logpdf=_within(0, 1, -INF, -INF, lambda z: 0 * z),
    cdf=_within(0, 1, 0, 1, lambda z: z),
    ppf=_quantile(lambda q: q),
)

expon = continuous(
    "expon",
    "exponential",
    logpdf=_within(0, INF, -INF, -INF, lambda z: -z),
    ppf=_quantile(lambda q: -log1p(-q)),
    **_from_log_survival(0, lambda z: -z),
)

pareto = continuous(
    "pareto",
    "Pareto",
    ["b"],
    logpdf=_within(1, INF, -INF, -INF, lambda z, b: log(b) - (b + 1) * log(z)),
    ppf=_quantile(lambda q, b: exp(-log1p(-q) / b)),
    **_from_log_survival(1, lambda z, b: -b * log(z)),
)


def _point_first(primitives: Tails, factor: float = 1) -> list[Formula]:
    """The tails as formulas, whose point and shapes are first multiplied by `factor`."""
    return [lambda z, *shapes, tail=tail: tail(*(x * factor for x in (*shapes, z))) for tail in primitives]


gamma = continuous(
    "gamma", "gamma", ["a"], logpdf=lambda z, a: log_gamma_density(a, z), **_tails(0, INF, *_point_first(GAMMA))
)

chi2 = continuous(
    "chi2",
    "chi-square",
    ["df"],
    logpdf=lambda z, df: log_gamma_density(df / 2, z / 2) - math.log(2),
    **_tails(0, INF, *_point_first(GAMMA, 0.5)),
)


def _beta_logpdf(z: Array, a: Array, b: Array) -> Array:
    return select((a > 0) & (b > 0), where((z < 0) | (z > 1), -INF, log_beta_density(a, b, z)), NAN)


beta = continuous("beta", "beta", ["a", "b"], wide=True, logpdf=_beta_logpdf, **_tails(0, 1, *_point_first(BETA)))


def _von_mises_logpdf(z: Array, kappa: Array) -> Array:
    # The scaled function has a kink at zero, and the plain one overflows.
    log_scaled = where(kappa < 1, log(mnp.i0(kappa)) - kappa, log(special.i0e(kappa)))
    return select(kappa < 0, NAN, -2 * kappa * sin(z / 2) ** 2 - log_scaled - _LOG_TWO_PI)


vonmises = continuous("vonmises", "von Mises", ["kappa"], logpdf=_von_mises_logpdf)


def _wrapped_cauchy_logpdf(z: Array, c: Array) -> Array:
    inside = log((1 - c) * (1 + c)) - log((1 - c) ** 2 + 4 * c * sin(z / 2) ** 2) - _LOG_TWO_PI
    return select((c > 0) & (c < 1), where((z < 0) | (z > 2 * math.pi), -INF, inside), NAN)


wrapcauchy = continuous("wrapcauchy", "wrapped Cauchy", ["c"], logpdf=_wrapped_cauchy_logpdf)
