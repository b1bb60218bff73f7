"""The general gather and scatter: a window of the operand at each of many starts."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import estimate
from murni.core.types import Shape
from murni.lax._bits import convert_element_type
from murni.lax._common import ArrayLike, Ints, axes_of, matched, other_axes, require, sizes_of
from murni.lax._shapes import unstack
from murni.primitives import indexing
from murni.primitives.arithmetic import add, clamp, neg, rem
from murni.primitives.elementwise import and_, convert, ge, le, lt, select, where
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast, broadcast_to, full, inverse, iota, reshape, transpose
from murni.transforms.batching.vmap import vmap
from murni.transforms.control.while_loop import fori_loop
from murni.transforms.jit.placement import places_result


class GatherDimensionNumbers(NamedTuple):
    """Which axes of a gather are which. The last axis of the indices always holds the components of one start."""

    offset_dims: tuple[int, ...]  # The result's axes that run within a window.
    collapsed_slice_dims: tuple[int, ...]  # The operand's axes along which a window has size one, and no axis.
    start_index_map: tuple[int, ...]  # The operand's axis for each component of a start.
    operand_batching_dims: tuple[int, ...] = ()  # The operand's axes that run in step with...
    start_indices_batching_dims: tuple[int, ...] = ()  # ...these axes of the indices.


class ScatterDimensionNumbers(NamedTuple):
    """Like `GatherDimensionNumbers`, with the updates in place of the result."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


class GatherScatterMode(enum.Enum):
    """What happens to a window that does not fit: it is moved in, or it is filled (gather) or dropped (scatter)."""

    CLIP = enum.auto()
    FILL_OR_DROP = enum.auto()
    PROMISE_IN_BOUNDS = enum.auto()  # A broken promise clips a gather and drops a scatter.
    ONE_HOT = enum.auto()

    @staticmethod
    def from_any(mode: Any) -> "GatherScatterMode":
        """The mode that a name stands for."""
        names = {None: "FILL_OR_DROP", "fill": "FILL_OR_DROP", "drop": "FILL_OR_DROP", "clip": "CLIP"}
        names |= {"promise_in_bounds": "PROMISE_IN_BOUNDS", "one_hot": "ONE_HOT"}
        if isinstance(mode, GatherScatterMode):
            return mode
        require(mode in names, f"The mode must be one of {list(names)}, not {mode!r}.", ValueError)
        return GatherScatterMode[names[mode]]


class _Windows:
    """Dimension numbers as index arrays, in the form that the gather and scatter primitives take."""

    def __init__(self, shape: Shape, starts: Array, numbers: Sequence[Ints], sizes: Shape) -> None:
        window_axes, collapsed, mapped, paired, paired_starts = map(sizes_of, numbers)
        grid, kept = starts.shape[:-1], other_axes(len(shape), collapsed, paired)
        rank = len(grid) + len(kept)
        require(
            starts.shape[-1:] == (len(mapped),)
            and len(sizes) == len(shape)
            and all(_distinct(*pair) for pair in ((collapsed + paired, len(shape)), (mapped + paired, len(shape))))
            and (len(window_axes), sorted(window_axes)) == (len(kept), list(window_axes))
            and _distinct(window_axes, rank)
            and _distinct(paired_starts, len(grid))
            and [shape[axis] for axis in paired] == [grid[axis] for axis in paired_starts]
            and all(0 <= size <= limit for size, limit in zip(sizes, shape))
            and all(sizes[axis] == 1 for axis in collapsed),
            f"{numbers} does not describe windows of size {sizes} in the shape {shape}, at starts {starts.type}. "
            "Check the axes against the fields of GatherDimensionNumbers.",
        )
        # An axis that every window spans needs no index, so whole rows move at once.
        partial = [axis for axis in kept if sizes[axis] != shape[axis]]
        self.axes, self.grid = other_axes(len(shape), [axis for axis in kept if axis not in partial]), grid
        self.places = (*grid, *(sizes[axis] for axis in partial))
        own = dict(zip(mapped, (reshape(c, grid + (1,) * len(partial)) for c in unstack(starts, -1))))
        last = {axis: indexing.limited(shape[axis] - sizes[axis], starts) for axis in mapped}
        self._bounded = [(own[axis], last[axis]) for axis in mapped]

        def index(axis: int) -> Array:
            if axis in paired:
                return iota(dtypes.int32, self.places, paired_starts[paired.index(axis)])
            start = clamp(own[axis], 0, last[axis]) if axis in own else full((), 0, starts.dtype)
            if axis in partial:
                return add(start, iota(starts.dtype, self.places, len(grid) + partial.index(axis)))
            return broadcast_to(start, self.places)

        self.indices = list(map(index, self.axes))
        # For each axis of what the primitives select, its place in the user's result or updates.
        spanned = [axis for axis in kept if axis not in partial]
        self.order = other_axes(rank, window_axes) + [window_axes[kept.index(axis)] for axis in partial + spanned]

    def inside(self) -> Array:
        """For each of `places`, whether its window fits without being moved."""
        tests = [and_(ge(start, 0), le(start, last)) for start, last in self._bounded]
        return broadcast_to(functools.reduce(and_, tests) if tests else as_array(True), self.places)

    def addressed(self, x: Array) -> tuple[Array, list[Array], list[int]]:
        """The primitives need an index, so if there is none, `x` gets a leading axis for one."""
        if self.axes:
            return x, self.indices, self.axes
        return reshape(x, (1, *x.shape)), [full(self.places, 0, dtypes.int32)], [0]


