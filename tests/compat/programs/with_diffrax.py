"""Short jobs in diffrax, whose results must not depend on what `jax` is."""

import diffrax
import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)


def _solve(solver, rate):
    term = diffrax.ODETerm(lambda t, y, rate: jnp.stack([y[1], -rate * jnp.sin(y[0])]))
    controller = diffrax.PIDController(rtol=1e-7, atol=1e-7)
    return diffrax.diffeqsolve(term, solver, 0, 2, 0.1, jnp.ones(2), rate, stepsize_controller=controller).ys[0]


def the_gradient_of_an_adaptive_solution():
    return jax.value_and_grad(lambda rate: _solve(diffrax.Tsit5(), rate)[0])(2.0)


def an_implicit_solver():
    return _solve(diffrax.Kvaerno3(), jnp.asarray(2.0))
