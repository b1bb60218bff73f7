"""Reductions and running reductions. This module's `sum`, `max`, `min`, `all` and `any` hide Python's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.dtypes import DType
from murni.core.sizes import estimate
from murni.lax._common import require_any_order
from murni.numpy._arguments import canonical_axes, refuse_out
from murni.numpy._arithmetic import add, maximum, minimum, multiply, subtract
from murni.numpy._logic import isnan
from murni.numpy._promotion import as_bool, cast, kind, strong
from murni.numpy._shapes import along
from murni.primitives import elementwise as ew
from murni.primitives import shapes
from murni.primitives.effects import require_at_most
from murni.primitives.overflow import checked_sum, narrow_integers
from murni.primitives.reductions import arg_extreme, cumulative, identity, reduce, restore_axes
from murni.primitives.slicing import pad_axis
from murni.transforms.jit.fast_eager import fast_eager
from murni.transforms.jit.placement import places_result

Axes = tuple[int, ...]

_BINARY = {"sum": add, "prod": multiply, "max": maximum, "min": minimum}
_ON_BOOLEANS = {"sum": "max", "prod": "min"}


def with_axes_kept(result: Array, a: Array, axes: Axes, keepdims: Any = True) -> Array:
    """The reduction of `a` over `axes`, with those axes at size one if `keepdims`."""
    if not keepdims:
        return result
    return shapes.reshape(result, [1 if axis in axes else size for axis, size in enumerate(a.shape)])


def as_mask(where: Any, a: Array) -> Array:
    if (mask := as_array(where)).dtype != dtypes.bool_:
        raise ValueError(f"where= must be None or a boolean array, not {mask.type}. Compare it with zero.")
    return shapes.broadcast_to(mask, a.shape)


def _reduce_complex(a: Array, how: str, axes: Axes) -> Array:
    """Real parts decide, and imaginary parts break ties."""
    best = reduce(ew.real(a), how, axes)
    tied = ew.eq(ew.real(a), restore_axes(best, a.shape, axes))
    return ew.complex_(best, reduce(ew.select(tied, ew.imag(a), identity(how, best.dtype)), how, axes))


def reduced(a: Array, how: str, axis: Any, keepdims: Any, initial: Any = None, where: Any = None) -> Array:
    """The reduction of `a`, in its own dtype, by one of the primitive's kinds."""
    axes, is_extreme = canonical_axes(axis, a.type.ndim), how in ("max", "min")
    if is_extreme and initial is None and (where is not None or a.type.is_symbolic or not a.size):
        message = f"{how} has no identity, so with where= or a zero-size axis it needs initial=. It got {a.type}."
        require_at_most(1, math.prod(a.shape[i] for i in axes) if where is None else 0, ValueError, message)
    if where is not None:
        a = ew.where(as_mask(where, a), a, identity(how, a.dtype))
    if is_extreme and kind(a) == "c":
        result = _reduce_complex(a, how, axes)
    else:
        result = reduce(a, _ON_BOOLEANS.get(how, how) if a.type.dtype.kind == "b" else how, axes)
    if initial is not None:
        if (initial := cast(initial, a.dtype)).ndim:
            raise ValueError(f"initial= must be a scalar, not {initial.type}.")
        result = _BINARY[how](initial, result)
    return with_axes_kept(strong(result), a, axes, keepdims)


def _accumulator(dtype: DType, promote_integers: bool = True) -> DType:
    """The type that sums of `dtype` have when nobody names one."""
    if dtype.kind == "b":
        return dtypes.default_int()
    if promote_integers and dtypes.is_integer(dtype) and dtype.itemsize < dtypes.default_int().itemsize:
        return dtypes.inferred(dtypes.uint64 if dtypes.kind(dtype) == "u" else dtypes.int64)
    return dtype


def _accumulated(a: Any, dtype: Any, promote_integers: bool = True) -> Array:
    if dtype is not None:
        return cast(a, dtypes.explicit(dtype))
    a = as_array(a)
    return a if a.type.dtype.kind == "f" else ew.convert(a, _accumulator(a.type.dtype, promote_integers), a.type.weak)


