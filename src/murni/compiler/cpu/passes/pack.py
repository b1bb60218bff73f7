"""Packing: an operand that is read many times in an awkward order is first copied into the order of its reads.

The copy is an ordinary nest, so it reads through any index map, fuses with its neighbours, and leaves a loop that
does not change the operand.
"""

import math
from dataclasses import dataclass, field, replace

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import flat_index, footprint, normalised, split_at_divisions, typical_stride
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.nest import Buffer, Control, Loop, Nest, Output, Program, Step
from murni.compiler.cpu.schedule.choices import choose_vector, full_width, lane_stride, lanes_for
from murni.compiler.cpu.target import Target

_REUSE_TO_GATHER = 4  # Reads of each element that repay making it contiguous.
_REUSE_TO_COMPACT = 48  # Reads that repay packing what is contiguous already, but in distant rows.
_REUSE_TO_TRANSPOSE = 256
_CROWDING_BYTES, _APART_BYTES = 2048, 128
_VAST = 8  # Times a core's cache.
_SPREAD_BYTES = 32 << 10


@dataclass
class _Scope:
    """A block that is being rebuilt, and the copies that are valid at its end."""

    owner: Control | None
    steps: list[Step] = field(default_factory=list)
    copies: dict[tuple[Node, Node], tuple[Buffer, set[Buffer]]] = field(default_factory=dict)


def pack_operands(program: Program, target: Target) -> None:
    program.steps = _Packer(program, target).block(program.steps, None)


