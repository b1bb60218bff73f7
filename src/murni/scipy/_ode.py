"""Initial value problems by the adaptive Dormand-Prince 5(4) method, with gradients from the adjoint equation.

The coefficients, the first step and the dense output follow Hairer, Norsett and Wanner, Solving Ordinary Differential
Equations I, sections II.4 to II.6.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import murni.numpy as mnp
from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.lists import drop, keep, merge
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.lax._norms import root_mean_square
from murni.lax.linalg import _matrices as mx
from murni.numpy.linalg._operands import epsilon
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import convert, select, stop_gradient
from murni.scipy._vectors import flat, require_like, unflattener
from murni.transforms.arguments import user_facing
from murni.transforms.autodiff.gradients import vjp
from murni.transforms.batching.vmap import vmap
from murni.transforms.control.scan import scan
from murni.transforms.control.while_loop import while_loop
from murni.transforms.custom.derivatives import custom_vjp
from murni.transforms.diagnostics.key_reuse import allowing_reuse

Field = Callable[[Array, Array], Array]

# Each stage's time, and its weights of the earlier slopes. The last stage is the result of the step.
_STAGES = (
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_QUARTIC = (
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
    701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
)  # fmt: skip


class _Control(NamedTuple):
    rtol: Any
    atol: Any
    max_steps: Any
    max_size: Any


class _State(NamedTuple):
    time: Array
    y: Array
    slope: Array
    size: Array  # Of the next attempt.
    earlier: Array  # The time at which the last step began.
    curve: list[Array]  # The coefficients that interpolate it.


def _weighted(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    first, *rest = (weight * slope for weight, slope in zip(weights, slopes) if weight)
    return sum(rest, first)


def _first_size(field: Field, y: Array, time: Array, slope: Array, control: _Control) -> Array:
    scale = control.atol + control.rtol * abs(y)
    height, speed = root_mean_square(y / scale), root_mean_square(slope / scale)
    trial = select((height > 1e-5) & (speed > 1e-5), 0.01 * height / speed, 1e-6)
    bend = root_mean_square((field(y + trial * slope, time + trial) - slope) / scale) / trial
    size = mnp.minimum(100 * trial, (0.01 / mnp.maximum(speed, bend)) ** 0.2)
    return convert(select(size > 0, size, 1e-6), time.dtype)


def _attempt(field: Field, state: _State, target: Array, control: _Control) -> _State:
    """One step if its error is small enough, and either way the size of the next."""
    # A shorter step would not advance the time, so this one is taken whatever its error.
    least = 2 * epsilon(target) * mnp.maximum(abs(state.time), epsilon(target) * abs(target))
    # The solution does not depend on the sizes of the steps, and their derivatives are mostly rounding noise.
    planned = stop_gradient(mnp.maximum(mnp.minimum(state.size, control.max_size), least))
    time = state.time + convert(planned, target.dtype)
    size, slopes = time - state.time, [state.slope]
    for fraction, weights in _STAGES:
        change = size * _weighted(weights, slopes)
        slopes.append(field(state.y + change, state.time + fraction * size))
    y = state.y + change
    allowed = control.atol + control.rtol * mnp.maximum(abs(y), abs(state.y))
    error = size * _weighted(_ERROR, slopes)
    ratio = root_mean_square(select(error == 0, 0, error / allowed))
    growth = select(ratio == ratio, mnp.clip(0.9 * ratio**-0.2, 0.2, 10), 0.2)
    bulge = size * slopes[0] - change
    curve = [state.y, change, bulge, change - size * slopes[-1] - bulge, size * _weighted(_QUARTIC, slopes)]
    accepted, new = (ratio <= 1) | (state.size <= least), _State(time, y, slopes[-1], size, state.time, curve)
    state = tree.tree_map(lambda new, old: select(accepted, new, old), new, state)
    return state._replace(size=convert(size * growth, size.dtype))


def _integrate(field: Field, y: Array, times: Array, control: _Control) -> Array:
    """The solution at each of the ascending `times`, the first of which is that of `y`."""

    def advance(state: _State, target: Array) -> tuple[_State, Array]:
        def going(pair: tuple[Array, _State]) -> Array:
            count, state = pair
            return (state.time < target) & (count < control.max_steps) & mnp.all(mnp.isfinite(state.y))

        _, state = while_loop(going, lambda pair: (pair[0] + 1, _attempt(field, pair[1], target, control)), (0, state))
        part = select(state.time > state.earlier, (target - state.earlier) / (state.time - state.earlier), 0)
        start, change, bulge, cubic, quartic = state.curve
        value = start + part * (change + (1 - part) * (bulge + part * (cubic + (1 - part) * quartic)))
        return state, select(state.time >= target, value, mnp.nan)

    time = times[0]
    slope = field(y, time)
    start = _State(time, y, slope, _first_size(field, y, time, slope, control), time, [y, *[mnp.zeros_like(y)] * 4])
    return mnp.concatenate([y[None], scan(advance, start, times[1:])[1]])


def _adjoint(field: Callable[..., Array], control: _Control, saved: Any, cotangents: Array) -> tuple[Any, ...]:
    """Runs from each time back to the one before: the solution, its cotangent, and the cotangent of the parameters."""
    ys, times, parameters = saved
    floating = [dtypes.is_inexact(x.dtype) for x in parameters]
    moving, fixed = keep(parameters, floating), drop(parameters, floating)
    unflatten = unflattener((ys[0], ys[0], moving))

    def backward(state: Array, negated_time: Array) -> Array:
        y, cotangent, _ = unflatten(state)
        time = convert(-negated_time, times.dtype)
        slope, pull = vjp(lambda y, moving: field(y, time, merge(floating, moving, fixed)), y, moving)
        return flat((-slope, *pull(cotangent)))

    def sensitivity(cotangent: Array, y: Array, time: Array) -> Array:
        return mx.real_part(mnp.sum(cotangent * field(y, time, parameters)))

    def retreat(carry: Any, interval: Any) -> tuple[Any, Array]:
        (cotangent, sums), (y, added, earlier, later) = carry, interval
        state = flat((y, cotangent + added, sums))
        span = convert(-mnp.stack([later, earlier]), dtypes.real_part(state.dtype))
        return unflatten(_integrate(backward, state, span, control)[1])[1:], sensitivity(added, y, later)

    start = mnp.zeros_like(ys[0]), [mnp.zeros(x.shape, x.dtype) for x in moving]
    (cotangent, sums), to_times = scan(retreat, start, (ys[1:], cotangents[1:], times[:-1], times[1:]), reverse=True)
    to_times = mnp.concatenate([-sensitivity(cotangent, ys[0], times[0])[None], to_times])
    return cotangent + cotangents[0], to_times, merge(floating, sums, [None] * len(fixed))


def _squeezed_leaves(x: Any) -> list[Array]:
    return [mnp.squeeze(leaf) for leaf in tree.leaves(x)]


@user_facing
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: Any = 1.4e-8,
    atol: Any = 1.4e-8,
    mxstep: Any = math.inf,
    hmax: Any = math.inf,
) -> Any:
    """Solve `dy/dt = func(y, t, *args)` from `y0` at `t[0]`, and stack the tree `y` at each of the times `t`.

    The times must all rise or all fall. Steps are at most `hmax` long. A result that `mxstep` steps do not reach, or
    that lies beyond an overflow, is NaN. Reverse mode works for `y0`, `t`, `args` and whatever `func` closes over.
    """
    t, unflatten, y = mnp.asarray(t), unflattener(y0), flat(y0)
    if t.ndim != 1 or not t.size or dtypes.kind(t.dtype) == "c":
        raise TypeError(f"odeint needs a vector of real times, not {t.type}. Start it with y0's.{at(user_source())}")
    y = convert(y, dtypes.computed_in(mnp.result_type(y.dtype, dtypes.to_inexact(t.dtype))))
    t = convert(t, dtypes.real_part(y.dtype))
    direction = convert(mnp.where(t[-1] < t[0], -1, 1), t.dtype)
    disordered = ~(direction * (t[1:] - t[:-1]) >= 0) | ~mnp.isfinite(t[1:] - t[:-1])
    fail_where(disordered, ValueError, "odeint: the time {} follows {}. Pass finite, sorted times.", t[1:], t[:-1])

    def slope(y: Array, time: Array) -> list[Array]:
        found = func(unflatten(y), direction * time, *args)
        # Where the leaves pair up their shapes must agree. Otherwise they are read in order, as from a list.
        if len(tree.leaves(found)) == len(tree.leaves(y0)) or flat(found).shape != y.shape:
            require_like("The result of odeint's function", *(_squeezed_leaves(x) for x in (found, y0)))
        found = flat(found)
        if mx.is_complex(found) and not mx.is_complex(y):
            raise TypeError(f"odeint: the slope is complex, but y0 is real. Make y0 complex.{at(user_source())}")
        return [direction * convert(found, y.dtype)]

    graph, captured = stage(allowing_reuse(slope), [y.type, t.type.with_shape(())], "odeint")

    def field(y: Array, time: Array, parameters: Sequence[Array]) -> Array:
        return graph(*parameters, y, time)[0]

    def solve(control: _Control, y: Array, times: Array, parameters: Sequence[Array]) -> Array:
        return _integrate(lambda y, time: field(y, time, parameters), y, times, control)

    def forward(control: _Control, y: Array, times: Array, parameters: Sequence[Array]) -> tuple[Array, Any]:
        ys = solver(control, y, times, parameters)
        return ys, (ys, times, parameters)

    solver = custom_vjp(solve, nondiff_argnums=(0,))
    solver.defvjp(forward, lambda control, saved, cotangents: _adjoint(field, control, saved, cotangents))
    return vmap(unflatten)(solver(_Control(rtol, atol, mxstep, hmax), y, direction * t, captured))
