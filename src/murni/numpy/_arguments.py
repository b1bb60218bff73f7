"""Checks of the static arguments that many functions share."""

import operator
from typing import Any

import numpy as np

from murni.core.array import Array
from murni.core.tracing import Tracer, concrete_value
from murni.core.types import Shape, canonical_axis


def as_integers(value: Any) -> tuple[int, ...]:
    """One integer, or a sequence of them, as a tuple."""
    if isinstance(value, tuple | list) or (hasattr(value, "__iter__") and getattr(value, "ndim", None) != 0):
        return tuple(map(operator.index, value))
    return (operator.index(value),)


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
