"""Broadcasting axes whose sizes depend on data, where their expressions differ but their values fit."""

from collections.abc import Sequence
from typing import Any

from murni.core.array import Array
from murni.core.sizes import lesser, usually_equal
from murni.primitives.base import zero
from murni.primitives.effects import require_at_most
from murni.primitives.shapes import reshape
from murni.primitives.slicing import pad_axis


def aligned(operands: Sequence[Array]) -> list[Array]:
    """Each operand that needs no change, or that none would help, is returned as it is."""
    arrays = list(operands)
    for back in range(1, max(x.ndim for x in arrays) + 1):
        if sizes := [x.shape[-back] for x in arrays if x.ndim >= back and x.shape[-back] != 1]:
            goal = next((size for size in sizes if not usually_equal(size, 1)), sizes[0])
            arrays = [_aligned(x, x.ndim - back, goal) if x.ndim >= back else x for x in arrays]
    return arrays


def _aligned(x: Array, axis: int, goal: Any) -> Array:
    if (size := x.shape[axis]) in (1, goal):
        return x
    if usually_equal(size, goal):
        return reshape(x, (*x.shape[:axis], goal, *x.shape[axis + 1 :]))
    if not usually_equal(size, 1):
        return x
    message = f"Axis {axis} of {x.type} must have one element, to broadcast to {goal}. Check its size first."
    require_at_most(size, 1, ValueError, message)
    require_at_most(lesser(goal, 1), size, ValueError, message)  # In `y - y[:1]`, both may be empty.
    return pad_axis(x, zero(x.dtype, x.type.weak), axis, 0, 1 - size)
