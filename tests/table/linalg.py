"""Linear algebra in `lax`, `numpy` and `scipy`."""

import functools

import numpy as np

from table import case as plain_case
from table import complexes, floats, ints

case = functools.partial(plain_case, tolerance=3e-4)


def dominant(*shape, make=floats, seed=0):
    """Well-conditioned matrices that still need pivoting."""
    return np.roll(heavy(*shape, make=make, seed=seed), 1, -2)


def heavy(*shape, make=floats, seed=0):
    x = make(*shape, seed=seed)
    return (x / 2 + 3 * np.eye(*shape[-2:])).astype(x.dtype)


def positive(*shape, make=floats):
    x = make(*shape)
    return (x @ x.conj().swapaxes(-1, -2) / 4 + np.eye(shape[-1])).astype(x.dtype)


def phase_free(function, library, *args, **kwargs):
    """Squared magnitudes, in which the arbitrary phase of a vector cancels."""
    return [(x * x.conj()).real for x in function(*args, **kwargs)]


def in_a_loop(function, library, a, **kwargs):
    return library.lax.scan(lambda _, x: (None, phase_free(function, library, x, **kwargs)), None, a)[1]


def hermitian(function, library, a, *args, **kwargs):
    """JAX 0.10 gives a slope to the triangle that is not read, so its slopes hold only along Hermitian directions."""
    return function((a + a.mT.conj()) / 2, *args, **kwargs)


def factored(name):
    def call(function, library, a, b, **kwargs):
        factor = getattr(library.scipy.linalg, name)
        return function(hermitian(factor, library, a) if name == "cho_factor" else factor(a), b, **kwargs)

    return call


def reflected(function, library, a, *args, **kwargs):
    packed, scales = library.numpy.linalg.qr(a, "raw")
    return function(packed.mT, scales, *args, **kwargs)


def rebuilt(function, library, *args, **kwargs):
    form, vectors = function(*args, **kwargs)
    return abs(library.numpy.tril(form, -2)), vectors @ form @ vectors.conj().T


TRIANGULAR = np.triu(heavy(4, 4))

LAX = [
    case("lax.linalg.cholesky", positive(2, 5, 5)),
    case("lax.linalg.cholesky", positive(3, 3, make=complexes), symmetrize_input=False, via=hermitian),
    case("lax.linalg.cholesky_update", TRIANGULAR, floats(4), skip="grad"),
    case("lax.linalg.symmetric_product", floats(3, 2), positive(3, 3), alpha=2.0, beta=0.5, skip="grad"),
    case("lax.linalg.triangular_solve", heavy(2, 5, 5), floats(2, 5, 2), left_side=True, lower=True),
    case("lax.linalg.triangular_solve", heavy(3, 3), floats(2, 3), unit_diagonal=True),
    case("lax.linalg.triangular_solve", heavy(3, 3, make=complexes), complexes(3), transpose_a=True, conjugate_a=True),
    case("lax.linalg.tridiagonal_solve", floats(5), floats(5, seed=1), floats(5, seed=2), floats(5, 2)),
    case("lax.linalg.lu", dominant(2, 6, 5)),
    case("lax.linalg.lu", dominant(2, 3, make=complexes)),
    case("lax.linalg.lu_pivots_to_permutation", ints(2, 5, high=6), 6),
    case("lax.linalg.qr", floats(2, 6, 5), full_matrices=False),
    case("lax.linalg.qr", complexes(3, 3)),
    case("lax.linalg.qr", floats(4, 2), pivoting=True, skip=("grad",)),
    case("lax.linalg.householder_product", floats(4, 3), via=reflected, skip="grad"),
    case("lax.linalg.ormqr", complexes(3, 2), complexes(3, 4), transpose=True, via=reflected, skip="grad"),
    case("lax.linalg.hessenberg", floats(2, 4, 4), skip="grad"),
    case("lax.linalg.tridiagonal", positive(4, 4, make=complexes), skip="grad"),
    case("lax.linalg.eigh", floats(2, 4, 4)),
    case("lax.linalg.svd", floats(2, 3, 5), full_matrices=False),
    case("lax.linalg.eigh", floats(2, 3, 3), via=in_a_loop),
    case("lax.linalg.svd", floats(2, 3, 3), via=in_a_loop),
    case("lax.linalg.eig", floats(4, 4), enable_eigvec_derivs=True),
    case("lax.linalg.schur", floats(4, 4), via=rebuilt, skip="grad"),
]

