"""Operations across a named axis. The `vmap` that binds the name gives them their meaning."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from murni.core import dtypes, settings
from murni.core.array import Array
from murni.core.mesh import AbstractMesh
from murni.core.primitive import Effect, Factors, Primitive, context
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.core.tracing import EAGER
from murni.core.types import ArrayType
from murni.primitives.arithmetic import div
from murni.primitives.base import Batched, linear_jvp
from murni.primitives.indexing import gather
from murni.primitives.placement import constrain_p
from murni.primitives.reductions import reduce
from murni.primitives.shapes import all_batched, move_axis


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


def all_sum(x: Array, name: Hashable) -> Array:
    """The sum of every example's `x`. Unlike that of `all_gather`, its cotangent is known to be the same in all."""
    if any(axis.name == name for axis in settings.current().manual):  # There, each device has a share of its own.
        return reduce(all_gather(x, name), "sum", [0])
    return all_sum_p.bind(x, name=name, size=axis_size(name))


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
all_sum_p: Primitive = Primitive(
    "all_sum",
    infer=lambda x, name, size: x,
    evaluate=_unbound,
    jvp=linear_jvp(lambda: all_sum_p),
    transpose=lambda cotangent, x, **params: [all_sum_p.bind(cotangent, **params)],
    batch=lambda operands, batched, **params: all_sum_p.bind(*operands, **params),
    factors=lambda x, name, size: Factors([range(x.ndim)], [range(x.ndim)]),
    effects=Effect.COLLECTIVE,
)


class ManualAxis(NamedTuple):
    """An axis of a mesh, inside `shard_map`."""

    name: Any
    mesh: AbstractMesh
    checked: bool


def varying(x: Array, name: Hashable, only_if_checked: bool = False) -> Array:
    """`x`, as a value that each device along a manual axis has for itself."""
    for axis in settings.current().manual:
        if axis.name == name and (axis.checked or not only_if_checked):
            return match_p.bind(x, x, name=name, mesh=axis.mesh, how="vary")[0]
    return x


def as_tangent_of(tangent: Array, primal: Array, how: str) -> Array:
    """Inside `shard_map`, a value that does not vary is one value, and not one for each device. So its cotangent is
    summed where it "enters" a differentiated function, and counts only once where it "leaves".
    """
    for axis in settings.current().manual:
        if axis.checked:
            (tangent,) = match_p.bind(tangent, primal, name=axis.name, mesh=axis.mesh, how=how)
    return tangent


def matched(cotangents: Sequence[Any], likes: Sequence[Array], axes: Sequence[ManualAxis], how: str) -> list[Any]:
    """Each cotangent, adjusted as `how` says along the checked axes on which its primal does not vary."""
    found = list(cotangents)
    for axis in (axis for axis in axes if axis.checked):
        params = {"name": axis.name, "mesh": axis.mesh, "how": how}
        found = [None if x is None else match_p.bind(x, like, **params)[0] for x, like in zip(found, likes)]
    return found


def resolve_match(operands: Sequence[Array], batched: Batched, name: Any, mesh: AbstractMesh, how: str) -> Any:
    """What `match` means to the `vmap` that binds its name: the result, and whether that is batched."""
    x = operands[0]
    if how == "vary":
        layout = (*NamedSharding(mesh, PartitionSpec(name)).layout(1), *[None] * (x.ndim - batched[0]))
        return [constrain_p.bind(all_batched([x], batched)[0], mesh=mesh, layout=layout, asked=None)], [True]
    if batched[1] or how in ("enters", "leaves") or (how == "share if whole" and batched[0]):
        return [x], batched[:1]
    if how in ("share", "share if whole"):
        return [div(x, batched.size)], batched[:1]
    return [reduce(all_batched([x], batched)[0], "sum", [0])], [False]


def _jvp_match(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
    moved = [None] if tangents[0] is None else match_p.bind(tangents[0], primals[1], **params)
    return match_p.bind(*primals, **params), moved


def _transpose_match(cotangents: Sequence[Array], x: Any, like: Any, how: str, **params: Any) -> list[Array | None]:
    if how == "vary":
        return [cotangents[0], None]
    return [*match_p.bind(cotangents[0], like, how={"enters": "sum", "leaves": "share"}.get(how, how), **params), None]


# (x, like) -> x, adjusted as `how` says if `like` does not vary along the named axis.
match_p: Primitive = Primitive(
    "match",
    infer=lambda x, like, **_: [x],
    evaluate=_unbound,
    jvp=_jvp_match,
    transpose=_transpose_match,
    batch=lambda operands, batched, **params: (match_p.bind(*operands, **params), batched[:1]),
    factors=lambda x, like, **_: Factors([range(x.ndim), [None] * like.ndim], [range(x.ndim)]),
    multiple=True,
    effects=Effect.COLLECTIVE,
)
