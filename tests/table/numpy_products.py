import numpy as np

from table import bools, case, complexes, floats, ints
from table.numpy_elementwise import each

V, X, CUBE = floats(4), floats(3, 4), floats(2, 4, 3)

CASES = [
    *each("matmul dot kron outer", X, CUBE),
    *each("matmul inner matvec vecdot", X, V),
    *each("matmul vecmat", V, CUBE),
    *each("vdot vecdot", complexes(2, 3), complexes(2, 3, seed=1)),
    case("numpy.matmul", floats(5, 1, 3, 4), CUBE),
    case("numpy.matmul", bools(3, 4), bools(4, 2)),
    case(
        "numpy.matmul",
        ints(2, 9, high=99, dtype=np.int8),
        ints(9, high=99, dtype=np.int8),
        preferred_element_type=np.int32,
    ),
    case("numpy.dot", X, 2),
    case("numpy.tensordot", X, CUBE, ([0, 1], [2, 1])),
    case("numpy.tensordot", CUBE, X, 1),
    case("numpy.cross", X, floats(2, 1, 3), axisa=0, axisc=1),
    case("numpy.cross", floats(4, 2), floats(3)),
    case("numpy.cross", floats(3), floats(4, 2)),
    case("numpy.trace", CUBE, 1, 2, 1),
    case("numpy.trace", X, np.array(-1, np.int32)),
    case("numpy.einsum", "ij,bjk->kbi", X, CUBE),
    case("numpy.einsum", "...ij,...jk", floats(5, 1, 3, 4), CUBE),
    case("numpy.einsum", "iji->j", floats(3, 2, 3)),
    case("numpy.einsum", "ab,ab,->a", X, floats(3, 1), floats()),
    case("numpy.einsum", "ij,bjk,kl,l,m->b", X, CUBE, X, V, V, tolerance=1e-4),
    case("numpy.einsum", "ij,j,kj", X, V, X, optimize=[(1, 2), (0, 1)]),
    case("numpy.einsum", X, [10, 2], CUBE, [Ellipsis, 2, 9]),
    case("numpy.einsum_path", "ij,jk,k", X, X.T, floats(3), via=lambda f, _, *args: f(*args)[0], skip=("jit", "grad")),
]
