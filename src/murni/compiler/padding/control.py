"""Rules for the operations that hold graphs. Each graph gets the lengths as its first inputs."""

from typing import Any

from murni.compiler.padding.padder import LENGTH, Padder, has_plain_types, is_plain, rule
from murni.core.array import Array
from murni.core.graph import Graph, Op, Var, map_subgraphs
from murni.primitives.bounded_scan import as_while, bounded_scan_p
from murni.primitives.control import call_p, checkpoint_p, cond_p, scan_p, while_p


@rule(call_p, checkpoint_p, while_p)
def _with_lengths(padder: Padder, op: Op, *operands: Array, **params: Any) -> list[Array]:
    if "constants" in params:
        params["constants"] += len(padder.lengths)
    return op.primitive.bind(*padder.lengths.values(), *operands, **map_subgraphs(params, padder.inner))


@rule(cond_p)
def _cond(padder: Padder, op: Op, index: Array, *operands: Array, **params: Any) -> list[Array]:
    return cond_p.bind(index, *padder.lengths.values(), *operands, **map_subgraphs(params, padder.inner))


@rule(scan_p)
def _scan(padder: Padder, op: Op, *operands: Array, **params: Any) -> list[Array]:
    if not padder.pads(length := params["length"]):
        return _with_lengths(padder, op, *operands, **params)
    body, others = padder.inner(params["body"]), params["constants"] + params["carries"]
    sequences = [padder.prefix(x, atom.type.shape) for x, atom in zip(operands[others:], op.inputs[others:])]
    given = [padder.value(length, LENGTH.dtype), *padder.lengths.values(), *operands[:others], *sequences]
    params |= {"body": Graph([Var(LENGTH), *body.inputs], body.ops, body.outputs), "length": padder.room(length)}
    params["constants"] += 1 + len(padder.lengths)
    is_whole = not padder.differentiated and has_plain_types(body) and all(is_plain(x.type) for x in given)
    return bounded_scan_p.bind(*given, **params) if is_whole else as_while(*given, **params)
