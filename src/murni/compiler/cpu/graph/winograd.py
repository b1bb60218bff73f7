"""Winograd's minimal filtering: a 3 x 3 convolution of many channels takes 36 products for 4 x 4 places, not 144.

    dot(window(window(x, 3), 3), w)   ->   A' dot(B' tiles(x) B, G w G') A,   with a 6 x 6 tile at every fourth place

The gradient of the kernel is the same identity, with the results and the taps in each other's roles. Each term meets
all others of its tile, so rounding errors are relative to the largest there. An infinity or a NaN would reach results
that it has no part in, so a result that is not finite is computed again directly.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.graph.real_lengths import masked_lengths, run_tasks, zero_beyond
from murni.compiler.cpu.graph.tasks import task_number_p
from murni.compiler.rewriting import Made, Rewriter, Rules
from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray, from_numpy
from murni.core.graph import Graph, Op, all_ops
from murni.core.staging import graph_of, stage
from murni.core.types import ArrayType
from murni.primitives.arithmetic import abs_, add, div, mul, rem
from murni.primitives.control import cond_p
from murni.primitives.elementwise import convert, lt
from murni.primitives.indexing import gather
from murni.primitives.products import Labels, dot, dot_p
from murni.primitives.reductions import reduce
from murni.primitives.shapes import iota, reshape, reshape_p, transpose, transpose_p
from murni.primitives.sizes import extent_p, prefix_p
from murni.primitives.slicing import pad, pad_p, slice_, window, window_p

RULES = Rules()

_TAPS = 3
# By the places of a tile. The points 0, 1, 2 of the textbooks lose three times as much to rounding.
_POINTS = {4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 2: (0, 1, -1)}

Name = Hashable


class _Named(NamedTuple):
    array: Array
    names: list[Name]

    def size(self, name: Name) -> int:
        return self.array.shape[self.names.index(name)]


class _Axis(NamedTuple):
    """An axis of the image, which is read at `place + tap`."""

    place: Name
    tap: Name


@functools.cache
def _matrices(places: int) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """By Toom and Cook, for the image, the taps and the places. Each has a row for each point, and one for infinity."""

    def values(count: int) -> NumpyArray:
        return np.vstack([np.vander(_POINTS[places], count, increasing=True), np.eye(count)[-1]])

    return np.linalg.inv(values(places + _TAPS - 1)).T, values(_TAPS), values(places)


def _times(matrix: NumpyArray, x: _Named, old: Name, new: Name, order: Sequence[Name]) -> _Named:
    """`x` with the axis `old` summed against the matrix's columns, and its axes in this `order`."""
    names = [name for name in order if name == new or (name in x.names and name != old)]
    return _Named(
        dot(from_numpy(matrix.astype(np.float32), dtypes.float32), x.array, [new, old], x.names, names), names
    )


def _tiles(x: _Named, axes: Sequence[_Axis], places: int, overlap: int) -> _Named:
    sizes = {axis.place: x.size(axis.place) - overlap for axis in axes}
    array = pad(x.array, 0, [(0, -sizes.get(name, 0) % places, 0) for name in x.names])
    for axis in axes:
        array = window(array, x.names.index(axis.place), places + overlap, places)
    return _Named(array, [*x.names, *(("within", axis) for axis in axes)])


def _transformed(
    matrix: NumpyArray, x: _Named, axes: Sequence[_Axis], olds: Sequence[Name], order: list[Name]
) -> _Named:
    for axis, old in zip(axes, olds):
        x = _times(matrix, x, old, ("point", axis), order)
    return x


def _transformed_kernel(kernel: _Named, axes: Sequence[_Axis], result: list[Name], places: int) -> _Named:
    """Both axes at once, as a product, whose operand is packed in whatever order the kernel is stored."""
    taps, points, matrix = [axis.tap for axis in axes], [("point", axis) for axis in axes], _matrices(places)[1]
    names = [*points, *sorted((name for name in kernel.names if name not in taps), key=result.__contains__)]
    both = from_numpy(np.einsum("ai,bj->abij", matrix, matrix).astype(np.float32), dtypes.float32)
    return _Named(dot(both, kernel.array, [*points, *taps], kernel.names, names), names)


