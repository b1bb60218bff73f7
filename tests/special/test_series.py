"""The series that the compiler gets for each special function, against SciPy over a wide range."""

import numpy as np
import pytest
from compiler.harness import array, translated
from scipy import special

import murni
import murni.numpy as mnp
import murni.scipy.special
from murni.compiler.cpu.ir.program import Kernel, Loop
from murni.core.primitive import registry

RNG = np.random.default_rng(0)
EDGES = [0, np.inf, -np.inf, np.nan, 1, -1, 2]


def spread(low, high):
    return np.exp(RNG.uniform(np.log(low), np.log(high), 200))


def even(low, high):
    return RNG.uniform(low, high, 200)


def join(*parts):
    return np.concatenate(parts)


def near(a):
    return a, np.abs(a + np.sqrt(a) * RNG.normal(size=a.shape) * 3)


LINE = join(spread(1e-20, 1e20), -spread(1e-20, 1e3), even(-20, 20), even(-3, 3), EDGES)
UNIT = join(even(0, 1), spread(1e-35, 1), 1 - spread(1e-15, 1), EDGES)
GAMMA = [join(*x) for x in zip(near(spread(1e-2, 1e4)), near(spread(2e6, 1e9)), (spread(1e-2, 50), spread(1e-3, 200)))]
GAMMA = [join(GAMMA[0], [1, 1, 0, np.inf, -1, 1, np.nan, 0]), join(GAMMA[1], [0, np.inf, 1, 1, 1, -1, 1, 0])]
PAIRS = [join(spread(1e-3, 1e2), even(-9, 9), [-3, -3, 0, 1e9]), join(spread(1e-3, 1e2), even(-9, 9), [2, 4, 1, 2])]

# Name: the operands, the relative error allowed in float64, and the size below which errors are absolute.
SERIES = {
    "erf_inv": ([join(UNIT, -UNIT)], 4e-15, 0),
    "ndtri": ([join(UNIT, spread(1e-300, 1))], 4e-15, 0),
    "lgamma": ([LINE], 2e-14, 1),
    "digamma": ([LINE], 1e-12, 1),
    "polygamma": ([np.floor(even(0, 9)), join(spread(1e-2, 1e3)[:150], even(-9, 0)[:50])], 1e-11, 1e-300),
    "zeta": ([1 + spread(1e-3, 60), spread(0.3, 1e4)], 1e-13, 0),
    "igamma": (GAMMA, 1e-10, 1e-4),
    "igammac": (GAMMA, 1e-10, 1e-4),
    "betainc": ([spread(1e-2, 1e3), spread(1e-2, 1e3), join(even(0, 1)[:196], [0, 1, 2, np.nan])], 1e-10, 1e-290),
    "bessel_i0e": ([LINE], 4e-15, 0),
    "bessel_i1e": ([LINE], 4e-15, 0),
    "gamma": ([LINE], 1e-12, 1e-290),
    "beta": (PAIRS, 1e-12, 0),
    "betaln": (PAIRS, 1e-13, 1),
    "poch": (PAIRS, 1e-12, 0),
    "erfcx": ([LINE], 1e-13, 0),
    "log_ndtr": ([LINE], 1e-13, 1e-290),
    "dawsn": ([LINE], 2e-14, 0),
    "fresnel_s": ([join(even(-30, 30), even(0, 3), EDGES)], 1e-13, 0),
    "fresnel_c": ([join(even(-30, 30), even(0, 3), EDGES)], 1e-13, 0),
    "owens_t": (
        [join(even(-9, 9), [0, 0, np.inf]), join(spread(1e-3, 1e3) * np.sign(even(-1, 1)), [0, np.inf, 1])],
        1e-12,
        0,
    ),
    "expn": ([np.floor(even(0, 30)), join(spread(1e-6, 500)[:196], [0, np.inf, -1, np.nan])], 1e-13, 0),
    "expi": ([join(LINE, even(0, 80))], 1e-13, 0.1),
    "si": ([LINE], 1e-14, 0),
    "ci": ([LINE], 1e-14, 1),
    "spence": ([LINE], 1e-14, 0),
    "hyp1f1": ([even(-4, 6), even(0.1, 9), join(even(-60, 60)[:150], -spread(100, 1e5)[:50])], 1e-10, 1e-3),
    "hyp2f1": ([even(-3, 4), even(-3, 4), even(0.2, 6), 1 - spread(1e-5, 1e4)], 1e-8, 1e-3),
}


@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_series_matches_scipy(name, dtype):
    operands, tolerance, floor = SERIES[name]
    with np.errstate(all="ignore"):
        arrays = [mnp.asarray(x.astype(dtype), dtype) for x in operands]
    expected, found = registry[name](*arrays), registry[name].expand(*arrays)
    assert found.type is expected.type
    if dtype == np.float32:
        tolerance, floor = 3e-6, max(floor, 1e-30)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * floor)


