"""Initialisers of weights: functions `(key, shape, dtype)`, and the functions that make them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from murni import numpy as mnp
from murni import random
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.source import at, user_source
from murni.core.types import Shape, canonical_axis
from murni.primitives.elementwise import complex_
from murni.primitives.slicing import pad
from murni.primitives.transcendental import cos, log1p, sin, sqrt
from murni.random._draw import parameter
from murni.random._keys import static_shape
from murni.transforms.jit.placement import place

__all__ = [
    "Initializer",
    "constant",
    "delta_orthogonal",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Axes = int | Sequence[int]

# The standard deviations of a real and of a complex standard normal, once they are cut off at a magnitude of 2.
_CUT_REAL = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
_CUT_COMPLEX = 0.9531116438049121

_FANS: dict[str, Callable[[float, float], float]] = {
    "fan_in": lambda fan_in, fan_out: fan_in,
    "fan_out": lambda fan_in, fan_out: fan_out,
    "fan_avg": lambda fan_in, fan_out: (fan_in + fan_out) / 2,
    "fan_geo_avg": lambda fan_in, fan_out: math.sqrt(fan_in * fan_out),
}


@runtime_checkable
class Initializer(Protocol):
    """A function that makes an array of `shape` from a key."""

    def __call__(self, key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array: ...


def _initializer(make: Callable[[Any, Shape, DType], Array], default: Any, scale: Any = None) -> Initializer:
    def initialize(key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
        named = default if dtype is None else dtype
        dtype = dtypes.explicit(float if named is None else named)
        values = make(key, static_shape("initializer", shape), dtype)
        if scale is not None:
            values = values * parameter("initializer", scale, dtype)
        return place(values, out_sharding, "An initialiser's out_sharding")

    return initialize


def _invalid(message: str) -> ValueError:
    return ValueError(f"initializer: {message}{at(user_source())}")


def constant(value: Any, dtype: Any = None) -> Initializer:
    """An initialiser that gives `value`, broadcast to the shape."""
    return _initializer(lambda key, shape, dtype: mnp.full(shape, value, dtype), dtype)


def zeros(key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    """The initialiser that gives zeros."""
    return constant(0)(key, shape, dtype, out_sharding)


def ones(key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    """The initialiser that gives ones."""
    return constant(1)(key, shape, dtype, out_sharding)


def uniform(scale: Any = 0.01, dtype: Any = None) -> Initializer:
    """An initialiser that draws uniformly from [0, scale)."""
    return _initializer(random.uniform, dtype, scale)


def normal(stddev: Any = 0.01, dtype: Any = None) -> Initializer:
    """An initialiser that draws normal values of mean 0."""
    return _initializer(random.normal, dtype, stddev)


def truncated_normal(stddev: Any = 0.01, dtype: Any = None, lower: Any = -2.0, upper: Any = 2.0) -> Initializer:
    """An initialiser that draws standard normal values between `lower` and `upper`, and multiplies by `stddev`."""
    return _initializer(lambda key, *type: random.truncated_normal(key, lower, upper, *type), dtype, stddev)


def _round_complex(key: Any, shape: Shape, dtype: DType, squared_radius: Callable[[Array], Array]) -> Array:
    """Complex values of uniform phase; `squared_radius` is the quantile function of their squared magnitude."""
    size, turn = (random.uniform(part, shape, dtypes.real_part(dtype)) for part in random.split(key))
    radius, angle = sqrt(squared_radius(size)), 2 * math.pi * turn
    return complex_(radius * cos(angle), radius * sin(angle))


def _of_unit_variance(distribution: str, key: Any, shape: Shape, dtype: DType) -> tuple[Array, float]:
    """Values, and the factor that brings their variance to 1."""
    if distribution == "normal":
        return random.normal(key, shape, dtype), 1
    if dtypes.kind(dtype) == "c":
        if distribution == "uniform":
            return _round_complex(key, shape, dtype, lambda u: 2 * u), 1
        return _round_complex(key, shape, dtype, lambda u: -log1p(math.expm1(-4) * u)), 1 / _CUT_COMPLEX
    if distribution == "uniform":
        return random.uniform(key, shape, dtype, -1, 1), math.sqrt(3)
    return random.truncated_normal(key, -2, 2, shape, dtype), 1 / _CUT_REAL


def _extent(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[canonical_axis(i, len(shape))] for i in (axes if isinstance(axes, Sequence) else [axes]))


def variance_scaling(
    scale: Any,
    mode: str,
    distribution: str,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: Any = None,
) -> Initializer:
    """An initialiser of variance `scale / fan`, from a "truncated_normal", "normal" or "uniform" distribution.

    The fan is the number of inputs ("fan_in") or of outputs ("fan_out"), or their arithmetic ("fan_avg") or geometric
    ("fan_geo_avg") mean. Axes that are not named are a receptive field, and multiply both.
    """
    if mode not in _FANS:
        raise _invalid(f"mode is one of {', '.join(_FANS)}, not {mode!r}.")
    if distribution not in ("truncated_normal", "normal", "uniform"):
        raise _invalid(f"distribution is one of truncated_normal, normal, uniform, not {distribution!r}.")

    def make(key: Any, shape: Shape, dtype: DType) -> Array:
        if len(shape) < 2 and in_axis == -2:
            raise _invalid(f"the shape {shape} has no input and output axes. Name them with in_axis and out_axis.")
        values, factor = _of_unit_variance(distribution, key, shape, dtype)
        if not values.size:
            return values
        weights = values.size / _extent(shape, batch_axis)
        fan = _FANS[mode](weights / _extent(shape, out_axis), weights / _extent(shape, in_axis))
        return values * parameter("initializer", factor * (scale / fan) ** 0.5, dtype)

    return _initializer(make, dtype)


def glorot_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Truncated normal values of variance 2 / (fan_in + fan_out)."""
    return variance_scaling(1.0, "fan_avg", "truncated_normal", in_axis, out_axis, batch_axis, dtype)


