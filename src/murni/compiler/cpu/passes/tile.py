"""Kernels: nests that depend on each other only row by row run together, a tile of rows at a time.

A value that stays inside a kernel shrinks to one tile and never leaves the cache. That is how softmax, a product's
epilogue and attention fuse. Tiles are also the unit of parallel work. They depend on shapes alone, and so does the
order of every sum, whatever the number of threads.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import (
    by_stride,
    footprint,
    normalised,
    numbered,
    row_major,
    typical_stride,
    unflattened,
)
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.nest import (
    Access,
    Buffer,
    Control,
    Kernel,
    Mode,
    Nest,
    Output,
    Program,
    Step,
    all_steps,
    everywhere,
)
from murni.compiler.cpu.schedule.choices import full_width
from murni.compiler.cpu.target import Target

_TASK_CYCLES = 12_000  # Less work than this does not repay waking a thread.
_ENOUGH_TASKS = 16  # Fusion may not leave a kernel with fewer tasks than this, unless its parts had fewer.
_MAX_PARTIALS = 1 << 20  # Elements of partial sums that one reduction may keep.
_SMALL_RESULT = 256 << 10  # A product is split along its sum only if its result has at most this many bytes.
_SHARED_CACHES = 8  # About how much larger than a core's own cache is the part of the shared one that it can count on.
_STREAMED_BYTES = 2048
_FETCHED_BYTES = 128  # Cache lines are fetched in pairs, so cores that write to one pair take it from each other.
_WINDOW, _MAX_MEMBERS, _MAX_MOVED = 24, 48, 6


class _Member(NamedTuple):
    nest: Nest
    axes: tuple[Node, ...]  # Flattened, these count its rows. They are all independent or all summed.
    least: int  # The fewest rows that make an efficient tile,
    multiple: int  # and what their number should be a multiple of.
    cycles: float
    row_bytes: float

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def inner_sizes(self) -> list[int]:
        """How many rows one step along each axis but the last spans."""
        return row_major([axis.extent for axis in self.axes])[:-1]

    def cuts_cleanly(self, height: int) -> bool:
        """Whether tiles of this many rows are boxes, whose indices need no division inside them."""
        return all(height % size == 0 or size % height == 0 for size in self.inner_sizes)


def form_kernels(program: Program, target: Target) -> None:
    users: Counter[Buffer] = Counter()
    for step in all_steps(program.steps):
        if isinstance(step, Control):
            users.update(step.held)
        else:
            users.update(step.reads | step.writes)
    program.steps = everywhere(_Tiler(program, target, users).block, program.steps)


def _cycles(nest: Nest, target: Target) -> float:
    width = min(full_width(nest, target), max((axis.extent for axis in nest.axes), default=1))
    instructions = 1 if nest.factors else sum(map(cost_model.of_node, nest.nodes)) + len(nest.accesses)
    moved = sum(footprint(access.offset, nest.axes) * access.buffer.dtype.itemsize for access in nest.accesses)
    # A product's weights usually come from afar. Other small operands are in this core's cache, and best left there.
    rate = target.vector_bytes if moved <= target.l2_bytes and not nest.factors else cost_model.BYTES_PER_CYCLE
    return max(nest.points / width * instructions / cost_model.ISSUE, moved / rate)


def _remoteness(size: int, target: Target) -> int:
    """What reading an array again costs: nothing from this core's cache, and twice as much from beyond the shared."""
    return (2 * size > target.l2_bytes) + (size > _SHARED_CACHES * target.l2_bytes)


def _local_rows(access: Access, axes: Sequence[Node]) -> int:
    """Into how many equal runs of its buffer `axes` cut an access, such that each row touches its own run only."""
    rows, rest, size = 1, access.offset, access.buffer.size
    for axis in axes:
        scale = dict(ex.terms(rest)).get(axis, 0)
        rest -= axis * scale
        if scale * axis.extent != size or rest.low < 0 or rest.high >= scale:
            break
        rows, size = rows * axis.extent, scale
    return rows


