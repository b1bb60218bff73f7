"""Blocks of an array, at static or traced positions."""

import operator
from collections.abc import Sequence
from typing import Any

from murni.core import settings
from murni.core.array import Array, as_array
from murni.core.sizes import as_size, greater, lesser
from murni.core.types import Shape, canonical_axis
from murni.lax._common import ArrayLike, Ints, matched, require, sizes_of
from murni.lax._shapes import expand_dims, squeeze, unstack
from murni.primitives import indexing, slicing
from murni.primitives.arithmetic import add
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import lt, or_, select


def slice(operand: ArrayLike, start_indices: Ints, limit_indices: Ints, strides: Ints | None = None) -> Array:
    """The block from `start_indices` up to `limit_indices`, which are static."""
    steps = None if strides is None else sizes_of(strides)
    return slicing.slice_(as_array(operand), sizes_of(start_indices), sizes_of(limit_indices), steps)


def slice_in_dim(
    operand: ArrayLike, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Array:
    """`slice` along one axis. Negative indices count from the end, and None means the end itself."""
    x = as_array(operand)
    axis = canonical_axis(axis, x.ndim)
    size = x.shape[axis]
    bounds = sizes_of([0 if start_index is None else start_index, size if limit_index is None else limit_index])
    start, limit = (bound + size if bound < 0 else bound for bound in bounds)
    return slicing.slice_axis(x, axis, start, limit, operator.index(stride))


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """The slice at a static `index` along `axis`."""
    x, index = as_array(operand), as_size(index)
    size = x.shape[canonical_axis(axis, x.ndim)]
    require(-size <= index < size, f"The index {index} is out of range for axis {axis} of {x.type}.", IndexError)
    piece = slice_in_dim(x, index, index + 1 or None, 1, axis)
    return piece if keepdims else squeeze(piece, [axis])


def _starts(shape: Shape, block: Shape, start_indices: Any, wraps: bool | Sequence[bool]) -> list[Any]:
    starts = start_indices if isinstance(start_indices, tuple | list) else unstack(start_indices)
    flags = [wraps] * len(shape) if isinstance(wraps, bool) else wraps
    require(len(starts) == len(flags) == len(shape), f"The shape {shape} needs one start for each axis.", ValueError)

    reported = "index" in settings.current().checks and len(block) == len(shape)

    def position(start: Any, size: int, wrap: bool) -> Any:
        if type(start) is int and not reported:
            return lesser(greater(start + size if wrap and start < 0 else start, 0), size)
        start = indexing.as_position(start)
        return select(lt(start, 0), add(start, size), start) if wrap else start

    starts = list(map(position, starts, shape, flags))
    for axis, (start, length, size) in enumerate(zip(starts, block, shape) if reported else ()):
        message = f"a block of size {length} at index {{}} does not fit in axis {axis} with size {size}."
        fail_where(or_(lt(start, 0), lt(size - length, start)), IndexError, message, start)
    return starts


def _along(x: Array, axis: int, start: Any) -> list[Any]:
    return [start if other == canonical_axis(axis, x.ndim) else 0 for other in range(x.ndim)]


def dynamic_slice(
    operand: ArrayLike, start_indices: Any, slice_sizes: Ints, *, allow_negative_indices: bool | Sequence[bool] = True
) -> Array:
    """The block of `slice_sizes` at traced starts. Negative ones count from the end, and the block is moved to fit."""
    x, sizes = as_array(operand), sizes_of(slice_sizes)
    return indexing.dynamic_slice(x, _starts(x.shape, sizes, start_indices, allow_negative_indices), sizes)


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_slice` along one axis."""
    x = as_array(operand)
    sizes = list(x.shape)
    sizes[canonical_axis(axis, x.ndim)] = slice_size
    return dynamic_slice(x, _along(x, axis, start_index), sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Array:
    """The slice at a traced `index` along `axis`."""
    piece = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return piece if keepdims else squeeze(piece, [axis])


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Any, *, allow_negative_indices: bool | Sequence[bool] = True
) -> Array:
    """`operand` with the block `update` where `dynamic_slice` would read it."""
    x, update = matched(operand, update)
    return indexing.dynamic_update_slice(
        x, update, _starts(x.shape, update.shape, start_indices, allow_negative_indices)
    )


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_update_slice` with a start along one axis."""
    x = as_array(operand)
    return dynamic_update_slice(x, update, _along(x, axis, start_index), allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`operand` with `update`, which may lack `axis`, as its slice at a traced `index`."""
    x, update = matched(operand, update)
    update = update if update.ndim == x.ndim else expand_dims(update, [axis])
    return dynamic_update_slice_in_dim(x, update, index, axis, allow_negative_indices=allow_negative_indices)


def block_slice(src: ArrayLike, block_shape: Ints, index: Any, *, revisits_tile: bool = True) -> Array:
    """`dynamic_slice`, for the tiles of an `nd_loop`. `index` counts elements, and `revisits_tile` is only a hint."""
    return dynamic_slice(src, index, block_shape)


def block_update(dst: ArrayLike, tile: ArrayLike, index: Any, *, disjoint: bool = True) -> Array:
    """`dynamic_update_slice`, for the tiles of an `nd_loop`. `disjoint` is only a hint."""
    return dynamic_update_slice(dst, tile, index)
