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
from murni.compiler.cpu.ir.program import RUNS_MARGIN, Loop, MergeRuns, Program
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


class _Tile(NamedTuple):
    """Updates that are ready to be applied, after some steps."""

    steps: list[Step]
    place: Value
    value: Value
    span: tuple[Index, Index]


def _stored(program: Program, updates: Updates, position: Axis, tile: _Tile) -> _Tile:
    """The value of a row is computed with vectors as it is."""
    place, value = tile.place, tile.value
    outputs = [Output(program.new_buffer(dtypes.int32, position.extent, (place.low, place.high)), position, place)]
    if not updates.row and position in value.axes:
        outputs.append(Output(program.new_buffer(value.dtype, position.extent), position, value))
        value = ex.load(outputs[1].buffer, position)
    store = normalised(nest_of([position], *outputs, sources=updates.sources))
    return _Tile([store], ex.load(outputs[0].buffer, position), value, tile.span)


def _merged(program: Program, updates: Updates, position: Axis, tile: _Tile) -> _Tile:
    new, size, (begin, end), zero = program.new_buffer, position.extent, tile.span, ex.index(0)
    is_own = ex.both(ex.within(position - begin, 0, size), ex.within(end - position, 1, size + 1))
    place = ex.select(is_own, tile.place, ex.constant(-1, dtypes.int32))
    outputs = (
        Output(new(dtypes.int32, size + 2 * RUNS_MARGIN), position + RUNS_MARGIN, place),
        Output(new(tile.value.dtype, size), position, tile.value),
    )
    places, values = new(dtypes.int32, size, (tile.place.low, tile.place.high)), new(tile.value.dtype, size)
    count, sources = new(dtypes.int32, 1, (0, size)), updates.sources
    merge = MergeRuns([out.buffer for out in outputs], [places, values, count], updates.combine, sources=sources)
    steps = [normalised(nest_of([position], *outputs, sources=sources)), merge]
    return _Tile(steps, ex.load(places, position), ex.load(values, position), (zero, ex.as_index(ex.load(count, zero))))


def run_of_updates(
    program: Program, updates: Updates, table: Buffer, places: Value, span: tuple[Index, Index], merges: bool = False
) -> tuple[list[Step], list[Buffer]]:
    """The steps that apply a span of the updates at these `places`, and the buffers that are private to them.

    Updates go one by one, so vectors first work out the places and the values of a tile of them. At rising places each
    would wait for the one before it, unless a step `merges` those that go to one place.
    """
    item, sources, (start, stop) = updates.places.item, updates.sources, span
    cursor, going = program.new_buffer(dtypes.int32, 1, (0, item.extent)), program.new_buffer(dtypes.bool_, 1)
    now, position = ex.as_index(ex.load(cursor, ex.index(0))), Axis("position", cost_model.STAGED_UPDATES)
    first = ex.clamp(now, 0, item.extent - position.extent)  # The last tile overlaps the one before it.
    end, in_tile = ex.clamp(stop - first, 0, position.extent), ex.substituter({item: first + position})
    tile = _Tile([], in_tile(places), in_tile(updates.value), (now - first, end))
    tile = (_merged if merges else _stored)(program, updates, position, tile)
    apply = normalised(replace(updates.applied(table, position, ex.as_index(tile.place), tile.value), span=tile.span))
    enter, advance = (_assignment(cursor, ex.as_value(x, dtypes.int32), sources) for x in (start, first + end))
    test = _assignment(going, ex.apply(Opcode.LT, *(ex.as_value(x, dtypes.int32) for x in (now, stop))), sources)
    staged = sorted((buffer for step in tile.steps for buffer in step.writes), key=lambda buffer: buffer.name)
    return [enter, Loop([[test], [*tile.steps, apply, advance]], going, [cursor])], [cursor, going, *staged]


def most_tasks(updates: Updates, cycles: float) -> int:
    """A task's last tile is partly wasted, so each has several."""
    tiles = updates.length // cost_model.STAGED_UPDATES
    return max(2, min(cost_model.wanted_tasks(cycles), cost_model.MANY_TASKS, tiles // cost_model.STAGED_TILES))