def _summed(total: Callable[[Array], Array], a: Any, dtype: Any, promote: bool, axis: Any, extra: Any = None) -> Array:
    """`total` of `a` in the type of its sums, with `extra` as one more term."""
    is_unsigned_64 = dtype is None and isinstance(a, np.ndarray) and a.dtype == dtypes.uint64
    terms = _accumulated(a := as_array(a) if dtype is None else a, dtype, promote)
    if not dtypes.is_integer(terms.type.dtype):
        return total(terms)
    if is_unsigned_64 and terms.dtype == dtypes.uint32:  # Murni chose the narrow type, so the sum is not meant to wrap.
        return narrow_integers(total(ew.convert(terms, dtypes.uint64)), terms.dtype, "sum")
    count = math.prod(terms.shape[own] for own in canonical_axes(axis, terms.ndim)) if terms.ndim else 1
    is_chosen = extra is None and (dtype is None or (terms.dtype == dtypes.int32 and isinstance(a, Array)))
    return checked_sum(total, terms, count + (extra is not None), a.dtype if is_chosen and kind(a) in "biu" else None)


@places_result
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
    promote_integers: bool = True,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> Array:
    """The sum over `axis`. Booleans and narrow integers are summed as the default integer."""
    require_any_order("reduction_order", reduction_order)
    refuse_out("sum", out)
    return _summed(
        lambda x: reduced(x, "sum", axis, keepdims, initial, where), a, dtype, promote_integers, axis, initial
    )


def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
    promote_integers: bool = True,
) -> Array:
    """The product over `axis`. Booleans and narrow integers are multiplied as the default integer."""
    refuse_out("prod", out)
    return reduced(_accumulated(a, dtype, promote_integers), "prod", axis, keepdims, initial, where)


