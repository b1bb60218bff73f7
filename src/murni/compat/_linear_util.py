"""`jax.extend.linear_util` and `jax.api_util`: functions wrapped in layers that change arguments and results."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from murni.core import tree
from murni.transforms.arguments import Function, name_of, positional_names


class StoreException(Exception):
    """An auxiliary result was read before its function ran."""


class DebugInfo(NamedTuple):
    traced_for: str
    func_src_info: str
    arg_names: tuple[str, ...]

    @property
    def func_name(self) -> str:
        return self.func_src_info


def debug_info(traced_for: str, fun: Function, args: Sequence[Any], kwargs: dict[str, Any], **_: Any) -> DebugInfo:
    return DebugInfo(traced_for, name_of(fun), (*positional_names(fun)[: len(args)], *kwargs))


class WrappedFun:
    """`call_wrapped` is the function `f` inside all of its layers."""

    def __init__(self, f: Function, call_wrapped: Function, debug_info: DebugInfo | None) -> None:
        self.f, self.call_wrapped, self.debug_info, self.__name__ = f, call_wrapped, debug_info, name_of(f)


def wrap_init(f: Function, params: dict[str, Any] | None = None, *, debug_info: DebugInfo | None = None) -> WrappedFun:
    return WrappedFun(f, functools.partial(f, **params or {}), debug_info)


class _Store:
    def __init__(self) -> None:
        self.values: list[Any] = []

    def store(self, value: Any) -> None:
        self.values[:] = [value]

    def read(self) -> Any:
        if not self.values:
            raise StoreException("This result is not there yet. Call the wrapped function first.")
        return self.values[0]


def transformation2(layer: Function) -> Callable[..., WrappedFun]:
    """From `layer(inner, *static, *args)`, a function that wraps a WrappedFun, given the static arguments."""
    return lambda fun, *static: WrappedFun(fun.f, functools.partial(layer, fun.call_wrapped, *static), fun.debug_info)


def transformation_with_aux2(layer: Function) -> Callable[..., tuple[WrappedFun, Function]]:
    """Like `transformation2`, where `layer` gets a store after `inner`. Also gives the function that reads it."""

    def wrap(fun: WrappedFun, *static: Any) -> tuple[WrappedFun, Function]:
        store = _Store()
        return transformation2(layer)(fun, store, *static), store.read

    return wrap


def _drive(generator: Function, inner: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The generator yields the inner function's arguments, receives its result, and yields its own."""
    steps = generator(*args, **kwargs)
    try:
        args, kwargs = next(steps)
        return steps.send(inner(*args, **kwargs))
    finally:
        steps.close()


def transformation(generator: Function) -> Callable[..., WrappedFun]:
    return transformation2(functools.partial(_drive, generator))


def transformation_with_aux(generator: Function) -> Callable[..., tuple[WrappedFun, Function]]:
    def layer(inner: Function, store: _Store, /, *args: Any, **kwargs: Any) -> Any:
        result, aux = _drive(generator, inner, *args, **kwargs)
        store.store(aux)
        return result

    return transformation_with_aux2(layer)


def _flat_result(store: _Store, result: Any) -> list[Any]:
    leaves, structure = tree.flatten(result)
    store.store(structure)
    return leaves


@transformation_with_aux2
def flatten_fun(inner: Function, store: _Store, structure: tree.TreeDef, *leaves: Any) -> list[Any]:
    args, kwargs = structure.unflatten(leaves)
    return _flat_result(store, inner(*args, **kwargs))


@transformation_with_aux2
def flatten_fun_nokwargs(inner: Function, store: _Store, structure: tree.TreeDef, *leaves: Any) -> list[Any]:
    return _flat_result(store, inner(*structure.unflatten(leaves)))


def flatten_axes(name: str, treedef: tree.TreeDef, axis_tree: Any, **_: Any) -> list[Any]:
    return tree.broadcast_prefix(axis_tree, treedef.unflatten([0] * treedef.num_leaves), lambda node: node is None)


def safe_map(f: Function, *iterables: Iterable[Any]) -> list[Any]:
    return [f(*row) for row in list(zip(*iterables, strict=True))]
