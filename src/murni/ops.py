"""Reductions over the rows that share a segment number."""

from collections.abc import Callable
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.errors import ConcretizationTypeError
from murni.core.sizes import as_size
from murni.core.tracing import concrete_value
from murni.lax import GatherScatterMode
from murni.lax._common import require
from murni.primitives.arithmetic import clamp
from murni.primitives.elementwise import convert
from murni.primitives.indexing import as_position, scatter
from murni.primitives.overflow import checked_sum
from murni.primitives.reductions import identity
from murni.primitives.shapes import broadcast_to, full
from murni.transforms.jit.placement import place

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _count(ids: Array) -> int:
    known = concrete_value(ids)
    require(known is not None, "Traced segment_ids need a static num_segments. Pass it.", ConcretizationTypeError)
    return max(int(known.max()) + 1, 0) if known.size else 0


def _segment_function(kind: str, combine: str, for_booleans: str) -> Callable[..., Array]:
    def function(
        data: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        data, given = as_array(data), as_array(segment_ids)
        ids = as_position(given)
        count = _count(given) if num_segments is None else as_size(num_segments)
        require(count >= 0, f"num_segments must be zero or more, not {count}.", ValueError)
        if GatherScatterMode.from_any(mode) is GatherScatterMode.CLIP:
            ids = clamp(ids, 0, count - 1)
        require(
            data.ndim and ids.shape in (data.shape[:1], (), (1,)),
            f"{data.type} needs one id a row, not {ids.type}.",
            ValueError,
        )
        start = full((count, *data.shape[1:]), identity(kind, data.dtype), data.dtype)
        how = for_booleans if data.dtype == dtypes.bool_ else combine

        def combined(rows: Array) -> Array:
            return scatter(
                convert(start, rows.dtype), rows, [broadcast_to(ids, data.shape[:1])], [0], how, unique_indices
            )

        result = checked_sum(combined, data, data.shape[0], data.dtype) if how == "add" else combined(data)
        return place(result, out_sharding, "An out_sharding")

    function.__name__ = function.__qualname__ = f"segment_{kind}"
    function.__doc__ = f"""For each segment, the {kind} of the rows of `data` whose entry in `segment_ids` names it.

    Rows with an id that is negative or too large are dropped, unless `mode` is "clip". `bucket_size` has no effect.
    """
    return function


segment_sum = _segment_function("sum", "add", "max")
segment_prod = _segment_function("prod", "mul", "min")
segment_max = _segment_function("max", "max", "max")
segment_min = _segment_function("min", "min", "min")
