"""Operations that keep every element and change only how they are indexed, and `iota`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, scalar
from murni.core.dtypes import DType
from murni.core.primitive import Factors, Linear, Primitive, Rule, registry
from murni.core.sizes import agree
from murni.core.types import ArrayType, Shape
from murni.primitives.base import Batched, check_axes, linear_jvp, shifted, untouched_axes, zero
from murni.primitives.cotangents import Cotangent, Mask


def rearrangement(name: str, transpose: Rule, **rules: Any) -> Primitive:
    """A linear primitive whose transpose only moves elements, and so moves a mask in the same way.

    With `starts_masks`, the elements that it passes over are masked, as the unselected side of a `where` is.
    """

    def masked_transpose(cotangent: Cotangent, *operands: Any, **params: Any) -> list[Cotangent | None]:
        shape = cotangent.value.shape
        asked = cotangent.mask or Mask(lambda: full(shape, True, np.dtype(bool)))

        def moved(position: int) -> Mask:
            return Mask(lambda mask: transpose(mask, *operands, **params)[position], asked)

        values = transpose(cotangent.value, *operands, **params)
        return [None if value is None else Cotangent(value, moved(i)) for i, value in enumerate(values)]

    rules.setdefault("jvp", linear_jvp(lambda: registry[name]))
    return Primitive(name, transpose=transpose, masked_transpose=masked_transpose, **rules)


def total(x: Array, axes: Sequence[int]) -> Array:
    """The sum over `axes`. For a mask, whether any is set."""
    kind = "or" if x.dtype == np.bool_ else "sum"
    return registry["reduce"].bind(x, kind=kind, axes=tuple(axes)) if axes else x


def broadcast(x: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """`x` repeated to `shape`. Its axes, in order, become `axes`; those of size one may grow."""
    shape = tuple(shape)
    return x if x.shape == shape and len(axes) == x.ndim else broadcast_p.bind(x, shape=shape, axes=tuple(axes))


def broadcast_to(x: Array, shape: Sequence[int]) -> Array:
    return broadcast(x, shape, range(len(shape) - x.ndim, len(shape)))


def unbroadcast(x: Array, shape: Shape) -> Array:
    """The transpose of `broadcast_to`."""
    if x.shape == shape:
        return x
    return _transpose_broadcast(x, Linear(x.type.with_shape(shape)), x.shape, range(x.ndim - len(shape), x.ndim))[0]


def full(shape: Sequence[int], value: Any, dtype: DType, weak: bool = False) -> Array:
    return broadcast(scalar(value, dtype, weak), shape, ())


def zeros(type: ArrayType) -> Array:
    return broadcast(zero(type.dtype, type.weak), type.shape, ())


def instantiate(value: Array | None, type: ArrayType) -> Array:
    """`value`, or real zeros in place of None."""
    return zeros(type) if value is None else value


def all_batched(operands: Sequence[Array], batched: Batched) -> list[Array]:
    """The operands, with a batch axis added to those that lack one."""
    return [x if flag else broadcast_to(x, (batched.size, *x.shape)) for x, flag in zip(operands, batched)]


def _infer_broadcast(x: ArrayType, shape: Shape, axes: tuple[int, ...]) -> ArrayType:
    ordered = len(axes) == x.ndim and list(axes) == sorted(set(axes)) and all(0 <= axis < len(shape) for axis in axes)
    if not ordered or any(size not in (1, shape[axis]) for size, axis in zip(x.shape, axes)):
        raise ValueError(f"{x} does not broadcast to the shape {shape}. Each of its axes must match or be of size 1.")
    return x.with_shape(shape)


def _evaluate_broadcast(x: NumpyArray, shape: Shape, axes: tuple[int, ...]) -> NumpyArray:
    sizes = [1] * len(shape)
    for axis, size in zip(axes, x.shape):
        sizes[axis] = size
    return np.broadcast_to(x.reshape(sizes), shape)


def _transpose_broadcast(cotangent: Array, x: Linear, shape: Shape, axes: Sequence[int]) -> list[Array]:
    sizes = dict(zip(axes, x.type.shape))
    grown = [axis for axis, size in enumerate(shape) if size != sizes.get(axis, 1)]
    return [reshape(total(cotangent, grown), x.type.shape)]


broadcast_p = rearrangement(
    "broadcast",
    infer=_infer_broadcast,
    evaluate=_evaluate_broadcast,
    transpose=_transpose_broadcast,
    batch=lambda xs, batched, shape, axes: broadcast(xs[0], (batched.size, *shape), (0, *shifted(axes))),
    factors=lambda x, shape, axes: Factors(
        [[axis if size == shape[axis] else None for axis, size in zip(axes, x.shape)]], [range(len(shape))]
    ),
)


def reshape(x: Array, shape: Sequence[int]) -> Array:
    shape = tuple(shape)
    return x if x.shape == shape else reshape_p.bind(x, shape=shape)


def _infer_reshape(x: ArrayType, shape: Shape) -> ArrayType:
    if not agree(math.prod(shape), x.size):
        raise TypeError(f"{x} has {x.size} elements, but the shape {shape} holds {math.prod(shape)}. Make them agree.")
    return x.with_shape(shape)


def _reshape_factors(x: ArrayType, shape: Shape) -> Factors:
    """A run of axes that holds the same elements on both sides is one factor, named by the elements before it."""

    def leading(sizes: Shape) -> list[int]:
        return [math.prod(sizes[:axis]) for axis in range(len(sizes))]

    cuts = set(leading(x.shape)) & set(leading(shape))

    def labels(sizes: Shape) -> list[int | None]:
        runs: Iterator[int] = itertools.accumulate(
            leading(sizes), lambda run, before: before if before in cuts else run
        )
        return [run if size not in (0, 1) and x.size else None for run, size in zip(runs, sizes)]

    return Factors([labels(x.shape)], [labels(shape)])


reshape_p = rearrangement(
    "reshape",
    infer=_infer_reshape,
    evaluate=lambda x, shape: x.reshape(shape),
    transpose=lambda cotangent, x, shape: [reshape(cotangent, x.type.shape)],
    batch=lambda xs, batched, shape: reshape(xs[0], (batched.size, *shape)),
    factors=_reshape_factors,
)


def transpose(x: Array, order: Sequence[int]) -> Array:
    order = tuple(order)
    return x if order == tuple(range(x.ndim)) else transpose_p.bind(x, order=order)


def move_axis(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _infer_transpose(x: ArrayType, order: tuple[int, ...]) -> ArrayType:
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{order} is not a permutation of the axes of {x}. Name each axis once.")
    return x.with_shape(x.shape[axis] for axis in order)


transpose_p = rearrangement(
    "transpose",
    infer=_infer_transpose,
    evaluate=lambda x, order: x.transpose(order),
    transpose=lambda cotangent, x, order: [transpose(cotangent, inverse(order))],
    batch=lambda xs, batched, order: transpose(xs[0], (0, *shifted(order))),
    factors=lambda x, order: Factors([range(x.ndim)], [order]),
)


def reverse(x: Array, axes: Sequence[int]) -> Array:
    return reverse_p.bind(x, axes=tuple(axes)) if axes else x


def _infer_reverse(x: ArrayType, axes: tuple[int, ...]) -> ArrayType:
    check_axes(axes, x.ndim)
    return x


reverse_p = rearrangement(
    "reverse",
    infer=_infer_reverse,
    evaluate=lambda x, axes: np.flip(x, axes),
    transpose=lambda cotangent, x, axes: [reverse(cotangent, axes)],
    batch=lambda xs, batched, axes: reverse(xs[0], shifted(axes)),
    factors=lambda x, axes: untouched_axes(x, x, axes),
)


def iota(dtype: DType, shape: Sequence[int], axis: int) -> Array:
    """Each element's position along `axis`."""
    return broadcast(iota_p.bind(dtype=dtype, size=shape[axis]), shape, (axis,))


iota_p = Primitive(
    "iota",
    infer=lambda dtype, size: ArrayType((size,), dtype),
    evaluate=lambda dtype, size: np.arange(size).astype(dtype),
    factors=lambda dtype, size: Factors([], [[0]]),
)