@pytest.mark.parametrize("deviations", [-12, -4.6, 0.3])
def test_incomplete_gamma_of_a_huge_shape_is_a_sum_of_poisson_masses(deviations):
    a = 4e6
    x, counts = a + deviations * np.sqrt(a), a + np.arange(40_000)
    expected = np.exp(counts * np.log(x) - x - special.gammaln(counts + 1)).sum()
    np.testing.assert_allclose(murni.scipy.special.gammainc(mnp.asarray(a, np.float64), x), expected, 1e-7)


def test_lgamma_keeps_its_digits_at_its_roots():
    x = np.float32([1 - 1e-6, 1 + 1e-6, 2 - 1e-6, 2 + 1e-6])
    np.testing.assert_allclose(murni.jit(murni.lax.lgamma)(x), special.gammaln(np.float64(x)), 1e-6)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        # At whole parameters a continued fraction or a series ends, but its derivative does not.
        ("gammainc", (3.0, 7.0)),
        ("gammaincc", (2e6, 2e6 + 900)),
        ("betainc", (2.0, 3.0, 0.3)),
        ("hyp1f1", (-2.0, 1.5, 3.0)),
        ("hyp2f1", (1.0, 1.4, 2.1, 0.995)),
        ("zeta", (2.5, 0.7)),
        ("erfcx", (0.0,)),
        ("dawsn", (0.0,)),
        ("log_ndtr", (-300.0,)),
        ("boxcox", (3.0, 0.0)),
        ("spence", (1.0,)),
        ("i1", (0.0,)),
    ],
)
def test_derivatives_match_finite_differences(name, point):
    arrays = [mnp.asarray(x, np.float64) for x in point]
    found = murni.grad(getattr(murni.scipy.special, name), tuple(range(len(point))))(*arrays)
    reference = getattr(special, name)
    for slope, step in zip(found, np.eye(len(point)) * (1e-2 if max(point) > 1e3 else 1e-6)):
        expected = (reference(*(point + step)) - reference(*(point - step))) / (2 * step.sum())
        np.testing.assert_allclose(slope, expected, 2e-6, 1e-12)


def test_a_series_that_cancels_gives_nan_instead_of_noise():
    assert np.isnan(registry["hyp1f1"].expand(*(mnp.asarray(x, np.float64) for x in (-200.5, 1.5, 40))))
    assert np.isnan(murni.scipy.special.bessel_jn(80.0, v=1)).all()
    np.testing.assert_allclose(murni.scipy.special.bessel_jn(80.0, v=1, n_iter=130), special.jv([0, 1], 80), 1e-6)


def test_complex_functions_match_scipy():
    z = even(-12, 12) + 1j * even(-12, 12)
    for name in ("loggamma", "gamma", "wofz"):
        found = getattr(murni.scipy.special, name)(mnp.asarray(z, np.complex128))
        np.testing.assert_allclose(found, getattr(special, name)(z), 1e-12, err_msg=name)


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "rel_entr", "boxcox", "comb", "entr", "logit", "gammasgn", "i0"])
def test_special_values_are_those_of_scipy(name):
    values = np.float32([0, 1, -1, 0.5, 3, np.nan] + [np.inf] * (name not in ("comb", "boxcox", "rel_entr", "i0")))
    if name == "comb":
        values = values[:-1]
    operands = [values] if name in ("entr", "logit", "gammasgn", "i0") else [values[:, None], values]
    with np.errstate(all="ignore"):
        expected = getattr(special, name)(*operands)
    np.testing.assert_allclose(getattr(murni.scipy.special, name)(*operands), expected, 1e-6)


@pytest.mark.parametrize("name", ["betainc", "igamma"])
def test_a_series_stops_block_by_block_and_no_element_feels_its_neighbours(name):
    *shapes, x = RNG.uniform(0.5, 30, (3 if name == "betainc" else 2, 4096))
    operands = [*shapes, x / 30 if name == "betainc" else x]
    function = murni.jit(registry[name])
    alone = np.asarray(function(*map(array, operands)))
    operands[0][1::2] = np.resize([1e-3, 9e4, 1e11, np.nan], 2048)
    assert np.asarray(function(*map(array, operands)))[::2].tobytes() == alone[::2].tobytes()
    translation = translated(registry[name], *map(array, operands))
    blocks = [loop for kernel in translation.steps(Kernel) for loop in translation.steps(Loop, kernel.body)]
    assert any(loop.masked for loop in blocks) and not translation.steps(Loop)
