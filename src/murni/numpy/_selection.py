"""Parsing what stands between square brackets."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array, host_data
from murni.core.sizes import Size, surely
from murni.core.source import at, user_source
from murni.core.tracing import concrete_value
from murni.core.types import Shape
from murni.numpy._conversion import asarray
from murni.numpy._masking import nonzero
from murni.numpy._positions import Position, position
from murni.numpy._spans import Span, span_of
from murni.primitives import shapes
from murni.primitives.base import broadcast_shapes

Item = Span | Position


class Selection(NamedTuple):
    """The elements that an index picks, and how they are arranged in the result."""

    items: list[Item]  # For each axis of the array. A static integer is a span of one.
    grid: Shape  # The shape that the index arrays broadcast to.
    others: Shape  # The axes of the result that come from slices and None.
    place: int  # How many of `others` stand before the grid.

    @property
    def shape(self) -> Shape:
        return self.others[: self.place] + self.grid + self.others[self.place :]

    @property
    def is_block(self) -> bool:
        """Whether it picks one position along every axis that is not sliced."""
        return math.prod(self.grid) == 1

    def positions(self) -> dict[int, Position]:
        return {axis: item for axis, item in enumerate(self.items) if isinstance(item, Position)}

    def _order(self) -> list[int]:
        count = len(self.grid)
        axes = list(range(count, count + len(self.others)))
        return [*axes[: self.place], *range(count), *axes[self.place :]]

    def arranged(self, grid_first: Array) -> Array:
        """The result, from its elements in an order that has the grid first."""
        if self.is_block or not self.place:
            return shapes.reshape(grid_first, self.shape)
        return shapes.transpose(shapes.reshape(grid_first, self.grid + self.others), self._order())

    def grid_first(self, values: Array) -> Array:
        """The inverse of `arranged`, up to a reshape."""
        return values if self.is_block else shapes.transpose(values, shapes.inverse(self._order()))


def _term(term: Any) -> Any:
    """None, Ellipsis, a slice, a Python integer or a size, a NumPy array or an Array."""
    if term is None or term is Ellipsis or type(term) in (int, slice, Size):
        return term
    if isinstance(term, int | np.integer) and not isinstance(term, bool):
        return int(term)
    if isinstance(term, list | tuple | range) and not len(term):
        return np.zeros(0, np.int32)
    if isinstance(term, list | tuple) or hasattr(term, "__jax_array__"):
        term = asarray(term)
    if not isinstance(term, Array):
        given, term = term, host_data(term)
        if term.dtype == object and hasattr(given, "__index__"):
            return operator.index(given)
    term = term.astype(dtypes.SMALL[term.dtype]) if term.dtype in dtypes.SMALL else term
    if term.dtype.kind not in "biu":
        raise TypeError(
            f"An index must be an integer, a boolean, a slice, None or ..., or an array of integers or booleans, "
            f"but one has the dtype {term.dtype}. Convert numbers with .astype(int).{at(user_source())}"
        )
    return term


def is_mask(term: Any) -> bool:
    return isinstance(term, Array | np.ndarray) and term.dtype.kind == "b"


def _axes_used(term: Any) -> int:
    return 0 if term is None or term is Ellipsis else term.ndim if is_mask(term) else 1


def parse(index: Any, shape: Shape) -> list[tuple[int, Any]]:
    """Each term of `index` with the first axis that it applies to. Ellipsis is followed by the slices it stands for."""
    terms = [_term(term) for term in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_used, terms))
    if spare < 0:
        raise IndexError(
            f"Too many indices: the array has {len(shape)} axes, but {len(shape) - spare} were indexed."
            f"{at(user_source())}"
        )
    ellipses = [i for i, term in enumerate(terms) if term is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"An index can hold only one ellipsis. Write the others out as ':'.{at(user_source())}")
    gap = ellipses[0] + 1 if ellipses else len(terms)
    terms[gap:gap] = [slice(None)] * spare
    located, axis = [], 0
    for term in terms:
        located.append((axis, term))
        # As in NumPy, an empty axis of a mask suits an axis of any size.
        if is_mask(term) and any(own not in (0, size) for own, size in zip(term.shape, shape[axis:])):
            raise IndexError(
                f"A boolean index of shape {term.shape} does not match the array of shape {shape} from axis {axis} on. "
                f"Give the mask one element for each of the array's.{at(user_source())}"
            )
        axis += _axes_used(term)
    return located


def mask_data(mask: Any) -> Any:
    return concrete_value(mask) if isinstance(mask, Array) else mask


def _fixed_position(index: Any, size: Any, wrap: bool) -> Any:
    """`index` counted from the front, if it is sure to be in range."""
    first = index + size if wrap and surely(index, -1) else index
    return first if surely(0, first) and surely(first, size - 1) else None


def select(terms: Sequence[tuple[int, Any]], shape: Shape, mode: str, wrap: bool = True) -> Selection:
    """What the parsed `terms` pick from an array of `shape`."""
    items: list[Item] = []
    others: list[int] = []
    grids: list[Shape] = []
    advanced: list[tuple[int, int]] = []  # For each integer or array: its place in `terms` and in `others`.
    for number, (axis, term) in enumerate(terms):
        if term is None:
            others.append(1)
        elif type(term) is slice:
            items.append(span := span_of(term, shape[axis]))
            others.append(span.size)
        elif term is not Ellipsis:
            advanced.append((number, len(others)))
            if type(term) in (int, Size) and (first := _fixed_position(term, shape[axis], wrap)) is not None:
                items.append(Span(first, 1))
                continue
            if type(term) is Size:
                term = as_array(term)
            if type(term) is int:
                term = np.asarray(max(-(2**63), min(term, 2**63 - 1)))
            arrays = [term]
            if is_mask(term):
                if (data := mask_data(term)) is None:
                    chosen = nonzero(term if term.ndim else shapes.reshape(term, (1,)))
                    items += [Position(index, size, False) for index, size in zip(chosen, term.shape)]
                    grids.append(chosen[0].shape)
                    continue
                arrays = list(np.nonzero(data)) if data.ndim else []
                grids.append((int(np.count_nonzero(data)),))
            items += [position(array, shape[i], i, mode, wrap) for i, array in enumerate(arrays, axis)]
            grids += [array.shape for array in arrays]
    try:
        grid = broadcast_shapes(*grids) if grids else ()
    except TypeError:
        raise IndexError(f"Index arrays of shapes {grids} do not broadcast together.{at(user_source())}") from None
    # As in NumPy, the grid takes the place of adjacent index arrays, and otherwise comes first.
    adjacent = advanced and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    return Selection(items, grid, tuple(others), advanced[0][1] if adjacent else 0)
