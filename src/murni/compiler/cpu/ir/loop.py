"""The loop IR: counted loops over statements on explicit vectors."""

from typing import Any, NamedTuple

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.expr import Node
from murni.core import dtypes


class For(NamedTuple):
    counter: Node
    body: list["Statement"]


class Assign(NamedTuple):
    register: Node
    value: Node


class Write(NamedTuple):
    buffer: Any
    offset: Node
    value: Node


class Store(NamedTuple):
    """Computes every value, and then writes them."""

    writes: list[Write]


class Prefetch(NamedTuple):
    buffer: Any
    offset: Node  # It may be out of range.
    nearness: int = 3  # LLVM's: 3 is the first cache, and 2 the second.


Statement = For | Assign | Store | Prefetch


def register(name: str, dtype: Any, *lanes: Node) -> Node:
    """A variable. An expression that depends on one is computed afresh in each statement."""
    result = ex.node("register", lanes, dtype, (name,))
    result.axes |= {result}
    return result


def reload(buffer: Any, offset: Node) -> Node:
    """A load that sees earlier stores of the same nest."""
    return ex.node("reload", (offset, register("memory", dtypes.bool_)), buffer.dtype, buffer)


def lane_of(x: Node) -> Node:
    return next(axis for axis in x.axes if axis.op == "lane")
