"""Changing the shape of one array, or the order of its axes and elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core.array import Array, as_array
from murni.core.sizes import Size, agree, happen_to_equal, is_symbolic
from murni.core.types import Shape, canonical_axis
from murni.numpy._arguments import as_integers, as_shape, canonical_axes, unwrapped
from murni.primitives import base, shapes
from murni.primitives.slicing import slice_
from murni.transforms.jit.placement import places_result


def shape(a: Any) -> Shape:
    """The shape of an array or a number."""
    return () if type(a) is Size else tuple(np.shape(unwrapped(a)))


def ndim(a: Any) -> int:
    """The number of axes of an array or a number."""
    return len(shape(a))


def size(a: Any, axis: Any = None) -> int:
    """The number of elements, in all or along some axes."""
    sizes = shape(a)
    return math.prod(sizes[i] for i in canonical_axes(axis, len(sizes)))


@places_result
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None, out_sharding: Any = None) -> Array:
    """The same elements in another shape, of which one size may be -1."""
    a, sizes = as_array(a), as_shape(shape)
    if -1 in sizes:
        others = -math.prod(sizes)
        if sizes.count(-1) > 1 or others < 0 or others == 0 or (not is_symbolic(a.size, others) and a.size % others):
            raise TypeError(
                f"cannot reshape {a.type} into {sizes}: only one size may be -1, and the others must divide {a.size}."
            )
        sizes = tuple(a.size // others if size == -1 else size for size in sizes)
    if order == "F":
        return transpose(shapes.reshape(transpose(a), sizes[::-1]))
    if order != "C":
        raise ValueError(f"order must be 'C' or 'F', not {order!r}: an Array has no memory order of its own.")
    return shapes.reshape(a, sizes)


@places_result
def ravel(a: Any, order: str = "C", *, out_sharding: Any = None) -> Array:
    """The elements of `a` as a vector."""
    a = as_array(a)
    return reshape(a, (a.size,), order)


def along(a: Any, axis: Any) -> tuple[Array, int]:
    """An array and one of its axes, where None means that of the flattened array."""
    a = as_array(a)
    return (ravel(a), 0) if axis is None else (a, canonical_axis(axis, a.ndim))


def _must_be_one(size: Any) -> bool:
    return agree(size, 1) or happen_to_equal(size, 1)


def squeeze(a: Any, axis: Any = None) -> Array:
    """`a` without the given axes of size one, or without all of them."""
    a = as_array(a)
    axes = (
        [i for i, size in enumerate(a.shape) if happen_to_equal(size, 1)]
        if axis is None
        else canonical_axes(axis, a.ndim)
    )
    if a.type.is_symbolic:
        a = slice_(a, [0] * a.ndim, [1 if i in axes and _must_be_one(n) else n for i, n in enumerate(a.shape)])
    if any(a.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} of {a.type}, because its size is not one. Index it instead.")
    return shapes.reshape(a, [size for i, size in enumerate(a.shape) if i not in axes])


def expand_dims(a: Any, axis: Any) -> Array:
    """`a` with new axes of size one, at these places of the result."""
    a, added = as_array(a), as_integers(axis)
    rank, sizes = a.ndim + len(added), iter(a.shape)
    axes = canonical_axes(added, rank)
    return shapes.reshape(a, [1 if i in axes else next(sizes) for i in range(rank)])


def _at_least(rank: int, arrays: Sequence[Any]) -> Any:
    def raised(x: Array) -> Array:
        sizes = (1,) * (min(rank, 2) - x.ndim) + x.shape
        return shapes.reshape(x, sizes + (1,) * (rank - len(sizes)))

    results = [raised(as_array(x)) for x in arrays]
    return results[0] if len(results) == 1 else results


def atleast_1d(*arys: Any) -> Any:
    """Each array with at least one axis."""
    return _at_least(1, arys)


def atleast_2d(*arys: Any) -> Any:
    """Each array with at least two axes; a vector becomes a row."""
    return _at_least(2, arys)


def atleast_3d(*arys: Any) -> Any:
    """Each array with at least three axes; a matrix gains a last one."""
    return _at_least(3, arys)


def transpose(a: Any, axes: Any = None) -> Array:
    """`a` with its axes in the order `axes`, by default reversed."""
    a = as_array(a)
    return shapes.transpose(a, range(a.ndim)[::-1] if axes is None else canonical_axes(axes, a.ndim))


def permute_dims(a: Any, /, axes: Any) -> Array:
    """`a` with its axes in the order `axes`."""
    return transpose(a, axes)


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """`a` with two axes exchanged."""
    a = as_array(a)
    order, first, second = list(range(a.ndim)), canonical_axis(axis1, a.ndim), canonical_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return shapes.transpose(a, order)


def matrix_transpose(x: Any, /) -> Array:
    """`x` with its last two axes exchanged."""
    if (x := as_array(x)).ndim < 2:
        raise ValueError(f"matrix_transpose needs at least two axes, but the array is {x.type}.")
    return swapaxes(x, -1, -2)


def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    """`a` with the axes `source` moved to `destination`, and the others in their old order."""
    a = as_array(a)
    sources, destinations = (canonical_axes(as_integers(axes), a.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis needs as many destinations as sources, but got {source} and {destination}.")
    placed, others = dict(zip(destinations, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return shapes.transpose(a, [placed[i] if i in placed else next(others) for i in range(a.ndim)])


def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    """`a` with `axis` moved to lie before the axis that is now at `start`."""
    a = as_array(a)
    axis = canonical_axis(axis, a.ndim)
    start = a.ndim if start == a.ndim else canonical_axis(start, a.ndim)
    return shapes.move_axis(a, axis, start - (start > axis))


def flip(m: Any, axis: Any = None) -> Array:
    """`m` reversed along some axes, by default all."""
    m = as_array(m)
    return shapes.reverse(m, canonical_axes(axis, m.ndim))


def fliplr(m: Any) -> Array:
    """`m` reversed along its second axis."""
    return flip(m, 1)


def flipud(m: Any) -> Array:
    """`m` reversed along its first axis."""
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """`m` turned by `k` right angles, from the first of `axes` toward the second."""
    m, k = as_array(m), operator.index(k) % 4
    first, second = canonical_axes(axes, m.ndim)
    flipped = shapes.reverse(m, ((), (second,), (first, second), (first,))[k])
    return swapaxes(flipped, first, second) if k % 2 else flipped


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that these shapes broadcast to."""
    try:
        return base.broadcast_shapes(*map(as_shape, shapes))
    except TypeError as error:
        raise ValueError(f"Incompatible shapes for broadcasting: {error}") from None


@places_result
def broadcast_to(array: Any, shape: Any, *, out_sharding: Any = None) -> Array:
    """`array` repeated along new leading axes, and along those of size one, to fill `shape`."""
    return shapes.broadcast_to(as_array(array), as_shape(shape))


def broadcast_arrays(*args: Any) -> list[Array]:
    """The arrays, all broadcast to one shape."""
    arrays = [as_array(x) for x in args]
    common = broadcast_shapes(*(x.shape for x in arrays))
    return [shapes.broadcast_to(x, common) for x in arrays]
