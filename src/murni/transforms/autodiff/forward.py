"""Forward mode: every value travels with its tangent. A tangent of None is zero."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core.array import Array
from murni.core.graph import Graph
from murni.core.lists import Flags, cut, either, keep, present, spread
from murni.core.primitive import Primitive
from murni.core.source import at, user_source
from murni.core.staging import graph_of
from murni.core.tracing import Params, Trace, Tracer, under
from murni.primitives.shapes import instantiate

Tangents = Sequence[Array | None]


class Dual(Tracer):
    __slots__ = ("primal", "tangent")

    def __init__(self, trace: Trace, primal: Array, tangent: Array) -> None:
        self.owner, self.type, self.primal, self.tangent = trace, primal.type, primal, tangent

    def known_value(self) -> Array:
        return self.primal

    def __repr__(self) -> str:
        return f"Differentiated<{self.primal!r}>"


class ForwardTrace(Trace):
    name = "differentiation"

    def pack(self, primals: Sequence[Array], tangents: Tangents) -> list[Array]:
        return [x if t is None else Dual(self, x, t) for x, t in zip(primals, tangents, strict=True)]

    def unpack(self, values: Sequence[Any]) -> tuple[list[Array], list[Array | None]]:
        primals, tangents = [], []
        for value in values:
            own = type(value) is Dual and value.owner is self
            primals.append(value.primal if own else value)
            tangents.append(value.tangent if own else None)
        return primals, tangents

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        primals, tangents = self.unpack(operands)
        with under(self.parent):
            if not any(present(tangents)):
                return self.parent.process(primitive, primals, params)
            if primitive.jvp is None:
                raise NotImplementedError(f"{primitive.name} has no derivative. Give it a jvp rule.{at(user_source())}")
            result, tangent = primitive.jvp(primals, tangents, **params)
        if primitive.multiple:
            return self.pack(result, tangent)
        return result if tangent is None else Dual(self, result, tangent)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        primals, tangents = self.unpack(operands)
        with under(self.parent):
            if not any(present(tangents)):
                return self.parent.process_custom(call, primals)
            return self.pack(*call.jvp(primals, tangents, ()))


def push_forward(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Tangents
) -> tuple[list[Array], list[Array | None]]:
    with ForwardTrace() as trace:
        return trace.unpack(function(*trace.pack(primals, tangents)))


def jvp_graph(graph: Graph, moving: Flags, forced: Flags | None = None) -> tuple[Graph, list[bool]]:
    """A graph from the inputs and the tangents of the `moving` ones, to the outputs and their tangents.

    Also says which outputs have a tangent: those that need one, and the `forced` ones.
    """
    wanted = forced or [False] * len(graph.outputs)

    def make() -> tuple[Graph, list[bool]]:
        flags: list[bool] = []

        def function(*arguments: Array) -> list[Array]:
            primals, given = cut(arguments, len(graph.inputs))
            results, tangents = push_forward(graph, primals, spread(moving, given))
            flags.extend(either(present(tangents), wanted))
            return results + [instantiate(t, x.type) for x, t in keep(zip(results, tangents), flags)]

        return graph_of(function, graph.input_types + keep(graph.input_types, moving)), flags

    return graph.derived(("jvp", tuple(moving), tuple(wanted)), make)
