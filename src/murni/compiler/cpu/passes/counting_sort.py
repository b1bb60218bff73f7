"""A stable counting sort as nests, in which chunks of the items are independent. Scatters and long sorts use it.

for c, i in order: cursors[c, key(c, i)] add= 1
for k in order, c in order: cursors[c, k] = running add of cursors[c, k]
for c, i in reverse order: cursors[c, key(c, i)] -= 1, and sorted[cursors[c, key(c, i)]] = payload(c, i)
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Output, Sources, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.ir.program import Program
from murni.core import dtypes

MOST_ITEMS = 2**31 - 1  # Counts are int32.


class Payload(NamedTuple):
    """What an item takes to its sorted place in `buffer`."""

    buffer: Buffer
    of_item: Callable[[Index], Value]


def counting_sort(
    program: Program,
    items: int,
    keys: int,
    key: Callable[[Index], Index],
    payloads: Sequence[Payload],
    sources: Sources,
) -> tuple[list[Step], Buffer]:
    """The steps, and a buffer whose first `keys` elements then say where the items with each key start."""
    chunks = max(2, min(cost_model.wanted_tasks(items * cost_model.BINNING_CYCLES), cost_model.MANY_TASKS))
    line = cost_model.FALSE_SHARING_BYTES // 4
    pitch, (length, rest) = -(-keys // line) * line, divmod(items, chunks)
    # What does not divide evenly is one more chunk.
    cursors = program.new_buffer(dtypes.int32, (chunks + bool(rest)) * pitch, bounds=(0, items))
    parts: list[tuple[Index, int]] = [(Axis("chunk", chunks), length)]
    if rest:
        parts.append((ex.index(chunks), rest))
    one, place = ex.constant(1, dtypes.int32), Axis("place", cursors.size)
    steps: list[Step] = [nest_of([place], Output(cursors, place, ex.constant(0, dtypes.int32)), sources=sources)]
    for chunk, size in parts:
        step = ex.axis("item", size)
        count = Output(cursors, chunk * pitch + key(chunk * length + step), one, Mode.UPDATE, Opcode.ADD)
        steps.append(normalised(nest_of([chunk, step], count, serial=[step], sources=sources)))
    axes = own, chunk = Axis("key", keys), Axis("chunk", cursors.size // pitch)
    ends = Output(cursors, chunk * pitch + own, ex.load(cursors, chunk * pitch + own), Mode.RUNNING, Opcode.ADD)
    steps.append(nest_of(axes, ends, serial=axes, sources=sources))
    for chunk, size in parts:
        step = ex.axis("item", size)
        item = chunk * length + (size - 1) - step
        slot = ex.as_index(ex.load(cursors, cursor := chunk * pitch + key(item))) - 1
        moves = [Output(buffer, slot, of_item(item), Mode.UPDATE) for buffer, of_item in payloads]
        advance = Output(cursors, cursor, ex.as_value(slot, dtypes.int32), Mode.UPDATE)
        steps.append(normalised(nest_of([chunk, step], *moves, advance, serial=[step], sources=sources)))
    return steps, cursors
