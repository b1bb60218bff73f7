"""Functions of a matrix as a whole, and the equations that they solve."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import murni.numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, NumpyArray
from murni.lax._implicit import custom_linear_solve
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import matrices, matrix_primitive
from murni.lax.linalg._lu import solve
from murni.lax.linalg._triangular import substitute
from murni.numpy import linalg
from murni.numpy._arguments import choice
from murni.numpy.linalg._operands import epsilon, inexact, stack_of
from murni.primitives.arithmetic import to_complex
from murni.primitives.base import scipy_module
from murni.primitives.elementwise import convert, select, stop_gradient
from murni.transforms.autodiff import jvp
from murni.transforms.control.cond import cond
from murni.transforms.control.while_loop import fori_loop
from murni.transforms.custom import custom_jvp

# The degree of a Pade approximant of exp, and the norm up to which its error is below rounding (Higham, 2005).
_PADE = {dtypes.float32: (7, 3.925724783138660), dtypes.float64: (13, 5.371920351148152)}


def expm(A: Any, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """The matrix exponential, by scaling and squaring. It is NaN where that needs more than `max_squarings`."""
    given = stack_of("expm", A, square=True)
    a = convert(given, dtypes.computed_in(given.dtype))
    degree, reach = _PADE[dtypes.real_part(a.dtype)]
    excess = mnp.log2(linalg.matrix_norm(stop_gradient(a), ord=1, keepdims=True) / reach)
    squarings = mnp.clip(mnp.ceil(excess), 0, max_squarings)
    a = a / 2**squarings
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [mx.identity(a.shape, a.dtype), a @ a]
    while len(powers) <= degree // 2:
        powers.append(powers[-1] @ powers[1])
    even, odd = (mnp.asarray(sum(w * power for w, power in zip(weights[i::2], powers))) for i in (0, 1))
    odd = a @ odd
    result = substitute(even - odd, even + odd, lower=False) if upper_triangular else solve(even - odd, even + odd)

    def square(k: Array, x: Array) -> Array:
        return cond(mnp.any(k < squarings), lambda: select(k < squarings, x @ x, x), lambda: x)

    result = fori_loop(0, max_squarings, square, result)
    return convert(select(excess < max_squarings + 1, result, mnp.nan), given.dtype)


def expm_frechet(A: Any, E: Any, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """The derivative of `expm` at `A` in the direction `E`, after `expm(A)` itself if `compute_expm`."""
    choice("method", method, None, "SPS", "blockEnlarge")
    a, direction = inexact(A, E)
    if a.shape != direction.shape:
        raise ValueError(f"expm_frechet: the direction {direction.type} must have the shape of {a.type}.")
    result = jvp(expm, (a,), (direction,))
    return result if compute_expm else result[1]


_sylvester_p = matrix_primitive(
    "sylvester",
    lambda a, b, c: [c],
    lambda a, b, c: [scipy_module("linalg").solve_sylvester(a, b, c)],
    ranks=(2, 2, 2),
    iterative=True,
)


def _sylvester(a: Array, b: Array, c: Array) -> Array:
    return custom_linear_solve(
        lambda x: a @ x + x @ b,
        c,
        lambda _, c: _sylvester_p(a, b, c)[0],
        lambda _, c: _sylvester_p(mx.transposed(a), mx.transposed(b), c)[0],
    )


def solve_sylvester(A: Any, B: Any, C: Any, *, method: str = "schur", tol: float = 1e-8) -> Array:
    """The `X` with `A @ X + X @ B == C`. It is NaN if eigenvalues of `A` and `-B` lie within `tol` of each other.

    Either of JAX's methods, "schur" and "eigen", runs the Bartels-Stewart algorithm.
    """
    choice("method", method, "schur", "eigen")
    a, b, c = (matrices("solve_sylvester", x, square=i < 2) for i, x in enumerate(inexact(A, B, C)))
    if c.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ValueError(f"solve_sylvester needs [m, m], [n, n] and [m, n], not {a.type}, {b.type} and {c.type}.")
    a, b, c = mx.stacked_alike(a, b, c, ranks=(2, 2, 2))
    sums = mx.as_column(linalg.eigvals(stop_gradient(a))) + mx.as_row(linalg.eigvals(stop_gradient(b)))
    return select(mx.folded(abs(sums) < tol, "or", -2, -1), mnp.nan, _sylvester(a, b, c))


def _evaluate_root(a: NumpyArray) -> list[NumpyArray]:
    """Column by column in the Schur form, whose root is triangular too."""
    scipy = scipy_module("linalg")
    form, vectors = scipy.schur(a, check_finite=False)
    root = np.diag(np.sqrt(form.diagonal()))
    for j in range(1, len(a)):
        if form[:j, j].any():
            root[:j, j] = scipy.solve_triangular(root[:j, :j] + root[j, j] * np.eye(j), form[:j, j], check_finite=False)
    return [vectors @ root @ vectors.conj().T]


def _jvp_root(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    (root,) = _root_p(*primals)
    return [root], [_sylvester(root, root, tangents[0])]


_root_p = matrix_primitive("sqrtm", lambda a: [a], _evaluate_root, iterative=True, jvp=_jvp_root)


def sqrtm(A: Any, blocksize: int = 1) -> Array:
    """The principal square root, as a complex matrix. `blocksize` changes no result."""
    return _root_p(to_complex(stack_of("sqrtm", A, square=True)))[0]


_complex_schur_p = matrix_primitive(
    "rsf2csf", lambda t, z: [t, z], lambda t, z: scipy_module("linalg").rsf2csf(t, z), ranks=(2, 2), iterative=True
)


def rsf2csf(T: Any, Z: Any, check_finite: bool = True) -> tuple[Array, Array]:
    """The complex Schur decomposition that corresponds to a real one."""
    t, z = (to_complex(matrices("rsf2csf", x, square=True)) for x in inexact(T, Z))
    if t.shape != z.shape:
        raise ValueError(f"rsf2csf needs two matrices of one shape, not {t.type} and {z.type}. Pass schur's results.")
    form, vectors = _complex_schur_p(t, z)
    return form, vectors


def funm(A: Any, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """An elementwise function applied to the eigenvalues of a matrix; without `disp`, also a relative error estimate.

    A matrix without a full set of eigenvectors would need derivatives of `func`, and gives NaN.
    """
    values, vectors = linalg.eig(stack_of("funm", A, square=True))
    scaled = vectors * mx.as_row(mnp.asarray(func(values), values.dtype))
    result = mx.transposed(solve(mx.transposed(vectors), mx.transposed(scaled)))
    error = epsilon(values) * linalg.cond(vectors)
    result = select(error[..., None, None] < 0.1, result, mnp.nan)
    return result if disp else (result, select(mnp.all(mnp.isfinite(result), axis=(-2, -1)), error, mnp.inf))


@custom_jvp
def _unitary_factor(a: Array) -> Array:
    u, _, vh = linalg.svd(a, full_matrices=False)
    return u @ vh


@_unitary_factor.defjvp
def _jvp_unitary_factor(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """For a tall matrix. Unlike the derivative of the SVD, it holds at repeated singular values."""
    u, s, vh = linalg.svd(primals[0], full_matrices=False)
    moved = tangents[0] @ mx.adjoint(vh)
    inner = mx.adjoint(u) @ moved
    turn = (inner - mx.adjoint(inner)) / (mx.as_row(s) + mx.as_column(s))
    outside = (moved - u @ inner) / mx.as_row(s) if u.shape[-2] > u.shape[-1] else 0
    return _unitary_factor(*primals), (u @ turn + outside) @ vh


def polar(
    a: Any, side: str = "right", *, method: str = "qdwh", eps: float | None = None, max_iterations: int | None = None
) -> tuple[Array, Array]:
    """A unitary `u` and a positive semidefinite `p` with `u @ p == a`, or `p @ u == a` for the "left" `side`.

    Either of JAX's methods, "qdwh" and "svd", uses the SVD, which meets any `eps` in no iterations of its own.
    """
    choice("method", method, "qdwh", "svd")
    a = stack_of("polar", a)
    u = _unitary_factor(a) if a.shape[-2] >= a.shape[-1] else mx.adjoint(_unitary_factor(mx.adjoint(a)))
    return u, mx.hermitian_part(
        a @ mx.adjoint(u) if choice("side", side, "left", "right") == "left" else mx.adjoint(u) @ a
    )
