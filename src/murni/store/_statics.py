"""The static parts of a tree, such as a number of heads: finding them, and settling them against those of a file."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from murni.core import tree as trees
from murni.nn._compose import Stack
from murni.nn._containers import MIXED
from murni.nn._module import Module, Tied, dynamic_parts, parts, with_parts
from murni.nn._paths import join
from murni.nn._state import StatefulLayer
from murni.store._static_values import Codec, MissingCode, same, shown, with_attributes

Side = Literal["file", "like"] | None
_CLASS, _DATA = "__class__", "__static__"
# These say how a model is being run, not what it has learned.
_EXEMPT = {"inference": object, "slot": StatefulLayer, "remat": Stack}
_SHOWN = 60  # Characters of a value in a message.


def _static_parts(node: Any, children: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(node, (Module, *MIXED)):
        found = parts(node)
    elif dataclasses.is_dataclass(node) and trees.kind_of(type(node)).keys:  # type: ignore[union-attr]
        found = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node) if field.compare}
    elif node is None or isinstance(node, list | tuple | Mapping):  # The names of the leaves say it all.
        return {}
    else:
        data = trees.kind_of(type(node)).flatten(node)[1]  # type: ignore[union-attr]
        return {} if data is None else {_DATA: data}
    exempt = {name for name, cls in _EXEMPT.items() if isinstance(node, cls) and not isinstance(node, MIXED)}
    return {name: value for name, value in found.items() if name not in children and name not in exempt}


def _rebuilt(node: Any, children: dict[str, Any], statics: dict[str, Any]) -> Any:
    if isinstance(node, (Module, *MIXED)):
        return with_parts(node, children | statics)
    kind = trees.kind_of(type(node))
    assert kind is not None
    node = with_parts(node, children)
    if _DATA in statics:
        return kind.unflatten(statics[_DATA], tuple(kind.flatten(node)[0]))
    return with_attributes(node, statics) if statics else node


class _Statics:
    """The static values of a tree by name, as JSON. A name that is taken already gets `'` appended, as for leaves."""

    def __init__(self, tree: Any) -> None:
        self.encoded: dict[str, Any] = {}
        self.codecs: dict[str, Codec] = {}  # Of those that another value can replace.
        self.optional: set[str] = set()  # Those that a file may lack: a class can gain a field after a save.
        self.holders: set[str] = set()  # The paths of the nodes that can have static parts.
        self.with_values = self._visit(tree, "")

    def _add(self, name: str, encoded: Any) -> str:
        while name in self.encoded:
            name += "'"
        self.encoded[name] = encoded
        return name

    def _add_value(self, path: str, value: Any, is_optional: bool) -> str:
        codec = Codec(value)
        self.codecs[name := self._add(path, codec.encoded)] = codec
        if is_optional:
            self.optional.add(name)
        return name

    def _visit(self, node: Any, path: str) -> Callable[[Mapping[str, Any]], Any]:
        """Note what `node` holds. The result makes a copy of it with some of the tree's static values replaced."""
        if isinstance(node, Tied):
            self._add(path, {"code": f"<tied to {node.source}>"})
            return lambda _: node
        if trees.kind_of(type(node)) is None:
            if not (callable(node) or isinstance(node, np.dtype)):
                return lambda _: node
            own_name = self._add_value(path, node, is_optional=True)
            return lambda values: values.get(own_name, node)
        if type(node).__module__.startswith("murni.nn.") and isinstance(node, Module):
            # Users rename their own classes, but these names are promised. A Conv2d is a Conv of two dimensions.
            self._add(join(path, _CLASS), {"code": re.sub(r"\dd$", "", type(node).__name__)})
        children = dynamic_parts(node)
        names = {
            part: self._add_value(join(path, part), value, is_optional=not isinstance(node, MIXED))
            for part, value in _static_parts(node, children).items()
        }
        if names or isinstance(node, Module):
            self.holders.add(path)
        below = {part: self._visit(child, join(path, part)) for part, child in children.items()}

        def with_values(values: Mapping[str, Any]) -> Any:
            changed = {part: new for part, make in below.items() if (new := make(values)) is not children[part]}
            return _rebuilt(node, changed, {part: values[name] for part, name in names.items() if name in values})

        return with_values


