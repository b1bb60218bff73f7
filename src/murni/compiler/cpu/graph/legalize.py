"""Rewrites of operations that the CPU lacks, or does badly as they stand.

add(x: float16, y: float16)   ->  float16(add(float32(x), float32(y)))
zeros(10).at[i].add(u)        ->  sum(zeros((8, 10)).at[part, i].add(u), axis=0), for many updates
"""

import math
from typing import Any

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.graph import sorts
from murni.compiler.rewriting import Rewriter, Rules
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.graph import Graph, Op, all_ops
from murni.primitives.arithmetic import add, max_, min_, mul, neg, sub
from murni.primitives.base import shifted, zero
from murni.primitives.elementwise import ELEMENTWISE, bitcast_p, convert, convert_p, select, select_p
from murni.primitives.indexing import dynamic_update_slice_p, scatter, scatter_p
from murni.primitives.products import Labels, dot_p
from murni.primitives.reductions import cumulative_p, identity, reduce, reduce_p
from murni.primitives.shapes import broadcast_p, broadcast_to, full, iota, iota_p, reshape, reshape_p, transpose
from murni.primitives.slicing import pad, slice_axis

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


@RULES.on(scatter_p)
def scatter_in_parts(
    rewriter: Rewriter, x: Array, updates: Array, *indices: Array, axes: Any, combine: str, unique: bool
) -> Array | None:
    """Where many updates fall on few places, runs of them fill tables of their own in parallel, to be combined."""
    selection = updates.shape[: updates.ndim - x.ndim + len(axes)]
    kind = {"add": "sum", "max": "max", "min": "min"}.get(combine)
    if kind is None or math.prod(selection) < cost_model.TABLE_SCATTER:
        return None
    if updates.nbytes >= cost_model.WIDE_ROW_BYTES * math.prod(selection):
        return None
    if any(_counts_rows(rewriter, index, len(selection)) for index in indices):  # Threads share out a batch instead.
        return None
    count = selection[0]
    repaid = max(math.prod(selection) * cost_model.TABLE_BYTES, updates.size)
    most = min(repaid // x.nbytes, count, cost_model.MANY_TASKS)
    if most < cost_model.FEW_TASKS:
        return None
    parts = 1 << most.bit_length() - 1
    whole, grid = count - count % parts, (parts, count // parts)
    operands = [updates, *(broadcast_to(index, selection) for index in indices)]
    runs, *places = (reshape(slice_axis(own, 0, 0, whole), grid + own.shape[1:]) for own in operands)
    places.insert(0, iota(dtypes.int32, (parts, *[1] * len(selection)), 0))
    tables = scatter(
        full((parts, *x.shape), identity(kind, x.dtype), x.dtype), runs, places, (0, *shifted(axes)), combine
    )
    if combine == "add" and x.dtype.kind == "f":  # Adding a zero would change an untouched -0.
        total = sub(x, reduce(neg(tables), kind, [0]))
    else:
        total = {"add": add, "max": max_, "min": min_}[combine](x, reduce(tables, kind, [0]))
    if whole == count:
        return total
    rest, *places = (slice_axis(own, 0, whole, count) for own in operands)
    return scatter(total, rest, places, axes, combine)


def _counts_rows(rewriter: Rewriter, index: Array, ndim: int) -> bool:
    rows = index.shape[0] if index.ndim == ndim else 1
    while made := rewriter.made(index, broadcast_p, reshape_p):
        index = made.operands[0]
    return index.size == rows and rewriter.made(index, iota_p) is not None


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