NUMPY = [
    case("numpy.linalg.cholesky", positive(3, 3, make=complexes), upper=True),
    case("numpy.linalg.cond", dominant(2, 3, 3)),
    case("numpy.linalg.cond", dominant(3, 3), 1),
    case("numpy.linalg.cross", floats(3, 2), floats(3, 1), axis=0),
    case("numpy.linalg.det", floats(2, 3, 3)),
    case("numpy.linalg.det", complexes(2, 5, 5)),
    case("numpy.linalg.det", ints(2, 2)),
    case("numpy.linalg.diagonal", floats(2, 3, 4), offset=1),
    case("numpy.linalg.eig", complexes(3, 3), skip="grad"),
    case("numpy.linalg.eigh", complexes(3, 3), via=phase_free),
    case("numpy.linalg.eigh", floats(3, 3), "U", symmetrize_input=False, skip="grad"),
    case("numpy.linalg.eigvals", floats(2, 3, 3)),
    case("numpy.linalg.eigvalsh", complexes(2, 4, 4)),
    case("numpy.linalg.inv", dominant(2, 3, 3)),
    case("numpy.linalg.lstsq", floats(5, 3), floats(5)),
    case("numpy.linalg.lstsq", complexes(2, 3), complexes(2, 2)),
    case("numpy.linalg.matmul", floats(2, 3), floats(3)),
    case("numpy.linalg.matrix_norm", floats(2, 3, 4), ord="nuc", keepdims=True),
    case("numpy.linalg.matrix_power", dominant(3, 3) / 3, -3),
    case("numpy.linalg.matrix_power", ints(2, 2), 5),
    case("numpy.linalg.matrix_rank", floats(2, 4, 2) @ floats(2, 3)),
    case("numpy.linalg.matrix_transpose", floats(2, 3, 4)),
    case("numpy.linalg.multi_dot", [floats(3), floats(3, 5), floats(5, 2), floats(2, 4)]),
    case("numpy.linalg.norm", floats(2, 3, 2)),
    case("numpy.linalg.norm", ints(3, 4), np.inf),
    case("numpy.linalg.norm", complexes(3, 4), 3, 1, True),
    case("numpy.linalg.norm", floats(3, 2, 4), -1, (2, 0)),
    case("numpy.linalg.norm", floats(3, 4), 2),
    case("numpy.linalg.outer", floats(2), ints(3)),
    case("numpy.linalg.pinv", floats(2, 2, 4)),
    case("numpy.linalg.pinv", positive(3, 3, make=complexes), hermitian=True),
    case("numpy.linalg.qr", floats(4, 3)),
    case("numpy.linalg.qr", complexes(2, 4), "raw", skip="grad"),
    case("numpy.linalg.slogdet", floats(2, 4, 4)),
    case("numpy.linalg.slogdet", complexes(3, 3)),
    case("numpy.linalg.slogdet", floats(3, 3), method="qr", skip="grad"),
    case("numpy.linalg.solve", dominant(2, 5, 5), floats(5)),
    case("numpy.linalg.solve", dominant(3, 3, make=complexes), floats(2, 3, 2)),
    case("numpy.linalg.solve", dominant(40, 40) + 5 * np.eye(40, dtype="f4"), floats(40, 2)),
    case("numpy.linalg.svd", complexes(4, 3), False),
    case("numpy.linalg.svd", floats(3, 3), hermitian=True),
    case("numpy.linalg.svdvals", floats(2, 3, 4)),
    case("numpy.linalg.tensordot", floats(2, 3), floats(3, 4), axes=1),
    case("numpy.linalg.tensorinv", dominant(6, 6).reshape(2, 3, 6)),
    case("numpy.linalg.tensorsolve", dominant(6, 6).reshape(6, 2, 3).transpose(1, 0, 2), floats(6), (0,)),
    case("numpy.linalg.trace", floats(2, 3, 3), offset=-1),
    case("numpy.linalg.vecdot", complexes(2, 3), complexes(3)),
    case("numpy.linalg.vector_norm", floats(2, 3, 4), axis=(0, 2), ord=1, keepdims=True),
]

