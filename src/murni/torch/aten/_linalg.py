"""Linear systems, determinants and matrix functions. A singular matrix gives inf or NaN."""

import murni.numpy as jnp
from murni.core.array import Array
from murni.scipy import linalg
from murni.torch.aten._reductions import sum
from murni.torch.aten._registry import operator


@operator()
def trace(self: Array) -> Array:
    return sum(jnp.diagonal(self))


@operator(".default", "inverse")
def linalg_inv(A: Array) -> Array:
    return jnp.linalg.inv(A)


@operator(".default", "det")
def linalg_det(A: Array) -> Array:
    return jnp.linalg.det(A)


@operator(".default", "slogdet")
def linalg_slogdet(A: Array) -> tuple[Array, Array]:
    sign, logarithm = jnp.linalg.slogdet(A)
    return sign, logarithm


@operator()
def logdet(self: Array) -> Array:
    sign, logarithm = linalg_slogdet(self)
    return jnp.log(sign) + logarithm


@operator()
def linalg_solve(A: Array, B: Array, *, left: bool = True) -> Array:
    if not left:
        return jnp.linalg.solve(A.mT, B.mT).mT
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    return jnp.linalg.solve(A, B[..., None])[..., 0] if vectors else jnp.linalg.solve(A, B)


@operator(".default", "matrix_exp")
def linalg_matrix_exp(self: Array) -> Array:
    return linalg.expm(self)


@operator(".default", "matrix_power")
def linalg_matrix_power(self: Array, n: int) -> Array:
    return jnp.linalg.matrix_power(self, n)
