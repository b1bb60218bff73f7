"""Random programs with named sizes and masks agree with eager mode, with NaN in all padding and guard pages on."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from combinations.guards import guard_pages
from combinations.trials import without_noise
from compiler.test_random_programs import EAGER_THRESHOLDS, assert_close, eagerly, seeds
from sizes.sized_programs import SizedProgram

import murni
from murni.compiler.cpu import cost_model
from murni.core import dtypes
from murni.transforms.jit import padded_calls


def spoilt(buffer, shape):
    """As guarded memory does, it sets every bit of the padding."""
    result, common = np.empty(shape, buffer.dtype), tuple(map(slice, map(min, shape, buffer.shape)))
    result.reshape(-1).view(np.uint8)[...] = 1 if buffer.dtype == bool else 0xFF
    result[common] = buffer[common]
    return result


def gradient(program):
    def loss(point, *rest):
        results = [y for y in program(*point, *rest) if y.dtype == dtypes.float64]
        return sum((murni.numpy.sin(y).sum() for y in results), point[0].sum())

    return lambda *arguments: murni.grad(loss)(list(arguments[:3]), *arguments[3:])


def check(seed):
    program = SizedProgram(seed, smooth=seed % 4 == 0, large=seed % 5 == 0, masks=seed % 3 == 0)
    function = gradient(program) if program.smooth else program
    compiled = murni.jit(function, shapes=program.shapes if seed % 9 else None)
    with contextlib.ExitStack() as stack:
        if seed % 2:
            stack.enter_context(mock.patch.multiple(cost_model, **EAGER_THRESHOLDS))
        if seed % 7 < 4:  # The others are read where they lie.
            stack.enter_context(mock.patch.multiple(padded_calls, is_plain=lambda _: False, _resized=spoilt))
        for number in range(3 if seed % 9 else 1):
            expected = eagerly(function, *program.arguments(number))
            with guard_pages(at_start=False):
                found = compiled(*program.arguments(number))
            if program.smooth:
                found, expected = map(without_noise, (found, expected))
            assert_close(found, expected, program)


@pytest.mark.parametrize("seed", seeds(70))
def test_compiled_equals_eager(seed):
    check(seed)