def _winograd(image: _Named, other: _Named, axes: Sequence[_Axis], result: list[Name], places: int) -> Array:
    """`other` is the transformed kernel, or for the kernel's gradient the cotangent."""
    (for_image, for_taps, for_places), for_kernel = _matrices(places), axes[0].place in other.names
    rows = [name for name in image.names if (name in result) != for_kernel]
    inputs = [name for name in image.names if name not in rows]
    outputs = [name for name in other.names if name not in image.names and name in result]
    # Tiles go outermost and channels innermost, so that a tile passes through all steps in the cache.
    inner = [name for axis in axes for name in (("point", axis), ("within", axis), axis.tap)]
    order, within = [*rows, *inner, *inputs, *outputs], [("within", axis) for axis in axes]
    x = _transformed(for_image, _tiles(image, axes, places, _TAPS - 1), axes, within, order)
    y = _transformed(for_places, _tiles(other, axes, places, 0), axes, within, order) if for_kernel else other
    names = [name for name in order if name in x.names + y.names and name not in (rows if for_kernel else inputs)]
    x = _Named(dot(x.array, y.array, x.names, y.names, names), names)
    if for_kernel:
        for axis in axes:
            x = _times(for_taps.T, x, ("point", axis), axis.tap, order)
        return transpose(x.array, [*map(x.names.index, result)])
    names, after = [*rows, *outputs], {axis.place: [name] for axis, name in zip(axes, within)}
    woven = [own for name in names for own in [name, *after.get(name, [])]]
    for axis, name, own in zip(axes, within, (order, woven)):
        x = _times(for_places.T, x, ("point", axis), name, own)
    whole = reshape(x.array, [x.size(name) * (places if name in after else 1) for name in names])
    sizes = [image.size(name) - (_TAPS - 1) if name in after else x.size(name) for name in names]
    return transpose(slice_(whole, [0] * len(names), sizes), [*map(names.index, result)])


def _checked(
    image: _Named, other: _Named, prepared: _Named, axes: Sequence[_Axis], result: list[Name], places: int
) -> Array:
    def directly(_: Array, windows: Array, y: Array) -> list[Array]:
        for axis in axes:
            windows = window(windows, image.names.index(axis.place), _TAPS)
        return [dot(windows, y, [*image.names, *(axis.tap for axis in axes)], other.names, result)]

    operands = [quick := _winograd(image, prepared, axes, result, places), image.array, other.array]
    is_finite, types = reduce(lt(abs_(quick), math.inf), "and", range(quick.ndim)), [x.type for x in operands]
    branches = graph_of(directly, types), graph_of(lambda x, *_: [x], types)
    return cond_p.bind(convert(is_finite, dtypes.int32), *operands, branches=branches)[0]


def _piece(
    x: _Named, across: Name, starts: Mapping[Name, Array], sizes: Mapping[Name, int], ends: Mapping[Name, int]
) -> _Named:
    """A copy of a block of `x`, as if zeros followed it up to these `ends`, with its channels last."""
    padded = pad(x.array, 0, [(0, ends[name] - x.size(name) if name in ends else 0, 0) for name in x.names])
    shape = [sizes[name] for name in starts]
    indices = [add(start, iota(dtypes.int32, shape, n)) for n, start in enumerate(starts.values())]
    names = [*starts, across, *(name for name in x.names if name not in starts and name != across)]
    return _Named(gather(transpose(padded, [*map(x.names.index, names)]), indices, range(len(starts))), names)


