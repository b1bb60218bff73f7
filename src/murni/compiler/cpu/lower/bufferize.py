"""From a graph to steps: each stored value becomes a loop nest over a new buffer, with all else fused into it.

Updates and carries are written as copies here, and `passes/copy_elision.py` removes those that it can:

    y = x.at[k].set(0.0); s = sum(y * y)
    ->  t1 = copy of in0
        once: t1[k] = 0.0
        for i in order: t2[0] add= mul(t1[i], t1[i])
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.graph.masked_loops import masked_test_p
from murni.compiler.cpu.graph.tasks import is_a_task
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, numbered, reordered, row_major, split_at_divisions
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Mode, Output, Sources, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Constant, Index, Load, Value, affine, current_table
from murni.compiler.cpu.ir.opcodes import COMBINERS, Opcode
from murni.compiler.cpu.ir.program import (
    AwaitTransfer,
    Branch,
    Call,
    Copy,
    Fence,
    HostCall,
    Loop,
    Program,
    Routine,
    Sort,
    SortMethod,
    StartTransfer,
)
from murni.compiler.cpu.lower.dimensions import makes_pairs
from murni.compiler.cpu.lower.fourier import lower_short_fft
from murni.compiler.cpu.lower.fusion import fusible_ops, stored_values
from murni.compiler.cpu.lower.index_maps import (
    Point,
    Tensor,
    block_starts,
    fused,
    selected,
    stored,
    summation,
    summed_axes,
)
from murni.compiler.cpu.lower.layout import assign_layouts, reading_order, runs_across_rows, strides_with_innermost
from murni.compiler.cpu.lower.limits import Limits
from murni.compiler.cpu.lower.trimming import Trimmed, trim
from murni.compiler.cpu.target import Target
from murni.core import dtypes
from murni.core.array import Concrete
from murni.core.graph import Atom, Graph, Op, Var
from murni.core.lists import cut
from murni.core.source import Source, at
from murni.core.types import ArrayType, Shape
from murni.primitives.bounded_scan import bounded_scan_p
from murni.primitives.collectives import Exchange
from murni.runtime.distributed.link import Transfer

Strides = Sequence[int]


def lower(graph: Graph, constants: int, target: Target) -> Program:
    """Python passes the inputs, then the large constants, then the outputs."""
    program = _signature("main", graph, constants)
    program.slots = len(program.inputs) + constants + len(program.outputs)
    trimmed = trim(graph)
    _Lowering(program, target, trimmed).fill(program, trimmed.graph)
    return program


def _signature(name: str, graph: Graph, constants: int = 0) -> Program:
    first_output = len(graph.inputs) + constants
    inputs = [Buffer(t.dtype, t.size, f"in{i}", i) for i, t in enumerate(graph.input_types)]
    outputs = [Buffer(t.dtype, t.size, f"out{i}", first_output + i) for i, t in enumerate(graph.output_types)]
    return Program(name, inputs, outputs, current_table.get())


class _Lowering:
    """What all the blocks of a program share."""

    def __init__(self, program: Program, target: Target, trimmed: Trimmed) -> None:
        self.program, self.target, self.trimmed = program, target, trimmed
        self.lengths: dict[Var, Tensor] = {}  # The scalars so far, of which limits are made.
        self.constants: dict[Any, Buffer] = {}
        self.callees: dict[Graph, Program] = {}

    def fill(self, program: Program, graph: Graph) -> None:
        block = _Block(self, assign_layouts(graph, self.target), depth=0)
        results = block.run(graph, list(map(stored, graph.input_types, program.inputs)))
        made_at = {id(var): op.source for op in graph.ops for var in op.outputs}
        for atom, result, buffer in zip(graph.outputs, results, program.outputs):
            buffer.origin = atom.type, made_at.get(id(atom))
            block.sources = _only(buffer.origin[1])
            block.assign(buffer, result)
        program.steps = block.steps

    def callee(self, body: Graph) -> Program:
        if body not in self.callees:
            self.callees[body] = callee = _signature(f"function{len(self.callees)}", body)
            callee.numbers = self.program.numbers
            self.program.callees.append(callee)
            self.fill(callee, body)
        return self.callees[body]


class _Block:
    """Lowers one graph into a list of steps."""

    def __init__(self, shared: _Lowering, innermost: dict[Var, int], depth: int) -> None:
        self.shared, self.program, self.innermost, self.depth = shared, shared.program, innermost, depth
        self.steps: list[Step] = []
        self.source: Source | None = None  # Of the operation that is being lowered,
        self.sources: Sources = frozenset()  # and of all that is fused into it.
        self.exchanges: dict[Buffer, int] = {}  # The number of the one that fills each buffer.

    def inner(self) -> "_Block":
        block = _Block(self.shared, self.innermost, self.depth + 1)
        block.source, block.sources = self.source, _only(self.source)
        return block

    def run(
        self, graph: Graph, arguments: Sequence[Tensor], defined: Callable[[Var, Tensor], None] = lambda *_: None
    ) -> list[Tensor]:
        """Lower `graph`. `defined` is told of each variable as soon as it can be read."""
        values, leaving = dict(zip(graph.inputs, arguments)), set(map(id, graph.outputs))
        keep = stored_values(graph, fusible := fusible_ops(graph))
        lines: dict[Var, Sources] = {}
        outer = self.source, self.sources

        def read(atom: Atom) -> Tensor:
            return values[atom] if isinstance(atom, Var) else self.literal(atom)

        def define(var: Var, value: Tensor) -> None:
            if self.shared.trimmed.needed:
                value = self.limited(value, var)
                self.shared.lengths |= {} if var.type.ndim else {var: value}
            values[var] = value
            defined(var, value)

        for var in graph.inputs:
            define(var, values[var])
        for op in graph.ops:
            self.sources = _only(op.source).union(*(lines.get(a, ()) for a in op.inputs if type(a) is Var))
            self.source = op.source
            operands = [read(atom) for atom in op.inputs]
            if op not in fusible or (op.primitive.name == "concatenate" and op.output in keep):
                handler: Any = getattr(self, f"_lower_{op.primitive.name}", self._unknown)
                results = handler(op, *operands, **op.params)
            elif (value := fused(op, operands)).buffer or op.output not in keep or not value.type.size:
                results, lines[op.output] = [value], self.sources
            elif id(op.output) in leaving and op.primitive.name == "broadcast":
                results = [value]  # Written once, where it leaves.
            else:
                results = [self.store(self.limited(value, op.output), self.layout(op.output), id(op.output) in leaving)]
            for var, value in zip(op.outputs, results):
                define(var, value)
        self.source, self.sources = outer
        return [read(atom) for atom in graph.outputs]

    def gaps(self, limits: Limits, shape: Shape, index: Point) -> tuple[Index, ...]:
        found = []
        for axis, (length, scale, shift, divisor) in sorted(limits.items()):
            count = ex.as_index(self.shared.lengths[length].at(())) * scale + shift
            found.append(index[axis] - ex.clamp((count + (divisor - 1)) // divisor, 0, shape[axis]))
        return tuple(found)

    def needed(self, var: Var, index: Point) -> tuple[Index, ...]:
        return self.gaps(self.shared.trimmed.needed.get(var, {}), var.type.shape, index)

    def limited(self, value: Tensor, var: Var) -> Tensor:
        is_limited = self.shared.trimmed.needed.get(var)
        return value._replace(limits=functools.partial(self.needed, var)) if is_limited else value

    def _unknown(self, op: Op, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{op.primitive.name} cannot be compiled. Give it `expand` or `on_host`.{at(op.source)}"
        )

    def literal(self, array: Concrete) -> Tensor:
        if array.size == 1:
            value = ex.constant(array.buffer.reshape(()), array.type.dtype)
            return Tensor(array.type, lambda _: value)
        key, constants = (array.type.dtype, array.buffer.tobytes()), self.shared.constants
        if key not in constants:
            constants[key] = Buffer(key[0], array.size, f"literal{len(constants)}", contents=key[1])
        return stored(array.type, constants[key])

    def new(self, type: ArrayType) -> Buffer:
        buffer = self.program.new_buffer(type.dtype, type.size)
        buffer.origin = type, self.source
        return buffer

    def layout(self, var: Var) -> Strides | None:
        """The strides that layout assignment has given `var`, if any."""
        return strides_with_innermost(var.type.shape, self.innermost[var]) if var in self.innermost else None

    def strides(self, var: Var) -> Strides:
        """Those of an array that passes from one step or block to another, and so inherits no layout."""
        return self.layout(var) or row_major(var.type.shape)

    def emit(self, axes: Iterable[Index], *outputs: Output, serial: Iterable[Index] = ()) -> None:
        nest = nest_of(axes, *outputs, serial=serial, sources=self.sources)
        self.steps.append(split_at_divisions(reordered(nest, nest.axes)))

    def store(self, x: Tensor, strides: Strides | None = None, row_order: bool = False) -> Tensor:
        index = numbered(x.type.shape)
        value = x.at(index)
        if type(value) is Constant:
            return Tensor(x.type, lambda _: value)
        if type(value) is Load and row_order and not strides and value.buffer.size == x.type.size:
            same = stored(x.type, value.buffer)
            if value.buffer.temporary and value is same.at(index):  # Views that undo each other.
                return same
        order = index if row_order else reading_order(index, value)
        return self._into_new_buffer(
            x.type, strides, index, order, lambda buffer, offset: Output(buffer, offset, value, limits=x.limits(index))
        )

    def _into_new_buffer(
        self,
        type: ArrayType,
        strides: Strides | None,
        index: Point,
        order: Point,
        output: Callable[[Buffer, Index], Output],
        serial: Point = (),
    ) -> Tensor:
        """Without `strides`, the buffer's axes come in the `order` of the nest's."""
        if strides:
            order = by_stride(order, _strided(strides, 0, index))
        else:
            kept = [axis for axis in order if axis in index]
            steps = dict(zip(kept, row_major([axis.extent for axis in kept])))
            strides = [steps[axis] for axis in index]
        self.emit(order, output(buffer := self.new(type), _strided(strides, 0, index)), serial=serial)
        return stored(type, buffer, strides)

    def write(self, buffer: Buffer, value: Tensor, place: Callable[[Point], Index]) -> None:
        """Store every element of `value` in `buffer`, at the offset that `place` gives for its index."""
        if value.type.size:
            index = numbered(value.type.shape)
            output = Output(buffer, place(index), value.at(index), limits=value.limits(index))
            self.emit(by_stride(index, place(index)), output)

    def assign(self, buffer: Buffer, value: Tensor, strides: Strides | None = None) -> None:
        """Make `buffer` hold `value`, by default in row-major order."""
        strides = strides or row_major(value.type.shape)
        if value.buffer and value.has_strides(strides) and buffer.size:
            self.steps.append(Copy(value.buffer, buffer, self.sources))
        else:
            self.write(buffer, value, functools.partial(_strided, strides, 0))

    def copy_of(self, value: Tensor, strides: Strides | None = None) -> Buffer:
        self.assign(buffer := self.new(value.type), value, strides)
        return buffer

    def in_memory(self, value: Tensor, strides: Strides | None = None) -> Buffer:
        is_ready = value.has_strides(strides or row_major(value.type.shape))
        return value.buffer if value.buffer and is_ready else self.copy_of(value, strides)

    def _lower_constant(self, op: Op, number: int, type: ArrayType) -> list[Tensor]:
        buffer = Buffer(type.dtype, type.size, f"const{number}", len(self.program.inputs) + number)
        return [stored(type, self.shared.constants.setdefault(number, buffer))]

    def _lower_masked_test(self, op: Op, going: Tensor) -> list[Tensor]:
        return [going]

    _lower_task_number = _lower_masked_test

    def _lower_reduce(self, op: Op, *operands: Tensor, **_: Any) -> list[Tensor]:
        result, (extents, term, combine) = op.output.type, summation(op, operands)
        index, position = cut(numbered([*result.shape, *extents]), result.ndim)
        value = term(index, position)
        if type(value) is Constant and combine in (Opcode.AND, Opcode.OR, Opcode.MAX, Opcode.MIN):
            return [Tensor(result, lambda _: value)]
        order = reading_order(index + position, value)
        # A product's result keeps the order of its labels, unless both operands are contiguous along one of them.
        if op.primitive.name != "reduce" and not any(_is_contiguous_in_all(value, axis) for axis in index[:-1]):
            terms = [axis for axis in order if axis in position]
            if (
                terms and terms[-1].extent < cost_model.CONTIGUOUS_RUN
            ):  # As a kernel's taps, they go outside a long sum.
                terms.sort(key=lambda axis: axis.extent >= cost_model.NARROW_AXIS)
            order = index + terms

        summed = {summed_axes(op).index(a): own for a, own in self.shared.trimmed.terms.get(op.output, {}).items()}
        limits, stops = self.needed(op.output, index), self.gaps(summed, tuple(extents), position)

        def output(buffer: Buffer, offset: Index) -> Output:
            return Output(buffer, offset, value, Mode.REDUCE, combine, limits=limits, terms=stops)

        return [self._into_new_buffer(result, self.layout(op.output), index, order, output, position)]

    _lower_dot = _lower_word_dot = _lower_reduce

    def _lower_cumulative(self, op: Op, x: Tensor, kind: str, axis: int, reverse: bool) -> list[Tensor]:
        index, buffer, strides = numbered(x.type.shape), self.new(x.type), self.strides(op.output)
        place = [i * -1 + i.high if reverse and a == axis else i for a, i in enumerate(index)]
        output = Output(buffer, _strided(strides, 0, place), x.at(place), limits=self.needed(op.output, place))
        if x.type.shape[axis] > 1:
            output = output._replace(mode=Mode.RUNNING, combine=COMBINERS[kind])
        self.emit(by_stride(index, output.offset), output, serial=[index[axis]])
        return [stored(x.type, buffer, strides)]

    def _lower_concatenate(self, op: Op, *pieces: Tensor, axis: int) -> list[Tensor]:
        result, start = op.output.type, 0
        if makes_pairs(op) and self.strides(op.output)[axis] == 1:
            return [self._interleaved(result, self.strides(op.output), pieces)]
        largest = max(pieces, key=lambda piece: piece.type.size)
        probe = [ex.axis(f"i{a}", size) for a, size in enumerate(largest.type.shape)]
        walked = iter([probe.index(x) for x in ex.real_axes(reading_order(probe, largest.at(probe)))])
        order = [next(walked) if type(x) is Axis else a for a, x in enumerate(probe)]
        steps = dict(zip(order, row_major([result.shape[a] for a in order])))
        buffer, strides = self.new(result), self.layout(op.output) or [steps[a] for a in range(result.ndim)]
        for piece in pieces:
            self.write(buffer, piece, functools.partial(_strided, strides, start * strides[axis]))
            start += piece.type.shape[axis]
        return [stored(result, buffer, strides)]

    def _interleaved(self, type: ArrayType, strides: Strides, pieces: Sequence[Tensor]) -> Tensor:
        """One nest stores both pieces, so that whole vectors can be written."""
        index, buffer = numbered(pieces[0].type.shape), self.new(type)
        outputs = [Output(buffer, _strided(strides, n, index), piece.at(index)) for n, piece in enumerate(pieces)]
        self.emit(by_stride(index, outputs[0].offset), *outputs)
        return stored(type, buffer, strides)

    def _lower_short_fft(self, op: Op, *parts: Tensor, length: int, sign: int, results: int) -> list[Tensor]:
        return lower_short_fft(self, self.shared.target, parts, [var.type for var in op.outputs], length, sign)

    def _updatable(self, op: Op, x: Tensor, operands: Sequence[Tensor]) -> tuple[Buffer, Strides, list[Tensor]]:
        """A copy of `x` to update. Operands that read `x` are stored first, so that the copy may be `x` itself."""

        def apart(operand: Tensor, atom: Atom) -> Tensor:
            reads = (load.buffer for load in ex.loads_in(operand.at(numbered(operand.type.shape))))
            strides = self.layout(atom) if type(atom) is Var else None
            return self.store(operand, strides) if x.buffer and x.buffer in reads else operand

        operands = [*map(apart, operands, op.inputs[1:])]
        if x.buffer is None:
            return self.copy_of(x, strides := self.strides(op.output)), strides, operands
        self.steps.append(Copy(x.buffer, buffer := self.new(x.type), _only(self.source)))
        return buffer, x.strides, operands

    def _lower_dynamic_update_slice(self, op: Op, x: Tensor, *operands: Tensor) -> list[Tensor]:
        buffer, strides, (update, *starts) = self._updatable(op, x, operands)
        corner = _strided(strides, 0, block_starts(x.type.shape, update.type.shape, starts))
        self.write(buffer, update, lambda index: corner + _strided(strides, 0, index))
        return [stored(x.type, buffer, strides)]

    def _lower_scatter(
        self, op: Op, x: Tensor, *operands: Tensor, axes: Sequence[int], combine: str, unique: bool
    ) -> list[Tensor]:
        buffer, strides, (updates, *indices) = self._updatable(op, x, operands)
        index = numbered(updates.type.shape)
        place = selected(index, x.type.ndim, indices, axes)
        inside = functools.reduce(ex.both, (ex.within(i, 0, n) for i, n in zip(place, x.type.shape)))
        offset = _strided(strides, 0, [ex.confined(i, size) for i, size in zip(place, x.type.shape)])
        output = Output(buffer, offset, updates.at(index), Mode.UPDATE, COMBINERS.get(combine), inside)
        output = output._replace(
            limits=self.gaps(self.shared.trimmed.updates.get(op.output, {}), updates.type.shape, index)
        )
        # Two points that differ along an axis which is itself a coordinate of the place cannot collide.
        serial = [a for a in index if not any(a is i and a.extent <= n for i, n in zip(place, x.type.shape))]
        self.emit(index, output, serial=serial)
        return [stored(x.type, buffer, strides)]

    def _routine(self, op: Op, operands: Sequence[Tensor], kind: Callable[..., Routine], *fields: Any) -> list[Tensor]:
        types = [var.type for var in op.outputs]
        inputs, results = [self.in_memory(operand) for operand in operands], [self.new(type) for type in types]
        self.steps.append(kind(inputs, results, *fields, sources=_only(op.source)))
        return list(map(stored, types, results))

    def _sort(self, op: Op, keys: Tensor, method: SortMethod, count: int, *others: Tensor) -> list[Tensor]:
        length = keys.type.shape[-1]
        return self._routine(op, [keys, *others], Sort, method, keys.type.size // length, length, count)

    def _lower_argsort(self, op: Op, keys: Tensor, count: int) -> list[Tensor]:
        length = keys.type.shape[-1]
        inserts = length <= cost_model.INSERTED_KEYS or cost_model.inserts(length, count)
        return self._sort(op, keys, SortMethod.INSERTION if inserts else SortMethod.RADIX, count)

    def _lower_smallest(self, op: Op, keys: Tensor, count: int) -> list[Tensor]:
        return self._sort(op, keys, SortMethod.PARTITION, count)

    def _lower_argselect(self, op: Op, keys: Tensor, ranks: Tensor) -> list[Tensor]:
        return self._sort(op, keys, SortMethod.SELECTION, ranks.type.shape[-1], ranks)

    def _lower_network(self, op: Op, keys: Tensor, used: int) -> list[Tensor]:
        return self._sort(op, keys, SortMethod.NETWORK, used)

    def _lower_host(self, op: Op, *operands: Tensor, site: int, types: Any) -> list[Tensor]:
        return self._routine(op, operands, HostCall, site, op.ordered)

    _lower_host_effect = _lower_host

    def _lower_call(self, op: Op, *operands: Tensor, body: Graph) -> list[Tensor]:
        return self._routine(op, operands, Call, self.shared.callee(body))

    def _lower_start(self, op: Op, x: Tensor, exchange: Exchange, **_: Any) -> list[Tensor]:
        sent, received, number = self.in_memory(x), self.new(op.output.type), len(self.program.transfers)
        width = x.type.dtype.itemsize
        code = x.type.dtype.str[1:] if exchange.kind in ("sum", "max", "sum_scatter") else f"i{width}"
        self.program.transfers.append(Transfer(exchange, code, x.type.size))
        self.steps.append(StartTransfer([sent], [received], number, sources=_only(op.source)))
        self.exchanges[received] = number
        return [stored(op.output.type, received), stored(x.type, sent)]

    def _lower_wait(self, op: Op, received: Tensor, sent: Tensor) -> list[Tensor]:
        assert received.buffer and sent.buffer
        buffers, number = [received.buffer, sent.buffer], self.exchanges[received.buffer]
        self.steps.append(AwaitTransfer(buffers, buffers[:1], number, sources=_only(op.source)))
        return [received]

    def _lower_barrier(self, op: Op, *operands: Tensor) -> list[Tensor]:
        results = [x if x.buffer or not x.type.size else self.store(x) for x in operands]
        self.steps.append(Fence())
        return results

    def _lower_cond(self, op: Op, index: Tensor, *operands: Tensor, branches: Sequence[Graph]) -> list[Tensor]:
        if type(known := index.at(())) is Constant:
            return self.run(branches[known.low], operands)
        selector, results, blocks = self.in_memory(index), [self.new(var.type) for var in op.outputs], []
        for branch in branches:
            block = self.inner()
            for var, buffer, value in zip(op.outputs, results, block.run(branch, operands)):
                block.assign(buffer, value, self.strides(var))
            blocks.append(block.steps)
        self.steps.append(Branch(blocks, selector, sources=_only(op.source)))
        return [stored(var.type, buffer, self.strides(var)) for var, buffer in zip(op.outputs, results)]

    def _laid_out(self, x: Tensor, strides: Strides | None) -> Tensor:
        """`x` for a loop that reads it at every step: converted, if it is in memory but not with these strides."""
        index = numbered(x.type.shape)
        if not strides or not any(
            load.offset.axes.issuperset(ex.real_axes(index)) for load in ex.loads_in(x.at(index))
        ):
            return x
        inner, value = next(i for i, stride in zip(index, strides) if stride == 1 and i.extent > 1), x.at(index)
        if type(value) is Load and ex.stride(value.offset, inner) == 1:
            return x
        return stored(x.type, self.copy_of(x, strides), strides)

    def _enter(self, body: Graph, fixed: Sequence[Tensor], initial: Sequence[Tensor]) -> list[list[Tensor]]:
        """The constants and the carries of a loop, in the layouts of its body."""
        constants = [self._laid_out(x, self.layout(var)) for x, var in zip(fixed, body.inputs)]
        layouts = [self.strides(var) for var in body.inputs[len(fixed) :]]
        return [constants, [stored(x.type, self.copy_of(x, own), own) for x, own in zip(initial, layouts)]]

    def _sequence(self, x: Tensor, row: Var) -> Tensor:
        if strides := self.layout(row):
            return self._laid_out(x, [row.type.size, *strides])
        return stored(x.type, self.copy_of(x)) if x.type.size and runs_across_rows(x.type.shape, x.at) else x

    def _advance(self, state: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """End a step. Every new value is complete before any carry changes, as carries may trade places."""
        carried = {value.buffer for value in state}
        ready = [
            (self.copy_of if new.buffer in carried else self.in_memory)(new, old.strides)
            for old, new in zip(state, results)
        ]
        self.steps += [Copy(new, old.buffer, self.sources) for old, new in zip(state, ready) if old.buffer and new.size]

    def _lower_scan(
        self, op: Op, *operands: Tensor, body: Graph, constants: int, carries: int, length: int, reverse: bool
    ) -> list[Tensor]:
        fixed, initial, sequences = cut(operands, constants, carries)
        sequences = [*map(self._sequence, sequences, body.inputs[constants + carries :])]
        (fixed, state), block = self._enter(body, fixed, initial), self.inner()
        counter = Axis(f"step{self.depth}", length)
        step = counter * -1 + (length - 1) if reverse else counter
        stacks = []
        destinations: dict[int, list[tuple[Buffer, Strides]]] = {}
        for var, atom in zip(op.outputs[carries:], body.outputs[carries:]):
            # Each step writes one run of a stack, whatever its later readers would like.
            strides = self.strides(var) if self.innermost.get(var) else row_major(var.type.shape)
            stacks.append(stored(var.type, buffer := self.new(var.type), strides))
            destinations.setdefault(id(atom), []).append((buffer, strides))

        def stack_up(atom: Atom, value: Tensor) -> None:
            for buffer, strides in destinations.pop(id(atom), ()):
                block.write(buffer, value, functools.partial(_in_row, strides, step))

        slices = [Tensor(x.type.with_shape(x.type.shape[1:]), functools.partial(_row, x, step)) for x in sequences]
        results = block.run(body, [*fixed, *state, *slices], stack_up)
        for atom, value in zip(body.outputs, results):
            stack_up(atom, value)
        block._advance(state, results[:carries])
        loop = Loop([block.steps], None, _buffers(state), counter, in_tasks=is_a_task(body), sources=_only(op.source))
        if op.primitive is bounded_scan_p:
            count = ex.clamp(ex.as_index(operands[0].at(())), 0, length)
            ends = [count * -1 + length, ex.index(length)] if reverse else [ex.index(0), count]
            loop.span = self.program.new_buffer(dtypes.int32, 2)
            self.emit([], *(Output(loop.span, ex.index(n), ex.as_value(x, dtypes.int32)) for n, x in enumerate(ends)))
        self.steps.append(loop)
        return state + stacks

    _lower_bounded_scan = _lower_scan

    def _lower_while(self, op: Op, *operands: Tensor, test: Graph, body: Graph, constants: int) -> list[Tensor]:
        (fixed, state), header, block = self._enter(body, *cut(operands, constants)), self.inner(), self.inner()
        header.assign(going := self.program.new_buffer(dtypes.bool_, 1), header.run(test, fixed + state)[0])
        block._advance(state, block.run(body, fixed + state))
        masked = any(own.primitive is masked_test_p for own in test.ops)
        blocks = [header.steps, block.steps]
        self.steps.append(Loop(blocks, going, _buffers(state), masked=masked, sources=_only(op.source)))
        return state


def _only(source: Source | None) -> Sources:
    return frozenset([source] if source else [])


def _buffers(values: Sequence[Tensor]) -> list[Buffer]:
    return [value.buffer for value in values if value.buffer]


def _is_contiguous_in_all(value: Value, axis: Index) -> bool:
    is_contiguous = all(type(x) is Load and ex.stride(x.offset, axis) == 1 for x in value.args)
    return axis.extent >= cost_model.CONTIGUOUS_RUN and is_contiguous


def _row(x: Tensor, step: Index, index: Point) -> Value:
    return x.at([step, *index])


def _in_row(strides: Strides, step: Index, index: Point) -> Index:
    return _strided(strides, 0, [step, *index])


def _strided(strides: Strides, start: int, index: Point) -> Index:
    return affine(zip(index, strides), start)
