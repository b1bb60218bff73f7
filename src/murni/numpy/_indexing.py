"""Reading the elements that an index selects."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, adopt
from murni.core.source import at, user_source
from murni.numpy._positions import Position, default_fill, resolve_mode
from murni.numpy._promotion import cast
from murni.numpy._selection import Item, Selection, parse, select
from murni.primitives import elementwise as ew
from murni.primitives import shapes
from murni.primitives.indexing import dynamic_slice, gather
from murni.primitives.slicing import slice_


def _cut(x: Array, items: Sequence[Item]) -> Array:
    """`x` with the ranges among `items` applied."""
    starts, limits, strides, backward = [0] * x.ndim, list(x.shape), [1] * x.ndim, []
    for axis, span in enumerate(items):
        if isinstance(span, range):
            if len(span) > 1 and span.step < 0:
                span = span[::-1]
                backward.append(axis)
            starts[axis], limits[axis] = (span[0], span[-1] + 1) if span else (0, 0)
            strides[axis] = span.step if len(span) > 1 else 1
    return shapes.reverse(slice_(x, starts, limits, strides), backward)


def is_contiguous(items: Sequence[Item]) -> bool:
    return all(isinstance(item, Position) or item.step == 1 or len(item) == 1 for item in items)


def block_starts(items: Sequence[Item]) -> list[Any]:
    return [item[0] if isinstance(item, range) else shapes.reshape(item.index, ()) for item in items]


def block_shape(items: Sequence[Item]) -> list[int]:
    return [len(item) if isinstance(item, range) else 1 for item in items]


def read_block(x: Array, items: Sequence[Item]) -> Array:
    """The elements at ranges and single positions, with every axis kept."""
    if all(isinstance(item, range) for item in items):
        return _cut(x, items)
    if not is_contiguous(items):
        x, items = _cut(x, items), [range(len(item)) if isinstance(item, range) else item for item in items]
    return dynamic_slice(x, block_starts(items), block_shape(items))


def all_inside(positions: Iterable[Position]) -> Array | None:
    """Where no index is out of range, or None if none can be."""
    flags = [one.inside() for one in positions if one.may_stray]
    return functools.reduce(ew.and_, flags) if flags else None


def read(x: Array, selection: Selection, mode: str, fill_value: Any = None) -> Array:
    positions = selection.positions()
    if not math.prod(selection.shape):
        return shapes.zeros(x.type.with_shape(selection.shape))
    inside = all_inside(positions.values()) if mode == "fill" else None
    if not x.size:
        if inside is None:
            raise IndexError(f"{x.type} is empty, so every index is out of bounds.{at(user_source())}")
        return shapes.broadcast_to(_filler(x, fill_value), selection.shape)
    if selection.is_block:
        found = read_block(x, selection.items)
        inside = None if inside is None else shapes.reshape(inside, ())
    else:
        found = gather(_cut(x, selection.items), [one.index for one in positions.values()], list(positions))
        inside = None if inside is None else shapes.reshape(inside, inside.shape + (1,) * (x.ndim - len(positions)))
    return selection.arranged(found if inside is None else ew.select(inside, found, _filler(x, fill_value)))


def _filler(x: Array, fill_value: Any) -> Array:
    if fill_value is None and x.dtype == dtypes.key:
        return adopt(np.array(2**64 - 1, np.uint64).view(dtypes.key))
    filler = cast(default_fill(x.dtype) if fill_value is None else fill_value, x.dtype, x.type.weak)
    if filler.ndim:
        raise ValueError(f"fill_value must be a scalar, not {filler.type}.")
    return filler


def getitem(x: Array, index: Any) -> Array:
    """x[index], as in NumPy."""
    shape = x.type.shape
    if type(index) is int and shape and -shape[0] <= index < shape[0]:
        first = index % shape[0]
        return shapes.reshape(slice_(x, (first, *[0] * (len(shape) - 1)), (first + 1, *shape[1:])), shape[1:])
    mode = resolve_mode(None, "unchecked")
    return read(x, select(parse(index, shape), shape, mode), mode)
