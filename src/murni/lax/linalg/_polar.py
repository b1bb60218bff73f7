"""The polar decomposition by the QR-based dynamically weighted Halley iteration (Nakatsukasa, Bai and Gygi, 2010)."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from murni.core import dtypes
from murni.core.array import Array, as_array, from_numpy
from murni.lax._common import ArrayLike, require
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._householder import qr
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import convert, select, stop_gradient
from murni.primitives.indexing import gather
from murni.primitives.reductions import reduce
from murni.primitives.shapes import full, iota
from murni.primitives.slicing import concatenate
from murni.primitives.transcendental import sqrt
from murni.transforms.control.while_loop import while_loop
from murni.transforms.jit.fast_eager import fast_eager

_MOST_ITERATIONS = 10


def _weights(eps: float) -> list[tuple[float, float, float]]:
    """The weights (a, b, c) of the steps that take singular values from [eps, 1] to 1, and then plain Halley's."""
    least, found = eps, []
    while least < 1 - 10 * eps:
        d = (4 * (1 - least**2) / least**4) ** (1 / 3)
        a = math.sqrt(1 + d) + math.sqrt(8 - 4 * d + 8 * (2 - least**2) / (least**2 * math.sqrt(1 + d))) / 2
        b = (a - 1) ** 2 / 4
        found.append((a, b, c := a + b - 1))
        least *= (a + b * least**2) / (1 + c * least**2)
    return [*found, (3, 1, 3)]


@fast_eager(jit_from=0)
def _qdwh(x: Array, *, is_hermitian: bool, most: int, eps: float) -> tuple[Array, Array, Array, Array]:
    (rows, columns), schedule = x.shape, _weights(eps)
    identity = mx.identity((columns, columns), x.dtype)
    table = from_numpy(np.array([(math.sqrt(c), b / c, (a - b / c) / math.sqrt(c)) for a, b, c in schedule]), x.dtype)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, count, _ = state
        root, kept, added = gather(table, [count], [0])
        q = qr(concatenate([root * u, identity], 0), full_matrices=False)[0]
        new = kept * u + added * (q[:rows] @ mx.adjoint(q[rows:]))
        new = mx.hermitian_part(new) if is_hermitian else new
        change = sqrt(reduce(abs_(stop_gradient(new - u)) ** 2, "sum", [0, 1]))
        return new, count + 1, (count + 2 >= len(schedule)) & (change < (4 * eps) ** (1 / 3))

    # The geometric mean of the 1-norm and the infinity-norm bounds the largest singular value.
    first, second = (sqrt(reduce(reduce(abs_(stop_gradient(x)), "sum", [axis]), "max", [0])) for axis in (0, 1))
    bound = convert(select(first == 0, 1, first * second), x.dtype)
    start = x / bound, full((), 0, dtypes.default_int()), full((), False, dtypes.bool_)
    u, count, has_converged = while_loop(lambda state: ~state[2] & (state[1] < most), step, start)
    return u, mx.hermitian_part(mx.adjoint(u) @ x), count, has_converged


def qdwh(
    x: ArrayLike,
    *,
    is_hermitian: bool = False,
    max_iterations: int | None = None,
    eps: float | None = None,
    dynamic_shape: tuple[Any, Any] | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`u` and `h` with `u @ h == x` for one tall or square matrix, the number of steps, and whether they sufficed.

    `u` has orthonormal columns if `x` has full rank, and `h` is positive semidefinite. Elements outside a
    `dynamic_shape` count as zero.
    """
    x = as_array(x)
    message = f"qdwh needs one floating matrix with no more columns than rows, not {x.type}. For many, use vmap."
    require(x.ndim == 2 and x.shape[0] >= x.shape[1] and dtypes.is_inexact(x.dtype), message, ValueError)
    for axis, size in enumerate(dynamic_shape or ()):
        x = select(iota(dtypes.int32, x.shape, axis) < size, x, 0)
    most = _MOST_ITERATIONS if max_iterations is None else max_iterations
    return _qdwh(x, is_hermitian=is_hermitian, most=most, eps=float(eps or ml_dtypes.finfo(x.dtype).eps))
