"""Smaller steps once a loss has stopped falling."""

from typing import Any, NamedTuple

from murni import numpy as jnp
from murni.core import tree
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.optim._base import GradientTransformation, first_count, next_count, number_dtype, transformation
from murni.optim._scaling import scale


class ReduceLROnPlateauState(NamedTuple):
    scale: Array
    best_value: Array
    plateau_count: Array
    cooldown_count: Array
    count: Array  # type: ignore[assignment]
    avg_value: Array


def _require(name: str, value: Any, rule: str, holds: Any) -> None:
    if isinstance(value, int | float) and not holds:
        raise ValueError(f"reduce_on_plateau: {name} must be {rule}, not {value}.{at(user_source())}")


def reduce_on_plateau(
    factor: float = 0.1,
    patience: int = 10,
    rtol: float = 1e-4,
    atol: float = 0.0,
    cooldown: int = 0,
    accumulation_size: int = 1,
    min_scale: float = 0.0,
) -> GradientTransformation:
    """Scales updates by `state.scale`, which shrinks by `factor` when `patience` losses in a row set no record.

    `update` takes the loss as `value=`, and judges the mean of every `accumulation_size` of them. A record beats the
    last by more than `rtol` of its size plus `atol`. After each reduction, `cooldown` losses count against nothing.
    """
    _require("factor", factor, "between 0 and 1", (factor > 0) & (factor < 1))
    _require("accumulation_size", accumulation_size, "at least 1", accumulation_size >= 1)
    for name, value in {"patience": patience, "rtol": rtol, "atol": atol, "cooldown": cooldown}.items():
        _require(name, value, "zero or more", value >= 0)

    def init(params: Any) -> ReduceLROnPlateauState:
        one, best, mean = (jnp.asarray(x, number_dtype(params)) for x in (1, jnp.inf, 0))
        return ReduceLROnPlateauState(one, best, first_count(), first_count(), first_count(), mean)

    def judged(state: ReduceLROnPlateauState) -> ReduceLROnPlateauState:
        best, is_cooling = state.best_value, state.cooldown_count > 0
        is_record = state.avg_value < jnp.where(jnp.isinf(best), best, best - rtol * jnp.abs(best) - atol)
        waited = jnp.where(is_record | is_cooling, 0, next_count(state.plateau_count))
        reduces = waited >= jnp.maximum(patience, 1)
        return ReduceLROnPlateauState(
            jnp.where(reduces, jnp.maximum(state.scale * factor, min_scale), state.scale),
            jnp.where(is_record, state.avg_value, best),
            jnp.where(reduces, 0, waited),
            jnp.where(reduces, cooldown, jnp.maximum(state.cooldown_count - 1, 0)).astype(waited.dtype),
            first_count(),
            jnp.zeros_like(best),
        )

    def update(updates: Any, state: ReduceLROnPlateauState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        if extra.get("value") is None or jnp.ndim(extra["value"]):
            raise TypeError(
                "reduce_on_plateau needs the loss, as one number. "
                f"Call update(updates, state, params, value=loss).{at(user_source())}"
            )
        count, value = next_count(state.count), jnp.asarray(extra["value"], state.avg_value.dtype)
        state = state._replace(count=count, avg_value=(state.count * state.avg_value + value) / count)
        state = tree.tree_map(lambda new, old: jnp.where(count >= accumulation_size, new, old), judged(state), state)
        return scale(state.scale).update(updates, ())[0], state

    return transformation(init, update)
