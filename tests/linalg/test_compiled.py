"""Compiled factorisations leave nothing for Python, agree with LAPACK, and treat each matrix of a stack on its own."""

import numpy as np
import pytest
import scipy.linalg
from compiler.harness import translated

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.closing import host_p
from murni.compiler.cpu import pipeline, target
from murni.compiler.cpu.ir.program import Kernel
from murni.core.graph import all_ops
from murni.lax.linalg import _lanes, _spectral
from murni.scipy import linalg as scipy_linalg


@pytest.fixture(autouse=True)
def kernels_for_few_matrices(monkeypatch):
    monkeypatch.setattr(_spectral, "_MANY", 1)


def closed(function, *args):
    return pipeline.close_for(murni.make_jaxpr(function)(*args).graph, target.host())


def calls_python(function, *args):
    return any(op.primitive is host_p for op in all_ops(closed(function, *args).graph))


def compiled(function, *args):
    args = [mnp.asarray(x, x.dtype) for x in args]
    assert not calls_python(function, *args)
    return [np.asarray(x) for x in murni.tree.leaves(murni.jit(function)(*args))]


def random(shape, dtype):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def adjoint(a):
    return a.swapaxes(-1, -2).conj()


def gram(a):
    return a @ adjoint(a) / a.shape[-1] + np.diag(np.arange(1, a.shape[-2] + 1)).astype(a.dtype)


def assert_agrees_with_lapack(function, data):
    tolerance, expected = 5000 * np.finfo(data.dtype).eps, murni.tree.leaves(function(mnp.asarray(data, data.dtype)))
    for ours, theirs in zip(compiled(function, data), expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


FUNCTIONS = {
    "cholesky": lambda a: mnp.linalg.cholesky(gram(a)),
    "lu": lax.linalg.lu,
    "lu_solve": lambda a: scipy_linalg.lu_solve(scipy_linalg.lu_factor(gram(a)[..., ::-1, :]), a, 1),
    "qr": lambda a: mnp.linalg.qr(a, "complete"),
    "eigh": lambda a: mnp.linalg.eigh(gram(a)),
    "svd": mnp.linalg.svd,
}


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), "f4"), ((2, 3), "f8"), ((11, 6, 5), "c16")])
def test_loops_agree_with_lapack_in_signs_too(shape, dtype):
    assert_agrees_with_lapack(lambda a: [function(a) for function in FUNCTIONS.values()], random(shape, dtype))


@pytest.mark.parametrize("name", ["cholesky", "lu_solve", "qr", "eigh"])
def test_stages_and_a_ragged_last_group(name, monkeypatch):
    monkeypatch.setattr(_lanes, "_STAGE_WORK", 1)
    assert_agrees_with_lapack(FUNCTIONS[name], random((11, 17, 18), "f8"))


def test_a_pivot_far_down_a_tall_matrix():
    a = random((60000, 1), "f4")
    a[-5] = 9
    assert_agrees_with_lapack(lax.linalg.lu, a)


def test_groups_are_tasks_of_one_kernel():
    program = closed(mnp.linalg.eigvalsh, mnp.ones((1024, 12, 12)))
    steps = pipeline.plan(program.graph, len(program.constants), (False,), target.host()).steps
    assert all(isinstance(step, Kernel) for step in steps)
    assert max(steps, key=lambda kernel: kernel.cycles).tasks >= 32


def test_a_loop_of_small_solves_is_still_distributed_over_its_examples():
    def iterate(a):
        return lax.fori_loop(0, 50, lambda _, x: mnp.linalg.solve(a + x, a), a)

    program = closed(murni.vmap(iterate), mnp.ones((1024, 6, 6)))
    steps = pipeline.plan(program.graph, len(program.constants), (False,), target.host()).steps
    assert all(isinstance(step, Kernel) for step in steps)


def with_values(values):
    basis = np.linalg.qr(random((len(values), len(values)), "f8"))[0]
    return basis * values @ basis.T


