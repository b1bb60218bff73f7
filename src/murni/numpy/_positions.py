"""What an index means when it is negative or out of range."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from murni.core import dtypes, settings
from murni.core.array import Array, adopt
from murni.core.dtypes import DType
from murni.core.sizes import estimate, is_symbolic, surely
from murni.core.tracing import concrete_value
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives.effects import fail_where
from murni.primitives.indexing import as_position

# "unchecked" is what the primitives do unasked: reads clamp, and writes are dropped.
_MODES = {
    "clip": "clip",
    "fill": "fill",
    "drop": "fill",
    "fill_or_drop": "fill",
    "promise_in_bounds": "unchecked",
    "one_hot": "fill",
    "raise": "raise",
}


def resolve_mode(mode: Any, lenient: str) -> str:
    """One of "raise", "clip", "fill" and "unchecked". Without a `mode` it is "raise", or `lenient` if not strict."""
    if mode is None:
        return "raise" if settings.current().strict or "index" in settings.current().checks else lenient
    name = str(getattr(mode, "name", mode)).lower()
    if name not in _MODES:
        raise ValueError(f"Unknown mode {mode!r} for indices out of range. Use 'clip', 'fill' or 'drop'.")
    return _MODES[name]


def default_fill(dtype: DType) -> Any:
    """What a read out of range gives in "fill" mode."""
    if dtypes.kind(dtype) in "iu":
        return ml_dtypes.iinfo(dtype).min if dtypes.kind(dtype) == "i" else ml_dtypes.iinfo(dtype).max
    return True if dtype == dtypes.bool_ else np.nan


@dataclass(eq=False, slots=True)
class Position:
    """An index along one axis, counted from the front."""

    index: Array
    size: int
    may_stray: bool  # Whether it may still be out of range.

    def inside(self) -> Array:
        return ew.and_(ew.ge(self.index, 0), ew.lt(self.index, self.size))


def _known_position(data: Any, size: int, wrap: bool) -> Array | None:
    """An index whose values are at hand, if they are all in range. It needs no check at run time."""
    low, high = (int(data.min()), int(data.max())) if data.size else (0, -1)
    if not surely(-size * wrap, low) or not surely(high + 1, size) or (low < 0 and is_symbolic(size)):
        return None
    data = np.array(data, np.int32 if estimate(size) < 2**31 else np.int64)
    return adopt(np.where(data < 0, data + size, data) if low < 0 else data)


def position(index: Any, size: int, axis: int, mode: str, wrap: bool = True) -> Position:
    """An integer Array or NumPy array as an index into `size` elements. Negative values count back if `wrap`."""
    data = concrete_value(index) if isinstance(index, Array) else index
    if data is not None and (checked := _known_position(data, size, wrap)) is not None:
        return Position(checked, size, False)
    given = index if isinstance(index, Array) else adopt(np.array(index, index.dtype.newbyteorder("=")))
    wrap, index = wrap and given.dtype.kind == "i", as_position(given)
    index = ew.convert(index, dtypes.int64) if estimate(size) >= 2**31 else index
    if mode == "raise":
        message = (
            f"index {{}} is out of bounds for axis {axis} with size {'{}' if is_symbolic(size) else size}. "
            "To allow that, use .at[...] or take with mode='clip', 'fill' or 'drop'."
        )
        fail_where(
            ew.or_(ew.lt(index, -size * wrap), ew.ge(index, size)),
            IndexError,
            message,
            given,
            *[size] * is_symbolic(size),
        )
    if wrap:
        index = ew.select(ew.lt(index, 0), ar.add(index, size), index)
    if mode == "clip" and size:
        return Position(ar.clamp(index, 0, size - 1), size, False)
    runs_on = mode != "raise" or "index" in settings.current().checks  # Under `checkify` a failure stops nothing.
    return Position(index, size, runs_on or not size)
