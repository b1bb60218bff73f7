"""What a loop carries when it runs backward: its carries' cotangents, and the sums of its constants'."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from murni.core.array import Array
from murni.core.lists import cut
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add
from murni.primitives.cotangents import Cotangent, Mask
from murni.primitives.elementwise import convert, or_
from murni.primitives.shapes import broadcast_to, total, zeros
from murni.transforms.backward import Cotangents, Form, for_summing, forms_of, pack, packed_types, summing_type, unpack

T = TypeVar("T")


class BackwardState:
    """As a flat list of arrays, in which half types are float32 so that no step's share is rounded away."""

    def __init__(self, sum_types: Sequence[ArrayType], carry_types: Sequence[ArrayType], last: Cotangents) -> None:
        self.sum_types, self.carry_types, self.last = sum_types, carry_types, last
        self.forms = [Form.PLAIN if form is Form.PLAIN else Form.MASKED for form in forms_of(last)]
        self.wanted = list(self.forms)

    def settled(self, trace: Callable[[], T]) -> T:
        """Trace the step again until every carry that it masks has room for a mask."""
        while True:
            traced = trace()
            if self.wanted == self.forms:
                return traced
            self.forms = list(self.wanted)

    @property
    def types(self) -> list[ArrayType]:
        return [*map(summing_type, self.sum_types), *packed_types([*map(summing_type, self.carry_types)], self.forms)]

    def _packed(self, carries: Cotangents) -> list[Array]:
        wide = [c and Cotangent(for_summing(c.value), c.mask) for c in carries]
        return pack(wide, [*map(summing_type, self.carry_types)], self.forms)

    def initial(self) -> list[Array]:
        return [zeros(summing_type(type)) for type in self.sum_types] + self._packed(self.last)

    def carries(self, state: Sequence[Array]) -> list[Cotangent | None]:
        return unpack(state[len(self.sum_types) :], self.forms)

    def advanced(self, state: Sequence[Array], to_constants: Cotangents, to_carries: Cotangents) -> list[Array]:
        self.wanted = [old if c and not c.mask else Form.MASKED for old, c in zip(self.forms, to_carries)]
        sums = [x if term is None else add(x, for_summing(term.value)) for x, term in zip(state, to_constants)]
        return sums + self._packed(to_carries)

    def results(self, state: Sequence[Array], incoming: Cotangents) -> tuple[Cotangents, Cotangents]:
        """The cotangents of the constants and of the initial carries, given all those that the loop received."""
        sums, _ = cut(state, len(self.sum_types))
        masks = [c.mask for c in incoming if c]
        is_asked = Mask(_any_of, *masks) if masks and all(masks) else None  # type: ignore[arg-type]

        def of_constant(x: Array, type: ArrayType) -> Cotangent:
            mask = is_asked and Mask(functools.partial(broadcast_to, shape=type.shape), is_asked)
            return Cotangent(convert(x, type.dtype, x.type.weak), mask)

        carries = [
            c and Cotangent(convert(c.value, type.dtype, c.value.type.weak), c.mask)
            for c, type in zip(self.carries(state), self.carry_types)
        ]
        return [*map(of_constant, sums, self.sum_types)], carries


def _any_of(*masks: Array) -> Array:
    return functools.reduce(or_, (total(mask, range(mask.ndim)) for mask in masks))
