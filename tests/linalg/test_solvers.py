"""Implicit differentiation, iterative solvers and `odeint`."""

import jax
import jax.experimental.ode
import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import lax
from murni.scipy.integrate import odeint
from murni.scipy.optimize import minimize
from murni.scipy.sparse.linalg import bicgstab, cg, gmres

RANDOM = np.random.default_rng(0).normal(size=(5, 5))
MATRIX, SIDE = mnp.asarray(RANDOM @ RANDOM.T + 3 * np.eye(5), "f8"), mnp.asarray(RANDOM[0], "f8")
SOLVERS = pytest.mark.parametrize("solver", [cg, bicgstab, gmres])


@SOLVERS
def test_second_derivatives_by_a_closure_match_a_direct_solve(solver):
    def iterative(shift):
        return solver(lambda x: MATRIX @ x + shift * x, SIDE * shift, tol=1e-12, M=lambda x: x / 8)[0].sum()

    def direct(shift):
        return mnp.linalg.solve(MATRIX + shift * mnp.eye(5), SIDE * shift).sum()

    shift = mnp.asarray(0.5, "f8")
    np.testing.assert_allclose(*(murni.grad(murni.grad(f))(shift) for f in (iterative, direct)), 1e-8)


@SOLVERS
def test_right_hand_sides_of_any_scale(solver):
    scales = np.array([[0], [1e-30], [1e30], [np.nan]], "f4")
    found = murni.vmap(lambda b: solver(MATRIX.astype("f4"), b)[0])(scales * SIDE.astype("f4"))
    np.testing.assert_allclose(found, scales * np.linalg.solve(MATRIX, SIDE), 1e-3)
    np.testing.assert_allclose(solver(mnp.eye(3), mnp.arange(3))[0], [0, 1, 2], 1e-6)
    assert np.isnan(solver(MATRIX * np.nan, SIDE)[0]).all()


@SOLVERS
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_matrices_of_any_scale(solver, scale):
    found = solver((MATRIX * scale).astype("f4"), SIDE.astype("f4"))[0]
    np.testing.assert_allclose(found, np.linalg.solve(MATRIX, SIDE) / scale, 1e-3)


@SOLVERS
def test_a_solver_that_fails_gives_nan_unless_its_steps_were_limited(solver):
    assert np.isnan(solver(mnp.diag(mnp.arange(3.0)), mnp.ones(3))[0]).all()
    options = {"restart": 1} if solver is gmres else {}
    residual = np.linalg.norm(MATRIX @ solver(MATRIX, SIDE, maxiter=1, **options)[0] - SIDE)
    assert 0.01 < residual / np.linalg.norm(SIDE) < 1


