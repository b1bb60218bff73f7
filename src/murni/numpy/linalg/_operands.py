"""How the linear algebra functions take their arguments."""

from typing import Any

import ml_dtypes

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.lax.linalg._lapack import matrices
from murni.primitives.elementwise import convert


def inexact(*operands: Any) -> list[Array]:
    """The operands in their common floating or complex dtype."""
    arrays = [as_array(operand) for operand in operands]
    dtype = dtypes.to_inexact(dtypes.promote(*((x.dtype, x.type.weak) for x in arrays))[0])
    return [convert(x, dtype) for x in arrays]


def stack_of(name: str, a: Any, square: bool = False) -> Array:
    """`a` as a stack of floating matrices."""
    return matrices(name, inexact(a)[0], square)


def epsilon(x: Array) -> float:
    return float(ml_dtypes.finfo(dtypes.real_part(x.dtype)).eps)
