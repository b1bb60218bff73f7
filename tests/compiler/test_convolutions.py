"""The quick ways to convolve: Winograd's, with its error, and a product with an overlap-add."""

import numpy as np
import pytest
import torch
from combinations.guards import guard_pages
from compiler.harness import array, assert_close, eagerly, normal

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu import cost_model


def convolve(x, kernel, padding=1):
    return lax.conv_general_dilated(x, kernel, (1, 1), [(padding, padding)] * 2)


def with_gradients(x, kernel, cotangent, padding=1):
    result, pull_back = murni.vjp(lambda x, kernel: convolve(x, kernel, padding), x, kernel)
    return result, *pull_back(cotangent)


def in_float64(x, kernel, cotangent, padding):
    x, kernel, cotangent = (torch.tensor(np.asarray(own, np.float64)) for own in (x, kernel, cotangent))
    result = torch.conv2d(x.requires_grad_(), kernel.requires_grad_(), padding=padding)
    return [own.detach().numpy() for own in (result, *torch.autograd.grad(result, (x, kernel), cotangent))]


def uses_winograd(function, *arguments):
    stages = murni.explain(function, *arguments).stages
    return stages["use Winograd"] != stages["widen long scatters"]


@pytest.mark.parametrize(
    ("examples", "height", "width", "inputs", "outputs", "padding"),
    [
        (1, 23, 30, 72, 65, 1),
        (9, 37, 42, 32, 48, 0),
        (24, 16, 15, 35, 32, 1),
        (1, 101, 99, 32, 32, 2),
        (3, 10, 10, 160, 150, 1),
    ],
)
def test_winograd_errs_by_a_few_millionths_of_the_largest_result(examples, height, width, inputs, outputs, padding):
    x, kernel = mnp.abs(normal(examples, inputs, height, width)), normal(outputs, inputs, 3, 3)
    arguments = x, kernel, normal(examples, outputs, height + 2 * padding - 2, width + 2 * padding - 2)

    def step(*arguments):
        return with_gradients(*arguments, padding)

    with guard_pages(at_start=False):
        found = murni.jit(step)(*arguments)
    for ours, exact in zip(found, in_float64(*arguments, padding), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=0, atol=5e-6 * abs(exact).max())
    assert uses_winograd(step, *arguments)


@pytest.mark.parametrize("task_tiles", [(4, 4), (1000, 1000)])
def test_what_is_not_finite_reaches_only_its_own_results(task_tiles, monkeypatch):
    monkeypatch.setattr(cost_model, "WINOGRAD_TASK_TILES", task_tiles)
    x, cotangent = (np.array(normal(2, 32, 24, 20 + task_tiles[0] % 7, seed=seed)) for seed in (0, 1))
    x[0, 3, 5, 6], x[1, 0, 17, 2], cotangent[1, 4, 9, 9] = np.inf, np.nan, np.nan
    arguments = array(x), normal(32, 32, 3, 3), array(cotangent)
    assert_close(murni.jit(with_gradients)(*arguments), eagerly(with_gradients, *arguments), 1e-5)
    assert uses_winograd(with_gradients, *arguments)


@pytest.mark.parametrize(
    ("sizes", "taps", "strides", "channels"),
    [
        ((30,), (64,), (16,), (18, 1)),
        ((9,), (50,), (7,), (5, 20)),
        ((7, 6), (7, 4), (2, 3), (24, 3)),
        ((5, 4), (11, 2), (5, 5), (6, 2)),
    ],
)
def test_a_transposed_convolution_multiplies_no_gaps(sizes, taps, strides, channels):
    x, kernel = normal(2, channels[0], *sizes), normal(*channels, *taps)

    def transposed(x, kernel):
        flipped = mnp.flip(kernel, range(2, kernel.ndim)).swapaxes(0, 1)
        return lax.conv_general_dilated(x, flipped, [1] * len(taps), [(n - 1, n - 1) for n in taps], strides)

    theirs = (torch.conv_transpose1d, torch.conv_transpose2d)[len(taps) - 1]
    assert_close(
        murni.jit(transposed)(x, kernel),
        theirs(*map(torch.tensor, map(np.asarray, (x, kernel))), stride=strides).numpy(),
        1e-5,
    )
    flops = sum(own.flops * own.runs for own in murni.explain(transposed, x, kernel).kernels)
    assert flops < 4 * x.size * kernel.size // channels[0]
