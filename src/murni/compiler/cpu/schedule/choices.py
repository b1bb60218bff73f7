"""How one nest runs: its vector axis, its register tile, its loop order and its cache blocks, all chosen by cost.

A matrix product is not special here. Its register kernel is what these rules make of a sum over two reused loads.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import mul
from typing import Any, NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, footprint, typical_stride
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.nest import PRODUCTS, Access, Mode, Nest
from murni.compiler.cpu.target import Target
from murni.core.dtypes import DType, float32, float64

SHUFFLED_STRIDE = 4  # Up to this stride, one wide load and a shuffle replace a gather.
LOOKUP_STEPS = 16
_MAX_TERMS = 2048  # No accumulator adds more terms than this in a row, which bounds rounding error.
_L1_BYTES = 32 << 10
_DISTANT_BYTES, _PREFETCHED_STEPS = 512, 24
_FEWEST_SWEEPS = 4
_STREAMED_ROWS = 16  # How many distant rows the hardware prefetches well at once.
_TRANSPOSED_BODY = 16  # The largest expression that is worth repeating for every row of a transposed block.
_LONG_CHAIN, _WORTH_INTERLEAVING = 16, 1 << 15  # Instructions; points in a call.
_MOST_COPIES = 4
_UNROLLED_BODY = 64  # Instructions. A longer loop body keeps the processor busy by itself.
_CYCLES_PER_INSTRUCTION_COMPILED = 3
_FEWEST_INSIDE, _WORTH_PEELING = 4, 1 << 13  # Vectors; points in a call for each node of the body.


class Panels(NamedTuple):
    """A product that sweeps one panel of `load` for every tile of `rows`, and then takes the next `along` an axis.

    The first sweep would wait for memory, so the next panel is asked for meanwhile, `pace` elements at each step.
    """

    load: Node
    along: Node
    rows: list[Node]
    width: int
    pace: int


class Schedule(NamedTuple):
    vector: Node | None
    lanes: int
    unroll: dict[Node, int]
    order: list[Node]  # The independent axes, outermost first. Serial axes run inside them.
    block: int | None = None  # The outermost serial axis is cut into blocks of this length, run outermost.
    transposed: Node | None = None  # Loads that are contiguous along this axis are read in blocks and transposed.
    prefetched: Sequence[tuple[Node, int]] = ()  # Loads, and how many innermost steps ahead to ask for them.
    panels: Panels | None = None
    prefetches_results: bool = False  # A register tile asks for the lines that it will write before it starts.
    looked_up: Sequence[Access] = ()  # Rows that indices in memory choose. Each is asked for some steps ahead.
    has_edges: bool = False  # The first and last vectors get code of their own, so that those between test no bounds.


def full_width(nest: Nest, target: Target) -> int:
    types = [x.dtype for x in nest.nodes if x.dtype is not None and x.op not in ("value", "const")]
    sizes = [d.itemsize for d in types if d.kind == "f"] or [d.itemsize for d in types]
    return target.vector_bytes // max([4, *sizes, *(out.buffer.dtype.itemsize for out in nest.outputs)])


def lanes_for(axis: Node, width: int) -> int:
    return min(width, 1 << (axis.extent - 1).bit_length())


def lane_stride(offset: Node, axis: Node, lanes: int) -> int | None:
    """The distance between neighbouring lanes, or None if it varies."""
    exact = ex.stride(offset, axis)
    if exact is not None:
        return exact
    lane = ex.lane(lanes)
    return ex.stride(ex.substituter({axis: ex.axis("vector", -(-axis.extent // lanes)) * lanes + lane})(offset), lane)


def is_spread(step: Any, dtype: DType, target: Target) -> bool:
    """Whether a shuffle and a masked store replace a scatter. Only AVX-512's masked stores are fast enough."""
    return step in range(2, SHUFFLED_STRIDE + 1) and dtype in (float32, float64) and target.vector_bytes == 64


def _contiguous_axis(nest: Nest, x: Node, lanes: int) -> Node | None:
    if len(x.args) > 1 or lanes < 4 or nest.serial or sum(map(cost_model.of_node, nest.nodes)) > _TRANSPOSED_BODY:
        return None
    return next((a for a in nest.axes if ex.stride(x.args[0], a) == 1 and 2 * a.extent >= lanes), None)


