"""A scatter as one list of updates, and the loop in which a task applies a run of them."""

import math
from dataclasses import replace
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Nest, Output, Sources, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index, Value, affine
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.ir.program import Loop, Program
from murni.core import dtypes


class Places(NamedTuple):
    """Where each update goes."""

    item: Axis
    corner: Index  # The offset of its row,
    guard: Value  # unless it is dropped.

    def of(self, item: Index, dropped: int) -> Value:
        """As an int32, with this offset for an update that is dropped."""
        place = ex.select(self.guard, ex.as_value(self.corner, dtypes.int32), ex.constant(dropped, dtypes.int32))
        return ex.substituter({self.item: item})(place)


class Updates(NamedTuple):
    table: Buffer
    places: Places
    row: tuple[Axis, ...]  # The axes within one update,
    row_offset: Index  # and where they lead from its place.
    value: Value
    combine: Opcode | None
    sources: Sources

    @property
    def length(self) -> int:
        return self.places.item.extent

    @property
    def row_bytes(self) -> int:
        return math.prod(axis.extent for axis in self.row) * self.table.dtype.itemsize

    @property
    def neutral(self) -> Value:
        """Adding +0 would change a -0."""
        if self.combine is Opcode.ADD and self.table.dtype.kind == "f":
            return ex.constant(-0.0, self.table.dtype)
        return Output(self.table, self.row_offset, self.value, Mode.UPDATE, self.combine).neutral

    def applied(self, table: Buffer, item: Axis, place: Index, value: Value) -> Nest:
        output = Output(table, place + self.row_offset, value, Mode.UPDATE, self.combine)
        return nest_of([item, *self.row], output, serial=[item], sources=self.sources)


def as_updates(nest: Nest) -> Updates:
    """Every axis that a place depends on counts the updates, so they stay in their order."""
    (out,) = nest.outputs
    guard = out.guard or ex.constant(True, dtypes.bool_)
    row = tuple(a for a in nest.parallel_axes if ex.stride(out.offset, a) is not None and a not in guard.axes)
    row_offset = affine([term for term in out.offset.terms if term[0] in row])
    extents = {axis: axis.extent for axis in nest.axes if axis not in row}
    item = Axis("item", math.prod(extents.values()))
    change = ex.substituter(dict(zip(extents, unflattened(item, [*extents.values()]))))
    places = Places(item, change(out.offset - row_offset), change(guard))
    return Updates(out.buffer, places, row, row_offset, change(out.value), out.combine, nest.sources)


def _assignment(buffer: Buffer, value: Value, sources: Sources) -> Nest:
    return nest_of([], Output(buffer, ex.index(0), value), sources=sources)


def run_of_updates(
    program: Program, updates: Updates, table: Buffer, places: Value, span: tuple[Index, Index], rising: bool = False
) -> tuple[list[Step], list[Buffer]]:
    """The steps that apply a span of the updates at these `places`, and the buffers that are private to them.

    Updates go one by one, so vectors first work out the places and the values of a tile of them. At `rising` places
    each would wait for the one before it, so a tile is then applied in strides, unless the order matters.
    """
    item, size, sources, (start, stop) = updates.places.item, cost_model.STAGED_UPDATES, updates.sources, span
    cursor, going = program.new_buffer(dtypes.int32, 1, (0, item.extent)), program.new_buffer(dtypes.bool_, 1)
    now, position = ex.as_index(ex.load(cursor, ex.index(0))), Axis("position", size)
    first = ex.clamp(now, 0, item.extent - size)  # The last tile overlaps the one before it.
    end = ex.clamp(stop - first, 0, size)
    place, value = map(ex.substituter({item: first + position}), (places, updates.value))
    if strides := rising and updates.combine is not None:  # The rest of the tile changes nothing, at an own place.
        is_own = ex.both(ex.within(position + first - now, 0, size), ex.within(end - position, 1, size + 1))
        place = ex.select(is_own, place, ex.substituter({item: ex.clamp(now, 0, item.high)})(places))
        value = ex.select(is_own, value, updates.neutral)
    staged = [Output(program.new_buffer(dtypes.int32, size, (places.low, places.high)), position, place)]
    if not updates.row and position in value.axes:
        staged.append(Output(program.new_buffer(table.dtype, size), position, value))
        value = ex.load(staged[-1].buffer, position)
    scatter = updates.applied(table, position, ex.as_index(ex.load(staged[0].buffer, position)), value)
    if strides:
        outer, inner = Axis("outer", size // cost_model.STAGED_STRIDES), Axis("inner", cost_model.STAGED_STRIDES)
        axes = [outer, inner, *updates.row]
        scatter = scatter.reindexed(axes, [outer, inner], {position: inner * outer.extent + outer})
    body: list[Step] = [
        normalised(nest_of([position], *staged, sources=sources)),
        normalised(scatter if strides else replace(scatter, span=(now - first, end))),
        _assignment(cursor, ex.as_value(first + end, dtypes.int32), sources),
    ]
    test = _assignment(going, ex.apply(Opcode.LT, *(ex.as_value(x, dtypes.int32) for x in (now, stop))), sources)
    steps = [_assignment(cursor, ex.as_value(start, dtypes.int32), sources), Loop([[test], body], going, [cursor])]
    return steps, [cursor, going, *(out.buffer for out in staged)]


def most_tasks(updates: Updates, cycles: float) -> int:
    """A task's last tile is partly wasted, so each has several."""
    tiles = updates.length // cost_model.STAGED_UPDATES
    return max(2, min(cost_model.wanted_tasks(cycles), cost_model.MANY_TASKS, tiles // cost_model.STAGED_TILES))
