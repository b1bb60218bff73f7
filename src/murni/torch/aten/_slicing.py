"""Cutting and joining along one dimension."""

import builtins
import itertools
from collections.abc import Sequence

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import is_symbolic
from murni.primitives.effects import fail_where
from murni.primitives.slicing import window
from murni.torch.aten._operands import Ints, axis_of, cast, promote, require
from murni.torch.aten._registry import operator

Bound = int | Array | None
_MOST_PARTS = 1000


def _at(x: Array, dim: int, item: int | Array | builtins.slice) -> tuple[int | Array | builtins.slice, ...]:
    return (*[builtins.slice(None)] * axis_of(dim, x.ndim), item)


@operator(".Tensor", "slice_copy.Tensor")
def slice(self: Array, dim: int = 0, start: Bound = None, end: Bound = None, step: int = 1) -> Array:
    require(step > 0, "slice", f"the step must be positive, not {step}. Use flip to reverse.")
    return self[_at(self, dim, builtins.slice(start, end, step))]


@operator(".int", "select_copy.int")
def select(self: Array, dim: int, index: int) -> Array:
    return self[_at(self, dim, index)]


@operator(".default", "narrow_copy")
def narrow(self: Array, dim: int, start: int | Array, length: int | Array) -> Array:
    size = self.shape[axis_of(dim, self.ndim)]
    if isinstance(start, Array) or isinstance(length, Array):
        first = jnp.where(start < 0, start + size, start)
        message = "aten.narrow: a dimension of {} has no {} elements from {} on."
        fail_where((first < 0) | (length < 0) | (first + length > size), IndexError, message, size, length, start)
        if isinstance(length, Array):
            return slice(self, dim, first, first + length)
        return lax.dynamic_slice_in_dim(self, first, length, axis_of(dim, self.ndim))
    first = start + size if start < 0 else start
    fits = 0 <= first <= first + length <= size
    require(fits, "narrow", f"dimension {dim} of {self.type} has no {length} elements from {start} on.", IndexError)
    return slice(self, dim, first, first + length)


@operator()
def slice_scatter(
    self: Array, src: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return self.at[_at(self, dim, builtins.slice(start, end, step))].set(cast(src, self.dtype))


@operator()
def select_scatter(self: Array, src: Array, dim: int, index: int) -> Array:
    return self.at[_at(self, dim, index)].set(cast(src, self.dtype))


@operator(".default", "split.sizes", "split_with_sizes_copy", "unsafe_split_with_sizes")
def split_with_sizes(self: Array, split_sizes: Ints, dim: int = 0) -> list[Array]:
    if any(isinstance(size, Array) for size in split_sizes):
        ends, whole = list(itertools.accumulate(split_sizes)), self.shape[axis_of(dim, self.ndim)]
        message = "aten.split_with_sizes: the sizes add up to {}, but the dimension has {}."
        fail_where(jnp.asarray(ends[-1]) != whole, ValueError, message, ends[-1], whole)
        return [narrow(self, dim, start, size) for start, size in zip([0, *ends], split_sizes)]
    return list(lax.split(self, split_sizes, axis_of(dim, self.ndim)))


@operator(".Tensor", "unsafe_split.Tensor")
def split(self: Array, split_size: int, dim: int = 0) -> list[Array]:
    size = self.shape[axis_of(dim, self.ndim)]
    require(split_size > 0 or not size, "split", f"the size of a part must be positive, not {split_size}.")
    if not size:
        return [self]
    count = -(-size // split_size)
    if is_symbolic(count):  # The trace then serves the sizes that have as many parts.
        count = next((n for n in range(1, _MOST_PARTS) if n * split_size >= size), count)
    return [slice(self, dim, n * split_size, (n + 1) * split_size) for n in range(count)]


@operator(".default", "unsafe_chunk")
def chunk(self: Array, chunks: int, dim: int = 0) -> list[Array]:
    size = self.shape[axis_of(dim, self.ndim)]
    return split(self, -(-size // chunks), dim) if size else [self] * chunks


@operator(".sections")
def tensor_split(self: Array, sections: int, dim: int = 0) -> list[Array]:
    return list(jnp.array_split(self, sections, dim))


@operator("tensor_split.indices")
def tensor_split_indices(self: Array, indices: Ints, dim: int = 0) -> list[Array]:
    return [slice(self, dim, start, end) for start, end in itertools.pairwise([None, *indices, None])]


@operator(".int", "unbind_copy.int")
def unbind(self: Array, dim: int = 0) -> list[Array]:
    return list(jnp.unstack(self, axis=dim))


@operator(".default", "concat", "concatenate")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    promoted = promote(*tensors)
    kept = [x for x in promoted if x.shape != (0,)]  # An empty vector joins a tensor of any shape.
    return jnp.concatenate(kept, dim) if kept else promoted[0]


@operator()
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack(promote(*tensors), dim)


@operator()
def hstack(tensors: Sequence[Array]) -> Array:
    return jnp.hstack(promote(*map(jnp.atleast_1d, tensors)))


@operator()
def vstack(tensors: Sequence[Array]) -> Array:
    return cat([jnp.atleast_2d(x) for x in tensors])


@operator(".default", "unfold_copy")
def unfold(self: Array, dimension: int, size: int, step: int) -> Array:
    axis = axis_of(dimension, self.ndim)
    require(self.ndim and size <= self.shape[axis], "unfold", f"no window of {size} fits in {self.type}.")
    return window(self, axis, size, step, 1)


@operator()
def diff(self: Array, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    return jnp.diff(cat([x for x in (prepend, self, append) if x is not None], dim), n, dim) if n else self


@operator(".default", "diagonal_copy")
def diagonal(self: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return jnp.diagonal(self, offset, dim1, dim2)


@operator()
def diagonal_scatter(self: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    matrices, steps = jnp.moveaxis(self, (dim1, dim2), (-2, -1)), jnp.arange(src.shape[-1], dtype=dtypes.int32)
    matrices = matrices.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(src, self.dtype))
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@operator()
def diag_embed(self: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    size = self.shape[-1] + abs(offset)
    matrices = diagonal_scatter(jnp.zeros((*self.shape[:-1], size, size), self.dtype), self, offset, -2, -1)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@operator()
def diag(self: Array, diagonal: int = 0) -> Array:
    return jnp.diag(self, diagonal)
