"""Recording a Python function as a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import blame, settings  # noqa: F401 (it defines a hook)
from murni.core.array import Array, Borrowed, Concrete, NumpyArray
from murni.core.digits import unrounded
from murni.core.graph import Atom, Graph, Op, Var, effects_of
from murni.core.placed import Placed
from murni.core.primitive import Effect, Primitive, context
from murni.core.source import Source, user_source
from murni.core.tracing import EAGER, Params, Trace, Tracer, infer, leaked, under
from murni.core.types import ArrayType

# Arithmetic on constants this small is done while tracing, so it can serve as a shape or a Python condition.
_FOLDED_SIZE = 16


class Staged(Tracer):
    """A variable of the graph that is being recorded."""

    __slots__ = ("source", "variable")

    def __init__(self, trace: Trace, var: Var, source: Source | None = None) -> None:
        self.owner, self.variable, self.type, self.source = trace, var, var.type, source

    def arguments(self) -> list[str]:
        """The paths of the traced function's arguments that this value depends on."""
        trace = self.owner
        assert isinstance(trace, StagingTrace)
        needed = {self.variable}
        for op in reversed(trace.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(atom for atom in op.inputs if isinstance(atom, Var))
        return [name for var, name in zip(trace.inputs, trace.describe_inputs()) if var in needed]

    def origin(self) -> str:
        names = self.arguments()
        made = f"\n  It was made at {self.source.quoted()}" if self.source else ""
        return made + (f"\n  It depends on {', '.join(names[:5])}" if names else "")


def is_suspect(primitive: Primitive, operands: Sequence[Any], folded: Concrete) -> bool:
    """Whether `debug.nans` or `checkify` would report this operation on constants."""
    current = settings.current()
    if (current.nans or "nan" in current.checks) and (folded.buffer != folded.buffer).any():
        return True
    return "div" in current.checks and primitive.name == "div" and not operands[1].buffer.all()


class StagingTrace(Trace):
    """Records every operation. Tracers of enclosing transformations become extra inputs, called captures.

    So do arrays on devices, which as constants would be gathered, and the NumPy arrays that `jit` reads live.
    """

    captures_placed = True
    # The hook that pads the lengths which a graph defines, unless its results have them.
    resolve_lengths: "staticmethod[[Graph], Graph]"

    def __init__(self, name: str = "jit", describe_inputs: Callable[[], Sequence[str]] = tuple) -> None:
        super().__init__()
        self.name, self.describe_inputs = name, describe_inputs
        self.inputs: list[Var] = []
        self.ops: list[Op] = []
        self.captures: dict[Any, tuple[Array, Var]] = {}
        self.folded: dict[int, NumpyArray] = {}  # The data of each result that was computed at once, by its id.
        # The data of the arrays that count as traced here and in inner traces: they are captured, and never folded.
        self.opaque: dict[int, NumpyArray] = outer.opaque if (outer := innermost_staging()) else {}
        self.when_finished: list[Callable[[Graph], None]] = []

    def new_input(self, type: ArrayType) -> Staged:
        self.inputs.append(Var(type))
        return Staged(self, self.inputs[-1])

    def atom(self, value: Any) -> Atom:
        if type(value) is Staged and value.owner is self:
            return value.variable
        if (type(value) is Placed or type(value) is Borrowed) and self.captures_placed:
            return self.capture(value)
        if self.opaque and self.is_opaque(value):
            return self.captures.setdefault((id(value.buffer), value.type), (value, Var(value.type)))[1]
        if isinstance(value, Concrete):
            # A wrapper of its own, so that deleting or donating the user's array leaves the graph whole.
            constant = Concrete(value.buffer, value.type)
            if (twin := unrounded(value)) is not None:
                constant.unrounded = twin if value.type.weak else np.array(twin)  # It may be the user's own array.
            return constant
        if not isinstance(value, Tracer):
            raise TypeError(f"Expected an Array, but got {type(value).__name__}.")
        return self.capture(value)

    def is_opaque(self, value: Any) -> bool:
        return type(value) is Concrete and self.captures_placed and id(value.buffer) in self.opaque

    def capture(self, value: Array) -> Var:
        if id(value) not in self.captures:
            self.captures[id(value)] = value, Var(value.type)
        return self.captures[id(value)][1]

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if self.opaque and any(map(self.is_opaque, operands)):
            return self.record(primitive, operands, params)
        if operands and all(type(operand) is Concrete and operand.type.size <= _FOLDED_SIZE for operand in operands):
            result_type = infer(primitive, [operand.type for operand in operands], params)
            is_small = not primitive.multiple and not result_type.is_symbolic and result_type.size <= _FOLDED_SIZE
            if is_small and primitive.effects is Effect.NONE:
                with under(EAGER):
                    folded = EAGER.process(primitive, operands, params)
                if not is_suspect(primitive, operands, folded):  # Else it stays in the graph, with its line.
                    self.folded[id(folded.buffer)] = folded.buffer
                    return folded
        return self.record(primitive, operands, params)

    def record(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        source = user_source()
        inputs = [self.atom(operand) for operand in operands]
        result_type = infer(primitive, [atom.type for atom in inputs], params, source)
        outputs = [Var(type) for type in result_type] if primitive.multiple else [Var(result_type)]
        if outputs or effects_of(primitive, params):
            self.ops.append(Op(primitive, inputs, params, outputs, source))
        results = [Staged(self, var, source) for var in outputs]
        return results if primitive.multiple else results[0]

    def finish(self, results: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """The graph, whose first inputs are the captures, and the captured values."""
        outputs = [self.atom(result) for result in results]
        captured = self.captures.values()
        graph = Graph([var for _, var in captured] + self.inputs, self.ops, outputs)
        for look in self.when_finished:
            look(graph)
        if graph.effects and Effect.LENGTH in graph.effects:
            graph = self.resolve_lengths(graph)
        return graph, [value for value, _ in captured]


def innermost_staging() -> StagingTrace | None:
    trace = context.trace
    while trace is not EAGER and not isinstance(trace, StagingTrace):
        trace = trace.parent
    return trace if isinstance(trace, StagingTrace) else None


def stage(
    function: Callable[..., Sequence[Array]],
    types: Sequence[ArrayType],
    name: str = "jit",
    describe_inputs: Callable[[], Sequence[str]] = tuple,
    captures_placed: bool = True,
) -> tuple[Graph, list[Array]]:
    """Record `function`, from Arrays to a list of Arrays. Gives the graph and the values it captured."""
    with StagingTrace(name, describe_inputs) as trace:
        trace.captures_placed = captures_placed
        return trace.finish(function(*map(trace.new_input, types)))


def graph_of(function: Callable[..., Sequence[Array]], types: Sequence[ArrayType]) -> Graph:
    """Record a function that captures nothing."""
    graph, captured = stage(function, types, captures_placed=False)
    if captured:
        raise leaked(captured[0])  # type: ignore[arg-type]
    return graph
