"""The discrete Fourier transform over the last axes of an array."""

import enum
import math
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, from_numpy
from murni.core.primitive import Factors, Linear, Primitive
from murni.core.sizes import greater, is_symbolic
from murni.core.types import ArrayType, Shape
from murni.primitives import fft_algorithms
from murni.primitives.arithmetic import mul
from murni.primitives.base import common_dtype, linear_jvp, scipy_module, untouched_axes
from murni.primitives.elementwise import complex_, conj, convert, imag, real
from murni.primitives.shapes import iota, move_axis, zeros

_LONGEST_APART = 512  # Longer rows gain nothing from the four-step method, and lose if they are really columns.


class FftType(enum.IntEnum):
    """Forward or inverse, between complex arrays or between a real one and half of its spectrum."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def _infer(x: ArrayType, kind: FftType, lengths: Shape) -> ArrayType:
    common_dtype([x], "f" if kind is FftType.RFFT else "c")
    half = (*lengths[:-1], fft_algorithms.half_length(lengths[-1]))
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


def _expand(x: Array, kind: FftType, lengths: Shape) -> Array:
    if not x.size:
        return zeros(_infer(x.type, kind, lengths))
    last, sign = x.ndim - 1, -1 if kind in (FftType.FFT, FftType.RFFT) else 1
    axes = range(x.ndim - len(lengths), x.ndim)
    for axis in axes if kind is FftType.IRFFT else reversed(axes):
        if axis == last and kind in (FftType.RFFT, FftType.IRFFT):
            x = fft_algorithms.rfft(x) if kind is FftType.RFFT else fft_algorithms.irfft(x, lengths[-1])
        else:
            apart = axis == last and x.shape[axis] <= _LONGEST_APART
            x = move_axis(fft_algorithms.fft(move_axis(x, axis, last), sign, apart), last, axis)
    if sign < 0:
        return x
    scale = 1 / math.prod(lengths)
    return mul(x, scale) if kind is FftType.IRFFT else complex_(mul(real(x), scale), mul(imag(x), scale))


def _mirror_counts(length: int) -> Any:
    if not is_symbolic(length):
        return fft_algorithms.mirror_counts(length)
    places = iota(dtypes.int32, (fft_algorithms.half_length(length),), 0)
    return convert((places > 0) & (2 * places != length), dtypes.float64) + 1


def _in_dtype(weights: Any, dtype: dtypes.DType) -> Array:
    return convert(weights, dtype) if isinstance(weights, Array) else from_numpy(weights, dtype)


def _transpose(cotangent: Array, x: Linear, kind: FftType, lengths: Shape) -> list[Array]:
    if kind is FftType.RFFT:
        # The real part of a transform of half a spectrum is itself a real transform, at half the work.
        if outer := lengths[:-1]:
            last, first = cotangent.ndim - 1, cotangent.ndim - len(lengths)
            cotangent = fft_p.bind(move_axis(cotangent, last, first), kind=FftType.FFT, lengths=outer)
            cotangent = move_axis(cotangent, first, last)
        counts, length = _mirror_counts(lengths[-1]), lengths[-1]
        scales = (_in_dtype(own, x.type.dtype) for own in (length / counts, (1 - counts) * length / 2))
        spectrum = complex_(*map(mul, (real(cotangent), imag(cotangent)), scales))
        return [fft_p.bind(spectrum, kind=FftType.IRFFT, lengths=lengths[-1:])]
    if kind is FftType.IRFFT:
        weights = _in_dtype(_mirror_counts(lengths[-1]) / greater(math.prod(lengths), 1), x.type.dtype)
        return [mul(conj(fft_p.bind(cotangent, kind=FftType.RFFT, lengths=lengths)), weights)]
    return [fft_p.bind(cotangent, kind=kind, lengths=lengths)]  # The matrix of a complex transform is symmetric.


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
    expand_on_cpu=lambda in_loop, x, **params: [_expand(x, **params)],
    on_host=True,
)
