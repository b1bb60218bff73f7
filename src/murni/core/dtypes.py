"""Element types, their defaults, and JAX's promotion lattice."""

import functools
from typing import Any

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

# b: boolean, i: signed, u: unsigned, f: floating, c: complex, k: random key.
KINDS: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((float16, bfloat16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
    key: "k",
}
HALVES = (float16, bfloat16)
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
    return float32 if dtype in HALVES else dtype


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
    return inferred(next(dtype for cls, dtype in _PYTHON.items() if isinstance(value, cls)))


def to_inexact(dtype: DType) -> DType:
    """The floating type in which `sin` or true division treat `dtype`."""
    if is_inexact(dtype):
        return dtype
    return float64 if dtype.itemsize == 8 else float32


def lowest(dtype: DType) -> Any:
    """The identity of `max`."""
    return False if dtype == bool_ else np.iinfo(dtype).min if is_integer(dtype) else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of `min`."""
    return True if dtype == bool_ else np.iinfo(dtype).max if is_integer(dtype) else np.inf


# Each node's immediate supertypes. The strings are the weak types of Python's int, float and complex.
_ABOVE: dict[Any, tuple[Any, ...]] = {
    bool_: ("int*",), "int*": (uint8, int8),
    uint8: (uint16, int16), uint16: (uint32, int32), uint32: (uint64, int64), uint64: ("float*",),
    int8: (int16,), int16: (int32,), int32: (int64,), int64: ("float*",),
    "float*": (float16, bfloat16, "complex*"), float16: (float32,), bfloat16: (float32,),
    float32: (float64, complex64), float64: (complex128,),
    "complex*": (complex64,), complex64: (complex128,), complex128: (), key: (),
}  # fmt: skip
_WEAK_NODES = {"i": "int*", "u": "int*", "f": "float*", "c": "complex*"}
_WEAK_WIDEST = {"int*": int64, "float*": float64, "complex*": complex128}


@functools.cache
def _upper_bounds(node: Any) -> frozenset[Any]:
    return frozenset([node]).union(*map(_upper_bounds, _ABOVE[node]))


def _join(nodes: list[Any]) -> Any:
    common = frozenset.intersection(*map(_upper_bounds, nodes))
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
