"""Checks and callbacks: the operations that reach Python from compiled code."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array, scalar
from murni.core.primitive import Effect, Factors, Primitive, Rule
from murni.core.sizes import surely
from murni.core.source import Source, at, user_source
from murni.core.types import ArrayType
from murni.primitives.base import Batched, common_dtype
from murni.primitives.elementwise import and_, gt, stop_gradient
from murni.primitives.shapes import all_batched, broadcast_to


def whole_factors(infer: Rule) -> Rule:
    """The factor rule of an operation with several results that needs all of every operand."""
    return lambda *types, **params: Factors(
        [[None] * type.ndim for type in types], [[None] * type.ndim for type in infer(*types, **params)]
    )


def _infer_action(fire: ArrayType, *values: ArrayType, **_: Any) -> list[ArrayType]:
    common_dtype([fire], "b")
    if any(value.shape[: fire.ndim] != fire.shape for value in values):
        raise TypeError(f"the values {list(values)} must start with the axes of the condition, {fire}.")
    return []


def _action(name: str, effects: Effect, evaluate: Rule) -> Primitive:
    """A primitive `(fire, *values)` that acts on `values[i]` for each place i where `fire` is true, in order."""
    primitive: Primitive = Primitive(
        name,
        infer=_infer_action,
        evaluate=evaluate,
        jvp=lambda primals, tangents, **params: (primitive.bind(*primals, **params), []),
        batch=lambda operands, batched, **params: (primitive.bind(*all_batched(operands, batched), **params), []),
        predicate=lambda active, fire, *values, **params: primitive.bind(and_(active, fire), *values, **params),
        factors=whole_factors(_infer_action),
        multiple=True,
        effects=effects,
        on_host=True,
    )
    return primitive


def _evaluate_check(failed: NumpyArray, *values: NumpyArray, error: type, message: str, source: Source) -> list[Any]:
    if failed.any():
        first = np.unravel_index(failed.argmax(), failed.shape)
        raise error((message.format(*(value[first] for value in values)) if values else message) + at(source))
    return []


def _evaluate_notify(fire: NumpyArray, *values: NumpyArray, function: Callable[..., Any]) -> list[Any]:
    for place in np.argwhere(fire):
        function(*(np.array(value[tuple(place)]) for value in values))
    return []


check_p = _action("check", Effect.CHECK, _evaluate_check)
notify_p = _action("notify", Effect.IO, _evaluate_notify)


def fail_where(failed: Array, error: type[Exception], message: str, *values: Any) -> None:
    """Raise `error` at the first place where `failed` is true, with `values` there formatted into `message`."""
    arrays = [as_array(value) for value in values]
    arrays = [value if value.ndim else broadcast_to(value, failed.shape) for value in arrays]
    check_p.bind(failed, *arrays, error=error, message=message, source=user_source())


def require_at_most(low: Any, high: Any, error: type[Exception], message: str) -> None:
    """Raise unless one size is at most another: at once if that is certain, and else when the program runs."""
    if not surely(low, high):
        if surely(high + 1, low):
            raise error(message + at(user_source()))
        fail_where(gt(scalar(low - high, dtypes.int64), 0), error, message)


def notify(function: Callable[..., Any], *values: Array) -> None:
    """Call `function` with NumPy copies of `values`, in program order, once for each example of a `vmap`."""
    notify_p.bind(scalar(True, dtypes.bool_), *values, function=function)


def callback(function: Rule, types: Sequence[ArrayType], *operands: Array, ordered: bool = False) -> list[Array]:
    """Call `function`, from NumPy arrays to a list of them with these `types`. `vmap` calls it for each example.

    An `ordered` callback may have side effects: it runs exactly once, in program order. Neither has a derivative.
    """
    if ordered:
        operands = tuple(map(stop_gradient, operands))
        return io_callback_p.bind(scalar(True, dtypes.bool_), *operands, function=function, types=tuple(types))
    return callback_p.bind(scalar(True, dtypes.bool_), *operands, function=function, types=tuple(types))


def _infer_callback(fire: ArrayType, *operands: ArrayType, function: Rule, types: Sequence[ArrayType]) -> list[Any]:
    _infer_action(fire, *operands)
    return [type.with_shape(fire.shape + type.shape) for type in types]


def _evaluate_callback(fire: NumpyArray, *operands: NumpyArray, function: Rule, types: Sequence[ArrayType]) -> Any:
    results = [np.zeros(fire.shape + type.shape, type.dtype) for type in types]
    for place in map(tuple, np.argwhere(fire)):
        returned = [np.asarray(value) for value in function(*(np.array(operand[place]) for operand in operands))]
        found = [(value.shape, value.dtype) for value in returned]
        if len(found) != len(types) or any(
            shape != type.shape or type.dtype not in (dtype, dtypes.inferred(dtype))
            for (shape, dtype), type in zip(found, types)
        ):
            described = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in found)
            raise TypeError(f"A callback returned [{described}], but declared {list(types)}. Make the two agree.")
        for result, value in zip(results, returned):
            result[place] = value
    return results


def _no_derivative(*_: Any, **__: Any) -> None:
    raise ValueError("A callback has no derivative. Give it one with custom_jvp or custom_vjp, or use stop_gradient.")


def _callback_primitive(name: str, effects: Effect) -> Primitive:
    def batch(operands: Sequence[Array], batched: Batched, **params: Any) -> tuple[list[Array], list[bool]]:
        results = primitive.bind(*all_batched(operands, batched), **params)
        return results, [True] * len(results)

    primitive = _action(name, effects, _evaluate_callback)
    primitive.define(infer=_infer_callback, jvp=_no_derivative, batch=batch, factors=whole_factors(_infer_callback))
    return primitive


callback_p = _callback_primitive("callback", Effect.NONE)
io_callback_p = _callback_primitive("io_callback", Effect.IO)
