"""The sparse formats, as pytrees. `_methods` gives them their operators and methods."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from murni.core import dtypes, settings
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.source import at, user_source
from murni.core.types import ArrayType, Shape
from murni.lax._common import require, sizes_of
from murni.numpy import asarray
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import convert
from murni.primitives.indexing import as_position
from murni.primitives.shapes import broadcast_to, iota
from murni.tree_util import GetAttrKey, register_pytree_with_keys


class SparseEfficiencyError(ValueError):
    """A change of layout could take much more memory."""


class SparseEfficiencyWarning(UserWarning):
    """A change of layout could take much more memory, and was allowed."""


class JAXSparse:
    """The base of the sparse formats. The axes are batch axes, then sparse axes, then dense axes."""

    # The leaves tell the batch axes, and only the others are static. So `vmap` and `scan` can add and remove them.
    _leaves: ClassVar[tuple[str, ...]]
    _index_rank: ClassVar[int]  # Of `indices`, without the batch axes.
    _inner_shape: Shape
    data: Array
    indices: Array
    indices_sorted: bool
    unique_indices: bool
    __array_ufunc__ = None  # Makes `ndarray @ sparse` call our reflected operator.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        """The buffers, and what is static."""
        static = self._inner_shape, self.indices_sorted, self.unique_indices
        return tuple(getattr(self, name) for name in self._leaves), static

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Sequence[Any]) -> Self:
        """The inverse of `tree_flatten`. It checks nothing."""
        self = object.__new__(cls)
        self._inner_shape, self.indices_sorted, self.unique_indices = aux_data
        vars(self).update(zip(cls._leaves, children))
        return self

    def _with_data(self, data: Any) -> Self:
        leaves, static = self.tree_flatten()
        return self.tree_unflatten(static, [data, *leaves[1:]])

    def _mappable_axes(self) -> int:
        return self.n_batch

    @property
    def n_batch(self) -> int:
        count = len(self.indices.shape) - self._index_rank
        require(
            count >= 0,
            f"This {type(self).__name__} has lost its axis of entries: vmap and scan can only go over a batch axis. "
            "Give it one with n_batch=1, in fromdense or update_layout.",
            ValueError,
        )
        return count

    @property
    def n_sparse(self) -> int:
        raise NotImplementedError

    @property
    def n_dense(self) -> int:
        return len(self._inner_shape) - self.n_sparse

    @property
    def nse(self) -> int:
        """The number of entries stored for each element of the batch, with padding and duplicates."""
        return self.indices.shape[self.n_batch]

    @property
    def shape(self) -> Shape:
        return (*self.indices.shape[: self.n_batch], *self._inner_shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _sparse_shape(self) -> Shape:
        return self._inner_shape[: self.n_sparse]

    @property
    def _dense_type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    def block_until_ready(self) -> Self:
        for leaf in self.tree_flatten()[0]:
            leaf.block_until_ready()
        return self

    def __len__(self) -> int:
        require(self.ndim, "len() of a sparse array without axes. Use .size.")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            f"{self} is sparse, and this function takes dense arrays. Wrap the function in sparse.sparsify, "
            f"or convert the array with .todense().{at(user_source())}"
        )

    def __repr__(self) -> str:
        try:
            counts = [f", {name}={getattr(self, name)}" for name in ("n_batch", "n_dense") if getattr(self, name)]
            return f"{type(self).__name__}({self.dtype}{list(self.shape)}, nse={self.nse}{''.join(counts)})"
        except (AttributeError, TypeError, ValueError):  # The leaves of a pytree may be anything.
            return f"{type(self).__name__}{self.tree_flatten()[0]}"

    def _store(self, buffers: Sequence[Array], shape: Shape, inner: Sequence[Shape], flags: Sequence[bool]) -> None:
        """Each buffer must have the batch axes, or ones in their place, and then its `inner` shape."""
        n_batch = buffers[1].ndim - self._index_rank
        for name, x, own in zip(self._leaves, buffers, inner):
            fits = x.shape[n_batch:] == own and x.ndim == n_batch + len(own)
            require(
                fits and all(found in (1, size) for found, size in zip(x.shape[:n_batch], shape)),
                f"For the shape {shape} and the indices {buffers[1].type}, the {name} of a {type(self).__name__} must "
                f"have the shape {(*shape[:n_batch], *own)}, not {x.shape}.",
                ValueError,
            )
            require(name == "data" or dtypes.is_integer(x.dtype), f"The {name} must be integers, not {x.type}.")
            setattr(self, name, broadcast_to(convert(x, x.dtype), (*shape[:n_batch], *own)))
        self._inner_shape, self.indices_sorted, self.unique_indices = shape[n_batch:], *map(bool, flags)

    def _refuse_lost_data(self, index: Array, axis: int, in_use: Any = True) -> None:
        size, index = self.shape[axis], convert(as_position(index), dtypes.int64)
        holds_data = (self.data != 0).any(tuple(range(self.n_batch + 1, self.data.ndim)))
        message = (
            f"index {{}} is out of bounds for axis {axis} with size {size}. "
            "Only padding may be, and its data must be zero. Enlarge the shape, or set that data to zero."
        )
        fail_where(((index < -size) | (index >= size)) & holds_data & in_use, IndexError, message, index)


def _buffers(args: Any, names: Sequence[str], shape: Any) -> tuple[list[Array], Shape]:
    fits = isinstance(args, tuple | list) and len(args) == len(names)
    require(fits, f"A sparse array is made of the tuple ({', '.join(names)}). For a dense array, use fromdense.")
    require(all(size >= 0 for size in sizes_of(shape)), f"The shape {shape} has a negative size.", ValueError)
    return [asarray(x) for x in args], sizes_of(shape)


class BCOO(JAXSparse):
    """A batch of coordinate lists, from `(data, indices)`: [*batch, nse, *dense] and [*batch, nse, n_sparse].

    Entries at one place add up. An entry out of range is padding, and its data must be zero.
    `indices_sorted` and `unique_indices` are promises, which save work.
    """

    _leaves, _index_rank = ("data", "indices"), 2

    def __init__(self, args: Any, *, shape: Any, indices_sorted: bool = False, unique_indices: bool = False) -> None:
        (data, indices), shape = _buffers(args, self._leaves, shape)
        require(
            indices.ndim >= 2 and (first_dense := indices.ndim - 2 + indices.shape[-1]) <= len(shape),
            f"The indices {indices.type} do not suit the shape {shape}. Give them the shape [*batch, nse, n_sparse].",
            ValueError,
        )
        inner = [(indices.shape[-2], *shape[first_dense:]), indices.shape[-2:]]
        self._store([data, indices], shape, inner, [indices_sorted, unique_indices])
        for column in range(self.n_sparse) if settings.current().strict else ():
            self._refuse_lost_data(self.indices[..., column], self.n_batch + column)

    @property
    def n_sparse(self) -> int:
        return self.indices.shape[-1]


class BCSR(JAXSparse):
    """A batch of compressed rows, from `(data, indices, indptr)`.

    After the batch axes, their shapes are [nse, *dense], [nse] and [rows + 1].
    Row i has the entries from `indptr[i]` up to `indptr[i + 1]`, at the columns `indices`. Later ones are padding.
    """

    _leaves, _index_rank = ("data", "indices", "indptr"), 1
    indptr: Array

    def __init__(self, args: Any, *, shape: Any, indices_sorted: bool = False, unique_indices: bool = False) -> None:
        (data, indices, indptr), shape = _buffers(args, self._leaves, shape)
        require(
            0 < indices.ndim < len(shape),
            f"The indices {indices.type} do not suit the shape {shape}, which needs rows and columns after the batch.",
            ValueError,
        )
        nse, rows = indices.shape[-1], shape[indices.ndim - 1]
        inner = [(nse, *shape[indices.ndim + 1 :]), (nse,), (rows + 1,)]
        self._store([data, indices, indptr], shape, inner, [indices_sorted, unique_indices])
        if settings.current().strict:
            ends = as_position(self.indptr)
            disordered = (ends[..., 0] != 0) | (ends[..., 1:] < ends[..., :-1]).any(-1) | (ends[..., -1] > nse)
            fail_where(disordered, ValueError, f"indptr must start at 0, never decrease, and end by nse={nse}.")
            in_use = iota(dtypes.int32, self.indices.shape, self.n_batch) < ends[..., -1:]
            self._refuse_lost_data(self.indices, self.n_batch + 1, in_use)

    @property
    def n_sparse(self) -> int:
        return 2


def is_sparse(value: Any) -> bool:
    return isinstance(value, JAXSparse)


def _with_keys(mat: JAXSparse) -> tuple[list[Any], Any]:
    leaves, static = mat.tree_flatten()
    return list(zip(map(GetAttrKey, mat._leaves), leaves)), static


for _format in (BCOO, BCSR):
    register_pytree_with_keys(_format, _with_keys, _format.tree_unflatten, _format.tree_flatten)
