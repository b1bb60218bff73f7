"""New arrays: constants, ranges, grids, and diagonal or triangular patterns."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array, from_numpy, is_python_scalar, type_of
from murni.core.dtypes import DType
from murni.core.errors import InconclusiveDimensionOperation
from murni.core.placed import Placed
from murni.core.sizes import as_size, count_steps, greater, is_symbolic, lesser, maximum, minimum
from murni.core.source import at, user_source
from murni.core.types import ArrayType, Shape, canonical_axis
from murni.numpy._arguments import as_shape, known
from murni.numpy._conversion import asarray
from murni.numpy._promotion import cast, integer_range, joined_type, kind
from murni.numpy._spans import Span
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives import shapes, slicing
from murni.primitives import transcendental as tr
from murni.primitives.base import broadcast_shapes, zero
from murni.primitives.indexing import gather
from murni.transforms.batching.vmap import vmap
from murni.transforms.jit.fast_eager import fast_eager
from murni.transforms.jit.placement import place, places_result

_FINEST_STEP = 1024  # The largest denominator in a range that has a symbolic bound.


def counting(size: int) -> Array:
    """0, 1, ..., size - 1, in the default integer type."""
    return shapes.iota(dtypes.default_int(), (size,), 0)


@places_result
def zeros(shape: Any, dtype: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of zeros."""
    return shapes.zeros(ArrayType(as_shape(shape), dtypes.explicit_or_float(dtype)))


