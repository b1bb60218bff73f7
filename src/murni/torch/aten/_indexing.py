"""Reading at positions that are data. A position out of range raises IndexError, under `jit` too."""

from collections.abc import Sequence
from typing import Any

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.numpy._arguments import shape_data
from murni.torch.aten._operands import axis_of, cast, require
from murni.torch.aten._registry import operator

Indices = Sequence[Array | None]


def subscript(indices: Indices) -> tuple[Any, ...]:
    """PyTorch's list of indices as NumPy's. None takes a whole dimension, and bytes are a mask."""
    return tuple(slice(None) if x is None else x != 0 if x.dtype == dtypes.uint8 else x for x in indices)


@operator(".Tensor", "_unsafe_index.Tensor")
def index(self: Array, indices: Indices) -> Array:
    return self[subscript(indices)]


def rows(x: Array, axis: int, positions: Array) -> Array:
    """The slices of `x` at `positions` along `axis`, none of which may be negative."""
    return x.at[(*[slice(None)] * axis, positions)].get(wrap_negative_indices=False)


@operator()
def index_select(self: Array, dim: int, index: Array) -> Array:
    result = rows(jnp.atleast_1d(self), axis_of(dim, self.ndim), index.ravel())
    return result if self.ndim else result.reshape(())


@operator()
def gather(self: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x, positions, axis = jnp.atleast_1d(self), jnp.atleast_1d(index), axis_of(dim, self.ndim)
    if not index.size:
        return jnp.zeros(index.shape, self.dtype)
    require_within("gather", positions, x, axis)
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(positions.shape))]
    return jnp.take_along_axis(x, positions, axis, wrap_negative_indices=False).reshape(index.shape)


def require_within(name: str, index: Array, x: Array, axis: int | None) -> None:
    fits = index.ndim == x.ndim and all(i == axis or n <= x.shape[i] for i, n in enumerate(index.shape))
    require(fits, name, f"the index {index.type} needs the rank of {x.type}, and may not be larger than it.")


@operator()
def take_along_dim(self: Array, indices: Array, dim: int | None = None) -> Array:
    return jnp.take_along_axis(self, indices.ravel() if dim is None else indices, dim)


@operator()
def take(self: Array, index: Array) -> Array:
    return self.ravel()[index]


@operator(".default", "argwhere")
def nonzero(self: Array) -> Array:
    return cast(jnp.argwhere(lax.stop_gradient(self)), dtypes.int64)


@operator(".default", "where")
def nonzero_numpy(self: Array) -> list[Array]:
    return list(jnp.unstack(nonzero(jnp.atleast_1d(self)), axis=1))


@operator()
def masked_select(self: Array, mask: Array) -> Array:
    x, mask = jnp.broadcast_arrays(self, mask)
    return x[mask]


@operator(".self_int", ".self_Tensor")
def repeat_interleave(
    self: Array, repeats: int | Array, dim: int | None = None, *, output_size: int | None = None
) -> Array:
    """Under `jit`, a tensor of `repeats` needs `output_size`."""
    if isinstance(repeats, Array) and output_size is None:
        shape_data(repeats, "the repeats of repeat_interleave", "Pass output_size=, their sum.")
    return jnp.repeat(self, repeats, dim, total_repeat_length=output_size)


@operator("repeat_interleave.Tensor")
def repeat_positions(repeats: Array, *, output_size: int | None = None) -> Array:
    return repeat_interleave(jnp.arange(repeats.size, dtype=repeats.dtype), repeats, output_size=output_size)


@operator()
def one_hot(self: Array, num_classes: int = -1) -> Array:
    """Under `jit` it needs `num_classes`."""
    if num_classes == -1:
        num_classes = int(shape_data(self, "the largest class in one_hot", "Pass num_classes=.").max()) + 1
    classes = jnp.arange(num_classes)
    return cast(rows(classes, 0, self)[..., None] == classes, dtypes.int64)  # Reading the classes checks the range.
