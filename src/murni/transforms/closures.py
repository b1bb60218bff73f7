"""The globals and closure variables that a function reads, so that `jit` notices when one is rebound."""

import contextlib
import dis
import functools
import os
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from murni.core import source, tree
from murni.core.primitive import context
from murni.core.static import Static, static_key
from murni.core.tracing import EAGER, Trace, Tracer

_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), source.PACKAGE)
MISSING = object()


class Binding(NamedTuple):
    """A variable and what it held: `holder` is a module's globals or a closure's cell."""

    holder: Any
    name: str
    value: Any

    def current(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, MISSING)
        try:
            return self.holder.cell_contents
        except ValueError:
            return MISSING

    def holds(self) -> bool:
        now = self.current()
        return now is self.value or (type(now) in (int, float, str) and _same_constant(now, self.value))


def _same_constant(first: Any, second: Any) -> bool:
    return type(first) is type(second) and static_key(first) == static_key(second)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` and the functions inside it read, and the outer variables that they assign."""
    read, written = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            read.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            read, written = read | _names(constant)[0], written | _names(constant)[1]
    return frozenset(read), frozenset(written)


def _wrapped(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        yield value.__func__
    elif not isinstance(value, type):
        yield getattr(value, "__dict__", {}).get("__wrapped__")
        if isinstance(method := vars(type(value)).get("__call__"), types.FunctionType):
            yield method


def callables_in(structure: tree.TreeDef, statics: list[Any]) -> list[Any]:
    """The code that comes with arguments: their static leaves, and the methods of their nodes, such as modules."""
    classes: set[type] = set()
    pending = [structure]
    while pending:
        node = pending.pop()
        classes.update(node.cls.__mro__ if node.cls else ())
        pending += node.subtrees
    methods = [x for cls in classes for name, x in vars(cls).items() if name not in ("__init__", "__post_init__")]
    functions = [x for x in methods if isinstance(x, types.FunctionType)]
    return functions + [x.value if isinstance(x, Static) else x for x in statics]


def bindings(*functions: Any) -> list[Binding]:
    """What `functions` read, and what the user's functions that they name read, to any depth.

    Variables that those functions assign themselves, such as a trace counter, are left out. Attributes and the
    contents of containers are not followed.
    """
    found: dict[tuple[int, str], Binding] = {}
    assigned, seen, pending = set(), set(), list(functions)
    while pending:
        value = pending.pop()
        if not callable(value) or id(value) in seen:
            continue
        seen.add(id(value))
        pending += _wrapped(value)
        if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES):
            read, written = _names(value.__code__)
            places: list[tuple[Any, str]] = [(value.__globals__, name) for name in sorted(read)]
            for holder, name in places + list(zip(value.__closure__ or (), value.__code__.co_freevars)):
                held = Binding(holder, name, None).current()
                if name in written:
                    assigned.add((id(holder), name))
                elif held is not MISSING:
                    found[id(holder), name] = Binding(holder, name, held)
                    pending.append(held)
    return [binding for place, binding in found.items() if place not in assigned]


def in_progress() -> list[Trace]:
    """The transformations that an operation would pass through now, innermost first."""
    traces = [context.trace]
    while traces[-1] is not EAGER:
        traces.append(traces[-1].parent)
    return traces


def traced_captures(*functions: Any) -> list[Tracer]:
    """The tracers of the transformations in progress that are in the closure variables of `functions`."""
    traces, found = in_progress(), {}
    for binding in (binding for function in functions for binding in bindings(function)):
        if not isinstance(binding.holder, dict):
            with contextlib.suppress(ValueError, RecursionError):  # Not every container is a valid tree.
                leaves = tree.leaves(binding.value)
                found.update({id(x): x for x in leaves if isinstance(x, Tracer) and x.owner in traces})
    return list(found.values())
