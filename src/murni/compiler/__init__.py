"""From a graph to one native function."""

from typing import Any

from murni.core.graph import Graph
from murni.primitives.control import interpret


class _Interpreted:
    def __init__(self, graph: Graph, donated: Any) -> None:
        self.graph, self.donated = graph, donated

    def run(self, buffers: Any) -> Any:
        return interpret(self.graph, buffers)

    def run_donating(self, arrays: Any) -> Any:
        buffers = [array.buffer for array in arrays]
        for array, flag in zip(arrays, self.donated):
            if flag:
                array.delete()
        return self.run(buffers)


def executable(graph: Graph, donated: Any = ()) -> Any:
    return _Interpreted(graph, donated)
