"""Pooling over the spatial axes of one [channels, *space] example. Windows are placed as PyTorch places them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import is_symbolic, surely
from murni.nn._layer_tools import example, invalid, padding_pairs, per_axis, widened
from murni.nn._module import Module


class _Pool(Module):
    _rank = 0
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, ...], ...]
    use_ceil: bool

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | Sequence[tuple[int, int]] = 0,
        use_ceil: bool = False,
    ) -> None:
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, self._rank)
        self.stride = per_axis(self, "stride", stride, self._rank)
        self.padding, self.use_ceil = padding_pairs(self, padding, self._rank), use_ceil
        if any(max(pair) >= k for pair, k in zip(self.padding, self.kernel_size)):
            raise invalid(self, f"padding, {padding}, must be less than kernel_size, {kernel_size}.")

    def _overhangs(self, x: Array) -> list[int]:
        """How far the last window reaches beyond the padded input, along each axis. Along a symbolic one, at most."""
        overhangs = []
        for n, k, stride, (before, after) in zip(x.shape[1:], self.kernel_size, self.stride, self.padding):
            room = n + before + after - k
            most = min(stride, k - after) - 1 if self.use_ceil else 0  # A window must start within the data.
            if room + most < 0:
                raise invalid(self, f"its window does not fit into its {x.type} input. Use a smaller kernel_size.")
            overhangs.append(most if is_symbolic(n) else max(most - (room + most) % stride, 0))
        return overhangs

    def _reduced(self, x: Array, start: Any, operation: Any) -> Array:
        pairs = [(before, after + extra) for (before, after), extra in zip(self.padding, self._overhangs(x))]
        window, stride = (1, *self.kernel_size), (1, *self.stride)
        return lax.reduce_window(x, np.array(start, x.dtype), operation, window, stride, [(0, 0), *pairs])


def _checked(layer: Any, x: Any) -> Array:
    return example(layer, x, "channels", *["size"] * layer._rank)


def _along(values: Any, axis: int, ndim: int) -> Any:
    return values.reshape(values.shape + (1,) * (ndim - 1 - axis))


def _library(length: Any) -> Any:
    """What computes places along an axis of this length: NumPy makes constants of them, if it is known."""
    return jnp if is_symbolic(length) else np


class _MaxPool(_Pool):
    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = _checked(self, x)
        return self._reduced(x, dtypes.lowest(x.dtype), lax.max)


class _AvgPool(_Pool):
    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = _checked(self, x)
        sums, counts = self._reduced(widened(x), 0, lax.add), np.ones(())
        for axis, (k, extra) in enumerate(zip(self.kernel_size, self._overhangs(x)), 1):
            if extra:
                xp, length = _library(x.shape[axis]), x.shape[axis] + sum(self.padding[axis - 1])
                k = _along(xp.minimum(length - xp.arange(sums.shape[axis]) * self.stride[axis - 1], k), axis, x.ndim)
            counts = counts * k
        return (sums / jnp.asarray(counts, sums.dtype)).astype(dtypes.to_inexact(x.dtype))


class _AdaptivePool(Module):
    _rank = 0
    target_shape: tuple[int, ...]

    def __init__(self, target_shape: int | Sequence[int]) -> None:
        self.target_shape = per_axis(self, "target_shape", target_shape, self._rank)

    def _windows(self, x: Array, axis: int, fill: Any) -> tuple[Array, Any]:
        """`x` with `axis` split into [windows, their elements], filled up to one length; and their true lengths."""
        length, count = x.shape[axis], self.target_shape[axis - 1]
        if length == 0:
            raise invalid(self, f"its {x.type} input is empty.")
        if surely(length % count, 0):
            return x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]), length // count
        xp = _library(length)
        starts, ends = xp.arange(count) * length // count, -(-xp.arange(1, count + 1) * length // count)
        places = starts[:, None] + xp.arange((length - 2) // count + 2 if is_symbolic(length) else max(ends - starts))
        windows = jnp.take(x, xp.minimum(places, length - 1), axis=axis, mode="clip")
        inside = _along(places < ends[:, None], axis, x.ndim)
        return jnp.where(inside, windows, np.array(fill, x.dtype)), _along(ends - starts, axis, x.ndim)


class _AdaptiveMaxPool(_AdaptivePool):
    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = _checked(self, x)
        for axis in range(1, x.ndim):
            x = self._windows(x, axis, dtypes.lowest(x.dtype))[0].max(axis + 1)
        return x


class _AdaptiveAvgPool(_AdaptivePool):
    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = _checked(self, x)
        y = widened(x)
        for axis in range(1, x.ndim):
            windows, lengths = self._windows(y, axis, 0)
            y = windows.sum(axis + 1) / jnp.asarray(lengths, y.dtype)
        return y.astype(dtypes.to_inexact(x.dtype))


class MaxPool1d(_MaxPool):
    """The largest value in each window of [channels, length]. The default stride is 1."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window of [channels, height, width]. The default stride is 1."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest value in each window of [channels, depth, height, width]. The default stride is 1."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of [channels, length], padding included. The default stride is 1."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of [channels, height, width], padding included. The default stride is 1."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of [channels, depth, height, width], padding included. The default stride is 1."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Shrinks [channels, length] to `target_shape` by maxima."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Shrinks [channels, height, width] to `target_shape` by maxima."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Shrinks [channels, depth, height, width] to `target_shape` by maxima."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Shrinks [channels, length] to `target_shape` by means."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Shrinks [channels, height, width] to `target_shape` by means."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Shrinks [channels, depth, height, width] to `target_shape` by means."""

    _rank = 3
