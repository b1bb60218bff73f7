"""Linear algebra, as in `numpy.linalg`. A factorisation that fails gives NaN, and never raises."""

from murni.numpy.linalg._decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from murni.numpy.linalg._determinants import det, slogdet
from murni.numpy.linalg._norms import cond, matrix_norm, matrix_rank, norm, vector_norm
from murni.numpy.linalg._products import (
    cross,
    diagonal,
    matmul,
    matrix_transpose,
    multi_dot,
    outer,
    tensordot,
    trace,
    vecdot,
)
from murni.numpy.linalg._systems import inv, lstsq, matrix_power, pinv, solve, tensorinv, tensorsolve

__all__ = [
    "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip
