"""Rewrites of operations that the CPU lacks, or does badly as they stand.

add(x: float16, y: float16)   ->  float16(add(float32(x), float32(y)))
"""

from typing import Any

from murni.compiler.cpu.graph import sorts
from murni.compiler.rewriting import Rewriter, Rules
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.graph import Graph, Op, all_ops
from murni.primitives.arithmetic import mul
from murni.primitives.base import zero
from murni.primitives.elementwise import ELEMENTWISE, bitcast_p, convert, convert_p, select, select_p
from murni.primitives.indexing import dynamic_update_slice_p, scatter_p
from murni.primitives.products import Labels, dot_p
from murni.primitives.reductions import cumulative_p, reduce_p
from murni.primitives.shapes import full, reshape, transpose
from murni.primitives.slicing import pad

RULES = Rules(sorts.RULES)


@RULES.on(*(ELEMENTWISE - {select_p, bitcast_p, convert_p}), reduce_p, cumulative_p, dot_p)
def widen_halves(rewriter: Rewriter, *operands: Array, **params: Any) -> Array | None:
    """Every result is rounded back, so a value has the same bits whether it is stored or recomputed."""
    primitive, dtype = rewriter.primitive, operands[0].dtype
    if dtype not in dtypes.HALVES:
        return None
    result = primitive.bind(*(convert(operand, dtypes.float32) for operand in operands), **params)
    return convert(result, dtype) if result.dtype == dtypes.float32 else result


@RULES.on(scatter_p)
def widen_scatter(rewriter: Rewriter, x: Array, updates: Array, *indices: Array, **params: Any) -> Array | None:
    if x.dtype not in dtypes.HALVES or params["combine"] == "set":
        return None
    return convert(
        scatter_p.bind(convert(x, dtypes.float32), convert(updates, dtypes.float32), *indices, **params), x.dtype
    )


@RULES.on(dot_p)
def outer_product(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
    """A product that sums nothing is elementwise."""
    *sides, result = labels
    if not set(sides[0]) <= set(result):
        return None
    aligned = []
    for operand, own in zip((x, y), sides):
        ordered = transpose(operand, [own.index(label) for label in result if label in own])
        aligned.append(reshape(ordered, [operand.shape[own.index(label)] if label in own else 1 for label in result]))
    return mul(*aligned)


@RULES.on(dynamic_update_slice_p)
def large_static_update(rewriter: Rewriter, x: Array, update: Array, *starts: Any) -> Array | None:
    """Replacing most of an array is one pass that writes all of it, and may read the old values anywhere."""
    if 2 * update.size < x.size or not all(type(start) is Concrete for start in starts):
        return None
    slack = [whole - size for whole, size in zip(x.shape, update.shape)]
    padding = [(before := min(max(int(start), 0), room), room - before, 0) for start, room in zip(starts, slack)]
    filler = zero(x.dtype)
    return select(pad(full(update.shape, True, dtypes.bool_), False, padding), pad(update, filler, padding), x)


def legalize(graph: Graph) -> Graph:
    """Apply these rules, unless a glance shows that none can fire."""

    def may_fire(op: Op) -> bool:
        if op.primitive is dot_p and set(op.params["labels"][0]) <= set(op.params["labels"][2]):
            return True
        return op.primitive in (dynamic_update_slice_p, scatter_p, *sorts.RULES.table) or any(
            atom.type.dtype in dtypes.HALVES for atom in op.inputs
        )

    return RULES(graph) if any(map(may_fire, all_ops(graph))) else graph
