"""What a static value holds out of a pytree's sight, such as the layer inside `vmap(layer)`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

_MOST = 1000  # A function may close over a whole data set, so the search takes only the nearest values.


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    if isinstance(value, type) or not (is_record or callable(value)):
        return ()
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:  # The rest of a transformed function is its options and caches.
        return [attributes["__wrapped__"]]
    if not isinstance(value, types.FunctionType):
        return attributes.values()
    found = [value.__defaults__, value.__kwdefaults__]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return found


def held_by(value: Any) -> Iterator[Any]:
    """The values that a function, a container or a record refers to, at any depth, the nearest first."""
    pending, seen = collections.deque([value]), {id(value): value}
    while pending and len(seen) < _MOST:
        for item in itertools.islice(_references(pending.popleft()), _MOST):
            if id(item) not in seen:
                seen[id(item)] = item
                pending.append(item)
                yield item
