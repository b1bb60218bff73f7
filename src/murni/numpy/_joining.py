"""Joining, splitting and repeating arrays."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import agree, as_size, is_symbolic
from murni.core.tracing import Tracer, concrete_value
from murni.core.types import canonical_axis
from murni.numpy._arguments import as_integers, known, refuse_out, unwrapped
from murni.numpy._arithmetic import remainder
from murni.numpy._conversion import asarray
from murni.numpy._promotion import cast, kind, promote
from murni.numpy._shapes import along, atleast_1d, atleast_2d, atleast_3d, expand_dims, ravel, transpose
from murni.numpy._spans import span_of
from murni.primitives import arithmetic as ar
from murni.primitives import shapes, slicing
from murni.primitives.effects import require_at_most
from murni.primitives.elementwise import convert
from murni.primitives.indexing import as_position, dynamic_slice, gather_existing, scatter
from murni.primitives.reductions import cumulative
from murni.transforms.jit.fast_eager import fast_eager
from murni.transforms.jit.placement import places_result

_NO_ARRAYS = "Need at least one array to join, but the sequence is empty."


def _pieces(arrays: Any, dtype: Any) -> list[Array]:
    """The items of a sequence, in one dtype."""
    items = list(arrays)
    if not items:
        raise ValueError(_NO_ARRAYS)
    return promote(*items) if dtype is None else [cast(x, dtypes.explicit(dtype)) for x in items]


def _merge_axes(x: Array, axis: int) -> Array:
    """`x` with `axis` and the next as one."""
    return shapes.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def concatenate(arrays: Any, axis: int | None = 0, dtype: Any = None) -> Array:
    """Arrays joined along an axis that they have, or flattened and joined if `axis` is None."""
    if isinstance(arrays, Array | np.ndarray) and arrays.ndim > 1 and axis is not None:
        require_at_most(1, arrays.shape[0], ValueError, _NO_ARRAYS)
        whole, axis = asarray(arrays, dtype), canonical_axis(axis, arrays.ndim - 1)
        return _merge_axes(shapes.move_axis(whole, 0, axis), axis)
    pieces = _pieces(arrays, dtype)
    if axis is None:
        return slicing.concatenate([ravel(x) for x in pieces], 0)
    if not pieces[0].ndim:
        raise ValueError("Zero-dimensional arrays cannot be concatenated. Use stack instead.")
    return slicing.concatenate(pieces, canonical_axis(axis, pieces[0].ndim))


def concat(arrays: Any, /, *, axis: int | None = 0) -> Array:
    """The array API's name for `concatenate`."""
    return concatenate(arrays, axis)


def stack(arrays: Any, axis: int = 0, out: None = None, dtype: Any = None) -> Array:
    """Arrays of one shape, joined along a new axis."""
    refuse_out("stack", out)
    if isinstance(arrays, Array | np.ndarray) and arrays.ndim:
        require_at_most(1, arrays.shape[0], ValueError, _NO_ARRAYS)
        return shapes.move_axis(asarray(arrays, dtype), 0, canonical_axis(axis, arrays.ndim))
    pieces = _pieces(arrays, dtype)
    if len(found := {x.shape for x in pieces}) > 1:
        raise ValueError(
            f"All input arrays must have the same shape to be stacked, but they have {sorted(found, key=str)}."
        )
    shape, axis = pieces[0].shape, canonical_axis(axis, pieces[0].ndim + 1)
    return slicing.concatenate([shapes.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in pieces], axis)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, without that axis."""
    x, axis = along(x, operator.index(axis))
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return tuple(shapes.reshape(slicing.slice_axis(x, axis, i, i + 1), shape) for i in range(x.shape[axis]))


def vstack(tup: Any, dtype: Any = None) -> Array:
    """Arrays joined along their first axis, with vectors as rows."""
    return concatenate([atleast_2d(x) for x in _pieces(tup, dtype)], 0)


def hstack(tup: Any, dtype: Any = None) -> Array:
    """Arrays joined along their second axis, or vectors end to end."""
    pieces = [atleast_1d(x) for x in _pieces(tup, dtype)]
    return concatenate(pieces, int(pieces[0].ndim > 1))


def dstack(tup: Any, dtype: Any = None) -> Array:
    """Arrays joined along their third axis."""
    return concatenate([atleast_3d(x) for x in _pieces(tup, dtype)], 2)


def column_stack(tup: Any) -> Array:
    """Arrays joined along their second axis, with vectors as columns."""
    return concatenate([transpose(atleast_2d(x)) if x.ndim < 2 else x for x in _pieces(tup, None)], 1)


def _block(nested: Any) -> tuple[Array, int]:
    """The assembled array, and how deep its lists were."""
    if isinstance(nested, tuple):
        raise ValueError("block arranges arrays in lists, not tuples. Use square brackets.")
    if not isinstance(nested, list):
        return as_array(nested), 0
    if not nested:
        raise ValueError("block cannot take an empty list. Leave it out.")
    parts, depths = zip(*map(_block, nested))
    if len(set(depths)) > 1:
        raise ValueError(f"The lists given to block must be nested equally deep, not {depths}.")
    rank = max(depths[0] + 1, *(x.ndim for x in parts))
    return concatenate([expand_dims(x, range(rank - x.ndim)) for x in parts], -depths[0] - 1), depths[0] + 1


def block(arrays: Any) -> Array:
    """An array assembled from nested lists of blocks. The innermost lists join along the last axis."""
    return _block(arrays)[0]


def _split(ary: Any, where: Any, axis: int, evenly: bool) -> list[Array]:
    ary, axis = along(ary, operator.index(axis))
    size, where = ary.shape[axis], known(where)
    if isinstance(where, list | tuple | range) or np.ndim(where):
        cuts = [0, *as_integers(where), size]
    elif (count := operator.index(where)) <= 0 or (evenly and not agree(size % count, 0)):
        raise ValueError(
            f"array split does not result in an equal division: {size} elements into {count} sections. "
            "Give a positive count, and use array_split to allow unequal sections."
        )
    else:
        cuts = [0, *itertools.accumulate((size + (not evenly) * (count - 1 - i)) // count for i in range(count))]
        return [slicing.slice_axis(ary, axis, start, stop) for start, stop in itertools.pairwise(cuts)]
    spans = [span_of(slice(start, stop), size) for start, stop in itertools.pairwise(cuts)]
    return [
        ary[(slice(None),) * axis + (slice(*ends),)]
        if isinstance(span.start, Array)
        else slicing.slice_axis(ary, axis, span.start, span.start + span.size)
        for span, ends in zip(spans, itertools.pairwise(cuts))
    ]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """`ary` cut into a number of equal sections, or at the given positions."""
    return _split(ary, indices_or_sections, axis, True)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Like `split`, but the first sections may be one longer than the rest."""
    return _split(ary, indices_or_sections, axis, False)


