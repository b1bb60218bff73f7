"""Five small models of whole batches, with sizes that meshes and vectors do not divide."""

import functools

import numpy as np

import murni
import murni.numpy as jnp
from murni import lax, nn, random

BATCH, CLASSES, TOKENS = 12, 5, 11


class Dense(nn.Module):
    mlp: nn.MLP

    def __init__(self, key):
        self.mlp = nn.MLP(13, CLASSES, 22, depth=2, activation=nn.gelu, key=key)

    def __call__(self, x):
        return murni.vmap(self.mlp)(x)


class Convolutional(nn.Module):
    features: nn.Sequential
    head: nn.Linear

    def __init__(self, key):
        first, second, last = random.split(key, 3)
        layers = [nn.Conv2d(3, 10, 3, padding=1, key=first), nn.GroupNorm(2, 10), nn.silu]
        self.features = nn.Sequential([*layers, nn.Conv2d(10, 6, 3, stride=2, key=second), nn.AvgPool2d(2)])
        self.head = nn.Linear(12, CLASSES, key=last)

    def __call__(self, x):
        return murni.vmap(lambda image: self.head(self.features(image).ravel()))(x)


class Recurrent(nn.Module):
    cell: nn.LSTMCell
    head: nn.Linear

    def __init__(self, key):
        first, last = random.split(key)
        self.cell, self.head = nn.LSTMCell(7, 10, key=first), nn.Linear(10, CLASSES, key=last)

    def __call__(self, x):
        def one(sequence):
            start = (jnp.zeros(10, x.dtype),) * 2
            return self.head(lax.scan(lambda state, row: (self.cell(row, state), None), start, sequence)[0][0])

        return murni.vmap(one)(x)


class Transformer(nn.Module, ties={"head.weight": "embedding.weight"}):
    embedding: nn.Embedding
    norm: nn.LayerNorm
    attention: nn.MultiheadAttention
    mlp: nn.MLP
    head: nn.Linear

    def __init__(self, key):
        keys = random.split(key, 4)
        self.embedding, self.norm = nn.Embedding(TOKENS, 24, key=keys[0]), nn.LayerNorm(24)
        self.attention = nn.MultiheadAttention(3, 24, causal=True, rotary=True, key=keys[1])
        self.mlp = nn.MLP(24, 24, 30, depth=1, activation=nn.silu, key=keys[2])
        self.head = nn.Linear(24, TOKENS, key=keys[3])

    def __call__(self, x):
        def one(tokens):
            h = self.embedding(tokens)
            h = h + self.attention(murni.vmap(self.norm)(h))
            return self.head((h + murni.vmap(self.mlp)(h)).mean(axis=0)) / 4

        return murni.vmap(one)(x)


def torch_module():
    """In float64, with weights that bfloat16 holds exactly."""
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Conv1d(4, 22, 3, padding=1), torch.nn.GELU(), torch.nn.LayerNorm([22, 6]), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(132, CLASSES)).bfloat16().double().eval()


def converted(_key):
    import torch

    return murni.torch.convert(torch_module().float(), (torch.zeros(BATCH, 4, 6),))


# How each is made, and the shape of one example.
MODELS = {
    "mlp": (Dense, (13,)),
    "convolutional": (Convolutional, (3, 7, 5)),
    "recurrent": (Recurrent, (5, 7)),
    "transformer": (Transformer, (7,)),
    "converted": (converted, (4, 6)),
}


def cast(tree, dtype):
    return murni.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@functools.cache
def problem(name):
    """A model, a direction among its weights, inputs and labels. Every precision holds these numbers exactly."""
    (make, shape), rng = MODELS[name], np.random.default_rng(0)
    model = make(random.key(0))
    direction = murni.tree.map(lambda w: jnp.asarray(rng.standard_normal(w.shape) / 8), model)
    x = rng.integers(0, TOKENS, (BATCH, *shape)) if make is Transformer else rng.standard_normal((BATCH, *shape))
    return cast((model, direction, jnp.asarray(x), jnp.asarray(rng.integers(0, CLASSES, BATCH))), jnp.bfloat16)
