"""Continuous distributions of one variable, each in its standard form: location 0 and scale 1."""

import math
from typing import Any

from murni import numpy as mnp
from murni.core.array import Array
from murni.lax._special.series import INF, NAN, in_working_precision
from murni.primitives.arithmetic import abs_, sign
from murni.primitives.elementwise import select, where
from murni.primitives.transcendental import atan2, cos, exp, expm1, log, log1p, tan
from murni.scipy import special
from murni.scipy.stats._family import Formula, continuous, exponential, mirrored

_LOG_TWO_PI = math.log(2 * math.pi)


def _within(low: float, high: float, below: float, above: float, formula: Formula) -> Formula:
    """`formula` on [low, high], and constants outside."""
    return lambda z, *shapes: where(z < low, below, where(z > high, above, formula(z, *shapes)))


def _quantile(formula: Formula) -> Formula:
    return _within(0, 1, NAN, NAN, formula)


def _log_one_minus_exp(x: Array) -> Array:
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x)))


def _tails(low: float, high: float, lower: Formula, upper: Formula) -> dict[str, Any]:
    """The distribution and survival functions and their logarithms, from formulas that hold on the support."""

    def log_tail(own: Formula, other: Formula) -> Formula:
        def formula(*operands: Array) -> Array:
            mass = own(*operands)
            return where(mass > 0.9, log1p(-other(*operands)), log(mass))

        return formula

    return {
        "cdf": _within(low, high, 0, 1, lower),
        "sf": _within(low, high, 1, 0, upper),
        "logcdf": _within(low, high, -INF, 0, log_tail(lower, upper)),
        "logsf": _within(low, high, 0, -INF, log_tail(upper, lower)),
    }


def _from_log_survival(low: float, log_survival: Formula) -> dict[str, Any]:
    tails = _tails(low, INF, lambda *operands: -expm1(log_survival(*operands)), exponential(log_survival))
    return tails | {"logsf": _within(low, INF, 0, -INF, log_survival)}


def _log_normal_density(z: Array) -> Array:
    return -0.5 * (z * z) - _LOG_TWO_PI / 2


norm = continuous(
    "norm",
    "normal",
    logpdf=_log_normal_density,
    cdf=special.ndtr,
    sf=mirrored(special.ndtr),
    logcdf=special.log_ndtr,
    logsf=mirrored(special.log_ndtr),
    ppf=special.ndtri,
    isf=lambda q: -special.ndtri(q),
)


