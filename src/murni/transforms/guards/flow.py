"""Which objects each step of the user's code can see: an abstract interpretation over the objects that exist now.

Every variable has a set of the objects that it may hold, which only grows, and a function is run again until its sets
stand still. No branch is decided and none of the code runs. `reads` says what each kind of step does to an object.
"""

import builtins
import contextlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from murni.transforms.guards.bytecode import Action, Marker, Step, steps_of
from murni.transforms.guards.ownership import package_of
from murni.transforms.guards.places import WHOLE, Attribute, Guard, Item
from murni.transforms.guards.witness import Witness

INERT, UNKNOWN = Marker.INERT, Marker.UNKNOWN
Values = Sequence[Any]
_MOST_VALUES = 48  # Of one variable. Any more escape, which is less exact but bounds the work.
# From other packages, nearest first. One call into a library can name many thousands, so any more must have run.
_MOST_FUNCTIONS = 500


class Site(NamedTuple):
    """An expression in the user's code."""

    code: int  # The identity of the code object.
    span: Any


class Slot:
    """A growing set of objects, and the scopes that have to run again when it grows."""

    __slots__ = ("readers", "values")

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.readers: dict[Scope, None] = {}


class Scope:
    """One function: one that exists, with its cells, or one that the scope `parent` will make."""

    def __init__(self, code: types.CodeType, names: dict[str, Any], cells: Any = (), parent: Any = None) -> None:
        self.code, self.globals, self.parent = code, names, parent
        self.cells = dict(zip(code.co_freevars, cells or ()))
        self.variables = {name: Slot() for name in (*code.co_varnames, *code.co_cellvars)}
        self.package = str(names.get("__name__")).partition(".")[0]
        self.result = Slot()
        self.inner: dict[int, Scope] = {}
        self.defaults: dict[str, Any] = {}
        self.is_called = self.has_escaped = False


