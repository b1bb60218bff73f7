"""`Module`: an immutable dataclass that is a pytree of its arrays.

An instance is two slots, a tuple of children and a `Layout` with all the rest, so that `jit` takes it apart and builds
it quickly. Fields are descriptors that read those, stop the gradients of what is frozen, and fill in ties.
`_printing` supplies its `__repr__`.
"""

import abc
import copy
import dataclasses
import functools
import inspect
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, Concrete
from murni.core.source import at, user_source
from murni.nn import _paths as paths
from murni.nn._containers import ARRAYS, MIXED, Node, content_key, hide_statics, is_dynamic, items, mixed, own_array
from murni.nn._hidden import held_by
from murni.primitives.elementwise import stop_gradient

_MISSING: Any = dataclasses.MISSING


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """All of a Module but its children."""

    cls: type["Module"]
    children: tuple[str, ...]
    statics: dict[str, Any]
    frozen: frozenset[str] = frozenset()  # Paths of arrays that lie in no Module further down.
    ties: tuple[tuple[str, str], ...] = ()  # (target, source) paths.

    @functools.cached_property
    def key(self) -> Hashable:
        return self.cls, self.children, content_key(self.statics), self.frozen, self.ties

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.cls, self.children, self.statics, self.frozen, self.ties)

    def __repr__(self) -> str:
        notes = [f"frozen {path}" for path in sorted(self.frozen)] + [f"{a} tied to {b}" for a, b in self.ties]
        return ", ".join([*notes, *self.children, *(f"{name}={value!r}" for name, value in self.statics.items())])


@dataclasses.dataclass(frozen=True, repr=False)
class Tied(Node):
    """What is stored in the place of a tied weight. It has no leaves."""

    source: str

    def __repr__(self) -> str:
        return f"<tied to {self.source}>"


tree.register(Tied, tree.NodeKind(lambda node: ((), node.source), lambda source, _: Tied(source)))


class _Draft:
    """Stands in for a Module's children while its `__init__` runs."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            f"A Module is not a pytree until its __init__ has ended. Pass its fields, not self.{at(user_source())}"
        )


class _Field:
    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, module: Any, owner: type) -> Any:
        layout = None if module is None else module._layout
        if layout is None:
            value = self.default if module is None else module._children.values.get(self.name, self.default)
            if value is _MISSING:
                raise AttributeError(f"{owner.__name__}.{self.name} has no value yet.")
            return value
        if self.name in layout.statics:
            return layout.statics[self.name]
        return _computed(_stored(module, self.name))

    def __set__(self, module: Any, value: Any) -> None:
        if module._layout is not None:
            self.__delete__(module)
        module._children.values[self.name] = value

    def __delete__(self, module: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"A {type(module).__name__} is immutable. Make an edited copy: nn.replace(module, {self.name!r}, value)."
        )


def buffer(**options: Any) -> Any:
    """Declare a field whose arrays are saved with the model but never trained. Takes `dataclasses.field`'s options."""
    return dataclasses.field(metadata={**options.pop("metadata", {}), "buffer": True}, **options)


