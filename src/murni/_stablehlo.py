"""A function as StableHLO text, for other tools."""

from typing import Any

from murni.compiler import distributed, stablehlo
from murni.core import tree
from murni.core.mesh import AbstractMesh
from murni.core.placed import Placed
from murni.core.primitive import Effect
from murni.core.sharding import Sharding, as_sharding
from murni.core.skeleton import FlatFunction
from murni.core.source import at, user_source
from murni.core.staging import graph_of
from murni.transforms import placing
from murni.transforms.arguments import Function, user_facing
from murni.transforms.jit import Jitted, jit
from murni.transforms.shapes import ShapeDtypeStruct, abstract_split


def _sharding(leaf: Any) -> Sharding | None:
    if isinstance(leaf, ShapeDtypeStruct) and leaf.sharding is not None:
        return as_sharding(leaf.sharding, "A ShapeDtypeStruct's sharding")
    return leaf.sharding if isinstance(leaf, Placed) else None


@user_facing
def to_stablehlo(fun: Function, /, *args: Any, **kwargs: Any) -> str:
    """The StableHLO module that computes `fun` for arguments like these, which may be ShapeDtypeStructs.

    Its `main` takes the arrays among the arguments, and gives those among the results, in the order of their trees.
    With sharded arguments it is the program of one device. It needs no jaxlib, and has no custom call.
    """
    if not callable(fun):
        raise TypeError(f"to_stablehlo needs a function, but got {fun!r:.80}. Pass it uncalled.{at(user_source())}")
    jitted = fun if isinstance(fun, Jitted) else jit(fun)
    given = jitted._static.hide(args, kwargs)
    types, arguments = abstract_split(given)
    graph = graph_of(FlatFunction(jitted._static.call(jitted.__wrapped__), arguments), types)
    shardings = [*map(_sharding, arguments.at_arrays(tree.leaves(given)))]
    is_split = any(shardings) or Effect.PLACES in graph.effects  # Otherwise no platform need start.
    mesh = placing.mesh_for(graph, shardings) if is_split else AbstractMesh((), ())
    layouts = [placing.layout_on(mesh, own, type.ndim) or ((),) * type.ndim for own, type in zip(shardings, types)]
    return stablehlo.portable_text(distributed.partitioned(graph, mesh, layouts, stablehlo.WHOLE).closed, mesh.size)
