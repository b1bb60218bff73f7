"""Chex dataclasses, static assertions, trace counts and fakes."""

import json

import chex
import jax
import jax.numpy as jnp


@chex.dataclass(frozen=True)
class Particle:
    x: chex.Array
    v: chex.Array


@jax.jit
@chex.assert_max_traces(n=1)
def step(p):
    chex.assert_shape(p.x, (None, 3))
    chex.assert_equal_shape([p.x, p.v])
    chex.assert_type(p.x, float)
    return p.replace(x=p.x + 0.1 * p.v, v=p.v - 0.1 * jnp.sin(p.x))


p = Particle(x=jax.random.normal(jax.random.key(0), (8, 3)), v=jnp.ones((8, 3)))
q = step(step(p))
chex.assert_tree_all_finite(q)
chex.assert_trees_all_equal_shapes_and_dtypes(p, q)
chex.assert_trees_all_close(q, step(step(p)))
with chex.fake_jit():
    assert jax.jit(lambda x: 1 if x > 0 else 0)(jnp.ones(())) == 1
print(json.dumps({"x": float(jnp.abs(q.x).sum()), "v": float(jnp.abs(q.v).sum())}))
