"""The program between the graph and machine code: loop nests over buffers, and the steps that order them."""

import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.expr import Node
from murni.core.dtypes import DType
from murni.core.source import Source
from murni.core.types import ArrayType
from murni.runtime.distributed.link import Transfer

PRODUCTS = ("mul", "pair_product")  # What a sum can take in with one instruction.


@dataclass(eq=False, repr=False)
class Buffer:
    """A flat run of elements. Without a `slot` or `contents` it lives in the arena."""

    dtype: DType
    size: int
    name: str
    slot: int | None = None  # Its place among the arrays that the caller passes.
    contents: bytes | None = None  # For a small constant.
    origin: tuple[ArrayType, Source | None] | None = None  # For reports: the array that it was made for, and where.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def temporary(self) -> bool:
        return self.slot is None and self.contents is None

    def __repr__(self) -> str:
        return self.name


class Mode(enum.Enum):
    STORE = enum.auto()  # Each point of the nest writes its own element.
    REDUCE = enum.auto()  # The serial axes are combined into one element.
    RUNNING = enum.auto()  # Each point writes the combination so far along the serial axis.
    UPDATE = enum.auto()  # Each point combines into an element that others may also reach.


class Output(NamedTuple):
    buffer: Any
    offset: Node
    value: Node
    mode: Mode = Mode.STORE
    combine: str | None = None  # The elementwise operation that merges two values; None replaces.
    guard: Node | None = None  # For an update: whether it happens.

    def mapped(self, change: Callable[[Node], Node]) -> "Output":
        return self._replace(
            offset=change(self.offset), value=change(self.value), guard=self.guard and change(self.guard)
        )


class Access(NamedTuple):
    buffer: Any
    offset: Node
    writes: bool


class Step:
    """Anything that the program does in sequence."""

    ordered = False  # Nothing moves across it.
    sources: frozenset[Source] = frozenset()  # The user's lines that it does work for.

    @property
    def reads(self) -> set[Buffer]:
        return set().union(*(step.reads for block in self.blocks for step in block))

    @property
    def writes(self) -> set[Buffer]:
        return set().union(*(step.writes for block in self.blocks for step in block))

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

    axes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    serial: frozenset[Node] = frozenset()
    sources: frozenset[Source] = frozenset()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return list(ex.walk(x for out in self.outputs for x in (out.offset, out.value, out.guard) if x))

    @functools.cached_property
    def loads(self) -> list[Node]:
        return [x for x in self.nodes if x.op == "load"]

    @functools.cached_property
    def accesses(self) -> list[Access]:
        stores = [Access(out.buffer, out.offset, True) for out in self.outputs]
        return stores + [Access(x.data, x.args[0], False) for x in self.loads]

    @functools.cached_property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return {x.data for x in self.loads} | {out.buffer for out in self.outputs if out.mode is Mode.UPDATE}

    @functools.cached_property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return {out.buffer for out in self.outputs}

    @functools.cached_property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @functools.cached_property
    def factors(self) -> tuple[Node, ...]:
        """The two operands, if this is a matrix product in the widest sense: a sum over a reused load."""
        (out, *others), parallel = self.outputs, set(self.axes) - self.serial
        if others or out.mode is not Mode.REDUCE or out.combine != "add" or out.value.op not in PRODUCTS:
            return ()
        is_product = all(x.op == "load" for x in out.value.args) and any(parallel - x.axes for x in out.value.args)
        return out.value.args if is_product else ()

    def mapped(self, change: Callable[[Node], Node]) -> "Nest":
        return replace(self, outputs=tuple(out.mapped(change) for out in self.outputs))

    def renamed(self, name: Callable[[Buffer], Any]) -> "Nest":
        if all(name(access.buffer) is access.buffer for access in self.accesses):
            return self
        change = ex.substituter({}, lambda buffer, args: ex.load(name(buffer), *args))
        return replace(
            self, outputs=tuple(out.mapped(change)._replace(buffer=name(out.buffer)) for out in self.outputs)
        )

    def reindexed(self, axes: Sequence[Node], serial: Sequence[Node], old: Mapping[Node, Node]) -> "Nest":
        """The same work over new axes, given each `old` axis in terms of them."""
        outputs = tuple(out.mapped(change) for change in [ex.substituter(old)] for out in self.outputs)
        real = tuple(axis for axis in axes if axis.op == "axis")
        return Nest(real, outputs, frozenset(serial).intersection(real), self.sources)


@dataclass(eq=False)
class Copy(Step):
    """A whole buffer into another. Planning removes most, by making the two one."""

    source: Buffer
    target: Buffer
    sources: frozenset[Source] = frozenset()

    reads = property(lambda self: {self.source})  # type: ignore[assignment]
    writes = property(lambda self: {self.target})  # type: ignore[assignment]

    def renamed(self, name: Callable[[Buffer], Buffer]) -> "Copy":
        return Copy(name(self.source), name(self.target), self.sources)

    def as_nest(self) -> Nest:
        position = ex.axis("i0", self.source.size)
        output = Output(self.target, position, ex.load(self.source, position))
        return Nest(tuple(position.axes), (output,), sources=self.sources)


