"""Run-time shape checks, eagerly and under transformations."""

import json

import jax
import jax.numpy as jnp
from beartype import beartype
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, TypeCheckError, jaxtyped


@jaxtyped(typechecker=beartype)
def f(p: PyTree[Float[Array, "n m"]], x: Float[Array, " m"], key: PRNGKeyArray) -> Float[Array, ""]:
    return ((p["w"] @ x + jax.random.normal(key, (len(p["w"]),))) ** 2).sum()


p, key, caught = {"w": jnp.arange(6.0).reshape(2, 3)}, jax.random.key(0), 0
grads = jax.jit(jax.vmap(jax.grad(f), (None, 0, 0)))(p, jnp.eye(3), jax.random.split(key, 3))
for g in (f, jax.jit(f)):
    for bad in (jnp.ones(4), jnp.ones(3, int)):
        try:
            g(p, bad, key)
        except TypeCheckError:
            caught += 1
print(json.dumps({"value": float(f(p, jnp.ones(3), key)), "grad": float(grads["w"].sum()), "caught": float(caught)}))
