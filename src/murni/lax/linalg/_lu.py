"""LU factorisation with partial pivoting, and general linear systems."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import SMALL, MatrixPrimitive, matrices, matrix_primitive, routine
from murni.lax.linalg._triangular import batch_system, require_constant, substitute, substitute_right
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import convert, eq, imag, real, select
from murni.primitives.indexing import take_along
from murni.primitives.reductions import arg_extreme, argsort
from murni.primitives.shapes import broadcast_to, full, iota


def lu(x: Any) -> tuple[Array, Array, Array]:
    """`L` and `U` in one matrix, the row swapped at each step, and the `permutation` with `x[permutation] == L @ U`.

    The diagonal of `L` is all ones, and is not stored.
    """
    factors, pivots, permutation = lu_p(matrices("lu", x))
    return factors, pivots, permutation


def lu_pivots_to_permutation(pivots: Any, permutation_size: int) -> Array:
    """The order of `permutation_size` rows after swapping row i with row `pivots[..., i]`, for each i in turn."""
    pivots, size = as_array(pivots), operator.index(permutation_size)
    if not pivots.ndim or not dtypes.is_integer(pivots.dtype) or pivots.shape[-1] > size:
        raise ValueError(
            f"lu_pivots_to_permutation needs at most {size} integer pivots along the last axis, but got "
            f"{pivots.type}. Pass those that lu returned.{at(user_source())}"
        )
    return _permutation_p(convert(pivots, dtypes.int32), size=size)[0]


def _evaluate_permutation(pivots: NumpyArray, size: int) -> list[NumpyArray]:
    return [_order_after(np.where((pivots >= 0) & (pivots < size), pivots, np.arange(pivots.size)), size)]


def _order_after(pivots: NumpyArray, size: int) -> NumpyArray:
    order = np.arange(size, dtype=np.float64)[:, None]
    return routine("laswp", order.dtype)(order, pivots, overwrite_a=True)[:, 0]


def _swapped(x: Array, k: mx.Step, other: Array) -> Array:
    """`x` with row `k` of each matrix exchanged for its row `other`, which has the shape [..., 1, 1]."""
    rows, chosen = mx.rows(x), take_along(x, broadcast_to(other, (*x.shape[:-2], 1, x.shape[-1])), x.ndim - 2)
    return select(eq(rows, k), chosen, select(eq(rows, other), mx.line(x, k, -2), x))


def _permutation_loops(pivots: Array, size: int) -> list[Array]:
    def step(k: mx.Step, order: Array) -> Array:
        pivot = mx.line(mx.as_column(pivots), k, -2)
        return _swapped(order, k, select((pivot >= 0) & (pivot < size), pivot, k))

    order = iota(dtypes.int32, (*pivots.shape[:-1], size, 1), pivots.ndim - 1)
    return [mx.as_vector(mx.repeat(pivots.shape[-1], step, order))]


_permutation_p = matrix_primitive(
    "lu_pivots_to_permutation",
    lambda pivots, size: [pivots.with_shape([size])],
    _evaluate_permutation,
    ranks=(1,),
    loops=_permutation_loops,
    is_small=lambda pivots, size: size <= 512,
)


def _evaluate_factors(a: NumpyArray) -> Sequence[NumpyArray]:
    return routine("getrf", a.dtype)(a)[:2]  # A singular matrix has a factorisation too.


def _evaluate_lu(a: NumpyArray) -> list[NumpyArray]:
    factors, pivots = _evaluate_factors(a)
    return [factors, pivots, _order_after(pivots, len(a))]


def _lu_loops(a: Array) -> list[Array]:
    def step(k: mx.Step, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, pivots, order = state
        column, rows, columns = mx.line(x, k, -1), mx.rows(x), mx.columns(x)
        sizes = abs_(real(column)) + abs_(imag(column)) if mx.is_complex(x) else abs_(column)  # As LAPACK measures.
        best = mx.as_column(arg_extreme(select(rows >= k, sizes, -1), "max", x.ndim - 2, dtypes.int32))
        x = _swapped(x, k, best)
        row = mx.line(x, k, -2)
        pivot = mx.line(row, k, -1)
        ratios = mx.line(x, k, -1) / select(eq(pivot, 0), 1, pivot)
        x = select(rows > k, select(columns > k, x - ratios * row, select(eq(columns, k), ratios, x)), x)
        return x, select(eq(mx.rows(pivots), k), best, pivots), _swapped(order, k, best)

    count = min(a.shape[-2:])
    start = a, full((*a.shape[:-2], count, 1), 0, dtypes.int32), iota(dtypes.int32, (*a.shape[:-1], 1), a.ndim - 2)
    factors, pivots, order = mx.repeat(count, step, start)
    return [factors, mx.as_vector(pivots), mx.as_vector(order)]


def _jvp_lu(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    """With both factors completed to squares, `inverse(L) @ P @ dA @ inverse(U)` splits into their two changes."""
    factors, pivots, order = lu_p(*primals)
    height, width = factors.shape[-2:]
    lower = mx.lower_part(mx.resized(factors, height, height), -1) + mx.identity((height, height), factors.dtype)
    upper = mx.upper_part(mx.resized(factors, width, width))
    upper = select(mx.rows(upper) >= height, mx.identity((width, width), factors.dtype), upper)
    inner = substitute_right(substitute(lower, mx.reordered(tangents[0], order, -2), True, True), upper, False)
    moved = mx.product(lower, mx.lower_part(inner, -1)) + mx.product(mx.upper_part(inner), upper)
    return [factors, pivots, order], [moved, None, None]


def _expand_lu(a: Array) -> list[Array]:
    """After LAPACK the permutation is an operation of its own, which can be pruned, or shared with `lu_solve`."""
    if a.size and max(a.shape[-2:]) <= SMALL:
        return _lu_loops(a)
    factors, pivots = _factors_p(a)
    return [factors, pivots, *_permutation_p(pivots, size=a.shape[-2])]


def _lu_types(a: ArrayType) -> list[ArrayType]:
    return [a, ArrayType([min(a.shape)], dtypes.int32), ArrayType(a.shape[:1], dtypes.int32)]


_factors_p = matrix_primitive("getrf", lambda a: _lu_types(a)[:2], _evaluate_factors, loops=lambda a: _lu_loops(a)[:2])
lu_p: MatrixPrimitive = matrix_primitive("lu", _lu_types, _evaluate_lu, expand=_expand_lu, jvp=_jvp_lu)


def inverse_order(order: Array) -> Array:
    return argsort(convert(order, dtypes.uint32))


def solve_factored(factors: Array, order: Array, b: Array, transposed: bool = False) -> Array:
    """`inverse(a) @ b`, or `inverse(a^T) @ b`, from the factors and the permutation of `lu(a)`."""
    if not transposed:
        return substitute(factors, substitute(factors, mx.reordered(b, order, -2), True, True), False)
    factors = mx.transposed(factors)
    return mx.reordered(substitute(factors, substitute(factors, b, True), False, True), inverse_order(order), -2)


def solve(a: Array, b: Array) -> Array:
    """`inverse(a) @ b` for stacks with the same leading axes."""
    return solve_p(a, b)[0]


def _evaluate_solve(a: NumpyArray, b: NumpyArray) -> Sequence[NumpyArray]:
    factors, pivots, x, is_singular = routine("gesv", a.dtype)(a, b)
    return routine("getrs", a.dtype)(factors, pivots, b)[:1] if is_singular else [x]


def _expand_solve(a: Array, b: Array) -> list[Array]:
    """At every size, so that solves with one matrix share its factors."""
    factors, _, order = lu(a)
    return [solve_factored(factors, order, b)]


def _jvp_solve(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    (factors, _, order), (da, side) = lu(primals[0]), tangents
    x = solve_factored(factors, order, primals[1])
    if da is not None:
        side = -mx.product(da, x) if side is None else side - mx.product(da, x)
    return [x], [solve_factored(factors, order, side)]


def _transpose_solve(cotangents: Sequence[Array], a: Any, b: Any) -> list[Array | None]:
    require_constant(a)
    return [None, solve(mx.transposed(a), cotangents[0])]


solve_p: MatrixPrimitive = matrix_primitive(
    "solve",
    lambda a, b: [b],
    _evaluate_solve,
    ranks=(2, 2),
    expand=_expand_solve,
    jvp=_jvp_solve,
    transpose=_transpose_solve,
    batch=batch_system(lambda: solve_p),
)
