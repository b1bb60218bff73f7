"""Splines in one and two dimensions, with a derivative, an integral and a gradient."""

import json

import interpax
import jax
import jax.numpy as jnp
from timing import timed

jax.config.update("jax_enable_x64", True)
x, queries = jnp.linspace(0, 6, 100), jnp.linspace(0.1, 5.9, 10_000)
f, surface = jnp.sin(x), jnp.sin(x)[:, None] * jnp.cos(x)


def curve(f, method):
    return interpax.interp1d(queries, x, f, method=method)


cubic = timed("cubic", jax.jit(lambda f: curve(f, "cubic")), f)
grad = timed("grad", jax.jit(jax.grad(lambda f: (curve(f, "cubic2") ** 2).sum())), f)
patch = interpax.Interpolator2D(x, x, surface, method="cubic")
grid = timed("surface", jax.jit(lambda u, v: patch(u, v)), queries, queries[::-1])
spline = interpax.CubicSpline(x, f)
found = {
    "cubic": jnp.abs(cubic).sum(),
    "grad": jnp.abs(grad).sum(),
    "surface": jnp.abs(grid).sum(),
    "monotonic": jnp.abs(curve(f, "monotonic")).sum(),
    "slope": spline(1.0, nu=1),
    "integral": spline.integrate(0.0, 3.0),
}
print(json.dumps({name: float(value) for name, value in found.items()}))
