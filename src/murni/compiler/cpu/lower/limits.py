"""A run-time limit on an axis, and how it passes from one array to another that holds the same elements."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from murni.compiler.cpu.graph.dot_instructions import word_dot_p
from murni.core.graph import Op, Var
from murni.core.types import Shape
from murni.primitives.products import dot_p
from murni.primitives.shapes import reshape_p


class Limit(NamedTuple):
    """The places i with `i * divisor < length * scale + shift`."""

    length: Var
    scale: int = 1
    shift: int = 0
    divisor: int = 1

    def _reduced(self) -> "Limit":
        shared = math.gcd(self.scale, self.divisor)
        return Limit(self.length, self.scale // shared, -(-self.shift // shared), self.divisor // shared)

    def plus(self, count: int) -> "Limit":
        return self._replace(shift=self.shift + count * self.divisor)

    def times(self, factor: int) -> "Limit":
        """It may have a few places too many."""
        shift = (self.shift + self.divisor - 1) * factor - (self.divisor - 1)
        return self._replace(scale=self.scale * factor, shift=shift)._reduced()

    def over(self, factor: int) -> "Limit":
        return self._replace(divisor=self.divisor * factor)._reduced()

    def covers(self, other: "Limit") -> bool:
        return self._replace(shift=0) == other._replace(shift=0) and self.shift >= other.shift


Limits = Mapping[int, Limit]  # By axis.


def union(first: Limits, second: Limits) -> Limits:
    pairs = ((axis, own, second[axis]) for axis, own in first.items() if axis in second)
    return {axis: x if x.covers(y) else y for axis, x, y in pairs if x.covers(y) or y.covers(x)}


def by_labels(limits: Limits, source: Sequence[Hashable], target: Sequence[Hashable]) -> Limits:
    found = {source[axis]: limit for axis, limit in limits.items() if source[axis] is not None}
    return {axis: found[label] for axis, label in enumerate(target) if label in found}


def reshaped(limits: Limits, old: Shape, new: Shape) -> Limits:
    """A limit survives on the first of the axes that merge or split."""
    firsts = {math.prod(new[:axis]): axis for axis, size in enumerate(new) if size > 1}
    found = {}
    for axis, limit in limits.items():
        if old[axis] > 1 and (own := firsts.get(math.prod(old[:axis]))) is not None:
            shared = math.gcd(old[axis], new[own])
            found[own] = limit.times(new[own] // shared).over(old[axis] // shared)
    return found


def _labels(op: Op) -> tuple[Sequence[Sequence[Hashable]], Sequence[Sequence[Hashable]]] | None:
    if op.primitive in (dot_p, word_dot_p):
        return op.params["labels"][:2], op.params["labels"][2:]
    if op.primitive.factors is None:
        return None
    return op.primitive.factors(*(atom.type for atom in op.inputs), **op.params)[:2]


def to_operand(op: Op, position: int, limits: Limits, result: int = 0) -> Limits:
    """Those of the limits on a result that pass to an operand along axes which the operation leaves as they are."""
    if op.primitive is reshape_p:
        return reshaped(limits, op.output.type.shape, op.inputs[0].type.shape)
    return by_labels(limits, labels[1][result], labels[0][position]) if limits and (labels := _labels(op)) else {}


def to_result(op: Op, position: int, limits: Limits) -> Limits:
    if op.primitive is reshape_p:
        return reshaped(limits, op.inputs[0].type.shape, op.output.type.shape)
    return by_labels(limits, labels[0][position], labels[1][0]) if limits and (labels := _labels(op)) else {}
