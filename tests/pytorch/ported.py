"""What the tests of `murni port` give it as SPEC."""

import collections

import torch
from torch import nn

import murni.numpy as jnp
import murni.torch

HOSTILE = "a'\"\\\n]); raise SystemExit(7) #{}"
SHIFT = 0.5
RELU = nn.ReLU()  # One module in many places.
Result = collections.namedtuple("Result", "scores extras")


@torch.library.custom_op("murni_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x.abs() + SHIFT


shifted.register_fake(torch.empty_like)


@murni.torch.register("murni_tests::shifted")
def _(x):
    return jnp.abs(x) + SHIFT


class Block(nn.Module):
    def __init__(self, width, hidden, factor):
        super().__init__()
        self.norm, self.factor = nn.LayerNorm(width), factor
        self.mlp = nn.Sequential(nn.Linear(width, hidden), RELU, nn.Dropout(0.1), nn.Linear(hidden, width))

    def forward(self, hidden_states):
        update = self.mlp(self.norm(hidden_states))
        return hidden_states + self.factor * update


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.blocks = nn.ModuleList([Block(4, 8, 0.5) for _ in range(3)] + [Block(4, 6, -2.0)])
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.add_module(HOSTILE, type(HOSTILE, (nn.Module,), {"forward": lambda self, x: x.cos() * 2})())
        self.register_parameter("lambda", nn.Parameter(torch.randn(4), requires_grad=False))

    def forward(self, tokens, mask):
        x = self.embedding(tokens) * mask[..., None] + shifted(getattr(self, "lambda"))
        for block in self.blocks:
            x = block(x)
        return Result(self.head(x), {HOSTILE: getattr(self, HOSTILE)(x), "text": HOSTILE})


def factory():
    torch.manual_seed(0)
    return Net().eval(), (torch.tensor([[1, 2, 3]]),), {"mask": torch.tensor([[1.0, 1, 0]])}


class Unfaithful(nn.Module):
    def forward(self, x):
        return x if torch.compiler.is_compiling() else x + 1


def unfaithful():
    return nn.Sequential(nn.Linear(2, 2), Unfaithful()), (torch.ones(3, 2),)


def too_few():
    return Net(), ()


def not_a_pair():
    return Net()


class Clamped(torch.nn.Module):
    """port_0_1/ is this, as Murni 0.1.0 ported it."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.2)

    def forward(self, x):
        return self.drop(self.norm(self.linear(x))).clamp(-0.5, 0.5)
