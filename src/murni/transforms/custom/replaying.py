"""A custom derivative whose graph is replayed at other sizes."""

import functools
from collections.abc import Sequence
from typing import Any

from murni.core.array import Array
from murni.core.errors import InconclusiveDimensionOperation
from murni.core.graph import Op
from murni.core.lists import cut, keep, present, spread
from murni.core.sizes.polynomials import Symbol
from murni.core.staging import stage
from murni.core.types import ArrayType
from murni.primitives.control import custom_p
from murni.transforms.custom.custom_calls import pullback_p
from murni.transforms.lengths import REPLAYED_RULES, replayed


def _replayed_rule(rule: Any, types: Sequence[ArrayType], values: dict[Symbol, Any], first: Any, second: Any) -> Any:
    """`rule(first, second)`. A custom derivative may close over symbolic sizes, so it is traced with those too."""
    given, flags = present(arrays := [*first, *second]), list[bool]()

    def dense(*own: Array) -> list[Array]:
        flags.extend(present(results := rule(*cut(spread(given, own), len(first)))))
        return keep(results, flags)

    try:
        graph, captured = stage(dense, keep(types, given))
    except InconclusiveDimensionOperation:  # It has to know more of a size than the function did.
        return rule(first, second)
    return spread(flags, replayed(graph, values, captured + keep(arrays, given)))


def _custom(op: Op, values: dict[Symbol, Any]) -> dict[str, Any]:
    def joined(primals: Sequence[Array], tangents: Any) -> list[Any]:
        return [x for part in op.params["rule"](primals, tangents) for x in part]

    types = [atom.type for atom in op.inputs] * 2
    return {"rule": lambda *pair: cut(_replayed_rule(joined, types, values, *pair), len(op.outputs))}


def _pullback(op: Op, values: dict[Symbol, Any]) -> dict[str, Any]:
    types = [*(atom.type for atom in op.inputs[: op.params["residuals"]]), *op.params["types"]]
    return {"backward": functools.partial(_replayed_rule, op.params["backward"], types, values)}


REPLAYED_RULES.update({custom_p: _custom, pullback_p: _pullback})
