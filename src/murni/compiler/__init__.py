"""From a graph to one native function. `cpu.pipeline` lists the passes; docs/compiler.md walks through them."""

from murni.compiler.native import executable

__all__ = ["executable"]
