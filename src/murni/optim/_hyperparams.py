"""Hyperparameters that live in an optimiser's state, where they can be read, changed and saved."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from murni import numpy as jnp
from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.optim._base import (
    GradientTransformation,
    first_count,
    next_count,
    number_dtype,
    require_transformation,
    run,
    transformation,
)
from murni.primitives.elementwise import convert


class Hyperparams(dict[str, Any]):
    """A dict in which a new value takes the type of the old one, so that a jitted step need not compile again."""

    def __init__(self, values: Any = (), scheduled: tuple[str, ...] = ()) -> None:
        super().__init__(values)
        self.scheduled = scheduled

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            raise KeyError(f"There is no hyperparameter {name!r}. Choose one of {sorted(self)}.")
        if name in self.scheduled:
            raise ValueError(
                f"{name} follows a schedule, which would overwrite this value. "
                f"To set it yourself, give inject_hyperparams a number for it.{at(user_source())}"
            )
        old = self[name]
        if callable(value) or jnp.shape(value) != old.shape:
            raise ValueError(f"{name} is {old.type}, and cannot become {value!r:.80}.{at(user_source())}")
        super().__setitem__(name, jnp.asarray(value, old.dtype))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def copy(self) -> Self:
        return type(self)(self, self.scheduled)

    def __ior__(self, changes: Any) -> Self:  # type: ignore[override]
        self.update(changes)
        return self

    def __or__(self, changes: Any) -> Self:  # type: ignore[override]
        return self.copy().__ior__(changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hyperparams, (dict(self), self.scheduled)


tree.register(
    Hyperparams,
    tree.NodeKind(
        lambda node: (node.values(), (tuple(node), node.scheduled)),
        lambda static, values: Hyperparams(zip(static[0], values), static[1]),
        lambda node: map(tree.DictKey, node),
    ),
)


class InjectHyperparamsState(NamedTuple):
    count: Array  # type: ignore[assignment]
    hyperparams: Hyperparams
    inner_state: Any


def _is_schedule(name: str, value: Any) -> bool:
    """Dtypes, masks, trees of labels, and functions that the optimiser calls itself are callable too."""
    is_other = isinstance(value, type) or name.endswith(("mask", "_fn")) or tree.kind_of(type(value)) is not None
    return callable(value) and not is_other


def _is_number(value: Any, parameter: inspect.Parameter | None) -> bool:
    """What is declared an `int` may decide shapes. Any other integer is a float that was written as one."""
    if not isinstance(value, int | float | np.number | np.ndarray | Array):
        return False
    is_count = parameter is not None and parameter.annotation in (int, "int")
    return not is_count and jnp.result_type(value) != dtypes.bool_


def inject_hyperparams(
    inner_factory: Callable[..., Any], static_args: str | Iterable[str] = (), hyperparam_dtype: Any = None
) -> Callable[..., GradientTransformation]:
    """`inner_factory`, such as `adamw`, with its numbers in `state.hyperparams`. Each may be given as a schedule.

    `state.hyperparams["learning_rate"] = 1e-4` changes one. Flags, dtypes, masks, parameters that are declared `int`,
    and `static_args` are passed on as they are.
    """
    if not callable(inner_factory):
        raise TypeError(
            "inject_hyperparams needs the function that makes an optimiser. "
            f"Write inject_hyperparams(optim.adam)(1e-3).{at(user_source())}"
        )
    signature = inspect.signature(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    rest = next((name for name, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD), "")
    if not rest and (unknown := static - signature.parameters.keys()):
        raise ValueError(
            f"static_args names {sorted(unknown)}, but the parameters are {list(signature.parameters)}."
            f"{at(user_source())}"
        )

    @functools.wraps(inner_factory, updated=())
    def factory(*args: Any, **kwargs: Any) -> GradientTransformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        others = bound.arguments.get(rest, {})
        free = {name: value for name, value in (bound.arguments | others).items() if name not in static}
        schedules = {name: value for name, value in free.items() if _is_schedule(name, value)}
        numbers = {name: value for name, value in free.items() if _is_number(value, signature.parameters.get(name))}

        def built(values: Mapping[str, Any]) -> Any:
            # Weak, like the Python numbers that they stand for, so that they widen no parameter's state.
            weak = {name: convert(jnp.asarray(x), jnp.result_type(x), True) for name, x in values.items()}
            arguments = bound.arguments | weak | {rest: {name: weak.get(name, x) for name, x in others.items()}}
            call = inspect.BoundArguments(signature, {name: arguments[name] for name in bound.arguments})  # type: ignore[arg-type]
            return inner_factory(*call.args, **call.kwargs)

        def scheduled_at(count: Array, dtype: Any) -> dict[str, Array]:
            return {name: jnp.asarray(schedule(count), dtype) for name, schedule in schedules.items()}

        def init(params: Any) -> InjectHyperparamsState:
            dtype = number_dtype(params) if hyperparam_dtype is None else hyperparam_dtype
            values = {name: jnp.asarray(x, dtype) for name, x in numbers.items()} | scheduled_at(first_count(), dtype)
            hyperparams = Hyperparams(sorted(values.items()), tuple(sorted(schedules)))
            return InjectHyperparamsState(first_count(), hyperparams, built(values).init(params))

        def update(updates: Any, state: InjectHyperparamsState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
            if set(state.hyperparams) != {*numbers, *schedules}:
                raise ValueError(
                    f"The state has the hyperparameters {sorted(state.hyperparams)}, but the optimiser has "
                    f"{sorted({*numbers, *schedules})}. Pass the state that its own init made.{at(user_source())}"
                )
            values = dict(state.hyperparams)
            values |= {
                name: jnp.asarray(f(state.count), jnp.result_type(values[name])) for name, f in schedules.items()
            }
            updates, inner_state = run(built(values), updates, state.inner_state, params, extra)
            hyperparams = Hyperparams(sorted(values.items()), tuple(sorted(schedules)))
            return updates, InjectHyperparamsState(next_count(state.count), hyperparams, inner_state)

        # The factory checks Python numbers, but not the arrays that it gets from now on.
        require_transformation(built({name: schedule(first_count()) for name, schedule in schedules.items()}))
        return transformation(init, update)

    return factory
