"""Factorisations."""

from typing import Any, NamedTuple

import murni.numpy as mnp
from murni.core.array import Array
from murni.lax import linalg as lax_linalg
from murni.lax.linalg import _householder, _spectral
from murni.lax.linalg import _matrices as mx
from murni.numpy.linalg._operands import stack_of


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: Any, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower triangular `L` with `L @ L^H == a`, or its adjoint. It is NaN where `a` is not positive definite."""
    factor = lax_linalg.cholesky(stack_of("cholesky", a, square=True), symmetrize_input=symmetrize_input)
    return mx.adjoint(factor) if upper else factor


def qr(a: Any, mode: str = "reduced") -> Any:
    """`(Q, R)` in "reduced" or "complete" size, only `R` for "r", or LAPACK's reflections and scales for "raw"."""
    a = stack_of("qr", a)
    if mode not in ("reduced", "complete", "full", "r", "raw"):
        raise ValueError(f"qr has no mode {mode!r}. Use 'reduced', 'complete', 'r' or 'raw'.")
    if mode == "raw":
        packed, scales = _householder.reflectors(a)
        return QRResult(mx.transposed(packed), scales)
    if mode == "r":
        return _householder.triangular_factor(a)
    return QRResult(*lax_linalg.qr(a, full_matrices=mode == "complete"))


def eig(a: Any) -> EigResult:
    """The complex eigenvalues and right eigenvectors, as columns, of a general matrix."""
    return EigResult(*lax_linalg.eig(stack_of("eig", a, square=True), compute_left_eigenvectors=False))


def eigvals(a: Any) -> Array:
    """The complex eigenvalues of a general matrix."""
    a = stack_of("eigvals", a, square=True)
    return lax_linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False)[0]


def _reads_lower(triangle: str | None) -> bool:
    if triangle not in (None, "L", "U"):
        raise ValueError(f"UPLO is {triangle!r}. Use 'L' for the lower triangle or 'U' for the upper one.")
    return triangle != "U"


def eigh(a: Any, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The ascending eigenvalues and the eigenvectors, as columns, of a Hermitian matrix."""
    a = stack_of("eigh", a, square=True)
    return EighResult(*lax_linalg.eigh(a, lower=_reads_lower(UPLO), symmetrize_input=symmetrize_input)[::-1])


def eigvalsh(a: Any, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The ascending eigenvalues of a Hermitian matrix."""
    return _spectral.eigvalsh(stack_of("eigvalsh", a, square=True), _reads_lower(UPLO), symmetrize_input)


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`(U, S, Vh)` with `U @ diag(S) @ Vh == a` and `S` descending, or only `S` without `compute_uv`."""
    a = stack_of("svd", a, square=hermitian)
    if not hermitian:
        found = lax_linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, subset_by_index=subset_by_index)
        return SVDResult(*found) if compute_uv else found
    vectors, values = lax_linalg.eigh(a, subset_by_index=subset_by_index)
    order = mnp.flip(mnp.argsort(abs(values), axis=-1), -1)
    values = mx.reordered(mx.as_row(values), order, -1)
    if not compute_uv:
        return abs(mx.as_vector(values))
    u = mx.reordered(vectors, order, -1)
    return SVDResult(u, abs(mx.as_vector(values)), mx.adjoint(mnp.where(values < 0, -u, u)))


def svdvals(x: Any, /) -> Array:
    """The singular values, descending."""
    return svd(x, compute_uv=False)
