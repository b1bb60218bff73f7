"""Sampling an array between its elements."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import greater
from murni.primitives.indexing import gather_existing

__all__ = ["map_coordinates"]


def _bounced(index: Array, period: int, turn: int) -> Array:
    return mnp.minimum(index % period, turn - index % period)


# For each mode, the position inside an axis that stands for any other. `gather` itself clamps.
_INSIDE: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda index, size: index,
    "nearest": lambda index, size: index,
    "wrap": lambda index, size: index % size,
    "mirror": lambda index, size: _bounced(index, greater(2 * size - 2, 1), 2 * size - 2),
    "reflect": lambda index, size: _bounced(index, 2 * size, 2 * size - 1),
}


def _rounded(x: Array) -> Array:
    """To the nearest integer, with halves away from zero."""
    whole = mnp.trunc(x)
    return whole + mnp.trunc(2 * (x - whole))


def _neighbours(coordinate: Array, order: int) -> list[tuple[Array, Any]]:
    """The positions that contribute along one axis, with their weights."""
    if not dtypes.is_inexact(coordinate.dtype):
        return [(coordinate.astype(dtypes.int32), 1)]
    if order == 0:
        return [(_rounded(coordinate).astype(dtypes.int32), 1)]
    below = mnp.floor(coordinate)
    return [
        (below.astype(dtypes.int32), 1 - (coordinate - below)),
        ((below + 1).astype(dtypes.int32), coordinate - below),
    ]


def map_coordinates(
    input: Any, coordinates: Sequence[Any], order: int, mode: str = "constant", cval: Any = 0.0
) -> Array:
    """`input` at `coordinates`, one array for each axis: the nearest element (`order` 0) or a linear blend (1).

    Beyond its edges it is `cval` ("constant"), or continues by "nearest", "wrap", "mirror" or "reflect".
    """
    x, places = mnp.asarray(input), [mnp.asarray(coordinate) for coordinate in coordinates]
    if len(places) != x.ndim:
        raise ValueError(f"map_coordinates: {x.type} needs {x.ndim} arrays of coordinates, but got {len(places)}.")
    if order not in (0, 1) or mode not in _INSIDE:
        raise NotImplementedError(f"map_coordinates got {order=} and {mode=}. Use 0 or 1, and one of {list(_INSIDE)}.")
    terms = []
    for corner in itertools.product(*(_neighbours(place, order) for place in places)):
        indices, weights = zip(*corner)
        value = gather_existing(x, list(map(_INSIDE[mode], indices, x.shape)), range(x.ndim))
        if mode == "constant":
            inside = functools.reduce(operator.and_, ((i >= 0) & (i < size) for i, size in zip(indices, x.shape)))
            value = mnp.where(inside, value, mnp.asarray(cval, x.dtype))
        terms.append(functools.reduce(operator.mul, weights) * value)
    result = sum(terms[1:], terms[0])
    return (_rounded(result) if dtypes.is_integer(x.dtype) and dtypes.is_inexact(result.dtype) else result).astype(
        x.dtype
    )
