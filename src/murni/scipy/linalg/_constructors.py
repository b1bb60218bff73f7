"""Matrices with a special structure. Those built from a vector map over any axes before it."""

import operator
from typing import Any

import numpy as np

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, from_numpy
from murni.core.sizes import as_size, maximum, minimum
from murni.lax.linalg import _matrices as mx
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact
from murni.primitives.base import scipy_module
from murni.primitives.indexing import gather
from murni.primitives.shapes import transpose
from murni.primitives.slicing import pad_axis


def _alike(*given: Any) -> list[Array]:
    """In their common dtype, which NumPy's data and lists reach without a stop at 32 bits."""
    dtype = mnp.result_type(*map(mnp.asarray, given))
    return [mnp.asarray(x, dtype) for x in given]


def _vectors(*given: Any) -> list[Array]:
    return mx.stacked_alike(*map(mnp.atleast_1d, _alike(*given)), ranks=[1] * len(given))


def _grid(height: int, width: int) -> tuple[Array, Array]:
    return mnp.arange(height)[:, None], mnp.arange(width)


def _picked(vector: Array, places: Array) -> Array:
    return transpose(gather(vector, [places], [vector.ndim - 1]), [*range(2, vector.ndim + 1), 0, 1])


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def block_diag(*arrs: Any) -> Array:
    """The matrices along the diagonal of a larger one. A vector counts as one row."""
    blocks = [*map(mnp.atleast_2d, _alike(*arrs))] if arrs else [mnp.zeros((1, 0))]
    _require(all(x.ndim == 2 for x in blocks), f"block_diag takes at most 2 axes, not {[x.type for x in blocks]}.")
    width, start, strips = sum(x.shape[1] for x in blocks), 0, []
    for block in blocks:
        strips.append(pad_axis(block, 0, 1, start, width - (start := start + block.shape[1])))
    return mnp.concatenate(strips)


def toeplitz(c: Any, r: Any = None) -> Array:
    """Constant along each diagonal, with the first column `c` and the first row `r`, by default its conjugate."""
    c, r = _vectors(c, mnp.conj(mnp.asarray(c)) if r is None else r)
    i, j = _grid(c.shape[-1], r.shape[-1])
    return _picked(mnp.concatenate([c[..., ::-1], r[..., 1:]], -1), c.shape[-1] - 1 - i + j)


def hankel(c: Any, r: Any = None) -> Array:
    """Constant along each antidiagonal, with the first column `c` and the last row `r`, by default zeros."""
    c, r = _vectors(c, mnp.zeros_like(mnp.asarray(c)) if r is None else r)
    i, j = _grid(c.shape[-1], r.shape[-1])
    return _picked(mnp.concatenate([c, r[..., 1:]], -1), i + j)


def circulant(c: Any) -> Array:
    """Each column is `c`, rolled one place further than the one before."""
    (c,) = _vectors(c)
    i, j = _grid(c.shape[-1], c.shape[-1])
    return _picked(c, (i - j) % c.shape[-1])


