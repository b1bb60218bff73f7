"""Reaching Python from transformed code: callbacks with results, and checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, NumpyArray, adopt, as_array
from murni.core.errors import CheckError
from murni.core.primitive import Primitive
from murni.core.skeleton import split
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.primitives.base import Batched
from murni.primitives.control import stacked
from murni.primitives.effects import callback as flat_callback
from murni.primitives.effects import callback_p, fail_where, whole_factors
from murni.primitives.elementwise import not_
from murni.primitives.reductions import reduce
from murni.primitives.shapes import all_batched, reshape

Function = Callable[..., Any]

_ONE_AT_A_TIME = (None, "sequential", "sequential_unrolled")
_ALL_AT_ONCE = ("expand_dims", "broadcast_all", "legacy_vectorized")


def check(condition: Any, message: str, *values: Any) -> None:
    """Raise CheckError with `message.format(*values)` unless all of `condition` is true, also under `jit`.

    If the values are scalars or start with the axes of `condition`, the message shows them at the first failure.
    """
    condition, arrays = as_array(condition), [as_array(value) for value in values]
    if condition.dtype != dtypes.bool_ or not isinstance(message, str):
        raise TypeError(
            f"check takes a boolean condition and then a message, not {condition.type} and {message!r:.80}. "
            f"Compare the value with something.{at(user_source())}"
        )
    if any(array.ndim and array.shape[: condition.ndim] != condition.shape for array in arrays):
        condition = reduce(condition, "and", range(condition.ndim))
    fail_where(not_(condition), CheckError, message, *arrays)


def _flattened(callback: Function, declared: Any, args: Any, kwargs: Any) -> tuple[Function, Any, list[Array], Any]:
    """`callback` on flat lists, its result types, its operands, and the structure of its result."""
    (arrays, arguments), (leaves, structure) = split((args, kwargs)), tree.flatten(declared)
    if not callable(callback) or not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
        raise TypeError(
            "A callback needs a function, and then a tree of ShapeDtypeStruct or arrays that describes its result, "
            f"not {callback!r:.80} and {declared!r:.80}.{at(user_source())}"
        )

    def flat(*buffers: NumpyArray) -> list[Any]:
        args, kwargs = arguments.fill(map(adopt, buffers))
        result = callback(*args, **kwargs)
        if structure.cls in (tuple, list) and type(result) in (tuple, list):
            result = structure.cls(result)
        return structure.flatten_up_to(result) if leaves else tree.leaves(result)

    return flat, tuple(ArrayType(leaf.shape, dtypes.explicit(leaf.dtype)) for leaf in leaves), arrays, structure


def pure_callback(
    callback: Function, result_shape_dtypes: Any, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """Call a Python function without side effects on concrete arrays. It may be skipped or repeated.

    `vmap` calls it for each example, unless `vmap_method` asks for one call with a batch axis in front of every
    argument: of size one for the shared ones ("expand_dims"), or of the full size ("broadcast_all").
    """
    if vmap_method not in _ONE_AT_A_TIME + _ALL_AT_ONCE:
        raise ValueError(f"vmap_method must be one of {_ONE_AT_A_TIME + _ALL_AT_ONCE}, not {vmap_method!r}.")
    function, types, arrays, structure = _flattened(callback, result_shape_dtypes, args, kwargs)
    if vmap_method in _ONE_AT_A_TIME:
        return structure.unflatten(flat_callback(function, types, *arrays))
    return structure.unflatten(_vectorized_p.bind(*arrays, function=function, types=types, method=vmap_method))


def io_callback(callback: Function, result_shape_dtypes: Any, *args: Any, ordered: bool = False, **kwargs: Any) -> Any:
    """Call a Python function that has side effects: exactly once, and in program order whatever `ordered` says."""
    function, types, arrays, structure = _flattened(callback, result_shape_dtypes, args, kwargs)
    return structure.unflatten(flat_callback(function, types, *arrays, ordered=True))


def _infer(*_: ArrayType, function: Function, types: Sequence[ArrayType], method: str) -> list[ArrayType]:
    return list(types)


def _batch(operands: Sequence[Array], batched: Batched, function: Function, types: Any, method: str) -> Any:
    if method == "broadcast_all":
        operands = all_batched(operands, batched)
    elif method == "expand_dims":
        operands = [x if flag else reshape(x, (1, *x.shape)) for x, flag in zip(operands, batched)]
    types = tuple(stacked(type, batched.size) for type in types)
    return _vectorized_p.bind(*operands, function=function, types=types, method=method), [True] * len(types)


# A pure callback whose function takes whole batches.
_vectorized_p: Primitive = Primitive(
    "vectorized_callback",
    infer=_infer,
    evaluate=lambda *buffers, method, **params: callback_p.evaluate(np.array(True), *buffers, **params),
    jvp=callback_p.jvp,
    batch=_batch,
    factors=whole_factors(_infer),
    expand=lambda *operands, function, types, method: flat_callback(function, types, *operands),
    multiple=True,
)