def test_the_curvature_of_a_symmetric_solve_is_the_slope_of_its_gradient():
    def last(a, b):
        return lax.custom_linear_solve(lambda x: a @ x, b, lambda _, y: mnp.linalg.solve(a, y), symmetric=True)[-1]

    def gradient(a):
        return murni.grad(last, 1)(a, SIDE)

    direction = mnp.asarray(RANDOM, "f8")
    difference = (gradient(MATRIX + 1e-6 * direction) - gradient(MATRIX - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(murni.jvp(gradient, (MATRIX,), (direction,))[1], difference, 1e-6)


def halved(b, **options):
    return lax.custom_linear_solve(lambda x: 2 * x[::-1], b, lambda _, b: b[::-1] / 2, **options)


def test_linear_solve_transposes_only_if_told_how():
    (found,) = murni.linear_transpose(lambda b: halved(b, symmetric=True), SIDE)(SIDE)
    np.testing.assert_array_equal(found, SIDE[::-1] / 2)
    np.testing.assert_array_equal(murni.jacfwd(halved)(SIDE), np.eye(5)[::-1] / 2)
    with pytest.raises(TypeError, match="needs a transpose_solve"):
        murni.jacrev(halved)(SIDE)
    with pytest.raises(ValueError, match=r"solve returned float64\[1\]"):
        lax.custom_linear_solve(lambda x: x, SIDE, lambda _, b: b[:1])


def test_a_check_inside_a_linear_solve_respects_batched_branches():
    def scaled(i):
        return lax.custom_linear_solve(lambda x: x * SIDE[i], SIDE[0], lambda _, b: b / SIDE[i], symmetric=True)

    found = murni.vmap(lambda i: lax.cond(i < 5, scaled, lambda i: SIDE[0] * 0, i))(mnp.asarray([0, 9]))
    assert found.tolist() == [1, 0]


def test_root_has_second_derivatives_and_auxiliary_data():
    def square_root(a):
        def solve(f, x):
            return lax.fori_loop(0, 10, lambda _, x: x - f(x) / (2 * x), x), {"steps": 10}

        return lax.custom_root(lambda x: x * x - a, a, solve, lambda g, y: y / g(1.0), has_aux=True)

    assert square_root(4.0)[1] == {"steps": 10}
    assert murni.jit(murni.grad(murni.grad(lambda a: square_root(a)[0])))(4.0) == pytest.approx(-1 / 32)


def pendulum_loss(library, integrate):
    def loss(start, times, damping, gravity):
        def field(y, t, damping):
            return {"angle": y["speed"], "speed": t - damping * y["speed"] - gravity * library.numpy.sin(y["angle"])}

        ys = integrate(field, {"angle": start[0], "speed": start[1]}, times, damping, rtol=1e-6, atol=1e-6)
        return (ys["angle"] * ys["speed"]).sum()

    return library.value_and_grad(loss, (0, 1, 2, 3))


def test_odeint_and_its_gradients_match_jax():
    args = np.array([1, 0.5], "f4"), np.array([0, 0.3, 0.35, 2], "f4"), 0.2, 3.0
    expected = jax.jit(pendulum_loss(jax, jax.experimental.ode.odeint))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (murni.jit(pendulum_loss(murni, odeint))(*args), expected))):
        np.testing.assert_allclose(ours, theirs, 2e-4, 2e-4, strict=True)


def test_odeint_in_64_bits_batched_backward_and_complex():
    times, rates = mnp.asarray([1, 0.7, 0.7, -1], "f8"), mnp.asarray([0.5, 2j], "c16")

    def solution(rate):
        return odeint(lambda y, t: rate * y, mnp.ones((), "c16"), times, rtol=1e-10, atol=1e-10)

    exact = np.exp(np.outer(rates, times - 1))
    np.testing.assert_allclose(murni.vmap(solution)(rates), exact, 1e-8)
    slopes = murni.vmap(murni.grad(lambda rate: solution(rate)[-1], holomorphic=True))(rates)
    np.testing.assert_allclose(slopes, -2 * exact[:, -1], 1e-7)


def test_odeint_has_second_derivatives():
    curvature = murni.grad(murni.grad(lambda k: odeint(lambda y, t: k * y, 1.0, [0.0, 2.0], rtol=1e-5)[-1]))(0.5)
    assert curvature == pytest.approx(4 * np.e, rel=1e-3)


def test_odeint_ends_and_says_where_it_has_no_answer():
    np.testing.assert_allclose(odeint(lambda y, t: y * y, 1.0, [0, 0.5, 2]), [1, 2, np.nan], 1e-5)
    assert np.isnan(odeint(lambda y, t: y * np.nan, 1.0, [0, 1])[1])
    assert np.isnan(odeint(lambda y, t: y, 1.0, [0, 1], mxstep=3, hmax=0.1)[1])
    np.testing.assert_allclose(odeint(lambda y, t: mnp.sign(t - 1), 0.0, [0, 3]), [0, 1], 1e-5)
    with pytest.raises(ValueError, match=r"the time 1\.0 follows 2\.0"):
        odeint(lambda y, t: y, 1.0, [0, 2, 1])
    with pytest.raises(TypeError, match="Make y0 complex"):
        odeint(lambda y, t: 1j * y, 1.0, [0, 1])


def test_minimize_reports_how_it_ended():
    def quadratic(x):
        return x @ MATRIX @ x / 2 - SIDE @ x

    result = minimize(quadratic, SIDE, method="BFGS", tol=1e-9)
    assert (result.success, result.status) == (True, 0)
    np.testing.assert_allclose(result.x, np.linalg.solve(MATRIX, SIDE), 1e-7)
    assert minimize(quadratic, SIDE, method="BFGS", options={"maxiter": 1}).status == 1
    assert minimize(mnp.sum, SIDE, method="BFGS").status == 3
