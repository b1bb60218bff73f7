"""The normal form of a nest's axes: split where a reshape cuts one, merged where every access allows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Affine, Axis, Division, Index, Node, affine

A = TypeVar("A", bound=Index)


def numbered(extents: Sequence[int]) -> list[Index]:
    """Axes with these extents, named by their position among those that are longer than one."""
    axes, count = [], 0
    for extent in extents:
        axes.append(ex.axis(f"i{count}", extent))
        count += extent > 1
    return axes


def flat_index(indices: Sequence[Index], extents: Sequence[int]) -> Index:
    return affine(zip(indices, row_major(extents)))


def row_major(extents: Sequence[int]) -> list[int]:
    return [math.prod(extents[position + 1 :]) for position in range(len(extents))]


def unflattened(flat: Index, extents: Sequence[int]) -> list[Index]:
    """The inverse of `flat_index`. The first index is left unreduced, as it is in range wherever `flat` is."""
    indices = []
    for extent in extents[:0:-1]:
        indices.append(flat % extent)
        flat = flat // extent
    return [flat, *indices[::-1]] if extents else []


def regrouped(nest: Nest, pieces: Sequence[tuple[Axis, Sequence[int]]]) -> Nest:
    """`nest` with its axes in the order of `pieces`, each split into the given extents."""
    fresh, old, serial = numbered([extent for _, extents in pieces for extent in extents]), {}, []
    axes = list(fresh)
    for axis, extents in pieces:
        own, fresh = fresh[: len(extents)], fresh[len(extents) :]
        old[axis] = flat_index(own, extents)
        if axis in nest.serial:
            serial += own
    return nest if all(new is axis for axis, new in old.items()) else nest.reindexed(axes, serial, old)


def reordered(nest: Nest, order: Sequence[Axis]) -> Nest:
    if tuple(order) == nest.axes and all(axis.name == f"i{number}" for number, axis in enumerate(order)):
        return nest
    return regrouped(nest, [(axis, [axis.extent]) for axis in order])


def split_at_divisions(nest: Nest) -> Nest:
    """Split each axis that is divided by a factor of its extent, which makes those indices affine."""
    while cuts := dict(_cuts(nest)):
        nest = regrouped(nest, [(a, [a.extent // cuts[a], cuts[a]] if a in cuts else [a.extent]) for a in nest.axes])
    return nest


def _cuts(nest: Nest) -> list[tuple[Index, int]]:
    return [
        (axis, inner)
        for x in nest.nodes
        if isinstance(x, Division)
        for axis, scale in x.dividend.terms
        if axis in nest.axes and x.divisor % scale == 0 and not (nest.span and axis in nest.serial)
        for inner in [x.divisor // abs(scale)]
        if 1 < inner < axis.extent and axis.extent % inner == 0
    ]


def coalesced(nest: Nest) -> Nest:
    """Merge neighbouring axes that every index walks as one."""
    if len(nest.axes) < 2:
        return reordered(nest, nest.axes)
    gaps = {gap: gap for out in nest.outputs for gap in out.gaps}
    nodes = nest.nodes
    if gaps:
        bare = (x for out in nest.outputs for x in out._replace(limits=(), terms=()).roots)
        nodes = [*ex.walk([*bare, *(nest.span or ()), *(atom for gap in gaps for atom, _ in gap.terms)])]
    sums: set[Index] = {x for x in nodes if type(x) is Affine}
    sums |= {arg for x in nodes if type(x) is not Affine for arg in x.args if type(arg) is Axis}
    scales = [dict(x.terms) for x in (*sums, *(out.offset for out in nest.outputs))]
    runs = [[nest.axes[0]]]
    for outer, axis in zip(nest.axes, nest.axes[1:]):
        alike = (outer in nest.serial) == (axis in nest.serial)
        # A limit on rows is one on their elements too.
        finer = {
            old: x * axis.extent + axis if outer in x.axes and axis not in x.axes else x for old, x in gaps.items()
        }
        walks = [*scales, *(dict(x.terms) for x in finer.values())]
        if alike and all(own.get(outer, 0) == own.get(axis, 0) * axis.extent for own in walks):
            runs[-1].append(axis)
            gaps = finer
        else:
            runs.append([axis])
    if len(runs) == len(nest.axes):
        return reordered(nest, nest.axes)
    if gaps:
        outputs = (
            o._replace(limits=(*map(gaps.__getitem__, o.limits),), terms=(*map(gaps.__getitem__, o.terms),))
            for o in nest.outputs
        )
        nest = replace(nest, outputs=tuple(outputs))
    merged = numbered([math.prod(axis.extent for axis in run) for run in runs])
    old = {axis: new if axis is run[-1] else ex.index(0) for run, new in zip(runs, merged) for axis in run}
    return nest.reindexed(merged, [new for run, new in zip(runs, merged) if run[0] in nest.serial], old)


def normalised(nest: Nest) -> Nest:
    return coalesced(split_at_divisions(nest))


def typical_stride(offset: Index, axis: Index) -> int:
    """The size of a step along `axis`. Where that varies, a guess from the largest scale that it is under."""
    exact = ex.stride(offset, axis)
    return abs(exact) if exact is not None else max(abs(scale) for atom, scale in offset.terms if axis in atom.axes)


def by_stride(axes: Sequence[A], offset: Index) -> list[A]:
    """`axes`, with those that `offset` walks put in its order, outermost first. The others stay in place."""
    walked = iter(sorted((a for a in axes if a in offset.axes), key=lambda axis: -typical_stride(offset, axis)))
    return [next(walked) if axis in offset.axes else axis for axis in axes]


def footprint(x: Node, axes: Sequence[Index]) -> int:
    """At how many points of `axes` the value of `x` can differ."""
    return math.prod([axis.high + 1 for axis in axes if axis in x.axes])
