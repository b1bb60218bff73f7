"""Sparse arrays that are made from nothing: empty, identity and random ones."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from murni import lax, random
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.core.types import Shape
from murni.lax._common import require, sizes_of
from murni.primitives.elementwise import convert, select
from murni.primitives.shapes import full, reshape
from murni.sparse._arrays import BCOO, JAXSparse
from murni.sparse._conversion import from_bcoo, index_type
from murni.sparse._entries import Entries, assemble, counter, numbers, put, ranked, unravelled
from murni.sparse._layouts import bcoo_sort_indices, check_layout, with_layout
from murni.sparse._patterns import folding
from murni.transforms.batching.vmap import vmap

# Up to this many places, or this many for each entry, distinct ones are drawn by shuffling them all, as JAX does.
_SHUFFLED, _SHUFFLED_PER_ENTRY = 2**20, 16


def _in_format(mat: BCOO, sparse_format: str) -> JAXSparse:
    require(sparse_format in ("bcoo", "bcsr"), f"sparse_format is 'bcoo' or 'bcsr', not {sparse_format!r}.", ValueError)
    return mat if sparse_format == "bcoo" else from_bcoo(mat)


def _parts(shape: Shape, n_batch: int, n_dense: int) -> tuple[Shape, Shape, Shape]:
    check_layout(len(shape), n_batch, n_dense)
    require(all(size >= 0 for size in shape), f"The shape {shape} has a negative size.", ValueError)
    return shape[:n_batch], shape[n_batch : len(shape) - n_dense], shape[len(shape) - n_dense :]


def empty(
    shape: Sequence[int],
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    nse: int = 0,
    n_batch: int = 0,
    n_dense: int = 0,
) -> Any:
    """An array of zeros, with `nse` entries of padding."""
    batch, sizes, dense = _parts(sizes_of(shape), n_batch, n_dense)
    with folding(()):
        valid = full((*batch, nse), False, dtypes.bool_)
        found = Entries(jnp.zeros(valid.shape + dense, dtype), [numbers(valid.shape)] * len(sizes), valid)
        return _in_format(assemble(found, batch + sizes + dense, index_type(index_dtype), True, True), sparse_format)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    n_batch: int = 0,
    n_dense: int = 0,
) -> Any:
    """An N x M matrix with ones on its diagonal `k`."""
    shape, k = sizes_of((N, N if M is None else M)), operator.index(k)
    _parts(shape, n_batch, n_dense)
    row, column = min(max(-k, 0), shape[0]), min(max(k, 0), shape[1])
    with folding(()):
        steps = convert(numbers((min(shape[0] - row, shape[1] - column),)), counter(*shape))
        found = Entries(jnp.ones(steps.shape, dtype), [steps + row, steps + column], steps >= 0)
        mat = assemble(found, shape, index_type(index_dtype), True, True)
        return _in_format(with_layout(mat, n_batch, n_dense), sparse_format)


def _random_places(key: Array, sizes: Shape, nse: int, unique: bool) -> list[Array]:
    size = math.prod(sizes)
    if not nse or not sizes:
        return [numbers((nse,))] * len(sizes)
    if size <= max(_SHUFFLED, _SHUFFLED_PER_ENTRY * nse) or (not unique and size < 2**31):
        return unravelled(random.choice(key, size, (nse,), replace=not unique), sizes)

    def draw(number: Any) -> list[Array]:
        keys = random.split(random.fold_in(key, number), len(sizes))
        return [random.randint(own, (nse,), 0, length, counter(length)) for own, length in zip(keys, sizes)]

    def repeats(coords: list[Array]) -> Array:
        order, first = ranked(coords, full((nse,), True, dtypes.bool_))
        return put(~first, order, nse)

    def redraw(state: Any) -> Any:  # No place is favoured, so the set is uniform.
        number, coords, repeated = state
        coords = [select(repeated, new, old) for new, old in zip(draw(number), coords)]
        return number + 1, coords, repeats(coords)

    coords = draw(0)
    return lax.while_loop(lambda state: state[2].any(), redraw, (1, coords, repeats(coords)))[1] if unique else coords


def random_bcoo(
    key: Array,
    shape: Sequence[int],
    *,
    dtype: Any = float,
    indices_dtype: Any = None,
    nse: Any = 0.2,
    n_batch: int = 0,
    n_dense: int = 0,
    unique_indices: bool = True,
    sorted_indices: bool = False,
    generator: Callable[..., Array] = random.uniform,
    **kwds: Any,
) -> BCOO:
    """`nse` entries at random places, or that share of all places if it is below 1.

    Their data is `generator(key, shape=..., dtype=dtype, **kwds)`.
    """
    batch, sizes, dense = _parts(sizes_of(shape), n_batch, n_dense)
    size = math.prod(sizes)
    count = math.ceil(nse * size) if 0 < nse < 1 else operator.index(nse)
    fits = 0 <= count <= size or (count > 0 and size > 0 and not unique_indices)
    require(fits, f"nse={nse} must be between 0 and the {size} places of the sparse axes.", ValueError)
    keys = random.split(key, 1 + math.prod(batch))
    data = generator(keys[0], shape=(*batch, count, *dense), dtype=dtype, **kwds)
    drawn = vmap(lambda own: _random_places(own, sizes, count, unique_indices))(keys[1:])
    coords = [reshape(x, (*batch, count)) for x in drawn]
    found = Entries(data, coords, full((*batch, count), True, dtypes.bool_))
    mat = assemble(
        found, batch + sizes + dense, index_type(int if indices_dtype is None else indices_dtype), False, unique_indices
    )
    return bcoo_sort_indices(mat) if sorted_indices else mat
