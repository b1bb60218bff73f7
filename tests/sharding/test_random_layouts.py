"""Seeded random programs under random meshes and shardings: sharded equals unsharded.

MURNI_SEEDS=FIRST:LAST runs other seeds.
"""

import numpy as np
import pytest
from compiler.test_random_programs import assert_close, eagerly, seeds
from programs import Program
from sharding.layouts import interpreted, random_mesh, scattered

import murni
from murni.core import dtypes


def gradient(program):
    def loss(*arguments):
        results = [y for y in program(*arguments) if y.dtype == dtypes.float64]
        return sum(((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in results), arguments[0].sum())

    return murni.grad(loss, (0, 1, 2))


def case(seed):
    program, rng = Program(seed, smooth=seed % 3 == 0, large=seed % 7 == 0), np.random.default_rng(seed)
    function, mesh = gradient(program) if seed % 3 == 0 else program, random_mesh(rng)
    arguments = program.arguments()
    return program, function, [scattered(x, mesh, rng) for x in arguments], eagerly(function, *arguments)


@pytest.mark.parametrize("seed", seeds(300))
def test_the_partitioned_graph_equals_the_whole(seed):
    program, function, arguments, expected = case(seed)
    assert_close(interpreted(function, *arguments), expected, program)


@pytest.mark.parametrize("seed", seeds(40))
def test_compiled_and_donated(seed):
    program, function, arguments, expected = case(seed + 10**6)
    assert_close(murni.jit(function, donate_argnums=[(), (0, 1, 2)][seed % 2])(*arguments), expected, program)


@pytest.mark.parametrize("seed", seeds(8))
def test_eager(seed):
    program, function, arguments, expected = case(seed + 2 * 10**6)
    assert_close(function(*arguments), expected, program)
