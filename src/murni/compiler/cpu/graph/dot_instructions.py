"""Products of narrow operands use the CPU's dot instructions, which take a word of them in each lane.

Neighbours along the summed axis are packed into one word, which shortens the sum:

    dot(float32(x: bfloat16[m, 64]), float32(y: bfloat16[64, n]))
    ->  word_dot(words(x): uint32[m, 32], words(y): uint32[32, n], instruction=vdpbf16ps)
"""

import functools
import math
from typing import Any

import numpy as np

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.target import DotInstruction, Target
from murni.compiler.rewriting import Rewriter, Rules
from murni.core import dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.graph import Graph, all_ops
from murni.core.primitive import Primitive
from murni.core.types import ArrayType
from murni.primitives.arithmetic import shift_left
from murni.primitives.elementwise import bitcast, convert, convert_p, or_
from murni.primitives.products import Labels, dot_p
from murni.primitives.slicing import slice_axis


def _infer(x: ArrayType, y: ArrayType, labels: Labels, instruction: DotInstruction) -> ArrayType:
    return dot_p.infer(x, y, labels=labels).with_dtype(instruction.result)


def _never_folded(*_: Any, **__: Any) -> None:
    raise NotImplementedError("A product of words exists only inside the compiler.")


word_dot_p = Primitive("word_dot", _infer, _never_folded)


def _takes(instruction: DotInstruction, dtype: DType) -> bool:
    """Whether every value of `dtype` is one of the instruction's operand type."""
    return dtype == instruction.operand or (
        dtype.kind in "iu" and instruction.operand.kind in "iu" and np.can_cast(dtype, instruction.operand)
    )


def _words(x: Array, axis: int, instruction: DotInstruction) -> Array:
    bits, group = bitcast(convert(x, instruction.operand), dtypes.unsigned(instruction.operand)), instruction.group
    word = dtypes.unsigned(instruction.result)
    first, *others = (convert(slice_axis(bits, axis, start, x.shape[axis], group), word) for start in range(group))
    return functools.reduce(or_, (shift_left(x, 8 * bits.dtype.itemsize * n) for n, x in enumerate(others, 1)), first)


@functools.cache
def _rules(instructions: tuple[DotInstruction, ...]) -> Rules:
    rules = Rules()

    @rules.on(dot_p)
    def product_of_words(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
        narrow = [made.operands[0] for operand in (x, y) if (made := rewriter.made(operand, convert_p))]
        sizes = dict(zip(labels[0] + labels[1], x.shape + y.shape))
        if len(narrow) < 2 or math.prod(sizes.values()) < cost_model.DOT_REUSE * max(x.size, y.size):
            return None
        for instruction in sorted(instructions, key=lambda instruction: -instruction.group):
            summed = [label for label in labels[0] if label not in labels[2] and sizes[label] % instruction.group == 0]
            label = max(summed, key=sizes.__getitem__, default=None)
            fits = x.dtype == instruction.result and all(_takes(instruction, operand.dtype) for operand in narrow)
            if fits and label is not None and sizes[label] >= cost_model.DOT_REUSE:
                words = (_words(operand, own.index(label), instruction) for operand, own in zip(narrow, labels))
                return word_dot_p.bind(*words, labels=labels, instruction=instruction)
        return None

    return rules


def use_dot_instructions(graph: Graph, target: Target) -> Graph:
    widened = {op.inputs[0].type.dtype for op in all_ops(graph) if op.primitive is convert_p}
    may_fire = any(_takes(instruction, dtype) for instruction in target.dot_instructions for dtype in widened)
    return _rules(target.dot_instructions)(graph) if may_fire else graph
