"""What a loop carries when it runs backward: its carries' cotangents, and the sums of its constants'."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from murni.core.array import Array
from murni.core.types import ArrayType
from murni.primitives.cotangents import Cotangent
from murni.primitives.elementwise import convert
from murni.transforms.autodiff.backward import (
    Cotangents,
    Form,
    for_summing,
    forms_of,
    pack,
    packed_types,
    summed,
    summing_type,
    unpack,
)

T = TypeVar("T")


class BackwardState:
    """As a flat list of arrays, in which half types are float32 so that no step's share is rounded away."""

    def __init__(self, sum_types: Sequence[ArrayType], carry_types: Sequence[ArrayType], last: Cotangents) -> None:
        self.count, self.own_types = len(sum_types), [*sum_types, *carry_types]
        self.first = [*[None] * self.count, *last]
        self.forms = [Form.PLAIN] * self.count + [
            Form.PLAIN if f is Form.PLAIN else Form.MASKED for f in forms_of(last)
        ]
        self.wanted = list(self.forms)

    def settled(self, trace: Callable[[], T]) -> T:
        """Trace the step again until every value that it masks has room for a mask."""
        while True:
            traced = trace()
            if self.wanted == self.forms:
                return traced
            self.forms = list(self.wanted)

    @property
    def types(self) -> list[ArrayType]:
        return packed_types([*map(summing_type, self.own_types)], self.forms)

    def _packed(self, cotangents: Cotangents) -> list[Array]:
        wide = [c and Cotangent(for_summing(c.value), c.mask) for c in cotangents]
        return pack(wide, [*map(summing_type, self.own_types)], self.forms)

    def initial(self) -> list[Array]:
        return self._packed(self.first)

    def carries(self, state: Sequence[Array]) -> list[Cotangent | None]:
        return unpack(state, self.forms)[self.count :]

    def advanced(self, state: Sequence[Array], to_constants: Cotangents, to_carries: Cotangents) -> list[Array]:
        found = [*to_constants, *to_carries]
        self.wanted = [old if c and not c.mask else Form.MASKED for old, c in zip(self.forms, found)]
        sums = [
            summed(old, term, True) if old and term else old
            for old, term in zip(unpack(state, self.forms), to_constants)
        ]
        return self._packed([*sums, *to_carries])

    def results(self, state: Sequence[Array]) -> list[Cotangent | None]:
        """The cotangents of the constants, and then of the initial carries."""
        return [
            c and Cotangent(convert(c.value, type.dtype, c.value.type.weak), c.mask)
            for c, type in zip(unpack(state, self.forms), self.own_types)
        ]
