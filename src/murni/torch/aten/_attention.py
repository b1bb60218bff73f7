"""Attention."""

import math

import murni.numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.nn.functions import softmax
from murni.torch.aten._operands import cast, require, wide
from murni.torch.aten._random import dropout
from murni.torch.aten._registry import operator


def _shared_heads(x: Array, heads: int) -> Array:
    """Each head repeated for the queries that it serves. The compiler makes no copy."""
    fits = x.ndim >= 3 and heads % x.shape[-3] == 0
    require(fits, "scaled_dot_product_attention", f"the heads of {x.type} must divide the query's {heads}.")
    return jnp.repeat(x, heads // x.shape[-3], axis=-3)


@operator(random=True)
def scaled_dot_product_attention(
    query: Array,
    key_: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Array | None = None,
) -> Array:
    """A query that may see nothing gives zeros. The schema's `key` is `key_`, as `key` is the random one of dropout."""
    if enable_gqa:
        key_, value = (_shared_heads(x, query.shape[-3]) for x in (key_, value))
    scores = jnp.matmul(wide(query), wide(key_).mT) * (1 / query.shape[-1] ** 0.5 if scale is None else scale)
    allowed = jnp.tri(query.shape[-2], key_.shape[-2], dtype=dtypes.bool_) if is_causal else None
    blind = None
    if attn_mask is not None:
        if allowed is not None:
            attn_mask = jnp.where(allowed, attn_mask, False if attn_mask.dtype == dtypes.bool_ else -math.inf)
        # Rows without a key are found from the mask alone, which is smaller than the scores.
        if attn_mask.dtype == dtypes.bool_:
            blind = ~jnp.any(attn_mask, -1, keepdims=True)
            allowed = attn_mask | blind
        else:
            blind = jnp.all(attn_mask == -math.inf, -1, keepdims=True)
            scores, allowed = scores + jnp.where(blind, 0, cast(attn_mask, scores.dtype)), None
    weights = softmax(scores if allowed is None else jnp.where(allowed, scores, -math.inf), -1)
    result = jnp.matmul(dropout(weights, dropout_p, dropout_p != 0, key=key), wide(value))
    return cast(result if blind is None else jnp.where(blind, 0, result), query.dtype)
