"""Discrete cosine transforms of type 2, as in `scipy.fft`. `norm` is "backward" (the default), "ortho" or "forward"."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import murni.numpy as mnp
from murni.core.array import Array
from murni.core.sizes import is_symbolic
from murni.core.types import canonical_axis
from murni.lax.linalg._matrices import is_complex
from murni.numpy import fft
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact
from murni.primitives.elementwise import complex_
from murni.primitives.slicing import pad_axis, slice_axis

__all__ = ["dct", "dctn", "idct", "idctn"]


def _twiddles(n: int, norm: str | None) -> Any:
    """What turns half the spectrum of the reordered signal into the cosine transform (Makhoul, 1980)."""
    library: Any = mnp if is_symbolic(n) else np
    k, n = library.arange(n // 2 + 1, dtype=np.float64), library.asarray(n, np.float64)
    scale = {"ortho": library.where(k, 2 * n, 4 * n) ** -0.5, "forward": 0.5 / n}.get(str(norm), 1)
    return 2 * library.exp(-0.5j * np.pi * k / n) * scale


def _first(x: Array, count: int) -> Array:
    """Unlike `x[..., :count]`, it has exactly that size, even if it is symbolic."""
    return slice_axis(x, x.ndim - 1, 0, count)


def _forward(x: Array, norm: str | None) -> Array:
    """The even samples go first, and then the odd ones backwards. Element k of their spectrum gives k and n - k."""
    n = x.shape[-1]
    spectrum = fft.rfft(mnp.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], -1))
    turned = spectrum * mnp.asarray(_twiddles(n, norm), spectrum.dtype)
    return mnp.concatenate([turned.real, -turned.imag[..., 1 : (n + 1) // 2][..., ::-1]], -1)


def _backward(x: Array, norm: str | None) -> Array:
    n, last, x = x.shape[-1], x.ndim - 1, x.astype(mnp.result_type(x.dtype, np.float32))
    turned = complex_(_first(x, n // 2 + 1), -pad_axis(_first(x[..., ::-1], n // 2), 0, last, 1, 0))
    y, half = fft.irfft(turned * mnp.asarray(1 / _twiddles(n, norm), turned.dtype), n), (n + 1) // 2
    return _first(mnp.stack([_first(y, half), _first(y[..., ::-1], half)], -1).reshape(*x.shape[:-1], 2 * half), n)


def _over_axes(transform: Callable[..., Array], x: Any, type: int, sizes: Any, axes: Any, norm: str | None) -> Array:
    if type != 2:
        raise NotImplementedError(f"Only the cosine transform of type 2 exists, not type {type}. Use idct for type 3.")
    choice("norm", norm, None, "backward", "ortho", "forward")
    (x,) = inexact(x)
    if is_complex(x):
        return complex_(*(_over_axes(transform, part, type, sizes, axes, norm) for part in (x.real, x.imag)))
    axes = range(-(x.ndim if sizes is None else len(sizes)), 0) if axes is None else axes
    axes = [canonical_axis(axis, x.ndim) for axis in axes]
    for axis, size in zip(axes, [None] * len(axes) if sizes is None else sizes, strict=True):
        x = x if size is None else pad_axis(x, 0, axis, 0, size - x.shape[axis])
    for axis in axes:
        if x.shape[axis] < 1:
            raise ValueError(
                f"A cosine transform needs a sample along axis {axis}, but {x.type} has none. Check its size."
            )
        x = mnp.moveaxis(transform(mnp.moveaxis(x, axis, -1), norm), -1, axis)
    return x


def dct(x: Any, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The transform along `axis`, which is first cut or padded with zeros to the length `n`."""
    return _over_axes(_forward, x, type, [n], [axis], norm)


def idct(x: Any, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `dct`."""
    return _over_axes(_backward, x, type, [n], [axis], norm)


def dctn(
    x: Any, type: int = 2, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Array:
    """The transform over `axes`, which are first cut or padded with zeros to the lengths `s`."""
    return _over_axes(_forward, x, type, s, axes, norm)


def idctn(
    x: Any, type: int = 2, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: str | None = None
) -> Array:
    """The inverse of `dctn`."""
    return _over_axes(_backward, x, type, s, axes, norm)
