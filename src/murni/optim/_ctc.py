"""Connectionist temporal classification (Graves et al., 2006)."""

import functools
from typing import Any

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.nn._layer_tools import widened
from murni.nn.functions import log_softmax
from murni.primitives.effects import fail_where


def _log_of_sum(*logarithms: Array) -> Array:
    """Unlike `logaddexp`, it has a slope of zero where all terms are -inf, as those of unreached states are."""
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, logarithms))
    is_empty = largest == -jnp.inf
    total = sum(jnp.exp(x - jnp.where(is_empty, 0, largest)) for x in logarithms)
    return largest + jnp.log(jnp.where(is_empty, 1, total))


def _shifted(states: Array, places: int) -> Array:
    return lax.pad(states, jnp.asarray(-jnp.inf, states.dtype), [(0, 0, 0), (places, -places, 0)])


def alignments(log_p: Array, real: Array, labels: Array, lengths: Array, blank: int) -> tuple[Array, Array]:
    """The log-probability of each row of `labels`, summed over its alignments, and the forward variables.

    `log_p` is [batch, frames, classes], and `real` [batch, frames]. The states are the labels with a blank before and
    after each, so the forward variables are [frames, batch, 2 * labels + 1].
    """
    batch, width = labels.shape
    classes, labels = log_p.shape[2], labels if labels.itemsize >= 4 else labels.astype(dtypes.int32)
    labels = jnp.where(jnp.arange(width) < lengths[:, None], labels, blank)
    message = f"The label {{}} is not one of {classes} classes. Mark it as padding, or correct it."
    fail_where((labels < 0) | (labels >= classes), IndexError, message, labels)
    places, filler = jnp.arange(2 * width + 1), jnp.asarray(blank, labels.dtype)
    symbols = lax.pad(labels, filler, [(0, 0, 0), (1, 1, 1)]) if width != 0 else jnp.full((batch, 1), filler)
    # Only the blank between two different labels may be left out.
    may_skip = symbols != lax.pad(symbols, filler, [(0, 0, 0), (2, -2, 0)])
    emissions = jnp.take_along_axis(log_p, symbols[:, None, :], 2)

    def step(before: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        emitted, is_real = frame
        arrived = _log_of_sum(before, _shifted(before, 1), jnp.where(may_skip, _shifted(before, 2), -jnp.inf))
        after = jnp.where(is_real[:, None], arrived + emitted, before)
        return after, after

    start = jnp.broadcast_to(jnp.where(places == 0, 0, -jnp.inf).astype(log_p.dtype), symbols.shape)
    last, forward = lax.scan(step, start, (jnp.swapaxes(emissions, 0, 1), real.T))
    endings = (jnp.take_along_axis(x, 2 * lengths[:, None], 1)[:, 0] for x in (last, _shifted(last, 1)))
    return _log_of_sum(*endings), forward


def ctc_loss(
    logits: Any, logit_paddings: Any, labels: Any, label_paddings: Any, *, blank_id: int = 0, log_epsilon: float = -1e5
) -> Array:
    """Minus the log-probability of each sequence of labels, over all ways to align it with the frames.

    `logits` is [batch, frames, classes] and `labels` [batch, length]; the paddings are 1 or true where a frame or a
    label is padding. Labels that cannot be aligned have the loss `-log_epsilon`, and no gradient.
    """
    logits, labels = widened(jnp.asarray(logits)), jnp.asarray(labels)
    frame_gaps, label_gaps = jnp.asarray(logit_paddings), jnp.asarray(label_paddings)
    fits = logits.ndim == 3 and labels.ndim == 2 and labels.shape[0] == logits.shape[0]
    if not (fits and frame_gaps.shape == logits.shape[:2] and label_gaps.shape == labels.shape):
        raise ValueError(
            "ctc_loss needs logits [batch,frames,classes] with paddings [batch,frames], and labels with paddings "
            f"[batch,length], not {logits.type}, {frame_gaps.type}, {labels.type} and {label_gaps.type}."
            f"{at(user_source())}"
        )
    if not dtypes.is_integer(labels.dtype):
        raise ValueError(f"ctc_loss needs integer labels, not {labels.type}.{at(user_source())}")
    blank = jnp.asarray(blank_id)
    message = f"blank_id must be one of the {logits.shape[2]} classes, counted from 0, not {{}}."
    fail_where((blank < 0) | (blank >= logits.shape[2]), ValueError, message, blank)
    for gaps in (frame_gaps, label_gaps):
        fail_where((gaps != 0) & (gaps != 1), ValueError, "A padding must be 0 or 1, not {}.", gaps)
    real_frames, real_labels = frame_gaps == 0, label_gaps == 0
    lengths = real_labels.sum(1)
    message = "A label follows padding. Put the padding of each row last, and mark it with 1."
    fail_where(real_labels != (jnp.arange(labels.shape[1]) < lengths[:, None]), ValueError, message)
    message = "A label is the blank, {}. Mark it as padding, or give the blank a class of its own with blank_id."
    fail_where(real_labels & (labels == blank), ValueError, message, labels)
    log_p = log_softmax(jnp.where(real_frames[:, :, None], logits, 0))
    total = alignments(log_p, real_frames, labels, lengths, blank_id)[0]
    return 0 - jnp.where(total == -jnp.inf, log_epsilon, total)
