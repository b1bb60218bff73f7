"""Singular values and vectors of small matrices, in lanes, by one-sided Jacobi rotations.

Pairs of columns are rotated until all are orthogonal. Their lengths are then the singular values.
"""

import functools
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array
from murni.lax.linalg import _lanes as lanes
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._householder import qr_kernel
from murni.lax.linalg._qr_iteration import eigh_kernel
from murni.primitives.arithmetic import abs_, max_, min_
from murni.primitives.elementwise import conj, convert, eq, select
from murni.primitives.indexing import gather
from murni.primitives.shapes import full, iota, reshape
from murni.primitives.slicing import concatenate
from murni.primitives.transcendental import rsqrt, sqrt
from murni.transforms.control.while_loop import fori_loop, while_loop

_PLAIN_COLUMNS = 12  # With more, a better start than the identity repays its cost.
# Random matrices take up to ten sweeps. After the first number, the tolerance covers the worst rounding of an inner
# product, and not only the usual one. After the second, the result is NaN.
_PATIENT_SWEEPS, _MOST_SWEEPS = 30, 60


def _partners(count: int, turn: Array) -> Array:
    """A round robin: in `count | 1` turns or one fewer, each of `count` players meets every other. One may rest."""
    players, odd = iota(dtypes.int32, (count,), 0), count - 1 + count % 2
    partners = turn - players
    partners = select(partners < 0, partners + odd, partners)
    if odd == count:
        return partners
    resting = select(eq(turn & 1, 0), turn, turn + odd) >> 1  # It meets the last player instead.
    return select(eq(players, odd), resting, select(eq(players, resting), odd, partners))


def _orthogonalised(x: Array, length: int) -> tuple[Array, Array]:
    """`x` with its rows mixed until their first `length` elements are orthogonal, and the lanes where that failed."""
    count, info = len(x), np.finfo(x.dtype)
    eps, negligible = full((), info.eps, info.dtype), float(info.tiny / info.eps)

    def rotate(tolerance: Array, turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, moved = state
        partners, rows = _partners(count, turn), lanes.rows(x)
        own, other = lanes.block(x, right=length), gather(x, [partners], [0])
        squares = lanes.across(mx.squared_magnitude(own))
        # Both rows of a pair take their rotation from the first one's figures, so that it is exactly the same.
        first, second = min_(partners, reshape(rows, (count,))), max_(partners, reshape(rows, (count,)))
        cross = gather(lanes.across(conj(own) * gather(own, [partners], [0])), [first], [0])
        low, high, size = gather(squares, [first], [0]), gather(squares, [second], [0]), abs_(cross)
        partners, gap, squared = reshape(partners, rows.shape), (high - low) * 0.5, size * size
        is_skew = (squared > (tolerance * low) * (tolerance * high)) & (partners != rows)
        needed = is_skew & (squared > negligible) & (min_(low, high) > negligible)
        span = abs_(gap) + sqrt(gap * gap + squared)
        inverse = rsqrt(span * span + squared)
        sine = select(gap < 0, -inverse, inverse) * select(rows < partners, -conj(cross), cross)
        x = select(needed, (span * inverse) * x + sine * other, x)
        return x, max_(moved, convert(needed, dtypes.int32))

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sweeps, x, moved = state
        start = x, full(moved.shape, 0, dtypes.int32)
        step = functools.partial(
            rotate, select(sweeps < _PATIENT_SWEEPS, eps * max(length**0.5, 2), eps * (length + 8))
        )
        x, moved = fori_loop(full((), 0, dtypes.int32), count - 1 + count % 2, step, start)
        return sweeps + 1, x, moved

    start = full((), 0, dtypes.int32), x, full((count, 1, x.shape[2]), 1, dtypes.int32)
    _, x, moved = while_loop(lambda state: (state[0] < _MOST_SWEEPS) & lanes.any_lane(state[2] > 0), sweep, start)
    return x, lanes.down(moved, "max") > 0


def svd_kernel(a: Array, full: bool, vectors: bool, **_: Any) -> list[Array]:
    """QR normalises the orthogonal columns, which works where the rank is short too."""
    height, width = a.shape[:2]
    if height < width:
        values, *bases = svd_kernel(lanes.adjoint(a), full, vectors)
        return [values, *map(lanes.adjoint, bases[::-1])]
    # Fourth powers stay in range, and those of much smaller columns too.
    x, unscaled, unless_broken = lanes.normalised(lanes.transposed(a), 2.0 ** (np.finfo(a.dtype).maxexp // 4 - 10))
    basis = lanes.identity(width, width, a)
    if width > _PLAIN_COLUMNS:  # The eigenvectors of a^H a are nearly right, which leaves two or three sweeps.
        x = mx.stored(x)
        basis = lanes.transposed(eigh_kernel(lanes.product(conj(x), lanes.transposed(x)), lower=True, vectors=True)[1])
        x = lanes.product(basis, x)
    x, failed = _orthogonalised(concatenate([x, basis], 1) if vectors else x, height)
    lengths = lanes.transposed(lanes.column_norms(lanes.transposed(lanes.block(x, right=height))))
    order = lanes.ascending(-lengths)
    results = [unscaled(lanes.chosen_rows(lengths, order))]
    if vectors:
        x, kept = lanes.chosen_rows(x, order), height if full else width
        q, r = qr_kernel(lanes.transposed(lanes.block(x, right=height)), kept)
        signs = lanes.resized(lanes.transposed(mx.real_part(lanes.diagonal(r))), 1, kept)
        results += [select(signs < 0, -q, q), conj(lanes.block(x, left=height))]
    return [unless_broken(select(failed, mx.not_a_number(y.dtype), y)) for y in results]
