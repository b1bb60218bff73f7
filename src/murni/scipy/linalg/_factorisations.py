"""Factorisations and linear systems with SciPy's signatures."""

import functools
from collections.abc import Sequence
from typing import Any

import murni.numpy as mnp
from murni.core.array import Array, as_array
from murni.core.sizes import maximum, minimum
from murni.core.source import at, user_source
from murni.lax import linalg as lax_linalg
from murni.lax.linalg import _householder, _lu
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import matrices
from murni.lax.linalg._triangular import substitute
from murni.numpy import linalg
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import inexact, stack_of
from murni.numpy.linalg._systems import joined_system, system
from murni.primitives.arithmetic import to_complex
from murni.primitives.elementwise import conj, convert
from murni.primitives.shapes import broadcast_to
from murni.transforms.autodiff.gradients import jvp
from murni.transforms.custom.derivatives import custom_jvp


def _system(name: str, a: Any, b: Any) -> tuple[Array, Array, Any]:
    """The matrix, the right-hand side as a matrix, and a function that gives a solution the shape that `b` had."""
    a, b = as_array(a), as_array(b)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape[-1:] == a.shape[-1:])
    return joined_system(name, a, b, is_vector)


def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The upper factor `U` with `U^H @ U == a`, or the `lower` one, read from that triangle of `a`."""
    a = stack_of("cholesky", a, square=True)
    factor = lax_linalg.cholesky(a if lower else mx.adjoint(a), symmetrize_input=False)
    return factor if lower else mx.adjoint(factor)


def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, bool]:
    """The Cholesky factor and `lower`, as `cho_solve` takes them."""
    return cholesky(a, lower), lower


def cho_solve(c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    """Solve `a @ x == b`, given `cho_factor(a)`."""
    factor, b, shaped = _system("cho_solve", c_and_lower[0], b)
    factor = factor if c_and_lower[1] else mx.adjoint(factor)
    return shaped(substitute(mx.adjoint(factor), substitute(factor, b, lower=True), lower=False))


def _transposition(trans: Any) -> int:
    return {"N": 0, "T": 1, "C": 2}.get(choice("trans", trans, 0, 1, 2, "N", "T", "C"), trans)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """Solve a triangular system, with `a` as it is (`trans` 0), transposed (1) or as its adjoint (2)."""
    (a, b, shaped), trans = _system("solve_triangular", a, b), _transposition(trans)
    options = {"transpose_a": trans > 0, "conjugate_a": trans == 2, "unit_diagonal": unit_diagonal}
    return shaped(lax_linalg.triangular_solve(a, b, left_side=True, lower=lower, **options))


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """The `x` with `a @ x == b`. With `assume_a="pos"` it comes from the Cholesky factor of one triangle."""
    if choice("assume_a", assume_a, "gen", "sym", "her", "pos") != "pos":
        return linalg.solve(a, b)
    a, b, shaped = _system("solve", a, b)
    return shaped(_solve_positive(a, b, bool(lower)))


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def _solve_positive(a: Array, b: Array, lower: bool) -> Array:
    return cho_solve(cho_factor(a, lower), b)


@_solve_positive.defjvp
def _jvp_solve_positive(lower: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """Reuses the factor, instead of differentiating it."""
    factor = cho_factor(primals[0], lower)
    x = cho_solve(factor, primals[1])
    return x, cho_solve(factor, tangents[1] - mx.mirrored(tangents[0], lower) @ x)


def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse."""
    return linalg.inv(a)


def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant."""
    return linalg.det(a)


def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """`L` and `U` in one matrix, and the pivots, as `lu_solve` takes them."""
    return lax_linalg.lu(stack_of("lu_factor", a))[:2]


def lu_solve(
    lu_and_piv: tuple[Any, Any], b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Solve with `a` (`trans` 0), its transpose (1) or its adjoint (2), given `lu_factor(a)`."""
    (factors, b, shaped), trans = _system("lu_solve", lu_and_piv[0], b), _transposition(trans)
    order = broadcast_to(lax_linalg.lu_pivots_to_permutation(lu_and_piv[1], b.shape[-2]), b.shape[:-1])
    return shaped(_lu.solve_factored(conj(factors) if trans == 2 else factors, order, b, trans > 0))


def lu(a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, ...]:
    """`(P, L, U)` with `P @ L @ U == a`, or `(P @ L, U)` with `permute_l`."""
    factors, _, order = lax_linalg.lu(stack_of("lu", a))
    (height, width), count = factors.shape[-2:], minimum(*factors.shape[-2:])
    lower = mx.lower_part(mx.resized(factors, height, count), -1) + mx.identity((height, count), factors.dtype)
    upper = mx.upper_part(mx.resized(factors, count, width))
    if permute_l:
        return mx.reordered(lower, _lu.inverse_order(order), -2), upper
    return mx.real_part(convert(mx.rows(factors) == mx.as_row(order), factors.dtype)), lower, upper


def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """`(Q, R)` in "full" or "economic" size, or `(R,)` for "r". With `pivoting` the column order comes last."""
    if choice("mode", mode, "full", "economic", "r") != "r":
        return lax_linalg.qr(stack_of("qr", a), pivoting=pivoting, full_matrices=mode == "full")
    a, *orders = _householder.pivoted(stack_of("qr", a), pivoting)
    return mx.resized(_householder.triangular_factor(a), *a.shape[-2:]), *orders


