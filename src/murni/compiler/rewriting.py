"""The engine of graph passes: replay a graph through named rules, folding constants and sharing equal operations."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from murni.core.array import Array, Concrete
from murni.core.errors import InconclusiveDimensionOperation, VerificationError
from murni.core.graph import Graph, Op, Var, map_subgraphs, pruned, variables
from murni.core.primitive import Effect, Primitive, Rule
from murni.core.staging import Staged, StagingTrace
from murni.core.tracing import EAGER, Params, under
from murni.primitives.shapes import broadcast_p, zeros

FOLDED_SIZE = 16  # A constant with more elements than this is an argument of the compiled function.


class Rules:
    """Rewrites by primitive. A rule gets (rewriter, *operands, **params) and gives the results, or None to pass."""

    def __init__(self, *included: "Rules") -> None:
        self.table: dict[Primitive, list[Rule]] = defaultdict(list)
        self.early: set[Rule] = set().union(*(other.early for other in included))
        for other in included:
            for primitive, rules in other.table.items():
                self.table[primitive] += rules

    def on(self, *primitives: Primitive, early: bool = False) -> Callable[[Rule], Rule]:
        """An `early` rule sees an operation before the graphs inside it are rewritten."""

        def register(rule: Rule) -> Rule:
            if early:
                self.early.add(rule)
            for primitive in primitives:
                self.table[primitive].append(rule)
            return rule

        return register

    def __call__(self, graph: Graph) -> Graph:
        """`graph` rewritten, and the graphs inside it."""

        def make() -> Graph:
            with Rewriter(self) as rewriter:
                rewriter.old_uses = use_counts(graph.ops, graph.outputs)
                results = graph.run([*map(rewriter.new_input, graph.input_types)], rewriter.replay)
                result, captured = rewriter.finish(results)
            if captured:
                raise VerificationError(f"A rewrite used a {captured[0].type} value from outside its graph.")
            result = pruned(result)
            return result.derived(self, lambda: result)

        return graph.derived(self, make)


def once_a_graph(run: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """A pass that does its work once for a graph that several operations hold, which then still share it."""
    return functools.wraps(run)(lambda graph: graph.derived(run, lambda: run(graph)))


class Made(NamedTuple):
    """How a value was computed."""

    primitive: Primitive
    operands: list[Array]
    params: Params


class Rewriter(StagingTrace):
    def __init__(self, rules: Rules) -> None:
        super().__init__("the compiler")
        self.rules = rules
        self.primitive: Primitive  # The one whose rule is running.
        self.producers: dict[Var, Made] = {}
        self.closed: dict[Var, int] = {}  # Variables that depend on no input, and which of `ops` makes each.
        self.old_uses: dict[Var, int] = {}
        self._uses: dict[Var, int] = defaultdict(int)
        self._shared: dict[Any, Any] = {}

    def replay(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        results = op.apply(operands)
        for old, new in zip(op.outputs, results):
            if type(new) is Staged:
                self._uses[new.variable] += self.old_uses[old]
        return results

    def used_once(self, value: Array) -> bool:
        """Whether `value` had one use before this pass. That is a guide to what pays, not a fact to rely on."""
        return type(value) is Staged and self._uses[value.variable] == 1

    def is_shared(self, value: Array) -> bool:
        """Whether `value` had several uses before this pass. One that a rule has made on its way has had none."""
        return type(value) is Staged and self._uses[value.variable] > 1

    def made(self, value: Array, *primitives: Primitive) -> Made | None:
        """How `value` was computed, if by one of `primitives` (or by any, if none is named)."""
        found = self.producers.get(value.variable) if type(value) is Staged else None
        return found if found and (not primitives or found.primitive in primitives) else None

    def uniform(self, value: Array) -> Concrete | None:
        """The scalar that every element of `value` is known to be."""
        if repeated := self.made(value, broadcast_p):
            value = repeated.operands[0]
        if type(value) is not Concrete or not value.size:
            return None
        if not value.ndim:
            return value
        first = value.buffer.reshape(-1)[:1]
        same = value.size == 1 or value.buffer.tobytes() == first.tobytes() * value.size
        return Concrete(first.reshape(()), value.type.with_shape(())) if same else None

    def equals(self, value: Array, number: Any) -> bool:
        constant = self.uniform(value)
        return constant is not None and constant.dtype.names is None and bool(constant.buffer == number)

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive.multiple:
            for rule in filter(self.rules.early.__contains__, self.rules.table.get(primitive, ())):
                if (result := self.attempt(rule, primitive, operands, params)) is not None:
                    return result
            params = map_subgraphs(params, self.rules)
        else:
            type = primitive.infer(*[operand.type for operand in operands], **params)
            if type.size == 0 and primitive is not broadcast_p:
                return zeros(type)
            is_known = operands and all(isinstance(operand, Concrete) for operand in operands) and not type.is_symbolic
            if is_known and type.size <= FOLDED_SIZE and primitive.effects is Effect.NONE:
                with under(EAGER):
                    return EAGER.process(primitive, operands, params)
        for rule in self.rules.table.get(primitive, ()):
            if (result := self.attempt(rule, primitive, operands, params)) is not None:
                return result
        return self.share(primitive, operands, params)

    def attempt(self, rule: Rule, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """A rule that holds only for some values of a symbolic size is left out."""
        self.primitive = primitive
        try:
            return rule(self, *operands, **params)
        except InconclusiveDimensionOperation:
            return None

    def share(self, primitive: Primitive, operands: Sequence[Any], params: Params) -> Any:
        """Record an operation, unless an equal one has been."""
        key = (primitive, *map(identity, operands), *params.items())
        if key in self._shared:
            return self._shared[key]
        result = self.record(primitive, operands, params)
        if not primitive.multiple:
            self.producers[result.variable] = Made(primitive, list(operands), params)
            if primitive.name != "constant" and all(map(self.closed.__contains__, variables(self.ops[-1].inputs))):
                self.closed[result.variable] = len(self.ops) - 1
        elif not result or self.ops[-1].effects is not Effect.NONE or primitive.name == "barrier":
            return result
        self._shared[key] = result
        return result


def identity(value: Any) -> Any:
    """Equal for two values only if they are provably the same."""
    return value.variable if type(value) is Staged else (value.type.strong, value.buffer.tobytes())


def use_counts(ops: Iterable[Op], outputs: Iterable[Any]) -> dict[Var, int]:
    counts: dict[Var, int] = defaultdict(int)
    for var in variables([*outputs, *(atom for op in ops for atom in op.inputs)]):
        counts[var] += 1
    return counts
