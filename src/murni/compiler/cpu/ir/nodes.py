"""The node types of the expression IR. `expr.py` builds and simplifies them.

An `Index` is an integer with no dtype, which never overflows. A `Value` is one element of an array. Nodes are
immutable and interned in a table that belongs to one compilation, so equal expressions are one object.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Final, TypeVar

import numpy as np

from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.target import DotInstruction
from murni.core import dtypes
from murni.core.dtypes import DType

T = TypeVar("T")
Bounds = tuple[int, int]
Table = dict[Any, Any]

RANGES: dict[DType, Bounds] = {
    dtype: (int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))) for dtype in dtypes.KINDS if dtypes.is_integer(dtype)
} | {dtypes.bool_: (0, 1)}

current_table: ContextVar[Table] = ContextVar("the expressions of this compilation")
_NONE: frozenset["Node"] = frozenset()


@contextlib.contextmanager
def interning(table: Table) -> Iterator[None]:
    """Nodes that this thread makes within the block belong to `table`."""
    token = current_table.set(table)
    try:
        yield
    finally:
        current_table.reset(token)


class _Interned(type):
    def __call__(cls: type[T], *fields: Any) -> T:  # type: ignore[misc]
        table, key = current_table.get(), (cls, fields)
        found = table.get(key)
        if found is None:
            found = table[key] = type.__call__(cls, *fields)
        return found


class Node(metaclass=_Interned):
    __slots__ = ("args", "axes", "depth", "high", "low", "number", "vector")

    def __init__(self, args: tuple["Node", ...], bounds: Bounds) -> None:
        axes, depth, vector = _NONE, 0, False
        for arg in args:
            axes = axes if arg.axes <= axes else axes | arg.axes
            depth = depth if depth > arg.depth else arg.depth + 1
            vector = vector or arg.vector
        self.args: Final = args
        self.axes: Final[frozenset[Node]] = self._depends_on(axes)  # Its axes, lanes and registers.
        self.vector: Final[bool] = self._is_vector(vector)
        self.depth: Final[int] = depth
        self.low: Final = bounds[0]  # For an integer: bounds on its value, both included.
        self.high: Final = bounds[1]
        self.number: Final = len(current_table.get())  # Its age, which orders the terms of a sum.

    def _depends_on(self, inherited: frozenset["Node"]) -> frozenset["Node"]:
        return inherited

    def _is_vector(self, inherited: bool) -> bool:
        return inherited

    @property
    def extent(self) -> int:
        return self.high + 1

    def spelt(self, args: Sequence[str]) -> str:
        """As text, given that of its arguments."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.spelt([*map(repr, self.args)])


class Index(Node):
    """Kept as a sum of scaled atoms with known bounds, which proves accesses contiguous, local or in range."""

    __slots__ = ()

    @property
    def terms(self) -> Iterable[tuple["Index", int]]:
        return ((self, 1),)

    constant = 0  # The term without an atom.

    def __add__(self, other: "Index | int") -> "Index":
        return _shifted(self, other) if isinstance(other, int) else affine([(self, 1), (other, 1)])

    def __sub__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return _shifted(self, -other)
        if type(self) is Affine and other in self.atoms and self.scales[self.atoms.index(other)] == 1:
            return self.without(other)
        return affine([(self, 1), (other, -1)])

    def __mul__(self, factor: int) -> "Index":
        if type(self) is Affine or not factor:
            return affine([(self, factor)])
        return _sum((self,), (factor,), 0)

    def without(self, atom: "Index") -> "Index":
        """The sum of the other terms."""
        if type(self) is not Affine:
            return Affine((), (), 0)
        n = self.atoms.index(atom)
        return _sum(self.atoms[:n] + self.atoms[n + 1 :], self.scales[:n] + self.scales[n + 1 :], self.constant)

    def __floordiv__(self, divisor: int) -> "Index":
        return divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divide(self, divisor)[1]


