"""A whole pytree as one vector, for optimisers and solvers that want one."""

import dataclasses
from collections.abc import Callable
from typing import Any

from murni import lax
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.skeleton import Skeleton, split
from murni.core.types import ArrayType
from murni.primitives.elementwise import convert

__all__ = ["ravel_pytree"]


@dataclasses.dataclass(frozen=True)
class _Unravel:
    """Equal for equal trees, so that passing it to a jitted function does not trace again."""

    skeleton: Skeleton
    types: tuple[ArrayType, ...]
    vector: ArrayType

    def __call__(self, flat: Any) -> Any:
        flat, mixed = as_array(flat), len({type.dtype for type in self.types}) > 1
        if flat.shape != self.vector.shape or (mixed and flat.dtype != self.vector.dtype):
            raise TypeError(f"The tree was flattened to {self.vector}, so it cannot be rebuilt from {flat.type}.")
        pieces = lax.split(flat, [type.size for type in self.types])
        return self.skeleton.fill(
            convert(lax.reshape(piece, type.shape), type.dtype if mixed else flat.dtype)
            for piece, type in zip(pieces, self.types)
        )


def ravel_pytree(pytree: Any) -> tuple[Array, Callable[[Any], Any]]:
    """All arrays of a tree as one vector of their promoted dtype, and the function that rebuilds the tree from it.

    If the arrays had one dtype, that function takes a vector of any; else it restores the dtype of each.
    """
    arrays, skeleton = split(pytree)
    dtype = dtypes.promote(*((x.dtype, False) for x in arrays))[0] if arrays else dtypes.float32
    pieces = [convert(lax.reshape(x, (x.size,)), dtype) for x in arrays]
    flat = lax.concatenate(pieces, 0) if pieces else lax.full((0,), 0, dtype)
    return flat, _Unravel(skeleton, tuple(x.type.strong for x in arrays), flat.type)
