"""Factorisations by Householder reflections: QR, and the reductions to Hessenberg and tridiagonal form."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import MatrixPrimitive, matrices, matrix_primitive, routine, succeeded, workspace
from murni.lax.linalg._triangular import substitute_right
from murni.primitives.elementwise import bitcast, conj, convert, eq, imag, ne, select, stop_gradient
from murni.primitives.shapes import full
from murni.transforms.forward import push_forward


def qr(
    x: Any, *, pivoting: bool = False, full_matrices: bool = True, use_magma: bool | None = None
) -> tuple[Array, ...]:
    """A unitary `q` and an upper triangular `r` with `q @ r == x`.

    With `pivoting`, also the order `p` with `q @ r == x[:, p]` that makes the diagonal of `r` shrink.
    `use_magma` concerns GPUs only.
    """
    x = matrices("qr", x)
    orders = _column_order_p(stop_gradient(x)) if pivoting else []
    x = mx.reordered(x, orders[0], -1) if pivoting else x
    return (*qr_p(x, width=x.shape[-2] if full_matrices else min(x.shape[-2:])), *orders)


def reflectors(a: Array) -> list[Array]:
    """QR as LAPACK stores it: `r` with the reflections' vectors below its diagonal, and their scales."""
    return _reflectors_p(matrices("qr", a))


def householder_product(a: Any, taus: Any) -> Array:
    """The first columns of the product of the reflections that are stored below the diagonal of `a`."""
    a, taus = matrices("householder_product", a), as_array(taus)
    if not taus.ndim or not a.shape[-2] >= a.shape[-1] >= taus.shape[-1]:
        raise ValueError(
            f"householder_product needs [..., m, n] and [..., k] with m >= n >= k, not {a.type} and {taus.type}. "
            f"Slice off the extra columns.{at(user_source())}"
        )
    return _product_p(a, taus)[0]


def ormqr(a: Any, taus: Any, c: Any, *, left: bool = True, transpose: bool = False) -> Array:
    """`c` multiplied by the unitary matrix of `householder_product`, or with `transpose` by its adjoint."""
    a, c = matrices("ormqr", a), matrices("ormqr", c)
    q = householder_product(mx.resized(a, a.shape[-2], a.shape[-2]), taus)
    q = mx.adjoint(q) if transpose else q
    return mx.product(q, c) if left else mx.product(c, q)


def _reflected(x: Array, vector: Array, scale: Array) -> Array:
    return x - (scale * vector) * mx.folded(conj(vector) * x, "sum", -2)


def _is_negative(x: Array) -> Array:
    """By the sign bit, so that -0.0 counts."""
    bits = dtypes.int32 if x.dtype == dtypes.float32 else dtypes.int64
    return bitcast(stop_gradient(x), bits) < 0