def choose_vector(nest: Nest, target: Target, pack_share: Callable[[Node], float] = lambda _: math.inf) -> Node | None:
    """The axis along which vectors cost least, if any. One run pays `pack_share` of the cost of packing a load."""
    width, mode = full_width(nest, target), nest.outputs[0].mode
    arithmetic = max(1, sum(cost_model.of_node(x) for x in nest.nodes if x.dtype is not None))

    def cost(axis: Node) -> float:
        lanes = lanes_for(axis, width)
        per_point = -(-axis.extent // lanes) / axis.extent
        total = nest.points * per_point * arithmetic
        for x in nest.loads:
            step = lane_stride(x.args[0], axis, lanes) if axis in x.axes else 0
            distinct, every = footprint(x, nest.axes) * per_point, nest.points * per_point
            reads = distinct if nest.factors else every  # A product's register tile shares its loads.
            if step not in (0, 1):
                each = 2 * abs(step) if step and abs(step) <= SHUFFLED_STRIDE and len(x.args) == 1 else 2 * lanes
                each = min(each, 6) if step and _contiguous_axis(nest, x, lanes) else each
                reads = min(every * each, reads + distinct * 12 * pack_share(x))
            total += 0 if nest.factors and step == 0 else reads
        for out in nest.outputs:
            written = footprint(out.offset, nest.axes) if out.mode is Mode.REDUCE else nest.points
            if axis in nest.serial and out.mode is Mode.REDUCE:
                total += written * 2 * lanes.bit_length()
            else:
                step = lane_stride(out.offset, axis, lanes)
                each = 1 if step == 1 else 3 * (step if step and is_spread(step, out.buffer.dtype, target) else lanes)
                total += written * per_point * each
        return total

    allowed = [a for a in reversed(nest.axes) if a not in nest.serial or mode in (Mode.STORE, Mode.REDUCE)]
    best = min(allowed, key=cost, default=None)
    return best if best and cost(best) < nest.points * (arithmetic + len(nest.loads) + 1) else None


def schedule(nest: Nest, target: Target, runs: int) -> Schedule:
    """`runs` says how often the nest runs in one call, and so how much code it deserves."""
    vector = choose_vector(nest, target)
    lanes = lanes_for(vector, full_width(nest, target) * _interleaving(nest, vector, target, runs)) if vector else 1
    parallel = [axis for axis in nest.axes if axis not in nest.serial]
    if any(out.mode is Mode.REDUCE for out in nest.outputs) and nest.serial:
        unroll = _register_tile(nest, vector, lanes, target, runs)
        order, block = _reuse_order(nest, parallel, vector), _block(nest, vector, lanes, unroll, target)
        panels = _panels(nest, order, vector, lanes, unroll, target) if nest.factors and vector in order else None
        out = nest.outputs[0]
        is_far = panels is not None and out.buffer.nbytes > target.l2_bytes and ex.stride(out.offset, vector) == 1  # type: ignore[arg-type]
        return Schedule(vector, lanes, unroll, order, block, None, _prefetched(nest, vector), panels, is_far)
    order = by_stride(parallel, nest.outputs[0].offset)
    order.sort(key=lambda axis: axis is vector)
    if nest.serial:  # Independent chains side by side hide the latency of each.
        inner = order[-1] if order else None
        return Schedule(vector, lanes, {inner: 4} if inner else {}, order, looked_up=_looked_up(nest, vector, target))
    for x in nest.loads:
        if vector and ex.stride(x.args[0], vector) not in (None, 0, 1) and (across := _contiguous_axis(nest, x, lanes)):
            return Schedule(vector, lanes, {across: lanes}, order, transposed=across)
    unroll = _alternatives(nest, vector, runs)
    return Schedule(vector, lanes, unroll, order, has_edges=bool(vector and _has_edges(nest, vector, lanes, runs)))


def _alternatives(nest: Nest, vector: Node | None, runs: int) -> dict[Node, int]:
    """A short axis that chooses between expressions is unrolled, so that each copy computes only its own."""
    if nest.points * runs < _WORTH_PEELING * len(nest.nodes):
        return {}
    choosing = (axis for x in nest.nodes if x.op in ("le", "lt", "eq") and len(x.axes) == 1 for axis in x.axes)
    short = (axis for axis in choosing if axis in nest.axes and axis is not vector and axis.extent <= _MOST_COPIES)
    return {axis: axis.extent for axis in itertools.islice(short, 1)}


def _has_edges(nest: Nest, vector: Node, lanes: int, runs: int) -> bool:
    """Whether a test of the position along `vector` has one answer everywhere but in the outermost vectors."""
    inside = vector.extent // lanes - 2
    if inside < _FEWEST_INSIDE or nest.points * runs < _WORTH_PEELING * len(nest.nodes):
        return False
    change = ex.substituter({vector: ex.axis("inside", inside * lanes) + lanes})
    return any(change(x).op != x.op for x in nest.nodes if x.op in ("le", "lt", "clamp", "mod") and x.axes == {vector})


def _interleaving(nest: Nest, vector: Node, target: Target, runs: int) -> int:
    """A long chain of arithmetic waits on itself. Vectors two registers wide run two chains in step."""
    width, depth = full_width(nest, target), max(map(cost_model.of_node, nest.nodes))
    if depth < _LONG_CHAIN or nest.points * runs < _WORTH_INTERLEAVING:
        return 1
    if any(lane_stride(access.offset, vector, width) not in (0, 1) for access in nest.accesses):
        return 1
    return 2 if vector.extent % (2 * width) == 0 or vector.extent > 16 * width else 1


def _pieces(count: int, unroll: int) -> Iterator[tuple[int, int]]:
    """(how many tiles, how long each) along an axis of `count` steps."""
    return ((times, size) for times, size in ((count // unroll, unroll), (1, count % unroll)) if times and size)


def _register_tile(nest: Nest, vector: Node | None, lanes: int, target: Target, runs: int) -> dict[Node, int]:
    """Unroll the vector axis, one more independent axis and the innermost serial one, as far as pays."""
    steps = {axis: -(-axis.extent // lanes) if axis is vector else axis.extent for axis in nest.axes}
    inner = [x for x in nest.nodes if x.axes & nest.serial and x.dtype is not None]
    sums = sum(out.mode is Mode.REDUCE for out in nest.outputs)
    fused = sum(out.mode is Mode.REDUCE and out.value.op in PRODUCTS and target.has_fma for out in nest.outputs)
    work = [(x.axes, cost_model.of_node(x), (x.op == "load") * (1.5 if vector in x.axes else 1)) for x in inner]
    work.append((frozenset(nest.axes), len(nest.outputs) - fused, 0))
    body = sum(operations for _, operations, _ in work) * max(1, lanes // full_width(nest, target))
    spare = target.registers - (1 if nest.factors else 8)

    def cost(axes: list[Node], factors: tuple[int, ...]) -> float:
        sides = [n for axis, n in zip(axes, factors) if axis not in nest.serial] or [1]
        held = min(sides if vector in nest.serial else (sides[0], math.prod(sides[1:])))  # Operands kept in registers.
        if sums * math.prod(factors) + (held + 1) * bool(nest.factors) > spare + 1 and max(factors) > 1:
            return math.inf
        if not nest.factors and math.prod(factors) > max(1, min(8, _UNROLLED_BODY // (body + 1))):
            return math.inf
        outside, total = math.prod(n for axis, n in steps.items() if axis not in axes), 0.0
        for tile in itertools.product(*(_pieces(steps[axis], factor) for axis, factor in zip(axes, factors))):
            arithmetic = loads = 0.0
            for key, (operations, memory) in grouped.items():
                copies = math.prod(size for (_, size), varies in zip(tile, key) if varies)
                arithmetic, loads = arithmetic + operations * copies, loads + memory * copies
            cycles = (
                max(arithmetic / cost_model.ISSUE, loads / cost_model.ISSUE, cost_model.LATENCY) + 0.1 * loads + 0.3
            )
            total += cycles * outside * math.prod(times for times, _ in tile) * runs
            total += (
                arithmetic + loads + 2 * sums * math.prod(size for _, size in tile)
            ) * _CYCLES_PER_INSTRUCTION_COMPILED
        results = math.prod(n for axis, n in steps.items() if axis not in nest.serial)
        return total + results * runs * sums * math.prod(f for axis, f in zip(axes, factors) if axis in nest.serial) / 2

    deepest = [axis for axis in nest.axes if axis in nest.serial][-1:] if vector not in nest.serial else []
    others = [axis for axis in nest.axes if axis not in nest.serial and axis is not vector]
    if len(others) > 3:  # A product gains only from rows that share its vectors.
        others.sort(key=lambda axis: not any(axis in x.axes and vector in x.axes for x in nest.factors))
    others = others[-3:]
    best: tuple[float, dict[Node, int]] = (math.inf, {})
    # With vectors along the sum, a product unrolls an axis of each operand. So may two short axes.
    short = all(axis.extent <= 8 for axis in others)
    pairs = itertools.combinations(others, 2) if nest.factors and vector and (vector in nest.serial or short) else ()
    for other in [*([axis] for axis in reversed(others)), *map(list, pairs)] or [[]]:
        axes = [*filter(None, [vector]), *other, *deepest * (len(other) < 2)]
        grouped: dict[tuple[bool, ...], tuple[float, float]] = {}
        for depends, operations, memory in work:
            before = grouped.get(key := tuple(axis in depends for axis in axes), (0, 0))
            grouped[key] = (before[0] + operations, before[1] + memory)
        options = [
            (1, 2, 4) if a in deepest else (1, 2, 3, 4, 8) if a is vector else (1, 2, 3, 4, 5, 6, 8, 12) for a in axes
        ]
        for factors in itertools.product(*([n for n in own if n <= steps[a]] for own, a in zip(options, axes))):
            splits_needlessly = axes[-1] in deepest and factors[-1] > 1 and math.prod(factors) > 2 * cost_model.LATENCY
            if not splits_needlessly and (found := cost(axes, factors)) < best[0]:
                best = (found, dict(zip(axes, factors)))
    return best[1]


def _reuse_order(nest: Nest, parallel: list[Node], vector: Node | None) -> list[Node]:
    """Axes along which the vector operand of a product stays the same go innermost, so that it stays in cache."""
    if not nest.factors:
        return parallel
    held = max(nest.factors, key=lambda x: (vector in x.axes, footprint(x, nest.axes)))
    if footprint(held, nest.axes) * held.dtype.itemsize <= _L1_BYTES:  # It stays there in any order.
        return parallel
    return sorted(parallel, key=lambda axis: (axis not in held.axes, axis is vector))


def _prefetched(nest: Nest, vector: Node | None) -> list[tuple[Node, int]]:
    """The scalar operand of a product, if each step takes it from another row of a large array."""
    inner = [axis for axis in nest.axes if axis in nest.serial][-1]
    distant = [x for x in nest.factors if abs(ex.stride(x.args[0], inner) or 0) * x.dtype.itemsize >= _DISTANT_BYTES]
    return [
        (x, _PREFETCHED_STEPS) for x in distant if vector not in x.axes and inner.extent >= 64 and inner is not vector
    ]


def _looked_up(nest: Nest, vector: Node | None, target: Target) -> list[Access]:
    """The hardware cannot foresee where a scatter goes, nor where its values come from."""
    inner = [axis for axis in nest.axes if axis in nest.serial][-1]
    if vector is None or vector in nest.serial or inner.extent < 4 * LOOKUP_STEPS:
        return []
    large = [a for a in nest.accesses if 2 * a.buffer.nbytes > target.l2_bytes and ex.stride(a.offset, vector) == 1]
    return [a for a in large if any(x.op == "load" and inner in x.axes for x in ex.walk([a.offset]))]


def _panels(
    nest: Nest, order: list[Node], vector: Any, lanes: int, unroll: dict[Node, int], target: Target
) -> Panels | None:
    x = max(nest.factors, key=lambda x: (vector in x.axes, footprint(x, nest.axes)))
    width, serial = lanes * unroll.get(vector, 1), [axis for axis in nest.axes if axis in nest.serial]
    steps = {axis: -(-axis.extent // (width if axis is vector else unroll.get(axis, 1))) for axis in order}
    moving = [axis for axis in order if axis in x.axes and steps[axis] > 1]
    strides = sorted((ex.stride(x.args[0], axis) or 0, axis.extent) for axis in serial)
    is_dense = [stride for stride, _ in strides] == [*itertools.accumulate([width, *(n for _, n in strides[:-1])], mul)]
    if not moving or not is_dense or 2 * x.data.nbytes <= target.l2_bytes:
        return None
    rows = [axis for axis in order[order.index(moving[-1]) + 1 :] if steps[axis] > 1]
    sweeps = math.prod(steps[axis] for axis in rows)
    return Panels(x, moving[-1], rows, width, -(-width // sweeps)) if sweeps >= _FEWEST_SWEEPS else None


def _block(nest: Nest, vector: Node | None, lanes: int, unroll: dict[Node, int], target: Target) -> int | None:
    outer, *deeper = (axis for axis in nest.axes if axis in nest.serial)
    step = unroll.get(outer, 1) * (lanes if outer is vector else 1)
    terms = math.prod(-(-a.extent // (unroll.get(a, 1) * (lanes if a is vector else 1))) for a in deeper)
    limit = _MAX_TERMS
    if vector and vector not in nest.serial:
        swept = [x for x in nest.loads if vector in x.axes and outer in x.axes]
        width = unroll.get(vector, 1) * lanes
        if any(footprint(x, nest.axes) < nest.points for x in swept):
            limit = min(limit, target.l2_bytes // 4 // (width * swept[0].dtype.itemsize))
        elif any(typical_stride(x.args[0], outer) > 2 * width and 2 * x.data.nbytes > target.l2_bytes for x in swept):
            rows = _STREAMED_ROWS // min(4, len(swept) + len(nest.outputs) - 1)
            limit = rows if vector.extent > width and outer.extent <= rows * _MAX_TERMS else limit
    count, longest = -(-outer.extent // step), max(1, limit // terms)
    if count <= longest:
        return None
    even = next((n for n in range(longest, longest // 2, -1) if count % n == 0), longest)
    return even * step
