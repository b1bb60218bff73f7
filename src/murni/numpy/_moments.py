"""Means and variances. Half types are summed and divided in float32, and rounded once."""

import math
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.dtypes import DType
from murni.core.sizes import is_symbolic
from murni.lax._norms import vector_norm
from murni.numpy._arguments import canonical_axes, refuse_out
from murni.numpy._logic import isnan
from murni.numpy._promotion import cast, joined_type, kind, promote_pair
from murni.numpy._reductions import Axes, as_mask, reduced
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives import shapes
from murni.primitives.transcendental import sqrt
from murni.transforms.jit.fast_eager import fast_eager


def _working(a: Any, dtype: Any) -> tuple[Array, DType]:
    """The operand in the type that the work is done in, and the dtype of the result."""
    if dtype is None and isinstance(a, Array) and a.type.dtype is dtypes.float32:
        return a, dtypes.float32
    own = dtypes.to_inexact(joined_type(a)[0])
    if dtype is None:
        return cast(a, dtypes.computed_in(own)), own
    result = dtypes.explicit(dtype)
    return cast(a, dtypes.promote((dtypes.computed_in(own), False), (result, False))[0]), result


def _count(a: Array, axes: Axes, keepdims: bool, where: Any) -> Any:
    if where is None:
        count = math.prod(map(a.type.shape.__getitem__, axes))
        return cast(count, a.dtype, True) if is_symbolic(count) else float(count)
    return ew.convert(reduced(ew.convert(as_mask(where, a), dtypes.int32), "sum", axes, keepdims), a.dtype)


def _mean(a: Array, axes: Axes, keepdims: bool, where: Any) -> Array:
    return ar.div.bind(*promote_pair(reduced(a, "sum", axes, keepdims, None, where), _count(a, axes, keepdims, where)))


@fast_eager
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None
) -> Array:
    """The arithmetic mean over `axis`, of the elements that `where` selects."""
    refuse_out("mean", out)
    a, dtype = _working(a, dtype)
    return ew.convert(_mean(a, canonical_axes(axis, a.ndim), keepdims, where), dtype)


def _spread(a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: bool, where: Any, centre: Any, root: bool) -> Array:
    """The variance, or its `root`."""
    a, result = _working(a, dtype)
    if kind(a) == "c" and dtypes.kind(result) != "c" and dtype is not None:
        raise ValueError("The variance of complex numbers takes no real dtype=. Convert the result instead.")
    axes = canonical_axes(axis, a.ndim)
    deviation = ar.sub(a, _mean(a, axes, True, where) if centre is None else cast(centre, a.dtype))
    if where is not None:
        deviation = ew.where(as_mask(where, a), deviation, 0)
    total = vector_norm(deviation, axes, 2, keepdims) if root else reduced(_squares(deviation), "sum", axes, keepdims)
    count = _count(ew.real(deviation) if kind(a) == "c" else deviation, axes, keepdims, where)
    if isinstance(count, float) and isinstance(ddof, int | float):
        freedom: Any = (count - ddof) ** (0.5 if root else 1) if count > ddof else math.nan
    else:
        freedom = ar.sub(count, cast(ddof, total.dtype))
        freedom = ew.select(ew.gt(freedom, 0), sqrt(freedom) if root else freedom, math.nan)
    return ew.convert(ar.div(total, freedom), dtypes.real_part(result) if dtype is None else result)


def _squares(x: Array) -> Array:
    if kind(x) == "c":
        return ar.add(ar.integer_pow(ew.real(x), 2), ar.integer_pow(ew.imag(x), 2))
    return ar.integer_pow(x, 2)


def _degrees(ddof: Any, correction: Any) -> Any:
    if correction is not None and not (ddof is None or (isinstance(ddof, int) and ddof == 0)):
        raise ValueError("ddof and correction mean the same, so give only one of them.")
    return correction if correction is not None else 0 if ddof is None else ddof


@fast_eager
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    """The sum of squared deviations from the mean over `axis`, divided by their number less `ddof`."""
    refuse_out("var", out)
    return _spread(a, axis, dtype, _degrees(ddof, correction), keepdims, where, mean, root=False)


@fast_eager
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Array:
    """The square root of `var`."""
    refuse_out("std", out)
    return _spread(a, axis, dtype, _degrees(ddof, correction), keepdims, where, mean, root=True)


def _not_nan(a: Any, where: Any) -> Array:
    present = ew.not_(isnan(a))
    return present if where is None else ew.and_(present, as_mask(where, present))


@fast_eager
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, where: Any = None
) -> Array:
    """`mean`, skipping NaN."""
    return mean(a, axis, dtype, out, keepdims, where=_not_nan(a, where))


@fast_eager
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = None,
    mean: Any = None,
    *,
    correction: Any = None,
) -> Array:
    """`var`, skipping NaN."""
    return var(a, axis, dtype, out, ddof, keepdims, where=_not_nan(a, where), mean=mean, correction=correction)


@fast_eager
def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = None,
    mean: Any = None,
    *,
    correction: Any = None,
) -> Array:
    """`std`, skipping NaN."""
    return std(a, axis, dtype, out, ddof, keepdims, where=_not_nan(a, where), mean=mean, correction=correction)


def _aligned(weights: Array, a: Array, axis: Any) -> Array:
    if weights.shape == a.shape:
        return weights
    axes = canonical_axes(axis, a.ndim)
    if axis is None or weights.shape != tuple(a.shape[i] for i in axes):
        raise ValueError(f"The weights, {weights.type}, must have the shape of {a.type} or of the axes named in axis=.")
    return shapes.broadcast(shapes.transpose(weights, shapes.inverse(axes)), a.shape, sorted(axes))


@fast_eager
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, keepdims: bool = False) -> Any:
    """The weighted mean over `axis`, and the sum of the weights if `returned`."""
    if weights is None:
        result, a = mean(a, axis, keepdims=keepdims), as_array(a)
        total = cast(_count(a, canonical_axes(axis, a.ndim), keepdims, None), result.dtype)
    else:
        dtype = dtypes.to_inexact(joined_type(a, weights)[0])
        a, weights = (cast(x, dtypes.computed_in(dtype)) for x in (a, weights))
        weights = _aligned(weights, a, axis)
        total = reduced(weights, "sum", axis, keepdims)
        result = ew.convert(ar.div(reduced(ar.mul(a, weights), "sum", axis, keepdims), total), dtype)
    return (result, shapes.broadcast_to(ew.convert(total, result.dtype), result.shape)) if returned else result
