"""Entropic transport between two point clouds, its gradient, and the Sinkhorn divergence."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from ott.geometry import pointcloud
from ott.solvers import linear
from ott.tools import sinkhorn_divergence
from timing import timed

rng = np.random.default_rng(0)
x, y = jnp.asarray(rng.normal(size=(200, 3))), jnp.asarray(rng.normal(size=(150, 3)) + 1)


def solve(x):
    return linear.solve(pointcloud.PointCloud(x, y, epsilon=0.2))


def divergence(x):
    return sinkhorn_divergence.sinkhorn_divergence(pointcloud.PointCloud, x, y, epsilon=0.2)[0]


plan = timed("solve", jax.jit(solve), x)
grad = timed("grad", jax.jit(jax.grad(lambda x: solve(x).reg_ot_cost)), x)
found = {
    "cost": plan.reg_ot_cost,
    "converged": plan.converged,
    "largest": plan.matrix.max() * 200,
    "grad": jnp.abs(grad).sum(),
    "divergence": timed("divergence", jax.jit(divergence), x),
}
print(json.dumps({name: float(value) for name, value in found.items()}))
