"""PyTorch's ATen operators as functions of Murni arrays, one family a file. Nothing here needs PyTorch.

Each takes the arguments of its ATen schema, and gives PyTorch's values, dtypes and gradients. It is an attribute of
this package under its own name: `aten.linear(x, weight, bias)`. Overloads that share a signature share a function, and
`lookup("aten.max.dim").__name__` says which one serves an overload. Random ones take a keyword `key`.
"""

from murni.torch.aten import (  # noqa: F401 (Each family registers its operators.)
    _activations,
    _arithmetic,
    _attention,
    _backward,
    _complex,
    _convolution,
    _counting,
    _creation,
    _ctc,
    _distances,
    _embedding,
    _indexing,
    _linalg,
    _logic,
    _losses,
    _normalisation,
    _ordering,
    _packing,
    _padding,
    _pooling,
    _products,
    _random,
    _recurrent,
    _reductions,
    _resampling,
    _scattering,
    _shapes,
    _slicing,
    _storage,
    _triangles,
    _unary,
    _warping,
)
from murni.torch.aten._registry import BUILT_IN, Operator, lookup, names, register

__all__ = ["lookup", "names", "register"]


def __getattr__(name: str) -> Operator:
    if name not in BUILT_IN:
        raise AttributeError(f"murni.torch.aten has no operator {name!r}. Its names() lists those that it has.")
    return BUILT_IN[name]


def __dir__() -> list[str]:
    return [*__all__, *BUILT_IN]
