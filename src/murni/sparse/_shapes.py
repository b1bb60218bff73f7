"""The primitives that move elements, for a BCOO. Most do arithmetic on its coordinates.

Where one would mix batch or dense axes with others, those become sparse axes first, which costs no more than the data.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.core.types import ArrayType, Shape
from murni.primitives import indexing, shapes, slicing
from murni.primitives.arithmetic import clamp
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import convert
from murni.primitives.reductions import identity
from murni.sparse._arrays import BCOO
from murni.sparse._creation import empty
from murni.sparse._entries import (
    Entries,
    add_at,
    assemble,
    batch_coords,
    coalesced,
    counter,
    entries,
    joined,
    masked,
    numbers,
    packed,
    places,
    put,
    resized,
    taken,
    unravelled,
    without_duplicates,
)
from murni.sparse._layouts import in_one_layout, with_layout
from murni.sparse._products import dot_sparse

Ints = Sequence[int]


def _each(found: Entries, change: Any, of_data: Any = None) -> Entries:
    return Entries((of_data or change)(found.data), [change(x) for x in found.coords], change(found.valid))


def _by_buffer(mat: BCOO, per_axis: Sequence[Any], for_entries: Any) -> tuple[list[Any], list[Any]]:
    """From one item for each axis of `mat`, those for the axes of its coordinates, and of its data."""
    head = [*per_axis[: mat.n_batch], for_entries]
    return head, [*head, *per_axis[mat.ndim - mat.n_dense :]]


def _with_sparse_axes(mat: BCOO, axes: Ints) -> BCOO:
    if not axes:
        return mat
    return with_layout(mat, min(mat.n_batch, *axes), min(mat.n_dense, mat.ndim - 1 - max(axes)))


def _like(mat: BCOO, found: Entries, shape: Ints) -> BCOO:
    return assemble(found, shape, mat.indices.dtype, unique=mat.unique_indices)


def _trimmed(mat: BCOO) -> BCOO:
    """Without the padding that a selection has left, as far as that is known."""
    found, size = entries(mat), math.prod(mat._sparse_shape)
    if not mat.unique_indices and size < mat.nse:
        return coalesced(mat)
    return _like(mat, taken(found, *packed(found.valid, None, min(mat.nse, size))), mat.shape)


def _repeated(found: Entries, count: int) -> tuple[Entries, Array]:
    """Each entry `count` times, and the number of each copy."""
    number = numbers((*found.valid.shape[:-1], found.valid.shape[-1] * count))
    return taken(found, lax.div(number, max(count, 1))), lax.rem(number, max(count, 1))


def transpose(mat: BCOO, order: Ints) -> BCOO:
    closed = [cut for cut in range(mat.ndim + 1) if max(order[:cut], default=-1) < cut]
    start, end = max(c for c in closed if c <= mat.n_batch), min(c for c in closed if c >= mat.ndim - mat.n_dense)
    found, head = entries(mat, start, mat.ndim - end), [*order[:start], start]
    of_data = head + [axis - end + start + 1 for axis in order[end:]]
    found = _each(found, lambda x: shapes.transpose(x, head), lambda x: shapes.transpose(x, of_data))
    coords = [found.coords[axis - start] for axis in order[start:end]]
    return _like(mat, found._replace(coords=coords), [mat.shape[axis] for axis in order])


def reshape(mat: BCOO, shape: Shape) -> BCOO:
    if not mat.size:
        return empty(shape, mat.dtype, mat.indices.dtype)
    cuts = {math.prod(shape[:cut]): cut for cut in range(len(shape) + 1)}
    matching = {cut: cuts[size] for cut in range(mat.ndim + 1) if (size := math.prod(mat.shape[:cut])) in cuts}
    start, end = max(c for c in matching if c <= mat.n_batch), min(c for c in matching if c >= mat.ndim - mat.n_dense)
    found, sizes = entries(mat, start, mat.ndim - end), mat.shape[start:end]
    flat = shapes.full(found.valid.shape, 0, counter(math.prod(sizes)))
    for x, size in zip(found.coords, sizes):
        flat = flat * size + convert(x, flat.dtype)
    head = (*shape[: matching[start]], found.valid.shape[-1])
    found = found._replace(coords=unravelled(flat, shape[matching[start] : matching[end]]))
    found = _each(found, lambda x: shapes.reshape(x, head), lambda x: shapes.reshape(x, head + shape[matching[end] :]))
    return _like(mat, found, shape)


def broadcast(mat: BCOO, shape: Shape, axes: Ints) -> BCOO:
    """New axes before the first sparse one are batch axes, and those after the first dense one are dense."""
    bounds = [*axes, len(shape)]
    start, end = bounds[mat.n_batch], bounds[mat.ndim - mat.n_dense]
    found, head = entries(mat), (*shape[:start], mat.nse)
    own = [*axes[: mat.n_batch], start]
    of_data = own + [axis - end + start + 1 for axis in axes[mat.ndim - mat.n_dense :]]
    found = _each(
        found, lambda x: shapes.broadcast(x, head, own), lambda x: shapes.broadcast(x, head + shape[end:], of_data)
    )
    kept = {
        axis: i for i, (axis, size) in enumerate(zip(axes[mat.n_batch :], mat._sparse_shape)) if size == shape[axis]
    }
    grown = [axis for axis in range(start, end) if axis not in kept]
    found, copy = _repeated(found, math.prod(shape[axis] for axis in grown))
    new = dict(zip(grown, unravelled(copy, [shape[axis] for axis in grown])))
    coords = [found.coords[kept[axis]] if axis in kept else new[axis] for axis in range(start, end)]
    return _like(mat, found._replace(coords=coords), shape)


def broadcast_to(mat: BCOO, shape: Shape) -> BCOO:
    return mat if mat.shape == shape else broadcast(mat, shape, range(len(shape) - mat.ndim, len(shape)))


def reverse(mat: BCOO, axes: Ints) -> BCOO:
    flags = [axis in axes for axis in range(mat.ndim)]
    head, of_data = ([axis for axis, flag in enumerate(own) if flag] for own in _by_buffer(mat, flags, False))
    found = _each(entries(mat), lambda x: shapes.reverse(x, head), lambda x: shapes.reverse(x, of_data))
    coords = [mat.shape[a] - 1 - x if flags[a] else x for a, x in enumerate(found.coords, mat.n_batch)]
    return _like(mat, found._replace(coords=coords), mat.shape)


def _selected(mat: BCOO, found: Entries, starts: Sequence[Any], strides: Ints, shape: Shape) -> BCOO:
    """Of `found`, which is already cut along its batch and dense axes, those in a strided block."""
    coords, valid = [], found.valid
    for axis, x in enumerate(found.coords, mat.n_batch):
        offset = x - starts[axis]
        coords.append(lax.div(offset, strides[axis]))
        valid = valid & (offset >= 0) & (lax.rem(offset, strides[axis]) == 0) & (coords[-1] < shape[axis])
    result = _like(mat, Entries(found.data, coords, valid), shape)
    return result if result._sparse_shape == mat._sparse_shape else _trimmed(result)


def slice_(mat: BCOO, starts: Ints, limits: Ints, strides: Ints) -> BCOO:
    head, of_data = _by_buffer(mat, list(zip(starts, limits, strides)), (0, mat.nse, 1))
    found = _each(entries(mat), lambda x: slicing.slice_(x, *zip(*head)), lambda x: slicing.slice_(x, *zip(*of_data)))
    return _selected(mat, found, starts, strides, tuple(map(len, map(range, starts, limits, strides))))


def dynamic_slice(mat: BCOO, *starts: Array, sizes: Shape) -> BCOO:
    dtype = counter(*mat.shape)
    fitted = [
        convert(clamp(convert(x, dtypes.int64), 0, n - size), dtype) for x, n, size in zip(starts, mat.shape, sizes)
    ]
    head, of_data = _by_buffer(mat, list(zip(fitted, sizes)), (0, mat.nse))
    found = _each(
        entries(mat),
        lambda x: indexing.dynamic_slice(x, *zip(*head)),
        lambda x: indexing.dynamic_slice(x, *zip(*of_data)),
    )
    return _selected(mat, found, fitted, [1] * mat.ndim, sizes)


def gather(mat: BCOO, *indices: Array, axes: Ints) -> BCOO:
    """Along batch axes it picks whole lists. Otherwise it is the product with an array of one entry for each index."""
    grid, others = broadcast_shapes(*(x.shape for x in indices)), [a for a in range(mat.ndim) if a not in axes]
    if max(axes) < mat.n_batch:
        leaves, static = mat.tree_flatten()
        return mat.tree_unflatten(static, [indexing.gather(x, indices, axes) for x in leaves])
    count, sizes = math.prod(grid), [mat.shape[axis] for axis in axes]
    picked = [clamp(convert(x, dtypes.int64), 0, size - 1) for x, size in zip(indices, sizes)]
    coords = unravelled(numbers((count,)), grid) + [shapes.broadcast_to(x, grid).reshape(count) for x in picked]
    found = Entries(shapes.full((count,), 1, mat.dtype), coords, shapes.full((count,), True, dtypes.bool_))
    selector, labels = assemble(found, (*grid, *sizes), mat.indices.dtype, True, True), range(-len(grid), 0)
    return dot_sparse(mat, selector, range(mat.ndim), [*labels, *axes], [*labels, *others])


def concatenate(*pieces: BCOO, axis: int) -> BCOO:
    mats = in_one_layout([_with_sparse_axes(mat, [axis] if axis >= mat.n_batch else []) for mat in pieces])
    shape, column = list(mats[0].shape), axis - mats[0].n_batch
    shape[axis] = sum(mat.shape[axis] for mat in mats)
    dtype, unique = mats[0].indices.dtype, all(mat.unique_indices for mat in mats)
    if column < 0:
        parts = [entries(resized(mat, max(x.nse for x in mats))) for mat in mats]
        data, valid, *coords = (
            slicing.concatenate(x, axis) for x in zip(*((p.data, p.valid, *p.coords) for p in parts))
        )
        return assemble(Entries(data, coords, valid), shape, dtype, unique=unique)
    parts, offset = [entries(mat) for mat in mats], 0
    for part, mat in zip(parts, mats):
        part.coords[column] = convert(part.coords[column], counter(*shape)) + offset
        offset += mat.shape[axis]
    return assemble(joined(parts), shape, dtype, unique=unique)


def pad(mat: BCOO, padding: Sequence[tuple[int, int, int]]) -> BCOO:
    """With zeros."""
    shape = slicing.pad_p.infer(mat._dense_type, ArrayType((), mat.dtype), padding=padding).shape
    mat = _with_sparse_axes(mat, [axis for axis, widths in enumerate(padding) if any(widths)])
    data, coords, valid = entries(mat)
    for column, (size, (before, _, between)) in enumerate(zip(shape[mat.n_batch :], padding[mat.n_batch :])):
        if column < len(coords):
            coords[column] = convert(coords[column], counter(*shape, *mat.shape)) * (between + 1) + before
            valid = valid & (coords[column] >= 0) & (coords[column] < size)
    return _like(mat, Entries(data, coords, valid), shape)


def window(mat: BCOO, axis: int, size: int, stride: int, dilation: int) -> BCOO:
    """An entry may be in one window for each place within a window."""
    shape = slicing.window_p.infer(mat._dense_type, axis=axis, size=size, stride=stride, dilation=dilation).shape
    mat = _with_sparse_axes(mat, [axis, mat.ndim - 1])
    (data, coords, valid), tap = _repeated(entries(mat), size)
    offset = coords[axis - mat.n_batch] - tap * dilation
    coords[axis - mat.n_batch] = start = lax.div(offset, stride)
    valid = valid & (offset >= 0) & (lax.rem(offset, stride) == 0) & (start < shape[axis])
    return _like(mat, Entries(data, [*coords, tap], valid), shape)


def sum_over(mat: BCOO, axes: Ints) -> BCOO:
    """Entries lose those coordinates, and so become duplicates."""
    mat = _with_sparse_axes(mat, [axis for axis in axes if axis < mat.n_batch])
    data, coords, valid = entries(mat)
    first_dense = mat.ndim - mat.n_dense
    for axis in sorted((axis for axis in axes if axis >= first_dense), reverse=True):
        data = add_at(shapes.move_axis(data, axis - first_dense + valid.ndim, 0), [], [], 1)
    kept = [x for axis, x in enumerate(coords, mat.n_batch) if axis not in axes]
    shape = [size for axis, size in enumerate(mat.shape) if axis not in axes]
    return assemble(
        Entries(data, kept, valid), shape, mat.indices.dtype, unique=mat.unique_indices and len(kept) == len(coords)
    )


def extreme_over(mat: BCOO, kind: str, axes: Ints) -> BCOO:
    """The "max" or "min". The zeros that are not stored take part wherever there is one."""
    apart = sum_over(without_duplicates(_with_sparse_axes(mat, axes)), axes)
    data, coords, valid = entries(apart)
    distinct = places(coords, valid, math.prod(apart._sparse_shape))
    counts = put(convert(valid, dtypes.int64), distinct.slot, distinct.valid.shape[-1])
    is_full = counts == min(math.prod(mat.shape[axis] for axis in axes), np.iinfo(np.int64).max)
    best = masked(shapes.full(is_full.shape + data.shape[valid.ndim :], identity(kind, mat.dtype), mat.dtype), is_full)
    best = indexing.scatter(best, data, [*batch_coords(valid.shape), distinct.slot], range(valid.ndim), kind)
    return assemble(Entries(best, distinct.coords, distinct.valid), apart.shape, mat.indices.dtype, True, True)
