"""What reverse mode leaves in a graph for the search for NaNs."""

from murni.core import settings
from murni.core.array import Array
from murni.core.source import Source
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import ne


class Backward(Source):
    """The line of an operation in the backward pass. It equals the plain line."""

    __slots__ = ()


class ObservedNan(FloatingPointError):
    """A value that counts as a result holds a NaN."""


def observe(value: Array) -> None:
    """Count the scalar `value` as a result, although the user never gets it: the loss under `grad`."""
    if settings.current().nans:
        fail_where(ne(value, value), ObservedNan, "The value that is being differentiated is {}.", value)
