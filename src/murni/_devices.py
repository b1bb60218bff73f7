"""Where arrays live, and moving trees of them between there and NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, Concrete, as_array, define_methods
from murni.core.devices import platform
from murni.core.placed import Placed, Shard, assemble, from_local_data, runnable, sharding_of_array, shards_of
from murni.core.sharding import Sharding, as_sharding
from murni.core.source import at, user_source
from murni.transforms.arguments import user_facing
from murni.transforms.jit.placement import place, place_tree


@user_facing
def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """The tree `x` as Arrays, on a device or in a sharding, or in a tree of those. The keywords only permit savings.

    In a job of several processes, all must pass the same data, and each keeps its own part.
    """
    if device is None and not platform().on_host:
        return tree.tree_map(_on_accelerator, x)
    return place_tree(x, device, "device_put's device")


def _on_accelerator(leaf: Any) -> Any:
    stays = isinstance(leaf, Array) and type(leaf) is not Concrete
    return place_tree(leaf, None if stays else platform().local_devices[0], "device_put's device")


def device_get(x: Any) -> Any:
    """The tree `x` with its Arrays as read-only NumPy arrays. Random keys stay as they are."""
    return tree.tree_map(lambda a: np.asarray(a) if isinstance(a, Array) and a.dtype != dtypes.key else a, x)


def block_until_ready(x: Any) -> Any:
    """Give the tree `x` once all its arrays are computed. On the CPU a call returns only when they are."""
    if platform().on_host:
        return x
    if buffers := [buffer for leaf in tree.leaves(x) if type(leaf) is Placed for buffer in leaf.shards]:
        platform().wait(buffers)
    return x


@user_facing
def make_array_from_callback(
    shape: Sequence[int], sharding: Sharding, data_callback: Callable[[tuple[slice, ...]], Any], dtype: Any = None
) -> Array:
    """An array whose part at each index is `data_callback(index)`. A process asks only for its own parts."""
    part = data_callback if dtype is None else lambda index: as_array(data_callback(index)).astype(dtype)
    return assemble(shape, as_sharding(sharding, "The sharding"), part)


@user_facing
def make_array_from_process_local_data(sharding: Any, local_data: Any, global_shape: Any = None) -> Any:
    """An array, or a tree of them, of which each process passes only what its own devices hold.

    Without `global_shape`, the processes must have equal shares.
    """
    leaves, structure = tree.flatten(local_data)
    shardings = [as_sharding(own, "The sharding") for own in tree.broadcast_prefix(sharding, local_data)]
    shapes = [None] * len(leaves) if global_shape is None else structure.flatten_up_to(global_shape)
    return structure.unflatten(map(from_local_data, shardings, leaves, shapes))


@user_facing
def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Sharding, arrays: Sequence[Any], *, dtype: Any = None
) -> Array:
    """An array from the part of each of this process's devices: by its device, or else in the mesh's order."""
    devices, indices = runnable(sharding.mesh).local_devices, sharding.devices_indices_map(shape)
    if len(arrays) != len(devices):
        raise ValueError(f"{sharding} needs {len(devices)} arrays here, but got {len(arrays)}.{at(user_source())}")
    if dtype is not None and (others := {as_array(x).dtype for x in arrays} - {dtypes.explicit(dtype)}):
        raise ValueError(f"The dtype is {np.dtype(dtype)}, but an array is {others.pop()}. Convert it with .astype.")
    homes = [sharding_of_array(as_array(x)).mesh.device_list[0] for x in arrays]
    parts = {repr(indices[device]): x for device, x in zip(homes if set(homes) == set(devices) else devices, arrays)}
    return assemble(shape, sharding, lambda index: parts[repr(index)])


def _shards(x: Array) -> list[Shard]:
    if not isinstance(x, Concrete):
        raise AttributeError(f"A traced value has no shards. Look at them outside.{at(user_source())}")
    return [shard._replace(data=place(shard.data, shard.device, "A shard's device")) for shard in shards_of(x)]


def _device(x: Array) -> Any:
    sharding = sharding_of_array(x)
    return sharding.mesh.device_list[0] if sharding.num_devices == 1 else sharding


define_methods(
    {
        "sharding": property(sharding_of_array, doc="Where the parts of the array are."),
        "device": property(_device, doc="The device that holds the array, or its sharding if several do."),
        "devices": lambda self: self.sharding.device_set,
        "addressable_shards": property(_shards, doc="The parts that this process holds."),
        "addressable_data": lambda self, index: _shards(self)[index].data,
        "is_fully_addressable": property(lambda self: self.sharding.is_fully_addressable),
        "is_fully_replicated": property(lambda self: self.sharding.is_fully_replicated),
        "committed": property(lambda self: type(self) is Placed),
    }
)
