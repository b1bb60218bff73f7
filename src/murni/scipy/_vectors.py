"""A tree of arrays as one vector, for solvers that take steps in it."""

from collections.abc import Callable
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.core.skeleton import split
from murni.core.source import at, user_source
from murni.numpy.linalg._operands import inexact
from murni.primitives.elementwise import convert
from murni.primitives.shapes import full, reshape
from murni.primitives.slicing import concatenate, slice_axis


def flat(tree: Any) -> Array:
    """All elements of the tree, in their common floating dtype."""
    arrays = split(tree)[0]
    if not arrays:
        return full((0,), 0, dtypes.default_float())
    return concatenate([reshape(x, (x.size,)) for x in inexact(*arrays)], 0)


def unflattener(tree: Any) -> Callable[[Array], Any]:
    """The inverse of `flat` for trees like this one. Integer leaves come back as floats."""
    arrays, skeleton = split(tree)
    types = [x.type for x in arrays]

    def unflatten(vector: Array) -> Any:
        pieces, start = [], 0
        for type in types:
            piece = reshape(slice_axis(vector, 0, start, start := start + type.size), type.shape)
            pieces.append(convert(piece, dtypes.to_inexact(type.dtype)))
        return skeleton.fill(pieces)

    return unflatten


def require_like(what: str, found: Any, expected: Any) -> None:
    """Raise unless two trees have the same structure and shapes."""
    (ours, skeleton), (theirs, wanted) = split(found), split(expected)
    if skeleton.structure != wanted.structure or [x.shape for x in ours] != [x.shape for x in theirs]:
        got, needed = skeleton.fill(x.type for x in ours), wanted.fill(x.type for x in theirs)
        raise ValueError(f"{what} is {got}, but must be shaped like {needed}. Make them agree.{at(user_source())}")
