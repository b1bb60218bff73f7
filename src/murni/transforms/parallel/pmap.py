"""`pmap`: `vmap`, compiled, with the examples spread over the devices."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from murni.core import settings, tree
from murni.core.array import Array, Concrete
from murni.core.devices import Device, join_processes, platform
from murni.core.errors import InconclusiveDimensionOperation
from murni.core.mesh import AbstractMesh, Mesh
from murni.core.placed import Placed, from_local_data, shards_of
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.core.sizes import is_symbolic
from murni.core.source import at, user_source
from murni.core.types import canonical_axis
from murni.primitives.axes import ManualAxis
from murni.primitives.placement import constrain
from murni.primitives.shapes import move_axis
from murni.transforms.arguments import Function, Selection, as_tuple, like
from murni.transforms.batching.vmap import vmap
from murni.transforms.jit.jitted import jit


def pmap(
    fun: Function,
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Sequence[int] = (),
    devices: Sequence[Device] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Any:
    """`fun` applied along an axis of its arguments, one example on each device, or several if there are more.

    In a job of several processes, each passes and gets back the examples of its own devices.
    """
    static = Selection(fun, as_tuple(static_broadcasted_argnums))
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    join_processes()
    available = list(devices or platform().devices)
    if not all(isinstance(device, Device) for device in available):
        raise TypeError(f"pmap's devices must come from murni.devices(), unlike {devices!r:.80}.")
    processes = len({device.process_index for device in available})

    def along(change: Function, values: Any, axes: Any) -> Any:
        leaves, structure = tree.flatten(values)
        own = tree.broadcast_prefix(axes, values, lambda node: node is None)
        mappable = (isinstance(x, Array | np.ndarray) and x.ndim and axis is not None for x, axis in zip(leaves, own))
        return structure.unflatten(
            [change(x, canonical_axis(axis, x.ndim)) if flag else x for x, axis, flag in zip(leaves, own, mappable)]
        )

    def sharding(size: int, axis: int) -> NamedSharding:
        if is_symbolic(size):
            raise InconclusiveDimensionOperation(
                f"pmap gives each example a device, so their number cannot be the symbolic size {size}. Use shard_map "
                f"or vmap. Or fix it: with _ in shapes=, or with size=.{at(user_source())}"
            )
        mesh = Mesh(available if processes > 1 else available[: max(size, 1)], "pmap")
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "pmap"))

    def spread(x: Array, axis: int) -> Array:
        nested = any(own.mesh.axis_names == ("pmap",) for own in settings.current().manual)
        return x if len(available) == 1 or nested else constrain(x, sharding(x.shape[axis], axis))

    @functools.wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        revealed = static.call(fun)
        args, kwargs = along(spread, static.hide(args, kwargs), (in_axes, 0))
        inner = vmap(lambda *args, **kwargs: revealed(args, kwargs), in_axes, out_axes, axis_name, axis_size)
        manual = ManualAxis(None, AbstractMesh([1], "pmap"), False)
        with settings.using(manual=(*settings.current().manual, manual)):
            results = inner(*args, **kwargs)
        return along(spread, results, out_axes)

    compiled = jit(mapped, static_argnums=static_broadcasted_argnums, donate_argnums=donate_argnums)
    if processes == 1:
        return compiled

    def shared(x: Any, axis: int) -> Array:
        if not isinstance(x, Concrete | np.ndarray):
            raise TypeError("A pmap over several processes cannot be transformed. Use shard_map, or transform inside.")
        whole = (*x.shape[:axis], x.shape[axis] * processes, *x.shape[axis + 1 :])
        return from_local_data(sharding(whole[axis], axis), x, whole)

    def own_part(x: Placed, axis: int) -> Array:
        parts = [move_axis(shard.data, axis, 0) for shard in shards_of(x)]
        data = np.moveaxis(np.concatenate([part.buffer for part in parts]), 0, axis)
        return Concrete(data, x.type.with_shape(data.shape))

    @like(fun)
    def across_processes(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = along(shared, (args, kwargs), (in_axes, 0))
        return along(own_part, compiled(*args, **kwargs), out_axes)

    return across_processes
