"""Random tensors and dropout. They follow PyTorch's distributions, with Murni's keys and bits."""

from typing import Any

import murni.numpy as jnp
from murni import lax, random
from murni._callbacks import check
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.torch.aten._creation import dtype_or
from murni.torch.aten._operands import Ints, Operand, cast, computed, promote, require, wide
from murni.torch.aten._registry import anywhere, operator

Key = Array | None


def given(key: Key, name: str) -> Array:
    require(key is not None, name, "it draws random numbers. Pass a key, such as key=murni.random.key(0).")
    assert key is not None
    return key


@operator(random=True)
@anywhere
def rand(size: Ints, *, dtype: DType | None = None, key: Key = None) -> Array:
    return random.uniform(given(key, "rand"), tuple(size), dtype_or(dtype))


@operator(random=True)
@anywhere
def randn(size: Ints, *, dtype: DType | None = None, key: Key = None) -> Array:
    dtype = dtype_or(dtype)
    return cast(random.normal(given(key, "randn"), tuple(size), dtypes.computed_in(dtype)), dtype)


@operator(random=True)
@anywhere
def rand_like(self: Array, *, dtype: DType | None = None, key: Key = None) -> Array:
    return rand(self.shape, dtype=dtype_or(dtype, self.dtype), key=key)


@operator(random=True)
@anywhere
def randn_like(self: Array, *, dtype: DType | None = None, key: Key = None) -> Array:
    return randn(self.shape, dtype=dtype_or(dtype, self.dtype), key=key)


@operator("randint.low", random=True)
@anywhere
def randint_low(low: int, high: int, size: Ints, *, dtype: DType | None = None, key: Key = None) -> Array:
    require(low < high, "randint", f"there is no integer from {low} up to {high}.")
    drawn = random.randint(
        given(key, "randint"), tuple(size), cast(low, dtypes.int64), cast(high, dtypes.int64), "int64"
    )
    return cast(drawn, dtype_or(dtype, dtypes.int64))


@operator(random=True)
@anywhere
def randint(high: int, size: Ints, *, dtype: DType | None = None, key: Key = None) -> Array:
    return randint_low(0, high, size, dtype=dtype, key=key)


@operator(random=True)
@anywhere
def randperm(n: int, *, dtype: DType | None = None, key: Key = None) -> Array:
    return cast(random.permutation(given(key, "randperm"), n), dtype_or(dtype, dtypes.int64))


@operator(".default", ".p", random=True)
def bernoulli(self: Array, p: float | None = None, *, generator: Any = None, key: Key = None) -> Array:
    return cast(random.bernoulli(given(key, "bernoulli"), self if p is None else p, self.shape), self.dtype)


@operator(random=True)
def uniform(self: Array, from_: float = 0.0, to: float = 1.0, *, generator: Any = None, key: Key = None) -> Array:
    return random.uniform(given(key, "uniform"), self.shape, self.dtype, from_, to)


@operator(random=True)
def normal_functional(
    self: Array, mean: float = 0.0, std: float = 1.0, *, generator: Any = None, key: Key = None
) -> Array:
    return randn_like(self, key=key) * std + mean


@operator(random=True)
def exponential(self: Array, lambd: float = 1.0, *, generator: Any = None, key: Key = None) -> Array:
    return random.exponential(given(key, "exponential"), self.shape, self.dtype) / lambd


@operator(".Tensor_Tensor", ".Tensor_float", ".float_Tensor", random=True)
def normal(mean: Operand, std: Operand = 1.0, *, generator: Any = None, key: Key = None) -> Array:
    centre, spread = jnp.broadcast_arrays(*lax.stop_gradient(promote(mean, std)))
    return centre + spread * randn_like(centre, key=key)


@operator(random=True)
def multinomial(
    self: Array, num_samples: int, replacement: bool = False, *, generator: Any = None, key: Key = None
) -> Array:
    weights, key = wide(lax.stop_gradient(self)), given(key, "multinomial")
    valid = jnp.all(jnp.isfinite(weights) & (weights >= 0)) & jnp.all(jnp.sum(weights, -1) > 0)
    check(valid, "aten.multinomial: the weights must be finite and not negative, and each row needs a positive one.")
    if replacement:
        return cast(random.categorical(key, jnp.log(weights), shape=(num_samples, *self.shape[:-1])).T, dtypes.int64)
    return cast(lax.top_k(jnp.log(weights) + random.gumbel(key, self.shape), num_samples)[1], dtypes.int64)


def _dropped(x: Array, p: float, shape: Ints, key: Key) -> tuple[Array, Array]:
    require(0 <= p <= 1, "dropout", f"the probability must be from 0 to 1, not {p}.")
    if p in (0, 1):
        return jnp.zeros_like(x) if p else x, jnp.full(shape, not p)
    kept = random.bernoulli(given(key, "dropout"), 1.0 - p, tuple(shape))
    return computed(lambda values: jnp.where(kept, values * (1 / (1 - p)), 0), x), kept


@operator(random=True)
def native_dropout(input: Array, p: float, train: bool | None, *, key: Key = None) -> tuple[Array, Array]:
    return _dropped(input, 0 if train is False else p, input.shape, key)


@operator(random=True)
def dropout(input: Array, p: float, train: bool, *, key: Key = None) -> Array:
    """It needs `key` only if it drops anything."""
    return _dropped(input, p, input.shape, key)[0] if train else input


@operator(random=True)
def feature_dropout(input: Array, p: float, train: bool, *, key: Key = None) -> Array:
    """Drops whole channels."""
    return _dropped(input, p, input.shape[:2] + (1,) * (input.ndim - 2), key)[0] if train else input
