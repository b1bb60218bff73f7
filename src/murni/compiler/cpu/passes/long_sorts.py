"""A sort of a few long rows is split between threads.

A sorting network sorts chunks apart, and then merges them. Its stages that reach across chunks are ordinary nests:

    y = sort_by_network<1 x 32768>(x)
    ->
    y = sort_by_network<4 x 8192>(x)
    for g < 2, i < 8192: y[16384*g + i], y[16384*g + 16383 - i] = the lesser and the greater of those two
    y = sort_by_merge<4 x 8192>(y)
    ... and the same for runs of twice the length

A radix sort becomes one counting sort for each digit.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised, numbered
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest, Output, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Index, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.ir.program import DIGIT_BITS, Loop, Program, Sort, SortMethod, expanding
from murni.compiler.cpu.passes.counting_sort import Payload, counting_sort
from murni.core import dtypes


def split_sorts(program: Program) -> None:
    program.steps = expanding(functools.partial(_split, program), program.steps)


def _split(program: Program, step: Step) -> list[Step]:
    if not isinstance(step, Sort) or step.rows >= cost_model.FEW_TASKS:
        return [step]
    if step.method is SortMethod.NETWORK and step.count > 2 * cost_model.SORT_TASK_KEYS:
        return [*_network_in_chunks(step)]
    if step.method is SortMethod.RADIX and cost_model.sort_cycles(step) >= 4 * cost_model.SPLIT_CYCLES * step.rows:
        return _radix_in_chunks(program, step)
    return [step]


def _network_in_chunks(sort: Sort) -> Iterator[Step]:
    (keys,), chunk = sort.results, max(cost_model.SORT_TASK_KEYS, sort.length // cost_model.SORT_CHUNKS)
    used, chunks = -(-sort.count // chunk), sort.length // chunk  # Later chunks are all padding, and stay so.
    yield (first := replace(sort, rows=sort.rows * used, length=chunk, count=chunk, pitch=(used, chunks)))
    if used < chunks:
        axes = row, place = numbered([sort.rows, (chunks - used) * chunk])
        padding = ex.constant(dtypes.highest(keys.dtype), keys.dtype)
        yield nest_of(axes, Output(keys, row * sort.length + place + used * chunk, padding), sources=sort.sources)
    for level in range(1, chunks.bit_length()):
        for left in range(level, 0, -cost_model.NETWORK_STAGES):
            yield _stages(
                sort, used * chunk, chunk << left, min(left, cost_model.NETWORK_STAGES), mirrored=left == level
            )
        yield replace(first, inputs=[keys], method=SortMethod.MERGE)


def _stages(sort: Sort, used: int, span: int, count: int, mirrored: bool) -> Nest:
    """`count` stages within each run of `span` keys. A merge's first one compares each key with its mirror image."""
    (keys,), size = sort.results, 1 << count
    axes = row, run, place = numbered([sort.rows, -(-used // span), apart := span // size])
    within = [place * -1 + (apart - 1) if mirrored and 2 * n >= size else place for n in range(size)]
    offsets = [row * sort.length + run * span + own + n * apart for n, own in enumerate(within)]
    values = [ex.load(keys, offset) for offset in offsets]
    for stage in range(1, count + 1):
        partner = size - 1 if mirrored and stage == 1 else size >> stage
        pairs = (sorted((n, n ^ partner)) for n in range(size))
        values = [
            ex.apply(Opcode.MIN if n == a else Opcode.MAX, values[a], values[b]) for n, (a, b) in enumerate(pairs)
        ]
    return nest_of(axes, *(Output(keys, *own) for own in zip(offsets, values)), sources=sort.sources)


def _radix_in_chunks(program: Program, sort: Sort) -> list[Step]:
    (keys,), (result,), row = sort.inputs, sort.results, ex.axis("sorted", sort.rows)
    steps: list[Step] = []
    start, positions, digits = row * sort.length, None, 8 * keys.dtype.itemsize // DIGIT_BITS
    for number in range(digits):
        key = functools.partial(_element, keys, start)
        earlier = functools.partial(_element, positions, ex.index(0)) if positions else _position
        keys, positions = program.new_buffer(keys.dtype, sort.length), program.new_buffer(dtypes.int32, sort.length)
        payloads = [Payload(positions, earlier), *([Payload(keys, key)] if number < digits - 1 else [])]
        digit = functools.partial(_digit, key, number)
        steps += counting_sort(program, sort.length, 1 << DIGIT_BITS, digit, payloads, sort.sources)[0]
        start = ex.index(0)
    assert positions
    place = ex.axis("i0", sort.count)
    output = Output(result, row * sort.count + place, ex.load(positions, place))
    steps.append(normalised(nest_of([place], output, sources=sort.sources)))
    return [Loop([steps], None, [], row, sources=sort.sources)] if type(row) is Axis else steps


def _element(buffer: Buffer, start: Index, item: Index) -> Value:
    return ex.load(buffer, start + item)


def _position(item: Index) -> Value:
    return ex.as_value(item, dtypes.int32)


def _digit(key: "functools.partial[Value]", number: int, item: Index) -> Index:
    value = key(item)
    shifted = ex.apply(Opcode.SHIFT_RIGHT_LOGICAL, value, ex.constant(number * DIGIT_BITS, value.dtype))
    return ex.as_index(ex.convert(shifted, dtypes.uint8))