class Axis(Index):
    """A loop variable that runs from 0 up to `extent`.

    Two with the same name and extent are one node, so no loop may lie inside another of its name. A nest's own axes are
    i0, i1, ..., the counters round it have words for names, and those of the loop IR end in an underscore.
    """

    __slots__ = ("name",)

    def __init__(self, name: str, extent: int) -> None:
        self.name: Final = name
        super().__init__((), (0, extent - 1))

    def _depends_on(self, inherited: frozenset[Node]) -> frozenset[Node]:
        return frozenset([self])

    def spelt(self, args: Sequence[str]) -> str:
        return self.name


class Lane(Axis):
    """The position within a vector, of which the first `count` are in use."""

    __slots__ = ()

    def __init__(self, count: int) -> None:
        super().__init__("lane", count)

    def _is_vector(self, inherited: bool) -> bool:
        return True


class Affine(Index):
    __slots__ = ("atoms", "constant", "scales")

    def __init__(self, atoms: tuple[Index, ...], scales: tuple[int, ...], constant: int) -> None:
        self.atoms: Final = atoms
        self.scales: Final = scales
        self.constant = low = high = constant  # type: ignore[misc]
        for atom, scale in zip(atoms, scales):
            low += scale * (atom.low if scale > 0 else atom.high)
            high += scale * (atom.high if scale > 0 else atom.low)
        super().__init__(atoms, (low, high))

    @property
    def terms(self) -> Iterable[tuple[Index, int]]:
        return zip(self.atoms, self.scales)

    def spelt(self, args: Sequence[str]) -> str:
        parts = [arg if scale == 1 else f"{scale}*{arg}" for arg, scale in zip(args, self.scales)]
        if not parts:
            return str(self.constant)
        return f"({' + '.join([*parts, str(self.constant)] if self.constant else parts)})"


class Division(Index):
    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Index, divisor: int, bounds: Bounds) -> None:
        self.dividend: Final = dividend
        self.divisor: Final = divisor
        super().__init__((dividend,), bounds)


