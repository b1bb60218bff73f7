"""Static values as parts of a cache key."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from murni.core.array import Array


def static_key(value: Any) -> Hashable:
    """A key under which values are equal only if their types are too: 0, 0.0, -0.0 and False all differ."""
    cls: Any = type(value)
    if cls in _PLAIN:
        return cls, value
    return cls, _key_function(cls)(value)


_PLAIN = frozenset([bool, int, str, type(None), type])


@functools.lru_cache(maxsize=4096)
def _key_function(cls: Any) -> Callable[[Any], Hashable]:
    def compares_as(*builtins: Any) -> bool:
        """A class's own `__eq__` decides, if it also has the `__hash__` that a key needs."""
        return issubclass(cls, builtins) and (cls.__hash__ is None or any(cls.__eq__ is b.__eq__ for b in builtins))

    if cls is float or cls is complex:
        return repr
    if cls is Static:
        return operator.attrgetter("key")
    if issubclass(cls, Array):
        return _refuse
    if compares_as(tuple, list):
        return lambda value: tuple(map(static_key, value))
    if compares_as(dict, collections.OrderedDict):
        return lambda value: tuple([(static_key(key), static_key(item)) for key, item in value.items()])
    if issubclass(cls, set | frozenset):
        return lambda value: frozenset(map(static_key, value))
    if issubclass(cls, np.ndarray | np.generic):
        return lambda value: (value.dtype, value.shape, value.tobytes())
    if cls is slice:
        return lambda value: static_key((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(cls) and _compares_by_fields(cls):
        return functools.partial(_by_fields, [field.name for field in dataclasses.fields(cls) if field.compare])
    return _itself


def _refuse(value: Array) -> NoReturn:
    raise TypeError(f"A {value.type} array cannot be a static value. Pass it as an ordinary argument or field.")


def _compares_by_fields(cls: Any) -> bool:
    code = getattr(cls.__eq__, "__code__", None)  # `dataclass` compiles the method that it writes from a string.
    is_generated = code is not None and code.co_filename == "<string>" and "__create_fn__" in code.co_qualname
    return is_generated or (code is not None and cls.__hash__ is None)


def _by_fields(names: list[str], value: Any) -> Hashable:
    try:
        return tuple([static_key(getattr(value, name)) for name in names])
    except TypeError:  # It holds an array.
        return _Unhashable(value)


def _itself(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Unhashable(value)
    return value


class _Unhashable:
    """An object that may change. `jit` guards what it reads of the one that it traced."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        try:
            return isinstance(other, _Unhashable) and (self.value is other.value or bool(self.value == other.value))
        except (TypeError, ValueError):  # It compares arrays.
            return False

    def __hash__(self) -> int:
        return 0


class Static:
    """Holds any value so that it compares and hashes by `static_key`."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key: Hashable = None

    @property
    def key(self) -> Hashable:
        if self._key is None:
            self._key = static_key(self.value)
        return self._key

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        # An object that can change, such as a list, may no longer be what it was when its key was noted.
        unchanged = type(self.value).__hash__ is not None or (self._key is None and other._key is None)
        return (unchanged and self.value is other.value) or self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.value)
