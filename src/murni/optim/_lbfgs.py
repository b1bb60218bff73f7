"""L-BFGS and its line search, after Nocedal and Wright's Numerical Optimization (algorithms 7.4, 3.5 and 3.6)."""

# mypy: disable-error-code="assignment"
# (A field named `count` hides `tuple.count`.)

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.core.tree import tree_map
from murni.optim._base import (
    GradientTransformation,
    Rate,
    chain,
    first_count,
    global_norm,
    next_count,
    required,
    transformation,
    working_copy,
    zeros_like,
)
from murni.optim._scaling import identity, scale_by_learning_rate
from murni.transforms.autodiff.gradients import value_and_grad
from murni.transforms.diagnostics.key_reuse import allowing_reuse


class ScaleByLBFGSState(NamedTuple):
    count: Array
    params: Any
    updates: Any
    diff_params_memory: Any
    diff_updates_memory: Any
    weights_memory: Array


class ZoomLinesearchInfo(NamedTuple):
    num_linesearch_steps: Array
    decrease_error: Array
    curvature_error: Array


class ScaleByZoomLinesearchState(NamedTuple):
    learning_rate: Array
    value: Array
    grad: Any
    info: ZoomLinesearchInfo


def _real_dtype(values: Any) -> Any:
    return dtypes.real_part(jnp.result_type(dtypes.float32, *tree.leaves(values)))


def _dot(x: Any, y: Any) -> Array:
    terms = tree.leaves(tree_map(lambda a, b: jnp.sum(jnp.real(jnp.conj(a) * b)), x, y))
    return functools.reduce(jnp.add, terms, jnp.zeros((), _real_dtype(x)))


def _moved(x: Any, factor: Array, direction: Any) -> Any:
    return tree_map(lambda a, b: (a + factor * b).astype(a.dtype), x, direction)


def _times(factor: Array, x: Any) -> Any:
    return tree_map(lambda a: (factor * a).astype(a.dtype), x)


def _choose(condition: Array, first: Any, second: Any) -> Any:
    return tree_map(lambda a, b: jnp.where(condition, a, b), first, second)


def scale_by_lbfgs(memory_size: int = 10, scale_init_precond: bool = True) -> GradientTransformation:
    """Multiplies the gradient by an inverse Hessian, estimated from the last `memory_size` steps."""
    if memory_size < 1:
        raise ValueError(f"L-BFGS needs a memory_size of at least 1, not {memory_size}.")

    def init(params: Any) -> ScaleByLBFGSState:
        memories = (tree_map(lambda x: jnp.zeros((memory_size, *x.shape), x.dtype), params) for _ in range(2))
        weights = jnp.zeros(memory_size, _real_dtype(params))
        return ScaleByLBFGSState(first_count(), zeros_like(params), zeros_like(params), *memories, weights)  # type: ignore[call-arg]

    def update(gradient: Any, state: ScaleByLBFGSState, params: Any, _: Any) -> tuple[Any, Any]:
        started, newest = state.count > 0, (state.count - 1) % memory_size
        step, change = tree_map(
            lambda new, old: jnp.where(started, new - old, 0),
            (required(params, gradient, "L-BFGS"), gradient),
            (state.params, state.updates),
        )
        curvature, size = _dot(step, change), _dot(change, change)
        latest = step, change, jnp.where(curvature == 0, 0, 1 / curvature)
        memory = tree_map(lambda rows, row: rows.at[newest].set(row), tuple(state[3:]), latest)
        oldest_first = (state.count + jnp.arange(memory_size)) % memory_size

        def project(vector: Any, slot: Array) -> tuple[Any, Array]:
            s, y, weight = tree_map(lambda rows: rows[slot], memory)
            share = weight * _dot(s, vector)
            return _moved(vector, -share, y), share

        def restore(vector: Any, item: tuple[Array, Array]) -> tuple[Any, None]:
            s, y, weight = tree_map(lambda rows: rows[item[0]], memory)
            return _moved(vector, item[1] - weight * _dot(y, vector), s), None

        vector, shares = lax.scan(project, gradient, oldest_first, reverse=True)
        if scale_init_precond:  # With no curvature known yet, the first step has a length of at most 1.
            cautious = jnp.minimum(1, 1 / global_norm(gradient))
            vector = _times(jnp.where(started, jnp.where(size > 0, curvature / size, 1), cautious), vector)
        vector, _ = lax.scan(restore, vector, (oldest_first, shares))
        return vector, ScaleByLBFGSState(next_count(state.count), params, gradient, *memory)

    return transformation(init, update)


