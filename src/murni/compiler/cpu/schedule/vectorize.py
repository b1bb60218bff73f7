"""Vectorisation: the axis of a nest along which vectors cost least, and how wide they are.

for i < 100, j < 3: y[3*i + j] = f(x[i + 100*j])   ->   vectors of 16 along i, stored with a stride of 3
"""

import functools
import itertools
import math
from collections.abc import Callable

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.cost_model import full_width
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import footprint
from murni.compiler.cpu.ir.loop import Write
from murni.compiler.cpu.ir.nest import Mode, Nest, Output
from murni.compiler.cpu.ir.nodes import Apply, Axis, Clamp, Index, Lane, Load, Mod, Node, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.target import Target
from murni.core.dtypes import DType, bool_, float32, float64


def lanes_for(axis: Axis, width: int) -> int:
    return min(width, 1 << (axis.extent - 1).bit_length())


def lane_stride(offset: Index, axis: Axis, lanes: int) -> int | None:
    """The distance between neighbouring lanes, or None if it varies."""
    exact = ex.stride(offset, axis)
    if exact is not None:
        return exact
    lane = Lane(lanes)
    return ex.stride(ex.substituter({axis: ex.axis("vector", -(-axis.extent // lanes)) * lanes + lane})(offset), lane)


def is_spread(step: int | None, dtype: DType, target: Target) -> bool:
    """Whether a shuffle and a masked store replace a scatter."""
    return step in range(2, cost_model.SHUFFLED_STRIDE + 1) and dtype in (float32, float64) and target.has_avx512


def is_pair(first: Output | Write, second: Output | Write) -> bool:
    """Whether two stores go to neighbouring elements. With a stride of two, they are then shuffled into one."""
    return first.buffer is second.buffer and first.offset + 1 is second.offset and first.buffer.dtype != bool_


def transposing_axis(nest: Nest, x: Load, lanes: int) -> Axis | None:
    """The axis along which `x` is contiguous, if reading it in blocks and transposing those beats a gather."""
    body = itertools.accumulate(cost_model.of_node(y) for y in nest.nodes if isinstance(y, Value))
    if lanes < 4 or nest.serial or any(so_far > cost_model.TRANSPOSED_BODY for so_far in body):
        return None
    return next((a for a in nest.axes if ex.stride(x.offset, a) == 1 and 2 * a.extent >= lanes), None)


def choose_vector(nest: Nest, target: Target, pack_share: Callable[[Load], float] = lambda _: math.inf) -> Axis | None:
    """None if scalar code costs less. One run pays `pack_share` of the cost of packing a load."""
    width = full_width(nest, target)
    arithmetic = max(1, sum(cost_model.of_node(x) for x in nest.nodes if isinstance(x, Value)))
    paired = {out for pair in itertools.pairwise(nest.outputs) if is_pair(*pair) for out in pair}

    @functools.cache
    def cost(axis: Axis) -> float:
        lanes = lanes_for(axis, width)
        per_point = -(-axis.extent // lanes) / axis.extent
        total = nest.points * per_point * arithmetic
        for x in nest.loads:
            step = lane_stride(x.offset, axis, lanes) if axis in x.axes else 0
            distinct, every = footprint(x, nest.axes) * per_point, nest.points * per_point
            reads = distinct if nest.factors else every  # A product's register tile shares its loads.
            if step not in (0, 1):
                each = 2 * abs(step) if step and abs(step) <= cost_model.SHUFFLED_STRIDE else 2 * lanes
                each = min(each, cost_model.TRANSPOSE_COST) if step and transposing_axis(nest, x, lanes) else each
                reads = min(every * each, reads + distinct * cost_model.PACK_COST * pack_share(x))
            total += 0 if nest.factors and step == 0 else reads
        for out in nest.outputs:
            written = footprint(out.offset, nest.axes) if out.mode is Mode.REDUCE else nest.points
            if axis in nest.serial and out.mode is Mode.REDUCE:
                total += written * 2 * lanes.bit_length()
            else:
                step = lane_stride(out.offset, axis, lanes)
                spread = 3 * (step if step and is_spread(step, out.buffer.dtype, target) else lanes)
                is_shuffled = step == -1 or (step == 2 and out in paired)
                total += written * per_point * (1 if step == 1 else 2 if is_shuffled else spread)
        return total

    best = min(reversed(cost_model.vector_axes(nest)), key=cost, default=None)
    return best if best and cost(best) < nest.points * (arithmetic + len(nest.loads) + len(nest.outputs)) else None


def choose_lanes(nest: Nest, vector: Axis, target: Target, runs: int) -> int:
    """A long chain of arithmetic waits on itself, so vectors that are two registers wide run two chains in step."""
    width, depth = full_width(nest, target), max(map(cost_model.of_node, nest.nodes))
    interleaves = (
        depth >= cost_model.LONG_CHAIN
        and nest.points * runs >= cost_model.INTERLEAVED_POINTS
        and (vector.extent % (2 * width) == 0 or vector.extent > 16 * width)
        and all(lane_stride(access.offset, vector, width) in (0, 1) for access in nest.accesses)
    )
    return lanes_for(vector, 2 * width if interleaves else width)


def _repays_copies(nest: Nest, runs: int) -> bool:
    return nest.points * runs >= cost_model.PEELED_POINTS * len(nest.nodes)


def _is_test(x: Node, *ops: Opcode) -> bool:
    return type(x) is Apply and x.op in ops


def unrolled_alternatives(nest: Nest, vector: Axis | None, runs: int) -> dict[Axis, int]:
    """A short axis that chooses between expressions is unrolled, so that each copy computes only its own."""
    if not _repays_copies(nest, runs):
        return {}
    tests = (x for x in nest.nodes if _is_test(x, Opcode.LE, Opcode.LT, Opcode.EQ) and len(x.axes) == 1)
    choosing = (axis for x in tests for axis in nest.axes if axis in x.axes and axis is not vector)
    short = (axis for axis in choosing if axis.extent <= cost_model.ALTERNATIVES)
    return {axis: axis.extent for axis in itertools.islice(short, 1)}


def has_edges(nest: Nest, vector: Axis, lanes: int, runs: int) -> bool:
    """Whether a test of the position along `vector` has one answer everywhere but in the outermost vectors."""
    inside = vector.extent // lanes - 2
    if inside < cost_model.PEELED_VECTORS or not _repays_copies(nest, runs):
        return False
    change: Callable[..., Node] = ex.substituter({vector: ex.axis("inside", inside * lanes) + lanes})
    tests = (x for x in nest.nodes if type(x) in (Clamp, Mod) or _is_test(x, Opcode.LE, Opcode.LT))
    return any(type(change(x)) is not type(x) for x in tests if x.axes == {vector})
