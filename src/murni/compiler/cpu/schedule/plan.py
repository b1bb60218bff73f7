"""A nest's schedule: all the choices of how it runs, which `to_loops.py` then spells out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride
from murni.compiler.cpu.ir.nest import Access, Mode, Nest
from murni.compiler.cpu.ir.nodes import Axis, Load
from murni.compiler.cpu.schedule import decoding, prefetch, register_tile, vectorize
from murni.compiler.cpu.target import Target


class Schedule(NamedTuple):
    vector: Axis | None
    lanes: int
    unroll: dict[Axis, int]
    order: list[Axis]  # The independent axes, outermost first. Serial axes run inside them.
    block: int | None = None  # The outermost serial axis is cut into blocks of this length, run outermost.
    transposed: Axis | None = None  # Loads that are contiguous along this axis are read in blocks and transposed.
    distant: Sequence[Load] = ()  # Each is asked for some steps of the sum ahead.
    panels: prefetch.Panels | None = None
    prefetches_results: bool = False  # A register tile asks for the lines that it will write before it starts.
    looked_up: Sequence[Access] = ()  # Rows that indices in memory choose. Each is asked for some steps ahead.
    stepped: Sequence[tuple[Access, Axis]] = ()  # Each is asked for some steps of an enclosing loop ahead.
    has_edges: bool = False  # The first and last vectors get code of their own, so that those between test no bounds.
    in_line: Collection[Axis] = ()  # Unrolled serial axes whose copies share their accumulators.
    groups: decoding.Groups | None = None
    streams: Sequence[tuple[Load, int]] = ()  # Each is asked for this many elements ahead.


def schedule(nest: Nest, target: Target, runs: int) -> Schedule:
    """`runs` says how often the nest runs in one call, and so how much code it deserves."""
    vector = vectorize.choose_vector(nest, target)
    lanes = vectorize.choose_lanes(nest, vector, target, runs) if vector else 1
    if any(out.mode is Mode.REDUCE for out in nest.outputs) and nest.serial:
        return _of_sums(nest, vector, lanes, target, runs)
    order = by_stride(nest.parallel_axes, nest.outputs[0].offset)
    order.sort(key=lambda axis: axis is vector)
    if nest.serial:  # Independent chains side by side hide the latency of each.
        unroll = dict.fromkeys(order[-1:], cost_model.CHAINS)
        return Schedule(vector, lanes, unroll, order, looked_up=prefetch.looked_up_rows(nest, vector, target))
    if vector is None:
        return Schedule(vector, lanes, vectorize.unrolled_alternatives(nest, vector, runs), order)
    for x in nest.loads:
        if ex.stride(x.offset, vector) not in (None, 0, 1) and (across := vectorize.transposing_axis(nest, x, lanes)):
            return Schedule(vector, lanes, {across: lanes}, order, transposed=across)
    unroll = vectorize.unrolled_alternatives(nest, vector, runs)
    stepped, has_edges = prefetch.later_steps(nest, vector, target), vectorize.has_edges(nest, vector, lanes, runs)
    return Schedule(vector, lanes, unroll, order, stepped=stepped, has_edges=has_edges)


def _of_sums(nest: Nest, vector: Axis | None, lanes: int, target: Target, runs: int) -> Schedule:
    groups, in_line = decoding.groups(nest, vector), decoding.in_line(nest, vector)
    unroll = register_tile.register_tile(groups.unscaled if groups else nest, vector, lanes, target, runs, in_line)
    order = register_tile.reuse_order(nest, vector, target)
    block = register_tile.cache_block(nest, vector, lanes, unroll, target)
    plan = Schedule(vector, lanes, unroll, order, block, distant=prefetch.distant_operands(nest, vector))
    plan = plan._replace(in_line=[*in_line], groups=groups, streams=prefetch.streams(nest, vector, lanes, unroll))
    if not (nest.factors and vector and vector in order):
        return plan
    panels, out = prefetch.panels(nest, order, vector, lanes, unroll, target), nest.outputs[0]
    is_far = panels is not None and out.buffer.nbytes > target.l2_bytes and ex.stride(out.offset, vector) == 1
    return plan._replace(panels=panels, prefetches_results=is_far)
