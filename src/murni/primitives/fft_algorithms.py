"""A Fourier transform of any length along the last axis, in terms of short ones. None is scaled.

| Length | Method |
|---|---|
| Short, with small factors | `short_fft`, which gives each signal a lane |
| Long, or of too few signals to fill a vector | the four-step method: each signal is a matrix |
| With a large prime factor | Bluestein's method: a convolution, by transforms of a better length |
"""

import functools
import math

import numpy as np

from murni.core import dtypes
from murni.core.array import LINE_BYTES, Array, NumpyArray, from_numpy
from murni.core.dtypes import DType
from murni.core.sizes import is_symbolic, lesser
from murni.primitives.arithmetic import mul, to_complex
from murni.primitives.elementwise import and_, complex_, conj, imag, lt, real, select
from murni.primitives.shapes import iota, move_axis, reshape, reverse
from murni.primitives.short_fft import LARGEST_PRIME, prime_factors, roots_of_unity, short_fft
from murni.primitives.slicing import concatenate, pad_axis, slice_axis, window

_LONGEST = 2048  # Complex elements. A group of longer signals would not stay in the L2 cache.
_SHORTEST_SPLIT = 64  # A shorter signal fills no vector as a matrix either.
_WHOLE_TWIDDLES = 1 << 16  # A larger table would be read from memory, so it is the product of two:
_FINE_TWIDDLES = 64  # one with this many columns, and one with a column for each such run.


def _is_smooth(length: int) -> bool:
    return max(prime_factors(length), default=1) <= LARGEST_PRIME


def fast_length(least: int) -> int:
    """A length from `least` on whose transform is quick: a power of two times a small odd number."""
    if is_symbolic(least):
        return least
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15, 25, 45))


