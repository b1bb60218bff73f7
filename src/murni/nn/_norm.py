"""Normalisation layers. Statistics are taken in at least float32."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.lax._norms import normalised
from murni.nn._layer_tools import example, filled, invalid, size, squared, widened
from murni.nn._module import Module
from murni.nn._state import State, StatefulLayer
from murni.primitives.axes import named_axes


def _standardised(x: Array, eps: float, axis: int | None = None) -> Array:
    return normalised(x - jnp.mean(x, axis, keepdims=True), range(x.ndim) if axis is None else [axis], eps)


def _affine(layer: Any, y: Array, original: Array, per_channel: bool = False) -> Array:
    """Scale and shift `y`, and give it the floating type of the layer's input."""
    axes = (..., *[None] * (y.ndim - 1) * per_channel)
    y = y if layer.weight is None else y * layer.weight[axes]
    y = y if layer.bias is None else y + layer.bias[axes]
    return y.astype(original.dtype) if original.dtype in dtypes.NARROW_FLOATS else y


def _channels_first(layer: Any, x: Any, channels: int | None) -> Array:
    x = as_array(x)
    return example(layer, x, "channels" if channels is None else channels, *["any"] * (x.ndim - 1))


class _WholeNorm(Module):
    weight: Array | None
    bias: Array | None
    shape: tuple[int, ...]
    eps: float

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: Any = None,
    ) -> None:
        self.shape = tuple(size(self, "shape", n) for n in (shape if isinstance(shape, Sequence) else [shape]))
        self.weight = filled(self.shape, 1, dtype) if use_weight else None
        self.bias = filled(self.shape, 0, dtype) if use_bias else None
        self.eps = eps


class LayerNorm(_WholeNorm):
    """Gives an array of `shape` zero mean and unit variance, then scales and shifts each element."""

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = example(self, x, *self.shape)
        return _affine(self, _standardised(widened(x), self.eps), x)


class RMSNorm(_WholeNorm):
    """Divides an array of `shape` by its root mean square, then scales and shifts each element."""

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = example(self, x, *self.shape)
        return _affine(self, normalised(widened(x), range(x.ndim), self.eps), x)


class GroupNorm(Module):
    """Standardises `groups` runs of the channels of a [channels, ...] array, then scales and shifts each channel."""

    weight: Array | None
    bias: Array | None
    groups: int
    channels: int | None
    eps: float

    def __init__(
        self,
        groups: int,
        channels: int | None = None,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        dtype: Any = None,
    ) -> None:
        self.groups, self.eps, self.weight, self.bias = size(self, "groups", groups), eps, None, None
        self.channels = None if channels is None and not channelwise_affine else size(self, "channels", channels)
        if self.channels is not None:
            self._require_whole_groups(self.channels)
            if channelwise_affine:
                self.weight, self.bias = filled([self.channels], 1, dtype), filled([self.channels], 0, dtype)

    def _require_whole_groups(self, channels: int) -> None:
        if channels % self.groups:
            raise invalid(self, f"{channels} channels do not divide into {self.groups} groups.")

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x = _channels_first(self, x, self.channels)
        self._require_whole_groups(x.shape[0])
        grouped = _standardised(widened(x).reshape(self.groups, x.size // self.groups), self.eps, axis=1)
        return _affine(self, grouped.reshape(x.shape), x, per_channel=True)


class BatchNorm(StatefulLayer):
    """Standardises each channel of a [channels, ...] array over its other axes and the batch, as PyTorch does.

    The batch is the `vmap` named `axis_name`; give the state `in_axes=None` and `out_axes=None`. `momentum` is the
    share of the old running statistics that is kept, so 0.9 here is PyTorch's 0.1.
    """

    weight: Array | None
    bias: Array | None
    input_size: int
    axis_name: tuple[Hashable, ...]
    eps: float
    momentum: float
    inference: bool
    state_dtype: Any

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable | Sequence[Hashable],
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.9,
        inference: bool = False,
        dtype: Any = None,
        mode: str = "batch",
    ) -> None:
        if mode != "batch":
            raise invalid(self, f"training always normalises by the batch, so mode must be 'batch', not {mode!r}.")
        if not 0 <= momentum <= 1:
            raise invalid(self, f"momentum must lie between 0 and 1, not {momentum}.")
        self.input_size = size(self, "input_size", input_size)
        self.weight = filled([input_size], 1, dtype) if channelwise_affine else None
        self.bias = filled([input_size], 0, dtype) if channelwise_affine else None
        self.axis_name = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
        self.eps, self.momentum, self.inference = eps, momentum, inference
        self.state_dtype = dtypes.computed_in(dtypes.explicit_or_float(dtype)).name

    def initial_state(self) -> dict[str, Array]:
        shape, dtype = [self.input_size], self.state_dtype
        return {"running_mean": filled(shape, 0, dtype), "running_var": filled(shape, 1, dtype)}

    def __call__(
        self, x: Any, state: State, *, key: Array | None = None, inference: bool | None = None
    ) -> tuple[Array, State]:
        x, running = _channels_first(self, x, self.input_size), self.read(state)
        wide, axes, spread = widened(x), tuple(range(1, x.ndim)), (..., *[None] * (x.ndim - 1))
        if self.inference if inference is None else inference:
            centred, variance = wide - running["running_mean"][spread], running["running_var"]
        else:
            count = self._batch_size() * math.prod(x.shape[1:])
            if count < 2:
                raise invalid(self, "training needs more than one value for each channel. Use a larger batch.")
            mean = lax.pmean(jnp.mean(wide, axes), self.axis_name)
            centred = wide - mean[spread]
            variance = lax.pmean(jnp.mean(squared(centred), axes), self.axis_name)
            seen = lax.stop_gradient({"running_mean": mean, "running_var": variance * (count / (count - 1))})
            kept = self.momentum
            state = self.write(state, {name: kept * running[name] + (1 - kept) * seen[name] for name in seen})
        return _affine(self, centred * lax.rsqrt(variance + self.eps)[spread], x, per_channel=True), state

    def _batch_size(self) -> int:
        sizes = dict(reversed(named_axes()))
        for name in self.axis_name:
            if name not in sizes:
                raise invalid(self, f"train inside vmap(..., axis_name={name!r}), or call nn.inference_mode(model).")
        return math.prod(sizes[name] for name in self.axis_name)
