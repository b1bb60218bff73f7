"""What a nest asks for early, because the hardware cannot foresee it.

for i in order: table[index[i]] add= u[i]   ->   prefetch table[index[i + 16]], and then the same
"""

import itertools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import footprint
from murni.compiler.cpu.ir.nest import Access, Nest
from murni.compiler.cpu.ir.nodes import Axis, Load
from murni.compiler.cpu.schedule.register_tile import held_operand
from murni.compiler.cpu.target import Target


class Panels(NamedTuple):
    """A product that sweeps one panel of `load` for every tile of `rows`, and then takes the next `along` an axis.

    The first sweep would wait for memory, so the next panel is asked for meanwhile, `pace` elements at each step.
    """

    load: Load
    along: Axis
    rows: list[Axis]
    width: int
    pace: int


def distant_operands(nest: Nest, vector: Axis | None) -> list[Load]:
    """The broadcast operands of a product that each step of its sum takes from a distant row."""
    inner = nest.serial_axes[-1]
    if inner is vector or inner.extent < cost_model.PREFETCHED_TERMS:
        return []
    scalars = (x for x in nest.factors if vector not in x.axes)
    return [x for x in scalars if abs(ex.stride(x.offset, inner) or 0) * x.dtype.itemsize >= cost_model.PREFETCH_BYTES]


def looked_up_rows(nest: Nest, vector: Axis | None, target: Target) -> list[Access]:
    """Where a scatter goes, and where its values come from."""
    inner = nest.serial_axes[-1]
    if vector is None or vector in nest.serial or inner.extent < cost_model.PREFETCHED_TERMS:
        return []
    large = [a for a in nest.accesses if 2 * a.buffer.nbytes > target.l2_bytes and ex.stride(a.offset, vector) == 1]
    return [a for a in large if any(inner in x.axes for x in ex.loads_in(a.offset))]


def later_steps(nest: Nest, vector: Axis, target: Target) -> list[tuple[Access, Axis]]:
    """Short runs of a large array, each far from that of the last step of an enclosing loop, and that loop."""
    found = []
    for access in nest.accesses:
        strides = {counter: abs(ex.stride(access.offset, counter) or 0) for counter in nest.counters}
        if strides and access.buffer.nbytes > target.l2_bytes and ex.stride(access.offset, vector) == 1:
            counter, run = max(strides, key=strides.__getitem__), footprint(access.offset, nest.axes)
            is_short = run * access.buffer.dtype.itemsize <= cost_model.STREAM_BYTES
            if is_short and strides[counter] >= cost_model.GAP_SHARE * run:
                found.append((access, counter))
    return found


def streams(nest: Nest, vector: Axis | None, lanes: int, unroll: Mapping[Axis, int]) -> list[tuple[Load, int]]:
    """Cold weights that a sum walks without gaps, and how far ahead lies what its next register tile reads."""
    found = []
    for x in nest.loads:
        strides = {axis: ex.stride(x.offset, axis) or 0 for axis in nest.axes if axis in x.axes}
        span = 1 + sum(stride * axis.high for axis, stride in strides.items())
        if x.buffer.is_cold and vector and strides.get(vector) == 1 and span == footprint(x, nest.axes):
            tile = max(
                stride * unroll.get(axis, 1) * (lanes if axis is vector else 1) for axis, stride in strides.items()
            )
            found.append((x, max(tile, cost_model.STREAM_AHEAD_BYTES // x.dtype.itemsize)))
    return found


def panels(
    nest: Nest, order: list[Axis], vector: Axis, lanes: int, unroll: Mapping[Axis, int], target: Target
) -> Panels | None:
    x, width = held_operand(nest, vector), lanes * unroll.get(vector, 1)
    steps = {axis: -(-axis.extent // (width if axis is vector else unroll.get(axis, 1))) for axis in order}
    moving = [axis for axis in order if axis in x.axes and steps[axis] > 1]
    strides = sorted((ex.stride(x.offset, axis) or 0, axis.extent) for axis in nest.serial_axes)
    dense = itertools.accumulate([width, *(n for _, n in strides[:-1])], operator.mul)
    if [stride for stride, _ in strides] != [*dense] or 2 * x.buffer.nbytes <= target.l2_bytes:
        return None
    rows = [axis for axis in order[order.index(moving[-1]) + 1 if moving else 0 :] if steps[axis] > 1]
    # A task that has one panel asks for the next task's, which the same thread usually runs.
    moving = moving or sorted(
        (a for a in nest.counters if ex.stride(x.offset, a)), key=lambda a: -abs(ex.stride(x.offset, a) or 0)
    )
    sweeps = math.prod(steps[axis] for axis in rows)
    return (
        Panels(x, moving[-1], rows, width, -(-width // sweeps))
        if moving and sweeps >= cost_model.PANEL_SWEEPS
        else None
    )
