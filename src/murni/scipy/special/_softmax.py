"""Normalised exponentials. Each is shifted by its maximum, which has no effect on the derivative."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.types import canonical_axis
from murni.lax._special.series import typed_like
from murni.numpy._promotion import as_inexact, promote_inexact, widened
from murni.primitives.arithmetic import abs_, add, div, is_finite, mul, sign, sub
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import convert, eq, real, select, stop_gradient
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast_to, reshape
from murni.primitives.transcendental import exp, log
from murni.transforms.custom.derivatives import custom_jvp
from murni.transforms.jit.fast_eager import LARGE, fast_eager

Axes = tuple[int, ...]


def reduction_axes(axis: Any, ndim: int) -> Axes:
    chosen = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    return tuple(canonical_axis(i, ndim) for i in chosen)


def _kept(x: Array, kind: str, axes: Axes) -> Array:
    return reshape(reduce(x, kind, axes), [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _peak(x: Array, axes: Axes) -> Array:
    x = stop_gradient(x)
    return convert(_kept(real(x) if dtypes.kind(x.dtype) == "c" else x, "max", axes), x.dtype, x.type.weak)


@custom_jvp
def _beside_one(x: Array) -> Array:
    """exp(x), as a term of a sum that includes 1. A subnormal term changes nothing, but is slow to compute."""
    return exp(x if dtypes.kind(x.dtype) == "c" else select(x < math.log(np.finfo(x.dtype).tiny), -math.inf, x))


@_beside_one.defjvp
def _beside_one_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    y = exp(primals[0])
    return y, mul(tangents[0], y)


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _normalised(x: Array, axes: Axes) -> Array:
    weights = exp(sub(x, _peak(x, axes)))
    return mul(weights, div(1, _kept(weights, "sum", axes)))


@_normalised.defjvp
def _normalised_jvp(axes: Axes, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    y, (t,) = _normalised(primals[0], axes), tangents
    return y, mul(y, sub(t, _kept(mul(y, t), "sum", axes)))


@fast_eager(jit_from=LARGE)
def _softmax(x: Array, keep: Array | None, *, axes: Axes) -> Array:
    if keep is None:
        return typed_like(_normalised(widened(x), axes), x)
    return typed_like(select(keep, _softmax(select(keep, widened(x), -math.inf), None, axes=axes), 0), x)


@fast_eager(jit_from=LARGE)
def _log_softmax(x: Array, keep: Array | None, *, axes: Axes) -> Array:
    if keep is not None:
        logs = _log_softmax(select(keep, widened(x), -math.inf), None, axes=axes)
        return typed_like(select(keep, logs, -math.inf), x)
    wide = widened(x)
    shifted = sub(wide, _peak(wide, axes))
    return typed_like(sub(shifted, log(_kept(_beside_one(shifted), "sum", axes))), x)


def _with_mask(x: Array, where: Any) -> tuple[Array, Array | None]:
    if where is None:
        return x, None
    keep = convert(as_array(where), dtypes.bool_)
    return broadcast_to(x, broadcast_shapes(x.shape, keep.shape)), keep


def masked_softmax(x: Any, axis: Any, where: Any, in_logs: bool) -> Array:
    x, keep = _with_mask(as_inexact(x), where)
    return (_log_softmax if in_logs else _softmax)(x, keep, axes=reduction_axes(axis, x.ndim))


@fast_eager
def softmax(x: Any, /, *, axis: Any = None) -> Array:
    """exp(x) over its sum along `axis`, by default over all axes."""
    return masked_softmax(x, axis, None, in_logs=False)


@fast_eager
def log_softmax(x: Any, /, *, axis: Any = None) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return masked_softmax(x, axis, None, in_logs=True)


@fast_eager(jit_from=LARGE)
def _logsumexp(a: Array, b: Array | None, keep: Array | None, *, axes: Axes, keepdims: bool, signed: bool) -> Any:
    x = widened(a) if keep is None else select(keep, widened(a), -math.inf)
    counted = x if b is None else select(eq(b, 0), -math.inf, x)
    peak = _peak(counted, axes)
    peak = select(is_finite(peak), peak, 0)
    terms = (_beside_one if b is None else exp)(sub(counted, peak))
    if b is not None:
        terms = mul(terms, widened(b if keep is None else select(keep, b, 0)))
    total = _kept(terms, "sum", axes) if keepdims else reduce(terms, "sum", axes)
    peak = reshape(peak, total.shape)
    if not signed:
        return typed_like(add(log(total), peak), a)
    if dtypes.kind(a.dtype) == "c":
        return add(log(abs_(total)), real(peak)), sign(total)
    return typed_like(add(log(abs_(total)), peak), a), typed_like(sign(total), a)


@fast_eager
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False, where: Any = None
) -> Any:
    """log(sum(b * exp(a))) along `axis`, without overflow. `return_sign` gives (log |sum|, sign of the sum)."""
    a, b = (as_inexact(a), None) if b is None else promote_inexact(a, b)
    a, keep = _with_mask(a if b is None else broadcast_to(a, broadcast_shapes(a.shape, b.shape)), where)
    return _logsumexp(a, b, keep, axes=reduction_axes(axis, a.ndim), keepdims=keepdims, signed=return_sign)
