"""How the linear algebra functions take their arguments."""

from typing import Any

import ml_dtypes

from murni.core import dtypes
from murni.core.array import Array
from murni.lax.linalg._lapack import matrices
from murni.numpy._promotion import promote_inexact, strong


def inexact(*operands: Any) -> list[Array]:
    """The operands in their common floating or complex dtype."""
    return [*map(strong, promote_inexact(*operands))]


def stack_of(name: str, a: Any, square: bool = False) -> Array:
    """`a` as a stack of floating matrices."""
    return matrices(name, inexact(a)[0], square)


def epsilon(x: Array) -> float:
    return float(ml_dtypes.finfo(dtypes.real_part(x.dtype)).eps)