def encoded_statics(tree: Any) -> dict[str, Any]:
    return _Statics(tree).encoded


def _ancestors(name: str) -> Iterator[str]:
    """The paths above a name, the nearest first and the root last."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _all_ancestors(names: Iterable[str]) -> set[str]:
    return {ancestor for name in names for ancestor in _ancestors(name)}


def _owner(name: str, weighted: set[str]) -> str:
    """The nearest part above a name that holds any leaf."""
    return next((ancestor for ancestor in _ancestors(name) if ancestor in weighted), "")


def _moved(saved: Mapping[str, Any], loaded: Mapping[str, str], stored: Iterable[str]) -> dict[str, Any]:
    """A file's static values under their names in the tree. Each follows the leaves beside it, if any was loaded."""
    places: dict[str, str] = {} if loaded else {"": ""}
    for new, old in loaded.items():
        for before, after in zip(_ancestors(old), _ancestors(new)):
            places.setdefault(before, after)
    weighted, moved = _all_ancestors(stored), {}
    for name, value in saved.items():
        if (owner := _owner(name, weighted)) in places:
            moved[join(places[owner], name[len(owner) :].removeprefix("."))] = value
    return moved


def _difference(saved: Any, own: Any) -> str:
    """Both values, and of long ones the stretch where they first differ."""
    texts = shown(saved), shown(own)
    common = next((i for i, (a, b) in enumerate(zip(*texts)) if a != b), min(map(len, texts)))
    start = max(0, common - _SHOWN // 2) if max(map(len, texts)) > _SHOWN else 0
    first, second = ("..." * bool(start) + t[start : start + _SHOWN] + "..." * (len(t) > start + _SHOWN) for t in texts)
    return f"is {first} in the file, but {second} in the tree"


def settle(
    tree: Any,
    saved: Mapping[str, Any],
    side: Side,
    *,
    loaded: Mapping[str, str],
    skipped: Iterable[str],
    stored: Iterable[str],
    is_renamed: bool,
) -> tuple[Any, dict[str, str]]:
    """`tree` with the static values of `side`, and how each that remains unsettled differs.

    `loaded` maps each leaf that came from the file to its name there, and `skipped` has the tree's other leaves.
    `stored` has all the leaves of the file.
    """
    if not saved or side == "like":
        return tree, {}
    own, skipped = _Statics(tree), list(skipped)
    beside_leaves = _moved(saved, loaded, stored)
    saved = beside_leaves if is_renamed else saved
    weighted, filled = _all_ancestors([*loaded, *skipped]), _all_ancestors(loaded)
    in_file = filled | _all_ancestors(saved)
    # A layer that keeps weights of its own, such as a new head, keeps its settings with them.
    kept = {next(_ancestors(name)) for name in skipped} | (weighted - filled)
    values, problems = {}, {}
    for name in own.encoded | dict(saved):
        if _owner(name, weighted) in kept:
            continue
        is_class = name.endswith(_CLASS)
        if name not in own.encoded:
            if name in beside_leaves and not is_class and not own.holders.isdisjoint(_ancestors(name)):
                problems[name] = f"is {shown(saved[name]):.{_SHOWN}} in the file, but not in the tree"
        elif name not in saved:
            if not ((is_class or name in own.optional) and next(_ancestors(name), "") in in_file):
                problems[name] = f"is {shown(own.encoded[name]):.{_SHOWN}} in the tree, but not in the file"
        elif not same(saved[name], own.encoded[name]):
            problem = _difference(saved[name], own.encoded[name])
            try:
                if side is None or name not in own.codecs:
                    problems[name] = problem
                else:
                    values[name] = own.codecs[name].decode(saved[name])
            except MissingCode as missing:
                problems[name] = f"{problem}, and the file holds only the name of {missing}"
    return own.with_values(values) if values else tree, problems
