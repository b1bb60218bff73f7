"""The usual layouts, in one line each."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from murni.core import settings, tree
from murni.core.array import Array, as_array, is_array_like, is_python_scalar
from murni.core.devices import platform
from murni.core.mesh import AbstractMesh, Mesh, make_mesh
from murni.core.placed import Placed
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.transforms.arguments import user_facing
from murni.transforms.jit.placement import place
from murni.transforms.shapes import ShapeDtypeStruct

_SMALLEST_SPLIT = 256  # Elements. A smaller parameter costs more to gather than to keep.


@functools.cache
def _all_devices() -> Mesh:
    return make_mesh([-1], ["data"])


def _laid_out(values: Any, mesh: AbstractMesh | None, spec: Callable[[Any, AbstractMesh], Any]) -> Any:
    grid = mesh or settings.current().mesh or _all_devices()

    def one(leaf: Any) -> Any:
        if isinstance(leaf, ShapeDtypeStruct):
            sharding = NamedSharding(grid, PartitionSpec(*spec(leaf, grid)))
            return ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
        if not is_array_like(leaf) or is_python_scalar(leaf):
            return leaf
        x: Array = as_array(leaf)
        return x if grid.size == 1 else place(x, NamedSharding(grid, PartitionSpec(*spec(x, grid))), "The mesh")

    return tree.tree_map(one, values)


@user_facing
def data_parallel(batch: Any, mesh: AbstractMesh | None = None, axis: str | None = None) -> Any:
    """The tree `batch`, with each array's first axis split over all devices, or over `axis` (the first) of `mesh`."""
    return _laid_out(batch, mesh, lambda x, grid: [axis or grid.axis_names[0]] if x.ndim else [])


@user_facing
def replicated(values: Any, mesh: AbstractMesh | None = None) -> Any:
    """The tree `values`, whole on every device."""
    return _laid_out(values, mesh, lambda x, grid: [])


@user_facing
def fully_sharded(parameters: Any, mesh: AbstractMesh | None = None, axis: str | None = None) -> Any:
    """The tree `parameters`, with each array's longest axis split over all devices, or over `axis` of `mesh`.

    An array that other axes of the mesh split already stays so. Optimiser state made from the result is split alike.
    """

    def spec(x: Any, grid: AbstractMesh) -> list[Any]:
        name, own = axis or grid.axis_names[0], x.sharding if isinstance(x, Placed | ShapeDtypeStruct) else None
        entries = [*(own.spec if own and own.mesh == grid else ()), *[None] * x.ndim][: x.ndim]
        # The first of three or more axes often counts the layers of a scan, which needs it whole.
        free = [dim for dim in range(x.ndim > 2 and x.shape[0] <= max(x.shape[1:]), x.ndim) if entries[dim] is None]
        if free and x.size >= _SMALLEST_SPLIT and name not in tree.leaves(entries):
            count = grid.shape.get(name, 1)
            entries[min(free, key=lambda dim: (-(-x.shape[dim] // count) / x.shape[dim], -x.shape[dim]))] = name
        return entries

    return _laid_out(parameters, mesh, spec)


def quiet_other_processes() -> None:
    """From now on, show only what the first process of a job prints. An error that ends the job is always shown."""
    if platform().process_index:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
