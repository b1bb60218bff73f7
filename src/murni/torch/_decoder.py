"""A converted language model with an explicit key/value cache. It needs no PyTorch."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from murni import nn
from murni import numpy as jnp
from murni.core import sizes
from murni.core.array import Array

Cache = tuple[tuple[Array, ...], ...]

_parsed = functools.lru_cache(maxsize=16)(json.loads)


def counted(count: Any, most: Any) -> Any:
    """A `count`, cut to `most`, as the size of an axis. A traced one gives a size that is known to be at least 1."""
    return 1 + jnp.zeros(most - 1, bool)[: count - 1].shape[0]


class Memory(NamedTuple):
    """What the decoder of an encoder-decoder attends to."""

    cache: Cache
    mask: Array  # [batch, capacity]
    length: Any  # The filled part of the capacity, or None for all of it.


class Decoder(nn.Module):
    """A language model with an explicit cache, as `convert_decoder` makes it."""

    step: Any  # The converted modules, which `read` and `encode` call.
    cache_shapes: tuple[tuple[tuple[int, ...], ...], ...]  # (heads, size) of each layer's keys and values.
    cache_dtype: str
    encoder: Any
    description: str  # The other settings as JSON, which is quick to hash and to compare.

    @classmethod
    def of(cls, calls: Mapping[str, Any], settings: Mapping[str, Any]) -> "Decoder":
        """From the converted "step" and "encode" modules of a model, and the settings that were found with them."""
        rest = dict(settings)
        shapes, dtype = tuple(tuple(map(tuple, layer)) for layer in rest.pop("cache_shapes")), rest.pop("cache_dtype")
        return cls(calls["step"], shapes, dtype, calls.get("encode"), json.dumps(rest, sort_keys=True))

    @property
    def settings(self) -> Mapping[str, Any]:
        return _parsed(self.description)

    def as_decoder(self) -> "Decoder":
        return self

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """Keys and values of [batch, heads, capacity, size] for each layer."""
        return tuple(
            tuple(jnp.zeros((batch, heads, capacity, size), self.cache_dtype) for heads, size in layer)
            for layer in self.cache_shapes
        )

    def encode(self, source: Array, mask: Array | None = None, length: Any = None) -> Memory:
        """Run the encoder on features, or on the first `length` of [batch, capacity] tokens that are padded behind."""
        if not self.settings["reads_tokens"]:
            cache = self.encoder(source)
            return Memory(cache, jnp.ones((source.shape[0], cache[0][0].shape[2]), bool), None)
        mask = jnp.ones(source.shape, bool) if mask is None else mask
        slots = jnp.arange(source.shape[1] if length is None else counted(length, source.shape[1]))

        def padded(x: Array) -> Array:
            return jnp.zeros((*x.shape[:2], source.shape[1], x.shape[3]), x.dtype).at[:, :, slots].set(x)

        cache = self.encoder(source[:, slots], mask[:, slots])
        return Memory(tuple(tuple(map(padded, layer)) for layer in cache), mask, length)

    def read(
        self,
        tokens: Array,
        positions: Array,
        cache: Cache,
        *,
        padding: Array | None = None,
        end: Any = None,
        memory: Memory | None = None,
    ) -> tuple[Array, Cache]:
        """Read [batch, length] tokens into consecutive `positions` of the cache. Gives the last logits and the cache.

        Attention costs only the filled part of the cache. Each row starts after its `padding`, and `end` is where the
        text ends if these tokens are not its last. An encoder-decoder needs the `memory` from `encode`.
        """
        tokens, positions = jnp.asarray(tokens), jnp.asarray(positions)
        padding = jnp.zeros(tokens.shape[0], jnp.int32) if padding is None else padding
        filled = positions[-1] + 1
        mask = jnp.arange(counted(filled, cache[0][0].shape[2])) >= padding[:, None]
        sizes.take_at_most(tokens.shape[1], mask.shape[1])
        if self.encoder is not None:
            if memory is None:
                raise TypeError("An encoder-decoder needs memory=decoder.encode(source).")
            size = None if memory.length is None else counted(memory.length, memory.mask.shape[1])
            return self.step(tokens, positions, mask, cache, memory.cache, memory.mask[:, :size])
        own = jnp.maximum(positions - padding[:, None], 0)
        return self.step(tokens, positions, own, mask, (filled if end is None else end) - padding, cache)