def awkward_matrices(size):
    """All are symmetric."""
    plain, steps, half = random((size, size), "f8"), np.arange(size), size // 2
    plain, grades = plain + plain.T, 10.0 ** (-14 * steps / size)
    wilkinson = np.diag(abs(steps - (size - 1) / 2)) + np.eye(size, k=1) + np.eye(size, k=-1)
    ordinary = [np.zeros((size, size)), np.eye(size), np.eye(size)[::-1], np.ones((size, size)), wilkinson]
    ordinary += [with_values(x) for x in (steps // half, 1 + 1e-6 * steps, grades, (-1.0) ** steps)]
    ordinary += [plain * np.outer(x, x) for x in (grades, grades[::-1], steps % 2)]
    ordinary += [scipy.linalg.block_diag(1e-20 * plain[:half, :half], plain[half:, half:]), scipy.linalg.hilbert(size)]
    return np.array([*ordinary, *(scale * x for scale in (1e36, 1e-36) for x in (plain, wilkinson))], "f4")


def assert_rebuilds(a, left, right):
    scale = abs(a).max((1, 2), keepdims=True) + 1e-300 * np.ones(1)
    np.testing.assert_allclose(left.astype("f8") @ right / scale, a / scale, atol=2e-5)


@pytest.mark.parametrize("size", [3, 14])
def test_awkward_matrices_are_rebuilt_from_unitary_factors(size):
    def factors(a):
        return mnp.linalg.eigh(a), mnp.linalg.svd(a), mnp.linalg.qr(a), scipy_linalg.lu(a, permute_l=True)

    a = awkward_matrices(size)
    w, v, u, s, vh, q, r, lower, upper = compiled(factors, a)
    for left, right in ((v * w[:, None], adjoint(v)), (u * s[:, None], vh), (q, r), (lower, upper)):
        assert_rebuilds(a, left, right)
    for x in (v, u, vh, q):
        assert_rebuilds(np.array([np.eye(size)] * len(a)), x, adjoint(x))
    assert (np.diff(w) >= 0).all() and (np.diff(s) <= 0).all()


def test_a_result_has_the_same_bits_beside_any_neighbours():
    def factors(a):
        return mnp.linalg.eigh(a), mnp.linalg.svd(a), mnp.linalg.cholesky(a), mnp.linalg.inv(a)

    tame = gram(random((24, 5, 5), "f4"))
    mixed = np.concatenate([tame[:4], awkward_matrices(5), tame[:2]])
    mixed[-2:, 3, 1] = np.nan, np.inf
    for ours, alone in zip(results := compiled(factors, mixed), compiled(factors, tame), strict=True):
        np.testing.assert_array_equal(ours[:4], alone[:4])
    assert all(np.isnan(x[-2:]).all() for x in results[:5])


def test_few_matrices_have_lapacks_signs_and_many_have_one_convention(monkeypatch):
    monkeypatch.undo()
    a = gram(random((40, 4, 4), "f4"))
    vectors = np.asarray(lax.map(lambda x: mnp.linalg.eigh(x)[1], a))
    np.testing.assert_allclose(compiled(mnp.linalg.eigh, a)[1], vectors, atol=1e-4)
    np.testing.assert_allclose(murni.vmap(murni.jit(mnp.linalg.eigh))(a)[1], vectors, atol=1e-4)
    np.testing.assert_allclose(
        murni.jit(murni.vmap(mnp.linalg.eigh))(a[:5])[1], scipy.linalg.eigh(a[:5], driver="evd")[1], atol=1e-4
    )
    np.testing.assert_allclose(murni.jit(mnp.linalg.svd)(a[7])[0], scipy.linalg.svd(a[7])[0], atol=1e-4)


def test_cholesky_loops_fail_as_lapack_does():
    data = np.array(
        [np.eye(3), np.diag([1, -1, 1]), np.diag([1, 0, 1]), np.diag([1, 1, 0]), np.diag([np.nan, 1, 1])], "f4"
    )
    assert_agrees_with_lapack(mnp.linalg.cholesky, data)


@pytest.mark.parametrize(("size", "dtype"), [(320, "f4"), (260, "c16")])
def test_tiles_keep_the_residuals_of_ill_conditioned_matrices_small(size, dtype):
    def solutions(a, b):
        factor = mnp.linalg.cholesky(a)
        spoilt = mnp.where(np.tri(size, dtype=bool), factor, np.nan)
        return factor, [scipy_linalg.solve_triangular(spoilt, b, trans, lower=True) for trans in (0, 2)]

    places, eps = np.linspace(0, 6, size), np.finfo(dtype).eps
    phases = np.exp(1j * places) if dtype == "c16" else np.ones(size)
    a = (np.exp(-(np.subtract.outer(places, places) ** 2)) + 200 * eps * np.eye(size)) * np.outer(phases, phases.conj())
    a, b = np.asarray([a, a - np.eye(size)], dtype), random((2, size, 70), dtype)
    (factor, failed), (x, _), (y, _) = compiled(solutions, a, b)
    assert np.isnan(failed[np.tri(size, dtype=bool)]).all()
    for left, right, whole in ((factor, adjoint(factor), a[0]), (factor, x, b[0]), (adjoint(factor), y, b[0])):
        assert (abs(left.astype("c16") @ right - whole) <= 20 * eps * (abs(left) @ abs(right))).all()


def test_lu_by_tiles_has_lapacks_pivots_and_survives_bad_matrices():
    a = random((4, 260, 260), "f8")
    a[1, :, 100], a[2, 70, 3], a[3, 200, 258] = 0, np.nan, np.inf
    factors, pivots, orders, inverses = compiled(lambda a: (lax.linalg.lu(a), mnp.linalg.inv(a)), a)
    for own in range(2):
        expected = scipy.linalg.lapack.dgetrf(a[own])
        np.testing.assert_array_equal(pivots[own], expected[1])
        np.testing.assert_allclose(factors[own], expected[0], atol=1e-9)
    np.testing.assert_array_equal(np.sort(orders), [np.arange(260)] * 4)
    np.testing.assert_allclose(inverses[0], np.linalg.inv(a[0]), atol=1e-9)
    assert not any(np.isfinite(x).all() for x in (inverses[1], *factors[2:]))


def test_slopes_of_a_large_cholesky_factor():
    def loss(a):
        return (mnp.linalg.cholesky(a) * weights).sum()

    a, weights, direction = gram(random((270, 270), "f8")), *random((2, 270, 270), "f8")
    direction, weights = direction + direction.T, mnp.asarray(weights, "f8")
    expected = (np.linalg.cholesky(a + 1e-5 * direction) - np.linalg.cholesky(a - 1e-5 * direction)) / 2e-5
    slopes, moved = compiled(
        lambda a, da: (murni.grad(loss)(a), murni.jvp(mnp.linalg.cholesky, [a], [da])[1]), a, direction
    )
    np.testing.assert_allclose(moved, expected, atol=1e-7)
    np.testing.assert_allclose((slopes * direction).sum(), (expected * np.asarray(weights)).sum(), 1e-7)


def arena_bytes(function, *args):
    return translated(function, *map(mnp.asarray, args)).module.arena.size


@pytest.mark.parametrize("shape", [(3, 3), (2, 20, 20)])
def test_a_small_system_with_many_sides_is_not_padded(shape):
    a, b = gram(random(shape, "f4")), random((*shape[:-1], 5001), "f4")
    np.testing.assert_allclose(compiled(mnp.linalg.solve, a, b)[0], np.linalg.solve(a, b), atol=1e-5)
    assert arena_bytes(mnp.linalg.solve, a, b) < 5 * b.nbytes


SOLVES = {
    "general": mnp.linalg.solve,
    "positive": lambda a, b: scipy_linalg.solve(a, b, assume_a="pos"),
    "cholesky": lambda a, b: scipy_linalg.cho_solve(scipy_linalg.cho_factor(a), b),
    "lu": lambda a, b: scipy_linalg.lu_solve(scipy_linalg.lu_factor(a), b),
}


@pytest.mark.parametrize("name", SOLVES)
def test_sides_that_share_a_matrix_do_not_copy_it(name):
    for own, other in [((), (4,)), ((2, 1), (5, 1, 4)), ((1, 2), (4, 2)), ((1,), (0,)), ((2,), ())]:
        a, b = gram(random((*own, 3, 3), "f4")), random((*other, 3, 2), "f4")
        np.testing.assert_allclose(SOLVES[name](a, b), np.linalg.solve(a, b), atol=1e-5, strict=True)
    a, b = np.eye(100, dtype="f4"), np.ones((200, 100, 1), "f4")
    assert arena_bytes(SOLVES[name], a, b) < 10 * b.nbytes
