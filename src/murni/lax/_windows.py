"""Sliding windows: their padding, and reductions over them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import count_steps, greater, is_symbolic
from murni.core.types import Shape
from murni.lax._common import Ints, require, sizes_of
from murni.lax._reductions import Reducer
from murni.primitives.elementwise import eq, select
from murni.primitives.reductions import identity, reduce, restore_axes
from murni.primitives.shapes import iota, reshape
from murni.primitives.slicing import pad, slice_axis, window
from murni.transforms.custom.derivatives import custom_jvp

Padding = str | Sequence[Ints]
# For each axis: stride, padding before, padding after, dilation of the operand, dilation of the window.
Geometry = Sequence[Ints]


def per_axis(values: Ints | None, rank: int) -> Shape:
    """Sizes, strides or dilations. None means all ones."""
    found = (1,) * rank if values is None else sizes_of(values)
    fits = len(found) == rank and all(size >= 1 for size in found)
    require(fits, f"Expected a positive size, stride or dilation for each of {rank} axes, but got {found}.")
    return found


def dilated(sizes: Ints, dilations: Ints) -> Shape:
    return tuple(greater((size - 1) * dilation + 1, 0) for size, dilation in zip(sizes, dilations))


def padtype_to_pads(in_shape: Ints, window_shape: Ints, window_strides: Ints, padding: str) -> list[tuple[int, int]]:
    """The (low, high) pairs that "VALID", "SAME" or "SAME_LOWER" stand for. The last puts an odd element first."""
    kind = padding.upper()
    names = ("VALID", "SAME", "SAME_LOWER")
    require(kind in names, f"The padding must be one of {names} or (low, high) pairs, not {padding!r}.", ValueError)
    pads = []
    for size, span, stride in zip(*map(sizes_of, (in_shape, window_shape, window_strides))):
        total = 0 if kind == "VALID" else (size - 1) // stride * stride + span - size
        low = (greater(total, 0) + (kind == "SAME_LOWER")) // 2
        # Cutting off what no window reaches gives a symbolic result the same expression for every span.
        pads.append((low, (total if is_symbolic(total) else max(total, 0)) - low))
    return pads


def explicit_padding(shape: Ints, spans: Ints, strides: Ints, padding: Padding) -> Sequence[Shape]:
    if isinstance(padding, str):
        return padtype_to_pads(shape, spans, strides, padding)
    pairs = [sizes_of(pair) for pair in padding]
    fits = [len(pair) for pair in pairs] == [2] * len(shape)
    require(fits, f"The padding needs a (low, high) pair for each of {len(shape)} axes, not {padding}.", ValueError)
    return pairs


def _geometry(shape: Ints, sizes: Ints, strides: Any, padding: Padding, spacing: Any, dilation: Any) -> Geometry:
    sizes, strides, spacing, dilation = (per_axis(values, len(shape)) for values in (sizes, strides, spacing, dilation))
    pads = explicit_padding(shape, dilated(sizes, dilation), strides, padding)
    return [(stride, *pair, *rest) for stride, pair, *rest in zip(strides, pads, spacing, dilation)]


def sliding_windows(x: Array, fill: Any, sizes: Ints, geometry: Geometry) -> Array:
    """The place of each window along the axes of `x`, and then an axis within the window for each size above one."""
    x = pad(x, fill, [(before, after, spacing - 1) for _, before, after, spacing, _ in geometry])
    for axis, (size, (stride, *_, dilation)) in enumerate(zip(sizes, geometry)):
        x = window(x, axis, size, stride, dilation) if size != 1 else slice_axis(x, axis, 0, x.shape[axis], stride)
    return x


@functools.partial(custom_jvp, nondiff_argnums=(1, 2, 3))
def _pool(x: Array, kind: str, sizes: Ints, geometry: Geometry) -> Array:
    windows = sliding_windows(x, identity(kind, x.dtype), sizes, geometry)
    return reduce(windows, kind, range(x.ndim, windows.ndim))


@_pool.defjvp
def _pool_jvp(kind: str, sizes: Ints, geometry: Geometry, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Of equal extremes, the first in each window takes the whole derivative."""
    (x,), (tangent,) = primals, tangents
    result, windows = _pool(x, kind, sizes, geometry), sliding_windows(x, identity(kind, x.dtype), sizes, geometry)
    within, count = range(x.ndim, windows.ndim), math.prod(sizes)
    numbers = reshape(iota(dtypes.int32, (count,), 0), windows.shape[x.ndim :])
    first = reduce(select(eq(windows, restore_axes(result, windows.shape, within)), numbers, count), "min", within)
    chosen = eq(numbers, restore_axes(first, windows.shape, within))
    return result, reduce(select(chosen, sliding_windows(tangent, 0, sizes, geometry), 0), "sum", within)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Ints,
    window_strides: Ints | None = None,
    padding: Padding = "VALID",
    base_dilation: Ints | None = None,
    window_dilation: Ints | None = None,
) -> Any:
    """`reduce` over each place of a sliding window. `init_value` should be the identity of `computation`."""
    reducer, sizes = Reducer.of(operand, init_value, computation), sizes_of(window_dimensions)
    x = reducer.operands[0]
    geometry = _geometry(x.shape, sizes, window_strides, padding, base_dilation, window_dilation)
    if reducer.kind in ("max", "min"):
        return reducer.finish([_pool(x, reducer.kind, sizes, geometry)])
    fills = [identity(reducer.kind, x.dtype)] if reducer.kind else reducer.initial
    windows = [sliding_windows(*pair, sizes, geometry) for pair in zip(reducer.operands, fills)]
    return reducer.over(windows, range(x.ndim, windows[0].ndim))


def reduce_window_shape_tuple(
    operand_shape: Ints,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
    base_dilation: Ints | None = None,
    window_dilation: Ints | None = None,
) -> Shape:
    """The shape of the result of `reduce_window`."""
    geometry = _geometry(operand_shape, window_dimensions, window_strides, padding, base_dilation, window_dilation)
    shape = []
    for size, taps, (stride, before, after, *dilations) in zip(operand_shape, window_dimensions, geometry):
        size, span = dilated((size, taps), dilations)
        shape.append(count_steps(0, before + size + after - span + 1, stride))
    return tuple(shape)
