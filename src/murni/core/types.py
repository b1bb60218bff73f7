"""The static type of an array."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.dtypes import DType
from murni.core.sizes import Size, as_size

Shape = tuple[int, ...]  # While tracing, an entry may also be a `Size`.

_MAX_BYTES = 2**62  # Keeps every byte offset within a signed 64-bit integer.


class ArrayType:
    """A shape, a dtype, and whether the dtype is weak (it came from a Python number and gives way in promotion).

    Types are interned, so they compare and hash by identity.
    """

    __slots__ = ("dtype", "is_small", "is_symbolic", "ndim", "shape", "size", "weak")
    shape: Shape
    dtype: DType
    weak: bool
    is_small: bool
    is_symbolic: bool
    ndim: int
    size: int

    def __new__(cls, shape: Iterable[int], dtype: DType, weak: bool = False) -> "ArrayType":
        shape = tuple(shape)
        found = _interned.get((shape, dtype, weak))
        if found is not None:
            return found
        self = super().__new__(cls)
        self.shape, self.dtype, self.weak = tuple(map(as_size, shape)), np.dtype(dtype), weak
        self.ndim, self.size = len(shape), math.prod(self.shape)
        self.is_small, self.is_symbolic = self.dtype in dtypes.SMALL, Size in map(type, self.shape)
        if any(size < 0 for size in shape):
            raise TypeError(f"The shape {shape} has a negative size. Sizes must be zero or more.")
        if not self.is_symbolic and self.nbytes >= _MAX_BYTES:
            raise MemoryError(f"An array of type {self} is too large to address. Use a smaller shape.")
        return _interned.setdefault((self.shape, self.dtype, weak), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayType, (self.shape, self.dtype, self.weak)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def weak_type(self) -> bool:
        return self.weak

    @property
    def strong(self) -> "ArrayType":
        return ArrayType(self.shape, self.dtype) if self.weak else self

    def with_shape(self, shape: Iterable[int]) -> "ArrayType":
        return ArrayType(shape, self.dtype, self.weak)

    def with_dtype(self, dtype: DType, weak: bool = False) -> "ArrayType":
        return ArrayType(self.shape, dtype, weak)

    def __repr__(self) -> str:
        return f"{dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"


_interned: dict[tuple[Shape, DType, bool], ArrayType] = {}


def canonical_axis(axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return axis % ndim
