"""The product of one axis with a known sparse matrix whose rows are about equally full, as in resampling.

Its transpose is such a product too, so a gradient gathers as the function does, and never scatters.
"""

import dataclasses
import functools
import math

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, from_numpy
from murni.core.dtypes import DType
from murni.core.sizes import estimate
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType, Shape
from murni.primitives.arithmetic import mul
from murni.primitives.base import common_dtype, untouched_axes
from murni.primitives.elementwise import and_, ne, select
from murni.primitives.indexing import gather
from murni.primitives.shapes import rearrangement, reshape, total, transpose, zeros

_NARROW = 8  # Fewer elements behind the axis fill no vector, so they are resampled with it as one long row.


@dataclasses.dataclass(eq=False)
class Band:
    """Result k is the sum over t of weights[t, k] * x[places[t, k]], where x has `size` elements."""

    places: NumpyArray
    weights: NumpyArray
    size: int
    skips_zeros: bool = True  # Whether an element of no weight has no effect, even if it is not finite.

    def __repr__(self) -> str:
        return f"{self.size} -> {self.places.shape[1]} by {len(self.places)} taps"

    @functools.cached_property
    def transposed(self) -> "Band":
        results, taps = np.nonzero(self.weights.T)
        order = np.argsort(self.places[taps, results], kind="stable")
        results, taps = results[order], taps[order]
        sources = self.places[taps, results]
        ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
        places, weights = (np.zeros((ranks.max(initial=0) + 1, self.size), dtype) for dtype in (np.int32, float))
        places[ranks, sources], weights[ranks, sources] = results, self.weights[taps, results]
        # A tap of no weight reads what the one before it did, which is in the cache.
        return Band(np.maximum.accumulate(places), weights, self.places.shape[1])

    @functools.cached_property
    def _tables(self) -> dict[tuple[int, DType], tuple[Array, Array]]:
        return {}

    def tables(self, channels: int, dtype: DType) -> tuple[Array, Array]:
        """The places and weights for elements that each have this many channels."""
        if (channels, dtype) not in self._tables:
            places = (self.places[..., None] * channels + np.arange(channels)).reshape(len(self.places), -1)
            weights = from_numpy(self.weights.repeat(channels, 1), dtype)
            self._tables[channels, dtype] = from_numpy(places, dtypes.int32), weights
        return self._tables[channels, dtype]


def banded(x: Array, axis: int, band: Band) -> Array:
    """For a mask, whether any element that has weight is set."""
    return band_p.bind(x, axis=axis, band=band)


def shrinking_first(old: Shape, new: Shape) -> list[int]:
    """An order of the axes in which the last ones, where elements are gathered one by one, meet the least data."""
    axes, old, new = range(len(old)), tuple(map(estimate, old)), tuple(map(estimate, new))
    return [*(a for a in axes if new[a] <= old[a]), *(a for a in reversed(axes) if new[a] > old[a])]


def _infer(x: ArrayType, axis: int, band: Band) -> ArrayType:
    common_dtype([x], "bfc")
    return x.with_shape((*x.shape[:axis], band.places.shape[1], *x.shape[axis + 1 :]))


def _expand(x: Array, axis: int, band: Band) -> Array:
    result = _infer(x.type, axis, band)
    if not x.size or not result.size:
        return zeros(result)
    behind = math.prod(x.shape[axis + 1 :])
    channels = behind if behind < _NARROW else 1
    places, weights = band.tables(channels, x.dtype)
    rows = reshape(x, (*x.shape[:axis], band.size * channels, *x.shape[axis + 1 :] * (behind >= _NARROW)))
    taken = transpose(gather(rows, [places], [axis]), [0, *range(2, axis + 2), 1, *range(axis + 2, rows.ndim + 1)])
    weights = reshape(weights, [len(places), *(places.shape[1] if a == axis else 1 for a in range(rows.ndim))])
    if x.dtype == dtypes.bool_:
        return reshape(total(and_(weights, taken), [0]), result.shape)
    if band.skips_zeros and not band.weights.all():
        taken = select(ne(weights, 0), taken, 0)
    return reshape(total(mul(taken, weights), [0]), result.shape)


def _evaluate(x: NumpyArray, axis: int, band: Band) -> NumpyArray:
    with under(EAGER):
        return np.asarray(_expand(from_numpy(x, x.dtype), axis, band))


band_p = rearrangement(
    "band",
    infer=_infer,
    evaluate=_evaluate,
    transpose=lambda cotangent, x, axis, band: [banded(cotangent, axis, band.transposed)],
    starts_masks=True,
    batch=lambda xs, batched, axis, band: banded(xs[0], axis + 1, band),
    factors=lambda x, axis, band: untouched_axes(x, _infer(x, axis, band), [axis]),
    expand=_expand,
)
