"""Integer results that must not wrap: sums, counts and positions."""

from collections.abc import Callable

from murni.core import dtypes, settings
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.sizes import surely
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import convert, ne


def narrow_integers(x: Array, dtype: DType, what: str = "value") -> Array:
    """`x` in a narrower integer type. If the settings are strict, an element that does not fit raises."""
    narrow = convert(x, dtype)
    if settings.current().strict and x.dtype != dtype:
        message = (
            f"The {what} {{}} does not fit in {dtype}. Compute it in int64, with dtype='int64' or .astype('int64')."
        )
        fail_where(ne(convert(narrow, x.dtype), x), OverflowError, message, x)
    return narrow


def checked_sum(total: Callable[[Array], Array], terms: Array, count: int, source: DType | None = None) -> Array:
    """`total(terms)`, which adds at most `count` of them, and raises where that would wrap.

    `source` is the dtype that the terms had before Murni chose theirs. A sum in uint32, or in a narrow type that the
    user named, is modular arithmetic, as in NumPy.
    """
    dtype, is_chosen = terms.dtype, source is not None and source.itemsize < 4
    if not (dtype == dtypes.int32 or (is_chosen and dtypes.is_integer(dtype) and dtype.itemsize < 8)):
        return total(terms)
    source = source if source is not None and is_chosen else dtype
    largest = max(-int(dtypes.lowest(source)), int(dtypes.highest(source)))
    if surely(count, 1) or surely(count * largest, dtypes.highest(dtype)) or not settings.current().strict:
        return total(terms)
    return narrow_integers(total(convert(terms, dtypes.int64)), dtype, "sum")
