"""Spectra of overlapping segments of a signal."""

import itertools
from typing import Any

import numpy as np

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, from_numpy
from murni.core.sizes import greater, is_symbolic
from murni.core.types import canonical_axis
from murni.lax.linalg._matrices import is_complex
from murni.numpy import fft
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact
from murni.primitives import slicing
from murni.primitives.base import scipy_module
from murni.primitives.elementwise import conj
from murni.transforms.autodiff.gradients import linear_transpose

_EXTENSIONS: dict[str, dict[str, str]] = {
    "zeros": {"mode": "constant"},
    "constant": {"mode": "edge"},
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
}


def detrend(data: Any, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: Any = None) -> Array:
    """`data` without its mean ("constant"), or without a fitted line between each two of the breakpoints `bp`."""
    (data,) = inexact(mnp.asarray(data))
    if choice("type", type, "linear", "constant") == "constant":
        return data - mnp.mean(data, axis, keepdims=True)
    data, pieces = mnp.moveaxis(data, axis, -1), []
    cuts = sorted({0, *map(int, np.ravel(bp))})
    if cuts[0] < 0 or cuts[-1] > data.shape[-1]:
        raise ValueError(f"detrend: the breakpoints {bp} must lie between 0 and {data.shape[-1]}. Leave out the rest.")
    for start, stop in itertools.pairwise([*cuts, data.shape[-1]]):
        piece, library = slicing.slice_axis(data, data.ndim - 1, start, stop), mnp if is_symbolic(stop) else np
        ramp = library.arange(stop - start, dtype=np.float64) - (stop - start - 1) / 2
        unit = mnp.asarray(ramp / library.maximum(library.linalg.norm(ramp), 0.5), data.dtype)  # One sample has none.
        piece = piece - mnp.mean(piece, -1, keepdims=True)
        pieces.append(piece - (piece @ unit)[..., None] * unit)
    return mnp.moveaxis(mnp.concatenate(pieces, -1), -1, axis)


def _taper(window: Any, nperseg: int | None, length: int, dtype: Any) -> Array:
    """The window for segments of `nperseg` samples. One that is named shrinks to fit a signal of `length`."""
    if isinstance(window, str | tuple):
        size = int(min(256 if nperseg is None else int(nperseg), length))
        if size < 1:
            raise ValueError(f"A segment cannot have {size} samples. Pass a positive nperseg and a longer signal.")
        return from_numpy(scipy_module("signal").get_window(window, size), dtypes.real_part(dtype))
    taper = mnp.asarray(window, dtypes.real_part(dtype))
    if taper.ndim != 1 or not 0 < taper.size <= length or nperseg not in (None, taper.size):
        raise ValueError(f"The window {taper.type} must be a vector of nperseg samples, no longer than the signal.")
    return taper


def _hop(size: int, noverlap: int | None, nfft: int) -> int:
    overlap = size // 2 if noverlap is None else int(noverlap)
    if overlap >= size or nfft < size:
        raise ValueError(f"Segments need noverlap < nperseg <= nfft, but those are {overlap}, {size} and {nfft}.")
    return size - overlap


def _spectra(x: Array, taper: Array, hop: int, nfft: int, trend: Any, onesided: bool, fs: Any) -> tuple[Array, Array]:
    """The frequencies, and the spectra [..., segment, frequency] of the segments of the last axis."""
    segments = slicing.window(x, x.ndim - 1, taper.size, hop)
    if trend:
        segments = trend(segments) if callable(trend) else detrend(segments, type=trend)
    frequencies, transform = (fft.rfftfreq, fft.rfft) if onesided else (fft.fftfreq, fft.fft)
    return frequencies(nfft, 1 / fs, dtype=taper.dtype), transform(segments * taper, nfft)


