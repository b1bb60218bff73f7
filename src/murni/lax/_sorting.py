"""Sorting and selection, by way of unsigned integers that are in the same order as the elements."""

import functools
import math
from collections.abc import Callable
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, adopt, as_array
from murni.core.primitive import Factors, Primitive
from murni.core.sizes import as_size
from murni.core.staging import graph_of
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType, canonical_axis
from murni.lax._bits import infinity_bits, sign_bit
from murni.lax._common import ArrayLike, require
from murni.primitives import reductions
from murni.primitives.arithmetic import add, shift_left, sub
from murni.primitives.base import constant_jvp
from murni.primitives.elementwise import and_, bitcast, convert, ge, gt, imag, ne, not_, or_, real, select, xor
from murni.primitives.indexing import take_along
from murni.primitives.reductions import argsort
from murni.primitives.selection import argselect, repays_selection, top_positions_p
from murni.primitives.shapes import all_batched, move_axis
from murni.primitives.small_types import widen_small
from murni.transforms.autodiff.gradients import jvp
from murni.transforms.custom.derivatives import custom_jvp


def _order_key(x: Array, total: bool = False) -> Array:
    """Zeros tie and every NaN comes last; or, in the `total` order of IEEE 754, signs tell both apart."""
    x = widen_small(x)
    kind, unsigned, sign = dtypes.kind(x.dtype), dtypes.unsigned(x.dtype), sign_bit(x.dtype)
    bits = convert(x, unsigned) if kind == "b" else bitcast(x, unsigned)
    if kind == "i":
        bits = xor(bits, sign)
    elif kind == "f" and total:
        bits = select(ge(bits, sign), not_(bits), or_(bits, sign))
    elif kind == "f":
        size = and_(bits, sign - 1)
        bits = select(ge(bits, sign), sub(sign, size), add(sign, size))
        bits = select(gt(size, infinity_bits(x.dtype)), 2 * sign - 1, bits)
    return convert(bits, dtypes.uint64 if x.itemsize == 8 else dtypes.uint32)


