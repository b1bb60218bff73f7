"""Products of bfloat16 operands, on a CPU that multiplies them two at a time.

Neighbours along the summed axis are packed into one 32-bit word, which halves the length of the sum.
"""

import math
from typing import Any

from murni.compiler.rewriting import Rewriter, Rules
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Graph, all_ops
from murni.core.primitive import Primitive
from murni.core.types import ArrayType
from murni.primitives.arithmetic import shift_left
from murni.primitives.elementwise import bitcast, convert, convert_p, or_
from murni.primitives.products import Labels, dot_p
from murni.primitives.slicing import slice_axis

RULES = Rules()

_WORTHWHILE = 16  # The least length of the sum, and the least reuse of each operand, that repay the packing.


def _infer(x: ArrayType, y: ArrayType, labels: Labels) -> ArrayType:
    return dot_p.infer(x, y, labels=labels).with_dtype(dtypes.float32)


def _never_folded(*_: Any, **__: Any) -> None:
    raise NotImplementedError("A product of pairs exists only inside the compiler.")


pair_dot_p = Primitive("pair_dot", _infer, _never_folded)


def _paired(x: Array, axis: int) -> Array:
    bits = bitcast(x, dtypes.uint16)
    even, odd = (convert(slice_axis(bits, axis, start, x.shape[axis], 2), dtypes.uint32) for start in (0, 1))
    return or_(even, shift_left(odd, 16))


@RULES.on(dot_p)
def product_of_pairs(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
    halves = [made.operands[0] for operand in (x, y) if (made := rewriter.made(operand, convert_p))]
    if x.dtype != dtypes.float32 or [half.dtype for half in halves] != [dtypes.bfloat16] * 2:
        return None
    sizes = dict(zip(labels[0] + labels[1], x.shape + y.shape))
    summed = [label for label in labels[0] if label not in labels[2] and sizes[label] % 2 == 0]
    label = max(summed, key=sizes.__getitem__, default=None)
    if label is None or sizes[label] < _WORTHWHILE or math.prod(sizes.values()) < _WORTHWHILE * max(x.size, y.size):
        return None
    return pair_dot_p.bind(*(_paired(half, own.index(label)) for half, own in zip(halves, labels)), labels=labels)


def pair_products(graph: Graph) -> Graph:
    has_halves = any(atom.type.dtype == dtypes.bfloat16 for op in all_ops(graph) for atom in op.inputs)
    return RULES(graph) if has_halves else graph
