"""Iterative solvers of `A @ x == b`. Derivatives come from another solve, not from the iterations.

`A`, and the preconditioner `M` that approximates its inverse, are matrices or linear functions of a tree like `b`.
A solver stops once the residual is at most `max(tol * norm(b), atol)`. As in JAX, it returns `(x, None)`.
Given a `maxiter`, it returns the iterate that it has reached. Without one, an `x` that is far from a solution is NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import murni.numpy as mnp
from murni.core import tree
from murni.core.array import Array, as_array
from murni.core.sizes import maximum, minimum
from murni.lax._implicit import custom_linear_solve
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._triangular import substitute
from murni.numpy.linalg import norm
from murni.numpy.linalg._operands import epsilon
from murni.primitives.elementwise import conj, convert, select
from murni.scipy._vectors import flat, require_like, unflattener
from murni.transforms.autodiff.gradients import linear_transpose
from murni.transforms.control.while_loop import while_loop
from murni.transforms.diagnostics.key_reuse import allowing_reuse
from murni.transforms.shapes import eval_shape

__all__ = ["bicgstab", "cg", "gmres"]

_Map = Callable[[Array], Array]
_Result = tuple[Array, Array]  # The last iterate and its residual.
_FAILURE = 1e-2  # A relative residual. Rounding can hold a good solution short of `tol`, but not this far.


def _as_function(name: str, operator: Any) -> Callable[[Any], Any]:
    if callable(operator):
        return operator
    shape = getattr(operator, "shape", None)
    if not hasattr(operator, "__matmul__") or (shape is not None and (len(shape) != 2 or shape[0] != shape[1])):
        error = TypeError if shape is None else ValueError
        raise error(f"{name} is {operator!r:.80}. Pass a square matrix or a linear function.")
    return lambda x: operator @ x


def _solve(method: Callable[..., _Result], A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any) -> Any:
    def on_vectors(name: str, operator: Any) -> _Map:
        def apply(x: Array) -> Array:
            result = _as_function(name, operator)(unflatten(x))
            require_like(f"The result of {name}", result, b)
            return flat(result)

        return allowing_reuse(apply)

    if x0 is not None:
        require_like("x0", x0, b)
    unflatten, side = unflattener(b), flat(b)
    product, precondition = on_vectors("A", A), (lambda x: x) if M is None else on_vectors("M", M)
    if (dtype := mnp.result_type(side.dtype, eval_shape(product, side).dtype)) != side.dtype:
        return _solve(method, A, tree.tree_map(lambda x: convert(as_array(x), dtype), b), x0, tol, atol, maxiter, M)
    start = mnp.zeros_like(side) if x0 is None else convert(flat(x0), dtype)
    steps = 10 * side.size if maxiter is None else maxiter

    def solve(product: _Map, side: Array, precondition: _Map = precondition) -> Array:
        # At unit scale, squares of a tiny or huge right-hand side, such as a cotangent, stay in range.
        scale = mx.scale_of(side, -1)
        limit = mnp.maximum(tol * norm(side / scale), atol / scale[0])
        guess = select(mnp.any(side != 0), start / scale, 0)
        x, residual = method(product, precondition, side / scale, guess, limit, steps)
        worst = mnp.maximum(2 * limit, _FAILURE * norm(side / scale)) if maxiter is None else mnp.inf
        return select(mnp.all(mnp.isfinite(side)) & (norm(residual) <= worst), x * scale, mnp.nan)

    def transposed(x: Array) -> Array:
        return conj(precondition(conj(x))) if method is _cg else linear_transpose(precondition, side)(x)[0]

    symmetric = method is _cg and not mx.is_complex(side)
    x = custom_linear_solve(product, side, solve, functools.partial(solve, precondition=transposed), symmetric)
    return unflatten(x), None


def _cg(product: _Map, precondition: _Map, b: Array, x: Array, limit: Array, steps: Any) -> _Result:
    def step(state: Any) -> Any:
        count, x, residual, direction, energy = state
        image = product(direction)
        length = energy / mx.real_part(mnp.vdot(direction, image))
        residual = residual - length * image
        descent = precondition(residual)
        new_energy = mx.real_part(mnp.vdot(residual, descent))
        return count + 1, x + length * direction, residual, descent + new_energy / energy * direction, new_energy

    residual = b - product(x)
    descent = precondition(residual)
    start = 0, x, residual, descent, mx.real_part(mnp.vdot(residual, descent))
    _, x, residual, *_ = while_loop(lambda state: _exceeds(state[2], limit) & (state[0] < steps), step, start)
    return x, residual


def _exceeds(residual: Array, limit: Array) -> Array:
    """The system is at unit scale, so one plain sum of squares will do."""
    return mnp.sqrt(mx.real_part(mnp.vdot(residual, residual))) > limit


def _ratio(x: Array, y: Array) -> Array:
    return select(y == 0, 0, x / y)


def _bicgstab(product: _Map, precondition: _Map, b: Array, x: Array, limit: Array, steps: Any) -> _Result:
    def step(state: Any) -> Any:
        count, x, residual, direction, shadow, overlap = state
        first = precondition(direction)
        image = product(first)
        alpha = _ratio(overlap, mnp.vdot(shadow, image))
        halfway = residual - alpha * image
        second = precondition(halfway)
        second_image = product(second)
        heading = second_image / mx.scale_of(second_image, -1)  # The image's own square may be out of range.
        omega = _ratio(mnp.vdot(heading, halfway), mnp.vdot(heading, second_image))
        residual = halfway - omega * second_image
        new_overlap = mnp.vdot(shadow, residual)
        beta = _ratio(new_overlap * alpha, overlap * omega)
        # The recurrence has broken down where beta vanishes, and starts afresh from the residual.
        shadow = select(beta == 0, residual, shadow)
        new_overlap = select(beta == 0, mnp.vdot(residual, residual), new_overlap)
        direction = residual + beta * (direction - omega * image)
        return count + 1, x + alpha * first + omega * second, residual, direction, shadow, new_overlap

    residual = b - product(x)
    start = 0, x, residual, residual, residual, mnp.vdot(residual, residual)
    _, x, residual, *_ = while_loop(lambda state: _exceeds(state[2], limit) & (state[0] < steps), step, start)
    return x, residual


def _krylov_correction(product: _Map, residual: Array, limit: Array, size: int) -> Array:
    """The vector of a Krylov space of at most `size` dimensions whose image is nearest to `residual`."""
    length, places = norm(residual), mnp.arange(size + 1)

    def extend(state: Any) -> Any:
        k, basis, turn, triangle, _ = state
        new = product(basis[k])
        before, column = norm(new), mnp.zeros(size + 1, residual.dtype)
        for _ in range(2):  # One pass of Gram-Schmidt loses orthogonality.
            overlaps = conj(basis) @ new
            new, column = new - overlaps @ basis, column + overlaps
        height = select(norm(new) > epsilon(new) * before, norm(new), 0)
        # `turn` is the product of the rotations that make the Hessenberg matrix triangular.
        column = turn @ column
        pivot = mnp.hypot(abs(column[k]), height)
        cosine, sine = _ratio(column[k], pivot), _ratio(height, pivot)
        upper, lower = conj(cosine) * turn[k] + sine * turn[k + 1], cosine * turn[k + 1] - sine * turn[k]
        triangle = triangle.at[k].set(mnp.where(places == k, mnp.where(pivot == 0, 1, pivot), column)[:size])
        turn, basis = turn.at[k].set(upper).at[k + 1].set(lower), basis.at[k + 1].set(_ratio(new, height))
        return k + 1, basis, turn, triangle, length * abs(lower[0])

    basis = mnp.zeros((size + 1, residual.size), residual.dtype).at[0].set(residual / length)
    start = 0, basis, mnp.eye(size + 1, dtype=residual.dtype), mnp.eye(size, dtype=residual.dtype), length
    count, basis, turn, triangle, _ = while_loop(lambda state: (state[0] < size) & (state[4] > limit), extend, start)
    side = select(places < count, length * turn[:, 0], 0)[:size, None]
    return substitute(triangle.T, side, lower=False)[:, 0] @ basis[:size]


def _gmres(product: _Map, precondition: _Map, b: Array, x: Array, limit: Array, steps: Any, restart: int) -> _Result:
    def step(state: Any) -> Any:
        count, x, residual = state
        size = maximum(minimum(restart, b.size), 1)
        x = x + precondition(_krylov_correction(lambda v: product(precondition(v)), residual, limit, size))
        return count + 1, x, b - product(x)

    start = 0, x, b - product(x)
    return while_loop(lambda state: _exceeds(state[2], limit) & (state[0] < steps), step, start)[1:]


def cg(A: Any, b: Any, x0: Any = None, *, tol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None, M: Any = None) -> Any:
    """Conjugate gradients, for a Hermitian positive definite `A`."""
    return _solve(_cg, A, b, x0, tol, atol, maxiter, M)


def bicgstab(
    A: Any, b: Any, x0: Any = None, *, tol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None, M: Any = None
) -> Any:
    """Stabilised biconjugate gradients, for a general `A`."""
    return _solve(_bicgstab, A, b, x0, tol, atol, maxiter, M)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = 1e-5,
    atol: Any = 0.0,
    restart: int = 20,
    maxiter: Any = None,
    M: Any = None,
    solve_method: str = "batched",
) -> Any:
    """Minimal residuals for a general `A`, started afresh every `restart` steps, at most `maxiter` times.

    Here the second result is -1 if the solution holds a NaN, and else 0. Both of JAX's `solve_method`s run
    the incremental algorithm.
    """
    if solve_method not in ("batched", "incremental"):
        raise ValueError(f"gmres has no solve_method {solve_method!r}. Use 'batched' or 'incremental'.")
    x, _ = _solve(functools.partial(_gmres, restart=restart), A, b, x0, tol, atol, maxiter, M)
    return x, mnp.where(mnp.any(mnp.isnan(flat(x))), -1, 0)
