"""Splitting a pytree into its arrays and everything else. All transformations treat the rest as static."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from murni.core import tree as trees
from murni.core.array import Array, is_array_like
from murni.core.digits import as_argument
from murni.core.static import Static


class Skeleton(NamedTuple):
    """A pytree with its arrays taken out."""

    structure: trees.TreeDef
    statics: tuple[tuple[int, Static], ...]  # Each static leaf, after its position among the leaves.

    def leaves(self, arrays: Iterable[Any], keep_statics: bool = True) -> list[Any]:
        leaves = list(arrays)
        for position, static in self.statics:
            leaves.insert(position, static.value if keep_statics else None)
        return leaves

    def fill(self, arrays: Iterable[Any], keep_statics: bool = True) -> Any:
        """The pytree with `arrays` put back, and with None for its static leaves unless `keep_statics`."""
        return self.structure.unflatten(self.leaves(arrays, keep_statics))

    def at_arrays(self, per_leaf: Sequence[Any]) -> list[Any]:
        """Of one item for each leaf, those that belong to arrays."""
        skipped = {position for position, _ in self.statics}
        return [item for position, item in enumerate(per_leaf) if position not in skipped]

    def paths(self, prefix: str = "") -> list[str]:
        """The path of each array, for messages."""
        placeholders = self.structure.unflatten([object()] * self.structure.num_leaves)
        return self.at_arrays([prefix + trees.keystr(path) for path, _ in trees.leaves_with_paths(placeholders)])


def split_leaves(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays and numbers of `tree`, as they are, and the rest."""
    leaves, structure = trees.flatten(tree)
    arrays, statics = [], []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Array) or is_array_like(leaf):
            arrays.append(leaf)
        else:
            statics.append((position, Static(leaf)))
    return arrays, Skeleton(structure, tuple(statics))


def split(tree: Any) -> tuple[list[Array], Skeleton]:
    """The arrays and numbers of `tree` as Arrays, and the rest."""
    leaves, skeleton = split_leaves(tree)
    return [as_argument(leaf) for leaf in leaves], skeleton


class FlatFunction:
    """A function of pytrees as one from Arrays to a list of Arrays. A call leaves the result's skeleton in `out`."""

    out: Skeleton

    def __init__(self, function: Any, arguments: Skeleton) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, *arrays: Array) -> list[Array]:
        results, self.out = split(self.function(*self.arguments.fill(arrays)))
        return results
