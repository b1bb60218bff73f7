"""Finding the weight matrices of a model by path, and replacing them with computed weights or those with arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from murni.core import dtypes, tree
from murni.core.array import as_array
from murni.core.source import at, user_source
from murni.nn import _paths as paths
from murni.nn._compose import Stack
from murni.nn._containers import ARRAYS
from murni.nn._module import ComputedWeight, Module, Tied, dynamic_parts, walk, with_parts
from murni.transforms.shapes import eval_shape

T = TypeVar("T")
_SHORT_AXIS = 32  # An array of three axes or more that ends in a shorter one is taken for a convolution's kernel.


class Weight(NamedTuple):
    path: str
    value: Any  # An array or a computed weight.
    stack: tuple[int, ...]  # The leading sizes that count the layers of `Stack`s,
    shape: tuple[int, ...]  # and the rest.

    @property
    def matrices(self) -> tuple[int, ...]:
        """`shape` as that of one matrix, or of a batch of them."""
        return (self.shape[0], math.prod(self.shape[1:])) if self.shape[-1] < _SHORT_AXIS else self.shape


def _weights(node: Any, path: str, depth: int) -> Iterator[Weight]:
    if isinstance(node, (*ARRAYS, ComputedWeight)):
        array = eval_shape(merge, node) if isinstance(node, ComputedWeight) else node
        if sum(n > 1 for n in array.shape[depth:]) >= 2 and dtypes.kind(array.dtype) == "f":
            yield Weight(path, node, array.shape[:depth], array.shape[depth:])
    else:
        for name, part in dynamic_parts(node).items():
            if not (isinstance(node, Module) and name in node._buffers):
                yield from _weights(part, paths.join(path, name), depth + isinstance(node, Stack))


def find_weights(model: Any, patterns: Sequence[str], suits: Callable[[Weight], bool], kind: str) -> list[Weight]:
    """The floating matrices that suit, at or below these paths or anywhere. Each pattern must find such a `kind`."""
    found, chosen = [*filter(suits, _weights(model, "", 0))], set[str]()
    for pattern in patterns or ["**"]:
        if hits := set(filter(matches := paths.matcher(pattern, descendants=True), (own.path for own in found))):
            chosen |= hits
            continue
        parts = {path: part for path, part in walk(model) if matches(path)}
        if not parts:
            raise paths.no_match(pattern, [own.path for own in found])
        ties = (
            f" {path!r} is tied to {part.source!r}: name that." for path, part in parts.items() if type(part) is Tied
        )
        place = f"at {pattern!r}" if patterns else "in the model"
        raise ValueError(f"There is no {kind} {place}.{next(ties, '')}{at(user_source())}")
    return [own for own in found if own.path in chosen]


def replaced(node: T, values: dict[str, Any], path: str = "") -> T:
    """A copy with other values at exactly these paths."""
    if path in values:
        return values[path]
    children = dynamic_parts(node)
    new = {name: replaced(child, values, paths.join(path, name)) for name, child in children.items()}
    return with_parts(node, {name: child for name, child in new.items() if child is not children[name]})


def merge(model: T) -> T:
    """A copy of `model` with an array in the place of each computed weight: adapters are added, and codes decoded.

    Any pytree will do. Inside `jit` the arrays need not be stored, so this is also how a plain tree uses such weights.
    """

    def is_computed(node: Any) -> bool:
        return isinstance(node, ComputedWeight)

    return tree.tree_map(lambda x: as_array(x.compute()) if is_computed(x) else x, model, is_leaf=is_computed)