@dataclass(eq=False)
class Routine(Step):
    """Work that is no loop nest: a sort, a call of Python, or an end of an exchange. Its buffers are row-major."""

    name: str
    inputs: list[Buffer]
    results: list[Buffer]
    types: list[ArrayType]  # Of the inputs and then the results.
    number: int = (
        0  # For a call of Python or an exchange, its site; for a sorting network, how many elements are no padding.
    )
    ordered: bool = False
    sources: frozenset[Source] = field(default=frozenset(), kw_only=True)

    reads = property(lambda self: set(self.inputs))  # type: ignore[assignment]
    writes = property(lambda self: set(self.results))  # type: ignore[assignment]

    def renamed(self, name: Callable[[Buffer], Buffer]) -> "Routine":
        return replace(self, inputs=[*map(name, self.inputs)], results=[*map(name, self.results)])


class Fence(Step):
    """What a `barrier` leaves: it keeps recomputation from moving up beside the first computation."""

    ordered = True


@dataclass(eq=False)
class Control(Step):
    """A step that holds blocks of steps."""

    bodies: list[list[Step]]
    selector: Buffer | None
    sources: frozenset[Source] = field(default=frozenset(), kw_only=True)

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return self.bodies

    @functools.cached_property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return super().reads | ({self.selector} if self.selector else set())

    @functools.cached_property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return super().writes

    @functools.cached_property
    def ordered(self) -> bool:  # type: ignore[override]
        return any(isinstance(step, Routine | Control) and step.ordered for block in self.bodies for step in block)

    @property
    def held(self) -> list[Buffer]:
        """The buffers that this step uses itself, apart from its blocks."""
        return [self.selector] if self.selector else []

    def transformed(self, change: Callable[[list[Step]], list[Step]]) -> "Control":
        return replace(self, bodies=[change(block) for block in self.bodies])

    def renamed(self, name: Callable[[Buffer], Buffer]) -> "Control":
        bodies = [[step.renamed(name) for step in block] for block in self.bodies]
        return replace(self, bodies=bodies, selector=self.selector and name(self.selector))


class Branch(Control):
    """Runs the block whose number `selector` holds."""


@dataclass(eq=False)
class Loop(Control):
    """With a `counter`, runs its one block that often. Otherwise it has two: the first sets the boolean `selector`,
    which says whether to run the second and go round again.
    """

    carries: list[Buffer]
    counter: Node | None = None
    swaps: list[tuple[Buffer, Buffer]] = field(default_factory=list)  # (carry, next value): they trade places.

    @functools.cached_property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return super().writes | {carry for carry, _ in self.swaps}

    @functools.cached_property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return super().reads | {new for _, new in self.swaps}

    def renamed(self, name: Callable[[Buffer], Buffer]) -> Control:
        return replace(super().renamed(name), carries=[*map(name, self.carries)])  # type: ignore[call-arg]

    @property
    def held(self) -> list[Buffer]:
        return super().held + [buffer for pair in self.swaps for buffer in pair]

    @property
    def trips(self) -> int:
        """How often the body runs, or a guess."""
        return self.counter.extent if self.counter else 100


@dataclass(eq=False)
class Kernel(Step):
    """Nests that run tile by tile: each of `tasks` runs all of them on its own rows, on any thread."""

    nests: list[Nest]
    task: Node
    last: list[Nest] | None = None  # For the last task, if it has fewer rows.
    scratch: list[Buffer] = field(default_factory=list)  # Buffers that hold one tile, private to a thread.
    cycles: float = 0

    @property
    def all_nests(self) -> list[Nest]:
        """The last task may read a buffer that no other does, such as the end of a concatenation."""
        return self.nests + (self.last or [])

    @functools.cached_property
    def sources(self) -> frozenset[Source]:  # type: ignore[override]
        return frozenset().union(*(nest.sources for nest in self.nests))

    @functools.cached_property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return set().union(*(nest.reads for nest in self.all_nests)).difference(self.scratch)

    @functools.cached_property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return set().union(*(nest.writes for nest in self.all_nests)).difference(self.scratch)


def all_steps(block: Sequence[Step]) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in step.blocks:
            yield from all_steps(inner)


def everywhere(change: Callable[[list[Step]], list[Step]], block: list[Step]) -> list[Step]:
    """Apply `change` to every block, inner ones first."""
    inward = functools.partial(everywhere, change)
    return change([step.transformed(inward) if isinstance(step, Control) else step for step in block])


@dataclass
class Program:
    steps: list[Step]
    outputs: list[Buffer]
    slots: int  # How many arrays the caller passes: inputs, constants and outputs.
    inputs: list[Buffer] = field(default_factory=list)
    buffers: int = 0
    transfers: list[Transfer] = field(default_factory=list)  # If any, the caller passes their link after the outputs.

    def new_buffer(self, dtype: DType, size: int) -> Buffer:
        self.buffers += 1
        return Buffer(dtype, size, f"t{self.buffers}")
