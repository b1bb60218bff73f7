"""The loop IR: counted loops over statements on explicit vectors, and the nodes that only it has."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nodes import Axis, Index, Lane, Node, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.core import dtypes
from murni.core.dtypes import DType


class Register(Value):
    """A variable. An expression that depends on one is computed afresh in each statement."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType, lane: Lane | None) -> None:
        self.name: Final = name
        super().__init__((lane,) if lane else (), dtype)

    def _depends_on(self, inherited: frozenset[Node]) -> frozenset[Node]:
        return inherited | {self}

    def spelt(self, args: Sequence[str]) -> str:
        return self.name


def memory() -> Register:
    """Stands for all that a nest has stored so far."""
    return Register("memory", dtypes.bool_, None)


class Reload(Value):
    """A load that sees earlier stores of the same nest."""

    __slots__ = ("buffer", "offset")

    def __init__(self, buffer: Buffer, offset: Index) -> None:
        self.buffer: Final = buffer
        self.offset: Final = offset
        super().__init__((offset,), buffer.dtype)

    def _depends_on(self, inherited: frozenset[Node]) -> frozenset[Node]:
        return inherited | {memory()}

    def spelt(self, args: Sequence[str]) -> str:
        return f"{self.buffer}[{args[0]}]"


class Horizontal(Value):
    """The lanes of a vector, combined."""

    __slots__ = ("op", "operand")

    def __init__(self, op: Opcode, operand: Value) -> None:
        self.op: Final = op
        self.operand: Final = operand
        super().__init__((operand,), operand.dtype)

    def _is_vector(self, inherited: bool) -> bool:
        return False

    def spelt(self, args: Sequence[str]) -> str:
        return f"horizontal_{self.op}({args[0]})"


class Shuffle(Value):
    """Lanes picked from two vectors."""

    __slots__ = ("pattern",)

    def __init__(self, first: Value, second: Value, pattern: tuple[int, ...]) -> None:
        self.pattern: Final = pattern
        super().__init__((first, second), first.dtype)

    def spelt(self, args: Sequence[str]) -> str:
        return f"shuffle({', '.join(args)}, {self.pattern})"


class Across(Value):
    """A vector from a transposed block, whose lanes run along `lane` and no longer along the rows it came from."""

    __slots__ = ("lane", "operand")

    def __init__(self, operand: Value, lane: Lane) -> None:
        self.operand: Final = operand
        self.lane: Final = lane
        super().__init__((operand, lane), operand.dtype)

    def _depends_on(self, inherited: frozenset[Node]) -> frozenset[Node]:
        return frozenset(x for x in inherited if type(x) is not Lane or x is self.lane)

    def spelt(self, args: Sequence[str]) -> str:
        return f"across({args[0]})"


class Active(Value):
    """Whether a lane is in use."""

    __slots__ = ("lane",)

    def __init__(self, lane: Lane) -> None:
        self.lane: Final = lane
        super().__init__((lane,), dtypes.bool_)

    def spelt(self, args: Sequence[str]) -> str:
        return f"(lane < {self.lane.extent})"


class UnlessRare(Value):
    """`usual`, except in the lanes that are `rare`: those ask the C library for `op` of `operands`, behind a branch."""

    __slots__ = ("op",)

    def __init__(self, op: Opcode, rare: Value, usual: Value, operands: tuple[Value, ...]) -> None:
        self.op: Final = op
        super().__init__((rare, usual, *operands), usual.dtype)

    def spelt(self, args: Sequence[str]) -> str:
        return f"({self.op}({', '.join(args[2:])}) if {args[0]} else {args[1]})"


class For(NamedTuple):
    counter: Axis
    body: list["Statement"]
    span: tuple[Index, Index] | None = None  # Its start and stop, if they are known only at run time.


class Assign(NamedTuple):
    register: Register
    value: Value


class Write(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Value


class Store(NamedTuple):
    """Computes every value, and then writes them in order."""

    writes: list[Write]


class Prefetch(NamedTuple):
    buffer: Buffer
    offset: Index  # It may be out of range.
    level: int = 1  # Of the cache.


Statement = For | Assign | Store | Prefetch


def lane_of(x: Node) -> Lane:
    return next(axis for axis in x.axes if type(axis) is Lane)


def assigned(statements: Sequence[Statement]) -> Iterator[Register]:
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement.register
        elif isinstance(statement, For):
            yield from assigned(statement.body)


def executed(statements: Sequence[Statement]) -> int:
    """At most how many statements run, when these do."""
    return sum(s.counter.extent * executed(s.body) if isinstance(s, For) else 1 for s in statements)
