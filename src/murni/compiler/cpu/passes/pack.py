"""Packing: an operand that is read many times in an awkward order is first copied into the order of its reads.

The copy is an ordinary nest, so it reads through any index map, fuses with its neighbours, and leaves a loop that
does not change the operand. A product of few rows is left until it has tasks, and each packs its own panel.

    for i, j < 128, k in order: y[128*i + j] add= mul(x[K*i + k], w[K*j + k])
    ->
    for k, p < 2, j < 64: packed1[64*K*p + 64*k + j] = w[64*K*p + K*j + k]
    for i, p < 2, j < 64, k in order: y[128*i + 64*p + j] add= mul(x[K*i + k], packed1[64*K*p + 64*k + j])
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.cost_model import full_width
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import (
    flat_index,
    footprint,
    normalised,
    split_at_divisions,
    typical_stride,
)
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest, Output, Step
from murni.compiler.cpu.ir.nodes import Axis, Load, Node, Value
from murni.compiler.cpu.ir.program import Control, Kernel, Loop, Program, Within, all_steps, expanding
from murni.compiler.cpu.passes.decoders import inlined, is_cheap_map, is_read_seldom, sink_decoders
from murni.compiler.cpu.schedule.vectorize import choose_vector, lane_stride, lanes_for
from murni.compiler.cpu.target import Target

PACKED = "packed"  # The names of the copies start with this.


@dataclass
class _Scope:
    """A block that is being rebuilt, and the copies that are valid at its end."""

    owner: Control | None
    steps: list[Step] = field(default_factory=list)
    copies: dict[tuple[Node, ...], tuple[Buffer, set[Buffer]]] = field(default_factory=dict)


def pack_operands(program: Program, target: Target) -> None:
    program.steps = _Packer(program, target).block(program.steps, None)
    sink_decoders(program, target, makes_copies=False)  # Into the packed copies.


def take_decoders(program: Program, users: Mapping[Buffer, int]) -> dict[Buffer, Nest]:
    """Removes the maps of arguments that only make the weight of an unpacked product, such as its conversion."""
    weights = {x.buffer for nest, columns in program.unpacked.items() for x in nest.factors if columns in x.axes}
    written = set[Buffer]().union(*(step.writes for step in program.steps))
    found: dict[Buffer, Nest] = {}
    for step in program.steps:
        if isinstance(step, Nest) and step.writes <= weights and step.reads.isdisjoint(written) and is_cheap_map(step):
            found |= {buffer: step for buffer in step.writes if users[buffer] == 2}
    program.steps = [step for step in program.steps if step not in found.values()]
    return found


def pack_in_tasks(kernel: Kernel, program: Program, target: Target, decoders: Mapping[Buffer, Nest]) -> Kernel:
    body = _Packer(program, target, in_task=True, forced=decoders).block(kernel.body, None)
    body = expanding(lambda step: [inlined(step, decoders) if isinstance(step, Nest) else step], body)
    copies = [buffer for step in all_steps(body) if isinstance(step, Nest) for buffer in step.writes]
    own = [buffer for buffer in copies if buffer not in kernel.writes and buffer not in kernel.scratch]
    return Kernel(kernel.grid, body, kernel.cycles, [*kernel.scratch, *own] if kernel.grid else [])


class _Packer:
    def __init__(
        self, program: Program, target: Target, in_task: bool = False, forced: Collection[Buffer] = ()
    ) -> None:
        self.program, self.target, self.in_task, self.forced = program, target, in_task, forced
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
            and not isinstance(owner, Within)
            and reads.isdisjoint(owner.writes)
            and not (isinstance(owner, Loop) and owner.counter in x.axes)
        ):
            depth -= 1
            if isinstance(owner, Loop):
                home, trips = depth, trips * cost_model.trips(owner)
        return home, trips

    def exceeds_cache(self, nest: Nest, x: Load) -> bool:
        """Whether `x` is the operand of one plain product that no cache holds."""
        is_batched = any(axis not in nest.serial and all(axis in y.axes for y in nest.factors) for axis in nest.axes)
        return (
            not is_batched
            and footprint(x, nest.axes) * x.dtype.itemsize > cost_model.SHARED_CACHE * self.target.l2_bytes
        )

    def in_whole_panels(self, nest: Nest) -> list[Nest]:
        """A product with an uncached operand leaves its ragged end to a second nest. Then the first can go panel by
        panel, and pack each one in the cache.
        """
        uncached = [x for x in nest.factors if self.exceeds_cache(nest, x)]
        if not uncached or nest.outputs[0].buffer.nbytes <= cost_model.SHARED_CACHE * self.target.l2_bytes:
            return [nest]
        vector = choose_vector(nest, self.target, lambda _: 1.0)
        if vector is None or vector in nest.serial or vector not in uncached[0].axes:
            return [nest]
        rest = vector.extent % self.panel(nest, uncached[0], full_width(nest, self.target))
        if not rest or vector.extent < cost_model.RAGGED_SHARE * rest:
            return [nest]
        whole = vector.extent - rest
        return [nest.restricted(vector, ex.index(whole), rest), nest.restricted(vector, ex.index(0), whole)]

    def nest(self, nest: Nest) -> Nest:
        reuse = {x: nest.points // footprint(x, nest.axes) * self.home(x)[1] for x in nest.loads if not x.guard}
        reuse = {
            x: count
            for x, count in reuse.items()
            if count >= cost_model.REUSE_TO_GATHER and _buffers(x).isdisjoint(nest.writes)
        }
        for x in nest.factors:  # A matrix that streams from memory comes faster as several rows than as one panel.
            if footprint(x, nest.axes) == nest.points and x.buffer.nbytes > self.target.l2_bytes:
                reuse.pop(x, None)
        reuse = {x: count for x, count in reuse.items() if not (x.buffer.is_cold and is_read_seldom(nest, x))}
        if not any(x.axes.intersection(nest.axes) for x in reuse):
            return nest
        share = cost_model.OWN_PANEL_COST if self.in_task or self.has_few_rows(nest, reuse) else 1
        vector = choose_vector(nest, self.target, lambda x: share / self.home(x)[1] if x in reuse else math.inf)
        if vector is None:
            return nest
        lanes = lanes_for(vector, full_width(nest, self.target))
        is_deferred = self.is_for_tasks(nest, vector, reuse)
        packed = {
            x: self.copy(nest, x, vector, lanes)
            for x in reuse
            if vector in x.axes and not is_deferred and self.pays(nest, x, vector, lanes, reuse[x])
        }
        for x in () if self.in_task else nest.factors:
            if vector not in x.axes and (across := _contiguous_axis(nest, x, reuse.get(x, 0))):
                packed[x] = self.copy(nest, x, across, lanes_for(across, full_width(nest, self.target)))
        nest = split_at_divisions(nest.mapped(ex.substituter(packed))) if packed else nest
        if is_deferred and vector in nest.axes:
            self.program.unpacked[nest] = vector
        return nest

    def has_few_rows(self, nest: Nest, reuse: Mapping[Load, int]) -> bool:
        fewest, most = cost_model.OWN_PANEL_ROWS
        is_in_loop = any(isinstance(scope.owner, Loop) for scope in self.scopes)
        return not self.in_task and not is_in_loop and any(fewest <= reuse.get(x, 0) <= most for x in nest.factors)

    def is_for_tasks(self, nest: Nest, vector: Axis, reuse: Mapping[Load, int]) -> bool:
        """Whether this is a product of few rows with one large weight, whose columns run along `vector`.

        Every task reads all of its rows, so those must fit the cache or be the smaller operand.
        """
        weights = {x: n for x, n in reuse.items() if [a for a in nest.parallel_axes if a in x.axes] == [vector]}
        large = {x: n for x, n in weights.items() if nest.points // n * x.dtype.itemsize >= cost_model.OWN_PANEL_BYTES}
        room = max([self.target.l2_bytes, *(x.buffer.nbytes for x in large)])
        is_cached = all(x.buffer.nbytes <= room for x in nest.factors if x not in weights)
        return is_cached and vector.extent >= 2 * self.target.vector_bytes and self.has_few_rows(nest, large)

    def panel(self, nest: Nest, x: Load, lanes: int) -> int:
        """The width of the register tile that will read `x`."""
        return lanes * (8 if footprint(x, nest.axes) == nest.points else self.target.registers // 8)

    def pays(self, nest: Nest, x: Load, vector: Axis, lanes: int, reuse: int) -> bool:
        if footprint(x, nest.axes) > cost_model.PACKED_GROWTH * x.buffer.size and not nest.factors:
            return False
        if lane_stride(x.offset, vector, lanes) != 1 or x.buffer in self.forced:
            return True
        summed = [axis for axis in nest.axes if axis in nest.serial and axis in x.axes]
        if x not in nest.factors or not summed or vector in nest.serial:
            return False
        apart = typical_stride(x.offset, summed[-1])
        if self.in_task:
            return apart > self.panel(nest, x, lanes) and reuse >= cost_model.OWN_PANEL_ROWS[0]
        if reuse < cost_model.REUSE_TO_COMPACT:
            return False
        near = (
            self.target.l1_bytes
            if reuse >= cost_model.REUSE_TO_TRANSPOSE
            else self.target.l2_bytes // cost_model.TILE_CACHE_SHARE
        )
        return apart > 2 * self.panel(nest, x, lanes) and apart * footprint(x, summed) * x.dtype.itemsize > near

    def copy(self, nest: Nest, x: Load, vector: Axis, lanes: int) -> Value:
        """A load of the same value from a copy laid out as [independent axes, panel, serial axes, within the panel]."""
        own = [axis for axis in nest.axes if axis in x.axes and axis is not vector]
        outer, inner = [a for a in own if a not in nest.serial], [a for a in own if a in nest.serial]
        width = -(-vector.extent // lanes) * lanes
        if x in nest.factors and vector not in nest.serial:
            width = min(width, self.panel(nest, x, lanes))
        elif outer and not inner and width * x.dtype.itemsize % cost_model.CONFLICT_BYTES == 0:
            width += lanes  # Otherwise all its rows would start in a few cache sets.
        extents = [*(a.extent for a in outer), -(-vector.extent // width), *(a.extent for a in inner), width]
        offset = flat_index([*outer, vector // width, *inner, vector % width], extents)
        scope, out = self.scopes[depth := self.home(x)[0]], nest.outputs[0]
        shared = (gap for gap in (*out.limits, *out.terms) if all(gap in own.gaps for own in nest.outputs))
        limits = tuple(
            gap for gap in shared if gap.axes <= x.axes and self.home(gap)[0] <= depth and not x.buffer.bounds
        )
        if (key := (x, offset, *limits)) not in scope.copies:
            buffer = self.program.new_buffer(x.dtype, math.prod(extents), x.buffer.bounds, PACKED)
            # An uncached operand is packed panel by panel, so that each can be used at once.
            by_panel = self.exceeds_cache(nest, x) and vector not in nest.serial and vector.extent % width == 0
            axes = (*outer, vector, *inner) if by_panel else (*outer, *inner, vector)
            scope.steps.append(
                normalised(Nest(axes, (Output(buffer, offset, x, limits=limits),), sources=nest.sources))
            )
            scope.copies[key] = buffer, _buffers(x).union(*map(_buffers, limits))
        return ex.load(scope.copies[key][0], offset)


def _contiguous_axis(nest: Nest, x: Load, reuse: int) -> Axis | None:
    """The axis to pack innermost so that a product reads its broadcast operand `x` contiguously, or None.

    That is the sum's own if `x` is read often enough. Otherwise only rows that share a few cache sets are moved.
    """
    inner = [axis for axis in nest.axes if axis in nest.serial][-1]
    apart = (ex.stride(x.offset, inner) or 0) * x.dtype.itemsize
    along = next((axis for axis in nest.axes if axis not in nest.serial and ex.stride(x.offset, axis) == 1), None)
    if (
        along is None
        or apart < cost_model.FALSE_SHARING_BYTES
        or inner.extent < cost_model.TRANSPOSED_TERMS
        or reuse < cost_model.REUSE_TO_COMPACT
    ):
        return None
    if reuse >= cost_model.REUSE_TO_TRANSPOSE and footprint(x, nest.axes) <= x.buffer.size:
        return inner
    return None if apart % cost_model.CONFLICT_BYTES else along


def _buffers(x: Node) -> set[Buffer]:
    return {inner.buffer for inner in ex.loads_in(x)}
