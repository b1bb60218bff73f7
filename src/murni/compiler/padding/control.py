"""Rules for the operations that hold graphs. Each graph gets the lengths as its first inputs."""

from typing import Any

from murni.compiler.padding.padder import Padder, rule
from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.graph import Graph, Op, map_subgraphs
from murni.core.lists import cut
from murni.core.staging import graph_of
from murni.primitives.arithmetic import add, sub
from murni.primitives.control import call_p, checkpoint_p, cond_p, scan_p, while_p
from murni.primitives.elementwise import lt
from murni.primitives.indexing import dynamic_slice, dynamic_update_slice
from murni.primitives.shapes import reshape, zeros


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
    """A run-time number of steps takes a `while`, so that no step runs on padding."""
    if not padder.pads(length := params["length"]):
        return _with_lengths(padder, op, *operands, **params)
    body, constants, carries = padder.inner(params["body"]), params["constants"], params["carries"]
    fixed, state, sequences = cut(operands, constants, carries)
    sequences = [padder.prefix(x, atom.type.shape) for x, atom in zip(sequences, op.inputs[constants + carries :])]
    fixed = [padder.value(length, dtypes.int32), *padder.lengths.values(), *fixed]
    stacks = [zeros(padder.type(var.type)) for var in op.outputs[carries:]]

    def step(*values: Array) -> list[Array]:
        (count, *own), wholes, (done,), state, stacks = cut(values, len(fixed), len(sequences), 1, carries)
        row = sub(sub(count, 1), done) if params["reverse"] else done
        rows = [dynamic_slice(x, [row, *[0] * (x.ndim - 1)], (1, *x.shape[1:])) for x in wholes]
        state, results = cut(body(*own, *state, *(reshape(x, x.shape[1:]) for x in rows)), carries)
        stacks = [
            dynamic_update_slice(x, reshape(y, (1, *y.shape)), [row, *[0] * y.ndim]) for x, y in zip(stacks, results)
        ]
        return [add(done, 1), *state, *stacks]

    given = [*fixed, *sequences, scalar(0, dtypes.int32), *state, *stacks]
    types, count = [x.type for x in given], len(fixed) + len(sequences)
    test: Graph = graph_of(lambda *values: [lt(values[count], values[0])], types)
    return while_p.bind(*given, test=test, body=graph_of(step, types), constants=count)[1:]
