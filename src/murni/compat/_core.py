"""`jax.core`: abstract values, as views of Murni's types."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.compat._sharding import NO_MESH
from murni.core import dtypes
from murni.core.array import Array, is_array_like, type_of
from murni.core.errors import ConcretizationTypeError
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.core.tracing import Tracer, concrete_value
from murni.core.types import ArrayType
from murni.dtypes import prng_key
from murni.transforms.shapes import ShapeDtypeStruct

__all__ = [
    "AbstractValue", "ShapedArray", "Tracer", "concrete_or_error", "get_aval", "is_concrete",
    "is_constant_dim", "mapped_aval", "primal_dtype_to_tangent_dtype", "unmapped_aval", "valid_jaxtype",
]  # fmt: skip


class ShapedArray(ShapeDtypeStruct):
    """The type of an array. Unlike Murni's own, it may have the dtype float0."""

    __slots__ = ()

    def __init__(self, shape: Sequence[int], dtype: Any, weak_type: bool = False, *, sharding: Any = None) -> None:
        sharding = sharding or NamedSharding(NO_MESH, PartitionSpec(*[None] * len(shape)))
        super().__init__(shape, dtype, sharding=sharding, weak_type=weak_type)

    def update(self, **changes: Any) -> "ShapedArray":
        return ShapedArray(**{"shape": self.shape, "dtype": self.dtype, "weak_type": self.weak_type} | changes)

    def normalize(self) -> "ShapedArray":
        return self.strip_weak_type()

    def strip_weak_type(self) -> "ShapedArray":
        return self.update(weak_type=False)

    def to_tangent_aval(self) -> "ShapedArray":
        return self if dtypes.is_inexact(self.dtype) else self.update(dtype=dtypes.float0, weak_type=False)

    at_least_vspace = to_tangent_aval

    def str_short(self, short_dtypes: bool = False) -> str:
        return f"{dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"

    __str__ = str_short

    def __repr__(self) -> str:
        return f"ShapedArray({self}{', weak_type=True' * self.weak_type})"


AbstractValue = ShapedArray


class KeyDType:
    """The dtype of random keys, with JAX's name and type. NumPy reads it as the dtype that holds them."""

    dtype, name, type, itemsize, kind = dtypes.key, dtypes.name(dtypes.key), prng_key, dtypes.key.itemsize, "V"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyDType) or (isinstance(other, np.dtype) and other == dtypes.key)

    def __hash__(self) -> int:
        return hash(dtypes.key)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return "KEY"


KEY = KeyDType()


def dtype_of(x: Array) -> Any:
    dtype = x.type.dtype
    return KEY if dtype.type is np.void and dtype == dtypes.key else dtype


def get_aval(x: Any) -> ShapedArray:
    """The type of an array, of a number, or of anything that describes one."""
    described = isinstance(x, ShapeDtypeStruct | ArrayType) or getattr(x, "dtype", None) is dtypes.float0
    x = x if described else type_of(x)
    return ShapedArray(x.shape, x.dtype, getattr(x, "weak_type", False))


def array_type(aval: Any) -> ArrayType:
    return ArrayType(aval.shape, dtypes.explicit(aval.dtype), getattr(aval, "weak_type", False))


def mapped_aval(size: int, axis: int | None, aval: ShapedArray) -> ShapedArray:
    return aval if axis is None else aval.update(shape=aval.shape[:axis] + aval.shape[axis + 1 :])


def unmapped_aval(size: int, axis: int | None, aval: ShapedArray) -> ShapedArray:
    return aval if axis is None else aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis:]))


def primal_dtype_to_tangent_dtype(primal_dtype: Any) -> Any:
    return ShapedArray((), primal_dtype).to_tangent_aval().dtype


def valid_jaxtype(x: Any) -> bool:
    return is_array_like(x)


def is_concrete(x: Any) -> bool:
    return not isinstance(x, Tracer) or concrete_value(x) is not None


def is_constant_dim(d: Any) -> bool:
    try:
        operator.index(d)
    except TypeError:
        return False
    return True


def concrete_or_error(force: Any, val: Any, context: str = "") -> Any:
    if not is_concrete(val):
        raise ConcretizationTypeError(f"The value of {val!r} is needed, but it is being traced. {context}")
    while isinstance(val, Tracer):
        val = val.known_value()
    return val if force is None else force(val)
