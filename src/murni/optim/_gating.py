"""Wrappers that let an optimiser act only on some steps."""

from typing import Any, NamedTuple

from murni import lax
from murni import numpy as jnp
from murni.core import tree
from murni.core.array import Array
from murni.optim._base import (
    GradientTransformation,
    Schedule,
    first_count,
    next_count,
    require_transformation,
    run,
    transformation,
    zeros_like,
)


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any


class MultiStepsState(NamedTuple):
    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: Any


def all_finite(values: Any) -> Array:
    finite = jnp.asarray(True)
    for leaf in tree.leaves(values):
        finite &= jnp.isfinite(leaf).all()
    return finite


def _run_if(condition: Array, inner: Any, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
    return lax.cond(condition, lambda: run(inner, updates, state, params, extra), lambda: (zeros_like(updates), state))


def apply_if_finite(inner: Any, max_consecutive_errors: int) -> GradientTransformation:
    """Skips a step whose gradient holds NaN or infinity: the update is zero, and `inner`'s state stays.

    After `max_consecutive_errors` such steps in a row the next is let through, so that a broken run shows.
    """
    require_transformation(inner)

    def init(params: Any) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(first_count(), jnp.asarray(True), first_count(), inner.init(params))

    def update(updates: Any, state: ApplyIfFiniteState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        finite = all_finite(updates)
        in_a_row = jnp.where(finite, 0, next_count(state.notfinite_count))
        total = jnp.where(finite, state.total_notfinite, next_count(state.total_notfinite))
        proceed = finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = _run_if(proceed, inner, updates, state.inner_state, params, extra)
        return updates, ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    return transformation(init, update)


class MultiSteps:
    """Gradient accumulation: `opt` acts on the mean, or the sum, of every k gradients, and updates between are zero.

    `every_k_schedule` is k, or a function from the number of steps that `opt` has made to k.
    """

    def __init__(self, opt: Any, every_k_schedule: int | Schedule, use_grad_mean: bool = True) -> None:
        require_transformation(opt)
        if isinstance(every_k_schedule, int) and every_k_schedule < 1:
            raise ValueError(f"MultiSteps must gather at least one gradient a step, not {every_k_schedule}.")

        def init(params: Any) -> MultiStepsState:
            return MultiStepsState(first_count(), first_count(), opt.init(params), zeros_like(params))

        def update(updates: Any, state: MultiStepsState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
            seen = state.mini_step + 1
            full = seen >= (every_k_schedule(state.gradient_step) if callable(every_k_schedule) else every_k_schedule)
            gathered = tree.tree_map(
                lambda g, old: old + (g - old) / seen.astype(g.dtype) if use_grad_mean else old + g,
                updates,
                state.acc_grads,
            )
            updates, inner_state = _run_if(full, opt, gathered, state.inner_opt_state, params, extra)
            kept = tree.tree_map(lambda g: jnp.where(full, 0, g), gathered)
            steps = jnp.where(full, next_count(state.gradient_step), state.gradient_step)
            return updates, MultiStepsState(jnp.where(full, 0, seen), steps, inner_state, kept)

        self.init, self.update = transformation(init, update)

    def gradient_transformation(self) -> GradientTransformation:
        """This object's `init` and `update` as a pair."""
        return GradientTransformation(self.init, self.update)

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether the call that gave `state` made a real step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)
