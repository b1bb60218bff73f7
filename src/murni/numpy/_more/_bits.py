"""Packing bits into bytes."""

from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.numpy._more._common import require_choice
from murni.numpy._shapes import moveaxis
from murni.primitives.elementwise import convert
from murni.primitives.shapes import iota
from murni.primitives.slicing import pad_axis


def _shifts(bitorder: str) -> Array:
    require_choice(bitorder, ("big", "little"), "bitorder")
    shifts = iota(dtypes.uint8, (8,), 0)
    return 7 - shifts if bitorder == "big" else shifts


def packbits(a: Any, axis: int | None = None, bitorder: str = "big") -> Array:
    """Each eight truth values along `axis` as one uint8; the last is filled up with zeros."""
    a = as_array(a)
    if dtypes.is_inexact(a.dtype):
        raise TypeError(f"packbits needs booleans or integers, not {a.type}.")
    bits = convert((a.ravel() if axis is None else moveaxis(a, axis, -1)) != 0, dtypes.uint8)
    bits = pad_axis(bits, 0, bits.ndim - 1, 0, -bits.shape[-1] % 8)
    packed = (bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8) << _shifts(bitorder)).sum(-1, dtype=dtypes.uint8)
    return moveaxis(packed, -1, axis or 0)


def unpackbits(a: Any, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """Each uint8 along `axis` as eight bits. `count` cuts or fills to that length, or if negative drops that many."""
    a = as_array(a)
    if a.dtype != dtypes.uint8:
        raise TypeError(f"unpackbits needs uint8, not {a.type}.")
    a = a.ravel() if axis is None else moveaxis(a, axis, -1)
    bits = ((a[..., None] >> _shifts(bitorder)) & 1).reshape(*a.shape[:-1], a.shape[-1] * 8)
    if count is not None:
        bits = pad_axis(bits, 0, bits.ndim - 1, 0, max(count - bits.shape[-1], 0))[..., :count]
    return moveaxis(bits, -1, axis or 0)
