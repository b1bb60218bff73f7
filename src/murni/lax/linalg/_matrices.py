"""Small operations on stacks of matrices, which are the last two axes of an array."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ml_dtypes

from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.sizes import estimate, is_symbolic, minimum
from murni.lax._norms import vector_norm
from murni.primitives.arithmetic import abs_
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import conj, convert, eq, ge, imag, le, real, select, stop_gradient
from murni.primitives.indexing import dynamic_slice, dynamic_update_slice, gather, take_along
from murni.primitives.products import dot
from murni.primitives.reductions import reduce, restore_axes
from murni.primitives.shapes import broadcast, broadcast_to, full, iota, move_axis, reshape
from murni.primitives.slicing import pad, slice_, slice_axis
from murni.transforms.control.while_loop import fori_loop

State = TypeVar("State")
Step = Any  # A Python integer in an unrolled loop, else a traced one.

_UNROLLED = 4
_SHORT = 512  # Elements of a matrix. A loop's carry gets a layout that suits a long, narrow one.


def is_complex(x: Array) -> bool:
    return dtypes.kind(x.dtype) == "c"


def in_64_bits(x: Array) -> Array:
    return convert(x, dtypes.complex128 if is_complex(x) else dtypes.float64)


def real_part(x: Array) -> Array:
    return real(x) if is_complex(x) else x


def squared_magnitude(x: Array) -> Array:
    return real(x) * real(x) + imag(x) * imag(x) if is_complex(x) else x * x


def phase(x: Array) -> Array:
    """`x / abs(x)`, and 1 at zero."""
    return select(eq(x, 0), 1, x / select(eq(x, 0), 1, abs_(x)))


def transposed(x: Array) -> Array:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def adjoint(x: Array) -> Array:
    return conj(transposed(x))


def hermitian_part(x: Array) -> Array:
    return x * 0.5 + adjoint(x) * 0.5


def mirrored(x: Array, lower: bool) -> Array:
    """The Hermitian matrix that a routine sees if it reads only one triangle of `x`."""
    whole = select(ge(rows(x), columns(x)) if lower else le(rows(x), columns(x)), x, adjoint(x))
    return select(eq(rows(x), columns(x)), convert(real(x), x.dtype), whole) if is_complex(x) else whole


def product(x: Array, y: Array) -> Array:
    """The matrix product of two stacks with the same leading axes."""
    stack = range(x.ndim - 2)
    return dot(x, y, (*stack, "i", "k"), (*stack, "k", "j"), (*stack, "i", "j"))


def stacked_alike(*operands: Array, ranks: Sequence[int] = (2, 2)) -> list[Array]:
    """The operands with their leading axes broadcast; the last `ranks` axes of each are its own."""
    stack = broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in zip(operands, ranks)))
    return [broadcast_to(x, stack + x.shape[x.ndim - rank :]) for x, rank in zip(operands, ranks)]


def rows(x: Array) -> Array:
    """Each element's row number, ready to broadcast."""
    return iota(dtypes.int32, (x.shape[-2], 1), 0)


def columns(x: Array) -> Array:
    return iota(dtypes.int32, (x.shape[-1],), 0)


def identity(shape: Sequence[int], dtype: DType) -> Array:
    grid = shape[-2:]
    return broadcast_to(convert(eq(iota(dtypes.int32, grid, 0), iota(dtypes.int32, grid, 1)), dtype), shape)


def lower_part(x: Array, offset: int = 0) -> Array:
    return select(ge(rows(x) + offset, columns(x)), x, 0)


def upper_part(x: Array, offset: int = 0) -> Array:
    return select(le(rows(x) + offset, columns(x)), x, 0)


def diagonal(x: Array) -> Array:
    places = iota(dtypes.int32, (minimum(*x.shape[-2:]),), 0)
    return move_axis(gather(x, [places, places], [x.ndim - 2, x.ndim - 1]), 0, x.ndim - 2)


def as_row(x: Array) -> Array:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Array) -> Array:
    return reshape(x, (*x.shape, 1))


def as_vector(x: Array) -> Array:
    """The inverse of `as_row` and of `as_column`."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def resized(x: Array, height: int, width: int) -> Array:
    """The top left corner of `x`, with zeros where it is too small."""
    return pad(x, 0, [*[(0, 0, 0)] * (x.ndim - 2), (0, height - x.shape[-2], 0), (0, width - x.shape[-1], 0)])


def line(x: Array, k: Step, axis: int) -> Array:
    """Row (`axis` -2) or column (-1) number `k`, which keeps that axis."""
    axis += x.ndim
    if isinstance(k, int):
        return slice_axis(x, axis, k, k + 1)
    return dynamic_slice(x, [k if i == axis else 0 for i in range(x.ndim)], (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def stored(x: Array) -> Array:
    """`x` in memory in the order of its axes. A view would be read in place, but an update gives it a buffer."""
    return dynamic_update_slice(x, slice_(x, [0] * x.ndim, [*[1] * (x.ndim - 1), x.shape[-1]]), [0] * x.ndim)


def reordered(x: Array, order: Array, axis: int) -> Array:
    """The rows (`axis` -2) or columns (-1) of each matrix, in its own `order`."""
    if x.ndim == 2:
        return move_axis(gather(x, [order], [axis + 2]), 0, axis + 2)
    return take_along(x, broadcast(order, x.shape, [*range(x.ndim - 2), x.ndim + axis]), x.ndim + axis)


def folded(x: Array, kind: str, *axes: int) -> Array:
    """A reduction over `axes`, counted from the end, which keeps them."""
    own = [x.ndim + axis for axis in axes]
    return restore_axes(reduce(x, kind, own), [1 if i in own else size for i, size in enumerate(x.shape)], own)


def scale_of(x: Array, *axes: int) -> Array:
    """What to divide by so that squares neither overflow nor vanish."""
    largest = folded(abs_(stop_gradient(x)), "max", *axes)
    return select(largest >= float(ml_dtypes.finfo(largest.dtype).tiny), largest, 1)


def column_norms(x: Array) -> Array:
    return convert(vector_norm(x, [x.ndim - 2], keepdims=True), dtypes.real_part(x.dtype))


def not_a_number(dtype: DType) -> complex | float:
    return complex("nan+nanj") if dtypes.kind(dtype) == "c" else float("nan")


def repeat(count: int, step: Callable[[Step, State], State], state: State) -> State:
    """`state = step(k, state)` for each k below `count`: unrolled if there are few short steps, else a loop."""
    if (
        is_symbolic(count)
        or count > _UNROLLED
        or (count and any(estimate(math.prod(x.shape[-2:])) > _SHORT for x in tree.leaves(state)))
    ):
        return fori_loop(full((), 0, dtypes.int32), count, step, state)  # As `rows` and `columns` are.
    for k in range(count):
        state = step(k, state)
    return state
