"""`linear_call`: a linear function whose author supplies its transpose."""

from collections.abc import Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Graph, without_effects
from murni.core.lists import Flags, cut, present
from murni.core.skeleton import FlatFunction, split
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.primitives.arithmetic import add
from murni.primitives.base import Batched
from murni.primitives.control import call_like
from murni.primitives.elementwise import convert
from murni.primitives.shapes import instantiate
from murni.transforms.arguments import Function, name_of, user_facing
from murni.transforms.autodiff.backward import linear_flags
from murni.transforms.autodiff.forward import Tangents, push_forward
from murni.transforms.batching.interpreter import batched_graph, raised, with_flags
from murni.transforms.batching.predication import predicated
from murni.transforms.control.carries import share_captures

# Operands: `residuals` values, and then the linear ones. `transposed` takes the same residuals, and then cotangents.
linear_call_p = call_like("linear_call")


@user_facing
def linear_call(fun: Function, fun_transpose: Function, residual_args: Any, linear_args: Any) -> Any:
    """`fun(residual_args, linear_args)`, which is linear in `linear_args`.

    Its transpose, which reverse mode uses, is `fun_transpose(residual_args, cotangent)`, and the transpose of that is
    `fun`. Derivatives by `residual_args` are those of `fun` as it is written.
    """
    (fixed, fixed_skeleton), (linear, skeleton) = split(residual_args), split(linear_args)
    forward = FlatFunction(fun, split((residual_args, linear_args))[1])
    staged = stage(forward, [x.type for x in fixed + linear], "linear_call")

    def backward(*values: Array) -> list[Array]:
        own, cotangents = cut(values, len(fixed))
        results, found = split(fun_transpose(fixed_skeleton.fill(own), forward.out.fill(cotangents)))
        if found.structure == skeleton.structure and len(results) == len(linear):
            results = [convert(y, x.dtype, x.type.weak) if y.type.weak else y for x, y in zip(linear, results)]
            if [y.type.strong for y in results] == [x.type.strong for x in linear]:
                return results
        raise TypeError(
            f"{name_of(fun_transpose)} returned {found.fill(y.type for y in results)}, but the linear arguments are "
            f"{skeleton.fill(x.type for x in linear)}. Make their structures and types equal.{at(user_source())}"
        )

    staged_transpose = stage(backward, [x.type for x in fixed] + staged[0].output_types, "linear_call")
    (body, transposed), captured = share_captures([staged, staged_transpose])
    params = {"body": body, "transposed": transposed, "residuals": len(captured) + len(fixed)}
    return forward.out.fill(linear_call_p.bind(*captured, *fixed, *linear, **params))


def _jvp(primals: Sequence[Array], tangents: Tangents, body: Graph, transposed: Graph, residuals: int) -> Any:
    results = linear_call_p.bind(*primals, body=body, transposed=transposed, residuals=residuals)
    (fixed, linear), (drift, given), quiet = cut(primals, residuals), cut(tangents, residuals), without_effects(body)
    moved: list[Any] = [None] * len(results)
    if any(present(given)):
        directions = [instantiate(t, x.type) for x, t in zip(linear, given)]
        moved = linear_call_p.bind(*fixed, *directions, body=quiet, transposed=transposed, residuals=residuals)
    if any(present(drift)):
        shares = push_forward(lambda *values: quiet(*values, *linear), fixed, drift)[1]
        moved = [b if a is None else a if b is None else add(a, b) for a, b in zip(moved, shares)]
    return results, [t if dtypes.is_inexact(x.dtype) else None for x, t in zip(results, moved)]


def _transpose(cotangents: Tangents, *operands: Any, body: Graph, transposed: Graph, residuals: int) -> Tangents:
    if any(linear_flags(operands[:residuals])):
        raise TypeError(f"linear_call has no transpose by a residual. Put it in linear_args.{at(user_source())}")
    given = map(instantiate, cotangents, body.output_types)
    results = linear_call_p.bind(*operands[:residuals], *given, body=transposed, transposed=body, residuals=residuals)
    return [x if flag else None for x, flag in zip([*operands[:residuals], *results], linear_flags(operands))]


def _batch(operands: Sequence[Array], batched: Batched, body: Graph, transposed: Graph, residuals: int) -> Any:
    """Each example has its own cotangent, so all that is linear is batched."""

    def flags_for(graph: Graph) -> Flags:
        return [*batched[:residuals], *[True] * (len(graph.inputs) - residuals)]

    forward, backward = (
        batched_graph(graph, with_flags(batched, flags_for(graph)), [True] * len(graph.outputs))[0]
        for graph in (body, transposed)
    )
    operands = raised(operands, batched, flags_for(body))
    results = linear_call_p.bind(*operands, body=forward, transposed=backward, residuals=residuals)
    return results, [True] * len(results)


def _predicate(*operands: Array, body: Graph, transposed: Graph, residuals: int) -> list[Array]:
    return linear_call_p.bind(
        *operands, body=predicated(body), transposed=predicated(transposed), residuals=residuals + 1
    )


linear_call_p.define(jvp=_jvp, transpose=_transpose, batch=_batch, predicate=_predicate)
