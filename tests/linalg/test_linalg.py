"""What the table cannot ask of JAX: corners, higher derivatives, 64 bits and errors."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.signal

import murni
import murni.numpy as mnp
from murni import lax
from murni.numpy import linalg
from murni.scipy import linalg as scipy_linalg
from murni.scipy import signal


def doubles(*shape, seed=0):
    return mnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), "f8")


def flat(function):
    return lambda a: mnp.concatenate([x.ravel() for x in murni.tree.leaves(function(a))])


def difference(function, a, direction):
    return (function(a + 1e-6 * direction) - function(a - 1e-6 * direction)) / 2e-6


SMOOTH = {
    "cholesky": lambda a: linalg.cholesky(a @ a.T),
    "solve": lambda a: linalg.solve(a, a[0] ** 2),
    "positive solve": lambda a: scipy_linalg.solve(a @ a.T, a[0], assume_a="pos"),
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "lu": lambda a: lax.linalg.lu(a[:3])[0],
    "wide qr": lambda a: linalg.qr(a[:2]),
    "complete qr": lambda a: linalg.qr(a[:, :2], "complete"),
    "eigh": linalg.eigh,
    "svd": lambda a: linalg.svd(a[:3], full_matrices=False),
    "complex svd": lambda a: [abs(x) for x in linalg.svd(a[:3] + 1j * a[1:])],
    "complex eigh": lambda a: abs(linalg.eigh(a + 1j * a[::-1])[1]),
    "full svd": lambda a: [linalg.svd(a[:3]), linalg.svd(a[:, :3])],
    "r of qr": lambda a: [linalg.qr(a[:, :2], "r"), scipy_linalg.qr(a[:, :3], mode="r", pivoting=True)[0]],
    "ormqr": lambda a: [lax.linalg.ormqr(a[:, :3], a[0, :2], a, left=x, transpose=x) for x in (False, True)],
    "qr_multiply": lambda a: [scipy_linalg.qr_multiply(a[:, :2], a), scipy_linalg.qr_multiply(a[:2], a[:2], "left")],
    "norms": lambda a: [linalg.norm(a, order, 1) for order in (2, 3, 0.5, -2)],
    "eig": lambda a: [abs(x) for x in lax.linalg.eig(a, enable_eigvec_derivs=True)],
    "pinv of low rank": lambda a: linalg.pinv(a[:, :2] @ a[:2], 1e-9),
    "expm": scipy_linalg.expm,
    "sqrtm": lambda a: scipy_linalg.sqrtm(a @ a.T).real,
    "sylvester": lambda a: scipy_linalg.solve_sylvester(a, a[:2, :2], a[:, 2:]),
    "polar": lambda a: scipy_linalg.polar(a[:3]),
    "cholesky_update": lambda a: lax.linalg.cholesky_update(mnp.triu(a), a[-1]),
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(a[0], a[1], a[2], a),
    "fft": lambda a: mnp.fft.irfft2(mnp.fft.rfft2(a) ** 2),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_first_and_second_derivatives_match_differences(name):
    function, a, direction = flat(SMOOTH[name]), doubles(4, 4), doubles(4, 4, seed=1)
    value, tangent = murni.jvp(function, (a,), (direction,))
    assert value.dtype == np.float64
    np.testing.assert_allclose(tangent, difference(function, a, direction), 1e-5, 1e-6)
    weights = doubles(value.size)
    gradient = murni.grad(lambda a: function(a) @ weights)
    np.testing.assert_allclose(mnp.vdot(gradient(a), direction), tangent @ weights, 1e-8)
    curvature = murni.grad(lambda a: mnp.vdot(gradient(a), direction))(a)
    np.testing.assert_allclose(curvature, difference(gradient, a, direction), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "a",
    [np.arange(4.0).reshape(2, 2) * [0, 1], np.eye(5, k=1), np.diag([2.0, 0, 3, 4]), np.ones((4, 4)), np.eye(6, k=2)],
)
def test_gradient_of_det_is_the_cofactors_at_any_rank(a):
    places = range(len(a))
    minors = [[(-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in places] for i in places]
    np.testing.assert_allclose(murni.grad(linalg.det)(a), minors, atol=1e-5)


def test_det_survives_partial_products_out_of_range():
    np.testing.assert_allclose(linalg.det(np.diag([1e30, 1e30, -1e-30, 1e-30])), -1, 1e-4)
    np.testing.assert_allclose(linalg.det(np.diag([1e30, 1e-30, 1e-30])), 1e-30, 1e-6)
    np.testing.assert_allclose(linalg.det(1e4 + np.eye(3)), 30_001, 1e-6)
    assert tuple(linalg.slogdet(np.zeros((4, 4)))) == (0, -np.inf)


def test_gradients_that_exist_at_repeated_values_are_finite():
    for function in (linalg.eigvalsh, linalg.svdvals, linalg.pinv, lambda a: linalg.lstsq(a, a[0])[0]):
        assert np.isfinite(murni.grad(lambda a, f=function: f(a).sum())(mnp.eye(3))).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_computed_wider(dtype):
    x = mnp.asarray([[300, 0], [400, 0]], dtype)
    for found in (linalg.norm(x), linalg.norm(x, 2), linalg.vector_norm(x), linalg.norm(x, axis=0)[0]):
        assert (found.dtype, float(found)) == (x.dtype, 500)
    assert float(linalg.norm(x[:, 0], 3)) == pytest.approx(449.8, rel=0.01)
    assert linalg.solve(mnp.asarray([[0, 2], [4, 0]], dtype), x[:, 0]).tolist() == [100, 150]


@pytest.mark.parametrize(("bad", "size"), [(np.nan, 3), (np.inf, 40)])
@pytest.mark.parametrize(
    "function",
    [linalg.eigh, linalg.eig, linalg.svd, linalg.pinv, scipy_linalg.schur, scipy_linalg.expm, scipy_linalg.sqrtm],
)
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_neighbours(function, bad, size):
    a = np.stack([np.eye(size, dtype="f4")] * 2)
    a[0, 1, 0] = bad
    for result in murni.tree.leaves(function(a)):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (3, 0), (0, 3)])
def test_empty_matrices_match_numpy(shape):
    a = np.zeros(shape, "f4")
    square = ["cholesky", "inv", "det", "slogdet", "eigh", "eigvalsh"] * (shape[-1] == shape[-2])
    for name in [*square, "svd", "qr", "pinv", "norm"]:
        found, expected = (murni.tree.leaves(getattr(module, name)(a)) for module in (linalg, np.linalg))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=name)


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_generalised_eigenproblems_match_scipy(kind):
    a, b = (x @ x.T for x in (doubles(4, 4), doubles(4, 4, seed=1)))
    for found, expected in zip(scipy_linalg.eigh(a, b, type=kind), scipy.linalg.eigh(a, b, type=kind)):
        np.testing.assert_allclose(abs(found), abs(expected), 1e-7)


def test_funm_gives_nan_only_where_it_would_need_a_derivative():
    np.testing.assert_allclose(scipy_linalg.funm(mnp.eye(3), mnp.exp), np.e * np.eye(3), 1e-6)
    assert np.isnan(scipy_linalg.funm(mnp.asarray([[1.0, 1], [0, 1]]), mnp.exp)).any()


def test_a_singular_tridiagonal_system_can_be_perturbed():
    system = mnp.asarray([0.0, 1]), mnp.ones(2), mnp.asarray([1.0, 0]), mnp.asarray([[1.0], [0]])
    assert np.isnan(lax.linalg.tridiagonal_solve(*system)).all()
    x = lax.linalg.tridiagonal_solve(*system, perturb_singular=True)[:, 0]
    np.testing.assert_allclose(abs(x) / linalg.norm(x), [0.5**0.5] * 2, 1e-5)


def test_matrix_rank_tolerances_match_numpy():
    a = np.diag([100, 1, 0.01]).astype("f4")
    for options in ({"tol": 0.1}, {"rtol": 0.1}, {"hermitian": True}):
        assert linalg.matrix_rank(a, **options) == np.linalg.matrix_rank(a, **options)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_match_scipy(mode):
    for x, y in itertools.permutations([doubles(4, 5), doubles(2, 3), doubles(1, 2)], 2):
        calls = [(name, {}) for name in ("convolve", "correlate", "fftconvolve", "convolve2d", "correlate2d")]
        calls += [("convolve2d", {"boundary": "wrap"}), ("correlate2d", {"boundary": "symm"})]
        for name, options in [*calls, ("convolve2d", {"fillvalue": 2})]:
            found, expected = (getattr(module, name)(x, y, mode, **options) for module in (signal, scipy.signal))
            np.testing.assert_allclose(found, expected, atol=1e-12, strict=True, err_msg=f"{name} {options}")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.inv(mnp.ones((2, 3))), ValueError, r"inv needs matrices of shape \[..., n, n\]"),
        (lambda: linalg.solve(mnp.eye(3), mnp.ones((2, 3))), ValueError, "stack of vectors"),
        (lambda: linalg.norm(mnp.ones(3), "fro"), ValueError, "vector norm"),
        (lambda: linalg.norm(mnp.ones((2, 2, 2)), 1), ValueError, "one or two axes"),
        (lambda: lax.linalg.cholesky(mnp.eye(2, dtype=int)), TypeError, "floating"),
        (lambda: lax.linalg.triangular_solve(mnp.eye(2), mnp.ones((2, 3))), TypeError, "does not fit"),
        (lambda: lax.linalg.triangular_solve(mnp.ones((3, 2, 2)), mnp.ones((4, 2, 2))), ValueError, "leading axes"),
        (lambda: lax.linalg.ormqr(mnp.ones((3, 2)), mnp.ones(2), mnp.ones((2, 2))), ValueError, "Pad or transpose c"),
        (lambda: scipy_linalg.qr_multiply(mnp.ones((3, 2)), mnp.ones(2)), ValueError, "needs 3 columns"),
        (lambda: murni.jacfwd(scipy_linalg.schur)(mnp.eye(2)), NotImplementedError, "no derivative"),
        (lambda: mnp.fft.rfft(mnp.ones(4, complex)), ValueError, "real array"),
        (lambda: mnp.fft.fft(mnp.ones(4), 0), ValueError, "positive"),
        (lambda: mnp.fft.fft(mnp.ones(4), norm="unit"), ValueError, "'ortho'"),
        (lambda: lax.fft(mnp.ones(4), "fft", (5,)), ValueError, "last axes"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