class _Packer:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.scopes: list[_Scope] = []

    def block(self, steps: list[Step], owner: Control | None) -> list[Step]:
        self.scopes.append(scope := _Scope(owner))
        for step in steps:
            if isinstance(step, Control):
                step = replace(step, bodies=[self.block(body, step) for body in step.bodies])
            elif isinstance(step, Nest):
                *earlier, step = self.in_whole_panels(step)
                scope.steps += [self.nest(part) for part in earlier]
                step = self.nest(step)
            scope.steps.append(step)
            # Copies are shared within loops only: elsewhere, keeping one costs more memory than making it again.
            scope.copies = {
                k: copy
                for k, copy in scope.copies.items()
                if not isinstance(step, Nest) and copy[1].isdisjoint(step.writes)
            }
        return self.scopes.pop().steps

    def home(self, x: Node) -> tuple[int, int]:
        """The outermost scope in which `x` is what it is here, and how many times this place runs for once there."""
        reads, depth, home, trips = _buffers(x), len(self.scopes) - 1, len(self.scopes) - 1, 1
        while (
            (owner := self.scopes[depth].owner)
            and reads.isdisjoint(owner.writes)
            and getattr(owner, "counter", None) not in x.axes
        ):
            depth -= 1
            if isinstance(owner, Loop):
                home, trips = depth, trips * owner.trips
        return home, trips

    def is_vast(self, nest: Nest, x: Node) -> bool:
        """Whether `x` is the operand of one plain product that no cache holds."""
        is_batched = any(axis not in nest.serial and all(axis in y.axes for y in nest.factors) for axis in nest.axes)
        return not is_batched and footprint(x, nest.axes) * x.dtype.itemsize > _VAST * self.target.l2_bytes

    def in_whole_panels(self, nest: Nest) -> list[Nest]:
        """A product with a vast operand leaves its ragged end to a second nest. Then the first can go panel by panel,
        and pack each one in the cache.
        """
        vast = [x for x in nest.factors if self.is_vast(nest, x)]
        if not vast or nest.outputs[0].buffer.nbytes <= _VAST * self.target.l2_bytes:
            return [nest]
        vector = choose_vector(nest, self.target, lambda _: 1.0)
        if vector is None or vector in nest.serial or vector not in vast[0].axes:
            return [nest]
        rest = vector.extent % self.panel(nest, vast[0], full_width(nest, self.target))
        if not rest or vector.extent < 16 * rest:
            return [nest]

        def part(start: int, extent: int) -> Nest:
            own = ex.axis(vector.data[0], extent)
            axes = [own if axis is vector else axis for axis in nest.axes]
            return nest.reindexed(axes, [*nest.serial], {vector: own + start})

        return [part(vector.extent - rest, rest), part(0, vector.extent - rest)]

    def nest(self, nest: Nest) -> Nest:
        reuse = {x: nest.points // footprint(x, nest.axes) * self.home(x)[1] for x in nest.loads if len(x.args) == 1}
        reuse = {
            x: count for x, count in reuse.items() if count >= _REUSE_TO_GATHER and _buffers(x).isdisjoint(nest.writes)
        }
        for x in nest.factors:  # A matrix that streams from memory comes faster as several rows than as one panel.
            if footprint(x, nest.axes) == nest.points and x.data.nbytes > self.target.l2_bytes:
                reuse.pop(x, None)
        if not any(x.axes.intersection(nest.axes) for x in reuse):
            return nest
        vector = choose_vector(nest, self.target, lambda x: 1 / self.home(x)[1] if x in reuse else math.inf)
        if vector is None:
            return nest
        lanes = lanes_for(vector, full_width(nest, self.target))
        packed = {
            x: self.copy(nest, x, vector, lanes)
            for x in reuse
            if vector in x.axes and self.pays(nest, x, vector, lanes, reuse[x])
        }
        for x in nest.factors:
            if vector not in x.axes and (across := _better_rows(nest, x, reuse.get(x, 0))):
                packed[x] = self.copy(nest, x, across, lanes_for(across, full_width(nest, self.target)))
        return split_at_divisions(nest.mapped(ex.substituter(packed))) if packed else nest

    def panel(self, nest: Nest, x: Node, lanes: int) -> int:
        """The width of the register tile that will read `x`."""
        return lanes * (8 if footprint(x, nest.axes) == nest.points else self.target.registers // 8)

    def pays(self, nest: Nest, x: Node, vector: Node, lanes: int, reuse: int) -> bool:
        if footprint(x, nest.axes) > 4 * x.data.size and not nest.factors:
            return False
        if lane_stride(x.args[0], vector, lanes) != 1:
            return True
        summed = [axis for axis in nest.axes if axis in nest.serial and axis in x.axes]
        if x not in nest.factors or not summed or vector in nest.serial or reuse < _REUSE_TO_COMPACT:
            return False
        apart = typical_stride(x.args[0], summed[-1])
        near = _SPREAD_BYTES if reuse >= _REUSE_TO_TRANSPOSE else self.target.l2_bytes // 4
        return apart > 2 * self.panel(nest, x, lanes) and apart * footprint(x, summed) * x.dtype.itemsize > near

    def copy(self, nest: Nest, x: Node, vector: Node, lanes: int) -> Node:
        """A load of the same value from a copy laid out as [independent axes, panel, serial axes, within the panel]."""
        own = [axis for axis in nest.axes if axis in x.axes and axis is not vector]
        outer, inner = [a for a in own if a not in nest.serial], [a for a in own if a in nest.serial]
        width = -(-vector.extent // lanes) * lanes
        if x in nest.factors and vector not in nest.serial:
            width = min(width, self.panel(nest, x, lanes))
        elif outer and not inner and width * x.dtype.itemsize % _CROWDING_BYTES == 0:
            width += lanes  # Otherwise all its rows would start in a few cache sets.
        extents = [*(a.extent for a in outer), -(-vector.extent // width), *(a.extent for a in inner), width]
        offset = flat_index([*outer, vector // width, *inner, vector % width], extents)
        scope = self.scopes[self.home(x)[0]]
        if (x, offset) not in scope.copies:
            buffer = self.program.new_buffer(x.dtype, math.prod(extents))
            # A vast operand is packed panel by panel, so that each can be used at once.
            by_panel = self.is_vast(nest, x) and vector not in nest.serial and vector.extent % width == 0
            axes = (*outer, vector, *inner) if by_panel else (*outer, *inner, vector)
            scope.steps.append(normalised(Nest(axes, (Output(buffer, offset, x),), sources=nest.sources)))
            scope.copies[x, offset] = buffer, _buffers(x)
        return ex.load(scope.copies[x, offset][0], offset)


def _better_rows(nest: Nest, x: Node, reuse: int) -> Node | None:
    """If each step of a sum takes its scalar `x` from another row: the axis that a copy should have innermost.

    That is the sum's own if `x` is read often enough. Otherwise only rows that share a few cache sets are moved.
    """
    inner = [axis for axis in nest.axes if axis in nest.serial][-1]
    apart = (ex.stride(x.args[0], inner) or 0) * x.dtype.itemsize
    along = next((axis for axis in nest.axes if axis not in nest.serial and ex.stride(x.args[0], axis) == 1), None)
    if along is None or apart < _APART_BYTES or inner.extent < 128 or reuse < _REUSE_TO_COMPACT:
        return None
    if reuse >= _REUSE_TO_TRANSPOSE and footprint(x, nest.axes) <= x.data.size:
        return inner
    return None if apart % _CROWDING_BYTES else along


def _buffers(x: Node) -> set[Buffer]:
    return {inner.data for inner in ex.walk([x]) if inner.op == "load"}
