"""How one element of an operation's result follows from elements of its operands.

transpose(x)[i, j]  ->  x[j, i]
pad(x, 2, 0.0)[i]   ->  select(2 <= i < n + 2, x[i - 2], 0.0)
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import flat_index, row_major, typical_stride, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nodes import Constant, Dot, Index, Value, affine
from murni.compiler.cpu.ir.opcodes import COMBINERS, Opcode
from murni.core import dtypes
from murni.core.graph import Op
from murni.core.types import ArrayType, Shape
from murni.primitives.arithmetic import rounded
from murni.primitives.elementwise import ELEMENTWISE
from murni.primitives.slicing import surviving

Point = Sequence[Index]


class Tensor(NamedTuple):
    """An array during lowering: a function from an index to an expression, and its buffer if it is stored."""

    type: ArrayType
    at: Callable[[Point], Value]
    buffer: Buffer | None = None
    strides: Sequence[int] = ()
    cut_from: tuple["Tensor", Sequence[int]] | None = None  # For a block of another value: that, and where it starts.
    limits: Callable[[Point], tuple[Index, ...]] = lambda _: ()  # The gaps that are negative where an element matters.

    @property
    def is_row_major(self) -> bool:
        return self.has_strides(row_major(self.type.shape))

    def has_strides(self, expected: Sequence[int]) -> bool:
        return self.buffer is not None and all(
            a == b or n == 1 for a, b, n in zip(self.strides, expected, self.type.shape)
        )


def stored(type: ArrayType, buffer: Buffer, strides: Sequence[int] | None = None) -> Tensor:
    steps = row_major(type.shape) if strides is None else strides
    return Tensor(type, lambda index: ex.load(buffer, affine(zip(index, steps))), buffer, steps)


def fused(op: Op, operands: Sequence[Tensor]) -> Tensor:
    """The result of `op`, computed wherever it is read."""
    rule = _elementwise if op.primitive in ELEMENTWISE else _RULES[op.primitive.name]
    cached = functools.cache(lambda index: rule(op, index, *operands, **op.params))
    value = Tensor(op.output.type, lambda index: cached(tuple(index)))
    if op.primitive.name == "reshape" and operands[0].is_row_major:
        return stored(op.output.type, operands[0].buffer)  # type: ignore[arg-type]
    if op.primitive.name == "slice" and set(op.params["strides"]) == {1}:
        return value._replace(cut_from=(operands[0], op.params["starts"]))
    return value


def broadcast_read(x: Tensor, index: Point) -> Value:
    own = index[len(index) - x.type.ndim :]
    return x.at([i if size > 1 else ex.index(0) for i, size in zip(own, x.type.shape)])


def _elementwise(op: Op, index: Point, *operands: Tensor, **_: Any) -> Value:
    if op.primitive is rounded:
        return broadcast_read(operands[0], index)
    return ex.apply(
        Opcode(op.primitive.name), *[broadcast_read(x, index) for x in operands], dtype=op.output.type.dtype
    )


def _iota(op: Op, index: Point, dtype: Any, size: int) -> Value:
    return ex.convert(ex.as_value(index[0], ex.holder(index[0].low, index[0].high)), dtype)


def _reshape(op: Op, index: Point, x: Tensor, shape: Shape) -> Value:
    """Only runs of axes that really merge or split go through a flat position."""
    old, new, result = list(x.type.shape), list(zip(index, shape)), []
    while old:
        sizes = [old.pop(0)]
        run: list[tuple[Index, int]] = []
        while (have := math.prod(size for _, size in run)) != math.prod(sizes):
            if have < math.prod(sizes):
                run.append(new.pop(0))
            else:
                sizes.append(old.pop(0))
        result += unflattened(flat_index([i for i, _ in run], [size for _, size in run]), sizes)
    return x.at(result)


def _pad(op: Op, index: Point, x: Tensor, value: Tensor, padding: Any) -> Value:
    inside: Value = ex.constant(True, dtypes.bool_)
    inner = []
    for i, size, (before, after, between) in zip(index, x.type.shape, padding):
        places = surviving(size, before, after, between)[1]
        if not places:
            return value.at(())
        if before or after or between:
            inside = ex.both(inside, ex.within(i, places[0], places[-1] + 1))
            inside = ex.both(inside, ex.within((i - before) % (between + 1), 0, 1))
        inner.append((i - before) // (between + 1))
    return ex.select(inside, ex.guarded(x.at(inner), inside), value.at(()))


def _spread(op: Op, index: Point, x: Tensor, *lengths: Tensor, axes: Sequence[int]) -> Value:
    assert x.buffer
    x.buffer.is_short, shape = True, x.type.shape
    sizes = {axis: ex.clamp(ex.as_index(length.at(())), 0, shape[axis]) for axis, length in zip(axes, lengths)}
    offset = ex.index(0)
    inside: Value = ex.constant(True, dtypes.bool_)
    for axis, i in enumerate(index):
        if axis in sizes and offset is not ex.index(0):
            factors = (ex.as_value(own, dtypes.int64) for own in (offset, sizes[axis]))
            offset = ex.clamp(ex.as_index(ex.apply(Opcode.MUL, *factors)), 0, offset.high * shape[axis]) + i
        else:
            offset = offset * shape[axis] + i
    for axis, size in sizes.items():
        end = min([own for own in axes if own > axis], default=len(shape))  # So that the axes up to it can merge.
        gap = flat_index(index[axis:end], shape[axis:end]) - size * math.prod(shape[axis + 1 : end])
        inside = ex.both(inside, ex.within(gap, gap.low, 0))
    return ex.select(inside, ex.load(x.buffer, offset, inside), ex.constant(np.zeros((), x.type.dtype), x.type.dtype))


def _rearranged_rows(index: Point, pieces: Sequence[Tensor], axis: int) -> Value | None:
    """Blocks of one array, as in a roll, are one read at a computed row. Vectors need a choice of two reads instead."""
    wholes, corners = zip(*(piece.cut_from or (piece, [0] * piece.type.ndim) for piece in pieces))
    others = {(*corner[:axis], *corner[axis + 1 :]) for corner in corners}
    if len(others) > 1 or any(whole is not wholes[0] for whole in wholes):
        return None
    probe = [ex.axis(f"probe{a}", size) for a, size in enumerate(wholes[0].type.shape)]
    offsets = [x.offset for x in ex.loads_in(wholes[0].at(probe)) if probe[axis] in x.offset.axes]
    if not offsets or any(typical_stride(offset, probe[axis]) < cost_model.CONTIGUOUS_RUN for offset in offsets):
        return None
    row, start, shift = index[axis], 0, 0
    for piece, corner in zip(pieces, corners):
        has_reached = ex.clamp(index[axis] - start + 1, 0, 1) if start else ex.index(1)
        row, shift = row + has_reached * (corner[axis] - start - shift), corner[axis] - start
        start += piece.type.shape[axis]
    row = ex.clamp(row, 0, wholes[0].type.shape[axis] - 1)
    return wholes[0].at([row if a == axis else i + n for a, (i, n) in enumerate(zip(index, corners[0]))])


def _concatenate(op: Op, index: Point, *pieces: Tensor, axis: int) -> Value:
    if (found := _rearranged_rows(index, pieces, axis)) is not None:
        return found
    start, result = 0, None
    for piece in pieces:
        inside = ex.within(index[axis], start, start + piece.type.shape[axis])
        if type(inside) is not Constant or inside.low or (result is None and piece is pieces[-1]):
            value = ex.guarded(piece.at([i - start if a == axis else i for a, i in enumerate(index)]), inside)
            result = value if result is None else ex.select(inside, value, result)
        start += piece.type.shape[axis]
    assert result is not None
    return result


def _window(op: Op, index: Point, x: Tensor, axis: int, size: int, stride: int, dilation: int) -> Value:
    return x.at([i * stride + index[-1] * dilation if a == axis else i for a, i in enumerate(index[:-1])])


def block_starts(shape: Shape, sizes: Shape, starts: Sequence[Tensor]) -> list[Index]:
    return [ex.clamp(ex.as_index(start.at(())), 0, whole - size) for start, whole, size in zip(starts, shape, sizes)]


def _dynamic_slice(op: Op, index: Point, x: Tensor, *starts: Tensor, sizes: Shape) -> Value:
    return x.at([start + i for start, i in zip(block_starts(x.type.shape, sizes, starts), index)])


def selected(index: Point, ndim: int, indices: Sequence[Tensor], axes: Sequence[int]) -> list[Index]:
    """The place, before clamping, that a gather reads or a scatter writes for this index of its selection."""
    count = len(index) - (ndim - len(axes))
    chosen, rest = (
        {axis: ex.as_index(broadcast_read(i, index[:count])) for axis, i in zip(axes, indices)},
        iter(index[count:]),
    )
    return [chosen[axis] if axis in chosen else next(rest) for axis in range(ndim)]


def _gather(op: Op, index: Point, x: Tensor, *indices: Tensor, axes: Sequence[int]) -> Value:
    place = selected(index, x.type.ndim, indices, axes)
    return x.at([ex.clamp(i, 0, size - 1) if a in axes else i for a, (i, size) in enumerate(zip(place, x.type.shape))])


def summed_axes(op: Op) -> Sequence[int]:
    """Those of the first operand of a reduction or a product, in the order of the positions of its terms."""
    if op.primitive.name == "reduce":
        return op.params["axes"]
    return [axis for axis, label in enumerate(op.params["labels"][0]) if label not in op.params["labels"][2]]


def summation(op: Op, operands: Sequence[Tensor]) -> tuple[list[int], Callable[[Point, Point], Value], Opcode]:
    """For a reduction or a product: the extents that it runs over, its term at (index, position), and its combiner."""
    if op.primitive.name == "reduce":
        (x,), axes, kind = operands, op.params["axes"], op.params["kind"]

        def element(index: Point, position: Point) -> Value:
            sources = iter(index), iter(position)
            return x.at([next(sources[axis in axes]) for axis in range(x.type.ndim)])

        return [x.type.shape[axis] for axis in axes], element, COMBINERS[kind]
    *sides, result = op.params["labels"]
    summed = {label: size for label, size in zip(sides[0], operands[0].type.shape) if label not in result}

    def product(index: Point, position: Point) -> Value:
        place = dict(zip([*result, *summed], [*index, *position]))
        factors = [x.at([place[label] for label in own]) for x, own in zip(operands, sides)]
        instruction = op.params.get("instruction")
        return Dot(instruction, tuple(factors)) if instruction else ex.apply(Opcode.MUL, *factors)

    return list(summed.values()), product, Opcode.ADD


def _unrolled(op: Op, index: Point, *operands: Tensor, **_: Any) -> Value:
    extents, term, combine = summation(op, operands)
    terms = [term(index, [*map(ex.index, position)]) for position in itertools.product(*map(range, extents))]
    return functools.reduce(lambda total, x: ex.apply(combine, total, x), terms)


_RULES: dict[str, Callable[..., Value]] = {
    "iota": _iota,
    "broadcast": lambda op, index, x, shape, axes: broadcast_read(x, [index[axis] for axis in axes]),
    "reshape": _reshape,
    "transpose": lambda op, index, x, order: x.at([index[order.index(axis)] for axis in range(len(order))]),
    "reverse": lambda op, index, x, axes: x.at(
        [i * -1 + (size - 1) if axis in axes else i for axis, (i, size) in enumerate(zip(index, x.type.shape))]
    ),
    "slice": lambda op, index, x, starts, limits, strides: x.at([i * s + n for i, n, s in zip(index, starts, strides)]),
    "pad": _pad,
    "spread": _spread,
    "concatenate": _concatenate,
    "window": _window,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reduce": _unrolled,
    "dot": _unrolled,
}
