"""Determinants, with derivatives that hold at singular matrices too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array
from murni.lax.linalg import _householder, _lu
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._triangular import substitute
from murni.numpy.linalg._operands import stack_of
from murni.primitives.arithmetic import is_finite, sign
from murni.primitives.elementwise import convert, imag, select
from murni.primitives.indexing import gather
from murni.primitives.reductions import reduce
from murni.primitives.shapes import full, move_axis, zeros
from murni.transforms.custom import custom_jvp


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _parity(pivots: Array, like: Array) -> Array:
    odd = reduce(pivots != mx.columns(pivots), "xor", [pivots.ndim - 1])
    return select(odd, -1, full((), 1, like.dtype))


def _signed_logarithm(diagonal: Array, factor: Array) -> SlogdetResult:
    """Of the product of `diagonal` and a `factor` of magnitude one."""
    logarithm = mnp.sum(mnp.log(abs(diagonal)), axis=-1)
    return SlogdetResult(select(logarithm == -mnp.inf, 0, factor * mnp.prod(sign(diagonal), axis=-1)), logarithm)


@custom_jvp
def _slogdet(a: Array) -> SlogdetResult:
    factors, pivots, _ = _lu.lu(a)
    return _signed_logarithm(mx.diagonal(factors), _parity(pivots, a))


def _moved_slogdet(result: SlogdetResult, a: Array, da: Array) -> tuple[SlogdetResult, SlogdetResult]:
    change = mnp.sum(mx.transposed(_lu.solve(a, mx.identity(a.shape, a.dtype))) * da, axis=(-2, -1))
    turn = 1j * result.sign * imag(change) if mx.is_complex(a) else zeros(change.type)
    return result, SlogdetResult(turn, mx.real_part(change))


@custom_jvp
def _slogdet_by_qr(a: Array) -> SlogdetResult:
    packed, scales = _householder.reflectors(a)
    reflections = select(scales == 0, 1, -(mx.phase(scales) ** 2))  # The determinant of each.
    return _signed_logarithm(mx.diagonal(packed), mnp.prod(reflections, axis=-1))


_slogdet.defjvp(lambda primals, tangents: _moved_slogdet(_slogdet(*primals), *primals, *tangents))
_slogdet_by_qr.defjvp(lambda primals, tangents: _moved_slogdet(_slogdet_by_qr(*primals), *primals, *tangents))


def slogdet(a: Any, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude, by the `method` "lu" (default) or "qr"."""
    if method not in (None, "lu", "qr"):
        raise ValueError(f"slogdet has no method {method!r}. Use 'lu' or 'qr'.")
    return (_slogdet_by_qr if method == "qr" else _slogdet)(stack_of("slogdet", a, square=True))


def det(a: Any) -> Array:
    """The determinant. Its gradient is the matrix of cofactors, whatever the rank."""
    a = stack_of("det", a, square=True)
    size, wide = a.shape[-1], convert(a, dtypes.computed_in(a.dtype))
    if not 0 < size <= 3:
        return convert(_det(wide), a.dtype)
    return convert(_by_minors([[wide[..., i, j] for j in range(size)] for i in range(size)]), a.dtype)


def _by_minors(rows: list[list[Array]]) -> Array:
    if len(rows) == 1:
        return rows[0][0]
    terms = [x * _by_minors([row[:j] + row[j + 1 :] for row in rows[1:]]) for j, x in enumerate(rows[0])]
    return sum(terms[2:], terms[0] - terms[1])


def _from_factors(factors: Array, pivots: Array) -> Array:
    diagonal, parity = mx.diagonal(factors), _parity(pivots, factors)
    direct, (direction, logarithm) = parity * mnp.prod(diagonal, axis=-1), _signed_logarithm(diagonal, parity)
    # A partial product may leave the range that the whole one is in.
    return select(is_finite(direct) & (direct != 0), direct, direction * mnp.exp(logarithm))


@custom_jvp
def _det(a: Array) -> Array:
    return _from_factors(*_lu.lu(a)[:2])


def _triangular_adjugate(upper: Array) -> Array:
    """The determinant times the inverse, with no division: diagonal blocks merge in pairs until one is left."""
    stack, size = upper.shape[:-2], upper.shape[-1]
    count = 1 << (size - 1).bit_length()
    whole = mx.resized(upper, count, count)
    whole = select(mx.rows(whole) >= size, mx.identity((count, count), upper.dtype), whole)
    determinants = mx.diagonal(whole)[..., None, None]
    adjugates = mnp.ones_like(determinants)
    while count > 1:
        count, width = count // 2, adjugates.shape[-1]
        grid, places = whole.reshape(*stack, 2 * count, width, 2 * count, width), 2 * mnp.arange(count)
        corner = move_axis(gather(grid, [places, places + 1], [len(stack), len(stack) + 2]), 0, len(stack))
        first, second, first_det, second_det = (x[..., i::2, :, :] for x in (adjugates, determinants) for i in (0, 1))
        top = mnp.concatenate([second_det * first, -(first @ corner @ second)], -1)
        adjugates = mnp.concatenate([top, mnp.concatenate([mnp.zeros_like(first), first_det * second], -1)], -2)
        determinants = first_det * second_det
    return adjugates[..., 0, :size, :size]


@_det.defjvp
def _jvp_det(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    factors, pivots, order = _lu.lu(*primals)
    cofactors = substitute(mx.transposed(factors), mx.transposed(_triangular_adjugate(factors)), False, True)
    change = mnp.sum(cofactors * mx.reordered(tangents[0], order, -2), axis=(-2, -1))
    return _det(*primals), _parity(pivots, factors) * change
