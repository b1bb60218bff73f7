"""A long scatter is split by destination. Its updates are sorted into bins, and each task applies those of one bin.

The sort is stable, so every place gets its updates in the same order as before. It is shared by scatters with the same
indices, and leaves a loop that does not change them.

    for i < 100000 in order, j < 64: table[64*index[i] + j] add= u[64*i + j]
    ->
    places, items, starts = the updates, sorted by index[i] // 256
    in parallel, task < 40:
      for starts[task] <= k < starts[task + 1] in order, j < 64: table[places[k] + j] add= u[64*items[k] + j]
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Nest, Output, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index, Value, affine
from murni.compiler.cpu.ir.program import Branch, Control, Kernel, Loop, Program
from murni.compiler.cpu.passes.blocked_scans import is_mostly_serial
from murni.compiler.cpu.passes.counting_sort import MOST_ITEMS, Payload, counting_sort
from murni.compiler.cpu.target import Target
from murni.core import dtypes


class _Destinations(NamedTuple):
    """All that decides how a scatter's updates are sorted."""

    item: Axis
    place: Value  # The offset of an update's row, or `bins << shift` if it is dropped.
    shift: int
    bins: int
    value: Value | None  # An update of one element moves along, since it would be slow to fetch later.

    @property
    def reads(self) -> set[Buffer]:
        return {x.buffer for root in (self.place, self.value) if root for x in ex.loads_in(root)}


class _Bins(NamedTuple):
    starts: Buffer
    places: Buffer
    payloads: Buffer  # The values, or else the numbers of the updates.


def bin_scatters(program: Program, target: Target) -> None:
    program.steps = _Binner(program, target).block(program.steps, {})


def _in_terms_of(item: Index, nest: Nest) -> ex.Change:
    return ex.substituter(dict(zip(nest.serial_axes, unflattened(item, [a.extent for a in nest.serial_axes]))))


def _row_offset(nest: Nest) -> Index:
    return affine([term for term in nest.outputs[0].offset.terms if term[0] in nest.parallel_axes])


class _Binner:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.known: dict[Step, _Destinations | None] = {}

    def destinations(self, step: Step) -> _Destinations | None:
        """None unless `step` is a scatter that gains by bins."""
        if not isinstance(step, Nest) or step.outputs[0].mode is not Mode.UPDATE:
            return None
        if step not in self.known:
            self.known[step] = self._destinations(step) if is_mostly_serial(step, self.target) else None
        return self.known[step]

    def _destinations(self, nest: Nest) -> _Destinations | None:
        (out,), items = nest.outputs, math.prod(axis.extent for axis in nest.serial_axes)
        corner, guard = out.offset - _row_offset(nest), out.guard or ex.constant(True, dtypes.bool_)
        cycles = cost_model.nest_cycles(nest, self.target)
        # Binning must at most double the work, so that two cores lose nothing.
        if items == 1 or cycles < items * cost_model.BINNING_CYCLES or max(items, 2 * out.buffer.size) > MOST_ITEMS:
            return None
        if not all(x.axes.isdisjoint(nest.parallel_axes) for x in (corner, guard)) or out.buffer in {
            x.buffer for x in nest.loads
        }:
            return None
        least = max(
            (corner.high + 1) // min(cost_model.wanted_tasks(cycles), cost_model.MANY_TASKS),
            cost_model.FALSE_SHARING_BYTES,
            _row_offset(nest).high,
        )
        shift = least.bit_length() - 1
        if (bins := (corner.high >> shift) + 1) < cost_model.FEW_TASKS:
            return None
        change = _in_terms_of(item := Axis("item", items), nest)
        place = ex.select(
            change(guard), ex.as_value(change(corner), dtypes.int32), ex.constant(bins << shift, dtypes.int32)
        )
        return _Destinations(item, place, shift, bins, None if nest.parallel_axes else change(out.value))

    def needed_before(self, step: Step) -> list[_Destinations]:
        """The bins that are made ahead of `step`: its own, a loop's invariant ones, and those of every branch."""
        if not isinstance(step, Control):
            return [own] if (own := self.destinations(step)) else []
        first, *others = ([own for inner in block for own in self.needed_before(inner)] for block in step.bodies)
        if isinstance(step, Branch):
            found = [own for own in first if all(own in other for other in others)]
        else:
            found = [own for block in (first, *others) for own in block]
        counter = step.counter if isinstance(step, Loop) else None
        moving = (own for own in found if any(x and counter in x.axes for x in (own.place, own.value)))
        return [
            own
            for skipped in [set(moving)]
            for own in found
            if own not in skipped and own.reads.isdisjoint(step.writes)
        ]

    def block(self, steps: Sequence[Step], made: dict[_Destinations, _Bins]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            for own in self.needed_before(step):
                if own not in made:
                    made = made | {own: self.sorted(own, step, result)}
            if destinations := self.destinations(step):
                assert isinstance(step, Nest)
                result.append(self.kernel(step, destinations, made[destinations]))
            made = {own: bins for own, bins in made.items() if own.reads.isdisjoint(step.writes)}
            if isinstance(step, Control):
                result.append(replace(step, bodies=[self.block(body, made) for body in step.bodies]))
            elif not destinations:
                result.append(step)
        return result

    def sorted(self, own: _Destinations, user: Step, steps: list[Step]) -> _Bins:
        item, new = own.item, self.program.new_buffer
        unsorted, places = (new(dtypes.int32, item.extent, (0, own.bins << own.shift)) for _ in range(2))
        value = own.value or ex.as_value(item, dtypes.int32)
        payloads = new(value.dtype, item.extent, None if own.value else (0, item.high))
        steps.append(normalised(nest_of([item], Output(unsorted, item, own.place), sources=user.sources)))
        sort, starts = counting_sort(
            self.program,
            item.extent,
            own.bins + 1,
            lambda number: ex.as_index(ex.load(unsorted, number)) // (1 << own.shift),
            [
                Payload(places, lambda number: ex.load(unsorted, number)),
                Payload(payloads, lambda number: ex.substituter({item: number})(value)),
            ],
            user.sources,
        )
        steps += sort
        return _Bins(starts, places, payloads)

    def kernel(self, nest: Nest, own: _Destinations, bins: _Bins) -> Kernel:
        (out,), task, position = nest.outputs, Axis("task", own.bins), own.item
        value = ex.load(bins.payloads, position)
        if not own.value:
            value = _in_terms_of(ex.as_index(value), nest)(out.value)
        offset = ex.as_index(ex.load(bins.places, position)) + _row_offset(nest)
        span = ex.as_index(ex.load(bins.starts, task)), ex.as_index(ex.load(bins.starts, task + 1))
        output = Output(out.buffer, offset, value, Mode.UPDATE, out.combine)
        binned = Nest((position, *nest.parallel_axes), (output,), frozenset([position]), nest.sources, span)
        return Kernel((task,), [normalised(binned)], cost_model.nest_cycles(nest, self.target))
