"""Layers whose buffers change in a call. The model holds their first values, and an `nn.State` all later ones."""

import dataclasses
import math
from typing import Any, TypeVar

from murni import lax, nn
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.nn._editing import map_modules
from murni.nn._layer_tools import filled, invalid, widened
from murni.nn._module import with_parts

T = TypeVar("T")


class Stateful(nn.StatefulLayer):
    """A layer whose state starts from its fields that are declared as `nn.buffer(metadata={"state": True})`."""

    def initial_state(self) -> dict[str, Array]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.metadata.get("state")}

    def read_buffer(self, state: nn.State | None, name: str) -> Array:
        """The buffer's value in `state`, or without one, in the model."""
        return getattr(self, name) if state is None else self.read(state)[name]

    def write_buffers(self, state: nn.State | None, /, **values: Array) -> nn.State:
        if state is None:
            raise invalid(
                self,
                f"this call changes {', '.join(values)}, so it needs a state. Use `model, state = nn.init_state(model)`"
                " and `y, state = model(x, state=state)`, or call nn.inference_mode(model).",
            )
        return self.write(state, self.read(state) | lax.stop_gradient(values))


def with_state(model: T, state: nn.State) -> T:
    """A copy of `model` whose buffers have their values in `state`, so that inference needs no state."""
    return map_modules(lambda _, m: with_parts(m, m.read(state)) if isinstance(m, Stateful) else m, model)


class BatchNorm(Stateful):
    """PyTorch's batch norm, on a whole [batch, channels, ...] array and with its running statistics as buffers.

    `momentum` is PyTorch's: the share of the new statistics, or None for their plain average.
    """

    weight: Array | None
    bias: Array | None
    running_mean: Array = nn.buffer(metadata={"state": True})
    running_var: Array = nn.buffer(metadata={"state": True})
    num_batches_tracked: Array = nn.buffer(metadata={"state": True})
    eps: float
    momentum: float | None
    inference: bool

    def __init__(
        self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, dtype: Any = None
    ) -> None:
        self.running_mean, self.running_var = filled([channels], 0, dtype), filled([channels], 1, dtype)
        self.weight = filled([channels], 1, dtype) if affine else None
        self.bias = filled([channels], 0, dtype) if affine else None
        self.num_batches_tracked = jnp.zeros((), dtypes.int64)
        self.eps, self.momentum, self.inference = eps, momentum, False

    def __call__(self, x: Array, state: nn.State | None = None) -> tuple[Array, nn.State | None]:
        mean, variance = self.read_buffer(state, "running_mean"), self.read_buffer(state, "running_var")
        if x.shape[1:2] != mean.shape:
            raise invalid(self, f"its input must have the shape [batch,{mean.shape[0]},...], but is {x.type}.")
        wide, axes, spread = widened(x), (0, *range(2, x.ndim)), (..., *[None] * (x.ndim - 2))
        if self.inference:
            centred = wide - mean[spread]
        else:
            count, batches = math.prod(x.shape[axis] for axis in axes), self.read_buffer(state, "num_batches_tracked")
            if count < 2:
                raise invalid(self, "training needs more than one value for each channel. Use a larger batch.")
            old_mean, old_variance, mean = mean, variance, wide.mean(axes)
            centred = wide - mean[spread]
            variance = (centred * centred).mean(axes)
            share = 1 / (batches + 1).astype(wide.dtype) if self.momentum is None else self.momentum
            state = self.write_buffers(
                state,
                running_mean=(1 - share) * old_mean + share * mean,
                running_var=(1 - share) * old_variance + share * count / (count - 1) * variance,
                num_batches_tracked=batches + 1,
            )
        scale = lax.rsqrt(widened(variance) + self.eps)
        y = centred * (scale if self.weight is None else scale * self.weight)[spread]
        return (y if self.bias is None else y + self.bias[spread]).astype(x.dtype), state