class _Point(NamedTuple):
    step: Array
    value: Array
    slope: Array


class _Search(NamedTuple):
    low: _Point  # The lowest point so far that decreased enough.
    high: _Point  # Once `bracketed`, an acceptable point lies between `low` and this.
    spare: _Point  # The end that was dropped last, which gives the cubic its fourth condition.
    bracketed: Array
    fallback: tuple[Array, Array, Any]  # The step, value and gradient to settle for if the search fails.
    result: ScaleByZoomLinesearchState
    running: Array


def _interpolated(low: _Point, high: _Point, spare: _Point) -> Array:
    """The minimum of a cubic or else a parabola through the points, if it is well inside the bracket, or its middle."""
    width, reach = high.step - low.step, spare.step - low.step
    bend, other_bend = ((p.value - low.value - low.slope * t) / (t * t) for p, t in ((high, width), (spare, reach)))
    third = (bend - other_bend) / (width - reach)
    second = bend - third * width
    cubic = (jnp.sqrt(second * second - 3 * third * low.slope) - second) / (3 * third)
    offset = width / 2
    for candidate, margin in ((-low.slope / (2 * bend), 0.1), (cubic, 0.2)):
        offset = jnp.where(jnp.abs(candidate / width - 0.5) < 0.5 - margin, candidate, offset)
    return low.step + offset


