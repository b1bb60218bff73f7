"""Powers, slopes, interpolation and resampling at the edges of their ranges, eagerly and compiled."""

import jax
import mpmath
import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import image, nn, ops
from murni.scipy.integrate import odeint

INF, NAN = np.inf, np.nan
both = pytest.mark.parametrize("run", [lambda f: f, murni.jit], ids=["eager", "jit"])


@both
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_powers_wrap(run, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    base = np.concatenate([dtype([0, 1, 2, 3] * 2), rng.integers(limits.min, limits.max, 24, dtype)])
    exponent = np.concatenate([dtype([0, 0, 7, 64, 64, 70, 64, 127]), rng.integers(0, limits.max, 24, dtype)])
    expected = np.uint64([pow(int(x), int(n), 2**64) for x, n in zip(base, exponent)]).astype(dtype)
    np.testing.assert_array_equal(run(mnp.power)(mnp.asarray(base, dtype), mnp.asarray(exponent, dtype)), expected)


@both
def test_exponents_that_the_base_cannot_hold(run):
    power = run(mnp.power)
    np.testing.assert_array_equal(power(mnp.int8([3, 2, -1]), mnp.asarray(257)), [pow(3, 257, 256), 0, -1])
    np.testing.assert_array_equal(power(mnp.int8([3, 1, -1]), mnp.asarray(-257)), [0, 1, -1])
    assert power(mnp.bfloat16(-1), mnp.int32(257)) == -1
    assert run(murni.value_and_grad(mnp.power))(-1.0, mnp.int32(2**24 + 3)) == (-1, np.float32(2**24 + 3))
    x = np.float32(-1.0001)
    np.testing.assert_allclose(run(lambda x: x**100_001)(mnp.asarray(x)), float(x) ** 100_001, 1e-6)
    np.testing.assert_array_equal(run(mnp.lcm)(mnp.int8([7, -9, 0]), mnp.int8([20, 15, 0])), [-116, 45, 0])


@both
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (np.float16, [1e-3, 100]),
        (mnp.bfloat16, [1e-25, 1e25]),
        (np.float32, [1e-37, 1, 1e36]),
        (np.float64, [1e-300, 1e300]),
    ],
)
def test_slopes_stay_in_range(run, dtype, sizes):
    x, y = (mnp.asarray(np.multiply(sizes, side), dtype) for side in (4, -3))
    slopes = run(murni.vmap(lambda y, x: (*murni.grad(mnp.arctan2, (0, 1))(y, x), murni.grad(mnp.arcsinh)(x))))(y, x)
    points = [(mpmath.mpf(float(a)), mpmath.mpf(float(b))) for a, b in zip(x, y)]
    expected = [[a / (a * a + b * b), -b / (a * a + b * b), 1 / mpmath.hypot(1, a)] for a, b in points]
    np.testing.assert_allclose(np.float64(slopes).T, np.float64(expected), 3 * float(mnp.finfo(dtype).eps))


@both
def test_activations_far_from_zero(run):
    np.testing.assert_allclose(run(murni.grad(nn.soft_sign))(1e15), 1e-30, 1e-6)
    np.testing.assert_allclose(run(nn.squareplus)(np.float32([3e38, -1e25])), [3e38, 1e-25], 1e-6)
    assert run(murni.grad(nn.squareplus))(1e25) == run(murni.grad(nn.gelu))(1e25) == 1


@both
def test_interp_matches_numpy_beside_infinities(run):
    xp, x = np.arange(10, dtype=np.float32), np.arange(-1, 10, 0.25, dtype=np.float32)
    fp = np.float32([-INF, 0, 5, INF, INF, -3e38, 3e38, NAN, 1e20, 1])
    np.testing.assert_allclose(run(mnp.interp)(x, xp, fp), np.interp(x, xp, fp), 1e-6)
    slopes = run(murni.vmap(murni.grad(mnp.interp), (0, None, None)))(np.float32([1, 1.5, 2]), xp, fp)
    np.testing.assert_array_equal(slopes, [5, 5, NAN])


@both
def test_derivatives_of_products_with_repeats_and_zeros(run):
    ids, x = np.int32([2, 0, 2, 7, 0, 2, 1, 1, 0]), mnp.asarray([2.0, 0, 3, 5, 4, 0, 0, 0, 7])

    def scattered(x):
        return (ops.segment_prod(x, ids, 3) * x[:3]).sum() + x[:3].at[ids].multiply(x, mode="drop").sum()

    def dense(x):
        return 2 * (jax.numpy.where(ids == np.arange(3)[:, None], x, 1).prod(1) * x[:3]).sum()

    np.testing.assert_array_equal(run(murni.grad(scattered))(x), jax.grad(dense)(np.asarray(x)))
    np.testing.assert_array_equal(run(murni.hessian(scattered))(x), jax.jit(jax.hessian(dense))(np.asarray(x)))


