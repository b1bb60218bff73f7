"""Implicit differentiation, iterative solvers, integration and minimisation."""

from table import complexes, floats
from table.linalg import case, heavy, positive


def linear_system(function, library, a, b):
    def solve(matvec, y):
        return library.numpy.linalg.solve(library.jacfwd(matvec)(y), y), y.size

    return function(lambda x: a @ x, b, solve, solve, has_aux=True)


def cube_root(function, library, target):
    def newton(f, x):
        return library.lax.fori_loop(0, 20, lambda _, x: x - f(x) / (3 * x * x), x)

    ones = library.numpy.ones(target.shape)
    return function(lambda x: x**3 - target, ones, newton, lambda g, y: y / g(ones))


def on_a_tree(function, library, a, u, v):
    return function(lambda x: {"u": a @ x["u"], "v": 2 * x["v"]}, {"u": u, "v": v}, M=lambda x: x, tol=1e-6)


def bowl(function, library, x):
    def height(x):
        return library.numpy.sum((x[1:] - x[:-1]) ** 2 + library.numpy.sin(x[1:] - 1) ** 2)

    result = function(height, x, method="BFGS")
    return result.x, result.fun


CASES = [
    case("lax.custom_linear_solve", heavy(3, 3), floats(3), via=linear_system),
    case("lax.custom_root", floats(3, low=0.5), via=cube_root),
    case("scipy.sparse.linalg.cg", positive(4, 4), floats(4), floats(2), via=on_a_tree),
    case("scipy.sparse.linalg.cg", positive(3, 3, make=complexes), complexes(3), tol=1e-6),
    case("scipy.sparse.linalg.bicgstab", heavy(4, 4), floats(4), floats(4, seed=1), tol=1e-6),
    case("scipy.sparse.linalg.gmres", heavy(4, 4, make=complexes), complexes(4), restart=3, tol=1e-6),
    case("scipy.integrate.trapezoid", floats(2, 5), floats(5)),
    case("scipy.optimize.minimize", floats(3, low=0, high=1), via=bowl, skip="grad"),
]
