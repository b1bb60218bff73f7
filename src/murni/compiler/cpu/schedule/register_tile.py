"""Register tiles and cache blocks for nests that sum, chosen by cost.

A matrix product is not special here. Its microkernel is what these rules make of a sum over two reused loads:

    for i, j, k in order: y[i, j] add= mul(x[i, k], w[k, j])
    ->  for each block of k, each 4 vectors of j, each 6 rows of i: 24 accumulators run over the block
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.cost_model import ISSUE, LATENCY
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import footprint, typical_stride
from murni.compiler.cpu.ir.nest import Mode, Nest, is_product
from murni.compiler.cpu.ir.nodes import Axis, Load, Value
from murni.compiler.cpu.target import Target

_CHAINS, _VECTORS, _ROWS = (1, 2, 4), (1, 2, 3, 4, 8), (1, 2, 3, 4, 5, 6, 8, 12)  # The factors that are tried.


def _pieces(count: int, unroll: int) -> Iterator[tuple[int, int]]:
    """(how many tiles, how long each) along an axis of `count` steps."""
    return ((times, size) for times, size in ((count // unroll, unroll), (1, count % unroll)) if times and size)


def register_tile(
    nest: Nest, vector: Axis | None, lanes: int, target: Target, runs: int, in_line: Mapping[Axis, int]
) -> dict[Axis, int]:
    """Unroll the vector axis, one more independent axis and the innermost serial one, as far as pays.

    Each step is already the copies that are written out `in_line`.
    """
    steps = {axis: -(-axis.extent // (lanes if axis is vector else in_line.get(axis, 1))) for axis in nest.axes}
    chain, multiplies = math.prod(in_line.values()), bool(nest.factors or nest.decoded)
    inner = [x for x in nest.nodes if x.axes & nest.serial and isinstance(x, Value)]
    sums = sum(out.mode is Mode.REDUCE for out in nest.outputs)
    fused = sum(out.mode is Mode.REDUCE and is_product(out.value) and target.has_fma for out in nest.outputs)
    work = [(x.axes, cost_model.of_node(x), (type(x) is Load) * (1.5 if vector in x.axes else 1)) for x in inner]
    work.append((frozenset(nest.axes), len(nest.outputs) - fused, 0))
    work = [(axes, a * n, b * n) for axes, a, b in work for n in [1 if axes.isdisjoint(in_line) else chain]]
    body = sum(operations for _, operations, _ in work) * max(1, lanes // cost_model.full_width(nest, target))
    spare = target.registers - (
        1 if nest.factors else cost_model.DECODING_REGISTERS if multiplies else cost_model.SPARE_REGISTERS
    )
    most = math.inf if multiplies else max(1, min(cost_model.UNROLLED_COPIES, cost_model.UNROLLED_BODY // (body + 1)))
    results = math.prod(steps[axis] for axis in nest.parallel_axes)

    def cost(axes: list[Axis], factors: tuple[int, ...]) -> float:
        if (size := math.prod(factors)) > most:
            return math.inf
        sides = [n for axis, n in zip(axes, factors) if axis not in nest.serial] or [1]
        held = min(sides if vector in nest.serial else (sides[0], math.prod(sides[1:])))  # Operands kept in registers.
        if sums * size + (held + 1) * multiplies > spare + 1 and size > 1:
            return math.inf
        outside, total = math.prod(n for axis, n in steps.items() if axis not in axes), 0.0
        for tile in itertools.product(*(_pieces(steps[axis], factor) for axis, factor in zip(axes, factors))):
            arithmetic = loads = 0.0
            for key, (operations, memory) in grouped.items():
                copies = math.prod([length for (_, length), varies in zip(tile, key) if varies])
                arithmetic, loads = arithmetic + operations * copies, loads + memory * copies
            cycles = max(arithmetic / ISSUE, loads / ISSUE, LATENCY * chain) + 0.1 * loads + 0.3
            total += cycles * outside * math.prod([times for times, _ in tile]) * runs
            total += (arithmetic + loads + 2 * sums * math.prod([n for _, n in tile])) * cost_model.COMPILED_CYCLES
        for gap in nest.outputs[0].gaps:  # The last tile before a run-time limit is half empty, as is the capacity.
            strides = [(ex.stride(gap, axis) or 0) * (lanes if axis is vector else 1) for axis in axes]
            total *= 1 + sum(stride * (n - 1) for stride, n in zip(strides, factors)) / max(-gap.low, 1)
        return total + results * runs * sums * math.prod(f for axis, f in zip(axes, factors) if axis in nest.serial) / 2

    deepest = [axis for axis in nest.serial_axes if axis not in in_line][-1:] if vector not in nest.serial else []
    others = [axis for axis in nest.parallel_axes if axis is not vector]
    if len(others) > 3:  # A product gains only from rows that share its vectors.
        others.sort(key=lambda axis: not any(axis in x.axes and vector in x.axes for x in nest.factors))
    others = others[-3:]
    best: tuple[float, dict[Axis, int]] = (math.inf, {})
    # With vectors along the sum, a product unrolls an axis of each operand. So may two short axes.
    short = all(axis.extent <= cost_model.UNROLLED_COPIES for axis in others)
    pairs = itertools.combinations(others, 2) if multiplies and vector and (vector in nest.serial or short) else ()
    for other in [*([axis] for axis in reversed(others)), *map(list, pairs)] or [[]]:
        axes = [*filter(None, [vector]), *other, *(deepest if len(other) < 2 else ())]
        grouped: dict[tuple[bool, ...], tuple[float, float]] = {}
        for depends, operations, memory in work:
            before = grouped.get(key := tuple(axis in depends for axis in axes), (0, 0))
            grouped[key] = (before[0] + operations, before[1] + memory)
        options = [_CHAINS if a in deepest else _VECTORS if a is vector else _ROWS for a in axes]
        for factors in itertools.product(*([n for n in own if n <= steps[a]] for own, a in zip(options, axes))):
            splits_needlessly = axes[-1] in deepest and factors[-1] > 1 and math.prod(factors) > ISSUE * LATENCY
            if not splits_needlessly and (found := cost(axes, factors)) < best[0]:
                best = (found, dict(zip(axes, factors)))
    return best[1] | dict(in_line)


def held_operand(nest: Nest, vector: Axis | None) -> Load:
    """The operand of a product whose vectors are swept again and again."""
    return max(nest.factors, key=lambda x: (vector in x.axes, footprint(x, nest.axes)))


def reuse_order(nest: Nest, vector: Axis | None, target: Target) -> list[Axis]:
    """Axes along which the held operand of a product stays the same go innermost, so that it stays in cache."""
    if not nest.factors:
        return nest.parallel_axes
    held = held_operand(nest, vector)
    if footprint(held, nest.axes) * held.dtype.itemsize <= target.l1_bytes:  # It stays there in any order.
        return nest.parallel_axes
    return sorted(nest.parallel_axes, key=lambda axis: (axis not in held.axes, axis is vector))


def cache_block(nest: Nest, vector: Axis | None, lanes: int, unroll: Mapping[Axis, int], target: Target) -> int | None:
    """The length of the blocks that the outermost serial axis is cut into, if it is too long to run whole."""
    outer, *deeper = nest.serial_axes
    step = unroll.get(outer, 1) * (lanes if outer is vector else 1)
    terms = math.prod(-(-a.extent // (unroll.get(a, 1) * (lanes if a is vector else 1))) for a in deeper)
    limit = cost_model.SUMMED_TERMS
    if vector and vector not in nest.serial:
        swept = [x for x in nest.loads if vector in x.axes and outer in x.axes]
        width = unroll.get(vector, 1) * lanes
        if any(footprint(x, nest.axes) < nest.points for x in swept):
            limit = min(limit, target.l2_bytes // cost_model.TILE_CACHE_SHARE // (width * swept[0].dtype.itemsize))
        elif any(typical_stride(x.offset, outer) > 2 * width and 2 * x.buffer.nbytes > target.l2_bytes for x in swept):
            rows = cost_model.STREAMS // min(4, len(swept) + len(nest.outputs) - 1)
            limit = rows if vector.extent > width and outer.extent <= rows * cost_model.SUMMED_TERMS else limit
    count, longest = -(-outer.extent // step), max(1, limit // terms)
    if count <= longest:
        return None
    even = next((n for n in range(longest, longest // 2, -1) if count % n == 0), longest)
    return even * step
