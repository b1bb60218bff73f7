"""Seeded random programs: compiled equals eager, gradients equal finite differences, and `vmap` equals a loop.

MURNI_SEEDS=FIRST:LAST runs other seeds.
"""

import os

import numpy as np
import pytest
from combinations.guards import guard_pages
from programs import Program

import murni
from murni.compiler.cpu import cost_model
from murni.core import dtypes
from murni.core.array import from_numpy

# With these, the passes that are meant for large programs fire on small ones.
EAGER_THRESHOLDS = {
    **dict.fromkeys(["PARALLEL_CYCLES", "WAKING_CYCLES", "SPLIT_CYCLES", "OWN_PANEL_BYTES", "LAYOUT_ELEMENTS"], 16),
    **dict.fromkeys(["FORK_CYCLES", "FORK_CYCLES_PER_DOUBLING", "TINY_CYCLES", "SLACK_CYCLES"], 0),
    **dict.fromkeys(["TASK_CYCLES", "BLOCK_STEP_CYCLES", "BINNING_CYCLES", "REPEATED_SHARE", "LAYOUT_GAIN"], 1),
    **{
        "MOST_TASKS": 5,
        "FEW_TASKS": 2,
        "CONTIGUOUS_RUN": 3,
        "FALSE_SHARING_BYTES": 4,
        "TILE_ROWS": 2,
        "OWN_PANEL_ROWS": (2, 800),
        "SORT_TASK_KEYS": 32,
    },
}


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
        if program.overflows:  # Terms that overflow both ways sum to NaN or an infinity, by their order.
            ours = np.where((np.isnan(theirs) & np.isinf(ours)) | (np.isinf(theirs) & np.isnan(ours)), theirs, ours)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        scale = scale or float(program.cancels)  # Equal sums leave exact zeros in one order, and rounding in another.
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


@pytest.mark.parametrize("seed", seeds(24))
def test_a_distributed_loop_equals_the_whole_one(seed, monkeypatch):
    """A random program is the step of a batch of loops, which are cut into blocks however little that gains."""
    program, count = Program(seed + 2 * 10**6, smooth=True), (7, 16, 35)[seed % 3]

    def step(state, shared):
        *xs, indices = state
        floats = [y for y in program(*state) if y.dtype == dtypes.float64 and y.size]
        mixed = [murni.numpy.resize(y, x.shape) for x, y in zip(xs, floats + xs)]
        return (*(murni.numpy.sin(x + y * shared) for x, y in zip(xs, mixed)), indices), xs[0]

    def loop(limit, *state):
        if seed % 2:
            return murni.lax.scan(step, state, murni.numpy.arange(3.0, dtype="float64"), reverse=seed % 4 == 1)
        return murni.lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, step(s[1], 0.5)[0]), (0, state))

    def run(**options):
        batch = [murni.numpy.stack(xs) for xs in zip(*map(program.arguments, range(count)))]
        limits = np.random.default_rng(seed).integers(0, 4, count, np.int32)
        return murni.tree.leaves(murni.jit(murni.vmap(loop), **options)(limits, *batch))

    expected = eagerly(run)
    for name, value in (EAGER_THRESHOLDS | {"FUSION_SLACK": 1e9}).items():
        monkeypatch.setattr(cost_model, name, value)
    with guard_pages(at_start=False):
        assert_close(run(donate_argnums=(1, 2) if seed % 5 < 2 else ()), expected, program)