class _ModuleType(abc.ABCMeta):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        # With no `__dict__`, an attribute that is not a field cannot be set, and so cannot be lost.
        return super().__new__(cls, name, bases, {"__slots__": (), **namespace}, **options)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        draft: Any = object.__new__(cls)  # type: ignore[arg-type]
        draft._children, draft._layout = _Draft(), None
        try:
            draft.__init__(*args, **kwargs)
        except AttributeError as error:
            if found := re.match(rf"'{re.escape(cls.__name__)}' object has no attribute '(\w+)'", str(error)):
                error.add_note(f"If {found[1]} is meant as a field, declare it in the class: `{found[1]}: its type`.")
            raise
        return _finished(draft)

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Module(Node, metaclass=_ModuleType):
    """The base class of models and layers: an immutable dataclass, and a pytree whose leaves are its arrays.

    Declare each field with an annotation, and set it in `__init__`, or leave `__init__` out to get a dataclass's.
    A field that holds no array is static: `jit` compiles again for each new value. Weights are tied with
    `class Model(Module, ties={"head.weight": "embedding.weight"})`.
    """

    __slots__ = ("__weakref__", "_children", "_layout")
    _children: tuple[Any, ...]
    _layout: Layout
    _buffers: ClassVar[frozenset[str]] = frozenset()
    _ties: ClassVar[Mapping[str, str]] = {}
    _writes_init: ClassVar[bool] = False

    if TYPE_CHECKING:  # Type checkers cannot tell a generated `__init__` from an inherited one.

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __init_subclass__(cls, ties: Mapping[str, str] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._writes_init = cls._writes_init or "__init__" in vars(cls)
        dataclasses.dataclass(cls, init=not cls._writes_init, repr=False, eq=False)  # type: ignore[call-overload]
        if not cls._writes_init:  # Under this file name, errors point past the generated code to the user's line.
            cls.__init__.__code__ = cls.__init__.__code__.replace(co_filename="<murni dataclass>")
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._buffers = frozenset(field.name for field in fields if field.metadata.get("buffer"))
        cls._ties = {**cls._ties, **(ties or {})}
        for field in fields:
            setattr(cls, field.name, _Field(field.name, getattr(cls, field.name, _MISSING)))
        tree.register(cls, _KIND)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self._layout, self._children)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # Static values are shared, so that the copy has an equal structure even where they compare by identity.
        return tree.tree_map(lambda leaf: copy.deepcopy(leaf, memo), self)


def layout_of(module: Module) -> Layout:
    iter(module._children)  # A draft refuses.
    return module._layout


def assemble(layout: Layout, children: tuple[Any, ...]) -> Any:
    module = object.__new__(layout.cls)
    module._children, module._layout = children, layout
    return module


def with_layout(module: Module, **changes: Any) -> Any:
    return assemble(dataclasses.replace(layout_of(module), **changes), module._children)


_SLOTS = "_children", "_layout"
_KIND = tree.NodeKind(
    operator.attrgetter(*_SLOTS),
    assemble,
    lambda m: map(tree.GetAttrKey, m._layout.children),
    _SLOTS,
    operator.attrgetter("statics"),
)


class ComputedWeight(Module):
    """Stands in a Module in the place of an array. Reading that attribute gives what `compute` returns.

    So a layer's code need not know that its weight is quantised, adapted or constrained.
    """

    @abc.abstractmethod
    def compute(self) -> Any: ...

    def __jax_array__(self) -> Any:
        return self.compute()


def _finished(draft: Any) -> Any:
    """The immutable Module that holds what `__init__` has just set on `draft`."""
    cls, given, values = type(draft), draft._children.values, {}
    for field in dataclasses.fields(cls):
        if field.name not in given and callable(field.default_factory):
            given[field.name] = field.default_factory()
        if not hasattr(draft, field.name):
            raise TypeError(f"{cls.__name__}.__init__ did not set the field {field.name}.{at(user_source())}")
        values[field.name] = hide_statics(getattr(draft, field.name))
    for name in getattr(draft, "__dict__", ()):  # Only a base class that is no Module gives it a `__dict__`.
        raise TypeError(
            f"{cls.__name__}.__init__ set {name}, which is not a field. "
            f"Declare it in the class: `{name}: its type`.{at(user_source())}"
        )
    for name, value in values.items():
        refuse_hidden_weights(f"{cls.__name__}.{name}", value)
    module = _from_fields(Layout(cls, (), {}), values, [name for name, value in values.items() if is_dynamic(value)])
    for target, source in cls._ties.items():
        module = tied(module, target, source)
    return module


