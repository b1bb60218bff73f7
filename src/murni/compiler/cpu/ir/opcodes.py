"""The elementwise operations of the expression IR, and the operands that each takes."""

from enum import StrEnum, auto
from typing import NamedTuple


class Opcode(StrEnum):
    """One that stands for a primitive has that primitive's name."""

    __hash__ = str.__hash__  # Enum's own is written in Python, and opcodes are hashed for every node.

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()
    NEG = auto()
    ABS = auto()
    SIGN = auto()
    MAX = auto()
    MIN = auto()

    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()
    CONVERT = auto()
    BITCAST = auto()

    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT_LOGICAL = auto()
    SHIFT_RIGHT_ARITHMETIC = auto()
    POPULATION_COUNT = auto()
    CLZ = auto()
    THREEFRY = auto()

    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    SQRT = auto()
    RSQRT = auto()
    CBRT = auto()
    POW = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOGISTIC = auto()
    ERF = auto()
    ERFC = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    FMA = auto()  # Rounds once.

    MULTIPLY_ADD = auto()  # Rounds once or twice, whichever the CPU does faster.
    COPYSIGN = auto()
    SCALE = auto()  # x * 2**n, with n in the low bits of a word.
    SCALEF = auto()  # The same by AVX-512's instruction, with n as a float.
    WIDEN_FLOAT16 = auto()
    NARROW_FLOAT16 = auto()
    WIDEN_INT4 = auto()  # A word's lowest four bits as a float32, by AVX-512's lookup in a register.


COMPARISONS = frozenset([Opcode.EQ, Opcode.NE, Opcode.LT, Opcode.LE])
CASTS = frozenset([Opcode.CONVERT, Opcode.BITCAST, Opcode.WIDEN_FLOAT16, Opcode.NARROW_FLOAT16, Opcode.WIDEN_INT4])
# By the kind of a reduction or a scatter: the operation that merges two values.
COMBINERS = {"sum": Opcode.ADD, "prod": Opcode.MUL} | {
    op.value: op for op in (Opcode.ADD, Opcode.MUL, Opcode.MAX, Opcode.MIN, Opcode.AND, Opcode.OR, Opcode.XOR)
}


class Signature(NamedTuple):
    arity: int
    kinds: str | None  # NumPy's letters for the dtypes of its first operand, or None for any.


def _between(first: Opcode, last: Opcode) -> list[Opcode]:
    members = list(Opcode)
    return members[members.index(first) : members.index(last) + 1]


_BINARY = {
    *_between(Opcode.ADD, Opcode.REM),
    *_between(Opcode.MAX, Opcode.LE),
    *_between(Opcode.AND, Opcode.XOR),
    *_between(Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT_ARITHMETIC),
    *_between(Opcode.COPYSIGN, Opcode.SCALEF),
    *(Opcode.THREEFRY, Opcode.POW, Opcode.ATAN2),
}
_TERNARY = {Opcode.SELECT, Opcode.FMA, Opcode.MULTIPLY_ADD}
_KINDS = (
    dict.fromkeys(_between(Opcode.ADD, Opcode.LE), "biuf")
    | dict.fromkeys(_between(Opcode.AND, Opcode.THREEFRY), "biu")
    | dict.fromkeys(_between(Opcode.FLOOR, Opcode.SCALEF), "f")
    | {Opcode.SELECT: "b"}
)
SIGNATURES = {op: Signature(3 if op in _TERNARY else 2 if op in _BINARY else 1, _KINDS.get(op)) for op in Opcode}
