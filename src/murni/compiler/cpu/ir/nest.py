"""The loop nest, which is the unit of work between the graph and machine code."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.lazy import lazy
from murni.compiler.cpu.ir.nodes import Apply, Axis, Dot, Index, Load, Node, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.core import dtypes
from murni.core.dtypes import DType
from murni.core.source import Source
from murni.primitives.reductions import identity

Sources = frozenset[Source]
Move = Callable[[Buffer, Index, Value | None], tuple[Buffer, Index]]


class Mode(enum.Enum):
    STORE = enum.auto()  # Each point of the nest writes its own element.
    REDUCE = enum.auto()  # The serial axes are combined into one element.
    RUNNING = enum.auto()  # Each point writes the combination so far along the serial axis.
    UPDATE = enum.auto()  # Each point combines into an element that others may also reach.


class Output(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Value
    mode: Mode = Mode.STORE
    combine: Opcode | None = None  # The operation that merges two values. None replaces.
    guard: Value | None = None  # For an update: whether it happens. Its offset is in range either way.
    carried: Value | None = None  # For a reduction or a running one: what earlier tiles have combined.
    # Run-time limits, each as a gap that is negative at the points that count.
    limits: tuple[Index, ...] = ()  # Other points may be left out, as nothing that matters reads their results.
    terms: tuple[Index, ...] = ()  # For a reduction: other points must be left out.

    @property
    def roots(self) -> list[Node]:
        return [x for x in (self.offset, self.value, self.guard, self.carried, *self.limits, *self.terms) if x]

    @property
    def reads_old(self) -> bool:
        return self.mode is Mode.UPDATE and bool(self.combine or self.guard)

    @property
    def accumulator(self) -> DType:
        """A running sum has no blocks to bound its rounding error, so it gets more digits instead."""
        is_running_sum = self.mode is Mode.RUNNING and self.combine is Opcode.ADD and self.buffer.dtype.kind == "f"
        return dtypes.float64 if is_running_sum else self.buffer.dtype

    @property
    def neutral(self) -> Value:
        kind = {Opcode.ADD: "sum", Opcode.MUL: "prod"}.get(self.combiner, self.combiner.value)
        return ex.constant(identity(kind, self.accumulator), self.accumulator)

    @property
    def combiner(self) -> Opcode:
        assert self.combine is not None
        return self.combine

    def mapped(self, change: ex.Change) -> "Output":
        guard, carried = self.guard and change(self.guard), self.carried and change(self.carried)
        offset, value = change(self.offset), change(self.value)
        gaps = (tuple(map(change, self.limits)), tuple(map(change, self.terms))) if self.limits or self.terms else ()
        return Output(self.buffer, offset, value, self.mode, self.combine, guard, carried, *gaps)

    @property
    def gaps(self) -> frozenset[Index]:
        return frozenset(self.limits + self.terms)


class Access(NamedTuple):
    buffer: Buffer
    offset: Index
    writes: bool
    guard: Value | None = None


def is_product(x: Value) -> bool:
    """Whether a sum can take `x` in with one instruction."""
    return type(x) is Dot or ex.is_a(x, Opcode.MUL)


class Step:
    """Anything that a program does in sequence."""

    sources: Sources = frozenset()  # The user's lines that it does work for.

    @property
    def ordered(self) -> bool:
        """Whether nothing may move across it."""
        return False

    @property
    def reads(self) -> set[Buffer]:
        return set()

    @property
    def writes(self) -> set[Buffer]:
        return set()

    @property
    def blocks(self) -> Sequence[list["Step"]]:
        return ()

    def renamed(self, name: Callable[[Buffer], Buffer]) -> "Step":
        """The same step on other buffers."""
        return self

    def conflicts(self, other: "Step") -> bool:
        """Whether the order of the two matters."""
        if self.ordered or other.ordered:
            return True
        writes, others = self.writes, other.writes
        return not (writes.isdisjoint(other.reads) and writes.isdisjoint(others) and others.isdisjoint(self.reads))


@dataclass(eq=False)
class Nest(Step):
    """Perfectly nested loops. Points that differ along a `serial` axis run in order; all others are independent.

    At each point, all values are computed before any is stored.
    """

    axes: tuple[Axis, ...]
    outputs: tuple[Output, ...]
    serial: frozenset[Axis] = frozenset()
    sources: Sources = frozenset()
    span: tuple[Index, Index] | None = None  # For updates along one serial axis: its start and stop at run time.

    @lazy
    def nodes(self) -> list[Node]:
        return list(ex.walk([*(x for out in self.outputs for x in out.roots), *(self.span or ())]))

    @lazy
    def loads(self) -> list[Load]:
        return [x for x in self.nodes if type(x) is Load]

    @lazy
    def accesses(self) -> list[Access]:
        stores = [Access(out.buffer, out.offset, True) for out in self.outputs]
        return stores + [Access(x.buffer, x.offset, False, x.guard) for x in self.loads]

    @lazy
    def reads(self) -> set[Buffer]:
        return {x.buffer for x in self.loads} | {out.buffer for out in self.outputs if out.reads_old}

    @lazy
    def writes(self) -> set[Buffer]:
        return {out.buffer for out in self.outputs}

    @lazy
    def points(self) -> int:
        return math.prod([axis.high + 1 for axis in self.axes])

    @lazy
    def parallel_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.serial]

    @lazy
    def serial_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis in self.serial]

    @lazy
    def counters(self) -> list[Axis]:
        """The variables of enclosing loops and grids that it depends on."""
        return [x for x in self.nodes if type(x) is Axis and x not in self.axes]

    @lazy
    def factors(self) -> tuple[Load, ...]:
        """The two operands, if this is a matrix product in the widest sense: a sum over a reused load."""
        out, *others = self.outputs
        if others or out.mode is not Mode.REDUCE or out.combine is not Opcode.ADD or not is_product(out.value):
            return ()
        loads = tuple(x for x in out.value.args if type(x) is Load)
        is_reused = any(not x.axes.issuperset(self.parallel_axes) for x in loads)
        return loads if len(loads) == 2 and is_reused else ()

    @lazy
    def decoded(self) -> tuple[Load, Value] | None:
        """The two operands, if this is a product of a reused load with a value that it computes from narrower ones."""
        out, *others = self.outputs
        if others or out.mode is not Mode.REDUCE or out.combine is not Opcode.ADD or not ex.is_a(out.value, Opcode.MUL):
            return None
        x, y = sorted(out.value.args, key=lambda arg: type(arg) is not Load)
        if type(x) is not Load or type(y) is not Apply or y.axes.intersection(self.parallel_axes) <= x.axes:
            return None
        return (
            (x, y)
            if any(own.dtype.kind != "f" or own.dtype.itemsize < y.dtype.itemsize for own in ex.loads_in(y))
            else None
        )

    def mapped(self, change: ex.Change) -> "Nest":
        span = self.span and (change(self.span[0]), change(self.span[1]))
        return Nest(self.axes, tuple(out.mapped(change) for out in self.outputs), self.serial, self.sources, span)

    def moved(self, move: Move, old: Mapping[Axis, Index] = {}) -> "Nest":
        """The same work on other memory. `move` gives the new place for a buffer, an offset and its guard."""
        nest = self.mapped(ex.substituter(old, lambda buffer, at, guard: ex.load(*move(buffer, at, guard), guard)))
        outputs = tuple(Output._make((*move(out.buffer, out.offset, None), *out[2:])) for out in nest.outputs)
        return Nest(nest.axes, outputs, nest.serial, nest.sources, nest.span)

    def renamed(self, name: Callable[[Buffer], Buffer]) -> "Nest":
        if all(name(access.buffer) is access.buffer for access in self.accesses):
            return self
        return self.moved(lambda buffer, offset, _: (name(buffer), offset))

    def reindexed(self, axes: Iterable[Index], serial: Iterable[Index], old: Mapping[Axis, Index]) -> "Nest":
        """The same work over new axes, given each `old` axis in terms of them."""
        nest, real = self.mapped(ex.substituter(old)), ex.real_axes(axes)
        return Nest(real, nest.outputs, frozenset(ex.real_axes(serial)).intersection(real), self.sources, nest.span)

    def restricted(self, axis: Axis, start: Index, length: int) -> "Nest":
        """The part of the work in which `axis` runs from `start`."""
        own = ex.axis(axis.name, length)
        axes = [own if other is axis else other for other in self.axes]
        return self.reindexed(axes, [*self.serial, own] if axis in self.serial else self.serial, {axis: start + own})


def nest_of(axes: Iterable[Index], *outputs: Output, serial: Iterable[Index] = (), sources: Sources) -> Nest:
    """A nest over those of `axes` that have more than one step."""
    return Nest(ex.real_axes(axes), outputs, frozenset(ex.real_axes(serial)), sources)
