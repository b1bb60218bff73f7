"""`jax.interpreters.partial_eval`, on Murni's own partial evaluation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from murni.compat._core import ShapedArray, array_type, get_aval
from murni.compat._jaxprs import Jaxpr
from murni.compat._linear_util import WrappedFun
from murni.core.array import as_array
from murni.core.graph import Graph, pruned, used_inputs
from murni.core.lists import cut, either, keep
from murni.core.staging import stage
from murni.transforms.autodiff.partial import PartialTrace

__all__ = ["PartialVal", "convert_constvars_jaxpr", "dce_jaxpr", "trace_to_jaxpr_dynamic", "trace_to_jaxpr_nounits"]

Choice = bool | Sequence[bool]


class PartialVal(NamedTuple):
    """A known value, or the type of an unknown one."""

    aval: ShapedArray | None
    const: Any

    @classmethod
    def known(cls, const: Any) -> "PartialVal":
        return cls(None, const)

    @classmethod
    def unknown(cls, aval: ShapedArray) -> "PartialVal":
        return cls(aval, None)

    def is_known(self) -> bool:
        return self.aval is None

    def get_known(self) -> Any:
        return self.const

    def get_aval(self) -> ShapedArray:
        return get_aval(self.const) if self.aval is None else self.aval


def _for_each(choice: Choice, count: int) -> list[bool]:
    return [choice] * count if isinstance(choice, bool) else list(choice)


def trace_to_jaxpr_nounits(
    fun: WrappedFun, pvals: Sequence[PartialVal], instantiate: Choice = False
) -> tuple[Jaxpr, list[PartialVal], list[Any]]:
    """Compute what needs only the known arguments. Gives a jaxpr of the rest, the results, and its constants."""
    with PartialTrace() as trace:
        results = fun.call_wrapped(*(const if a is None else trace.new_input(array_type(a)) for a, const in pvals))
        unknown = either([trace.owns(x) for x in results], _for_each(instantiate, len(results)))
        graph, residuals = trace.finish([as_array(x) for x in keep(results, unknown)])
    found = [PartialVal.unknown(get_aval(x)) if flag else PartialVal.known(x) for x, flag in zip(results, unknown)]
    return Jaxpr.of(graph, len(residuals)), found, residuals


def trace_to_jaxpr_dynamic(fun: WrappedFun, in_avals: Sequence[Any]) -> tuple[Jaxpr, list[ShapedArray], list[Any]]:
    graph, captured = stage(lambda *xs: [*map(as_array, fun.call_wrapped(*xs))], [*map(array_type, in_avals)])
    return Jaxpr.of(graph, len(captured)), [*map(get_aval, graph.output_types)], captured


def convert_constvars_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def dce_jaxpr(jaxpr: Jaxpr, used_outputs: Choice, instantiate: Choice = False) -> tuple[Jaxpr, list[bool]]:
    """The part of `jaxpr` that leads to the used outputs, and which inputs it still takes."""
    graph = jaxpr.graph
    graph = pruned(graph, keep(graph.outputs, _for_each(used_outputs, len(graph.outputs))))
    constants, inputs = cut(graph.inputs, len(jaxpr.constvars))
    used = either(used_inputs(graph)[len(constants) :], _for_each(instantiate, len(inputs)))
    return Jaxpr.of(Graph(constants + keep(inputs, used), graph.ops, graph.outputs), len(constants)), used
