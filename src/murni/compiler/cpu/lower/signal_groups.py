"""Which of the signals in an array share a vector, one to a lane, and how such groups lie in memory.

x: [3, 40, n], with 16 lanes  ->  3 runs of 40 signals, each in 3 groups, the last of which has 8 lanes of zeros
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import flat_index, footprint, numbered, unflattened
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Output
from murni.compiler.cpu.ir.nodes import Index, Mod, Value
from murni.compiler.cpu.lower.index_maps import Point, Tensor
from murni.core.array import LINE_BYTES


def first_step(offset: Index, axis: Index) -> float:
    """How far `offset` moves with the first step along `axis`. It is infinite if that is no fixed distance, or none."""
    origin = dict.fromkeys(offset.axes, ex.index(0))
    step = ex.substituter(origin | {axis: ex.index(1)})(offset) - ex.substituter(origin)(offset)
    return math.inf if step.args or axis not in offset.axes else abs(step.constant) or math.inf


class Grouping(NamedTuple):
    """The axes `across` are flattened and cut into runs of `width` signals, and each run into groups of `lanes`.

    Runs are numbered in the order of memory: by the axes `outside`, the cut, and the axes `inside`.
    """

    shape: Sequence[int]  # Of the axes that tell signals apart.
    outside: Sequence[int]
    across: Sequence[int]
    inside: Sequence[int]
    width: int
    lanes: int

    def extents(self, axes: Sequence[int]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def run_extents(self) -> list[int]:
        cuts = math.prod(self.extents(self.across)) // self.width
        return [*self.extents(self.outside), cuts, *self.extents(self.inside)]

    @property
    def runs(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def groups_in_run(self) -> int:
        return -(-self.width // self.lanes)

    @property
    def groups(self) -> int:
        return self.runs * self.groups_in_run

    @property
    def is_ragged(self) -> bool:
        return self.width % self.lanes > 0

    def in_run(self, group: Index, lane: Index) -> tuple[Index, Index]:
        """A signal's run, and its place there."""
        return group // self.groups_in_run, group % self.groups_in_run * self.lanes + lane

    def locate(self, index: Point) -> tuple[Index, Index]:
        """The same for the signal at an index of the array."""
        outside, across, inside = ([index[a] for a in axes] for axes in (self.outside, self.across, self.inside))
        flat, is_cut = flat_index(across, self.extents(self.across)), self.run_extents[len(outside)] > 1
        cut, place = (flat // self.width, flat % self.width) if is_cut else (ex.index(0), flat)
        return flat_index([*outside, cut, *inside], self.run_extents), place

    def read(self, parts: Sequence[Tensor], group: Index, position: Index, lane: Index) -> list[Value]:
        run, place = self.in_run(group, lane)
        within_run = ex.axis("place", self.width)  # Indices are simplified for the signals that exist.
        others = unflattened(run, self.run_extents)
        across = unflattened(others.pop(len(self.outside)) * self.width + within_run, self.extents(self.across))
        index = dict(zip([*self.outside, *self.inside, *self.across], others + across, strict=True))
        values = [x.at([*(index.get(a, ex.index(0)) for a in range(len(self.shape))), position]) for x in parts]
        values = [*map(ex.substituter(dict.fromkeys(ex.real_axes([within_run]), place)), values)]
        if not self.is_ragged:
            return values
        exists = ex.within(place, 0, self.width)
        return [ex.select(exists, ex.guarded(x, exists), ex.constant(0, x.dtype)) for x in values]


def choose_grouping(parts: Sequence[Tensor]) -> Grouping:
    """Lanes run along the axis that is innermost in memory, among those that fill them."""
    shape, line = parts[0].type.shape[:-1], LINE_BYTES // parts[0].type.dtype.itemsize
    index = numbered(parts[0].type.shape)
    offsets = (x.offset for part in parts for x in ex.loads_in(part.at(index)))
    offset = max(offsets, key=lambda x: footprint(x, index), default=ex.index(0))
    steps = {axis: first_step(offset, index[axis]) for axis, size in enumerate(shape) if size > 1}
    is_in_rows = first_step(offset, index[-1]) == len(parts)

    def fill(width: int) -> float:
        return width / (width + -width % line)

    def along(last: int) -> Grouping:
        first, count = last, shape[order[last]]
        # A short axis that needs transposing anyway leaves the lanes to a long one, which the next transform can keep.
        may_merge = count >= line or steps[order[last]] <= 2 or max(shape) < cost_model.FFT_RUN_GROUPS * line
        while may_merge and first and fill(count) < cost_model.FFT_MERGED_FILL:
            if not steps[order[first - 1]] == count * steps[order[last]] < math.inf:
                break
            first, count = first - 1, count * shape[order[first - 1]]
        inside, longest, width = order[last + 1 :], cost_model.FFT_RUN_GROUPS * line, count
        earlier = [x.divisor for x in ex.walk([offset]) if type(x) is Mod and x.dividend is index[order[last]]]
        if earlier and earlier[0] % line and count % earlier[0] == 0:  # The runs of the transform before it.
            width = earlier[0]
        elif is_in_rows and count > longest and count % line:
            # Readers of the result can follow it run by run, but not to a ragged group in the middle of a long run.
            widths = (n for n in range(line, longest) if count % n == 0)
            width = max(widths, key=lambda n: min(fill(n), cost_model.FFT_RUN_FILL), default=count)
        elif inside and count % line == 0:
            width = line
        lanes = min(line, 1 << (width - 1).bit_length())
        return Grouping(shape, order[:first], order[first : last + 1], inside, width, lanes)

    order = sorted(steps, key=lambda axis: -steps[axis])
    options = map(along, reversed(range(len(order))))
    return max(
        options, key=lambda x: min(fill(x.width), cost_model.FFT_FILL), default=Grouping(shape, [], [], [], 1, 1)
    )


@dataclass(frozen=True)
class Groups:
    """Signals in memory, as [group, position, part, lane], or if `by_runs` as [run, part, position, place in the run].

    The first keeps a group together. In the second every offset is affine, which suits any reader.
    """

    buffer: Buffer
    grouping: Grouping
    length: int
    parts: int
    by_runs: bool = False

    def in_run(self, run: Index, place: Index, position: Index, part: Index | int) -> Index:
        lanes, groups = self.grouping.lanes, self.grouping.groups_in_run
        if self.by_runs:
            return ((run * self.parts + part) * self.length + position) * groups * lanes + place
        return self.offset(run * groups + place // lanes, position, part, place % lanes)

    def offset(self, group: Index, position: Index, part: Index | int, lane: Index) -> Index:
        if self.by_runs:
            return self.in_run(*self.grouping.in_run(group, lane), position, part)
        return ((group * self.length + position) * self.parts + part) * self.grouping.lanes + lane

    def __call__(self, group: Index, position: Index, lane: Index) -> list[Value]:
        return [ex.load(self.buffer, self.offset(group, position, part, lane)) for part in range(self.parts)]

    def stores(self, group: Index, position: Index, lane: Index, values: Sequence[Value]) -> list[Output]:
        """Each value is a part. In a real signal, two are neighbouring elements."""
        places = [(position * len(values) + n, 0) if self.parts == 1 else (position, n) for n in range(len(values))]
        return [Output(self.buffer, self.offset(group, *place, lane), x) for place, x in zip(places, values)]
