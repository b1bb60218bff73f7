"""A scatter that adds very many updates to one place does so in float64, and so is as accurate as a long sum.

That doubles the table, so a sample of the indices decides at run time:

    x.at[i].add(u)  ->  cond(some place is crowded, float32(float64(x).at[i].add(u)), x.at[i].add(u))
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.compiler.cpu.cost_model import FLOAT32_TERMS, SAMPLE_BITS
from murni.compiler.rewriting import Rewriter, Rules
from murni.compiler.simplify.loops import hoist_invariants
from murni.compiler.simplify.masks import evaluated
from murni.compiler.simplify.views import unbroadcast
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Graph, all_ops
from murni.core.staging import graph_of
from murni.core.types import Shape
from murni.primitives.arithmetic import add, mul, shift_right_logical
from murni.primitives.control import cond_p, scan_p, while_p
from murni.primitives.elementwise import bitcast, convert, gt
from murni.primitives.indexing import gather, scatter, scatter_p
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast_to, full, iota, reshape

RULES = Rules()
RULES.on(scan_p, while_p)(hoist_invariants)  # Indices that a loop leaves unchanged are sampled once.

_GOLDEN = 0x9E3779B1  # Multiples of it spread evenly over 32 bits, whatever their period.


def _most_collisions(rewriter: Rewriter, indices: Sequence[Array], selection: Shape) -> float:
    """A bound on the updates of one place. Indices that are known now, such as the rows of a batch, lower it."""
    bound, spanned = float(math.prod(selection)), set[int]()
    for index in (unbroadcast(rewriter, index) for index in indices):
        own = {axis for axis, size in enumerate(index.shape, -index.ndim) if size > 1}
        if own.isdisjoint(spanned) and (known := evaluated(rewriter, index)) is not None:
            bound, spanned = bound / index.size * np.unique(known, return_counts=True)[1].max(), spanned | own
    return bound


def _hashed(x: Array, bits: int) -> Array:
    return shift_right_logical(mul(x, _GOLDEN), 32 - bits)


def _is_crowded(indices: Sequence[Array], selection: Shape) -> Array:
    """Places are counted by a hash, so the cost follows the updates and not the table."""
    count = math.prod(selection)
    runs = iota(dtypes.uint32, (count >> SAMPLE_BITS,), 0)
    offsets = _hashed(runs, SAMPLE_BITS)
    sample = add(mul(convert(runs, dtypes.int64), 1 << SAMPLE_BITS), convert(offsets, dtypes.int64))
    place, bits = full((), 0, dtypes.uint32), runs.size.bit_length() - 2
    for index in indices:
        found = gather(reshape(broadcast_to(index, selection), (count,)), [sample], [0])
        place = add(mul(place, _GOLDEN), bitcast(convert(found, dtypes.int32), dtypes.uint32))
    buckets = bitcast(_hashed(place, bits), dtypes.int32)
    counts = scatter(full((1 << bits,), 0, dtypes.int32), full(runs.shape, 1, dtypes.int32), [buckets], [0], "add")
    return gt(reduce(counts, "max", [0]), FLOAT32_TERMS >> SAMPLE_BITS)


def _final(branch: Graph) -> Graph:
    """These rules leave it alone, also when a loop round it is rewritten again."""
    return branch.derived(RULES, lambda: branch)


@RULES.on(scatter_p)
def widen_if_crowded(rewriter: Rewriter, x: Array, updates: Array, *indices: Array, **params: Any) -> Array | None:
    axes, operands = params["axes"], [x, updates, *indices]
    selection = updates.shape[: updates.ndim - x.ndim + len(axes)]
    if params["combine"] != "add" or params["unique"] or dtypes.computed_in(x.dtype) != dtypes.float32:
        return None
    if math.prod(selection) <= FLOAT32_TERMS or _most_collisions(rewriter, indices, selection) <= FLOAT32_TERMS:
        return None

    def plain(*operands: Array) -> list[Array]:
        return [scatter_p.bind(*operands, **params)]

    def wide(table: Array, terms: Array, *places: Array) -> list[Array]:
        return [convert(plain(convert(table, dtypes.float64), convert(terms, dtypes.float64), *places)[0], x.dtype)]

    if math.prod(selection) > FLOAT32_TERMS * math.prod(x.shape[axis] for axis in axes):
        return wide(*operands)[0]
    branches = tuple(_final(graph_of(branch, [operand.type for operand in operands])) for branch in (plain, wide))
    choice = convert(_is_crowded(indices, selection), dtypes.int32)
    return rewriter.share(cond_p, [choice, *operands], {"branches": branches})[0]


def widen_long_scatters(graph: Graph) -> Graph:
    is_long = (op.primitive is scatter_p and op.inputs[1].type.size > FLOAT32_TERMS for op in all_ops(graph))
    return RULES(graph) if any(is_long) else graph
