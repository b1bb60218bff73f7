"""`jax.example_libraries.optimizers`: each is three functions, `init`, `update` and `get_params`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import murni.numpy as jnp
from murni.core import tree
from murni.transforms.arguments import Function
from murni.tree_util import register_static

__all__ = [
    "JoinPoint", "Optimizer", "OptimizerState", "adagrad", "adam", "adamax", "clip_grads", "constant",
    "exponential_decay", "inverse_time_decay", "l2_norm", "make_schedule", "momentum", "nesterov", "optimizer",
    "pack_optimizer_state", "piecewise_constant", "polynomial_decay", "rmsprop", "rmsprop_momentum", "sgd", "sm3",
    "unpack_optimizer_state",
]  # fmt: skip

Triple = tuple[Function, Function, Function]


class Optimizer(NamedTuple):
    init_fn: Function
    update_fn: Function
    params_fn: Function


class OptimizerState(NamedTuple):
    packed_state: Any  # For each parameter, the leaves of its state.
    tree_def: tree.TreeDef
    subtree_defs: Any


tree.register(
    OptimizerState,
    tree.NodeKind(lambda state: (state[:1], state[1:]), lambda data, children: OptimizerState(*children, *data)),
)


def _pack(structure: tree.TreeDef, states: list[Any]) -> OptimizerState:
    flat = [tree.flatten(state) for state in states]
    return OptimizerState(tuple(leaves for leaves, _ in flat), structure, tuple(own for _, own in flat))


def _states(state: OptimizerState) -> list[Any]:
    return [structure.unflatten(leaves) for structure, leaves in zip(state.subtree_defs, state.packed_state)]


def optimizer(opt_maker: Callable[..., Triple]) -> Callable[..., Optimizer]:
    """From a maker of the three functions for one array, a maker of them for a tree."""

    @functools.wraps(opt_maker)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        init, update, get_params = opt_maker(*args, **kwargs)

        def init_tree(params: Any) -> OptimizerState:
            leaves, structure = tree.flatten(params)
            return _pack(structure, [*map(init, leaves)])

        def update_tree(i: Any, grads: Any, state: OptimizerState) -> OptimizerState:
            leaves, structure = tree.flatten(grads)
            if structure != state.tree_def:
                raise TypeError(f"The gradient is a {structure}, but the parameters are a {state.tree_def}.")
            new = _pack(structure, [update(i, *pair) for pair in zip(leaves, _states(state))])
            if new.subtree_defs != tuple(state.subtree_defs):
                raise TypeError("The update changed the structure of the state. Return one like that from init.")
            return new

        return Optimizer(init_tree, update_tree, lambda s: s.tree_def.unflatten(map(get_params, _states(s))))

    return make


def _with_moments(step_size: Any, count: int, rule: Function) -> Triple:
    """The state is a parameter and `count` arrays like it. `rule(i, g, *those)` gives a direction and new ones."""
    rate = make_schedule(step_size)

    def update(i: Any, g: Any, state: Any) -> Any:
        direction, *moments = rule(i, g, *state[1:])
        return state[0] - rate(i) * direction, *moments

    return lambda x: (x, *[jnp.zeros_like(x)] * count), update, lambda state: state[0]


def _average(old: Any, new: Any, decay: Any) -> Any:
    return decay * old + (1 - decay) * new


def _inverse_root(x: Any) -> Any:
    return jnp.where(x > 0, 1 / jnp.sqrt(x), 0)


@optimizer
def sgd(step_size: Any) -> Triple:
    rate = make_schedule(step_size)
    return lambda x: x, lambda i, g, x: x - rate(i) * g, lambda x: x


@optimizer
def momentum(step_size: Any, mass: Any) -> Triple:
    return _with_moments(step_size, 1, lambda i, g, velocity: (mass * velocity + g,) * 2)


@optimizer
def nesterov(step_size: Any, mass: Any) -> Triple:
    return _with_moments(step_size, 1, lambda i, g, old: (mass * (velocity := mass * old + g) + g, velocity))


@optimizer
def adagrad(step_size: Any, momentum: Any = 0.9) -> Triple:
    def rule(i: Any, g: Any, squares: Any, mean: Any) -> Any:
        squares = squares + g**2
        mean = _average(mean, g * _inverse_root(squares), momentum)
        return mean, squares, mean

    return _with_moments(step_size, 2, rule)


@optimizer
def rmsprop(step_size: Any, gamma: Any = 0.9, eps: Any = 1e-8) -> Triple:
    return _with_moments(step_size, 1, lambda i, g, old: (g / jnp.sqrt((new := _average(old, g**2, gamma)) + eps), new))


@optimizer
def rmsprop_momentum(step_size: Any, gamma: Any = 0.9, eps: Any = 1e-8, momentum: Any = 0.9) -> Triple:
    rate = make_schedule(step_size)

    def rule(i: Any, g: Any, squares: Any, step: Any) -> Any:
        squares = _average(squares, g**2, gamma)
        step = momentum * step + rate(i) * g / jnp.sqrt(squares + eps)
        return step, squares, step

    return _with_moments(1, 2, rule)


def _unbiased(mean: Any, decay: Any, i: Any) -> Any:
    return mean / (1 - jnp.asarray(decay, mean.dtype) ** (i + 1))


@optimizer
def adam(step_size: Any, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8) -> Triple:
    def rule(i: Any, g: Any, mean: Any, squares: Any) -> Any:
        mean, squares = _average(mean, g, b1), _average(squares, g**2, b2)
        return _unbiased(mean, b1, i) / (jnp.sqrt(_unbiased(squares, b2, i)) + eps), mean, squares

    return _with_moments(step_size, 2, rule)


@optimizer
def adamax(step_size: Any, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8) -> Triple:
    def rule(i: Any, g: Any, mean: Any, peak: Any) -> Any:
        mean, peak = _average(mean, g, b1), jnp.maximum(b2 * peak, jnp.abs(g))
        return _unbiased(mean, b1, i) / (peak + eps), mean, peak

    return _with_moments(step_size, 2, rule)


@optimizer
def sm3(step_size: Any, momentum: Any = 0.9) -> Triple:
    """Adagrad that keeps, for each axis, only the largest sum of squares in each slice."""
    rate = make_schedule(step_size)

    def init(x: Any) -> Any:
        shape, x = jnp.shape(x), jnp.atleast_1d(x)
        return x, jnp.zeros_like(x), [jnp.zeros(size, x.dtype) for size in x.shape], _Shape(shape)

    def update(i: Any, g: Any, state: Any) -> Any:
        x, mean, peaks, shape = state
        others = [tuple(other for other in range(x.ndim) if other != axis) for axis in range(x.ndim)]
        squares = functools.reduce(jnp.minimum, map(jnp.expand_dims, peaks, others)) + g**2
        mean = _average(mean, g * _inverse_root(squares), momentum)
        return x - rate(i) * mean, mean, [squares.max(axes) for axes in others], shape

    return init, update, lambda state: state[0].reshape(state[3])


@register_static
class _Shape(tuple[int, ...]):
    pass


def constant(step_size: Any) -> Function:
    return lambda i: step_size


def exponential_decay(step_size: Any, decay_steps: Any, decay_rate: Any) -> Function:
    return lambda i: step_size * decay_rate ** (i / decay_steps)


def inverse_time_decay(step_size: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False) -> Function:
    return lambda i: step_size / (1 + decay_rate * (jnp.floor(i / decay_steps) if staircase else i / decay_steps))


def polynomial_decay(step_size: Any, decay_steps: Any, final_step_size: Any, power: Any = 1.0) -> Function:
    return lambda i: final_step_size + (step_size - final_step_size) * jnp.maximum(1 - i / decay_steps, 0) ** power


def piecewise_constant(boundaries: Any, values: Any) -> Function:
    boundaries, values = jnp.array(boundaries), jnp.array(values)
    if boundaries.ndim != 1 or values.shape != (len(boundaries) + 1,):
        raise ValueError("piecewise_constant needs a list of boundaries, and a list of values that is one longer.")
    return lambda i: values[jnp.sum(i > boundaries)]


def make_schedule(scalar_or_schedule: Any) -> Function:
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if jnp.ndim(scalar_or_schedule):
        raise TypeError(f"A step size is a number or a function of the step, not {scalar_or_schedule!r:.80}.")
    return constant(scalar_or_schedule)


def l2_norm(values: Any) -> Any:
    return jnp.sqrt(sum(jnp.vdot(x, x) for x in tree.leaves(values)))


def clip_grads(grad_tree: Any, max_norm: Any) -> Any:
    norm = l2_norm(grad_tree)
    return tree.tree_map(lambda g: jnp.where(norm < max_norm, g, g * (max_norm / norm)), grad_tree)


class JoinPoint:
    """In an unpacked state, the leaf that holds the state of one parameter."""

    def __init__(self, subtree: Any) -> None:
        self.subtree = subtree

    def __iter__(self) -> Any:
        yield self.subtree


def unpack_optimizer_state(opt_state: OptimizerState) -> Any:
    return opt_state.tree_def.unflatten(map(JoinPoint, _states(opt_state)))


def pack_optimizer_state(marked_pytree: Any) -> OptimizerState:
    points, structure = tree.flatten(marked_pytree)
    return _pack(structure, [point.subtree for point in points])
