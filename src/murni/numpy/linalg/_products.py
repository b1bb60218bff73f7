"""Products and views, with the stricter signatures of the array API standard."""

from collections.abc import Sequence
from typing import Any

import murni.numpy as mnp
from murni.core.array import Array
from murni.core.sizes import estimate
from murni.numpy._promotion import promote


def matmul(x1: Any, x2: Any, /, *, precision: Any = None, preferred_element_type: Any = None) -> Array:
    """The matrix product."""
    return mnp.matmul(x1, x2, precision=precision, preferred_element_type=preferred_element_type)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, precision: Any = None, preferred_element_type: Any = None) -> Array:
    """The inner product along `axis`, with `x1` conjugated."""
    return mnp.vecdot(x1, x2, axis=axis, precision=precision, preferred_element_type=preferred_element_type)


def tensordot(
    x1: Any,
    x2: Any,
    /,
    *,
    axes: Any = 2,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Array:
    """The sum of products over the last `axes` of `x1` and the first of `x2`, or over two lists of axes."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return mnp.tensordot(x1, x2, axes, **options)


def outer(x1: Any, x2: Any, /) -> Array:
    """The outer product of two vectors."""
    x1, x2 = promote(x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, not {x1.type} and {x2.type}. Flatten them first.")
    return x1[:, None] * x2


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements along `axis`."""
    x1, x2 = promote(x1, x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(f"linalg.cross needs 3 elements along axis {axis}, not {x1.type} and {x2.type}. Pad them.")
    return mnp.cross(x1, x2, axis=axis)


def matrix_transpose(x: Any, /) -> Array:
    """`x` with its last two axes exchanged."""
    return mnp.matrix_transpose(x)


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """The diagonal of each matrix of a stack, `offset` places above the main one."""
    return mnp.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of `diagonal`."""
    return mnp.trace(x, offset, -2, -1, dtype)


def multi_dot(arrays: Sequence[Any], *, precision: Any = None) -> Array:
    """The product of a chain of matrices, in the cheapest order. The first and the last may be vectors."""
    chain = promote(*arrays) if len(arrays) else []
    count = len(chain)
    if count < 2 or any(x.ndim not in ((1, 2) if i in (0, count - 1) else (2,)) for i, x in enumerate(chain)):
        raise ValueError(
            f"multi_dot needs two or more matrices, or vectors at the ends, not {[x.type for x in chain]}."
        )
    sizes = [chain[0].shape[0] if chain[0].ndim == 2 else 1, *(x.shape[0] for x in chain[1:])]
    sizes = [*map(estimate, sizes), estimate(chain[-1].shape[1]) if chain[-1].ndim == 2 else 1]
    best = {(i, i + 1): (0, i) for i in range(count)}  # For each run of the chain: its cost, and where to cut it.
    for length in range(2, count + 1):
        for i in range(count - length + 1):
            j = i + length
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j)
            )

    def multiplied(i: int, j: int) -> Array:
        return chain[i] if j == i + 1 else multiplied(i, best[i, j][1]) @ multiplied(best[i, j][1], j)

    return multiplied(0, count)
