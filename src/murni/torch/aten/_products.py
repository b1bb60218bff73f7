"""Products of matrices and tensors."""

from collections.abc import Sequence

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.torch.aten._arithmetic import mul, scaled
from murni.torch.aten._operands import Ints, Scalar, cast, is_number, promote, require, result_type, wide
from murni.torch.aten._reductions import sum
from murni.torch.aten._registry import operator


@operator(".default", "linalg_matmul")
def matmul(self: Array, other: Array) -> Array:
    return jnp.matmul(self, other)


@operator()
def mm(self: Array, mat2: Array) -> Array:
    return jnp.matmul(self, mat2)


@operator()
def bmm(self: Array, mat2: Array) -> Array:
    return jnp.matmul(self, mat2)


@operator()
def mv(self: Array, vec: Array) -> Array:
    return jnp.matmul(self, vec)


@operator()
def dot(self: Array, tensor: Array) -> Array:
    return jnp.matmul(self, tensor)


@operator()
def outer(self: Array, vec2: Array) -> Array:
    return mul(self[:, None], vec2)


@operator()
def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.matmul(input, weight.T)
    return product if bias is None else product + bias


@operator()
def bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


@operator()
def addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    product = scaled(jnp.matmul(mat1, mat2, preferred_element_type=dtypes.computed_in(mat1.dtype)), alpha)
    total = product if is_number(beta, 0) else product + scaled(wide(self), beta)  # With no weight, NaN is ignored.
    return cast(total, result_type(mat1, mat2))


@operator()
def addmv(self: Array, mat: Array, vec: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    return addmm(self, mat, vec, beta=beta, alpha=alpha)


@operator()
def baddbmm(self: Array, batch1: Array, batch2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    return addmm(self, batch1, batch2, beta=beta, alpha=alpha)


@operator()
def einsum(equation: str, tensors: Sequence[Array], *, path: Ints | None = None) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *promote(*tensors))


@operator()
def tensordot(self: Array, other: Array, dims_self: Ints, dims_other: Ints) -> Array:
    return jnp.tensordot(self, other, (tuple(dims_self), tuple(dims_other)))


@operator()
def linalg_vecdot(x: Array, y: Array, *, dim: int = -1) -> Array:
    return sum(mul(jnp.conj(x), y), dim)


@operator()
def kron(self: Array, other: Array) -> Array:
    return jnp.kron(*promote(self, other))


@operator()
def linalg_cross(self: Array, other: Array, *, dim: int = -1) -> Array:
    return jnp.cross(self, other, axis=dim)


@operator()
def _grouped_mm(
    self: Array, mat2: Array, offs: Array | None = None, bias: Array | None = None, out_dtype: DType | None = None
) -> Array:
    """Each run of rows, which ends at its entry in `offs`, times its own matrix, as in a mixture of experts."""
    fits = offs is not None and bias is None and (self.ndim, mat2.ndim) == (2, 3)
    require(fits, "_grouped_mm", "takes only rows, a stack of matrices and offsets.", NotImplementedError)
    return lax.ragged_dot(self, mat2, jnp.diff(offs, prepend=0)).astype(out_dtype or self.dtype)
