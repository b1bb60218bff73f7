"""Communication along a named axis of `vmap`, `shard_map` or `pmap`. A tuple of names acts as one axis."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, as_array, from_numpy, is_python_scalar
from murni.core.sizes import agree
from murni.core.skeleton import split
from murni.core.types import canonical_axis
from murni.lax._common import Ints, matched, require, sizes_of
from murni.primitives import axes
from murni.primitives.arithmetic import add, div, mul
from murni.primitives.effects import fail_where, require_at_most
from murni.primitives.elementwise import convert, ne, select
from murni.primitives.indexing import as_position, gather
from murni.primitives.overflow import checked_sum
from murni.primitives.reductions import reduce
from murni.primitives.shapes import iota, move_axis, reshape, zeros

Groups = Sequence[Ints] | None


def _names(axis_name: Any) -> Sequence[Hashable]:
    return axis_name if isinstance(axis_name, tuple | list) else (axis_name,)


def axis_size(axis_name: Any) -> int:
    """How many examples there are."""
    return math.prod(map(axes.axis_size, _names(axis_name)))


def axis_index(axis_name: Any) -> Array:
    """This example's position among them."""
    first, *rest = _names(axis_name)
    index = axes.axis_index(first)
    for name in rest:
        index = add(mul(index, axes.axis_size(name)), axes.axis_index(name))
    return index


class _Peers:
    """The examples that this one communicates with: all of them, or those of its own group."""

    def __init__(self, axis_name: Any, groups: Groups = None) -> None:
        self.name, self.groups, total = axis_name, groups, axis_size(axis_name)
        self.size = total if groups is None else len(groups[0])
        if groups is not None:
            require(
                {len(group) for group in groups} == {self.size} and sorted(np.ravel(groups)) == list(range(total)),
                f"axis_index_groups must cut the {total} examples into groups of one size, unlike {groups}.",
                ValueError,
            )

    def own(self, table: Any) -> Array:
        return gather(from_numpy(table, dtypes.int32), [axis_index(self.name)], [0])

    def position(self) -> Array:
        return axis_index(self.name) if self.groups is None else self.own(np.argsort(np.ravel(self.groups)) % self.size)

    def stacked(self, x: Array) -> Array:
        """The `x` of each peer, along a new first axis."""
        every = x
        for name in reversed(_names(self.name)):
            every = axes.all_gather(every, name)
        every = reshape(every, (axis_size(self.name), *x.shape))
        if self.groups is None:
            return every
        return gather(every, [self.own(np.array(self.groups)[np.argsort(np.ravel(self.groups)) // self.size])], [0])

    def total(self, x: Array) -> Array:
        return self._sum(convert(x, dtypes.int32)) if x.dtype == dtypes.bool_ else checked_sum(self._sum, x, self.size)

    def _sum(self, x: Array) -> Array:
        if self.groups is None:
            return functools.reduce(axes.all_sum, _names(self.name), x)
        return reduce(self.stacked(x), "sum", [0])

    def share(self, x: Array, axis: int, tiled: bool) -> Array:
        """This example's own part of `x` along `axis`. Only a `tiled` part keeps that axis."""
        require_at_most(1, self.size, ValueError, "There are no examples to share an axis between.")
        part, left = divmod(x.shape[axis], self.size)
        message = f"An axis of size {x.shape[axis]} must be {'a multiple of' if tiled else 'equal to'} {self.size}"
        require(
            agree(left, 0) and (tiled or part == 1), f"{message}, the number of examples that share it.", ValueError
        )
        x = reshape(x, (*x.shape[:axis], self.size, *[part] * tiled, *x.shape[axis + 1 :]))
        return self.varying(gather(x, [self.position()], [axis]))

    def varying(self, x: Array, only_if_checked: bool = False) -> Array:
        for name in _names(self.name):
            x = axes.varying(x, name, only_if_checked)
        return x


def _placed(stack: Array, axis: int, tiled: bool) -> Array:
    """The first axis of `stack` moved to `axis`, or if `tiled` merged into that axis of its slices."""
    axis = canonical_axis(axis, stack.ndim - tiled)
    x = move_axis(stack, 0, axis)
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])) if tiled else x


def _each(function: Callable[[Array], Array], x: Any) -> Any:
    arrays, skeleton = split(x)
    return skeleton.fill(map(function, arrays))


def psum(x: Any, axis_name: Any, *, axis_index_groups: Groups = None) -> Any:
    """The sum of the tree `x` over the examples. That of a Python number is one too."""
    peers = _Peers(axis_name, axis_index_groups)
    return tree.tree_map(lambda leaf: leaf * peers.size if is_python_scalar(leaf) else _each(peers.total, leaf), x)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: Groups = None) -> Any:
    """The mean of the tree `x` over the examples."""
    peers = _Peers(axis_name, axis_index_groups)
    return _each(lambda x: div(peers.total(convert(x, dtypes.to_inexact(x.dtype), x.type.weak)), peers.size), x)


def pmax(x: Any, axis_name: Any, *, axis_index_groups: Groups = None) -> Any:
    """The maximum of the tree `x` over the examples."""
    return _each(lambda x: reduce(_Peers(axis_name, axis_index_groups).stacked(x), "max", [0]), x)


def pmin(x: Any, axis_name: Any, *, axis_index_groups: Groups = None) -> Any:
    """The minimum of the tree `x` over the examples."""
    return _each(lambda x: reduce(_Peers(axis_name, axis_index_groups).stacked(x), "min", [0]), x)


