"""Discrete Fourier transforms over the last axes of an array."""

import enum
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array, from_numpy
from murni.core.primitive import Factors, Linear, Primitive
from murni.core.types import ArrayType, Shape
from murni.primitives.arithmetic import mul, to_complex
from murni.primitives.base import common_dtype, linear_jvp, scipy_module, untouched_axes
from murni.primitives.elementwise import conj, convert, real
from murni.primitives.slicing import pad_axis

__all__ = ["FftType", "fft"]


class FftType(enum.IntEnum):
    """Forward or inverse, between complex arrays or between a real one and half of its spectrum."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: Any, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """Transform the last axes of `x`. `fft_lengths` are their sizes in the signal, as opposed to the spectrum."""
    if isinstance(fft_type, str) and fft_type.upper() not in FftType.__members__:
        raise ValueError(f"fft: {fft_type!r} is no kind of transform. Use 'fft', 'ifft', 'rfft' or 'irfft'.")
    kind = FftType[fft_type.upper()] if isinstance(fft_type, str) else FftType(fft_type)
    x, lengths = as_array(x), tuple(map(operator.index, fft_lengths))
    x = convert(x, dtypes.computed_in(dtypes.to_inexact(x.dtype)))
    if kind is FftType.RFFT and dtypes.kind(x.dtype) == "c":
        raise ValueError(f"rfft takes a real array, not {x.type}. Use fft, or take the real part.")
    x = x if kind is FftType.RFFT else to_complex(x)
    return fft_p.bind(x, kind=kind, lengths=lengths) if lengths else x


def _infer(x: ArrayType, kind: FftType, lengths: Shape) -> ArrayType:
    common_dtype([x], "f" if kind is FftType.RFFT else "c")
    half = (*lengths[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
    taken, given = half if kind is FftType.IRFFT else lengths, half if kind is FftType.RFFT else lengths
    if x.shape[-len(lengths) :] != taken:
        raise ValueError(f"for the lengths {lengths}, the last axes of {x} must be {taken}. Pad or slice it.")
    dtype = dtypes.real_part(x.dtype) if kind is FftType.IRFFT else np.result_type(x.dtype, np.complex64)
    return ArrayType(x.shape[: -len(lengths)] + given, dtype)


def _evaluate(x: NumpyArray, kind: FftType, lengths: Shape) -> NumpyArray:
    if not x.size:
        result = _infer(ArrayType(x.shape, x.dtype), kind, lengths)
        return np.zeros(result.shape, result.dtype)
    return getattr(scipy_module("fft"), f"{kind.name.lower()}n")(x, lengths, range(-len(lengths), 0))


def _transpose(cotangent: Array, x: Linear, kind: FftType, lengths: Shape) -> list[Array]:
    if kind is FftType.RFFT:
        whole = pad_axis(cotangent, 0, cotangent.ndim - 1, 0, lengths[-1] - cotangent.shape[-1])
        return [real(fft(whole, FftType.FFT, lengths))]
    if kind is FftType.IRFFT:  # Each frequency but the first and the Nyquist one also stands for its mirror image.
        counts = np.where(2 * np.arange(x.type.shape[-1]) % max(lengths[-1], 1), 2, 1)
        weights = from_numpy(counts / max(math.prod(lengths), 1), x.type.dtype)
        return [mul(conj(fft(cotangent, FftType.RFFT, lengths)), weights)]
    return [fft(cotangent, kind, lengths)]  # The matrix of a complex transform is symmetric.


def _factors(x: ArrayType, kind: FftType, lengths: Shape) -> Factors:
    return untouched_axes(x, x, range(x.ndim - len(lengths), x.ndim))


fft_p: Primitive = Primitive(
    "fft",
    infer=_infer,
    evaluate=_evaluate,
    jvp=linear_jvp(lambda: fft_p),
    transpose=_transpose,
    batch=lambda xs, batched, **params: fft_p.bind(xs[0], **params),
    factors=_factors,
    on_host=True,
)
