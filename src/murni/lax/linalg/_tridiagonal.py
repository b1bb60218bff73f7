"""Tridiagonal systems."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, as_array
from murni.core.source import at, user_source
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import MatrixPrimitive, matrices, matrix_primitive, routine, succeeded
from murni.lax.linalg._triangular import require_constant
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import eq, select
from murni.primitives.reductions import reduce
from murni.primitives.shapes import move_axis, reshape, zeros
from murni.primitives.slicing import pad_axis, slice_axis
from murni.transforms.autodiff.forward import Tangents
from murni.transforms.control.scan import scan


def tridiagonal_solve(dl: Any, d: Any, du: Any, b: Any, *, perturb_singular: bool = False) -> Array:
    """Solve `a @ x == b` with partial pivoting, where row i of `a` holds `dl[i], d[i], du[i]` around the diagonal.

    `dl[0]` and `du[-1]` are not read. A singular system gives NaN, unless `perturb_singular` moves its vanishing
    pivots away from zero, as inverse iteration needs.
    """
    bands, b = [as_array(band) for band in (dl, d, du)], matrices("tridiagonal_solve", b)
    if any(band.shape != b.shape[:-1] for band in bands):
        raise TypeError(
            f"tridiagonal_solve: for {b.type}, each diagonal must have the shape {b.shape[:-1]}, but they are "
            f"{[band.type for band in bands]}. Pad the outer ones with a zero.{at(user_source())}"
        )
    if perturb_singular and b.size:
        return _elimination_loops(bands[0], bands[1], bands[2], b, perturb=True)[0]
    return tridiagonal_solve_p(*bands, b)[0]


def _shifted(x: Array, by: int, axis: int) -> Array:
    return pad_axis(x, 0, x.ndim + axis, by, -by)


def _evaluate(below: NumpyArray, middle: NumpyArray, above: NumpyArray, b: NumpyArray) -> Sequence[NumpyArray]:
    if middle.size == 1:  # SciPy's wrapper takes no empty diagonals.
        return succeeded([b / middle, middle[0] == 0])
    return succeeded(routine("gtsv", b.dtype)(below[1:], middle, above[:-1], b))[-1:]


def _elimination_loops(below: Array, middle: Array, above: Array, b: Array, perturb: bool = False) -> list[Array]:
    above = _shifted(_shifted(above, 1, -1), -1, -1)  # Clears the element that lies outside the matrix.
    equations = [move_axis(x, b.ndim - 2, 0) for x in (*map(mx.as_column, (below, middle, above)), b)]
    first = [reshape(slice_axis(x, 0, 0, 1), x.shape[1:]) for x in equations[1:]]

    def eliminate(held: list[Array], new: list[Array]) -> tuple[list[Array], list[Array]]:
        old, swap = [held[0], held[1], zeros(held[1].type), held[2]], abs_(new[0]) > abs_(held[0])
        pivot, other = [select(swap, y, x) for x, y in zip(old, new)], [select(swap, x, y) for x, y in zip(old, new)]
        ratio = other[0] / select(eq(pivot[0], 0), 1, pivot[0])
        return [x - ratio * y for x, y in zip(other[1:], pivot[1:])], pivot

    # A last equation of zeros pushes out the final pivot row.
    _, (pivots, *rest) = scan(eliminate, first, [pad_axis(x, 0, 0, -1, 1) for x in equations])
    if perturb:
        scale = reduce(abs_(equations[1]) + abs_(equations[2]), "max", [0])
        least = select(scale > 0, scale, 1) * float(np.finfo(scale.dtype).eps)
        pivots = select(abs_(pivots) < least, mx.phase(pivots) * least, pivots)

    def substitute(later: tuple[Array, Array], row: list[Array]) -> tuple[tuple[Array, Array], Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    _, x = scan(substitute, (zeros(first[2].type),) * 2, [pivots, *rest], reverse=True)
    return [move_axis(select(reduce(eq(pivots, 0), "or", [0]), mx.not_a_number(b.dtype), x), 0, b.ndim - 2)]


def _jvp(primals: Sequence[Array], tangents: Tangents) -> Any:
    (x,), side = tridiagonal_solve_p(*primals), tangents[3]
    for band, offset in zip(tangents, (1, 0, -1)):
        if band is not None:
            drift = mx.as_column(band) * _shifted(x, offset, -2)
            side = -drift if side is None else side - drift
    assert side is not None
    return [x], tridiagonal_solve_p(*primals[:3], side)


def _transpose(cotangents: Sequence[Array], below: Any, middle: Any, above: Any, b: Any) -> Tangents:
    require_constant(below, middle, above)
    return [
        None,
        None,
        None,
        *tridiagonal_solve_p(_shifted(above, 1, -1), middle, _shifted(below, -1, -1), *cotangents),
    ]


tridiagonal_solve_p: MatrixPrimitive = matrix_primitive(
    "tridiagonal_solve",
    lambda below, middle, above, b: [b],
    _evaluate,
    ranks=(1, 1, 1, 2),
    expand=lambda *xs: _elimination_loops(*xs) if xs[3].size else [xs[3]],  # They take linear time, as LAPACK does.
    jvp=_jvp,
    transpose=_transpose,
)
