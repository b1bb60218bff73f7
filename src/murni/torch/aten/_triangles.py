"""Linear algebra that reads one triangle of a matrix, and ignores the other."""

import murni.numpy as jnp
from murni import lax
from murni._callbacks import check
from murni.core import dtypes
from murni.core.array import Array
from murni.lax.linalg._spectral import eigh_as_lapack
from murni.scipy import linalg
from murni.torch.aten._operands import cast, chosen, require
from murni.torch.aten._registry import operator
from murni.transforms.custom.derivatives import custom_jvp


def _triangle(x: Array, upper: bool) -> Array:
    return jnp.triu(x) if upper else jnp.tril(x)


@custom_jvp
def _mirrored(x: Array) -> Array:
    """The Hermitian matrix with the lower triangle of `x`. As in PyTorch, both triangles share its gradient."""
    return jnp.where(jnp.tri(x.shape[-1], dtype=dtypes.bool_), x, jnp.conj(x.mT))


_mirrored.defjvps(lambda tangent, _, x: (tangent + jnp.conj(tangent.mT)) / 2)


def _hermitian(x: Array, upper: bool) -> Array:
    return _mirrored(jnp.conj(x.mT) if upper else x)


@operator()
def linalg_solve_triangular(
    self: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if not left:
        return linalg_solve_triangular(self.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    batch = jnp.broadcast_shapes(self.shape[:-2], B.shape[:-2])
    matrix, sides = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (_triangle(self, upper), B))
    return linalg.solve_triangular(matrix, sides, lower=not upper, unit_diagonal=unitriangular)


@operator()
def triangular_solve(
    self: Array, A: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    x = linalg_solve_triangular(A.mT if transpose else A, self, upper=upper != transpose, unitriangular=unitriangular)
    return x, jnp.broadcast_to(A, x.shape[:-2] + A.shape[-2:])


def _has_failed(factor: Array) -> Array:
    return ~jnp.all(jnp.real(jnp.diagonal(factor, 0, -2, -1)) > 0, -1)


def _first_bad_minor(x: Array) -> Array:
    """By bisection, the order of the first leading minor that is not positive definite, or 1 more than the size."""
    size, bounds = x.shape[-1], jnp.zeros(x.shape[:-2], dtypes.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        inside = jnp.arange(size) < middle[..., None]
        minor = jnp.where(inside[..., None] & inside[..., None, :], x, jnp.eye(size, dtype=x.dtype))
        fails = _has_failed(jnp.linalg.cholesky(minor))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    return lax.fori_loop(0, size.bit_length(), halve, (bounds, bounds + size + 1))[1]


@operator()
def linalg_cholesky_ex(self: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    require(not jnp.iscomplexobj(self), "linalg_cholesky", "complex matrices are not supported.", NotImplementedError)
    x = _hermitian(self, upper)
    factor = jnp.linalg.cholesky(x, upper=upper)
    failed = _has_failed(lax.stop_gradient(factor))
    info = cast(failed, dtypes.int32)
    if check_errors:
        check(~failed, "cholesky: a matrix is not positive definite. Add a little to its diagonal.")
        return factor, info
    return factor, lax.cond(failed.any(), lambda x: info * _first_bad_minor(x), lambda x: info, lax.stop_gradient(x))


@operator()
def linalg_cholesky(self: Array, *, upper: bool = False) -> Array:
    return linalg_cholesky_ex(self, upper=upper, check_errors=True)[0]


@custom_jvp
def _solved(sides: Array, lower: Array) -> Array:
    half = linalg_solve_triangular(lower, sides, upper=False)
    return linalg_solve_triangular(jnp.conj(lower.mT), half, upper=True)


def _by_factor(tangent: Array, x: Array, sides: Array, lower: Array) -> Array:
    """As in PyTorch, the zeros of the other triangle get a gradient too."""
    product = tangent @ jnp.conj(jnp.tril(lower).mT)
    return -_solved((product + jnp.conj(product.mT)) @ x, lower)


_solved.defjvps(lambda tangent, x, sides, lower: _solved(tangent, lower), _by_factor)


@operator()
def cholesky_solve(self: Array, input2: Array, upper: bool = False) -> Array:
    return _solved(self, jnp.conj(input2.mT) if upper else input2)


@operator()
def cholesky_inverse(self: Array, upper: bool = False) -> Array:
    return cholesky_solve(jnp.eye(self.shape[-1], dtype=self.dtype), self, upper)


@operator()
def linalg_eigh(self: Array, UPLO: str = "L") -> tuple[Array, Array]:
    """The eigenvectors have LAPACK's signs, as they had when the model was trained."""
    values, vectors = eigh_as_lapack(_hermitian(self, chosen("linalg_eigh", "UPLO", UPLO, {"L": False, "U": True})))
    return values, vectors


@operator()
def linalg_eigvalsh(self: Array, UPLO: str = "L") -> Array:
    return jnp.linalg.eigvalsh(_hermitian(self, chosen("linalg_eigvalsh", "UPLO", UPLO, {"L": False, "U": True})))
