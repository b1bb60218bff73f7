"""For passes that write loops of tasks: which axes of an operand are padded, so that only real tasks run."""

from collections.abc import Sequence

from murni.compiler.rewriting import Rewriter
from murni.core.array import Array
from murni.core.graph import Graph, Var
from murni.primitives.base import zero
from murni.primitives.bounded_scan import bounded_scan_p
from murni.primitives.control import bind_scan
from murni.primitives.elementwise import lt, select, select_p
from murni.primitives.shapes import iota, iota_p, reshape, reshape_p
from murni.primitives.sizes import extent_p


def masked_lengths(rewriter: Rewriter, x: Array) -> dict[int, Array]:
    """By axis, the length beyond which `x` has just been set to zero."""
    found = {}
    while (chosen := rewriter.made(x, select_p)) and rewriter.equals(chosen.operands[2], 0):
        mask = chosen.operands[0]
        test = rewriter.made(shaped.operands[0] if (shaped := rewriter.made(mask, reshape_p)) else mask, lt)
        if not test or not rewriter.made(test.operands[0], iota_p) or not rewriter.made(test.operands[1], extent_p):
            break
        found[x.ndim - mask.ndim + mask.shape.index(mask.size)], x = test.operands[1], chosen.operands[1]
    return found


def run_tasks(body: Graph, captured: Sequence[Array], length: int, count: Array | None) -> list[Array]:
    """The stacked results of `body` for each number below `length`, or only for the first `count`."""
    numbers = iota(body.inputs[-1].type.dtype, [length], 0)
    if count is None:
        return bind_scan(body, captured, [], [numbers], length=length, reverse=False)
    body = Graph([Var(count.type), *body.inputs], body.ops, body.outputs)
    params = {"body": body, "constants": 1 + len(captured), "carries": 0, "length": length, "reverse": False}
    return bounded_scan_p.bind(count, *captured, numbers, **params)


def zero_beyond(x: Array, axis: int, length: Array) -> Array:
    inside = lt(iota(length.dtype, [x.shape[axis]], 0), extent_p.bind(length))
    return select(reshape(inside, (x.shape[axis], *[1] * (x.ndim - 1 - axis))), x, zero(x.dtype))
