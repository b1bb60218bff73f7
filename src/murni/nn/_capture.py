"""The outputs of a model's parts, by path: what forward hooks are used for."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from murni.core.source import at, user_source
from murni.nn import _paths as paths
from murni.nn._containers import content_key
from murni.nn._module import Module, Tied, dynamic_parts, parts, walk, with_layout, with_parts
from murni.transforms.control.marks import Collector, levels, marked

# A converted module that takes several ways through its code has a method for each.
_CALLS = re.compile(r"__call__|call_(\d+|step|encode)(_\d+)?")


@functools.cache
def _marking_class(cls: type[Module], path: str, level: int) -> Any:
    """A subclass, so that fields, ties, state and `isinstance` work as they did."""

    def marking(method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda *args, **kwargs: marked(method(*args, **kwargs), path, level))

    methods = {name: getattr(cls, name) for name in dir(cls) if _CALLS.fullmatch(name)}
    namespace = {name: marking(method) for name, method in methods.items() if callable(method)}
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__name__}
    return type(cls)(cls.__name__, (cls,), namespace | names | {"_marks_level": level})  # type: ignore[misc]


class _MarkingFunction:
    """The same for a plain function, such as an activation in a `Sequential`."""

    def __init__(self, function: Callable[..., Any], path: str, level: int) -> None:
        self.__wrapped__, self._path, self._marks_level = function, path, level
        self._key = content_key(function), path, level

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return marked(self.__wrapped__(*args, **kwargs), self._path, self._marks_level)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, _MarkingFunction) else self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self._key)


def _marking(part: Any, path: str, level: int) -> Any:
    if isinstance(part, Module):
        return with_layout(part, cls=_marking_class(type(part), path, level))
    return _MarkingFunction(part, path, level)


def _plain(part: Any, level: int) -> Any:
    """The reverse of `_marking`."""
    if isinstance(part, Module) and vars(type(part)).get("_marks_level") == level:
        return with_layout(part, cls=type(part).__base__)
    return part.__wrapped__ if isinstance(part, _MarkingFunction) and part._marks_level == level else part


def _rewritten(node: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    """`node` with `change(part, path)` for all that `walk` gives, the innermost first."""
    children, changes = dynamic_parts(node), {}
    for name, part in parts(node).items():
        below = paths.join(path, name)
        if (new := _rewritten(part, change, below) if name in children else change(part, below)) is not part:
            changes[name] = new
    return change(with_parts(node, changes), path)


def _callables_at(pattern: str, stored: dict[str, Any]) -> list[str]:
    matches = list(filter(paths.matcher(pattern), stored))
    if not matches:
        raise paths.no_match(pattern, [path for path, part in stored.items() if callable(part)])
    if found := [path for path in matches if callable(stored[path]) and not isinstance(stored[path], type)]:
        return found
    path, part = matches[0], stored[matches[0]]
    if isinstance(part, Tied):
        problem = f"is tied to {part.source!r}. Capture that, which gives the outputs of both."
    elif isinstance(part, list | tuple | dict):
        problem = f"is a container, which has no output. For those of its items, write '{path}.*'."
    else:
        problem = "cannot be called, so it has no output. Name a layer."
    raise ValueError(f"nn.capture: {path!r} {problem}{at(user_source())}")


def capture(model: Any, *patterns: str, call: Callable[..., Any] = operator.call) -> Callable[..., tuple[Any, Any]]:
    """A function that calls `model`, and gives `(result, outputs)`: by path, what each matching part has returned.

    A part that is called several times gives a list. `scan`, `nn.Stack` and `vmap` inside the model each add a leading
    axis. To run something other than `model(*args)`, such as a method, give it as `call(model, *args)`.
    """
    if not patterns:
        raise TypeError(f"nn.capture needs a path, such as 'layers.*', or '**' for all.{at(user_source())}")
    stored = {path: part for path, part in walk(model) if path}
    found = {pattern: _callables_at(pattern, stored) for pattern in patterns}
    chosen = set().union(*found.values())

    def captured(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        level = max(levels(), default=0) + 1
        marking = _rewritten(model, lambda part, path: _marking(part, path, level) if path in chosen else part)
        with Collector(level) as collector:
            result = call(marking, *args, **kwargs)
        calls: dict[str, list[Any]] = {}
        for mark, arrays in collector.found:
            calls.setdefault(mark.path, []).append(mark.skeleton.fill(arrays))
        for pattern, places in found.items():
            if calls.keys().isdisjoint(places):
                raise ValueError(
                    f"nn.capture: nothing at {pattern!r} was called, though its weights or other methods may have been "
                    f"used. Capture a module round it, or one inside it.{at(user_source())}"
                )
        outputs = {path: values if len(values) > 1 else values[0] for path, values in calls.items()}
        return _rewritten((result, outputs), lambda part, _: _plain(part, level))

    return captured
