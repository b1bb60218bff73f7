"""The matrix exponential, by scaling and squaring.

Each squaring can double a relative error, and a stiff or badly scaled matrix needs dozens. So the work is done in 64
bits, with products alone, and the diagonal's distance from one is carried apart: a slow mode lies in digits that adding
the identity would round away.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.sizes import is_symbolic
from murni.lax.linalg import _matrices as mx
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact, stack_of
from murni.primitives.arithmetic import is_finite
from murni.primitives.elementwise import convert, select, stop_gradient, where
from murni.transforms.autodiff.gradients import jvp
from murni.transforms.control.while_loop import fori_loop

_DEGREE, _BLOCK = 20, 4  # Taylor's remainder is below rounding at unit size. This takes seven products.
_DOUBLE = np.finfo(np.float64)
WORST_ERROR = 1e-4  # A function of a matrix is NaN where its relative error would be more.


class _Power(NamedTuple):
    matrix: Array
    excess: Array  # Its diagonal minus one, as a column.
    error: Array  # For each row, an estimate of the relative error.


def _squarings(a: Array) -> Array:
    """How often to halve `a` to bring the p-th root of the norm of `|a|^p` to one, for p of 4 and 5.

    Those roots bound the remainder (Al-Mohy and Higham, 2009), and unlike the norm they hardly feel a bad scaling.
    """
    sizes, vector, logarithms = abs(a) / a.shape[-1], mnp.ones((*a.shape[:-1], 1), dtypes.float64), []
    for _ in range(5):
        vector = mx.product(sizes, vector)
        largest = mnp.maximum(mx.folded(vector, "max", -2), _DOUBLE.tiny)
        vector = mnp.maximum(vector / largest, _DOUBLE.tiny)
        logarithms.append(
            mnp.log2(largest)
            + (mnp.log2(scalar(size, dtypes.float64)) if is_symbolic(size := a.shape[-1]) else math.log2(size))
        )
    needed = mnp.maximum(sum(logarithms[:4]) / 4, sum(logarithms) / 5)
    return convert(select(is_finite(needed) & (needed > 0), mnp.ceil(needed), 0), dtypes.int32)


def _expm1(a: Array) -> Array:
    """Taylor's series without its first term, by Horner's rule in a power of `a` (Paterson and Stockmeyer)."""
    powers = [a]
    while len(powers) < _BLOCK:
        powers.append(mx.product(powers[-1], a))

    def terms_after(done: int) -> Array:
        first, *rest = (power * (1 / math.factorial(done + k)) for k, power in enumerate(powers, 1))
        block = sum(rest, first)
        return block if done + _BLOCK == _DEGREE else block + mx.product(powers[-1], terms_after(done + _BLOCK))

    return terms_after(0)


def _squared(power: _Power) -> _Power:
    x, on_diagonal = power.matrix, mx.rows(power.matrix) == mx.columns(power.matrix)
    returns = select(on_diagonal, 0, x * mx.transposed(x))  # What reaches each element of the diagonal from elsewhere.
    excess, square = power.excess * (power.excess + 2) + mx.folded(returns, "sum", -1), mx.product(x, x)
    diagonal, is_near = mx.as_column(mx.diagonal(square)), abs(excess) < 0.5
    # Errors pile up only in a row that has left the identity, and has not yet decayed.
    activity = stop_gradient(mx.folded(abs(returns), "sum", -1) + abs(excess * diagonal * excess))
    error = 2 * power.error + _DOUBLE.eps * mnp.minimum(activity, 1)
    return _Power(
        select(on_diagonal & is_near, 1 + excess, square),
        select(is_near, excess, diagonal - 1),
        select((activity > _DOUBLE.eps) & is_finite(activity), error, power.error),
    )


def expm(A: Any, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """The matrix exponential. It is NaN where rounding would leave under four digits, as in a turn by 1e13 radians.

    It squares as often as each matrix needs, so `upper_triangular` and `max_squarings` change no result.
    """
    given = stack_of("expm", A, square=True)
    if not given.size:
        return given
    a = mx.in_64_bits(given)
    squarings = _squarings(stop_gradient(a))
    small = _expm1(a * mnp.exp2(-convert(squarings, dtypes.float64)))
    excess = mx.as_column(mx.diagonal(small))
    start = _Power(small + mx.identity(a.shape, a.dtype), excess, mnp.zeros_like(mx.real_part(excess)))

    def step(k: Array, power: _Power) -> _Power:
        return _Power(*(where(k < squarings, new, old) for new, old in zip(_squared(power), power)))

    result = fori_loop(0, mnp.max(squarings, initial=0), step, start)
    is_sound = mx.folded(is_finite(a) & (result.error < WORST_ERROR), "and", -2, -1)
    return convert(result.matrix * select(is_sound, 1.0, mnp.nan), given.dtype)  # As a factor, NaN reaches the slopes.


def expm_frechet(A: Any, E: Any, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """The derivative of `expm` at `A` in the direction `E`, after `expm(A)` itself if `compute_expm`."""
    choice("method", method, None, "SPS", "blockEnlarge")
    a, direction = inexact(A, E)
    if a.shape != direction.shape:
        raise ValueError(f"expm_frechet: the direction {direction.type} must have the shape of {a.type}.")
    result = jvp(expm, (a,), (direction,))
    return result if compute_expm else result[1]
