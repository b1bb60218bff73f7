"""Convolutions and their transposes, on one [channels, *space] example."""

import math
from collections.abc import Sequence
from typing import Any

from murni import lax, random
from murni import numpy as jnp
from murni.core.array import Array
from murni.core.sizes import is_symbolic
from murni.core.sizes.arithmetic import greater
from murni.nn._layer_tools import example, invalid, padding_pairs, per_axis, size, uniform
from murni.nn._module import Module

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int] | Sequence[tuple[int, int]]
_PAD_MODES = {"ZEROS": "constant", "REFLECT": "reflect", "REPLICATE": "edge", "CIRCULAR": "wrap"}


class _Convolution(Module):
    weight: Array
    bias: Array | None
    stride: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def __init__(
        self,
        num_spatial_dims: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: Any = None,
        *,
        key: Array,
    ) -> None:
        rank, self.groups = size(self, "num_spatial_dims", num_spatial_dims), size(self, "groups", groups)
        if size(self, "in_channels", in_channels) % groups or size(self, "out_channels", out_channels) % groups:
            raise invalid(self, f"groups, {groups}, must divide both {in_channels} and {out_channels} channels.")
        self.stride, self.dilation = per_axis(self, "stride", stride, rank), per_axis(self, "dilation", dilation, rank)
        self.padding = padding.upper() if isinstance(padding, str) else padding_pairs(self, padding, rank)
        if isinstance(self.padding, str) and self.padding not in ("SAME", "SAME_LOWER", "VALID"):
            raise invalid(self, f"padding must be 'SAME', 'SAME_LOWER', 'VALID' or sizes, not {padding!r}.")
        self.padding_mode = padding_mode.upper()
        if self.padding_mode not in _PAD_MODES:
            raise invalid(self, f"padding_mode must be one of {list(_PAD_MODES)}, not {padding_mode!r}.")
        shape = (out_channels, in_channels // groups, *per_axis(self, "kernel_size", kernel_size, rank))
        weight_key, bias_key = random.split(key)
        self.weight = uniform(weight_key, shape, math.prod(shape[1:]), dtype)
        self.bias = uniform(bias_key, (out_channels, *[1] * rank), math.prod(shape[1:]), dtype) if use_bias else None

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    def _reaches(self) -> list[int]:
        """How far the kernel's last tap lies from its first, along each axis."""
        return [(k - 1) * d for k, d in zip(self.kernel_size, self.dilation)]

    def _pairs(self, same_totals: Sequence[int]) -> Sequence[tuple[int, ...]]:
        if not isinstance(self.padding, str):
            return self.padding
        totals = [0] * len(same_totals) if self.padding == "VALID" else same_totals
        return [(n // 2, n - n // 2)[:: -1 if self.padding == "SAME_LOWER" else 1] for n in totals]

    def _checked(self, x: Any) -> Array:
        return example(self, x, self.in_channels, *["size"] * len(self.stride))

    def _slide(self, x: Array, stride: Sequence[int], pairs: Any, spacing: Sequence[int] | None = None) -> Array:
        dtype = jnp.result_type(x, self.weight)
        x, weight = x.astype(dtype)[None], self.weight.astype(dtype)
        return lax.conv_general_dilated(x, weight, stride, pairs, spacing, self.dilation, None, self.groups)[0]


class Conv(_Convolution):
    """A convolution from [in_channels, *space] to [out_channels, *space]. Like PyTorch's, it flips no kernel.

    `padding` is a size, one size or (before, after) pair for each axis, "SAME", "SAME_LOWER" or "VALID".
    `padding_mode` is "ZEROS", "REFLECT", "REPLICATE" or "CIRCULAR".
    """

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x, reaches = self._checked(x), self._reaches()
        pairs = self._pairs([greater(r - (n - 1) % s, 0) for n, s, r in zip(x.shape[1:], self.stride, reaches)])
        if any(n + sum(pair) <= reach for n, pair, reach in zip(x.shape[1:], pairs, reaches)):
            raise invalid(self, f"its kernel does not fit into its {x.type} input. Pad it, or use a smaller kernel.")
        if self.padding_mode != "ZEROS":
            # Padding that varies with a symbolic size is made at its widest, and the convolution crops the rest.
            widest = [wide if is_symbolic(*pair) else pair for pair, wide in zip(pairs, self._pairs(reaches))]
            x = jnp.pad(x, [(0, 0), *widest], _PAD_MODES[self.padding_mode])
            pairs = [(pair[0] - wide[0], pair[1] - wide[1]) for pair, wide in zip(pairs, widest)]
        y = self._slide(x, self.stride, pairs)
        return y if self.bias is None else y + self.bias


class ConvTranspose(_Convolution):
    """A convolution that spreads its input out by `stride`: it gives back the shape that `Conv` took.

    The weight is [out_channels, in_channels / groups, *kernel], as in Equinox. `padding_mode` is "ZEROS" or "CIRCULAR".
    """

    output_padding: tuple[int, ...]

    def __init__(
        self,
        num_spatial_dims: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: Any = None,
        *,
        key: Array,
    ) -> None:
        sizes = num_spatial_dims, in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, use_bias, padding_mode, dtype, key=key)
        self.output_padding = per_axis(self, "output_padding", output_padding, num_spatial_dims, least=0)
        if any(extra >= max(s, d) for extra, s, d in zip(self.output_padding, self.stride, self.dilation)):
            raise invalid(self, f"output_padding, {output_padding}, must be less than the stride or the dilation.")
        if self.padding_mode not in ("ZEROS", "CIRCULAR"):
            raise invalid(self, f"padding_mode must be 'ZEROS' or 'CIRCULAR', not {padding_mode!r}.")

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        x, reaches, ones = self._checked(x), self._reaches(), [1] * len(self.stride)
        extras, totals = (
            self.output_padding,
            [r + 1 - s + o for r, s, o in zip(reaches, self.stride, self.output_padding)],
        )
        crops = self._pairs([max(total, 0) for total in totals])
        if self.padding in ("SAME", "SAME_LOWER"):  # The result has size * stride - output_padding places.
            extras = tuple(max(-total, 0) for total in totals)
        pairs = [(r - crop[0], r - crop[1] + extra) for r, crop, extra in zip(reaches, crops, extras)]
        lengths = [(n - 1) * s + 1 + sum(pair) - r for n, s, pair, r in zip(x.shape[1:], self.stride, pairs, reaches)]
        if any(length < 1 for length in lengths):
            raise invalid(self, f"the padding leaves nothing of the result for its {x.type} input. Use less.")
        if self.padding_mode == "ZEROS":
            y = self._slide(x, ones, pairs, self.stride)
        else:
            y = self._slide(x, ones, [(r, r) for r in reaches], self.stride)
            for axis, (crop, length) in enumerate(zip(crops, lengths), 1):
                y = _wrapped(y, axis, crop[0], length)
        return y if self.bias is None else y + self.bias


def _wrapped(y: Array, axis: int, start: int, length: int) -> Array:
    """Wind `y` round a circle of `length` places that begins at `start`, adding what overlaps."""
    if is_symbolic(length):  # The number of turns depends on it.
        circle = jnp.zeros((*y.shape[:axis], length, *y.shape[axis + 1 :]), y.dtype)
        return circle.at[(*[slice(None)] * axis, (jnp.arange(y.shape[axis]) - start) % length)].add(y)
    before = -start % length
    widths = [(before, -(before + n) % length) if i == axis else (0, 0) for i, n in enumerate(y.shape)]
    y = jnp.pad(y, widths)
    return y.reshape(*y.shape[:axis], y.shape[axis] // length, length, *y.shape[axis + 1 :]).sum(axis)


class _FixedConv(Conv):
    _rank = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: Any = None,
        *,
        key: Array,
    ) -> None:
        sizes = self._rank, in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, use_bias, padding_mode, dtype, key=key)


class _FixedConvTranspose(ConvTranspose):
    _rank = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        output_padding: Sizes = 0,  # Before `padding`, as in Equinox.
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        padding_mode: str = "ZEROS",
        dtype: Any = None,
        *,
        key: Array,
    ) -> None:
        sizes = self._rank, in_channels, out_channels, kernel_size, stride, padding, output_padding
        super().__init__(*sizes, dilation, groups, use_bias, padding_mode, dtype, key=key)


class Conv1d(_FixedConv):
    """`Conv` on [channels, length]."""

    _rank = 1


class Conv2d(_FixedConv):
    """`Conv` on [channels, height, width]."""

    _rank = 2


class Conv3d(_FixedConv):
    """`Conv` on [channels, depth, height, width]."""

    _rank = 3


class ConvTranspose1d(_FixedConvTranspose):
    """`ConvTranspose` on [channels, length]."""

    _rank = 1


class ConvTranspose2d(_FixedConvTranspose):
    """`ConvTranspose` on [channels, height, width]."""

    _rank = 2


class ConvTranspose3d(_FixedConvTranspose):
    """`ConvTranspose` on [channels, depth, height, width]."""

    _rank = 3