def stft(
    x: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """The short-time Fourier transform: frequencies, times, and spectra with frequency at `axis` and time last."""
    (x,) = inexact(x)
    axis = canonical_axis(axis, x.ndim)
    x, taper = mnp.moveaxis(x, axis, -1), _taper(window, nperseg, x.shape[axis], x.dtype)
    size, nfft = taper.size, taper.size if nfft is None else int(nfft)
    hop = _hop(size, noverlap, nfft)
    if choice("boundary", boundary, None, *_EXTENSIONS):
        x = mnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (size // 2, size // 2)], **_EXTENSIONS[str(boundary)])
    if padded:
        x = slicing.pad_axis(x, 0, x.ndim - 1, 0, (size - x.shape[-1]) % hop % size)
    frequencies, spectra = _spectra(x, taper, hop, nfft, detrend, return_onesided and not is_complex(x), fs)
    times = (mnp.arange(spectra.shape[-2], dtype=taper.dtype) * hop + (0 if boundary else size / 2)) / fs
    return frequencies, times, mnp.moveaxis(spectra / mnp.sum(taper), -1, axis)


def istft(
    Zxx: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """The times and the signal whose `stft` is nearest to `Zxx`."""
    (spectra,) = inexact(Zxx)
    time_axis, freq_axis = canonical_axis(time_axis, spectra.ndim), canonical_axis(freq_axis, spectra.ndim)
    spectra = mnp.moveaxis(spectra, (time_axis, freq_axis), (-2, -1))
    natural = 2 * (spectra.shape[-1] - 1) if input_onesided else spectra.shape[-1]
    size = natural if nperseg is None else int(nperseg)
    nfft = int(nfft) if nfft is not None else size if input_onesided and size == natural + 1 else natural
    taper, hop = _taper(window, size, size, spectra.dtype), _hop(size, noverlap, nfft)
    segments = (fft.irfft if input_onesided else fft.ifft)(spectra, nfft)[..., :size] * mnp.sum(taper)

    def overlap_added(pieces: Array) -> Array:
        signal = mnp.zeros((*pieces.shape[:-2], size + (pieces.shape[-2] - 1) * hop), pieces.dtype)
        return linear_transpose(lambda x: slicing.window(x, x.ndim - 1, size, hop), signal)(pieces)[0]

    weights = overlap_added(mnp.broadcast_to(taper * taper, segments.shape[-2:]))
    x = overlap_added(segments * taper) / mnp.where(weights > 1e-10, weights, 1)
    x = x[..., size // 2 : x.shape[-1] - size // 2] if boundary else x
    return mnp.arange(x.shape[-1], dtype=taper.dtype) / fs, mnp.moveaxis(x, -1, time_axis - (freq_axis < time_axis))


def csd(
    x: Any,
    y: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Frequencies and Welch's estimate of the cross spectrum of `x` and `y`. The shorter is padded with zeros."""
    signals = [mnp.moveaxis(signal, axis, -1) for signal in inexact(*([x] if y is None else [x, y]))]
    length, onesided = (
        greater(signals[0].shape[-1], signals[-1].shape[-1]),
        return_onesided and not is_complex(signals[0]),
    )
    taper = _taper(window, nperseg, length, signals[0].dtype)
    nfft = taper.size if nfft is None else int(nfft)
    hop = _hop(taper.size, noverlap, nfft)
    signals = [slicing.pad_axis(s, 0, s.ndim - 1, 0, length - s.shape[-1]) for s in signals]
    frequencies, spectra = zip(*(_spectra(s, taper, hop, nfft, detrend, onesided, fs) for s in signals))
    is_density = choice("scaling", scaling, "density", "spectrum") == "density"
    power = conj(spectra[0]) * spectra[-1] / (fs * mnp.sum(taper * taper) if is_density else mnp.sum(taper) ** 2)
    if onesided:  # Each frequency but the first and the Nyquist one also stands for its mirror image.
        power = mnp.where(2 * mnp.arange(power.shape[-1]) % nfft == 0, power, 2 * power)
    if choice("average", average, "mean", "median") == "mean":
        return frequencies[0], mnp.moveaxis(mnp.mean(power, -2), -1, axis)
    bias = 1 + sum(1 / (k + 1) - 1 / k for k in range(2, power.shape[-2], 2))
    median = mnp.median(power.real, -2) + 1j * mnp.median(power.imag, -2)
    return frequencies[0], mnp.moveaxis(median / bias, -1, axis)


def welch(
    x: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Frequencies and the power spectrum of `x`, averaged over overlapping segments."""
    options = fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average
    frequencies, power = csd(x, None, *options)
    return frequencies, power.real
