"""A `scan` whose number of steps is known only at run time. Its sequences and stacks have room for `length`."""

from typing import Any

from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.graph import Graph
from murni.core.lists import cut
from murni.core.primitive import Primitive
from murni.core.staging import graph_of
from murni.primitives.arithmetic import add, sub
from murni.primitives.control import interpret, scan_p, stacked, while_p
from murni.primitives.elementwise import lt
from murni.primitives.indexing import dynamic_slice, dynamic_update_slice
from murni.primitives.shapes import reshape, zeros


def as_while(*operands: Array, body: Graph, length: int, constants: int, carries: int, reverse: bool) -> list[Array]:
    fixed, state, sequences = cut(operands, constants, carries)
    stacks = [zeros(stacked(type, length)) for type in body.output_types[carries:]]

    def step(*values: Array) -> list[Array]:
        own, wholes, (done,), state, stacks = cut(values, constants, len(sequences), 1, carries)
        row = sub(sub(own[0], 1), done) if reverse else done
        rows = [dynamic_slice(x, [row, *[0] * (x.ndim - 1)], (1, *x.shape[1:])) for x in wholes]
        state, results = cut(body(*own, *state, *(reshape(x, x.shape[1:]) for x in rows)), carries)
        written = ((x, reshape(y, (1, *y.shape)), [row, *[0] * y.ndim]) for x, y in zip(stacks, results))
        return [add(done, 1), *state, *(dynamic_update_slice(*update) for update in written)]

    given = [*fixed, *sequences, scalar(0, dtypes.int32), *state, *stacks]
    types, count = [x.type for x in given], constants + len(sequences)
    test = graph_of(lambda *values: [lt(values[count], values[0])], types)
    return while_p.bind(*given, test=test, body=graph_of(step, types), constants=count)[1:]


def _evaluate(*buffers: Any, **params: Any) -> Any:
    return interpret(graph_of(lambda *operands: as_while(*operands, **params), _types(**params)), buffers)


def _types(body: Graph, length: int, constants: int, carries: int, **_: Any) -> list[Any]:
    others, slices = cut(body.input_types, constants + carries)
    return [*others, *(stacked(type, length) for type in slices)]


# As `scan`, whose first constant is the int32 number of steps. The other rows of its stacks may hold anything.
bounded_scan_p = Primitive(
    "bounded_scan", scan_p.infer, _evaluate, factors=scan_p.factors, expand=as_while, multiple=True
)
SCANS = (scan_p, bounded_scan_p)
