"""Convolution and correlation of two arrays of one rank.

A result is "full", the "same" size as the first operand, or only the "valid" part where one covers the other.
"""

from collections.abc import Sequence
from typing import Any

import murni.numpy as mnp
from murni.core.array import Array
from murni.core.sizes import estimate, happen_to_equal, minimum
from murni.core.types import canonical_axis
from murni.lax.linalg._matrices import is_complex
from murni.numpy import fft
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact
from murni.primitives.elementwise import conj
from murni.primitives.fft_algorithms import fast_length
from murni.primitives.products import conv
from murni.primitives.shapes import reverse
from murni.primitives.slicing import slice_, slice_axis


def _operands(in1: Any, in2: Any) -> list[Array]:
    x, y = inexact(in1, in2)
    if x.ndim != y.ndim or x.size < 1 or y.size < 1:
        raise ValueError(f"A convolution needs two arrays of one rank that are not empty, not {x.type} and {y.type}.")
    return [x, y]


def _spans(mode: str, first: Sequence[int], second: Sequence[int], late: bool = False) -> list[tuple[int, int]]:
    """The start and length of the part of the full result that `mode` keeps. `late` moves an even kernel's centre."""
    pairs = list(zip(first, second))
    if choice("mode", mode, "full", "same", "valid") == "full":
        return [(0, m + n - 1) for m, n in pairs]
    if mode == "same":
        return [((n - 1 + late) // 2, m) for m, n in pairs]
    if len(pairs) > 1 and any(m < n for m, n in pairs) and any(m > n for m, n in pairs):
        raise ValueError(f"For mode='valid', one of the shapes {first} and {second} must cover the other. Pad one.")
    return [(minimum(m, n) - 1, abs(m - n) + 1) for m, n in pairs]


def _direct(x: Array, y: Array, spans: Sequence[tuple[int, int]]) -> Array:
    x, y = (x, y) if estimate(x.size) >= estimate(y.size) else (y, x)
    geometry = [(1, n - 1 - start, start + length - m, 1, 1) for m, n, (start, length) in zip(x.shape, y.shape, spans)]
    return conv(x[None, None, ..., None], _flipped(y)[None, ..., None, None], geometry)[0, 0, ..., 0]


def _flipped(x: Array) -> Array:
    return reverse(x, range(x.ndim))


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """The convolution over all axes, as a direct sum unless `method` is "fft"."""
    if choice("method", method, "auto", "direct", "fft") == "fft":
        return fftconvolve(in1, in2, mode)
    x, y = _operands(in1, in2)
    return _direct(x, y, _spans(mode, x.shape, y.shape))


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """The cross-correlation over all axes, with `in2` conjugated."""
    x, y = _operands(in1, in2)
    return convolve(x, conj(_flipped(y)), mode, method)


def _planar(x: Array, y: Array, mode: str, boundary: str, fillvalue: Any, late: bool) -> Array:
    if x.ndim != 2:
        raise ValueError(f"A two-dimensional convolution needs matrices, not {x.type}. Use convolve or correlate.")
    spans, extension = _spans(mode, x.shape, y.shape, late), {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}
    is_zero = choice("boundary", boundary, *extension) == "fill" and not isinstance(fillvalue, Array) and fillvalue == 0
    if mode == "valid" or is_zero:
        return _direct(x, y, spans)
    fill = {"constant_values": fillvalue} if boundary == "fill" else {}
    x = mnp.pad(x, [(n - 1, n - 1) for n in y.shape], extension[boundary], **fill)
    return _direct(x, y, [(start + n - 1, length) for n, (start, length) in zip(y.shape, spans)])


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, precision: Any = None
) -> Array:
    """The convolution of two matrices. Beyond its edges `in1` is `fillvalue` ("fill"), "wrap"ped or "symm"etric."""
    x, y = _operands(in1, in2)
    return _planar(x, y, mode, boundary, fillvalue, late=False)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, precision: Any = None
) -> Array:
    """The cross-correlation of two matrices, with the boundaries of `convolve2d`."""
    x, y = _operands(in1, in2)
    return _planar(x, conj(_flipped(y)), mode, boundary, fillvalue, late=True)


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: int | Sequence[int] | None = None) -> Array:
    """The convolution over `axes`, by Fourier transforms. The other axes broadcast."""
    x, y = _operands(in1, in2)
    listed = range(x.ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    # Along an axis of one element a convolution is a product that broadcasts.
    if mode == "valid":  # Only then does it change the result.
        x, y = (slice_(z, [0] * z.ndim, [1 if happen_to_equal(n, 1) else n for n in z.shape]) for z in (x, y))
    own = [axis for axis in (canonical_axis(a, x.ndim) for a in listed) if 1 not in (x.shape[axis], y.shape[axis])]
    spans = _spans(mode, [x.shape[axis] for axis in own], [y.shape[axis] for axis in own])
    sizes = [fast_length(x.shape[axis] + y.shape[axis] - 1) for axis in own]
    forward, back = (fft.fftn, fft.ifftn) if is_complex(x) else (fft.rfftn, fft.irfftn)
    result = back(forward(x, sizes, own) * forward(y, sizes, own), sizes, own)
    kept = (
        dict(enumerate(_spans(mode, x.shape, [n if m == 1 else 1 for m, n in zip(x.shape, y.shape)])))
        if mode == "same"
        else {}
    )
    for axis, (start, length) in (kept | dict(zip(own, spans))).items():
        result = slice_axis(result, axis, start, start + length)
    return result
