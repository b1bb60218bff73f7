"""The checks of `jax_numpy_dtype_promotion` and `jax_numpy_rank_promotion`.

They wrap the operators and the functions of `jax.numpy` once either option is set, and so cost other programs nothing.
"""

import functools
import pkgutil
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

import murni
from murni.compat import _call_forms
from murni.core import dtypes, errors, settings
from murni.core.array import Array, is_array_like, type_of
from murni.core.dtypes import TypePromotionError
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.transforms.arguments import Function
from murni.transforms.guards.ownership import package_of

_OPERATORS = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_COMPARISONS = "eq ge gt le lt ne"
_ELEMENTWISE = """
    add allclose arctan2 atan2 bitwise_and bitwise_or bitwise_xor copysign divide divmod equal float_power floor_divide
    fmax fmin fmod gcd greater greater_equal heaviside hypot isclose lcm left_shift less less_equal logaddexp logaddexp2
    maximum minimum mod multiply nextafter not_equal pow power remainder right_shift subtract true_divide
"""
_PRODUCTS = "append convolve correlate cross dot inner kron matmul outer tensordot vdot"
_JOINS = "column_stack concat concatenate dstack hstack stack vstack"
# For each function: its operands that share a dtype, and those that broadcast.
_NONE, _TWO = slice(0), slice(2)
_FUNCTIONS = {
    **dict.fromkeys(_ELEMENTWISE.split(), (_TWO, _TWO)),
    **dict.fromkeys(_PRODUCTS.split(), (_TWO, _NONE)),
    **dict.fromkeys(_JOINS.split(), (slice(1), _NONE)),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), (_NONE, _TWO)),
    **dict.fromkeys(("einsum", "promote_types", "result_type"), (slice(None), _NONE)),
    "clip": (slice(3), slice(3)),
    "where": (slice(1, 3), _NONE),
}
CHECKED: dict[str, Function] = {}  # What replaces them in `jax.numpy`.


def _types(operands: Sequence[Any]) -> list[ArrayType]:
    found = []
    for x in operands:
        if isinstance(x, list | tuple):
            found += _types([item for item in x if isinstance(item, Array | np.ndarray)])
        elif is_array_like(x):
            found.append(type_of(x))
        elif isinstance(x, np.dtype | type):
            found.append(ArrayType((), *murni.dtypes.result_type(x, return_weak_type_flag=True)))
    return found


def _check_dtypes(name: str, operands: list[ArrayType]) -> None:
    """Only a weak type may give way, and only to a type of its own kind or a higher one."""
    strong = {type.dtype for type in operands if not type.weak}
    if len(strong) > 1 or (strong and dtypes.promote(*((x.dtype, x.weak) for x in operands))[0] not in strong):
        raise TypePromotionError(
            f"{name}: the dtypes {[dtypes.name(x.dtype) for x in operands]} have no available implicit dtype promotion "
            f"path when jax_numpy_dtype_promotion=strict. Convert one with .astype.{at(user_source())}"
        )


def _check_ranks(name: str, operands: list[ArrayType], mode: str) -> None:
    if len({x.ndim for x in operands} - {0}) > 1:
        message = (
            f"{name}: the shapes {[x.shape for x in operands]} could not be broadcast together without rank promotion, "
            f"and jax_numpy_rank_promotion={mode}. Add the missing axes, as in x[None]."
        )
        if mode == "raise":
            raise ValueError(message + at(user_source()))
        errors.warn(UserWarning, message)


class _Checked:
    """A function that first checks the operands that a program, and not Murni itself, gives it."""

    def __init__(self, function: Function, name: str, promoted: slice, broadcast: slice) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name, self._promoted, self._broadcast = function, name, promoted, broadcast

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"jax.numpy:{self._name}",)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (options := dict(settings.current().extra)) and package_of(sys._getframe(1)) != "murni":
            is_integer_power = "pow" in self._name and type(args[-1]) is int
            if "jax_numpy_dtype_promotion" in options and not is_integer_power:
                _check_dtypes(self._name, _types(args[self._promoted]))
            if mode := options.get("jax_numpy_rank_promotion"):
                _check_ranks(self._name, _types(args[self._broadcast]), mode)
        return self._function(*args, **kwargs)


@functools.cache
def start_checking() -> None:
    reflected = [f"r{name}" for name in _OPERATORS.split()]
    for name in [*_OPERATORS.split(), *reflected, *_COMPARISONS.split(), "matmul", "rmatmul"]:
        method = f"__{name}__"
        setattr(Array, method, _Checked(getattr(Array, method), name, _TWO, _NONE if "matmul" in name else _TWO))
    for name, operands in _FUNCTIONS.items():
        CHECKED[name] = _Checked(getattr(_call_forms, name, getattr(murni.numpy, name)), name, *operands)
    if loaded := sys.modules.get("jax.numpy"):
        vars(loaded).update(CHECKED)
