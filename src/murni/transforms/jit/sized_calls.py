"""A jitted function with symbolic sizes, called under another transformation.

The transformation works on the symbolic graph, so `grad` of such a function compiles once for each capacity too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from murni.core.array import Array, NumpyArray
from murni.core.devices import platform
from murni.core.errors import InconclusiveDimensionOperation
from murni.core.graph import Graph
from murni.core.primitive import Effect, Primitive, Rule
from murni.core.sizes.polynomials import Symbol
from murni.core.sizes.substitution import substituted
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.control import call_p
from murni.primitives.effects import whole_factors
from murni.transforms.control.calls import define_shared_rules
from murni.transforms.jit.padded_calls import PaddedExecutable, RealShapes
from murni.transforms.jit.widening import has_widening
from murni.transforms.lengths import replayed
from murni.transforms.traces import Trace

Sizes = tuple[tuple[Symbol, int], ...]


def _infer(*operands: ArrayType, body: Graph, sizes: Sizes, name: str) -> list[ArrayType]:
    return list(substituted(tuple(body.output_types), dict(sizes)))


def _evaluate(*buffers: NumpyArray, body: Graph, sizes: Sizes, name: str) -> list[NumpyArray]:
    return PaddedExecutable(body, RealShapes(body, dict(sizes)), ()).run(buffers)


def _exact(body: Graph, sizes: Sizes) -> Graph:
    types = substituted(tuple(body.input_types), values := dict(sizes))
    return body.derived(sizes, lambda: graph_of(lambda *operands: replayed(body, values, operands), types))


sized_call_p = Primitive(
    "sized_call",
    infer=_infer,
    evaluate=_evaluate,
    factors=whole_factors(_infer),
    expand=lambda *operands, body, sizes, name: _exact(body, sizes)(*operands),
    multiple=True,
)


def _or_exact(rule: Rule, exact: Rule) -> Rule:
    """A derivative may have to know more of a size than the function did. Then it is taken at the exact one."""

    def tried(*arguments: Any, body: Graph, sizes: Sizes, name: str) -> Any:
        try:
            return rule(*arguments, body=body, sizes=sizes, name=name)
        except InconclusiveDimensionOperation:
            return exact(*arguments, body=_exact(body, sizes), name=name)

    return tried


define_shared_rules(sized_call_p)
for _name in ("jvp", "masked_transpose", "batch", "partial"):
    sized_call_p.define(**{_name: _or_exact(getattr(sized_call_p, _name), getattr(call_p, _name))})


def bind_call(trace: Trace, sizes: Mapping[str, int], operands: Sequence[Array], name: str) -> list[Array]:
    body, values = trace.graph, trace.scope.bindings(sizes) if trace.scope else {}
    if body.effects and Effect.LENGTH in body.effects:  # Its results have lengths, which the caller must define.
        return replayed(body, values, operands)
    if values and platform().on_host and not has_widening(body):
        return sized_call_p.bind(*operands, body=body, sizes=tuple(values.items()), name=name)
    return call_p.bind(*operands, body=_exact(body, tuple(values.items())) if values else body, name=name)
