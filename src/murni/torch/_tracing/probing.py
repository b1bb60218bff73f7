"""Running a module on inputs other than its example, without letting them reach a kernel that trusts its input."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from murni.core.array import Array
from murni.torch import aten
from murni.torch._errors import UnsupportedOperatorError
from murni.torch._tensors import dtype_of, to_array, to_tensor
from murni.torch._tracing.exporting import Axes
from murni.torch._tracing.repeats import MARK
from murni.torch._tracing.shims import MEANINGS

# An integer tensor in any other argument may be an index, an offset or a length.
_DATA = {"self", "other", "input", "tensors", "src", "source", "value", "values", "mat2"}
# These raise if one is out of range.
_CHECKING = ("index", "gather", "scatter", "take", "nll_loss", "embedding.", "_assert")


def resized(tensors: Sequence[torch.Tensor], axes: Axes, size: int) -> list[torch.Tensor]:
    result = list(tensors)
    for position, axis in axes:
        x = result[position]
        result[position] = x.index_select(axis, torch.zeros(size, dtype=torch.long, device=x.device))
    return result


def are_close(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    try:
        for x, y in zip(found, expected, strict=True):
            rounding = torch.finfo(y.dtype).eps ** 0.5 if y.is_floating_point() or y.is_complex() else 0
            scale = float(y.abs().nan_to_num(0, 0, 0).max()) if rounding and y.numel() else 0
            torch.testing.assert_close(x, y, rtol=0, atol=rounding * scale, equal_nan=True)
    except (AssertionError, ValueError):
        return False
    return True


@functools.cache
def _controls(operator: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments in which an integer tensor could make it read out of bounds."""
    if torch.Tag.pointwise in operator.tags or operator.__name__.startswith(_CHECKING):
        return []
    arguments = enumerate(operator._schema.arguments)
    return [(place, x.name) for place, x in arguments if x.name not in _DATA and "Tensor" in str(x.type)]


def _is_safe(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if operator.namespace not in ("aten", "prim", "prims"):
        return operator is MARK or not any(isinstance(x, torch.Tensor) for x in tree_leaves((args, kwargs)))
    controls = [args[place] if place < len(args) else kwargs.get(name) for place, name in _controls(operator)]
    return not controls or all(
        getattr(x, "dtype", None) not in (torch.int32, torch.int64) for x in tree_leaves(controls)
    )


def _for_murni(x: Any) -> Any:
    return to_array(x) if isinstance(x, torch.Tensor) else dtype_of(x) if isinstance(x, torch.dtype) else x


class Guarded(TorchDispatchMode):
    """An operator that could read out of bounds, as `embedding_bag` or an extension's can, runs in Murni instead."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:  # torch.cond compiles its branches.
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def guarded(function: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                with Guarded():
                    return function(*args, **kwargs)

            return call if callable(function) else function

        kwargs = kwargs or {}
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return operator(*map(guarded, args), **kwargs)
        operator = MEANINGS.get(str(operator), operator)
        if _is_safe(operator, args, kwargs):
            return operator(*args, **kwargs)
        if (function := aten.lookup(operator)) is None:
            if operator not in decomposition_table:
                raise UnsupportedOperatorError(str(operator))
            return guarded(decomposition_table[operator])(*args, **kwargs)
        omitted = [a.default_value for a in operator._schema.arguments[len(args) :] if not a.kwarg_only]
        args, kwargs = tree_map(_for_murni, ([*args, *omitted], kwargs))
        return tree_map_only(Array, to_tensor, function(*args, **kwargs))
