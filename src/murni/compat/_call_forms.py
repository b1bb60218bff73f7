"""The older call forms and the further keywords that JAX's functions take."""

import functools
from collections.abc import Sequence
from typing import Any

import murni
from murni.compat._absent import refuse
from murni.compat._jaxprs import Jaxpr, interpret
from murni.compat._primitives import vmappables
from murni.compat._views import PRIMITIVES
from murni.core import tree
from murni.core.array import as_array
from murni.core.primitive import context
from murni.core.skeleton import split
from murni.core.staging import stage
from murni.transforms.arguments import Function, like


def _like(function: Function) -> Function:
    """Like `functools.wraps`, but the wrapper is pickled as a name of this module."""
    return functools.wraps(function, ("__name__", "__qualname__", "__doc__"))


def _with_keyword(function: Function, keyword: str, *accepted: Any) -> Function:
    """`function` with one more keyword, which has no effect. With `accepted`, any other value is refused."""

    @_like(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs and (value := kwargs.pop(keyword)) not in (accepted or [value]):
            refuse(f"{function.__name__}({keyword}={value!r})", f"Leave {keyword} out.")
        return function(*args, **kwargs)

    return call


grad, linear_transpose, value_and_grad, vjp = (
    _with_keyword(function, "reduce_axes", (), [])
    for function in (murni.grad, murni.linear_transpose, murni.value_and_grad, murni.vjp)
)
checkpoint = _with_keyword(murni.checkpoint, "concrete", False)
scan = _with_keyword(murni.lax.scan, "_split_transpose")


@_like(murni.lax.cond)
def cond(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 5 and not kwargs and not callable(args[1]) and callable(args[2]) and callable(args[4]):
        pred, true_operand, true_fun, false_operand, false_fun = args
        return murni.lax.cond(pred, lambda x, _: true_fun(x), lambda _, y: false_fun(y), true_operand, false_operand)
    return murni.lax.cond(*args, **kwargs)


@_like(murni.vmap)
def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Function:
    if sum_match:
        axis_name = object() if axis_name is None else axis_name
        fun = _summing(fun, out_axes, axis_name)
    mapped = murni.vmap(fun, in_axes, out_axes, axis_name, axis_size, spmd_axis_name)
    if not vmappables:
        return mapped

    @like(fun)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for leaf in tree.leaves((args, kwargs), lambda node: type(node) in vmappables):
            if type(leaf) in vmappables:
                refuse(f"vmap of a {type(leaf).__name__}", "It has rules from register_vmappable. Map its arrays.")
        return mapped(*args, **kwargs)

    return checked


def _summing(fun: Function, out_axes: Any, name: Any) -> Function:
    """`fun`, where a result whose axis is None is summed over the examples if it differs between them."""

    @like(fun)
    def reduced(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten(results := fun(*args, **kwargs))
        axes, trace = tree.broadcast_prefix(out_axes, results, lambda node: node is None), context.trace
        return structure.unflatten(
            murni.lax.psum(x, name) if axis is None and trace.owns(x) else x for x, axis in zip(leaves, axes)
        )

    return reduced


def tree_map(f: Function, tree: Any, *rest: Any, is_leaf: Any = None) -> Any:
    return murni.tree.map(f, tree, *rest, is_leaf=is_leaf)


@_like(murni.numpy.einsum)
def einsum(*args: Any, _dot_general: Function = murni.lax.dot_general, **kwargs: Any) -> Any:
    if _dot_general is murni.lax.dot_general:
        return murni.numpy.einsum(*args, **kwargs)
    leaves, skeleton = split(args)
    graph, _ = stage(lambda *xs: [murni.numpy.einsum(*skeleton.fill(xs), **kwargs)], [x.type for x in leaves])
    jaxpr = Jaxpr.of(graph)

    def apply(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if primitive is not PRIMITIVES["dot_general_p"]:
            return primitive.bind(*operands, **params)
        options = {"preferred_element_type": params["preferred_element_type"]}
        return _dot_general(*operands, params["dimension_numbers"], kwargs.get("precision"), **options)

    return as_array(interpret(jaxpr.eqns, dict(zip(jaxpr.invars, leaves)), jaxpr.outvars, apply)[0])


def local_devices(process_index: int | None = None, backend: str | None = None, host_id: int | None = None) -> Any:
    return murni.local_devices(process_index if host_id is None else host_id, backend)


def reshard(xs: Any, out_shardings: Any) -> Any:
    return murni.with_sharding_constraint(xs, out_shardings)
