"""Weights as integers of 8 or 4 bits, with a scale for each group of neighbours in a row.

Sixteen rows are stored interleaved, as [panel, group, word, row], so a vector of codes holds one column of a panel. A
word is one code of 8 bits, or eight of 4 with the first lowest. Codes and scales keep the matrix's rank, with a panel
to a row, so that a partition spec means for them what it meant for the matrix.
"""

import functools
from typing import Any, TypeVar

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.source import at, user_source
from murni.nn._containers import ARRAYS
from murni.nn._lora import LowRank
from murni.nn._matrices import Weight, find_weights, replaced
from murni.nn._module import ComputedWeight, buffer, parts, with_parts
from murni.primitives.effects import fail_where
from murni.transforms.jit.jitted import jit

T = TypeVar("T")
_PANEL, _WORD = 16, 8
_PEAK_CODES = (7, 7.25, 7.5, 7.75, 8, 8.25, 8.5, 8.75, 9)  # Tried for a group's largest element, at 4 bits.


class Quantized(ComputedWeight):
    """A weight as `quantize` stores it. It is not trained."""

    codes: Array = buffer()
    scales: Array = buffer()
    bits: int
    group_size: int
    axis: int
    matrix: tuple[int, int]  # Rows and columns, without padding.
    shape: tuple[int, ...]  # The axes of the weight that the matrix stands for.
    dtype: str

    def compute(self) -> Array:
        *batch, panels, _ = self.scales.shape
        scales = self.scales.reshape(*batch, panels, -1, 1, _PANEL, 1)
        codes = self.codes.reshape(*scales.shape[:-3], -1, _PANEL)
        codes = lax.bitcast_convert_type(codes, jnp.int4) if self.bits == 4 else codes[..., None]
        values = jnp.moveaxis(codes.astype(jnp.float32) * scales.astype(jnp.float32), -2, -4)
        values = values.reshape(*batch, panels * _PANEL, -1)[..., : self.matrix[0], : self.matrix[1]]
        return jnp.swapaxes(values, self.axis, -1).reshape(*batch, *self.shape).astype(self.dtype)


def _codes(groups: Array, scales: Array, bits: int, largest: float) -> Array:
    """The nearest codes, but none that would decode to more than `largest`."""
    top = 2 ** (bits - 1)
    codes = jnp.clip(jnp.round(groups / jnp.where(scales == 0, 1, scales)), -top, top - 1)
    return jnp.where(abs(codes * scales) > largest, codes - jnp.sign(codes), codes)


def _fitted_scales(groups: Array) -> Array:
    """The largest element takes the side of -8. Each trial's scale is fitted to its codes, and the least error wins.

    Errors are weighted by their element's square. A plain fit clips the large elements, which a model needs most.
    """
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    peak = jnp.where(high > -low, high, low)
    unit = (groups / jnp.where(peak == 0, 1, peak))[:, None]
    codes = jnp.clip(jnp.round(unit * -jnp.array(_PEAK_CODES, jnp.float32)[:, None]), -8, 7)
    weighted = unit * unit * codes
    overlap, norm = (weighted * unit).sum(-1), jnp.maximum((weighted * codes).sum(-1), 1)
    gain, fitted = overlap * overlap / norm, overlap / norm
    return jnp.where(gain == gain.max(1, keepdims=True), fitted, -jnp.inf).max(1, keepdims=True) * peak


@functools.partial(jit, static_argnums=1, shapes="n, _")
def _encode_groups(groups: Array, bits: int) -> tuple[Array, Array]:
    """A group that is not finite gets NaN as its scale."""
    largest = min(float(jnp.finfo(dtype).max) for dtype in (groups.dtype, jnp.float32))
    groups = groups.astype(jnp.float32)
    # At 8 bits the margin makes up for the scale's own rounding, so nothing is clipped.
    scales = _fitted_scales(groups) if bits == 4 else abs(groups).max(-1, keepdims=True) * ((1 + 2**-8) / 127)
    scales = jnp.where(jnp.isfinite(groups).all(-1, keepdims=True), scales, jnp.nan).astype(jnp.bfloat16)
    codes = _codes(groups, scales.astype(jnp.float32), bits, largest).astype(jnp.int8)
    if bits == 4:
        codes = lax.bitcast_convert_type(codes.astype(jnp.int4).reshape(codes.shape[0], -1, _WORD), jnp.uint32)
    return codes, scales


def _encode(matrices: Array, bits: int, group_size: int) -> list[Array]:
    *batch, rows, columns = matrices.shape
    padded = jnp.pad(matrices, [*[(0, 0)] * len(batch), (0, -rows % _PANEL), (0, -columns % group_size)])
    results, panels = _encode_groups(padded.reshape(-1, group_size), bits), padded.shape[-2] // _PANEL
    return [x.reshape(*batch, panels, _PANEL, -1).mT.reshape(*batch, panels, -1) for x in results]


def _base(value: Any) -> Any:
    return parts(value)["base"] if type(value) is LowRank else value


def _quantized(weight: Weight, bits: int, group_size: int, axis: int) -> Any:
    array, folded = _base(weight.value), len(weight.matrices) - 2
    matrices = jnp.swapaxes(jnp.reshape(array, (*weight.stack, *weight.matrices)), axis, -1)
    codes, scales = _encode(matrices, bits, group_size)
    message = f"nn.quantize: {weight.path!r} holds a NaN or an infinity. Mend it, or leave it out of the patterns."
    fail_where(jnp.isnan(scales).any(), ValueError, message)
    shape, dtype = weight.shape[folded:], dtypes.name(matrices.dtype)
    result = Quantized(codes, scales, bits, group_size, axis, matrices.shape[-2:], shape, dtype)
    return result if array is weight.value else with_parts(weight.value, {"base": result})


def quantize(model: T, *patterns: str, bits: int = 8, group_size: int = 32, axis: int = -1) -> T:
    """A copy of `model` that stores the matrices at or below these paths, or all, in 8 or 4 bits a number.

    Each `group_size` neighbours along `axis` share a scale. Products are fastest if that is the axis which they sum
    over: -1 for `weight @ x`, and -2 for `x @ weight`. Small matrices, vectors, buffers and adapters stay as they are.
    """
    if bits not in (4, 8) or axis not in (-1, -2) or type(group_size) is not int or group_size < 1 or group_size % 8:
        raise ValueError(
            f"nn.quantize takes bits of 8 or 4, a positive multiple of 8 as group_size, and an axis of -1 or -2, "
            f"not {bits!r}, {group_size!r} and {axis!r}.{at(user_source())}"
        )

    def suits(weight: Weight) -> bool:
        is_large = weight.matrices[axis] >= group_size and weight.matrices[-3 - axis] >= _PANEL
        return is_large and isinstance(_base(weight.value), ARRAYS)

    found = find_weights(
        model, patterns, suits, f"floating matrix of at least {_PANEL} by {group_size} left to quantise"
    )
    return replaced(model, {own.path: _quantized(own, bits, group_size, axis) for own in found})
