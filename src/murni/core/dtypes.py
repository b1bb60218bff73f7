"""Element types, their defaults, and JAX's promotion lattice."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from murni.core import settings

DType = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, float32, float64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
bfloat16 = np.dtype(ml_dtypes.bfloat16)
complex64, complex128 = np.dtype("c8"), np.dtype("c16")
# A random key is one opaque 64-bit element, so it moves through every operation like a number.
key = np.dtype([("threefry", np.uint64)])
# The tangent of an integer: it holds nothing, and never enters a graph.
float0 = np.dtype([("float0", np.void, 0)])


class FloatFormat(NamedTuple):
    """A float of at most 8 bits: a sign, if there is room for one, above the exponent and the mantissa."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    has_infinity: bool = False  # If so, the top exponent is as in IEEE 754.
    nan: int | None = None  # The byte that NaN becomes, before it gets a sign. At 0x80 it replaces the negative zero.


FLOAT_FORMATS = {
    np.dtype(ml_dtypes.float4_e2m1fn): FloatFormat(2, 1, 1),
    np.dtype(ml_dtypes.float6_e2m3fn): FloatFormat(2, 3, 1),
    np.dtype(ml_dtypes.float6_e3m2fn): FloatFormat(3, 2, 3),
    np.dtype(ml_dtypes.float8_e3m4): FloatFormat(3, 4, 3, has_infinity=True, nan=0x78),
    np.dtype(ml_dtypes.float8_e4m3): FloatFormat(4, 3, 7, has_infinity=True, nan=0x7C),
    np.dtype(ml_dtypes.float8_e4m3b11fnuz): FloatFormat(4, 3, 11, nan=0x80),
    np.dtype(ml_dtypes.float8_e4m3fn): FloatFormat(4, 3, 7, nan=0x7F),
    np.dtype(ml_dtypes.float8_e4m3fnuz): FloatFormat(4, 3, 8, nan=0x80),
    np.dtype(ml_dtypes.float8_e5m2): FloatFormat(5, 2, 15, has_infinity=True, nan=0x7E),
    np.dtype(ml_dtypes.float8_e5m2fnuz): FloatFormat(5, 2, 16, nan=0x80),
    np.dtype(ml_dtypes.float8_e8m0fnu): FloatFormat(8, 0, 127, nan=0xFF),
}
# The small types take a byte for each element. Each is listed with a type that holds all its values.
SMALL: dict[Any, DType] = {
    **dict.fromkeys(FLOAT_FORMATS, float32),
    **dict.fromkeys(map(np.dtype, (ml_dtypes.int1, ml_dtypes.int2, ml_dtypes.int4)), int8),
    **dict.fromkeys(map(np.dtype, (ml_dtypes.uint1, ml_dtypes.uint2, ml_dtypes.uint4)), uint8),
}

# b: boolean, i: signed, u: unsigned, f: floating, c: complex, k: random key.
KINDS: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((float16, bfloat16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
    key: "k",
    **{dtype: wide.kind for dtype, wide in SMALL.items()},
}
HALVES = (float16, bfloat16)
NARROW_FLOATS = frozenset([*HALVES, *FLOAT_FORMATS])
_NARROWED = {int64: int32, uint64: uint32, float64: float32, complex128: complex64}
WIDENED = {float32: float64, complex64: complex128}
_PYTHON: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}


def kind(dtype: DType) -> str:
    return KINDS[dtype]


def name(dtype: DType) -> str:
    return "key<fry>" if dtype == key else dtype.name


def is_inexact(dtype: DType) -> bool:
    return KINDS.get(dtype) in ("f", "c")


def is_integer(dtype: DType) -> bool:
    return KINDS.get(dtype) in ("i", "u")