class FloorDiv(Division):
    __slots__ = ()

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(dividend, divisor, (dividend.low // divisor, dividend.high // divisor))

    def spelt(self, args: Sequence[str]) -> str:
        return f"({args[0]} // {self.divisor})"


class Mod(Division):
    __slots__ = ()

    def __init__(self, dividend: Index, divisor: int) -> None:
        super().__init__(dividend, divisor, (0, divisor - 1))

    def spelt(self, args: Sequence[str]) -> str:
        return f"({args[0]} % {self.divisor})"


class Clamp(Index):
    """`operand`, moved into this node's bounds."""

    __slots__ = ("operand",)

    def __init__(self, operand: Index, low: int, high: int) -> None:
        self.operand: Final = operand
        super().__init__((operand,), (low, high))

    def spelt(self, args: Sequence[str]) -> str:
        return f"clamp({args[0]}, {self.low}, {self.high})"


class AsIndex(Index):
    __slots__ = ("value",)

    def __init__(self, value: "Value") -> None:
        self.value: Final = value
        super().__init__((value,), (value.low, value.high))

    def spelt(self, args: Sequence[str]) -> str:
        return f"index({args[0]})"


class Value(Node):
    __slots__ = ("dtype",)

    def __init__(self, args: tuple[Node, ...], dtype: DType, bounds: Bounds | None = None) -> None:
        self.dtype: Final = dtype
        super().__init__(args, bounds or RANGES.get(dtype, (0, 0)))


class Constant(Value):
    __slots__ = ("bits",)

    def __init__(self, bits: bytes, dtype: DType) -> None:
        self.bits: Final = bits
        known = int(np.frombuffer(bits, dtype)[0]) if dtype in RANGES else 0
        super().__init__((), dtype, (known, known))

    @property
    def scalar(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def spelt(self, args: Sequence[str]) -> str:
        return str(self.scalar)


class AsValue(Value):
    """An index as an integer of a dtype that can hold it."""

    __slots__ = ("index",)

    def __init__(self, index: Index, dtype: DType) -> None:
        self.index: Final = index
        super().__init__((index,), dtype, (index.low, index.high))

    def spelt(self, args: Sequence[str]) -> str:
        return f"{self.dtype}({args[0]})"


class Load(Value):
    """An element of a buffer. Where `guard` is false the offset may be out of range, and the result is arbitrary."""

    __slots__ = ("buffer", "guard", "offset")

    def __init__(self, buffer: Buffer, offset: Index, guard: Value | None) -> None:
        self.buffer: Final = buffer
        self.offset: Final = offset
        self.guard: Final = guard
        super().__init__((offset, guard) if guard else (offset,), buffer.dtype, buffer.bounds)

    def spelt(self, args: Sequence[str]) -> str:
        return f"{self.buffer}[{' if '.join(args)}]"


class Apply(Value):
    """An elementwise operation."""

    __slots__ = ("op", "operands")

    def __init__(self, op: Opcode, operands: tuple[Value, ...], dtype: DType, bounds: Bounds | None) -> None:
        self.op: Final = op
        self.operands: Final = operands
        super().__init__(operands, dtype, bounds)

    def spelt(self, args: Sequence[str]) -> str:
        return f"{self.dtype if self.op is Opcode.CONVERT else self.op}({', '.join(args)})"


class Dot(Value):
    """The sum of the products of the elements that are packed in two words, and of a third operand if there is one."""

    __slots__ = ("instruction", "operands")

    def __init__(self, instruction: DotInstruction, operands: tuple[Value, ...]) -> None:
        self.instruction: Final = instruction
        self.operands: Final = operands
        super().__init__(operands, instruction.result)

    def spelt(self, args: Sequence[str]) -> str:
        return f"{self.instruction.name}({', '.join(args)})"


def affine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """A sum in its normal form: each atom once, the largest scale first."""
    scales: dict[Index, int] = {}
    for part, factor in parts:
        if type(part) is Affine:
            constant += part.constant * factor
            for atom, scale in zip(part.atoms, part.scales):
                scales[atom] = scales.get(atom, 0) + scale * factor
        else:
            scales[part] = scales.get(part, 0) + factor
    ordered = []
    for atom, scale in scales.items():
        if type(atom) is Mod and scale:  # x // n * n + x % n is x.
            quotient = atom.dividend // atom.divisor
            if type(quotient) is not Affine and scales.get(quotient) == scale * atom.divisor:
                del scales[atom], scales[quotient]
                return affine([*scales.items(), (atom.dividend, scale)], constant)
        if scale:
            ordered.append((-abs(scale), atom.number, atom, scale))
    if not ordered:
        return Affine((), (), constant)
    ordered.sort()
    _, _, atoms, factors = zip(*ordered)
    return _sum(atoms, factors, constant)


def _sum(atoms: tuple[Index, ...], scales: tuple[int, ...], constant: int) -> Index:
    return atoms[0] if scales == (1,) and not constant else Affine(atoms, scales, constant)


def _shifted(x: Index, by: int) -> Index:
    return _sum(x.atoms, x.scales, x.constant + by) if type(x) is Affine else _sum((x,), (1,), by)


def divide(x: Index, n: int) -> tuple[Index, Index]:
    """Floor division and its remainder."""
    table, key = current_table.get(), (divide, x, n)
    if key not in table:
        table[key] = _divide(x, n)
    return table[key]


def _divide(x: Index, n: int) -> tuple[Index, Index]:
    whole = affine([(atom, scale // n) for atom, scale in x.terms if scale % n == 0], x.constant // n)
    rest = affine([(atom, scale) for atom, scale in x.terms if scale % n], x.constant % n)
    if rest.low // n == rest.high // n:
        return whole + rest.low // n, rest - rest.low // n * n
    for step in sorted({math.gcd(scale, n) for _, scale in rest.terms} - {1}, reverse=True):
        # With x = step * coarse + fine and 0 <= fine < step, only `coarse` decides the quotient.
        coarse = affine(
            [(atom, scale // step) for atom, scale in rest.terms if scale % step == 0], rest.constant // step
        )
        fine = rest - coarse * step
        if fine.low >= 0 and fine.high < step:
            quotient, remainder = divide(coarse, n // step)
            return whole + quotient, remainder * step + fine
    if type(rest) is FloorDiv:
        return whole + rest.dividend // (rest.divisor * n), Mod(rest, n)
    return whole + FloorDiv(rest, n), rest.dividend % n if type(rest) is Mod and rest.divisor % n == 0 else Mod(rest, n)
