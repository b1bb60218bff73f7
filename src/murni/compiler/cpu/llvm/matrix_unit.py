"""A product of words on Intel's matrix unit (AMX), whose eight registers each hold 16 rows of 16 words.

It takes the operands as the vector instruction does: one contiguous along the sum, the other along the columns. Four
registers hold a block of results, and four the operands. A last block moves back to end with its axis, and blocks
beyond a run-time limit are skipped.

    for i < 256, j < 64, k < 256 in order: y[i, j] add= vpdpbusd(x[i, k], w[k, j])
    ->  for each 32 of i and 32 of j: for each 16 of k: four loads and four tdpbusd; then four stores
"""

import contextlib
import itertools
import struct
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Axis, Dot, Index, Load
from murni.compiler.cpu.llvm.kernel import NestWriter
from murni.compiler.cpu.schedule.spans import at_corner, fewest, steps_within
from murni.compiler.cpu.target import Target

_SIDE, _WORD = 16, 4
_LEFT, _RIGHT = 4, 6  # The first registers of each operand.


class MatrixProduct(NamedTuple):
    intrinsic: str
    left: Load
    right: Load
    rows: Axis
    columns: Axis
    terms: Axis
    depth: int  # The terms of one step.


def matrix_product(nest: Nest, target: Target) -> MatrixProduct | None:
    out, dot = nest.outputs[0], nest.outputs[0].value
    if type(dot) is not Dot or not nest.factors or dot.instruction.matrix_feature not in target.matrix_features:
        return None
    if len(nest.serial) != 1 or out.carried or out.terms or any(x.guard for x in nest.factors):
        return None
    (terms,) = nest.serial
    if any(ex.stride(access.offset, axis) is None for access in nest.accesses for axis in nest.axes):
        return None
    depth = max(n for n in range(1, _SIDE + 1) if terms.extent % n == 0)
    for (left, right), intrinsic in zip(itertools.permutations(nest.factors), dot.instruction.matrix_intrinsics):
        rows = [axis for axis in nest.parallel_axes if axis not in right.axes]
        columns = [a for a in nest.parallel_axes if a not in left.axes and ex.stride(right.offset, a) == 1]
        if rows and columns and ex.stride(left.offset, terms) == ex.stride(out.offset, columns[0]) == 1:
            tallest = max(rows, key=lambda axis: axis.extent)
            fills = min(tallest.extent, _SIDE) * min(columns[0].extent, _SIDE) * depth / _SIDE**3
            if fills >= cost_model.MATRIX_FILL and terms.extent <= cost_model.SUMMED_TERMS * depth:
                return MatrixProduct(intrinsic, left, right, tallest, columns[0], terms, depth)
    return None


def write_matrix_product(writer: NestWriter, nest: Nest, product: MatrixProduct) -> None:
    w, out, (intrinsic, left, right, rows, columns, terms, depth) = writer.builder, nest.outputs[0], product
    height, width = (min(axis.extent, _SIDE) for axis in (rows, columns))
    shapes = [(height, width)] * _LEFT + [(height, depth)] * 2 + [(depth, width)] * 2
    # The palette, and then each register's bytes in a row, and its rows.
    layout = struct.pack("<B15x8H16x8B8x", 1, *(_WORD * n for _, n in shapes), *(n for n, _ in shapes))
    w.do(f"store <64 x i8> <{', '.join(f'i8 {byte}' for byte in layout)}>, ptr {(config := w('alloca <64 x i8>'))}")
    w.call("void", "llvm.x86.ldtilecfg", [("ptr", config)])
    values: dict[Axis, Index] = {}

    def enter(loops: contextlib.ExitStack, axis: Axis, step: int, looks: bool = False) -> list[int]:
        """Opens a loop along `axis`, and gives where each register starts within a step."""
        step = min(step, axis.extent)
        counter = ex.axis(f"{axis}_", -(-axis.extent // step))
        starts = {own: [value] for own, value in values.items()} | {axis: [counter * step]}
        limits = () if axis is terms else out.limits
        counts = [n for gap in limits if (n := steps_within(at_corner(gap, nest.axes, starts, False), counter))]
        if counts or type(counter) is Axis:
            stop = writer.value(fewest(counts)) if counts else counter.extent
            index = loops.enter_context(w.each(stop, strip=int(looks)))
            writer.open_scope(counter if type(counter) is Axis else Axis(f"{axis}_", 1), index)
            loops.callback(writer.scopes.pop)
        values[axis] = ex.clamp(counter * step, 0, axis.extent - step)
        return sorted({0, max(step - _SIDE, 0)})

    def move(name: str, register: int, buffer: Buffer, offset: Index, along: Axis, shifts: dict[Axis, int]) -> None:
        place = ex.substituter({axis: value + shifts.get(axis, 0) for axis, value in values.items()})(offset)
        pitch = _WORD * (ex.stride(offset, along) or 0)
        w.call("void", name, [("i8", str(register)), ("ptr", writer.address(buffer, place)), ("i64", str(pitch))])

    with contextlib.ExitStack() as outer:
        for axis in (axis for axis in nest.parallel_axes if axis not in (rows, columns)):
            enter(outer, axis, 1)
        across, down = enter(outer, columns, 2 * _SIDE), enter(outer, rows, 2 * _SIDE, bool(writer.look_steps))
        block = [(2 * i + j, i, j) for i in range(len(down)) for j in range(len(across))]
        for register, _, _ in block:
            w.call("void", "llvm.x86.tilezero", [("i8", str(register))])
        with contextlib.ExitStack() as inner:
            enter(inner, terms, depth)
            for register, i, j in block:
                if not j:
                    move("llvm.x86.tileloadd64", _LEFT + i, left.buffer, left.offset, rows, {rows: down[i]})
                if not i:
                    move("llvm.x86.tileloadd64", _RIGHT + j, right.buffer, right.offset, terms, {columns: across[j]})
                w.call("void", intrinsic, [("i8", str(number)) for number in (register, _LEFT + i, _RIGHT + j)])
        for register, i, j in block:
            move("llvm.x86.tilestored64", register, out.buffer, out.offset, rows, {rows: down[i], columns: across[j]})
    w.call("void", "llvm.x86.tilerelease", [])
