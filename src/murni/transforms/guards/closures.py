"""The traced values that a function closes over."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from murni.core import tree
from murni.core.primitive import context
from murni.core.tracing import EAGER, Trace, Tracer
from murni.transforms.guards.ownership import is_followed, own_dict


def in_progress() -> list[Trace]:
    """The transformations that an operation would pass through now, innermost first."""
    traces = [context.trace]
    while traces[-1] is not EAGER:
        traces.append(traces[-1].parent)
    return traces


def _wrapped(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        yield value.__func__
    elif not isinstance(value, type):
        yield (own_dict(value) or {}).get("__wrapped__")


def traced_captures(*functions: Any) -> list[Tracer]:
    """The tracers of the transformations in progress that are in the closure variables of `functions`."""
    traces, found, seen, pending = in_progress(), {}, set(), list(functions)
    while pending:
        if not callable(value := pending.pop()) or id(value) in seen:
            continue
        seen.add(id(value))
        pending += _wrapped(value)
        for cell in value.__closure__ or () if isinstance(value, types.FunctionType) and is_followed(value) else ():
            with contextlib.suppress(ValueError, RecursionError):  # An empty cell, or a container that is no tree.
                pending.append(cell.cell_contents)
                leaves = tree.leaves(cell.cell_contents)
                found.update({id(x): x for x in leaves if isinstance(x, Tracer) and x.owner in traces})
    return list(found.values())
