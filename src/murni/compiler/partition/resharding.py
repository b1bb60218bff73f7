"""Changing the layout of an array, and fetching the elements that lie beyond a device's own block."""

from collections.abc import Sequence

from murni.compiler.partition.choices import shared_prefix, used
from murni.compiler.partition.member import Local, Member, aligned, replaced
from murni.compiler.partition.signatures import PICK
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sharding import Axes, Layout
from murni.primitives.base import zero
from murni.primitives.elementwise import convert, lt, select
from murni.primitives.indexing import dynamic_slice
from murni.primitives.shapes import iota, move_axis, reshape, zeros
from murni.primitives.slicing import pad_axis, slice_axis

HALO = "elements that lie in a neighbour's block"
FAR = "last resort: elements move too far along a split axis for a halo"
_MAX_NEIGHBOURS = 4


def _resized(x: Array, dim: int, before: int, length: int) -> Array:
    """`length` elements along `dim`, of which those of `x` start at `before`. The others mean nothing."""
    first, last = min(max(-before, 0), x.shape[dim]), max(min(length - before, x.shape[dim]), 0)
    if first >= last:
        return zeros(x.type.with_shape(replaced(x.shape, dim, length)))
    return pad_axis(slice_axis(x, dim, first, last), zero(x.dtype), dim, before + first, length - before - last)


def _sliding(member: Member, x: Array, dim: int, axes: Axes, start: int, step: int, length: int) -> Array:
    """Of a local array, `length` elements from `start + coordinate * step`."""
    ends = (start, start + step * (member.parts(axes) - 1))
    x = _resized(x, dim, -min(ends), max(ends) - min(ends) + length)
    if not step:
        return x
    first = member.offset(axes, step, start - min(ends))
    return dynamic_slice(x, [first if d == dim else 0 for d in range(x.ndim)], replaced(x.shape, dim, length))


def fetch(member: Member, x: Local, dim: int, axes: Axes, start: int, step: int, length: int) -> Array:
    """For device i along `axes`, the `length` elements of `x` from `start + i * step`, or anything outside `x`.

    `x` is whole along `dim`, or split by the same axes. Then only the edges of the blocks travel.
    """
    block, count = x.array.shape[dim], member.parts(axes)
    if not x.layout[dim] or not x.array.size or not length:
        return _sliding(member, x.array, dim, axes, start, step, length)
    ends = (start, start + (step - block) * (count - 1))  # Relative to a device's own block.
    low, high = min(ends), max(ends) + length
    hops = [hop for hop in range(low // block, -(-high // block)) if abs(hop) < count]
    if len(hops) > _MAX_NEIGHBOURS:
        return fetch(member, gathered(member, x, dim, FAR), dim, axes, start, step, length)
    joined = zeros(x.array.type.with_shape(replaced(x.array.shape, dim, high - low)))
    for hop in hops:
        first = max(low, hop * block)
        piece = slice_axis(x.array, dim, first - hop * block, min(high - hop * block, block))
        piece = _resized(
            member.exchange("permute", piece, axes, HALO, -hop) if hop else piece, dim, first - low, high - low
        )
        # Unlike a concatenation, this fuses into its users.
        earlier = aligned(lt(iota(dtypes.int32, (high - low,), 0), first - low), dim, piece.ndim)
        joined = piece if hop == hops[0] else select(earlier, joined, piece)
    return _sliding(member, joined, dim, axes, start - low, step - block, length)


def _stacked(x: Array, dim: int, count: int, block: int) -> Array:
    """The blocks of `x` along `dim`, as the rows of a new first axis."""
    return move_axis(reshape(_resized(x, dim, 0, count * block), replaced(x.shape, dim, count, block)), dim, 0)


def _joined(stack: Array, dim: int) -> Array:
    shape = stack.shape[1:]
    return reshape(move_axis(stack, 0, dim), replaced(shape, dim, stack.shape[0] * shape[dim]))


def gathered(member: Member, x: Local, dim: int, reason: str, kept: int = 0, turn: int = 0) -> Local:
    """`x`, split along `dim` by only the first `kept` of its axes."""
    array = _joined(member.exchange("gather", x.array, x.layout[dim][kept:], reason, turn=turn), dim)
    return x.along(dim, array if kept else slice_axis(array, dim, 0, x.shape[dim]), x.layout[dim][:kept])


def _finer_block(member: Member, x: Local, dim: int, axes: Axes) -> int | None:
    """The block that `x` has once `axes` split it too, if its present blocks can be cut so."""
    block, count = x.array.shape[dim], member.parts(axes)
    return -(-block // count) if not x.layout[dim] or block % count == 0 else None


def settled(member: Member, x: Local, wish: Layout, reason: str) -> Local:
    """`x` with nothing pending. Where `wish` splits it by the pending axes, each device gets only its share."""
    for dim, (own, wanted) in enumerate(zip(x.layout, wish)):
        more = wanted[len(own) :]
        fits = x.kind in ("sum", PICK) and more and wanted[: len(own)] == own and set(more) <= set(x.pending)
        is_short = 2 * x.array.shape[dim] <= member.parts(more)  # Dealing out its padding would cost more.
        if fits and not is_short and (block := _finer_block(member, x, dim, more)) is not None:
            array = member.combined(_stacked(x.array, dim, member.parts(more), block), more, x.kind, reason, True)
            x = x.along(dim, array, wanted)._replace(pending=tuple(a for a in x.pending if a not in more))
    array = member.combined(x.array, x.pending, x.kind, reason) if x.pending else x.array
    return Local(array if x.narrow is None else convert(array, x.narrow), x.shape, x.layout)


def resharded(member: Member, x: Local, layout: Layout, blocks: Sequence[int], reason: str, turn: int = 0) -> Local:
    """`x` in `layout`, with a block of shape `blocks`. Cutting is free, so it comes first; gathering comes last."""

    def cut(x: Local) -> Local:
        for dim, (own, wanted) in enumerate(zip(x.layout, layout)):
            more = wanted[len(own) :]
            if more and wanted[: len(own)] == own and used(x.layout).isdisjoint(more):
                block = _finer_block(member, x, dim, more) if own else blocks[dim]
                if block is not None:
                    x = x.along(dim, _sliding(member, x.array, dim, more, 0, block, block), wanted)
        return x

    x = cut(x)
    for dim in range(len(layout)):
        own = x.layout[dim]
        other = layout.index(own) if own and own in layout else dim
        if other != dim and not x.layout[other]:
            dealt = _stacked(x.array, other, member.parts(own), blocks[other])
            array = slice_axis(_joined(member.exchange("all_to_all", dealt, own, reason), dim), dim, 0, x.shape[dim])
            x = cut(x._replace(array=array, layout=replaced(replaced(x.layout, dim, ()), other, own)))
    for dim, wanted in enumerate(layout):
        if (own := x.layout[dim]) and own != wanted:
            kept = len(shared_prefix(own, wanted))
            x = gathered(member, x, dim, reason, kept if kept == len(wanted) else 0, turn)
    x = cut(x)
    for dim, (axes, block) in enumerate(zip(layout, blocks)):
        if x.array.shape[dim] != block:
            x = x._replace(array=fetch(member, x, dim, axes, 0, block, block))
    return x