def _on_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `function` one operation, which can be repeated in 64 bits although it reads bits (see `core/digits.py`).

    It works along the last axis of its operands, and has no derivative.
    """

    @functools.lru_cache(maxsize=256)
    def infer(*types: ArrayType, **options: Any) -> ArrayType:
        return graph_of(lambda *operands: [function(*operands, **options)], types).output_types[0]

    def evaluate(*buffers: NumpyArray, **options: Any) -> NumpyArray:
        with under(EAGER):
            return function(*map(adopt, buffers), **options).buffer

    def factors(*types: ArrayType, **_: Any) -> Factors:
        labels = [*range(types[0].ndim - 1), None]
        return Factors([labels] * len(types), [labels])

    primitive: Primitive = Primitive(
        function.__name__.lstrip("_"),
        infer,
        evaluate,
        jvp=constant_jvp(lambda: primitive),
        batch=lambda operands, batched, **options: primitive.bind(*all_batched(operands, batched), **options),
        factors=factors,
        expand=function,
        is_composite=True,
    )

    def call(*operands: Array, **options: Any) -> Array:
        is_narrow = any(x.dtype in dtypes.WIDENED for x in operands)
        return (primitive.bind if is_narrow else function)(*operands, **options)

    return functools.update_wrapper(call, function)


@_on_rows
def _sorting_order(*operands: Array) -> Array:
    """The stable order along the last axis, in which each operand breaks the ties of those before it."""
    keys: list[Array] = []
    for x in operands:
        for key in map(_order_key, (real(x), imag(x)) if dtypes.kind(x.dtype) == "c" else (x,)):
            if keys and keys[-1].dtype == key.dtype == dtypes.uint32:  # Two narrow keys share a pass.
                key = or_(shift_left(convert(keys.pop(), dtypes.uint64), 32), convert(key, dtypes.uint64))
            keys.append(key)
    order = argsort(keys.pop())
    for key in reversed(keys):
        order = take_along(order, argsort(take_along(key, order, key.ndim - 1)), key.ndim - 1)
    return order


def _by_order(x: Array) -> Array:
    return take_along(x, _sorting_order(x), x.ndim - 1)


@_on_rows
def _sorted_elements(x: Array) -> Array:
    """The elements themselves, read back from their sorted keys, which is quicker than finding their positions."""
    if x.type.is_small:
        return convert(_sorted_elements(widen_small(x)), x.dtype, x.type.weak)
    kind, unsigned, sign = dtypes.kind(x.dtype), dtypes.unsigned(x.dtype), sign_bit(x.dtype)
    numbers = select(ne(x, x), math.nan, x) if kind == "f" else x  # Without its sign, every NaN comes last.
    bits = convert(reductions.sort(_order_key(numbers, total=True)), unsigned)
    if kind == "f":
        bits = select(ge(bits, sign), xor(bits, sign), not_(bits))
    return convert(bitcast(xor(bits, sign) if kind == "i" else bits, x.dtype), x.dtype, x.type.weak)


_sorted_values = custom_jvp(_sorted_elements)
_sorted_values.defjvp(lambda primals, tangents: jvp(_by_order, primals, tangents))


@_on_rows
def _positions_at_ranks(x: Array, ranks: Array) -> Array:
    return argselect(_order_key(x), ranks)


def order_statistics(x: Array, ranks: Array) -> Array:
    """What `sort(x)` holds at the int32 `ranks` along the last axis. Neighbouring ranks should be side by side."""
    if repays_selection(x.shape[-1], ranks.shape[-1]):
        return take_along(x, _positions_at_ranks(x, ranks), x.ndim - 1)
    return take_along(_sorted_values(x), ranks, x.ndim - 1)


def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """An array sorted along `dimension`, NaN last; or several, all in the order of the first `num_keys`.

    The sort is always stable, except that an array sorted alone has its negative zeros before its positive ones.
    """
    several = isinstance(operand, tuple | list)
    arrays = [as_array(x) for x in (operand if several else [operand])]
    require(1 <= num_keys <= len(arrays), f"num_keys must be from 1 to {len(arrays)}, not {num_keys}.", ValueError)
    require(len({x.shape for x in arrays}) == 1, f"sort needs arrays of one shape, not {[x.type for x in arrays]}.")
    axis, last = canonical_axis(dimension, arrays[0].ndim), arrays[0].ndim - 1
    if not several and dtypes.kind(arrays[0].dtype) in "iuf":
        return move_axis(_sorted_values(move_axis(arrays[0], axis, last)), last, axis)
    order = move_axis(_sorting_order(*(move_axis(x, axis, last) for x in arrays[:num_keys])), last, axis)
    results = tuple(take_along(x, order, axis) for x in arrays)
    return results if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """`keys` sorted along `dimension`, and `values` in the same order."""
    return sort((keys, values), dimension, is_stable)


@_on_rows
def _extreme_positions(x: Array, *, count: int, largest: bool) -> Array:
    if largest and x.dtype == dtypes.float32:
        return top_positions_p.bind(x, count=count)
    keys = _order_key(x, total=True)
    return argsort(not_(keys) if largest else keys, count)


def _extremes(operand: ArrayLike, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    x, k = as_array(operand), as_size(k)
    axis, last = canonical_axis(axis, x.ndim), x.ndim - 1
    require(0 <= k <= x.shape[axis], f"Axis {axis} of {x.type} has no {k} elements to choose.", ValueError)
    require(dtypes.kind(x.dtype) in "biuf", f"The elements of {x.type} have no order to choose by.", ValueError)
    positions = move_axis(_extreme_positions(move_axis(x, axis, last), count=k, largest=largest), last, axis)
    return take_along(x, positions, axis), positions


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> tuple[Array, Array]:
    """The `k` greatest elements along `axis` in descending order, and their positions. Of equals, the first wins."""
    return _extremes(operand, k, axis, largest=True)


def approx_max_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """`top_k`. The other arguments permit an approximation, but the result is exact."""
    return _extremes(operand, k, reduction_dimension, largest=True)


def approx_min_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """The `k` least elements in ascending order, and their positions. The result is exact."""
    return _extremes(operand, k, reduction_dimension, largest=False)