def _reflector_loops(a: Array) -> list[Array]:
    """LAPACK's conventions, so that signs do not depend on where the code runs."""

    def step(k: mx.Step, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, scales = state
        column, rows, columns = mx.line(x, k, -1), mx.rows(x), mx.columns(x)
        head, length = mx.line(column, k, -2), convert(mx.column_norms(select(rows >= k, column, 0)), x.dtype)
        needed = mx.folded((rows > k) & ne(column, 0), "or", -2)
        needed = needed | ne(imag(head), 0) if mx.is_complex(x) else needed
        needed = needed & ne(length, 0)
        top = select(needed, select(_is_negative(mx.real_part(head)), length, -length), head)
        scale = (top - head) / select(needed, top, 1)
        vector = select(rows > k, column / select(needed, head - top, 1), convert(eq(rows, k), x.dtype))
        stored = select(eq(columns, k), select(rows > k, vector, top), x)
        x = select(rows >= k, select(columns > k, _reflected(x, vector, conj(scale)), stored), x)
        return x, select(eq(mx.columns(scales), k), scale, scales)

    count = min(a.shape[-2:])
    packed, scales = mx.repeat(count, step, (a, full((*a.shape[:-2], 1, count), 0, a.dtype)))
    return [packed, mx.as_vector(scales)]


def _product_loops(a: Array, scales: Array) -> list[Array]:
    def step(done: mx.Step, q: Array) -> Array:
        k, rows = scales.shape[-1] - 1 - done, mx.rows(a)
        vector = select(rows > k, mx.line(a, k, -1), convert(eq(rows, k), a.dtype))
        return _reflected(q, vector, mx.line(mx.as_row(scales), k, -1))

    return [mx.repeat(scales.shape[-1], step, mx.identity(a.shape, a.dtype))]


def _evaluate_reflectors(a: NumpyArray) -> Sequence[NumpyArray]:
    return succeeded(routine("geqrf", a.dtype)(a, lwork=workspace(a)))[:2]


def _evaluate_product(a: NumpyArray, scales: NumpyArray) -> Sequence[NumpyArray]:
    return succeeded(routine("orgqr", a.dtype)(a, scales, lwork=workspace(a)))[:1]


_reflectors_p = matrix_primitive(
    "geqrf", lambda a: [a, a.with_shape([min(a.shape)])], _evaluate_reflectors, loops=_reflector_loops
)
_product_p = matrix_primitive(
    "householder_product", lambda a, scales: [a], _evaluate_product, ranks=(2, 1), loops=_product_loops
)
_column_order_p = matrix_primitive(
    "qr_column_order",
    lambda a: [ArrayType(a.shape[1:], dtypes.int32)],
    lambda a: [succeeded(routine("geqp3", a.dtype)(a, lwork=workspace(a)))[1] - 1],
    iterative=True,
)


def _evaluate_qr(a: NumpyArray, width: int) -> list[NumpyArray]:
    packed, scales = _evaluate_reflectors(a)
    vectors = np.zeros((len(a), width), a.dtype, order="F")
    vectors[:, : scales.size] = packed[:, : scales.size]
    return [*_evaluate_product(vectors, scales), np.triu(packed[:width])]


def qr_loops(a: Array, width: int) -> list[Array]:
    packed, scales = _reflector_loops(a)
    (q,) = _product_loops(mx.resized(packed, a.shape[-2], width), scales)
    return [q, mx.upper_part(mx.resized(packed, width, a.shape[-1]))]


def _jvp_qr(primals: Sequence[Array], tangents: Sequence[Array], width: int) -> Any:
    (a,), (da,) = primals, tangents
    if width > a.shape[-1]:  # Only the algorithm says which columns complete the basis, and so how they move.
        return push_forward(functools.partial(qr_loops, width=width), primals, tangents)
    q, r = qr_p(a, width=width)
    scaled = substitute_right(mx.resized(da, a.shape[-2], width), mx.resized(r, width, width), lower=False)
    inner = mx.product(mx.adjoint(q), scaled)
    turn = mx.lower_part(inner, -1) - mx.adjoint(mx.lower_part(inner, -1))  # This is q^H dq, which is skew.
    if mx.is_complex(a):
        turn = select(eq(mx.rows(turn), mx.columns(turn)), inner - mx.real_part(inner), turn)
    dr = mx.upper_part(mx.product(mx.adjoint(q), da) - mx.product(turn, r))
    return [q, r], [scaled + mx.product(q, turn - inner), dr]


qr_p: MatrixPrimitive = matrix_primitive(
    "qr",
    lambda a, width: [a.with_shape((a.shape[0], width)), a.with_shape((width, a.shape[1]))],
    _evaluate_qr,
    loops=qr_loops,
    jvp=_jvp_qr,
)


def hessenberg(a: Any) -> tuple[Array, Array]:
    """The upper Hessenberg form of `a` with the reflections' vectors stored below it, and their scales."""
    packed, scales = _hessenberg_p(matrices("hessenberg", a, square=True))
    return packed, scales


def _one_fewer(a: ArrayType) -> ArrayType:
    return a.with_shape([max(a.shape[0] - 1, 0)])


_hessenberg_p = matrix_primitive(
    "hessenberg",
    lambda a: [a, _one_fewer(a)],
    lambda a: succeeded(routine("gehrd", a.dtype)(a, lwork=workspace(a))) if len(a) > 1 else [a, []],
)


def tridiagonal(a: Any, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Reduce a Hermitian matrix: gives the stored reflections, the diagonal, the off-diagonal and the scales."""
    packed, middle, beside, scales = _tridiagonal_p(matrices("tridiagonal", a, square=True), lower=bool(lower))
    return packed, middle, beside, scales


def _tridiagonal_types(a: ArrayType, lower: bool) -> list[ArrayType]:
    real = dtypes.real_part(a.dtype)
    return [a, ArrayType(a.shape[:1], real), _one_fewer(a).with_dtype(real), _one_fewer(a)]


def _evaluate_tridiagonal(a: NumpyArray, lower: bool) -> Sequence[Any]:
    reduce = routine("hetrd" if a.dtype.kind == "c" else "sytrd", a.dtype)
    return succeeded(reduce(a, lower=lower, lwork=workspace(a))) if len(a) > 1 else [a, a[0].real, [], []]


_tridiagonal_p = matrix_primitive("tridiagonal", _tridiagonal_types, _evaluate_tridiagonal)
