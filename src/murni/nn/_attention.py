"""Multi-head attention, rotary position embeddings, and the key/value cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from murni import lax, random
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import is_symbolic
from murni.nn._dropout import Dropout
from murni.nn._layer_tools import example, invalid, size, widened
from murni.nn._linear import Linear
from murni.nn._module import Module
from murni.nn.functions import softmax
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import select
from murni.transforms.batching.vmap import vmap


class RotaryPositionalEmbedding(Module):
    """Turns features i and i + size / 2 of each row of a [sequence, size] array by an angle that grows with the row.

    Angles are computed in `dtype`, and in at least float32.
    """

    embedding_size: int
    theta: float = 10000.0
    dtype: Any = None

    def __post_init__(self) -> None:
        if size(self, "embedding_size", self.embedding_size) % 2:
            raise invalid(self, f"it turns pairs of features, so their number must be even, not {self.embedding_size}.")

    def __call__(self, x: Any, *, offset: Any = 0, key: Array | None = None) -> Array:
        """`offset` is the position of the first row."""
        x, half = example(self, x, "sequence", self.embedding_size), self.embedding_size // 2
        dtype = widened(x).dtype if self.dtype is None else dtypes.computed_in(dtypes.explicit(self.dtype))
        frequencies = jnp.asarray(float(self.theta) ** (-np.arange(half) / half), dtype)
        angles = (offset + jnp.arange(x.shape[0])).astype(dtype)[:, None] * frequencies
        cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[:, :half], x[:, half:]
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)
        return turned.astype(dtypes.to_inexact(x.dtype))


class KVCache(NamedTuple):
    """The keys and values seen so far, each [capacity, heads, size], and how many there are."""

    keys: Array
    values: Array
    length: Array


class MultiheadAttention(Module):
    """Attention from a [queries, query_size] sequence to [keys, key_size] and [keys, value_size] ones.

    `num_kv_heads` makes runs of query heads share a key and value head. With `causal`, position i sees no key after
    i. `rotary` is True, or the `theta` of the rotary embedding that queries and keys get.
    """

    query_proj: Linear
    key_proj: Linear
    value_proj: Linear
    output_proj: Linear
    dropout: Dropout
    rotary: RotaryPositionalEmbedding | None
    num_heads: int
    num_kv_heads: int
    causal: bool

    def __init__(
        self,
        num_heads: int,
        query_size: int,
        key_size: int | None = None,
        value_size: int | None = None,
        output_size: int | None = None,
        qk_size: int | None = None,
        vo_size: int | None = None,
        use_query_bias: bool = False,
        use_key_bias: bool = False,
        use_value_bias: bool = False,
        use_output_bias: bool = False,
        dropout_p: float = 0.0,
        inference: bool = False,
        dtype: Any = None,
        *,
        num_kv_heads: int | None = None,
        causal: bool = False,
        rotary: bool | float = False,
        key: Array,
    ) -> None:
        heads = self.num_heads = size(self, "num_heads", num_heads)
        shared = self.num_kv_heads = heads if num_kv_heads is None else size(self, "num_kv_heads", num_kv_heads)
        if heads % shared:
            raise invalid(self, f"num_kv_heads, {shared}, must divide num_heads, {heads}.")
        qk, vo = (size(self, "a head's size", query_size // heads if n is None else n) for n in (qk_size, vo_size))
        key_size, value_size, output_size = (
            query_size if n is None else n for n in (key_size, value_size, output_size)
        )
        keys = random.split(key, 4)
        self.query_proj = Linear(query_size, heads * qk, use_query_bias, dtype, key=keys[0])
        self.key_proj = Linear(key_size, shared * qk, use_key_bias, dtype, key=keys[1])
        self.value_proj = Linear(value_size, shared * vo, use_value_bias, dtype, key=keys[2])
        self.output_proj = Linear(heads * vo, output_size, use_output_bias, dtype, key=keys[3])
        self.dropout, self.causal = Dropout(dropout_p, inference), causal
        self.rotary = RotaryPositionalEmbedding(qk, 10000.0 if rotary is True else rotary) if rotary else None

    def init_cache(self, capacity: int) -> KVCache:
        """An empty cache with room for `capacity` positions. For the layers of a `Stack`, one for each."""

        def empty(weight: Array) -> Array:
            heads, rows = self.num_kv_heads, capacity if is_symbolic(capacity) else size(self, "capacity", capacity)
            return jnp.zeros((*weight.shape[:-2], rows, heads, weight.shape[-2] // heads), weight.dtype)

        keys = empty(self.key_proj.weight)
        return KVCache(keys, empty(self.value_proj.weight), jnp.zeros(keys.shape[:-3], dtypes.int32))

    def __call__(
        self,
        query: Any,
        key_: Any = None,
        value: Any = None,
        mask: Any = None,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        process_heads: Callable[[Array, Array, Array], tuple[Array, Array, Array]] | None = None,
        cache: KVCache | None = None,
    ) -> Any:
        """The [queries, output_size] result. `key_` defaults to `query`, and `value` to `key_`.

        `mask` is boolean, [queries, keys] or [heads, queries, keys], and true where attention is allowed.
        `process_heads` may change the [sequence, heads, size] queries, keys and values. With a `cache`, the inputs
        continue the sequence that it holds, and the result is `(output, cache)`.
        """
        key_ = query if key_ is None else key_
        q = self._heads(self.query_proj, query, "query", self.num_heads)
        k = self._heads(self.key_proj, key_, "key_", self.num_kv_heads)
        v = self._heads(self.value_proj, key_ if value is None else value, "value", self.num_kv_heads)
        if k.shape[0] != v.shape[0]:
            raise invalid(self, f"it got {k.shape[0]} keys and {v.shape[0]} values. Give it as many of each.")
        start = 0 if cache is None else cache.length
        if (rotary := self.rotary) is not None:
            q, k = (vmap(lambda head: rotary(head, offset=start), 1, 1)(x) for x in (q, k))
        if process_heads is not None:
            q, k, v = process_heads(q, k, v)
        if cache is not None:
            cache = self._extended(cache, k, v)
            k, v = cache.keys, cache.values

        queries, keys = q.shape[0], k.shape[0]
        allowed = [] if mask is None else [self._checked_mask(mask, queries, keys)]
        if self.causal:
            allowed.append(jnp.arange(keys) <= start + jnp.arange(queries)[:, None])
        if cache is not None:
            allowed.append(jnp.arange(keys) < cache.length)
        output = vmap(self.output_proj)(self._attend(q, k, v, allowed, key, inference))
        return output if cache is None else (output, cache)

    def _heads(self, projection: Linear, x: Any, name: str, heads: int) -> Array:
        y = vmap(projection)(example(self, x, "sequence", projection.weight.shape[-1], name=name))
        return y.reshape(y.shape[0], heads, y.shape[1] // heads)

    def _checked_mask(self, mask: Any, queries: int, keys: int) -> Array:
        mask, full = as_array(mask), (self.num_heads, queries, keys)
        fits = mask.ndim <= 3 and all(n in (1, whole) for n, whole in zip(mask.shape[::-1], full[::-1]))
        if mask.dtype != dtypes.bool_ or not fits:
            raise invalid(self, f"mask must be boolean and broadcast to {list(full)}, but is {mask.type}.")
        return mask

    def _extended(self, cache: KVCache, k: Array, v: Array) -> KVCache:
        capacity, length = cache.keys.shape[0], cache.length + k.shape[0]
        message = f"MultiheadAttention: {{}} positions do not fit a cache of {capacity}. Give init_cache more room."
        if k.shape[0] > capacity:
            raise IndexError(message.format(k.shape[0]))
        fail_where(length > capacity, IndexError, message, length)
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), cache.length, 0)
            for old, new in ((cache.keys, k), (cache.values, v))
        )
        return KVCache(keys, values, length)

    def _attend(self, q: Array, k: Array, v: Array, allowed: list[Array], key: Any, inference: bool | None) -> Array:
        (queries, heads, width), (keys, shared, _) = q.shape, k.shape
        if shared == heads:
            scores = jnp.einsum("qhd,khd->hqk", q * width**-0.5, k)
        else:
            grouped = (q * width**-0.5).reshape(queries, shared, heads // shared, width)
            scores = jnp.einsum("qhgd,khd->hgqk", grouped, k).reshape(heads, queries, keys)
        scores = widened(scores)
        for mask in allowed:  # A finite floor, so that a row with no allowed key gives no NaN.
            scores = select(mask, scores, float(np.finfo(scores.dtype).min))
        weights = self.dropout(softmax(scores).astype(v.dtype), key=key, inference=inference)
        if shared == heads:
            mixed = jnp.einsum("hqk,khd->qhd", weights, v)
        else:
            mixed = jnp.einsum("hgqk,khd->qhgd", weights.reshape(shared, heads // shared, queries, keys), v)
        return mixed.reshape(queries, heads * v.shape[-1])
