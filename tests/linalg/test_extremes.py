"""Norms and functions of matrices at the ends of the range, and derivatives at singular and tied matrices."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.linalg

import murni
import murni.numpy as mnp
from murni import lax, nn, optim
from murni.numpy import linalg
from murni.scipy import linalg as scipy_linalg

MODES = pytest.mark.parametrize("mode", [lambda f: f, murni.jit], ids=["eager", "jit"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def scales_of(dtype):
    info = np.finfo(dtype)
    return np.array([1, info.tiny * 16, info.tiny**0.6, info.max**0.6, info.max / 64], float)


@MODES
@pytest.mark.parametrize(
    ("dtype", "order"),
    [("f4", 2), ("f8", 2), ("c8", 2), ("f4", 3), ("f8", 20), ("f4", 300), ("f4", -2), ("c8", -1), ("f4", 0.5)],
)
def test_norms_and_their_slopes_at_every_scale(mode, dtype, order):
    unit = np.array([3, -4, 3.9j if dtype == "c8" else 3.9]) / 4
    scales, size = scales_of(dtype), np.linalg.norm(unit, order)
    function = murni.vmap(murni.value_and_grad(lambda x: linalg.norm(x, order)))
    values, slopes = mode(function)(mnp.asarray(scales[:, None] * unit, dtype))
    tolerance = 10 * max(order, 2) * np.finfo(dtype).eps
    np.testing.assert_allclose(values, scales * size, tolerance)
    expected = np.sign(unit).conj() * (abs(unit) / size) ** (order - 1)
    np.testing.assert_allclose(slopes, [expected] * len(scales), tolerance, 1e-30)


@MODES
def test_norms_of_what_is_not_an_ordinary_number(mode):
    x = np.float32([[0, 0], [np.inf, 1], [np.nan, 1], [3e38, 3e38], [3 * 2.0**-149, 2.0**-147], [0, 2]])
    found = mode(lambda x: [linalg.vector_norm(x, axis=1, ord=p) for p in (2, 3, -2)])(x)
    with np.errstate(all="ignore"):
        expected = [np.linalg.norm(x.astype("f8"), p, 1).astype("f4") for p in (2, 3, -2)]
    np.testing.assert_allclose(found, expected, 1e-6)
    slopes = mode(murni.vmap(murni.grad(linalg.norm)))(x)
    assert np.isnan(slopes[0]).all()
    np.testing.assert_allclose(slopes[3:], [[0.5**0.5] * 2, [0.6, 0.8], [0, 1]], 1e-6)


@MODES
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_users_of_norms_keep_their_range(mode, scale):
    def measures(a):
        tree, clip = {"a": a, "bias": mnp.zeros(2)}, optim.clip_by_global_norm(scale)
        return [
            linalg.matrix_norm(a) / scale,
            linalg.norm(a, "nuc") / scale,
            murni.grad(optim.global_norm)(tree)["a"],
            clip.update(tree, clip.init(tree))[0]["a"] / scale,
            optim.clip_by_block_rms(scale / 2).update(a, ())[0] / scale,
            optim.cosine_similarity(a[0], a[1]),
            mnp.std(a, 0, ddof=1) / scale,
            mnp.corrcoef(a),
        ]

    a = normal(3, 4)
    unit, rows = a / np.linalg.norm(a), a / np.linalg.norm(a, axis=1, keepdims=True)
    expected = [np.linalg.norm(a), np.linalg.norm(a, "nuc"), unit, unit, unit * 3**0.5, rows[0] @ rows[1]]
    expected += [a.std(0, ddof=1), np.corrcoef(a)]
    for ours, theirs in zip(mode(measures)(np.float32(scale * a)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)


@MODES
@pytest.mark.parametrize(("scale", "eps"), [(1e25, 1e-5), (1e-25, 0), (1e-25, 1e-5)])
def test_normalising_layers_keep_their_range(mode, scale, eps):
    layers, x = [nn.RMSNorm(6, eps), nn.LayerNorm(6, eps), nn.GroupNorm(1, 6, eps)], scale * normal(6)
    layers.append(lambda x: nn.standardize(x, epsilon=eps))
    expected = [y / np.sqrt(np.mean(y * y) + eps) for y in (x, *[x - x.mean()] * 3)]
    np.testing.assert_allclose(mode(lambda x: [layer(x) for layer in layers])(np.float32(x)), expected, 1e-5)


def exactly(function, a):
    with mpmath.workdps(150):
        return np.array(function(mpmath.matrix(np.asarray(a, complex).tolist())).tolist(), complex)


def graded(a, step):
    """Similar to `a`, with elements of very different sizes."""
    scales = float(step) ** np.arange(len(a))
    return a * scales[:, None] / scales


HARD = np.array(
    [
        [[-4e6, 1e6, 0], [1e6, -3e6, 0], [0, 0, -50]],
        [[0, 1e-9, 0], [-1e9, 0, 0], [0, 0, 1e-3]],
        [[0, 1e6, 0], [0, 0, 1e9], [0, 0, 0]],
        [[-1e25, 0, 0], [1e25, -1e12, 0], [0, 1e12, -1]],  # A chain of decays.
        [[-1e7, 1e7, 0], [1e7, -1e7 - 1, 1], [0, 2, -2]],  # A Markov chain.
        [[0, 1e5, 0], [-1e5, 0, 0], [1, 0, 0]],
        [[1, 1e8, 0], [0, -1, 0], [0, 0, 80]],
        [[-49, 24, 0], [-64, 31, 0], [0, 0, 0]],
        graded(normal(3, 3), 1e8),
        np.zeros((3, 3)),
    ],
    "f4",
)


@MODES
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("c16", 1e-8)])
def test_expm_of_stiff_and_badly_scaled_matrices(mode, dtype, tolerance):
    found = mode(scipy_linalg.expm)(mnp.asarray(HARD, dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, [exactly(mpmath.expm, a) for a in HARD], tolerance, 1e-38)


def test_slopes_of_expm_of_such_matrices():
    a, e = HARD[[1, 2, 4, 8, 9]], np.float32(normal(3, 3))
    blocks = [[np.block([[x, e], [0 * e, x]]) for x in stack] for stack in (a, a.mT)]
    forward, backward = ([exactly(mpmath.expm, x)[:3, 3:] for x in stack] for stack in blocks)
    np.testing.assert_allclose(murni.vmap(scipy_linalg.expm_frechet, (0, None))(a, e)[1], forward, 1e-5)
    np.testing.assert_allclose(murni.jit(murni.grad(lambda a: (scipy_linalg.expm(a) * e).sum()))(a), backward, 1e-5)


def test_expm_is_nan_where_rounding_decides():
    a = np.float32([[[0, 1e15], [-1e15, 0]], [[-1e20, 1e20], [1e20, -1e20]], [[0, 1], [0, 0]]])
    for found in scipy_linalg.expm_frechet(a, np.ones_like(a)):
        assert np.isnan(found[:2]).all() and np.isfinite(found[2]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_other_functions_of_badly_scaled_matrices(dtype):
    plain, side = normal(4, 4) + 4 * np.eye(4), normal(4, 4, seed=1)
    a, tolerance = mnp.asarray(graded(plain, 1e6), dtype), 1e-4 if dtype == "f4" else 1e-10
    np.testing.assert_allclose(scipy_linalg.sqrtm(a), graded(scipy.linalg.sqrtm(plain), 1e6), tolerance)
    np.testing.assert_allclose(scipy_linalg.funm(a, mnp.sin), graded(scipy.linalg.sinm(plain), 1e6), tolerance)
    found = scipy_linalg.solve_sylvester(a * 1e-12, a * 1e-12, mnp.asarray(graded(side, 1e6), dtype))
    expected = scipy.linalg.solve_sylvester(plain, plain, side) * 1e12
    np.testing.assert_allclose(found, graded(expected, 1e6), tolerance)


def test_functions_of_nearly_defective_and_singular_matrices():
    close = np.float32([[2, 1], [1e-11, 2]])
    np.testing.assert_allclose(scipy_linalg.funm(close, mnp.exp), exactly(mpmath.expm, close), 1e-5)
    assert np.isnan(scipy_linalg.funm(np.float32([[0, 1], [1e-37, 0]]), mnp.exp)).all()
    projection = np.float32([[1, 1, 1], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(scipy_linalg.sqrtm(projection), projection, atol=1e-6)
    assert np.isnan(scipy_linalg.sqrtm(np.eye(2, k=1))).all()
    basis = normal(4, 4)
    a, root = (basis * values @ np.linalg.inv(basis) for values in ([-4, -4, -4, 1], [2j, 2j, 2j, 1]))
    np.testing.assert_allclose(scipy_linalg.sqrtm(mnp.asarray(a, "f8")), root, 1e-9)


def derivative_of_det(a, directions):
    """As the determinant is linear in each row: the sum over all ways to give each direction a row of its own."""
    total = 0
    for rows in itertools.permutations(range(len(a)), len(directions)):
        mixed = a.copy()
        mixed[list(rows)] = [direction[row] for direction, row in zip(directions, rows)]
        total += np.linalg.det(mixed)
    return total


def along(function, direction):
    return lambda a: murni.jvp(function, (a,), (mnp.broadcast_to(mnp.asarray(direction, a.dtype), a.shape),))[1]


def of_every_rank(size, dtype):
    diagonals = [np.diag(np.roll(np.arange(2.0, size + 2) * (np.arange(size) < rank), 2)) for rank in range(size + 1)]
    left = normal(size, size) + (1j * normal(size, size, seed=1) if dtype == "c16" else 0)
    return np.array([*diagonals, *(left @ x @ normal(size, size, seed=2) / size for x in diagonals)], dtype)


@pytest.mark.parametrize(("size", "dtype"), [(4, "c16"), (8, "f8")])
def test_curvature_of_det_at_every_rank(size, dtype):
    stack, (first, second) = of_every_rank(size, dtype), normal(2, size, size)
    slopes = murni.grad(lambda a: along(linalg.det, first)(a).sum(), holomorphic=dtype == "c16")
    found = (murni.jit(slopes)(mnp.asarray(stack, dtype)) * second).sum((1, 2))
    np.testing.assert_allclose(found, [derivative_of_det(a, [first, second]) for a in stack], 1e-9, 1e-8)


def test_higher_derivatives_of_det_are_right_or_nan():
    stack, directions = of_every_rank(5, "f8"), normal(4, 5, 5)
    third = along(along(along(linalg.det, directions[0]), directions[1]), directions[2])
    found = murni.jvp(third, (mnp.asarray(stack[:6], "f8"),), (mnp.asarray([directions[3]] * 6, "f8"),))
    np.testing.assert_allclose(found[0], [derivative_of_det(a, directions[:3]) for a in stack[:6]], 1e-9, 1e-9)
    np.testing.assert_allclose(found[1], [np.nan] * 2 + [derivative_of_det(a, directions) for a in stack[2:6]], 1e-9)


def assert_slope_is_the_difference(function, a, mode=lambda f: f):
    a, direction = mnp.asarray(a, np.result_type(a)), mnp.asarray(normal(*a.shape, seed=5), np.result_type(a))
    expected = (function(a + 1e-6 * direction) - function(a - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(mode(along(function, direction))(a), expected, 1e-6, 1e-8)
    np.testing.assert_allclose((mode(murni.grad(function))(a) * direction).sum().real, expected, 1e-6, 1e-8)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        scipy_linalg.cholesky,
        lambda a, lower: scipy_linalg.solve(a, mnp.arange(3), lower, assume_a="pos"),
        lambda a, lower: lax.linalg.eigh(a, lower=lower, symmetrize_input=False)[1],
    ],
)
def test_a_triangle_that_is_not_read_has_no_slope(function, lower):
    assert_slope_is_the_difference(lambda a: (function(a, lower) ** 3).sum(), normal(3, 3) + 5 * np.eye(3))


def with_values(values, *shape):
    """Diagonal if no shape is given, and else dense, where the values tie only to rounding."""
    if not shape:
        return np.diag(np.array(values, float))
    left, right = (np.linalg.qr(normal(size, len(values)))[0] for size in shape)
    return left * values @ right.T


def leading_eigenvector(a):
    return (linalg.eigh(a)[1][:, -1] ** 2) @ mnp.arange(len(a))


def leading_triple(a, **options):
    u, s, vh = linalg.svd(a, **options)
    return s[0] * u[0, 0] * vh[0, 1] + abs(u[1, 0]) ** 2


def leading_general_eigenvector(a):
    values, vectors = lax.linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    return (abs(vectors[:, mnp.argmax(values.real)]) ** 2) @ mnp.arange(len(a))


@MODES
@pytest.mark.parametrize(
    ("function", "a"),
    [
        (leading_eigenvector, with_values([1, 1, 3], 3, 3)),
        (
            lambda a: linalg.eigh(a)[1][:, 2].prod() ** 2 + linalg.eigh(a)[1][2, 2] * linalg.eigh(a)[1][0, 2],
            with_values([0, 0, 3]),
        ),
        (
            lambda a: (linalg.eigh(a)[1][..., mnp.asarray([2, 3])] ** 4).sum(),
            np.stack([with_values([1, 1, 2, 3], 4, 4)] * 2),
        ),
        (lambda a: lax.map(leading_eigenvector, a).sum(), with_values([1, 1, 3], 3, 3)[None]),
        (lambda a: murni.grad(lambda a: linalg.eigvalsh(a)[-1])(a)[0, 2], with_values([1, 1, 3])),
        (lambda a: murni.grad(leading_eigenvector)(a)[0, 2], with_values([1, 1, 3], 3, 3)),
        (lambda a: murni.grad(leading_triple)(a)[0, 2], with_values([3, 1, 1], 5, 3)),
        (lambda a: along(leading_triple, normal(3, 4))(a), np.eye(3, 4) * [2, 0, 0, 0]),
        (lambda a: linalg.svd(a)[0][0, 3] * linalg.svd(a)[0][1, 3], with_values([2, 2, 2], 4, 3)),
        (leading_triple, with_values([2, 0, 0])),
        (leading_triple, np.eye(5, 3) * [2, 0, 0]),
        (leading_triple, with_values([3, 1, 1], 3, 6)),
        (lambda a: leading_triple(a, hermitian=True), with_values([-3, 1, 1], 3, 3)),
        (lambda a: leading_triple(a * (1 + 2j), full_matrices=False).real, with_values([3, 1, 1], 4, 3)),
        (leading_general_eigenvector, with_values([1, 1, 3]) + np.eye(3, k=2)),
    ],
)
def test_vectors_that_nobody_asked_for_spoil_no_slope(mode, function, a):
    assert_slope_is_the_difference(function, a, mode)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (leading_eigenvector, with_values([1, 3, 3])),
        (leading_eigenvector, with_values([1, 3, 3], 3, 3)),
        (leading_triple, with_values([3, 3, 1], 4, 3)),
        (lambda a: linalg.svd(a, full_matrices=False)[0][2, 1], np.eye(3, 2) * [1, 0]),
        (lambda a: linalg.svd(a)[0][0, 3], normal(4, 2)),
    ],
)
def test_an_arbitrary_vector_has_no_slope(function, a):
    assert np.isnan(murni.grad(function)(np.float32(a))).any()
    assert np.isnan(along(function, normal(*a.shape))(mnp.asarray(a)))
