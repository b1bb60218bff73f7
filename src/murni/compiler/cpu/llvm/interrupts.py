"""Where long kernels look for Ctrl-C. A look reads the clock at most, and Python is asked a few times a second.

A function that looks takes the call's frame as `%call`, and gives nonzero if it was cut short. Its results are then
incomplete, so its callers return at once.
"""

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.nest import Nest

LOOK_CYCLES = 1 << 22  # Estimated work between two looks. Cache misses can make it a hundred times as long.
_ACCESS_CYCLES = 4


def steps_between_looks(nest: Nest) -> int | None:
    """How many statements of `nest` may run between two looks, or None if all of it is too short to need one."""
    each = 1 if nest.factors else sum(map(cost_model.of_node, nest.nodes)) + _ACCESS_CYCLES * len(nest.accesses)
    return max(1, LOOK_CYCLES // each) if nest.points * each > 8 * LOOK_CYCLES else None


def look(name: str) -> list[str]:
    """Instructions that return if the call has been interrupted, and otherwise go on in the block `name`."""
    return [
        f"%{name}.status = call i32 @murni_interrupted(ptr %call)",
        f"%{name}.stop = icmp ne i32 %{name}.status, 0",
        f"br i1 %{name}.stop, label %{name}.leave, label %{name}, !prof !0",
        f"{name}.leave:",
        "ret i32 1",
        f"{name}:",
    ]
