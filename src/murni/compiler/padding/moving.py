"""Rules for the operations that move elements. Where a place depends on a length, it is found at run time."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from murni.compiler.padding.padder import Padder, by_factors, fit, fit_axis, rule
from murni.core.array import Array
from murni.core.graph import Op
from murni.core.primitive import Rule
from murni.core.sizes import surely
from murni.core.sizes.arithmetic import greater
from murni.core.sizes.substitution import symbols_of
from murni.core.types import Shape
from murni.primitives.arithmetic import add, div, max_, min_, mul, sub
from murni.primitives.base import broadcast_shapes, zero
from murni.primitives.elementwise import gt, where
from murni.primitives.indexing import (
    dynamic_slice,
    dynamic_slice_p,
    dynamic_update_slice,
    dynamic_update_slice_p,
    gather,
    gather_p,
    scatter_p,
)
from murni.primitives.shapes import broadcast_to, iota, reshape, reshape_p, reverse, reverse_p, transpose
from murni.primitives.slicing import (
    Padding,
    concatenate,
    concatenate_p,
    pad_axis,
    pad_p,
    slice_axis,
    slice_p,
    window,
    window_p,
)


def _along_padded_axes(method: Rule) -> Rule:
    """An operation that leaves the padded axes alone stays as it is, so that later passes still know its patterns."""

    def choose(padder: Padder, op: Op, *operands: Array, **params: Any) -> Any:
        is_fixed = not symbols_of(*(value for name, value in params.items() if name != "limits")) & {*padder.lengths}
        plain = by_factors(padder, op, *operands, **params) if is_fixed else NotImplemented
        return method(padder, op, *operands, **params) if plain is NotImplemented else plain

    return choose


def _run_from(padder: Padder, x: Array, axis: int, start: Any, count: Any, fill: Any = None) -> Array:
    """`count` places along `axis` from `start`, which is a size. Those outside `x` hold `fill`."""
    fill, size = zero(x.dtype, x.type.weak) if fill is None else fill, x.shape[axis]
    if not padder.pads(start):
        if surely(0, start) and surely(start + count, size):
            return slice_axis(x, axis, start, start + count)
        return pad_axis(x, fill, axis, -start, start + count - size)
    before, after = greater(padder.capacity(-start), 0), greater(padder.capacity(start) + count - size, 0)
    x = pad_axis(x, fill, axis, before, after)
    starts = [padder.value(start + before) if own == axis else 0 for own in range(x.ndim)]
    return dynamic_slice(x, starts, [count if own == axis else whole for own, whole in enumerate(x.shape)])


@rule(slice_p)
@_along_padded_axes
def _slice(padder: Padder, op: Op, x: Array, starts: Shape, limits: Shape, strides: Shape) -> Any:
    if any(map(padder.pads, strides)):
        return NotImplemented
    if any(padder.pads(old) and old != new for old, new in zip(op.inputs[0].type.shape, op.output.type.shape)):
        x = padder.prefix(x, op.inputs[0].type.shape)
    for axis, (start, stride, count) in enumerate(zip(starts, strides, padder.type(op.output.type).shape)):
        x = _run_from(padder, x, axis, start, (count - 1) * stride + 1 if count else 0)
        x = slice_axis(x, axis, 0, x.shape[axis], stride)
    return x


@rule(reverse_p)
@_along_padded_axes
def _reverse(padder: Padder, op: Op, x: Array, axes: tuple[int, ...]) -> Array:
    shape = op.output.type.shape
    x = reverse(padder.prefix(x, shape), axes)
    for axis in axes:
        x = _run_from(padder, x, axis, x.shape[axis] - shape[axis], x.shape[axis])
    return x


@rule(pad_p)
@_along_padded_axes
def _pad(padder: Padder, op: Op, x: Array, value: Array, padding: Padding) -> Any:
    if any(padder.pads(between) for _, _, between in padding):
        return NotImplemented
    shape, goal = op.inputs[0].type.shape, padder.type(op.output.type).shape
    x = padder.masked(
        padder.prefix(x, shape), shape, [a for a, own in enumerate(padding) if not surely(own[1], 0)], value
    )
    for axis, (before, _, between) in enumerate(padding):
        x = _run_from(padder, pad_axis(x, value, axis, 0, 0, between), axis, -before, goal[axis], value)
    return x


@rule(concatenate_p)
def _concatenate(padder: Padder, op: Op, *pieces: Array, axis: int) -> Array:
    sizes = [atom.type.shape[axis] for atom in op.inputs]
    if not any(map(padder.pads, sizes[:-1])):
        return concatenate(pieces, axis)
    count, ends = padder.room(op.output.type.shape[axis]), [*itertools.accumulate(sizes)]
    placed = [
        _run_from(padder, padder.prefix(x, atom.type.shape), axis, size - end, count)
        for x, atom, size, end in zip(pieces, op.inputs, sizes, ends)
    ]
    result = placed.pop()
    for x, end in reversed([*zip(placed, ends)]):
        result = where(padder.inside(end, count, x.ndim - 1 - axis), x, result)
    return result


@rule(window_p)
@_along_padded_axes
def _window(padder: Padder, op: Op, x: Array, axis: int, size: Any, stride: int, dilation: int) -> Any:
    if padder.pads(stride) or padder.pads(dilation):
        return NotImplemented
    count, size = padder.room(op.output.type.shape[axis]), padder.room(size)
    x = fit_axis(padder.prefix(x, op.inputs[0].type.shape), axis, (count - 1) * stride + (size - 1) * dilation + 1)
    return window(x, axis, size, stride, dilation)


def _runs(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that hold the same elements in both shapes, without axes of one element."""
    old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
    while old or new:
        counts = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        i, j = next(((i, j) for i, j in counts if math.prod(old[:i]) == math.prod(new[:j])), (len(old), len(new)))
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def _head(padder: Padder, run: Shape) -> int:
    """How many axes reach to the last padded one. If that is the first, the real elements lie together."""
    return max(padder.padded_axes(run), default=0) + 1


