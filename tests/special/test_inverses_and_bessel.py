"""Quantiles and Bessel functions, against SciPy over their whole range."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import murni
import murni.numpy as jnp
from murni.scipy import special, stats

RANDOM = np.random.default_rng(0)
MASSES = np.concatenate([RANDOM.uniform(size=20), 10 ** RANDOM.uniform(-200, 0, 20), [0, 1, 2, np.nan, 1 - 1e-12]])
A, B = 10 ** RANDOM.uniform(0, 4, (2, len(MASSES)))
POINTS = np.concatenate([10 ** RANDOM.uniform(-2, 2.7, 60), [2, 40]])


def wide(x):
    return jnp.asarray(x, np.asarray(x).dtype)


def test_gamma_quantiles_and_their_slopes():
    a = np.where(MASSES > 0.1, A / 100, A)
    assert_allclose(special.gammainccinv(wide(a), wide(MASSES)), scipy.special.gammainccinv(a, MASSES), 1e-9)
    x, slopes = murni.vmap(murni.value_and_grad(special.gammaincinv, (0, 1)))(wide(a), wide(MASSES))
    assert_allclose(x, expected := scipy.special.gammaincinv(a, MASSES), 1e-9)
    change = np.subtract(*(scipy.special.gammaincinv(a[:40] * (1 + h), MASSES[:40]) for h in (1e-6, -1e-6)))
    assert_allclose(slopes[0][:40], change / (2e-6 * a[:40]), 1e-5)
    assert_allclose(slopes[1][:40], 1 / scipy.stats.gamma.pdf(expected, a)[:40], 1e-7)


def test_beta_quantiles_invert_the_distribution():
    x = np.asarray(special.betaincinv(wide(A), wide(B), wide(MASSES)))
    assert_allclose(scipy.special.betainc(A, B, x)[:40], MASSES[:40], 1e-8)
    assert_array_equal(x[40:44], [0, 1, np.nan, np.nan])
    assert_allclose(scipy.special.betaincc(A, B, x)[44], 1 - MASSES[44], 1e-6)


def test_normal_quantiles():
    def every(y, logarithm):
        return special.erfcinv(2 * y), special.ndtri_exp(logarithm), special.cosm1(y)

    logs = np.concatenate([np.log(MASSES[:40]), [-1e5, -1e300, -np.inf, 0, 1]])
    expected = scipy.special.erfcinv(2 * MASSES), scipy.special.ndtri_exp(logs), scipy.special.cosm1(MASSES)
    assert_allclose(murni.jit(every)(wide(MASSES), wide(logs)), expected, 1e-11)
    assert_allclose(murni.grad(special.ndtri_exp)(np.log(0.5)), np.sqrt(np.pi / 2), 1e-6)


@pytest.mark.parametrize(("a", "b"), [(-1.0, 2.0), (50.0, np.inf), (-np.inf, -3.0)])
def test_truncated_normal_quantiles(a, b):
    q = np.array([0, 0.01, 0.5, 0.9, 1, 2])
    assert_allclose(stats.truncnorm.ppf(wide(q), a, b, 1, 2), scipy.stats.truncnorm.ppf(q, a, b, 1, 2), 1e-10)
    assert_allclose(stats.truncnorm.isf(wide(q), a, b), scipy.stats.truncnorm.isf(q, a, b), 1e-10)


@pytest.mark.parametrize(("ours", "theirs"), [("jn", "jv"), ("yn", "yv"), ("iv", "iv"), ("kn", "kv")])
def test_bessel_functions_and_their_slopes(ours, theirs):
    function, reference, slope = (
        getattr(special, ours),
        getattr(scipy.special, theirs),
        getattr(scipy.special, theirs + "p"),
    )
    turned = np.concatenate([POINTS * np.exp(1j * np.linspace(-3.1, 3.1, len(POINTS))), -POINTS + 0j, 1j * POINTS])
    for n in (0, 1, -3, 30):
        assert_allclose(function(n, wide(turned)), reference(n, turned), 1e-9)
        if ours == "yn":
            x = np.concatenate([POINTS, -POINTS, [0, np.nan]])
            assert_allclose(function(n, wide(x)), reference(n, x), 1e-9)
    found = murni.jvp(lambda z: function(2, z), (wide(turned),), (wide(turned * 0 + 1),))[1]
    assert_allclose(found, slope(2, turned), 1e-9)
    with pytest.raises(TypeError, match="one static integer"):
        function(0.5, 1.0)


@pytest.mark.parametrize(("ours", "theirs"), [("jn", "jv"), ("yn", "yv"), ("iv", "iv"), ("kn", "kv")])
def test_bessel_functions_of_real_numbers(ours, theirs):
    x = np.concatenate([POINTS, -POINTS[:5], 10.0 ** np.arange(-30, 0, 3), [0, np.nan, 4, 690]])
    for n in (0, 1, 2, -3, 30, 400):
        expected = getattr(scipy.special, theirs)(n, x)
        assert_allclose(getattr(special, ours)(n, wide(x)), expected, 1e-10, 1e-290)


def test_float32_quantiles_and_slopes_have_all_their_digits():
    a, b, mass = np.float32(10 ** RANDOM.uniform([[-1.5], [-0.5], [-9]], [[5], [3], [0]], (3, 300)))
    exact = [np.float64(x) for x in (a, b, mass)]
    assert_allclose(x := special.gammainccinv(a, mass), scipy.special.gammainccinv(*exact[::2]), 2e-7, 1e-37)
    assert_allclose(special.betaincinv(a, b, mass), scipy.special.betaincinv(*exact), 2e-7, 1e-37)
    for function in (murni.lax.random_gamma_grad, murni.lax.igamma_grad_a):
        assert_allclose(function(a, x), function(wide(exact[0]), wide(np.float64(x))), 3e-7, 1e-37)
