"""Views: the same elements in another shape or order."""

import math
from collections.abc import Sequence

import murni.numpy as jnp
from murni.core.array import Array
from murni.core.sizes import maximum
from murni.core.sizes.substitution import symbols_of
from murni.primitives.effects import fail_where
from murni.torch._sizes import resized
from murni.torch.aten._operands import Ints, axes_of, axis_of, require
from murni.torch.aten._registry import operator


@operator(".default", "_unsafe_view", "view_copy")
def view(self: Array, size: Ints) -> Array:
    return self.reshape(tuple(size))


@operator()
def reshape(self: Array, shape: Ints) -> Array:
    return self.reshape(tuple(shape))


@operator(".default", "reshape_as")
def view_as(self: Array, other: Array) -> Array:
    return self.reshape(other.shape)


@operator(".using_ints")
def flatten(self: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    start, stop = axis_of(start_dim, self.ndim), axis_of(end_dim, self.ndim) + 1
    require(start < stop, "flatten", f"start_dim {start_dim} comes after end_dim {end_dim} in {self.type}.")
    return self.reshape((*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:]))


@operator()
def ravel(self: Array) -> Array:
    return self.reshape(self.size)


@operator(".int")
def unflatten(self: Array, dim: int, sizes: Ints) -> Array:
    axis, known = axis_of(dim, self.ndim), maximum(math.prod(size for size in sizes if size != -1), 1)
    parts = [self.shape[axis] // known if size == -1 else size for size in sizes]
    return self.reshape((*self.shape[:axis], *parts, *self.shape[axis + 1 :]))


@operator(".default", ".dim", ".dims", "squeeze_copy", "squeeze_copy.dim", "squeeze_copy.dims")
def squeeze(self: Array, dim: int | Ints | None = None) -> Array:
    axes = () if isinstance(dim, Sequence) and not dim else axes_of(dim, self.ndim)
    for axis in sorted(axes, reverse=True):
        size = self.shape[axis]
        if any(symbol.bound is not None for symbol in symbols_of(size)):
            message = "squeeze: a length that depends on data is 1, but jit fixes the rank. Name the axis to squeeze."
            fail_where(jnp.asarray(size) == 1, ValueError, message)
        elif (single := resized(self, axis, 1)) is not None:
            self = single.squeeze(axis)
    return self


@operator(".default", "unsqueeze_copy")
def unsqueeze(self: Array, dim: int) -> Array:
    return jnp.expand_dims(self, dim)


@operator(".default", "permute_copy")
def permute(self: Array, dims: Ints) -> Array:
    return jnp.transpose(self, tuple(dims))


@operator(".int", "swapdims", "transpose_copy.int")
def transpose(self: Array, dim0: int, dim1: int) -> Array:
    return jnp.swapaxes(self, dim0, dim1) if self.ndim else self


@operator()
def swapaxes(self: Array, axis0: int, axis1: int) -> Array:
    return transpose(self, axis0, axis1)


@operator(".default", "numpy_T", "t_copy")
def t(self: Array) -> Array:
    return self.T


@operator()
def mT(self: Array) -> Array:
    return self.mT


@operator(".int", ".intlist", "moveaxis.int", "moveaxis.intlist")
def movedim(self: Array, source: int | Ints, destination: int | Ints) -> Array:
    return jnp.moveaxis(self, source, destination)


@operator(".default", "expand_copy", "broadcast_to")
def expand(self: Array, size: Ints, *, implicit: bool = False) -> Array:
    require(len(size) >= self.ndim, "expand", f"{self.type} has more dimensions than the size {list(size)}.")
    own = (-1,) * (len(size) - self.ndim) + self.shape
    return jnp.broadcast_to(self, [old if new == -1 else new for old, new in zip(own, size)])


@operator()
def expand_as(self: Array, other: Array) -> Array:
    return jnp.broadcast_to(self, other.shape)


@operator()
def broadcast_tensors(tensors: Sequence[Array]) -> list[Array]:
    return list(jnp.broadcast_arrays(*tensors))


@operator(".default", ".indexing")
def meshgrid(tensors: Sequence[Array], *, indexing: str = "ij") -> list[Array]:
    return list(jnp.meshgrid(*map(ravel, tensors), indexing=indexing))


@operator()
def repeat(self: Array, repeats: Ints) -> Array:
    return jnp.tile(self, tuple(repeats))


@operator()
def tile(self: Array, dims: Ints) -> Array:
    return jnp.tile(self, tuple(dims))


@operator()
def flip(self: Array, dims: Ints) -> Array:
    return jnp.flip(self, tuple(dims)) if self.ndim else self


@operator()
def roll(self: Array, shifts: Ints, dims: Ints = ()) -> Array:
    return jnp.roll(self, shifts, dims if dims or dims == 0 else None)


@operator()
def rot90(self: Array, k: int = 1, dims: Ints = (0, 1)) -> Array:
    return jnp.rot90(self, k, (dims[0], dims[1]))


@operator()
def pixel_shuffle(self: Array, upscale_factor: int) -> Array:
    (*batch, channels, height, width), n = self.shape, upscale_factor
    blocks = self.reshape((math.prod(batch), channels // n**2, n, n, height, width))
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape((*batch, channels // n**2, height * n, width * n))


@operator()
def pixel_unshuffle(self: Array, downscale_factor: int) -> Array:
    (*batch, channels, height, width), n = self.shape, downscale_factor
    blocks = self.reshape((math.prod(batch), channels, height // n, n, width // n, n))
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape((*batch, channels * n**2, height // n, width // n))


@operator()
def channel_shuffle(self: Array, groups: int) -> Array:
    return transpose(unflatten(self, 1, (groups, -1)), 1, 2).reshape(self.shape)