def all_gather(
    x: Any, axis_name: Any, *, axis_index_groups: Groups = None, axis: int = 0, tiled: bool = False, to: str = "varying"
) -> Any:
    """Every example's `x`, stacked along a new `axis`, or if `tiled` joined along an existing one."""
    peers = _Peers(axis_name, axis_index_groups)
    gathered = _each(lambda x: _placed(peers.stacked(x), axis, tiled), x)
    return _each(lambda x: peers.varying(x, only_if_checked=True), gathered) if to == "varying" else gathered


def psum_scatter(
    x: Any, axis_name: Any, *, scatter_dimension: int = 0, axis_index_groups: Groups = None, tiled: bool = False
) -> Any:
    """This example's slice of `psum(x)` along `scatter_dimension`, or if `tiled` its run of slices."""
    peers = _Peers(axis_name, axis_index_groups)
    return _each(lambda x: peers.share(peers.total(x), canonical_axis(scatter_dimension, x.ndim), tiled), x)


def all_to_all(
    x: Any, axis_name: Any, split_axis: int, concat_axis: int, *, axis_index_groups: Groups = None, tiled: bool = False
) -> Any:
    """Each example deals out `x` along `split_axis`, and stacks (or if `tiled` joins) what it gets at `concat_axis`."""
    peers = _Peers(axis_name, axis_index_groups)

    def exchanged(x: Array) -> Array:
        return _placed(peers.share(peers.stacked(x), canonical_axis(split_axis, x.ndim) + 1, tiled), concat_axis, tiled)

    return _each(exchanged, x)


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Any,
    axis_index_groups: Groups = None,
) -> Array:
    """`output` with the runs of rows that the examples send to this one.

    Run i is `send_sizes[i]` rows of `operand` from `input_offsets[i]`, and lands at `output_offsets[i]` on arrival.
    Each example in turn receives an equal number of the runs, whose lengths it knows as `recv_sizes`.
    """
    peers, (x, result) = _Peers(axis_name, axis_index_groups), matched(operand, output)
    tables = [as_position(as_array(table)) for table in (input_offsets, output_offsets, send_sizes, recv_sizes)]
    require(
        x.ndim and x.shape[1:] == result.shape[1:] and all(table.shape == (tables[0].size,) for table in tables),
        f"ragged_all_to_all needs rows of one shape and four vectors of one length, not {x.type}, {result.type} and "
        f"{[table.type for table in tables]}.",
        ValueError,
    )
    starts, places, sizes = all_to_all(tables[:3], axis_name, 0, 0, axis_index_groups=axis_index_groups, tiled=True)
    fail_where(sizes != tables[3], ValueError, "A run of {} rows is sent, but recv_sizes says {}.", sizes, tables[3])
    outside = (sizes > 0) & ((starts < 0) | (starts + sizes > len(x)) | (places < 0) | (places + sizes > len(result)))
    message = f"{{}} rows from {{}} of {x.type} to {{}} of {result.type} do not fit. Make the arrays longer."
    fail_where(outside, IndexError, message, sizes, starts, places)
    if not (x.size and sizes.size):
        return result
    rows, runs = iota(places.dtype, (len(result),), 0), iota(places.dtype, sizes.shape, 0)
    covers = (places <= rows[:, None]) & (rows[:, None] < places + sizes)
    run = reduce(select(covers, runs, -1), "max", [1])
    source = [run // (len(runs) // peers.size), rows + gather(starts - places, [run], [0])]
    return select(reshape(run >= 0, (len(rows), *[1] * (x.ndim - 1))), gather(peers.stacked(x), source, [0, 1]), result)


def pswapaxes(x: Any, axis_name: Any, axis: int, *, axis_index_groups: Groups = None) -> Any:
    """`x` with `axis` and the named axis exchanged."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Any, perm: Sequence[Ints]) -> Any:
    """Send `x` along each (source, destination) pair. An example that gets nothing gets zeros."""
    peers, pairs = _Peers(axis_name), [sizes_of(pair) for pair in perm]
    require(
        all(len(set(ends)) == len(ends) and set(ends) <= set(range(peers.size)) for ends in zip(*pairs)),
        f"No source or destination may repeat in {pairs}, and all must be below {peers.size}.",
        ValueError,
    )
    sources = {destination: source for source, destination in pairs}
    # Completed to a permutation, this is one exchange between pairs of devices.
    idle = iter(sorted(set(range(peers.size)) - set(sources.values())))
    source = peers.own([sources[place] if place in sources else next(idle) for place in range(peers.size)])
    receives = ne(peers.own([place in sources for place in range(peers.size)]), 0)
    return _each(lambda x: select(receives, peers.varying(gather(peers.stacked(x), [source], [0])), zeros(x.type)), x)


def pshuffle(x: Any, axis_name: Any, perm: Ints) -> Any:
    """Example i gets the `x` of example `perm[i]`."""
    require(len(perm) == axis_size(axis_name), f"{perm} needs one source for each example.", ValueError)
    return ppermute(x, axis_name, [(source, destination) for destination, source in enumerate(perm)])


def pbroadcast(x: Any, axis_name: Any, source: int) -> Any:
    """The `x` of example `source`."""
    peers = _Peers(axis_name)
    require(0 <= source < peers.size, f"The source must be below {peers.size}, not {source}.", ValueError)
    return _each(lambda x: gather(peers.stacked(x), [source], [0]), x)


def pcast(x: Any, axis_name: Any, *, to: str) -> Any:
    """`x`, as a value that each device has for itself. Inside `shard_map`, its gradient is then not summed."""
    require(to == "varying", f'Values can only be cast to "varying", not {to!r}.', NotImplementedError)
    return _each(_Peers(axis_name).varying, x)
