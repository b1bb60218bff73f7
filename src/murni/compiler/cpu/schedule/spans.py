"""How far a loop need run, given a nest's run-time limits. Each is a gap, which is negative at the points that count.

for i < 256, with the gap i - n, in steps of 16
->  the steps below n // 16 have only such points, and those from (n + 15) // 16 on have none
"""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.loop import lane_of
from murni.compiler.cpu.ir.nodes import Axis, Index
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.core import dtypes

Copies = Mapping[Axis, Sequence[Index]]


def at_corner(gap: Index, axes: Collection[Axis], copies: Copies, last: bool) -> Index | None:
    """The least value of `gap` over the `copies` and all of the other `axes`, or with `last` the greatest."""
    corner = {}
    for axis in gap.axes.intersection(axes):
        assert isinstance(axis, Axis)
        values = copies.get(axis, ())
        is_single = len(values) == 1 and not values[0].vector
        if not is_single and ((ex.stride(gap, axis) or 0) <= 0 or (last and not values)):
            return None
        value = values[-last] if values else ex.index(0)
        corner[axis] = value - lane_of(value) + lane_of(value).high * last if value.vector else value
    return ex.substituter(corner)(gap)


def steps_within(gap: Index | None, counter: Index) -> Index | None:
    """For how many of the first steps of `counter` the gap is negative."""
    if gap is None or (stride := ex.stride(gap, counter) if type(counter) is Axis else 0) is None or stride < 0:
        return None
    if not stride:
        return ex.clamp(gap * -1, 0, 1) * counter.extent
    return ex.clamp((counter * stride - gap + (stride - 1)) // stride, 0, counter.extent)


def fewest(counts: Sequence[Index]) -> Index:
    values = (ex.as_value(count, dtypes.int64) for count in counts)
    return ex.as_index(reduce(lambda x, y: ex.apply(Opcode.MIN, x, y), values))
