"""Minimise a function with two evolution strategies, by ask and tell."""

import json

import jax
import jax.numpy as jnp
from evosax.algorithms import CMA_ES, Open_ES
from timing import timed

jax.config.update("jax_enable_x64", True)  # Ranks of nearly equal candidates would otherwise depend on rounding.
start = jnp.zeros(8)


def loss(x):
    return ((x - 1) ** 2 * jnp.arange(1, 9)).sum()


def search(es, key):
    params = es.default_params

    def generation(state, key):
        ask, tell = jax.random.split(key)
        population, state = es.ask(ask, state, params)
        return es.tell(tell, population, jax.vmap(loss)(population), state, params)

    return jax.lax.scan(generation, es.init(key, start, params), jax.random.split(key, 30))[0]


found = {}
for name, strategy in {"cma": CMA_ES, "open": Open_ES}.items():
    es = strategy(population_size=32, solution=start)
    state = timed(name, jax.jit(lambda key, es=es: search(es, key)), jax.random.key(0))
    found |= {f"{name}_best": state.best_fitness, f"{name}_mean": state.mean.sum()}
print(json.dumps({name: float(value) for name, value in found.items()}))
