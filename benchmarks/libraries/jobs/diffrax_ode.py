"""Solve Lotka-Volterra adaptively, differentiate it with two adjoints, and vmap it."""

import json

import diffrax as dfx
import jax
import jax.numpy as jnp
from timing import timed

jax.config.update("jax_enable_x64", True)
ts, theta, y0 = jnp.linspace(0, 10, 50), jnp.array([1.5, 1.0, 3.0, 1.0]), jnp.array([1.0, 1.0])


def field(t, y, p):
    return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], -p[2] * y[1] + p[3] * y[0] * y[1]])


def solve(p, y0, adjoint=dfx.RecursiveCheckpointAdjoint()):
    return dfx.diffeqsolve(
        dfx.ODETerm(field),
        dfx.Tsit5(),
        0,
        10,
        0.1,
        y0,
        args=p,
        saveat=dfx.SaveAt(ts=ts),
        stepsize_controller=dfx.PIDController(rtol=1e-7, atol=1e-7),
        adjoint=adjoint,
    ).ys


ys = timed("solve", jax.jit(solve), theta, y0)
grad = timed("grad", jax.jit(jax.grad(lambda p: (solve(p, y0) ** 2).mean())), theta)
back = timed("backsolve", jax.jit(jax.grad(lambda p: (solve(p, y0, dfx.BacksolveAdjoint()) ** 2).mean())), theta)
many = timed("vmap", jax.jit(jax.vmap(solve, (None, 0))), theta, y0 * jnp.linspace(0.5, 2, 256)[:, None])
print(json.dumps({"y": float(ys[-1, 0]), "grad": float(grad[0]), "back": float(back[2]), "many": float(many.mean())}))
