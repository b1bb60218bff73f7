"""Jaxprs, as views of Murni's graphs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from murni.compat import _views
from murni.compat._core import get_aval
from murni.compat._primitives import Primitive
from murni.core.array import Array, Concrete, as_array
from murni.core.graph import Atom, Graph, Op, Var, map_subgraphs
from murni.core.primitive import context
from murni.core.printing import format_graph
from murni.core.staging import StagingTrace, graph_of, innermost_staging
from murni.core.tracing import EAGER, Params
from murni.transforms.arguments import Function, Selection, like
from murni.transforms.batching.vmap import vmap
from murni.transforms.guards.closures import in_progress
from murni.transforms.shapes import Traced

__all__ = [
    "Atom", "ClosedJaxpr", "DropVar", "Jaxpr", "JaxprEqn", "Literal", "Var", "eval_jaxpr", "jaxpr_as_fun",
    "jaxprs_in_params", "new_jaxpr_eqn", "subjaxprs",
]  # fmt: skip


class Literal:
    def __init__(self, val: Any, aval: Any = None) -> None:
        self.val, self.aval = val, aval or get_aval(val)


class DropVar(Var):
    """JAX's mark of an unused result. Murni gives those ordinary variables."""


Operand = Var | Literal


@dataclasses.dataclass(eq=False)
class JaxprEqn:
    invars: list[Operand]
    outvars: list[Var]
    primitive: Primitive
    params: Params
    effects: frozenset[Any] = frozenset()
    source_info: Any = None

    replace = dataclasses.replace


def new_jaxpr_eqn(*fields: Any) -> JaxprEqn:
    return JaxprEqn(*fields[:6])


def _operands(atoms: Sequence[Atom]) -> list[Operand]:
    return [atom if isinstance(atom, Var) else Literal(atom) for atom in atoms]


def _effects(holder: Op | Graph) -> frozenset[Any]:
    return frozenset(holder.effects & type(holder.effects).ORDERED)


def equations(op: Op) -> Iterator[JaxprEqn]:
    for primitive, inputs, outputs, params in _views.steps(op):
        params = map_subgraphs(params, lambda graph: ClosedJaxpr(Jaxpr.of(graph), []))  # type: ignore[arg-type,return-value]
        if primitive is _views.PRIMITIVES["remat_p"]:
            params["jaxpr"] = params["jaxpr"].jaxpr
        yield JaxprEqn(_operands(inputs), list(outputs), primitive, params, _effects(op), op.source)


def interpret(
    eqns: Sequence[JaxprEqn], values: dict[Var, Any], outputs: Sequence[Operand], apply: Callable[..., Any]
) -> list[Any]:
    """The values of `outputs`, where `apply(primitive, operands, params)` gives the result of each equation."""

    def read(operands: Sequence[Operand]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in operands]

    for eqn in eqns:
        result = apply(eqn.primitive, read(eqn.invars), eqn.params)
        values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
    return read(outputs)


class Jaxpr:
    """A list of equations and the graph that they mean. Either is given, and the other is made when it is needed."""

    def __init__(
        self,
        constvars: Sequence[Var],
        invars: Sequence[Var],
        outvars: Sequence[Operand],
        eqns: Sequence[JaxprEqn] | None,
        effects: Any = None,
        debug_info: Any = None,
    ) -> None:
        self.constvars, self.invars, self.outvars = list(constvars), list(invars), list(outvars)
        self.debug_info = debug_info
        if eqns is not None:
            self.eqns = list(eqns)

    @classmethod
    def of(cls, graph: Graph, captures: int = 0) -> "Jaxpr":
        """The view of a graph whose first `captures` inputs are its constants."""
        self = cls(graph.inputs[:captures], graph.inputs[captures:], _operands(graph.outputs), None)
        self.graph = graph
        return self

    @functools.cached_property
    def eqns(self) -> list[JaxprEqn]:
        return [eqn for op in self.graph.ops for eqn in equations(op)]

    @functools.cached_property
    def graph(self) -> Graph:
        inputs = self.constvars + self.invars

        def function(*args: Array) -> list[Array]:
            results = interpret(self.eqns, dict(zip(inputs, args)), self.outvars, lambda p, xs, kw: p.bind(*xs, **kw))
            return [*map(as_array, results)]

        return graph_of(function, [var.type for var in inputs])

    @property
    def effects(self) -> frozenset[Any]:
        return _effects(self.graph)

    def replace(self, **changes: Any) -> "Jaxpr":
        return Jaxpr(**{name: getattr(self, name) for name in ("constvars", "invars", "outvars", "eqns")} | changes)

    def pretty_print(self, **style: Any) -> str:
        return format_graph(self.graph)

    __repr__ = pretty_print


