"""`vmap`: a function of one example, applied to many."""

from collections.abc import Hashable, Sequence
from typing import Any

from murni.core import tree
from murni.core.array import Array
from murni.core.digits import as_argument
from murni.core.skeleton import FlatFunction, Skeleton, split_leaves
from murni.core.source import at, user_source
from murni.primitives.base import Batched
from murni.primitives.shapes import move_axis
from murni.transforms.arguments import Function, argument_paths, like
from murni.transforms.batching.interpreter import raised, run_batched


def _axes(spec: Any, skeleton: Skeleton, what: str) -> list[int | None]:
    """One axis for each array of `skeleton`, from a prefix of its tree."""
    count = skeleton.structure.num_leaves
    if spec is None or type(spec) is int:
        return skeleton.at_arrays([spec] * count)
    try:
        axes = tree.broadcast_prefix(spec, skeleton.structure.unflatten([0] * count), lambda node: node is None)
    except ValueError as error:
        raise ValueError(f"vmap: {what} must be a prefix of the tree that it describes. {error}") from None
    axes = skeleton.at_arrays(axes)
    if not all(axis is None or (hasattr(axis, "__index__") and not isinstance(axis, bool)) for axis in axes):
        raise TypeError(f"vmap: {what} must hold integers and None, not {spec!r:.200}.")
    return [None if axis is None else int(axis) for axis in axes]


def _has_limited_node(structure: tree.TreeDef) -> bool:
    return hasattr(structure.cls, "_mappable_axes") or any(map(_has_limited_node, structure.subtrees))


def _check_nodes(skeleton: Skeleton, arrays: Sequence[Any], axes: Sequence[int | None]) -> None:
    """A node such as a sparse array says in `_mappable_axes` how many leading axes its leaves share."""
    if not any(axes) or not _has_limited_node(skeleton.structure):
        return

    def is_limited(node: Any) -> bool:
        return hasattr(type(node), "_mappable_axes")

    nodes, chosen = (tree.leaves(skeleton.fill(x), is_limited) for x in (arrays, [axis or 0 for axis in axes]))
    for node, own in zip(nodes, chosen):
        if is_limited(node) and not all(0 <= axis < node._mappable_axes() for axis in tree.leaves(own)):
            raise ValueError(
                f"vmap can only map a batch axis of a {type(node).__name__}, counted from the front, and not axis "
                f"{tree.leaves(own)[0]}. Transpose it, or give it a larger n_batch.{at(user_source())}"
            )


def _batch_size(arrays: Sequence[Array], axes: Sequence[int | None], size: int | None, paths: Any) -> int:
    sizes = {} if size is None else {size: -1}
    for position, (array, axis) in enumerate(zip(arrays, axes)):
        if axis is not None and not -array.ndim <= axis < array.ndim:
            raise ValueError(
                f"vmap was asked to map axis {axis} of {paths()[position]}, which is {array.type}. "
                f"Set its in_axes to None to share it between examples.{at(user_source())}"
            )
        if axis is not None:
            sizes.setdefault(array.shape[axis], position)
    if not sizes:
        raise ValueError("vmap has nothing to map. Give at least one argument an axis in in_axes, or set axis_size.")
    if len(sizes) > 1:
        found = ", ".join(f"{n} for {'axis_size' if i < 0 else paths()[i]}" for n, i in sizes.items())
        raise ValueError(
            f"vmap got inconsistent sizes for the mapped axes: {found}. "
            f"Make them equal, or set in_axes to None for shared arguments.{at(user_source())}"
        )
    return next(iter(sizes))


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
) -> Function:
    """`fun` applied along axis `in_axes` of each argument, with the results stacked along `out_axes`.

    Either may be a prefix of the tree that it describes, with None for what all examples share. Keyword arguments
    are mapped along their first axis. `axis_name` lets collectives such as `lax.psum` refer to the batch.
    `spmd_axis_name` needs no action: a constraint inside `fun` leaves the batch split as it is.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @like(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, arguments = split_leaves((args, kwargs))
        axes = _axes(0 if in_axes == 0 and type(in_axes) is int else (in_axes, 0), arguments, "in_axes")
        # What is not mapped arrives as it was given, so a Python number can still be a size, a flag or a key.
        arrays = [leaf if axis is None else as_argument(leaf) for leaf, axis in zip(leaves, axes)]
        _check_nodes(arguments, arrays, axes)
        size = _batch_size(arrays, axes, axis_size, lambda: argument_paths(fun, arguments))
        arrays = [x if axis is None else move_axis(x, axis % x.ndim, 0) for x, axis in zip(arrays, axes)]
        flat = FlatFunction(lambda args, kwargs: fun(*args, **kwargs), arguments)
        results, batched = run_batched(flat, arrays, Batched([axis is not None for axis in axes], size, axis_name))
        axes = _axes(out_axes, flat.out, "out_axes")
        results = raised(results, batched, [axis is not None for axis in axes])
        _check_nodes(flat.out, results, axes)
        for position, (result, axis) in enumerate(zip(results, axes)):
            if batched[position] if axis is None else not -result.ndim <= axis < result.ndim:
                raise ValueError(
                    f"vmap: out_axes is {axis} for {flat.out.paths('the result')[position]}, which differs between "
                    f"examples and stacks to {result.type}. Choose one of its axes.{at(user_source())}"
                )
        return flat.out.fill(x if axis is None else move_axis(x, 0, axis % x.ndim) for x, axis in zip(results, axes))

    return mapped
