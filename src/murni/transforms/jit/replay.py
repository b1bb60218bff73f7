"""Recording an eager call as a graph, to replay it without the dispatch that costs more than its arithmetic.

A replay runs the graph's NumPy evaluations in a straight line. Its leading operations whose results IEEE 754 fixes are
compiled if they are many or slow. Either way the results have the bits of an ordinary call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni import compiler
from murni.core import dtypes, settings
from murni.core.array import Array, Concrete
from murni.core.graph import Atom, Graph, Op, Var, pruned, variables
from murni.core.primitive import Primitive
from murni.core.staging import StagingTrace
from murni.core.tracing import Params
from murni.primitives.arithmetic import uncontracted

_SMALL = 4096  # Elements. Beyond this, dispatch is a small part of NumPy's time.
_MOVES = {"bitcast", "broadcast", "concatenate", "gather", "reshape", "reverse", "select", "slice", "transpose"}
_ROUNDED_ALIKE = {"abs", "add", "ceil", "convert", "div", "floor", "mul", "neg", "rem", "round", "stop_gradient", "sub"}
_ROUNDED_ALIKE |= {"eq", "le", "lt", "ne"}
_SLOW_IN_NUMPY = {"argsort", "gather", "threefry"}
_MANY = 5


class _Recording(StagingTrace):
    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive.is_composite and primitive.expand:
            return primitive.expand(*operands, **params)
        return super().process(primitive, operands, params)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        return call.function(*operands)  # Nothing differentiates a replay.


def record(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], largest: int
) -> Callable[..., Array] | None:
    """A function of the arguments' buffers, or None. It may have arrays of up to `largest` elements if it compiles."""
    values = [*args, *kwargs.values()]
    try:
        with _Recording() as trace:
            given = [trace.new_input(value.type) if type(value) is Concrete else value for value in values]
            result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
            if not isinstance(result, Array) or (result.type.weak and dtypes.is_inexact(result.dtype)):  # See `digits`.
                return None
            graph = pruned(trace.finish([result])[0])
    except (TypeError, ValueError, IndexError):  # It needs the values, as when an array serves as an axis or a size.
        return None
    if not graph.ops or graph.effects or any(op.primitive.multiple for op in graph.ops):
        return None
    size = max(var.type.size for var in [*graph.inputs, *(op.output for op in graph.ops)])
    if size <= _SMALL:
        return _straight_line(_folded(graph))
    return _straight_line(graph) if size <= largest and _worth_compiling(graph) else None


def _folded(graph: Graph) -> Graph:
    """`graph` with the operations on constants alone done now."""
    done: dict[Any, Atom] = {}

    def resolved(atoms: Sequence[Atom]) -> list[Atom]:
        return [done.get(atom, atom) if type(atom) is Var else atom for atom in atoms]

    ops = []
    for op in graph.ops:
        if variables(inputs := resolved(op.inputs)):
            ops.append(Op(op.primitive, inputs, op.params, op.outputs, None))
        else:
            done[op.output] = op.primitive.bind(*inputs, **op.params)
    return Graph(graph.inputs, ops, resolved(graph.outputs))


def _is_exact(op: Op) -> bool:
    found = {atom.type.dtype for atom in [*op.inputs, op.output]}
    name = op.primitive.name
    if name in _ROUNDED_ALIKE or op.params.get("kind") in ("max", "min"):
        return all(dtype not in dtypes.NARROW_FLOATS and dtype.kind != "c" for dtype in found)
    return found.isdisjoint(dtypes.NARROW_FLOATS) and (name in _MOVES or not any(map(dtypes.is_inexact, found)))


def _worth_compiling(graph: Graph) -> list[Op]:
    """The exact operations that depend on no other kind, if compiling them saves time."""
    ready, ops = set(graph.inputs), []
    for op in graph.ops:
        if _is_exact(op) and ready.issuperset(variables(op.inputs)):
            ready.add(op.output)
            ops.append(op)
    repays = len(ops) >= _MANY or any(op.primitive.name in _SLOW_IN_NUMPY for op in ops)
    return ops if repays and not settings.current().disable_jit else []


def _straight_line(graph: Graph) -> Callable[..., Array]:
    """A Python function from the buffers of the inputs to the result. Its text holds generated names only."""
    names: dict[int, str] = {}
    scope: dict[str, Any] = {"__name__": __name__, "asarray": np.asarray, "Concrete": Concrete}

    def name(value: Any) -> str:
        found = names.setdefault(id(value), f"v{len(names)}")
        if type(value) is not Var:
            scope[found] = value.buffer if type(value) is Concrete else value
        return found

    def listed(atoms: Sequence[Atom]) -> str:
        return "".join(f"{name(atom)}, " for atom in atoms)

    lines, compiled, (result,) = [f"def replay({listed(graph.inputs)}):"], _worth_compiling(graph), graph.outputs
    rest = [op for op in graph.ops if op not in compiled]
    if compiled:
        used = set(variables([result, *(atom for op in rest for atom in op.inputs)]))
        outputs = [op.output for op in compiled if op.output in used]
        run = compiler.executable(uncontracted(Graph(graph.inputs, compiled, outputs))).run
        lines.append(f"{listed(outputs)}= {name(run)}(({listed(graph.inputs)}))")
    for op in rest:
        evaluate = functools.partial(op.primitive.evaluate, **op.params) if op.params else op.primitive.evaluate
        value = f"{name(evaluate)}({listed(op.inputs)})"
        lines.append(f"{name(op.output)} = asarray({value}, {name(op.output.type.dtype)})")
    lines.append(f"return Concrete({name(result)}, {name(result.type)})")
    exec(compile("\n    ".join(lines), "<murni replay>", "exec"), scope)
    return np.errstate(all="ignore")(scope["replay"]) if rest else scope["replay"]
