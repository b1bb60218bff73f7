"""What the environment says of the launcher that started this process. Reading it waits for no other process."""

import os
import re
from typing import NamedTuple

_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"  # Only srun sets it. SLURM_NTASKS also reaches a batch script, which runs once.
# An mpiexec inside a Slurm step inherits the step's variables, so its own come first.
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", _SLURM_SIZE)
_IDENTITY = (*_SIZES, "PMI_RANK", "PMI_FD", "PMIX_RANK", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
_OWNER = "MURNI_JOB_OWNER"  # Tells the children of a member that they are none.
_is_disowned = False


class Launch(NamedTuple):
    """Several processes that were started together."""

    size: int | None  # PMIx alone does not say.
    local_size: int  # How many are on this machine.
    by_srun: bool  # Its tasks may well be independent, as in a sweep.


def _number(names: tuple[str, ...]) -> int | None:
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def _identity() -> str:
    return ",".join(os.environ.get(name, "") for name in _IDENTITY)


def current() -> Launch | None:
    """The launch that this process is a member of. A member's child inherits its variables, but is no member."""
    size, local_size = _number(_SIZES), _number(_LOCAL_SIZES)
    if _is_disowned or not (size > 1 if size is not None else "PMIX_RANK" in os.environ):
        return None
    owner, _, identity = os.environ.get(_OWNER, "").partition(" ")
    if identity == _identity() and owner != str(os.getpid()):
        return None
    by_srun = local_size is None and _SLURM_SIZE in os.environ
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # Such as 4(x3),2.
    return Launch(size, local_size or max(map(int, counts), default=1), by_srun)


def claim() -> None:
    """Keep this process's children out of its launch."""
    os.environ[_OWNER] = f"{os.getpid()} {_identity()}"


def disown() -> None:
    """Keep this process out of its launch too."""
    global _is_disowned
    _is_disowned = True
    os.environ[_OWNER] = f"nobody {_identity()}"


def outside() -> dict[str, str]:
    """The environment without what an enclosing launch says, from which to start another."""
    prefixes = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", _OWNER)
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
