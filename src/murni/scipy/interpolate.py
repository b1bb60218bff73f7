"""Interpolation of values on a grid."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import murni.numpy as mnp
from murni.core.array import Array
from murni.core.sizes import happen_to_equal
from murni.lax._common import require
from murni.numpy._arguments import choice
from murni.numpy._promotion import as_inexact, promote_inexact
from murni.primitives.effects import fail_where
from murni.primitives.indexing import gather
from murni.scipy._grids import locate
from murni.scipy._records import register_attributes

__all__ = ["RegularGridInterpolator"]


def _corners(grid: Array, x: Array, method: str) -> list[tuple[Array, Array]]:
    """The positions along one axis that contribute at each `x`, with their weights."""
    falls = grid[-1] < grid[0]
    interval, fraction = locate(mnp.where(falls, grid[::-1], grid), x)
    if method == "nearest":
        corners = [(interval + (fraction > 0.5), mnp.where(mnp.isnan(x), mnp.nan, mnp.ones_like(x)))]
    else:
        corners = [(interval, 1 - fraction), (interval + 1, fraction)][: 1 if happen_to_equal(grid.size, 1) else 2]
    return [(mnp.where(falls, grid.shape[0] - 1 - position, position), weight) for position, weight in corners]


class RegularGridInterpolator:
    """A function, and a pytree, with `values` on the grid whose axes are `points`, each strictly rising or falling.

    `method` is "linear" or "nearest". Further axes of `values` follow those of the points in the result. Outside the
    grid it gives `fill_value`, extrapolates if that is None, or raises ValueError if `bounds_error`, also under `jit`.
    """

    def __init__(
        self,
        points: Sequence[Any],
        values: Any,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: Any = math.nan,
    ) -> None:
        self.method, self.bounds_error = choice("method", method, "linear", "nearest"), bounds_error
        self.grid, self.values = (
            tuple(as_inexact(mnp.asarray(axis)) for axis in points),
            as_inexact(mnp.asarray(values)),
        )
        self.fill_value = None if fill_value is None else mnp.asarray(fill_value)
        sizes = self.values.shape[: len(self.grid)]
        require(
            self.grid and all(sizes) and [axis.shape for axis in self.grid] == [(size,) for size in sizes],
            f"The points need one vector, not empty, for each leading axis of the values, {self.values.type}, but are "
            f"{[axis.type for axis in self.grid]}. For one axis, write (x,).",
            ValueError,
        )
        require(
            self.fill_value is None or mnp.iscomplexobj(self.values) or not mnp.iscomplexobj(self.fill_value),
            f"A complex fill_value does not fit the values, {self.values.type}. Make them complex.",
            ValueError,
        )
        for number, axis in enumerate(self.grid):
            message = f"The points of axis {number} must rise or fall strictly: {{}} is followed by {{}}. Sort them."
            steps = mnp.diff(axis) * mnp.sign(axis[-1] - axis[0])
            fail_where(~(steps > 0), ValueError, message, axis[:-1], axis[1:])

    def _coordinates(self, xi: Any) -> list[Array]:
        count = len(self.grid)
        if isinstance(xi, tuple) and len(xi) == count > 1:
            return mnp.broadcast_arrays(*map(mnp.asarray, xi))
        x = mnp.asarray(xi[0] if isinstance(xi, tuple) and len(xi) == 1 else xi)
        if x.ndim == 1 and x.size % count == 0:
            x = x.reshape(x.size // count, count)
        message = f"A grid of {count} axes needs points of the shape [..., {count}], or a tuple of coordinates"
        require((x.shape[-1:] or (1,)) == (count,), f"{message}, not {x.type}.", ValueError)
        return list(mnp.unstack(x, axis=-1)) if x.ndim else [x]

    def __call__(self, xi: Any, method: str | None = None) -> Array:
        """The values at the points `xi`: an array [..., axes], or a tuple of coordinates that broadcast together."""
        method = choice("method", self.method if method is None else method, "linear", "nearest")
        axes = [promote_inexact(grid, x) for grid, x in zip(self.grid, self._coordinates(xi))]
        beyond = [(x < grid.min()) | (x > grid.max()) for grid, x in axes]
        for number, (_, x) in enumerate(axes if self.bounds_error else ()):
            message = f"{{}} is outside axis {number} of the grid. Extend the grid, or pass bounds_error=False."
            fail_where(beyond[number] | mnp.isnan(x), ValueError, message, x)
        spread, terms = (..., *[None] * (self.values.ndim - len(axes))), []
        for corner in itertools.product(*(_corners(grid, x, method) for grid, x in axes)):
            positions, weights = zip(*corner)
            terms.append(
                functools.reduce(operator.mul, weights)[spread] * gather(self.values, positions, range(len(axes)))
            )
        result = functools.reduce(operator.add, terms)
        if self.fill_value is None:
            return result
        return mnp.where(functools.reduce(operator.or_, beyond)[spread], self.fill_value.astype(result.dtype), result)


register_attributes(RegularGridInterpolator, ["grid", "values", "fill_value"], ["method", "bounds_error"])
