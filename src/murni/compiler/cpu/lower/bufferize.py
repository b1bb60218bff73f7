"""From a graph to steps: each stored value becomes a loop nest, with everything unstored fused into it.

Updates and carries are written as copies here; `planning` removes those that it can.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, flat_index, numbered, reordered, row_major, split_at_divisions
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.nest import Branch, Buffer, Copy, Fence, Loop, Mode, Nest, Output, Program, Routine, Step
from murni.compiler.cpu.lower.fusion import fusible_ops, stored_values
from murni.compiler.cpu.lower.index_maps import (
    COMBINERS,
    Index,
    Value,
    block_starts,
    fused,
    selected,
    stored,
    summation,
)
from murni.compiler.cpu.lower.layout import field_strides, fields, reading_order, runs_across_rows
from murni.core import dtypes
from murni.core.array import Concrete
from murni.core.graph import Atom, Graph, Op, Var
from murni.core.lists import cut
from murni.core.source import Source, at
from murni.core.types import ArrayType, Shape
from murni.primitives.collectives import Exchange
from murni.runtime.distributed.link import Transfer


def lower(graph: Graph, constants: int) -> Program:
    """The caller passes the inputs, then the large constants, then the outputs."""
    first_output = len(graph.inputs) + constants
    outputs = [Buffer(t.dtype, t.size, f"out{i}", first_output + i) for i, t in enumerate(graph.output_types)]
    program = Program([], outputs, first_output + len(outputs))
    program.inputs = [Buffer(t.dtype, t.size, f"in{i}", i) for i, t in enumerate(graph.input_types)]
    block = _Block(program, {}, depth=0)
    results = block.run(graph, list(map(stored, graph.input_types, program.inputs)))
    made_at = {id(var): op.source for op in graph.ops for var in op.outputs}
    for atom, result, buffer in zip(graph.outputs, results, outputs):
        buffer.origin = atom.type, made_at.get(id(atom))
        block.sources = _only(buffer.origin[1])
        block.assign(buffer, result)
    program.steps = block.steps
    return program


class _Block:
    """Lowers one graph into a list of steps."""

    def __init__(self, program: Program, constants: dict[Any, Buffer], depth: int) -> None:
        self.program, self.constants, self.depth = program, constants, depth
        self.steps: list[Step] = []
        self.source: Source | None = None  # Of the operation that is being lowered,
        self.sources: frozenset[Source] = frozenset()  # and of all that is fused into it.
        self.exchanges: dict[Buffer, int] = {}  # The number of the one that fills each buffer.
        self.fields: set[Shape] = set()

    def inner(self, new_fields: Iterable[Shape] = ()) -> "_Block":
        block = _Block(self.program, self.constants, self.depth + 1)
        block.fields = self.fields.union(new_fields)
        block.source, block.sources = self.source, _only(self.source)
        return block

    def run(
        self, graph: Graph, arguments: Sequence[Value], defined: Callable[[Var, Value], None] | None = None
    ) -> list[Value]:
        """Lower `graph`. `defined` is told of each variable as soon as it can be read."""
        values, leaving = dict(zip(graph.inputs, arguments)), set(map(id, graph.outputs))
        keep = stored_values(graph, fusible := fusible_ops(graph))
        lines: dict[Var, frozenset[Source]] = {}
        outer = self.source, self.sources

        def read(atom: Atom) -> Value:
            return values[atom] if isinstance(atom, Var) else self.literal(atom)

        for var in graph.inputs if defined else ():
            defined(var, values[var])  # type: ignore[misc]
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
                results = [self.store(value.type, value.at, row_order=id(op.output) in leaving)]
            for var, value in zip(op.outputs, results):
                values[var] = value
                if defined:
                    defined(var, value)
        self.source, self.sources = outer
        return [read(atom) for atom in graph.outputs]

    def _unknown(self, op: Op, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{op.primitive.name} cannot be compiled. Give it `expand` or `on_host`.{at(op.source)}"
        )

    def literal(self, array: Concrete) -> Value:
        if array.size == 1:
            value = ex.constant(array.buffer.reshape(()), array.type.dtype)
            return Value(array.type, lambda _: value)
        key = (array.type.dtype, array.buffer.tobytes())
        if key not in self.constants:
            self.constants[key] = Buffer(key[0], array.size, f"literal{len(self.constants)}", contents=key[1])
        return stored(array.type, self.constants[key])

    def new(self, type: ArrayType) -> Buffer:
        buffer = self.program.new_buffer(type.dtype, type.size)
        buffer.origin = type, self.source
        return buffer

    def emit(self, axes: Iterable[Node], output: Output, serial: Iterable[Node] = ()) -> None:
        real = tuple(axis for axis in axes if axis.op == "axis")
        nest = Nest(real, (output,), frozenset(serial).intersection(real), self.sources)
        self.steps.append(split_at_divisions(reordered(nest, real)))

    def store(self, type: ArrayType, element: Callable[[Index], Node], row_order: bool = False) -> Value:
        index = numbered(type.shape)
        value = element(index)
        if value.op == "const":
            return Value(type, lambda _: value)
        order = index if row_order else reading_order(index, value)
        return self._into_new_buffer(type, index, order, lambda buffer, offset: Output(buffer, offset, value))

    def _into_new_buffer(
        self, type: ArrayType, index: Index, order: Index, output: Callable[[Buffer, Node], Output], serial: Index = ()
    ) -> Value:
        kept = [axis for axis in order if axis in index]
        steps = dict(zip(kept, row_major([axis.extent for axis in kept])))
        buffer, strides = self.new(type), [steps[axis] for axis in index]
        if apart := field_strides(type.shape, self.fields):
            strides, order = apart, by_stride(order, _strided(apart, 0, index))
        self.emit(order, output(buffer, ex.affine(zip(index, strides))), serial)
        return stored(type, buffer, strides)

    def write(self, buffer: Buffer, value: Value, place: Callable[[Index], Node]) -> None:
        """Store every element of `value` in `buffer`, at the offset that `place` gives for its index."""
        if value.type.size:
            index = numbered(value.type.shape)
            self.emit(by_stride(index, place(index)), Output(buffer, place(index), value.at(index)))

    def strides(self, type: ArrayType) -> Sequence[int]:
        """The layout of an array that passes from one step or block to another."""
        return field_strides(type.shape, self.fields) or row_major(type.shape)

    def assign(self, buffer: Buffer, value: Value, strides: Sequence[int] | None = None) -> None:
        """Make `buffer` hold `value`, by default in row-major order."""
        strides = strides or row_major(value.type.shape)
        if value.buffer and value.has_strides(strides) and buffer.size:
            self.steps.append(Copy(value.buffer, buffer, self.sources))
        else:
            self.write(buffer, value, functools.partial(_strided, strides, 0))

    def copy_of(self, value: Value, strides: Sequence[int] | None = None) -> Buffer:
        self.assign(buffer := self.new(value.type), value, strides)
        return buffer

    def in_memory(self, value: Value, strides: Sequence[int] | None = None) -> Buffer:
        is_ready = value.has_strides(strides or row_major(value.type.shape))
        return value.buffer if value.buffer and is_ready else self.copy_of(value, strides)

    def _lower_constant(self, op: Op, number: int, type: ArrayType) -> list[Value]:
        slot = len(self.program.inputs) + number
        return [stored(type, self.constants.setdefault(number, Buffer(type.dtype, type.size, f"const{number}", slot)))]

    def _lower_reduce(self, op: Op, *operands: Value, **_: Any) -> list[Value]:
        type, (extents, term, combine) = op.output.type, summation(op, operands)
        index, position = cut(numbered([*type.shape, *extents]), type.ndim)
        value = term(index, position)
        if value.op == "const" and combine in ("and", "or", "max", "min"):
            return [Value(type, lambda _: value)]
        order = reading_order(index + position, value)
        # A product's result keeps the order of its labels, unless both operands are contiguous along one of them.
        if op.primitive.name != "reduce" and not any(_is_contiguous_in_all(value, axis) for axis in index[:-1]):
            order = index + [axis for axis in order if axis in position]
        return [
            self._into_new_buffer(
                type, index, order, lambda b, offset: Output(b, offset, value, Mode.REDUCE, combine), position
            )
        ]

    _lower_dot = _lower_pair_dot = _lower_reduce

    def _lower_cumulative(self, op: Op, x: Value, kind: str, axis: int, reverse: bool) -> list[Value]:
        index, buffer = numbered(x.type.shape), self.new(x.type)
        place = [i * -1 + i.high if reverse and a == axis else i for a, i in enumerate(index)]
        mode = Mode.RUNNING if x.type.shape[axis] > 1 else Mode.STORE
        output = Output(buffer, flat_index(place, x.type.shape), x.at(place), mode, COMBINERS.get(kind, kind))
        self.emit(index, output if mode is Mode.RUNNING else output._replace(combine=None), [index[axis]])
        return [stored(x.type, buffer)]

    def _lower_concatenate(self, op: Op, *pieces: Value, axis: int) -> list[Value]:
        type, start = op.output.type, 0
        largest = max(pieces, key=lambda piece: piece.type.size)
        probe = [ex.axis(f"i{a}", size) for a, size in enumerate(largest.type.shape)]
        walked = iter([probe.index(x) for x in reading_order(probe, largest.at(probe)) if x.op == "axis"])
        order = [next(walked) if x.op == "axis" else a for a, x in enumerate(probe)]
        steps = dict(zip(order, row_major([type.shape[a] for a in order])))  # type: ignore[call-overload]
        buffer, strides = self.new(type), [steps[a] for a in range(type.ndim)]  # type: ignore[index]
        strides = field_strides(type.shape, self.fields) or strides
        for piece in pieces:
            self.write(buffer, piece, functools.partial(_strided, strides, start * strides[axis]))
            start += piece.type.shape[axis]
        return [stored(type, buffer, strides)]

    def _updatable(self, x: Value, operands: Sequence[Value]) -> tuple[Value, list[Value]]:
        """A copy of `x` to update. Operands that read `x` are stored first, so that the copy may be `x` itself."""

        def apart(operand: Value) -> Value:
            reads = (n.data for n in ex.walk([operand.at(numbered(operand.type.shape))]) if n.op == "load")
            return self.store(operand.type, operand.at) if x.buffer and x.buffer in reads else operand

        operands = [apart(operand) for operand in operands]
        if x.buffer is None:
            return stored(x.type, self.copy_of(x, strides := self.strides(x.type)), strides), operands
        self.steps.append(Copy(x.buffer, buffer := self.new(x.type), _only(self.source)))
        return stored(x.type, buffer, x.strides), operands

    def _lower_dynamic_update_slice(self, op: Op, x: Value, *operands: Value) -> list[Value]:
        result, (update, *starts) = self._updatable(x, operands)
        corner = ex.affine(zip(block_starts(x.type.shape, update.type.shape, starts), result.strides))
        self.write(result.buffer, update, lambda index: corner + _strided(result.strides, 0, index))  # type: ignore[arg-type]
        return [result]

    def _lower_scatter(
        self, op: Op, x: Value, *operands: Value, axes: Sequence[int], combine: str, unique: bool
    ) -> list[Value]:
        result, (updates, *indices) = self._updatable(x, operands)
        index = numbered(updates.type.shape)
        place = selected(index, x.type.ndim, indices, axes)
        inside = functools.reduce(
            functools.partial(ex.apply, "and"), (ex.within(i, 0, n) for i, n in zip(place, x.type.shape))
        )
        offset = _strided(result.strides, 0, [ex.confined(i, size) for i, size in zip(place, x.type.shape)])
        output = Output(
            result.buffer, offset, updates.at(index), Mode.UPDATE, None if combine == "set" else combine, inside
        )
        # Two points that differ along an axis which is itself a coordinate of the place cannot collide.
        self.emit(
            index, output, [a for a in index if not any(a is i and a.extent <= n for i, n in zip(place, x.type.shape))]
        )
        return [result]

    def _routine(self, name: str, op: Op, operands: Sequence[Value], number: int = 0) -> list[Value]:
        types = [var.type for var in op.outputs]
        inputs, results = [self.in_memory(operand) for operand in operands], [self.new(type) for type in types]
        every = [x.type for x in operands] + types
        self.steps.append(Routine(name, inputs, results, every, number, op.ordered, sources=_only(op.source)))
        return list(map(stored, types, results))

    def _lower_argsort(self, op: Op, keys: Value, count: int) -> list[Value]:
        return self._routine("argsort", op, [keys])

    def _lower_network(self, op: Op, keys: Value, used: int) -> list[Value]:
        return self._routine("network", op, [keys], used)

    def _lower_host(self, op: Op, *operands: Value, site: int, types: Any) -> list[Value]:
        return self._routine("host", op, operands, site)

    _lower_host_effect = _lower_host

    def _lower_start(self, op: Op, x: Value, exchange: Exchange, **_: Any) -> list[Value]:
        sent, received, number = self.in_memory(x), self.new(op.output.type), len(self.program.transfers)
        width = x.type.dtype.itemsize
        code = x.type.dtype.str[1:] if exchange.kind in ("sum", "max", "sum_scatter") else f"i{width}"
        self.program.transfers.append(Transfer(exchange, code, x.type.size))
        self.steps.append(
            Routine("start", [sent], [received], [x.type, op.output.type], number, sources=_only(op.source))
        )
        self.exchanges[received] = number
        return [stored(op.output.type, received), stored(x.type, sent)]

    def _lower_wait(self, op: Op, received: Value, sent: Value) -> list[Value]:
        assert received.buffer and sent.buffer
        buffers, types = [received.buffer, sent.buffer], [received.type, sent.type, received.type]
        self.steps.append(
            Routine("wait", buffers, buffers[:1], types, self.exchanges[received.buffer], sources=_only(op.source))
        )
        return [received]

    def _lower_barrier(self, op: Op, *operands: Value) -> list[Value]:
        results = [x if x.buffer or not x.type.size else self.store(x.type, x.at) for x in operands]
        self.steps.append(Fence())
        return results

    def _lower_cond(self, op: Op, index: Value, *operands: Value, branches: Sequence[Graph]) -> list[Value]:
        if (known := index.at(())).op == "const":
            return self.run(branches[known.low], operands)
        selector, results, blocks = self.in_memory(index), [self.new(var.type) for var in op.outputs], []
        for branch in branches:
            block = self.inner()
            for buffer, value in zip(results, block.run(branch, operands)):
                block.assign(buffer, value, self.strides(value.type))
            blocks.append(block.steps)
        self.steps.append(Branch(blocks, selector, sources=_only(op.source)))
        return [stored(var.type, buffer, self.strides(var.type)) for var, buffer in zip(op.outputs, results)]

    def _enter(self, body: Graph, initial: Sequence[Value]) -> tuple["_Block", list[Value]]:
        """The block for a loop's body, and its carries."""
        block = self.inner(fields(body, [value.type for value in initial]))
        layouts = [block.strides(value.type) for value in initial]
        return block, [stored(x.type, self.copy_of(x, own), own) for x, own in zip(initial, layouts)]

    def _advance(self, state: Sequence[Value], results: Sequence[Value]) -> None:
        """End a step. Every new value is complete before any carry changes, as carries may trade places."""
        carried = {value.buffer for value in state}
        ready = [
            (self.copy_of if new.buffer in carried else self.in_memory)(new, old.strides)
            for old, new in zip(state, results)
        ]
        self.steps += [Copy(new, old.buffer, self.sources) for old, new in zip(state, ready) if old.buffer and new.size]

    def _lower_scan(
        self, op: Op, *operands: Value, body: Graph, constants: int, carries: int, length: int, reverse: bool
    ) -> list[Value]:
        fixed, initial, sequences = cut(operands, constants, carries)
        sequences = [
            stored(x.type, self.copy_of(x)) if x.type.size and runs_across_rows(x.type.shape, x.at) else x
            for x in sequences
        ]
        (block, state), counter = self._enter(body, initial), ex.axis(f"step{self.depth}", length)
        step = counter * -1 + (length - 1) if reverse else counter
        stacks = [
            stored(var.type, self.new(var.type), [atom.type.size, *block.strides(atom.type)])
            for var, atom in zip(op.outputs[carries:], body.outputs[carries:])
        ]
        destinations: dict[int, list[Value]] = {}
        for atom, stack in zip(body.outputs[carries:], stacks):
            destinations.setdefault(id(atom), []).append(stack)

        def stack_up(atom: Atom, value: Value) -> None:
            for stack in destinations.pop(id(atom), ()):
                block.write(stack.buffer, value, lambda index: _strided(stack.strides, 0, [step, *index]))  # type: ignore[arg-type]  # noqa: B023

        slices = [Value(x.type.with_shape(x.type.shape[1:]), functools.partial(_row, x, step)) for x in sequences]
        results = block.run(body, [*fixed, *state, *slices], stack_up)
        for atom, value in zip(body.outputs, results):
            stack_up(atom, value)
        block._advance(state, results[:carries])
        self.steps.append(Loop([block.steps], None, _buffers(state), counter, sources=_only(op.source)))
        return state + stacks

    def _lower_while(self, op: Op, *operands: Value, test: Graph, body: Graph, constants: int) -> list[Value]:
        fixed, initial = cut(operands, constants)
        (block, state), header = self._enter(body, initial), self.inner()
        header.assign(going := self.program.new_buffer(dtypes.bool_, 1), header.run(test, fixed + state)[0])
        block._advance(state, block.run(body, fixed + state))
        self.steps.append(Loop([header.steps, block.steps], going, _buffers(state), sources=_only(op.source)))
        return state


def _only(source: Source | None) -> frozenset[Source]:
    return frozenset([source] if source else [])


def _buffers(values: Sequence[Value]) -> list[Buffer]:
    return [value.buffer for value in values if value.buffer]


def _is_contiguous_in_all(value: Node, axis: Node) -> bool:
    return axis.extent >= 8 and all(x.op == "load" and ex.stride(x.args[0], axis) == 1 for x in value.args)


def _row(x: Value, step: Node, index: Index) -> Node:
    return x.at([step, *index])


def _strided(strides: Sequence[int], start: int, index: Index) -> Node:
    return ex.affine(zip(index, strides), start)
