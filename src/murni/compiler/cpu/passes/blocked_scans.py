"""A long running sum, maximum or minimum is cut into blocks, which are then independent.

    for i < 1000000 in order: y[i] = running add of x[i]
    ->
    for b < 250, i < 4000 in order: totals[b] add= x[4000*b + i]
    for b < 251 in order: starts[b] = running add of select(1 <= b, totals[b - 1], 0)
    for b < 250, i < 4000 in order: y[4000*b + i] = running add of x[4000*b + i], after starts[b]

A running product of floats stays whole, as a block's product could overflow where the running one does not.
"""

import functools
import math

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import flat_index, normalised, unflattened
from murni.compiler.cpu.ir.nest import Mode, Nest, Output, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.ir.program import Program, expanding
from murni.compiler.cpu.passes.rows import rows_of
from murni.compiler.cpu.target import Target
from murni.core import dtypes


def block_scans(program: Program, target: Target) -> None:
    program.steps = expanding(functools.partial(_blocked, program, target), program.steps)


def is_mostly_serial(nest: Nest, target: Target) -> bool:
    """Whether a nest is long, and its independent axes give too few tasks."""
    if cost_model.nest_cycles(nest, target) < cost_model.SPLIT_CYCLES:
        return False
    rows = rows_of(nest, nest.parallel_axes, target)
    return rows.total // rows.least < cost_model.FEW_TASKS


def _blocked(program: Program, target: Target, step: Step) -> list[Step]:
    if not isinstance(step, Nest) or (out := step.outputs[0]).mode is not Mode.RUNNING:
        return [step]
    if (out.combine is Opcode.MUL and out.accumulator.kind == "f") or not is_mostly_serial(step, target):
        return [step]
    extents, others = [axis.extent for axis in step.serial_axes], step.parallel_axes
    wanted = cost_model.wanted_tasks(cost_model.nest_cycles(step, target)) * cost_model.CHAINS
    count = min(wanted, math.isqrt(math.prod(extents)))
    if count < cost_model.FEW_TASKS:
        return [step]
    length, rest = divmod(math.prod(extents), count)
    width = math.prod(axis.extent for axis in others)
    totals, starts = (program.new_buffer(out.accumulator, size * width) for size in (count, count + 1))
    block, boundary = Axis("block", count), Axis("block", count + 1)

    def place(number: Index) -> Index:
        return number * width + flat_index(others, [axis.extent for axis in others])

    def part(output: Output, number: Index, size: int) -> Nest:
        position = ex.axis("position", size)
        old = dict(zip(step.serial_axes, unflattened(number * length + position, extents)))
        return normalised(
            Nest(step.axes, (output,), step.serial, step.sources).reindexed(
                [number, *others, position], [position], old
            )
        )

    def resumed(number: Index) -> Output:
        return out._replace(carried=ex.load(starts, place(number)))

    # In float64, a total adds in the order of its block, so that sums of positive terms never fall between two blocks.
    mode = Mode.RUNNING if out.buffer.dtype == dtypes.float64 and out.combine is Opcode.ADD else Mode.REDUCE
    total = Output(totals, place(block), ex.convert(out.value, totals.dtype), mode, out.combine)
    has_earlier = ex.within(boundary, 1, count + 1)
    earlier = ex.select(has_earlier, ex.load(totals, place(boundary - 1), has_earlier), out.neutral)
    start = Output(starts, place(boundary), earlier, Mode.RUNNING, out.combine)
    steps: list[Step] = [
        part(total, block, length),
        normalised(nest_of([boundary, *others], start, serial=[boundary], sources=step.sources)),
        part(resumed(block), block, length),
    ]
    return [*steps, part(resumed(ex.index(count)), ex.index(count), rest)] if rest else steps