def _lies_alike(padder: Padder, before: Shape, after: Shape) -> bool:
    rooms = [math.prod(map(padder.room, run)) for run in (before, after)]
    return _head(padder, before) == _head(padder, after) == 1 and rooms[0] == rooms[1]


def _picked(x: Array, indices: Sequence[Array], first: int) -> Array:
    """`gather` along the axes from `first` on, with the new axes in their place."""
    found, count = gather(x, indices, range(first, first + len(indices))), max(index.ndim for index in indices)
    return transpose(found, [*range(count, count + first), *range(count), *range(count + first, found.ndim)])


def _merged(padder: Padder, x: Array, first: int, sizes: Shape) -> Array:
    """Axes of these real `sizes` as one, without the gaps that their padding would leave."""
    dtype = padder.index_dtype(whole := math.prod(sizes))
    rest, indices = iota(dtype, (padder.room(whole),), 0), list[Array]()
    for size in sizes[:0:-1]:
        length = max_(padder.value(size, dtype), 1)
        indices, rest = [sub(rest, mul(quotient := div(rest, length), length)), *indices], quotient
    return _picked(x, [rest, *indices], first)


def _split(padder: Padder, x: Array, axis: int, sizes: Shape) -> Array:
    dtype, grid = padder.index_dtype(math.prod(sizes)), [*map(padder.room, sizes)]
    places = (mul(iota(dtype, grid, n), padder.value(math.prod(sizes[n + 1 :]), dtype)) for n in range(len(sizes)))
    return _picked(x, [functools.reduce(add, places)], axis)