def _log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the normal mass between `a` and `b`, from the tail in which nothing cancels."""
    right = a > 0
    near, far = special.log_ndtr(select(right, -a, b)), special.log_ndtr(select(right, -b, a))
    return where(far == -INF, near, near + _log_one_minus_exp(far - near))


def _truncated_logpdf(z: Array, a: Array, b: Array) -> Array:
    return select(a < b, where((z < a) | (z > b), -INF, _log_normal_density(z) - _log_normal_mass(a, b)), NAN)


def _truncated_logcdf(z: Array, a: Array, b: Array) -> Array:
    inside = _log_normal_mass(a, z) - _log_normal_mass(a, b)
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
    logpdf=_truncated_logpdf,
    cdf=exponential(_truncated_logcdf),
    sf=exponential(_truncated_logsf),
    logcdf=_truncated_logcdf,
    logsf=_truncated_logsf,
    ppf=_truncated_ppf,
    isf=lambda q, a, b: -_truncated_ppf(q, -b, -a),
)


def _gennorm_cdf(z: Array, beta: Array) -> Array:
    tail = special.gammaincc(1 / beta, abs_(z) ** beta) / 2
    return select(z < 0, tail, 1 - tail)


gennorm = continuous(
    "gennorm",
    "generalised normal",
    ["beta"],
    logpdf=lambda z, beta: log(beta / 2) - special.gammaln(1 / beta) - abs_(z) ** beta,
    cdf=_gennorm_cdf,
)

t = continuous(
    "t",
    "Student's t",
    ["df"],
    logpdf=lambda z, df: where(
        df == INF, _log_normal_density(z), -special.betaln(df / 2, 0.5) - log(df) / 2 - (df + 1) / 2 * log1p(z * z / df)
    ),
)


def _cauchy_cdf(z: Array) -> Array:
    return atan2(1, -z) / math.pi


def _cauchy_ppf(q: Array) -> Array:
    tail = sign(q - 0.5) / tan(math.pi * select(q < 0.5, q, 1 - q))
    return where(abs_(q - 0.5) < 0.25, tan(math.pi * (q - 0.5)), tail)


cauchy = continuous(
    "cauchy",
    "Cauchy",
    logpdf=lambda z: -math.log(math.pi) - log1p(z * z),
    ppf=_quantile(_cauchy_ppf),
    isf=_quantile(lambda q: -_cauchy_ppf(q)),
    **_tails(-INF, INF, _cauchy_cdf, mirrored(_cauchy_cdf)),
)

laplace = continuous(
    "laplace",
    "Laplace",
    logpdf=lambda z: -abs_(z) - math.log(2),
    cdf=lambda z: where(z <= 0, exp(z) / 2, 1 - exp(-z) / 2),
)

logistic = continuous(
    "logistic",
    "logistic",
    level="x",
    logpdf=lambda z: -2 * mnp.logaddexp(z / 2, -z / 2),
    cdf=special.expit,
    sf=mirrored(special.expit),
    ppf=special.logit,
    isf=lambda q: -special.logit(q),
)

gumbel_l = continuous(
    "gumbel_l",
    "left-skewed Gumbel",
    level="p",
    logpdf=lambda z: where(z == INF, -INF, z - exp(z)),
    ppf=lambda q: log(-log1p(-q)),
    **_from_log_survival(-INF, lambda z: -exp(z)),
)

gumbel_r = continuous(
    "gumbel_r",
    "right-skewed Gumbel",
    level="p",
    logpdf=mirrored(gumbel_l.logpdf),
    cdf=mirrored(gumbel_l.sf),
    sf=mirrored(gumbel_l.cdf),
    logcdf=mirrored(gumbel_l.logsf),
    logsf=mirrored(gumbel_l.logcdf),
    ppf=lambda q: -log(-log(q)),
)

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


def _gamma_logpdf(z: Array, a: Array) -> Array:
    return where((z < 0) | (z == INF), -INF, special.xlogy(a - 1, z) - z - special.gammaln(a))


gamma = continuous(
    "gamma",
    "gamma",
    ["a"],
    logpdf=_gamma_logpdf,
    **_tails(0, INF, lambda z, a: special.gammainc(a, z), lambda z, a: special.gammaincc(a, z)),
)

chi2 = continuous(
    "chi2",
    "chi-square",
    ["df"],
    logpdf=lambda z, df: _gamma_logpdf(z / 2, df / 2) - math.log(2),
    **_tails(0, INF, lambda z, df: special.gammainc(df / 2, z / 2), lambda z, df: special.gammaincc(df / 2, z / 2)),
)


def _beta_logpdf(z: Array, a: Array, b: Array) -> Array:
    inside = special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z) - special.betaln(a, b)
    return select((a > 0) & (b > 0), where((z < 0) | (z > 1), -INF, inside), NAN)


beta = continuous(
    "beta",
    "beta",
    ["a", "b"],
    logpdf=_beta_logpdf,
    **_tails(0, 1, lambda z, a, b: special.betainc(a, b, z), lambda z, a, b: special.betainc(b, a, 1 - z)),
)

vonmises = continuous(
    "vonmises",
    "von Mises",
    ["kappa"],
    logpdf=lambda z, kappa: select(kappa < 0, NAN, kappa * (cos(z) - 1) - log(special.i0e(kappa)) - _LOG_TWO_PI),
)


def _wrapped_cauchy_logpdf(z: Array, c: Array) -> Array:
    inside = log1p(-c * c) - log(1 + c * c - 2 * c * cos(z)) - _LOG_TWO_PI
    return select((c > 0) & (c < 1), where((z < 0) | (z > 2 * math.pi), -INF, inside), NAN)


wrapcauchy = continuous("wrapcauchy", "wrapped Cauchy", ["c"], logpdf=_wrapped_cauchy_logpdf)
