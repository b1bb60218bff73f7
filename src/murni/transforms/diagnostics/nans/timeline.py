"""A clock for a program, on which each run of each operation has two ticks of its own, in program order.

The first tick stands for a NaN that the operation was given from nowhere known, and the second for one that it made.
"""

import bisect
import itertools

from murni.core.graph import Graph, Op, subgraphs
from murni.core.source import at
from murni.primitives.control import call_p, checkpoint_p, cond_p, custom_p, scan_p, while_p
from murni.transforms.autodiff.nan_marks import Backward

CALLS = (call_p, checkpoint_p, custom_p)
_HOLDERS = (*CALLS, cond_p, scan_p, while_p)
_ROOM = 2**40  # How many runs of one operation the clock tells apart. Times then fit in 64 bits.


class Period:
    """The time that one operation takes. A loop's steps after the first `steps` share the last one's times."""

    def __init__(self, op: Op, room: int = _ROOM) -> None:
        self.op, self.steps = op, 1
        if op.primitive is scan_p:
            self.steps = max(1, min(op.params["length"], room))
        elif op.primitive is while_p:
            counted, open_ended = _demand(op)
            self.steps = max(1, min(int((room // counted) ** (1 / open_ended)), 2**31))
        self.parts = [timeline(graph, room // self.steps) for graph in _parts(op)]
        self.starts = [0, *itertools.accumulate(part.span for part in self.parts)]
        self.step_span = self.starts[-1]
        self.span = self.steps * self.step_span if self.parts else 2

    def describe(self, time: int) -> str:
        """The message for a NaN that was born `time` ticks into this period."""
        period, loops = self, []
        while period.parts:
            step, time = divmod(time, period.step_span)
            if period.op.primitive in (scan_p, while_p):
                loops.append(period._describe_step(step))
            part = bisect.bisect_right(period.starts, time) - 1
            inner, time = period.parts[part], time - period.starts[part]
            position = bisect.bisect_right(inner.starts, time) - 1
            period, time = inner.periods[position], time - inner.starts[position]
        op = period.op
        what = f"{op.primitive.name}({', '.join(str(atom.type) for atom in op.inputs)})"
        if not time:
            cause = "was given it by an argument or a constant. Check the data, or discard the NaN with `where`"
        elif isinstance(op.source, Backward):
            cause = (
                "made it from operands without one. The derivative of this line, or of one that uses its result, "
                "is infinite or undefined here: keep clear of that point, or use custom_jvp"
            )
        else:
            cause = "made it from operands without one. Keep them in its domain, or discard the NaN with `where`"
        direction = "backward" if isinstance(op.source, Backward) else "forward"
        return f"A NaN first appeared in the {direction} pass: {what} {cause}.{at(op.source)}{''.join(loops[::-1])}"

    def _describe_step(self, step: int) -> str:
        op, beyond = self.op, step == self.steps - 1 and self.steps != self.op.params.get("length")
        if op.params.get("reverse"):  # Steps keep the number of the slice that they read.
            number = f"step {op.params['length'] - 1 - step}{' or a lower one' * beyond}"
        elif op.primitive is while_p and isinstance(op.source, Backward):
            number = f"step {step}{' or a later one' * beyond}, counted from the end,"
        else:
            number = f"step {step}{' or a later one' * beyond}"
        return f"\n  in {number} of the loop{f' at {op.source.quoted()}' if op.source else ''}"


class Timeline:
    """The periods of a graph's operations, one after another."""

    def __init__(self, graph: Graph, room: int) -> None:
        self.graph, self.periods = graph, [Period(op, room) for op in graph.ops]
        self.starts = [0, *itertools.accumulate(period.span for period in self.periods)]
        self.span: int = self.starts[-1]


def timeline(graph: Graph, room: int) -> Timeline:
    return graph.derived(("timeline", room), lambda: Timeline(graph, room))


def _parts(op: Op) -> list[Graph]:
    """The graphs to look into. A loop's test gives no number, so no NaN leaves it."""
    if op.primitive not in _HOLDERS:
        return []
    return list(op.params["branches"]) if op.primitive is cond_p else [op.params["body"]]


def _demand(op: Op) -> tuple[int, int]:
    """The most steps that nested scans take within `op`, and the deepest nesting of loops of unknown length."""

    def within(graph: Graph) -> list[tuple[int, int]]:
        return graph.derived("loop demands", lambda: [_demand(op) for op in graph.ops if op.primitive.multiple])

    counted, open_ended = map(max, zip((1, 0), *(pair for graph in subgraphs(op.params) for pair in within(graph))))
    length = op.params["length"] if op.primitive is scan_p else 1
    return counted * max(length, 1), open_ended + (op.primitive is while_p)
