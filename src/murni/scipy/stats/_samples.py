"""Statistics of a sample."""

from typing import Any, NamedTuple

from murni import numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import happen_to_equal
from murni.core.types import canonical_axis
from murni.lax._special.series import NAN
from murni.numpy._arguments import choice
from murni.numpy._promotion import as_inexact
from murni.primitives.elementwise import convert, select, stop_gradient
from murni.primitives.reductions import cumulative
from murni.primitives.shapes import iota
from murni.primitives.slicing import pad_axis


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _runs(ordered: Array) -> tuple[Array, Array, Array]:
    """Along a sorted last axis: whether each element starts a run of equals, and where its run starts and ends."""
    position = iota(dtypes.default_int(), ordered.shape, last := ordered.ndim - 1)
    starts = (ordered != pad_axis(ordered, 0, last, 1, -1)) | (position == 0)
    ends = pad_axis(starts, True, last, -1, 1) | (position == ordered.shape[-1] - 1)
    first = cumulative(select(starts, position, 0), "max", last)
    return starts, first, cumulative(select(ends, position, ordered.shape[-1]), "min", last, reverse=True) + 1


def mode(a: Any, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False) -> ModeResult:
    """The most common value along `axis`, the smallest among equally common ones, and how often it occurs."""
    choice("mode's nan_policy", nan_policy, "propagate")
    x = mnp.atleast_1d(as_array(a))
    axes = range(x.ndim) if axis is None else [canonical_axis(axis, x.ndim)]
    shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]
    lines = x.ravel() if axis is None else mnp.moveaxis(x, axis, -1)
    if happen_to_equal(lines.shape[-1], 0):
        return ModeResult(mnp.full(shape, NAN), mnp.zeros(shape))
    ordered = mnp.sort(lines)
    _, first, end = _runs(ordered)
    missing = ordered != ordered  # NaNs count as one value.
    counts = select(missing, missing.sum(-1, keepdims=True), end - first)
    best = mnp.take_along_axis(ordered, mnp.argmax(counts, -1, keepdims=True), -1)
    return ModeResult(best.reshape(shape), counts.max(-1).reshape(shape))


def rankdata(a: Any, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate") -> Array:
    """Ranks from 1, as floats. Ties get their "average", "min" or "max" rank, or count "dense"ly or "ordinal"ly."""
    choice("rankdata's method", method, "average", "min", "max", "dense", "ordinal")
    choice("rankdata's nan_policy", nan_policy, "propagate")
    x = stop_gradient(as_array(a))
    lines = x.ravel() if axis is None else mnp.moveaxis(x, axis, -1)
    if not lines.size:
        return mnp.zeros(lines.shape if axis is None else x.shape)
    order = mnp.argsort(lines)
    starts, first, end = _runs(mnp.take_along_axis(lines, order, -1))
    ranks = {
        "average": lambda: (first + 1 + end) / 2,
        "min": lambda: first + 1,
        "max": lambda: end,
        "dense": lambda: mnp.cumsum(starts, -1),
        "ordinal": lambda: iota(first.dtype, lines.shape, lines.ndim - 1) + 1,
    }[method]()
    ranks = convert(mnp.take_along_axis(ranks, mnp.argsort(order), -1), dtypes.default_float())
    ranks = select((lines != lines).any(-1, keepdims=True), NAN, ranks)
    return ranks if axis is None else mnp.moveaxis(ranks, -1, axis)


def sem(a: Any, axis: int | None = 0, ddof: int = 1, nan_policy: str = "propagate", *, keepdims: bool = False) -> Array:
    """The standard error of the mean along `axis`. The policy "omit" leaves NaNs out."""
    choice("sem's nan_policy", nan_policy, "propagate", "omit")
    x = as_inexact(a)
    if nan_policy == "omit":
        count = mnp.sum(x == x, axis, keepdims=keepdims).astype(x.dtype)
        return mnp.nanstd(x, axis, ddof=ddof, keepdims=keepdims) / mnp.sqrt(count)
    return mnp.std(x, axis, ddof=ddof, keepdims=keepdims) / (x.size if axis is None else x.shape[axis]) ** 0.5
