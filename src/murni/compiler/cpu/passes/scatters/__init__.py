"""A long scatter is shared between threads: by private `tables`, by `bins`, or by `segments` if its places rise.

Whether they rise is seen at run time. That test and the sort into bins are shared by scatters with the same indices,
and leave a loop that does not change those.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.nest import Mode, Nest, Sources, Step
from murni.compiler.cpu.ir.nodes import Node
from murni.compiler.cpu.ir.program import Branch, Control, Loop, Program
from murni.compiler.cpu.passes.blocked_scans import is_mostly_serial
from murni.compiler.cpu.passes.counting_sort import MOST_ITEMS
from murni.compiler.cpu.passes.scatters.bins import Binning, binning_for, by_bins, sort_into_bins
from murni.compiler.cpu.passes.scatters.segments import by_segments, find_segments
from murni.compiler.cpu.passes.scatters.tables import in_private_tables, repaid_tables
from murni.compiler.cpu.passes.scatters.updates import Places, Updates, as_updates, most_tasks
from murni.compiler.cpu.target import Target


class _OrderTest(NamedTuple):
    places: Places
    tasks: int


class _Sorting(NamedTuple):
    binning: Binning
    unless: _OrderTest | None


_Preparation = _OrderTest | _Sorting


class _Plan(NamedTuple):
    updates: Updates
    cycles: float
    has_tables: bool
    test: _OrderTest | None
    sorting: _Sorting | None


def split_scatters(program: Program, target: Target) -> None:
    program.steps = _Splitter(program, target).block(program.steps, {})


def _plan(nest: Nest, target: Target) -> _Plan | None:
    cycles = cost_model.nest_cycles(nest, target)
    if cycles < cost_model.SPLIT_CYCLES or not nest.serial or not nest.writes.isdisjoint(x.buffer for x in nest.loads):
        return None
    updates = as_updates(nest)
    is_narrow = updates.row_bytes < cost_model.WIDE_ROW_BYTES
    # Threads share out a batch of scatters as it is, unless they are interleaved in a few cache lines.
    batch_bytes = math.prod(axis.extent for axis in nest.parallel_axes) * updates.table.dtype.itemsize
    is_interleaved = nest.axes[0] in nest.serial and batch_bytes < cost_model.FEW_TASKS * cost_model.FALSE_SHARING_BYTES
    if not (is_mostly_serial(nest, target) or (is_narrow and is_interleaved)):
        return None
    if (is_narrow and updates.length < cost_model.NARROW_UPDATES) or 2 * max(
        updates.length, updates.table.size
    ) > MOST_ITEMS:
        return None
    tables, tasks = repaid_tables(updates) if is_narrow else 0, most_tasks(updates, cycles)
    has_tables = tables >= (2 if updates.table.nbytes <= target.l2_bytes else cost_model.FEW_TASKS)
    is_long = updates.length >= cost_model.ORDERED_UPDATES
    test = _OrderTest(updates.places, tasks) if is_narrow and is_long and updates.table.size >= tasks else None
    binning = None if has_tables else binning_for(updates, cycles)
    return _Plan(updates, cycles, has_tables, test, binning and _Sorting(binning, test))


def _roots(preparation: _Preparation) -> list[Node]:
    """All that it computes from."""
    if isinstance(preparation, _OrderTest):
        return [*preparation.places]
    return [*preparation.binning.places, *filter(None, [preparation.binning.value])]


def _outlasts(preparation: _Preparation, step: Step) -> bool:
    return step.writes.isdisjoint(x.buffer for root in _roots(preparation) for x in ex.loads_in(root))


class _Splitter:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.plans: dict[Step, _Plan | None] = {}

    def plan(self, step: Step) -> _Plan | None:
        if step not in self.plans and isinstance(step, Nest) and step.outputs[0].mode is Mode.UPDATE:
            self.plans[step] = _plan(step, self.target)
        return self.plans.get(step)

    def needed_before(self, step: Step) -> list[_Preparation]:
        """What is prepared ahead of `step`: its own, a loop's invariant ones, and those of every branch."""
        if not isinstance(step, Control):
            return [own for own in (plan.test, plan.sorting) if own] if (plan := self.plan(step)) else []
        first, *others = ([own for inner in block for own in self.needed_before(inner)] for block in step.bodies)
        if isinstance(step, Branch):
            found = [own for own in first if all(own in other for other in others)]
        else:
            found = [own for block in (first, *others) for own in block]
        counter = step.counter if isinstance(step, Loop) else None
        return [own for own in found if _outlasts(own, step) and not any(counter in x.axes for x in _roots(own))]

    def block(self, steps: Sequence[Step], made: dict[_Preparation, Any]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            made = dict(made)
            for own in self.needed_before(step):
                if own not in made:
                    result += self.prepare(own, made, step.sources)
            if plan := self.plan(step):
                result += self.split(step, plan, made)
            made = {own: prepared for own, prepared in made.items() if _outlasts(own, step)}
            if isinstance(step, Control):
                result.append(replace(step, bodies=[self.block(body, made) for body in step.bodies]))
            elif not plan:
                result.append(step)
        return result

    def prepare(self, own: _Preparation, made: dict[_Preparation, Any], sources: Sources) -> list[Step]:
        if isinstance(own, _OrderTest):
            steps, made[own] = find_segments(self.program, *own, sources)
            return steps
        steps, made[own] = sort_into_bins(self.program, own.binning, sources)
        if own.unless is None:
            return steps
        test = [] if own.unless in made else self.prepare(own.unless, made, sources)
        return [*test, Branch([steps, []], made[own.unless].rises, sources=sources)]

    def split(self, step: Step, plan: _Plan, made: dict[_Preparation, Any]) -> list[Step]:
        general = [step]
        if plan.has_tables:
            general = in_private_tables(self.program, plan.updates, plan.cycles)
        elif plan.sorting:
            general = [by_bins(plan.updates, plan.sorting.binning, made[plan.sorting], plan.cycles)]
        if plan.test is None:
            return general
        rising = by_segments(self.program, plan.updates, segments := made[plan.test], plan.cycles)
        return [Branch([general, [rising]], segments.rises, sources=step.sources)]
