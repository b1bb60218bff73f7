"""Triangular systems and Cholesky factors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, as_array
from murni.core.primitive import Linear, Primitive, Rule
from murni.core.source import at, user_source
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import SMALL, MatrixPrimitive, matrices, matrix_primitive, routine, succeeded
from murni.primitives.base import Batched
from murni.primitives.elementwise import conj, convert, eq, select
from murni.primitives.shapes import all_batched, move_axis, reshape
from murni.primitives.slicing import concatenate
from murni.primitives.transcendental import sqrt
from murni.transforms.autodiff.forward import Tangents
from murni.transforms.control.scan import scan


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """Solve `x @ a == b`, or `a @ x == b` with `left_side`, reading only one triangle of `a`."""
    a, b = matrices("triangular_solve", a, square=True), as_array(b)
    is_vector = b.ndim == a.ndim - 1
    if b.ndim not in (a.ndim, a.ndim - 1) or b.shape[-2 if left_side and not is_vector else -1] != a.shape[-1]:
        raise TypeError(f"triangular_solve: {b.type} does not fit the matrix {a.type}. Reshape it.{at(user_source())}")
    flipped = bool(transpose_a) == bool(left_side)  # A system from the right is the transpose of one from the left.
    a = mx.transposed(a) if flipped else a
    b = mx.as_column(b) if is_vector else b if left_side else mx.transposed(b)
    x = substitute(conj(a) if conjugate_a else a, b, bool(lower) != flipped, bool(unit_diagonal))
    return mx.as_vector(x) if is_vector else x if left_side else mx.transposed(x)


def substitute(a: Array, b: Array, lower: bool, unit: bool = False) -> Array:
    """`inverse(a) @ b` for a triangular `a`."""
    return triangular_solve_p(a, b, lower=lower, unit=unit)[0]


def substitute_right(b: Array, a: Array, lower: bool) -> Array:
    """`b @ inverse(a)` for a triangular `a`."""
    return mx.transposed(substitute(mx.transposed(a), mx.transposed(b), not lower))


def _evaluate_substitution(a: NumpyArray, b: NumpyArray, lower: bool, unit: bool) -> list[NumpyArray]:
    """To BLAS, an array that is stored by rows is its own transpose. So this solves `x^T @ a^T == b^T`."""
    by_rows = not a.flags.f_contiguous
    a, lower = (a.T, not lower) if by_rows else (a, lower)
    if b.shape[1] == 1:
        return [routine("trsv", a.dtype, "blas")(a, b[:, 0], lower=lower, trans=by_rows, diag=unit)[:, None]]
    return [routine("trsm", a.dtype, "blas")(1, a, b.T, side=1, lower=lower, trans_a=not by_rows, diag=unit).T]


def _substitution_loops(a: Array, b: Array, lower: bool, unit: bool) -> list[Array]:
    size = a.shape[-1]

    def eliminate(x: Array, k: mx.Step, column: Array) -> Array:
        solved, rows = mx.line(x, k, -2), mx.rows(x)
        solved = solved if unit else solved / mx.line(column, k, -2)
        return select(rows > k if lower else rows < k, x - column * solved, select(eq(rows, k), solved, x))

    def step(count: mx.Step, x: Array) -> Array:
        k = count if lower else size - 1 - count
        return eliminate(x, k, mx.line(a, k, -1))

    if size <= SMALL:
        return [mx.repeat(size, step, b)]
    columns = mx.columns(a), mx.as_column(move_axis(a, a.ndim - 1, 0))  # A scan gets each of its items contiguous.
    return [scan(lambda x, item: (eliminate(x, *item), None), b, columns, reverse=not lower)[0]]


def _is_small_system(a: Array, b: Array, **_: Any) -> bool:
    """Each step passes over all of `b`, so the loops suit a larger matrix if it has few right-hand sides."""
    size, sides = b.shape[-2:]
    return size <= (SMALL if sides <= 4 * SMALL else 8) or size * size * sides <= (4 * SMALL) ** 2


def _jvp_substitution(primals: Sequence[Array], tangents: Sequence[Any], lower: bool, unit: bool) -> Any:
    (a, b), (da, side) = primals, tangents
    x = substitute(a, b, lower, unit)
    if da is not None:
        drift = mx.product(mx.lower_part(da, -unit) if lower else mx.upper_part(da, +unit), x)
        side = -drift if side is None else side - drift
    return [x], [substitute(a, side, lower, unit)]


def _transpose_substitution(cotangents: Sequence[Array], a: Any, b: Any, lower: bool, unit: bool) -> Tangents:
    require_constant(a)
    return [None, substitute(mx.transposed(a), cotangents[0], not lower, unit)]


def batch_system(primitive: Callable[[], Primitive]) -> Rule:
    """The batch rule of a solve. Where all examples share the matrix, the batch joins the right-hand side's columns."""

    def batch(operands: Sequence[Array], batched: Batched, **params: Any) -> Any:
        if any(batched[:-1]):
            return primitive().bind(*all_batched(operands, batched), **params), [True]
        a, b = operands[0], move_axis(operands[-1], 0, operands[0].ndim)
        (x,) = primitive().bind(*operands[:-1], reshape(b, (*b.shape[:-2], b.shape[-2] * b.shape[-1])), **params)
        return [move_axis(reshape(x, b.shape), a.ndim, 0)], [True]

    return batch


