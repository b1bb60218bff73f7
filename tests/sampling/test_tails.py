"""Far tails and extreme parameters of the distributions, and the special functions under them, against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni.scipy import special, stats


def gamma_logpdf(x, a):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a)


def beta_logpdf(x, a, b):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b))


def gamma_cdf(x, a):
    return mp.exp(gamma_logpdf(x, a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6) if x < a else 1 - gamma_sf(x, a)


def gamma_sf(x, a):
    return 1 - gamma_cdf(x, a) if x < a else mp.gammainc(a, x, regularized=True)


def beta_cdf(x, a, b):
    if x > (a + 1) / (a + b + 2):
        return 1 - beta_cdf(1 - x, b, a)
    return mp.exp(beta_logpdf(x, a, b)) * x * (1 - x) / a * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)


def normal_mass(a, b):
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def log_choose(n, k):
    return mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)


GAMMAS = [(150, 3), (1, 50), (1e20, 2.5), (1e-30, 20), (0.5, 1e-12), (3, 1e-12), (9e4, 2e5), (1.8e5, 2e5), (199e3, 2e5)]
BETAS = [(0.01, 40, 3), (0.3, 1e-20, 3e-20), (0.8, 2, 1e-13), (5e-12, 2, 1e12), (0.99, 3, 300), (0.24, 1e3, 3e3)]
TRUNCATED = [(1000.001, 1000, 2000), (-39.5, -40, -39), (0.30001, 0.3, 0.30004), (7, -1, 9), (0.5, -2, 1)]

# Name: the function, its definition, and points.
CASES = {
    "gamma.logpdf": (stats.gamma.logpdf, gamma_logpdf, [*GAMMAS, (1.001e6, 1e6), (1.00001e12, 1e12), (20, 9)]),
    "gamma.logcdf": (stats.gamma.logcdf, lambda *xs: mp.log(gamma_cdf(*xs)), GAMMAS),
    "gamma.logsf": (stats.gamma.logsf, lambda *xs: mp.log(gamma_sf(*xs)), GAMMAS),
    "beta.logpdf": (stats.beta.logpdf, beta_logpdf, [*BETAS, (0.251, 1e5, 3e5), (0.250001, 1e11, 3e11)]),
    "beta.logsf": (stats.beta.logsf, lambda x, a, b: mp.log(beta_cdf(1 - x, b, a)), BETAS),
    "beta.cdf": (stats.beta.cdf, beta_cdf, BETAS),
    "t.logpdf": (
        stats.t.logpdf,
        lambda x, n: -mp.log(mp.beta(n / 2, 0.5) * mp.sqrt(n)) - (n + 1) / 2 * mp.log1p(x * x / n),
        [(1e30, 3), (0.7, 1e6), (3, 1e12), (5, 20), (1, 1e-8), (1e36, 1e-8)],
    ),
    "cauchy.logpdf": (stats.cauchy.logpdf, lambda x: -mp.log(mp.pi * (1 + x * x)), [(1e30,), (0.1,)]),
    "cauchy.logsf": (stats.cauchy.logsf, lambda x: mp.log(mp.atan2(1, x) / mp.pi), [(1e30,), (-1e10,), (0,)]),
    "logistic.cdf": (stats.logistic.cdf, lambda x: 1 / (1 + mp.exp(-x)), [(30,), (-30,)]),
    "gumbel_r.logsf": (stats.gumbel_r.logsf, lambda x: mp.log(-mp.expm1(-mp.exp(-x))), [(2000,), (-3,), (20,)]),
    "gennorm.cdf": (stats.gennorm.cdf, lambda x, b: (1 + gamma_cdf(x**b, 1 / b)) / 2, [(0.3, 100), (1.2, 3)]),
    "truncnorm.logpdf": (stats.truncnorm.logpdf, lambda x, a, b: mp.log(mp.npdf(x) / normal_mass(a, b)), TRUNCATED),
    "truncnorm.logcdf": (
        stats.truncnorm.logcdf,
        lambda x, a, b: mp.log(normal_mass(a, x) / normal_mass(a, b)),
        TRUNCATED,
    ),
    "vonmises.logpdf": (
        stats.vonmises.logpdf,
        lambda x, k: k * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, k)),
        [(1e-4, 1e7), (0.01, 1e5), (1, 0), (0.1, 30)],
    ),
    "wrapcauchy.logpdf": (
        stats.wrapcauchy.logpdf,
        lambda x, c: mp.log((1 - c * c) / (1 + c * c - 2 * c * mp.cos(x)) / (2 * mp.pi)),
        [(3e-5, 0.99999)],
    ),
    "poisson.logpmf": (
        lambda mu: stats.poisson.logpmf(2.0**46, mu),
        lambda mu: gamma_logpdf(mu, 2**46 + 1),
        [(2**46 + 2**24,)],
    ),
    "binom.logpmf": (
        stats.binom.logpmf,
        lambda k, n, p: log_choose(n, k) + k * mp.log(p) + (n - k) * mp.log1p(-p),
        [(2**44 + 2**23, 2**46, 0.25), (3, 1e12, 1e-12)],
    ),
    "nbinom.logpmf": (
        lambda n, p: stats.nbinom.logpmf(2.0**20, n, p),
        lambda n, p: log_choose(2**20 + n - 1, 2**20) + n * mp.log(p) + 2**20 * mp.log1p(-p),
        [(1e6, 0.49), (0.1, 1e-7)],
    ),
    "betabinom.logpmf": (
        lambda a, b: stats.betabinom.logpmf(3, 10, a, b),
        lambda a, b: mp.log(120 * mp.beta(a + 3, b + 7) / mp.beta(a, b)),
        [(1e4, 3e4), (1e-9, 2)],
    ),
    "dirichlet.logpdf": (
        lambda x, a, b: stats.dirichlet.logpdf(x[None], mnp.stack([a, b])),
        beta_logpdf,
        [(0.251, 1e5, 3e5), (0.3, 0.5, 2)],
    ),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [(1e7,), (-41,), (39,)]),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [(1e7,), (-41,), (39,)]),
    "betaln": (special.betaln, lambda a, b: mp.log(mp.beta(a, b)), [(1e14, 0.5), (101, 3)]),
    "kl_div": (special.kl_div, lambda p, q: p * mp.log(p / q) - p + q, [(1, 1.0001), (1, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes(name):
    function, definition, points = CASES[name]
    points = np.float32(points)
    with mp.workdps(130):
        expected = []
        for point in (mp.matrix(row.tolist()) for row in points):
            steps = [mp.eye(len(point))[:, i] * (abs(x) or 1) * 1e-30 for i, x in enumerate(point)]
            value = definition(*point)
            expected.append([value, *((definition(*(point + step)) - value) / sum(step) for step in steps)])
    expected = np.float64(expected).T
    with_slopes = murni.vmap(murni.value_and_grad(function, tuple(range(points.shape[1]))))
    for dtype, tolerance in ((np.float32, 2e-5), (np.float64, 1e-9)):
        columns = [mnp.asarray(x, dtype) for x in points.T]
        np.testing.assert_allclose(murni.vmap(function)(*columns), expected[0], tolerance, 1e-37)
        # What always computes in float64 is compiled once.
        if dtype == np.float64 or name.startswith(("gamma.logpdf", "t.", "cauchy", "logistic", "gumbel", "vonmises")):
            value, slopes = murni.jit(with_slopes)(*columns)
            np.testing.assert_allclose([value, *slopes], expected, tolerance, 1e-37)


def test_the_middle_of_a_very_narrow_beta_distribution():
    with mp.workdps(40):
        a, b, x = mp.mpf(2e10), mp.mpf(6e10), 0.25 + np.float64([-2e-6, -1e-6, 0, 1e-6])
        expected = [float(mp.quad(lambda t: mp.exp(beta_logpdf(t, a, b)), [0.24998, 0.24999, end])) for end in x]
    np.testing.assert_allclose(special.betainc(2e10, 6e10, mnp.asarray(x, np.float64)), expected, 1e-9)
    np.testing.assert_allclose(murni.jit(special.betainc)(1e15, 1e15, 0.5), 0.5, 1e-6)


def test_slopes_at_the_ends_of_the_support():
    assert murni.grad(stats.gamma.logsf)(0.0, 1.0) == -1
    assert murni.grad(stats.gumbel_l.cdf)(200.0) == murni.grad(stats.gumbel_r.pdf)(-200.0) == 0
    assert murni.grad(special.entr)(0.0) == murni.jacfwd(special.entr)(0.0) == np.inf
    assert murni.grad(special.xlogy, (0, 1))(0.0, 0.0) == (-np.inf, 0)


def test_normal_quantiles_have_at_least_the_default_width():
    with murni.config.enable_x64(), jax.enable_x64():
        level = np.float32(0.3)
        assert stats.norm.ppf(level).dtype == stats.norm.isf(q=level).dtype == jax.scipy.stats.norm.ppf(level).dtype


@pytest.mark.parametrize("function", [special.rel_entr, special.kl_div])
def test_a_relative_entropy_falls_infinitely_steeply_from_zero(function):
    by_q = 1 if function is special.kl_div else 0
    assert murni.grad(function, (0, 1))(0.0, 0.5) == (-np.inf, by_q)
    assert murni.jvp(lambda q: function(0.0, q), (0.5,), (1.0,)) == (0.5 * by_q, by_q)
