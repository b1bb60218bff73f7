"""Static values as parts of a cache key."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from murni.core.array import Array


def static_key(value: Any) -> Hashable:
    """A key under which values are equal only if their types are too: 0, 0.0, -0.0 and False all differ."""
    cls: Any = type(value)
    if cls is float or cls is complex:
        return cls, repr(value)
    if cls is Static:
        return cls, value.key
    if isinstance(value, Array):
        raise TypeError(f"A {value.type} array cannot be a static value. Pass it as an ordinary argument or field.")
    if isinstance(value, tuple | list) and _compares_as(cls, tuple, list):
        return cls, tuple(map(static_key, value))
    if isinstance(value, dict) and _compares_as(cls, dict, collections.OrderedDict):
        return cls, tuple((static_key(key), static_key(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return cls, frozenset(map(static_key, value))
    if isinstance(value, np.ndarray | np.generic):
        return cls, value.dtype, value.shape, value.tobytes()
    if cls is slice:
        return cls, static_key((value.start, value.stop, value.step))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and _compares_by_fields(cls):
        return cls, tuple(static_key(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"A {cls.__name__} is neither an array nor hashable, so it cannot be a static value: {value!r:.80}. "
            "Give its class __hash__ and __eq__, or register it as a pytree."
        ) from None
    return cls, value


def _compares_as(cls: Any, *builtins: Any) -> bool:
    """A class's own `__eq__` decides, if it also has the `__hash__` that a key needs."""
    return cls.__hash__ is None or any(cls.__eq__ is builtin.__eq__ for builtin in builtins)


def _compares_by_fields(cls: Any) -> bool:
    code = getattr(cls.__eq__, "__code__", None)  # `dataclass` compiles the method that it writes from a string.
    return code is not None and (
        cls.__hash__ is None or (code.co_filename == "<string>" and "__create_fn__" in code.co_qualname)
    )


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
