"""Layout assignment: which axis of each array is innermost in memory, and so which one vectors run along.

An array inherits the layout of the largest array that it is computed from. That wastes vectors where the last axis is
short, or is one that operations pick from, mix or sum. So each longer axis is followed through the whole graph, loops
included, and goes innermost in all the narrow arrays that have it, if that costs much less with the conversions at
its borders counted. It may be an axis of a grid, or a batch:

    loop: f: [400, 100, 9] = f / sum(f, axis=2)    ->  f is stored as [400, 9, 100]
    loop: x: [4096, 3] = cross(x, x[:, ::-1])      ->  x is stored as [3, 4096]
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import by_stride, footprint, numbered, row_major
from murni.compiler.cpu.ir.nodes import Axis, Index, Load, Value
from murni.compiler.cpu.lower.dimensions import Site, sites
from murni.compiler.cpu.target import Target
from murni.core.graph import Graph, Var, all_ops
from murni.core.types import ArrayType, Shape

Innermost = dict[Var, int]
Dimension = tuple[Var, int]


def strides_with_innermost(shape: Shape, axis: int) -> list[int]:
    *outer, inner = row_major([*shape[:axis], *shape[axis + 1 :], shape[axis]])
    return [*outer[:axis], inner, *outer[axis:]]


def reading_order(axes: Sequence[Index], value: Value) -> list[Index]:
    """`axes` in the memory order of the load that covers most of them, if that is affine."""
    offset = max((x.offset for x in ex.loads_in(value)), key=lambda x: footprint(x, axes), default=None)
    long = [axis for axis in axes if axis.extent > cost_model.SHORT_AXIS]
    if long and (offset is None or not all(ex.stride(offset, axis) for axis in axes if type(axis) is Axis)):
        # No operand dictates a layout, so short axes go outside the last long one, which vectors can then follow.
        axes = [*(axis for axis in axes if axis is not long[-1]), long[-1]]
    if offset is None or any(ex.stride(offset, axis) is None for axis in axes):
        return list(axes)
    return by_stride(axes, offset)


def runs_across_rows(shape: Shape, element: Callable[[Sequence[Index]], Value]) -> bool:
    """Whether an array is read from one that is contiguous along its first axis, so that no row is."""
    index = numbered(shape)
    value = element(index)
    is_worthwhile = min(shape[0], math.prod(shape[1:])) >= cost_model.CONTIGUOUS_RUN
    if not is_worthwhile or type(value) is not Load or footprint(value, index) < math.prod(shape):
        return False
    return ex.stride(value.offset, index[0]) in (1, -1)


def _last_axis(type: ArrayType, longer_than: int = 1) -> int:
    return max((axis for axis, size in enumerate(type.shape) if size > longer_than), default=-1)


def _may_be_narrow(type: ArrayType) -> bool:
    sizes = [size for size in type.shape if size > 1]
    return type.size >= cost_model.LAYOUT_ELEMENTS and len(sizes) > 1 and min(sizes) <= cost_model.NARROW_AXIS


class _Move(NamedTuple):
    gain: float
    layouts: Innermost


class _Assignment:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.lanes = target.vector_bytes // 4
        self.innermost: Innermost = {}
        self.users: dict[Var, list[Site]] = defaultdict(list)  # Of the arrays whose layout is in question.
        self.costs: dict[Hashable, float] = {}
        for site in sites(graph):
            self.inherit(site)
            for var, _ in site.arrays:
                if var in self.users:
                    self.users[var].append(site)

    def inherit(self, site: Site) -> None:
        """Give the result of `site` the layout that lowering would give it."""
        *operands, (result, labels) = site.arrays
        if result in self.innermost or not site.defines or not _may_be_narrow(result.type):
            return
        axis = _last_axis(result.type)
        if operands and site.inherits:
            largest, own = max(operands, key=lambda array: array[0].type.size)
            label = own[self.layout(largest)] if largest.type.size > 1 else None
            if largest.type.size < result.type.size:
                axis = max(_last_axis(result.type, cost_model.SHORT_AXIS), 0)
            elif label is not None and label in labels:
                axis = labels.index(label)
        self.innermost[result] = axis
        if (
            result.type.shape[axis] <= cost_model.NARROW_AXIS
            or result.type.shape[_last_axis(result.type)] <= cost_model.NARROW_AXIS
        ):
            self.users[result] = []

    def layout(self, var: Var) -> int:
        return self.innermost[var] if var in self.innermost else _last_axis(var.type)

    def cost(self, site: Site) -> float:
        """Cycles in a call, with vectors along whichever axis is best."""
        inner = [labels[self.layout(var)] if labels else None for var, labels in site.arrays]
        if (key := (id(site), *inner)) in self.costs:
            return self.costs[key]

        def along(label: Hashable, extent: int) -> float:
            vectors = site.points / extent * -(-extent // self.lanes)
            total = vectors * site.instructions / cost_model.ISSUE
            for (var, labels), own in zip(site.arrays, inner):
                if own != label and label in labels:
                    total += min(var.type.size, site.points) * cost_model.GATHER_CYCLES
            if label in site.summed:
                total += site.arrays[-1][0].type.size * cost_model.HORIZONTAL_CYCLES
            return total + site.points * cost_model.GATHER_CYCLES * (label in site.scattered)

        self.costs[key] = site.runs * min([along(*axis) for axis in site.extents.items() if axis[1] > 1], default=0)
        return self.costs[key]

    def total(self, variables: Iterable[Var]) -> float:
        return sum(map(self.cost, self.sites(variables)))

    def least(self, variables: Iterable[Var]) -> float:
        """The cost with full vectors and no gather."""
        work = (site.runs * site.points * site.instructions for site in self.sites(variables))
        return sum(work) / self.lanes / cost_model.ISSUE

    def sites(self, variables: Iterable[Var]) -> Iterable[Site]:
        return {id(site): site for var in variables for site in self.users[var]}.values()

    def dimensions(self) -> Iterator[Innermost]:
        """Each set of long axes that operations tie together."""
        seen: set[Dimension] = set()
        for var in self.users:
            for axis in reversed(range(var.type.ndim)):
                found, pending = Innermost(), [(var, axis)]
                while pending:
                    member, own = dimension = pending.pop()
                    if dimension not in seen and member.type.shape[own] >= cost_model.CONTIGUOUS_RUN:
                        seen.add(dimension)
                        found[member] = max(own, found.get(member, 0))
                        pending += self.tied(member, own)
                if any(self.innermost[member] != own for member, own in found.items()):
                    yield found

    def tied(self, var: Var, axis: int) -> Iterator[Dimension]:
        for site in self.users[var]:
            label = next(labels[axis] for member, labels in site.arrays if member is var)
            for other, labels in site.arrays:
                if label is not None and label in labels and other in self.users:
                    yield other, labels.index(label)

    def move(self, layouts: Innermost) -> _Move:
        """What `layouts` would gain. An array that is better left as it is, such as a table to gather from, stays."""
        old, before = {var: self.innermost[var] for var in layouts}, self.total(layouts)
        if self.least(layouts) >= cost_model.LAYOUT_GAIN * before:
            return _Move(0, {})
        self.innermost |= layouts
        is_promising = self.total(layouts) < before
        for var in (var for var in layouts if is_promising and old[var] != layouts[var]):
            changed, self.innermost[var] = self.total([var]), old[var]
            if changed <= self.total([var]):
                self.innermost[var] = layouts[var]
        after, kept = self.total(layouts), {var: axis for var, axis in layouts.items() if self.innermost[var] == axis}
        self.innermost |= old
        return _Move(before - after if after <= cost_model.LAYOUT_GAIN * before else 0, kept)

    def chosen(self) -> Innermost:
        result = Innermost()
        moves = [move for move in map(self.move, self.dimensions()) if move.gain > 0]
        for move in sorted(moves, key=lambda move: -move.gain):
            gain, layouts = self.move(move.layouts) if result else move  # Earlier moves may have taken its gain.
            if gain > 0:
                self.innermost |= layouts
                result |= layouts
        return result


def assign_layouts(graph: Graph, target: Target) -> Innermost:
    """The innermost axis of each array that is not to inherit its layout."""
    types = {var.type for op in all_ops(graph) for var in op.outputs}
    return _Assignment(graph, target).chosen() if any(map(_may_be_narrow, types)) else {}
