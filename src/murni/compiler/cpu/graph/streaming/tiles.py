"""The values of a sweep on one tile, and a whole sum from its tiles.

The last tile along an axis moves back to end with the array, so all tiles have one shape and read nothing but real
elements. A sum leaves out what an earlier tile has had:

    x: float32[10], in tiles of 4   ->   x[0:4], x[4:8], x[6:10] with the first two masked
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from murni.compiler.cpu.graph.streaming.regions import Dims, Label, Node
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Atom
from murni.core.source import replay
from murni.core.types import Shape
from murni.primitives.arithmetic import add, min_, mul
from murni.primitives.elementwise import and_, convert, le, select
from murni.primitives.indexing import dynamic_slice
from murni.primitives.products import dot_p
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast_p, broadcast_to, inverse, iota, iota_p, reshape, reshape_p, transpose
from murni.primitives.slicing import concatenate, slice_axis

Sizes = Mapping[Label, int]  # Of a tile, along the labels that are cut.
Read = Callable[[Atom], Array]


class Piece(NamedTuple):
    label: Label | None
    size: int


def pieces(dims: Dims, shape: Shape) -> list[Piece]:
    """The axes of a value, with those that join several labels taken apart."""
    return [
        piece
        for labels, size in zip(dims, shape)
        for piece in [Piece(label, label.size) for label in labels] or [Piece(None, size)]
    ]


def tile_shape(node: Node, sizes: Sizes) -> Shape:
    return tuple(
        math.prod(sizes.get(label, label.size) for label in labels) if labels else size
        for labels, size in zip(node.dims, node.type.shape)
    )


def tile_count(label: Label, sizes: Sizes) -> int:
    return -(-label.size // sizes.get(label, label.size))


def kind_of(node: Node) -> str:
    """Of a sum: how its terms combine."""
    assert node.op
    return node.op.params.get("kind", "sum")


def layout(node: Node, outermost: Label | None) -> list[int]:
    return sorted(range(len(node.dims)), key=lambda axis: outermost not in node.dims[axis])


class Tile:
    """`numbers` says which tile it is along each label that is cut. A product has the `outermost` label first."""

    def __init__(
        self,
        read: Read,
        sizes: Sizes,
        numbers: Mapping[Label, Array],
        values: Mapping[Node, Array] = {},
        outermost: Label | None = None,
    ) -> None:
        self.read, self.sizes, self.numbers, self.values, self.outermost = read, sizes, numbers, dict(values), outermost

    def __getitem__(self, node: Node) -> Array:
        if node not in self.values:
            self.values[node] = self.computed(node, [self[x] for x in node.operands]) if node.op else self.sliced(node)
        return self.values[node]

    def size(self, piece: Piece) -> int:
        return self.sizes.get(piece.label, piece.size) if piece.label else piece.size

    def start(self, piece: Piece) -> Array | int:
        return mul(self.numbers[piece.label], self.size(piece)) if piece.label and self.size(piece) < piece.size else 0

    def positions(self, piece: Piece) -> Array:
        own = iota(dtypes.int32, [self.size(piece)], 0)
        return own if isinstance(start := self.start(piece), int) else add(own, min_(start, piece.size - own.size))

    def sliced(self, node: Node) -> Array:
        parts = pieces(node.dims, node.type.shape)
        if all(self.size(piece) == piece.size for piece in parts):
            return self.read(node.atom)
        whole = reshape(self.read(node.atom), [piece.size for piece in parts])
        block = dynamic_slice(whole, [*map(self.start, parts)], [*map(self.size, parts)])
        return reshape(block, tile_shape(node, self.sizes))

    def computed(self, node: Node, operands: list[Array]) -> Array:
        op, shape = node.op, tile_shape(node, self.sizes)
        assert op
        replay.source = op.source
        if op.primitive is iota_p:
            parts, dtype = pieces(node.dims, node.type.shape), node.type.dtype
            digits = [convert(self.positions(piece), dtype) for piece in parts]
            total = digits[0]
            for piece, digit in zip(parts[1:], digits[1:]):
                total = add(reshape(mul(total, piece.size), [*total.shape, 1]), digit)
            return reshape(total, shape)
        if op.primitive in (reshape_p, broadcast_p):
            return op.primitive.bind(*operands, **op.params | {"shape": shape})
        if op.primitive is dot_p and self.outermost in node.labels:
            *sides, result = op.params["labels"]
            order = layout(node, self.outermost)
            product = dot_p.bind(*operands, labels=(*sides, tuple(result[axis] for axis in order)))
            return transpose(product, inverse(order))
        return op.apply(operands)[0]

    def summed(self, node: Node, counts: Array | None) -> Array:
        """What this tile adds to a sum, which is nothing unless it `counts`."""
        operands = [self[x] for x in node.operands]
        if kind_of(node) == "sum":  # Other kinds may meet an element twice.
            operands = [self.without_repeats(x, own, node.labels, counts) for x, own in zip(operands, node.operands)]
        return self.computed(node, operands)

    def without_repeats(self, x: Array, node: Node, kept: Sequence[Label], counts: Array | None) -> Array:
        parts, masks = pieces(node.dims, node.type.shape), [] if counts is None else [counts]
        for axis, piece in enumerate(parts):
            if piece.label not in kept and piece.size % self.size(piece):
                is_new = le(self.start(piece), self.positions(piece))
                masks.append(reshape(is_new, [is_new.size if n == axis else 1 for n in range(len(parts))]))
        if not masks:
            return x
        return reshape(select(functools.reduce(and_, masks), reshape(x, [*map(self.size, parts)]), 0), x.shape)


def assembled(tiles: Array, grid: Sequence[Label], node: Node, sizes: Sizes) -> Array:
    """A whole sum, from `tiles` that has a first axis for each label of `grid`."""
    parts = pieces(node.dims, node.type.shape)
    own = [sizes.get(label, size) if label else size for label, size in parts]
    kept = [label for label in grid if label in node.labels]
    x = reshape(tiles, [*tiles.shape[: len(grid)], *own])
    if summed := [axis for axis, label in enumerate(grid) if label not in kept and x.shape[axis] > 1]:
        x = reduce(x, kind_of(node), summed)
    x = reshape(x, [*(tile_count(label, sizes) for label in kept), *own])
    order: list[int] = []
    for axis, (label, _) in enumerate(parts, len(kept)):
        order += [kept.index(label), axis] if label in kept else [axis]
    x = reshape(transpose(x, order), [-(-piece.size // size) * size for piece, size in zip(parts, own)])
    for axis, (piece, size) in enumerate(zip(parts, own)):
        if rest := piece.size % size:
            end = x.shape[axis]
            x = concatenate([slice_axis(x, axis, 0, end - size), slice_axis(x, axis, end - rest, end)], axis)
    return broadcast_to(reshape(x, node.type.shape), node.type.shape)
