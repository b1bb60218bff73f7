"""The p-norm, which leaves the range of its dtype only if its result does."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, adopt, scalar
from murni.core.primitive import Factors, Primitive
from murni.core.sizes import greater
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType
from murni.primitives.arithmetic import abs_, add, clamp, max_, min_, rounded
from murni.primitives.base import Batched, common_dtype
from murni.primitives.elementwise import bitcast, convert, imag, real, select, stop_gradient
from murni.primitives.reductions import reduce, restore_axes
from murni.primitives.shapes import all_batched, broadcast, transpose
from murni.primitives.transcendental import rsqrt, sqrt
from murni.transforms.autodiff.forward import Tangents

# Above these, the squares that underflow make no difference to a sum.
_SAFE_SUMS = {info.dtype: float(info.tiny / info.eps**2) for info in (np.finfo(np.float32), np.finfo(np.float64))}


def vector_norm(x: Array, axes: Sequence[int], order: float = 2, keepdims: bool = False) -> Array:
    """The norm over `axes`, of a finite `order` other than zero. Half types give float32."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    result = norm_p.bind(*_real_parts(transpose(x, [*kept, *sorted(axes)]), order), kept=len(kept), order=float(order))
    if not keepdims:
        return result
    return restore_axes(result, [size if axis in kept else 1 for axis, size in enumerate(x.shape)], axes)


def joint_norm(arrays: Sequence[Array]) -> Array:
    """The Euclidean norm of all elements of one or more arrays."""
    parts = [part for x in arrays for part in _real_parts(x, 2)]
    dtype = np.result_type(*(part.dtype for part in parts))
    return norm_p.bind(*(convert(part, dtype) for part in parts), kept=0, order=2.0)


def root_mean_square(x: Array) -> Array:
    norm = joint_norm([x])
    return norm / (sqrt(scalar(greater(x.size, 1), norm.dtype)) if x.type.is_symbolic else math.sqrt(max(x.size, 1)))


def inverse_scale(x: Array, axes: Sequence[int], epsilon: Any) -> Array:
    """Over `axes`, a power of two whose products with `x` and the root of `epsilon` have squares in range."""
    return binary_scales(_keeping(abs_(stop_gradient(x)), "max", axes) + epsilon**0.5)[1]


def normalised(x: Array, axes: Sequence[int], epsilon: Any) -> Array:
    """`x / sqrt(mean(abs(x) ** 2) + epsilon)` over `axes`, whatever the size of `x`."""
    inverse = inverse_scale(x, axes, epsilon)
    x = rounded(x * inverse)
    squares = sum(_keeping(part * part, "sum", axes) for part in _real_parts(x, 2))
    return x * rsqrt(squares / math.prod(x.shape[axis] for axis in axes) + epsilon * inverse * inverse)


def _keeping(x: Array, kind: str, axes: Sequence[int]) -> Array:
    return restore_axes(reduce(x, kind, axes), [1 if axis in axes else size for axis, size in enumerate(x.shape)], axes)


def _real_parts(x: Array, order: float) -> list[Array]:
    x = convert(x, dtypes.computed_in(dtypes.to_inexact(x.dtype)))
    if order != 2:
        return [abs_(x)]
    return [real(x), imag(x)] if dtypes.kind(x.dtype) == "c" else [x]


def binary_scales(size: Array) -> tuple[Array, Array]:
    """The power of two at or below `size`, and its reciprocal. Both are normal numbers, so scaling by them is exact."""
    info = np.finfo(size.dtype)
    bits = bitcast(clamp(stop_gradient(size), float(info.tiny), 1 / float(info.tiny)), np.dtype(f"i{info.bits // 8}"))
    bits = bits & ((2 * info.maxexp - 1) << info.nmant)
    return bitcast(bits, size.dtype), bitcast(((2 * info.maxexp - 2) << info.nmant) - bits, size.dtype)


def _folded(operands: Sequence[Array], kind: str, kept: int) -> Array:
    combine = {"sum": add, "max": max_, "min": min_}[kind]
    return functools.reduce(combine, [reduce(x, kind, range(kept, x.ndim)) for x in operands])


def _spread(x: Array, like: Array) -> Array:
    return broadcast(x, like.shape, range(x.ndim))


def _at_unit_scale(operands: Sequence[Array], kept: int, order: float) -> tuple[list[Array], Array, Any]:
    """The operands over a scale, their norm then, and that scale. `rounded` keeps the scale inside the sum."""
    if order == 2:
        scale, inverse = binary_scales(_folded([abs_(stop_gradient(x)) for x in operands], "max", kept))
        units = [rounded(x * _spread(inverse, x)) for x in operands]
        return units, sqrt(_folded([x * x for x in units], "sum", kept)), scale
    units, extreme = list(operands), None
    if not -0.5 <= order <= 1:  # Those powers stay in range, and a ratio that underflows would matter to them.
        extreme = _folded([stop_gradient(x) for x in operands], "max" if order > 0 else "min", kept)
        extreme = select((extreme > 0) & (extreme < math.inf), extreme, 1)
        units = [rounded(x / _spread(extreme, x)) for x in operands]
    return units, _folded([x**order for x in units], "sum", kept) ** (1 / order), 1 if extreme is None else extreme


def _expand(*operands: Array, kept: int, order: float) -> Array:
    _, length, scale = _at_unit_scale(operands, kept, order)
    return rounded(length * scale)


def _evaluate(*operands: NumpyArray, kept: int, order: float) -> NumpyArray:
    if order == 2:  # One pass is enough unless a square has left the range.
        dtype = operands[0].dtype
        total = functools.reduce(np.add, [np.add.reduce(x * x, tuple(range(kept, x.ndim)), float) for x in operands])
        least, most = (total.min(initial=math.inf), total.max(initial=0)) if kept else (total, total)
        if least > _SAFE_SUMS[dtype] and most < math.inf:
            return np.asarray(np.sqrt(total), dtype)
    with under(EAGER):
        return _expand(*map(adopt, operands), kept=kept, order=order).buffer


def _jvp(primals: Sequence[Array], tangents: Tangents, kept: int, order: float) -> tuple[Array, Array]:
    """The slopes are the same at every scale."""
    units, length, _ = _at_unit_scale(primals, kept, order)

    def slopes(x: Array) -> Array:
        return rounded(x * _spread(1 / length, x)) if order == 2 else (x / _spread(length, x)) ** (order - 1)

    terms = [tangent * slopes(x) for x, tangent in zip(units, tangents) if tangent is not None]
    return norm_p.bind(*primals, kept=kept, order=order), _folded(terms, "sum", kept)


def _infer(*types: ArrayType, kept: int, order: float) -> ArrayType:
    return ArrayType(types[0].shape[:kept], common_dtype(types, "f"))


def _batch(operands: Sequence[Array], batched: Batched, kept: int, order: float) -> Array:
    return norm_p.bind(*all_batched(operands, batched), kept=kept + 1, order=order)


def _factors(*types: ArrayType, kept: int, order: float) -> Factors:
    return Factors([[*range(kept), *[None] * (type.ndim - kept)] for type in types], [range(kept)])


# One norm of all its operands together, over all axes but the first `kept`. For an `order` other than 2, the operands
# are magnitudes.
norm_p: Primitive = Primitive("norm", _infer, _evaluate, jvp=_jvp, batch=_batch, factors=_factors, expand=_expand)
