"""How transformations pass through `call` and `checkpoint`: each makes a new graph, and calls that."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core.array import Array
from murni.core.graph import Graph, between, pruned, used_inputs, variables
from murni.core.lists import Flags, cut, drop, keep, merge, present, spread
from murni.core.primitive import Primitive
from murni.core.staging import graph_of
from murni.primitives.base import Batched
from murni.primitives.control import barrier, call_p, checkpoint_p
from murni.transforms.autodiff.backward import Cotangents, forms_of, linear_flags, pack, transposed_graph, unpack
from murni.transforms.autodiff.forward import Tangents, jvp_graph
from murni.transforms.autodiff.partial import PartialTrace, split_graph
from murni.transforms.batching.interpreter import batched_graph
from murni.transforms.batching.predication import predicated


def define_shared_rules(primitive: Primitive) -> None:
    def jvp(primals: Sequence[Array], tangents: Tangents, body: Graph, **params: Any) -> tuple[Any, Any]:
        moving = present(tangents)
        graph, flags = jvp_graph(body, moving)
        results, moved = cut(primitive.bind(*primals, *keep(tangents, moving), body=graph, **params), len(flags))
        return results, spread(flags, moved)

    def transpose(cotangents: Cotangents, *operands: Any, body: Graph, **params: Any) -> Cotangents:
        linear, forms = linear_flags(operands), forms_of(cotangents)
        graph, result_forms = transposed_graph(body, linear, forms)
        results = primitive.bind(
            *drop(operands, linear), *pack(cotangents, body.output_types, forms), body=graph, **params
        )
        return spread(linear, unpack(results, result_forms))

    def batch(operands: Sequence[Array], batched: Batched, body: Graph, **params: Any) -> tuple[Any, Flags]:
        graph, flags = batched_graph(body, batched)
        return primitive.bind(*operands, body=graph, **params), flags

    def predicate(*operands: Array, body: Graph, **params: Any) -> list[Array]:
        return primitive.bind(*operands, body=predicated(body), **params)

    def partial(trace: PartialTrace, operands: Sequence[Array], unknown: Flags, body: Graph, **params: Any) -> Any:
        split = split_graph(body, unknown)
        results, saved = cut(primitive.bind(*drop(operands, unknown), body=split.known, **params), split.known_count)
        staged = trace.record(primitive, [*saved, *keep(operands, unknown)], params | {"body": split.unknown})
        return merge(split.flags, staged, results)

    primitive.define(jvp=jvp, masked_transpose=transpose, batch=batch, predicate=predicate, partial=partial)


def _partial_checkpoint(
    trace: PartialTrace,
    operands: Sequence[Array],
    unknown: Flags,
    body: Graph,
    policy: Callable[..., bool] | None,
    recomputing: bool,
) -> list[Array]:
    """The unknown part keeps no residual but what `policy` saves. It computes the others again from the operands."""
    split, known = split_graph(body, unknown), drop(operands, unknown)

    def make() -> tuple[Graph, Graph, list[bool]]:
        results, residuals = cut(split.known.outputs, split.known_count)
        saved = [
            var
            for op in split.known.ops
            if policy and policy(op.primitive, *(atom.type for atom in op.inputs), **op.params)
            for var in op.outputs
        ]
        again = between(split.known, split.known.inputs + saved, residuals)
        used = used_inputs(again)
        again = Graph(keep(again.inputs, used), again.ops, again.outputs)

        def rest(*values: Array) -> list[Array]:
            kept, unknowns = cut(values, len(again.inputs))
            return split.unknown(*again(*kept), *unknowns)

        first = pruned(split.known, results + variables(keep(saved, used[len(known) :])))
        return first, graph_of(rest, again.input_types + keep(body.input_types, unknown)), used[: len(known)]

    first, second, needed = body.derived(("checkpoint", tuple(unknown), policy), make)
    results, saved = cut(call_p.bind(*known, body=first, name="checkpoint"), split.known_count)
    params = {"body": second, "policy": policy, "recomputing": True}
    staged = trace.record(checkpoint_p, [*keep(known, needed), *saved, *keep(operands, unknown)], params)
    return merge(split.flags, staged, results)


def _expand_checkpoint(*operands: Array, body: Graph, policy: Any, recomputing: bool) -> list[Array]:
    # The barrier stops the compiler from noticing that it has computed these values before.
    return body(*(barrier(*operands) if recomputing else operands))


define_shared_rules(call_p)
define_shared_rules(checkpoint_p)
checkpoint_p.define(partial=_partial_checkpoint, expand=_expand_checkpoint)
