"""Building scalar expressions over loop axes, simplified as they are built, and rewriting them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nodes import (
    RANGES,
    Affine,
    Apply,
    AsIndex,
    AsValue,
    Axis,
    Clamp,
    Constant,
    Dot,
    FloorDiv,
    Index,
    Load,
    Mod,
    Node,
    Value,
    affine,
)
from murni.compiler.cpu.ir.opcodes import COMPARISONS, Opcode
from murni.core import dtypes
from murni.core.dtypes import DType

N = TypeVar("N", bound=Node)
_INDEX_TYPES = (dtypes.int32, dtypes.int64)


def axis(name: str, extent: int) -> Index:
    """A loop variable, or 0 if the loop has one step."""
    return index(0) if extent == 1 else Axis(name, extent)


def index(value: int) -> Index:
    return Affine((), (), value)


def real_axes(indices: Iterable[Index]) -> tuple[Axis, ...]:
    return tuple(x for x in indices if type(x) is Axis)


def clamp(x: Index, low: int, high: int) -> Index:
    if low <= x.low and x.high <= high:
        return x
    low, high = min(max(x.low, low), high), max(min(x.high, high), low)
    return index(low) if low == high else Clamp(x.operand if type(x) is Clamp else x, low, high)


def stride(x: Index, along: Node) -> int | None:
    """How much `x` grows with each step `along` an axis, or None if that varies."""
    if along not in x.axes:
        return 0
    found = None
    for atom, scale in x.terms:
        if atom is along:
            found = scale
        elif along in atom.axes:
            return None
    return found


def constant(value: Any, dtype: DType) -> Constant:
    return Constant(np.asarray(value, dtype).tobytes(), dtype)


def as_value(x: Index, dtype: DType) -> Value:
    """An index as an integer of `dtype`, which must be able to hold it."""
    if x.low == x.high and not x.axes:
        return constant(x.low, dtype)
    if type(x) is AsIndex and x.value.dtype == dtype:
        return x.value
    return AsValue(x, dtype)


def as_index(x: Value) -> Index:
    if type(x) is AsValue:
        return x.index
    return index(x.low) if type(x) is Constant else AsIndex(x)


def holder(low: int, high: int) -> DType:
    """The narrowest index type for these bounds."""
    return dtypes.int32 if low >= -(2**31) and high < 2**31 else dtypes.int64


def within(x: Index, start: int, stop: int) -> Value:
    """Whether start <= x < stop."""
    dtype = holder(min(x.low, start), max(x.high, stop))
    value = as_value(x, dtype)
    if start == 0 and x.low < 0 and x.high >= stop and type(x) is AsIndex:  # Read as unsigned, negatives are too large.
        return apply(Opcode.LT, _unsigned(value), constant(stop, dtypes.unsigned(dtype)))
    return both(apply(Opcode.LE, constant(start, dtype), value), apply(Opcode.LT, value, constant(stop, dtype)))


def both(x: Value, y: Value) -> Value:
    return apply(Opcode.AND, x, y)


def convert(x: Value, dtype: DType) -> Value:
    return apply(Opcode.CONVERT, x, dtype=dtype)


def _unsigned(x: Value) -> Value:
    return apply(Opcode.BITCAST, x, dtype=dtypes.unsigned(x.dtype))


def confined(x: Index, stop: int) -> Index:
    """`x` where 0 <= x < stop, and otherwise any such index. It takes fewer instructions than `clamp`."""
    if type(x) is not AsIndex or x.low >= 0 or stop >= 2**31:
        return clamp(x, 0, stop - 1)
    value = _unsigned(as_value(x, holder(x.low, x.high)))
    return as_index(apply(Opcode.MIN, value, constant(stop - 1, value.dtype)))


def load(buffer: Buffer, offset: Index, guard: Value | None = None) -> Value:
    if type(guard) is Constant and not guard.low:
        return constant(np.zeros((), buffer.dtype), buffer.dtype)
    is_inside = offset.low >= 0 and offset.high < buffer.size and not buffer.is_short
    safe = guard is None or type(guard) is Constant or is_inside
    return Load(buffer, offset, None if safe else guard)


def is_a(x: Node, op: Opcode) -> bool:
    return type(x) is Apply and x.op is op


def is_small_integer(x: Value) -> bool:
    """Whether `x` is converted from an integer that every floating type holds exactly."""
    source = x.operands[0] if type(x) is Apply and x.op is Opcode.CONVERT else None
    return source is not None and source.dtype.kind in "iu" and source.low >= -256 and source.high <= 256


def _low_bits(x: Value, count: int) -> Value:
    """A simpler integer, of any type, that has the same lowest bits."""
    while type(x) is Apply and (inner := x.operands[0]).dtype.kind in "iu" and 8 * inner.dtype.itemsize >= count:
        mask = x.operands[-1]
        keeps = x.op is Opcode.AND and type(mask) is Constant and not ~mask.low % (1 << count)
        if not keeps and x.op not in (Opcode.CONVERT, Opcode.BITCAST):
            break
        x = inner
    return x


def select(condition: Value, on_true: Value, on_false: Value) -> Value:
    if type(condition) is Constant or on_true is on_false:
        return on_true if condition.low else on_false
    if type(on_true) is Apply and on_true.op is Opcode.SELECT and on_true.operands[0] is condition:
        return select(condition, on_true.operands[1], on_false)
    if type(on_true) is type(on_false) is Constant and on_true.dtype == dtypes.bool_ and on_true.low:
        return condition
    bounds = min(on_true.low, on_false.low), max(on_true.high, on_false.high)
    return Apply(Opcode.SELECT, (condition, on_true, on_false), on_true.dtype, bounds)


def apply(op: Opcode, *operands: Value, dtype: DType | None = None) -> Value:
    """An elementwise operation. Integer ones become index algebra wherever their bounds rule out overflow."""
    first = operands[0]
    if op is Opcode.SELECT:
        return select(*operands)
    if dtype is None:
        dtype = dtypes.bool_ if op in COMPARISONS else first.dtype
    if op in (Opcode.CONVERT, Opcode.BITCAST) and first.dtype == dtype:
        return first
    if op is Opcode.CONVERT and type(first) is Apply and first.dtype in dtypes.HALVES and is_small_integer(first):
        return convert(first.operands[0], dtype) if dtype.kind == "f" else Apply(op, operands, dtype, None)
    if first.dtype in RANGES and (folded := _fold_integers(op, operands, dtype)) is not None:
        return folded
    return Apply(op, operands, dtype, None)


def _fold_integers(op: Opcode, operands: tuple[Value, ...], dtype: DType) -> Value | None:
    x, y = operands[0], operands[-1]
    if op is Opcode.CONVERT and type(x) is Constant:
        return constant(x.scalar.astype(dtype), dtype) if dtype not in dtypes.HALVES else None
    if op in COMPARISONS:
        return _fold_comparison(op, x, y)
    if x.dtype == dtypes.bool_:
        if op is Opcode.NOT and type(x) is Constant:
            return constant(not x.low, dtype)
        for known, other in ((x, y), (y, x)):
            if op in (Opcode.AND, Opcode.OR) and (type(known) is Constant or known is other):
                return known if known.low == (op is Opcode.OR) else other
        return Apply(op, operands, dtype, (0, 1)) if op is Opcode.CONVERT else None
    if op is Opcode.MIN and dtype.kind == "u":
        return Apply(op, operands, dtype, (0, min(x.high, y.high)))
    if dtype not in _INDEX_TYPES:
        return None
    least, most = RANGES[dtype]
    if x.dtype not in _INDEX_TYPES:
        fits = op is Opcode.CONVERT and least <= x.low and x.high <= most
        return Apply(op, operands, dtype, (x.low, x.high)) if fits else None
    if type(y) is Constant and 0 < y.low < (width := 8 * dtype.itemsize):
        if op is Opcode.SHIFT_LEFT:
            return Apply(op, (convert(_low_bits(x, width - y.low), dtype), y), dtype, None)
        if op is Opcode.SHIFT_RIGHT_ARITHMETIC:
            return Apply(op, operands, dtype, (x.low >> y.low, x.high >> y.low))
    result = _as_index_algebra(op, x, y) if type(x) in (AsValue, Constant) or type(y) is Constant else None
    if result is not None and least <= result.low and result.high <= most:
        return as_value(result, dtype)
    if op in (Opcode.REM, Opcode.AND) and type(y) is Constant and y.low > 0:
        bounds = (0, y.low) if op is Opcode.AND else (0 if x.low >= 0 else 1 - y.low, y.low - 1)
        return Apply(op, operands, dtype, bounds)
    return None


def _fold_comparison(op: Opcode, x: Value, y: Value) -> Value | None:
    gap = as_index(y) - as_index(x) if x.dtype in _INDEX_TYPES else None
    low, high = (gap.low, gap.high) if gap else (y.low - x.high, y.high - x.low)
    equal, unequal = low == high == 0, low > 0 or high < 0
    always, never = {
        Opcode.LT: (low > 0, high <= 0),
        Opcode.LE: (low >= 0, high < 0),
        Opcode.EQ: (equal, unequal),
        Opcode.NE: (unequal, equal),
    }[op]
    return constant(always, dtypes.bool_) if always or never else None


def _as_index_algebra(op: Opcode, x: Value, y: Value) -> Index | None:
    if type(x) is Constant and op in (Opcode.MUL, Opcode.MAX, Opcode.MIN):
        x, y = y, x
    left, known = as_index(x), y.low
    match op:
        case Opcode.ADD:
            return left + as_index(y)
        case Opcode.SUB:
            return left - as_index(y)
        case Opcode.CONVERT:
            return left
        case Opcode.NEG:
            return left * -1
        case _ if type(y) is not Constant:
            return None
        case Opcode.MUL:
            return left * known
        case Opcode.MAX:
            return clamp(left, known, max(known, left.high))
        case Opcode.MIN:
            return clamp(left, min(known, left.low), known)
        case Opcode.DIV | Opcode.REM if known > 0 and left.low >= 0:
            return left // known if op is Opcode.DIV else left % known
    return None


# By the type of a node: the same node with other arguments, simplified afresh.
_REBUILD: dict[type, Callable[..., Node]] = {
    Affine: lambda x, *atoms: affine(zip(atoms, x.scales), x.constant),
    FloorDiv: lambda x, dividend: dividend // x.divisor,
    Mod: lambda x, dividend: dividend % x.divisor,
    Clamp: lambda x, operand: clamp(operand, x.low, x.high),
    AsIndex: lambda x, value: as_index(value),
    AsValue: lambda x, position: as_value(position, x.dtype),
    Load: lambda x, *place: load(x.buffer, *place),
    Apply: lambda x, *operands: apply(x.op, *operands, dtype=x.dtype),
    Dot: lambda x, *operands: Dot(x.instruction, operands),
}


class Change(Protocol):
    """A rewrite of expressions, which keeps an index an index and a value a value."""

    @overload
    def __call__(self, x: Index, /) -> Index: ...
    @overload
    def __call__(self, x: Value, /) -> Value: ...


LoadRule = Callable[[Buffer, Index, Value | None], Value]


def substituter(replacements: Mapping[N, Node], on_load: LoadRule | None = None) -> Change:
    """A function that replaces nodes within an expression, and rebuilds loads with `on_load`."""
    done: dict[Any, Any] = dict(replacements)

    def substitute(x: Any) -> Any:
        found = done.get(x)
        if found is None:
            if not x.args:
                return x
            args = tuple([substitute(arg) for arg in x.args])
            if on_load and type(x) is Load:
                found = on_load(x.buffer, args[0], args[1] if x.guard else None)
            else:
                found = x if args == x.args else _REBUILD[type(x)](x, *args)
            done[x] = found
        return found

    return substitute


def guarded(x: Value, guard: Value) -> Value:
    """`x`, made safe to evaluate where `guard` is false."""
    return substituter({}, lambda buffer, offset, own: load(buffer, offset, both(guard, own or guard)))(x)


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """Each distinct node under `roots`."""
    seen, pending = set(), list(roots)[::-1]
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            yield x
            pending += x.args[::-1]


def loads_in(x: Node) -> list[Load]:
    return [inner for inner in walk([x]) if type(inner) is Load]
