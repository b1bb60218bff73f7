"""Lengths that depend on data. One lives in the graph that defines it, and is padded away when that is finished."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from murni.compiler.padding import without_lengths
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Atom, Graph, Op, Var, map_subgraphs
from murni.core.primitive import Primitive
from murni.core.sizes import Size
from murni.core.sizes.arithmetic import of_atom, of_terms, terms_of
from murni.core.sizes.polynomials import Symbol
from murni.core.sizes.scopes import RELATIONS, Fact, Scope, scope_of
from murni.core.sizes.substitution import substituted, symbols_of_graph
from murni.core.source import at, user_source
from murni.core.staging import Staged, StagingTrace, graph_of
from murni.core.tracing import concrete_value
from murni.primitives.aligning import aligned
from murni.primitives.elementwise import Elementwise, convert
from murni.primitives.indexing import gather_p
from murni.primitives.shapes import zeros
from murni.primitives.sizes import length_p

_COMPARED_BYTES = 1 << 16
# For a primitive that holds Python functions: those parameters, with `values` in place of the symbols that they see.
REPLAYED_RULES: dict[Primitive, Callable[[Op, dict[Symbol, Any]], dict[str, Any]]] = {}


class _Numbering:
    """Gives equal numbers to values that a trace computes in the same way, so that `x > 0` twice is one mask."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.seen = 0
        self.lengths: dict[tuple[int, Any], Size] = {}

    def number(self, key: Any) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def key(self, atom: Atom) -> Any:
        if isinstance(atom, Var):
            return self.number(atom)
        return atom.type, atom.buffer.tobytes() if atom.nbytes <= _COMPARED_BYTES else id(atom.buffer)

    def of(self, ops: Sequence[Op], var: Var) -> int:
        for op in ops[self.seen :]:
            try:
                made = self.number(op if op.effects else (op.primitive, *map(self.key, op.inputs), *op.params.items()))
            except TypeError:  # A parameter has no hash.
                continue
            self.numbers.update({own: self.number((made, position)) for position, own in enumerate(op.outputs)})
        self.seen = len(ops)
        return self.number(var)


_numberings: "weakref.WeakKeyDictionary[StagingTrace, _Numbering]" = weakref.WeakKeyDictionary()


def length_of(count: Array, bound: Any) -> Any:
    """`count`, which is from zero to `bound`, as a size: an `int` if its value is at hand, and else a symbolic one."""
    if (known := concrete_value(count)) is not None or bound == 0:
        return 0 if known is None else int(known)
    count, source = convert(count, dtypes.int32), user_source()
    size = of_atom(Scope().symbol(f"length_at_line_{source.line}" if source else "length", terms_of(bound)))
    if type(count) is Staged and isinstance(trace := count.owner, StagingTrace):
        numbering = _numberings.setdefault(trace, _Numbering())
        if (found := numbering.lengths.setdefault((numbering.of(trace.ops, count.variable), bound), size)) is not size:
            return found
    length_p.bind(count, size=size)
    return size


def replayed(graph: Graph, values: dict[Symbol, Any], arguments: Sequence[Array]) -> list[Array]:
    """`graph(*arguments)` with `values` in place of its symbols. The lengths that it defines are new ones."""
    values = dict(values)

    def inner(body: Graph) -> Graph:
        if symbols_of_graph(body).isdisjoint(values):
            return body
        return graph_of(lambda *own: replayed(body, values, own), substituted(tuple(body.input_types), values))

    def apply(op: Op, operands: list[Array]) -> Sequence[Array]:
        if op.primitive is length_p:
            (symbol,) = op.params["size"].symbols
            values[symbol] = length_of(operands[0], substituted(of_terms(symbol.bound), values))
            for size, relation in symbol.scope.facts:
                _require(Fact(size.at(values), relation), Fact(size, relation))
            return []
        if op.primitive is gather_p and not operands[0].size:  # As when it is padded. Index checks are separate.
            return [zeros(substituted(op.output.type, values))]
        params = {name: substituted(value, values) for name, value in map_subgraphs(op.params, inner).items()}
        if values and op.primitive in REPLAYED_RULES:
            params |= REPLAYED_RULES[op.primitive](op, values)
        return Op(op.primitive, [], params, [], None).apply(operands)

    return graph.run(arguments, apply)


def _require(fact: Fact, original: Fact) -> None:
    if type(fact.size) is Size:
        scope_of(fact.size.terms).facts.append(fact)
    elif not RELATIONS[fact.relation](fact.size, 0):
        raise ValueError(f"What is computed from this length needs {original}, which fails.{at(user_source())}")


StagingTrace.resolve_lengths = staticmethod(without_lengths)
Elementwise.align = staticmethod(aligned)
