"""Loop fusion: nests over the same points become one with several outputs, and pass values in registers.

for i: t1[i] = exp(x[i])
for i in order: s[0] add= t1[i]
->
for i in order: v0 = exp(x[i]); t1[i] = v0; s[0] add= v0
"""

import functools
import itertools

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Nest, Step
from murni.compiler.cpu.ir.program import Control, Program, all_steps, everywhere
from murni.compiler.cpu.passes.decoders import DECODED


def merge_nests(program: Program) -> None:
    steps = everywhere(_merge_block, program.steps)
    while True:
        read = {b for step in all_steps(steps) for b in (step.held if isinstance(step, Control) else step.reads)}
        if not any(
            isinstance(s, Nest) and any(b.temporary and b not in read for b in s.writes) for s in all_steps(steps)
        ):
            break
        steps = everywhere(functools.partial(_without_dead_stores, read), steps)
    program.steps = everywhere(lambda block: [normalised(s) if isinstance(s, Nest) else s for s in block], steps)


def _without_dead_stores(read: set[Buffer], block: list[Step]) -> list[Step]:
    kept = []
    for step in block:
        if isinstance(step, Nest):
            outputs = tuple(out for out in step.outputs if out.buffer in read or not out.buffer.temporary)
            if not outputs:
                continue
            if len(outputs) < len(step.outputs):
                serial = step.serial if any(out.mode is not Mode.STORE for out in outputs) else frozenset()
                step = Nest(step.axes, outputs, serial, step.sources)
        kept.append(step)
    return kept


def _merge_block(block: list[Step]) -> list[Step]:
    result: list[Step] = []
    for step in map(_unrolled, block):
        if not (isinstance(step, Nest) and _is_mergeable(step) and _merge_upward(result, step)):
            result.append(step)
    return result


def _unrolled(step: Step) -> Step:
    """A nest over a few points becomes scalar code, which merges with such neighbours whatever their shapes."""
    if not isinstance(step, Nest) or step.serial or step.points > cost_model.SCALAR_POINTS:
        return step
    if step.outputs[0].mode is not Mode.STORE or cost_model.arithmetic(step) > cost_model.SCALAR_COST:
        return step
    points = itertools.product(*(map(ex.index, range(axis.extent)) for axis in step.axes))
    copies = (step.mapped(ex.substituter(dict(zip(step.axes, point)))) for point in points)
    return Nest((), tuple(out._replace(limits=()) for copy in copies for out in copy.outputs), sources=step.sources)


def _merged_scalars(first: Nest, second: Nest) -> Nest | None:
    """Here each access is to one place, so two of them meet exactly if their offsets are equal."""
    if len(first.nodes) + len(second.nodes) > cost_model.SCALAR_NODES or any(
        out.mode is not Mode.STORE for out in first.outputs + second.outputs
    ):
        return None
    written = {(out.buffer, out.offset): out for out in first.outputs}
    for buffer, offset, _, _ in second.accesses:
        if buffer in first.writes and any(b is buffer and (place - offset).args for b, place in written):
            return None
    forwarded = {x: written[x.buffer, x.offset].value for x in second.loads if (x.buffer, x.offset) in written}
    later = second.mapped(ex.substituter(forwarded)).outputs
    merged = Nest(
        (),
        tuple((written | {(out.buffer, out.offset): out for out in later}).values()),
        sources=first.sources | second.sources,
    )
    return merged if max(out.value.depth for out in later) <= cost_model.SCALAR_DEPTH else None


def _is_mergeable(nest: Nest) -> bool:
    if nest.factors or nest.decoded or nest.outputs[0].buffer.name.startswith(DECODED):
        return False
    return all(out.mode in (Mode.STORE, Mode.REDUCE) for out in nest.outputs)


def _merge_upward(steps: list[Step], nest: Nest) -> bool:
    for position in range(len(steps) - 1, max(len(steps) - cost_model.MERGE_WINDOW, 0) - 1, -1):
        earlier = steps[position]
        if isinstance(earlier, Nest) and (merged := _merged(earlier, nest)):
            steps[position] = merged
            return True
        if earlier.conflicts(nest):
            break
    return False


def _merged(first: Nest, second: Nest) -> Nest | None:
    if not first.axes and not second.axes:
        return _merged_scalars(first, second)
    if first.outputs[0].gaps != second.outputs[0].gaps:
        return None
    if first.axes != second.axes or (first.serial and second.serial and first.serial != second.serial):
        return None
    if (
        not _is_mergeable(first)
        or len(first.outputs) >= cost_model.MERGED_OUTPUTS
        or len(first.nodes) + len(second.nodes) > cost_model.MERGED_NODES
    ):
        return None
    shares = any(x.offset.axes.issuperset(first.axes) for x in set(first.loads).intersection(second.loads))
    if (
        not (first.conflicts(second) or shares or first.points <= cost_model.TINY_POINTS)
        or first.writes & second.writes
    ):
        return None
    forwarded = {}
    for writer, reader in ((first, second), (second, first)):
        for out in writer.outputs:
            for x in (x for x in reader.loads if x.buffer is out.buffer):
                if out.mode is not Mode.STORE or x.guard or x.offset is not out.offset:
                    return None
                if writer is first:
                    forwarded[x] = out.value
    outputs = first.outputs + second.mapped(ex.substituter(forwarded)).outputs
    return Nest(first.axes, outputs, first.serial | second.serial, first.sources | second.sources)
