"""Comparisons, operations on bits, and choices between tensors."""

from collections.abc import Callable

import murni.numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.torch.aten._operands import Operand, cast, promote
from murni.torch.aten._registry import named, operator


def _promoting(name: str, function: Callable[[Array, Array], Array], *overloads: str) -> None:
    def binary(self: Operand, other: Operand) -> Array:
        return function(*promote(self, other))

    named(name, binary, *overloads)


_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
for _name, _long in (_COMPARISONS | {"ge": "greater_equal"}).items():
    _promoting(_name, getattr(jnp, _long), ".Tensor", ".Scalar")
for _name in ("and", "or", "xor"):
    _promoting(f"logical_{_name}", getattr(jnp, f"logical_{_name}"))
    _methods = (f"__{_name}__.Tensor", f"__{_name}__.Scalar")
    _promoting(f"bitwise_{_name}", getattr(jnp, f"bitwise_{_name}"), ".Tensor", ".Scalar", *_methods)
for _name in ("left", "right"):
    _methods = (f"__{_name[0]}shift__.Tensor", f"__{_name[0]}shift__.Scalar")
    _promoting(f"bitwise_{_name}_shift", getattr(jnp, f"{_name}_shift"), ".Tensor", ".Tensor_Scalar", *_methods)


@operator()
def isclose(self: Array, other: Array, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    return jnp.isclose(self, other, rtol, atol, equal_nan)


@operator(".Tensor_Tensor")
def isin(elements: Array, test_elements: Array, *, assume_unique: bool = False, invert: bool = False) -> Array:
    x, candidates = promote(elements, test_elements)
    return jnp.isin(x, candidates, invert=invert)


@operator(".self", ".ScalarSelf", ".ScalarOther", ".Scalar")
def where(condition: Array, self: Operand, other: Operand) -> Array:
    return jnp.where(cast(condition, dtypes.bool_), *promote(self, other))


@operator(".Scalar", ".Tensor")
def masked_fill(self: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(cast(mask, dtypes.bool_), cast(value, self.dtype), self)


@operator()
def tril(self: Array, diagonal: int = 0) -> Array:
    return jnp.tril(self, diagonal)


@operator()
def triu(self: Array, diagonal: int = 0) -> Array:
    return jnp.triu(self, diagonal)
