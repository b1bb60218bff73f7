"""Dropout."""

from typing import Any

from murni import numpy as jnp
from murni import random
from murni.core.array import Array, as_array
from murni.nn._layer_tools import invalid
from murni.nn._module import Module
from murni.primitives.elementwise import select


class Dropout(Module):
    """Zeroes each element with probability `p` and scales the rest to keep the mean. In inference it does nothing."""

    p: float = 0.5
    inference: bool = False

    def __post_init__(self) -> None:
        self.p = float(self.p)
        if not 0 <= self.p <= 1:
            raise invalid(self, f"p must lie between 0 and 1, not {self.p}.")

    def __call__(self, x: Any, *, key: Array | None = None, inference: bool | None = None) -> Array:
        x = as_array(x)
        if self.p == 0 or (self.inference if inference is None else inference):
            return x
        if key is None:
            raise invalid(self, "training needs a key. Pass key=..., or call nn.inference_mode(model).")
        if self.p == 1:
            return jnp.zeros_like(x)
        return select(random.bernoulli(key, 1 - self.p, x.shape), x / (1 - self.p), 0)
