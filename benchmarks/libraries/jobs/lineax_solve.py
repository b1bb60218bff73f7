"""Direct, least-squares and matrix-free solves, with a gradient."""

import json

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from timing import timed

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
a, tall, b = (
    rng.normal(size=(100, 100)) + 20 * np.eye(100),
    rng.normal(size=(100, 20)),
    jnp.asarray(rng.normal(size=100)),
)


def direct(a, solver=lx.AutoLinearSolver(well_posed=True)):
    return (lx.linear_solve(lx.MatrixLinearOperator(a), b, solver).value ** 2).sum()


def matrix_free(shift):
    laplace = lambda v: (2 + shift) * v - jnp.roll(v, 1) - jnp.roll(v, -1)
    operator = lx.FunctionLinearOperator(laplace, jax.eval_shape(lambda: b), lx.positive_semidefinite_tag)
    return (lx.linear_solve(operator, b, lx.CG(1e-9, 1e-9)).value ** 2).sum()


lu, grad = timed("lu", jax.jit(jax.value_and_grad(direct)), a)
qr = timed("qr", jax.jit(lambda a: direct(a, lx.QR())), tall)
gmres = timed("gmres", jax.jit(lambda a: direct(a, lx.GMRES(1e-9, 1e-9))), a)
cg = timed("cg", jax.jit(jax.grad(matrix_free)), 0.5)
found = {"lu": lu, "grad": jnp.abs(grad).sum(), "qr": qr, "gmres": gmres, "cg": cg}
print(json.dumps({name: float(value) for name, value in found.items()}))
