"""A custom derivative whose operands have been padded: its rule is traced at the real shapes, and padded too."""

from collections.abc import Sequence
from typing import Any

from murni.compiler.padding import Padder, rule
from murni.core.array import Array
from murni.core.graph import Graph, Op
from murni.core.lists import cut, keep, present, spread
from murni.core.types import ArrayType, Shape
from murni.primitives.control import custom_p
from murni.transforms.autodiff.forward import Tangents
from murni.transforms.custom.custom_calls import Backward, JvpRule, pullback_p


def _padded(
    outer: Padder, function: Any, types: Sequence[ArrayType], lengths: Sequence[Array], values: Sequence[Array | None]
) -> list[Any]:
    """`function` of the `values`, with the given real types. Both they and its results may include None."""
    given, flags, shapes = present(values), list[bool](), list[Shape]()

    def dense(*arrays: Array) -> list[Array]:
        flags.extend(present(results := function(spread(given, arrays))))
        shapes.extend(x.shape for x in keep(results, flags))
        return keep(results, flags)

    padder = Padder(outer.capacities, lengths, differentiated=True)
    results = padder.staged(dense, keep(types, given), keep(values, given))  # type: ignore[arg-type]
    return spread(flags, [padder.masked(x, shape, range(x.ndim)) for x, shape in zip(results, shapes)])


@rule(custom_p)
def _custom(padder: Padder, op: Op, *operands: Array, body: Graph, rule: JvpRule) -> list[Array]:
    lengths, types = [*padder.lengths.values()], [atom.type for atom in op.inputs]
    padder = Padder(padder.capacities, lengths, padder.differentiated)

    def joined(values: list[Any]) -> list[Any]:
        return [x for part in rule(*cut(values, len(types))) for x in part]

    def padded_rule(primals: Sequence[Array], tangents: Tangents) -> Any:
        own, primals = cut(primals, len(lengths))
        return cut(_padded(padder, joined, types * 2, own, [*primals, *tangents[len(own) :]]), len(body.outputs))

    return custom_p.bind(*lengths, *operands, body=padder.inner(body), rule=padded_rule)


@rule(pullback_p)
def _pullback(padder: Padder, op: Op, *operands: Array, backward: Backward, residuals: int, **params: Any) -> Any:
    lengths, types = [*padder.lengths.values()], [*(atom.type for atom in op.inputs[:residuals]), *params["types"]]
    padder = Padder(padder.capacities, lengths, padder.differentiated)

    def padded_backward(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
        own, saved = cut(saved, len(lengths))
        return _padded(padder, lambda values: backward(*cut(values, residuals)), types, own, [*saved, *cotangents])

    params["types"] = tuple(map(padder.type, params["types"]))
    return pullback_p.bind(*lengths, *operands, backward=padded_backward, residuals=len(lengths) + residuals, **params)
