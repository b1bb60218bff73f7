"""Schedules: functions from the number of steps taken so far to a learning rate, with optax's arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from murni import numpy as jnp
from murni.optim._base import Schedule


def constant_schedule(value: Any) -> Schedule:
    """Always `value`."""
    return lambda count: value


def polynomial_schedule(
    init_value: float, end_value: float, power: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """From `init_value` to `end_value`, as the share of `transition_steps` that remains to the `power`."""
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        remaining = 1 - jnp.clip(count - max(transition_begin, 0), 0, transition_steps) / transition_steps
        return end_value + (init_value - end_value) * remaining**power

    return schedule


def linear_schedule(init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0) -> Schedule:
    """A straight line from `init_value` to `end_value`, flat before and after."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0) -> Schedule:
    """Half a cosine wave from `init_value` down to `alpha * init_value`."""
    if not decay_steps > 0:
        raise ValueError(f"A cosine decay needs at least one step after any warm-up, not {decay_steps}.")

    def schedule(count: Any) -> Any:
        wave = (1 + jnp.cos(jnp.minimum(count, decay_steps) * (math.pi / decay_steps))) / 2
        return init_value * (alpha + (1 - alpha) * (wave if exponent == 1 else wave**exponent))

    return schedule


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiplies `init_value` by `decay_rate` every `transition_steps`, smoothly or in stairs, until `end_value`."""
    if transition_steps <= 0 or decay_rate == 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        elapsed = jnp.maximum(count - max(transition_begin, 0), 0)
        periods = elapsed // transition_steps * 1.0 if staircase else elapsed / transition_steps
        value = init_value * decay_rate**periods
        return value if end_value is None else (jnp.maximum if decay_rate < 1 else jnp.minimum)(value, end_value)

    return schedule


def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """`init_value`, times each scale whose boundary has been reached."""
    boundaries, values = sorted(boundaries_and_scales or {}), [init_value]
    for boundary in boundaries:
        values.append(values[-1] * (boundaries_and_scales or {})[boundary])
    return join_schedules([constant_schedule(value) for value in values], boundaries)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Each schedule in turn, counting from zero at its boundary."""
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError(f"{len(schedules)} schedules need {len(schedules) - 1} rising boundaries, not {boundaries}.")

    def schedule(count: Any) -> Any:
        value = schedules[0](count)
        for boundary, later in zip(boundaries, schedules[1:]):
            value = jnp.where(count < boundary, value, later(count - boundary))
        return value

    return schedule


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """A straight rise to `peak_value`, which then stays."""
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return rise if warmup_steps > 0 else constant_schedule(peak_value)


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A straight rise to `peak_value`, then a cosine decay to `end_value`. `decay_steps` includes the warm-up."""
    floor = end_value / peak_value if peak_value else 0.0
    decay = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, floor, exponent)
    return join_schedules([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])


def warmup_exponential_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """A straight rise to `peak_value`, then an `exponential_decay`."""
    decay = exponential_decay(peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value)
    return join_schedules([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])
