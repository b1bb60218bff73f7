"""Between dense arrays, SciPy's matrices and the two formats."""

import math
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, from_numpy
from murni.core.dtypes import DType
from murni.core.errors import ConcretizationTypeError
from murni.core.sizes import as_size
from murni.core.tracing import Tracer, concrete_value
from murni.lax._common import require
from murni.numpy import asarray
from murni.primitives.elementwise import convert, elementwise
from murni.primitives.shapes import full, reshape
from murni.primitives.slicing import pad_axis
from murni.sparse._arrays import BCOO, BCSR, JAXSparse, is_sparse
from murni.sparse._entries import (
    Entries,
    add_at,
    assemble,
    batch_coords,
    coalesced,
    counter,
    entries,
    masked,
    packed,
    put,
    ranked,
    read_at,
    running,
    take,
    unravelled,
)
from murni.sparse._layouts import bcoo_sort_indices, check_layout, with_layout
from murni.sparse._patterns import folding, takes


def index_type(index_dtype: Any) -> DType:
    dtype = dtypes.explicit(dtypes.int32 if index_dtype is None else index_dtype)
    require(dtypes.is_integer(dtype), f"Indices must have an integer dtype, not {dtype}.")
    return dtype


def bcoo_fromdense(
    mat: Any, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCOO:
    """The elements of `mat` that are not zero, padded to `nse`. A traced `mat` needs `nse`."""
    x = asarray(mat)
    check_layout(x.ndim, n_batch, n_dense)
    require(
        nse is not None or concrete_value(x) is not None,
        f"The number of entries of a traced {x.type} array is not known. Pass nse, the most that it can have.",
        ConcretizationTypeError,
    )
    sizes, nse = x.shape[n_batch : x.ndim - n_dense], None if nse is None else as_size(nse)
    with folding([x]):
        rows = reshape(x, (*x.shape[:n_batch], math.prod(sizes), *x.shape[x.ndim - n_dense :]))
        position, valid = packed((rows != 0).any(tuple(range(n_batch + 1, rows.ndim))), nse, math.prod(sizes), True)
        found = Entries(take(rows, position), unravelled(position, sizes), valid)
        return assemble(found, x.shape, index_type(index_dtype), True, True)


@takes(BCOO)
def bcoo_todense(mat: BCOO) -> Array:
    """The array with all its zeros."""
    data, coords, valid = entries(mat)
    return add_at(data, [*batch_coords(valid.shape), *coords], mat.shape[: mat.ndim - mat.n_dense], valid.ndim)


# The identity, by which a function asks `sparsify` for a dense array.
todense_p = elementwise(
    "todense",
    lambda x: x,
    "biufc",
    tangents=[lambda t, *_: todense(t)],
    cotangents=[lambda c, x: c],
    expand=lambda x: x,
)


def todense(arr: Any) -> Array:
    """A sparse or dense array as a dense one, also inside `sparsify`."""
    if is_sparse(arr):
        return bcoo_todense(as_bcoo(arr))
    return todense_p(arr) if isinstance(arr, Tracer) else asarray(arr)


def sampled(x: Array, pattern: BCOO, padding: int = 0) -> Array:
    """The elements at the entries of `pattern` of `x`, which broadcasts to its shape. They broadcast to its data."""
    _, coords, valid = entries(pattern)
    coords = [*batch_coords(valid.shape), *coords]
    x = reshape(x, (1,) * (pattern.ndim - x.ndim) + x.shape)
    axes = [axis for axis in range(len(coords)) if x.shape[axis] != 1]
    x = reshape(x, (*(x.shape[axis] for axis in axes), *x.shape[len(coords) :]))
    return masked(read_at(x, [coords[axis] for axis in axes], range(len(axes)), valid.shape), valid, padding)


@takes(BCOO)
def bcoo_extract(sparr: BCOO, arr: Any, *, assume_unique: bool | None = None) -> BCOO:
    """The elements of the dense `arr` at the entries of `sparr`.

    Of duplicates only the first gets the element, unless `assume_unique`, which defaults to `sparr.unique_indices`.
    """
    x = asarray(arr)
    require(x.shape == sparr.shape, f"{x.type} must have the shape of {sparr}.", ValueError)
    data = sampled(convert(x, x.dtype), sparr)
    if not (sparr.unique_indices if assume_unique is None else assume_unique):
        order, first = ranked(*entries(sparr)[1:])
        data = masked(data, put(first, order, sparr.nse))
    return sparr._with_data(data)


def bcoo_from_scipy(mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> BCOO:
    """From any of SciPy's sparse matrices and arrays."""
    require(hasattr(mat, "tocoo"), f"from_scipy_sparse takes a SciPy sparse matrix, not a {type(mat).__name__}.")
    check_layout(mat.ndim, n_batch, n_dense)
    coo = mat.tocoo()
    coords: list[Array] = [
        from_numpy(x, counter(*coo.shape)) for x in getattr(coo, "coords", None) or (coo.row, coo.col)
    ]
    with folding(()):
        found = Entries(asarray(coo.data), coords, full((coo.nnz,), True, dtypes.bool_))
        unique = bool(coo.has_canonical_format)
        return with_layout(assemble(found, coo.shape, index_type(index_dtype), unique=unique), n_batch, n_dense)


@takes(BCSR)
def to_bcoo(self: BCSR) -> BCOO:
    """The same entries, each with its row."""
    ends = convert(self.indptr[..., 1:], counter(self.nse))
    rows = running(put(full(ends.shape, 1, counter(ends.shape[-1])), ends, self.nse))
    columns = BCOO.tree_unflatten((self._inner_shape[1:], False, False), [self.data, self.indices[..., None]])
    data, coords, valid = entries(columns)
    found = Entries(data, [rows, *coords], valid & (rows < ends.shape[-1]))
    return assemble(found, self.shape, self.indices.dtype, self.indices_sorted, self.unique_indices)


@takes(BCOO)
def from_bcoo(arr: BCOO) -> BCSR:
    """From a BCOO that has two sparse axes."""
    require(
        arr.n_sparse == 2,
        f"A BCSR has two sparse axes, but {arr} has {arr.n_sparse}. Change n_batch or n_dense.",
        ValueError,
    )
    ordered = bcoo_sort_indices(arr)
    _, (rows, _), valid = entries(ordered)
    lengths = put(convert(valid, counter(arr.nse)), rows, arr._sparse_shape[0])
    indptr = pad_axis(running(lengths), 0, arr.n_batch, 1, 0)
    indptr = convert(indptr, arr.indices.dtype) if arr.nse <= np.iinfo(arr.indices.dtype).max else indptr
    return BCSR.tree_unflatten(ordered.tree_flatten()[1], [ordered.data, ordered.indices[..., 1], indptr])


def as_bcoo(mat: JAXSparse) -> BCOO:
    return mat if isinstance(mat, BCOO) else to_bcoo(mat)  # type: ignore[arg-type]


def bcsr_fromdense(
    mat: Any, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCSR:
    """`bcoo_fromdense`, as compressed rows."""
    return from_bcoo(bcoo_fromdense(mat, nse=nse, n_batch=n_batch, n_dense=n_dense, index_dtype=index_dtype))


def bcsr_from_scipy(mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> BCSR:
    """From any of SciPy's sparse matrices and arrays."""
    return from_bcoo(bcoo_from_scipy(mat, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch))


@takes(BCSR)
def bcsr_todense(mat: BCSR) -> Array:
    """The array with all its zeros."""
    return bcoo_todense(to_bcoo(mat))


@takes(BCSR)
def bcsr_sum_duplicates(mat: BCSR, nse: int | None = None) -> BCSR:
    """`bcoo_sum_duplicates` for compressed rows."""
    return from_bcoo(coalesced(to_bcoo(mat), nse, may_drop=True))


def bcsr_extract(indices: Any, indptr: Any, mat: Any) -> Array:
    """The data of a BCSR with this pattern, taken from the dense `mat`."""
    x, indices = asarray(mat), asarray(indices)
    ones = full((*indices.shape, *x.shape[indices.ndim + 1 :]), True, dtypes.bool_)
    return sampled(x, to_bcoo(BCSR((ones, indices, indptr), shape=x.shape)))


def with_every_entry(x: Array) -> BCOO:
    """A dense array as a sparse one that stores its zeros too, so that they keep their derivatives."""
    whole = BCOO.tree_unflatten((x.shape, True, True), [x[None], full((1, 0), 0, dtypes.int32)])
    return with_layout(whole, 0, 0)