@functools.lru_cache(maxsize=256)
def _divisors(count: int) -> list[int]:
    return sorted({d for n in range(1, min(math.isqrt(count), 1 << 16) + 1) if count % n == 0 for d in (n, count // n)})


class _Group(Step):
    def __init__(self, members: list[_Member], rows: int, target: Target) -> None:
        self.members, self.rows = members, rows
        self._reads: set[Buffer] = set().union(*(member.nest.reads for member in members))
        self._writes: set[Buffer] = set().union(*(member.nest.writes for member in members))
        self.cycles = sum(member.cycles for member in members)
        self.tile = self._choose_tile(target)
        self.tasks = -(-rows // self.tile)

    reads = property(lambda self: self._reads)  # type: ignore[assignment]
    writes = property(lambda self: self._writes)  # type: ignore[assignment]

    def _choose_tile(self, target: Target) -> int:
        rows, members = self.rows, self.members
        by_work = 1 << int(max(1, min(self.cycles // _TASK_CYCLES, _ENOUGH_TASKS))).bit_length() - 1
        by_cache = max(member.row_bytes * member.rows for member in members) / (target.l2_bytes / 4)
        least = max(-(-member.least // (member.rows // rows)) for member in members)
        multiple = max(member.multiple // math.gcd(member.multiple, member.rows // rows) for member in members)
        ideal = max(least, math.ceil(rows / max(by_work, by_cache * (by_work > 1))))
        if 2 * least > rows or ideal >= rows:
            return rows
        close = [d for d in _divisors(rows) if max(least, ideal / 3) <= d <= min(3.2 * ideal, rows / 2)]
        if even := [d for d in close if d % multiple == 0 and all(m.cuts_cleanly(d * m.rows // rows) for m in members)]:
            return min(even, key=lambda d: abs(math.log(d / ideal)) + 0.3 * (rows // d % 2))
        for member in members:  # A ragged tile is made of whole inner axes, so that vectors never straddle two rows.
            scale = member.rows // rows
            whole = max(
                (n for n in member.inner_sizes if n <= 2 * ideal * scale), default=min(member.inner_sizes, default=1)
            )
            multiple = math.lcm(multiple, whole // math.gcd(whole, scale))
        return min(rows, -(-ideal // multiple) * multiple)


class _Tiler:
    def __init__(self, program: Program, target: Target, users: Counter[Buffer]) -> None:
        self.program, self.target, self.users = program, target, users

    def block(self, steps: list[Step]) -> list[Step]:
        placed: list[Step] = []
        for step in steps:
            if not isinstance(step, Nest):
                placed.append(step)
            elif not self.join_upward(placed, alone := self.alone(step)):
                placed.append(alone)
        return [new for step in placed for new in (self.kernels(step) if isinstance(step, _Group) else [step])]

    def member(self, nest: Nest, candidates: Sequence[Node]) -> _Member:
        """`nest` with rows along as many of `candidates` as are of one kind."""
        summed = bool(candidates) and candidates[0] in nest.serial
        count = next((i for i, axis in enumerate(candidates) if (axis in nest.serial) != summed), len(candidates))
        results = sum(out.buffer.nbytes for out in nest.outputs if out.mode is Mode.REDUCE)
        if summed and (not results or (nest.factors and results > _SMALL_RESULT)):
            count = 0
        axes = tuple(candidates[:count])
        rows, least, multiple = math.prod(axis.extent for axis in axes), 1, 1
        for position, axis in enumerate(axes):  # A tile keeps whole vectors along any axis that is contiguous.
            large = (a for a in nest.accesses if a.writes or 8 * footprint(a.offset, nest.axes) > nest.points)
            if multiple == 1 and any(axis in a.offset.axes and typical_stride(a.offset, axis) == 1 for a in large):
                width = min(full_width(nest, self.target), axis.extent)
                vectors = 4 if nest.factors or axis.extent >= 64 * width else 1
                if nest.outputs[0].mode is Mode.UPDATE:
                    vectors = max(vectors, _FETCHED_BYTES // self.target.vector_bytes)
                multiple = width * math.prod(inner.extent for inner in axes[position + 1 :])
                least = multiple * min(vectors, axis.extent // width)
        own = [a for a in nest.accesses if axes and axes[0] in a.offset.axes]
        touched = sum(min(a.buffer.size, footprint(a.offset, nest.axes)) * a.buffer.dtype.itemsize for a in own)
        if axes and summed:
            repaying = 8 * results // 4 * rows // nest.points  # Rows whose work outweighs that of their partial sums.
            if nest.factors:
                cached = max(self.target.l2_bytes // 4, 4 * results) * rows // max(touched, 1)
                repaying = max(32, min(rows // _ENOUGH_TASKS, cached, 256))
            least = max(least, repaying, rows * results // 4 // _MAX_PARTIALS)
        elif axes and nest.factors:
            least = max(least, self.product_rows(nest, axes))
        return _Member(nest, axes, least, multiple, _cycles(nest, self.target), touched / rows)

    def product_rows(self, nest: Nest, axes: tuple[Node, ...]) -> int:
        """A tile must be tall enough to repay streaming the operand that all its rows share."""
        need = 1
        for x in nest.factors:
            own = [axis for axis in axes if axis not in x.axes]
            if own:
                shared = footprint(x, nest.axes) // footprint(x, axes[: axes.index(own[0])]) * x.dtype.itemsize
                wanted = 64 if 2 * shared > self.target.l2_bytes else 8
                # Axes within a row that the shared operand also ignores already repay it.
                reuse = math.prod(a.extent for a in nest.axes if a not in x.axes and a not in axes)
                within = math.prod(a.extent for a in axes[axes.index(own[-1]) + 1 :])
                need = max(need, -(-min(wanted, math.prod(a.extent for a in own) * reuse) // reuse) * within)
        return need

    def alone(self, nest: Nest) -> _Group:
        """The rows that suit a nest by itself: they give enough tasks, and then move the least data."""
        if _cycles(nest, self.target) < _TASK_CYCLES:
            return _Group([member := self.member(nest, nest.axes)], member.rows, self.target)
        parallel, serial = [a for a in nest.axes if a not in nest.serial], [a for a in nest.axes if a in nest.serial]
        choices = [list(nest.axes), parallel, serial, *([a for a in parallel if a in x.axes] for x in nest.factors)]
        members = [self.member(nest, axes) for axes in dict.fromkeys(map(tuple, choices))]
        groups = [_Group([member], member.rows, self.target) for member in members]
        return min(groups, key=lambda group: (-min(group.tasks, _ENOUGH_TASKS // 2), self.traffic(group)))

    def traffic(self, group: _Group) -> float:
        """The bytes that a product's tasks move again and again, because each needs all of them."""
        nest, axes = group.members[0][:2]
        if not nest.factors or not axes:
            return 0
        total = 0.0
        for access in nest.accesses:
            itemsize = access.buffer.dtype.itemsize
            size = min(access.buffer.size, footprint(access.offset, nest.axes)) * itemsize
            if axes[0] not in access.offset.axes:
                total += size * group.tasks * (3 if access.writes else _remoteness(size, self.target))
            elif typical_stride(access.offset, axes[0]) == 1 and group.tile * itemsize < _STREAMED_BYTES:
                total += size  # Short runs from distant rows defeat the prefetcher.
        return total

    def join_upward(self, steps: list[Step], alone: _Group) -> bool:
        """Join the nearest group that it depends on and fits. What it needs from in between moves ahead of that."""
        needed: list[Step] = []
        for position in range(len(steps) - 1, max(len(steps) - _WINDOW, 0) - 1, -1):
            step = steps[position]
            if not any(map(step.conflicts, needed)):
                # A neighbour that only reads the same data is worth joining too.
                related = step.conflicts(alone) or (position == len(steps) - 1 and step.reads & alone.reads)
                if related and isinstance(step, _Group) and (joined := self.joined(step, alone)):
                    steps[position:] = [*needed[::-1], joined, *(s for s in steps[position + 1 :] if s not in needed)]
                    return True
                if not step.conflicts(alone):
                    continue
            if not isinstance(step, _Group) or len(needed) >= _MAX_MOVED:
                break
            needed.append(step)
        return False

    def joined(self, group: _Group, alone: _Group) -> _Group | None:
        nest = alone.members[0].nest
        shared = (group.writes & (nest.reads | nest.writes)) | (nest.writes & group.reads)
        shared = shared or {max((a.buffer for a in nest.accesses if a.buffer in group.reads), key=lambda b: b.nbytes)}
        accesses = [access for access in nest.accesses if access.buffer in shared]
        link = max(accesses, key=lambda access: access.buffer.nbytes).offset
        member = self.member(nest, by_stride([axis for axis in nest.axes if axis in link.axes], link))
        members, rows = [*group.members, member], math.gcd(group.rows, member.rows)
        for other in members:
            for access in other.nest.accesses:
                if access.buffer in shared:
                    rows = math.gcd(rows, _local_rows(access, other.axes))
        if rows == 1 or len(members) > _MAX_MEMBERS:
            return None
        own_rows = alone.members[0].axes
        minor = nest.factors or 8 * max(a.buffer.nbytes for a in accesses) < max(a.buffer.nbytes for a in nest.accesses)
        if minor and alone.tasks > 1 and member.axes[0] is not own_rows[0] and own_rows[0] not in link.axes:
            return None  # A nest does not turn from its rows to its columns just to follow one operand.
        result = _Group(members, rows, self.target)
        needed = min(_ENOUGH_TASKS, max(group.tasks, alone.tasks))
        return result if result.tasks >= needed else None

    def kernels(self, group: _Group) -> list[Step]:
        if group.tasks == 1:
            return [Kernel([member.nest], ex.index(0), cycles=member.cycles) for member in group.members]
        inside = Counter(buffer for member in group.members for buffer in member.nest.reads | member.nest.writes)
        tiles, partials, finishing = {}, {}, []
        for member in group.members:
            for out in member.nest.outputs:
                buffer = out.buffer
                if out.mode is Mode.REDUCE and member.axes[0] in member.nest.serial:
                    partials[buffer] = self.program.new_buffer(buffer.dtype, buffer.size * group.tasks)
                    finishing += self.kernels(self.alone(_combination(partials[buffer], out, member.nest)))
                elif buffer.temporary and inside[buffer] == self.users[buffer] > 1 and buffer not in tiles:
                    tiles[buffer] = self.program.new_buffer(buffer.dtype, buffer.size // group.rows * group.tile)

        def tile_nests(task: Node, height: int) -> list[Nest]:
            return [_one_tile(member, group, task, height, tiles, partials) for member in group.members]

        whole, rest = divmod(group.rows, group.tile)
        nests, last = (
            tile_nests(ex.axis("task", whole), group.tile),
            tile_nests(ex.index(whole), rest) if rest else None,
        )
        return [Kernel(nests, ex.axis("task", group.tasks), last, list(tiles.values()), group.cycles), *finishing]


def _combination(partials: Buffer, out: Output, nest: Nest) -> Nest:
    task, place = numbered([partials.size // out.buffer.size, out.buffer.size])
    total = out._replace(offset=place, value=ex.load(partials, task * out.buffer.size + place))
    return Nest((task, *place.axes), (total,), frozenset([task]), nest.sources)


def _one_tile(
    member: _Member, group: _Group, task: Node, height: int, tiles: dict[Buffer, Buffer], partials: dict[Buffer, Buffer]
) -> Nest:
    nest, scale = member.nest, member.rows // group.rows
    row = ex.axis("row", height * scale)
    old = dict(zip(member.axes, unflattened(task * (group.tile * scale) + row, [axis.extent for axis in member.axes])))
    position = nest.axes.index(member.axes[0])
    axes = [
        row if axis is member.axes[0] else axis for axis in nest.axes if axis not in old or axis is nest.axes[position]
    ]
    nest = nest.reindexed(axes, [*nest.serial, *[row] * (member.axes[0] in nest.serial)], old)

    def moved(buffer: Buffer, offset: Node) -> tuple[Buffer, Node]:
        if buffer in partials:
            return partials[buffer], offset + task * buffer.size
        return (tiles[buffer], offset - task * tiles[buffer].size) if buffer in tiles else (buffer, offset)

    change = ex.substituter({}, lambda buffer, args: ex.load(*moved(buffer, args[0]), *args[1:]))
    places = [moved(out.buffer, out.offset) for out in nest.outputs]
    outputs = [
        out._replace(buffer=buffer, offset=offset).mapped(change) for out, (buffer, offset) in zip(nest.outputs, places)
    ]
    return normalised(Nest(nest.axes, tuple(outputs), nest.serial, nest.sources))
