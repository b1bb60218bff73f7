"""Rules for the operations that combine the elements along an axis, and for sizes themselves."""

from collections.abc import Sequence
from typing import Any

from murni.compiler.padding.padder import Padder, by_factors, rule
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Op
from murni.core.sizes import Size, estimate, lesser
from murni.core.sizes.arithmetic import of_terms
from murni.core.sizes.scopes import Fact
from murni.primitives.arithmetic import min_
from murni.primitives.control import barrier_p
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import convert, eq, lt, ne
from murni.primitives.products import Geometry, Labels, conv, conv_p, dot_p
from murni.primitives.reductions import argsort, argsort_p, cumulative_p, identity, reduce, reduce_p, sort, sort_p
from murni.primitives.selection import argselect, argselect_p
from murni.primitives.shielding import in_use_p, may_be_false, may_be_false_p
from murni.primitives.sizes import length_p, size_p
from murni.primitives.slicing import pad

_WIDE_BYTES = 1 << 24
_FAILURES = {">=": lt, "==": ne, "!=": eq}


@rule(size_p)
def _size(padder: Padder, op: Op, size: Size, dtype: Any, weak: bool) -> Array:
    value = padder.value(size)
    if dtype == dtypes.int32 != value.dtype:  # A Python integer would not fit either.
        message = f"The size {size} is {{}}, which does not fit in int32. Use it as a float, or turn on 64 bits."
        fail_where(ne(convert(convert(value, dtype), value.dtype), value), OverflowError, message, value)
    return convert(value, dtype, weak)


@rule(length_p)
def _length(padder: Padder, op: Op, count: Array, size: Size) -> list[Array]:
    (symbol,) = size.symbols
    assert symbol.bound is not None
    symbol.scope.is_sealed = True
    padder.capacities[symbol], padder.lengths[symbol] = padder.capacity(of_terms(symbol.bound)), count
    for fact in symbol.scope.facts:
        _check(padder, fact, size, count)
    return []


def _check(padder: Padder, fact: Fact, size: Size, count: Array) -> None:
    message = (
        f"The length {size} is {{}}, but what is computed from it needs {fact}. Fix it with size= or where. "
        "If only one branch of a cond needs that, select inside that branch."
    )
    fail_where(_FAILURES[fact.relation](padder.value(fact.size), 0), ValueError, message, count)


@rule(reduce_p)
def _reduce(padder: Padder, op: Op, x: Array, kind: str, axes: tuple[int, ...]) -> Array:
    return reduce(padder.masked(x, op.inputs[0].type.shape, axes, identity(kind, x.dtype)), kind, axes)


@rule(cumulative_p)
def _cumulative(padder: Padder, op: Op, x: Array, kind: str, axis: int, reverse: bool) -> Any:
    is_reached = reverse or padder.differentiated  # The transpose runs the other way.
    return op.apply([padder.masked(x, op.output.type.shape, [axis] * is_reached, identity(kind, x.dtype))])


@rule(may_be_false_p)
def _may_be_false(padder: Padder, op: Op, mask: Array) -> Array:
    return may_be_false(padder.masked(mask, op.inputs[0].type.shape, range(mask.ndim), True))


@rule(barrier_p, in_use_p)
def _marker(padder: Padder, op: Op, *operands: Array) -> Sequence[Array]:
    return op.apply(operands)


@rule(sort_p, argsort_p, argselect_p)
def _sort(padder: Padder, op: Op, keys: Array, *ranks: Array, count: Any = None) -> Array:
    """Sorts are stable, so padding with the greatest key stays behind the real ones."""
    shape, last = op.inputs[0].type.shape, keys.ndim - 1
    keys = padder.masked(padder.prefix(keys, shape), shape, [last], dtypes.highest(keys.dtype))
    if op.primitive is sort_p:
        return sort(keys)
    if op.primitive is argselect_p:
        return argselect(keys, min_(ranks[0], padder.value(shape[last] - 1, dtypes.int32)))
    return argsort(keys, lesser(keys.shape[last], padder.room(count)))


@rule(dot_p)
def _dot(padder: Padder, op: Op, *operands: Array, labels: Labels) -> Array:
    """A product that is far larger than its operands may be streamed, which has to know their real rows."""
    nbytes, arrays = estimate(padder.type(op.output.type).nbytes), []
    for x, atom, own in zip(operands, op.inputs, labels):
        x = padder.masked(x, atom.type.shape, [axis for axis, label in enumerate(own) if label not in labels[2]])
        kept = tuple(size if label in labels[2] else 0 for size, label in zip(atom.type.shape, own))
        arrays.append(padder.prefix(x, kept) if nbytes >= max(_WIDE_BYTES, 2 * estimate(x.nbytes)) else x)
    return op.apply(arrays)[0]


@rule(conv_p)
def _conv(padder: Padder, op: Op, x: Array, kernel: Array, geometry: Geometry) -> Any:
    """Zeros in the padding of the input are those that the convolution would add."""
    (image, taps), result, space = (atom.type for atom in op.inputs), op.output.type, range(2, x.ndim - 1)
    if not any(map(padder.pads, [*image.shape[2:-1], *taps.shape[1:-2], *(n for own in geometry for n in own)])):
        return by_factors(padder, op, padder.prefix(x, image.shape[:2]), kernel, geometry=geometry)
    if any(padder.pads(n) for stride, _, _, *dilations in geometry for n in (stride, *dilations)):
        return NotImplemented
    shape = image.shape
    if any(shifts := [padder.pads(own[1]) for own in geometry]):
        widths = [(own[1], 0, own[3] - 1) if shift else (0, 0, 0) for own, shift in zip(geometry, shifts)]
        widths = [(0, 0, 0), (0, 0, 0), *widths, (0, 0, 0)]
        (x,) = padder.staged(lambda own: [pad(own, 0, widths)], [image], [x])
        shape = tuple(before + size + (size - 1) * between for size, (before, _, between) in zip(shape, widths))
        geometry = tuple((own[0], 0, 0, 1, own[4]) if shift else own for own, shift in zip(geometry, shifts))
    x = padder.prefix(padder.masked(x, shape, range(2, x.ndim)), shape[:2])
    kernel = padder.masked(kernel, taps.shape, range(1, kernel.ndim - 1))
    static = []
    for axis, (stride, before, _, spacing, dilation) in zip(space, geometry):
        reach = (padder.room(result.shape[axis]) - 1) * stride + (kernel.shape[axis - 1] - 1) * dilation
        static.append((stride, before, reach - before - (x.shape[axis] - 1) * spacing, spacing, dilation))
    return conv(x, kernel, static)
