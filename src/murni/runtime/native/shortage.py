"""When a call needs more memory than there is."""

from collections.abc import Sequence

from murni.core.printing import format_bytes

_LISTED = 5


def shortage(intermediates: int, results: int, largest: Sequence[object]) -> MemoryError:
    return MemoryError(
        f"This jitted function needs {format_bytes(intermediates)} for intermediate values and {format_bytes(results)} "
        "for its results, which the system cannot give. Use a smaller batch, lax.map in place of vmap, or "
        "murni.checkpoint. Its largest buffers are:" + "".join(f"\n  {buffer}" for buffer in largest[:_LISTED])
    )
