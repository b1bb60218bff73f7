"""Multiplying and adding in one step, and polynomials."""

import functools
from collections.abc import Sequence

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.lax._common import ArrayLike, at_least_float32, matched
from murni.lax._shapes import stack
from murni.primitives import arithmetic
from murni.primitives.base import broadcast_shapes
from murni.primitives.shapes import broadcast_to, zeros
from murni.transforms.control.scan import scan
from murni.transforms.custom.derivatives import custom_jvp

_UNROLLED = 8  # Terms.


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """a * b + c, without rounding the product. Half types are computed in float32."""
    return at_least_float32("fma", arithmetic.fma, a, b, c)


def fmuladd(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """a * b + c, where the product is rounded or not, whichever is quicker."""
    return at_least_float32("fmuladd", lambda a, b, c: a * b + c, a, b, c)


@custom_jvp
def _one_minus_square(x: Array) -> Array:
    return (1 + x) * (1 - x)


_one_minus_square.defjvps(lambda t, y, x: t * (-2 * x))  # The product rule would cancel near zero.


def one_minus_square(x: ArrayLike) -> Array:
    """1 - x * x, accurate near 1 and -1."""
    x = as_array(x)
    return _one_minus_square(x) if dtypes.is_inexact(x.dtype) else 1 - x * x


def polynomial(x: ArrayLike, coeffs: Sequence[ArrayLike], *, unroll: int | None = None) -> Array:
    """The polynomial with these coefficients, the constant first. More than `unroll` (8) of them run in a loop."""
    x, *terms = matched(x, *coeffs)
    shape = broadcast_shapes(x.shape, *(term.shape for term in terms))
    if not terms:
        return zeros(x.type)

    def step(total: Array, term: Array) -> Array:
        return arithmetic.add(arithmetic.mul(total, x), term)

    leading = broadcast_to(terms.pop(), shape)
    if len(terms) < max(1, _UNROLLED if unroll is None else unroll):
        return functools.reduce(step, reversed(terms), leading)
    common = broadcast_shapes(*(term.shape for term in terms))
    rows = stack([broadcast_to(term, common) for term in terms])
    return scan(lambda total, term: (step(total, term), None), leading, rows, reverse=True)[0]