class Flow:
    """The interpreter. A subclass gives the meaning of reading, writing and calling objects."""

    def __init__(self, witness: Witness) -> None:
        self.witness, self.needs_witness = witness, False
        self.pending: dict[Scope, None] = {}
        self.scopes: dict[types.FunctionType, Scope] = {}
        self.home, self.distant = "", 0  # The first function's package, and how many functions are from others.
        self.scope: Scope | None = None
        self.site: Site | None = None
        self.is_idle = False

    def read(self, slot: Slot) -> Values:
        if self.scope:
            slot.readers[self.scope] = None
        return list(slot.values.values())

    def grow(self, slot: Slot, values: Iterable[Any]) -> None:
        new = {id(value): value for value in values if id(value) not in slot.values}
        if new and len(slot.values) + len(new) > _MOST_VALUES:
            self.escape_all(list(new.values()))
            new = {} if id(UNKNOWN) in slot.values else {id(UNKNOWN): UNKNOWN}
        if new:
            slot.values.update(new)
            self.pending.update(slot.readers)

    def is_home(self, scope: Scope) -> bool:
        return scope.package in ("__main__", self.home)

    def scope_of(self, function: Any) -> Scope:
        if function not in self.scopes:
            code = function.__code__
            scope = self.scopes[function] = Scope(code, function.__globals__, function.__closure__)
            positional = reversed(code.co_varnames[: code.co_argcount])
            scope.defaults = dict(zip(positional, reversed(function.__defaults__ or ())))
            scope.defaults |= function.__kwdefaults__ or {}
            if package_of(function) in ("__main__", self.home or package_of(function)):  # As a notebook reloads it.
                for name in ["__code__", *["__defaults__"] * bool(function.__defaults__)]:
                    self.guard(Attribute, function, name, f"{function.__name__}.{name}")
        return self.scopes[function]

    def enter(self, scope: Scope, args: Sequence[Values], keywords: Mapping[str, Values], known: bool = True) -> Values:
        """Call a function. Unless the call is `known`, any parameter may get anything besides."""
        code = scope.code
        if not scope.is_called and not scope.parent:
            self.home = self.home or scope.package
            self.distant += not self.is_home(scope)
            if self.distant > _MOST_FUNCTIONS and not self.is_home(scope) and id(code) not in self.witness.started:
                self.needs_witness = True
                self.escape_all(*args, *keywords.values())
                return [UNKNOWN]
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = dict(zip(names[: code.co_argcount], args)) | {k: v for k, v in keywords.items() if k in names}
        for values in (*args[code.co_argcount :], *(v for k, v in keywords.items() if k not in names)):
            self.escape_all(values)
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        for name in code.co_varnames[: len(names) + starred]:
            default = [scope.defaults[name]] if name in scope.defaults else []
            self.grow(scope.variables[name], given.get(name, default if default and known else [*default, UNKNOWN]))
        if not scope.is_called or not (known or scope.has_escaped):
            self.pending[scope] = None
        scope.is_called, scope.has_escaped = True, scope.has_escaped or not known
        if not self.scope and not scope.has_escaped:  # No caller is there to run again when its result is known.
            scope.has_escaped, self.pending[scope] = True, None
        return [UNKNOWN] if code.co_flags & inspect.CO_GENERATOR else self.read(scope.result)

    def run_all(self) -> None:
        while self.pending:
            batch, self.pending = self.pending, {}
            for scope in batch:
                self.pending.pop(scope, None)
                self.scope = scope
                values: list[Values] = []
                for step in steps_of(scope.code):
                    self.site, self.is_idle = Site(id(scope.code), step.span), step.is_idle
                    found = self.step(scope, step, [values[operand] for operand in step.operands])
                    found = found if len(found) < 2 else list({id(x): x for x in found}.values())
                    if len(found) > _MOST_VALUES:
                        self.escape_all(found)
                    values.append([UNKNOWN] if len(found) > _MOST_VALUES else found)
        self.scope, self.site, self.is_idle = None, None, False

    def step(self, scope: Scope, step: Step, operands: list[Values]) -> Values:
        detail = step.detail
        match step.action:
            case Action.CONSTANT:
                return [detail]
            case Action.EITHER:
                return [value for values in operands for value in values]
            case Action.LOAD:
                return self.load(scope, detail)
            case Action.STORE:
                self.store(scope, detail, operands[0] if operands else ())
            case Action.IMPORT:
                return [_imported(scope, detail, *operands[0], *operands[1])]
            case Action.ATTRIBUTE:
                return [found for holder in operands[0] for found in self.attribute(holder, detail)]
            case Action.SET_ATTRIBUTE:
                for holder in operands.pop():
                    self.write(holder, detail)
                self.escape_all(*operands)
            case Action.ITEM:
                return [found for holder in operands[0] for found in self.item(holder, operands[1])]
            case Action.SET_ITEM:
                for holder in operands[1]:
                    self.write(holder, WHOLE)
                self.escape_all(operands[0])
            case Action.CONTAINS:
                for holder in operands[1]:
                    self.contains(holder, operands[0])
            case Action.ITERATE:
                return [found for holder in operands[0] for found in self.items(holder)]
            case Action.TEST:
                for value in operands[0]:
                    self.measure(value)
            case Action.MATCH:
                for value in operands[0]:
                    self.reflect(value)
                return [UNKNOWN]
            case Action.FUNCTION:
                return [scope.inner.setdefault(id(detail), Scope(detail, scope.globals, parent=scope))]
            case Action.CALL:
                callees, *args = operands
                count = len(args) - len(detail)
                keywords = dict(zip(detail, args[count:]))
                return [found for callee in callees for found in self.call(callee, args[:count], keywords)]
            case Action.RETURN:
                self.grow(scope.result, operands[0])
                if scope.has_escaped:
                    self.escape_all(operands[0])
            case Action.USE:
                self.use(detail, operands)
                return [UNKNOWN]
        return [INERT]

    def load(self, scope: Scope, name: str) -> Values:
        scope = _owner(scope, name)
        if name in scope.variables:
            return self.read(scope.variables[name])
        if name in scope.cells:
            return self.guard(Attribute, scope.cells[name], "cell_contents", f"the variable {name}")
        if name not in scope.globals:
            if self.is_home(scope):  # A global may yet hide the builtin.
                self.guard(Item, scope.globals, name, f"the variable {name}")
            return [vars(builtins).get(name, UNKNOWN)]
        return self.guard(Item, scope.globals, name, f"the variable {name}")

    def store(self, scope: Scope, name: str, values: Values) -> None:
        scope = _owner(scope, name)
        if name in scope.variables:
            return self.grow(scope.variables[name], values)
        self.write(*((scope.cells[name], "cell_contents") if name in scope.cells else (scope.globals, name)))
        self.escape_all(values)

    def escape_all(self, *groups: Values) -> None:
        for values in groups:
            for value in values:
                self.escape(value)

    def guard(self, kind: type[Guard], holder: Any, key: Any, label: str) -> Values:
        """Note that a place is read, and give what it holds."""
        raise NotImplementedError

    def write(self, holder: Any, key: Any) -> None:
        raise NotImplementedError

    def attribute(self, holder: Any, name: str) -> Values:
        raise NotImplementedError

    def item(self, holder: Any, keys: Values) -> Values:
        raise NotImplementedError

    def contains(self, holder: Any, keys: Values) -> None:
        raise NotImplementedError

    def items(self, holder: Any) -> Values:
        raise NotImplementedError

    def use(self, instruction: str | None, operands: list[Values]) -> None:
        raise NotImplementedError

    def measure(self, value: Any) -> None:
        """Take the truth or the length of a value."""
        raise NotImplementedError

    def reflect(self, value: Any) -> None:
        """Read attributes whose names are not known."""
        raise NotImplementedError

    def call(self, callee: Any, args: Sequence[Values], keywords: Mapping[str, Values]) -> Values:
        raise NotImplementedError

    def escape(self, value: Any) -> None:
        """Hand a value to code that is not followed, which may read it, call it, or give it to any other function."""
        raise NotImplementedError


def _owner(scope: Scope, name: str) -> Scope:
    while scope.parent and name in scope.code.co_freevars:
        scope = scope.parent
    return scope


def _imported(scope: Scope, name: str, level: int, names: Any) -> Any:
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name("." * level + name, scope.globals.get("__package__"))
    return sys.modules.get(name if names else name.partition(".")[0], UNKNOWN)
