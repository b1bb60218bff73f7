"""Beam search, with the scores and the ways to stop that transformers has."""

from collections.abc import Callable
from typing import NamedTuple

from murni import lax, nn
from murni import numpy as jnp
from murni.core.array import Array
from murni.torch._generating.rules import Rules, among

_ABSENT = -1e9  # The score of an empty place. It is finite, so that it still ranks above a banned token.


class Finished(NamedTuple):
    """Each prompt's best complete texts, from the best down."""

    history: Array  # [batch, beams, capacity]
    scores: Array  # [batch, beams]
    counts: Array  # [batch, beams]: new tokens, and 0 for an empty place.


class Beams(NamedTuple):
    history: Array  # [batch * beams, capacity]
    end: Array
    is_open: Array
    order: Array  # [batch * beams]: the row that each has just grown from.
    scores: Array  # [batch, beams]: sums of log probabilities.
    finished: Finished
    is_done: Array  # [batch]


def _picked(x: Array, places: Array) -> Array:
    return x[jnp.arange(x.shape[0])[:, None], places]


class BeamSearch(nn.Module):
    rules: Rules
    length_penalty: Array
    beams: int
    kept: int
    early_stopping: bool | str
    renormalizes: bool

    def begin(self, history: Array) -> Beams:
        rows = history.shape[0]
        shape = rows // self.beams, self.beams
        absent = jnp.full(shape, _ABSENT, jnp.float32)
        finished = Finished(jnp.zeros((*shape, history.shape[1]), jnp.int32), absent, jnp.zeros(shape, jnp.int32))
        scores = absent.at[:, 0].set(0)  # The beams are equal so far, so only one may grow.
        order, is_done = jnp.arange(rows, dtype=jnp.int32), jnp.zeros(shape[0], bool)
        return Beams(history, self.rules.start + 0, jnp.array(True), order, scores, finished, is_done)

    def extend(self, state: Beams, logits: Array) -> Beams:
        (batch, beams), vocabulary, rules = state.scores.shape, logits.shape[1], self.rules
        count, most = state.end + 1 - rules.start, rules.most[::beams]
        scores = rules(nn.log_softmax(logits.astype(jnp.float32)), state.history, state.end)
        scores = nn.log_softmax(scores) if self.renormalizes else scores
        totals = (scores.reshape(batch, beams, vocabulary) + state.scores[..., None]).reshape(batch, -1)
        # So many that enough go on even if every beam takes every end token.
        totals, places = lax.top_k(totals, min(max(2, 1 + len(rules.ends)), vocabulary) * beams)
        parents = (places // vocabulary + beams * jnp.arange(batch)[:, None]).astype(jnp.int32)
        tokens = (places % vocabulary).astype(jnp.int32)
        grown = state.history[parents].at[:, :, state.end].set(tokens)
        ends = among(tokens, rules.ends) | (count >= most[:, None])

        finishes = (ends & ~state.is_done[:, None])[:, :beams]
        final = jnp.where(finishes, self.penalised(totals[:, :beams], count), _ABSENT)
        new = Finished(grown[:, :beams], final, jnp.where(finishes, count, 0))
        merged = Finished(*(jnp.concatenate(pair, 1) for pair in zip(state.finished, new)))
        best = lax.top_k(merged.scores, beams)[1]
        finished = Finished(*(_picked(x, best) for x in merged))

        running, chosen = lax.top_k(totals + _ABSENT * ends, beams)
        is_done = state.is_done | (count >= most) | self.is_settled(finished, running[:, 0], count, most)
        history, order = _picked(grown, chosen).reshape(state.history.shape), _picked(parents, chosen).ravel()
        return Beams(history, state.end + 1, ~is_done.all(), order, running, finished, is_done)

    def penalised(self, total: Array, count: Array) -> Array:
        return total / count.astype(jnp.float32) ** self.length_penalty

    def is_settled(self, finished: Finished, leader: Array, count: Array, most: Array) -> Array:
        """Whether a prompt has all its texts, and the best open beam is not expected to beat the worst of them."""
        is_full = (finished.counts > 0).all(1)
        if self.early_stopping is True:
            return is_full
        horizon = jnp.where(self.length_penalty > 0, most, count) if self.early_stopping == "never" else count
        return self.penalised(leader, horizon) <= jnp.where(is_full, finished.scores[:, -1], _ABSENT)

    def with_room(self, state: Beams, widened: Callable[[Array], Array]) -> Beams:
        finished = state.finished._replace(history=widened(state.finished.history))
        return state._replace(history=widened(state.history), finished=finished)

    def answers(self, state: Beams) -> tuple[Array, Array]:
        """The best histories of each prompt, and how many new tokens each has."""
        history, _, counts = (x[:, : self.kept] for x in state.finished)
        return history.reshape(-1, history.shape[2]), counts.ravel()
