"""Discrete Fourier transforms over the last axes of an array."""

from collections.abc import Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import as_size
from murni.primitives.arithmetic import to_complex
from murni.primitives.elementwise import convert
from murni.primitives.fourier import FftType, fft_p

__all__ = ["FftType", "fft"]


def fft(x: Any, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """Transform the last axes of `x`. `fft_lengths` are their sizes in the signal, as opposed to the spectrum."""
    if isinstance(fft_type, str) and fft_type.upper() not in FftType.__members__:
        raise ValueError(f"fft: {fft_type!r} is no kind of transform. Use 'fft', 'ifft', 'rfft' or 'irfft'.")
    kind = FftType[fft_type.upper()] if isinstance(fft_type, str) else FftType(fft_type)
    x, lengths = as_array(x), tuple(map(as_size, fft_lengths))
    x = convert(x, dtypes.computed_in(dtypes.to_inexact(x.dtype)))
    if kind is FftType.RFFT and dtypes.kind(x.dtype) == "c":
        raise ValueError(f"rfft takes a real array, not {x.type}. Use fft, or take the real part.")
    x = x if kind is FftType.RFFT else to_complex(x)
    return fft_p.bind(x, kind=kind, lengths=lengths) if lengths else x