def real_part(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def unsigned(dtype: DType) -> DType:
    """The unsigned integer of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def computed_in(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return float32 if dtype in NARROW_FLOATS else dtype


def holding(dtype: DType) -> DType:
    """An ordinary type that holds every value of `dtype`."""
    return SMALL.get(dtype, dtype)


def lacks_infinity(dtype: DType) -> bool:
    """Whether this is a floating type without infinities."""
    return dtype in FLOAT_FORMATS and not FLOAT_FORMATS[dtype].has_infinity


def bits(dtype: DType) -> int:
    """How many bits of an element hold its value."""
    if dtype not in SMALL:
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo if dtype in FLOAT_FORMATS else ml_dtypes.iinfo)(dtype).bits


def stored_as(dtype: DType) -> DType:
    """The type in which back ends and devices hold `dtype`."""
    return uint8 if dtype in SMALL else uint64 if dtype == key else dtype


def _supported(dtype: DType) -> DType:
    if dtype in KINDS:
        return dtype
    if not dtype.isnative and dtype.newbyteorder() in KINDS:
        return dtype.newbyteorder()
    raise TypeError(f"Murni has no arrays of dtype {dtype}. Use a boolean, integer, floating or complex type.")


def inferred(dtype: DType) -> DType:
    """The type that data of `dtype` gets when nobody names one: 32 bits at most, unless x64 is on."""
    dtype = _supported(dtype)
    return dtype if settings.current().x64 else _NARROWED.get(dtype, dtype)


def explicit(dtype: Any) -> DType:
    """The type that a user's `dtype=` argument means. Python's own types mean the defaults."""
    if isinstance(dtype, type) and dtype in _PYTHON:
        return inferred(_PYTHON[dtype])
    dtype = _supported(np.dtype(dtype))
    return dtype if settings.current().explicit_64 else inferred(dtype)


def default_int() -> DType:
    return inferred(int64)


def default_float() -> DType:
    return inferred(float64)


def explicit_or_float(dtype: Any) -> DType:
    return default_float() if dtype is None else explicit(dtype)


def of_python_scalar(value: Any) -> DType:
    """A symbolic size counts as an integer."""
    return inferred(next((dtype for cls, dtype in _PYTHON.items() if isinstance(value, cls)), int64))


def to_inexact(dtype: DType) -> DType:
    """The floating type in which `sin` or true division treat `dtype`."""
    if is_inexact(dtype):
        return dtype
    return float64 if dtype.itemsize == 8 else float32


def lowest(dtype: DType) -> Any:
    """The identity of `max`."""
    if lacks_infinity(dtype):
        return float(ml_dtypes.finfo(dtype).min)
    return False if dtype == bool_ else ml_dtypes.iinfo(dtype).min if is_integer(dtype) else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of `min`."""
    if lacks_infinity(dtype):
        return float(ml_dtypes.finfo(dtype).max)
    return True if dtype == bool_ else ml_dtypes.iinfo(dtype).max if is_integer(dtype) else np.inf


class TypePromotionError(TypeError, ValueError):
    """Two dtypes have no common type."""


# Each node's immediate supertypes. The strings are the weak types of Python's int, float and complex.
_ABOVE: dict[Any, tuple[Any, ...]] = {
    bool_: ("int*",), "int*": (uint8, int8, *(dtype for dtype in SMALL if is_integer(dtype))),
    uint8: (uint16, int16), uint16: (uint32, int32), uint32: (uint64, int64), uint64: ("float*",),
    int8: (int16,), int16: (int32,), int32: (int64,), int64: ("float*",),
    "float*": (float16, bfloat16, "complex*", *FLOAT_FORMATS), float16: (float32,), bfloat16: (float32,),
    float32: (float64, complex64), float64: (complex128,),
    "complex*": (complex64,), complex64: (complex128,), complex128: (), key: (), **dict.fromkeys(SMALL, ()),
}  # fmt: skip
_WEAK_NODES = {"i": "int*", "u": "int*", "f": "float*", "c": "complex*"}
_WEAK_WIDEST = {"int*": int64, "float*": float64, "complex*": complex128}


@functools.cache
def _upper_bounds(node: Any) -> frozenset[Any]:
    return frozenset([node]).union(*map(_upper_bounds, _ABOVE[node]))


def _join(nodes: list[Any]) -> Any:
    common = frozenset.intersection(*map(_upper_bounds, nodes))
    if not common and key not in nodes:
        names = [f"a Python {node[:-1]}" if isinstance(node, str) else node.name for node in dict.fromkeys(nodes)]
        raise TypePromotionError(
            f"There is no common type for {' and '.join(names)}: floats of at most 8 bits and integers of at most 4 "
            "are never widened implicitly. Convert an operand, as in x.astype('float32')."
        )
    if not common:
        raise TypeError("A random key cannot be combined with numbers. Draw from it with murni.random instead.")
    return max(common, key=lambda node: len(_upper_bounds(node)))


@functools.cache
def _promote(operands: tuple[tuple[DType, bool], ...], x64: bool) -> tuple[DType, bool]:
    all_weak = all(weak for _, weak in operands)
    node = _join([_WEAK_NODES.get(KINDS[d], d) if weak and not all_weak else d for d, weak in operands])
    weak = all_weak or isinstance(node, str)
    dtype = _WEAK_WIDEST[node] if isinstance(node, str) else node
    # Promotion alone never makes 64 bits: int32 with uint32 stays at 32, as in JAX.
    if not x64 and not any(d in _NARROWED for d, _ in operands):
        dtype = _NARROWED.get(dtype, dtype)
    return dtype, weak and dtype != bool_


def promote(*operands: tuple[DType, bool]) -> tuple[DType, bool]:
    """The (dtype, weak) pair of an operation on operands with these (dtype, weak) pairs."""
    return _promote(operands, settings.current().x64)
