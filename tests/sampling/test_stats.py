"""`scipy.stats` against SciPy, in float64 and beyond each support."""

import importlib

import numpy as np
import pytest
import scipy.stats

import murni
import murni.numpy as mnp
from murni.scipy import stats

POINTS = np.float64([-np.inf, -40, -2, 0, 0.4, 1, 1.3, 3, 30, np.inf, np.nan])
COUNTS = np.float64([-2, 0, 1, 2, 7, 9, 400])
LEVELS = np.float64([-1, 1e-12, 0.3, 0.5, 0.9, 2])
SHAPES = {
    **dict.fromkeys(["norm", "cauchy", "laplace", "logistic", "uniform", "expon", "gumbel_l", "gumbel_r"], ()),
    **dict.fromkeys(["gamma", "chi2", "t", "pareto", "gennorm"], (2.5,)),
    **dict.fromkeys(["bernoulli", "geom", "wrapcauchy"], (0.3,)),
    **{"beta": (2, 3.5), "truncnorm": (-1, np.inf), "binom": (7, 0.3), "nbinom": (4, 0.3), "poisson": (2.5,)},
    "betabinom": (7, 1.5, 2),
}


@pytest.mark.parametrize("name", SHAPES)
def test_functions_match_scipy(name):
    ours, theirs = importlib.import_module(f"murni.scipy.stats.{name}"), getattr(scipy.stats, name)
    discrete = "pmf" in ours.__all__
    for kind in set(ours.__all__) - {"entropy"}:
        x = LEVELS if kind in ("ppf", "isf") else COUNTS if discrete else POINTS
        x = x[np.isfinite(x)] if kind.endswith("pdf") else x  # SciPy's densities are often NaN at infinity.
        args = SHAPES[name] if discrete else (*SHAPES[name], 0.1, 1.5)
        with np.errstate(all="ignore"):
            expected = getattr(theirs, kind)(x, *args)
        if (name, kind) == ("truncnorm", "isf"):  # SciPy's loses the digits of a small level, but its ppf does not.
            expected = -theirs.ppf(x, -args[1], -args[0], -args[2], args[3])
        found = getattr(ours, kind)(mnp.asarray(x, np.float64), *args)
        np.testing.assert_allclose(found, expected, 1e-9, 1e-15 * kind.startswith("log"), err_msg=kind)


def test_large_counts_do_not_cancel_in_float32():
    np.testing.assert_allclose(stats.poisson.logpmf(10**6, 1e6), scipy.stats.poisson.logpmf(10**6, 1e6), 1e-6)
    np.testing.assert_allclose(stats.poisson.entropy(300.0), scipy.stats.poisson.entropy(300), 1e-6)


def test_gradients_are_zero_outside_the_support():
    for function in (lambda x: stats.gamma.cdf(x, 2.5), lambda x: stats.beta.pdf(x, 2, 3), stats.expon.sf):
        assert murni.grad(function)(-1.0) == 0


def test_kde_is_a_pytree_and_matches_scipy():
    data = np.random.default_rng(0).normal(size=40).astype(np.float32)
    ours, theirs = stats.gaussian_kde(data), scipy.stats.gaussian_kde(data)
    np.testing.assert_allclose(murni.jit(lambda kde: kde(data[:3]))(ours), theirs(data[:3]), 1e-5)
    np.testing.assert_allclose(ours.integrate_box_1d(-1, 0.5), theirs.integrate_box_1d(-1, 0.5), 1e-5)
    draws = ours.resample(murni.random.key(0), (20_000,))
    np.testing.assert_allclose(draws.var(), data.var() + theirs.covariance[0, 0], 0.05)


@pytest.mark.parametrize("method", ["average", "min", "max", "dense", "ordinal"])
def test_ranks_match_scipy(method):
    data = np.float32([[2, 1, 2, 5, 1, 2], [1, np.nan, 0, 0, 3, 4]])
    np.testing.assert_array_equal(stats.rankdata(data, method, axis=1), scipy.stats.rankdata(data, method, axis=1))
