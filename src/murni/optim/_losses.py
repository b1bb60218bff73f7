"""Losses, with optax's arguments. None takes a mean unasked, and half-precision inputs give float32."""

import math
from typing import Any, Literal

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.core.types import canonical_axis
from murni.nn._layer_tools import widened
from murni.nn.functions import log_sigmoid, log_softmax, sigmoid, softplus
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import select


def _wide(x: Any) -> Array:
    return widened(jnp.asarray(x))


def _error(predictions: Any, targets: Any) -> Array:
    predictions = _wide(predictions)
    if targets is None:
        return predictions
    targets = jnp.asarray(targets)
    if predictions.shape != targets.shape:  # Broadcasting [n, 1] against [n] would compare every pair.
        raise ValueError(
            f"The predictions are {predictions.type} and the targets {targets.type}. "
            f"Give them one shape.{at(user_source())}"
        )
    return predictions - targets


def _weighted(weights: Array, logarithms: Array) -> Array:
    """The product, in which zero times an infinite logarithm is zero."""
    return weights * jnp.where((weights == 0) & jnp.isinf(logarithms), 0, logarithms)


def _log_probabilities(logits: Array, axis: Any, where: Any) -> Array:
    return log_softmax(logits if where is None else jnp.where(where, logits, -jnp.inf), axis)


def softmax_cross_entropy(logits: Any, labels: Any, axis: Any = -1, where: Any = None) -> Array:
    """The cross-entropy of `softmax(logits)` against the probabilities `labels`, over the classes in `where`.

    A class with a logit of -inf and a label of zero adds nothing.
    """
    logits, labels = _wide(logits), jnp.asarray(labels)
    if labels.shape != logits.shape and (labels.ndim != logits.ndim or labels.shape[-1:] != logits.shape[-1:]):
        raise ValueError(
            f"The logits are {logits.type} and the labels {labels.type}. Give a probability for each class, or use "
            f"softmax_cross_entropy_with_integer_labels.{at(user_source())}"
        )
    terms = _weighted(labels, _log_probabilities(logits, axis, where))
    return -jnp.sum(terms if where is None else jnp.where(where, terms, 0), axis)


