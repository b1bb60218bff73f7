"""Keeping the NaNs and infinities of a product's operand out of the cotangents of results that nobody asked for.

The operand's bad rows become zero, and the results that were asked for and that those rows reach get a NaN cotangent.
The operand's new value thus needs no mask, so a loop or a `vmap` that shares the operand still shares it.
"""

from collections.abc import Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.primitive import Factors, Linear, Primitive
from murni.core.types import ArrayType
from murni.primitives.arithmetic import is_finite
from murni.primitives.base import Batched, zero
from murni.primitives.cotangents import Cotangent
from murni.primitives.elementwise import and_, not_, select, select_p, stop_gradient, where
from murni.primitives.shapes import all_batched, total

# Whether a mask may be false anywhere. The simplifier answers no where it can prove that, and otherwise yes.
may_be_false_p: Primitive = Primitive(
    "may_be_false",
    infer=lambda mask: [ArrayType((), dtypes.bool_)],
    evaluate=lambda mask: [not mask.all()],
    batch=lambda masks, batched: (may_be_false_p.bind(*masks), [False]),
    jvp=lambda masks, _: (may_be_false_p.bind(*masks), [None]),
    factors=lambda mask: Factors([[None] * mask.ndim], [[]]),
    multiple=True,
)


def _jvp_in_use(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array]]:
    return in_use_p.bind(*primals), [where(primals[1], tangents[0], 0)]


def _transpose_in_use(cotangents: Sequence[Any], x: Linear, flags: Array) -> list[Cotangent | None]:
    assert select_p.masked_transpose
    return [select_p.masked_transpose(cotangents[0], flags, x, zero(x.type.dtype), masks=True)[1], None]


def _batch_in_use(operands: Sequence[Array], batched: Batched) -> tuple[list[Array], list[bool]]:
    return (in_use_p.bind(*all_batched(operands, batched)), [True]) if batched[0] else ([operands[0]], [False])


# Its first operand, of which only the flagged elements matter. The others' tangents may not be finite, and are dropped.
in_use_p: Primitive = Primitive(
    "in_use",
    infer=lambda x, flags: [x],
    evaluate=lambda x, flags: [x],
    expand=lambda x, flags: [x],
    jvp=_jvp_in_use,
    masked_transpose=_transpose_in_use,
    batch=_batch_in_use,
    factors=lambda x, flags: Factors([range(x.ndim)] * 2, [range(x.ndim)]),
    multiple=True,
)


def may_be_false(mask: Array) -> Array:
    return may_be_false_p.bind(mask)[0]


def is_known_false(flag: Array) -> bool:
    return isinstance(flag, Concrete) and not flag.buffer.any()


def bad_rows(operand: Array, within: Sequence[int], matters: Array) -> Array:
    """Whether `operand` has an element that is not finite along the axes `within`, if that `matters`."""
    return and_(total(not_(is_finite(stop_gradient(operand))), within), matters)


def shielded(cotangent: Array, mask: Array, reached: Array, operand: Array, bad: Array) -> tuple[Any, Any]:
    """`bad` is shaped like the operand, and `reached` says which elements of the cotangent it touches."""
    return select(and_(mask, reached), float("nan"), cotangent), where(bad, 0, operand)
