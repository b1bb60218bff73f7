"""Cotangents that carry a mask, so that the unselected side of a `where` contributes exactly zero."""

from collections.abc import Callable
from typing import NamedTuple

from murni.core.array import Array


class Mask:
    """A boolean array that is computed only if some factor turns out to need it."""

    __slots__ = ("compute", "operands", "result")

    def __init__(self, compute: Callable[..., Array], *operands: "Mask") -> None:
        self.compute, self.operands = compute, operands
        self.result: Array | None = None

    @staticmethod
    def of(array: Array) -> "Mask":
        return Mask(lambda: array)

    def force(self) -> Array:
        pending = [self]
        while self.result is None:
            mask = pending[-1]
            if waiting := [operand for operand in mask.operands if operand.result is None]:
                pending += waiting
                continue
            if mask.result is None:
                mask.result = mask.compute(*(operand.result for operand in mask.operands))
            pending.pop()
        return self.result


class Cotangent(NamedTuple):
    """`value` is zero wherever `mask`, of the same shape, is false, and stays zero whatever multiplies it."""

    value: Array
    mask: Mask | None = None
