"""Derivatives by sparse arguments, which are sparse arrays with the arguments' patterns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.core import tree
from murni.primitives.shapes import broadcast_to
from murni.sparse._arrays import is_sparse
from murni.transforms.arguments import Function, like
from murni.transforms.autodiff import gradients, jacobians

Argnums = int | Sequence[int]


class _Data(NamedTuple):
    """The values that are differentiated, in a type by which their derivatives can be found in any result."""

    values: list[Any]


def _with_pattern(argument: Any, derivative: Any) -> Any:
    """The axes of the function's result, which lead a Jacobian, become batch axes."""
    if not is_sparse(argument):
        return derivative
    leaves, static = argument.tree_flatten()
    leading = derivative.shape[: derivative.ndim - argument.data.ndim]
    return argument.tree_unflatten(static, [derivative, *(broadcast_to(x, leading + x.shape) for x in leaves[1:])])


def _by_data(transform: Callable[..., Function], fun: Function, argnums: Argnums, **options: Any) -> Function:
    """`transform` of `fun` as a function of the data of its sparse arguments."""

    @like(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        focused, chosen = gradients.focus(fun, argnums, args, kwargs)
        leaves, structure = tree.flatten(chosen[0] if isinstance(argnums, int) else chosen, is_sparse)

        def of_data(values: list[Any]) -> Any:
            whole = structure.unflatten([x._with_data(v) if is_sparse(x) else v for x, v in zip(leaves, values)])
            return focused(whole) if isinstance(argnums, int) else focused(*whole)

        def rebuilt(found: _Data) -> Any:
            return structure.unflatten(list(map(_with_pattern, leaves, found.values)))

        result = transform(lambda data: of_data(data.values), **options)(
            _Data([x.data if is_sparse(x) else x for x in leaves])
        )
        return tree.tree_map(
            lambda x: rebuilt(x) if isinstance(x, _Data) else x, result, is_leaf=lambda x: isinstance(x, _Data)
        )

    return differentiated


def grad(fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Function:
    """`murni.grad`, where the gradient by a sparse array is one with its pattern."""
    return _by_data(gradients.grad, fun, argnums, has_aux=has_aux, **kwargs)


def value_and_grad(fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Function:
    """`murni.value_and_grad`, with gradients as `grad` gives them."""
    return _by_data(gradients.value_and_grad, fun, argnums, has_aux=has_aux, **kwargs)


def jacfwd(fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Function:
    """`murni.jacfwd`. By a sparse array it is one with its pattern, and with the result's axes as batch axes."""
    return _by_data(jacobians.jacfwd, fun, argnums, has_aux=has_aux, **kwargs)


def jacrev(fun: Function, argnums: Argnums = 0, has_aux: bool = False, **kwargs: Any) -> Function:
    """`jacfwd`, in reverse mode."""
    return _by_data(jacobians.jacrev, fun, argnums, has_aux=has_aux, **kwargs)
