"""Convolution and spectral analysis, as in `scipy.signal`."""

from murni.scipy.signal._convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve
from murni.scipy.signal._spectra import csd, detrend, istft, stft, welch

__all__ = [
    "convolve", "convolve2d", "correlate", "correlate2d", "csd", "detrend", "fftconvolve", "istft", "stft", "welch",
]  # fmt: skip
