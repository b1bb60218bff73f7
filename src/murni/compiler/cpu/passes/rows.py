"""A nest seen as rows that can be shared out, and how many of them make an efficient tile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, footprint, row_major, typical_stride
from murni.compiler.cpu.ir.nest import Mode, Nest
from murni.compiler.cpu.ir.nodes import Axis, Index, Value
from murni.compiler.cpu.target import Target


class Rows(NamedTuple):
    nest: Nest
    axes: tuple[Axis, ...]  # Flattened, these count the rows. They are all independent or all summed.
    total: int
    least: int  # The fewest rows that make an efficient tile,
    multiple: int  # and what their number should be a multiple of.
    touched: int  # Bytes, by all the rows together.
    partial_bytes: int  # If the rows are summed: of the sums that each task leaves.
    packs: int  # If each task of this product packs its own panels: the columns of all of them.

    @property
    def inner_sizes(self) -> list[int]:
        """How many rows one step along each axis but the last spans."""
        return row_major([axis.extent for axis in self.axes])[:-1]

    def cuts_cleanly(self, height: int) -> bool:
        """Whether tiles of this many rows are boxes, whose indices need no division inside them."""
        return all(height % size == 0 or size % height == 0 for size in self.inner_sizes)


def rows_of(nest: Nest, candidates: Sequence[Axis], target: Target, packs: int = 0) -> Rows:
    """`nest` with rows along as many of `candidates` as are of one kind."""
    summed = bool(candidates) and candidates[0] in nest.serial
    count = next((i for i, axis in enumerate(candidates) if (axis in nest.serial) != summed), len(candidates))
    results = sum(out.buffer.nbytes for out in nest.outputs if out.mode is Mode.REDUCE) if summed else 0
    if summed and (not results or (nest.factors and results > cost_model.SPLIT_SUM_BYTES)):
        count = results = 0
    axes = tuple(candidates[:count])
    total, (least, multiple) = math.prod([axis.extent for axis in axes]), _whole_vectors(nest, axes, target)
    own = [a for a in nest.accesses if axes and axes[0] in a.offset.axes]
    touched = sum([min(a.buffer.size, footprint(a.offset, nest.axes)) * a.buffer.dtype.itemsize for a in own])
    if results and nest.factors:
        cached = max(target.l2_bytes // cost_model.TILE_CACHE_SHARE, 4 * results) * total // max(touched, 1)
        fewest, most = cost_model.SPLIT_SUM_TERMS
        least = max(least, fewest, min(total // cost_model.SPLIT_SUM_TILES, cached, most))
    elif results:
        least = max(least, cost_model.PARTIAL_WORK * results // 4 * total // nest.points)
    elif axes and not suits_stream(nest, axes[0]):
        least = total
    elif axes and nest.factors:
        least = max(least, cost_model.TILE_ROWS_TO_PACK if packs else _product_rows(nest, axes, target))
    return Rows(nest, axes, total, least, multiple, touched, results, packs)


def streamed_weight(nest: Nest) -> Value | None:
    """The operand of a product of few rows that is worth fetching or decoding only once, and in long runs."""
    cold = (x for x in nest.factors if x.buffer.is_cold)
    weight = nest.decoded[1] if nest.decoded else max(cold, key=lambda x: footprint(x, nest.axes), default=None)
    return weight if weight and nest.points < cost_model.OWN_PANEL_ROWS[0] * footprint(weight, nest.axes) else None


def suits_stream(nest: Nest, axis: Axis) -> bool:
    """Whether tasks that share out `axis` leave a streamed weight, if there is one, in pieces that read well."""
    if (weight := streamed_weight(nest)) is None:
        return True
    largest = max(ex.loads_in(weight), key=lambda x: x.buffer.nbytes)
    outermost = by_stride([own for own in nest.axes if own in largest.axes], largest.offset)[:1]
    return axis in outermost if axis in nest.serial else axis in weight.axes


def least_rows(members: Sequence[Rows], rows: int, target: Target) -> int:
    """The least height of a tile for nests that have these `rows` in common."""
    least = max([-(-member.least // (member.total // rows)) for member in members])
    shared = [
        (member.total // rows, footprint(x, member.nest.axes) * x.dtype.itemsize)
        for member in members
        for x in member.nest.factors
        if x.axes.isdisjoint(member.axes)
    ]
    if 2 * sum(size for _, size in shared) > target.l2_bytes:
        least = max(least, cost_model.GROUP_ROWS // min(scale for scale, _ in shared))
    return least


def _whole_vectors(nest: Nest, axes: Sequence[Axis], target: Target) -> tuple[int, int]:
    """The least rows and their multiple, such that a tile keeps whole vectors along an axis that is contiguous."""
    large = [
        a.offset
        for a in nest.accesses
        if a.writes or cost_model.MINOR_SHARE * footprint(a.offset, nest.axes) > nest.points
    ]
    if nest.factors:  # Its vectors run where its operands are contiguous, even if the results must be scattered.
        suited = [
            a for a in nest.parallel_axes if all(_is_contiguous(x.offset, a) for x in nest.factors if a in x.axes)
        ]
        if suited and not any(_is_contiguous(nest.outputs[0].offset, axis) for axis in suited):
            large = [x.offset for x in nest.factors if not x.axes.isdisjoint(suited)]
    for position, axis in enumerate(axes):
        if any(_is_contiguous(offset, axis) for offset in large):
            width = min(cost_model.full_width(nest, target), axis.extent)
            is_long = axis.extent >= cost_model.MANY_TASKS * width
            weight = streamed_weight(nest)
            is_across = weight and not any(_is_contiguous(x.offset, axis) for x in ex.loads_in(weight))
            vectors = cost_model.TILE_VECTORS if (nest.factors and not is_across) or is_long else 1
            if nest.outputs[0].mode is Mode.UPDATE:
                vectors = max(vectors, cost_model.FALSE_SHARING_BYTES // target.vector_bytes)
            inner = math.prod(own.extent for own in axes[position + 1 :])
            if position and inner > 1 and axis.extent % width and not nest.factors:
                return inner * axis.extent, inner * axis.extent  # A transposed block cannot straddle two rows.
            multiple = width * inner
            return multiple * min(vectors, axis.extent // width), multiple
    return 1, 1


def _is_contiguous(offset: Index, axis: Axis) -> bool:
    """Also in pieces, as in a packed panel, but not through an index in memory."""
    if axis not in offset.axes or typical_stride(offset, axis) != 1:
        return False
    return ex.stride(offset, axis) is not None or not any(axis in x.axes for x in ex.loads_in(offset))


def _product_rows(nest: Nest, axes: tuple[Axis, ...], target: Target) -> int:
    """A tile must be tall enough to repay streaming the operand that all its rows share."""
    need = 1
    for x in nest.factors:
        if own := [axis for axis in axes if axis not in x.axes]:
            shared = footprint(x, nest.axes) // footprint(x, axes[: axes.index(own[0])]) * x.dtype.itemsize
            wanted = cost_model.TILE_ROWS_FROM_AFAR if 2 * shared > target.l2_bytes else cost_model.TILE_ROWS
            # Axes within a row that the shared operand also ignores already repay it.
            reuse = math.prod(a.extent for a in nest.axes if a not in x.axes and a not in axes)
            within = math.prod(a.extent for a in axes[axes.index(own[-1]) + 1 :])
            need = max(need, -(-min(wanted, math.prod(a.extent for a in own) * reuse) // reuse) * within)
    return need


def divisors(count: int) -> list[int]:
    """Of a huge number, only those that are small or large."""
    found = [n for n in range(1, min(math.isqrt(count), 1 << 16) + 1) if count % n == 0]
    return sorted({*found, *(count // n for n in found)})