def softmax_cross_entropy_with_integer_labels(
    logits: Any,
    labels: Any,
    axis: int = -1,
    where: Any = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "none",
) -> Array:
    """Minus the logarithm of the probability that `softmax(logits)` gives each label. One out of range is an error.

    A place whose label is `ignore_index` has no loss and no gradient. `reduction="mean"` averages over the other
    places, and gives 0 if there are none.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}.{at(user_source())}")
    logits, labels = _wide(logits), jnp.asarray(labels)
    axis = canonical_axis(axis, logits.ndim)
    classes, shape = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    if not dtypes.is_integer(labels.dtype) or labels.shape != shape:
        raise ValueError(
            f"The labels of {logits.type} logits must be integers of shape {list(shape)}, but are {labels.type}. "
            f"For probabilities, use softmax_cross_entropy.{at(user_source())}"
        )
    labels = labels if labels.itemsize >= 4 else labels.astype(dtypes.int32)
    counted, stray = _not_ignored(labels, ignore_index), (labels < 0) | (labels >= classes)
    message = f"The label {{}} is not one of {classes} classes. To skip the places with it, give it as ignore_index."
    fail_where(stray if counted is None else stray & counted, IndexError, message, labels)
    chosen = lax.broadcasted_iota(labels.dtype, logits.shape, axis) == jnp.expand_dims(labels, axis)
    loss = -jnp.sum(select(chosen, _log_probabilities(logits, axis, where), 0), axis)
    if where is not None:
        has_class = jnp.broadcast_to(where, logits.shape).any(axis)
        counted = has_class if counted is None else counted & has_class
    loss = loss if counted is None else jnp.where(counted, loss, 0)
    if reduction == "mean":
        return loss.sum() / jnp.maximum(jnp.ones_like(loss).sum(where=counted), 1)
    return loss.sum() if reduction == "sum" else loss


def _not_ignored(labels: Array, ignore_index: Any) -> Array | None:
    """Where `labels` differ from `ignore_index`, or None if none can equal it."""
    if ignore_index is None:
        return None
    index, limits = jnp.asarray(ignore_index), jnp.iinfo(labels.dtype)
    if index.ndim or not dtypes.is_integer(index.dtype):
        raise TypeError(f"ignore_index must be one integer, such as -100, not {index.type}.{at(user_source())}")
    if isinstance(ignore_index, int) and not limits.min <= ignore_index <= limits.max:
        return None
    return labels != ignore_index


def sigmoid_binary_cross_entropy(logits: Any, labels: Any) -> Array:
    """The cross-entropy of `sigmoid(logits)` against the probabilities `labels`, element by element."""
    logits = _wide(logits)
    labels = jnp.asarray(labels).astype(logits.dtype)
    if jnp.broadcast_shapes(logits.shape, labels.shape) != logits.shape:
        raise ValueError(f"The logits are {logits.type} and the labels {labels.type}. Give them one shape.")
    return -_weighted(labels, log_sigmoid(logits)) - _weighted(1 - labels, log_sigmoid(-logits))


def sigmoid_focal_loss(logits: Any, labels: Any, *, alpha: float | None = None, gamma: float = 2.0) -> Array:
    """Binary cross-entropy that counts less where the prediction is already right. `alpha` weights the positives."""
    logits = _wide(logits)
    labels = jnp.asarray(labels).astype(logits.dtype)
    wrong = labels * sigmoid(-logits) + (1 - labels) * sigmoid(logits)
    loss = sigmoid_binary_cross_entropy(logits, labels) * jnp.where(wrong == 0, 0**gamma, wrong**gamma)
    return loss if alpha is None else loss * (alpha * labels + (1 - alpha) * (1 - labels))


def squared_error(predictions: Any, targets: Any = None) -> Array:
    """`(predictions - targets) ** 2`, for arrays of one shape."""
    return _error(predictions, targets) ** 2


def l2_loss(predictions: Any, targets: Any = None) -> Array:
    """Half the squared error."""
    return squared_error(predictions, targets) / 2


def huber_loss(predictions: Any, targets: Any = None, *, delta: float = 1.0) -> Array:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    error = _error(predictions, targets)
    return jnp.where(jnp.abs(error) <= delta, error * error / 2, delta * (jnp.abs(error) - delta / 2))


def log_cosh(predictions: Any, targets: Any = None) -> Array:
    """`log(cosh(predictions - targets))`, without overflow or cancellation."""
    error = _error(predictions, targets)
    near = jnp.log1p(2 * jnp.sinh(error / 2) ** 2)
    return jnp.where(jnp.abs(error) < 1, near, jnp.abs(error) + softplus(-2 * jnp.abs(error)) - math.log(2))


def hinge_loss(predictor_outputs: Any, targets: Any) -> Array:
    """`max(0, 1 - predictor_outputs * targets)`, for targets of -1 and 1."""
    return jnp.maximum(0, 1 - _wide(predictor_outputs) * targets)


def kl_divergence(log_predictions: Any, targets: Any, axis: Any = -1, where: Any = None) -> Array:
    """The Kullback-Leibler divergence of the probabilities `targets` from `exp(log_predictions)`."""
    targets = _wide(targets)
    terms = targets * jnp.where(targets == 0, 0, jnp.log(targets)) - _weighted(targets, _wide(log_predictions))
    return jnp.sum(terms, axis, where=where)


def cosine_similarity(
    predictions: Any, targets: Any, *, epsilon: float = 0.0, axis: Any = -1, where: Any = None
) -> Array:
    """The cosine of the angle between vectors along `axis`. A squared norm counts as at least `epsilon`."""

    def direction(x: Array) -> Array:
        x = x if where is None else jnp.where(where, x, 0)
        length, least = jnp.linalg.vector_norm(x, axis=axis, keepdims=True), epsilon**0.5
        return x / jnp.where(length < least, least, length)

    return jnp.sum(direction(_wide(predictions)) * direction(_wide(targets)), axis)


def smooth_labels(labels: Any, alpha: float, *, axis: int = -1) -> Array:
    """Probabilities with the share `alpha` spread evenly over all classes."""
    labels = _wide(labels)
    return (1 - alpha) * labels + alpha / labels.shape[axis]
