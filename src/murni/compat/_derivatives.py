"""`jax.custom_derivatives`."""

import functools
from typing import Any

from murni.compat._jaxprs import eval_jaxpr, trace_closed
from murni.compat._views import PRIMITIVES
from murni.core import dtypes, tree
from murni.core.array import Array, as_array, is_array_like, is_python_scalar
from murni.core.lists import cut, drop, keep, merge
from murni.core.skeleton import split
from murni.transforms.arguments import Function, Selection, user_facing
from murni.transforms.autodiff.gradients import public_tangent
from murni.transforms.custom import derivatives
from murni.transforms.custom.derivatives import CustomVJPPrimal, SymbolicZero
from murni.transforms.diagnostics.nans.watching import is_transforming

__all__ = [
    "CustomVJPPrimal", "SymbolicZero", "closure_convert", "custom_gradient", "custom_jvp", "custom_jvp_call_p",
    "custom_vjp", "custom_vjp_primal_tree_values", "zero_from_primal",
]  # fmt: skip

custom_jvp_call_p = PRIMITIVES["custom_jvp_call_p"]


def _keeping_numbers(cls: Any) -> Any:
    """Outside transformations, a Python number that the function returns, or passes through, is then still one."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_transforming():
            return cls.__call__(self, *args, **kwargs)
        given: dict[int, tuple[Array, Any]] = {}

        def converted(leaf: Any) -> Any:
            array = as_array(leaf) if is_array_like(leaf) else leaf
            if is_python_scalar(leaf):
                given[id(array)] = array, leaf
            return array

        args, _ = self.nondiff.map(
            lambda x: x, lambda x: tree.tree_map(converted, x), self._positional(args, kwargs), {}
        )
        return tree.tree_map(lambda leaf: given[id(leaf)][1] if id(leaf) in given else leaf, self.fun(*args))

    return type(cls.__name__, (cls,), {"__call__": user_facing(call), "__doc__": cls.__doc__, "__module__": __name__})


custom_jvp, custom_vjp = _keeping_numbers(derivatives.custom_jvp), _keeping_numbers(derivatives.custom_vjp)


def closure_convert(fun: Function, *example_args: Any) -> tuple[Function, list[Any]]:
    """A version of `fun` that takes the traced floating values it closes over as last arguments, and those values."""
    closed, traced = trace_closed(fun, Selection(fun, ()), example_args, {})
    hoisted = [dtypes.is_inexact(value.dtype) for value in closed.consts]
    others = drop(closed.consts, hoisted)

    def converted(*values: Any) -> Any:
        args, given = cut(values, len(example_args))
        arrays = split(args)[0]
        found = [array.type.strong for array in arrays]
        if found != [var.type.strong for var in closed.jaxpr.invars] or len(given) != sum(hoisted):
            raise TypeError(
                f"This function was converted for {closed.in_avals} and {sum(hoisted)} hoisted values, "
                f"but got {found} and {len(given)}."
            )
        return traced.results.fill(eval_jaxpr(closed.jaxpr, merge(hoisted, given, others), *arrays))

    return converted, keep(closed.consts, hoisted)


def custom_gradient(fun: Function) -> Any:
    """From a function that returns (result, function from its cotangent to the arguments'), one with that gradient."""

    def forward(*args: Any) -> tuple[Any, Any]:
        result, pull = fun(*args)

        def per_argument(cotangent: Any) -> tuple[Any, ...]:
            found = pull(cotangent)
            is_wrapped = isinstance(found, tuple | list) and tree.flatten(tuple(found))[1] == tree.flatten(args)[1]
            return tuple(found) if is_wrapped or len(args) > 1 else (found,)

        closed, traced = trace_closed(per_argument, Selection(fun, ()), (result,), {})
        return result, (closed.consts, lambda *arrays: traced.results.fill(closed.jaxpr.graph(*arrays)))

    def backward(saved: Any, cotangent: Any) -> Any:
        consts, pull = saved
        return pull(*consts, *split(cotangent)[0])

    wrapped = custom_vjp(functools.wraps(fun)(lambda *args: fun(*args)[0]))
    wrapped.defvjp(forward, backward)
    return wrapped


def custom_vjp_primal_tree_values(values: Any) -> Any:
    return tree.tree_map(lambda primal: primal.value, values)


def zero_from_primal(val: Any, symbolic_zeros: bool = False) -> Any:
    arrays, skeleton = split(val)
    return skeleton.fill(SymbolicZero(x.type) if symbolic_zeros else public_tangent(None, x.type) for x in arrays)
