"""The attributes that JAX's arrays, tracers and variables have beyond Murni's. They exist only under the alias."""

from typing import Any, NamedTuple

import murni
from murni.compat._core import get_aval
from murni.compat._sharding import SingleDeviceSharding
from murni.core.array import Array
from murni.core.graph import Var
from murni.core.primitive import Primitive
from murni.core.tracing import Trace, Tracer


class _Shard(NamedTuple):
    data: Array
    index: tuple[slice, ...]  # type: ignore[assignment]
    device: murni.Device = murni.devices()[0]
    replica_id: int = 0


_AVAL = property(lambda self: get_aval(self.type))
_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Array: {
        "aval": _AVAL,
        "sharding": SingleDeviceSharding(murni.devices()[0]),
        "addressable_shards": property(lambda self: [_Shard(self, (slice(None),) * self.ndim)]),
        "addressable_data": lambda self, index: self.addressable_shards[index].data,
        "clone": lambda self: self.copy(),
        "committed": False,
        "is_fully_addressable": True,
        "is_fully_replicated": True,
    },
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
