"""Lists, tuples and dicts that hold arrays beside static values, such as `[Linear, relu, Linear]`.

Inside a Module they become subclasses whose static items are no leaves, so a model's leaves are its arrays alone.
"""

import contextlib
import functools
import types
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from murni.core import tree
from murni.core.array import Array, as_array, is_array_like
from murni.core.static import Static, static_key
from murni.transforms.shapes import ShapeDtypeStruct

ARRAYS = (Array, np.ndarray, ShapeDtypeStruct)


class Node:
    """A pytree node that is never a static value, even when it holds no array."""

    __slots__ = ()


def content_key(value: Any) -> Any:
    """`static_key`, except that the partials and lambdas that one line makes for each new layer are equal."""
    if type(value) in (list, tuple):
        return type(value), tuple(map(content_key, value))
    if type(value) is dict:
        return dict, tuple((static_key(key), content_key(item)) for key, item in value.items())
    with contextlib.suppress(TypeError):  # An argument that is not hashable leaves only the function's identity.
        if type(value) is functools.partial:
            return functools.partial, content_key((value.func, value.args, value.keywords))
        if type(value) is types.FunctionType and value.__closure__ is None:
            return value.__code__, id(value.__globals__), content_key((value.__defaults__, value.__kwdefaults__))
    return static_key(value)


class _StaticItems(Static):
    @functools.cached_property
    def key(self) -> Hashable:
        return content_key(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StaticItems, (self.value,)


class MixedList(list[Any]):
    static_places: frozenset[Any]


class MixedTuple(tuple[Any, ...]):
    static_places: frozenset[Any]


class MixedDict(dict[Any, Any]):
    static_places: frozenset[Any]


class MixedOrderedDict(OrderedDict[Any, Any]):
    static_places: frozenset[Any]


_MIXED: dict[type, type] = {list: MixedList, tuple: MixedTuple, dict: MixedDict, OrderedDict: MixedOrderedDict}
MIXED = tuple(_MIXED.values())


def is_dynamic(value: Any) -> bool:
    """Whether `value` is or holds an array or a Module."""
    if type(value) is dict:  # A static dict may have keys that do not sort.
        return any(map(is_dynamic, value.values()))
    kind = tree.kind_of(type(value))
    if kind is None:
        return isinstance(own_array(value), ARRAYS)
    return isinstance(value, Node) or any(map(is_dynamic, kind.flatten(value)[0]))


def own_array(value: Any) -> Any:
    """Another library's tensor as an Array, and any other value as it is."""
    is_own = isinstance(value, (*ARRAYS, np.generic, int, float, complex))
    return as_array(value) if not is_own and is_array_like(value) else value


def items(container: Any) -> dict[Any, Any]:
    if isinstance(container, OrderedDict):
        return dict(container)
    return dict(sorted(container.items()) if isinstance(container, dict) else enumerate(container))


def mixed(cls: type, contents: dict[Any, Any], static_places: Iterable[Any]) -> Any:
    container = cls(contents if issubclass(cls, dict) else contents.values())
    container.static_places = frozenset(static_places)
    return container


def hide_statics(value: Any) -> Any:
    """A copy of nested lists, tuples and dicts in which those that mix arrays with static values say so."""
    if type(value) not in _MIXED or not is_dynamic(value):
        return own_array(value)
    contents = {place: hide_statics(item) for place, item in items(value).items()}
    static_places = [place for place, item in contents.items() if item is not None and not is_dynamic(item)]
    if static_places:
        return mixed(_MIXED[type(value)], contents, static_places)
    return type(value)(contents if isinstance(value, dict) else contents.values())


def _register(cls: type) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        contents, hidden = items(node), node.static_places
        statics = {place: item for place, item in contents.items() if place in hidden}
        return [item for place, item in contents.items() if place not in hidden], (
            tuple(contents),
            _StaticItems(statics),
        )

    def unflatten(data: Any, children: Iterable[Any]) -> Any:
        places, statics, rest = data[0], data[1].value, iter(children)
        return mixed(cls, {place: statics[place] if place in statics else next(rest) for place in places}, statics)

    def keys(node: Any) -> list[Any]:
        key = tree.DictKey if issubclass(cls, dict) else tree.SequenceKey
        return [key(place) for place in items(node) if place not in node.static_places]

    tree.register(cls, tree.NodeKind(flatten, unflatten, keys))


for _cls in MIXED:
    _register(_cls)
