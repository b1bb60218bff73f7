"""Substitution, Cholesky's method and LU, in lanes: for small matrices, and for the diagonal tiles of large ones.

Each stage has a loop over its own few rows, and one product for all that the other stages contribute.
"""

from collections.abc import Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.lax.linalg import _lanes as lanes
from murni.lax.linalg import _matrices as mx
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import conj, convert, eq, imag, ne, real, select
from murni.primitives.indexing import dynamic_update_slice
from murni.primitives.shapes import full, iota
from murni.primitives.slicing import concatenate
from murni.primitives.transcendental import sqrt


def _by_rows(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    """The rows that are not solved yet are zero, so that no NaN of theirs reaches the others."""

    def step(k: mx.Step, row: Array, x: Array) -> Array:
        weights = select(lanes.columns(row) < k if lower else lanes.columns(row) > k, row, 0)
        rest = lanes.row(b, k) - lanes.combined(lanes.transposed(weights), x)
        return lanes.with_row(x, k, rest if unit else rest / lanes.column(row, k))

    return lanes.over_rows(a, step, full(b.shape, 0, b.dtype), reverse=not lower)


def substituted(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    size, x = len(a), full(b.shape, 0, b.dtype)
    for stage in lanes.stages(size, b):
        top, bottom = (stage.start, stage.stop) if lower else (size - stage.stop, size - stage.start)
        rest, solved = lanes.block(b, top, bottom), (0, top) if lower else (bottom, size)
        if stage.start:
            rest = rest - lanes.product(lanes.block(a, top, bottom, *solved), lanes.block(x, *solved))
        x = lanes.with_row(x, top, _by_rows(lanes.block(a, top, bottom, top, bottom), rest, lower, unit))
    return x


def _cholesky_rows(a: Array) -> Array:
    def step(k: mx.Step, u: Array) -> Array:
        rest, columns = lanes.row(a, k) - lanes.combined(conj(lanes.column(u, k)), u), lanes.columns(a)
        root = sqrt(mx.real_part(lanes.column(rest, k)))
        return lanes.with_row(
            u, k, select(columns > k, rest * (1 / root), select(eq(columns, k), convert(root, a.dtype), 0))
        )

    return lanes.repeat(range(len(a)), step, full(a.shape, 0, a.dtype))


def upper_cholesky(a: Array) -> Array:
    """The factor `U`, from the upper triangle of `a`. A failure leaves a last pivot that is not positive."""
    u = full(a.shape, 0, a.dtype)
    for stage in lanes.stages(len(a), a):
        rest, above = lanes.block(a, stage.start, stage.stop, stage.start), lanes.block(u, 0, stage.start, stage.start)
        if stage.start:
            rest = rest - lanes.combined(conj(lanes.block(above, right=len(stage))), above)
        u = dynamic_update_slice(u, _cholesky_rows(rest), [stage.start, stage.start, 0])
    return u


def _panels(a: Array, count: int, usable: Any) -> list[Array]:
    """Crout's method for `count` steps: columns of `L` (as rows), rows of `U`, the pivots, and each row's new place.

    Neither is `a` updated nor are its rows swapped, so a step touches only one row and one column of it.
    """
    (height, width, _), rows = a.shape, iota(dtypes.int32, (1, len(a), a.shape[2]), 1)
    shift = height.bit_length()  # One key holds a row's place and its number.
    key = dtypes.int32 if 2 * shift < 32 else dtypes.int64

    def step(k: mx.Step, column: Array, state: list[Array]) -> list[Array]:
        lower, upper, _, places = state
        column = column - lanes.combined(lanes.column(upper, k), lower)
        sizes = abs_(real(column)) + abs_(imag(column)) if mx.is_complex(a) else abs_(column)  # As LAPACK measures.
        sizes = select(eq(places, k) | (places > k) & (places < usable), sizes, -1)
        is_largest = eq(sizes, lanes.across(sizes, "max")) | ne(sizes, sizes)
        keys = convert(places, key) << shift | convert(rows, key)
        first = lanes.across(select(is_largest, keys, full((), height << shift, key)), "min")
        place, best = convert(first >> shift, dtypes.int32), convert(first & ((1 << shift) - 1), dtypes.int32)
        pivot, weights = (lanes.transposed(lanes.chosen_rows(lanes.transposed(x), best)) for x in (column, lower))
        row = lanes.chosen_rows(a, best) - lanes.combined(weights, upper)
        row = select(lanes.columns(row) > k, row, select(eq(lanes.columns(row), k), pivot, 0))
        places = select(eq(places, place), k, select(eq(places, k), place, places))
        ratios = select(places > k, column / select(eq(pivot, 0), 1, pivot), 0)
        return [*(lanes.with_row(x, k, new) for x, new in zip(state, (ratios, row, place))), places]

    blanks = [
        full((count, size, a.shape[2]), 0, dtype)
        for size, dtype in ((height, a.dtype), (width, a.dtype), (1, dtypes.int32))
    ]
    return lanes.over_rows(lanes.transposed(lanes.block(a, right=count)), step, [*blanks, rows])


def _factor_from(a: Array, stages: Sequence[range], result: Array, usable: Any) -> list[Array]:
    """Writes the factors of `a` into the corner of `result` at which the first of `stages` starts."""
    (stage, *later), count = stages, len(stages[0])
    lower, upper, pivots, places = _panels(a, count, usable - stage.start)
    lower, order = lanes.transposed(lower), lanes.inverse_order(lanes.transposed(places))
    result = dynamic_update_slice(result, upper, [stage.start, stage.start, 0])
    if later:
        left = lanes.block(order, top=count)
        known = lanes.product(lanes.chosen_rows(lower, left), lanes.block(upper, left=count))
        result, more, inner = _factor_from(
            lanes.chosen_rows(lanes.block(a, left=count), left) - known, later, result, usable
        )
        order = concatenate([lanes.block(order, bottom=count), lanes.chosen_rows(left, inner)], 0)
        pivots = concatenate([pivots, more + count], 0)
    lower = lanes.chosen_rows(lower, order)
    lower = select(lanes.rows(lower) > lanes.columns(lower), lower, lanes.resized(upper, *lower.shape[:2]))
    return [dynamic_update_slice(result, lower, [stage.start, stage.start, 0]), pivots, order]


def eliminated(a: Array, usable: Any = None) -> list[Array]:
    """LU's factors, pivots and order of rows. Rows beyond the `usable` ones are padding, and stay where they are."""
    return _factor_from(
        a, lanes.stages(min(a.shape[:2]), a), full(a.shape, 0, a.dtype), len(a) if usable is None else usable
    )
