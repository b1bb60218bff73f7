"""The table from ATen's names to functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Operator = Callable[..., Any]
Function = TypeVar("Function", bound=Operator)

_OPERATORS: dict[str, Operator] = {}
BUILT_IN: dict[str, Operator] = {}  # By the function's own name.
_PLACEMENT = frozenset({"device", "layout", "memory_format", "pin_memory"})


def _full_name(name: Any) -> str:
    parts = str(name).replace("::", ".").split(".")
    return ".".join([*parts, "default"] if len(parts) == 2 else parts)


def lookup(name: Any) -> Operator | None:
    """The function for an operator such as "aten.add.Tensor", or None if there is none."""
    return _OPERATORS.get(_full_name(name))


def names() -> list[str]:
    """The names of all registered operators, in order."""
    return sorted(_OPERATORS)


def register(name: Any, function: Operator | None = None) -> Any:
    """Make `function` the meaning of an operator, in place of any earlier one. Without `function`, a decorator.

    `name` is "namespace.operator.overload", "namespace::operator" for the default overload, or PyTorch's object for the
    operator. The function takes the arguments of the operator's schema, with Murni arrays for tensors. If it has the
    attribute `needs_key = True`, it also takes a keyword `key`.
    """
    parts = _full_name(name).split(".")
    if len(parts) != 3 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"register: {name!r} names no operator. Give a name such as 'aten.add.Tensor' or 'mine::op'.")
    if function is None:
        return functools.partial(register, name)
    if not callable(function):
        raise TypeError(f"register: {name} needs a function of Murni arrays, not a {type(function).__name__}.")
    _OPERATORS[".".join(parts)] = function
    return function


def operator(*overloads: str, random: bool = False) -> Callable[[Function], Function]:
    """Registers a built-in function. ".Tensor" is an overload of its own name; "max.dim" and "relu" are whole names."""

    def decorate(function: Function) -> Function:
        for overload in overloads or [".default"]:
            register(f"aten.{function.__name__ if overload.startswith('.') else ''}{overload}", function)
        if random:
            function.needs_key = True  # type: ignore[attr-defined]
        BUILT_IN[function.__name__] = function
        return function

    return decorate


def named(name: str, function: Function, *overloads: str, random: bool = False) -> Function:
    """Registers a function that a factory made."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = str(__package__)  # Where pickle finds it.
    return operator(*overloads, random=random)(function)


def anywhere(function: Function) -> Function:
    """Lets `function` ignore the keywords that say where and how PyTorch stores a tensor."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return function(*args, **{name: value for name, value in options.items() if name not in _PLACEMENT})

    return cast(Function, call)
