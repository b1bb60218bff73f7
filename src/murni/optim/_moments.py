"""Transformations that keep running averages of gradients. Their states have optax's names and fields."""

# mypy: disable-error-code="assignment"
# (A field named `count` hides `tuple.count`.)

from collections.abc import Sequence
from typing import Any, NamedTuple

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.tree import tree_map
from murni.nn._layer_tools import squared
from murni.optim._base import GradientTransformation, cast, first_count, next_count, transformation, zeros_like


class TraceState(NamedTuple):
    trace: Any


class EmaState(NamedTuple):
    count: Array
    ema: Any


class ScaleByAdamState(NamedTuple):
    count: Array
    mu: Any
    nu: Any


class ScaleByRssState(NamedTuple):
    sum_of_squares: Any


class ScaleByRmsState(NamedTuple):
    nu: Any


class ScaleByRmsWithCountState(NamedTuple):
    count: Array
    nu: Any


class ScaleByRStdDevState(NamedTuple):
    mu: Any
    nu: Any


class ScaleByRStdDevWithCountState(NamedTuple):
    count: Array
    mu: Any
    nu: Any


class ScaleByLionState(NamedTuple):
    count: Array
    mu: Any


class FactoredState(NamedTuple):
    count: Array
    v_row: Any
    v_col: Any
    v: Any


class MuonState(NamedTuple):
    count: Array
    mu: Any


def _averaged(average: Any, values: Any, decay: Any) -> Any:
    return tree_map(lambda new, old: decay * old.astype(new.dtype) + (1 - decay) * new, values, average)


def _debiased(average: Any, decay: Any, count: Array) -> Any:
    """An average that began at zero, divided by the weight that its `count` terms have."""
    weights = {}
    for dtype in dict.fromkeys(x.dtype for x in tree.leaves(average)):
        real = dtypes.real_part(dtype)
        # 1 - decay ** count, without the cancellation that costs float32 four digits for a decay of 0.999.
        weights[dtype] = -jnp.expm1(count.astype(real) * jnp.log1p(jnp.asarray(decay - 1, real)))
    return tree_map(lambda x: x / weights[x.dtype], average)


def _looking_ahead(average: Any, updates: Any, decay: Any, count: Array) -> Any:
    """Nesterov's form of a debiased average."""
    return _averaged(_debiased(average, decay, next_count(count)), _debiased(updates, decay, count), decay)


def _real_like(params: Any, value: Any = 0) -> Any:
    return tree_map(lambda x: jnp.full_like(x, value, dtypes.real_part(x.dtype)), params)


def _require_decays(**decays: Any) -> None:
    for name, value in decays.items():
        if isinstance(value, int | float) and not 0 <= value < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {value}.")


def trace(decay: float, nesterov: bool = False, accumulator_dtype: Any = None) -> GradientTransformation:
    """Momentum: the sum of all updates so far, each weighted by `decay` to the power of its age."""

    def added(updates: Any, old: Any) -> Any:
        return tree_map(lambda g, t: g + decay * t.astype(g.dtype), updates, old)

    def update(updates: Any, state: TraceState, *_: Any) -> tuple[Any, Any]:
        total = added(updates, state.trace)
        return added(updates, total) if nesterov else total, TraceState(cast(total, accumulator_dtype))

    return transformation(lambda params: TraceState(zeros_like(params, accumulator_dtype)), update)


def ema(decay: float, debias: bool = True, accumulator_dtype: Any = None) -> GradientTransformation:
    """The exponential moving average of its inputs, which may be updates or whole models."""
    _require_decays(decay=decay)

    def update(updates: Any, state: EmaState, *_: Any) -> tuple[Any, Any]:
        average, count = _averaged(state.ema, updates, decay), next_count(state.count)
        result = _debiased(average, decay, count) if debias else average
        return result, EmaState(count, cast(average, accumulator_dtype))

    return transformation(lambda params: EmaState(first_count(), zeros_like(params, accumulator_dtype)), update)


