"""Scalar expressions over loop axes: the values that kernels compute, and the integer algebra of their indices.

Nodes are interned, so equal expressions are one object. An index has no dtype, never overflows, and is kept as a
sum of scaled atoms with known bounds, which is what proves accesses contiguous, local to a tile or in range.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.dtypes import DType

_EMPTY: frozenset["Node"] = frozenset()
_NUMBER = operator.attrgetter("number")


class Node:
    __slots__ = ("args", "axes", "data", "depth", "dtype", "high", "low", "number", "op", "vector")
    op: str
    args: tuple["Node", ...]
    dtype: Any  # None for an index.
    data: Any
    axes: frozenset["Node"]  # The axes and lanes that it depends on.
    vector: bool
    low: int  # For an integer: bounds on its value, both included.
    high: int
    number: int
    depth: int

    @property
    def extent(self) -> int:
        return self.high + 1

    def __add__(self, other: "Node | int") -> "Node":
        return _shifted(self, other) if isinstance(other, int) else affine([(self, 1), (other, 1)])

    def __sub__(self, other: "Node | int") -> "Node":
        return _shifted(self, -other) if isinstance(other, int) else affine([(self, 1), (other, -1)])

    def __mul__(self, factor: int) -> "Node":
        return affine([(self, factor)])

    def __floordiv__(self, divisor: int) -> "Node":
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Node":
        return _divide(self, divisor)[1]

    def __repr__(self) -> str:
        if self.op in ("axis", "lane", "register"):
            return f"{self.op if self.op == 'lane' else self.data[0]}"
        if self.op == "affine":
            parts = [f"{atom}" if scale == 1 else f"{scale}*{atom}" for atom, scale in terms(self)]
            return f"({' + '.join(parts + [str(self.data[1])] * (self.data[1] != 0 or not parts))})"
        if self.op == "const":
            return str(constant_value(self))
        if self.op == "load":
            return f"{self.data}[{' if '.join(map(repr, self.args))}]"
        return f"{self.op}({', '.join([*map(repr, self.args), *([] if self.data is None else [str(self.data)])])})"


_interned: dict[Any, Node] = {}


def forget() -> None:
    """Drop every node. A compilation starts with this, so that its result depends on its program alone."""
    _interned.clear()
    _divide.cache_clear()


def node(op: str, args: tuple[Node, ...], dtype: Any, data: Any = None, bounds: tuple[int, int] | None = None) -> Node:
    key = (op, args, None if dtype is None else dtype.num, data)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Node()
        found.op, found.args, found.dtype, found.data, found.number = op, args, dtype, data, len(_interned)
        found.axes, found.vector = frozenset([found]) if op in ("axis", "lane") else _EMPTY, op == "lane"
        found.depth = 0
        for arg in args:
            found.depth = max(found.depth, arg.depth + 1)
            found.axes = found.axes if arg.axes <= found.axes else found.axes | arg.axes
            found.vector |= arg.vector
        found.vector &= op != "horizontal"
        found.low, found.high = bounds or _RANGES.get(dtype, (0, 0))
    return found


_RANGES = {d: (int(dtypes.lowest(d)), int(dtypes.highest(d))) for d in dtypes.KINDS if dtypes.is_integer(d)}
_RANGES[dtypes.bool_] = (0, 1)


def axis(name: Any, extent: int) -> Node:
    """A loop variable that runs from 0 up to `extent`."""
    return index(0) if extent == 1 else node("axis", (), None, (name, extent), (0, extent - 1))


def lane(count: int) -> Node:
    """The position within a vector, of which the first `count` are in use."""
    return node("lane", (), None, count, (0, count - 1))


def index(value: int) -> Node:
    return node("affine", (), None, ((), value), (value, value))


def terms(x: Node) -> Iterable[tuple[Node, int]]:
    return zip(x.args, x.data[0]) if x.op == "affine" else ((x, 1),)


def offset_of(x: Node) -> int:
    return x.data[1] if x.op == "affine" else 0


def affine(parts: Iterable[tuple[Node, int]], constant: int = 0) -> Node:
    scales: dict[Node, int] = {}
    for part, factor in parts:
        if part.op == "affine":
            constant += part.data[1] * factor
            for atom, scale in zip(part.args, part.data[0]):
                scales[atom] = scales.get(atom, 0) + scale * factor
        else:
            scales[part] = scales.get(part, 0) + factor
    for atom, scale in scales.items():
        if atom.op == "mod" and scale:  # x // n * n + x % n is x.
            quotient = atom.args[0] // atom.data
            if quotient.op != "affine" and scales.get(quotient) == scale * atom.data:
                del scales[atom], scales[quotient]
                return affine([*scales.items(), (atom.args[0], scale)], constant)
    atoms = tuple(sorted([atom for atom, scale in scales.items() if scale], key=_NUMBER))
    return _sum(atoms, tuple([scales[atom] for atom in atoms]), constant)


def _sum(atoms: tuple[Node, ...], scales: tuple[int, ...], constant: int) -> Node:
    if scales == (1,) and not constant:
        return atoms[0]
    if found := _interned.get(("affine", atoms, None, (scales, constant))):
        return found
    low = high = constant
    for atom, scale in zip(atoms, scales):
        low += scale * (atom.low if scale > 0 else atom.high)
        high += scale * (atom.high if scale > 0 else atom.low)
    return node("affine", atoms, None, (scales, constant), (low, high))


def _shifted(x: Node, by: int) -> Node:
    return _sum(x.args, x.data[0], x.data[1] + by) if x.op == "affine" else _sum((x,), (1,), by)


@functools.cache
def _divide(x: Node, n: int) -> tuple[Node, Node]:
    """Floor division and its remainder."""
    whole = affine([(atom, scale // n) for atom, scale in terms(x) if scale % n == 0], offset_of(x) // n)
    rest = affine([(atom, scale) for atom, scale in terms(x) if scale % n], offset_of(x) % n)
    if rest.low // n == rest.high // n:
        return whole + rest.low // n, rest - rest.low // n * n
    for step in sorted({math.gcd(scale, n) for _, scale in terms(rest)} - {1}, reverse=True):
        # With x = step * coarse + fine and 0 <= fine < step, only `coarse` decides the quotient.
        coarse = affine(
            [(atom, scale // step) for atom, scale in terms(rest) if scale % step == 0], offset_of(rest) // step
        )
        fine = rest - coarse * step
        if fine.low >= 0 and fine.high < step:
            quotient, remainder = _divide(coarse, n // step)
            return whole + quotient, remainder * step + fine
    if rest.op == "floordiv":
        return whole + rest.args[0] // (rest.data * n), node("mod", (rest,), None, n, (0, n - 1))
    quotient = node("floordiv", (rest,), None, n, (rest.low // n, rest.high // n))
    return whole + quotient, rest.args[0] % n if rest.op == "mod" and rest.data % n == 0 else node(
        "mod", (rest,), None, n, (0, n - 1)
    )


def clamp(x: Node, low: int, high: int) -> Node:
    if low <= x.low and x.high <= high:
        return x
    low, high = min(max(x.low, low), high), max(min(x.high, high), low)
    inner = x.args[0] if x.op == "clamp" else x
    return index(low) if low == high else node("clamp", (inner,), None, (low, high), (low, high))


def stride(x: Node, along: Node) -> int | None:
    """How much `x` grows with each step `along` an axis, or None if that varies."""
    if along not in x.axes:
        return 0
    found = None
    for atom, scale in terms(x):
        if atom is along:
            found = scale
        elif along in atom.axes:
            return None
    return found


def constant(value: Any, dtype: DType) -> Node:
    array = np.asarray(value, dtype)
    return node("const", (), dtype, array.tobytes(), (int(array),) * 2 if dtype in _RANGES else None)


def constant_value(x: Node) -> Any:
    return np.frombuffer(x.data, x.dtype)[0]


def as_value(x: Node, dtype: DType) -> Node:
    """An index as an integer of `dtype`, which must be able to hold it."""
    if x.low == x.high and not x.axes:
        return constant(x.low, dtype)
    if x.op == "index" and x.args[0].dtype == dtype:
        return x.args[0]
    return node("value", (x,), dtype, None, (x.low, x.high))


def as_index(x: Node) -> Node:
    if x.op == "value":
        return x.args[0]
    return index(x.low) if x.op == "const" else node("index", (x,), None, None, (x.low, x.high))


def holder(low: int, high: int) -> DType:
    return dtypes.int32 if low >= -(2**31) and high < 2**31 else dtypes.int64


def within(x: Node, start: int, stop: int) -> Node:
    """Whether start <= x < stop."""
    dtype = holder(min(x.low, start), max(x.high, stop))
    value = as_value(x, dtype)
    if start == 0 and x.low < 0 and x.high >= stop and x.op == "index":  # Read as unsigned, negatives are too large.
        return apply("lt", _unsigned(value), constant(stop, dtypes.unsigned(dtype)))
    return apply("and", apply("le", constant(start, dtype), value), apply("lt", value, constant(stop, dtype)))


def _unsigned(x: Node) -> Node:
    return apply("bitcast", x, dtype=dtypes.unsigned(x.dtype))


def confined(x: Node, stop: int) -> Node:
    """`x` where 0 <= x < stop, and otherwise any such index. It takes fewer instructions than `clamp`."""
    if x.op != "index" or x.low >= 0 or stop >= 2**31:
        return clamp(x, 0, stop - 1)
    value = _unsigned(as_value(x, holder(x.low, x.high)))
    return as_index(apply("min", value, constant(stop - 1, value.dtype)))


def load(buffer: Any, offset: Node, guard: Node | None = None) -> Node:
    """An element of a buffer. Where `guard` is false the offset may be out of range, and the result is arbitrary."""
    if guard is not None and guard.op == "const" and not guard.low:
        return constant(np.zeros((), buffer.dtype), buffer.dtype)
    safe = guard is None or guard.op == "const" or (offset.low >= 0 and offset.high < buffer.size)
    return node("load", (offset,) if safe else (offset, guard), buffer.dtype, buffer)  # type: ignore[arg-type]


_COMPARISONS = ("eq", "ne", "lt", "le")
_INDEX_TYPES = (dtypes.int32, dtypes.int64)


def apply(op: str, *args: Node, dtype: Any = None) -> Node:
    """An elementwise operation. Integer ones become index algebra wherever their bounds rule out overflow."""
    first = args[0]
    if op == "select":
        if first.op == "const" or args[1] is args[2]:
            return args[1] if first.low else args[2]
        if args[1].op == "select" and args[1].args[0] is first:
            return apply(op, first, args[1].args[1], args[2])
        if args[1].op == args[2].op == "const" and args[1].dtype == dtypes.bool_ and args[1].low:
            return first
        bounds = min(args[1].low, args[2].low), max(args[1].high, args[2].high)
        return node(op, args, args[1].dtype, None, bounds)
    if dtype is None:
        dtype = dtypes.bool_ if op in _COMPARISONS else first.dtype
    if op in ("convert", "bitcast") and first.dtype == dtype:
        return first
    if first.dtype in _RANGES and (folded := _fold_integers(op, args, dtype)) is not None:
        return folded
    return node(op, args, dtype)


def _fold_integers(op: str, args: tuple[Node, ...], dtype: DType) -> Node | None:
    x, y = args[0], args[-1]
    if op == "convert" and x.op == "const":
        return constant(constant_value(x).astype(dtype), dtype) if dtype not in dtypes.HALVES else None
    if x.dtype == dtypes.bool_ and op not in _COMPARISONS:
        if op == "not" and x.op == "const":
            return constant(not x.low, dtype)
        for known, other in ((x, y), (y, x)):
            if op in ("and", "or") and (known.op == "const" or known is other):
                return known if known.low == (op == "or") else other
        return node(op, args, dtype, None, (0, 1)) if op == "convert" else None
    if op in _COMPARISONS:
        gap = as_index(y) - as_index(x) if x.dtype in _INDEX_TYPES else None
        low, high = (gap.low, gap.high) if gap else (y.low - x.high, y.high - x.low)
        always = {"lt": low > 0, "le": low >= 0, "eq": low == high == 0, "ne": low > 0 or high < 0}
        never = {"lt": high <= 0, "le": high < 0, "eq": always["ne"], "ne": always["eq"]}
        return constant(always[op], dtype) if always[op] or never[op] else None
    if op == "min" and dtype.kind == "u":
        return node(op, args, dtype, None, (0, min(x.high, y.high)))
    if dtype not in _INDEX_TYPES:
        return None
    if x.dtype not in _INDEX_TYPES:
        fits = op == "convert" and _RANGES[dtype][0] <= x.low and x.high <= _RANGES[dtype][1]
        return node(op, args, dtype, None, (x.low, x.high)) if fits else None
    result = _as_index_algebra(op, x, y) if x.op in ("value", "const") or y.op == "const" else None
    if result is not None and _RANGES[dtype][0] <= result.low and result.high <= _RANGES[dtype][1]:
        return as_value(result, dtype)
    if op in ("rem", "and") and y.op == "const" and y.low > 0:
        return node(op, args, dtype, None, (0, y.low) if op == "and" else (0 if x.low >= 0 else 1 - y.low, y.low - 1))
    return None


def _as_index_algebra(op: str, x: Node, y: Node) -> Node | None:
    if x.op == "const" and op in ("mul", "max", "min"):
        x, y = y, x
    left, known = as_index(x), y.low if y.op == "const" else None
    if op in ("add", "sub"):
        return left + as_index(y) if op == "add" else left - as_index(y)
    if op in ("convert", "neg"):
        return left * (1 if op == "convert" else -1)
    if known is None:
        return None
    if op in ("max", "min"):
        return clamp(left, known, max(known, left.high)) if op == "max" else clamp(left, min(known, left.low), known)
    if op in ("div", "rem") and known > 0 and left.low >= 0:
        return left // known if op == "div" else left % known
    return left * known if op == "mul" else None


def rebuild(x: Node, args: tuple[Node, ...]) -> Node:
    """`x` with other arguments, simplified afresh."""
    match x.op:
        case "affine":
            return affine(zip(args, x.data[0]), x.data[1])
        case "floordiv" | "mod":
            return _divide(args[0], x.data)[x.op == "mod"]
        case "clamp":
            return clamp(args[0], *x.data)
        case "value":
            return as_value(args[0], x.dtype)
        case "index":
            return as_index(args[0])
        case "load":
            return load(x.data, *args)
    return apply(x.op, *args, dtype=x.dtype) if x.data is None else node(x.op, args, x.dtype, x.data)


def substituter(
    replacements: Mapping[Node, Node], on_load: Callable[[Any, tuple[Node, ...]], Node] | None = None
) -> Callable[[Node], Node]:
    """A function that replaces nodes within an expression, and rebuilds loads with `on_load(buffer, arguments)`."""
    done = dict(replacements)

    def substitute(x: Node) -> Node:
        found = done.get(x)
        if found is None:
            args = tuple([substitute(arg) for arg in x.args])
            found = on_load(x.data, args) if on_load and x.op == "load" else x if args == x.args else rebuild(x, args)
            done[x] = found
        return found

    return substitute


def guarded(x: Node, guard: Node) -> Node:
    """`x`, made safe to evaluate where `guard` is false."""
    return substituter(
        {}, lambda buffer, args: load(buffer, args[0], apply("and", guard, args[-1] if args[1:] else guard))
    )(x)


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """Each distinct node under `roots`."""
    seen, pending = set(), list(roots)[::-1]
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            yield x
            pending += x.args[::-1]
