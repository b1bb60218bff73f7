"""Partial evaluation: operations on known values run now, and those that need an unknown are recorded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from murni.core.array import Array
from murni.core.graph import Graph, pruned, used_inputs
from murni.core.lists import Flags, drop, either, keep, merge
from murni.core.primitive import Primitive
from murni.core.staging import Staged, StagingTrace, graph_of
from murni.core.tracing import Params, under


class PartialTrace(StagingTrace):
    """Its tracers are the unknowns. The known values that recorded operations capture are the residuals."""

    def __init__(self) -> None:
        super().__init__("linearisation")

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        unknown = [type(operand) is Staged and operand.owner is self for operand in operands]
        with under(self.parent):
            if not any(unknown):
                return self.parent.process(primitive, operands, params)
            if primitive.partial:
                return primitive.partial(self, operands, unknown, **params)
        return self.record(primitive, operands, params)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        if any(map(self.owns, operands)):
            return call.function(*operands)
        with under(self.parent):
            return self.parent.process_custom(call, operands)

    def finish(self, results: Sequence[Array]) -> tuple[Graph, list[Array]]:
        graph, residuals = super().finish(results)
        graph = pruned(graph)
        needed = used_inputs(graph)[: len(residuals)]
        inputs = keep(graph.inputs[: len(residuals)], needed) + self.inputs
        return Graph(inputs, graph.ops, graph.outputs), keep(residuals, needed)


class Split(NamedTuple):
    known: Graph  # From the known inputs to the known outputs and then the residuals.
    unknown: Graph  # From the residuals and then the unknown inputs to the unknown outputs.
    flags: list[bool]  # Which of the original outputs are unknown.

    @property
    def known_count(self) -> int:
        return self.flags.count(False)


def split_graph(graph: Graph, unknown: Flags, forced: Flags | None = None) -> Split:
    """Cut `graph` in two, given which inputs are unknown. `forced` outputs count as unknown regardless."""
    wanted = forced or [False] * len(graph.outputs)

    def make() -> Split:
        rest: list[Any] = []

        def known_part(*known: Array) -> list[Array]:
            with PartialTrace() as trace:
                results = graph(*merge(unknown, map(trace.new_input, keep(graph.input_types, unknown)), known))
                flags = either([trace.owns(result) for result in results], wanted)
                staged, residuals = trace.finish(keep(results, flags))
            rest.extend((staged, flags))
            return drop(results, flags) + residuals

        return Split(pruned(graph_of(known_part, drop(graph.input_types, unknown))), *rest)

    return graph.derived(("split", tuple(unknown), tuple(wanted)), make)


def settle_carries(body: Graph, unknown: Flags, constants: int, carries: int) -> tuple[list[bool], Split]:
    """Split a loop's body, once every carry that an unknown can reach counts as unknown."""
    unknown, state = list(unknown), slice(constants, constants + carries)
    while True:
        split = split_graph(body, unknown, unknown[state] + [False] * (len(body.outputs) - carries))
        if split.flags[:carries] == unknown[state]:
            return unknown, split
        unknown[state] = split.flags[:carries]
