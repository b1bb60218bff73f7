"""The operators and methods of the sparse formats. Most are those of dense arrays, through `sparsify`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from murni import numpy as jnp
from murni.core.array import is_array_like
from murni.sparse import _conversion, _layouts
from murni.sparse._arrays import BCOO, BCSR, JAXSparse, is_sparse
from murni.sparse._entries import Entries, assemble, entries
from murni.sparse._patterns import takes
from murni.sparse._sparsify import sparsify


def _operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    sparse_function = sparsify(function)

    def method(self: JAXSparse, other: Any) -> Any:
        if not (is_sparse(other) or is_array_like(other)):
            return NotImplemented
        return sparse_function(other, self) if reflected else sparse_function(self, other)

    return method


def _iterate(self: JAXSparse) -> Iterator[Any]:
    return (_index(self, i) for i in range(len(self)))


def _index(self: JAXSparse, index: Any) -> Any:
    result = sparsify(operator.getitem)(self, index)  # A dense array gives an empty selection without reading.
    return result if is_sparse(result) else _conversion.with_every_entry(result)


def astype(self: JAXSparse, dtype: Any) -> Any:
    """The array in another dtype."""
    return sparsify(lambda x: x.astype(dtype))(self)


def reshape(self: JAXSparse, *shape: Any, **options: Any) -> Any:
    """As for a dense array."""
    return sparsify(lambda x: x.reshape(*shape, **options))(self)


def transpose(self: JAXSparse, axes: Sequence[int] | None = None) -> Any:
    """As for a dense array."""
    return sparsify(jnp.transpose)(self, axes)


def total(self: JAXSparse, *args: Any, **options: Any) -> Any:
    """As for a dense array. The result is sparse if it has axes."""
    return sparsify(jnp.sum)(self, *args, **options)


@takes(JAXSparse)
def sum_duplicates(self: JAXSparse, nse: int | None = None, remove_zeros: bool = True) -> Any:
    """`bcoo_sum_duplicates`, after dropping the entries that hold zero if `remove_zeros`."""
    mat = _conversion.as_bcoo(self)
    if remove_zeros:
        data, coords, valid = entries(mat)
        valid &= (data != 0).any(tuple(range(valid.ndim, data.ndim)))
        mat = assemble(Entries(data, coords, valid), mat.shape, mat.indices.dtype)
    mat = _layouts.bcoo_sum_duplicates(mat, nse)
    return mat if isinstance(self, BCOO) else _conversion.from_bcoo(mat)


_BINARY = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "matmul")}
_METHODS: dict[type, dict[str, Any]] = {
    JAXSparse: {
        **{f"__{name}__": _operator(function, False) for name, function in _BINARY.items()},
        **{f"__r{name}__": _operator(function, True) for name, function in _BINARY.items()},
        **{f"__{name}__": sparsify(getattr(operator, name)) for name in ("neg", "pos", "abs")},
        "__getitem__": _index,
        "__iter__": _iterate,
        "T": property(transpose, doc=""),
        "astype": astype,
        "reshape": reshape,
        "sum": total,
        "sum_duplicates": sum_duplicates,
        "transpose": transpose,
    },
    BCOO: {
        "from_scipy_sparse": staticmethod(_conversion.bcoo_from_scipy),
        "fromdense": staticmethod(_conversion.bcoo_fromdense),
        "sort_indices": _layouts.bcoo_sort_indices,
        "todense": _conversion.bcoo_todense,
        "update_layout": _layouts.bcoo_update_layout,
    },
    BCSR: {
        "from_bcoo": staticmethod(_conversion.from_bcoo),
        "from_scipy_sparse": staticmethod(_conversion.bcsr_from_scipy),
        "fromdense": staticmethod(_conversion.bcsr_fromdense),
        "to_bcoo": _conversion.to_bcoo,
        "todense": _conversion.bcsr_todense,
    },
}

for _class, _members in _METHODS.items():
    for _name, _member in _members.items():
        setattr(_class, _name, _member)
