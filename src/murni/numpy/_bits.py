"""The bits of arrays: packing them into bytes, and reading them as another dtype."""

import math
from typing import Any

from murni import lax
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import agree, maximum
from murni.numpy._arguments import choice
from murni.numpy._joining import stack, unstack
from murni.numpy._promotion import kind
from murni.numpy._shapes import atleast_1d, moveaxis, ravel
from murni.primitives.arithmetic import mul, shift_left, shift_right_logical
from murni.primitives.elementwise import bitcast, complex_, convert, imag, real
from murni.primitives.reductions import reduce
from murni.primitives.shapes import iota, reshape, reverse
from murni.primitives.slicing import pad_axis


def _shifts(bitorder: str) -> Array:
    choice("bitorder", bitorder, "big", "little")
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
        bits = pad_axis(
            bits, 0, bits.ndim - 1, 0, count - bits.shape[-1] if count >= 0 else maximum(count, -bits.shape[-1])
        )
    return moveaxis(bits, -1, axis or 0)


def _regrouped_bits(x: Array, dtype: dtypes.DType) -> Array:
    """Unsigned integers as others of another width, least significant part first."""
    wide, narrow = sorted((x.dtype, dtype), key=lambda one: -one.itemsize)
    count, leading = wide.itemsize // narrow.itemsize, x.shape[:-1]
    shifts = mul(iota(wide, (count,), 0), 8 * narrow.itemsize)
    if x.dtype == wide:
        parts = shift_right_logical(reshape(x, (*x.shape, 1)), shifts)
        return reshape(convert(parts, dtype), (*leading, x.shape[-1] * count))
    parts = reshape(convert(x, dtype), (*leading, x.shape[-1] // count, count))
    return reduce(shift_left(parts, shifts), "or", [x.ndim])


def _packed_view(x: Array, dtype: dtypes.DType) -> Array:
    """`view` where a type has under 8 bits, and its elements count as packed."""
    old, new = dtypes.bits(x.dtype), dtypes.bits(dtype)
    if old == new:
        return lax.bitcast_convert_type(x, dtype)
    if not x.ndim or x.shape[-1] * old % new:
        raise ValueError(f"The last axis of {x.type} does not hold a whole number of {dtype} elements.")
    shape = (*x.shape[:-1], x.shape[-1] * old // new)
    return reshape(lax.bitcast_convert_type(reshape(x, (*shape, new // old)) if new > old else x, dtype), shape)


def view(self: Array, dtype: Any = None, type: None = None) -> Array:
    """The same bytes read as `dtype`. The last axis grows or shrinks if the widths differ."""
    if type is not None:
        raise NotImplementedError("view cannot change the class of an Array. Use numpy.asarray(x).view(type).")
    dtype = self.dtype if dtype is None else dtypes.explicit(dtype)
    if dtype == self.dtype:
        return self
    if min(dtypes.bits(self.dtype), dtypes.bits(dtype)) < 8:
        return _packed_view(self, dtype)
    row = math.prod(self.shape[-1:]) * self.itemsize
    if not agree(row % dtype.itemsize, 0) or (not self.ndim and self.itemsize != dtype.itemsize):
        raise ValueError(f"The last axis of {self.type} does not hold a whole number of {dtype} elements.")
    shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize) if self.ndim else ()
    if dtype.kind == "c":
        parts = view(atleast_1d(self), dtypes.real_part(dtype))
        return complex_(*unstack(reshape(parts, (*shape, 2)), axis=-1))
    if kind(self) == "c":
        parts = stack([real(self), imag(self)], -1)
        return reshape(view(reshape(parts, (*self.shape[:-1], 2 * math.prod(self.shape[-1:]))), dtype), shape)
    bits = convert(self, dtypes.uint8) if kind(self) == "b" else bitcast(self, dtypes.unsigned(self.dtype))
    bits = bits if self.itemsize == dtype.itemsize else _regrouped_bits(bits, dtypes.unsigned(dtype))
    return convert(bits, dtype) if dtype == dtypes.bool_ else bitcast(bits, dtype)


def byteswap(self: Array) -> Array:
    """The array with the bytes of each number reversed."""
    width = dtypes.real_part(self.dtype).itemsize
    groups = reshape(view(ravel(self), dtypes.uint8), (self.nbytes // width, width))
    return reshape(view(ravel(reverse(groups, [1])), self.dtype), self.shape)
