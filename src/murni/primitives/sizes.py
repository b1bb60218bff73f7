"""Between symbolic sizes and arrays: a size as a number, and a traced number as a size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, scalar
from murni.core.errors import NonConcreteBooleanIndexError, UnexpectedTracerError
from murni.core.primitive import Effect, Factors, Primitive
from murni.core.sizes import Size
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.primitives.shapes import broadcast_to


def _escaped(*_: Any, size: Size, **__: Any) -> None:
    raise UnexpectedTracerError(
        f"The symbolic size {size} was used outside the jitted function that it belongs to. "
        f"Return it from that function, where it becomes a number.{at(user_source())}"
    )


def _ragged(*_: Any, **__: Any) -> Array:
    raise NonConcreteBooleanIndexError(
        "Under vmap, pmap or shard_map this length would differ between examples. Put murni.jit round the function "
        "that is mapped, and let that return arrays of fixed shape. Or fix the length: with size=, where(mask, x, 0) "
        f"or lax.dynamic_slice.{at(user_source())}"
    )


size_p = Primitive(
    "size",
    infer=lambda size, dtype, weak: ArrayType((), dtype, weak),
    evaluate=lambda size, dtype, weak: _escaped(size=size) if type(size) is Size else np.array(size).astype(dtype),
    factors=lambda **_: Factors([], [[]]),
    expand=lambda size, dtype, weak: NotImplemented if type(size) is Size else scalar(size, dtype),
)


def _infer_length(count: ArrayType, size: Size) -> list[ArrayType]:
    if count.ndim or count.dtype != dtypes.int32:
        raise TypeError(f"a length must be one int32, not {count}.")
    return []


# Gives the symbol `size` its value, for the rest of the graph. Its uses are in types, so only its effect keeps it.
length_p: Primitive = Primitive(
    "length",
    infer=_infer_length,
    evaluate=_escaped,
    batch=_ragged,
    factors=lambda count, size: Factors([[]], []),
    multiple=True,
    effects=Effect.LENGTH,
)


def _infer_prefix(x: ArrayType, *lengths: ArrayType, axes: tuple[int, ...]) -> ArrayType:
    if len(lengths) != len(axes) or any(length.ndim or not dtypes.is_integer(length.dtype) for length in lengths):
        raise TypeError(f"each of the axes {axes} needs one integer as its length, but got {list(lengths)}.")
    return x


def _batch_prefix(operands: Sequence[Array], batched: Sequence[bool], axes: tuple[int, ...]) -> Array:
    x, *lengths = operands
    if not any(batched[1:]):
        return prefix_p.bind(x, *lengths, axes=tuple(axis + 1 for axis in axes))
    return x if batched[0] else broadcast_to(x, (lengths[batched[1:].index(True)].shape[0], *x.shape))


# (x, *lengths) -> x, with a promise: along `axes`, nothing at or beyond the lengths will matter. A derivative may read
# more, so it drops the promise.
prefix_p: Primitive = Primitive(
    "prefix",
    infer=_infer_prefix,
    evaluate=lambda x, *lengths, axes: x,
    jvp=lambda primals, tangents, axes: (primals[0], tangents[0]),
    transpose=lambda cotangent, x, *lengths, axes: [cotangent, *[None] * len(lengths)],
    batch=_batch_prefix,
    factors=lambda x, *lengths, axes: Factors([range(x.ndim), *[[]] * len(axes)], [range(x.ndim)]),
    expand=lambda x, *lengths, axes: x,
)


def _evaluate_spread(x: NumpyArray, *lengths: NumpyArray, axes: tuple[int, ...]) -> NumpyArray:
    own = dict(zip(axes, map(int, lengths)))
    shape, result = [own.get(axis, size) for axis, size in enumerate(x.shape)], np.zeros_like(x)
    result[tuple(map(slice, shape))] = x.reshape(-1)[: math.prod(shape)].reshape(shape)
    return result


# (x, *lengths): the memory of `x` starts with an array whose `axes` have these lengths, which this pads with zeros. It
# reads nothing else, so a caller may pass that array in place of `x`.
spread_p = Primitive("spread", infer=_infer_prefix, evaluate=_evaluate_spread)

# An integer as it is, marked as the length of a padded axis. A CPU stops loops at masks that are made of one.
extent_p = Primitive(
    "extent",
    infer=lambda length: length,
    evaluate=lambda length: length,
    batch=lambda lengths, batched: lengths[0],
    factors=lambda length: Factors([[]], [[]]),
    expand=lambda length: length,
)
