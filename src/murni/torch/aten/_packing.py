"""Packed sequences: the rows of all sequences step by step, and how many sequences reach each step."""

from typing import Any

import murni.numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import is_symbolic
from murni.primitives.effects import fail_where
from murni.primitives.slicing import pad_axis
from murni.torch.aten._operands import Scalar, cast, require
from murni.torch.aten._registry import operator


def layout(batch_sizes: Array, batch: Any) -> tuple[Array, Array]:
    """For each step and sequence: whether the sequence is that long, and if so its row in the packed data."""
    sizes, sequences = cast(batch_sizes, dtypes.int32)[:, None], jnp.arange(batch, dtype=dtypes.int32)
    return sequences < sizes, jnp.cumsum(sizes, 0) - sizes + sequences


def unpacked(data: Array, live: Array, rows: Array, fill: Scalar = 0) -> Array:
    found = data.at[jnp.where(live, rows, 0)].get(mode="clip")
    return jnp.where(live.reshape(live.shape + (1,) * (data.ndim - 1)), found, cast(fill, data.dtype))


def repacked(padded: Array, live: Array, rows: Array, count: Any) -> Array:
    places = jnp.where(live, rows, count)
    return jnp.zeros((count, *padded.shape[2:]), padded.dtype).at[places].add(padded, mode="drop")


@operator()
def _pack_padded_sequence(input: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    name = "pack_padded_sequence"
    require(input.ndim >= 2 and input.size, name, f"it needs steps and sequences, not {input.type}.")
    x = jnp.swapaxes(input, 0, 1) if batch_first else input
    require(lengths.shape == x.shape[1:2], name, f"{input.type} needs a length for each sequence, not {lengths.type}.")
    message = f"{name}: a length is {{}}, but must be from 1 to the {{}} steps of the input."
    fail_where((lengths < 1) | (lengths > x.shape[0]), ValueError, message, lengths, x.shape[0])
    message = f"{name}: the lengths must not increase. Sort them, or pass enforce_sorted=False."
    fail_where(lengths[1:] > lengths[:-1], ValueError, message)
    live = jnp.arange(x.shape[0])[:, None] < lengths
    return x[live], jnp.sum(live, 1, dtypes.int64)[: lengths[0]]


@operator()
def _pad_packed_sequence(
    data: Array, batch_sizes: Array, batch_first: bool, padding_value: Scalar, total_length: int, *, batch: Any = None
) -> tuple[Array, Array]:
    """`batch` is the number of sequences, which otherwise depends on data."""
    batch, steps = data[: batch_sizes[0]].shape[0] if batch is None else batch, batch_sizes.shape[0]
    if is_symbolic(total_length) or total_length > 0:
        message = "pad_packed_sequence: total_length is {}, but must be at least the longest length, {}."
        fail_where(jnp.asarray(steps) > total_length, ValueError, message, total_length, steps)
        batch_sizes = pad_axis(batch_sizes, 0, 0, 0, total_length - steps)
    live, rows = layout(batch_sizes, batch)
    padded = unpacked(data, live, rows, padding_value)
    return jnp.swapaxes(padded, 0, 1) if batch_first else padded, jnp.sum(live, 0, dtypes.int64)