SCIPY = [
    case("scipy.linalg.block_diag", floats(2, 3), ints(2), floats()),
    case("scipy.linalg.cho_factor", positive(3, 3), True, via=lambda *args: hermitian(*args)[0]),
    case("scipy.linalg.cho_solve", positive(3, 3, make=complexes), complexes(3), via=factored("cho_factor")),
    case("scipy.linalg.cholesky", positive(2, 3, 3), via=hermitian),
    case("scipy.linalg.circulant", floats(2, 3)),
    case("scipy.linalg.companion", floats(2, 4, low=1)),
    case("scipy.linalg.convolution_matrix", floats(4), 3, "same"),
    case("scipy.linalg.det", floats(4, 4)),
    case("scipy.linalg.dft", 4, "sqrtn"),
    case("scipy.linalg.eigh", floats(3, 3)),
    case("scipy.linalg.eigh", floats(3, 3), eigvals_only=True),
    case(
        "scipy.linalg.eigh_tridiagonal",
        floats(5),
        floats(4),
        eigvals_only=True,
        select="i",
        select_range=(1, 3),
        skip="grad",
    ),
    case("scipy.linalg.expm", 3 * floats(2, 3, 3)),
    case("scipy.linalg.expm_frechet", complexes(2, 2), complexes(2, 2, seed=1), skip="grad"),
    case("scipy.linalg.fiedler", floats(2, 3)),
    case("scipy.linalg.fiedler_companion", floats(6, low=1)),
    case("scipy.linalg.funm", floats(4, 4), via=lambda f, library, a: f(a, library.numpy.sin, False), skip="grad"),
    case("scipy.linalg.hadamard", 4),
    case("scipy.linalg.hankel", floats(3), floats(4)),
    case("scipy.linalg.helmert", 4),
    case("scipy.linalg.hessenberg", floats(4, 4), calc_q=True, skip="grad"),
    case("scipy.linalg.hilbert", 3),
    case("scipy.linalg.inv", dominant(2, 2)),
    case("scipy.linalg.invhilbert", 4),
    case("scipy.linalg.invpascal", 4, "lower"),
    case("scipy.linalg.leslie", floats(4), floats(3)),
    case("scipy.linalg.lu", dominant(4, 3)),
    case("scipy.linalg.lu", dominant(3, 4), True),
    case("scipy.linalg.lu_factor", dominant(3, 3)),
    case("scipy.linalg.lu_solve", dominant(3, 3, make=complexes), complexes(3, 2), trans=2, via=factored("lu_factor")),
    case("scipy.linalg.pascal", 4),
    case("scipy.linalg.polar", floats(4, 3), method="svd"),
    case("scipy.linalg.polar", complexes(2, 3), "left", skip="grad"),
    case("scipy.linalg.qr", floats(4, 3), mode="economic", pivoting=True),
    case("scipy.linalg.qr", floats(4, 3), mode="r", skip="grad"),
    case("scipy.linalg.qr_multiply", floats(4, 3), floats(2, 4), skip="grad"),
    case(
        "scipy.linalg.rsf2csf",
        floats(4, 4),
        via=lambda f, library, a: rebuilt(f, library, *library.scipy.linalg.schur(a)),
        skip="grad",
    ),
    case("scipy.linalg.schur", floats(3, 3), "complex", via=rebuilt, skip="grad"),
    case("scipy.linalg.solve", dominant(3, 3), floats(3, 2)),
    case("scipy.linalg.solve", positive(3, 3), floats(3), assume_a="pos", via=hermitian),
    case("scipy.linalg.solve_sylvester", heavy(3, 3), heavy(2, 2), floats(3, 2), skip="grad"),
    case("scipy.linalg.solve_triangular", heavy(2, 3, 3), floats(2, 3), "T", True),
    case("scipy.linalg.sqrtm", heavy(4, 4), skip="grad"),
    case("scipy.linalg.svd", floats(4, 2), skip="grad"),
    case("scipy.linalg.toeplitz", complexes(2, 3)),
    case("scipy.linalg.toeplitz", floats(3), floats(4)),
]

CASES = LAX + NUMPY + SCIPY
CASES.append(case("lax.linalg.qdwh", floats(4, 3), skip="grad"))
