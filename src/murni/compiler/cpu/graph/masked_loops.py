"""Marks loops over examples that stop apart, as `vmap` makes of a `while_loop`, while they are easy to recognise.

Such a loop runs while any example is active, and leaves the others as they are, in every carry that is read afterwards.
So a block of examples may stop as soon as its own are done (`passes/distribute.py`).

    while any(active): x = where(active, f(x), x); active &= g(x)   ->   while masked_test(any(active)): the same
"""

from collections.abc import Sequence

from murni.compiler.rewriting import once_a_graph, use_counts
from murni.core.graph import Atom, Graph, Op, Var, all_ops, map_subgraphs
from murni.core.primitive import Primitive
from murni.primitives.control import while_p
from murni.primitives.elementwise import and_, select_p
from murni.primitives.reductions import reduce_p
from murni.primitives.shapes import broadcast_p, reshape_p, transpose_p

masked_test_p = Primitive("masked_test", lambda going: going, lambda going: going)


def _is_masked(is_read: Sequence[bool], test: Graph, body: Graph, constants: int) -> bool:
    if [(op.primitive, op.params.get("kind")) for op in test.ops] != [(reduce_p, "or")]:
        return False
    (reduction,), producers = test.ops, {id(var): op for op in body.ops for var in op.outputs}
    flags = [own for own, var in zip(body.inputs, test.inputs) if var is reduction.inputs[0]]

    def is_active(atom: Atom) -> bool:
        while (op := producers.get(id(atom))) and op.primitive in (broadcast_p, reshape_p, transpose_p):
            atom = op.inputs[0]
        return atom is flags[0]

    def is_kept(old: Var, new: Atom) -> bool:
        if (op := producers.get(id(new))) is None:
            return new is old
        if op.primitive is and_:
            return old is flags[0] and any(atom is old for atom in op.inputs)
        return op.primitive is select_p and is_active(op.inputs[0]) and op.inputs[2] is old

    is_tested = bool(flags) and test.outputs[0] is reduction.output
    carries = zip(body.inputs[constants:], body.outputs, is_read)
    return is_tested and all(is_kept(old, new) for old, new, read in carries if read or old is flags[0])


@once_a_graph
def mark_masked_loops(graph: Graph) -> Graph:
    if not any(op.primitive is while_p for op in all_ops(graph)):
        return graph
    ops, uses = [], use_counts(graph.ops, graph.outputs)
    for op in graph.ops:
        if op.primitive.multiple:
            params = map_subgraphs(op.params, mark_masked_loops)
            if op.primitive is while_p and _is_masked([var in uses for var in op.outputs], **params):
                test = params["test"]
                mark = Op(masked_test_p, test.outputs, {}, [Var(test.output_types[0])], op.source)
                params["test"] = Graph(test.inputs, [*test.ops, mark], mark.outputs)
            op = Op(op.primitive, op.inputs, params, op.outputs, op.source)
        ops.append(op)
    return Graph(graph.inputs, ops, graph.outputs)
