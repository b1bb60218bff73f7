"""Products that decode a narrow operand as they read it.

for g, k < 32 in order: y add= mul(x[g, k], mul(float32(codes[g, k]), scales[g]))
->  for g in order: y add= mul(scales[g], sum over k of mul(x[g, k], float32(codes[g, k])))
"""

import math
from dataclasses import replace
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Apply, AsValue, Axis, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.core import dtypes
from murni.core.array import LINE_BYTES


class Groups(NamedTuple):
    """A sum whose innermost serial `axes` run over the terms of `unscaled`, with one `scale` for their total."""

    unscaled: Nest
    scale: Value
    axes: list[Axis]


def _unrounded(x: Value) -> Value:
    """A product that leaves the terms of a sum is no longer there to be rounded to a half type."""
    if ex.is_a(x, Opcode.CONVERT) and type(half := x.args[0]) is Apply and half.op is Opcode.CONVERT:
        return half.operands[0] if half.dtype in dtypes.HALVES and half.operands[0].dtype == x.dtype else x
    return x


def groups(nest: Nest, vector: Axis | None) -> Groups | None:
    if not nest.decoded or nest.outputs[0].terms or nest.outputs[0].value.dtype.kind != "f":
        return None
    (out,), (other, decoded) = nest.outputs, nest.decoded
    if type(weight := _unrounded(decoded)) is not Apply or weight.op is not Opcode.MUL:
        return None
    scale, code = sorted(weight.operands, key=ex.is_small_integer)
    axes = [axis for axis in nest.serial_axes if axis not in scale.axes]
    is_inside = axes == nest.serial_axes[-len(axes) :] and (vector not in axes or len(axes) == len(nest.serial))
    if (
        not ex.is_small_integer(code)
        or not is_inside
        or math.prod(axis.extent for axis in axes) < cost_model.SCALED_TERMS
    ):
        return None
    return Groups(replace(nest, outputs=(out._replace(value=ex.apply(Opcode.MUL, other, code)),)), scale, axes)


def in_line(nest: Nest, vector: Axis | None) -> dict[Axis, int]:
    """How many steps of the innermost serial axis to write out in a row: the fields of a word, or a cache line."""
    if not nest.decoded or (axis := nest.serial_axes[-1]) is vector:
        return {}
    if any(type(x) is AsValue and x.axes == {axis} for x in nest.nodes):
        return {axis: axis.extent} if axis.extent <= cost_model.UNROLLED_COPIES else {}
    steps = [
        LINE_BYTES // (n * x.dtype.itemsize) for x in ex.loads_in(nest.decoded[1]) if (n := ex.stride(x.offset, axis))
    ]
    count = min(max(steps, default=0), cost_model.UNROLLED_COPIES)
    return {axis: count} if count > 1 and len(nest.serial) > 1 and axis.extent % count == 0 else {}
