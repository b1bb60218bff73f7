"""Finding and replacing the sizes in types and in the parameters of operations."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from murni.core.graph import Graph, Op
from murni.core.sizes.arithmetic import Size
from murni.core.sizes.polynomials import Symbol
from murni.core.types import ArrayType


def _symbols_in(value: Any) -> Iterator[frozenset[Symbol]]:
    if type(value) is Size:
        yield value.symbols
    elif type(value) is Graph:
        yield symbols_of_graph(value)
    elif type(value) is ArrayType and value.is_symbolic:
        yield from _symbols_in(value.shape)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _symbols_in(item)


def symbols_of(*values: Any) -> frozenset[Symbol]:
    return frozenset().union(*_symbols_in(values))


def symbols_of_op(op: Op) -> frozenset[Symbol]:
    return symbols_of(*(atom.type for atom in (*op.inputs, *op.outputs)), *op.params.values())


def symbols_of_graph(graph: Graph) -> frozenset[Symbol]:
    return graph.derived("symbols", lambda: symbols_of(*graph.input_types).union(*map(symbols_of_op, graph.ops)))


def with_sizes(value: Any, change: Callable[[Size], Any]) -> Any:
    """A size, a type, or a tuple of such and other things, with `change` applied to each symbolic size."""
    if type(value) is Size:
        return change(value)
    if type(value) is ArrayType:
        return value.with_shape(with_sizes(value.shape, change)) if value.is_symbolic else value
    return tuple(with_sizes(item, change) for item in value) if type(value) is tuple else value


def substituted(value: Any, values: Mapping[Symbol, Any]) -> Any:
    return with_sizes(value, lambda size: size.at(values))
