"""Rules for operations that only move elements. Broadcasts sink toward their users, so work stays small.

exp(broadcast(x))  ->  broadcast(exp(x))
"""

import itertools
import math
from typing import Any

from murni.compiler.rewriting import Rewriter, Rules, identity
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.sizes import count_steps, estimate, is_symbolic
from murni.core.types import Shape
from murni.primitives import arithmetic
from murni.primitives.base import broadcast_shapes, zero
from murni.primitives.elementwise import ELEMENTWISE, or_
from murni.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from murni.primitives.reductions import identity as neutral
from murni.primitives.reductions import reduce, reduce_p
from murni.primitives.shapes import (
    broadcast,
    broadcast_p,
    broadcast_to,
    full,
    reshape,
    reshape_p,
    reverse,
    reverse_p,
    transpose,
    transpose_p,
)
from murni.primitives.slicing import (
    changes_axis,
    concatenate,
    concatenate_p,
    pad_p,
    slice_,
    slice_axis,
    slice_p,
    window_p,
)

RULES = Rules()


def unbroadcast(rewriter: Rewriter, x: Array) -> Array:
    """The smallest array of the same rank that broadcasts to `x`."""
    if not (made := rewriter.made(x, broadcast_p)):
        return x
    sizes = dict(zip(made.params["axes"], made.operands[0].shape))
    return reshape(made.operands[0], [sizes.get(axis, 1) for axis in range(x.ndim)])


@RULES.on(reshape_p, transpose_p, reverse_p, slice_p, window_p, gather_p, dynamic_slice_p)
def view_of_uniform(rewriter: Rewriter, x: Array, *indices: Array, **params: Any) -> Array | None:
    if (value := rewriter.uniform(x)) is None:
        return None
    return broadcast_to(value, rewriter.primitive.infer(x.type, *(i.type for i in indices), **params).shape)


@RULES.on(*ELEMENTWISE)
def sink_broadcasts(rewriter: Rewriter, *operands: Array, **params: Any) -> Array | None:
    if not any(rewriter.made(x, broadcast_p) or (type(x) is Concrete and x.ndim) for x in operands):
        return None
    primitive = rewriter.primitive
    small = [unbroadcast(rewriter, x) if (value := rewriter.uniform(x)) is None else value for x in operands]
    if all(new is old for new, old in zip(small, operands)):
        return None
    return broadcast_to(primitive.bind(*small, **params), broadcast_shapes(*(x.shape for x in operands)))


@RULES.on(broadcast_p)
def merge_broadcasts(rewriter: Rewriter, x: Array, shape: Shape, axes: tuple[int, ...]) -> Array | None:
    if inner := rewriter.made(x, broadcast_p):
        return broadcast(inner.operands[0], shape, [axes[axis] for axis in inner.params["axes"]])
    if x.ndim and (value := rewriter.uniform(x)) is not None:
        return broadcast_to(value, shape)
    return reshape(x, shape) if x.size and x.size == math.prod(shape) else None