def _distinct(axes: Ints, rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def _default_fill(x: Array) -> Any:
    kind = dtypes.kind(x.dtype)
    return float("nan") if kind in "fc" else dtypes.lowest(x.dtype) if kind == "i" else dtypes.highest(x.dtype)


@places_result
def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Ints,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Any = None,
    fill_value: Any = None,
    out_sharding: Any = None,
) -> Array:
    """A window of `slice_sizes` at each start. One that does not fit is moved in, or filled if `mode` is "fill"."""
    x = as_array(operand)
    windows = _Windows(x.shape, indexing.as_position(start_indices), dimension_numbers, sizes_of(slice_sizes))
    result = indexing.gather(*windows.addressed(x))
    if mode is not None and GatherScatterMode.from_any(mode) is GatherScatterMode.FILL_OR_DROP:
        fill = convert_element_type(_default_fill(x) if fill_value is None else fill_value, x.dtype)
        inside = broadcast(windows.inside(), result.shape, range(len(windows.places)))
        result = select(inside, result, convert(fill, x.dtype, x.type.weak))
    return transpose(result, inverse(windows.order))


def _scatter(combine: str, operand: Any, starts: Any, updates: Any, numbers: Any, unique: bool, mode: Any) -> Array:
    (x, updates), starts = matched(operand, updates), indexing.as_position(starts)
    kept = other_axes(x.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    own = numbers.update_window_dims
    require(
        updates.ndim == starts.ndim - 1 + len(kept) and _distinct(own, updates.ndim),
        f"{numbers} does not describe updates {updates.type} of {x.type} at starts {starts.type}.",
    )
    sizes = {axis: updates.shape[place] for axis, place in zip(kept, own)}
    if not x.size:
        return x
    windows = _Windows(x.shape, starts, numbers, tuple(sizes.get(axis, 1) for axis in range(x.ndim)))
    target, indices, axes = windows.addressed(x)
    if GatherScatterMode.from_any(mode) is not GatherScatterMode.CLIP:
        indices = [select(windows.inside(), indices[0], -1), *indices[1:]]
    if x.dtype == dtypes.bool_:
        combine = {"add": "max", "mul": "min"}.get(combine, combine)
    return reshape(indexing.scatter(target, transpose(updates, windows.order), indices, axes, combine, unique), x.shape)


def _scatter_function(name: str, combine: str, doc: str, prepare: Any = lambda x: x) -> Callable[..., Array]:
    @places_result
    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        x, updates = matched(operand, updates)
        return _scatter(combine, x, scatter_indices, prepare(updates), dimension_numbers, unique_indices, mode)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f'{doc} A window that does not fit is dropped, or moved in if `mode` is "clip".'
    return function


scatter = _scatter_function("scatter", "set", "`operand` with a window at each start replaced. The last one wins.")
scatter_add = _scatter_function("scatter_add", "add", "`operand` with a window of updates added at each start.")
scatter_sub = _scatter_function("scatter_sub", "add", "`operand` with a window subtracted at each start.", neg)
scatter_mul = _scatter_function("scatter_mul", "mul", "`operand` multiplied by a window of updates at each start.")
scatter_min = _scatter_function("scatter_min", "min", "The least of `operand` and the updates at each place.")
scatter_max = _scatter_function("scatter_max", "max", "The greatest of `operand` and the updates at each place.")


@places_result
def scatter_apply(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    func: Callable[[Array], Array],
    dimension_numbers: ScatterDimensionNumbers,
    *,
    update_shape: Ints = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`operand` with the scalar function `func` applied to each element once for each window that covers it."""
    x, ones = as_array(operand), full(sizes_of(update_shape), 1, dtypes.int32)
    counts = _scatter("add", full(x.shape, 0, dtypes.int32), scatter_indices, ones, dimension_numbers, False, mode)

    def applied(values: Array, counts: Array) -> Array:
        times = reshape(counts, (counts.size,))

        def step(done: Array, flat: Array) -> Array:
            return where(lt(done, times), vmap(func)(flat), flat)

        return reshape(fori_loop(0, reduce(times, "max", [0]), step, reshape(values, times.shape)), values.shape)

    if estimate(ones.size) >= estimate(x.size):
        return applied(x, counts)
    # The windows are fewer than the elements, so only they go through the loop.
    kept = other_axes(x.ndim, dimension_numbers.inserted_window_dims, dimension_numbers.operand_batching_dims)
    sizes = {axis: ones.shape[place] for axis, place in zip(kept, dimension_numbers.update_window_dims)}
    windows = GatherDimensionNumbers(*map(tuple, dimension_numbers)), [sizes.get(axis, 1) for axis in range(x.ndim)]
    updates = applied(gather(x, scatter_indices, *windows), gather(counts, scatter_indices, *windows))
    return _scatter("set", x, scatter_indices, updates, dimension_numbers, False, mode)


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Ints) -> Array:
    """`src` indexed along `axes` by index vectors that wrap round. Their axis comes first in the result."""
    x = as_array(src)
    axes = axes_of(axes, x.ndim)
    sizes = [x.shape[axis] for axis in axes]
    return indexing.gather_existing(
        x, [rem(add(rem(indexing.as_position(i), n), n), n) for i, n in zip(idxs, sizes)], axes
    )
