"""What layers share: checks of their arguments, and their initial weights."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni import numpy as jnp
from murni import random
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.source import at, user_source


def invalid(layer: Any, problem: str) -> ValueError:
    return ValueError(f"{type(layer).__name__}: {problem}{at(user_source())}")


def size(layer: Any, name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or operator.index(value) < least:
        raise invalid(layer, f"{name} must be an integer of at least {least}, not {value!r}.")
    return operator.index(value)


def per_axis(layer: Any, name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * count
    if len(values) != count:
        raise invalid(layer, f"{name} must be one integer or {count} of them, not {value!r}.")
    return tuple(size(layer, name, item, least) for item in values)


def padding_pairs(layer: Any, padding: Any, count: int) -> tuple[tuple[int, ...], ...]:
    """(before, after) for each axis, from one number, or a number or a pair for each axis."""
    values = tuple(padding) if isinstance(padding, Sequence) else (padding,) * count
    if len(values) != count:
        raise invalid(layer, f"padding must be one integer, or {count} integers or pairs, not {padding!r}.")
    return tuple(per_axis(layer, "padding", item, 2, least=0) for item in values)


def example(layer: Any, x: Any, *shape: int | str, name: str = "input") -> Array:
    """`x` as an Array, if it has this shape. A string stands for any size."""
    x = as_array(x)
    if x.ndim != len(shape) or any(not isinstance(n, str) and n != found for n, found in zip(shape, x.shape)):
        remedy = " A layer takes one example: use murni.vmap for a batch or a sequence." * (x.ndim > len(shape))
        raise invalid(layer, f"its {name} must have the shape [{','.join(map(str, shape))}], but is {x.type}.{remedy}")
    return x


def uniform(key: Array, shape: Sequence[int], fan_in: int, dtype: Any) -> Array:
    """Weights within 1 / sqrt(fan_in) of zero, as PyTorch and Equinox draw them."""
    dtype, bound = dtypes.explicit_or_float(dtype), 1 / math.sqrt(max(fan_in, 1))
    if dtypes.kind(dtype) == "c":
        real, imaginary = (uniform(part, shape, fan_in, dtypes.real_part(dtype)) for part in random.split(key))
        return (real + 1j * imaginary).astype(dtype)
    return random.uniform(key, tuple(shape), dtype, -bound, bound)


def widened(x: Array) -> Array:
    """`x` in a type that is fit for statistics: at least float32."""
    return x.astype(dtypes.computed_in(dtypes.to_inexact(x.dtype)))


def squared(x: Array) -> Array:
    """The squared magnitude, which is real."""
    return jnp.real(x * jnp.conj(x)) if dtypes.kind(x.dtype) == "c" else x * x


def filled(shape: Sequence[int], value: float, dtype: Any) -> Array:
    return jnp.asarray(np.full(shape, value), dtypes.explicit_or_float(dtype))
