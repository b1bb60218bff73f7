"""DLPack through NumPy. A float that NumPy lacks passes as an unsigned integer, relabelled in the capsule."""

import ctypes
from typing import Any

import numpy as np

from murni.core import dtypes

# dlpack.h's DLDataTypeCode.
_UINT = 1
_FLOAT8_NAMES = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_CODES = {dtypes.bfloat16: 4, **{np.dtype(f"float8_{name}"): code for code, name in enumerate(_FLOAT8_NAMES, 7)}}
_DTYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in _CODES.items()}
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A DLTensor starts with a pointer, a device of 8 bytes and a rank of 4. The versioned capsule puts a version of
# 8 bytes, two pointers and 8 bytes of flags before it.
_DTYPE_OFFSETS = {b"dltensor": _WORD + 12, b"dltensor_versioned": 3 * _WORD + 28}


def _code_and_bits(capsule: Any) -> Any:
    """The two bytes of a capsule that give the type of its elements, which can be changed in place."""
    name = _name(capsule)
    if name not in _DTYPE_OFFSETS:
        return [None, None]
    return (ctypes.c_uint8 * 2).from_address(_pointer(capsule, name) + _DTYPE_OFFSETS[name])


def export(data: Any, **options: Any) -> Any:
    """The capsule of a NumPy array."""
    if dtypes.bits(data.dtype) < 8:
        raise BufferError(f"DLPack packs {data.dtype}, and Murni does not. Convert it to a type of 8 bits or more.")
    if data.dtype not in _CODES:
        return data.__dlpack__(**options)
    capsule = data.view(dtypes.unsigned(data.dtype)).__dlpack__(**options)
    _code_and_bits(capsule)[0] = _CODES[data.dtype]
    return capsule


class _Producer:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.dtype: dtypes.DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        label = _code_and_bits(capsule)
        self.dtype = _DTYPES.get(tuple(label))
        if self.dtype is not None:
            label[0] = _UINT
        return capsule


def view(source: Any) -> Any:
    """A NumPy array on the memory of an object that exports DLPack."""
    data = np.from_dlpack(producer := _Producer(source))
    return data if producer.dtype is None else data.view(producer.dtype)
