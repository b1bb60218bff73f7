"""Schedules: functions from the number of steps taken so far to a learning rate, with optax's arguments."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from murni import numpy as jnp
from murni.core.source import at, user_source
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


def _through(knots: Sequence[tuple[int, float]], interpolate_type: str) -> Schedule:
    """Passes through each (step, value), and then stays at the last. Of two at one step, the later counts."""

    def segment(steps: int, start: float, end: float) -> Schedule:
        def schedule(count: Any) -> Any:
            remaining = jnp.clip(steps - count, 0, steps) / max(steps, 1)
            # The squared sine is (1 + cos) / 2, but keeps its digits where it nears zero.
            weight = jnp.sin(remaining * (math.pi / 2)) ** 2 if interpolate_type == "cosine" else remaining
            return weight * start + (1 - weight) * end

        return schedule

    pieces = [segment(stop - step, start, end) for (step, start), (stop, end) in itertools.pairwise(knots)]
    return join_schedules([*pieces, constant_schedule(knots[-1][1])], [step for step, _ in knots[1:]])


def piecewise_interpolate_schedule(
    interpolate_type: str, init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """Like `piecewise_constant_schedule`, but it moves to each boundary's value along a "linear" or "cosine" path."""
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(f"interpolate_type must be 'linear' or 'cosine', not {interpolate_type!r}.{at(user_source())}")
    knots = [(0, init_value)]
    for boundary, scale in sorted((boundaries_and_scales or {}).items()):
        knots.append((boundary, knots[-1][1] * scale))
    return _through(knots, interpolate_type)


def _phase_ends(transition_steps: int, **shares: float) -> list[int]:
    if transition_steps <= 0:
        raise ValueError(f"A cycle needs at least one step, not {transition_steps}.{at(user_source())}")
    if any(not a <= b for a, b in itertools.pairwise([0, *shares.values(), 1])):
        raise ValueError(f"A cycle needs 0 <= {' <= '.join(shares)} <= 1, but has {shares}.{at(user_source())}")
    return [0, *(int(share * transition_steps) for share in shares.values()), int(transition_steps)]


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """From `peak_value / div_factor` up to `peak_value`, and down to that start over `final_div_factor`.

    The rise takes the share `pct_start` of the steps, and each phase is half a cosine wave (Smith and Topin, 2017).
    """
    start = peak_value / div_factor
    ends = _phase_ends(transition_steps, pct_start=pct_start)
    return _through(list(zip(ends, [start, peak_value, start / final_div_factor])), "cosine")


def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Three lines: from `peak_value / div_factor` to `peak_value`, back, and down to that over `final_div_factor`."""
    start = peak_value / div_factor
    ends = _phase_ends(transition_steps, pct_start=pct_start, pct_final=pct_final)
    return _through(list(zip(ends, [start, peak_value, start, start / final_div_factor])), "linear")


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: one `warmup_cosine_decay_schedule` after another, each with its own arguments."""
    cycles = list(cosine_kwargs)
    if not cycles:
        raise ValueError(f"sgdr_schedule needs the arguments of at least one cycle.{at(user_source())}")
    schedules = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    return join_schedules(schedules, list(itertools.accumulate(cycle["decay_steps"] for cycle in cycles[:-1])))


def cosine_restarts_schedule(init_value: float, first_steps: int, growth: int = 1, end_value: float = 0.0) -> Schedule:
    """Cosine decays from `init_value` to `end_value` without end, each `growth` times as long as the one before."""
    if not (first_steps >= 1 and growth >= 1 and first_steps % 1 == growth % 1 == 0):
        raise ValueError(
            f"first_steps and growth must be whole numbers of at least 1, not {first_steps} and {growth}. "
            f"For cycles of other lengths, use sgdr_schedule.{at(user_source())}"
        )

    def decayed(share: Any) -> Any:
        return end_value + (init_value - end_value) * jnp.cos(share * (math.pi / 2)) ** 2

    if growth == 1:
        return lambda count: decayed(count % first_steps / first_steps)
    # A logarithm could round to the wrong cycle at a restart, and an int32 count reaches at most 31 of them.
    starts = [0]
    while (following := int(starts[-1] * growth + first_steps)) < 2**31:
        starts.append(following)

    def schedule(count: Any) -> Any:
        start = jnp.max(jnp.where(jnp.asarray(starts) <= jnp.expand_dims(count, -1), jnp.asarray(starts), 0), -1)
        return decayed((count - start) / (first_steps + start * (growth - 1.0)))

    return schedule
