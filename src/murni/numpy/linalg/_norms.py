"""Norms, and the measures of a matrix that come from them."""

import math
from collections.abc import Sequence
from typing import Any

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import greater, surely
from murni.core.types import canonical_axis
from murni.lax import _norms
from murni.numpy.linalg._decompositions import svd, svdvals
from murni.numpy.linalg._operands import epsilon, inexact, stack_of
from murni.numpy.linalg._systems import inv
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import convert, ne
from murni.primitives.reductions import reduce
from murni.primitives.shapes import reshape
from murni.transforms.jit.fast_eager import fast_eager

_INF = float("inf")


def _extreme(x: Array, largest: bool, axes: Sequence[int]) -> Array:
    """Of magnitudes, so the largest of none is zero."""
    result = reduce(x, "max" if largest else "min", axes)
    if surely(1, count := math.prod(x.shape[axis] for axis in axes)) or not largest:
        return result
    return mnp.where(as_array(count) > 0, result, 0)


def _of_vectors(x: Array, order: Any, axes: Sequence[int]) -> Array:
    if isinstance(order, str):
        raise ValueError(f"Invalid order {order!r} for a vector norm. Use a number, such as 1, 2 or numpy.inf.")
    if order in (_INF, -_INF):
        return _extreme(abs_(x), order > 0, axes)
    if order in (0, 1):
        return reduce(abs_(x) if order else convert(ne(x, 0), dtypes.real_part(x.dtype)), "sum", axes)
    return _norms.vector_norm(x, axes, 2 if order is None else order)


def _of_matrices(x: Array, order: Any, axes: Sequence[int]) -> Array:
    if order in (None, "f", "fro"):
        return _of_vectors(x, 2, axes)
    x, last = mnp.moveaxis(x, tuple(axes), (-2, -1)), x.ndim - 2
    if order == "nuc":
        return reduce(svdvals(x), "sum", [last])
    if order not in (1, -1, 2, -2, _INF, -_INF):
        raise ValueError(f"Invalid order {order!r} for a matrix norm. Use 'fro', 'nuc', or plus or minus 1, 2 or inf.")
    sizes = svdvals(x) if abs(order) == 2 else reduce(abs_(x), "sum", [last if abs(order) == 1 else last + 1])
    return _extreme(sizes, order > 0, [last])


def _norm(measure: Any, x: Array, order: Any, axis: Any, keepdims: bool) -> Array:
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = [canonical_axis(axis, x.ndim) for axis in listed]
    if len(set(axes)) != len(axes):
        raise ValueError(f"A norm got the axes {axis}, which repeat. Name each once.")
    (x,) = inexact(x)
    result = convert(measure(convert(x, dtypes.computed_in(x.dtype)), order, axes), dtypes.real_part(x.dtype))
    return reshape(result, [1 if i in axes else size for i, size in enumerate(x.shape)]) if keepdims else result


@fast_eager
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """The vector norm along one axis, or the matrix norm over two. By default, the length of all elements."""
    x = as_array(x)
    count = x.ndim if axis is None else len(axis) if isinstance(axis, Sequence) else 1
    if count not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(f"norm works on one or two axes, not {count} of {x.type}. Pass axis, or use vector_norm.")
    return _norm(_of_matrices if count == 2 else _of_vectors, x, ord, axis, keepdims)


@fast_eager
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """The norm of the elements along `axis`, which may be several axes or all."""
    return _norm(_of_vectors, as_array(x), ord, axis, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The norm of each matrix of a stack."""
    return _norm(_of_matrices, stack_of("matrix_norm", x), ord, (-2, -1), keepdims)


def cond(x: Any, p: Any = None) -> Array:
    """The condition number in the norm `p`, by default the ratio of the extreme singular values."""
    x = stack_of("cond", x, square=p not in (None, 2, -2))
    if any(size < 1 for size in x.shape[-2:]):
        raise ValueError(f"The empty matrix {x.type} has no condition number. Check its size first.")
    if p in (None, 2, -2):
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        ratio = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    return mnp.where(mnp.isnan(ratio) & ~mnp.any(mnp.isnan(x), axis=(-2, -1)), _INF, ratio)


def matrix_rank(M: Any, rtol: Any = None, *, hermitian: bool = False, tol: Any = None) -> Array:
    """How many singular values exceed `tol`, or else `rtol` times the largest."""
    (a,) = inexact(M)
    if rtol is not None and tol is not None:
        raise ValueError("matrix_rank got both rtol and tol. Pass only one.")
    if a.ndim < 2:
        return mnp.any(a != 0).astype(dtypes.int32)
    values = svd(a, compute_uv=False, hermitian=hermitian)
    rtol = greater(*a.shape[-2:]) * epsilon(a) if rtol is None else rtol
    least = (
        values.max(-1, keepdims=True, initial=0) * as_array(rtol)[..., None]
        if tol is None
        else as_array(tol)[..., None]
    )
    return mnp.sum(values > least, axis=-1)
