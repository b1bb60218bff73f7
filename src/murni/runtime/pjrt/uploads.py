"""The copies that devices keep of arrays in the host's memory, so that an argument crosses over only once."""

import weakref
from typing import Any

from murni.core.array import Concrete
from murni.core.devices import platform
from murni.core.mesh import Mesh

_copies: dict[int, tuple[weakref.ref[Concrete], Mesh, list[Any]]] = {}  # By the id of the array, while it lives.


def of(x: Concrete, mesh: Mesh) -> list[Any]:
    """A buffer with all of `x` on each of this process's devices in `mesh`."""
    data, key = x.buffer, id(x)
    if (known := _copies.get(key)) is None or (known[1] is not mesh and known[1] != mesh):
        buffers = [platform().put(data, device) for device in mesh.local_devices]
        known = _copies[key] = weakref.ref(x, lambda _, drop=_copies.pop: drop(key, None)), mesh, buffers  # type: ignore[misc]
    return known[2]


def forget(x: Concrete) -> None:
    _copies.pop(id(x), None)
