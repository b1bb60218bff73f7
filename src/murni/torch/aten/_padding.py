"""Padding. PyTorch lists (before, after) pairs from the last dimension back, and a negative amount crops."""

import murni.numpy as jnp
from murni import lax
from murni.core.array import Array
from murni.torch.aten._operands import Ints, Scalar, cast, chosen, require
from murni.torch.aten._registry import named, operator


def _pairs(x: Array, amounts: Ints) -> list[tuple[int, int]]:
    fits = len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim
    require(fits, "pad", f"{list(amounts)} must be pairs, for at most the {x.ndim} dimensions of {x.type}.")
    return [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2]))[::-1]


@operator()
def constant_pad_nd(self: Array, pad: Ints, value: Scalar = 0) -> Array:
    return lax.pad(self, cast(value, self.dtype), [(*pair, 0) for pair in _pairs(self, pad)])


def _extended(x: Array, amounts: Ints, mode: str) -> Array:
    pairs = _pairs(x, amounts)
    fits = mode != "reflect" or all(max(pair) < max(size, 1) for pair, size in zip(pairs, x.shape))
    require(fits, "pad", f"a reflection by {list(amounts)} must be shorter than the dimensions of {x.type}.")
    crops = [min(amount, 0) for amount in amounts]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "wrap":  # Only circular padding crops first.
        return jnp.pad(constant_pad_nd(x, crops), widths, mode)
    return constant_pad_nd(jnp.pad(x, widths, mode), crops)


@operator()
def pad(self: Array, pad: Ints, mode: str = "constant", value: Scalar = None) -> Array:
    modes = {"constant": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    extension = chosen("pad", "mode", mode, modes)
    return _extended(self, pad, extension) if extension else constant_pad_nd(self, pad, 0 if value is None else value)


def _register(name: str, mode: str) -> None:
    def padded(self: Array, padding: Ints) -> Array:
        return _extended(self, padding, mode)

    named(name, padded)


for _rank in (1, 2, 3):
    _register(f"reflection_pad{_rank}d", "reflect")
    _register(f"replication_pad{_rank}d", "edge")
