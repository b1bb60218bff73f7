"""Predication: running a graph for an example that may not need it, as `vmap` does with branches and loop steps.

Its checks and prints must then stay silent, and its loops must not run on.
"""

from collections.abc import Sequence

from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Graph, Op, all_ops, subgraphs
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.control import while_p

PREDICATE = ArrayType((), dtypes.bool_)


def _has_loop(graph: Graph) -> bool:
    return graph.derived("has a while loop", lambda: any(op.primitive is while_p for op in all_ops(graph)))


def run_predicated(graph: Graph, active: Array, *arguments: Array) -> list[Array]:
    """Run `graph`, with effects only if the scalar `active` is true. Otherwise its results mean nothing."""

    def apply(op: Op, operands: list[Array]) -> Sequence[Array]:
        if op.primitive.predicate and (
            op.ordered or op.primitive is while_p or any(map(_has_loop, subgraphs(op.params)))
        ):
            return op.primitive.predicate(active, *operands, **op.params)
        return op.apply(operands)

    return graph.run(arguments, apply)


def predicated(graph: Graph) -> Graph:
    """`graph` with `active` as an extra first input."""
    return graph.derived(
        "predicated", lambda: graph_of(lambda *values: run_predicated(graph, *values), [PREDICATE, *graph.input_types])
    )
