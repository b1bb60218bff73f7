"""Starting a program in several processes."""

import importlib.util
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from murni.runtime.processes import job
from murni.runtime.threads import thread_count

WORDS = "MURNI_COMMAND"


def launch(count: int, words: Sequence[str]) -> NoReturn:
    """Become mpiexec, running `murni words` in each of `count` processes."""
    # The launcher in this environment belongs to the MPI that mpi4py loads there.
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if launcher is None or importlib.util.find_spec("mpi4py") is None:
        sys.exit("murni: several processes need MPI. Install murni[mpi], or mpi4py beside your cluster's own MPI.")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # NumPy's threads share the cores too.
        os.environ.setdefault(name, str(max(1, thread_count() // count)))
    # mpiexec reads a lone colon as the start of another program, so the words travel apart from the command.
    os.environ[WORDS] = json.dumps(list(words))
    sys.stdout.flush()
    os.execv(launcher, [launcher, "-n", str(count), sys.executable, "-m", "murni"])


def launched_words() -> list[str] | None:
    """The command line that `launch` meant for this process."""
    return json.loads(os.environ.pop(WORDS, "null"))


def as_member(run: Callable[[], int]) -> int:
    """Run a program. If it exits with a failure, so does the whole job that this process is in."""
    if (processes := job()) is None:
        return run()
    try:
        status: Any = run()
    except SystemExit as ending:
        status = ending.code
    if isinstance(status, int | None):
        return processes.fail(lambda: None, status) if status else 0
    processes.fail(lambda: print(status, file=sys.stderr))
