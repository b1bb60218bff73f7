"""What the families of this package share."""

import operator
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.core.errors import ConcretizationTypeError
from murni.core.source import at, user_source
from murni.core.tracing import concrete_value
from murni.primitives.shapes import iota

NEEDS_SIZE = "Pass size=, the static length of the result."


def known(value: Any, what: str, remedy: str = "Pass a Python or NumPy value.") -> NumpyArray:
    """The data of `value`, on which the shape of a result depends."""
    if not isinstance(value, Array):
        return np.asarray(value)
    data = concrete_value(value)
    if data is None:
        raise ConcretizationTypeError(
            f"The shape of the result depends on {what}, which is being traced. {remedy}{at(user_source())}"
        )
    return data


def static_size(value: Any, what: str) -> int:
    size = operator.index(value)
    if size < 0:
        raise ValueError(f"{what} must be zero or more, not {size}.")
    return size


def counting(size: int) -> Array:
    """0, 1, ..., size - 1, in the default integer type."""
    return iota(dtypes.default_int(), (size,), 0)


def require_vector(x: Array, what: str) -> None:
    if x.ndim != 1:
        raise ValueError(f"{what} must have one axis, but is {x.type}. Flatten it with .ravel().")


def require_choice(value: Any, choices: tuple[Any, ...], what: str) -> None:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def refuse_in_place(name: str, inplace: bool) -> None:
    if inplace:
        raise ValueError(
            f"{name} cannot work in place, as arrays are immutable. Pass inplace=False and use its result."
        )
