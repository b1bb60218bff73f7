"""What a function may read from outside itself: variables, attributes, items, arrays and random generators."""

import array
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import inspect
import operator
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState, default_rng

from murni.core import tree
from murni.core.array import Array, is_foreign_array
from murni.core.graph import Graph
from murni.core.primitive import Primitive
from murni.core.tracing import Trace
from murni.core.types import ArrayType
from murni.transforms.guards.bytecode import Marker
from murni.transforms.guards.flow import INERT, UNKNOWN, Flow, Scope, Site, Slot, Values
from murni.transforms.guards.ownership import is_followed, is_framework, own_dict, package_of
from murni.transforms.guards.places import (
    MAPPINGS,
    MISSING,
    SEQUENCES,
    WHOLE,
    Attribute,
    Contents,
    Entropy,
    Guard,
    Item,
    Length,
    Place,
    Result,
    is_constant,
)
from murni.transforms.guards.witness import Witness


class GuardsItself:
    """A function that keeps traces of its own, and hands their guards to any trace that calls it."""


class _Reshaping(NamedTuple):
    """A method of a NumPy array whose result may view it."""

    array: Any


class _Transformed(NamedTuple):
    """What `grad`, `vmap` or their kin will make of a function."""

    function: Any


_SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
_INERT = (*_SCALARS, Marker, Array, ArrayType, Graph, Primitive, Trace, GuardsItself, np.dtype, np.ufunc, range, slice)
_CONTAINERS: tuple[type[Any], ...] = (*MAPPINGS, *SEQUENCES, set, tuple, frozenset)
_BUFFERS = (bytearray, array.array)
_GENERATORS = (Generator, RandomState, BitGenerator, random.Random)
_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_CACHED = type(functools.cache(id))
_FEW = 32  # The numbers and strings of a container this small are told apart, since they may serve as keys.
_METADATA = {"dtype", "itemsize", "nbytes", "ndim", "shape", "size"}
_ADDING = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "update"}
_GETTERS = {(contextvars.ContextVar, "get"), (threading.Event, "is_set")}
_BLIND = {id(function) for function in (callable, id, isinstance, issubclass, print, repr)}
_REFLECTING = {id(x) for x in (dir, dataclasses.asdict, dataclasses.astuple, copy.copy, copy.deepcopy)}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
# Special methods that no computation calls. Any other may run wherever its object has escaped to.
_CLERICAL = _CONSTRUCTORS | {
    f"__{name}__"
    for name in "del delattr eq getstate hash init_subclass reduce reduce_ex repr setattr setitem setstate str".split()  # noqa: SIM905
}
# Murni's functions by name, which covers their spellings under the `jax` alias.
_WRAPPING = {"checkpoint", "grad", "hessian", "jacfwd", "jacrev", "value_and_grad", "vmap"}
_SEEING_FOR_THEMSELVES = {"callback", "io_callback", "jit", "pure_callback"}  # At each call, whatever is there then.


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, _BUFFERS) or is_foreign_array(value)


def _is_immutable(holder: Any) -> bool:
    kind = tree.kind_of(cls := type(holder))
    is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return is_frozen or isinstance(holder, tuple | frozenset) or bool(kind and kind.slots)


def _own_attributes(value: Any) -> Iterable[str]:
    yield from list(own_dict(value) or ())
    for cls in type(value).__mro__:
        yield from (name for name, x in vars(cls).items() if type(x) is types.MemberDescriptorType and is_followed(cls))


