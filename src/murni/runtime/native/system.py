"""What the native runtime's Python needs of the operating system. `system.ll` is the same for its machine code."""

import ctypes
import functools
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from murni.runtime.native import cgroups


def constants() -> dict[str, int]:
    """The values of the names that `system.ll` leaves open."""
    if os.name != "posix":
        raise RuntimeError("Murni's jit needs POSIX threads. On Windows, use WSL, or run under murni.disable_jit().")
    return {"monotonic_clock": time.CLOCK_MONOTONIC}


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def allowed_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def request_matrix_unit() -> bool:
    """Whether this process may use AMX. Linux allows it only after a request, as its state enlarges signal frames."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def cpu_quota() -> float:
    """How many cores' worth of time this process may use."""
    return cgroups.cpu_quota()


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """The most bytes that this process could ever hold. Linux grants more, and then kills the process that uses it."""
    try:
        fields = dict(line.split()[:2] for line in (root / "proc/meminfo").read_text().splitlines())
        memory, swap = (1024 * int(fields[name]) for name in ("MemTotal:", "SwapTotal:"))
    except (OSError, KeyError, ValueError):
        return math.inf
    return cgroups.usable_bytes(memory, swap, root)


def user_cache_folder() -> str:
    return "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def is_private(status: os.stat_result) -> bool:
    """Whether only this user and the administrator can write to a file."""
    return not hasattr(os, "getuid") or (status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022)
