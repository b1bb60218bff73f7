"""`jax.core`: abstract values and jaxprs, as views of Murni's types and graphs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from murni.compat._sharding import NO_MESH
from murni.core import dtypes
from murni.core.array import Array, Concrete, as_array, is_array_like, type_of
from murni.core.errors import ConcretizationTypeError
from murni.core.graph import Atom, Graph, Var
from murni.core.primitive import Effect, Primitive, context
from murni.core.printing import format_graph
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.core.skeleton import FlatFunction, Skeleton
from murni.core.staging import stage
from murni.core.tracing import EAGER, Params, Trace, Tracer, concrete_value, under
from murni.core.types import ArrayType
from murni.transforms.arguments import Function, Selection, argument_paths, like
from murni.transforms.shapes import ShapeDtypeStruct, abstract_split, describe

__all__ = [
    "AbstractValue", "Atom", "ClosedJaxpr", "Jaxpr", "JaxprEqn", "Literal", "ShapedArray", "Tracer", "Var",
    "concrete_or_error", "eval_jaxpr", "find_top_trace", "get_aval", "is_concrete", "jaxpr_as_fun", "mapped_aval",
    "unmapped_aval", "valid_jaxtype",
]  # fmt: skip


class ShapedArray(ShapeDtypeStruct):
    """The type of an array. Unlike Murni's own, it may have the dtype float0."""

    __slots__ = ()

    def __init__(self, shape: Sequence[int], dtype: Any, weak_type: bool = False, *, sharding: Any = None) -> None:
        sharding = sharding or NamedSharding(NO_MESH, PartitionSpec(*[None] * len(shape)))
        super().__init__(shape, dtype, sharding=sharding, weak_type=weak_type)

    def update(self, **changes: Any) -> "ShapedArray":
        return ShapedArray(**{"shape": self.shape, "dtype": self.dtype, "weak_type": self.weak_type} | changes)

    def strip_weak_type(self) -> "ShapedArray":
        return self.update(weak_type=False)

    def to_tangent_aval(self) -> "ShapedArray":
        return self if dtypes.is_inexact(self.dtype) else self.update(dtype=dtypes.float0, weak_type=False)

    def str_short(self, short_dtypes: bool = False) -> str:
        return f"{dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"

    __str__ = str_short

    def __repr__(self) -> str:
        return f"ShapedArray({self}{', weak_type=True' * self.weak_type})"


AbstractValue = ShapedArray


def get_aval(x: Any) -> ShapedArray:
    """The type of an array, of a number, or of anything that describes one."""
    described = isinstance(x, ShapeDtypeStruct | ArrayType) or getattr(x, "dtype", None) is dtypes.float0
    x = x if described else type_of(x)
    return ShapedArray(x.shape, x.dtype, getattr(x, "weak_type", False))


def array_type(aval: Any) -> ArrayType:
    return ArrayType(aval.shape, dtypes.explicit(aval.dtype), getattr(aval, "weak_type", False))


def mapped_aval(size: int, axis: int | None, aval: ShapedArray) -> ShapedArray:
    return aval if axis is None else aval.update(shape=aval.shape[:axis] + aval.shape[axis + 1 :])


def unmapped_aval(size: int, axis: int | None, aval: ShapedArray) -> ShapedArray:
    return aval if axis is None else aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis:]))


def valid_jaxtype(x: Any) -> bool:
    return is_array_like(x)


def is_concrete(x: Any) -> bool:
    return not isinstance(x, Tracer) or concrete_value(x) is not None


def concrete_or_error(force: Any, val: Any, context: str = "") -> Any:
    if not is_concrete(val):
        raise ConcretizationTypeError(f"The value of {val!r} is needed, but it is being traced. {context}")
    while isinstance(val, Tracer):
        val = val.known_value()
    return val if force is None else force(val)


def find_top_trace(_: Any) -> Trace:
    return context.trace


class _CompileTimeTrace(Trace):
    """Computes at once whatever needs no traced value."""

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        at_once = all(isinstance(x, Concrete) for x in operands) and Effect.COLLECTIVE not in primitive.effects
        with under(EAGER if at_once else self.parent):
            return context.trace.process(primitive, operands, params)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        if all(isinstance(x, Concrete) for x in operands):
            return call.function(*operands)
        with under(self.parent):
            return self.parent.process_custom(call, operands)


@contextlib.contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    with contextlib.nullcontext() if context.trace is EAGER else _CompileTimeTrace():
        yield


class Literal:
    def __init__(self, val: Any, aval: Any = None) -> None:
        self.val, self.aval = val, aval or get_aval(val)


class JaxprEqn(NamedTuple):
    invars: list[Var | Literal]
    outvars: list[Var]
    primitive: Primitive
    params: Params


def _operands(atoms: Sequence[Atom]) -> list[Var | Literal]:
    return [atom if isinstance(atom, Var) else Literal(atom) for atom in atoms]


class Jaxpr:
    """A graph whose first `captures` inputs are its constants. Its equations hold Murni's primitives."""

    def __init__(self, graph: Graph, captures: int) -> None:
        self.graph, self.outvars = graph, _operands(graph.outputs)
        self.constvars, self.invars = graph.inputs[:captures], graph.inputs[captures:]

    @functools.cached_property
    def eqns(self) -> list[JaxprEqn]:
        return [JaxprEqn(_operands(op.inputs), list(op.outputs), op.primitive, op.params) for op in self.graph.ops]

    def __repr__(self) -> str:
        return format_graph(self.graph)


class ClosedJaxpr:
    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        self.jaxpr = jaxpr
        self.consts = self.literals = list(consts)
        self.in_avals = [get_aval(var.type) for var in jaxpr.invars]
        self.out_avals = [get_aval(type) for type in jaxpr.graph.output_types]

    @property
    def eqns(self) -> list[JaxprEqn]:
        return self.jaxpr.eqns

    def __repr__(self) -> str:
        return repr(self.jaxpr)


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Array]:
    return jaxpr.graph(*map(as_array, [*consts, *args]))


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr) -> Function:
    return functools.partial(eval_jaxpr, closed_jaxpr.jaxpr, closed_jaxpr.consts)


def trace_closed(fun: Function, static: Selection, args: Any, kwargs: Any) -> tuple[ClosedJaxpr, Skeleton]:
    """The jaxpr of `fun` for arguments like these, and the skeleton of its result."""
    types, arguments = abstract_split(static.hide(args, kwargs))
    flat = FlatFunction(static.call(fun), arguments)
    graph, captured = stage(flat, types, "make_jaxpr", lambda: argument_paths(fun, arguments))
    return ClosedJaxpr(Jaxpr(graph, len(captured)), captured), flat.out


def make_jaxpr(fun: Function, static_argnums: int | Sequence[int] = (), *, return_shape: bool = False) -> Function:
    """A function that gives the graph of `fun` for its arguments, and with `return_shape` its result's shapes too."""
    static = Selection(fun, static_argnums)

    @like(fun)
    def traced(*args: Any, **kwargs: Any) -> Any:
        closed, results = trace_closed(fun, static, args, kwargs)
        return (closed, results.fill(map(describe, closed.jaxpr.graph.output_types))) if return_shape else closed

    return traced
