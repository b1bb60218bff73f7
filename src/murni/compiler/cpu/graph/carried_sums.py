"""A carry that only sums over a batch is summed after its loop, so that the examples are independent within it.

That is how the gradient of a shared bias or coefficient stops keeping a loop from being distributed:

    for t: g += sum(d[t], axis=0)   ->   for t: h += float64(d[t]);  g += float32(sum(h, axis=0))

Terms that cancelled within a step now meet only at the end, so the totals need more digits than the terms have. That
is why a sum of float64 stays as it is.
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
from murni.primitives.bounded_scan import SCANS
from murni.primitives.elementwise import convert, convert_p
from murni.primitives.reductions import reduce_p
from murni.primitives.shapes import reshape, reshape_p, zeros

RULES = Rules()


def _sums(old: Var, new: Atom, producers: Mapping[Var, Op], uses: Mapping[Var, int]) -> list[Op]:
    """The reductions that `new` adds to `old`, if it adds nothing else and nothing else needs any of them."""
    found, pending, is_added = [], [new], False
    while pending:
        if type(atom := pending.pop()) is not Var or uses[atom] != 1 or atom.type.size != old.type.size:
            return []
        op = producers.get(atom)
        if op and op.primitive in (add, reshape_p):
            pending += op.inputs
        elif op and op.primitive is reduce_p and op.params["kind"] == "sum" and 0 in op.params["axes"]:
            found.append(op)
        elif atom is old:
            is_added = True
        else:
            return []
    terms = [op.inputs[0].type for op in found]
    is_batch = all(type.size >= cost_model.CARRIED_TERMS for type in terms)
    is_cheap = sum(type.nbytes for type in terms) <= cost_model.CACHED_BYTES and len(terms) <= cost_model.CARRIED_SUMS
    return found if is_added and is_batch and is_cheap and old.type.dtype == dtypes.float32 else []


def _delayed(body: Graph, constants: int, carries: int) -> list[list[Op]]:
    uses, producers = use_counts(body.ops, body.outputs), {var: op for op in body.ops for var in op.outputs}
    return [_sums(old, new, producers, uses) for old, new in zip(body.inputs[constants:], body.outputs[:carries])]


@RULES.on(*SCANS)
def sum_after_loop(
    rewriter: Rewriter, *operands: Array, body: Graph, constants: int, carries: int, **params: Any
) -> Any:
    primitive, terms = rewriter.primitive, _delayed(body, constants, carries)
    if not any(delayed := [bool(found) for found in terms]):
        return None
    reductions = [op for found in terms for op in found]
    totals = [Var(op.inputs[0].type.with_dtype(dtypes.float64)) for op in reductions]
    widenings = [
        Op(convert_p, op.inputs, {"dtype": dtypes.float64, "weak": False}, [Var(total.type)], op.source)
        for total, op in zip(totals, reductions)
    ]
    additions = [Op(add, [old, op.output], {}, [Var(old.type)], op.source) for old, op in zip(totals, widenings)]
    fixed, state, sequences = cut(operands, constants, carries)
    before, carried, after = cut(body.inputs, constants, carries)
    outputs = [*(op.output for op in additions), *drop(body.outputs[:carries], delayed), *body.outputs[carries:]]
    graph = pruned(
        Graph([*before, *totals, *drop(carried, delayed), *after], body.ops + widenings + additions, outputs)
    )
    initial = [*(zeros(total.type) for total in totals), *drop(state, delayed)]
    looped = primitive.bind(
        *fixed, *initial, *sequences, body=graph, constants=constants, carries=len(initial), **params
    )
    sums, kept, ys = cut(looped, len(totals), delayed.count(False))
    results = []
    for first, found in keep([*zip(state, terms)], delayed):
        result = convert(first, dtypes.float64)
        for op in found:
            result = add(result, reshape(op.apply([sums.pop(0)])[0], result.shape))
        results.append(convert(result, first.dtype))
    return merge(delayed, results, kept) + ys


def sum_after_loops(graph: Graph) -> Graph:
    scans = (op.params for op in all_ops(graph) if op.primitive in SCANS)
    may_fire = any(any(_delayed(own["body"], own["constants"], own["carries"])) for own in scans)
    return RULES(graph) if may_fire else graph