def refuse_hidden_weights(path: str, value: Any) -> None:
    """Raise if a static part of `value` holds a Module. Those in the Modules further down have been checked."""
    if not is_dynamic(value):
        if any(map(_is_module, held_by(value))):
            raise TypeError(
                f"{path} is a {'function' if callable(value) else type(value).__name__} that holds a Module, whose "
                "weights no gradient would reach. Keep the Module in a field of its own, and call or transform it "
                f"in a method.{at(user_source())}"
            )
    elif not _is_module(value):
        for name, part in parts(value).items():
            refuse_hidden_weights(paths.join(path, name), part)


def _is_module(value: Any) -> bool:
    return isinstance(value, Module)


def _from_fields(layout: Layout, values: dict[str, Any], children: Iterable[str]) -> Any:
    children = tuple(children)
    statics = {name: value for name, value in values.items() if name not in children}
    return assemble(dataclasses.replace(layout, children=children, statics=statics), tuple(map(values.get, children)))


def parts(node: Any) -> dict[str, Any]:
    """What a node stores, static values too, by path segment. A leaf has no parts."""
    if isinstance(node, Module):
        layout = layout_of(node)
        values = layout.statics | dict(zip(layout.children, node._children))
        return {field.name: values[field.name] for field in dataclasses.fields(node)}  # type: ignore[arg-type]
    if isinstance(node, MIXED):
        return {str(place): item for place, item in items(node).items()}
    return dynamic_parts(node)


def dynamic_parts(node: Any) -> dict[str, Any]:
    """The parts of a node that are its children as a pytree."""
    if tree.kind_of(type(node)) is None:
        return {}
    return {paths.segment(key): child for key, child in tree.children_with_keys(node)}


def with_parts(node: Any, changes: Mapping[str, Any]) -> Any:
    """A copy with some parts changed. A child stays one, and a static part becomes one if it gets an array."""
    if not changes:
        return node
    values = parts(node) | dict(changes)
    if isinstance(node, Module):
        layout = layout_of(node)
        for target, source in layout.ties:
            if not isinstance(lookup(values, target), Tied) or lookup(values, source) is _MISSING:
                raise ValueError(
                    f"This edit would undo the tie of {target!r} in {type(node).__name__}. "
                    f"Edit the weight at {source!r} itself, or call nn.untie first.{at(user_source())}"
                )
        return _from_fields(layout, values, [n for n, v in values.items() if n in layout.children or is_dynamic(v)])
    if isinstance(node, MIXED):
        contents = dict(zip(items(node), values.values()))
        static_places = node.static_places  # type: ignore[attr-defined]
        return mixed(type(node), contents, [place for place in static_places if not is_dynamic(contents[place])])
    kind = tree.kind_of(type(node))
    assert kind is not None
    return kind.unflatten(kind.flatten(node)[1], tuple(values.values()))