class ClosedJaxpr:
    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        self.jaxpr = jaxpr
        self.consts = self.literals = list(consts)

    in_avals = property(lambda self: [var.aval for var in self.invars])
    out_avals = property(lambda self: [x.aval for x in self.outvars])
    constvars, effects, eqns, invars, outvars, pretty_print = (
        property(lambda self, name=name: getattr(self.jaxpr, name))  # type: ignore[misc]
        for name in ("constvars", "effects", "eqns", "invars", "outvars", "pretty_print")
    )

    def replace(self, *, jaxpr: Jaxpr | None = None, consts: Sequence[Any] | None = None) -> "ClosedJaxpr":
        return ClosedJaxpr(jaxpr or self.jaxpr, self.consts if consts is None else consts)

    def __repr__(self) -> str:
        return repr(self.jaxpr)


def jaxprs_in_params(params: Params) -> Iterator[Jaxpr]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Jaxpr | ClosedJaxpr):
                yield item if isinstance(item, Jaxpr) else item.jaxpr


def subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    return (inner for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any, propagate_source_info: bool = True) -> list[Array]:
    return _views.evaluated(jaxpr.graph, [*consts, *args])


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr) -> Function:
    return functools.partial(eval_jaxpr, closed_jaxpr.jaxpr, closed_jaxpr.consts)


def as_if_traced(x: Any) -> Any:
    """Note that an array was made inside a traced function, where JAX would give a tracer for it."""
    if context.trace is not EAGER and type(x) is Concrete and (trace := innermost_staging()):
        trace.folded[id(x.buffer)] = x.buffer
    return x


def _with_outer_tracers(fun: Function) -> Function:
    """What enclosing traces made would be tracers in JAX, and so become constants of the jaxpr.

    Libraries rely on that: they pass the constants of one jaxpr to another of the same function.
    """

    @functools.wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        own, *outer = in_progress()
        assert isinstance(own, StagingTrace)
        own.opaque = {key: data for trace in outer for key, data in getattr(trace, "folded", {}).items()}
        return fun(*args, **kwargs)

    return call


def trace_closed(fun: Function, static: Selection, args: Any, kwargs: Any) -> tuple[ClosedJaxpr, Traced]:
    """What `murni.make_jaxpr` gives for arguments like these, and before that its view as a jaxpr."""
    traced = Traced(_with_outer_tracers(fun), static, args, kwargs, "make_jaxpr")
    return ClosedJaxpr(Jaxpr.of(traced.graph, len(traced.captured)), traced.captured), traced


def _within(axis_env: Sequence[tuple[Any, int]], function: Function) -> Any:
    """What `function()` gives while these axes are named."""
    if not axis_env:
        return function()
    (name, size), results = axis_env[0], []
    vmap(lambda: results.append(_within(axis_env[1:], function)), axis_name=name, axis_size=size)()
    return results[0]


def make_jaxpr(
    fun: Function,
    static_argnums: int | Sequence[int] = (),
    axis_env: Sequence[tuple[Any, int]] | None = None,
    return_shape: bool = False,
) -> Function:
    """`murni.make_jaxpr`, as a jaxpr. `axis_env` has the name and the size of each axis that collectives refer to."""
    static = Selection(fun, static_argnums)

    @like(fun)
    def trace(*args: Any, **kwargs: Any) -> Any:
        closed, traced = _within(list(axis_env or ()), lambda: trace_closed(fun, static, args, kwargs))
        return (closed, traced.out_info) if return_shape else closed

    return trace
