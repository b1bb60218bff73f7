"""Identities that hold exactly, for every value, signed zeros and NaN included.

x * 1  ->  x        p or not p  ->  true        x / 4  ->  x * 0.25
"""

import math
from typing import Any

from murni.compiler.rewriting import Rewriter, Rules, identity
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.primitives.arithmetic import add, div, mul, neg, sub
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import and_, bitcast, bitcast_p, not_, or_, select, select_p
from murni.primitives.shapes import broadcast_to, full

RULES = Rules()


@RULES.on(mul, add, and_, or_)
def order_operands(rewriter: Rewriter, x: Any, y: Any) -> Array | None:
    """Constants go second."""
    return rewriter.primitive.bind(y, x) if type(x) is Concrete and type(y) is not Concrete else None


@RULES.on(mul, div)
def scale_by_one(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    return x if not y.ndim and dtypes.kind(x.dtype) != "c" and rewriter.equals(y, 1) else None


@RULES.on(add, sub)
def add_nothing(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    return x if not y.ndim and dtypes.is_integer(x.dtype) and rewriter.equals(y, 0) else None


@RULES.on(div)
def divide_by_power_of_two(rewriter: Rewriter, x: Array, y: Any) -> Array | None:
    if type(y) is Concrete and not y.ndim and x.dtype in (dtypes.float32, dtypes.float64):
        fraction, exponent = math.frexp(float(y))
        if abs(fraction) == 0.5 and abs(exponent) < 100:
            return mul(x, 1 / float(y))
    return None


@RULES.on(neg, not_)
def twice_is_nothing(rewriter: Rewriter, x: Array) -> Array | None:
    inner = rewriter.made(x, rewriter.primitive)
    return inner.operands[0] if inner else None


@RULES.on(bitcast_p)
def merge_bitcasts(rewriter: Rewriter, x: Array, dtype: Any) -> Array | None:
    inner = rewriter.made(x, bitcast_p)
    return bitcast(inner.operands[0], dtype) if inner else None


@RULES.on(and_, or_)
def logic(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    if identity(x) == identity(y):
        return x
    if x.dtype != dtypes.bool_:
        return None
    decisive = rewriter.primitive is or_
    opposed = any((n := rewriter.made(a, not_)) and identity(n.operands[0]) == identity(b) for a, b in ((x, y), (y, x)))
    if opposed or rewriter.equals(y, decisive):
        return full(broadcast_shapes(x.shape, y.shape), decisive, dtypes.bool_)
    return x if not y.ndim and rewriter.equals(y, not decisive) else None


@RULES.on(select_p)
def known_choice(rewriter: Rewriter, predicate: Array, x: Array, y: Array, masks: bool) -> Array | None:
    shape = broadcast_shapes(predicate.shape, x.shape, y.shape)
    if rewriter.equals(predicate, True) or identity(x) == identity(y):
        return broadcast_to(x, shape)
    if rewriter.equals(predicate, False):
        return broadcast_to(y, shape)
    if negated := rewriter.made(predicate, not_):
        return select(negated.operands[0], y, x)
    if (inner := rewriter.made(x, select_p)) and identity(inner.operands[0]) == identity(predicate):
        return broadcast_to(select(predicate, inner.operands[1], y), shape)
    return select(predicate, x, y) if masks else None  # Differentiation is over, so the two kinds are one.
