"""Transformations that clip, scale or decay, and remember at most a count."""

from typing import Any, NamedTuple

from murni import numpy as jnp
from murni.core.array import Array
from murni.core.tree import tree_map
from murni.lax._norms import root_mean_square
from murni.optim._base import (
    GradientTransformation,
    Rate,
    Schedule,
    first_count,
    global_norm,
    next_count,
    required,
    stateless,
    transformation,
    zeros_like,
)
from murni.optim._masks import masked


class ScaleByScheduleState(NamedTuple):
    count: Array  # type: ignore[assignment]


def _scaled(updates: Any, factor: Any) -> Any:
    return tree_map(lambda g: (g * factor).astype(g.dtype), updates)


def _require_not_negative(name: str, value: Any) -> None:
    if isinstance(value, int | float) and not value >= 0:
        raise ValueError(f"{name} must be zero or more, not {value}.")


def identity() -> GradientTransformation:
    """Leaves updates as they are."""
    return stateless(lambda updates, _: updates)


def set_to_zero() -> GradientTransformation:
    """Makes every update zero."""
    return stateless(lambda updates, _: zeros_like(updates))


def scale(step_size: Any) -> GradientTransformation:
    """Multiplies updates by a number."""
    return stateless(lambda updates, _: _scaled(updates, step_size))


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiplies updates by a function of the number of steps before this one."""

    def update(updates: Any, state: ScaleByScheduleState, *_: Any) -> tuple[Any, Any]:
        return _scaled(updates, step_size_fn(state.count)), ScaleByScheduleState(next_count(state.count))

    return transformation(lambda _: ScaleByScheduleState(first_count()), update)


def scale_by_learning_rate(learning_rate: Rate | None = None, *, flip_sign: bool = True) -> GradientTransformation:
    """Multiplies updates by minus a number or a schedule, which turns gradients into steps downhill."""
    sign = -1 if flip_sign else 1
    if callable(learning_rate):
        return scale_by_schedule(lambda count: sign * learning_rate(count))
    return identity() if learning_rate is None else scale(sign * learning_rate)


def clip(max_delta: Any) -> GradientTransformation:
    """Limits each element to the range from `-max_delta` to `max_delta`."""
    _require_not_negative("max_delta", max_delta)
    return stateless(lambda updates, _: tree_map(lambda g: jnp.clip(g, -max_delta, max_delta), updates))


def clip_by_global_norm(max_norm: Any) -> GradientTransformation:
    """Scales all updates down together, so that their joint norm is at most `max_norm`."""
    _require_not_negative("max_norm", max_norm)

    def update(updates: Any, _: Any) -> Any:
        norm = global_norm(updates)
        return _scaled(updates, jnp.where(norm <= max_norm, 1, max_norm / norm))

    return stateless(update)


def clip_by_block_rms(threshold: Any) -> GradientTransformation:
    """Scales each array down, so that its root mean square is at most `threshold`."""
    _require_not_negative("threshold", threshold)
    return stateless(
        lambda updates, _: tree_map(lambda g: g / jnp.maximum(1, root_mean_square(g) / threshold), updates)
    )


def add_decayed_weights(weight_decay: Rate = 0.0, mask: Any = None) -> GradientTransformation:
    """Adds `weight_decay`, a number or a schedule, times the parameters. See `masked` for the forms of `mask`."""

    def decayed(updates: Any, params: Any, rate: Any) -> Any:
        return tree_map(jnp.add, updates, _scaled(required(params, updates, "Weight decay"), rate))

    if callable(weight_decay):

        def update(updates: Any, state: ScaleByScheduleState, params: Any, _: Any) -> tuple[Any, Any]:
            return decayed(updates, params, weight_decay(state.count)), ScaleByScheduleState(next_count(state.count))

        decay = transformation(lambda _: ScaleByScheduleState(first_count()), update)
    else:
        decay = stateless(lambda updates, params: decayed(updates, params, weight_decay))
    return decay if mask is None else masked(decay, mask)


def scale_by_trust_ratio(
    min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0
) -> GradientTransformation:
    """Gives each array's update the norm of its parameter, unless either is zero."""

    def rescaled(update: Array, param: Array) -> Array:
        step, size = (jnp.maximum(global_norm(x), min_norm) for x in (update, param))
        return update * jnp.where((step == 0) | (size == 0), 1, trust_coefficient * size / (step + eps))

    return stateless(
        lambda updates, params: tree_map(rescaled, updates, required(params, updates, "scale_by_trust_ratio"))
    )


def scale_by_param_block_rms(min_scale: float = 1e-3) -> GradientTransformation:
    """Multiplies each array's update by the root mean square of its parameter, or by `min_scale` if that is more."""

    def rescaled(update: Array, param: Array) -> Array:
        return update * jnp.maximum(root_mean_square(param), min_scale)

    return stateless(
        lambda updates, params: tree_map(rescaled, updates, required(params, updates, "scale_by_param_block_rms"))
    )
