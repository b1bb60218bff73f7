"""Choosing elements by masks. Where the length of a result depends on data, `size` fixes it for `jit` and `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array, from_numpy
from murni.core.sizes import lesser, maximum, surely
from murni.core.tracing import concrete_value
from murni.numpy._arguments import choice, refuse_in_place, refuse_out, require_vector, static_size
from murni.numpy._conversion import asarray
from murni.numpy._joining import stack
from murni.numpy._promotion import promote
from murni.numpy._ranges import counting
from murni.numpy._shapes import along, broadcast_arrays
from murni.primitives.effects import fail_where, require_at_most
from murni.primitives.elementwise import convert, where
from murni.primitives.indexing import gather, scatter, take_along
from murni.primitives.reductions import cumulative, reduce
from murni.primitives.shapes import broadcast_to, full, move_axis
from murni.primitives.slicing import slice_axis
from murni.transforms.batching.vmap import vmap
from murni.transforms.lengths import length_of


def _truth(x: Any) -> Array:
    return convert(as_array(x), dtypes.bool_)


def true_positions(mask: Array, size: int | None, name: str) -> Array:
    """Where the vector `mask` is true; with `size`, cut to that length or filled up with zeros."""
    dtype = dtypes.default_int()
    if size is None and (data := concrete_value(mask)) is not None:
        return from_numpy(np.flatnonzero(data), dtype)
    if size is None:
        return slice_axis(
            true_positions(mask, mask.size, name),
            0,
            0,
            length_of(reduce(convert(mask, dtypes.int32), "sum", [0]), mask.size),
        )
    size = static_size(size, f"The size of {name}")
    slots = where(mask, cumulative(convert(mask, dtype), "sum", 0) - 1, size)
    return scatter(full((size,), 0, dtype), counting(mask.size), [slots], [0])


def filled_after(x: Array, count: Array, fill_value: Any) -> Array:
    """`x` with `fill_value` in every row from `count` on."""
    used = (counting(x.shape[0]) < count).reshape(x.shape[:1] + (1,) * (x.ndim - 1))
    return where(used, x, broadcast_to(asarray(fill_value, x.dtype), x.shape))


def masked_rows(x: Array, mask: Array, size: int | None, fill_value: Any, name: str) -> Array:
    """The rows of `x` where `mask` is true. A `fill_value` of None repeats the first of them."""
    positions = true_positions(mask, size, name)
    if not x.shape[0]:
        return broadcast_to(asarray(0 if fill_value is None else fill_value, x.dtype), positions.shape + x.shape[1:])
    rows = gather(x, [positions], [0])
    return (
        filled_after(rows, mask.sum(), gather(rows, [0], [0]) if fill_value is None else fill_value)
        if size is not None and not surely(size, 0)
        else rows
    )


def nonzero(a: Any, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero."""
    mask = _truth(a)
    if not mask.ndim:
        raise ValueError("nonzero needs an array with at least one axis. Use atleast_1d first.")
    flat, positions = true_positions(mask.ravel(), size, "nonzero"), []
    for length in mask.shape[:0:-1]:
        positions.append(flat % maximum(length, 1))
        flat = flat // maximum(length, 1)
    positions = [flat, *positions[::-1]]
    if size is None or fill_value is None:
        return tuple(positions)
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * mask.ndim
    if len(fills) != mask.ndim or any(as_array(fill).ndim for fill in fills):
        raise ValueError(f"nonzero: fill_value must be a scalar or a tuple of {mask.ndim}, not {fill_value!r}.")
    return tuple(filled_after(position, mask.sum(), fill) for position, fill in zip(positions, fills))


def flatnonzero(a: Any, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The positions of the elements that are not zero, in the flattened array."""
    return nonzero(as_array(a).ravel(), size=size, fill_value=fill_value)[0]


def argwhere(a: Any, *, size: int | None = None, fill_value: Any = None) -> Array:
    """One row of coordinates for each element that is not zero."""
    a = as_array(a)
    return stack(nonzero(a if a.ndim else a[None], size=size, fill_value=fill_value), 1)[:, : a.ndim]


def compress(
    condition: Any, a: Any, axis: int | None = None, *, size: int | None = None, fill_value: Any = 0, out: None = None
) -> Array:
    """The slices of `a` along `axis` for which the vector `condition` is true."""
    refuse_out("compress", out)
    mask, a = _truth(condition), as_array(a)
    require_vector(mask, "compress's condition")
    a, axis = along(a, axis)
    length = a.shape[axis]
    if not surely(mask.size, length):
        beyond = mask & (counting(mask.size) >= length)
        fail_where(beyond, ValueError, f"compress: the condition is true beyond the {length} slices of the array.")
    if size is not None and not 0 <= size <= length:
        raise ValueError(f"compress: size must be between 0 and the length of the axis, {length}, not {size}.")
    rows = masked_rows(
        move_axis(a, axis, 0), slice_axis(mask, 0, 0, lesser(mask.size, length)), size, fill_value, "compress"
    )
    return move_axis(rows, 0, axis)


def extract(condition: Any, arr: Any, *, size: int | None = None, fill_value: Any = 0) -> Array:
    """The elements of `arr` where `condition` is true, both flattened."""
    return compress(as_array(condition).ravel(), arr, size=size, fill_value=fill_value)


def place(arr: Any, mask: Any, vals: Any, *, inplace: bool = True) -> Array:
    """`arr` with `vals`, repeated as needed, at the places where `mask` is true."""
    refuse_in_place("place", inplace)
    arr, mask, vals = as_array(arr), _truth(mask).ravel(), as_array(vals).ravel()
    if mask.size != arr.size:
        raise ValueError(f"place: the array has {arr.size} elements, but the mask has {mask.size}.")
    require_at_most(1, vals.size, ValueError, "place needs at least one value to put.")
    values = gather(convert(vals, arr.dtype), [(mask.cumsum() - 1) % vals.size], [0])
    return where(mask, values, arr.ravel()).reshape(arr.shape)


def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """At each element, the function or value of the last true condition; one extra entry is the default, else zero.

    Each function is applied to one element at a time, followed by `args` and `kw`.
    """
    x, conditions = as_array(x), _truth(asarray(condlist))
    conditions = conditions if conditions.ndim else conditions[None]
    count = len(conditions)
    if len(funclist) not in (count, count + 1):
        raise ValueError(f"piecewise has {count} conditions, so it needs {count} or {count + 1} functions.")

    def evaluated(piece: Any) -> Array:
        if callable(piece):
            piece = vmap(lambda element, f=piece: f(element, *args, **kw))(x.ravel()).reshape(x.shape)
        return broadcast_to(asarray(piece, x.dtype), x.shape)

    default = evaluated(funclist[count] if len(funclist) > count else 0)
    return functools.reduce(lambda rest, i: where(conditions[i], evaluated(funclist[i]), rest), range(count), default)


def choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Array:
    """At each place, the element of `choices[a]`. An index out of range may "raise", "wrap" or "clip"."""
    refuse_out("choose", out)
    choice("choose's mode", mode, "raise", "wrap", "clip")
    a, count = as_array(a), len(choices)
    if not dtypes.is_integer(a.dtype):
        raise TypeError(f"choose needs integer indices, not {a.type}. Convert them with .astype(int).")
    a = a if a.itemsize >= 4 else convert(a, dtypes.int32)
    if mode == "raise":
        fail_where((a < 0) | (a >= count), ValueError, f"choose: {{}} is not the index of one of {count} choices.", a)
    a, *choices = broadcast_arrays(a % count if mode == "wrap" else a, *promote(*choices))
    return take_along(stack(choices), a[None], 0)[0]
