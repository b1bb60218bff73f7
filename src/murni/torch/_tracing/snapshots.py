"""A record of the Python state that a module can reach, to tell what a call changed and to put it back."""

import array
import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

# What these keep in their globals and classes is bookkeeping. The attributes of their objects still count.
_LIBRARIES = sys.stdlib_module_names | {"murni", "numpy", "torch", "transformers"}
# The rest of the standard library's objects are loggers, locks, files and the like, which other threads may be using.
_OPAQUE = sys.stdlib_module_names - {"_thread", "argparse", "builtins", "collections", "functools", "random", "types"}
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = (list, collections.deque, bytearray, array.array)
_STORES = ("_parameters", "_buffers", "_modules")
ABSENT = object()


class Place(NamedTuple):
    """Something that changes in place, as a table of entries."""

    holder: Any
    name: Callable[[Any], str]  # Of an entry, by its key.
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]


class Change(NamedTuple):
    name: str
    holder: Any
    old: Any
    new: Any


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[tuple[str, Any]]:
    tables = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [(key, x) for table in tables for key, x in table.items() if isinstance(x, types.MemberDescriptorType)]


def same(x: Any, y: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether two values are equal throughout. NaN equals NaN."""
    if x is y or id(x) in seen:
        return True
    if type(x) is not type(y):
        return False
    if isinstance(x, torch.Tensor):
        if (x.shape, x.dtype, x.layout) != (y.shape, y.dtype, y.layout):
            return False
        x, y = (z.detach() if z.layout == torch.strided else z.detach().to_dense() for z in (x, y))
        return x.is_meta or x.equal(y) or bool(((x == y) | ((x != x) & (y != y))).all())
    if isinstance(x, np.ndarray):
        return (x.shape, x.dtype, x.tobytes()) == (y.shape, y.dtype, y.tobytes())
    seen |= {id(x)}
    if isinstance(x, dict):
        return x.keys() == y.keys() and all(same(item, y[key], seen) for key, item in x.items())
    if isinstance(x, (tuple, *_SEQUENCES)):
        return len(x) == len(y) and all(same(a, b, seen) for a, b in zip(x, y))
    if hasattr(x, "__dict__") and not isinstance(x, type):
        return same(vars(x), vars(y), seen)
    return (x == y) is True or repr(x) == repr(y)


def _version(x: torch.Tensor) -> int:
    """It counts writes in place, also those that leave the example's numbers as they are."""
    return 0 if x.is_inference() else x._version


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    """A table of globals is in use, so it is never emptied. A subclass may forbid writes, so its base makes them."""
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    for key in [key for key in table if key not in entries]:
        base.__delitem__(table, key)
    for key, value in entries.items():
        base.__setitem__(table, key, value)


def _variables(holder: Any, table: Any, name: Callable[[Any], str]) -> Place:
    """The names of a class or a Python module, apart from the interpreter's own and from imports."""

    def read() -> dict[Any, Any]:
        return {k: x for k, x in table.items() if not k.startswith("__") and not isinstance(x, types.ModuleType)}

    def write(entries: dict[Any, Any]) -> None:
        is_class, present = isinstance(holder, type), read()
        for key in present.keys() - entries.keys():
            delattr(holder, key) if is_class else table.pop(key)
        for key in (key for key, value in entries.items() if present.get(key, ABSENT) is not value):
            setattr(holder, key, entries[key]) if is_class else table.update({key: entries[key]})

    return Place(holder, name, read, write)


def _field(holder: Any, name: str, descriptor: Any) -> Place:
    """A slot or a closure's cell, which may be empty."""

    def read() -> dict[Any, Any]:
        with contextlib.suppress(AttributeError, ValueError):
            return {0: descriptor.__get__(holder)}
        return {}

    def write(entries: dict[Any, Any]) -> None:
        descriptor.__set__(holder, entries[0]) if entries else descriptor.__delete__(holder)

    return Place(holder, lambda _: name, read, write)


def _contents(x: Any, name: str) -> Place | None:
    """The items of a container, or as one entry a copy of an array's numbers or of a generator's state."""

    def whole(read: Callable[[], Any], write: Callable[[Any], Any]) -> Place:
        return Place(x, lambda _: name, lambda: {ABSENT: read()}, lambda entries: write(entries[ABSENT]))

    def refill(entries: dict[Any, Any]) -> None:
        x.__delitem__(slice(None)) if isinstance(x, array.array) else x.clear()
        (x.update if isinstance(x, set) else x.extend)(entries.values())

    if isinstance(x, dict):
        return Place(x, lambda key: f"{name}[{key!r:.40}]", lambda: dict(dict.items(x)), functools.partial(_refill, x))
    if isinstance(x, _SEQUENCES):
        return Place(x, lambda key: f"{name}[{key}]", lambda: dict(enumerate(x)), refill)
    if isinstance(x, set):
        return Place(x, lambda _: name, lambda: {item: item for item in x}, refill)
    if isinstance(x, np.ndarray) and x.flags.writeable:
        return whole(x.copy, functools.partial(np.copyto, x))
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return whole(x.getstate, x.setstate)
    if isinstance(x, np.random.RandomState):
        return whole(lambda: x.get_state(legacy=False), x.set_state)
    if isinstance(x, np.random.Generator):
        return whole(lambda: x.bit_generator.state, functools.partial(setattr, x.bit_generator, "state"))
    if isinstance(x, torch.Generator):
        return whole(x.get_state, x.set_state)
    return None


def _words(code: types.CodeType) -> set[str]:
    """The globals, attributes and imports that a function may name."""
    inner = (_words(x) if isinstance(x, types.CodeType) else {x} for x in code.co_consts)
    return {word for word in set(code.co_names).union(*inner) if isinstance(word, str)}


class Snapshot:
    """Follows attributes, items, classes, closures and the globals that code names, from `roots` by their names.

    The numbers in a parameter are copied only if it is among `parameters`.
    """

    def __init__(self, roots: Mapping[str, Any], parameters: Iterable[torch.Tensor] = ()) -> None:
        self.reached: dict[int, Any] = {}
        self.places: list[tuple[Place, dict[Any, Any]]] = []
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor | None, bool, int]] = []
        self._empty: list[tuple[str, Any]] = []  # Most dicts are a module's empty tables of hooks.
        self._parameters = set(map(id, parameters))
        self._pending = collections.deque(roots.items())
        while self._pending:
            name, x = self._pending.popleft()
            if not self._is_new(x):
                continue
            if type(x) in (dict, collections.OrderedDict, set) and not x:
                self._empty.append((name, x))
            else:
                self._visit(name, x)

    def _is_new(self, x: Any) -> bool:
        is_new = type(x) not in _ATOMS and id(x) not in self.reached
        if is_new:
            self.reached[id(x)] = x
        return is_new

    def _add(self, place: Place, follows: bool = True) -> None:
        self.places.append((place, entries := place.read()))
        if follows:
            parts = ((key, x) for key, x in entries.items() if key is not ABSENT and type(x) not in _ATOMS)
            self._pending.extend((place.name(key), x) for key, x in parts)

    def _visit(self, name: str, x: Any) -> None:
        def attribute(key: Any) -> str:
            return f"{name}.{key}".lstrip(".")

        if isinstance(x, type):
            if _package(x.__module__) not in _LIBRARIES:
                self._add(_variables(x, vars(x), lambda key: f"{x.__name__}.{key}"))
                self._pending.extend((x.__name__, part) for part in (*x.__bases__, *filter(callable, vars(x).values())))
            return
        if isinstance(x, types.ModuleType) or _package(type(x).__module__) in _OPAQUE:
            return
        if isinstance(x, torch.Tensor):
            is_kept = id(x) in self._parameters or not isinstance(x, torch.nn.Parameter)
            copy = x.detach().clone() if is_kept and not torch.nn.parameter.is_lazy(x) else None
            self._tensors.append((name, x, copy, x.requires_grad, _version(x)))
        elif isinstance(x, types.FunctionType):
            self._function(x)
        elif isinstance(x, tuple | frozenset):
            self._pending.extend((f"{name}[{place}]", item) for place, item in enumerate(x))
        elif place := _contents(x, name):
            self._add(place)
        if isinstance(x, torch.nn.Module):
            for store in filter(self._is_new, (vars(x)[title] for title in _STORES)):
                self._add(Place(store, attribute, store.copy, functools.partial(_refill, store)))
        if isinstance(table := getattr(x, "__dict__", None), dict) and self._is_new(table):
            self._add(Place(x, attribute, table.copy, functools.partial(_refill, table)))
        for key, slot in _slots(type(x)):  # type: ignore[arg-type]
            self._add(_field(x, attribute(key), slot))
        self._pending.append((name, type(x)))
        if isinstance(x, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            self._pending.extend((name, getattr(x, part, None)) for part in ("__self__", "__func__"))
        elif isinstance(x, functools.partial):
            self._pending.extend([(name, x.func), (attribute("args"), x.args), (attribute("keywords"), x.keywords)])
        elif isinstance(x, property):
            self._pending.extend([(name, x.fget), (name, x.fset)])

    def _function(self, function: types.FunctionType) -> None:
        code, is_library = function.__code__, _package(function.__globals__.get("__name__")) in _LIBRARIES
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            place = _field(cell, name, vars(types.CellType)["cell_contents"])
            if is_library:  # It may wrap a function of the user's.
                self._pending.extend((name, x) for x in place.read().values() if callable(x))
            elif self._is_new(cell):
                self._add(place)
        if is_library:
            return
        self._pending.extend(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
        self._pending.extend((function.__kwdefaults__ or {}).items())
        words = sorted(_words(code))
        imported = [(f"{word}.", vars(sys.modules[word])) for word in code.co_names if sys.modules.get(word)]
        tables = [("", function.__globals__), *imported]
        for prefix, table in tables:  # It grows by the Python modules that the code names.
            if _package(table.get("__name__")) in _LIBRARIES:
                continue
            if self._is_new(table):
                self._add(_variables(table, table, functools.partial("{}{}".format, prefix)), follows=False)
            for word in (word for word in words if word in table and not word.startswith("__")):
                if not isinstance(table[word], types.ModuleType):
                    self._pending.append((prefix + word, table[word]))
                elif all(vars(table[word]) is not known for _, known in tables):
                    tables.append((f"{prefix}{word}.", vars(table[word])))

    def _all_places(self) -> list[tuple[Any, dict[Any, Any]]]:
        return self.places + [(_contents(x, name), {}) for name, x in self._empty if x]

    def changes(self) -> Iterator[Change]:
        """Each entry that is another object than it was, and each tensor, array and generator that was written."""
        for place, old in self._all_places():
            yield from _changes(place, old).values()
        for name, tensor, copy, *marks in self._tensors:
            if [tensor.requires_grad, _version(tensor)] != marks or (
                copy is not None and not same(tensor.detach(), copy)
            ):
                yield Change(name, tensor, copy, tensor)

    def restore(self, only: Callable[[Change], bool] = lambda _: True) -> None:
        """Undo the changes that `only` picks."""
        for place, old in self._all_places():
            if any(map(only, (changes := _changes(place, old)).values())):
                entries = old | {key: change.new for key, change in changes.items() if not only(change)}
                place.write({key: x for key, x in entries.items() if x is not ABSENT})
        for name, tensor, copy, requires_grad, _ in self._tensors:
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
            if copy is None or same(tensor.detach(), copy) or not only(Change(name, tensor, copy, tensor)):
                continue
            if (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype):
                tensor.data.copy_(copy)
            else:
                tensor.data = copy.clone()


def _changes(place: Place, old: dict[Any, Any]) -> dict[Any, Change]:
    new, found = place.read(), {}
    if len(new) == len(old) and all(map(operator.is_, [*new, *new.values()], [*old, *old.values()])):
        return {}
    for key in old | new:
        before, after = old.get(key, ABSENT), new.get(key, ABSENT)
        if before is not after and not ((key is ABSENT or type(before) in _ATOMS) and same(before, after)):
            found[key] = Change(place.name(key), place.holder, before, after)
    return found


def state_of(module: torch.nn.Module, parameters: Iterable[torch.Tensor] = ()) -> Snapshot:
    generators = {"random": random.random.__self__, "numpy.random": np.random.random.__self__}  # type: ignore[attr-defined]
    return Snapshot({"": module} | generators, parameters)


def unchanged(
    module: torch.nn.Module, parameters: Iterable[torch.Tensor] = ()
) -> contextlib.AbstractContextManager[Snapshot]:
    """Within this block runs are repeatable, and what is done to Python's state and to `parameters` does not last."""
    return returning_to(state_of(module, parameters))


@contextlib.contextmanager
def returning_to(saved: Snapshot) -> Iterator[Snapshot]:
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # It does not export, and gives other values at padded places.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.manual_seed(0)
            yield saved
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        saved.restore()
