"""Resampling images, or any arrays, one axis at a time."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.lax._common import axes_of, require, sizes_of
from murni.primitives.indexing import gather
from murni.primitives.products import dot
from murni.primitives.shapes import move_axis

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    """How values between the samples are made."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5  # Without antialiasing: a sharper kernel, and edges that repeat.
    AREA = 6

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        """The method of this name. The prefixes "bi" and "tri" are allowed for the linear and cubic ones."""
        names = {method.name.lower().replace("_", "-"): method for method in ResizeMethod}
        names |= {prefix + name: names[name] for prefix in ("bi", "tri") for name in ("linear", "cubic")}
        names |= {"triangle": ResizeMethod.LINEAR, "bicubic-pytorch": ResizeMethod.CUBIC_PYTORCH}
        require(s in names, f"The method must be one of {list(names)}, not {s!r}.", ValueError)
        return names[s]


def _method(method: Any) -> ResizeMethod:
    return method if isinstance(method, ResizeMethod) else ResizeMethod.from_string(method)


def _cubic(slope: float, distance: Array) -> Array:
    """The cubic of Keys (1981), which has this slope at a distance of one."""
    near = (distance - 1) * ((slope + 2) * distance**2 - distance - 1)
    far = slope * (distance - 1) * (distance - 2) ** 2
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))


def _lanczos(radius: int, distance: Array) -> Array:
    angle = math.pi * distance
    windowed = radius * jnp.sin(angle) * jnp.sin(angle / radius) / angle**2
    return jnp.where(distance > radius, 0, jnp.where(distance > 1e-3, windowed, 1))


_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda distance: jnp.maximum(0, 1 - distance),
    ResizeMethod.LANCZOS3: functools.partial(_lanczos, 3),
    ResizeMethod.LANCZOS5: functools.partial(_lanczos, 5),
    ResizeMethod.CUBIC: functools.partial(_cubic, -0.5),
    ResizeMethod.CUBIC_PYTORCH: functools.partial(_cubic, -0.5),
}
_REACH = 2  # How far the cubic kernel extends.


def _normalised(weights: Array) -> Array:
    total = weights.sum(0)
    return jnp.where(abs(total) > 1000 * float(np.finfo(np.float32).eps), weights / total, 0)


def _weights(size: int, count: int, step: Array, shift: Any, method: ResizeMethod, antialias: bool) -> Array:
    """The share of each of `size` old pixels in each of `count` new ones, which are `step` old pixels wide."""
    centres = (jnp.arange(count, dtype=step.dtype) + 0.5 - shift) * step - 0.5
    offsets = jnp.arange(size, dtype=step.dtype)[:, None] - centres
    if method is ResizeMethod.AREA:
        weights = jnp.maximum(jnp.minimum(offsets + 0.5, step / 2) - jnp.maximum(offsets - 0.5, -step / 2), 0)
    elif method is ResizeMethod.CUBIC_PYTORCH and not antialias:  # The edge pixels repeat for a kernel's reach.
        positions = jnp.arange(-_REACH, size + _REACH)
        distances = abs(positions.astype(step.dtype)[:, None] - centres)
        weights = jnp.zeros_like(offsets).at[jnp.clip(positions, 0, size - 1)].add(_cubic(-0.75, distances))
        return _normalised(weights)
    else:
        weights = _KERNELS[method](abs(offsets) / (jnp.maximum(step, 1) if antialias else 1))
    return jnp.where((centres >= -0.5) & (centres <= size - 0.5), _normalised(weights), 0)


def _resampled(x: Array, axis: int, count: int, step: Any, shift: Any, method: ResizeMethod, antialias: bool) -> Array:
    step = jnp.asarray(step, dtypes.computed_in(dtypes.real_part(x.dtype)))
    weights = _weights(x.shape[axis], count, step, shift, method, antialias).astype(x.dtype)
    labels = ["new" if other == axis else other for other in range(x.ndim)]
    return dot(x, weights, range(x.ndim), [axis, "new"], labels)


def _prepared(image: Any, shape: Sequence[int]) -> tuple[Array, tuple[int, ...]]:
    x, shape = as_array(image), sizes_of(shape)
    fits = len(shape) == x.ndim and min(shape, default=0) >= 0
    require(fits, f"The shape {shape} needs a size for each axis of {x.type}, batch and channels too.", ValueError)
    return x, shape


def scale_and_translate(
    image: Any,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: Any,
    translation: Any,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = None,
) -> Array:
    """`image` with each point p of `spatial_dims` moved to p * scale + translation, and zeros outside it.

    The first pixel's centre is at 0.5. `antialias` widens the kernel when shrinking.
    """
    (x, shape), method = _prepared(image, shape), _method(method)
    axes, scale, translation = axes_of(spatial_dims, x.ndim), jnp.asarray(scale), jnp.asarray(translation)
    require(method is not ResizeMethod.NEAREST, "Only resize has the nearest-neighbour method.", ValueError)
    require(
        scale.shape == translation.shape == (len(axes),), "Give a scale and a translation for each axis.", ValueError
    )
    x = x.astype(dtypes.to_inexact(x.dtype))
    for number, axis in enumerate(axes):
        x = _resampled(x, axis, shape[axis], 1 / scale[number], translation[number], method, antialias)
    return x


def resize(
    image: Any, shape: Sequence[int], method: str | ResizeMethod, antialias: bool = True, precision: Any = None
) -> Array:
    """`image` resampled to `shape`, which has a size for every axis. Only "nearest" keeps an integer dtype."""
    (x, shape), method = _prepared(image, shape), _method(method)
    if method is not ResizeMethod.NEAREST:
        x = x.astype(dtypes.to_inexact(x.dtype))
    for axis, (size, count) in enumerate(zip(x.shape, shape)):
        if size == count:
            continue
        if method is ResizeMethod.NEAREST:
            nearest = (2 * np.arange(count) + 1) * size // max(2 * count, 1)
            x = move_axis(gather(x, [nearest], [axis]), 0, axis)
        else:
            x = _resampled(x, axis, count, size / max(count, 1), 0, method, antialias)
    return x
