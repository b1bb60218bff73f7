"""Products of operands that are stored with a scale for each block, or with one element of each group."""

import dataclasses
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.lax._common import ArrayLike, Ints, matched, require, sizes_of
from murni.lax._products import DotDimensionNumbers, PrecisionLike, dot_general
from murni.primitives.elementwise import convert, select
from murni.primitives.indexing import as_position, gather
from murni.primitives.shapes import iota, move_axis, reshape
from murni.transforms.jit.placement import places_result


@dataclasses.dataclass(frozen=True)
class BlockScaling:
    """An operand of `dot_general_ext` stands for `(operand - zero_point) * scale_factor`, with one of each a block.

    The other fields have one entry for each summed axis. A block is a run of `block_sizes` elements, which by default
    divide the axis evenly; or it is made of runs of `block_steps` elements that start `block_stride` apart.
    """

    scale_factor: ArrayLike
    zero_point: ArrayLike = None
    block_stride: Ints | None = None
    block_steps: Ints | None = None
    block_sizes: Ints | None = None


@dataclasses.dataclass(frozen=True)
class StructuredSparsity:
    """An operand of `dot_general_ext` holds `n` = 1 of each `m` elements along `dimension`, and `indices` say which.

    The `m` elements of a group are `stride` apart.
    """

    indices: ArrayLike
    n: int
    m: int
    stride: int = 1
    dimension: int = 0


def _blocks(scaling: BlockScaling, entry: int, size: int, count: int) -> Array:
    """The block of each position along a summed axis."""
    length = size // max(count, 1) if scaling.block_sizes is None else scaling.block_sizes[entry]
    step, stride = (length if own is None else own[entry] for own in (scaling.block_steps, scaling.block_stride))
    covers = count * length == size if scaling.block_sizes is None else count * length >= size
    require(
        covers
        and min(length, step, stride) > 0
        and length % step == stride % step == 0
        and (step == stride or size % (length // step * stride) == 0),
        f"{count} blocks of {length}, in runs of {step} that start {stride} apart, do not tile an axis of {size}.",
    )
    position = iota(dtypes.int32, (size,), 0)
    return position // (length // step * stride) * (stride // step) + position % stride // step


def _scaled(x: Array, scaling: BlockScaling, summed: Ints) -> Array:
    options = scaling.block_stride, scaling.block_steps, scaling.block_sizes
    require(
        (options[0] is None) == (options[1] is None) and all(own is None or len(own) == len(summed) for own in options),
        f"block_stride and block_steps go together. Like block_sizes, they need {len(summed)} entries, not {options}.",
    )

    def spread(values: Array) -> Array:
        require(
            values.ndim == x.ndim and all(i in summed or values.shape[i] == x.shape[i] for i in range(x.ndim)),
            f"Scales and zero points need the shape of their operand, {x.type}, outside the summed axes, "
            f"unlike {values.type}.",
        )
        values = convert(values, x.dtype)
        for entry, axis in enumerate(summed):
            blocks = _blocks(scaling, entry, x.shape[axis], values.shape[axis])
            values = move_axis(gather(values, [blocks], [axis]), 0, axis)
        return values

    centred = x if scaling.zero_point is None else x - spread(as_array(scaling.zero_point))
    return centred * spread(as_array(scaling.scale_factor))


def _dense(x: Array, sparsity: StructuredSparsity, summed: Ints) -> Array:
    slots, axis, m, stride = as_position(as_array(sparsity.indices)), sparsity.dimension, sparsity.m, sparsity.stride
    require(
        sparsity.n == 1 < m
        and axis in summed
        and slots.shape == x.shape
        and stride > 0
        and x.shape[axis] % stride == 0,
        f"Sparsity needs n = 1 < m, a summed dimension whose size the stride divides, and an index for each element "
        f"of {x.type}. It has {sparsity.n}:{m}, the dimension {axis}, the stride {stride} and indices {slots.type}.",
    )
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    groups = (*before, x.shape[axis] // stride, 1, stride, *after)
    kept = reshape(slots, groups) == iota(slots.dtype, (m, *[1] * (len(after) + 1)), 0)
    return reshape(select(kept, reshape(x, groups), 0), (*before, x.shape[axis] * m, *after))


@places_result
def dot_general_ext(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    lhs_block_scaling: BlockScaling | None = None,
    rhs_block_scaling: BlockScaling | None = None,
    lhs_sparsity: StructuredSparsity | None = None,
    rhs_sparsity: StructuredSparsity | None = None,
) -> Array:
    """`dot_general` of operands that are first scaled by blocks and then made dense. It costs the dense product."""
    operands, scalings = list(matched(lhs, rhs)), (lhs_block_scaling, rhs_block_scaling)
    dtype = dtypes.promote(*((x.dtype, False) for x in operands))[0]
    dtype = dtype if preferred_element_type is None else dtypes.explicit(preferred_element_type)
    working = dtypes.computed_in(dtypes.to_inexact(dtype)) if any(scalings) else dtype
    for side, (scaling, sparsity) in enumerate(zip(scalings, (lhs_sparsity, rhs_sparsity))):
        x, summed = operands[side], sizes_of(dimension_numbers[0][side])
        x = convert(x, working) if any(scalings) else x
        x = _scaled(x, scaling, summed) if scaling else x
        operands[side] = _dense(x, sparsity, summed) if sparsity else x
    return convert(dot_general(operands[0], operands[1], dimension_numbers, precision, working), dtype)
