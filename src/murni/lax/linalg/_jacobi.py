"""Eigenvalues and singular values of tiny matrices by Jacobi rotations, for compiled loops.

The sign of a vector is arbitrary, and these find other signs than LAPACK does. So they give vectors only inside the
body of a loop, where a trip through Python would dominate, and there a convention fixes the signs whichever code runs.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, from_numpy
from murni.core.primitive import context
from murni.core.tracing import EAGER
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._householder import qr_loops
from murni.primitives.arithmetic import abs_, min_
from murni.primitives.elementwise import conj, convert, eq, select, stop_gradient
from murni.primitives.reductions import reduce
from murni.primitives.transcendental import rsqrt, sqrt
from murni.transforms.control.scan import scan

_TINY = 6
_NEGLIGIBLE = 1e-36  # In a matrix of unit scale. Skipping less than this keeps subnormal numbers out of rotations.
_SWEEPS = {dtypes.float32: 2, dtypes.float64: 3}  # Beyond one for each column. Clustered values need the most.


def is_tiny(a: Array) -> bool:
    return max(a.shape[-2:]) <= _TINY


def suits(a: Array) -> bool:
    """Whether `a` is tiny and belongs to the body of a loop. A `jit` in between hides the loop: its trace is shared."""
    trace = context.trace
    while trace is not EAGER and trace.name not in ("scan", "while_loop"):
        trace = EAGER if trace.name.startswith("jit") else trace.parent
    return trace is not EAGER and is_tiny(a)


def conventional_phases(vectors: Array) -> Array:
    """For each column, the factor that makes its product with a fixed, irregular vector positive."""
    probe = from_numpy(np.pi ** -np.arange(vectors.shape[-2])[:, None], vectors.dtype)
    return conj(mx.phase(mx.folded(stop_gradient(vectors) * probe, "sum", -2)))


def _rotation(p: mx.Step, q: mx.Step, first: Array, second: Array, cross: Array) -> Callable[[Array], Array]:
    """Turns columns p and q so as to diagonalise the Hermitian matrix [[first, cross], [conj(cross), second]]."""
    gap, size = (second - first) * 0.5, abs_(cross)
    span = abs_(gap) + size
    # Turning by rounding noise would stir up a cluster of equal values, and slow the convergence.
    noise = float(np.finfo(size.dtype).eps) * min_(abs_(first), abs_(second))
    needed, gap, size = size > noise + _NEGLIGIBLE, gap / span, size / span
    tangent = select(needed, select(gap < 0, -size, size) / (abs_(gap) + sqrt(gap * gap + size * size)), 0)
    cosine = rsqrt(1 + tangent * tangent)
    sine = select(needed, tangent * cosine * mx.phase(cross), 0)

    def turn(x: Array) -> Array:
        left, right, columns = mx.line(x, p, -1), mx.line(x, q, -1), mx.columns(x)
        x = select(eq(columns, q), sine * left + cosine * right, x)
        return select(eq(columns, p), cosine * left - conj(sine) * right, x)

    return turn


def _swept(step: Callable[[mx.Step, mx.Step, Array, Array], Any], a: Array) -> tuple[Array, Array]:
    """Apply `step` to `a` and to the identity for every pair of columns, again and again."""
    size = a.shape[-1]
    state = a, mx.identity((*a.shape[:-2], size, size), a.dtype)
    if size <= 2:
        return step(0, 1, *step(0, 1, *state)) if size == 2 else state
    sweeps = size + _SWEEPS[dtypes.real_part(a.dtype)]
    pairs = np.array(list(itertools.combinations(range(size), 2)) * sweeps, np.int32)
    return scan(lambda state, pair: (step(*pair, *state), None), state, (pairs[:, 0], pairs[:, 1]))[0]


def _ascending(values: Array) -> Array:
    """The order that sorts a few values, by counting those that come before each."""
    row, column = mx.as_row(values), mx.as_column(values)
    rows, columns = mx.rows(column), mx.columns(row)
    ranks = mx.folded(convert((row < column) | (eq(row, column) & (columns < rows)), dtypes.int32), "sum", -1)
    return reduce(select(eq(ranks, columns), rows, 0), "max", [values.ndim - 1])


def eigh_loops(a: Array, lower: bool, vectors: bool, **_: Any) -> list[Array]:
    def step(p: mx.Step, q: mx.Step, x: Array, basis: Array) -> tuple[Array, Array]:
        left, right = mx.line(x, p, -1), mx.line(x, q, -1)
        first, second = mx.real_part(mx.line(left, p, -2)), mx.real_part(mx.line(right, q, -2))
        turn = _rotation(p, q, first, second, mx.line(right, p, -2))
        return turn(mx.adjoint(turn(x))), turn(basis)

    a = mx.mirrored(a, lower)
    scale = mx.scale_of(a, -2, -1)
    diagonal, basis = _swept(step, a / scale)
    values = mx.real_part(mx.diagonal(diagonal * scale))
    order = _ascending(values)
    results = [mx.as_vector(mx.reordered(mx.as_row(values), order, -1)), mx.reordered(basis, order, -1)]
    return mx.nan_unless_finite(a, results[: 1 + vectors])


def svd_loops(a: Array, full: bool, vectors: bool, **_: Any) -> list[Array]:
    """Rotates the columns until they are orthogonal. QR then normalises them, also where the rank is short."""
    if a.shape[-2] < a.shape[-1]:
        values, *bases = svd_loops(mx.adjoint(a), full, vectors)
        return [values, *map(mx.adjoint, bases[::-1])]

    def step(p: mx.Step, q: mx.Step, x: Array, basis: Array) -> tuple[Array, Array]:
        left, right = mx.line(x, p, -1), mx.line(x, q, -1)
        first, second = (mx.folded(mx.squared_magnitude(column), "sum", -2) for column in (left, right))
        turn = _rotation(p, q, first, second, mx.folded(conj(left) * right, "sum", -2))
        return turn(x), turn(basis)

    scale = mx.scale_of(a, -2, -1)
    orthogonal, basis = _swept(step, a / scale)
    lengths = mx.column_norms(orthogonal)
    order = _ascending(-mx.as_vector(lengths))
    results = [mx.as_vector(mx.reordered(lengths, order, -1) * scale)]
    if vectors:
        width = a.shape[-2] if full else a.shape[-1]
        q, r = qr_loops(mx.reordered(orthogonal, order, -1), width)
        results += [q * mx.phase(mx.resized(mx.as_row(mx.diagonal(r)), 1, width))]
        results += [mx.adjoint(mx.reordered(basis, order, -1))]
    return mx.nan_unless_finite(a, results)
