"""Programs that are one long chain as they are written, and that the compiler has to split between threads itself.

    race.py murni=.venv/bin/python jax=.venv/bin/python --set benchmarks/serial_set.py

The format is open_set.py's.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from open_set import normal


def chains():
    """4,096 damped pendulums, each driven by its own noise for 1,000 steps."""

    def one(state, noise):
        def swing(state, kick):
            angle, speed = state
            speed = 0.98 * speed - 0.05 * jnp.sin(angle) + 0.01 * kick
            return (angle + 0.05 * speed, speed), None

        return lax.scan(swing, (state[0], state[1]), noise)[0]

    rng = np.random.default_rng(30)
    return jax.vmap(one), (normal(rng, 4096, 2), normal(rng, 4096, 1000))


def rotations():
    """4,096 vectors of three components, each turned 500 times about its own axis."""

    def one(x, axis):
        def turn(_, x):
            x = x + 0.01 * jnp.cross(axis, x)
            return x / jnp.linalg.norm(x)

        return lax.fori_loop(0, 500, turn, x)

    rng = np.random.default_rng(31)
    return jax.vmap(one), (normal(rng, 4096, 3), normal(rng, 4096, 3))


def settling():
    """65,536 decays to a threshold. A few take a hundred times as many steps as the rest."""

    def one(rate):
        return lax.while_loop(lambda s: s[0] > 1e-3, lambda s: (s[0] * (1 - rate), s[1] + 1.0), (1.0, 0.0))[1]

    rates = np.where(np.random.default_rng(32).random(65536) < 1e-3, 1 / 512, 1 / 4)
    return jax.vmap(one), (jnp.asarray(rates.astype(np.float32)),)


def running_sum():
    """The running sum of 16 million numbers."""
    return jnp.cumsum, (jnp.abs(normal(np.random.default_rng(33), 16_000_000)),)


def deposits():
    """Eight million additions at random places of a table of four million."""
    rng = np.random.default_rng(34)
    places = jnp.asarray(rng.integers(0, 4_000_000, 8_000_000, np.int32))
    return (lambda places, values: jnp.zeros(4_000_000).at[places].add(values)), (places, normal(rng, 8_000_000))


def long_sort():
    """One row of a million numbers."""
    return jnp.sort, (normal(np.random.default_rng(35), 1_000_000),)


def long_argsort():
    """The order of one row of four million."""
    return jnp.argsort, (normal(np.random.default_rng(36), 4_000_000),)


WORKLOADS = [
    chains,
    rotations,
    settling,
    running_sum,
    deposits,
    long_sort,
    long_argsort,
]
