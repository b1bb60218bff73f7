"""The values of a graph that XLA must compute once and keep. Left alone, it fuses a copy into each use."""

from murni.core import dtypes
from murni.core.graph import Graph, Op, Var
from murni.primitives.arithmetic import threefry
from murni.primitives.elementwise import ELEMENTWISE, eq
from murni.primitives.indexing import gather_p
from murni.primitives.shapes import broadcast_p, reshape_p, reverse_p, transpose_p
from murni.primitives.slicing import concatenate_p, pad_p, slice_p, window_p

VIEWS = (broadcast_p, reshape_p, reverse_p, transpose_p, pad_p, slice_p, window_p)

_LONG_CHAIN = 16  # Operations in a row, which cost more than storing their result and loading it.
_MANY_READS = 4096  # Fewer do not repay a kernel of their own.


def kept_values(graph: Graph, is_cpu: bool) -> set[Var]:
    return graph.derived(("kept values", is_cpu), lambda: _compared(graph) | (_reread(graph) if is_cpu else set()))


def _compared(graph: Graph) -> set[Var]:
    """The computed floats that are tested for equality with one another, as `x == max(x)` is in argmax and gradients.

    Two copies of one might be rounded differently.
    """
    producers = {op.output: op for op in graph.ops if not op.primitive.multiple}
    found = set()
    for op in graph.ops:
        if op.primitive is eq and all(type(x) is Var and dtypes.is_inexact(x.type.dtype) for x in op.inputs):
            for atom in op.inputs:
                made = producers.get(atom)  # type: ignore[arg-type]
                while made and made.primitive in VIEWS and type(made.inputs[0]) is Var:
                    made = producers.get(made.inputs[0])
                if made and made.primitive in ELEMENTWISE:
                    found.add(made.output)
    return found


def _steps(op: Op) -> int:
    return _LONG_CHAIN if op.primitive is threefry else int(op.primitive in ELEMENTWISE)


def _reread(graph: Graph) -> set[Var]:
    """The ends of long chains of cheap operations, where each element is read several times.

    XLA's CPU compiler weighs one operation at a time, so it would run the whole chain for each read. It does move a
    scalar's chain out of a loop.
    """
    lengths, found = dict[Var, int](), set[Var]()
    for op in graph.ops:
        if op.primitive in ELEMENTWISE or op.primitive in (*VIEWS, concatenate_p, gather_p):
            chained, reads = [x for x in op.inputs if type(x) is Var and x in lengths], op.output.type.size
            for x in chained:
                is_reread = op.primitive not in (pad_p, concatenate_p) and 1 < x.type.size <= reads // 2
                if is_reread and lengths[x] >= _LONG_CHAIN and reads >= _MANY_READS:
                    found.add(x)
            lengths[op.output] = _steps(op) + max((lengths[x] for x in chained if x not in found), default=0)
    return found