def _violation(excess: Array) -> Array:
    return jnp.where(jnp.isnan(excess), jnp.inf, jnp.maximum(excess, 0))


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: float | None = None,
    tol: float = 0.0,
    increase_factor: float = 2.0,
    slope_rtol: float = 1e-4,
    curv_rtol: float = 0.9,
    approx_dec_rtol: float | None = 1e-6,
    stepsize_precision: float = 1e-5,
    initial_guess_strategy: str = "keep",
) -> GradientTransformation:
    """Scales a direction of descent to a step that meets the strong Wolfe conditions.

    Call it as `update(direction, state, params, value=..., grad=..., value_fn=...)`; further keywords go to `value_fn`.
    The first trial is the last step's size ("keep") or 1 ("one").
    """
    if initial_guess_strategy not in ("keep", "one"):
        raise ValueError(f"initial_guess_strategy must be 'keep' or 'one', not {initial_guess_strategy!r}.")
    longest = jnp.inf if max_learning_rate is None else max_learning_rate

    def init(params: Any) -> ScaleByZoomLinesearchState:
        one, *unknown = (jnp.asarray(x, _real_dtype(params)) for x in (1, jnp.inf, jnp.inf, jnp.inf))
        info = ZoomLinesearchInfo(first_count(), unknown[0], unknown[1])
        return ScaleByZoomLinesearchState(one, unknown[2], zeros_like(params), info)

    def errors(origin: _Point, trial: _Point) -> tuple[Array, Array]:
        rise = trial.value - origin.value
        shortfall = rise - slope_rtol * trial.step * origin.slope
        if approx_dec_rtol is not None:  # Hager and Zhang's test, for when rounding hides the decrease.
            by_slope = trial.slope + (1 - 2 * slope_rtol) * origin.slope
            shortfall = jnp.minimum(shortfall, jnp.maximum(by_slope, rise - approx_dec_rtol * jnp.abs(origin.value)))
        return _violation(shortfall), _violation(jnp.abs(trial.slope) - curv_rtol * jnp.abs(origin.slope))

    def narrowed(search: _Search, origin: _Point, guess: Array, evaluate: Callable[[Array], Any]) -> _Search:
        low, high, spare, bracketed, fallback = search[:5]
        count = search.result.info.num_linesearch_steps
        further = jnp.minimum(jnp.where(count == 0, guess, increase_factor * low.step), longest)
        trial, gradient = evaluate(jnp.where(bracketed, _interpolated(low, high, spare), further))
        decrease, curvature = errors(origin, trial)
        found = trial.step, trial.value, gradient
        fallback = _choose((decrease <= tol) & (~bracketed | (trial.value < fallback[1])), found, fallback)

        worse = (decrease > 0) | ((trial.value >= low.value) & (count > 0))
        turned = ~worse & (trial.slope * jnp.where(bracketed, high.step - low.step, 1) >= 0)
        closed = bracketed | worse | turned
        done = (jnp.maximum(decrease, curvature) <= tol) | (~closed & (trial.step >= longest))
        tight = bracketed & (jnp.abs(high.step - low.step) <= stepsize_precision) & (fallback[0] > 0)
        failed = ~done & (tight | (count + 1 >= max_linesearch_steps))
        found = _choose(failed & ((fallback[0] > 0) | jnp.isinf(decrease)), fallback, found)
        result = ScaleByZoomLinesearchState(
            found[0], found[1], found[2], ZoomLinesearchInfo(count + 1, decrease, curvature)
        )
        new_low, new_high = _choose(worse, (low, trial), (trial, _choose(turned, low, high)))
        spare = _choose(bracketed, _choose(worse | turned, high, low), new_low)
        return _Search(new_low, new_high, spare, closed, fallback, result, ~(done | failed))

    def update(direction: Any, state: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        if params is None or not {"value", "grad", "value_fn"} <= extra.keys():
            raise TypeError(
                "A line search needs the loss. Call update(gradients, state, params, value=loss_value, "
                f"grad=gradients, value_fn=loss).{at(user_source())}"
            )
        keywords, dtype = dict(extra), state.value.dtype
        value, gradient = jnp.asarray(keywords.pop("value"), dtype), keywords.pop("grad")
        loss = allowing_reuse(value_and_grad(keywords.pop("value_fn")))

        def evaluate(step: Array) -> tuple[_Point, Any]:
            value, gradient = loss(_moved(params, step, direction), **keywords)
            return _Point(step, value.astype(dtype), _dot(tree_map(jnp.conj, gradient), direction)), gradient

        origin = _Point(jnp.zeros((), dtype), value, _dot(tree_map(jnp.conj, gradient), direction))
        guess = state.learning_rate if initial_guess_strategy == "keep" else jnp.ones((), dtype)
        no = jnp.asarray(False)
        start = _Search(origin, origin, origin, no, (origin.step, value, gradient), init(params), ~no)
        result = lax.while_loop(lambda s: s.running, lambda s: narrowed(s, origin, guess, evaluate), start).result
        return _times(result.learning_rate, direction), result

    return transformation(init, update)


_ZOOM = scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")


def lbfgs(
    learning_rate: Rate | None = None, memory_size: int = 10, scale_init_precond: bool = True, linesearch: Any = _ZOOM
) -> GradientTransformation:
    """L-BFGS, for a noiseless loss: `update(gradients, state, params, value=..., grad=gradients, value_fn=loss)`."""
    downhill = scale_by_learning_rate(1.0 if learning_rate is None else learning_rate)
    return chain(scale_by_lbfgs(memory_size, scale_init_precond), downhill, linesearch or identity())


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[Array, Any]]:
    """`value_and_grad(value_fn)` with a keyword `state`, whose line search has usually computed both already."""

    def is_search(node: Any) -> bool:
        return isinstance(node, ScaleByZoomLinesearchState)

    def remembered(params: Any, *args: Any, state: Any, **kwargs: Any) -> tuple[Array, Any]:
        searches = list(filter(is_search, tree.leaves(state, is_search)))
        if len(searches) != 1:
            raise ValueError(f"The state must hold one line search, but holds {len(searches)}.{at(user_source())}")
        known = searches[0]

        def compute() -> tuple[Array, Any]:
            value, gradient = allowing_reuse(value_and_grad(value_fn))(params, *args, **kwargs)
            return value.astype(known.value.dtype), working_copy(gradient)

        return lax.cond(jnp.isfinite(known.value), lambda: (known.value, known.grad), compute)

    return remembered