class _Convolution(NamedTuple):
    """`rebuild` makes the image from its source, so that a task pads only its own piece."""

    rebuild: Callable[[Array], _Named]
    names: list[Name]  # Of the other operand,
    result: list[Name]  # and of the result.
    axes: Sequence[_Axis]
    places: int
    block: dict[Name, int]  # Of a task: its examples, and its places along the first axis. Empty if it has none.

    def compute(self, source: Array, y: Array, real_blocks: Array | None = None) -> list[Array]:
        """If the examples are padded, only so many blocks of them are computed."""
        image, first, block = self.rebuild(source), self.axes[0].place, self.block
        other, for_kernel = _Named(y, self.names), first in self.names
        prepared = other if for_kernel else _transformed_kernel(other, self.axes, self.result, self.places)
        if not block:
            return [_checked(image, other, prepared, self.axes, self.result, self.places)]
        sizes = {name: image.size(name) - (_TAPS - 1) * (name == first) for name in block}
        counts = {name: -(-sizes[name] // block[name]) for name in block}
        ends = {name: counts[name] * block[name] for name in block}
        order = self.result if for_kernel else [*block, *(name for name in self.result if name not in block)]

        def task(number: Array) -> list[Array]:
            number, starts = task_number_p.bind(number), dict[Name, Array]()
            for name in block:
                after: int = math.prod([*counts.values()][len(starts) + 1 :])
                starts[name] = mul(rem(div(number, after), counts[name]), block[name])
            wider = [own | {first: own[first] + _TAPS - 1} for own in (block, ends)]
            others = [_piece(other, self.axes[1].place, starts, block, ends)] * 2 if for_kernel else [other, prepared]
            piece = _piece(self.rebuild(source), self.axes[1].place, starts, *wider)
            return [_checked(piece, others[0], others[1], self.axes, order, self.places)]

        count = None if real_blocks is None else mul(real_blocks, counts[first])
        body, captured = stage(task, [ArrayType((), dtypes.int32)], captures_placed=False)
        (x,) = run_tasks(body, captured, math.prod(counts.values()), count)
        if for_kernel:
            return [reduce(x if count is None else zero_beyond(x, 0, count), "sum", [0])]
        x, rest = reshape(x, [*counts.values(), *x.shape[1:]]), x.shape[1 + len(block) :]
        x = transpose(
            x, [*(n + half for n in range(len(block)) for half in (0, len(block))), *range(2 * len(block), x.ndim)]
        )
        x = slice_(reshape(x, [*ends.values(), *rest]), [0] * len(order), [*sizes.values(), *rest])
        return [transpose(x, [*map(order.index, self.result)])]


def _windows(rewriter: Rewriter, x: Array, names: Sequence[Name]) -> tuple[Array, list[Name], list[_Axis]] | None:
    """If `x` is windows along two axes, each with 3 taps or 3 places: their source, its names, and those axes."""
    if (made := rewriter.made(x, reshape_p)) is not None:
        x, shape = made.operands[0], x.shape
        if [size for size in x.shape if size > 1] != [*shape]:
            return None
    remaining = iter(names)
    own, axes = [next(remaining) if size > 1 else None for size in x.shape], []
    for _ in range(2):
        if not (made := rewriter.made(x, window_p)) or (made.params["stride"], made.params["dilation"]) != (1, 1):
            return None
        along = made.params["axis"]
        pairs = [(x.shape[-1], own.pop()), (x.shape[along], own[along])]
        (taps, tap), (count, place) = sorted(pairs, key=lambda pair: pair[0])
        if taps != _TAPS or count == _TAPS:
            return None
        x, own[along] = made.operands[0], place
        axes.append(_Axis(place, tap))
    return x, own, axes[::-1]


def _name_after(views: Sequence[Made], axis: int, names: Sequence[Name]) -> Name:
    """The name that an axis has once these views are taken, if it stays whole."""
    for view in views:
        assert view.primitive.factors
        types = [x.type for x in view.operands]
        (before, *_), (after,), _ = view.primitive.factors(*types, **view.params)
        if before[axis] is None or [*before].count(before[axis]) + [*after].count(before[axis]) != 2:
            return None
        axis = after.index(before[axis])
    return names[axis]


@RULES.on(dot_p)
def minimal_filtering(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
    left, right, result = map(list[Name], labels)
    if x.dtype != dtypes.float32 or 1 in x.shape + y.shape or not (found := _windows(rewriter, x, left)):
        return None
    (padded, names, axes), sizes = found, dict(zip(left + right, x.shape + y.shape))
    places, taps = {axis.place for axis in axes}, {axis.tap for axis in axes}
    summed, rest = {*left} - {*result}, [name for name in left if name not in places | taps]
    for_kernel = places <= summed
    is_plain = len(places) == 2 and summed & (places | taps) == (places if for_kernel else taps)
    if not is_plain or not {*left}.isdisjoint({*right} & {*result}):
        return None
    examples = [name for name in rest if (name in summed) == for_kernel]
    plan = cost_model.winograd_plan(
        math.prod(sizes[name] for name in examples),
        [sizes[axis.place] for axis in axes],
        math.prod(sizes[name] for name in rest if name not in examples),
        math.prod(sizes[name] for name in right if name in result),
        for_kernel,
    )
    if plan is None or len(examples) > 1:
        return None
    source, views = padded, list[Made]()
    while (made := rewriter.made(source, pad_p, reshape_p, transpose_p)) and all(
        type(x) is Concrete for x in made.operands[1:]
    ):
        source, views = made.operands[0], [made, *views]

    def rebuild(whole: Array) -> _Named:
        for view in views:
            whole = view.primitive.bind(whole, *view.operands[1:], **view.params)
        own = {name: size for name, size in zip(names, whole.shape) if name is not None}
        return _Named(reshape(whole, [*own.values()]), [*own])

    block = dict.fromkeys(examples, plan.examples) | {axes[0].place: plan.rows} if plan.rows else {}
    operands = [source, y]
    marked = rewriter.made(source, prefix_p)
    unused = dict(zip(marked.params["axes"], marked.operands[1:])) if marked else {}
    if lengths := unused | masked_lengths(rewriter, marked.operands[0] if marked else source):
        (axis, length), *others = lengths.items()
        if others or not block or [_name_after(views, axis, names)] != examples or for_kernel == bool(unused):
            return None  # The direct form stops at a length along any axis.
        blocks, read = div(add(length, plan.examples - 1), plan.examples), length
        if plan.examples > 1:  # What the padding of a block holds must not choose its form.
            source, read = zero_beyond(source, axis, length), extent_p.bind(mul(blocks, plan.examples))
        y = prefix_p.bind(y, read, axes=(right.index(examples[0]),)) if for_kernel else y
        operands = [prefix_p.bind(source, read, axes=(axis,)), y, blocks]
    graph = graph_of(_Convolution(rebuild, right, result, axes, plan.places, block).compute, [x.type for x in operands])

    def record(op: Op, operands: list[Array]) -> Sequence[Array]:
        """The direct convolution in its branch must stay as it is."""
        return rewriter.record(op.primitive, operands, op.params) if op.primitive.multiple else op.apply(operands)

    return graph.run(operands, record)[0]


def use_winograd(graph: Graph) -> Graph:
    windows = (op for op in all_ops(graph) if op.primitive is window_p)
    return RULES(graph) if any(op.output.type.size >= cost_model.WINOGRAD_ELEMENTS for op in windows) else graph
