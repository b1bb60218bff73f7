"""Graphs, and sizes, as text."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from murni.core.graph import Atom, Graph, Var
from murni.core.source import Source


class Line(NamedTuple):
    """A line of a listing, with the user's lines that it comes from."""

    text: str
    sources: frozenset[Source] = frozenset()


def indented(lines: Iterable[Line], by: str = "  ") -> Iterator[Line]:
    return (Line(by + text, sources) for text, sources in lines)


def short_place(source: Source) -> str:
    return f"{os.path.basename(source.file)}:{source.line}"


def format_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 6)
    return f"{count / 1024**power:.1f} {'KMGTPE'[power - 1]}iB" if power else f"{count:.0f} B"


def graph_lines(graph: Graph) -> list[Line]:
    return _Printer().lines(graph, "graph")


def format_graph(graph: Graph, sources: bool = False) -> str:
    """One operation a line, with the user's file and line beside it if `sources`."""
    return "\n".join(
        text + "".join(f"  # {short_place(place)}" for place in places if sources)
        for text, places in graph_lines(graph)
    )


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}

    def use(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.names.setdefault(atom, f"%{len(self.names)}")
        return f"constant<{atom.type}>" if atom.ndim else str(atom.buffer)

    def declare(self, variables: Any) -> str:
        return ", ".join(f"{self.use(var)}: {var.type}" for var in variables)

    def lines(self, graph: Graph, title: str) -> list[Line]:
        lines = [Line(f"{title}({self.declare(graph.inputs)}):")]
        for op in graph.ops:
            words, nested = [self.use(atom) for atom in op.inputs], []
            results = f"{self.declare(op.outputs)} = " if op.outputs else ""
            for name, value in op.params.items():
                held = value if isinstance(value, tuple) else (value,)
                if held and isinstance(held[0], Graph):
                    nested += [line for inner in held for line in self.lines(inner, name)]
                else:
                    words.append(f"{name}={_format_param(value)}")
            sources = frozenset([op.source] if op.source else [])
            lines += [Line(f"  {results}{op.primitive.name}({', '.join(words)})", sources), *indented(nested, "    ")]
        return [*lines, Line(f"  return {', '.join(map(self.use, graph.outputs))}")]


def _format_param(value: Any) -> str:
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
