"""Marked values, and the transformation that brings them out of the calls, loops and maps that they are made in.

A mark is an operation, not a Python side effect. So it survives in a cached trace, `vmap` batches it, and a graph that
holds one can be rewritten to return its value. `scan` does that at once and marks the stacked values, so that the axes
of loops and maps come in the order in which they are nested.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from murni.compiler.padding import rule
from murni.core.array import Array
from murni.core.graph import Graph, subgraphs
from murni.core.lists import cut
from murni.core.primitive import Effect, Primitive
from murni.core.skeleton import Skeleton, split
from murni.core.source import at, user_source
from murni.core.staging import graph_of
from murni.core.tracing import Params, Trace, under
from murni.primitives.effects import whole_factors
from murni.primitives.shapes import all_batched
from murni.transforms.guards.closures import in_progress

_CALLS = ("call", "sized_call", "checkpoint")  # They run their `body` once, and give whatever it returns.
_PLACES = {
    "cond": "a branch of cond or switch, which may not run",
    "while": "a loop whose number of steps is not known",
    "custom": "a function with a custom derivative",
}


class Mark(NamedTuple):
    path: str
    level: int  # Says which of several nested collectors it is for.
    skeleton: Skeleton
    size: int  # How many arrays it has.


def _unreachable(mark: Mark, place: str) -> TypeError:
    return TypeError(
        f"nn.capture cannot give the output of {mark.path!r}, because it is called in {place}. "
        f"Capture a module round that, or return the value from it.{at(user_source())}"
    )


def _stray(*_: Any, mark: Mark) -> Any:
    raise _unreachable(mark, f"{_PLACES['custom']}, in a callback, or after the capture has ended")


def _conditional(*_: Any, mark: Mark) -> Any:
    raise _unreachable(mark, "a branch or a loop that only some examples run")


def _no_results(*_: Any, mark: Mark) -> list[Any]:
    return []


mark_p: Primitive = Primitive(
    "mark",
    infer=_no_results,
    evaluate=_stray,
    jvp=lambda primals, tangents, mark: (mark_p.bind(*primals, mark=mark), []),
    batch=lambda operands, batched, mark: (mark_p.bind(*all_batched(operands, batched), mark=mark), []),
    predicate=_conditional,
    factors=whole_factors(_no_results),
    multiple=True,
    effects=Effect.IO,  # So it is never pruned, nor repeated when a checkpoint is recomputed.
    on_host=True,
)


@rule(mark_p)
def _padded(*_: Any, mark: Mark) -> Any:
    raise _unreachable(mark, "an inner jit, checkpoint or loop, on a length that depends on data")


class Collector(Trace):
    """Passes all operations outward, and keeps in `found` the values of the marks of its `level`, or of all."""

    name = "nn.capture"

    def __init__(self, level: int | None = None) -> None:
        super().__init__()
        self.level = level
        self.found: list[tuple[Mark, Sequence[Array]]] = []

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive is mark_p and self.level in (None, params["mark"].level):
            self.found.append((params["mark"], operands))
            return []
        marks = [mark for graph in subgraphs(params) for mark in _marks_in(graph)]
        if marks:
            if primitive.name not in _CALLS:
                raise _unreachable(marks[0], _PLACES.get(primitive.name, primitive.name))
            params = params | {"body": returning_marks(params["body"])[0]}
        with under(self.parent):
            results = self.parent.process(primitive, operands, params)
        with under(self):
            return marked_again(marks, results) if marks else results

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        with under(self.parent):
            return self.parent.process_custom(call, operands)


def _marks_in(graph: Graph) -> list[Mark]:
    """In program order."""
    marks = []
    for op in graph.ops if Effect.IO in graph.effects else ():
        if op.primitive is mark_p:
            marks.append(op.params["mark"])
        marks += [mark for inner in subgraphs(op.params) for mark in _marks_in(inner)]
    return marks


def returning_marks(graph: Graph) -> tuple[Graph, list[Mark]]:
    """`graph` without its marks but with their values as further outputs, and those marks."""

    def function(*arguments: Array) -> list[Array]:
        with Collector() as collector:
            results = graph(*arguments)
        return results + [x for _, values in collector.found for x in values]

    marks = _marks_in(graph)
    return graph.derived("marks", lambda: graph_of(function, graph.input_types)) if marks else graph, marks


def marked_again(marks: Sequence[Mark], results: Sequence[Array]) -> list[Array]:
    """Marks the results that `returning_marks` has added, and gives the others."""
    sizes = [mark.size for mark in marks]
    own, *values, _ = cut(results, len(results) - sum(sizes), *sizes)
    for mark, arrays in zip(marks, values):
        mark_p.bind(*arrays, mark=mark)
    return own


def levels() -> list[int]:
    """Those of the collectors that an operation would reach now."""
    return [trace.level for trace in in_progress() if isinstance(trace, Collector) and trace.level is not None]


def marked(value: Any, path: str, level: int) -> Any:
    """`value`, a pytree, after it has been sent to the collector of `level`."""
    arrays, skeleton = split(value)
    mark = Mark(path, level, skeleton, len(arrays))
    if level not in levels():
        _stray(mark=mark)
    mark_p.bind(*arrays, mark=mark)
    return value