def qr_multiply(
    a: Any,
    c: Any,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """The economic `qr(a)` with `c @ Q` ("right") or `Q @ c` ("left") in place of `Q`, which is never formed."""
    (a, c), left = inexact(a, c), choice("mode", mode, "left", "right") == "left"
    a, *orders = _householder.pivoted(matrices("qr_multiply", a), pivoting)
    side = c if c.ndim != 1 else mx.as_column(c) if left else mx.as_row(c)
    length = minimum(*a.shape[-2:]) if left else a.shape[-2]
    if side.ndim < 2 or side.shape[-2 if left else -1] != length:
        raise ValueError(
            f"qr_multiply: for {a.type} and mode {mode!r}, c needs {length} {'rows' if left else 'columns'}, "
            f"but is {c.type}. Transpose it, or change the mode.{at(user_source())}"
        )
    product, r = _times_q(*mx.stacked_alike(a, conj(side) if conjugate else side), left)
    product = conj(product) if conjugate else product
    r = r[tuple(0 if i < r.ndim - a.ndim else slice(a.shape[i - r.ndim]) for i in range(r.ndim))]
    return mx.as_vector(product) if c.ndim == 1 else product, r, *orders


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def _times_q(a: Array, c: Array, left: bool) -> tuple[Array, Array]:
    (packed, scales), (height, width) = _householder.reflectors(a), a.shape[-2:]
    r = mx.upper_part(mx.resized(packed, minimum(height, width), width))
    if left:
        return lax_linalg.ormqr(packed, scales, mx.resized(c, height, c.shape[-1])), r
    return mx.resized(lax_linalg.ormqr(packed, scales, c, left=False), c.shape[-2], minimum(height, width)), r


@_times_q.defjvp
def _jvp_times_q(left: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    """Through the economic `Q`, which is no larger than `a` and has a derivative in closed form."""

    def explicit(a: Array, c: Array) -> tuple[Array, Array]:
        q, r = lax_linalg.qr(a, full_matrices=False)
        return q @ c if left else c @ q, r

    return jvp(explicit, tuple(primals), tuple(tangents))


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """`(U, s, Vh)` with `U @ diag(s) @ Vh == a`, or only `s` without `compute_uv`."""
    by_qr = choice("lapack_driver", lapack_driver, "gesdd", "gesvd") == "gesvd"
    algorithm = lax_linalg.SvdAlgorithm.QR if by_qr else None
    return lax_linalg.svd(stack_of("svd", a), full_matrices=full_matrices, compute_uv=compute_uv, algorithm=algorithm)


def eigh(
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: tuple[int, int] | None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """The ascending eigenvalues and the eigenvectors of a Hermitian `a`; `eigvals` is the first and last to keep.

    With a positive definite `b`, the problem is `a v = w b v` (`type` 1), `a b v = w v` (2) or `b a v = w v` (3).
    """
    a, factor = stack_of("eigh", a, square=True), None
    choice("type", type, 1, 2, 3)
    if b is not None:
        a, b = mx.stacked_alike(*system("eigh", a, b, is_vector=False))
        factor = lax_linalg.cholesky(b)
        if type == 1:
            a = substitute(factor, mx.adjoint(substitute(factor, a, lower=True)), lower=True)
        else:
            a = mx.adjoint(factor) @ a @ factor
    kept = None if eigvals is None else (eigvals[0], eigvals[1] + 1)
    if eigvals_only and kept is None:
        return linalg.eigvalsh(a)
    vectors, values = lax_linalg.eigh(a, lower=lower, subset_by_index=kept)
    if factor is not None:
        vectors = factor @ vectors if type == 3 else substitute(mx.adjoint(factor), vectors, lower=False)
    return values if eigvals_only else (values, vectors)


def eigh_tridiagonal(
    d: Any,
    e: Any,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[int, int] | None = None,
    tol: float | None = None,
    key: Any = None,
) -> Any:
    """`eigh` of the matrix with the diagonal `d` and `e` beside it: all of it ("a"), or a range of indices ("i").

    The method is direct and dense, so it needs no `key` and meets any `tol`.
    """
    d, e = inexact(d, e)
    if d.ndim != 1 or e.shape != (maximum(d.size - 1, 0),):
        raise ValueError(f"eigh_tridiagonal needs vectors of n and n - 1 elements, not {d.type} and {e.type}.")
    if choice("select", select, "a", "i") == "i" and select_range is None:
        raise ValueError("eigh_tridiagonal got select='i' without a select_range. Pass the first and the last index.")
    dense = mnp.diag(d) + mnp.diag(e, 1) + mnp.diag(conj(e), -1)
    return eigh(dense, eigvals_only=eigvals_only, eigvals=select_range if select == "i" else None)


def schur(a: Any, output: str = "real") -> tuple[Array, Array]:
    """`(T, Z)` with `Z @ T @ Z^H == a`. A "real" `T` has a 2 x 2 block for each pair of complex eigenvalues."""
    a = stack_of("schur", a, square=True)
    form, vectors = lax_linalg.schur(a if choice("output", output, "real", "complex") == "real" else to_complex(a))
    return form, vectors


def hessenberg(a: Any, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """`H`, which is zero below its first subdiagonal, and with `calc_q` the `Q` with `Q @ H @ Q^H == a`."""
    packed, scales = lax_linalg.hessenberg(stack_of("hessenberg", a, square=True))
    if not calc_q:
        return mx.upper_part(packed, -1)
    # Reflection k starts in row k + 1, so it is reflection k + 1 of a product whose first does nothing.
    scales = mnp.concatenate([mnp.zeros((*scales.shape[:-1], 1), scales.dtype), scales], -1)[..., : packed.shape[-1]]
    return mx.upper_part(packed, -1), lax_linalg.householder_product(mnp.roll(packed, 1, -1), scales)
