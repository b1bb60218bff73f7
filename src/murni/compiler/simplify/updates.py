"""Rules that keep an update, such as the gradient of a lookup, small. Otherwise one in a loop takes quadratic time.

g + zeros.at[i].add(u)                    ->  g.at[i].add(u)
sum over b of zeros.at[b, i].add(u)       ->  zeros.at[i].add(u)
where(p, x.at[i].set(u), x)               ->  x.at[i].set(where(p, u, x[i]))
"""

from collections.abc import Callable, Sequence
from typing import Any

from murni.compiler.rewriting import Made, Rewriter, Rules, identity
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import estimate
from murni.core.staging import Staged
from murni.core.types import Shape
from murni.primitives.arithmetic import add, neg
from murni.primitives.base import broadcast_shapes, zero
from murni.primitives.elementwise import Elementwise, and_, ge, lt, not_, or_, select, select_p
from murni.primitives.indexing import (
    dynamic_slice,
    dynamic_update_slice,
    dynamic_update_slice_p,
    gather,
    scatter,
    scatter_p,
)
from murni.primitives.reductions import reduce_p
from murni.primitives.shapes import broadcast_to, full, reshape
from murni.primitives.slicing import concatenate_p, pad_p

RULES = Rules()

_LONGEST_CHAIN = 32
_SMALL_SHARE, _WORTH_AN_UPDATE = 8, 1024
Update = Callable[[Array], Array]


def _into_block(combine: Elementwise, values: Array, starts: Sequence[Any], shape: Shape) -> Update:
    return lambda x: dynamic_update_slice(x, combine(dynamic_slice(x, starts, shape), values), starts)


def _is_small_pad(rewriter: Rewriter, x: Array) -> bool:
    """Whether `x` is zero but for one small block, as the gradient of a slice is."""
    made = rewriter.made(x, pad_p)
    if (
        not made
        or not max(_SMALL_SHARE * estimate(made.operands[0].size), _WORTH_AN_UPDATE) <= estimate(x.size) < 2**31
    ):
        return False
    is_block = all(min(before, after) >= 0 and not between for before, after, between in made.params["padding"])
    return is_block and rewriter.equals(made.operands[1], 0)


def _last_update(rewriter: Rewriter, x: Array, combine: Elementwise) -> tuple[Array, Update] | None:
    """If `x` is another array with something combined into a part of it: that array, and how to do so to any."""
    if not (made := rewriter.made(x, scatter_p, dynamic_update_slice_p, pad_p)):
        return None
    if made.primitive is pad_p:
        (piece, filler), starts = made.operands, [before for before, _, _ in made.params["padding"]]
        return (filler, _into_block(combine, piece, starts, piece.shape)) if _is_small_pad(rewriter, x) else None
    base, values, *places = made.operands
    if made.primitive is scatter_p:
        fits = made.params["combine"] == ("add" if combine is add else "max")
        return (base, lambda other: scatter_p.bind(other, values, *places, **made.params)) if fits else None
    if rewriter.equals(base, 0):
        return base, _into_block(combine, values, places, values.shape)
    if summed := rewriter.made(values, combine):
        old = dynamic_slice(base, places, values.shape)  # If the rewriter has made this before, it gives the same.
        for own, other in (summed.operands, summed.operands[::-1]):
            if identity(own) == identity(old):
                return base, _into_block(combine, other, places, values.shape)
    return None


def _suits(rewriter: Rewriter, base: Array, other: Array) -> bool:
    """Padding fuses into a sum at no cost, so it becomes an update only of what is in memory anyway."""
    if not rewriter.made(other, pad_p) or not (made := rewriter.made(base)):
        return True
    return made.primitive in (scatter_p, dynamic_update_slice_p, concatenate_p) or _is_small_pad(rewriter, base)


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
    sides = [(base, other) for base, other in ((x, y), (y, x)) if _suits(rewriter, base, other)]
    choices = [(base, found) for base, other in sides if (found := _updates_of_zeros(rewriter, other, combine))]
    if not choices:
        return None
    result, updates = min(choices, key=lambda choice: len(choice[1]))
    for update in updates:
        result = update(result)
    return result


def _updates_between(rewriter: Rewriter, old: Array, new: Array) -> list[Made]:
    found: list[Made] = []
    while type(new) is not Staged or identity(new) != identity(old):
        made = rewriter.made(new, scatter_p, dynamic_update_slice_p)
        if not made or rewriter.is_shared(new) or len(found) == _LONGEST_CHAIN:
            return []
        if made.params.get("combine", "set") not in ("set", "add") or _SMALL_SHARE * estimate(
            made.operands[1].size
        ) > estimate(new.size):
            return []
        new, found = made.operands[0], [made, *found]
    return found


@RULES.on(select_p)
def choose_within_updates(rewriter: Rewriter, predicate: Array, x: Array, y: Array, masks: bool) -> Array | None:
    """`vmap` leaves such a choice wherever a branch or a `while_loop` updates an array."""
    if x.type is not y.type or broadcast_shapes(predicate.shape, x.shape) != x.shape:
        return None
    if found := _updates_between(rewriter, y, x):
        result, happens = y, broadcast_to(predicate, x.shape)
    elif found := _updates_between(rewriter, x, y):
        result, happens = x, broadcast_to(not_(predicate), x.shape)
    else:
        return None
    for primitive, (_, values, *places), params in found:
        if primitive is scatter_p:
            chosen, old = (gather(whole, places, params["axes"]) for whole in (happens, result))
        else:
            chosen, old = (dynamic_slice(whole, places, values.shape) for whole in (happens, result))
        nothing = neg(zero(x.dtype)) if params.get("combine") == "add" else old  # Adding +0 would change a -0.
        result = primitive.bind(result, select(chosen, values, nothing), *places, **params)
    return result


@RULES.on(reduce_p)
def sum_of_tables(rewriter: Rewriter, x: Array, kind: str, axes: tuple[int, ...]) -> Array | None:
    made = rewriter.made(x, scatter_p)
    if not made or (kind, made.params["combine"]) != ("sum", "add") or x.dtype in dtypes.HALVES:
        return None
    (base, values, *places), indexed = made.operands, made.params["axes"]
    if (
        rewriter.is_shared(x)
        or not rewriter.equals(base, 0)
        or not set(axes) < set(indexed)
        or max(map(estimate, x.shape)) >= 2**31
    ):
        return None
    if estimate(values.size) > estimate(x.size) // 2:  # The tables are full, and summing them apart loses fewer digits.
        return None
    places = [
        select(and_(ge(i, 0), lt(i, x.shape[axis])), full((), 0, i.dtype), -1) if axis in axes else i
        for axis, i in zip(indexed, places)
    ]
    table = full([1 if axis in axes else size for axis, size in enumerate(x.shape)], 0, x.dtype)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return reshape(scatter(table, values, places, indexed, "add"), shape)
