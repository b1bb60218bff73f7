"""DLPack through NumPy, which knows no bfloat16: that passes as uint16, with the type code changed in the capsule."""

import ctypes
from typing import Any

import numpy as np

from murni.core import dtypes

_UINT, _BFLOAT = 1, 4  # dlpack.h's DLDataTypeCode.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A DLTensor starts with a pointer, a device of 8 bytes and a rank of 4. The versioned capsule puts a version of
# 8 bytes, two pointers and 8 bytes of flags before it.
_DTYPE_OFFSETS = {b"dltensor": _WORD + 12, b"dltensor_versioned": 3 * _WORD + 28}


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Change the type code of a capsule of 16-bit elements, if it is `old`."""
    name = _name(capsule)
    if name not in _DTYPE_OFFSETS:
        return False
    code_and_bits = (ctypes.c_uint8 * 2).from_address(_pointer(capsule, name) + _DTYPE_OFFSETS[name])
    if found := code_and_bits[:] == [old, 16]:
        code_and_bits[0] = new
    return found


def export(data: Any, **options: Any) -> Any:
    """The capsule of a NumPy array."""
    if data.dtype != dtypes.bfloat16:
        return data.__dlpack__(**options)
    capsule = data.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _UINT, _BFLOAT)
    return capsule


class _Producer:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BFLOAT, _UINT)
        return capsule


def view(source: Any) -> Any:
    """A NumPy array on the memory of an object that exports DLPack."""
    data = np.from_dlpack(producer := _Producer(source))
    return data.view(dtypes.bfloat16) if producer.is_bfloat16 else data
