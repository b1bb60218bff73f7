"""Machine code for a graph: from this process's memory, from the disk cache, or compiled now."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from murni.compiler.closing import Closed, fingerprint
from murni.compiler.cpu import pipeline, target
from murni.compiler.cpu.ir.allocations import Allocation, allocations
from murni.core import settings
from murni.core.graph import Graph
from murni.core.source import PACKAGE
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType
from murni.runtime.distributed.link import Link
from murni.runtime.native import cache, loader
from murni.runtime.native.executable import Executable, Image, Loaded

_KEPT_PROGRAMS = 256
_recent: dict[str, Loaded] = {}


def executable(graph: Graph, donated: tuple[bool, ...] = ()) -> Executable:
    """`graph` as native code for one device."""

    def make() -> Executable:
        with under(EAGER), settings.using(disable_jit=False):
            return linker(pipeline.close_for(graph, target.host()), donated, graph.output_types)(None)

    return graph.derived(("executable", donated), make)


def linker(
    closed: Closed, donated: tuple[bool, ...], types: Sequence[ArrayType]
) -> Callable[[Link | None], Executable]:
    """Loads the code of a closed graph. The function that it gives joins that code to other devices, or to none."""
    parts = (fingerprint(closed.graph), len(closed.constants), donated, _compiler_identity())
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    loaded = _recent.pop(key, None)
    if loaded is None and (stored := cache.read(key)):
        loaded = Loaded(Image.from_bytes(stored))
    elif loaded is None:
        with under(EAGER), settings.using(disable_jit=False):
            image = pipeline.build(closed.graph, len(closed.constants), donated, target.host(), parts[-1])
        loaded = Loaded(image)
        cache.write(key, loaded.image.to_bytes())
    _recent[key] = loaded
    if len(_recent) > _KEPT_PROGRAMS:
        _recent.pop(next(iter(_recent)), None)
    largest = functools.partial(_allocations, closed.graph, len(closed.constants), donated)
    return functools.partial(Executable, loaded, closed.constants, closed.sites, types, donated, largest=largest)


def _allocations(graph: Graph, constants: int, donated: tuple[bool, ...]) -> list[Allocation]:
    with under(EAGER), settings.using(disable_jit=False):
        return allocations(pipeline.plan(graph, constants, donated, target.host()))


@functools.cache
def _compiler_identity() -> str:
    """Changes with anything that could change the code made for a graph: our own source, LLVM and the CPU."""
    digest = hashlib.sha256(repr((loader.llvm_version(), target.host())).encode())
    for layer in ("core", "primitives", "compiler", "runtime"):
        for path in sorted(Path(PACKAGE, layer).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
