"""Finding values on an axis that is sampled at uneven points."""

import murni.numpy as mnp
from murni.core.array import Array
from murni.core.sizes import happen_to_equal
from murni.primitives.indexing import gather


def locate(grid: Array, x: Array) -> tuple[Array, Array]:
    """The interval of a rising `grid` that holds each `x`, or else the nearest, and how far along it `x` is."""
    if happen_to_equal(grid.size, 1):
        return mnp.zeros(x.shape, mnp.int32), x * 0
    interval = mnp.searchsorted(grid[1:-1], x)
    start, end = gather(grid, [interval], [0]), gather(grid, [interval + 1], [0])
    return interval, (x - start) / (end - start)
