"""Starting a program in several processes."""

import json
import os
import shutil
import socket
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

from murni.cli._supervising import follow_supervisor, supervise
from murni.core.errors import ProcessError
from murni.runtime.distributed import launchers
from murni.runtime.distributed.joining import job, joined, load_mpi
from murni.runtime.native.threads import thread_count

WORDS = "MURNI_COMMAND"
# Data moves through shared memory, but MPI's network libraries listen all the same, on each interface that they may.
_INTERFACES = (
    "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE", "FI_UDP_IFACE", "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
)  # fmt: skip
_OPEN_MPI = {"OMPI_MCA_btl": "^tcp"}


def mpiexec() -> str | None:
    """The one in this environment belongs to the MPI that mpi4py loads there."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def launch(count: int, words: Sequence[str]) -> int:
    """Run `murni words` in each of `count` processes on this machine, and give the job's exit status."""
    try:
        vendor = load_mpi().get_vendor()[0]
    except (ImportError, RuntimeError):
        sys.exit("murni: several processes need MPI. Install murni[mpi], or mpi4py beside your cluster's own MPI.")
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    threads = str(max(1, thread_count() // count))  # NumPy's threads share the cores too.
    defaults = dict.fromkeys(_INTERFACES, loopback) | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
    # mpiexec reads a lone colon as the start of another program, so the words travel apart from the command.
    environment = defaults | launchers.outside() | {WORDS: json.dumps(list(words))}
    command = [sys.executable, "-m", "murni"]
    sys.stdout.flush()
    if vendor not in ("Open MPI", "Microsoft MPI"):  # These two do not speak PMI 1.
        return supervise(count, command, environment)
    if (launcher := mpiexec()) is None:
        sys.exit(f"murni: mpi4py uses {vendor}, whose mpiexec was not found. Put its folder in PATH.")
    os.execve(launcher, [launcher, "-n", str(count), *command], _OPEN_MPI | environment)


def launched_words() -> list[str] | None:
    """The command line that `launch` meant for this process."""
    return json.loads(os.environ.pop(WORDS, "null"))


def join_launch() -> None:
    """For a process that `launch` started. All start together, so they join before the program can fail or leave."""
    try:
        job(is_supervised=follow_supervisor())
    except ProcessError as error:
        sys.exit(f"murni: {error}")


def as_member(run: Callable[[], int]) -> int:
    """Run a program. If it exits with a failure, so does the whole job that this process has joined."""
    try:
        status: Any = run()
    except SystemExit as ending:
        if joined() is None:
            raise
        status = ending.code
    if (processes := joined()) is None or status in (0, None):
        return status or 0
    if isinstance(status, int):
        processes.fail(lambda: None, status)
    processes.fail(lambda: print(status, file=sys.stderr))
