"""The Fourier transform that the CPU's compiler lowers itself: along the last axis, of a length with small factors."""

import numpy as np

from murni.core.array import Array, NumpyArray
from murni.core.primitive import Primitive
from murni.core.types import ArrayType

LARGEST_PRIME = 127  # The work for a prime grows with its square.


def roots_of_unity(powers: NumpyArray, order: int, sign: int) -> NumpyArray:
    """exp(sign 2 pi i n / order) for each power n, which is exact at the quarter turns."""
    quarters, rest = np.divmod(4 * (powers % order), order)
    return np.array([1, sign * 1j, -1, sign * -1j])[quarters] * np.exp(sign * 0.5j * np.pi * rest / order)


def prime_factors(length: int) -> list[int]:
    """In rising order. All that are above `LARGEST_PRIME` count as one."""
    factors = []
    for factor in range(2, min(length, LARGEST_PRIME) + 1):
        while length % factor == 0:
            factors.append(factor)
            length //= factor
    return [*factors, length] if length > 1 else factors


def short_fft(*parts: Array, length: int, sign: int, results: int = 2) -> list[Array]:
    """The sums of z[j] exp(sign 2 pi i j k / length), from the real and imaginary `parts` of z to theirs.

    With one part or one result, that side is real, the other is half of a spectrum, and `length` must be even.
    """
    return short_fft_p.bind(*parts, length=length, sign=sign, results=results)


def _infer(*parts: ArrayType, length: int, sign: int, results: int) -> list[ArrayType]:
    return [parts[0].with_shape((*parts[0].shape[:-1], length // 2 + 1 if len(parts) == 1 else length))] * results


def _evaluate(*parts: NumpyArray, length: int, sign: int, results: int) -> list[NumpyArray]:
    z = parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]
    if results == 1:
        return [np.fft.irfft(z if sign > 0 else z.conj(), length, norm="forward").astype(parts[0].dtype)]
    z = np.fft.fft(z) if sign < 0 else np.fft.ifft(z, norm="forward")
    z = z[..., : length // 2 + 1] if len(parts) == 1 else z
    return [z.real.astype(parts[0].dtype), z.imag.astype(parts[0].dtype)]


short_fft_p = Primitive("short_fft", _infer, _evaluate, multiple=True)
