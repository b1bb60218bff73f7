"""Norms and distances. At the origin their slope is 0."""

import math

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.torch.aten._arithmetic import add, clamp_min, magnitude, sub
from murni.torch.aten._operands import Dims, Scalar, axes_of, cast, promote, wide
from murni.torch.aten._reductions import root
from murni.torch.aten._registry import operator


@operator()
def linalg_vector_norm(
    self: Array, ord: Scalar = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Array:
    x, axes = self if dtype is None else self.astype(dtype), axes_of(dim, self.ndim)
    sizes = wide(x) if ord == 2 and not jnp.iscomplexobj(x) else magnitude(wide(x))
    if math.isinf(ord):
        result = (jnp.max if ord > 0 else jnp.min)(sizes, axes, keepdims=keepdim)
    elif ord in (0, 1):
        result = jnp.sum(sizes if ord else sizes != 0, axes, keepdims=keepdim)
    else:
        powers = jnp.square(sizes) if ord == 2 else jnp.where(sizes == 0, 0 if ord > 0 else math.inf, sizes**ord)
        total = jnp.sum(powers, axes, keepdims=keepdim)
        result = root(total, ord) if ord > 0 else total ** (1 / ord)
    return cast(result, dtypes.real_part(x.dtype))


@operator(".Scalar", ".ScalarOpt_dim", ".ScalarOpt_dim_dtype")
def norm(self: Array, p: Scalar = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Array:
    return linalg_vector_norm(self, 2 if p is None else p, dim, keepdim, dtype=dtype)


@operator(".default", "_cdist_forward")
def cdist(x1: Array, x2: Array, p: float = 2.0, compute_mode: int | None = None) -> Array:
    return norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@operator(".default", "_pdist_forward")
def pdist(self: Array, p: float = 2.0) -> Array:
    first, second = jnp.triu_indices(self.shape[0], 1)
    return norm(self[first] - self[second], p, -1)


@operator()
def pairwise_distance(x1: Array, x2: Array, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Array:
    return norm(add(sub(x1, x2), eps), p, -1, keepdim)


@operator()
def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Array:
    def unit(x: Array) -> Array:
        length = norm(x, 2, dim, True)
        return x / (length + lax.stop_gradient(clamp_min(length, eps) - length))  # The floor leaves the slope alone.

    first, second = jnp.broadcast_arrays(*promote(x1, x2))
    return jnp.sum(unit(first) * unit(second), dim)
