"""Layers of one kind are traced once, and a layer that differs never gets another's code."""

import queue

import numpy as np
import pytest
import torch
from torch import nn

import murni.numpy as jnp
import murni.torch

TRACED = queue.SimpleQueue()  # A conversion would put a list back as it was.


@torch.library.custom_op("murni_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


counted.register_fake(lambda x: TRACED.put(1) or torch.empty_like(x))
murni.torch.register("murni_tests::counted", lambda x: jnp.cos(x))


class Layer(nn.Module):
    def __init__(self, index, code):
        super().__init__()
        self.linear, self.index, self.code = nn.Linear(3, 3), index, code
        self.gain = nn.Parameter(torch.randn(3))

    def forward(self, x, keep):
        return self.code(self, self.linear(x), keep)


class Stack(nn.Module):
    def __init__(self, code, count=4):
        super().__init__()
        self.layers = nn.ModuleList(Layer(index, code) for index in range(count))

    def forward(self, x):
        kept = []
        for layer in self.layers:
            x = layer(x, kept.append)
            x += 1
        return x, kept


def agrees(module, *lengths):
    model = murni.torch.convert(module.eval(), (torch.randn(5, 3),))
    for length in lengths or (4,):
        x = torch.randn(length, 3)
        found, expected = (murni.tree.leaves(f(x)) for f in (model, module))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-4)
    return model


def test_more_layers_trace_no_more_operators():
    counts = []
    for count in (3, 3, 9):  # The operator's own first call makes more.
        before = TRACED.qsize()
        agrees(Stack(lambda self, x, _: counted(x.detach()) * self.gain, count))
        counts.append(TRACED.qsize() - before)
    assert counts[1] == counts[2] > 0


def keeps_a_view(self, x, keep):
    y = x.contiguous()
    keep(y.t())  # The caller's later write to the result shows through it.
    return y


def without_gradient(self, x, _):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


CODES = {
    "a scale by index": lambda self, x, _: x / (1 + self.index // 2),
    "a sign of zero": lambda self, x, _: x + (1 / (x.abs() * (0.0 if self.index % 2 else -0.0))).clamp(-1, 1),
    "operands in another order": lambda self, x, _: x - self.gain if self.index == 2 else self.gain - x,
    "a window": lambda self, x, _: x @ torch.ones(3, 3).tril(self.index % 2),
    "a size that equals a constant": lambda self, x, _: x / (5 if self.index == 2 else x.shape[0]),
    "a path only under export": lambda self, x, _: (
        x * 2 if self.index == 3 and torch.compiler.is_exporting() else x + x
    ),
    "a view that is kept": keeps_a_view,
    "a selection": lambda self, x, _: x + x[x > 0].sum(),
    "a region without gradients": without_gradient,
}


@pytest.mark.parametrize("name", CODES)
def test_layers_keep_their_own_code(name):
    torch.manual_seed(0)
    agrees(Stack(CODES[name]), 4, 7)


def test_a_hook_and_a_plain_tensor_belong_to_their_layer():
    module = Stack(lambda self, x, _: x * self.table, 5)
    for layer in module.layers:
        layer.table = torch.randn(3)
    agrees(module)
    module = Stack(lambda self, x, _: x.sin(), 5)
    module.layers[1].register_forward_hook(lambda layer, args, y: 3 * y)
    module.layers[3].linear.register_forward_pre_hook(lambda layer, args: -args[0])
    assert murni.torch.verify(module, agrees(module), torch.randn(2, 3))


def test_a_condition_that_only_one_layer_has_is_kept():
    model = agrees(Stack(lambda self, x, _: -x if x.shape[0] > 20 - 4 * self.index else x.tanh()), 8)
    with pytest.raises(ValueError, match="<= 8"):
        model(torch.randn(9, 3))
