"""Neighbouring narrow elements that are put together into a word are read as that word, which transposes as one.

or(uint32(x[2*i]), shift_left(uint32(x[2*i + 1]), 16))   ->   x as uint32 [i]
"""

from dataclasses import replace

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Apply, Constant, Load, Node, Value
from murni.compiler.cpu.ir.opcodes import Opcode


def _fields(x: Value, shift: int = 0) -> list[tuple[int, Value]]:
    """What `x` is made of, each after its lowest bit's place. An unsigned conversion fills up with zeros."""
    if type(x) is Apply and x.op is Opcode.OR:
        return [field for part in x.operands for field in _fields(part, shift)]
    if type(x) is Apply and x.op is Opcode.SHIFT_LEFT and type(x.operands[1]) is Constant and not shift:
        return _fields(x.operands[0], x.operands[1].low)
    if type(x) is Apply and x.op is Opcode.CONVERT and (part := x.operands[0]).dtype.kind == "u":
        return [(shift, part.operands[0] if type(part) is Apply and part.op is Opcode.BITCAST else part)]
    return [(-1, x)]


def with_wide_loads(nest: Nest) -> Nest:
    """Its buffers may then have two types under one name, so this is for a nest that is about to be scheduled."""
    views, found = dict[Buffer, Buffer](), dict[Node, Node]()
    for word in nest.nodes:
        if type(word) is not Apply or word.op is not Opcode.OR or word.dtype.kind != "u":
            continue
        fields = sorted(_fields(word), key=lambda field: field[0])
        if type(first := fields[0][1]) is not Load or first.guard or first.buffer in nest.writes:
            continue
        size, count = first.dtype.itemsize, word.dtype.itemsize // first.dtype.itemsize
        expected = [(8 * size * n, ex.load(first.buffer, first.offset + n)) for n in range(count)]
        if count > 1 and fields == expected and first.offset % count is ex.index(0):
            view = views.setdefault(
                first.buffer, replace(first.buffer, dtype=word.dtype, size=first.buffer.size // count, bounds=None)
            )
            found |= {word: ex.load(view, first.offset // count)} if view.dtype == word.dtype else {}
    return nest.mapped(ex.substituter(found)) if found else nest
