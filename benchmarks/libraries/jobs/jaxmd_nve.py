"""Lennard-Jones dynamics with a neighbour list."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax_md import energy, quantity, simulate, space
from timing import timed

jax.config.update("jax_enable_x64", True)
box = 9.6
r = (
    jnp.asarray(np.indices((8, 8, 8)).reshape(3, -1).T * 1.2 + 0.03 * np.random.default_rng(0).normal(size=(512, 3)))
    % box
)
displacement, shift = space.periodic(box)
neighbours, potential = energy.lennard_jones_neighbor_list(displacement, box, capacity_multiplier=1.6)
init, advance = simulate.nve(potential, shift, 2e-3)
near = neighbours.allocate(r)
state = init(jax.random.PRNGKey(0), r, kT=0.5, neighbor=near)


@jax.jit
def run(state, near):
    def step(_, carry):
        state = advance(carry[0], neighbor=carry[1])
        return state, carry[1].update(state.position)

    return jax.lax.fori_loop(0, 100, step, (state, near))


state, near = timed("run", run, state, near, repeat=2)
assert not near.did_buffer_overflow
kinetic = quantity.kinetic_energy(momentum=state.momentum, mass=state.mass)
print(json.dumps({"potential": float(potential(state.position, neighbor=near)), "kinetic": float(kinetic)}))
