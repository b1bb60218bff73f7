"""One random program under guard pages. Its seed chooses its size, derivative, donation, sharding and thresholds."""

import contextlib
import random
from unittest import mock

import numpy as np
from combinations.guards import guard_pages
from compiler.test_random_programs import EAGER_THRESHOLDS, assert_close, eagerly
from programs import Program
from sharding.layouts import random_mesh, scattered
from sharding.test_random_layouts import gradient

import murni
from murni.compiler.cpu import cost_model


class Ragged(Program):
    """Rich in concatenations and padding, with sizes of any remainder, so that last tiles differ from the others."""

    def size(self):
        return round(2 ** self.random.uniform(0, 11 if self.large else 5.5))

    def steps(self, depth):
        return super().steps(depth) + [self.join, self.cut] * 4 + [self.reduce, self.product] * 2


def trial(seed):
    """The program, the function of it to compile, the arguments to donate, and a mesh or None."""
    chance = random.Random(f"trial {seed}").random
    program = (Ragged if chance() < 0.5 else Program)(seed, smooth=chance() < 0.25, large=chance() < 0.35)
    donated = (0, 1, 2) if chance() < 0.4 else ()
    mesh = random_mesh(np.random.default_rng(seed)) if chance() < 0.15 else None
    return program, gradient(program) if program.smooth else program, donated, mesh


def without_noise(gradients):
    """A gradient that is exactly zero comes out as rounding errors, which no two orders of a sum share."""
    return [np.zeros_like(g) if np.abs(g).max(initial=0) < 1e-15 else g for g in map(np.asarray, gradients)]


def check(seed):
    program, function, donated, mesh = trial(seed)
    expected, arguments = eagerly(function, *program.arguments()), program.arguments()
    if mesh:
        arguments = [scattered(x, mesh, np.random.default_rng([seed, n])) for n, x in enumerate(arguments)]
    thresholds = mock.patch.multiple(cost_model, **EAGER_THRESHOLDS) if seed % 2 else contextlib.nullcontext()
    with thresholds, guard_pages(at_start=seed % 3 == 0) as guards:
        found = murni.jit(function, donate_argnums=donated)(*arguments)
    assert guards.runs
    if program.smooth:
        found, expected = map(without_noise, (found, expected))
    assert_close(found, expected, program)
