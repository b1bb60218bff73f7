"""Substitution and Cholesky's method, in lanes: for small matrices, and for the diagonal tiles of large ones."""

from murni.core.array import Array
from murni.lax.linalg import _lanes as lanes
from murni.lax.linalg import _matrices as mx
from murni.primitives.elementwise import conj, convert, eq, select
from murni.primitives.indexing import dynamic_update_slice
from murni.primitives.shapes import full
from murni.primitives.transcendental import sqrt


def substituted(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    """A row at a time. The rows that are not solved yet are zero, so that no NaN of theirs reaches the others."""
    size, x = len(a), full(b.shape, 0, b.dtype)
    for stage in lanes.stages(size, a if a.size > b.size else b):
        first, end = (0, stage.stop) if lower else (size - stage.stop, size)
        top = stage.start if lower else first

        def step(k: mx.Step, row: Array, x: Array, first: int = first, end: int = end, top: int = top) -> Array:
            k, columns = k + top, lanes.columns(row) + first
            weights = select(columns < k if lower else columns > k, row, 0)
            rest = lanes.row(b, k) - lanes.combined(lanes.transposed(weights), lanes.block(x, first, end))
            return lanes.with_row(x, k, rest if unit else rest / lanes.column(row, k - first))

        x = lanes.over_rows(lanes.block(a, top, top + len(stage), first, end), step, x, reverse=not lower)
    return x


def upper_cholesky(a: Array) -> Array:
    """The factor `U` from the upper triangle of `a`, in lanes. A failure leaves a last pivot that is not positive."""
    size, u = len(a), full(a.shape, 0, a.dtype)
    for stage in lanes.stages(size, a):

        def step(k: mx.Step, u: Array, stage: range = stage) -> Array:
            done = lanes.block(u, bottom=stage.stop)
            known = lanes.combined(conj(lanes.column(done, k)), lanes.block(done, left=stage.start))
            rest = lanes.block(lanes.row(a, k), left=stage.start) - known
            root, columns = sqrt(mx.real_part(lanes.column(rest, k - stage.start))), lanes.columns(rest) + stage.start
            row = select(columns > k, rest * (1 / root), select(eq(columns, k), convert(root, a.dtype), 0))
            return dynamic_update_slice(u, row, [k, stage.start, 0])

        u = lanes.repeat(stage, step, u)
    return u
