"""From a graph to one native function. `pipeline` lists the passes; docs/compiler.md walks through them."""

import functools
import hashlib
from pathlib import Path

from murni.compiler import pipeline
from murni.compiler.closing import close, fingerprint
from murni.compiler.cpu import target
from murni.core import settings
from murni.core.graph import Graph
from murni.core.source import PACKAGE
from murni.core.tracing import EAGER, under
from murni.runtime import cache, loader
from murni.runtime.executable import Executable, Image, Loaded

__all__ = ["executable"]

_KEPT_PROGRAMS = 256
_recent: dict[str, Loaded] = {}


def executable(graph: Graph, donated: tuple[bool, ...] = ()) -> Executable:
    """`graph` as native code: from this process's memory, from the disk cache, or compiled now."""

    def make() -> Executable:
        with under(EAGER), settings.using(disable_jit=False):
            closed = close(graph)
            parts = (fingerprint(closed.graph), len(closed.constants), donated, _compiler_identity())
            key = hashlib.sha256(repr(parts).encode()).hexdigest()
            loaded = _recent.pop(key, None)
            if loaded is None and (stored := cache.read(key)):
                loaded = Loaded(Image.from_bytes(stored))
            elif loaded is None:
                loaded = Loaded(pipeline.build(closed.graph, len(closed.constants), donated, target.host()))
                cache.write(key, loaded.image.to_bytes())
        _recent[key] = loaded
        if len(_recent) > _KEPT_PROGRAMS:
            _recent.pop(next(iter(_recent)), None)
        return Executable(loaded, closed.constants, closed.sites, graph.output_types, donated)

    return graph.derived(("executable", donated), make)


@functools.cache
def _compiler_identity() -> str:
    """Changes with anything that could change the code made for a graph: our own source, LLVM and the CPU."""
    digest = hashlib.sha256(repr((loader.llvm_version(), target.host())).encode())
    for layer in ("core", "primitives", "compiler", "runtime"):
        for path in sorted(Path(PACKAGE, layer).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
