"""What a device's graph communicates."""

from collections.abc import Iterator
from typing import NamedTuple

from murni.compiler.partition.operations import FOR_ERROR
from murni.core.graph import Graph, subgraphs
from murni.core.source import Source
from murni.core.types import ArrayType
from murni.primitives.collectives import NAMES, Exchange, collective_p


class Collective(NamedTuple):
    """One exchange between devices."""

    exchange: Exchange
    operand: ArrayType
    times: int  # In one call. A `while_loop` counts as one step, and every branch as taken.
    reason: str
    source: Source | None

    @property
    def kind(self) -> str:
        """all-reduce, reduce-scatter, all-gather, all-to-all or neighbour exchange."""
        return NAMES[self.exchange.kind]

    @property
    def bytes(self) -> int:
        """What each device sends in one call."""
        return self.exchange.bytes_sent(self.operand) * self.times

    @property
    def is_last_resort(self) -> bool:
        return self.exchange.kind == "gather" and "last resort" in self.reason


def collectives(graph: Graph, times: int = 1) -> Iterator[Collective]:
    """Those of a call that raises nothing."""
    for op in graph.ops:
        if op.primitive is collective_p and op.params["reason"] != FOR_ERROR:
            yield Collective(op.params["exchange"], op.inputs[0].type, times, op.params["reason"], op.source)
        for inner in subgraphs(op.params) if op.primitive.multiple else ():
            yield from collectives(inner, times * op.params.get("length", 1))