class Reads(Flow):
    """All that `function(*args, **kwargs)` may read. The objects in `fresh` were made for this call alone.

    `was_imported(data, site)` says whether that expression made an Array of that NumPy array. If `needs_witness`,
    some reads can be found only with a `witness` of the call.
    """

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        fresh: Collection[int],
        was_imported: Callable[[Any, Site | None], bool],
        witness: Witness | None = None,
    ) -> None:
        super().__init__(witness or Witness())
        self.fresh, self.was_imported = fresh, was_imported
        self.guards: dict[Place, Guard] = {}
        self.written: set[Place] = set()
        self.used: set[Place] = set()  # Those that are not only idle.
        self.used_at_home: set[Place] = set()
        self.names_at_home: set[str] = set()  # Attributes that the first function's package reads of unknown objects.
        self.data: dict[int, tuple[Any, set[Site | None]]] = {}  # Each array, and the expressions that use it.
        self.generators: dict[int, Any] = {}
        self.labels: dict[int, str] = {}
        self.known: dict[Any, tuple[Any, Values]] = {}  # So that a second read gives the same objects as the first.
        self.escaped: dict[Any, Any] = {}
        self.reflected: set[tuple[int, bool]] = set()
        self.escaping: collections.deque[tuple[Any, Site | None]] = collections.deque()
        self.holders: dict[str, list[Any]] = collections.defaultdict(list)  # By attribute: escaped objects with it.
        self.loose: dict[str, Slot] = {}
        self.lookups: collections.deque[tuple[Any, str]] = collections.deque()
        self.dynamic: list[Any] = []  # The escaped objects that make up attributes as they are asked for them.
        self.escape_all(self.call(function, [[x] for x in args], {name: [x] for name, x in kwargs.items()}))
        self.escape_all(list(self.witness.executed.values()))
        while self.pending or self.escaping or self.lookups:
            while self.lookups:
                holder, name = self.lookups.popleft()
                self.site = None
                found = self.attribute(holder, name)
                self.grow(self.loose[name], [x for x in found if not isinstance(x, _INERT)])
            while self.escaping:
                value, self.site = self.escaping.popleft()
                self._escape(value)
            self.run_all()

    def label(self, value: Any) -> str:
        return self.labels.get(id(value)) or getattr(value if isinstance(value, type) else type(value), "__name__", "")

    def remembered(self, holder: Any, key: Any, make: Callable[[], Values]) -> Values:
        if (id(holder), key) not in self.known:
            self.known[id(holder), key] = holder, make()
        return self.known[id(holder), key][1]

    def guard(self, kind: type[Guard], holder: Any, key: Any, label: str) -> Values:
        def make() -> Values:
            guard = kind(holder, key, label)
            # A property may make a new object at each read, which no guard can compare.
            if id(holder) not in self.fresh and not _is_immutable(holder) and guard.holds():
                self.guards[guard.place] = guard
            self.labels.setdefault(id(guard.value), label.removeprefix("the variable "))
            if guard.value is MISSING or kind is not Contents:
                return [INERT if guard.value is MISSING or isinstance(guard.value, Array) else guard.value]
            if len(guard.value) <= _FEW:
                return guard.value
            return [INERT, *(x for x in guard.value if not isinstance(x, _INERT))]

        if holder is sys.modules and kind in (Contents, Length):  # Every import changes it.
            return [UNKNOWN]
        if not self.is_idle:
            self.used.add((id(holder), key))
            if self.is_home(self.scope) if self.scope else key in self.names_at_home:
                self.used_at_home.add((id(holder), key))
        return self.remembered(holder, key, make)

    def write(self, holder: Any, key: Any) -> None:
        self.written.add((id(vars(holder) if isinstance(holder, types.ModuleType) else holder), key))
        if _is_data(holder):
            self.escape(holder)

    def use(self, instruction: str | None, operands: list[Values]) -> None:
        if instruction == "COMPARE_OP":
            for one, others in zip(operands, operands[::-1]):
                for value in one:
                    self.special(value, "__eq__", others)
        if instruction in ("BINARY_OP", "COMPARE_OP") and all(any(map(_suits_numpy, values)) for values in operands):
            self.site = Site(0, "NumPy may compute this, whatever else runs here")
        self.escape_all(*operands)

    def attribute(self, holder: Any, name: str) -> Values:
        if holder is UNKNOWN:
            if self.scope and self.is_home(self.scope):
                self.names_at_home.add(name)
            return [UNKNOWN] if self.is_idle else [UNKNOWN, *self.read(self._of_any(name))]
        if (isinstance(holder, (*_INERT, Scope)) and not is_followed(holder)) or holder is INERT:
            return [INERT]
        if _is_data(holder):
            if name in ("T", "mT", "reshape", "transpose", "ravel"):
                return [holder] if name[-1] == "T" else self.remembered(holder, "view", lambda: [_Reshaping(holder)])
            if name not in _METADATA:
                self.escape(holder)
            return [INERT]
        if isinstance(holder, types.ModuleType) and name != "__dict__":
            if is_followed(holder):
                return self.guard(Item, vars(holder), name, f"{holder.__name__}.{name}")
            found = getattr(holder, name, UNKNOWN) if holder.__name__ == "murni" else vars(holder).get(name, UNKNOWN)
            if found is sys.modules and self.scope and self.is_home(self.scope):
                return [found]
            return [UNKNOWN if type(found) in (dict, list, set) else found]  # A library's own bookkeeping.
        if name == "__dict__" and not isinstance(holder, type):
            return [UNKNOWN if (own := own_dict(holder)) is None else own]
        if (type(holder), name) in _GETTERS:
            return self.remembered(holder, ("method", name), lambda: [getattr(holder, name)])
        if isinstance(holder, _GENERATORS):
            self.escape(holder)
            return [UNKNOWN]
        return self._defined_attribute(holder, name)

    def _of_any(self, name: str) -> Slot:
        """The attribute of this name of every object that has escaped, or will."""
        if name not in self.loose:
            self.loose[name] = Slot()
            self.lookups += [(holder, name) for holder in (*self.holders[name], *self.dynamic)]
        return self.loose[name]

    def _defined_attribute(self, holder: Any, name: str) -> Values:
        is_class = isinstance(holder, type)
        cls = holder if is_class else type(holder)
        definitions = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
        is_own = not is_class and name in (own_dict(holder) or ())
        label, instance = f"{self.label(holder)}.{name}", [UNKNOWN if is_class else holder]
        getters = [getattr(x, "fget", None) or getattr(x, "func", None) for x in definitions if _computes(x)]
        is_computed = (
            bool(getters) and _computes(definitions[0]) and not is_own and (is_class or is_followed(getters[0]))
        )
        is_inherited = definitions and not is_own and is_followed(cls) and not inspect.isdatadescriptor(definitions[0])
        if is_computed or (is_inherited and (id(holder) in self.fresh or _is_immutable(holder))):
            self.guard(Attribute, cls, name, label)  # The instance has no guard for it, but its class can change.
        if is_computed:
            return [found for getter in getters for found in self.call(getter, [instance], {})]
        if not definitions and not is_own and _is_users(fallback := getattr(cls, "__getattr__", None)):
            return self.call(fallback, [instance, self.interned(name)], {})
        if definitions and not is_own and _is_users(read := getattr(type(definitions[0]), "__get__", None)):
            return self.call(read, [definitions[:1], [holder], [cls]], {})
        found = self.guard(Attribute, holder, name, label)
        if not self.scope or "super" in self.scope.code.co_names:
            inherited = [x for x in definitions[1:] if isinstance(x, types.FunctionType)]
            bind = (lambda x: x) if is_class else (lambda x: types.MethodType(x, holder))
            found = [*found, *self.remembered(holder, ("super", name), lambda: [*map(bind, inherited)])]
        if is_class:  # An instance that is made while tracing calls the method.
            self.escape_all([x for x in found if isinstance(x, types.FunctionType)])
        return found

    def interned(self, name: str) -> Values:
        return self.remembered(None, name, lambda: [name])

    def special(self, holder: Any, name: str, *args: Values) -> Values | None:
        """The result of a special method that the user's code defines."""
        method = inspect.getattr_static(type(holder), name, None) if is_followed(holder) else None
        return self.call(method, [[holder], *args], {}) if _is_users(method) and not isinstance(holder, type) else None

    def item(self, holder: Any, keys: Values) -> Values:
        if (found := self.special(holder, "__getitem__", keys)) is not None and not isinstance(holder, _CONTAINERS):
            return found
        are_known = all(map(is_constant, keys))
        if _is_data(holder):
            self.escape_all(keys)
            if not (are_known and isinstance(holder, np.ndarray) and all(map(_is_position, keys))):
                return [holder]
            return [row for key in keys for row in self.remembered(holder, key, functools.partial(_row, holder, key))]
        if not isinstance(holder, _CONTAINERS):
            self.escape_all([holder], keys)
            return [INERT if holder is INERT or isinstance(holder, Array) else UNKNOWN]
        if are_known:
            return [x for key in keys for x in self.guard(Item, holder, key, f"{self.label(holder)}[{key!r}]")]
        return [holder, *self.guard(Contents, holder, WHOLE, self.label(holder))]  # A slice is like the whole.

    def contains(self, holder: Any, keys: Values) -> None:
        if self.special(holder, "__contains__", keys) is None:
            self.item(holder, keys) if isinstance(holder, MAPPINGS) else self.items(holder)

    def items(self, holder: Any) -> Values:
        if isinstance(holder, _CONTAINERS) and self.special(holder, "__iter__") is None:
            return self.guard(Contents, holder, WHOLE, self.label(holder))
        self.escape(holder)
        return [INERT if holder is INERT or isinstance(holder, Array) else UNKNOWN]

    def measure(self, value: Any) -> None:
        if isinstance(value, _CONTAINERS):
            self.guard(Length, value, Length, f"the length of {self.label(value)}")
        elif _is_data(value):
            self.escape(value)
        self.special(value, "__bool__")
        self.special(value, "__len__")

    def reflect(self, value: Any, methods: bool = False) -> None:
        pending = [value]
        for value in pending:
            self.escape(value)
            if (
                isinstance(value, (*_INERT, Scope, *_GENERATORS, *_CONTAINERS))
                or (id(value), methods) in self.reflected
            ):
                continue
            self.reflected.add((id(value), methods))
            cls = value if isinstance(value, type) else type(value)
            shared = [n for base in cls.__mro__ if methods and is_followed(base) for n in vars(base) if n[:2] != "__"]
            for name in (*(() if cls is value else _own_attributes(value)), *shared):
                found = self.attribute(value, name)
                self.escape_all(found)
                pending += [
                    x for x in found if not callable(x) and (is_followed(x) or type(x) is types.SimpleNamespace)
                ]

    def call(self, callee: Any, args: Sequence[Values], keywords: Mapping[str, Values]) -> Values:
        if isinstance(callee, Scope):
            return self.enter(callee, args, keywords)
        if _is_users(callee):
            return self.enter(self.scope_of(callee), args, keywords)
        if isinstance(callee, _Reshaping):
            return [callee.array]
        if isinstance(callee, functools.partial):
            given = {name: self.item(callee.keywords, [name]) for name in callee.keywords}
            return self.call(callee.func, [*([x] for x in callee.args), *args], given | dict(keywords))
        if isinstance(callee, (types.MethodType, *_BUILTIN_METHODS)):
            owner = callee.__self__
            if (type(owner), getattr(callee, "__name__", "")) in _GETTERS and not args:
                return self.guard(Result, owner, callee.__name__, self.label(owner))
            if isinstance(owner, _CONTAINERS) and not _is_users(getattr(callee, "__func__", None)):
                return self._container_method(owner, getattr(callee, "__name__", ""), args, keywords)
            if isinstance(callee, types.MethodType):
                return self.call(callee.__func__, [[owner], *args], keywords)
        if type(callee) is types.FunctionType and package_of(callee) == "murni" and "__wrapped__" in vars(callee):
            callee = _Transformed(vars(callee)["__wrapped__"])
        if isinstance(callee, _Transformed):  # It hands on its arguments, but for those that it has made Arrays of.
            args = [[INERT if self.was_imported(x, self.site) else x for x in values] for values in args]
            return [INERT, *self.call(callee.function, args, keywords)]
        if not isinstance(callee, type) and is_followed(callee) and hasattr(type(callee), "__call__"):  # noqa: B004
            methods = self.attribute(callee, "__call__")
            return [found for method in methods for found in self.call(method, args, keywords)]
        found = self._known_function(callee, args, keywords)
        if found is None:
            self.escape_all([callee], *args, *keywords.values())
        return [UNKNOWN] if found is None else found

    def _container_method(
        self, owner: Any, name: str, args: Sequence[Values], keywords: Mapping[str, Values]
    ) -> Values:
        if name == "get" and args:
            return [*self.item(owner, args[0]), *(x for default in args[1:] for x in default)]
        if name in _ADDING or name in ("pop", "popitem", "remove", "setdefault"):
            self.write(owner, WHOLE)
        self.escape_all([owner] * (name not in _ADDING), *args, *keywords.values())
        return [UNKNOWN]

    def _known_function(self, callee: Any, args: Sequence[Values], keywords: Mapping[str, Values]) -> Values | None:
        """The result of a function whose use of its arguments is known, or None."""
        first = args[0] if args else []
        if id(callee) in _BLIND:
            return [INERT]
        if callee is type and len(args) == 1:
            return [x if x is UNKNOWN else type(x) for x in first]
        if callee is super and self.scope and self.scope.code.co_argcount:
            return self.load(self.scope, self.scope.code.co_varnames[0])
        if callee is len:
            for value in first:
                _is_data(value) or self.measure(value)  # type: ignore[func-returns-value]
            return [INERT]
        if (callee is getattr or callee is hasattr) and len(args) > 1 and all(type(x) is str for x in args[1]):
            found = [x for holder in first for name in args[1] for x in self.attribute(holder, name)]
            return [*found, *(x for default in args[2:] for x in default)]
        if callee is globals and self.scope:
            return [self.scope.globals]
        if callee is vars and args:
            return [found for holder in first for found in self.attribute(holder, "__dict__")]
        if callee is operator.attrgetter:
            return [dir]  # Which also reads attributes that it does not name.
        if type(callee) is weakref.ref:
            return self.guard(Result, callee, "__call__", self.label(callee))
        if callee is functools.partial and first and all(isinstance(x, Scope) or _is_users(x) for x in first):
            for function in first:
                self.enter(
                    function if isinstance(function, Scope) else self.scope_of(function), args[1:], keywords, False
                )
            return [UNKNOWN]
        if callee is str:
            for value in first:
                self.escape_all(self.special(value, "__str__") or self.special(value, "__repr__") or ())
        if str(getattr(callee, "__module__", ""))[:5] == "torch" and "torch" in sys.modules:
            generator = sys.modules["torch"].default_generator
            self.generators[id(generator)] = generator
        if callee is os.getenv:
            return self.item(os.environ, first)
        if callee is default_rng or callee is RandomState or callee is random.Random:
            if all(x is None for values in (*args, *keywords.values()) for x in values):
                self._draws_from(callee, "a generator without a seed")
        elif callee is next:
            for value in first:
                if isinstance(value, Iterator):
                    self._draws_from(value, f"the iterator {self.label(value)}")
        elif id(callee) in _REFLECTING or callee is getattr or isinstance(callee, operator.attrgetter):
            for value in first:
                self.reflect(value, methods=callee is getattr)
        elif any(x is getattr for x in first):  # As in `reduce(getattr, names, root)`.
            for value in (x for values in args[1:] for x in values):
                self.reflect(value)
        elif type(callee) is types.FunctionType and package_of(callee) == "murni":
            if callee.__name__ in _WRAPPING and first:
                self.escape_all(*args[1:], *keywords.values())
                return [x for own in first for x in self.remembered(own, _Transformed, lambda: [_Transformed(own)])]  # noqa: B023
            if callee.__name__ in _SEEING_FOR_THEMSELVES:
                self.escape_all(*args[1:], *keywords.values())
                return [INERT]
        return None

    def _draws_from(self, source: Any, label: str) -> None:
        self.guards[id(source), WHOLE] = Entropy(source, WHOLE, label)
        self.used.add((id(source), WHOLE))
        if isinstance(source, Iterator) and self.scope and self.is_home(self.scope):
            self.used_at_home.add((id(source), WHOLE))

    def escape(self, value: Any) -> None:
        if id(value) in self.escaped or isinstance(value, _INERT):
            return
        # A container is looked through at each expression, as the arrays in it are used there.
        key = (id(value), self.site) if isinstance(value, _CONTAINERS) or _is_data(value) else id(value)
        if key not in self.escaped:
            self.escaped[key] = value
            self.escaping.append((value, self.site))

    def _escape(self, value: Any) -> None:
        if value is eval or value is exec:
            self.needs_witness = True
        elif isinstance(value, _Reshaping | _Transformed):
            self.escape(value[0])
        elif _is_data(value):
            self.data.setdefault(id(value), (value, set()))[1].add(self.site)
        elif isinstance(value, _GENERATORS):
            self.generators[id(value)] = value
        elif isinstance(value, Scope) or _is_users(value):
            self.enter(value if isinstance(value, Scope) else self.scope_of(value), [], {}, known=False)
        elif isinstance(value, types.MethodType) and _is_users(value.__func__):
            self.enter(self.scope_of(value.__func__), [[value.__self__]], {}, known=False)
        elif isinstance(value, types.FunctionType):
            cells = [Attribute(cell, "cell_contents", "").value for cell in value.__closure__ or ()]
            self.escape_all(_held([*cells, value.__defaults__, value.__kwdefaults__]))
        elif isinstance(value, type | types.ModuleType):
            if is_followed(value):
                self._offer(value)
        else:
            self._escape_object(value)

    def _escape_object(self, value: Any) -> None:
        kind = tree.kind_of(type(value))
        if isinstance(value, (*_CONTAINERS, np.ndarray)):
            self.escape_all(self.guard(Contents, value, WHOLE, self.label(value)))
        elif (kind and is_followed(value) and not _is_immutable(value)) or package_of(value) == "scipy":
            self.reflect(value)
        elif isinstance(value, _CACHED):  # What it has returned before, it returns again.
            self.escape_all(
                [x for own in gc.get_referents(value) for x in (own.values() if type(own) is dict else [own])]
            )
        elif is_framework(value) or kind or (callable(value) and not is_followed(value)):
            self.escape_all(_held(gc.get_referents(value)))
        if (owner := getattr(value, "__self__", None) if _is_compiled_method(value) else None) is not None:
            self.escape(owner)
        if is_followed(value) or (own_dict(value) is not None and not callable(value) and not _is_immutable(value)):
            self._offer(value)

    def _offer(self, value: Any) -> None:
        """Let a read from an unknown object find this one, and run the methods that other code calls unseen."""
        if isinstance(value, types.ModuleType):
            names, classes = list(vars(value)), []
        else:
            bases = (value if isinstance(value, type) else type(value)).__mro__
            classes = [*filter(is_followed, bases)]
            names = [
                *([] if isinstance(value, type) else _own_attributes(value)),
                *(n for c in classes for n in vars(c)),
            ]
            is_managed = any(is_framework(base) and package_of(base) != "murni" for base in bases)
        for name in names:
            self.holders[name].append(value)
        if is_dynamic := "__getattr__" in names and not isinstance(value, type | types.ModuleType):
            self.dynamic.append(value)
        self.lookups += [(value, name) for name in (self.loose if is_dynamic else names) if name in self.loose]
        skipped = _CLERICAL - _CONSTRUCTORS if isinstance(value, type) else _CLERICAL
        for name, method in (pair for cls in classes for pair in vars(cls).items()):
            if callable(method) and name not in skipped and name != "__getattr__" and (name[:2] == "__" or is_managed):
                if _is_users(method) and not isinstance(value, type):
                    self.enter(self.scope_of(method), [[value]], {}, known=False)
                else:
                    self.escape(method)


def _is_users(value: Any) -> bool:
    return type(value) is types.FunctionType and is_followed(value)


def _suits_numpy(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.generic | np.ndarray)


def _computes(definition: Any) -> bool:
    return isinstance(definition, property | functools.cached_property)


def _is_compiled_method(value: Any) -> bool:
    return callable(value) and not is_followed(value) and any("__self__" in vars(base) for base in type(value).__mro__)


def _is_position(key: Any) -> bool:
    return all(type(part) is int for part in (key if type(key) is tuple else [key]))


def _row(data: Any, index: Any) -> Values:
    try:
        return [data[(*(index if type(index) is tuple else [index]), ...)]]
    except IndexError:
        return [INERT]


def _held(values: Iterable[Any]) -> Values:
    """What another package's object keeps, looking through its containers: those are its own bookkeeping."""
    pending, seen, found = list(values), set(), []
    while pending:
        value = pending.pop()
        if type(value) not in (dict, collections.defaultdict, list, tuple, set, frozenset):
            found.append(value)
        elif id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
    return found
