"""Low-rank adaptation (Hu and others, 2021)."""

from typing import Any, TypeVar

from murni import numpy as jnp
from murni import random
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.source import at, user_source
from murni.nn import _paths as paths
from murni.nn._editing import freeze, unfreeze
from murni.nn._layer_tools import uniform
from murni.nn._matrices import Weight, find_weights, replaced
from murni.nn._module import ComputedWeight, Module, walk
from murni.numpy._low_rank import LowRankSum
from murni.transforms.shapes import eval_shape

T = TypeVar("T")


class LowRank(ComputedWeight):
    """The weight `base + scale * up @ down`, as `lora` makes it. `@` multiplies by it without forming it."""

    base: Any
    up: Array
    down: Array
    scale: float

    def compute(self) -> Any:
        base, up = as_array(self.base), self.up * self.scale
        if base.ndim == 2:
            return LowRankSum(base, up, self.down)
        return (base + (up @ self.down).reshape(base.shape)).astype(base.dtype)


def _adapted(weight: Weight, rank: int, scale: float, key: Array) -> LowRank:
    *batch, rows, columns = *weight.stack, *weight.matrices
    dtype = dtypes.computed_in(eval_shape(as_array, weight.value).dtype)  # Half types would lose small updates.
    down = uniform(key, (*batch, rank, columns), columns, dtype)
    return LowRank(weight.value, jnp.zeros((*batch, rows, rank), dtype), down, scale)


def lora(model: T, *patterns: str, rank: int = 8, alpha: float | None = None, key: Array) -> T:
    """A copy of `model` with an adapter on each matrix at or below these paths, or on all. Only adapters are trained.

    An adapter adds `alpha / rank * up @ down`, which starts at zero; `alpha` is `rank` by default. `merge` folds it in.
    """
    if not isinstance(model, Module):
        raise TypeError(f"nn.lora needs a Module, whose weights it can freeze, not a {type(model).__name__}.")
    if type(rank) is not int or rank < 1:
        raise ValueError(f"nn.lora: rank must be a positive integer, not {rank!r}.{at(user_source())}")
    found = find_weights(model, patterns, lambda own: type(own.value) is not LowRank, "matrix without an adapter")
    scale, keys = 1.0 if alpha is None else float(alpha) / rank, random.split(key, len(found))
    model = replaced(model, {own.path: _adapted(own, rank, scale, key) for own, key in zip(found, keys)})
    adapters = [path for path, part in walk(model) if type(part) is LowRank]
    return unfreeze(freeze(model), *(paths.join(path, name) for path in adapters for name in ("up", "down")))
