"""Tracing a function without running it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import is_array_like, type_of
from murni.core.printing import format_graph
from murni.core.sizes import as_size
from murni.core.skeleton import FlatFunction, Skeleton, split_leaves
from murni.core.staging import stage
from murni.core.tracing import Tracer
from murni.core.types import ArrayType
from murni.transforms.arguments import Function, Selection, argument_paths, like, user_facing


class ShapeDtypeStruct:
    """A shape and a dtype, standing in for an array."""

    __slots__ = ("dtype", "shape", "sharding", "weak_type")

    def __init__(self, shape: Sequence[int], dtype: Any, *, sharding: Any = None, weak_type: bool = False) -> None:
        if dtype is None:
            raise ValueError("ShapeDtypeStruct needs a dtype, not None.")
        self.shape, self.dtype, self.sharding, self.weak_type = tuple(shape), np.dtype(dtype), sharding, weak_type

    @classmethod
    def like(cls, x: Any) -> "ShapeDtypeStruct":
        """The description of an array, of a number, or of anything with a shape and a dtype."""
        model = x if _is_description(x) else type_of(x)
        sharding = getattr(x, "sharding", None) if not isinstance(x, Tracer) else None
        return cls(model.shape, model.dtype, sharding=sharding, weak_type=getattr(model, "weak_type", False))

    def update(self, **changes: Any) -> "ShapeDtypeStruct":
        """A copy with another `shape`, `dtype`, `sharding` or `weak_type`."""
        return type(self)(**{name: getattr(self, name) for name in ShapeDtypeStruct.__slots__} | changes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(map(as_size, self.shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a shape without axes.")
        return self.shape[0]

    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.weak_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        weak = ", weak_type=True" * self.weak_type
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={dtypes.name(self.dtype)}{weak})"


def describe(type: ArrayType) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(type.shape, type.dtype, weak_type=type.weak)


def _is_description(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic) or is_array_like(leaf):
        return False
    return (
        isinstance(getattr(leaf, "shape", None), tuple | list)
        and getattr(leaf, "dtype", dtypes.float0) != dtypes.float0
    )


def _described_type(leaf: Any) -> ArrayType:
    return ArrayType(leaf.shape, dtypes.explicit(leaf.dtype), getattr(leaf, "weak_type", False))


def abstract_split(values: Any) -> tuple[list[ArrayType], Skeleton]:
    """Like `split`, but gives types, and accepts anything with a shape and a dtype in place of an array."""
    leaves, structure = tree.flatten(values)
    _, skeleton = split_leaves(structure.unflatten([0 if _is_description(leaf) else leaf for leaf in leaves]))
    types = [type_of(leaf) if is_array_like(leaf) else _described_type(leaf) for leaf in skeleton.at_arrays(leaves)]
    return types, skeleton


class Traced:
    """A function, traced for arguments like these. It prints as its graph, whose first inputs are the `captured`."""

    def __init__(self, function: Function, static: Selection, args: Any, kwargs: Any, name: str) -> None:
        types, arguments = abstract_split(static.hide(args, kwargs))
        flat = FlatFunction(static.call(function), arguments)
        self.graph, self.captured = stage(flat, types, name, lambda: argument_paths(function, arguments))
        self.results = flat.out

    @property
    def out_info(self) -> Any:
        """The result, with a ShapeDtypeStruct for each array."""
        return self.results.fill(map(describe, self.graph.output_types))

    def __repr__(self) -> str:
        return format_graph(self.graph)


@user_facing
def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
    """The result of `fun`, with a ShapeDtypeStruct for each array. Nothing is computed."""
    return Traced(fun, Selection(fun, ()), args, kwargs, "eval_shape").out_info


def make_jaxpr(fun: Function, static_argnums: int | Sequence[int] = (), return_shape: bool = False) -> Function:
    """A function that gives the graph of `fun` for its arguments, and with `return_shape` its result's shapes too."""
    static = Selection(fun, static_argnums)

    @like(fun)
    def trace(*args: Any, **kwargs: Any) -> Any:
        traced = Traced(fun, static, args, kwargs, "make_jaxpr")
        return (traced, traced.out_info) if return_shape else traced

    return trace
