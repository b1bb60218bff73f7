"""How a scheduled nest becomes the loop IR."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.loop import Assign, For, Prefetch, Statement, Store, Write, lane_of, register, reload
from murni.compiler.cpu.ir.nest import Mode, Nest, Output
from murni.compiler.cpu.schedule.choices import LOOKUP_STEPS, Schedule
from murni.core import dtypes
from murni.core.array import LINE_BYTES
from murni.primitives.reductions import identity

Copies = dict[Node, list[Node]]  # For each axis so far: its value in each unrolled copy.


class LoopBuilder:
    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        self.nest, self.schedule = nest, schedule
        self.serial = [axis for axis in nest.axes if axis in nest.serial]
        # Going along the longer side of a tile outermost, only the shorter side's operands wait in registers.
        self.sides = sorted(schedule.order, key=lambda axis: -schedule.unroll.get(axis, 1))
        self.names = (f"r{number}" for number in itertools.count())

    def build(self) -> list[Statement]:
        block = self.schedule.block
        if block is None:
            return self.loops(self.schedule.order, {}, self.tile)
        statements: list[Statement] = []
        for counter, start, length in _runs("block", self.serial[0].extent, block):
            body = self.loops(self.schedule.order, {}, functools.partial(self.tile, start=start, length=length))
            statements += _repeated(counter, body)
        return statements

    def loops(
        self,
        axes: Sequence[Node],
        copies: Copies,
        inner: Callable[[Copies], list[Statement]],
        start: Node | None = None,
        length: int = 0,
    ) -> list[Statement]:
        """Loops over `axes` round `inner`, each followed by its tail. The first may cover only a part of its axis."""
        if not axes:
            return inner(copies)
        axis, statements = axes[0], []
        lanes = self.schedule.lanes if axis is self.schedule.vector else 1
        step, has_edges = lanes * self.schedule.unroll.get(axis, 1), lanes > 1 and self.schedule.has_edges
        for counter, first, count in _runs(f"{axis}_", length or axis.extent, step, has_edges):
            first = first + start if start else first
            values = [first + n + (ex.lane(min(lanes, count - n)) if lanes > 1 else 0) for n in range(0, count, lanes)]
            statements += _repeated(counter, self.loops(axes[1:], copies | {axis: values}, inner))
        return statements

    def points(self, axes: Sequence[Node], copies: Copies) -> Iterator[tuple[tuple[int, ...], dict[Node, Node]]]:
        for numbers in itertools.product(*(range(len(copies[axis])) for axis in axes)):
            yield numbers, {axis: copies[axis][number] for axis, number in zip(axes, numbers)}

    def tile(self, outer: Copies, start: Node | None = None, length: int = 0) -> list[Statement]:
        """One register tile: its accumulators start, the serial loops run, and the sums are stored."""
        order, schedule = self.sides, self.schedule
        chains = [range(schedule.unroll.get(axis, 1)) for axis in self.serial]
        sums = {
            (out, place, chain): register(
                next(self.names), _accumulated(out), *[ex.lane(schedule.lanes)] * (schedule.lanes > 1)
            )
            for out in self.nest.outputs
            if out.mode in (Mode.REDUCE, Mode.RUNNING)
            for place, _ in self.points(order, outer)
            for chain in itertools.product(*chains)
        }
        statements: list[Statement] = [Assign(r, _neutral(out)) for (out, *_), r in sums.items()]
        for _, values in self.points(order, outer) if schedule.prefetches_results else ():
            offset = ex.substituter(values)(self.nest.outputs[0].offset)
            statements.append(Prefetch(self.nest.outputs[0].buffer, offset - lane_of(offset), 2))
        statements += self.loops(self.serial, outer, functools.partial(self.step, sums, start), start, length)
        for place, values in self.points(order, outer):
            for out in (out for out in self.nest.outputs if out.mode is Mode.REDUCE):
                total = _tree(out.combine, [sums[out, place, chain] for chain in itertools.product(*chains)])
                if schedule.vector in self.nest.serial:
                    total = ex.node("horizontal", (total,), total.dtype, out.combine)
                offset = ex.substituter(values)(out.offset)
                if start and start.high > 0:
                    earlier = ex.apply(out.combine, reload(out.buffer, offset), total)  # type: ignore[arg-type]
                    total = ex.apply("select", ex.within(start, 0, 1), total, earlier)
                statements.append(Store([Write(out.buffer, offset, total)]))
        return statements

    def step(self, sums: dict[Any, Node], start: Node | None, copies: Copies) -> list[Statement]:
        statements: list[Statement] = [
            *self.prefetches(copies),
            *self.later_rows(copies),
            *self.next_panel(copies, start),
        ]
        for chain, inner in self.points(self.serial, copies):
            for place, values in self.points(self.sides, copies):
                change, writes = ex.substituter(values | inner | self.transposed(copies, values)), []
                for out in self.nest.outputs:
                    value = change(out.value)
                    if total := sums.get((out, place, chain)):
                        statements.append(
                            Assign(
                                total,
                                self.accumulate(
                                    out, total, value, self.schedule.vector and inner.get(self.schedule.vector)
                                ),
                            )
                        )  # type: ignore[arg-type]
                        value = ex.apply("convert", total, dtype=out.buffer.dtype)
                    if out.mode is not Mode.REDUCE:
                        offset = change(out.offset)
                        if out.guard:  # The place is clamped into range, so a dropped update writes back what is there.
                            old = reload(out.buffer, offset)
                            value = ex.apply(out.combine, old, value) if out.combine else value
                            value = ex.apply("select", change(out.guard), value, old)
                        writes.append(Write(out.buffer, offset, value))
                statements += [Store(writes)] * bool(writes)
        return statements

    def prefetches(self, copies: Copies) -> Iterator[Prefetch]:
        """Ask early for what a later step will read from a distant row, at both ends of the register tile."""
        for x, steps in self.schedule.prefetched:
            ends = [{axis: values[end] for axis, values in copies.items()} for end in (0, -1)]
            ahead = (ex.substituter(end | {self.serial[-1]: end[self.serial[-1]] + steps})(x.args[0]) for end in ends)
            yield from (Prefetch(x.data, offset) for offset in dict.fromkeys(ahead))

    def later_rows(self, copies: Copies) -> Iterator[Prefetch]:
        for buffer, offset, _ in self.schedule.looked_up:
            inner, each = self.serial[-1], max(1, LINE_BYTES // (self.schedule.lanes * buffer.dtype.itemsize))
            later = {inner: ex.clamp(copies[inner][0] + LOOKUP_STEPS, 0, inner.high)}  # The index is really read.
            for _, values in itertools.islice(self.points([*copies], copies), 0, None, each):
                place = ex.substituter(values | later)(offset)
                yield Prefetch(buffer, place - lane_of(place))

    def next_panel(self, copies: Copies, start: Node | None) -> Iterator[Prefetch]:
        if self.schedule.panels is None:
            return
        (x, along, rows, width, pace), unroll = self.schedule.panels, self.schedule.unroll
        corner = {axis: values[0] for axis, values in copies.items()}
        corner[self.schedule.vector] -= lane_of(corner[self.schedule.vector])  # type: ignore[index]
        origin = dict.fromkeys(self.serial, ex.index(0)) | ({self.serial[0]: start} if start else {})
        following = corner[along] + (width if along is self.schedule.vector else unroll.get(along, 1))
        place = ex.substituter(corner | origin | {along: following})(x.args[0])
        for axis in self.serial:
            place += (corner[axis] - origin[axis]) * ((ex.stride(x.args[0], axis) or 0) // width * pace)
        each = pace * math.prod(a.extent for a in self.serial[1:]) * (self.schedule.block or self.serial[0].extent)
        for axis in reversed(rows):
            place += corner[axis] * (each // unroll.get(axis, 1))
            each *= -(-axis.extent // unroll.get(axis, 1))
        yield Prefetch(x.data, place, 2)

    def accumulate(self, out: Output, total: Node, value: Node, position: Node | None) -> Node:
        if out.combine == "add" and value.op == "mul" and value.dtype.kind == "f" and total.dtype == value.dtype:
            result = ex.apply("multiply_add", *value.args, total)
        elif value.op == "pair_product" and self.schedule.lanes in (4, 8, 16):
            result = ex.apply("add_pair_product", total, *value.args)
        else:
            result = ex.apply(out.combine, total, ex.apply("convert", value, dtype=total.dtype))  # type: ignore[arg-type]
        lane = lane_of(position) if position else None
        if lane and lane.extent < self.schedule.lanes:
            return ex.node("select", (ex.node("active", (lane,), dtypes.bool_), result, total), total.dtype)
        return result

    def transposed(self, copies: Copies, values: dict[Node, Node]) -> dict[Node, Node]:
        """For loads that are strided across lanes: the same vector, taken from a block that is loaded by rows."""
        across, vector, lanes = self.schedule.transposed, self.schedule.vector, self.schedule.lanes
        if across is None or vector is None:
            return {}
        lane, found = lane_of(values[vector]), {}
        for x in self.nest.loads:
            if len(x.args) == 1 and ex.stride(x.args[0], across) == 1 and ex.stride(x.args[0], vector):
                corner = values | {
                    vector: values[vector] - lane,
                    across: copies[across][0] + ex.lane(len(copies[across])),
                }
                first, apart = ex.substituter(corner)(x.args[0]), ex.stride(x.args[0], vector)
                block = _transposed_block(x.data, first, apart, lane.extent, lanes)
                found[x] = _across(block[copies[across].index(values[across])], lane)
        return found


@functools.lru_cache(maxsize=16)
def _transposed_block(buffer: Any, first: Node, apart: int, count: int, lanes: int) -> list[Node]:
    """Interleaving the two halves of the rows, log2(lanes) times over, transposes them."""
    rows, half = [ex.load(buffer, first + min(row, count - 1) * apart) for row in range(lanes)], lanes // 2
    patterns = [tuple(start + n // 2 + lanes * (n % 2) for n in range(lanes)) for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [
            ex.node("shuffle", pair, buffer.dtype, pattern) for pair in zip(rows, rows[half:]) for pattern in patterns
        ]
    return rows


def _across(x: Node, lane: Node) -> Node:
    """A vector from a transposed block, whose lanes now run along `lane` and no longer along the rows it came from."""
    result = ex.node("across", (x, lane), x.dtype)
    result.axes = frozenset(axis for axis in x.axes if axis.op != "lane") | {lane}
    return result


def _runs(name: str, extent: int, step: int, has_edges: bool = False) -> Iterator[tuple[Node, Node, int]]:
    """(counter, first index, count) for the whole steps along an axis, and then for what is left."""
    whole, rest = divmod(extent, step)
    if has_edges:
        yield ex.index(0), ex.index(0), step
        yield (counter := ex.axis(name, whole - 2)), counter * step + step, step
        yield ex.index(0), ex.index((whole - 1) * step), step
    elif whole:
        yield (counter := ex.axis(name, whole)), counter * step, step
    if rest:
        yield ex.index(0), ex.index(whole * step), rest


def _repeated(counter: Node, body: list[Statement]) -> list[Statement]:
    return [For(counter, body)] if counter.op == "axis" else body


def _accumulated(out: Output) -> Any:
    """A running sum cannot be blocked, so it gets more digits instead."""
    is_running_sum = out.mode is Mode.RUNNING and out.combine == "add" and out.buffer.dtype.kind == "f"
    return dtypes.float64 if is_running_sum else out.buffer.dtype


def _neutral(out: Output) -> Node:
    kind = {"add": "sum", "mul": "prod"}.get(out.combine, out.combine)  # type: ignore[arg-type]
    return ex.constant(identity(kind, _accumulated(out)), _accumulated(out))  # type: ignore[arg-type]


def _tree(combine: Any, values: list[Node]) -> Node:
    half = len(values) // 2
    return ex.apply(combine, _tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]
