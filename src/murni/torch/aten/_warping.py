"""Sampling images at positions that are data."""

import functools
import itertools

import numpy as np

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.torch.aten._activations import hardtanh
from murni.torch.aten._operands import Ints, along, cast, chosen, require, wide
from murni.torch.aten._registry import operator
from murni.torch.aten._resampling import cubic_weights, linear_weights


def _confined(x: Array, size: int, padding: str, align_corners: bool) -> Array:
    if padding == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        phase = jnp.remainder(jnp.abs(x - low), max(2 * span, 1))
        x = jnp.where(phase < span, phase, 2 * span - phase) + low
    return x if padding == "zeros" else hardtanh(x, 0, size - 1)


def _taps(coordinate: Array, size: int, mode: str, padding: str, align_corners: bool) -> list[tuple[Array, Array]]:
    """The positions that a coordinate from -1 to 1 reads along one axis, each with its weight."""
    x = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    x = x if mode == "bicubic" else _confined(x, size, padding, align_corners)
    below = lax.stop_gradient(jnp.round(x) if mode == "nearest" else jnp.floor(x))
    if mode == "bicubic":
        places = [_confined(below + offset, size, padding, align_corners) for offset in range(-1, 3)]
        weights = cubic_weights(x - below)
    else:
        places, weights = [below, below + 1], [1] if mode == "nearest" else linear_weights(x - below)
    return [
        (cast(jnp.clip(place, 0, size - 1), dtypes.int32), jnp.where((place >= 0) & (place < size), weight, 0))
        for place, weight in zip(places, weights)
    ]


@operator(".default", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Array:
    name, (batch, _, *space) = "grid_sampler", input.shape
    mode = chosen(name, "interpolation_mode", interpolation_mode, {0: "bilinear", 1: "nearest", 2: "bicubic"})
    padding = chosen(name, "padding_mode", padding_mode, {0: "zeros", 1: "border", 2: "reflection"})
    fits = (grid.ndim, grid.shape[0], grid.shape[-1]) == (input.ndim, batch, len(space))
    require(fits, name, f"{input.type} needs a grid of {batch} by {len(space)} axes by {len(space)}, not {grid.type}.")
    taps = [_taps(wide(grid)[..., -1 - i], size, mode, padding, align_corners) for i, size in enumerate(space)]
    pixels, examples = jnp.moveaxis(wide(input), 1, -1), along(jnp.arange(batch), 0, grid.ndim - 1)
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        terms.append(
            pixels.at[examples, *places].get(mode="promise_in_bounds")
            * functools.reduce(jnp.multiply, weights)[..., None]
        )
    return cast(jnp.moveaxis(functools.reduce(jnp.add, terms), -1, 1), input.dtype)


@operator()
def affine_grid_generator(theta: Array, size: Ints, align_corners: bool) -> Array:
    lines = [np.linspace(-1, 1, n) * ((n > 1) if align_corners else (n - 1) / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return jnp.einsum("...j,nij->n...i", cast(points, theta.dtype), theta)
