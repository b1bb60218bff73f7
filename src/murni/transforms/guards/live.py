"""Large NumPy arrays that a traced function captures. They are inputs of its graph, read anew at every call."""

import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray, adopt
from murni.core.dtypes import DType
from murni.core.graph import Graph, Op
from murni.core.staging import graph_of
from murni.primitives.control import call_p
from murni.primitives.elementwise import convert, narrow_p
from murni.primitives.indexing import dynamic_slice_p, gather_p
from murni.primitives.overflow import narrow_integers
from murni.primitives.shapes import reshape_p, transpose, transpose_p
from murni.primitives.slicing import slice_p
from murni.transforms.guards.bytecode import span_of
from murni.transforms.guards.flow import Site
from murni.transforms.guards.ownership import is_followed

LIVE_BYTES = 32 << 10  # A smaller array is a constant, whose bytes take about a microsecond to compare.


def is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes >= LIVE_BYTES and value.dtype in dtypes.KINDS


def current_site(outermost: types.FrameType) -> Site | None:
    """The expression of the user's that is running, within the call that `outermost` made."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        if is_followed(frame):
            return Site(id(frame.f_code), span_of(frame))
        frame = frame.f_back
    return None


class Loan:
    """One Array that was made of a large captured array while tracing."""

    def __init__(self, data: NumpyArray, copy: NumpyArray, site: Site | None) -> None:
        self.data, self.copy, self.site = data, copy, site
        self.was_read = False  # Python looked at the elements, so the trace may depend on them.

    def is_current(self) -> bool:
        """False for an array that the function itself has changed since, such as a scratch buffer."""
        with np.errstate(all="ignore"):
            return self.data.astype(self.copy.dtype, copy=False).tobytes() == self.copy.tobytes()


class Live(NamedTuple):
    """How the memory of a captured array reaches a graph: with its axes in the order in which it is stored."""

    data: NumpyArray
    axes: tuple[int, ...]  # The transposition that gives the user's array.

    @staticmethod
    def of(data: NumpyArray) -> "Live":
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        return Live(np.asarray(data).transpose(order), tuple(map(order.index, range(data.ndim))))

    def array(self) -> Concrete:
        return adopt(self.data)


class _Wide(NamedTuple):
    """A live array in its own dtype, which is to become `dtype`."""

    array: Array
    dtype: DType


def _narrowed(value: Any) -> Array:
    if not isinstance(value, _Wide):
        return value
    x, dtype = value
    if dtypes.is_integer(dtype) and dtypes.inferred(x.dtype) == dtype:
        return narrow_integers(x, dtype)
    return narrow_p.bind(x, dtype=dtype, weak=False) if dtypes.WIDENED.get(dtype) == x.dtype else convert(x, dtype)


def _apply(op: Op, operands: list[Any]) -> Sequence[Any]:
    """Convert as late as possible, so that a lookup converts and checks only what it takes."""
    if not any(isinstance(x, _Wide) for x in operands):
        return op.apply(operands)
    if op.primitive is call_p:
        return op.params["body"].run(operands, _apply)
    if op.primitive in (gather_p, dynamic_slice_p, slice_p, reshape_p, transpose_p) and isinstance(
        first := operands[0], _Wide
    ):
        return [_Wide(x, first.dtype) for x in op.apply([first.array, *map(_narrowed, operands[1:])])]
    return op.apply([*map(_narrowed, operands)])


def with_live_inputs(graph: Graph, sources: Sequence[Live | Concrete | None], lives: Sequence[Live]) -> Graph:
    """`graph` with `lives` as its first inputs. Each of its captures has a source: a live array, a constant or None."""
    sources = [*sources, *[None] * (len(graph.inputs) - len(sources))]

    def function(*arguments: Array) -> list[Array]:
        given, rest = dict(zip(map(id, lives), arguments)), iter(arguments[len(lives) :])
        operands: list[Any] = []
        for source, type in zip(sources, graph.input_types):
            if isinstance(source, Live):
                x = transpose(given[id(source)], source.axes)
                operands.append(x if x.dtype == type.dtype else _Wide(x, type.dtype))
            else:
                operands.append(next(rest) if source is None else source)
        return [*map(_narrowed, graph.run(operands, _apply))]

    others = [type for source, type in zip(sources, graph.input_types) if source is None]
    return graph_of(function, [live.array().type for live in lives] + others)
