"""The discrete Fourier transform over the last axes of an array."""

import enum
import math
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, from_numpy
from murni.core.dtypes import DType
from murni.core.primitive import Factors, Linear, Primitive
from murni.core.types import ArrayType, Shape
from murni.primitives import butterflies
from murni.primitives.arithmetic import mul
from murni.primitives.base import common_dtype, linear_jvp, scipy_module, untouched_axes
from murni.primitives.elementwise import and_, complex_, conj, imag, lt, or_, real, select
from murni.primitives.shapes import iota, reshape
from murni.primitives.slicing import concatenate, pad_axis, slice_axis


class FftType(enum.IntEnum):
    """Forward or inverse, between complex arrays or between a real one and half of its spectrum."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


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


def _weights(count: int, lengths: Shape, dtype: DType) -> Array:
    """In half of a spectrum, each frequency but the first and the Nyquist one also stands for its mirror image."""
    counts = np.where(2 * np.arange(count) % max(lengths[-1], 1), 2, 1)
    return from_numpy(counts / max(math.prod(lengths), 1), dtype)


def _with_real_ends(z: Array, length: int) -> Array:
    """In half of a spectrum, the first frequency and the Nyquist one have no imaginary part."""
    frequency = iota(dtypes.int32, z.shape, z.ndim - 1)
    is_inside = and_(lt(0, frequency), lt(frequency, (length + 1) // 2))
    return select(or_(is_inside, lt(iota(dtypes.int32, z.shape, 0), 1)), z, 0)


def _expand(x: Array, kind: FftType, lengths: Shape) -> Any:
    if not x.size or any(butterflies.radices(length) is None for length in lengths):
        return NotImplemented
    parts = [x] if kind is FftType.RFFT else [real(x), imag(x)]
    if kind in (FftType.IFFT, FftType.IRFFT):
        scale = 1 / math.prod(lengths) if kind is FftType.IFFT else _weights(x.shape[-1], lengths, parts[0].dtype)
        parts = [mul(part, scale) for part in parts]
    z, shape = concatenate([reshape(part, (1, *x.shape)) for part in parts], 0), _infer(x.type, kind, lengths).shape
    axes = list(enumerate(lengths, x.ndim - len(lengths)))
    for axis, length in reversed(axes) if kind is FftType.RFFT else axes:
        sign, is_last = -1 if kind in (FftType.FFT, FftType.RFFT) else 1, axis == x.ndim - 1
        if kind is FftType.IRFFT and is_last:
            z = butterflies.transform(_with_real_ends(z, length), axis + 1, length, sign, length, 1)
        else:
            z = butterflies.transform(z, axis + 1, length, sign, shape[axis], 2)
            z = _with_real_ends(z, length) if kind is FftType.RFFT and is_last else z
    parts = [reshape(slice_axis(z, 0, n, n + 1), shape) for n in range(len(z))]
    return parts[0] if kind is FftType.IRFFT else complex_(*parts)


def _transpose(cotangent: Array, x: Linear, kind: FftType, lengths: Shape) -> list[Array]:
    if kind is FftType.RFFT:
        whole = pad_axis(cotangent, 0, cotangent.ndim - 1, 0, lengths[-1] - cotangent.shape[-1])
        return [real(fft_p.bind(whole, kind=FftType.FFT, lengths=lengths))]
    if kind is FftType.IRFFT:
        weights = _weights(x.type.shape[-1], lengths, x.type.dtype)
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
    expand=_expand,
    on_host=True,
)
