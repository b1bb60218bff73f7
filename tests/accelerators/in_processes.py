"""A JAX program for `murni run -n 2 --jax`: collectives, a print and a failure, all across processes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import murni

data = np.random.default_rng(0).standard_normal((9, 8), np.float32)
mesh = jax.make_mesh((jax.device_count(),), ("a",), devices=jax.devices()[1::2] + jax.devices()[::2])
x, seen = jax.device_put(data, NamedSharding(mesh, PartitionSpec("a"))), []


def function(x, limit):
    murni.check(x < limit, "{} is too large", x)
    jax.debug.callback(seen.append, x.sum())
    return jnp.roll(x, 1, 0) @ x.T, jax.grad(lambda w: jnp.tanh(x @ w).sum())(jnp.ones(8))


for found, expected in zip(jax.jit(function)(x, 99.0), function(jnp.asarray(data), 99.0)):
    np.testing.assert_allclose(found, expected, atol=1e-4)
assert len(seen) == 1 + (jax.process_index() == 0)
with np.testing.assert_raises_regex(murni.CheckError, str(data.max())[:6]):
    jax.block_until_ready(jax.jit(function)(x, data.max()))
assert jax.jit(jnp.negative)(jax.process_index()) == -jax.process_index()  # A call of this process alone.
print(f"right on {jax.device_count()} devices")
