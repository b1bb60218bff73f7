"""How operations that hold graphs run outside `jit`: calls compile, and loops do once they are long enough."""

from typing import Any

from murni import compiler
from murni.core import settings
from murni.core.array import NumpyArray
from murni.core.graph import Graph, Op, Var, all_ops
from murni.core.lists import cut
from murni.core.primitive import Primitive
from murni.core.types import ArrayType
from murni.primitives.control import call_p, interpret, interpret_scan, scan_p, while_p

_INTERPRETED_OPS = 2000  # About as many operations as NumPy runs in the time that a small compilation takes.


def _run_compiled(primitive: Primitive, buffers: Any, **params: Any) -> Any:
    inputs = [Var(ArrayType(buffer.shape, buffer.dtype)) for buffer in buffers]
    outputs = [Var(type) for type in primitive.infer(*(var.type for var in inputs), **params)]
    return compiler.executable(Graph(inputs, [Op(primitive, inputs, params, outputs, None)], outputs)).run(
        tuple(buffers)
    )


def _affordable_steps(*graphs: Graph) -> float:
    if settings.current().disable_jit:
        return float("inf")
    return _INTERPRETED_OPS / (1 + sum(1 for graph in graphs for _ in all_ops(graph)))


def _call(*buffers: NumpyArray, body: Graph, name: str) -> Any:
    return interpret(body, buffers) if settings.current().disable_jit else compiler.executable(body).run(buffers)


def _scan(*buffers: NumpyArray, **params: Any) -> Any:
    if params["length"] <= _affordable_steps(params["body"]):
        return interpret_scan(*buffers, **params)
    return _run_compiled(scan_p, buffers, **params)


def _while(*buffers: NumpyArray, test: Graph, body: Graph, constants: int) -> Any:
    (fixed, state), steps = cut(buffers, constants), _affordable_steps(test, body)
    while (steps := steps - 1) >= 0:
        if not interpret(test, fixed + state)[0]:
            return state
        state = interpret(body, fixed + state)
    return _run_compiled(while_p, fixed + state, test=test, body=body, constants=constants)


call_p.define(evaluate=_call)
scan_p.define(evaluate=_scan)
while_p.define(evaluate=_while)
