"""Distrax distributions, a spline flow, and a bijector derived from a function."""

import json

import distrax
import jax
import jax.numpy as jnp
from timing import timed

key = jax.random.PRNGKey(0)
x = jax.random.normal(key, (256,)) * 0.5 + 1


def loss(p):
    flow = distrax.Transformed(distrax.Normal(0.0, 1.0), distrax.RationalQuadraticSpline(p, -4.0, 4.0))
    return -flow.log_prob(x).mean()


value, grad = timed("flow", jax.jit(jax.value_and_grad(loss)), jnp.linspace(-1, 1, 25))
a, b = (
    distrax.MultivariateNormalDiag(jnp.zeros(3), jnp.ones(3)),
    distrax.MultivariateNormalDiag(jnp.ones(3), jnp.full(3, 2.0)),
)
draws = distrax.Categorical(logits=jnp.arange(4.0)).sample(seed=key, sample_shape=100)
squashed = distrax.Transformed(distrax.Normal(0.0, 1.0), distrax.Lambda(lambda x: jnp.tanh(2 * x))).log_prob(0.3)
found = {
    "loss": value,
    "grad": jnp.abs(grad).sum(),
    "kl": a.kl_divergence(b),
    "draws": draws.mean(),
    "lambda": squashed,
}
print(json.dumps({name: float(value) for name, value in found.items()}))
