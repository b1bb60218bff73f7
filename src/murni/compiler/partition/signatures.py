"""How each operation can be split: its factor rule, and what the partitioner adds to that.

A factor rule says only what is free. The additions are axes that cost a halo, a mask or a combination of results.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core.array import NumpyArray
from murni.core.graph import Op
from murni.core.primitive import Factors, Primitive
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import broadcast_labels
from murni.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from murni.primitives.products import conv_p
from murni.primitives.reductions import cumulative_p, reduce_p
from murni.primitives.shapes import reverse_p
from murni.primitives.slicing import concatenate_p, pad_p, slice_p, window_p

PICK = "pick"  # A way to combine results: one device has each element, and the others have zero bits there.
Known = Callable[[int], NumpyArray | None]  # An operand's value, if it depends on no input.
_KEPT_SHARE = 4  # A slice of less than this fraction of an axis is picked out, and no longer split along it.


class Signature(NamedTuple):
    """A label for each axis of each operand and result. Axes with one label are split alike, and None not at all."""

    operands: Sequence[Sequence[Any]]
    results: Sequence[Sequence[Any]]
    reduced: frozenset[Hashable] = frozenset()  # Splitting these leaves results that must be combined,
    kind: str = "sum"  # in this way.
    resized: frozenset[Hashable] = frozenset()  # Elements move along these, so the blocks need not be equal.
    orders: Mapping[int, tuple[int, NumpyArray]] = {}  # By indexed axis: a result axis that it is a permutation of.
    starts: Mapping[int, int] = {}  # By axis: where an update that may be split begins.


def from_factors(factors: Factors) -> Signature:
    return Signature([*map(list, factors.operands)], [*map(list, factors.results)], frozenset(factors.summed))


def alike(ndim: int, count: int = 1) -> Signature:
    return Signature([range(ndim)] * count, [range(ndim)])


def signature(op: Op, known: Known) -> Signature:
    if rule := _RULES.get(op.primitive):
        return rule(op, known, **op.params)
    if op.primitive.factors is None:
        return Signature(*([[None] * atom.type.ndim for atom in atoms] for atoms in (op.inputs, op.outputs)))  # type: ignore[arg-type]
    return from_factors(op.primitive.factors(*(atom.type for atom in op.inputs), **op.params))


def _changed_axes(op: Op, operand: int = 0) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(op.inputs[operand].type.shape, op.output.type.shape)) if a != b]


def _reduce(op: Op, known: Known, kind: str, axes: Sequence[int]) -> Signature:
    labels = range(op.inputs[0].type.ndim)
    return Signature([labels], [[axis for axis in labels if axis not in axes]], frozenset(axes), kind)


def _slice(op: Op, known: Known, **params: Any) -> Signature:
    x, changed = op.inputs[0].type, _changed_axes(op)
    picked = frozenset(changed)
    if op.primitive is slice_p:
        spans = [(size - 1) * stride + 1 for size, stride in zip(op.output.type.shape, params["strides"])]
        picked = frozenset(a for a in changed if _KEPT_SHARE * spans[a] < x.shape[a] or op.output.type.shape[a] == 1)
    result = [None if axis in picked else axis for axis in range(x.ndim)]
    return Signature([range(x.ndim), *[[]] * (len(op.inputs) - 1)], [result], picked, PICK, frozenset(changed) - picked)


def _pad(op: Op, known: Known, padding: Sequence[Sequence[int]]) -> Signature:
    labels = range(len(padding))
    return Signature([labels, []], [labels], resized=frozenset(a for a in labels if any(padding[a])))


def _concatenate(op: Op, known: Known, axis: int) -> Signature:
    return alike(op.output.type.ndim, len(op.inputs))._replace(resized=frozenset([axis]))


def _window(op: Op, known: Known, axis: int, size: int, **_: Any) -> Signature:
    """The longer of the two axes that the windows make inherits the split."""
    labels: list[Any] = [*range(op.inputs[0].type.ndim)]
    result = [*labels, None]
    if size > op.output.type.shape[axis]:
        result[axis], result[-1] = None, axis
    return Signature([labels], [result], resized=frozenset([axis]))


def _conv(op: Op, known: Known, geometry: Sequence[Any]) -> Signature:
    space = range(len(geometry))
    operands = [["g", "n", *space, "i"], ["g", *[None] * len(space), "i", "o"]]
    return Signature(operands, [["g", "n", *space, "o"]], frozenset("i"), resized=frozenset(space))


def _update_slice(op: Op, known: Known) -> Signature:
    """An update at a known place may be split too, if it is large. Any other is whole on every device."""
    x, update, changed = op.inputs[0].type, op.inputs[1].type, _changed_axes(op, 1)
    large = [axis for axis in changed if _KEPT_SHARE * update.shape[axis] >= x.shape[axis]]
    moved = {a: min(max(int(at), 0), x.shape[a] - update.shape[a]) for a in large if (at := known(2 + a)) is not None}
    labels = [None if axis in changed and axis not in moved else axis for axis in range(x.ndim)]
    return Signature([range(x.ndim), labels, *[[]] * x.ndim], [range(x.ndim)], resized=frozenset(moved), starts=moved)


def _permutation(index: NumpyArray | None, size: int, shape: Sequence[int]) -> tuple[int, NumpyArray] | None:
    """If `index` varies along just one axis of `shape`, and there takes each value below `size` once: that axis."""
    if index is None or size < 2 or not index.size:
        return None
    index = index.reshape((1,) * (len(shape) - index.ndim) + index.shape)
    index = index[tuple(slice(None) if stride else slice(1) for stride in index.strides)]
    for axis in (axis for axis in range(index.ndim) if index.shape[axis] == size):
        line = index[tuple(slice(None) if a == axis else slice(1) for a in range(index.ndim))]
        if np.array_equal(np.sort(line, None), np.arange(size)) and (index == line).all():
            return axis, line.reshape(-1)
    return None


def _indexing(op: Op, known: Known, axes: Sequence[int], combine: str | None = None, **_: Any) -> Signature:
    """An index that counts along a batch, as `vmap` and `take_along_axis` make, ties two axes together."""
    x, first = op.inputs[0].type, 1 if combine is None else 2
    indices = [atom.type for atom in op.inputs[first:]]
    shape, orders = broadcast_shapes(*(index.shape for index in indices)), {}
    table: list[Any] = [("x", axis) for axis in range(x.ndim)]
    for position, axis in enumerate(axes, first):
        if (found := _permutation(known(position), x.shape[axis], shape)) and found[0] not in table:
            orders[axis], table[axis] = found, found[0]
    places: list[Any] = [*range(len(shape))]
    if combine in ("set", "mul"):  # The order of such updates matters, so one device makes all that could collide.
        places = [label if label in table else None for label in places]
    selected = places + [table[axis] for axis in range(x.ndim) if axis not in axes]
    positions = [[label if label in places else None for label in broadcast_labels(i, shape)] for i in indices]
    if combine is None:
        looked_up = frozenset(table[axis] for axis in axes if axis not in orders)
        return Signature([table, *positions], [selected], looked_up, PICK, orders=orders)
    collide = frozenset(label for label in places if label is not None and label not in table)
    return Signature([table, selected, *positions], [table], collide, combine.replace("add", "sum"), orders=orders)


_RULES: dict[Primitive, Callable[..., Signature]] = {
    reduce_p: _reduce,
    slice_p: _slice,
    dynamic_slice_p: _slice,
    pad_p: _pad,
    concatenate_p: _concatenate,
    window_p: _window,
    conv_p: _conv,
    dynamic_update_slice_p: _update_slice,
    gather_p: _indexing,
    scatter_p: _indexing,
    cumulative_p: lambda op, known, **_: alike(op.output.type.ndim),
    reverse_p: lambda op, known, **_: alike(op.output.type.ndim),
}
