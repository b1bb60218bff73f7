"""The order in memory of a new buffer's axes.

A buffer takes the layout of the largest array that its nest reads, so layouts spread through the graph. A loop over a
field, which has a few components at each of many points, stores each component apart, so vectors follow the points.
"""

import math
from collections.abc import Callable, Collection, Sequence

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, footprint, numbered, row_major
from murni.compiler.cpu.ir.expr import Node
from murni.core.graph import Graph
from murni.core.types import ArrayType, Shape

_SHORT_AXIS = 4
_MOST_COMPONENTS, _FEWEST_POINTS, _FILLS_VECTORS = 31, 32, 8


def reading_order(axes: Sequence[Node], value: Node) -> list[Node]:
    """`axes` in the memory order of the load that covers most of them, if that is affine."""
    loads = [x for x in ex.walk([value]) if x.op == "load"]
    offset = max(loads, key=lambda x: footprint(x.args[0], axes)).args[0] if loads else None
    long = [axis for axis in axes if axis.extent > _SHORT_AXIS]
    if long and (offset is None or not all(ex.stride(offset, axis) for axis in axes if axis.op == "axis")):
        # No operand dictates a layout, so short axes go outside the last long one, which vectors can then follow.
        axes = [*(axis for axis in axes if axis is not long[-1]), long[-1]]
    if offset is None or any(ex.stride(offset, axis) is None for axis in axes):
        return list(axes)
    return by_stride(axes, offset)


def runs_across_rows(shape: Shape, element: Callable[[Sequence[Node]], Node]) -> bool:
    """Whether an array is read from one that is contiguous along its first axis, so that no row is."""
    index = numbered(shape)
    value = element(index)
    is_worthwhile = shape[0] >= _FILLS_VECTORS and math.prod(shape[1:]) >= _FILLS_VECTORS
    if not is_worthwhile or value.op != "load" or footprint(value, index) < math.prod(shape):
        return False
    return ex.stride(value.args[0], index[0]) in (1, -1)


def fields(body: Graph, carries: Sequence[ArrayType]) -> set[Shape]:
    """The shapes of the points of those carries whose components `body` picks out, mixes or sums."""
    found = set()
    for shape in {type.shape for type in carries if type.ndim > 1}:
        points = shape[:-1]
        if not (1 < shape[-1] <= _MOST_COMPONENTS and shape[-1] % _FILLS_VECTORS and points[-1] >= _FEWEST_POINTS):
            continue
        users = (op for op in body.ops if any(atom.type.shape == shape for atom in op.inputs))
        made = {var.type.shape for op in users if not op.primitive.multiple for var in op.outputs} - {shape}
        # A wide array over the same points would keep its own layout, and each step would transpose.
        mixes_with_wide = any(own[:-1] == points and own[-1] > _MOST_COMPONENTS for own in made)
        if any(points in (own, own[:-1]) for own in made) and not mixes_with_wide:
            found.add(points)
    return found


def field_strides(shape: Shape, points: Collection[Shape]) -> list[int] | None:
    """If `shape` is that of a field: its strides, with the components outside the last axis of the points."""
    if shape[:-1] not in points or shape[-1] > _MOST_COMPONENTS:
        return None
    *outer, component, point = row_major([*shape[:-2], shape[-1], shape[-2]])
    return [*outer, point, component]