@places_result
def ones(shape: Any, dtype: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of ones."""
    return full(shape, 1, dtypes.explicit_or_float(dtype))


@places_result
def empty(shape: Any, dtype: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array whose contents do not matter. They are zeros."""
    return zeros(shape, dtype)


@places_result
def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """`fill_value` broadcast to `shape`."""
    value = asarray(fill_value, dtype) if dtype is None or not is_python_scalar(fill_value) else fill_value
    return shapes.broadcast_to(value if dtype is None else cast(value, dtypes.explicit(dtype)), as_shape(shape))


def _like(a: Any, dtype: Any, shape: Any) -> ArrayType:
    if isinstance(a, Array | np.ndarray | np.generic) or not (hasattr(a, "shape") and hasattr(a, "dtype")):
        found = type_of(a)
    else:
        found = ArrayType(a.shape, dtypes.explicit(a.dtype), getattr(a, "weak_type", False))
    found = found if dtype is None else found.with_dtype(dtypes.explicit(dtype))
    return found if shape is None else found.with_shape(as_shape(shape))


def _placed_like(a: Any, result: Array) -> Array:
    return place(result, a.sharding, "A sharding") if type(a) is Placed and a.shape == result.shape else result


@places_result
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """`fill_value` with the shape and dtype of `a`, unless others are given."""
    like = _like(a, dtype, shape)
    return _placed_like(a, shapes.broadcast_to(cast(fill_value, like.dtype, like.weak), like.shape))


@places_result
def zeros_like(a: Any, dtype: Any = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """Zeros with the shape and dtype of `a`, unless others are given."""
    return _placed_like(a, shapes.zeros(_like(a, dtype, shape)))


@places_result
def ones_like(a: Any, dtype: Any = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """Ones with the shape and dtype of `a`, unless others are given."""
    return full_like(a, 1, dtype, shape)


@places_result
def empty_like(prototype: Any, dtype: Any = None, shape: Any = None, *, device: Any = None) -> Array:
    """Like `zeros_like`."""
    return zeros_like(prototype, dtype, shape)


def count_along(span: Span, dtype: DType = dtypes.int32) -> Array:
    """The positions of a span."""
    steps = shapes.iota(dtype, (span.size,), 0)
    steps = steps if span.step == 1 else ar.mul(steps, cast(span.step, dtype))
    return ar.add(steps, cast(span.start, dtype)) if isinstance(span.start, Array) or span.start else steps


def _symbolic_range(bounds: Sequence[Any], dtype: DType) -> Array:
    """Floats count in their finest binary digit. One with many, such as 0.1, would leave the length to rounding."""
    scale = max(x.as_integer_ratio()[1] if isinstance(x, float) else 1 for x in bounds)
    if scale > _FINEST_STEP:
        raise InconclusiveDimensionOperation(
            f"The length of arange{tuple(bounds)} depends on rounding. Scale a range of integers, or use linspace."
            f"{at(user_source())}"
        )
    start, stop, step = (int(x * scale) if isinstance(x, float) else as_size(x) * scale for x in bounds)
    span = Span(start, count_steps(start, stop, step), step)
    if scale == 1:
        return ew.convert(count_along(span, dtypes.default_int()), dtype)
    return ew.convert(ar.div(count_along(span, dtypes.float64), scale), dtype)


@places_result
def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Values from `start` up to, but without, `stop`, which are `step` apart. The three cannot be traced."""
    given = [value for value in (start, stop, step) if value is not None]
    if any(not is_symbolic(value) and np.ndim(value) for value in given):
        raise ValueError("The arguments of arange must be scalars. For a grid, use linspace or meshgrid.")
    dtype = joined_type(*given)[0] if dtype is None else dtypes.explicit(dtype)
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [x if is_symbolic(x) else np.asarray(known(x)).item() for x in (start, stop, 1 if step is None else step)]
    if bounds[2] == 0:
        raise ZeroDivisionError("The step of arange is zero, so it would never end.")
    if is_symbolic(*bounds):
        return _symbolic_range(bounds, dtype)
    if all(isinstance(bound, int) for bound in bounds):
        values = range(*bounds)
        if values and dtypes.is_integer(dtype) and not all(values[i] in integer_range(dtype) for i in (0, -1)):
            raise OverflowError(f"{values} does not fit in {dtype}. Ask for a wider dtype.")
        # Counting must neither wrap nor round on the way.
        limit = 2**30 if dtypes.is_integer(dtype) else 2**23
        if dtype.itemsize >= 4 and dtype.kind in ("iuf" if values.step > 0 else "if") and max(map(abs, bounds)) < limit:
            return count_along(Span(values.start, len(values), values.step), dtype)
    return from_numpy(np.arange(*bounds), dtype)


def _spaced(start: Array, stop: Array, num: int, endpoint: bool, axis: int) -> Array:
    """Evenly spaced values along a new axis, with the ends exact."""
    if num < 0:
        raise ValueError(f"The number of samples, {num}, must be non-negative.")
    shape, part = (num, *broadcast_shapes(start.shape, stop.shape)), dtypes.real_part(start.dtype)
    counter = shapes.iota(part, (num,) + (1,) * (len(shape) - 1), 0)
    share = ew.convert(ar.div(counter, greater(num - endpoint, 1)), start.dtype)
    values = ar.add(ar.mul(start, ar.sub(1, share)), ar.mul(stop, share))
    return shapes.move_axis(values, 0, canonical_axis(axis, len(shape)))


def _spaced_as_numpy(start: Array, stop: Array, num: int, endpoint: bool) -> Array:
    """With NumPy's roundings, so that a symbolic size gives the samples that its value would."""
    counter, gaps = shapes.iota(start.dtype, (num,), 0), greater(num - endpoint, 1)
    step = ar.rounded(ar.div(ar.sub(stop, start), gaps))
    return ew.select(ew.eq(counter, gaps), stop, ar.add(ar.rounded(ar.mul(counter, step)), start))


def _are_numbers(*values: Any) -> bool:
    return all(map(is_python_scalar, values)) and not is_symbolic(*values)


def _sample_types(dtype: Any, *values: Any) -> tuple[DType, DType]:
    """The dtype of a result, and the one that it is computed in."""
    natural = dtypes.to_inexact(joined_type(*values)[0])
    dtype = natural if dtype is None else dtypes.explicit(dtype)
    return dtype, dtypes.promote((dtypes.computed_in(dtypes.to_inexact(dtype)), False), (natural, False))[0]


@places_result
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, and their spacing if `retstep`."""
    num, (dtype, working) = as_size(num), _sample_types(dtype, start, stop)
    if _are_numbers(start, stop, num) and axis in (0, -1):
        exact = np.linspace(start, stop, num, endpoint)
        values = cast(np.floor(exact) if dtypes.is_integer(dtype) else exact, dtype)
    elif is_python_scalar(start) and is_python_scalar(stop) and axis in (0, -1) and working.kind == "f":
        values = _spaced_as_numpy(cast(start, dtypes.float64), cast(stop, dtypes.float64), num, endpoint)
        values = ew.convert(ar.floor(values) if dtypes.is_integer(dtype) else values, dtype)
    else:
        values = _spaced(cast(start, working), cast(stop, working), num, endpoint, axis)
        values = ew.convert(ar.floor(values) if dtypes.is_integer(dtype) else values, dtype)
    if not retstep:
        return values
    step = ar.div(ar.sub(cast(stop, working), cast(start, working)), greater(num - endpoint, 1))
    step = ew.select(ew.gt(as_array(num), endpoint), step, math.nan)
    return values, ew.convert(step, dtypes.to_inexact(dtype))


@places_result
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array:
    """`base` to the powers `linspace(start, stop, num)`."""
    dtype, working = _sample_types(dtype, start, stop)
    return ew.convert(tr.pow_(cast(base, working), linspace(start, stop, num, endpoint, False, working, axis)), dtype)


@places_result
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0, *, device: Any = None
) -> Array:
    """`num` values from `start` to `stop` with a constant ratio."""
    dtype, working = _sample_types(dtype, start, stop)
    if _are_numbers(start, stop, num) and axis in (0, -1):
        return cast(np.geomspace(start, stop, num, endpoint, complex if working.kind == "c" else None), dtype)
    start, stop = cast(start, working), cast(stop, working)
    sign = ar.sign(start)
    logarithms = _spaced(tr.log(ar.div(start, sign)), tr.log(ar.div(stop, sign)), as_size(num), endpoint, 0)
    values = ar.mul(sign, tr.exp(logarithms))
    return ew.convert(shapes.move_axis(values, 0, canonical_axis(axis, values.ndim)), dtype)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    """Coordinate arrays of the grid that the vectors `xi` span. With "xy", the first two axes are swapped."""
    vectors = [as_array(x) for x in xi]
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"meshgrid takes vectors, not {[x.type for x in vectors]}. Flatten them with ravel.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return [shapes.broadcast(x, _only(shape, axis) if sparse else shape, [axis]) for x, axis in zip(vectors, axes)]


def _only(shape: Sequence[int], axis: int) -> Shape:
    return tuple(size if i == axis else 1 for i, size in enumerate(shape))


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    """`function` of each element's coordinates, which it receives as scalars."""
    shape = as_shape(shape)

    def mapped(*coordinates: Array) -> Any:
        return function(*coordinates, **kwargs)

    for axis in reversed(range(len(shape))):
        mapped = vmap(mapped, tuple(0 if i == axis else None for i in range(len(shape))))
    return mapped(*(arange(size, dtype=dtype) for size in shape))


def _compare_to_diagonal(compare: Callable[[Any, Any], Array], rows: Any, columns: Any, k: Any) -> Array:
    """`compare(row + k, column)` over a matrix."""
    shape = as_shape((rows, rows if columns is None else columns))
    if any(size < 0 for size in shape):
        raise ValueError(f"A matrix cannot have the negative sizes {shape}.")
    row, column = shapes.iota(dtypes.int32, (shape[0], 1), 0), shapes.iota(dtypes.int32, (1, shape[1]), 1)
    if isinstance(k, int):
        return compare(ar.add(row, greater(-shape[0], lesser(k, shape[1]))) if k else row, column)
    if (k := as_array(k)).ndim or kind(k) not in "iu":
        raise ValueError(f"The diagonal k must be an integer scalar, not {k.type}.")
    return compare(ar.add(row, ew.convert(k, dtypes.int32)), column)


@places_result
def eye(N: int, M: int | None = None, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Array:
    """An N by M matrix with ones on diagonal `k`."""
    return ew.convert(_compare_to_diagonal(ew.eq, N, M, k), dtypes.explicit_or_float(dtype))


def identity(n: int, dtype: Any = None) -> Array:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: Any = 0, dtype: Any = None) -> Array:
    """An N by M matrix with ones on and below diagonal `k`."""
    return ew.convert(_compare_to_diagonal(ew.ge, N, M, k), dtypes.explicit_or_float(dtype))


def _triangle(compare: Callable[[Any, Any], Array], m: Array, k: Any) -> Array:
    if m.ndim < 2:
        raise ValueError(f"A triangle needs at least two axes, but the array is {m.type}.")
    return ew.where(_compare_to_diagonal(compare, m.shape[-2], m.shape[-1], k), m, zero(m.dtype, m.type.weak))


@fast_eager
def tril(m: Any, k: Any = 0) -> Array:
    """`m` with zeros above diagonal `k` of its last two axes."""
    return _triangle(ew.ge, as_array(m), k)


@fast_eager
def triu(m: Any, k: Any = 0) -> Array:
    """`m` with zeros below diagonal `k` of its last two axes."""
    return _triangle(ew.le, as_array(m), k)


@fast_eager
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements at [i, i + offset] of two axes, along a new last axis."""
    a, offset = as_array(a), operator.index(offset)
    if a.ndim < 2:
        raise ValueError(f"A diagonal needs at least two axes, but the array is {a.type}.")
    axes = canonical_axis(axis1, a.ndim), canonical_axis(axis2, a.ndim)
    starts = max(-offset, 0), max(offset, 0)
    length = maximum(0, minimum(*(a.shape[axis] - start for axis, start in zip(axes, starts))))
    taken = gather(a, [count_along(Span(start, length)) for start in starts], axes)
    return shapes.move_axis(taken, 0, taken.ndim - 1)


@fast_eager
def diag(v: Any, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal."""
    v, k = as_array(v), operator.index(k)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, not {v.type}. For other shapes, use diagflat or diagonal.")
    nothing = zero(v.dtype, v.type.weak)
    row = slicing.pad_axis(v, nothing, 0, max(k, 0), max(-k, 0))
    return ew.select(_compare_to_diagonal(ew.eq, row.size, None, k), row, nothing)


@fast_eager
def diagflat(v: Any, k: int = 0) -> Array:
    """The matrix that has the elements of `v` as diagonal `k`."""
    v = as_array(v)
    return diag(shapes.reshape(v, (v.size,)), k)