def _height(x: Array, length: int, is_real: bool, apart: bool = False) -> int | None:
    """If the four-step method suits the signals of `x`: the height of their matrices."""
    lanes, signals = LINE_BYTES // dtypes.real_part(x.dtype).itemsize, math.prod(x.shape[:-1])
    if not _is_smooth(length) or len(prime_factors(length)) < 2:
        return None
    elements = length // 2 if is_real else length
    fills_square = apart and length % lanes**2 == 0
    if elements <= _LONGEST and not fills_square and (2 * signals >= lanes or elements < _SHORTEST_SPLIT):
        return None

    def work(height: int) -> tuple[float, int]:
        """Each step has the other's length across its lanes."""
        rows, width = height // 2 + 1 if is_real else height, length // height
        first, second = -(-width // lanes) * (height if height % 2 else rows), -(-rows // lanes) * width
        return (first + second) * (1 if max(rows, width) <= _LONGEST else 2), rows + width

    small = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    # Beyond a few vectors, a square matrix matters more than full ones.
    return min((h for n in small if 4 * n >= small[-1] for h in (n, length // n)), key=work)


def _constant(values: NumpyArray, dtype: DType) -> tuple[Array, Array]:
    return from_numpy(np.ascontiguousarray(values.real), dtype), from_numpy(np.ascontiguousarray(values.imag), dtype)


@functools.lru_cache(maxsize=64)
def _roots(rows: range, columns: range, length: int, sign: int, dtype: DType) -> tuple[Array, Array]:
    return _constant(roots_of_unity(np.outer(rows, columns), length, sign), dtype)


def _twiddled(z: Array, length: int, sign: int) -> Array:
    """Each z[..., j, k] times exp(sign 2 pi i j k / length), and transposed."""
    (width, height), dtype = z.shape[-2:], dtypes.real_part(z.dtype)

    def table(columns: range, *shape: int) -> Array:
        return reshape(complex_(*_roots(range(width), columns, length, sign, dtype)), (width, *shape))

    if width * height <= _WHOLE_TWIDDLES:
        return _transposed(mul(z, table(range(height), height)))
    coarse, fine = range(0, height, _FINE_TWIDDLES), range(_FINE_TWIDDLES)
    twiddles = _flattened(mul(table(coarse, len(coarse), 1), table(fine, 1, len(fine))))
    return _transposed(mul(z, _cut(twiddles, 0, height)))


def _transposed(z: Array) -> Array:
    return move_axis(z, z.ndim - 1, z.ndim - 2)


def _as_matrix(z: Array, height: int) -> Array:
    return reshape(z, (*z.shape[:-1], height, z.shape[-1] // height))


def _flattened(z: Array) -> Array:
    return reshape(z, (*z.shape[:-2], z.shape[-2] * z.shape[-1]))


def _cut(z: Array, start: int, stop: int) -> Array:
    return slice_axis(z, z.ndim - 1, start, stop)


def _padded(z: Array, length: int) -> Array:
    return pad_axis(z, 0, z.ndim - 1, 0, length - z.shape[-1])


def _with_real_ends(z: Array, length: int) -> Array:
    """In half of a spectrum, the first frequency and the Nyquist one have no imaginary part."""
    frequency = iota(dtypes.int32, z.shape, z.ndim - 1)
    return complex_(real(z), select(and_(lt(0, frequency), lt(frequency, (length + 1) // 2)), imag(z), 0))


def half_length(length: int) -> int:
    """Of the spectrum of a real signal."""
    return length // 2 + lesser(length, 1)


def mirror_counts(length: int) -> NumpyArray:
    """In half of a spectrum, each frequency but the first and the Nyquist one also stands for its mirror image."""
    return np.where(2 * np.arange(half_length(length)) % max(length, 1), 2, 1)


def fft(z: Array, sign: int, apart: bool = False) -> Array:
    """The sums of z[j] exp(sign 2 pi i j k / length).

    `apart` asks for the four-step method if it fills vectors: contiguous signals then take one transposition, not two.
    """
    length = z.shape[-1]
    if (height := _height(z, length, is_real=False, apart=apart)) is None:
        return _first_sums(z, length, length, sign)
    columns = fft(_transposed(_as_matrix(z, height)), sign)
    return _flattened(_transposed(fft(_twiddled(columns, length, sign), sign)))


def rfft(x: Array) -> Array:
    """Half of the spectrum of a real signal."""
    length = x.shape[-1]
    if (height := _height(x, length, is_real=True)) is None:
        if length % 2 == 0 and _is_smooth(length):
            return complex_(*short_fft(x, length=length, sign=-1))
        return _with_real_ends(_first_sums(x, length, length // 2 + 1, -1), length)
    # Half of the rows suffice: the others are their mirror images.
    z = _transposed(fft(_twiddled(rfft(_transposed(_as_matrix(x, height))), length, -1), -1))
    mirrored = conj(reverse(_cut(z, 1, (height + 1) // 2), [z.ndim - 2, z.ndim - 1]))
    halves = [slice_axis(half, z.ndim - 2, 0, z.shape[-2] // 2 + 1) for half in (z, mirrored)]
    return _with_real_ends(_cut(_flattened(concatenate(halves, z.ndim - 1)), 0, length // 2 + 1), length)


def irfft(z: Array, length: int) -> Array:
    """The real signal that has this half of a spectrum, times its length."""
    height, last = _height(z, length, is_real=True), z.ndim - 1
    if height is None and length % 2 == 0 and _is_smooth(length):
        return short_fft(real(z), imag(z), length=length, sign=1, results=1)[0]
    z = _with_real_ends(z, length)
    if height is None:
        return real(_first_sums(mul(z, from_numpy(mirror_counts(length), z.dtype)), length, length, 1))
    mirrored = conj(reverse(_cut(z, 1, length // height // 2 * height + 1), [last]))
    z = concatenate([window(half, last, height // 2 + 1, height) for half in (z, mirrored)], last)
    return _flattened(_transposed(irfft(_twiddled(fft(_transposed(z), 1), length, 1), height)))


def _first_sums(z: Array, length: int, count: int, sign: int) -> Array:
    """`count` results of the transform of `z`, which may be real, and is followed by zeros up to `length`."""
    z, dtype = to_complex(z), dtypes.real_part(z.dtype)
    if length == 1:
        return z
    if _is_smooth(length):
        z = _padded(z, length)
        return _cut(complex_(*short_fft(real(z), imag(z), length=length, sign=sign)), 0, count)
    chirp, spectrum = (complex_(*parts) for parts in _chirp(length, z.shape[-1], count, sign, dtype))
    z = _padded(mul(z, _cut(chirp, 0, z.shape[-1])), spectrum.size)
    return mul(_cut(fft(mul(fft(z, -1, apart=True), spectrum), 1, apart=True), 0, count), _cut(chirp, 0, count))


@functools.lru_cache(maxsize=16)
def _chirp(length: int, taken: int, given: int, sign: int, dtype: DType) -> list[tuple[Array, Array]]:
    """As 2jk = j² + k² - (k - j)²: the factor on both sides of a convolution, and the spectrum of its kernel."""
    chirp, size = roots_of_unity(np.arange(length) ** 2, 2 * length, sign), fast_length(taken + given - 1)
    kernel = np.concatenate([chirp[:given], np.zeros(size - given - taken + 1), chirp[taken - 1 : 0 : -1]]).conj()
    return [_constant(chirp, dtype), _constant(np.fft.fft(kernel, norm="forward"), dtype)]
