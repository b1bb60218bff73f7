"""A BCOO as a list of entries with a column for each coordinate, which is how every operation sees it."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.sizes import estimate, greater
from murni.core.types import ArrayType, Shape
from murni.primitives.elementwise import convert, select, where
from murni.primitives.indexing import as_position, gather, scatter
from murni.primitives.reductions import cumulative, reduce
from murni.primitives.shapes import broadcast, full, iota, reshape, zeros
from murni.primitives.slicing import concatenate, pad_axis
from murni.sparse._arrays import BCOO
from murni.sparse._patterns import capacity


class Entries(NamedTuple):
    data: Array  # [*batch, nse, *dense]
    coords: list[Array]  # [*batch, nse] for each sparse axis. In padding it is the size of the axis.
    valid: Array  # [*batch, nse]: false in padding.


def counter(*sizes: int) -> DType:
    """The integer type that counts up to each of `sizes`."""
    return dtypes.int32 if max(map(estimate, sizes), default=0) < 2**31 else dtypes.int64


def entries(mat: BCOO, n_batch: int | None = None, n_dense: int | None = None) -> Entries:
    """The entries of `mat`. With a smaller `n_batch` or `n_dense`, the axes given up get coordinates too."""
    n_batch, n_dense = mat.n_batch if n_batch is None else n_batch, mat.n_dense if n_dense is None else n_dense
    sizes, own = mat.shape[n_batch : mat.ndim - n_dense], mat.indices.shape[:-1]
    dtype, indices = counter(*sizes), as_position(mat.indices)
    indices = indices if dtype == dtypes.int32 else convert(indices, dtype)
    coords = [select(x < 0, x + size, x) for x, size in zip(lax.unstack(indices, -1), mat._sparse_shape)]
    tests = [(x >= 0) & (x < size) for x, size in zip(coords, mat._sparse_shape)]
    valid = functools.reduce(operator.and_, tests) if tests else full(own, True, dtypes.bool_)
    grid = mat.data.shape[: mat.data.ndim - n_dense]
    merged = (*grid[:n_batch], math.prod(grid[n_batch:]))
    valid, *coords = (broadcast(x, grid, range(len(own))) for x in (valid, *coords))
    before, after = range(n_batch, mat.n_batch), range(len(own), len(grid))
    coords = [*(iota(dtype, grid, axis) for axis in before), *coords, *(iota(dtype, grid, axis) for axis in after)]
    coords = [reshape(select(valid, convert(x, dtype), size), merged) for x, size in zip(coords, sizes)]
    return Entries(reshape(mat.data, merged + mat.data.shape[len(grid) :]), coords, reshape(valid, merged))


def masked(data: Array, valid: Array, padding: int = 0) -> Array:
    """`data` with a constant in its padding, and a zero gradient there whatever it held."""
    return where(reshape(valid, valid.shape + (1,) * (data.ndim - valid.ndim)), data, padding)


def assemble(
    found: Entries, shape: Sequence[int], index_dtype: Any, ordered: bool = False, unique: bool = False
) -> BCOO:
    """The inverse of `entries`. The index type widens if it cannot hold the sizes, which mark padding."""
    data, coords, valid = found
    inner = tuple(shape[valid.ndim - 1 :])
    sizes = inner[: len(coords)]
    dtype = np.dtype(index_dtype) if all(size <= np.iinfo(index_dtype).max for size in sizes) else counter(*sizes)
    columns = [reshape(select(valid, convert(x, dtype), size), (*valid.shape, 1)) for x, size in zip(coords, sizes)]
    indices = concatenate(columns, valid.ndim) if columns else zeros(ArrayType((*valid.shape, 0), dtype))
    return BCOO.tree_unflatten((inner, ordered, unique), [masked(convert(data, data.dtype), valid), indices])


def numbers(shape: Shape) -> Array:
    """The number of each entry, for arrays of shape [*batch, nse]."""
    return iota(counter(shape[-1]), shape, len(shape) - 1)


def batch_coords(shape: Shape) -> list[Array]:
    return [iota(dtypes.int32, shape, axis) for axis in range(len(shape) - 1)]


def running(x: Array, kind: str = "sum") -> Array:
    """The running sum or maximum along the entries."""
    return cumulative(convert(x, counter(x.shape[-1])) if x.dtype == dtypes.bool_ else x, kind, x.ndim - 1)


def count_of(flags: Array) -> Array:
    return reduce(convert(flags, counter(flags.shape[-1])), "sum", [flags.ndim - 1])


def read_at(x: Array, coords: Sequence[Array], axes: Sequence[int], grid: Shape) -> Array:
    """`gather` for a `grid` of entries, also from an empty array or along no axis."""
    shape = (*grid, *(size for axis, size in enumerate(x.shape) if axis not in axes))
    if not x.size:
        return zeros(x.type.with_shape(shape))
    return gather(x, coords, axes) if axes else broadcast(x, shape, range(len(grid), len(shape)))


def add_at(updates: Array, coords: Sequence[Array], sizes: Sequence[int], rank: int) -> Array:
    """Zeros of `sizes` plus `updates`, whose first `rank` axes are those of `coords`. Out of range, they drop."""
    wide, is_mask = convert(updates, dtypes.computed_in(updates.dtype)), updates.dtype == dtypes.bool_
    if not coords:
        return convert(reduce(wide, "or" if is_mask else "sum", range(rank)), updates.dtype)
    total = zeros(wide.type.with_shape((*sizes, *updates.shape[rank:])))
    if total.size and updates.size:
        total = scatter(total, wide, coords, range(len(sizes)), "max" if is_mask else "add")
    return convert(total, updates.dtype)


def take(x: Array, position: Array) -> Array:
    """In each element of the batch, the entries of `x` at `position`."""
    return read_at(x, [*batch_coords(position.shape), position], range(position.ndim), position.shape)


def put(x: Array, position: Array, nse: int) -> Array:
    """The transpose of `take`: `nse` entries, each the sum of those of `x` that have its `position`."""
    return add_at(x, [*batch_coords(position.shape), position], (*position.shape[:-1], nse), position.ndim)


def taken(found: Entries, position: Array, valid: Any = True) -> Entries:
    return Entries(
        take(found.data, position), [take(x, position) for x in found.coords], take(found.valid, position) & valid
    )


def joined(parts: Sequence[Entries]) -> Entries:
    axis = parts[0].valid.ndim - 1
    coords = [concatenate(alike(column), axis) for column in zip(*(part.coords for part in parts))]
    return Entries(
        concatenate([part.data for part in parts], axis), coords, concatenate([part.valid for part in parts], axis)
    )


def alike(coords: Sequence[Array]) -> list[Array]:
    dtype = np.result_type(*(x.dtype for x in coords))
    return [convert(x, dtype) for x in coords]


def ranked(coords: Sequence[Array], valid: Array) -> tuple[Array, Array]:
    """The stable order by `coords`, with padding last; and in that order, where each run of equals starts."""
    keys = list(coords) or [convert(~valid, dtypes.int32)]
    *keys, order = lax.sort([*keys, numbers(valid.shape)], -1, num_keys=len(keys))
    return order, functools.reduce(operator.or_, [key != pad_axis(key, -1, key.ndim - 1, 1, -1) for key in keys])


def run_starts(first: Array) -> Array:
    """For each entry, the number of the first of its run."""
    return running(select(first, numbers(first.shape), 0), "max")


class Places(NamedTuple):
    """The distinct places of some entries, in order."""

    slot: Array  # For each entry, the number of its place. That of padding is out of range.
    coords: list[Array]
    valid: Array

    def summed(self, data: Array) -> Entries:
        return Entries(put(data, self.slot, self.valid.shape[-1]), self.coords, self.valid)


def places(coords: Sequence[Array], valid: Array, size: int, nse: int | None = None, may_drop: bool = False) -> Places:
    """`size` is the number of possible places."""
    order, first = ranked(coords, valid)
    real = take(valid, order)
    counts, number = count_of(first & real), running(first) - 1
    nse = capacity(counts, nse, min(valid.shape[-1], size), may_drop)
    sample = put(order, select(first & real, number, nse), nse)
    slot = put(select(real, number, nse), order, valid.shape[-1])
    return Places(slot, [take(x, sample) for x in coords], numbers(sample.shape) < counts[..., None])


def packed(keep: Array, nse: int | None, bound: int, may_drop: bool = False) -> tuple[Array, Array]:
    """The numbers of the entries to `keep`, and then padding; and which are no padding."""
    counts = count_of(keep)
    nse = capacity(counts, nse, bound, may_drop)
    position = put(numbers(keep.shape), select(keep, running(keep) - 1, nse), nse)
    return position, numbers(position.shape) < counts[..., None]


def coalesced(mat: BCOO, nse: int | None = None, may_drop: bool = False) -> BCOO:
    """`mat` with one entry for each place, in order."""
    data, coords, valid = entries(mat)
    distinct = places(coords, valid, math.prod(mat._sparse_shape), nse, may_drop)
    return assemble(distinct.summed(data), mat.shape, mat.indices.dtype, True, True)


def without_duplicates(mat: BCOO) -> BCOO:
    return mat if mat.unique_indices else coalesced(mat)


def resized(mat: BCOO, nse: int) -> BCOO:
    """`mat` with room for exactly `nse` entries."""
    if nse <= mat.nse:
        return mat if nse == mat.nse else coalesced(mat, nse)
    position = numbers((*mat.shape[: mat.n_batch], nse))
    found = taken(entries(mat), position, position < mat.nse)
    return assemble(found, mat.shape, mat.indices.dtype, mat.indices_sorted, mat.unique_indices)


def unravelled(flat: Array, sizes: Sequence[int]) -> list[Array]:
    coords = []
    for size in reversed(sizes):
        coords.append(lax.rem(flat, greater(size, 1)))
        flat = lax.div(flat, greater(size, 1))
    return coords[::-1]
