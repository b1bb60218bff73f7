"""One token at a time for each row: the likeliest, or a draw."""

import math
from collections.abc import Callable
from typing import NamedTuple

import murni
from murni import lax, nn, random
from murni import numpy as jnp
from murni.core.array import Array
from murni.torch._generating.rules import Rules, among


class Texts(NamedTuple):
    history: Array  # [rows, capacity]
    end: Array
    is_open: Array  # Whether any row goes on.
    counts: Array  # [rows]: how many of the new tokens belong to the answer.
    is_done: Array  # [rows]

    @property
    def order(self) -> None:
        """Rows keep their places."""


class Sampler(nn.Module):
    keys: Array  # [rows]
    temperature: Array
    top_k: int
    top_p: Array | None
    min_p: Array | None

    def __call__(self, scores: Array, count: Array) -> Array:
        tokens = None
        if self.top_k or self.top_p is not None:
            scores, tokens = lax.top_k(scores, min(self.top_k or scores.shape[1], scores.shape[1]))
        scores = (scores - scores.max(-1, keepdims=True)) / jnp.maximum(self.temperature, 1e-30)
        if self.top_p is not None:
            chances = nn.softmax(scores)
            is_kept = (chances.cumsum(-1) - chances < self.top_p) | (jnp.arange(scores.shape[1]) == 0)
            scores = jnp.where(is_kept, scores, -math.inf)
        if self.min_p is not None:
            scores = jnp.where(jnp.exp(scores) >= self.min_p, scores, -math.inf)
        drawn = murni.vmap(lambda key, row: random.categorical(random.fold_in(key, count), row))(self.keys, scores)
        return drawn if tokens is None else jnp.take_along_axis(tokens, drawn[:, None], 1)[:, 0]


class Stepwise(nn.Module):
    rules: Rules
    sampler: Sampler | None

    def begin(self, history: Array) -> Texts:
        rows = history.shape[0]
        return Texts(history, self.rules.start + 0, jnp.array(True), jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool))

    def extend(self, texts: Texts, logits: Array) -> Texts:
        scores = self.rules(logits.astype(jnp.float32), texts.history, texts.end)
        tokens = scores.argmax(-1) if self.sampler is None else self.sampler(scores, texts.end - self.rules.start)
        counts = texts.counts + ~texts.is_done
        is_done = texts.is_done | among(tokens, self.rules.ends) | (counts >= self.rules.most)
        history = texts.history.at[:, texts.end].set(tokens.astype(jnp.int32))
        return Texts(history, texts.end + 1, ~is_done.all(), counts, is_done)

    def with_room(self, texts: Texts, widened: Callable[[Array], Array]) -> Texts:
        return texts._replace(history=widened(texts.history))

    def answers(self, texts: Texts) -> tuple[Array, Array]:
        """The histories, and how many new tokens each has."""
        return texts.history, texts.counts
