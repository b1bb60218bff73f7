"""The digits that a value lost when Murni, and not the user, chose 32 bits for it.

A Python float, and a float64 argument from NumPy or PyTorch, become float32. If such a value, or one that is computed
from such values and constants, later meets float64, the `widen` primitive takes it from the same computation in 64
bits. A concrete array keeps that twin in `unrounded`. For graphs, `transforms/jit/widening.py` builds it.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, as_array, host_data, importing, is_foreign_array
from murni.core.primitive import Effect, Primitive
from murni.core.types import ArrayType

_KEPT_SIZE = 4096  # Elements. A larger weak array would pay for its twin in memory for as long as it lived.


def unrounded(x: Array) -> Any:
    return getattr(x, "unrounded", None) if isinstance(x, Concrete) else None


def as_argument(leaf: Any) -> Array:
    """`as_array`, for an argument of a transformation."""
    if isinstance(leaf, Array):
        return leaf
    array = as_array(leaf)
    if array.type.dtype in dtypes.WIDENED and (isinstance(leaf, np.ndarray | np.generic) or is_foreign_array(leaf)):
        data = host_data(leaf)
        if data.itemsize > array.itemsize:
            _keep(array, data)
    return array


def _keep(array: Any, twin: Any) -> None:
    array.unrounded = twin
    if importing.rounded is not None and (not array.type.weak or array.size > _KEPT_SIZE):
        importing.rounded.append(weakref.ref(array))


def forget(rounded: Sequence[weakref.ref[Concrete]]) -> None:
    """What a transformation gives back is an ordinary array of its dtype."""
    for reference in rounded:
        if (array := reference()) is not None:
            array.unrounded = None


def wide(type: ArrayType) -> ArrayType:
    return type.with_dtype(dtypes.WIDENED[type.dtype]) if type.dtype in dtypes.WIDENED else type


def is_uniform(x: Array) -> bool:
    """Whether it is one number, like the zero in `where(mask, x, 0)`, and so no sign that the user wants 32 bits."""
    return type(x) is Concrete and x.type.dtype in dtypes.WIDENED and not any(x.buffer.strides)


def twin_params(
    primitive: Primitive, params: dict[str, Any], operands: Sequence[ArrayType], results: Sequence[ArrayType]
) -> dict[str, Any] | None:
    """The parameters of the same operation in 64 bits, unless its results have a width of their own."""
    floats = [type for type in results if dtypes.is_inexact(type.dtype)]
    if primitive.effects is not Effect.NONE or primitive.has_fixed_width or (primitive.multiple and not floats):
        return None
    if any(type.dtype not in dtypes.WIDENED for type in floats):
        return None
    if floats and "dtype" in params:
        if not floats[0].weak and any(dtypes.kind(type.dtype) == dtypes.kind(floats[0].dtype) for type in operands):
            return None  # As in `astype`.
        params = params | {"dtype": wide(floats[0]).dtype}
    try:
        found = primitive.infer(*map(wide, operands), **params)
    except TypeError:
        return None
    pairs = zip(found if primitive.multiple else [found], results)
    return params if all(twin.dtype == wide(type).dtype for twin, type in pairs) else None


def follow(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any], result: Concrete) -> None:
    """Give the result of an eager operation its twin, if all its floating operands have one or are uniform."""
    if importing.rounded is None and result.size > _KEPT_SIZE and any(result.buffer.strides):
        return
    twins, is_argument = [], False
    for x in operands:
        twin = getattr(x, "unrounded", None)
        if twin is None and dtypes.is_inexact(x.type.dtype) and not (importing.rounded and is_uniform(x)):
            return
        twins.append(x.buffer if twin is None else twin)
        is_argument = is_argument or not (twin is None or x.type.weak)
    wanted = result.dtype in dtypes.WIDENED and (result.type.weak or (is_argument and importing.rounded is not None))
    if wanted and (given := twin_params(primitive, params, [x.type for x in operands], [result.type])) is not None:
        buffers = [np.asarray(twin, dtypes.WIDENED.get(x.dtype, x.dtype)) for twin, x in zip(twins, operands)]
        _keep(result, np.asarray(primitive.evaluate(*buffers, **given), dtypes.WIDENED[result.dtype]))