def glorot_uniform(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Uniform values of variance 2 / (fan_in + fan_out)."""
    return variance_scaling(1.0, "fan_avg", "uniform", in_axis, out_axis, batch_axis, dtype)


def lecun_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Truncated normal values of variance 1 / fan_in."""
    return variance_scaling(1.0, "fan_in", "truncated_normal", in_axis, out_axis, batch_axis, dtype)


def lecun_uniform(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Uniform values of variance 1 / fan_in."""
    return variance_scaling(1.0, "fan_in", "uniform", in_axis, out_axis, batch_axis, dtype)


def he_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Truncated normal values of variance 2 / fan_in."""
    return variance_scaling(2.0, "fan_in", "truncated_normal", in_axis, out_axis, batch_axis, dtype)


def he_uniform(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = (), dtype: Any = None) -> Initializer:
    """Uniform values of variance 2 / fan_in."""
    return variance_scaling(2.0, "fan_in", "uniform", in_axis, out_axis, batch_axis, dtype)


xavier_normal, xavier_uniform, kaiming_normal, kaiming_uniform = glorot_normal, glorot_uniform, he_normal, he_uniform


def _orthogonal(key: Any, shape: Shape, dtype: DType, column_axis: int) -> Array:
    if len(shape) < 2:
        raise _invalid(f"an orthogonal array needs two axes or more, not the shape {shape}.")
    axis = canonical_axis(column_axis, len(shape))
    others = shape[:axis] + shape[axis + 1 :]
    if not math.prod(shape):
        return mnp.zeros(shape, dtype)
    matrix = random.orthogonal(key, math.prod(others), (), dtype, shape[axis])
    return mnp.moveaxis(matrix.reshape(*others, shape[axis]), -1, axis)


def orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """An initialiser that gives `scale` times a random orthogonal matrix; all other axes form its rows."""
    return _initializer(lambda key, shape, dtype: _orthogonal(key, shape, dtype, column_axis), dtype, scale)


def delta_orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
    """An initialiser of convolution kernels [*space, in, out]: orthogonal at the centre, and zero elsewhere."""

    def make(key: Any, shape: Shape, dtype: DType) -> Array:
        if len(shape) not in (3, 4, 5) or shape[-1] < shape[-2]:
            raise _invalid(f"it needs one to three spatial axes, then inputs, then no fewer outputs, not {shape}.")
        centre = _orthogonal(key, shape[-2:], dtype, column_axis).reshape((1,) * (len(shape) - 2) + shape[-2:])
        return pad(centre, 0, [((size - 1) // 2, size // 2, 0) for size in shape[:-2]] + [(0, 0, 0)] * 2)

    return _initializer(make, dtype, scale)
