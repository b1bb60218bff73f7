"""Checks of the static arguments that many functions share."""

from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, host_data
from murni.core.errors import ConcretizationTypeError
from murni.core.sizes import as_size
from murni.core.source import at, user_source
from murni.core.tracing import Tracer, concrete_value
from murni.core.types import Shape, canonical_axis


def unwrapped(value: Any) -> Any:
    """The array behind an object that has `__jax_array__`, or else `value`."""
    return value.__jax_array__() if hasattr(value, "__jax_array__") else value


def as_integers(value: Any) -> tuple[int, ...]:
    """One integer, or a sequence of them, as a tuple."""
    if isinstance(value, tuple | list) or (hasattr(value, "__iter__") and getattr(value, "ndim", None) != 0):
        return tuple(map(as_size, value))
    return (as_size(value),)


def as_shape(value: Any) -> Shape:
    try:
        return as_integers(value)
    except TypeError as error:
        if type(error) is not TypeError:
            raise
        raise TypeError(f"A shape must be an integer or a sequence of integers, not {value!r:.80}.") from None


def canonical_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The distinct axes that `axis` names, counted from the front. None names them all."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    axes = tuple(canonical_axis(one, ndim) for one in as_integers(axis))
    if len(set(axes)) != len(axes):
        raise ValueError(f"There is a repeated axis in {axis}. Name each axis once.")
    return axes


def known(value: Any) -> Any:
    """The NumPy form of an argument that decides a shape, and so cannot be traced."""
    if not isinstance(value, Array):
        return value
    data = concrete_value(value)
    if data is None and isinstance(value, Tracer):
        value.__index__()  # Raises, and says where the value came from.
    return np.asarray(data)[()]


def refuse_out(name: str, out: Any) -> None:
    if out is not None:
        raise NotImplementedError(f"{name} cannot write to out=, because arrays are immutable. Use its result instead.")


def shape_data(value: Any, what: str, remedy: str = "Pass a Python or NumPy value.") -> NumpyArray:
    """The data of `value`, on which the shape of a result depends."""
    if not isinstance(value, Array):
        return host_data(value)
    data = concrete_value(value)
    if data is None:
        raise ConcretizationTypeError(
            f"The shape of the result depends on {what}, which is being traced. {remedy}{at(user_source())}"
        )
    return data


def static_size(value: Any, what: str) -> int:
    size = as_size(value)
    if size < 0:
        raise ValueError(f"{what} must be zero or more, not {size}.")
    return size


def require_vector(x: Array, what: str) -> None:
    if x.ndim != 1:
        raise ValueError(f"{what} must have one axis, but is {x.type}. Flatten it with .ravel().")


def refuse_in_place(name: str, inplace: bool) -> None:
    if inplace:
        raise ValueError(
            f"{name} cannot work in place, as arrays are immutable. Pass inplace=False and use its result."
        )


def choice(name: str, value: Any, *options: Any) -> Any:
    """`value`, which must be one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value
