"""Greedy decoding with a key/value cache, as one loop."""

from typing import Any

from murni import lax, nn
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.source import at, user_source


class Decoder(nn.Module):
    """A language model with an explicit cache, as `convert_decoder` makes it.

    `step(tokens, positions, cache)` takes [batch, length] tokens and their [length] positions, and gives the logits
    after the last and the new cache. That has keys and values of [batch, heads, capacity, size] for each layer.
    """

    step: Any
    cache_shapes: tuple[tuple[tuple[int, int], ...], ...]  # (heads, size) of each layer's keys and values.
    cache_dtype: str

    def init_cache(self, batch: int, capacity: int) -> tuple[tuple[Array, ...], ...]:
        return tuple(
            tuple(jnp.zeros((batch, heads, capacity, size), self.cache_dtype) for heads, size in layer)
            for layer in self.cache_shapes
        )


def generate(decoder: Decoder, prompt: Any, count: int) -> Array:
    """`prompt`, [batch, length] with no padding, and the `count` likeliest tokens after it, each chosen in turn.

    Under `murni.jit(generate, static_argnums=2, shapes=(None, "b, n"))` it is one native function, traced once for
    prompts of any length. It does not stop at an end token.
    """
    prompt = jnp.asarray(prompt)
    if prompt.ndim != 2 or not prompt.size or not dtypes.is_integer(prompt.dtype):
        raise ValueError(f"generate: the prompt must be [batch, length] tokens, not {prompt.type}.{at(user_source())}")
    if not isinstance(count, int) or count < 1:
        raise ValueError(
            f"generate: count must be a positive Python integer, not {count!r}. "
            f"Under jit, use static_argnums=2.{at(user_source())}"
        )
    batch, length = prompt.shape

    def advance(tokens: Array, positions: Array, cache: Any) -> tuple[Array, Any]:
        logits, cache = decoder.step(tokens, positions, cache)
        return logits.argmax(-1).astype(prompt.dtype)[:, None], cache

    def step(carry: tuple[Array, Any], position: Array) -> tuple[tuple[Array, Any], Array]:
        token, cache = advance(carry[0], position[None], carry[1])
        return (token, cache), token[:, 0]

    first, cache = advance(prompt, jnp.arange(length), decoder.init_cache(batch, length + count))
    _, rest = lax.scan(step, (first, cache), jnp.arange(length, length + count - 1))
    return jnp.concatenate([prompt, first, rest.T], axis=1)
