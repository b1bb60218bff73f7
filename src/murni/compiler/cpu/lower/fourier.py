"""Short Fourier transforms become the stages of Cooley and Tukey's method, with one signal in each lane of a vector.

Each stage is a nest that loads a few positions of a group of signals, transforms them in registers and stores them.
No group depends on another, so tiling runs the stages in the cache, with the nests that come before and after. The
result stays in groups, behind an index map.

    y = short_fft(x: [64, 8])
    ->  for g < 4, j < 8, w < 16: t1[g, j, w] = x[16*g + w, j]
        for g < 4, j < 4, w < 16: t1[g, j, w], t1[g, j + 4, w] = twiddles[j] * dft(t1[g, j, w], t1[g, j + 4, w])
        for g < 4, k < 2, w < 16: t2[g, k, w], ..., t2[g, k + 6, w] = dft(t1[g, 4*k, w], ..., t1[g, 4*k + 3, w])
        y[i, k] is t2[i // 16, k, i % 16]
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, flat_index, numbered, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Output
from murni.compiler.cpu.ir.nodes import Index, Load, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.lower.codelets import Complex, dft
from murni.compiler.cpu.lower.index_maps import Point, Tensor
from murni.compiler.cpu.lower.signal_groups import Groups, choose_grouping, first_step
from murni.compiler.cpu.target import Target
from murni.core.array import LINE_BYTES, Concrete, NumpyArray, adopt
from murni.core.types import ArrayType
from murni.primitives.short_fft import prime_factors, roots_of_unity

Signals = Callable[[Index, Index, Index], Sequence[Value]]  # The parts of an element, by group, position and lane.
Offset = Callable[[Index, Index, Index, Index], Index]  # By group, position, part and lane.


class Block(Protocol):
    """Where buffers come from, and nests go."""

    def new(self, type: ArrayType) -> Buffer: ...
    def literal(self, array: Concrete) -> Tensor: ...
    def emit(self, axes: Iterable[Index], *outputs: Output, serial: Iterable[Index] = ()) -> None: ...


@functools.cache
def radices(length: int, largest: int) -> tuple[int, ...]:
    """The fewest and most even factors, in rising order. Only a prime may be above `largest`."""
    if length == 1:
        return ()
    small = (n for n in range(2, largest + 1) if length % n == 0 and n // (n & -n) <= cost_model.FFT_UNROLLED_ODD)
    options = (tuple(sorted((n, *radices(length // n, largest)))) for n in {*small, max(prime_factors(length))})
    return min(options, key=lambda factors: (len(factors), sum(factors), factors))


def lower_short_fft(
    block: Block, target: Target, parts: Sequence[Tensor], types: Sequence[ArrayType], length: int, sign: int
) -> list[Tensor]:
    stages, half = _Stages(block, target, parts, sign), length // 2
    signals, grouping = stages.gathered(parts), stages.grouping
    # No reader can follow a long and ragged run, so its signals go back into rows while they are in the cache.
    is_long = grouping.is_ragged and grouping.groups_in_run > cost_model.FFT_RUN_GROUPS
    is_restored = is_long and (len(parts) == 1 or len(types) == 1 or stages.came_in_rows)
    result = stages.new(types[0].shape[-1], len(types)) if is_restored else stages.result(types)
    if len(parts) == 1:
        stages.transform(_in_pairs(signals, half), half, result)
        stages.mirror(result, half, result, is_forward=True)
    elif len(types) == 1:
        stages.mirror(signals, half, paired := stages.writable(signals, half + 1), is_forward=False)
        stages.transform(paired, half, result)
    else:
        stages.transform(signals, length, result)

    rows = stages.in_rows(result, result.length, result.parts) if is_restored else None

    def element(part: int, index: Point) -> Value:
        run, place = grouping.locate(index)
        if rows:
            return rows(run * grouping.groups_in_run + place // grouping.lanes, index[-1], place % grouping.lanes)[part]
        return ex.load(result.buffer, result.in_run(run, place, index[-1], part))

    return [Tensor(type, functools.partial(element, part)) for part, type in enumerate(types)]


def _in_pairs(real: Signals, half: int) -> Signals:
    """The even elements plus i times the odd ones."""
    if isinstance(real, Groups):
        return replace(real, length=half, parts=2)
    return lambda group, position, lane: [real(group, position * 2 + n, lane)[0] for n in (0, 1)]


class _Stages:
    def __init__(self, block: Block, target: Target, parts: Sequence[Tensor], sign: int) -> None:
        self.block, self.target, self.sign = block, target, sign
        self.grouping, self.type = choose_grouping(parts), parts[0].type
        self.came_in_rows = False  # Whether each signal was one contiguous row of complex numbers.

    def axes(self, *extents: int) -> list[Index]:
        return numbered([self.grouping.groups, *extents, self.grouping.lanes])

    def new(self, length: int, parts: int = 2) -> Groups:
        type = self.type.with_shape((self.grouping.groups, length, parts, self.grouping.lanes))
        return Groups(self.block.new(type), self.grouping, length, parts)

    def writable(self, signals: Signals, length: int) -> Groups:
        return signals if isinstance(signals, Groups) else self.new(length)

    def result(self, types: Sequence[ArrayType]) -> Groups:
        """It is laid out by runs, unless that keeps its readers from following it group by group."""
        grouping, length = self.grouping, types[0].shape[-1]
        is_small = grouping.groups_in_run * length * len(types) * LINE_BYTES <= cost_model.FFT_SMALL_RUN_BYTES
        slack = -length % grouping.lanes if length > grouping.lanes else 0  # The next transform reads whole vectors.
        return replace(self.new(length + slack, len(types)), by_runs=grouping.is_ragged or is_small)

    def table(self, values: NumpyArray) -> Callable[..., Complex]:
        pairs = self.block.literal(adopt(np.stack([values.real, values.imag], -1).astype(self.type.dtype)))
        return lambda *index: Complex(*(pairs.at([*index, ex.index(part)]) for part in (0, 1)))

    def copy(self, signals: Signals, length: int, buffer: Buffer, offset: Offset) -> None:
        """Parts that lie a fixed distance apart take turns in one transposition. Two at once would spill registers."""
        axes = group, position, lane = self.axes(length)
        if gap := _gap(values := signals(*axes)):
            both = group, position, part, lane = self.axes(length, 2)
            value = _shifted(signals(group, position, lane)[0], part * gap)
            self.block.emit(by_stride(both, offset(*both)), Output(buffer, offset(*both), value))
        else:
            stores = [Output(buffer, offset(group, position, ex.index(n), lane), x) for n, x in enumerate(values)]
            self.block.emit(by_stride(axes, stores[0].offset), *stores)

    def in_rows(self, signals: Signals, length: int, parts: int) -> Signals:
        """A copy in which each part of each signal is contiguous."""
        extents = [self.grouping.groups, self.grouping.lanes, parts, length]
        buffer = self.block.new(self.type.with_shape(extents))

        def offset(group: Index, position: Index, part: Index, lane: Index) -> Index:
            return flat_index([group, lane, part, position], extents)

        self.copy(signals, length, buffer, offset)
        return lambda group, at, lane: [ex.load(buffer, offset(group, at, ex.index(n), lane)) for n in range(parts)]

    def gathered(self, parts: Sequence[Tensor]) -> Signals:
        """The operands, copied into groups unless the first stage can read them where they are."""
        signals: Signals = functools.partial(self.grouping.read, parts)
        axes = _, position, lane = self.axes(length := parts[0].type.shape[-1])
        values = signals(*axes)
        nodes = [x for x in ex.walk(values) if isinstance(x, Value)]
        work, loads = sum(map(cost_model.of_node, nodes)), [x for x in nodes if type(x) is Load]
        steps = [first_step(x.offset, position) for x in loads if ex.stride(x.offset, lane) not in (0, 1, -1, 2)]
        if not steps and work + len(loads) <= cost_model.FFT_FUSED_READ * len(parts):
            return signals
        self.came_in_rows = 2 in steps
        is_plain = work <= cost_model.TRANSPOSED_BODY and len(steps) <= 2 and (set(steps) <= {1} or _gap(values) == 1)
        if not is_plain and min(steps, default=math.inf) <= 2 and length >= cost_model.CONTIGUOUS_RUN:
            signals = self.in_rows(signals, length, len(parts))  # Only a plain read is transposed well.
        result = self.new(length, len(parts))
        self.copy(signals, length, result.buffer, result.offset)
        return result

    def transform(self, signals: Signals, length: int, result: Groups) -> None:
        """By decimation in frequency, in place. The last stage puts the digits of a position in their order."""
        factors = radices(length, self.target.registers // cost_model.FFT_REGISTERS) or (1,)
        for number, radix in enumerate(factors):
            rest = math.prod(factors[number + 1 :])
            written = self.writable(signals, length) if rest > 1 else result
            self.stage(signals, factors[:number], radix, rest, written)
            signals = written

    def stage(self, signals: Signals, earlier: Sequence[int], radix: int, rest: int, result: Groups) -> None:
        """Transforms one axis of [*earlier, radix, rest], and turns each result by its twiddle factor."""
        blocks = math.prod(earlier)
        if radix % 2 and radix > cost_model.FFT_UNROLLED_PRIME:
            products = self.symmetric_products(signals, blocks, radix, rest)
            axes = group, block, j, k, lane = self.axes(blocks, rest, radix // 2 + 1)
            even, odd = (products(group, block, j, ex.index(half), k, lane) for half in (0, 1))
            values = [((k * -1 + radix) % radix, even.plus_i(-1, odd)), (k, even.plus_i(1, odd))]
        else:
            axes = group, block, j, lane = self.axes(blocks, rest)
            taken = [Complex(*signals(group, (block * radix + n) * rest + j, lane)) for n in range(radix)]
            values = [*zip(map(ex.index, range(radix)), dft(taken, self.sign))]
        if rest > 1:
            twiddle = self.table(roots_of_unity(np.outer(range(rest), range(radix)), rest * radix, self.sign))
            values = [(k, z.times(twiddle(j, k)) if k.high else z) for k, z in values]
            values = [((block * radix + k) * rest + j, z) for k, z in values]
        else:
            reversed_digits = flat_index(unflattened(block, earlier)[::-1], earlier[::-1])
            values = [(k * blocks + reversed_digits, z) for k, z in values]
        self.block.emit(axes, *(out for position, z in values for out in result.stores(group, position, lane, z)))

    def symmetric_products(self, signals: Signals, blocks: int, radix: int, rest: int) -> Callable[..., Complex]:
        """For a large prime: cosines times the sums of opposite elements, and sines times their differences."""
        count = radix // 2 + 1
        folded, products = (self.new(blocks * rest * 2 * count) for _ in range(2))

        def position(*index: Index) -> Index:
            return flat_index(index, [blocks, rest, 2, count])

        axes = group, block, j, n, lane = self.axes(blocks, rest, count)
        x, y = (
            Complex(*signals(group, (block * radix + own) * rest + j, lane)) for own in (n, (n * -1 + radix) % radix)
        )
        halves = zip(map(ex.index, (0, 1)), (x.plus(1, y), x.plus(-1, y)))
        self.block.emit(
            axes, *(out for h, z in halves for out in folded.stores(group, position(block, j, h, n), lane, z))
        )
        roots = roots_of_unity(np.outer(range(count), range(count)), radix, self.sign)
        roots[:, 0] /= 2  # The first element is its own opposite.
        table = self.block.literal(adopt(np.stack([roots.real, roots.imag]).astype(self.type.dtype)))
        axes = group, block, j, half, k, n, part, lane = self.axes(blocks, rest, 2, count, count, 2)
        term = ex.load(folded.buffer, folded.offset(group, position(block, j, half, n), part, lane))
        term = ex.apply(Opcode.MUL, table.at([half, k, n]), term)
        offset = products.offset(group, position(block, j, half, k), part, lane)
        self.block.emit(axes, Output(products.buffer, offset, term, Mode.REDUCE, Opcode.ADD), serial=[n])
        return lambda group, *index: Complex(*products(group, position(*index[:-1]), index[-1]))

    def mirror(self, signals: Signals, half: int, result: Groups, is_forward: bool) -> None:
        """Between half of a real signal's spectrum, and the spectrum of its elements in pairs."""
        count, scale = half // 2 + 1, 0.5 if is_forward else 1
        axes = group, k, lane = self.axes(count)
        opposite = k * -1 + half
        pair = [Complex(*signals(group, at, lane)) for at in (k, opposite % half if is_forward else opposite)]
        if not is_forward:  # The first frequency and the Nyquist one have no imaginary part.
            pair = [Complex(re, ex.select(ex.within(k, 1, count), im, ex.constant(0, im.dtype))) for re, im in pair]
        even, odd = (pair[0].plus(sign, pair[1].conjugate) for sign in (1, -1))
        odd = odd.times(self.table(self.sign * 1j * scale * roots_of_unity(np.arange(count), 2 * half, self.sign))(k))
        even = even.scaled(scale) if is_forward else even
        low, high = even.plus(1, odd), even.plus(-1, odd).conjugate
        self.block.emit(axes, *result.stores(group, opposite, lane, high), *result.stores(group, k, lane, low))


def _gap(parts: Sequence[Value]) -> int:
    """If the imaginary part is the real one, read some elements further on: how many. Otherwise 0."""
    loads = [ex.loads_in(part) for part in parts]
    gap = loads[1][0].offset.constant - loads[0][0].offset.constant if len(parts) == 2 and all(loads) else 0
    return gap if gap and _shifted(parts[0], gap) is parts[1] else 0


def _shifted(x: Value, by: Index | int) -> Value:
    """`x` with every load moved on."""
    return ex.substituter({}, lambda buffer, offset, guard: ex.load(buffer, offset + by, guard))(x)