def walk(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`node` and all that it stores, each after its path."""
    yield path, node
    children = dynamic_parts(node)
    for name, part in parts(node).items():
        yield from walk(part, paths.join(path, name)) if name in children else [(paths.join(path, name), part)]


def lookup(node: Any, path: str) -> Any:
    for name in path.split("."):
        node = parts(node).get(name, _MISSING)
    return node


def _put(node: Any, names: list[str], value: Any) -> Any:
    return with_parts(node, {names[0]: _put(parts(node)[names[0]], names[1:], value)}) if names else value


def map_own_leaves(function: Callable[[str, Any], Any], node: Any, path: str) -> Any:
    """Apply `function(path, leaf)` to the leaves of `node` that lie in no Module."""
    leaves, structure = tree.flatten(node, _is_module)
    places = [".".join([path, *map(paths.segment, keys)]) for keys, _ in tree.leaves_with_paths(node, _is_module)]
    return structure.unflatten(x if _is_module(x) else function(place, x) for place, x in zip(places, leaves))


def _stopped(leaf: Any) -> Any:
    return stop_gradient(leaf) if isinstance(leaf, Array) and not isinstance(leaf, Concrete) else leaf


def _with_stopped_gradients(module: Module, name: str) -> Any:
    value, frozen = module._children[module._layout.children.index(name)], module._layout.frozen
    if name in module._buffers:
        return tree.tree_map(_stopped, value)
    if not frozen:
        return value
    return map_own_leaves(lambda path, leaf: _stopped(leaf) if path in frozen else leaf, value, name)


def _stored(module: Module, name: str) -> Any:
    """A field that holds arrays, with its ties filled in."""
    value = _with_stopped_gradients(module, name)
    for target, source in module._layout.ties:
        if paths.within(target, name):
            value = _put(value, target.split(".")[1:], _tie_source(module, source))
    return value


def _tie_source(module: Module, source: str) -> Any:
    first, *rest = source.split(".")
    value = _with_stopped_gradients(module, first)
    for name in rest:
        value = _stored(value, name) if isinstance(value, Module) else parts(value)[name]
    return value


def _computed(value: Any) -> Any:
    """`value` with arrays for the computed weights that lie in no other Module."""
    if isinstance(value, Array | Module):
        return value.compute() if isinstance(value, ComputedWeight) else value
    leaves, structure = tree.flatten(value, _is_module)
    is_affected = any(isinstance(leaf, ComputedWeight) for leaf in leaves)
    return structure.unflatten(_computed(x) if _is_module(x) else x for x in leaves) if is_affected else value


def tied(module: Module, target: str, source: str) -> Any:
    """A copy of `module` that stores nothing at `target`, and reads `source` there."""
    target, source, stored = paths.normalised(target), paths.normalised(source), dict(walk(module))
    ties = layout_of(module).ties
    for path in (target, source):
        if path not in stored or not is_dynamic(lookup(module, path)):
            raise paths.no_match(path, [path for path, part in stored.items() if path and is_dynamic(part)])
    taken = [path for path, part in stored.items() if isinstance(part, Tied)]
    sources = [paths.join(p, s) for p, part in stored.items() if _is_module(part) for _, s in layout_of(part).ties]
    pairs = [(target, source), *((target, path) for path in taken + sources), *((source, path) for path in taken)]
    for first, second in pairs:
        if paths.within(first, second) or paths.within(second, first):
            raise ValueError(
                f"Cannot tie {target!r} to {source!r}, because {first!r} overlaps {second!r}. "
                f"Tie every copy directly to one source.{at(user_source())}"
            )
    old, new = (
        [(name, getattr(x, "shape", None)) for name, x in paths.named_leaves(stored[p])] for p in (target, source)
    )
    if old != new:
        raise ValueError(
            f"Cannot tie {target!r} to {source!r}: their shapes are {[shape for _, shape in old]} and "
            f"{[shape for _, shape in new]}. Give them the same shapes.{at(user_source())}"
        )
    module = _put(module, target.split("."), Tied(source))
    return with_layout(module, ties=tuple(sorted([*ties, (target, source)])))


def untied(module: Module, target: str) -> Any:
    """A copy of `module` in which `target` is a weight of its own, equal to its source."""
    ties = dict(layout_of(module).ties)
    value = lookup(module, ties.pop(target))
    return _put(with_layout(module, ties=tuple(ties.items())), target.split("."), value)


def trainable_flags(node: Any, frozen: frozenset[str] = frozenset(), path: str = "") -> list[bool]:
    """For each leaf, whether it is floating, and neither frozen nor in a buffer."""
    if tree.kind_of(type(node)) is None:
        node = own_array(node)
        is_array = isinstance(node, (*ARRAYS, np.generic))
        floating = dtypes.is_inexact(node.dtype) if is_array else isinstance(node, float | complex)
        return [floating and path not in frozen]
    buffers: frozenset[str] = frozenset()
    if isinstance(node, Module):
        frozen, path, buffers = layout_of(node).frozen, "", node._buffers
    flags: list[bool] = []
    for key, child in tree.children_with_keys(node):
        name = paths.segment(key)
        flags += [flag and name not in buffers for flag in trainable_flags(child, frozen, paths.join(path, name))]
    return flags
