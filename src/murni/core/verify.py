"""The graph verifier."""

from murni.core.errors import VerificationError
from murni.core.graph import Atom, Graph, Var, subgraphs
from murni.core.printing import format_graph
from murni.core.source import at


def verify(graph: Graph) -> None:
    """Raise unless each variable is defined once, before its uses, with the type that its operation gives."""
    defined: set[Var] = set()

    def fail(problem: str) -> None:
        raise VerificationError(f"{problem}\n{format_graph(graph, sources=True)[:4000]}")

    def define(var: Var) -> None:
        if var in defined:
            fail(f"A {var.type} variable is defined twice.")
        defined.add(var)

    def use(atom: Atom) -> None:
        if isinstance(atom, Var) and atom not in defined:
            fail(f"A {atom.type} variable is used before it is defined.")

    for var in graph.inputs:
        define(var)
    for op in graph.ops:
        for atom in op.inputs:
            use(atom)
        try:
            inferred = op.primitive.infer(*(atom.type for atom in op.inputs), **op.params)
        except (TypeError, ValueError) as error:
            fail(f"{op.primitive.name} rejects its operands: {error}{at(op.source)}")
        expected = [type.strong for type in (inferred if op.primitive.multiple else [inferred])]
        if expected != [var.type.strong for var in op.outputs]:
            fail(f"{op.primitive.name} gives {expected}, not {[var.type for var in op.outputs]}.{at(op.source)}")
        for var in op.outputs:
            define(var)
        for inner in subgraphs(op.params):
            verify(inner)
    for atom in graph.outputs:
        use(atom)
