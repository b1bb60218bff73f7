"""A guard: one place outside a traced function, and what it held when the function was traced."""

import collections
import operator
import os
import types
from typing import Any

import numpy as np

from murni.core.array import NumpyArray, host_data
from murni.core.static import static_key

MISSING = object()
MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap, type(os.environ))
SEQUENCES: tuple[Any, ...] = (list, collections.deque, collections.UserList, type({}.keys()), type({}.values()))
WHOLE = object()  # The key of a place that is all of its holder.
Place = tuple[int, Any]


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or isinstance(value, int | float | complex | str | bytes | np.generic)


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if type(now) is types.MethodType:
        return now.__self__ is then.__self__ and now.__func__ is then.__func__
    return is_constant(now) and is_constant(then) and static_key(now) == static_key(then)


class Guard:
    __slots__ = ("holder", "key", "label", "value")

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label
        self.value = self.current()

    @property
    def place(self) -> Place:
        return id(self.holder), self.key

    def read(self) -> Any:
        raise NotImplementedError

    def current(self) -> Any:
        try:
            return self.read()
        except Exception:  # The function may never reach this read, so its failure is only one more state.
            return MISSING

    def holds(self) -> bool:
        return _same(self.current(), self.value)

    def has_only_grown(self) -> bool:
        return True

    def lasting(self) -> list["Guard"]:
        """What is left to guard if this place proves to be bookkeeping."""
        return []

    def change(self) -> str:
        """What has happened to it, for a message."""
        old, new = ("nothing" if x is MISSING else f"{x!r:.60}" for x in (self.value, self.current()))
        return f"{self.label}, which it reads, changed from {old} to {new}"


class Attribute(Guard):
    __slots__ = ()

    def read(self) -> Any:
        return getattr(self.holder, self.key)


class Item(Guard):
    __slots__ = ()

    def read(self) -> Any:
        if isinstance(self.holder, MAPPINGS) and self.key not in self.holder:  # A defaultdict would gain it.
            return MISSING
        return self.holder[self.key]


class Result(Guard):
    """What a method without arguments gives, such as the `get` of a context variable."""

    __slots__ = ()

    def read(self) -> Any:
        return getattr(self.holder, self.key)()


class Length(Guard):
    __slots__ = ()

    def read(self) -> int:
        return len(self.holder)


class Contents(Guard):
    """The items of a container, and before them the keys of a mapping."""

    __slots__ = ()

    def read(self) -> list[Any]:
        return [*self.holder, *self.holder.values()] if isinstance(self.holder, MAPPINGS) else list(self.holder)

    def holds(self) -> bool:
        now, then = self.current(), self.value
        if now is MISSING or then is MISSING or len(now) != len(then):
            return now is then
        return all(map(operator.is_, now, then)) or all(map(_same, now, then))

    def has_only_grown(self) -> bool:
        return all(entry.holds() for entry in self.lasting())

    def lasting(self) -> list[Guard]:
        """The entries of a mapping, without the fact that it has no others."""
        count, entries = len(self.value) // 2 * isinstance(self.holder, MAPPINGS), []
        for key, value in zip(self.value[:count], self.value[count:]):
            entries.append(Item(self.holder, key, f"{self.label}[{key!r}]"))
            entries[-1].value = value
        return list(entries)

    def change(self) -> str:
        return f"the items of {self.label}, which it reads, changed"


class Data(Guard):
    """The elements of a NumPy array, a tensor or a buffer."""

    __slots__ = ()

    def read(self) -> tuple[Any, ...]:
        data = host_data(self.holder)
        return data.shape, data.dtype, data.tobytes()

    def holds(self) -> bool:
        if self.value is MISSING or type(self.holder) is not np.ndarray or self.holder.nbytes < _COPIED_BYTES:
            return self.current() == self.value
        return (self.holder.shape, self.holder.dtype) == self.value[:2] and has_bytes(self.holder, self.value[2])

    def change(self) -> str:
        return f"the elements of {self.label}, which it reads, changed"


class Entropy(Guard):
    """A source that gives each call something else."""

    __slots__ = ()

    def read(self) -> object:
        return object()

    def change(self) -> str:
        return f"it drew from {self.label}, which gives something else at each call"


class Unwitnessed(Entropy):
    """Code whose reads only another trace can find, as this one imported it late or ran it under a debugger."""

    __slots__ = ()

    def change(self) -> str:
        return "its last trace ran code whose reads were not yet known"


_COPIED_BYTES = 4096  # Below this, a copy is quicker than a view for comparing.


def has_bytes(data: NumpyArray, expected: bytes) -> bool:
    """One `memcmp`, with no copy of a contiguous array."""
    return expected.startswith(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
