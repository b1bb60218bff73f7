"""The init/update protocol, and the one place that decides which leaves an optimiser sees."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from murni import numpy as jnp
from murni.core import dtypes, tree
from murni.core.array import Array, as_array
from murni.core.source import at, user_source
from murni.core.tree import tree_map
from murni.lax._norms import joint_norm
from murni.nn._module import trainable_flags
from murni.nn._paths import named_leaves
from murni.primitives.elementwise import convert

T = TypeVar("T")
Schedule = Callable[[Any], Any]
Rate = float | Array | Schedule


class GradientTransformation(NamedTuple):
    """A pair of pure functions: `state = init(params)` and `updates, state = update(updates, state, params)`."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


def working_copy(values: Any) -> Any:
    """`values` with None for each leaf that is not trained, and the others in at least float32."""
    leaves, structure = tree.flatten(values)
    return structure.unflatten(_widened(x) if flag else None for x, flag in zip(leaves, trainable_flags(values)))


def _widened(leaf: Any) -> Array:
    array = as_array(leaf)
    return convert(array, dtypes.computed_in(array.dtype))


def filled_in(partial: Any, whole: Any, adapt: Callable[[Any, Any], Any] = lambda new, old: new) -> Any:
    """`whole`, with the leaves of `partial` wherever that has no None."""
    return tree_map(lambda old, new: old if new is None else adapt(new, old), whole, partial)


def _in_type_of(new: Array, old: Any) -> Array:
    old = as_array(old)
    return convert(new, old.dtype, old.weak_type)


def extra_for(extra: dict[str, Any], narrow: Callable[[Any], Any], params: Any) -> dict[str, Any]:
    """A line search's arguments, for a transformation that sees only what `narrow` keeps of `params`."""
    narrowed = dict(extra)
    if "grad" in extra:
        narrowed["grad"] = narrow(extra["grad"])
    if "value_fn" in extra:
        narrowed["value_fn"] = lambda part, **kwargs: extra["value_fn"](filled_in(part, params, _in_type_of), **kwargs)
    return narrowed


def transformation(init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]) -> GradientTransformation:
    """A transformation whose functions see working copies, so that they keep no state for what is not trained.

    `update` gets (updates, state, params, extra arguments as a dict).
    """

    def whole_update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        new, state = update(working_copy(updates), state, working_copy(params), extra_for(extra, working_copy, params))
        return filled_in(new, updates), state

    return GradientTransformation(lambda params: init(working_copy(params)), whole_update)


def stateless(f: Callable[[Any, Any], Any]) -> GradientTransformation:
    """A transformation from a function of (updates, params) to new updates."""
    return transformation(lambda _: EmptyState(), lambda updates, state, params, _: (f(updates, params), state))


def run(inner: Any, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
    """Call any library's transformation, with the extra arguments if it takes them."""
    if extra and any(p.kind is p.VAR_KEYWORD for p in inspect.signature(inner.update).parameters.values()):
        return inner.update(updates, state, params, **extra)
    return inner.update(updates, state, params)


def require_transformation(value: Any) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"Expected a gradient transformation, such as optim.adam(1e-3), but got {value!r:.80}.{at(user_source())}"
        )


def required(params: Any, updates: Any, name: str) -> Any:
    if params is None and updates is not None:
        raise ValueError(f"{name} needs the parameters. Call update(gradients, state, params).{at(user_source())}")
    return params


def chain(*transformations: Any) -> GradientTransformation:
    """Apply transformations in order. They may be optax's, which then also see only what is trained."""
    for inner in transformations:
        require_transformation(inner)

    def update(updates: Any, states: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        if len(states) != len(transformations):
            raise ValueError(
                f"A chain of {len(transformations)} transformations got {len(states)} states. "
                f"Pass the state that its own init made.{at(user_source())}"
            )
        new_states = []
        for inner, state in zip(transformations, states):
            updates, state = run(inner, updates, state, params, extra)
            new_states.append(state)
        return updates, tuple(new_states)

    return transformation(lambda params: tuple(inner.init(params) for inner in transformations), update)


def apply_updates(params: T, updates: Any) -> T:
    """`params + updates`, in the parameters' dtypes. What is not trained, or has None for an update, stays."""
    leaves, structure = tree.flatten(params)
    changes, results = structure.flatten_up_to(updates), []
    for position, (leaf, change, flag) in enumerate(zip(leaves, changes, trainable_flags(params))):
        if flag and change is not None:
            leaf = as_array(leaf)
            moved = leaf + change
            if moved.shape != leaf.shape:
                raise ValueError(
                    f"The update of {named_leaves(params)[position][0] or 'the parameter'} is {as_array(change).type}, "
                    f"but the parameter is {leaf.type}. Give it that shape.{at(user_source())}"
                )
            leaf = _in_type_of(moved, leaf)
        results.append(leaf)
    return structure.unflatten(results)


def incremental_update(new_tensors: T, old_tensors: T, step_size: Any) -> T:
    """`old_tensors` moved the share `step_size` of the way to `new_tensors`: a running average of a model."""
    gaps = tree_map(lambda new, old: step_size * (new - old), working_copy(new_tensors), working_copy(old_tensors))
    return apply_updates(old_tensors, gaps)


def global_norm(updates: Any) -> Array:
    """The Euclidean norm of all trained leaves together, in at least float32."""
    return joint_norm([as_array(x) for x in tree.leaves(working_copy(updates))] or [jnp.zeros(())])


def zeros_like(values: Any, dtype: Any = None) -> Any:
    return tree_map(lambda x: jnp.zeros_like(x, dtype), values)


def cast(values: Any, dtype: Any) -> Any:
    return values if dtype is None else tree_map(lambda x: x.astype(dtype), values)


def first_count() -> Array:
    return jnp.zeros((), dtypes.int32)


def next_count(count: Array) -> Array:
    """One more, except that it stays at the largest int32."""
    return jnp.minimum(count, 2**31 - 2) + 1


def number_dtype(params: Any) -> Any:
    """The dtype for a single number in a state, such as a rate: as precise as the most precise parameter."""
    return dtypes.real_part(jnp.result_type(dtypes.float32, *(x.dtype for x in tree.leaves(params))))
