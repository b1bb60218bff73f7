"""How many threads to use."""

import math
import os
from pathlib import Path

from murni.runtime.processes import job

MAX_THREADS = 512


def thread_count() -> int:
    """MURNI_NUM_THREADS, or else the cores that this process may run on, within its cgroup's quota.

    The processes of a job that may run on the same cores share them.
    """
    chosen = os.environ.get("MURNI_NUM_THREADS", "").strip()
    if chosen:
        if not (chosen.isdecimal() and 1 <= int(chosen) <= MAX_THREADS):
            raise ValueError(
                f"MURNI_NUM_THREADS is {chosen!r}. Set it to a number from 1 to {MAX_THREADS}, or unset it."
            )
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sharing = processes.neighbours if (processes := job()) else 1
    return max(1, math.ceil(min(cores, cgroup_quota(), MAX_THREADS)) // sharing)


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, of this process's cgroups and their ancestors."""
    quotas = [math.inf]
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = (*line.split(":", 2), "", "")[:3]
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            place = root / "sys/fs/cgroup" / controllers / folder
            limit = _words(place / "cpu.max") or _words(place / "cpu.cfs_quota_us") + _words(
                place / "cpu.cfs_period_us"
            )
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                quotas.append(int(limit[0]) / int(limit[1]))
    return min(quotas)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