def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the first axis."""
    return split(ary, indices_or_sections, 0)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or the only one of a vector."""
    return split(ary, indices_or_sections, int(np.ndim(ary) != 1))


def dsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


@fast_eager
def tile(A: Any, reps: Any) -> Array:
    """The whole of `A`, repeated `reps` times along each axis."""
    A, reps = as_array(A), as_integers(reps)
    rank = max(A.ndim, len(reps))
    pairs = list(zip((1,) * (rank - len(reps)) + reps, (1,) * (rank - A.ndim) + A.shape))
    grid = shapes.broadcast(A, [size for pair in pairs for size in pair], range(2 * (rank - A.ndim) + 1, 2 * rank, 2))
    return shapes.reshape(grid, [math.prod(pair) for pair in pairs])


@places_result
def repeat(
    a: Any, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None, out_sharding: Any = None
) -> Array:
    """Each element `repeats` times in a row.

    Traced `repeats` need `total_repeat_length`, to which the result is cut, or filled with the last element.
    """
    (a, axis), counts = along(a, axis), asarray(repeats)
    size, data = a.shape[axis], concrete_value(counts)
    if kind(counts) not in "biu" or counts.ndim > 1 or counts.size not in (1, size):
        raise ValueError(f"repeats must be one integer, or one for each of {size} elements, not {counts.type}.")
    if data is not None and (data < 0).any():
        raise ValueError("repeats must not be negative.")
    if total_repeat_length is None:
        data = np.array([repeats]) if is_symbolic(repeats) else np.asarray(known(counts), np.int64)
        if data.size == 1:
            shape = (*a.shape[: axis + 1], data.item(), *a.shape[axis + 1 :])
            return _merge_axes(shapes.broadcast(a, shape, [i + (i > axis) for i in range(a.ndim)]), axis)
        sources = as_array(np.repeat(np.arange(size), data))
    else:
        counts = shapes.broadcast_to(convert(counts, dtypes.int32), (size,))
        firsts = ar.sub(cumulative(counts, "sum", 0), counts)
        marks = shapes.full((as_size(total_repeat_length),), 0, dtypes.int32)
        sources = cumulative(scatter(marks, shapes.iota(dtypes.int32, (size,), 0), [firsts], [0], "max"), "max", 0)
    return shapes.move_axis(gather_existing(a, [sources], [axis]), 0, axis)


def _roll_axis(a: Array, shift: Any, axis: int) -> Array:
    size = a.shape[axis]
    if not size:
        return a
    if isinstance(shift, Tracer) or is_symbolic(size, shift):
        starts: list[Any] = [0] * a.ndim
        starts[axis] = ar.sub(size, remainder(as_position(shift), size))
        return dynamic_slice(slicing.concatenate([a, a], axis), starts, a.shape)
    cut = -operator.index(shift) % size
    if not cut:
        return a
    return slicing.concatenate([slicing.slice_axis(a, axis, cut, size), slicing.slice_axis(a, axis, 0, cut)], axis)


@fast_eager
def roll(a: Any, shift: Any, axis: int | Sequence[int] | None = None) -> Array:
    """`a` with its elements moved `shift` places along `axis`; those that fall off come back at the start."""
    a = as_array(a)
    if axis is None:
        return shapes.reshape(roll(ravel(a), shift, 0), a.shape)
    if isinstance(shift := unwrapped(shift), Array):
        shift = shift if (data := concrete_value(shift)) is None else data
    shifts = list(shift) if isinstance(shift, list | tuple) or np.ndim(shift) else [shift]
    axes = [canonical_axis(one, a.ndim) for one in as_integers(axis)]
    if 1 in (len(shifts), len(axes)):
        shifts, axes = shifts * len(axes), axes * len(shifts)
    if len(shifts) != len(axes):
        raise ValueError(f"roll got {len(shifts)} shifts for {len(axes)} axes. Give one shift, or one for each axis.")
    for one, along_axis in zip(shifts, axes):
        a = _roll_axis(a, one, along_axis)
    return a
