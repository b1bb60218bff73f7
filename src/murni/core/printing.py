"""Graphs as text."""

import os
from typing import Any

import numpy as np

from murni.core.graph import Atom, Graph, Var


def format_graph(graph: Graph, sources: bool = False) -> str:
    """One operation a line, with the user's file and line beside it if `sources`."""
    return "\n".join(_Printer(sources).lines(graph, "graph"))


class _Printer:
    def __init__(self, sources: bool) -> None:
        self.sources = sources
        self.names: dict[Var, str] = {}

    def use(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.names.setdefault(atom, f"%{len(self.names)}")
        return f"constant<{atom.type}>" if atom.ndim else str(atom.buffer)

    def declare(self, variables: Any) -> str:
        return ", ".join(f"{self.use(var)}: {var.type}" for var in variables)

    def lines(self, graph: Graph, title: str) -> list[str]:
        lines = [f"{title}({self.declare(graph.inputs)}):"]
        for op in graph.ops:
            words, nested = [self.use(atom) for atom in op.inputs], []
            results = f"{self.declare(op.outputs)} = " if op.outputs else ""
            for name, value in op.params.items():
                held = value if isinstance(value, tuple) else (value,)
                if held and isinstance(held[0], Graph):
                    nested += [line for inner in held for line in self.lines(inner, name)]
                else:
                    words.append(f"{name}={_format_param(value)}")
            place = f"  # {os.path.basename(op.source.file)}:{op.source.line}" if self.sources and op.source else ""
            lines.append(f"  {results}{op.primitive.name}({', '.join(words)}){place}")
            lines += [f"    {line}" for line in nested]
        return [*lines, f"  return {', '.join(map(self.use, graph.outputs))}"]


def _format_param(value: Any) -> str:
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
