"""Reductions of gathered rows, as in resampling, written as elementwise arithmetic on several gathers.

XLA's CPU compiler hands a reduction to a library, for which it first stores every term. This form is one loop.
"""

import functools
from collections.abc import Callable

from murni.compiler.stablehlo.lowering import Lowering
from murni.compiler.stablehlo.writing import Value
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import ELEMENTWISE
from murni.primitives.indexing import gather_p
from murni.primitives.shapes import transpose_p
from murni.primitives.slicing import slice_p

_MOST_PARTS = 32  # Each is a copy of the terms' code,
_MOST_STEPS = 8  # which may be this many operations.
_MANY_TERMS = 1 << 16  # Fewer stay in the cache.


def is_gathered(x: Value, axis: int) -> bool:
    """Whether `x` is large, and a few cheap operations on rows gathered along `axis`, which is not its last."""
    pending, seen, found = [(x, axis)], set[tuple[Value, int]](), False
    while pending and len(seen) <= _MOST_STEPS:
        if (place := pending.pop()) not in seen and (sources := _sources(*place)):
            seen.add(place)
            found |= place[0].primitive is gather_p
            pending += [(y, own) for y, own in sources if own is not None and y.type.size == x.type.size]
    return found and not pending and x.type.size >= _MANY_TERMS and x.shape[axis] > 1 and axis < x.ndim - 1


def _sources(x: Value, axis: int) -> list[tuple[Value, int | None]]:
    """Each operand with its axis that becomes `axis` of `x`, if parts of them are a cheap way to a part of `x`."""

    def lined_up(y: Value, rank: int) -> tuple[Value, int | None]:
        own = axis - rank + y.ndim
        return y, own if own >= 0 and y.shape[own] > 1 else None

    if x.primitive is transpose_p:
        return [(x.operands[0], x.params["order"][axis])]
    if x.primitive is gather_p and axis < (rank := len(broadcast_shapes(*(y.shape for y in x.operands[1:])))):
        return [(x.operands[0], None), *(lined_up(y, rank) for y in x.operands[1:])]
    if x.primitive in ELEMENTWISE and not getattr(x.primitive, "costly", False):
        return [lined_up(y, x.ndim) for y in x.operands]
    return []


def _part(lower: Lowering, whole: Value, axis: int, start: int, stop: int) -> Value:
    """A slice of `whole`, computed from slices of the indices."""

    @functools.cache
    def part(x: Value, axis: int | None) -> Value:
        if axis is None:
            return x
        if x.primitive and x.type.size == whole.type.size and (sources := _sources(x, axis)):
            return lower.apply(x.primitive, *(part(*source) for source in sources), **x.params)
        starts, limits = zip(*((start, stop) if own == axis else (0, size) for own, size in enumerate(x.shape)))
        return lower.apply(slice_p, x, starts=starts, limits=limits, strides=(1,) * x.ndim)

    return part(whole, axis)


def by_parts(
    lower: Lowering,
    x: Value,
    axis: int,
    widened: Callable[[Value], Value],
    combine: Callable[[Value, Value], Value],
    reduce: Callable[[Value], Value],
) -> Value:
    """`reduce(widened(x))`, where that is left only what remains of `axis` once equal parts are combined."""
    length, totals = x.shape[axis], []
    count = min(length, _MOST_PARTS)
    width = length // count
    for starts, size in ((range(0, count * width, width), width), (range(count * width, length), 1)):
        if parts := [widened(_part(lower, x, axis, start, start + size)) for start in starts]:
            totals.append(reduce(functools.reduce(combine, parts)))
    return lower.barrier(functools.reduce(combine, totals))  # Or a gather from it would compute it for each read.