@places_result
def max(
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> Array:
    """The largest element over `axis`. NaN wins."""
    require_any_order("reduction_order", reduction_order)
    refuse_out("max", out)
    return reduced(as_array(a), "max", axis, keepdims, initial, where)


def min(
    a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Array:
    """The smallest element over `axis`. NaN wins."""
    refuse_out("min", out)
    return reduced(as_array(a), "min", axis, keepdims, initial, where)


def minmax(
    a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> tuple[Array, Array]:
    """`min` and `max`. `initial` may be a pair, with one for each."""
    refuse_out("minmax", out)
    first, second = initial if isinstance(initial, tuple) else (initial, initial)
    return min(a, axis, None, keepdims, first, where), max(a, axis, None, keepdims, second, where)


def all(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> Array:
    """Whether every element over `axis` is nonzero."""
    refuse_out("all", out)
    return reduced(as_bool(a), "and", axis, keepdims, None, where)


def any(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> Array:
    """Whether some element over `axis` is nonzero."""
    refuse_out("any", out)
    return reduced(as_bool(a), "or", axis, keepdims, None, where)


@fast_eager
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest, over `axis`."""
    return subtract(max(a, axis, out, keepdims), min(a, axis, out, keepdims))


@fast_eager
def count_nonzero(a: Any, axis: Any = None, keepdims: bool = False) -> Array:
    """The number of nonzero elements over `axis`."""
    return sum(as_bool(a), axis, keepdims=keepdims)


def _position(how: str, a: Any, axis: int | None, out: None, keepdims: bool | None) -> Array:
    refuse_out(f"arg{how}", out)
    a = as_array(a)
    flat, only = along(a, axis)
    if kind(a) == "c":
        flat = ew.or_(ew.eq(flat, reduced(flat, how, only, True)), isnan(flat))
    dtype = dtypes.default_int() if estimate(flat.shape[only]) <= 2**31 else dtypes.int64
    position = arg_extreme(flat, "max" if kind(a) == "c" else how, only, dtype)
    position = narrow_integers(position, dtypes.default_int(), "position")
    return with_axes_kept(position, a, canonical_axes(axis, a.ndim), keepdims)


@fast_eager
def argmax(a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The position of the first largest element along `axis`, or in the flattened array."""
    return _position("max", a, axis, out, keepdims)


@fast_eager
def argmin(a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The position of the first smallest element along `axis`, or in the flattened array."""
    return _position("min", a, axis, out, keepdims)


def running(a: Array, how: str, axis: int | None) -> Array:
    """The running reduction of `a`, in its own dtype."""
    a, axis = along(a, axis)
    return cumulative(strong(a), _ON_BOOLEANS.get(how, how) if kind(a) == "b" else how, axis)


@fast_eager
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum along `axis`, or over the flattened array."""
    refuse_out("cumsum", out)
    return _summed(lambda x: running(x, "sum", axis), a, dtype, False, axis)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product along `axis`, or over the flattened array."""
    refuse_out("cumprod", out)
    return running(_accumulated(a, dtype, False), "prod", axis)


def _standard_running(how: str, x: Array, axis: int | None, include_initial: bool) -> Array:
    if not x.ndim or (axis is None and x.ndim > 1):
        raise ValueError(f"cumulative_{how} needs a vector, or an array and one of its axes, but got {x.type}.")
    x, axis = along(x, axis)
    result = running(x, how, axis)
    return pad_axis(result, identity(how, x.dtype), axis, 1, 0) if include_initial else result


def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    """The running sum along `axis`, after a zero if `include_initial`."""
    return _summed(lambda x: _standard_running("sum", x, axis, include_initial), x, dtype, True, axis)


def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
    """The running product along `axis`, after a one if `include_initial`."""
    return _standard_running("prod", _accumulated(x, dtype, False), axis, include_initial)


def _without_nans(a: Any, how: str) -> Array:
    a = as_array(a)
    return ew.where(isnan(a), identity(how, a.dtype), a) if kind(a) in "fc" else a


@fast_eager
def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Array:
    """`sum`, skipping NaN."""
    return sum(_without_nans(a, "sum"), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Array:
    """`prod`, skipping NaN."""
    return prod(_without_nans(a, "prod"), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """`cumsum`, skipping NaN."""
    return cumsum(_without_nans(a, "sum"), axis, dtype, out)


def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """`cumprod`, skipping NaN."""
    return cumprod(_without_nans(a, "prod"), axis, dtype, out)


def _nan_extreme(how: str, a: Array, axis: Any, out: None, keepdims: bool, initial: Any, where: Any) -> Array:
    refuse_out(f"nan{how}", out)
    result = reduced(_without_nans(a, how), how, axis, keepdims, initial, where)
    if initial is not None or kind(a) not in "fc":
        return result
    return ew.select(all(isnan(a), axis, keepdims=keepdims), float("nan"), result)


@fast_eager
def nanmax(
    a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Array:
    """`max`, skipping NaN unless there is nothing else."""
    return _nan_extreme("max", as_array(a), axis, out, keepdims, initial, where)


@fast_eager
def nanmin(
    a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Array:
    """`min`, skipping NaN unless there is nothing else."""
    return _nan_extreme("min", as_array(a), axis, out, keepdims, initial, where)


def _nan_position(how: str, a: Array, axis: int | None, out: None, keepdims: bool | None) -> Array:
    if kind(a) not in "fc":
        return _position(how, a, axis, out, keepdims)
    found = ew.eq(a, reduced(_without_nans(ew.stop_gradient(a), how), how, axis, True))
    return ew.select(any(found, axis, keepdims=bool(keepdims)), argmax(found, axis, out, keepdims), -1)


@fast_eager
def nanargmax(a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """`argmax`, skipping NaN. It is -1 where there is nothing else."""
    return _nan_position("max", as_array(a), axis, out, keepdims)


@fast_eager
def nanargmin(a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """`argmin`, skipping NaN. It is -1 where there is nothing else."""
    return _nan_position("min", as_array(a), axis, out, keepdims)
