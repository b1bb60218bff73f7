"""What a slice selects along an axis, where the size or the bounds may be symbolic."""

import operator
from typing import Any, NamedTuple

from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.sizes import Size, as_size, count_steps, depends_on_data, is_symbolic, lesser, maximum, minimum
from murni.core.sizes.polynomials import greatest
from murni.core.source import at, user_source
from murni.core.tracing import Tracer, concrete_value
from murni.primitives.arithmetic import add, clamp, div, max_, mul, sub
from murni.primitives.elementwise import convert, lt, select
from murni.primitives.indexing import as_position
from murni.transforms.lengths import length_of


class Span(NamedTuple):
    """`size` positions, `step` apart. If the slice had a traced start, `start` is an array."""

    start: Any
    size: Any
    step: int = 1

    @property
    def last(self) -> Any:
        return self.start + (self.size - 1) * self.step

    def is_whole(self, size: Any) -> bool:
        return not isinstance(self.start, Array) and self == (0, size, 1)


def is_traced(bound: Any) -> bool:
    return isinstance(bound, Tracer) and concrete_value(bound) is None


def span_of(term: slice, size: Any) -> Span:
    if is_traced(term.step) or is_symbolic(term.step):
        raise IndexError(
            f"The step of a slice must be static, but that of {term} is traced. "
            f"Index with start + step * arange(n) instead.{at(user_source())}"
        )
    if (step := 1 if term.step is None else operator.index(term.step)) == 0:
        raise ValueError("slice step cannot be zero")
    if is_traced(term.start) or is_traced(term.stop):
        return _traced_span(term, size, step)
    if not is_symbolic(size, term.start, term.stop):
        places = range(size)[term]
        return Span(places.start, count, step if count > 1 else 1) if (count := len(places)) else Span(0, 0)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def fitted(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        return maximum(bound + size, low) if (bound := as_size(bound)) < 0 else minimum(bound, high)

    start, stop = map(fitted, (term.start, term.stop), (low, high)[:: 1 if step > 0 else -1])
    if depends_on_data(count := count_steps(start, stop, step)) and count.is_periodic:
        # Whether a remainder is zero cannot be settled while tracing, whereas a length of its own may be anything.
        count = length_of(scalar(count, dtypes.int32), lesser(size, greatest(count.terms)))
        return Span(scalar(start, dtypes.int32), count, step)
    return Span(start, count, step) if count != 0 else Span(0, 0)


def _traced_span(term: slice, size: Any, step: int) -> Span:
    """Its length depends on data, and is at most that of the whole axis."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def fitted(bound: Any, default: Any) -> Array:
        if not isinstance(bound, Array):
            bound = default if bound is None else bound if type(bound) is Size else max(min(bound, 2**31 - 1), -(2**31))
            return scalar(default, dtypes.int32) if bound is default else fitted(scalar(bound, dtypes.int32), None)
        if bound.ndim:
            raise TypeError(f"A bound of a slice must be one integer, not {bound.type}.{at(user_source())}")
        bound = as_position(bound)
        return convert(clamp(select(lt(bound, 0), add(bound, size), bound), low, high), dtypes.int32)

    start, stop = map(fitted, (term.start, term.stop), (low, high)[:: 1 if step > 0 else -1])
    count = div(max_(add(mul(sub(stop, start), 1 if step > 0 else -1), abs(step) - 1), 0), abs(step))
    first = start if is_traced(term.start) else span_of(slice(term.start, None, step), size).start
    return Span(first, length_of(count, count_steps(0, size, abs(step))), step)
