"""Seeded random programs: compiled equals eager, gradients equal finite differences, and `vmap` equals a loop.

MURNI_SEEDS=FIRST:LAST runs other seeds.
"""

import os

import numpy as np
import pytest
from programs import Program

import murni
from murni.core import dtypes
from murni.core.array import from_numpy


def seeds(count):
    chosen = os.environ.get("MURNI_SEEDS")
    return range(*map(int, chosen.split(":"))) if chosen else range(count)


def eagerly(function, *arguments):
    with murni.disable_jit():
        return function(*arguments)


def assert_close(found, expected, program):
    """Within the rounding of the narrowest type in use, relative to the largest element."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not dtypes.is_inexact(theirs.dtype):
            np.testing.assert_array_equal(ours, theirs)
            continue
        tolerance = 0.05 if program.rounds_halves else 1e-9 if program.smooth else 1e-3
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        if program.overflows:  # Terms that overflow both ways sum to NaN, but to an infinity by multiply-adds.
            ours = np.where(np.isnan(theirs) & np.isinf(ours), theirs, ours)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("seed", seeds(300))
def test_compiled_equals_eager(seed):
    program = Program(seed)
    arguments = program.arguments()
    assert_close(murni.jit(program)(*arguments), eagerly(program, *arguments), program)


@pytest.mark.parametrize("seed", seeds(80))
def test_tiled_and_donated_equals_eager(seed):
    program = Program(seed, large=True)
    compiled = murni.jit(program, donate_argnums=[(), (0, 1, 2)][seed % 2])
    assert_close(compiled(*program.arguments()), eagerly(program, *program.arguments()), program)


@pytest.mark.parametrize("seed", seeds(100))
def test_gradient_equals_finite_differences(seed):
    program = Program(seed, smooth=True, large=seed % 10 == 0)
    *point, indices = program.arguments()
    direction = program.arguments(1)[:3]

    def loss(point):
        results = [y for y in program(*point, indices) if y.dtype == dtypes.float64]
        weights = [from_numpy(np.cos(np.arange(y.size)).reshape(y.shape), y.dtype) for y in results]
        return sum(((y * w).sum() for y, w in zip(results, weights)), point[0].sum())

    def moved(step):
        return float(eagerly(loss, [x + step * dx for x, dx in zip(point, direction)]))

    gradient = murni.jit(murni.grad(loss))(point)
    assert_close(gradient, eagerly(murni.grad(loss), point), program)
    slope = sum(float((g * dx).sum()) for g, dx in zip(gradient, direction))
    assert float(murni.jvp(loss, [point], [direction])[1]) == pytest.approx(slope, rel=1e-7, abs=1e-7)
    # One of several steps must agree: a long one may cross a kink, and a short one may drown in rounding.
    differences = [(moved(step) - moved(-step)) / (2 * step) for step in (1e-5, 1e-7, 1e-9)]
    assert min(abs(difference - slope) for difference in differences) <= 1e-4 * (1 + abs(slope))


@pytest.mark.parametrize("seed", seeds(100))
def test_vmap_equals_a_loop(seed):
    program = Program(seed + 10**6)
    axes = [0 if position == seed % 4 else [None, 0, -1][(seed >> position) % 3] for position in range(4)]
    examples = [[program.arguments(0 if axis is None else n)[i] for i, axis in enumerate(axes)] for n in range(3)]
    batch = [xs[0] if axis is None else murni.numpy.stack(xs, axis) for xs, axis in zip(zip(*examples), axes)]
    looped = [np.stack(column) for column in zip(*(eagerly(program, *example) for example in examples))]
    mapped = murni.vmap(program, axes)
    assert_close(mapped(*batch), looped, program)
    assert_close(murni.jit(mapped)(*batch), looped, program)
