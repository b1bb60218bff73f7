"""Control flow that is composed from `scan`, and markers that only guide a compiler."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import is_symbolic, surely
from murni.core.skeleton import split
from murni.lax._common import require, sizes_of
from murni.primitives.base import zero
from murni.primitives.effects import notify
from murni.primitives.indexing import gather, scatter
from murni.primitives.shapes import full, reshape
from murni.primitives.slicing import concatenate, pad_axis, slice_axis
from murni.transforms.arguments import user_facing
from murni.transforms.batching.vmap import vmap
from murni.transforms.control.scan import scan
from murni.transforms.control.while_loop import fori_loop
from murni.transforms.diagnostics.key_reuse import allowing_reuse

Function = Callable[..., Any]


@user_facing
def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """`f` of each slice of `xs`, stacked. Unlike `vmap` it is a loop, over single slices or `batch_size` at a time."""
    f = allowing_reuse(f)
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    (arrays, skeleton), size = split(xs), operator.index(batch_size)
    require(size >= 0, f"batch_size must be zero, for all at once, or more, not {size}.", ValueError)
    lengths = {x.shape[0] if x.ndim else 0 for x in arrays}
    if len(lengths) != 1 or not size or surely(length := lengths.pop(), size):
        return vmap(f)(xs)
    steps, whole = length // size, length - length % size
    batches = skeleton.fill(reshape(slice_axis(x, 0, 0, whole), (steps, size, *x.shape[1:])) for x in arrays)
    stacks, results = split(map(vmap(f), batches))
    stacks = [reshape(y, (whole, *y.shape[2:])) for y in stacks]

    def with_row(row: Array, stacks: list[Array]) -> list[Array]:
        found, _ = split(f(skeleton.fill(gather(x, [row], [0]) for x in arrays)))
        return [scatter(stack, y, [row], [0]) for stack, y in zip(stacks, found)]

    if is_symbolic(length):  # The rest go one at a time, as there may be none.
        stacks = [pad_axis(y, zero(y.dtype, y.type.weak), 0, 0, length - whole) for y in stacks]
        stacks = fori_loop(as_array(whole), as_array(length), with_row, stacks)
    elif whole < length:
        rest, _ = split(vmap(f)(skeleton.fill(slice_axis(x, 0, whole, length) for x in arrays)))
        stacks = [concatenate(pair, 0) for pair in zip(stacks, rest)]
    return results.fill(stacks)


def platform_dependent(*args: Any, default: Function | None = None, **per_platform: Function) -> Any:
    """The function given as `cpu`, or else `default`, applied to `args`."""
    chosen = per_platform.get("cpu", default)
    if chosen is None:
        raise ValueError("platform_dependent has no function for this platform. Give one as cpu= or default=.")
    return chosen(*args)


def composite(decomposition: Function, name: str, version: int = 0) -> Function:
    """`decomposition`. The name lets a compiler substitute its own implementation, and Murni never does."""
    return functools.wraps(decomposition)(lambda *args, **kwargs: decomposition(*args, **kwargs))


def create_token(_: Any = None) -> Array:
    """A value that holds nothing. Effects keep program order without being threaded by it."""
    return full((0,), False, dtypes.bool_)


def after_all(*operands: Array) -> Array:
    """A token that comes after all of these."""
    return create_token()


def _discard(*_: Any) -> None:
    pass


def dce_sink(val: Any, *, prevent_mlir_dce: bool = False) -> None:
    """Make sure that the tree `val` is computed, even if nothing else uses it."""
    notify(_discard, *split(val)[0])


def nd_loop(grid: Any, body_fun: Function | None = None, init: Any = None, *, compiler_params: Any = None) -> Any:
    """`carry = body_fun(*index, carry)` at each index of the shape `grid`, the last axis fastest. Or a decorator.

    Without an `init`, it calls `body_fun(*index)` for its effects. `compiler_params` are hints that change nothing.
    """
    if body_fun is None:
        return functools.partial(nd_loop, grid, init=init)
    sizes, body = sizes_of(grid), body_fun

    def nested(index: tuple[Array, ...], carry: Any) -> Any:
        if len(index) == len(sizes):
            return body(*index) if init is None else body(*index, carry)
        return fori_loop(0, sizes[len(index)], lambda i, carry: nested((*index, i), carry), carry)

    return nested((), init)
