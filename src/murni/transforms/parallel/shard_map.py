"""`shard_map`: a function of one device's block, with collectives written by hand.

It is `vmap` over the blocks, with the batch split over the mesh. So it combines with every other transformation,
and the partitioner turns each collective into the one exchange that it names.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from murni.core import settings, tree
from murni.core.array import Array
from murni.core.mesh import AbstractMesh
from murni.core.placed import Placed
from murni.core.sharding import NamedSharding, PartitionSpec, axis_names
from murni.core.sizes import agree
from murni.core.skeleton import FlatFunction, Skeleton, split, split_leaves
from murni.core.source import at, user_source
from murni.core.tracing import Tracer
from murni.primitives.axes import ManualAxis
from murni.primitives.base import Batched
from murni.primitives.placement import constrain, constrain_p
from murni.primitives.shapes import inverse, reshape, transpose
from murni.primitives.slicing import slice_axis
from murni.transforms.arguments import Function, argument_paths, like
from murni.transforms.batching.interpreter import raised, run_batched
from murni.transforms.jit.jitted import library_jit

_INFERRED: Any = object()
Spec = list[tuple[str, ...]]  # For each axis of an array, the manual axes that split it.


def _specs(given: Any, skeleton: Skeleton, what: str) -> list[PartitionSpec]:
    try:
        shape = skeleton.structure.unflatten([0] * skeleton.structure.num_leaves)
        specs = skeleton.at_arrays(tree.broadcast_prefix(given, shape, lambda node: node is None))
    except ValueError as error:
        raise ValueError(f"shard_map: {what} must be a prefix of the tree that it describes. {error}") from None
    if not all(isinstance(spec, PartitionSpec | None) for spec in specs):
        raise TypeError(f"shard_map: {what} must hold PartitionSpecs, not {given!r:.200}.{at(user_source())}")
    return [spec or PartitionSpec() for spec in specs]


class _Blocks:
    """Goes between a whole array and a stack of its blocks, with a leading axis for each mesh axis that splits it."""

    def __init__(self, mesh: AbstractMesh, manual: Sequence[str], spec: PartitionSpec, ndim: int) -> None:
        self.mesh, self.sharding, self.open = mesh, NamedSharding(mesh, spec), len(manual) < len(mesh.axis_names)
        self.sharding.layout(ndim)
        self.spec: Spec = [axis_names(entry) for entry in (*spec, *[None] * ndim)[:ndim]]
        labels = [label for dim, names in enumerate(self.spec) for label in (*names, dim)]
        if stray := [label for label in labels if isinstance(label, str) and label not in manual]:
            raise ValueError(f"shard_map: {spec} names {stray}, which axis_names leaves out.{at(user_source())}")
        self.names = [name for name in manual if name in labels]
        self.order = [labels.index(label) for label in (*self.names, *range(ndim))]

    def _pinned(self, stack: Array) -> Array:
        leading = NamedSharding(self.mesh, PartitionSpec(*self.names)).layout(len(self.names))
        rest = [None if self.open else ()] * len(self.spec)
        return constrain_p.bind(stack, mesh=self.mesh, layout=(*leading, *rest), asked=None)

    def stacked(self, x: Array, path: Any) -> Array:
        shape = []
        for size, names in zip(x.shape, self.spec):
            counts = [self.mesh.shape[name] for name in names]
            count = int(np.prod(counts))
            if not agree(size, size // count * count):
                raise ValueError(
                    f"shard_map: {path()} is {x.type}, and {self.sharding.spec} cuts its axis of size {size} into "
                    f"{count} blocks. Pad it to a multiple, or leave the splitting to jit.{at(user_source())}"
                )
            shape += [*counts, size // count]
        return self._pinned(transpose(reshape(x, shape), self.order))

    def joined(self, stack: Array) -> Array:
        blocks = stack.shape[len(self.names) :]
        shape = [size * int(np.prod([self.mesh.shape[name] for name in own])) for size, own in zip(blocks, self.spec)]
        whole = reshape(transpose(self._pinned(stack), inverse(self.order)), shape)
        return whole if self.open else constrain(whole, self.sharding)


def shard_map(
    f: Function | None = None,
    /,
    mesh: AbstractMesh | None = None,
    in_specs: Any = _INFERRED,
    out_specs: Any = None,
    *,
    axis_names: Collection[str] = (),
    check_vma: bool = True,
    check_rep: bool = True,
) -> Any:
    """`f` applied to each device's block of the arguments, with `lax.psum` and its kin for communication.

    `in_specs` and `out_specs` say how blocks make up the arguments and results; by default, sharded arguments keep
    their blocks. With `axis_names`, the mesh's other axes are left to the compiler. A result whose spec leaves an axis
    out must not vary along it, and inside `f` the gradient of a value that does not vary is summed over the devices.
    `check_vma=False` (or `check_rep=False`) turns both off.
    """
    if f is None:
        options: dict[str, Any] = {"axis_names": axis_names, "check_vma": check_vma, "check_rep": check_rep}
        return lambda function: shard_map(function, mesh, in_specs, out_specs, **options)
    in_specs, checked = tuple(in_specs) if isinstance(in_specs, list) else in_specs, check_vma and check_rep

    def mapped(grid: AbstractMesh | None, given: Sequence[PartitionSpec], *args: Any) -> Any:
        if not isinstance(grid, AbstractMesh) or not set(axis_names) <= set(grid.axis_names):
            raise ValueError(f"shard_map needs a mesh with the axes {[*axis_names]}, not {grid}.{at(user_source())}")
        manual = [name for name in grid.axis_names if name in axis_names or not axis_names]
        arrays, arguments = split(args)
        flat = FlatFunction(f, arguments)
        outputs: list[_Blocks] = []
        inputs = [_Blocks(grid, manual, s, x.ndim) for x, s in zip(arrays, given)]

        def over(names: Sequence[str], *values: Array) -> list[Array]:
            if not names:
                results = flat(*values)
                specs = _specs(out_specs, flat.out, "out_specs")
                outputs.extend(_Blocks(grid, manual, spec, y.ndim) for y, spec in zip(results, specs))
                return results
            flags = Batched([names[0] in own.names for own in inputs], grid.shape[names[0]], names[0])
            results, varying = run_batched(functools.partial(over, names[1:]), values, flags)
            results = raised(results, varying, [names[0] in own.names for own in outputs])
            for position, (y, own) in enumerate(zip(results, outputs)):
                if varying[position] and names[0] not in own.names:
                    if checked and grid.shape[names[0]] > 1:
                        raise ValueError(
                            f"shard_map: {flat.out.paths('the result')[position]} may differ along {names[0]!r}, but "
                            f"its spec {own.sharding.spec} says that it does not. Name that axis in out_specs, combine "
                            f"it with lax.psum or lax.pmean, or pass check_vma=False.{at(user_source())}"
                        )
                    results[position] = reshape(slice_axis(y, 0, 0, 1), y.shape[1:])
            return results

        stacks = [
            own.stacked(x, lambda n=n: argument_paths(f, split((args, {}))[1])[n])
            for n, (x, own) in enumerate(zip(arrays, inputs))
        ]
        axes = (*settings.current().manual, *(ManualAxis(name, grid, checked) for name in manual))
        with settings.using(mesh=grid, manual=axes):
            results = over(manual, *stacks)
        return flat.out.fill(own.joined(y) for y, own in zip(results, outputs))

    compiled = library_jit(mapped, static_argnums=(0, 1))

    @like(f)
    def call(*args: Any) -> Any:
        leaves, arguments = split_leaves(args)
        if in_specs is not _INFERRED:
            return compiled(mesh or settings.current().mesh, (*_specs(in_specs, arguments, "in_specs"),), *args)
        if any(isinstance(x, Tracer) for x in leaves):
            raise TypeError(f"shard_map needs in_specs here, as a traced value has no sharding yet.{at(user_source())}")
        specs = tuple(x.sharding.spec if isinstance(x, Placed) else PartitionSpec() for x in leaves)
        return compiled(mesh or settings.current().mesh, specs, *args)

    return call
