"""What may come next: penalties, and banned and forced tokens, applied in the order in which transformers does."""

import math
from collections.abc import Sequence

from murni import nn
from murni import numpy as jnp
from murni.core.array import Array


def among(tokens: Array, wanted: Sequence[int]) -> Array:
    return (tokens[..., None] == jnp.array(wanted, jnp.int32)).any(-1)


def _marked(tokens: Array, counts: Array, vocabulary: int) -> Array:
    """[rows, vocabulary]: which tokens occur among those of each row that count."""
    rows, places = jnp.arange(counts.shape[0])[:, None], jnp.where(counts & (tokens >= 0), tokens, vocabulary)
    return jnp.zeros((counts.shape[0], vocabulary), bool).at[rows, places].set(True, mode="drop")


def _listed(tokens: Sequence[int], vocabulary: int) -> Array:
    return _marked(jnp.array([tokens], jnp.int32), jnp.ones((1, len(tokens)), bool), vocabulary)


class Rules(nn.Module):
    """Numbers are arrays, so that new ones compile nothing. A row's text lies between its padding and `end`."""

    start: Array  # Where the new tokens begin.
    padding: Array  # [rows]
    least: Array  # [rows]: how many new tokens must come before an end token.
    most: Array  # [rows]
    ends: tuple[int, ...]
    penalty: Array | None
    ngram: int
    bad_words: tuple[tuple[int, ...], ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    forced_first: tuple[int, ...]
    forced_last: tuple[int, ...]

    def __call__(self, scores: Array, history: Array, end: Array) -> Array:
        """[rows, vocabulary] scores for the token after `history[:, :end]`."""
        vocabulary, slots = scores.shape[1], jnp.arange(history.shape[1])
        in_text = (slots >= self.padding[:, None]) & (slots < end)
        count, length = end - self.start, (end - self.padding)[:, None]

        def without(scores: Array, banned: Array) -> Array:
            return jnp.where(banned, -math.inf, scores)

        def back(distance: int) -> Array:
            return history[:, jnp.maximum(end - distance, 0), None]

        if self.penalty is not None:
            lower = jnp.where(scores < 0, scores * self.penalty, scores / self.penalty)
            scores = jnp.where(_marked(history, in_text, vocabulary), lower, scores)
        if self.ngram:
            repeats = in_text & (slots - self.ngram + 1 >= self.padding[:, None])
            for distance in range(1, self.ngram):
                repeats &= jnp.roll(history, distance, 1) == back(distance)
            scores = without(scores, _marked(history, repeats, vocabulary))
        for size in sorted({*map(len, self.bad_words)}):
            words = jnp.array([word for word in self.bad_words if len(word) == size], jnp.int32)
            follows = jnp.broadcast_to(length >= size - 1, (scores.shape[0], len(words)))
            for distance in range(1, size):
                follows &= words[:, -1 - distance] == back(distance)
            scores = without(scores, _marked(words[:, -1], follows, vocabulary))
        if self.ends:
            scores = without(scores, (count < self.least)[:, None] & _listed(self.ends, vocabulary))
        for tokens, is_due in ((self.forced_first, length == 1), (self.forced_last, count + 1 == self.most[:, None])):
            if tokens:
                scores = jnp.where(is_due, without(jnp.zeros_like(scores), ~_listed(tokens, vocabulary)), scores)
        if self.suppressed:
            scores = without(scores, _listed(self.suppressed, vocabulary))
        if self.suppressed_first:
            is_delayed = (length - count == 1) & bool(self.forced_first)
            scores = without(scores, (count == is_delayed) & _listed(self.suppressed_first, vocabulary))
        return scores
