"""Products of a sparse array with a dense or a sparse one, by einsum labels."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.lax._common import require
from murni.primitives.arithmetic import mul
from murni.primitives.elementwise import and_, convert, select
from murni.primitives.products import dot
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast, transpose
from murni.primitives.slicing import concatenate
from murni.sparse._arrays import BCOO
from murni.sparse._entries import (
    Entries,
    add_at,
    alike,
    assemble,
    counter,
    entries,
    masked,
    numbers,
    put,
    ranked,
    read_at,
    run_starts,
    running,
    take,
    taken,
    without_duplicates,
)
from murni.sparse._patterns import capacity
from murni.transforms.jit.fast_eager import LARGE, fast_eager

Labels = Sequence[Hashable]
_ENTRY = object()  # The label of the axis of entries.


def times(x: Array, y: Array) -> Array:
    return and_(x, y) if x.dtype == dtypes.bool_ else mul(x, y)


def _per_entry(x: Array, left: Labels, y: Array, right: Labels, result: Labels) -> Array:
    """The product, for each entry, of two arrays that have the entries first and then these labels."""
    x, y = (convert(operand, dtypes.computed_in(operand.dtype)) for operand in (x, y))
    if not {*left, *right} <= {*result}:
        return dot(x, y, [_ENTRY, *left], [_ENTRY, *right], [_ENTRY, *result])
    sizes = dict(zip([*left, *right], x.shape[1:] + y.shape[1:]))

    def spread(operand: Array, own: Labels) -> Array:
        operand = transpose(operand, [0, *(1 + own.index(label) for label in result if label in own)])
        axes = [0, *(axis for axis, label in enumerate(result, 1) if label in own)]
        return broadcast(operand, (x.shape[0], *(sizes[label] for label in result)), axes)

    return times(spread(x, left), spread(y, right))


def _at_entries(x: Array, labels: Labels, coords: dict[Hashable, Array], valid: Array) -> tuple[Array, Labels]:
    """For each entry, the part of the dense `x` that it meets; and the labels of that part."""
    axes = [axis for axis, label in enumerate(labels) if label in coords]
    parts = read_at(x, [coords[labels[axis]] for axis in axes], axes, valid.shape)
    return masked(parts, valid), [label for label in labels if label not in coords]


def dot_dense(mat: BCOO, y: Array, left: Labels, right: Labels, result: Labels) -> Array:
    """Each entry multiplies the part of `y` that it meets, and is added into its part of the dense result."""
    labels = tuple(left), tuple(right), tuple(result)
    return _dot_dense(mat.data, mat.indices, y, static=mat.tree_flatten()[1], labels=labels)


@fast_eager(jit_from=LARGE)  # NumPy would store every term.
def _dot_dense(data: Array, indices: Array, y: Array, static: Any, labels: Sequence[Labels]) -> Array:
    mat, (left, right, result) = BCOO.tree_unflatten(static, [data, indices]), labels
    data, columns, valid = entries(mat, 0)
    coords, sizes = dict(zip(left, columns)), dict(zip(left, mat.shape))
    placed, rest = [x for x in result if x in coords], [x for x in result if x not in coords]
    terms = _per_entry(masked(data, valid), left[len(coords) :], *_at_entries(y, right, coords, valid), rest)
    total = add_at(terms, [coords[label] for label in placed], [sizes[label] for label in placed], 1)
    return convert(transpose(total, [(placed + rest).index(label) for label in result]), mat.dtype)


def dot_sampled(x: Array, y: Array, pattern: BCOO, left: Labels, right: Labels, result: Labels) -> Array:
    """The data of the product of two dense arrays at the entries of `pattern`."""
    _, columns, valid = entries(pattern, 0)
    coords = dict(zip(result, columns))
    operands = *_at_entries(x, left, coords, valid), *_at_entries(y, right, coords, valid)
    return convert(_per_entry(*operands, result[len(coords) :]), x.dtype).reshape(pattern.data.shape)


def _pairs(keys: Sequence[Any], a: Entries, b: Entries, nse: int | None, bound: int) -> tuple[Array, Array, Array]:
    """The numbers in `a` and in `b` of the pairs of entries that agree in `keys`, and which pairs are no padding.

    It is a sort-merge join. Sorted together, each run of equal keys has those of `b` first.
    """
    axis, count = a.valid.ndim - 1, b.valid.shape[-1]
    valid = concatenate([b.valid, a.valid], axis)
    order, first = ranked([concatenate(alike([y, x]), axis) for x, y in keys], valid)
    from_b, starts = order < count, run_starts(first)
    seen = running(from_b)
    partners = select(take(valid, order) & ~from_b, seen - take(seen - from_b, starts), 0)
    partners = convert(partners, counter(bound))
    totals, offsets = reduce(partners, "sum", [axis]), running(partners) - partners
    room = capacity(totals, nse, bound)
    require(
        room < 2**31,
        f"This product of sparse arrays needs room for {room} pairs of entries. If their indices are traced, that is "
        "the most that there can be: give bcoo_dot_general a smaller nse, or close over the arrays.",
        MemoryError,
    )
    owner = running(put(numbers(order.shape), select(partners > 0, offsets, room), room), "max")
    pair = convert(numbers(owner.shape), offsets.dtype)
    partner = convert(take(starts, owner), offsets.dtype) + pair - take(offsets, owner)
    return take(order, owner) - count, take(order, partner), pair < totals[..., None]


def dot_sparse(x: BCOO, y: BCOO, left: Labels, right: Labels, result: Labels, nse: int | None = None) -> BCOO:
    """A sparse result. `nse` is room for the pairs of entries that meet, where the indices are traced."""
    x, y = without_duplicates(x), without_duplicates(y)
    n_batch = 0
    while n_batch < min(x.n_batch, y.n_batch, len(result)) and left[n_batch] == right[n_batch] == result[n_batch]:
        n_batch += 1
    a, b = entries(x, n_batch, 0), entries(y, n_batch, 0)
    sizes, of_a, of_b = dict(zip([*left, *right], x.shape + y.shape)), left[n_batch:], right[n_batch:]
    keys = [(a.coords[i], b.coords[of_b.index(label)]) for i, label in enumerate(of_a) if label in of_b]
    # An entry meets at most one for each place along the other's own axes.
    free_a, free_b = (
        math.prod(sizes[k] for k in own if k not in other) for own, other in ((left, right), (right, left))
    )
    count_a, count_b = a.valid.shape[-1], b.valid.shape[-1]
    in_a, in_b, valid = _pairs(keys, a, b, nse, min(count_a * min(count_b, free_b), count_b * min(count_a, free_a)))
    a, b = taken(a, in_a), taken(b, in_b)
    coords, sums = dict(zip([*of_a, *of_b], a.coords + b.coords)), len(sizes) > len(result)
    wide = dtypes.computed_in(x.dtype)
    data = times(*(masked(convert(part.data, wide), valid) for part in (a, b)))
    found = Entries(data, [coords[label] for label in result[n_batch:]], valid)
    mat = assemble(found, [sizes[label] for label in result], x.indices.dtype, unique=not sums)
    mat = without_duplicates(mat)
    return mat._with_data(convert(mat.data, x.dtype))


def product(x: Any, y: Any, left: Labels, right: Labels, result: Labels, nse: int | None = None) -> Any:
    """`dot` for operands of one dtype, of which at least one is sparse."""
    if not isinstance(x, BCOO):
        return dot_dense(y, x, right, left, result)
    return dot_sparse(x, y, left, right, result, nse) if isinstance(y, BCOO) else dot_dense(x, y, left, right, result)


def looked_up(mat: BCOO, pattern: BCOO) -> Array:
    """The data of `mat` at the entries of `pattern`, which has its shape."""
    a, b = entries(pattern, 0, 0), entries(without_duplicates(mat), 0, 0)
    in_a, in_b, valid = _pairs(list(zip(a.coords, b.coords)), a, b, None, a.valid.size)
    return put(masked(take(b.data, in_b), valid), in_a, a.valid.size).reshape(pattern.data.shape)