@rule(reshape_p)
def _reshape(padder: Padder, op: Op, x: Array, shape: Shape) -> Array:
    goal, old = padder.type(op.output.type).shape, op.inputs[0].type.shape
    if not x.size or not math.prod(goal):
        return broadcast_to(zero(x.dtype), goal)
    runs = [*_runs(old, shape)]
    if math.prod(goal) == x.size and all(_lies_alike(padder, *run) for run in runs):
        return reshape(x, goal)
    done, x = list[Any](), reshape(padder.prefix(x, old), [padder.room(size) for before, _ in runs for size in before])
    for number, (before, after) in enumerate(runs):
        axis, later = len(done), [padder.room(size) for own, _ in runs[number + 1 :] for size in own]
        if before != after:
            if (head := _head(padder, before)) > 1:
                x = _merged(padder, x, axis, before[:head])
            head = _head(padder, after)
            rows, tail = padder.room(math.prod(after[:head])), after[head:]
            x = reshape(x, [*done, math.prod(x.shape[axis : x.ndim - len(later)]), *later])
            x = reshape(fit_axis(x, axis, rows * math.prod(tail)), [*done, rows, *tail, *later])
            if head > 1:
                x = _split(padder, padder.prefix(x, (*[0] * axis, math.prod(after[:head]))), axis, after[:head])
        done += map(padder.room, after)
    return reshape(x, goal)


@rule(gather_p)
def _gather(padder: Padder, op: Op, x: Array, *indices: Array, axes: tuple[int, ...]) -> Array:
    shape, places = op.inputs[0].type.shape, list(indices)
    for number, (index, axis) in enumerate(zip(op.inputs[1:], axes)):
        if padder.pads(shape[axis]) and padder.counted_axis(index, shape[axis]) is None:
            places[number] = min_(places[number], padder.value(shape[axis] - 1, index.type.dtype))
    found = gather(padder.prefix(x, shape), places, axes)
    for axis in axes:
        if padder.pads(shape[axis]) and not surely(1, shape[axis]):
            found = where(gt(padder.value(shape[axis]), 0), found, zero(x.dtype, x.type.weak))
    return found


@rule(scatter_p)
def _scatter(padder: Padder, op: Op, x: Array, updates: Array, *indices: Array, **params: Any) -> Any:
    """Padded updates go out of range, unless their own position takes them to the padding of `x`."""
    shape, atoms = op.inputs[0].type.shape, op.inputs[2:]
    grid = broadcast_shapes(*(atom.type.shape for atom in atoms))
    counted = [padder.counted_axis(atom, shape[axis]) for atom, axis in zip(atoms, params["axes"])]
    places = [
        i if own is not None else padder.prefix(i, atom.type.shape) for i, atom, own in zip(indices, atoms, counted)
    ]
    if strays := [axis for axis in padder.padded_axes(grid) if axis - len(grid) not in counted]:
        first = counted.index(None) if None in counted else 0
        places[first] = padder.masked(broadcast_to(places[first], updates.shape[: len(grid)]), grid, strays, -1)
    return op.apply([x, padder.prefix(updates, op.inputs[1].type.shape), *places])


def _blocks(padder: Padder, x: Array, shape: Shape, sizes: Shape, starts: Sequence[Array]) -> tuple[Array, list[Array]]:
    """`x` with room for a padded block wherever the real one fits, and the starts at which that does."""
    fitted, room = list(starts), list(x.shape)
    for axis, (whole, size, start) in enumerate(zip(shape, sizes, starts)):
        if whole != size and (padder.pads(whole) or padder.pads(size)):
            fitted[axis] = min_(start, padder.value(whole - size, start.dtype))
            room[axis] = greater(room[axis], padder.capacity(whole - size) + padder.room(size))
    return fit(x, room), fitted


@rule(dynamic_slice_p)
def _dynamic_slice(padder: Padder, op: Op, x: Array, *starts: Array, sizes: Shape) -> Array:
    shape = op.inputs[0].type.shape
    return dynamic_slice(*_blocks(padder, padder.prefix(x, shape), shape, sizes, starts), [*map(padder.room, sizes)])


@rule(dynamic_update_slice_p)
def _dynamic_update_slice(padder: Padder, op: Op, x: Array, update: Array, *starts: Array) -> Array:
    shape, sizes = (atom.type.shape for atom in op.inputs[:2])
    x, fitted = _blocks(padder, x, shape, sizes, starts)
    if partial := [axis for axis in padder.padded_axes(sizes) if sizes[axis] != shape[axis]]:
        update = padder.masked(update, sizes, partial, dynamic_slice(x, fitted, update.shape))
    return dynamic_update_slice(x, update, fitted)