def convolution_matrix(a: Any, n: int, mode: str = "full") -> Array:
    """The matrix that maps a vector of `n` elements to `convolve(a, vector, mode)`."""
    (a,), n = _vectors(a), as_size(n)
    _require(n > 0 and a.shape[-1] > 0, f"convolution_matrix needs a positive n and some taps, not {n} and {a.type}.")
    short, long = minimum(n, a.shape[-1]), maximum(n, a.shape[-1])
    spans = {"full": (0, long + short - 1), "same": ((short - 1) // 2, long), "valid": (short - 1, long - short + 1)}
    start, height = spans[choice("mode", mode, *spans)]
    i, j = _grid(height, n)
    return _picked(pad_axis(a, 0, a.ndim - 1, n - 1, n - 1), i - j + (start + n - 1))


def _with_subdiagonal(first_row: Array, below: Any) -> Array:
    i, j = _grid(first_row.shape[-1], first_row.shape[-1])
    return mnp.where(i == 0, mx.as_row(first_row), mnp.where(i == j + 1, below, 0))


def companion(a: Any) -> Array:
    """The matrix whose eigenvalues are the roots of the polynomial `a`, highest power first."""
    (a,) = inexact(*_vectors(a))
    _require(a.shape[-1] > 1, f"companion needs at least two coefficients, not {a.type}.")
    return _with_subdiagonal(-a[..., 1:] / a[..., :1], 1)


def leslie(f: Any, s: Any) -> Array:
    """The matrix of a population model: fecundities `f` in the first row, and survival rates `s` below the diagonal."""
    f, s = _vectors(f, s)
    _require(f.shape[-1] == s.shape[-1] + 1 > 1, f"leslie needs n > 1 and n - 1 elements, not {f.type} and {s.type}.")
    return _with_subdiagonal(f, mx.as_row(pad_axis(s, 0, s.ndim - 1, 0, 1)))


def fiedler(a: Any) -> Array:
    """The distances `abs(a[i] - a[j])`."""
    (a,) = _vectors(a)
    column, row = mx.as_column(a), mx.as_row(a)
    return mnp.maximum(column, row) - mnp.minimum(column, row) if dtypes.kind(a.dtype) == "u" else abs(column - row)


def fiedler_companion(a: Any) -> Array:
    """A matrix with the eigenvalues of `companion(a)` and only five diagonals."""
    (a,) = inexact(*_vectors(a))
    _require(a.shape[-1] > 0, "fiedler_companion needs at least one coefficient.")
    size = a.shape[-1] - 1
    # SciPy lays out the pattern: it puts -k where coefficient k goes, and 1 where a one does.
    marks = scipy_module("linalg").fiedler_companion([1, *range(1, size + 1)]) if size else np.zeros((0, 0))
    marks = from_numpy(marks, dtypes.int32)
    return mnp.where(marks < 0, _picked(-a / a[..., :1], -marks), marks.astype(a.dtype))


def _constant(name: str, n: int, *args: Any, dtype: Any = float, **kwargs: Any) -> Array:
    """A matrix that depends on no array, so that SciPy can make it while tracing."""
    made = getattr(scipy_module("linalg"), name)(operator.index(n), *args, **kwargs)
    return from_numpy(made, dtypes.explicit(dtype))


def hilbert(n: int) -> Array:
    """The matrix of `1 / (i + j + 1)`."""
    i, j = _grid(n, n)
    return 1 / (i + j + 1)


def invhilbert(n: int) -> Array:
    """The inverse of `hilbert(n)`."""
    return _constant("invhilbert", n)


def pascal(n: int, kind: str | None = None) -> Array:
    """The binomial coefficients, as a "symmetric" (default), "lower" or "upper" matrix."""
    return _constant("pascal", n, kind or "symmetric", exact=False)


def invpascal(n: int, kind: str | None = None) -> Array:
    """The inverse of `pascal(n, kind)`."""
    return _constant("invpascal", n, kind or "symmetric", exact=False)


def hadamard(n: int, dtype: Any = int) -> Array:
    """Sylvester's matrix of 1 and -1 with orthogonal rows. `n` must be a power of two."""
    return _constant("hadamard", n, dtype=dtype)


def helmert(n: int, full: bool = False) -> Array:
    """The orthonormal Helmert contrasts, after a constant row if `full`."""
    return _constant("helmert", n, full)


def dft(n: int, scale: str | None = None, *, dtype: Any = None) -> Array:
    """The matrix of the discrete Fourier transform, divided by "sqrtn" or "n" if `scale` says so."""
    dtype = dtypes.explicit(complex if dtype is None else dtype)
    _require(dtypes.kind(dtype) == "c", f"dft needs a complex dtype, not {dtype}.")
    return _constant("dft", n, scale, dtype=dtype)
