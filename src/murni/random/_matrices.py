"""Distributions that need a matrix factorisation."""

from typing import Any

from murni import numpy as mnp
from murni.core.array import Array
from murni.core.sizes import maximum, minimum
from murni.lax.linalg._spectral import eigh_as_lapack, svd_as_lapack
from murni.random._draw import draw, result_shape, standard_normal
from murni.random._keys import complaint, static_shape
from murni.transforms.jit.placement import places_result


def _square_root(cov: Array, method: str) -> Array:
    if method == "cholesky":
        return mnp.linalg.cholesky(cov)
    if method == "eigh":
        values, vectors = eigh_as_lapack(cov)  # The signs decide the samples, which are JAX's.
    elif method == "svd":
        values, vectors, _ = svd_as_lapack(cov)
    else:
        raise complaint(ValueError, "multivariate_normal", f"method is 'cholesky', 'eigh' or 'svd', not {method!r}.")
    return vectors * mnp.sqrt(values)[..., None, :]


@places_result
def multivariate_normal(
    key: Any,
    mean: Any,
    cov: Any,
    shape: Any = None,
    dtype: Any = None,
    method: str = "cholesky",
    *,
    out_sharding: Any = None,
) -> Array:
    """Normal vectors with mean[..., n] and cov[..., n, n], along a last axis that follows `shape`.

    The method "svd" also takes a singular covariance.
    """
    name, common = "multivariate_normal", mnp.result_type(mean, cov, 1.0)
    mean, cov = mnp.asarray(mean, common), mnp.asarray(cov, common)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise complaint(ValueError, name, f"it needs mean[..., n] and cov[..., n, n], not {mean.type} and {cov.type}.")
    shape = result_shape(name, shape, mean.shape[:-1], cov.shape[:-2]) + mean.shape[-1:]
    noise = draw(name, standard_normal, key, shape, common if dtype is None else dtype)
    return mean + mnp.einsum("...ij,...j->...i", _square_root(cov, method), noise)


@places_result
def orthogonal(
    key: Any, n: int, shape: Any = (), dtype: Any = None, m: int | None = None, *, out_sharding: Any = None
) -> Array:
    """Uniformly distributed n x m matrices (square by default) with orthonormal rows or columns."""
    rows, columns = static_shape("orthogonal", (n, n if m is None else m))
    tall = (*static_shape("orthogonal", shape), maximum(rows, columns), minimum(rows, columns))
    q, r = mnp.linalg.qr(draw("orthogonal", standard_normal, key, tall, dtype, kinds="fc"))
    # Making the diagonal of r positive undoes the bias of the factorisation's sign convention (Mezzadri, 2007).
    q = q * mnp.sign(mnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    return mnp.swapaxes(q, -1, -2) if rows < columns else q
