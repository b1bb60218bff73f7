"""Operations across a named axis. The `vmap` that binds the name gives them their meaning."""

from collections.abc import Hashable
from typing import Any, NoReturn

from murni.core import dtypes
from murni.core.array import Array
from murni.core.primitive import Effect, Factors, Primitive, context
from murni.core.tracing import EAGER
from murni.core.types import ArrayType
from murni.primitives.base import Batched, linear_jvp
from murni.primitives.indexing import gather
from murni.primitives.reductions import reduce
from murni.primitives.shapes import move_axis


def named_axes() -> tuple[tuple[Hashable, int], ...]:
    """The name and size of each named axis in scope, innermost first."""
    found, trace = [], context.trace
    while trace is not EAGER:
        if getattr(trace, "axis_name", None) is not None:
            found.append((trace.axis_name, trace.size))
        trace = trace.parent
    return tuple(found)


def _unbound(*_: Any, name: Hashable, **__: Any) -> NoReturn:
    raise NameError(f"unbound axis name: {name}. Call this inside vmap(..., axis_name={name!r}).")


def axis_size(name: Hashable) -> int:
    sizes = [size for bound, size in named_axes() if bound == name]
    return sizes[0] if sizes else _unbound(name=name)


def axis_index(name: Hashable) -> Array:
    """This example's position along the axis."""
    return axis_index_p.bind(name=name, size=axis_size(name))


def all_gather(x: Array, name: Hashable) -> Array:
    """Every example's `x`, stacked along a new first axis."""
    return all_gather_p.bind(x, name=name, size=axis_size(name))


def _transpose_all_gather(cotangent: Array, x: Any, name: Hashable, size: int) -> list[Array]:
    summed = reduce(all_gather_p.bind(cotangent, name=name, size=size), "sum", [0])
    return [gather(summed, [axis_index_p.bind(name=name, size=size)], [0])]


def _batch_all_gather(operands: list[Array], batched: Batched, **params: Any) -> Array:
    return move_axis(all_gather_p.bind(operands[0], **params), 1, 0)


axis_index_p = Primitive(
    "axis_index",
    infer=lambda name, size: ArrayType((), dtypes.int32),
    evaluate=_unbound,
    factors=lambda name, size: Factors([], [[]]),
    effects=Effect.COLLECTIVE,
)
all_gather_p: Primitive = Primitive(
    "all_gather",
    infer=lambda x, name, size: x.with_shape((size, *x.shape)),
    evaluate=_unbound,
    jvp=linear_jvp(lambda: all_gather_p),
    transpose=_transpose_all_gather,
    batch=_batch_all_gather,
    factors=lambda x, name, size: Factors([range(x.ndim)], [[None, *range(x.ndim)]]),
    effects=Effect.COLLECTIVE,
)
