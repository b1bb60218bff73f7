"""Questions about element types."""

from typing import Any

import ml_dtypes
import numpy as np

from murni.core import dtypes as _dtypes
from murni.core.array import is_array_like, type_of

__all__ = [
    "bfloat16", "canonicalize_dtype", "extended", "finfo", "float0", "iinfo", "issubdtype", "itemsize_bits",
    "prng_key", "result_type", "scalar_type_of",
]  # fmt: skip

bfloat16 = ml_dtypes.bfloat16
float0 = _dtypes.float0
finfo = ml_dtypes.finfo
iinfo = ml_dtypes.iinfo


class extended(np.generic):
    """The category of dtypes that are not numbers."""


class prng_key(extended):
    """The category of the dtype of random keys."""


def canonicalize_dtype(dtype: Any, allow_extended_dtype: bool = False) -> _dtypes.DType:
    """The dtype that NumPy data of this dtype gets: 32 bits at most, unless x64 is on."""
    dtype = np.dtype(dtype)
    if dtype == _dtypes.key and not allow_extended_dtype:
        raise ValueError("The dtype of random keys is not numeric. Pass allow_extended_dtype=True to accept it.")
    return dtype if dtype == float0 else _dtypes.inferred(dtype)


def _scalar_class(dtype: Any) -> type:
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return dtype
    return prng_key if np.dtype(dtype) == _dtypes.key else np.dtype(dtype).type


def issubdtype(a: Any, b: Any) -> bool:
    """NumPy's `issubdtype`, in which bfloat16 is floating and a random key is a `prng_key`."""
    specific, general = _scalar_class(a), _scalar_class(b)
    return issubclass(specific, general) or (specific is bfloat16 and issubclass(np.floating, general))


def itemsize_bits(dtype: Any) -> int:
    """How many bits an element takes."""
    return 8 * np.dtype(dtype).itemsize


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """The dtype of an operation on these arrays, numbers or dtypes; with the flag, also whether it is weak."""
    if not args:
        raise ValueError("result_type needs at least one array or dtype.")

    def operand(x: Any) -> tuple[_dtypes.DType, bool]:
        if is_array_like(x):
            return type_of(x).dtype, type_of(x).weak
        return _dtypes.explicit(x), any(x is cls for cls in (int, float, complex))

    dtype, weak = _dtypes.promote(*map(operand, args))
    return (dtype, weak) if return_weak_type_flag else dtype


def scalar_type_of(x: Any) -> type:
    """The Python type of one element of `x`."""
    kind = _dtypes.kind(result_type(x))
    if kind == "k":
        raise TypeError("A random key has no Python type. Get its bits with murni.random.key_data.")
    return {"b": bool, "i": int, "u": int, "f": float, "c": complex}[kind]
