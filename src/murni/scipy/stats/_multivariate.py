"""Distributions of vectors."""

import math
from typing import Any

from murni import lax
from murni import numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.source import at, user_source
from murni.lax._special.densities import log_gamma_density
from murni.lax._special.series import INF, typed_like
from murni.numpy._promotion import promote_inexact
from murni.primitives.elementwise import convert
from murni.scipy.stats._family import module


def whitened(lower: Array, x: Array) -> Array:
    """The vectors x[..., n], solved against the Cholesky factors lower[..., n, n]."""
    if lower.ndim == 2:  # One solve with many right-hand sides.
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return lax.linalg.triangular_solve(lower, rows, lower=True, transpose_a=True).reshape(x.shape)
    batch = mnp.broadcast_shapes(lower.shape[:-2], x.shape[:-1])
    lower, x = mnp.broadcast_to(lower, batch + lower.shape[-2:]), mnp.broadcast_to(x, batch + x.shape[-1:])
    return lax.linalg.triangular_solve(lower, x[..., None], left_side=True, lower=True)[..., 0]


def _normal_logpdf(x: Any, mean: Any, cov: Any, allow_singular: None = None) -> Array:
    """The logarithm of the density at x[..., n], for mean[..., n] and cov[..., n, n] or one variance."""
    if allow_singular:
        raise NotImplementedError(f"multivariate_normal: cov must be positive definite.{at(user_source())}")
    x, mean, cov = promote_inexact(x, mean, cov)
    offset = x - mean if mean.ndim else (x - mean)[..., None]
    size = offset.shape[-1]
    if not cov.ndim or not mean.ndim:
        return -0.5 * (mnp.sum(offset * offset, -1) / cov + size * mnp.log(2 * math.pi * cov))
    if cov.shape[-2:] != (size, size):
        raise ValueError(f"multivariate_normal: cov must be [..., {size}, {size}], not {cov.type}.{at(user_source())}")
    lower = mnp.linalg.cholesky(cov)
    white, log_volume = whitened(lower, offset), mnp.log(mnp.diagonal(lower, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * (mnp.sum(white * white, -1) + size * math.log(2 * math.pi)) - log_volume


multivariate_normal = module(
    "multivariate_normal",
    "multivariate normal",
    logpdf=_normal_logpdf,
    pdf=lambda x, mean, cov: mnp.exp(_normal_logpdf(x, mean, cov)),
)


def _dirichlet_logpdf(x: Any, alpha: Any) -> Array:
    """The logarithm of the density at points along the first axis of `x`, whose last coordinate may be left out."""
    x, alpha = promote_inexact(x, alpha)
    if alpha.ndim != 1 or not x.ndim or alpha.shape[0] - x.shape[0] not in (0, 1):
        raise ValueError(
            f"dirichlet: it needs alpha[n] and x[n, ...] or x[n - 1, ...], not {alpha.type} and {x.type}."
            f"{at(user_source())}"
        )
    like, slack = x, mnp.maximum(1e-6, alpha.size**0.5 * float(mnp.finfo(x.dtype).eps))
    x, alpha = convert(x, dtypes.float64), convert(alpha, dtypes.float64)
    if x.shape[0] < alpha.shape[0]:
        x = mnp.concatenate([x, 1 - x.sum(0, keepdims=True)])
    # Independent gamma variates given their sum, whose densities stay accurate for large shapes.
    total, excess = alpha.sum(), x.sum(0) - 1
    terms = log_gamma_density(alpha.reshape(-1, *(1,) * (x.ndim - 1)), total * x).sum(0)
    inside = terms - log_gamma_density(total, total) + (alpha.shape[0] - 1) * mnp.log(total) + total * excess
    return typed_like(mnp.where(mnp.all(x > 0, 0) & (abs(excess) < slack), inside, -INF), like)


dirichlet = module(
    "dirichlet", "Dirichlet", logpdf=_dirichlet_logpdf, pdf=lambda x, alpha: mnp.exp(_dirichlet_logpdf(x, alpha))
)


def _multinomial_logpmf(x: Any, n: Any, p: Any) -> Array:
    """The logarithm of the probability of the counts x[..., k], in `n` trials with the probabilities p[..., k]."""
    given = promote_inexact(x, n, p)[2]
    counts, trials, p = (convert(as_array(value), dtypes.float64) for value in (x, n, given))
    # Independent Poisson counts given their sum, whose probabilities stay accurate for large counts.
    counts, p = mnp.broadcast_arrays(counts, p)
    terms = mnp.where(counts < 0, -INF, log_gamma_density(counts + 1, trials[..., None] * p))
    inside = terms.sum(-1) - log_gamma_density(trials + 1, trials) + trials * (p.sum(-1) - 1)
    return typed_like(mnp.where(counts.sum(-1) == trials, inside, -INF), given)


multinomial = module(
    "multinomial", "multinomial", logpmf=_multinomial_logpmf, pmf=lambda x, n, p: mnp.exp(_multinomial_logpmf(x, n, p))
)
