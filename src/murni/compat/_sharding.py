"""`jax.sharding` and JAX's questions about devices, for one device: every sharding holds the whole array."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import types
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import murni
from murni.core import tree

__all__ = ["AxisType", "Mesh", "NamedSharding", "PartitionSpec", "Sharding", "SingleDeviceSharding"]


class AxisType(enum.Enum):
    Auto = enum.auto()
    Explicit = enum.auto()
    Manual = enum.auto()


class PartitionSpec(tuple[Any, ...]):
    """For each axis of an array, the axes of the mesh that split it."""

    def __new__(cls, *partitions: Any) -> Self:
        return super().__new__(cls, partitions)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self))})"


class Mesh(contextlib.nullcontext[Any]):
    """Named axes over the one device, so each has size 1."""

    def __init__(
        self, devices: Any, axis_names: str | Sequence[str], axis_types: Sequence[AxisType] | None = None
    ) -> None:
        super().__init__(self)
        self.devices = np.asarray(devices, object)
        self.axis_names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        self.axis_types = tuple(axis_types or [AxisType.Auto] * len(self.axis_names))
        if self.devices.shape != (1,) * len(self.axis_names):
            raise ValueError(
                f"A mesh with the axes {self.axis_names} got devices of shape {self.devices.shape}. "
                "Murni has one device, so give each axis the size 1."
            )
        self.shape, self.size, self.empty = dict.fromkeys(self.axis_names, 1), 1, not self.axis_names
        self.are_all_axes_explicit = set(self.axis_types) == {AxisType.Explicit}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.axis_names, self.axis_types) == (other.axis_names, other.axis_types)

    def __hash__(self) -> int:
        return hash(self.axis_names)

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name!r}: 1' for name in self.axis_names)})"


class Sharding:
    """Where the parts of an array are."""

    is_fully_replicated = is_fully_addressable = True
    num_devices = 1

    @property
    def device_set(self) -> set[murni.Device]:
        return set(murni.devices())

    addressable_devices = device_set

    def shard_shape(self, global_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(global_shape)

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        return isinstance(other, Sharding)


@dataclasses.dataclass(frozen=True)
class SingleDeviceSharding(Sharding):
    device: murni.Device


@dataclasses.dataclass(frozen=True)
class NamedSharding(Sharding):
    mesh: Mesh
    spec: PartitionSpec

    def __post_init__(self) -> None:
        if stray := set(tree.leaves(tuple(self.spec))) - set(self.mesh.axis_names):
            raise ValueError(f"{self.spec} names {sorted(stray)}, but the mesh has the axes {self.mesh.axis_names}.")


NO_MESH = Mesh(murni.devices()[0], ())


def make_mesh(
    axis_shapes: Sequence[int], axis_names: Sequence[str], axis_types: Any = None, *, devices: Any = None
) -> Mesh:
    if math.prod(axis_shapes) != 1:
        raise ValueError(f"A mesh of shape {tuple(axis_shapes)} needs several devices, but Murni has one.")
    kinds = axis_types or [AxisType.Explicit] * len(axis_names)
    return Mesh(np.reshape(np.asarray(devices or murni.devices(), object), axis_shapes), axis_names, kinds)


def create_device_mesh(mesh_shape: Sequence[int], devices: Any = None, **_: Any) -> Any:
    """The further options choose among arrangements, and one device has only one."""
    return make_mesh(mesh_shape, [str(axis) for axis in range(len(mesh_shape))], devices=devices).devices


def check_placements(placements: Any, what: str) -> None:
    """Raise unless each leaf says where an array goes. All of them then mean the one device."""
    for leaf in tree.leaves(placements):
        if not isinstance(leaf, Sharding | PartitionSpec | murni.Device):
            raise TypeError(f"{what} must be a device, a sharding or None, not {leaf!r:.80}.")


def taking_out_sharding(value: Any, module: str) -> Any:
    """`value` itself, unless it is a function with the option `out_sharding`: that then accepts these shardings."""
    if not isinstance(value, types.FunctionType) or "out_sharding" not in (inspect.unwrap(value).__kwdefaults__ or ()):
        return value

    @functools.wraps(value)
    def placed(*args: Any, out_sharding: Any = None, **kwargs: Any) -> Any:
        if out_sharding is not None:
            check_placements(out_sharding, "out_sharding")
        return value(*args, **kwargs)

    placed.__module__ = module  # Where pickle looks for it.
    return placed


def set_mesh(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"set_mesh needs a Mesh, not {mesh!r:.80}.")
    return mesh


def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    check_placements(device, "device_put's device")
    return murni.device_put(x)


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    check_placements(shardings, "A sharding constraint")
    return murni.device_put(x)


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[murni.Device]:
    if process_index:
        raise ValueError(f"There is no process {process_index}: Murni runs in one, with the index 0.")
    return murni.devices(backend)


def device_count(backend: str | None = None) -> int:
    return len(murni.devices(backend))
