"""Elementwise primitives with sparse operands. The result is sparse wherever zeros give zero."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, adopt
from murni.core.primitive import Primitive
from murni.core.tracing import EAGER, Params, under
from murni.core.types import Shape
from murni.primitives.arithmetic import add, div, mul, neg, sub
from murni.primitives.base import broadcast_shapes, zero
from murni.primitives.elementwise import and_, convert_p, imag, not_, real, select_p, stop_gradient
from murni.primitives.slicing import slice_axis
from murni.sparse._arrays import BCOO
from murni.sparse._conversion import bcoo_todense, sampled
from murni.sparse._entries import Entries, assemble, entries, joined, masked, places, put, without_duplicates
from murni.sparse._layouts import in_one_layout
from murni.sparse._products import dot_sparse
from murni.sparse._shapes import broadcast_to, reshape


def uniform(x: Any) -> Concrete | None:
    """The one value of a concrete array that is a broadcast scalar."""
    if type(x) is Concrete and x.size and not any(step and size > 1 for step, size in zip(x.buffer.strides, x.shape)):
        return adopt(np.array(x.buffer[(0,) * x.ndim]))
    return None


def is_zero(x: Any) -> bool:
    return (value := uniform(x)) is not None and not value.buffer


def _mapped(mat: BCOO, data: Array) -> BCOO:
    """`mat` with other data, and zeros in its padding."""
    return mat._with_data(masked(data, entries(mat).valid))


def _share_entries(mats: Sequence[BCOO]) -> bool:
    return all(mat.indices is mats[0].indices and mat.shape == mats[0].shape for mat in mats)


def _on_one_pattern(mats: Sequence[BCOO]) -> list[BCOO]:
    """Arrays of one shape, each with one entry at every place where any has one."""
    if _share_entries(mats) and (mats[0].unique_indices or len(mats) == 1):
        return list(map(without_duplicates, mats[:1])) + list(mats[1:])
    mats = in_one_layout(mats)
    parts = [entries(mat) for mat in mats]
    _, coords, valid = joined([part._replace(data=part.valid) for part in parts])
    distinct, results, start = places(coords, valid, math.prod(mats[0]._sparse_shape)), [], 0
    for mat in mats:
        slot, start = slice_axis(distinct.slot, mat.n_batch, start, start + mat.nse), start + mat.nse
        found = Entries(put(mat.data, slot, distinct.valid.shape[-1]), distinct.coords, distinct.valid)
        results.append(assemble(found, mat.shape, mat.indices.dtype, True, True))
    return results


def _sum(x: BCOO, y: BCOO) -> BCOO:
    if _share_entries([x, y]):
        return x._with_data(x.data + y.data)
    x, y = in_one_layout([x, y])
    return assemble(joined([entries(x), entries(y)]), x.shape, x.indices.dtype)


def _intersection(x: BCOO, y: BCOO, shape: Shape) -> BCOO:
    """The product, in which an axis that is broadcast is one of the other operand alone."""
    labelled = []
    for mat in (x, y):
        labels = [axis for axis, size in enumerate(mat.shape, len(shape) - mat.ndim) if size == shape[axis]]
        labelled.append((mat if len(labels) == mat.ndim else reshape(mat, tuple(shape[a] for a in labels)), labels))
    (x, left), (y, right) = labelled
    return dot_sparse(x, y, left, right, range(len(shape)))


def _is_additive(primitive: Primitive, mat: BCOO, params: Params) -> bool:
    """Whether duplicates may stay apart."""
    if primitive is convert_p:
        return params["dtype"] == mat.dtype or (dtypes.is_inexact(mat.dtype) and dtypes.is_inexact(params["dtype"]))
    return primitive in (neg, real, imag, stop_gradient)


def _keeping_zeros(primitive: Primitive, operands: Sequence[Any], shape: Shape, params: Params) -> BCOO | None:
    """Any operation whose dense operands are known scalars, if it gives zero where its sparse operands have none."""
    background: list[Any] = [zero(x.dtype) if isinstance(x, BCOO) else uniform(x) for x in operands]
    if any(value is None for value in background):
        return None
    with under(EAGER):
        if not is_zero(primitive.bind(*background, **params)):
            return None
    mats = _on_one_pattern([broadcast_to(x, shape) for x in operands if isinstance(x, BCOO)])
    given = iter(mats)
    values = [next(given).data if isinstance(x, BCOO) else value for x, value in zip(operands, background)]
    return _mapped(mats[0], primitive.bind(*values, **params))


def apply(primitive: Primitive, operands: Sequence[Any], params: Params) -> Any:
    """The result, or None if it would have to be dense although no operand is as large."""
    shape, sparse = broadcast_shapes(*(x.shape for x in operands)), [isinstance(x, BCOO) for x in operands]
    x, y = operands[0], operands[-1]
    if len(operands) == 1 and _is_additive(primitive, x, params):
        return x._with_data(primitive.bind(x.data, **params))
    if primitive in (add, sub) and all(sparse):
        return _sum(broadcast_to(x, shape), broadcast_to(y if primitive is add else y._with_data(neg(y.data)), shape))
    multiplies = primitive is mul or (primitive is and_ and x.dtype == dtypes.bool_)
    if multiplies and all(sparse) and not _share_entries(operands):
        return _intersection(x, y, shape)
    if multiplies and not all(sparse):
        mat, factor = (broadcast_to(x, shape), y) if sparse[0] else (broadcast_to(y, shape), x)
        return _mapped(mat, primitive.bind(mat.data, sampled(factor, mat)))
    if primitive is div and sparse == [True, False]:
        mat = broadcast_to(x if dtypes.is_inexact(x.dtype) else without_duplicates(x), shape)
        return _mapped(mat, div(mat.data, sampled(y, mat, 1)))
    if primitive is select_p and not sparse[0] and all(isinstance(s, BCOO) or is_zero(s) for s in operands[1:]):
        sides = [(broadcast_to(s, shape), pick) for s, pick in zip(operands[1:], (x, not_(x))) if isinstance(s, BCOO)]
        kept = [
            mat._with_data(select_p.bind(sampled(pick, mat), mat.data, zero(mat.dtype), **params))
            for mat, pick in sides
        ]
        return kept[0] if len(kept) == 1 else _sum(*kept)
    if (result := _keeping_zeros(primitive, operands, shape, params)) is not None:
        return result
    if not shape or any(not flag and operand.shape == shape for flag, operand in zip(sparse, operands)):
        return primitive.bind(*(bcoo_todense(x) if flag else x for flag, x in zip(sparse, operands)), **params)
    return None
