"""Applying functions along axes."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core.array import Array, as_array
from murni.core.types import canonical_axis
from murni.transforms.batching.vmap import vmap


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Array:
    """`func1d` of each vector along `axis`, by `vmap`. The axes of its result take the place of that one."""
    arr = as_array(arr)
    axis = canonical_axis(axis, arr.ndim)

    def function(vector: Array) -> Any:
        return func1d(vector, *args, **kwargs)

    mapped: Callable[..., Any] = function
    for _ in range(axis + 1, arr.ndim):
        mapped = vmap(mapped, in_axes=-1, out_axes=-1)
    for _ in range(axis):
        mapped = vmap(mapped)
    return mapped(arr)


def apply_over_axes(func: Callable[..., Array], a: Any, axes: int | Sequence[int]) -> Array:
    """`func(a, axis)` for each of `axes` in turn. An axis that it removes comes back with size 1."""
    a = as_array(a)
    for axis in [axes] if isinstance(axes, int) else axes:
        axis = canonical_axis(axis, a.ndim)
        result = func(a, axis)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError(f"apply_over_axes: the function turned {a.type} into {result.type}. It may drop one axis.")
        a = result if result.ndim == a.ndim else result.reshape(*result.shape[:axis], 1, *result.shape[axis:])
    return a
