"""Solve Robertson's stiff problem with an implicit method, and find an event."""

import json

import diffrax as dfx
import jax
import jax.numpy as jnp
import optimistix as optx
from timing import timed

jax.config.update("jax_enable_x64", True)


def robertson(t, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return jnp.stack([c - a, a - b - c, b])


@jax.jit
def stiff(k):
    return dfx.diffeqsolve(
        dfx.ODETerm(robertson),
        dfx.Kvaerno5(),
        0,
        100,
        2e-4,
        jnp.array([1.0, 0, 0]),
        args=k,
        stepsize_controller=dfx.PIDController(rtol=1e-8, atol=1e-8),
    ).ys[0]


@jax.jit
def landing(height):
    event = dfx.Event(lambda t, y, args, **_: y[0], optx.Newton(1e-8, 1e-8))
    term = dfx.ODETerm(lambda t, y, _: jnp.stack([y[1], -9.81]))
    return dfx.diffeqsolve(term, dfx.Tsit5(), 0, 10, 0.1, jnp.stack([height, 0.0]), event=event).ts[0]


y = timed("stiff", stiff, jnp.array([0.04, 3e7, 1e4]))
print(json.dumps({"y0": float(y[0]), "y1": float(y[1]), "landing": float(timed("event", landing, 10.0))}))
