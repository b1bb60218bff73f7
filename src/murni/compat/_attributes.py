"""The attributes that JAX's arrays, tracers and variables have beyond Murni's. They exist only under the alias."""

from typing import Any

from murni.compat._core import get_aval
from murni.core.array import Array
from murni.core.graph import Var
from murni.core.primitive import Primitive
from murni.core.tracing import Trace, Tracer

_AVAL = property(lambda self: get_aval(self.type))
_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Array: {"aval": _AVAL, "clone": lambda self: self.copy()},
    Tracer: {"_trace": property(lambda self: self.owner)},
    Trace: {"main": property(lambda self: self)},
    Var: {"aval": _AVAL},
    Primitive: {"multiple_results": property(lambda self: self.multiple)},
}


def add_attributes() -> None:
    for cls, attributes in _ATTRIBUTES.items():
        for name, value in attributes.items():
            if not hasattr(cls, name):
                setattr(cls, name, value)