def scale_by_adam(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """The average gradient over the root of the average squared gradient (Kingma and Ba, 2015)."""
    _require_decays(b1=b1, b2=b2)

    def init(params: Any) -> ScaleByAdamState:
        return ScaleByAdamState(first_count(), zeros_like(params, mu_dtype), _real_like(params))

    def ratio(mean: Array, square: Array) -> Array:
        return mean / (jnp.sqrt(square if isinstance(eps_root, float) and not eps_root else square + eps_root) + eps)

    def update(updates: Any, state: ScaleByAdamState, *_: Any) -> tuple[Any, Any]:
        count = next_count(state.count)
        mu, nu = _averaged(state.mu, updates, b1), _averaged(state.nu, tree_map(squared, updates), b2)
        mean = _looking_ahead(mu, updates, b1, count) if nesterov else _debiased(mu, b1, count)
        return tree_map(ratio, mean, _debiased(nu, b2, count)), ScaleByAdamState(count, cast(mu, mu_dtype), nu)

    return transformation(init, update)


def scale_by_rss(initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> GradientTransformation:
    """Divides by the root of the sum of all squared gradients so far."""

    def update(updates: Any, state: ScaleByRssState, *_: Any) -> tuple[Any, Any]:
        sums = tree_map(lambda g, total: total + squared(g), updates, state.sum_of_squares)
        scaled = tree_map(lambda g, total: jnp.where(total == 0, 0, g * lax.rsqrt(total + eps)), updates, sums)
        return scaled, ScaleByRssState(sums)

    return transformation(lambda params: ScaleByRssState(_real_like(params, initial_accumulator_value)), update)


def _scale_by_spread(
    state_type: Any, decay: float, eps: float, initial_scale: float, eps_in_sqrt: bool
) -> GradientTransformation:
    """Divides by a running root mean square: centred if `state_type` has a mean, debiased if it has a count."""
    _require_decays(decay=decay)
    fields = state_type._fields

    def init(params: Any) -> Any:
        start = {"count": first_count(), "mu": zeros_like(params), "nu": _real_like(params, initial_scale)}
        return state_type(*map(start.get, fields))

    def scaled(g: Array, variance: Array) -> Array:
        return g * lax.rsqrt(variance + eps) if eps_in_sqrt else g / (jnp.sqrt(variance) + eps)

    def update(updates: Any, state: Any, *_: Any) -> tuple[Any, Any]:
        new = {"nu": _averaged(state.nu, tree_map(squared, updates), decay)}
        if "mu" in fields:
            new["mu"] = _averaged(state.mu, updates, decay)
        moments = _debiased(new, decay, next_count(state.count)) if "count" in fields else new
        variance = moments["nu"]
        if "mu" in fields:  # Rounding can make this difference negative.
            variance = tree_map(lambda nu, mu: jnp.maximum(nu - squared(mu), 0), variance, moments["mu"])
        counted = {"count": next_count(state.count)} if "count" in fields else {}
        return tree_map(scaled, updates, variance), state_type(**new, **counted)

    return transformation(init, update)


def scale_by_rms(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divides by the root of the average squared gradient."""
    state_type = ScaleByRmsWithCountState if bias_correction else ScaleByRmsState
    return _scale_by_spread(state_type, decay, eps, initial_scale, eps_in_sqrt)


def scale_by_stddev(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divides by the running standard deviation of the gradient."""
    state_type = ScaleByRStdDevWithCountState if bias_correction else ScaleByRStdDevState
    return _scale_by_spread(state_type, decay, eps, initial_scale, eps_in_sqrt)


def scale_by_lion(b1: float = 0.9, b2: float = 0.99, mu_dtype: Any = None) -> GradientTransformation:
    """The sign of a blend of the gradient and its average (Chen et al., 2023)."""
    _require_decays(b1=b1, b2=b2)

    def update(updates: Any, state: ScaleByLionState, *_: Any) -> tuple[Any, Any]:
        mu = cast(_averaged(state.mu, updates, b2), mu_dtype)
        return tree_map(jnp.sign, _averaged(state.mu, updates, b1)), ScaleByLionState(next_count(state.count), mu)

    return transformation(lambda params: ScaleByLionState(first_count(), zeros_like(params, mu_dtype)), update)


def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: float = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: float = 1e-30,
) -> GradientTransformation:
    """Like `scale_by_rms`, but a large matrix keeps only its rows' and columns' averages (Shazeer and Stern, 2018)."""

    def factored_axes(x: Array) -> list[int]:
        """The longest axis and the second longest, if both are long enough."""
        axes = [axis for axis, size in enumerate(x.shape) if factored and size >= min_dim_size_to_factor]
        return sorted(axes, key=x.shape.__getitem__)[:-3:-1] if len(axes) > 1 else []

    def empty(x: Array) -> list[Array]:
        shapes = [x.shape[:axis] + x.shape[axis + 1 :] for axis in factored_axes(x)]
        shapes = [*shapes, (1,)] if shapes else [(1,), (1,), x.shape]
        return [jnp.zeros_like(x, dtypes.real_part(x.dtype), shape) for shape in shapes]

    def step(decay: Array, g: Array, row: Array, column: Array, whole: Array) -> list[Array]:
        square, axes, decay = squared(g) + epsilon, factored_axes(g), decay.astype(whole.dtype)
        if not axes:
            whole = _averaged(whole, square, decay)
            return [g * lax.rsqrt(whole), row, column, whole]
        row, column = (_averaged(old, square.mean(axis), decay) for old, axis in zip((row, column), axes))
        rows, columns = jnp.expand_dims(row, axes[0]), jnp.expand_dims(column, axes[1])
        return [g * lax.rsqrt(rows / rows.mean(axes[1], keepdims=True)) * lax.rsqrt(columns), row, column, whole]

    def unzipped(structure: tree.TreeDef, rows: list[list[Array]], count: int) -> list[Any]:
        return [structure.unflatten(row[i] for row in rows) for i in range(count)]

    def init(params: Any) -> FactoredState:
        leaves, structure = tree.flatten(params)
        return FactoredState(first_count(), *unzipped(structure, [empty(x) for x in leaves], 3))

    def update(updates: Any, state: FactoredState, *_: Any) -> tuple[Any, Any]:
        decay = 1 - (state.count - step_offset + 1).astype(dtypes.float32) ** -decay_rate
        leaves, structure = tree.flatten(updates)
        rows = [step(decay, *row) for row in zip(leaves, *map(structure.flatten_up_to, state[1:]))]
        scaled, *averages = unzipped(structure, rows, 4)
        return scaled, FactoredState(next_count(state.count), *averages)

    return transformation(init, update)


def scale_by_muon(
    ns_coeffs: Sequence[float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """Momentum, with the singular values of each matrix (the last two axes) pushed towards 1 (Jordan et al., 2024)."""
    _require_decays(beta=beta)
    linear, cubic, quintic = ns_coeffs

    def newton_schulz(_: Any, x: Array) -> Array:
        gram = x @ jnp.conj(jnp.swapaxes(x, -1, -2))
        return linear * x + (cubic * gram + quintic * (gram @ gram)) @ x

    def orthogonalised(x: Array) -> Array:
        if x.ndim < 2:
            raise ValueError(f"Muon works on matrices, but got {x.type}. Mask the other parameters out.")
        if x.shape[-2] > x.shape[-1]:  # The smaller Gram matrix is cheaper.
            return jnp.swapaxes(orthogonalised(jnp.swapaxes(x, -1, -2)), -1, -2)
        norm = jnp.linalg.matrix_norm(x, keepdims=True)
        return lax.fori_loop(0, ns_steps, newton_schulz, x / (norm + eps))

    def update(updates: Any, state: MuonState, *_: Any) -> tuple[Any, Any]:
        mu, count = _averaged(state.mu, updates, beta), next_count(state.count)
        mean = _looking_ahead(mu, updates, beta, count) if nesterov else _debiased(mu, beta, count)
        return tree_map(orthogonalised, mean), MuonState(count, cast(mu, mu_dtype))

    return transformation(lambda params: MuonState(first_count(), zeros_like(params, mu_dtype)), update)
