"""A decoder is a cheap map that makes a large array out of a much narrower one. It moves to where it is read.

A reader that uses each element only a few times computes it in place. Any other gets a decoder of its own, just before
it. So a model's weights are never all held wide, neither across a loop nor until a backward pass.

    for i: t1[i] = float32(in0[i])
    loop: for j, k in order: y[j] add= mul(x[k], t1[K*j + k])
    ->
    loop: for j, k in order: y[j] add= mul(x[k], float32(in0[K*j + k]))
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, flat_index, footprint, normalised, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Nest, Output, Step
from murni.compiler.cpu.ir.nodes import Index, Load, Value
from murni.compiler.cpu.ir.program import Call, Control, Loop, Program, all_steps, own_buffers
from murni.compiler.cpu.target import Target

DECODED = "decoded"  # The names of readers' own copies start with this. They merge with nothing, so each lives briefly.


def is_cheap_map(step: Step) -> bool:
    """Whether `step` fills one temporary buffer, each element by itself and in few instructions."""
    if not isinstance(step, Nest) or step.serial or len(step.outputs) > 1:
        return False
    (out,), order = step.outputs, by_stride(step.axes, step.outputs[0].offset)
    is_whole = out.offset is flat_index(order, [a.extent for a in order]) and step.points == out.buffer.size
    is_cheap = cost_model.arithmetic(step) <= cost_model.DECODING_COST
    return is_whole and is_cheap and out.buffer.temporary and out.mode is Mode.STORE


def inlined(nest: Nest, decoders: Mapping[Buffer, Nest]) -> Nest:
    """`nest` with the expressions of these maps in the place of its loads from their buffers."""

    def decoded(buffer: Buffer, offset: Index, guard: Value | None) -> Value:
        if buffer not in decoders:
            return ex.load(buffer, offset, guard)
        (out,), axes = decoders[buffer].outputs, decoders[buffer].axes
        order = by_stride(axes, out.offset)
        value = ex.substituter(dict(zip(order, unflattened(offset, [axis.extent for axis in order]))))(out.value)
        return ex.guarded(value, guard) if guard else value

    return nest if nest.reads.isdisjoint(decoders) else normalised(nest.mapped(ex.substituter({}, decoded)))


def is_read_seldom(nest: Nest, x: Load) -> bool:
    is_product = nest.factors or nest.decoded
    whole = nest.decoded[1] if nest.decoded and x is not nest.decoded[0] else x
    return nest.points // footprint(whole, nest.axes) < (cost_model.OWN_PANEL_ROWS[0] if is_product else 2)


def _decoders_of_weights(program: Program) -> Callable[[Nest], bool]:
    """A test for decoders that lead to a product, and whose operands keep their values."""
    steps = [*all_steps(program.steps)]
    writers = Counter(buffer for step in steps if not isinstance(step, Control) for buffer in step.writes)
    writers.update(program.inputs)  # The caller wrote these, and a result may take the place of a donated one.
    changing = {buffer for buffer, count in writers.items() if count > 1}
    changing |= {buffer for step in steps if isinstance(step, Loop) for buffer in step.carries}
    weights = set[Buffer]()
    for nest in (step for step in reversed(steps) if isinstance(step, Nest)):
        if nest.factors or nest.decoded or (nest.writes <= weights and not nest.serial):
            weights |= nest.reads
    weights -= changing.union(*(own_buffers(step) for step in steps if not isinstance(step, Nest)))

    def is_decoder(nest: Nest) -> bool:
        size = (out := nest.outputs[0]).buffer.nbytes
        if size < cost_model.OWN_PANEL_BYTES or out.buffer not in weights or out.gaps or not is_cheap_map(nest):
            return False
        read = {x.buffer: min(footprint(x, nest.axes), x.buffer.size) * x.dtype.itemsize for x in nest.loads}
        is_plain = changing.isdisjoint(read) and not any(ex.loads_in(x.offset) for x in nest.loads)
        return is_plain and 0 < cost_model.DECODER_GROWTH * sum(read.values()) <= size

    return is_decoder


def _with_own_decoder(nest: Nest, x: Load, decoder: Nest, program: Program) -> tuple[Nest, Nest]:
    """A copy of `decoder`, and `nest` reading that. A product gets a plain matrix, whatever order the codes have."""
    axes = [axis for axis in nest.axes if axis in x.axes]
    is_summed_first = not nest.serial.isdisjoint(by_stride(axes, x.offset)[:1])
    axes.sort(key=lambda axis: (axis in nest.serial) != is_summed_first)
    if x in nest.factors and not x.guard and footprint(x, axes) <= x.buffer.size:
        own, offset = (
            program.new_buffer(x.dtype, footprint(x, axes), prefix=DECODED),
            flat_index(axes, [a.extent for a in axes]),
        )
        copy = inlined(Nest(tuple(axes), (Output(own, offset, x),), sources=decoder.sources), {x.buffer: decoder})
        return copy, normalised(nest.mapped(ex.substituter({x: ex.load(own, offset)})))
    names = {x.buffer: program.new_buffer(x.dtype, x.buffer.size, x.buffer.bounds, DECODED)}
    return decoder.renamed(lambda b: names.get(b, b)), nest.renamed(lambda b: names.get(b, b))


def sink_decoders(program: Program, target: Target, makes_copies: bool = True) -> None:
    is_decoder = _decoders_of_weights(program)
    found = [step for step in all_steps(program.steps) if isinstance(step, Nest) and is_decoder(step)]
    are_cached = sum(nest.outputs[0].buffer.nbytes for nest in found) <= cost_model.CACHED_WEIGHTS * target.l2_bytes

    def block(steps: list[Step], outer: Mapping[Buffer, Nest]) -> list[Step]:
        placed, decoders = list[Step](), dict(outer)
        for step in steps:
            if isinstance(step, Control):
                known = {} if are_cached and isinstance(step, Loop) else decoders
                step = step.transformed(functools.partial(block, outer=known))
            elif isinstance(step, Nest):
                reused = {x.buffer for x in step.loads if x.buffer in decoders and not is_read_seldom(step, x)}
                step = inlined(step, {b: decoders[b] for b in step.reads - reused if b in decoders})
                while (
                    makes_copies and not are_cached and (x := next((x for x in step.loads if x.buffer in reused), None))
                ):
                    copy, step = _with_own_decoder(step, x, decoders[x.buffer], program)
                    placed.append(copy)
                if is_decoder(step):
                    decoders[step.outputs[0].buffer] = step
            placed.append(step)
        made, read, kept = {*decoders.values()} - {*outer.values()}, set[Buffer](), []
        for step in reversed(placed):
            if step not in made or step.writes <= read:
                kept.append(step)
                read |= step.reads
        return kept[::-1]

    if found:
        program.steps = block(program.steps, {})


def mark_cold_inputs(program: Program, target: Target) -> None:
    """Weights that sums read once, and that are too many for the cache, will come from afar each time."""
    calls = Counter(id(step.callee) for step in all_steps(program.steps) if isinstance(step, Call))
    times = {buffer: calls[id(part)] for part in program.callees for buffer in part.inputs}
    found = {
        x.buffer
        for part in program.parts
        for step in all_steps(part.steps)
        if isinstance(step, Nest)
        for x in (step.factors or (ex.loads_in(step.decoded[1]) if step.decoded else ()))
        if x.buffer.slot is not None or x.buffer in times
        if is_read_seldom(step, x)
    }
    total = sum(buffer.nbytes * times.get(buffer, 1) for buffer in found)
    for buffer in found if total > cost_model.CACHED_WEIGHTS * target.l2_bytes else ():
        buffer.is_cold = buffer.nbytes >= cost_model.STREAM_BYTES
