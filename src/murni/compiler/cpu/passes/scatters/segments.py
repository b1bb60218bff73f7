"""Where the places of a scatter rise, as sorted segment numbers do, each task takes whole segments as they stand.

    for i < 80000 in order: sums[segment[i]] add= u[i]
    ->
    rises = every segment[i] <= segment[i + 1];  starts[t] = the first i with segment[i] = segment[10000*t]
    if rises: in parallel, task < 8: for starts[task] <= i < starts[task + 1] in order: sums[segment[i]] add= u[i]

A dropped update counts as going behind all others, as the padding of a sparse array does.
"""

from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Nest, Output, Sources, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.ir.program import Branch, Kernel, Loop, Program
from murni.compiler.cpu.passes.scatters.updates import Places, Updates, run_of_updates
from murni.core import dtypes


class Segments(NamedTuple):
    rises: Buffer  # 1 if the places do, and else 0.
    starts: Buffer  # Of each task's updates, and then of the dropped ones.


def find_segments(program: Program, places: Places, tasks: int, sources: Sources) -> tuple[list[Step], Segments]:
    """A sample comes first, so places in no order cost next to nothing."""
    count, dropped, zero = places.item.extent, places.corner.high + 1, ex.index(0)
    sampled, rises = (program.new_buffer(dtypes.int32, 1, (0, 1)) for _ in range(2))
    starts, task = program.new_buffer(dtypes.int32, tasks + 1, (0, count)), Axis("boundary", tasks + 1)

    def place(item: Index) -> Value:
        return places.of(ex.clamp(item, 0, count - 1), dropped)

    def compared(result: Buffer, stride: int) -> Nest:
        pair = Axis("pair", (count - 1) // stride)
        is_rising = ex.convert(ex.apply(Opcode.LE, place(pair * stride), place(pair * stride + stride)), dtypes.int32)
        output = Output(result, zero, is_rising, Mode.REDUCE, Opcode.MIN)
        return normalised(nest_of([pair], output, serial=[pair], sources=sources))

    # A bisection, which decides the bits of each start from the highest.
    bit, one = Axis("bit", count.bit_length()), ex.constant(1, dtypes.int32)
    step = ex.apply(Opcode.SHIFT_LEFT, one, ex.as_value(bit * -1 + bit.high, dtypes.int32))
    further = ex.apply(Opcode.ADD, start := ex.load(starts, task), step)
    wanted = ex.select(ex.within(task, 0, tasks), place(task * (count // tasks)), ex.constant(dropped, dtypes.int32))
    is_before = ex.both(
        ex.within(ex.as_index(further), 0, count + 1), ex.apply(Opcode.LT, place(ex.as_index(further) - 1), wanted)
    )
    bisect = nest_of([task], Output(starts, task, ex.select(is_before, further, start)), sources=sources)
    steps: list[Step] = [
        compared(sampled, count // cost_model.ORDER_SAMPLES),
        nest_of([task], Output(starts, task, ex.constant(0, dtypes.int32)), sources=sources),
        Branch(
            [
                [nest_of([], Output(rises, zero, ex.constant(0, dtypes.int32)), sources=sources)],
                [compared(rises, 1), Loop([[bisect]], None, [starts], bit, sources=sources)],
            ],
            sampled,
            sources=sources,
        ),
    ]
    return steps, Segments(rises, starts)


def by_segments(program: Program, updates: Updates, segments: Segments, cycles: float) -> Kernel:
    task, places = Axis("task", segments.starts.size - 1), ex.as_value(updates.places.corner, dtypes.int32)
    start, stop = (ex.as_index(ex.load(segments.starts, task + n)) for n in (0, 1))
    has_runs = updates.length >= cost_model.MERGED_RUN * updates.table.size
    is_word = not updates.row and updates.table.dtype.itemsize >= 4
    run, private = run_of_updates(program, updates, updates.table, places, (start, stop), has_runs and is_word)
    return Kernel((task,), run, cycles, private)
