"""The constraint that says how a value is laid out over a mesh. It changes no element."""

from collections.abc import Sequence
from typing import Any

from murni.core.array import Array
from murni.core.mesh import AbstractMesh
from murni.core.primitive import Effect, Factors, Primitive
from murni.core.sharding import UNCONSTRAINED, Axes, Sharding
from murni.primitives.shapes import rearrangement


def constrain(x: Array, sharding: Sharding) -> Array:
    open_axes = [axis for axis, entry in enumerate(sharding.spec) if entry is UNCONSTRAINED]
    layout = tuple(None if axis in open_axes else axes for axis, axes in enumerate(sharding.layout(x.ndim)))
    return constrain_p.bind(x, mesh=sharding.mesh, layout=layout, asked=None if open_axes else sharding)


def _batch(
    operands: Sequence[Array], batched: Any, mesh: AbstractMesh, layout: tuple[Axes | None, ...], **_: Any
) -> Array:
    return constrain_p.bind(operands[0], mesh=mesh, layout=(None, *layout), asked=None)


# In `layout`, None leaves an axis to the partitioner. A result of `jit` that this makes gets the Sharding `asked`.
constrain_p: Primitive = rearrangement(
    "constrain",
    infer=lambda x, **_: x,
    evaluate=lambda x, **_: x,
    transpose=lambda cotangent, x, **params: [constrain_p.bind(cotangent, **params)],
    batch=_batch,
    factors=lambda x, **_: Factors([range(x.ndim)], [range(x.ndim)]),
    expand=lambda x, **_: x,
    effects=Effect.PLACES,
)
