"""Vector quantisation."""

from typing import Any

import murni.numpy as mnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.lax._common import require
from murni.numpy._promotion import promote_inexact, widened
from murni.primitives.indexing import gather
from murni.transforms.jit.fast_eager import fast_eager

__all__ = ["vq"]


@fast_eager(jit_from=0)
def _nearest(rows: Array, codes: Array) -> Array:
    """One code at a time: all differences at once would fill the memory, and expanding the square would cancel."""

    def step(best: tuple[Array, Array], candidate: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (position, least), (number, code) = best, candidate
        distance = mnp.linalg.norm(rows - code, axis=1)
        nearer = ~(distance >= least) & ~mnp.isnan(least)  # As in argmin, the first NaN wins.
        return (mnp.where(nearer, number, position), mnp.where(nearer, distance, least)), None

    numbers = mnp.arange(codes.shape[0])
    start = mnp.zeros(rows.shape[0], numbers.dtype), mnp.full(rows.shape[0], mnp.inf, dtypes.real_part(rows.dtype))
    return lax.scan(step, start, (numbers, codes))[0][0]


def vq(obs: Any, code_book: Any, check_finite: bool = True) -> tuple[Array, Array]:
    """For each row of `obs`, the position of the nearest row of `code_book`, and the Euclidean distance to it.

    Two vectors are taken as rows of one number. Whatever `check_finite` is, a NaN gives a distance of NaN.
    """
    rows, codes = promote_inexact(obs, code_book)
    require(
        rows.ndim == codes.ndim in (1, 2) and rows.shape[1:] == codes.shape[1:] and codes.shape[0] > 0,
        f"vq needs observations [m, n] and at least one code [k, n], or two vectors, not {rows.type} and {codes.type}.",
        ValueError,
    )
    dtype = dtypes.real_part(rows.dtype)
    rows, codes = (widened(x[:, None] if x.ndim == 1 else x) for x in (rows, codes))
    nearest = _nearest(*lax.stop_gradient((rows, codes)))
    return nearest, mnp.linalg.norm(rows - gather(codes, [nearest], [0]), axis=1).astype(dtype)
