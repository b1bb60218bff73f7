"""Fast Fourier transforms as a few small real matrix products, which a compiler vectorises, fuses and shares out.

Each stage of Cooley and Tukey's method is one product, with its twiddle factors in the matrix. Signals are transformed
in groups that lie side by side in memory. Here the first axis of an array holds its real and, if any, imaginary part.
"""

import functools
import math

import numpy as np

from murni.core.array import Array, NumpyArray, from_numpy
from murni.core.dtypes import DType
from murni.primitives.arithmetic import add, mul, sub
from murni.primitives.products import dot
from murni.primitives.shapes import move_axis, reshape, transpose
from murni.primitives.slicing import concatenate, pad_axis, slice_axis

_GROUP = 16
_LARGEST_PRIME = 61
_STAGE_COST = 5  # Of a pass over the data, in terms of a product's sum.
_LONGEST = 2048  # A longer signal is transformed as a matrix, so that a group and its tables stay in the cache.
_SHORTEST_SPLIT = 256


@functools.cache
def radices(length: int) -> tuple[int, ...] | None:
    """The cheapest factors of `length`, or None if one would be too large."""
    if length == 1:
        return ()
    options = [
        (first, *rest)
        for first in range(_LARGEST_PRIME, 1, -1)
        if length % first == 0 and (rest := radices(length // first)) is not None
    ]
    return min(options, key=lambda factors: sum(factors) + _STAGE_COST * len(factors), default=None)


def transform(z: Array, axis: int, length: int, sign: int, kept: int, parts: int) -> Array:
    """The first `kept` sums of z[j] exp(sign 2 pi i j k / length) along `axis`. With one part, only the real one.

    Where `z` is shorter than `length`, the rest is zero.
    """
    z = move_axis(z, axis, z.ndim - 1)
    others = z.shape[1:-1]
    z, rows = reshape(z, (len(z), math.prod(others), z.shape[-1])), math.prod(others)
    is_split = length > _LONGEST or (2 * rows < _GROUP and length >= _SHORTEST_SPLIT)
    z = (_as_matrices if is_split else _in_groups)(z, length, sign, kept, parts)
    return move_axis(reshape(slice_axis(z, 2, 0, kept), (parts, *others, kept)), len(others) + 1, axis)


def _turns(numerators: NumpyArray, length: int, sign: int) -> NumpyArray:
    """exp(sign 2 pi i n / length), which is exact at the quarter turns."""
    quarters, rest = np.divmod(4 * (numerators % length), length)
    return np.array([1, sign * 1j, -1, sign * -1j])[quarters] * np.exp(sign * 0.5j * np.pi * rest / length)


@functools.lru_cache(maxsize=256)
def _stage(length: int, radix: int, sign: int, taken: tuple[int, int], given: tuple[int, int], dtype: DType) -> Array:
    """[b, part, k, part, a]: what element a * length / radix + b adds to element b of the kth shorter transform."""
    b, k, a = np.ogrid[: length // radix, : given[1], : taken[1]]
    w = _turns(k * (a * (length // radix) + b), length, sign)
    table = np.array([[w.real, -w.imag], [w.imag, w.real]])[: given[0], : taken[0]]
    return from_numpy(table.transpose(2, 0, 3, 1, 4), dtype)


def _in_groups(z: Array, length: int, sign: int, kept: int, parts: int) -> Array:
    rows, factors = z.shape[1], radices(length) or (1,)
    groups, rest = -(-rows // _GROUP), length // factors[0]
    width, used = min(rows, _GROUP), -(-z.shape[2] // rest)
    z = pad_axis(pad_axis(z, 0, 1, 0, groups * width - rows), 0, 2, 0, used * rest - z.shape[2])
    z, done = transpose(reshape(z, (len(z), groups, width, used * rest)), (1, 0, 3, 2)), 1
    for number, radix in enumerate(factors, 1):
        rest = length // done // radix
        z = reshape(z, (groups, z.shape[1], z.size // (groups * z.shape[1] * rest * done * width), rest, done * width))
        given = (parts, -(-kept // done)) if number == len(factors) else (2, radix)
        table = _stage(rest * radix, radix, sign, (z.shape[1], z.shape[2]), given, z.dtype)
        z, done = dot(table, z, "bqkpa", "gpabv", "gqbkv"), done * given[1]
    z = transpose(reshape(z, (groups, parts, done, width)), (1, 0, 3, 2))
    return slice_axis(reshape(z, (parts, groups * width, done)), 1, 0, rows)


@functools.lru_cache(maxsize=16)
def _twiddles(height: int, width: int, sign: int, dtype: DType) -> tuple[Array, Array]:
    w = _turns(np.outer(np.arange(height), np.arange(width)), height * width, sign)
    return from_numpy(w.real, dtype), from_numpy(w.imag, dtype)


def _as_matrices(z: Array, length: int, sign: int, kept: int, parts: int) -> Array:
    """Transforms the columns of each signal, turns them, and transforms the rows."""
    height = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    width, rows = length // height, z.shape[1]
    used = -(-z.shape[2] // width)
    z = reshape(pad_axis(z, 0, 2, 0, used * width - z.shape[2]), (len(z), rows, used, width))
    z, (cos, sin) = transform(z, 2, height, sign, height, 2), _twiddles(height, width, sign, z.dtype)
    re, im = slice_axis(z, 0, 0, 1), slice_axis(z, 0, 1, 2)
    z = concatenate([sub(mul(re, cos), mul(im, sin)), add(mul(re, sin), mul(im, cos))], 0)
    z = transform(z, 3, width, sign, -(-kept // height), parts)
    return reshape(transpose(z, (0, 1, 3, 2)), (parts, rows, z.shape[3] * height))