@RULES.on(reshape_p)
def merge_reshapes(rewriter: Rewriter, x: Array, shape: Shape) -> Array | None:
    if inner := rewriter.made(x, reshape_p):
        return reshape(inner.operands[0], shape)
    if not rewriter.made(x, broadcast_p):
        return None
    if is_symbolic(*shape) and [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
        kept = iter([own for own, whole in zip(unbroadcast(rewriter, x).shape, x.shape) if whole != 1])
        return broadcast_to(reshape(unbroadcast(rewriter, x), [1 if n == 1 else next(kept) for n in shape]), shape)
    # A reshape passes a broadcast if it never merges a repeated axis with a real one.
    small, sizes, position = unbroadcast(rewriter, x), [], 1
    ends = list(itertools.accumulate(x.shape, lambda a, b: a * b))
    for size in shape:
        starts = [1, *ends]
        spanned = [a for a, end in enumerate(ends) if starts[a] < position * size and end > position and x.shape[a] > 1]
        repeated = {small.shape[axis] == 1 for axis in spanned}
        if len(repeated) > 1 and size > 1:
            return None
        sizes.append(1 if True in repeated else size)
        position *= size
    return broadcast_to(reshape(small, sizes), shape) if math.prod(sizes) == small.size else None


@RULES.on(transpose_p)
def merge_transposes(rewriter: Rewriter, x: Array, order: tuple[int, ...]) -> Array | None:
    shape = [x.shape[axis] for axis in order]
    if inner := rewriter.made(x, transpose_p):
        return transpose(inner.operands[0], [inner.params["order"][axis] for axis in order])
    if rewriter.made(x, broadcast_p):
        return broadcast_to(transpose(unbroadcast(rewriter, x), order), shape)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else None


@RULES.on(slice_p)
def slice_of_pieces(rewriter: Rewriter, x: Array, starts: Shape, limits: Shape, strides: Shape) -> Array | None:
    if rewriter.made(x, broadcast_p):
        small = unbroadcast(rewriter, x)
        bounds = [bound if size != 1 else (0, 1, 1) for *bound, size in zip(starts, limits, strides, small.shape)]
        return broadcast_to(slice_(small, *zip(*bounds)), [count_steps(*b) for b in zip(starts, limits, strides)])
    if joined := rewriter.made(x, concatenate_p):
        axis, offset = joined.params["axis"], 0
        for piece in joined.operands:
            if offset <= starts[axis] and limits[axis] <= offset + piece.shape[axis]:
                shifted = ([n - offset * (i == axis) for i, n in enumerate(bound)] for bound in (starts, limits))
                return slice_(piece, *shifted, strides)  # type: ignore[call-arg]
            offset += piece.shape[axis]
    return None


@RULES.on(slice_p)
def slice_of_reversed(rewriter: Rewriter, x: Array, starts: Shape, limits: Shape, strides: Shape) -> Array | None:
    """Only what is kept is reversed. Along a split axis, a reversal moves all of its operand."""
    if not (made := rewriter.made(x, reverse_p)) or x.type.is_symbolic:
        return None
    if not all(places := [range(*bounds) for bounds in zip(starts, limits, strides)]):
        return None
    for axis in made.params["axes"]:
        places[axis] = range(x.shape[axis] - 1 - places[axis][-1], x.shape[axis] - starts[axis], strides[axis])
    kept = slice_(made.operands[0], [own.start for own in places], [own.stop for own in places], strides)
    return reverse(kept, [axis for axis in made.params["axes"] if kept.shape[axis] > 1])


@RULES.on(reduce_p)
def reduce_repeated(rewriter: Rewriter, x: Array, kind: str, axes: tuple[int, ...]) -> Array | None:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not x.size:
        return full(shape, neutral(kind, x.dtype), x.dtype)
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    small = unbroadcast(rewriter, x)
    count = math.prod(x.shape[axis] // small.shape[axis] for axis in axes)
    if small is x or (count != 1 and (kind in ("prod", "xor") or (kind == "sum" and x.dtype.itemsize < 4))):
        return None
    if kind == "sum" and dtypes.is_integer(x.dtype) and estimate(count) >= 2**31:
        return None
    result = reduce(small, kind, axes)
    return broadcast_to(arithmetic.mul(result, count) if kind == "sum" else result, shape)


@RULES.on(concatenate_p)
def trivial_pieces(rewriter: Rewriter, *pieces: Array, axis: int) -> Array | None:
    if not all(piece.size for piece in pieces):
        return concatenate([piece for piece in pieces if piece.size], axis)
    values = [rewriter.uniform(piece) for piece in pieces]
    if all(value is not None and identity(value) == identity(values[0]) for value in values):
        return broadcast_to(values[0], concatenate_p.infer(*(p.type for p in pieces), axis=axis).shape)  # type: ignore[arg-type]
    return None


@RULES.on(pad_p)
def trivial_padding(rewriter: Rewriter, x: Array, value: Array, padding: Any) -> Array | None:
    if not any(map(changes_axis, padding)):
        return x
    inner = rewriter.uniform(x)
    if not x.size or (inner is not None and identity(inner) == identity(value)):
        return broadcast_to(value, pad_p.infer(x.type, value.type, padding=padding).shape)
    return None


@RULES.on(dynamic_slice_p)
def static_start(rewriter: Rewriter, x: Array, *starts: Any, sizes: Shape) -> Array | None:
    if not all(type(start) is Concrete or size == whole for start, size, whole in zip(starts, sizes, x.shape)):
        return None
    first = [
        0 if size == whole else min(max(int(s), 0), whole - size) for s, size, whole in zip(starts, sizes, x.shape)
    ]
    return slice_(x, first, [start + size for start, size in zip(first, sizes)])


@RULES.on(dynamic_update_slice_p, scatter_p)
def trivial_update(rewriter: Rewriter, x: Array, update: Array, *_: Array, **params: Any) -> Array | None:
    return x if not update.size else update if not params and update.shape == x.shape else None


def _pieces(rewriter: Rewriter, x: Array) -> tuple[int, list[tuple[int, int, Array]]] | None:
    """If `x` is zero but for some runs along one axis: that axis, and each run's start, end and contents."""
    if padded := rewriter.made(x, pad_p):
        axes = [axis for axis, widths in enumerate(padded.params["padding"]) if changes_axis(widths)]
        before, after, between = padded.params["padding"][axes[0]]
        if len(axes) == 1 and min(before, after) >= 0 and not between and rewriter.equals(padded.operands[1], 0):
            return axes[0], [(before, x.shape[axes[0]] - after, padded.operands[0])]
    if joined := rewriter.made(x, concatenate_p):
        axis = joined.params["axis"]
        ends = itertools.accumulate(piece.shape[axis] for piece in joined.operands)
        return axis, [(e - p.shape[axis], e, p) for p, e in zip(joined.operands, ends) if not rewriter.equals(p, 0)]
    return None


@RULES.on(arithmetic.add, or_)
def join_disjoint(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    """The gradient of a split is a sum of padded pieces that do not overlap, which is their concatenation."""
    if x.shape != y.shape or not (first := _pieces(rewriter, x)) or not (second := _pieces(rewriter, y)):
        return None
    axis, runs = first[0], sorted(first[1] + second[1], key=lambda run: run[0])
    if axis != second[0] or len(runs) > 64 or any(a[1] > b[0] for a, b in zip(runs, runs[1:])):
        return None
    nothing, pieces, position = broadcast_to(zero(x.dtype), x.shape), [], 0
    for start, end, piece in runs:
        pieces += [slice_axis(nothing, axis, position, start), piece]
        position = end
    return concatenate([*pieces, slice_axis(nothing, axis, position, x.shape[axis])], axis)