@both
def test_standardize_far_from_zero(run):
    x = np.float32([10000.25, 10000.5, 10001.25])
    wide = np.float64(x)
    expected = (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5)
    np.testing.assert_allclose(run(nn.standardize)(x), expected, 1e-5)
    np.testing.assert_allclose(run(lambda x: nn.standardize(x, mean=x.mean()))(x), expected, 1e-2)
    x = np.float32([1, 2, 4])
    np.testing.assert_allclose(run(lambda x: nn.standardize(x, mean=1.0))(x), jax.nn.standardize(x, mean=1.0), 1e-5)


@both
@pytest.mark.parametrize("method", ["linear", "lanczos3", "area"])
@pytest.mark.parametrize("count", [16, 64])
def test_resampling_keeps_a_nan_local(run, method, count):
    clean = np.random.default_rng(0).normal(size=40).astype(np.float32)
    spoilt, scale = np.where(np.arange(40) == 30, NAN, clean), np.float32([count / 40])
    touched = np.asarray(jax.image.resize(np.eye(40, dtype=np.float32)[30], (count,), method)) != 0
    expected = np.where(touched, NAN, jax.image.resize(clean, (count,), method))
    np.testing.assert_allclose(run(lambda x: image.resize(x, (count,), method))(spoilt), expected, 1e-4, 1e-4)
    moved = run(lambda x, scale: image.scale_and_translate(x, (count,), (0,), scale, 0 * scale, method))
    np.testing.assert_allclose(moved(spoilt, scale), expected, 1e-4, 1e-4)


def test_resizing_a_long_axis():
    x = np.float32(np.arange(1_000_000) % 2)
    expected = np.interp((np.arange(1_500_000) + 0.5) / 1.5 - 0.5, np.arange(len(x)), x)
    np.testing.assert_allclose(murni.jit(lambda x: image.resize(x, (1_500_000,), "linear"))(x), expected, 0, 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.unwrap(xp.asarray([20000001, 20000004, 20000005, 20000007]), period=4),
        lambda xp: xp.trapezoid(xp.arange(6.0).reshape(3, 2), dx=xp.asarray([[1.0, 10], [100, 1000]]), axis=0),
        lambda xp: xp.trapezoid(xp.arange(6.0).reshape(3, 2), dx=xp.asarray([1.0, 10]), axis=0),
        lambda xp: xp.ones((3, 2))[xp.zeros(0, bool)],
        lambda xp: xp.ones((3, 2)).at[:, xp.zeros(0, bool)].set(2),
        lambda xp: xp.mgrid[()],
        lambda xp: xp.fft.fft2(xp.zeros((0, 3)), norm="ortho"),
        lambda xp: xp.fft.irfft(xp.zeros(1)),
        lambda xp: xp.vectorize(lambda t: t * xp.ones(4))(xp.arange(2.0)),
    ],
)
def test_corners_match_jax(call):
    np.testing.assert_array_equal(call(mnp), np.asarray(call(jax.numpy)), strict=True)


def test_unwrap_by_an_odd_period_matches_numpy():
    x = np.int8([0, 8, 7, 2, 30, -9, -7, -4])
    np.testing.assert_array_equal(mnp.unwrap(x, period=5), np.unwrap(x, period=5), strict=True)


def test_impossible_selections_are_refused():
    with pytest.raises(IndexError, match="nothing to take"):
        mnp.take(mnp.zeros(0), mnp.asarray([0]), mode="fill")
    with pytest.raises(TypeError, match="one of its own"):
        murni.lax.broadcast_in_dim(mnp.ones((2, 2)), (2, 2), (0, 0))


def test_odeint_reads_a_list_of_slopes_in_order():
    end = odeint(lambda y, t: [y[1], -y[0]], mnp.asarray([0.0, 1.0]), mnp.asarray([0.0, 1.0]))[1]
    np.testing.assert_allclose(end, [np.sin(1), np.cos(1)], 1e-5)


@pytest.mark.parametrize("shape", [(5, 31, 3), (40, 4, 3), (9, 12, 7)], ids=str)
def test_the_gradient_of_resizing_gathers(shape):
    x = np.random.default_rng(0).normal(size=(17, 12, 3)).astype(np.float32)
    ours, theirs = (m.grad(lambda x, m=m: (m.image.resize(x, shape, "cubic") ** 3).sum()) for m in (murni, jax))
    np.testing.assert_allclose(murni.jit(ours)(x), theirs(x), 1e-4, 1e-4)
    assert "scatter" not in str(murni.make_jaxpr(ours)(x))


def test_a_pixel_that_resizing_skips_has_no_gradient():
    gradient = murni.grad(lambda x: image.resize(x**0.5, (2,), "linear", antialias=False).sum())
    np.testing.assert_array_equal(gradient(np.float32([-1, 1, 1, -1, -1, 1, 1, -1])), [0, 0.25, 0.25, 0] * 2)
