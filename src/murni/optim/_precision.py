"""Mixed precision: half-precision compute on full-precision weights."""

from collections.abc import Callable
from typing import Any

from murni import lax
from murni import numpy as jnp
from murni.core import dtypes, tree
from murni.core.array import Array, as_array
from murni.core.source import at, user_source
from murni.nn._containers import ARRAYS, own_array
from murni.nn._state import State
from murni.optim._base import filled_in, working_copy
from murni.optim._gating import all_finite
from murni.transforms.arguments import like, name_of
from murni.transforms.autodiff.gradients import vjp

_FLOAT16_SCALE = 2.0**15  # The largest power of two that float16 holds.
_BACK_OFF = 16
_ATTEMPTS = 7


def _lowered(values: Any, dtype: Any) -> Any:
    def lower(leaf: Any) -> Any:
        leaf = own_array(leaf)
        floating = isinstance(leaf, ARRAYS) and dtypes.KINDS.get(leaf.dtype) == "f"
        return as_array(leaf).astype(dtype) if floating else leaf

    return tree.tree_map(lower, values, is_leaf=lambda node: isinstance(node, State))


def mixed_value_and_grad(
    fun: Callable[..., Any], dtype: Any = dtypes.bfloat16, has_aux: bool = False, loss_scale: float | None = None
) -> Callable[..., Any]:
    """`value_and_grad(fun)`, with the floating arrays of all arguments but an `nn.State` cast to `dtype` for the call.

    The weights stay as they are, and the loss and gradients come back in at least float32. The backward pass runs
    on the loss times `loss_scale`, by default 2 ** 15 for float16 and none otherwise, so that small gradients
    survive. If it overflows, it runs again with a sixteenth of the scale, up to six times.
    """
    dtype = dtypes.explicit(dtype)
    if dtypes.kind(dtype) != "f":
        raise TypeError(f"Mixed precision computes in a floating type, such as bfloat16 or float16, not {dtype}.")
    if loss_scale is None and dtype == dtypes.float16:
        loss_scale = _FLOAT16_SCALE
    if loss_scale is not None and not loss_scale > 0:
        raise ValueError(f"loss_scale must be positive, not {loss_scale}.")

    @like(fun)
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = _lowered((args, kwargs), dtype)

        def loss(master: Any) -> tuple[Array, Any]:
            result = fun(_lowered(filled_in(master, params), dtype), *args, **kwargs)
            value, aux = result if has_aux else (result, None)
            if not isinstance(value, Array) or value.ndim or dtypes.kind(value.dtype) != "f":
                raise TypeError(
                    f"{name_of(fun)} must return one floating scalar. Average it, or set has_aux=True for extra "
                    f"results.{at(user_source())}"
                )
            return value.astype(dtypes.computed_in(value.dtype)), aux

        value, pull, aux = vjp(loss, working_copy(params), has_aux=True)
        gradients = pull(jnp.ones_like(value))[0] if loss_scale is None else _scaled(pull, value, params, loss_scale)
        return (value, aux) if has_aux else value, gradients

    return differentiated


def _scaled(pull: Callable[[Array], Any], value: Array, params: Any, first_scale: float) -> Any:
    """The gradient from the first scale at which it is finite. A loss that is not finite gets one attempt."""

    def attempt(carry: Any) -> Any:
        count, scale = carry[:2]
        gradients = tree.tree_map(lambda g: (g / scale).astype(g.dtype), pull(scale)[0])
        again = ~all_finite(gradients) & jnp.isfinite(value) & (count < _ATTEMPTS)
        return count + 1, scale / _BACK_OFF, again, gradients

    start = 1, jnp.asarray(first_scale, value.dtype), True, tree.tree_map(jnp.zeros_like, working_copy(params))
    return lax.while_loop(lambda carry: carry[2], attempt, start)[3]
