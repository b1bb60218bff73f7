"""Rules that keep the gradient of a lookup as small as the lookup. Without them, one in a loop takes quadratic time.

g + zeros.at[i].add(u)                    ->  g.at[i].add(u)
sum over b of zeros.at[b, i].add(u)       ->  zeros.at[i].add(u)
"""

from collections.abc import Callable
from typing import Any

from murni.compiler.rewriting import Rewriter, Rules, identity
from murni.core import dtypes
from murni.core.array import Array
from murni.primitives.arithmetic import add
from murni.primitives.elementwise import Elementwise, and_, ge, lt, or_, select
from murni.primitives.indexing import dynamic_slice, dynamic_slice_p, dynamic_update_slice_p, scatter, scatter_p
from murni.primitives.reductions import reduce_p
from murni.primitives.shapes import full, reshape

RULES = Rules()

_LONGEST_CHAIN = 32
Update = Callable[[Array], Array]


def _last_update(rewriter: Rewriter, x: Array, combine: Elementwise) -> tuple[Array, Update] | None:
    """If `x` is another array with something combined into a part of it: that array, and how to do so to any."""
    if not (made := rewriter.made(x, scatter_p, dynamic_update_slice_p)):
        return None
    base, values, *places = made.operands
    if made.primitive is scatter_p:
        fits = made.params["combine"] == ("add" if combine is add else "max")
        return (base, lambda other: scatter_p.bind(other, values, *places, **made.params)) if fits else None
    if not rewriter.equals(base, 0):
        summed = rewriter.made(values, combine)
        old = summed and rewriter.made(summed.operands[0], dynamic_slice_p)
        if not (summed and old) or [*map(identity, old.operands)] != [*map(identity, (base, *places))]:
            return None
        if summed.operands[0].shape != values.shape:
            return None
        shape, values = values.shape, summed.operands[1]
    else:
        shape = values.shape
    return base, lambda other: dynamic_update_slice_p.bind(
        other, combine(dynamic_slice(other, places, shape), values), *places
    )


def _updates_of_zeros(rewriter: Rewriter, x: Array, combine: Elementwise) -> list[Update]:
    found: list[Update] = []
    while not rewriter.equals(x, 0):
        if len(found) == _LONGEST_CHAIN or rewriter.is_shared(x) or not (last := _last_update(rewriter, x, combine)):
            return []
        x, found = last[0], [last[1], *found]
    return found


@RULES.on(add, or_)
def update_the_other_term(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    """`or` does for the masks of cotangents what `add` does for their values."""
    combine: Any = rewriter.primitive
    if x.type is not y.type or x.dtype in dtypes.HALVES or (combine is or_ and x.dtype != dtypes.bool_):
        return None
    choices = [
        (base, found) for base, other in ((x, y), (y, x)) if (found := _updates_of_zeros(rewriter, other, combine))
    ]
    if not choices:
        return None
    result, updates = min(choices, key=lambda choice: len(choice[1]))
    for update in updates:
        result = update(result)
    return result


@RULES.on(reduce_p)
def sum_of_tables(rewriter: Rewriter, x: Array, kind: str, axes: tuple[int, ...]) -> Array | None:
    made = rewriter.made(x, scatter_p)
    if not made or (kind, made.params["combine"]) != ("sum", "add") or x.dtype in dtypes.HALVES:
        return None
    (base, values, *places), indexed = made.operands, made.params["axes"]
    if rewriter.is_shared(x) or not rewriter.equals(base, 0) or not set(axes) < set(indexed) or max(x.shape) >= 2**31:
        return None
    if values.size > x.size // 2:  # The tables are full, and summing them apart loses fewer digits.
        return None
    places = [
        select(and_(ge(i, 0), lt(i, x.shape[axis])), full((), 0, i.dtype), -1) if axis in axes else i
        for axis, i in zip(indexed, places)
    ]
    table = full([1 if axis in axes else size for axis, size in enumerate(x.shape)], 0, x.dtype)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return reshape(scatter(table, values, places, indexed, "add"), shape)
