"""A carry that only sums over a batch is summed after its loop, so that the examples are independent within it.

That is how the gradient of a shared bias or coefficient stops keeping a loop from being distributed:

    for t: g += sum(d[t], axis=0)   ->   for t: h += d[t];  g += sum(h, axis=0)
"""

from collections.abc import Mapping
from typing import Any

from murni.compiler.cpu import cost_model
from murni.compiler.rewriting import Rewriter, Rules, use_counts
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Atom, Graph, Op, Var, all_ops, pruned
from murni.core.lists import cut, drop, keep, merge
from murni.primitives.arithmetic import add
from murni.primitives.control import bind_scan, scan_p
from murni.primitives.reductions import reduce_p
from murni.primitives.shapes import reshape, reshape_p, zeros

RULES = Rules()


def _sums(old: Var, new: Atom, producers: Mapping[Var, Op], uses: Mapping[Var, int]) -> list[Op]:
    """The reductions that `new` adds to `old`, if it adds nothing else and nothing else needs any of them."""
    found, pending = [], [new]
    while pending:
        if type(atom := pending.pop()) is not Var or uses[atom] != 1 or atom.type.size != old.type.size:
            return []
        op = producers.get(atom)
        if op and op.primitive in (add, reshape_p):
            pending += op.inputs
        elif op and op.primitive is reduce_p and op.params["kind"] == "sum" and 0 in op.params["axes"]:
            found.append(op)
        elif atom is not old:
            return []
    sizes = (op.inputs[0].type for op in found)
    is_cheap = all(type.size >= cost_model.LAYOUT_ELEMENTS and type.nbytes <= cost_model.CACHED_BYTES for type in sizes)
    return found if is_cheap and _reaches(new, old, producers) and old.type.dtype not in dtypes.HALVES else []


def _reaches(atom: Atom, old: Var, producers: Mapping[Var, Op]) -> bool:
    op = producers.get(atom) if type(atom) is Var else None
    if op and op.primitive in (add, reshape_p):
        return any(_reaches(operand, old, producers) for operand in op.inputs)
    return atom is old


def _delayed(body: Graph, constants: int, carries: int) -> list[list[Op]]:
    uses, producers = use_counts(body.ops, body.outputs), {var: op for op in body.ops for var in op.outputs}
    return [_sums(old, new, producers, uses) for old, new in zip(body.inputs[constants:], body.outputs[:carries])]


@RULES.on(scan_p)
def sum_after_loop(_: Rewriter, *operands: Array, body: Graph, constants: int, carries: int, **params: Any) -> Any:
    terms = _delayed(body, constants, carries)
    if not any(delayed := [bool(found) for found in terms]):
        return None
    reductions = [op for found in terms for op in found]
    totals = [Var(op.inputs[0].type) for op in reductions]
    additions = [Op(add, [old, op.inputs[0]], {}, [Var(old.type)], op.source) for old, op in zip(totals, reductions)]
    fixed, state, sequences = cut(operands, constants, carries)
    before, carried, after = cut(body.inputs, constants, carries)
    outputs = [*(op.output for op in additions), *drop(body.outputs[:carries], delayed), *body.outputs[carries:]]
    graph = pruned(Graph([*before, *totals, *drop(carried, delayed), *after], body.ops + additions, outputs))
    initial = [*(zeros(total.type) for total in totals), *drop(state, delayed)]
    sums, kept, ys = cut(bind_scan(graph, fixed, initial, sequences, **params), len(totals), delayed.count(False))
    results = []
    for result, found in keep([*zip(state, terms)], delayed):
        for op in found:
            result = add(result, reshape(op.apply([sums.pop(0)])[0], result.shape))
        results.append(result)
    return merge(delayed, results, kept) + ys


def sum_after_loops(graph: Graph) -> Graph:
    scans = (op.params for op in all_ops(graph) if op.primitive is scan_p)
    may_fire = any(any(_delayed(own["body"], own["constants"], own["carries"])) for own in scans)
    return RULES(graph) if may_fire else graph
