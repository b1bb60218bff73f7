"""Rules for what runs in Python, which sees arrays of their real shapes. That is also the last resort for all else."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.compiler.padding.padder import Padder, rule
from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray
from murni.core.errors import InconclusiveDimensionOperation
from murni.core.graph import Op, subgraphs
from murni.core.lists import cut
from murni.core.sizes.arithmetic import of_atom
from murni.core.sizes.polynomials import Symbol
from murni.core.sizes.substitution import substituted, symbols_of, symbols_of_op
from murni.core.source import at
from murni.core.staging import graph_of
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType
from murni.primitives.control import cond_p
from murni.primitives.effects import callback, callback_p, check_p, io_callback_p, notify_p
from murni.primitives.elementwise import convert
from murni.primitives.reductions import reduce


def _cut_down(x: NumpyArray, type: ArrayType) -> NumpyArray:
    index: Any = (*map(slice, type.shape), ...)
    return x[index]


def _padded(x: NumpyArray, type: ArrayType) -> NumpyArray:
    result = np.zeros(type.shape, type.dtype)
    _cut_down(result, ArrayType(x.shape, x.dtype))[...] = x
    return result


def _at_real_shapes(op: Op, symbols: Sequence[Symbol], rooms: Sequence[Any], *arrays: NumpyArray) -> list[NumpyArray]:
    lengths, operands = cut(arrays, len(symbols))
    values = dict(zip(symbols, map(int, lengths)))
    types = substituted(tuple(atom.type for atom in op.inputs), values)
    params = {name: substituted(value, values) for name, value in op.params.items()}
    with under(EAGER):
        real = [Concrete(_cut_down(x, own), own) for x, own in zip(operands, types)]
        results = Op(op.primitive, [], params, [], None).apply(real)
    return [_padded(x.buffer, substituted(room, values)) for x, room in zip(results, rooms)]


def _on_host(padder: Padder, op: Op, operands: Sequence[Array]) -> list[Array]:
    rooms = [padder.type(var.type).strong for var in op.outputs]
    symbols = sorted(symbols_of_op(op) | symbols_of(*rooms), key=lambda symbol: symbol.order)
    lengths = [padder.value(size) for size in map(of_atom, symbols)]
    function: Callable[..., Any] = functools.partial(_at_real_shapes, op, symbols, rooms)
    arrays = [padder.prefix(x, atom.type.shape) for x, atom in zip(operands, op.inputs)]
    return callback(function, rooms, *lengths, *arrays, ordered=op.ordered)


@rule(None)
def _last_resort(padder: Padder, op: Op, /, *operands: Array, **params: Any) -> list[Array]:
    if any(subgraphs(params)):
        raise InconclusiveDimensionOperation(
            f"{op.primitive.name} cannot take the symbolic sizes of {[atom.type for atom in op.inputs]}. "
            f"Fix them: with _ in shapes=, or with size=.{at(op.source)}"
        )
    return _on_host(padder, op, operands)


@rule(check_p, notify_p, callback_p, io_callback_p)
def _action(padder: Padder, op: Op, fire: Array, *values: Array, **params: Any) -> list[Array]:
    if any(padder.padded_axes(atom.type.shape[fire.ndim :]) for atom in (*op.inputs, *op.outputs)):
        if op.primitive is not check_p:
            return _on_host(padder, op, [fire, *values])
        failed = reduce(padder.masked(fire, op.inputs[0].type.shape, range(fire.ndim)), "or", range(fire.ndim))
        types = [x.type for x in (*padder.lengths.values(), fire, *values)]

        def report(*given: Array) -> list[Array]:
            lengths, operands = cut(given, len(padder.lengths))
            return _on_host(Padder(padder.capacities, lengths, True), op, operands)

        branches = (graph_of(lambda *_: [], types), graph_of(report, types))
        return cond_p.bind(convert(failed, dtypes.int32), *padder.lengths.values(), fire, *values, branches=branches)
    values = tuple(padder.prefix(x, atom.type.shape) for x, atom in zip(values, op.inputs[1:]))
    return [*op.apply([padder.masked(fire, op.inputs[0].type.shape, range(fire.ndim)), *values])]
