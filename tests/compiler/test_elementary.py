"""The generated elementary functions are within 4 ULP of the exact result, and half types round correctly."""

import numpy as np
import pytest
import scipy.special
from compiler.harness import array, run_for, runnable

import murni
import murni.numpy as mnp
from murni.core import dtypes
from murni.core.primitive import registry
from murni.primitives.elementwise import convert

MAX_ULP = 4
EXACT = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
}
WIDER = {np.float32: np.float64, np.float64: np.longdouble}
# With fused multiply-adds and without, which round differently.
CPUS = pytest.mark.parametrize("cpu", ["host", "sse2"])


def corners(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def sample(dtype, count):
    """All bit patterns evenly, ordinary sizes densely, and the neighbours of places where a method changes."""
    rng, info, word = np.random.default_rng(0), np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    edges = [0.5**0.5, 2**0.5, 1, 2, 4, 11, 20, 40, 2**20, *np.log([float(info.max), float(info.tiny)])]
    edges += [np.log(float(info.max)) + np.log(2), np.log(float(info.smallest_subnormal))]
    zeros = np.pi / 2 * np.concatenate([np.arange(1, 200), rng.integers(1, 2**20, count // 40)])
    near = [
        np.abs(np.array(places, dtype)).view(word)[:, None] - reach + np.arange(2 * reach, dtype=word)
        for places, reach in ((edges, 100), (zeros, 1))
    ]
    sizes = np.concatenate(
        [
            rng.integers(0, np.iinfo(word).max, count, word).view(dtype),
            np.exp(rng.uniform(-8, 7, count)).astype(dtype),
            rng.uniform(0, 2, count // 2).astype(dtype),
            *(part.view(dtype).ravel() for part in near),
        ]
    )
    return np.concatenate([corners(dtype), sizes, -sizes[count:]])


def worst_ulp(found, exact, *operands):
    """The largest error in units of the last place, and where. NaN, infinities and the sign of zero must match."""
    rounded, info = exact.astype(found.dtype), np.finfo(found.dtype)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(exact))
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    np.testing.assert_array_equal(found[np.isinf(exact)], exact[np.isinf(exact)])
    top = exact.dtype.type(2) ** info.maxexp  # An infinity counts as the number after the largest.
    unit = np.spacing(np.minimum(np.abs(rounded), info.max / 1.5))
    errors = np.nan_to_num(np.abs(np.clip(found.astype(exact.dtype), -top, top) - np.clip(exact, -top, top)) / unit)
    return float(errors.max()), [x[errors.argmax()] for x in operands]


def check(name, exact, cpu, record_property, *operands):
    wide = WIDER[operands[0].dtype.type]
    if np.finfo(wide).nmant <= np.finfo(operands[0].dtype).nmant:
        pytest.skip("this system has no float wider than float64")
    (found,) = run_for(runnable(cpu), registry[name], *map(array, operands))
    with np.errstate(all="ignore"):
        error, where = worst_ulp(found, exact(*(x.astype(wide) for x in operands)), *operands)
    record_property("worst_ulp", round(error, 2))
    assert error <= MAX_ULP, f"{name}{where} is off by {error:.2f} ULP"


@CPUS
@pytest.mark.parametrize("name", EXACT)
def test_float32(name, cpu, record_property):
    check(name, EXACT[name], cpu, record_property, sample(np.float32, 300_000))


@CPUS
@pytest.mark.parametrize("name", [name for name in EXACT if not name.startswith("erf")])
def test_float64(name, cpu, record_property):
    check(name, EXACT[name], cpu, record_property, sample(np.float64, 40_000))


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_float64_error_functions(name):
    """SciPy has no wider version, and its own erfc loses digits in the tail."""
    x = sample(np.float64, 5000)
    (found,) = run_for(runnable("host"), registry[name], array(x))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, EXACT[name](x), rtol=1e-13, atol=1e-305)


@CPUS
@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(("name", "exact"), [("pow", np.power), ("atan2", np.arctan2), ("rem", np.fmod)])
def test_two_operands(name, exact, dtype, cpu, record_property):
    x = sample(dtype, 20_000)
    y = np.random.default_rng(1).permutation(x)
    y[::5] = np.random.default_rng(2).integers(-40, 40, y[::5].size)
    pairs = [grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype))]
    # A signalling NaN has no agreed meaning: pow(1, NaN) may or may not be 1.
    x, y = (np.concatenate([pair, np.where(np.isnan(own), dtype("nan"), own)]) for pair, own in zip(pairs, (x, y)))
    check(name, exact, cpu, record_property, x, y)


def assert_same_bits(found, expected):
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), nan)
    np.testing.assert_array_equal(found[~nan].view(np.uint8), expected[~nan].view(np.uint8))


@CPUS
@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
@np.errstate(all="ignore")
def test_every_half_widens_exactly(half, cpu):
    x, wider = np.arange(2**16, dtype=np.uint16).view(half), [dtypes.float32, dtypes.float64, *dtypes.HALVES]
    for found, dtype in zip(run_for(runnable(cpu), lambda x: [convert(x, d) for d in wider], array(x)), wider):
        assert_same_bits(found, x.astype(np.float32).astype(dtype))


@CPUS
@pytest.mark.parametrize("source", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
@np.errstate(all="ignore")
def test_narrowing_rounds_every_tie_to_even(half, source, cpu):
    if source is np.int32:
        x = np.arange(-70_000, 70_000, dtype=source)
    else:
        halves = np.arange(2**15, dtype=np.uint16).view(half).astype(np.float64)
        steps = np.diff(halves[np.isfinite(halves)])
        ties = (halves[: steps.size + 1] + np.append(steps, steps[-1]) / 2).astype(source)
        x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), halves.astype(source)])
        x = np.concatenate([x, -x, sample(source, 10_000)])
    (found,) = run_for(runnable(cpu), lambda x: convert(x, half), array(x))
    through = np.float32 if half == dtypes.bfloat16 else source  # As in eager mode.
    assert_same_bits(found, x.astype(through).astype(half))


def test_powers_of_two_and_logarithms_of_powers_of_ten():
    x, exponents = sample(np.float32, 4000), np.arange(-149, 128, dtype=np.float32)
    with np.errstate(all="ignore"):
        assert worst_ulp(np.asarray(murni.jit(mnp.exp2)(x)), np.exp2(x.astype(np.float64)), x)[0] <= MAX_ULP
    np.testing.assert_array_equal(murni.jit(mnp.exp2)(exponents), np.exp2(exponents.astype(np.float64)))
    np.testing.assert_array_equal(murni.jit(mnp.log10)(np.float32([f"1e{n}" for n in range(-44, 39)])), range(-44, 39))
