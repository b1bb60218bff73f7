"""Clamped, ported from PyTorch. `load()` gives it with its weights."""

from pathlib import Path

import murni
import murni.numpy as jnp
from murni import nn, random, store
from murni.torch import aten
from murni.torch.support import BatchNorm, Shaped, expects, key_stream


class Clamped(nn.Module):
    linear: nn.Linear
    norm: BatchNorm
    drop: nn.Dropout

    def __init__(self, *, key):
        keys = key_stream(key)
        self.linear = nn.Linear(3, 2, key=next(keys))
        self.norm = BatchNorm(2)
        self.drop = nn.Dropout(0.2)

    @expects(x=Shaped(jnp.float32, "batch", 3))
    def __call__(self, x, *, state=None, key=None):
        keys = key_stream(key)
        x, state = self.norm(murni.vmap(self.linear)(x), state=state)
        clamp = aten.clamp(self.drop(x, key=next(keys)), min=-0.5, max=0.5)
        return (clamp, state)


def build(key):
    """The model in the original's mode, with random weights and blank buffers."""
    model = Clamped(key=key)
    return nn.inference_mode(model)


def load(path=None):
    """The model with its trained weights, by default those beside this file."""
    path = path or Path(__file__).with_name("weights.safetensors")
    return store.load(path, murni.eval_shape(build, random.key(0)))
