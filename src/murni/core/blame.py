"""Adding to an error of Murni's which of the user's arguments the arrays in the failed call come from."""

import inspect
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from murni.core import tree
from murni.core.array import Array
from murni.core.errors import define_annotator
from murni.core.source import Source, at
from murni.core.tracing import Tracer

_LISTED = 5


def _annotate(error: Exception, caller: FrameType, source: Source, callee: FrameType) -> None:
    """`caller` is the user's frame, and `callee` the function of Murni's that it called at `source`."""
    message, place = error.args[0], at(source)
    if "\n  It depends on" not in message:
        named = {id(x): path for path, x in _arrays(caller, caller.f_locals)}
        operands = {id(x): x for _, x in _arrays(callee, _parameters(callee))}.values()
        lines = [line for x in operands if (line := _describe(x, named))][:_LISTED]
        traced = [path for path, x in _arrays(caller, _parameters(caller)) if isinstance(x, Tracer)]
        if not lines and traced and any(isinstance(x, Tracer) for x in operands):
            lines = [f"The traced arguments of {caller.f_code.co_name} are {', '.join(traced[:_LISTED])}"]
        message = message.replace(place, "") + "".join(f"\n  {line}" for line in lines)
        error.args = (message + place * (place in error.args[0] or "\n  at " not in message),)


def _parameters(frame: FrameType) -> list[str]:
    names, rest, keywords = inspect.getargs(frame.f_code)
    return [*names, *filter(None, (rest, keywords))]  # type: ignore[list-item]


def _arrays(frame: FrameType, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
    for name in () if frame.f_locals is frame.f_globals else list(names):
        try:
            pairs = tree.leaves_with_paths(frame.f_locals.get(name))
        except Exception:  # A variable may hold anything, such as a half-built Module.
            continue
        yield from ((name + tree.keystr(path), leaf) for path, leaf in pairs if isinstance(leaf, Array))


def _describe(x: Array, named: dict[int, str]) -> str | None:
    inner: Any = x
    while isinstance(inner, Tracer) and not hasattr(inner, "arguments"):
        inner = getattr(inner, "batch", None) if inner.known_value() is None else inner.known_value()
    arguments, name = inner.arguments() if isinstance(inner, Tracer) else [], named.get(id(x))
    if not arguments or arguments == [name]:
        return name and f"{name} is {x.type}"
    subject = f"{name} is {x.type}, and" if name else f"The {x.type} value"
    return f"{subject} depends on {', '.join(arguments[:_LISTED])}"


define_annotator(_annotate)
