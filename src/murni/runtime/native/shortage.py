"""When a call needs more memory than there is."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from murni.core.printing import format_bytes
from murni.runtime.native.cgroups import usable_bytes

_LISTED = 5


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """The most bytes that this process could ever hold. Linux grants more, and then kills the process that uses it."""
    try:
        fields = dict(line.split()[:2] for line in (root / "proc/meminfo").read_text().splitlines())
        memory, swap = (1024 * int(fields[name]) for name in ("MemTotal:", "SwapTotal:"))
    except (OSError, KeyError, ValueError):
        return math.inf
    return usable_bytes(memory, swap, root)


def shortage(intermediates: int, results: int, largest: Sequence[object]) -> MemoryError:
    return MemoryError(
        f"This jitted function needs {format_bytes(intermediates)} for intermediate values and {format_bytes(results)} "
        "for its results, which the system cannot give. Use a smaller batch, lax.map in place of vmap, or "
        "murni.checkpoint. Its largest buffers are:" + "".join(f"\n  {buffer}" for buffer in largest[:_LISTED])
    )