def require_constant(*matrix: Any) -> None:
    if any(isinstance(part, Linear) for part in matrix):
        raise TypeError("This operation is not linear in its matrix, so it has no transpose. Use vjp instead.")


triangular_solve_p: MatrixPrimitive = matrix_primitive(
    "triangular_solve",
    lambda a, b, lower, unit: [b],
    _evaluate_substitution,
    ranks=(2, 2),
    loops=_substitution_loops,
    is_small=_is_small_system,
    jvp=_jvp_substitution,
    transpose=_transpose_substitution,
    batch=batch_system(lambda: triangular_solve_p),
)


def cholesky(x: Any, *, symmetrize_input: bool = True) -> Array:
    """The lower triangular `L` with `L @ L^H == x`. It is NaN where `x` is not positive definite."""
    x = matrices("cholesky", x, square=True)
    return mx.lower_part(cholesky_p(mx.hermitian_part(x) if symmetrize_input else x)[0])


def _evaluate_cholesky(a: NumpyArray) -> Sequence[NumpyArray]:
    (factor,) = succeeded(routine("potrf", a.dtype)(a, lower=True))
    if np.isnan(factor.diagonal()).any():  # Not every LAPACK counts NaN as a failure.
        raise np.linalg.LinAlgError
    return [factor]


def _cholesky_loops(a: Array) -> list[Array]:
    def step(k: mx.Step, x: Array) -> Array:
        column, columns = mx.line(x, k, -1), mx.columns(x)
        root = sqrt(mx.real_part(mx.line(column, k, -2)))
        column = select(eq(mx.rows(x), k), convert(root, x.dtype), column / root)
        return select(columns > k, x - column * mx.adjoint(column), select(eq(columns, k), column, x))

    size = a.shape[-1]
    factor = mx.repeat(size, step, a)
    last = mx.real_part(mx.line(mx.line(factor, size - 1, -1), size - 1, -2))  # Any failure reaches this one.
    return [select(last > 0, mx.lower_part(factor), mx.not_a_number(a.dtype))]


def _jvp_cholesky(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    (factor,) = cholesky_p(*primals)
    moved = mx.mirrored(tangents[0], lower=True)
    inner = substitute(factor, substitute_right(moved, mx.adjoint(factor), lower=False), lower=True)
    halved = select(eq(mx.rows(inner), mx.columns(inner)), inner * 0.5, mx.lower_part(inner))
    return [factor], [mx.product(factor, halved)]


cholesky_p: MatrixPrimitive = matrix_primitive(
    "cholesky", lambda a: [a], _evaluate_cholesky, loops=_cholesky_loops, jvp=_jvp_cholesky
)


def cholesky_update(r_matrix: Any, w_vector: Any) -> Array:
    """The upper Cholesky factor of `R^T @ R + outer(w, w)`, in quadratic time."""
    r, w = matrices("cholesky_update", r_matrix, square=True), as_array(w_vector)
    if w.shape != r.shape[:-1] or w.dtype != r.dtype or mx.is_complex(r):
        raise ValueError(f"cholesky_update needs a real [n, n] and [n] of one dtype, not {r.type} and {w.type}.")

    def rotate(k: mx.Step, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r, w = state
        row = mx.line(r, k, -2)
        x, y = mx.line(row, k, -1), mx.line(w, k, -1)
        length = mx.column_norms(concatenate([x, y], x.ndim - 2))
        cosine, sine = select(length > 0, x / length, 1), select(length > 0, y / length, 0)
        return select(eq(mx.rows(r), k), cosine * row + sine * w, r), cosine * w - sine * row

    return mx.upper_part(mx.repeat(r.shape[-1], rotate, (r, mx.as_row(w)))[0])


def symmetric_product(
    a_matrix: Any, c_matrix: Any, *, alpha: float = 1.0, beta: float = 0.0, symmetrize_output: bool = False
) -> Array:
    """`alpha * a @ a^T + beta * c`. With `symmetrize_output`, its lower triangle is mirrored into the upper one."""
    a, c = matrices("symmetric_product", a_matrix), matrices("symmetric_product", c_matrix, square=True)
    result = alpha * mx.product(a, mx.transposed(a)) + beta * c
    return mx.lower_part(result) + mx.transposed(mx.lower_part(result, -1)) if symmetrize_output else result
