"""The shorter methods that float32 takes keep its last digits."""

import numpy as np
import pytest
import scipy.special

import murni
import murni.numpy as mnp
from murni.scipy import special

RNG = np.random.default_rng(0)
SIZES = np.float32(np.exp(RNG.uniform(-20, 20, 2000)))
ORDINARY = np.float32([*RNG.uniform(-12, 12, 2000), 1.4616321, 1.5451272, -0.504083, -2.6107209])  # And some zeros.


def worst_ulp(found, exact):
    return np.max(abs(np.float64(found) - exact) / np.spacing(np.float32(abs(exact))))


def test_digamma():
    x = np.concatenate([SIZES, ORDINARY])
    assert worst_ulp(murni.jit(special.digamma)(x), scipy.special.digamma(np.float64(x))) < 0.6


@pytest.mark.parametrize("name", ["i0e", "i1e", "dawsn"])
def test_slopes(name):
    x = np.float64(ORDINARY)
    zeroth, first = scipy.special.i0e(x), scipy.special.i1e(x)
    exact = {
        "i0e": first - np.sign(x) * zeroth,
        "i1e": zeroth - first / x - np.sign(x) * first,
        "dawsn": 1 - 2 * x * scipy.special.dawsn(x),
    }
    assert worst_ulp(murni.jit(murni.vmap(murni.grad(getattr(special, name))))(ORDINARY), exact[name]) < 1


def test_logit():
    p = np.float32([*RNG.uniform(0, 1, 4000), *np.exp(RNG.uniform(-100, 0, 500))])
    assert worst_ulp(murni.jit(special.logit)(p), scipy.special.logit(np.float64(p))) < 4


def test_a_power_that_float32_holds_is_exact():
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-40.0, 41), np.arange(25.0)))
    x, y = x[abs(x**y) < 2**24], y[abs(x**y) < 2**24]
    np.testing.assert_array_equal(murni.jit(mnp.power)(np.float32(x), np.float32(y)), x**y)


def test_logsumexp_keeps_a_subnormal_slope():
    slopes = murni.jit(murni.grad(special.logsumexp))(np.float32([0, -90]))
    np.testing.assert_allclose(slopes, [1, np.exp(-90)], rtol=1e-5)
