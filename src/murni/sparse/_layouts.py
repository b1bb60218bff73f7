"""Changing how the entries are stored, and not the array that they stand for."""

import math
from collections.abc import Sequence

from murni.core.array import Array
from murni.core.errors import warn
from murni.lax._common import require
from murni.primitives.elementwise import select
from murni.primitives.reductions import reduce
from murni.sparse._arrays import BCOO, SparseEfficiencyError, SparseEfficiencyWarning
from murni.sparse._entries import (
    Entries,
    add_at,
    assemble,
    batch_coords,
    coalesced,
    entries,
    numbers,
    places,
    ranked,
    run_starts,
    taken,
)
from murni.sparse._patterns import capacity, takes


def check_layout(ndim: int, n_batch: int, n_dense: int) -> None:
    require(
        min(n_batch, n_dense) >= 0 and n_batch + n_dense <= ndim,
        f"n_batch={n_batch} and n_dense={n_dense} must be zero or more, and together at most the {ndim} axes.",
        ValueError,
    )


def _into_batches(found: Entries, sizes: Sequence[int]) -> Entries:
    """The first coordinates, whose axes have `sizes`, as batch axes."""
    order, first = ranked(found.coords[: len(sizes)], found.valid)
    data, coords, valid = taken(found, order)
    rank = numbers(valid.shape) - run_starts(first)
    longest = reduce(select(valid, rank + 1, 0), "max", [valid.ndim - 1]) if valid.size else rank
    shape = (*valid.shape[:-1], *sizes, capacity(longest, None, valid.shape[-1]))

    def moved(x: Array) -> Array:
        return add_at(x, [*batch_coords(valid.shape), *coords[: len(sizes)], rank], shape, valid.ndim)

    return Entries(moved(data), [moved(x) for x in coords[len(sizes) :]], moved(valid))


def _into_blocks(found: Entries, sizes: Sequence[int], kept: int) -> Entries:
    """The coordinates after the first `kept` as dense axes. The sparse axes have `sizes`."""
    data, coords, valid = found
    distinct = places(coords[:kept], valid, math.prod(sizes[:kept]))
    where_to = [*batch_coords(valid.shape), distinct.slot, *coords[kept:]]
    blocks = add_at(data, where_to, (*distinct.valid.shape, *sizes[kept:]), valid.ndim)
    return Entries(blocks, distinct.coords, distinct.valid)


def with_layout(mat: BCOO, n_batch: int, n_dense: int) -> BCOO:
    if (n_batch, n_dense) == (mat.n_batch, mat.n_dense):
        return mat
    start, fewer = min(n_batch, mat.n_batch), min(n_dense, mat.n_dense)
    found = entries(mat, start, fewer)
    if n_dense > fewer:
        found = _into_blocks(found, mat.shape[start : mat.ndim - fewer], mat.ndim - n_dense - start)
    if n_batch > start:
        found = _into_batches(found, mat.shape[start:n_batch])
    return assemble(found, mat.shape, mat.indices.dtype, unique=mat.unique_indices or n_dense > fewer)


def in_one_layout(mats: Sequence[BCOO]) -> list[BCOO]:
    """Arrays of one rank, with only the batch and dense axes that they all have."""
    return [with_layout(mat, min(x.n_batch for x in mats), min(x.n_dense for x in mats)) for mat in mats]


@takes(BCOO)
def bcoo_update_layout(
    mat: BCOO, *, n_batch: int | None = None, n_dense: int | None = None, on_inefficient: str | None = "error"
) -> BCOO:
    """The same array with other numbers of batch and dense axes.

    More of either can take much more memory, so `on_inefficient` must allow it: it is "error", "warn" or None.
    """
    n_batch, n_dense = mat.n_batch if n_batch is None else n_batch, mat.n_dense if n_dense is None else n_dense
    check_layout(mat.ndim, n_batch, n_dense)
    known = on_inefficient in ("error", "warn", None)
    require(known, f"on_inefficient must be 'error', 'warn' or None, not {on_inefficient!r}.", ValueError)
    gained = mat.shape[mat.n_batch : n_batch] + mat.shape[mat.ndim - n_dense : mat.ndim - mat.n_dense]
    if on_inefficient and math.prod(gained) > 1:
        message = (
            f"With n_batch={n_batch} and n_dense={n_dense}, {mat} can take {math.prod(gained)} times the memory. "
            "Pass on_inefficient=None to allow that."
        )
        require(on_inefficient == "warn", message, SparseEfficiencyError)
        warn(SparseEfficiencyWarning, message)
    return with_layout(mat, n_batch, n_dense)


@takes(BCOO)
def bcoo_sort_indices(mat: BCOO) -> BCOO:
    """The same entries in row-major order, with padding last."""
    found = entries(mat)
    order, _ = ranked(found.coords, found.valid)
    return assemble(taken(found, order), mat.shape, mat.indices.dtype, True, mat.unique_indices)


@takes(BCOO)
def bcoo_sum_duplicates(mat: BCOO, nse: int | None = None) -> BCOO:
    """One entry for each place, in row-major order. Without `nse`, no padding is left unless the indices are traced."""
    return coalesced(mat, nse, may_drop=True)
