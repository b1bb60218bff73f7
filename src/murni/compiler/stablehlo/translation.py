"""A closed graph as a StableHLO module."""

from collections.abc import Sequence

from murni.compiler.closing import Closed
from murni.compiler.stablehlo import control, effects, elementwise, indexing, products, reductions, shapes, sorting
from murni.compiler.stablehlo.lowering import Lowering, Target
from murni.compiler.stablehlo.writing import Value, module
from murni.core import dtypes
from murni.core.graph import all_ops
from murni.core.lists import cut
from murni.core.types import ArrayType
from murni.primitives.control import while_p
from murni.runtime.pjrt.program import Translation

FAMILIES = (control, effects, elementwise, indexing, products, reductions, shapes, sorting)  # They register rules.


def translate(
    closed: Closed, target: Target, replicas: int = 1, donated: Sequence[bool] = (), stands_alone: bool = False
) -> Translation:
    """The module takes the graph's inputs and then its constants. If it can fail, its last result is its status.

    One that `stands_alone` holds its constants, and finds its device's position for itself.
    """
    graph, lower = closed.graph, Lowering(target, closed.sites, replicas)
    finds_position, passed = stands_alone and replicas > 1, [] if stands_alone else closed.constants
    given = graph.input_types[:-1] if finds_position else graph.input_types
    status = [effects.status_type(lower, graph)] if effects.can_fail(lower, graph) else []

    def main(*arguments: Value) -> list[Value]:
        inputs, constants = cut(arguments, len(given))
        lower.constants = [*map(lower.constant, closed.constants)] if stands_alone else constants
        if finds_position:
            inputs.append(lower.convert(lower.op("replica_id", [], ArrayType((), dtypes.uint32)), dtypes.int32))
        if not status:
            return lower.run(graph, inputs)
        lower.has_status, lower.status = True, lower.zeros(status[0])
        return [*lower.run(graph, inputs), effects.agreed_status(lower)]

    inputs = [*given, *(ArrayType(data.shape, data.dtype) for data in passed)]
    results = [*graph.output_types, *status]
    text = module(lower.region(inputs, main, "func.return"), lower.sources, results, donated, replicas)
    may_not_end = any(op.primitive is while_p for op in all_ops(graph))
    return Translation(text, inputs, results, bool(status), passed, lower.checks, lower.callbacks, may_not_end)
