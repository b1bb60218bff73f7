"""Passing the alias on to every Python that this process starts.

The variable MURNI_JAX asks for it, and `_startup/_murni_alias.py` answers. A Python finds that through PYTHONPATH, or,
if it ignores or has lost PYTHONPATH, through the .pth file that is installed with Murni.
"""

import functools
import multiprocessing.spawn
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

_VARIABLE = "MURNI_JAX"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
_choice = "1"


def pass_on(strict: bool) -> None:
    global _choice
    os.environ[_VARIABLE] = _choice = "strict" if strict else "1"
    os.environ["PYTHONPATH"] = _search_path(os.environ)


def _search_path(environment: Mapping[str, str]) -> str:
    given = environment.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry != _STARTUP] if given else []
    return os.pathsep.join([_STARTUP, *others])


def _completed(given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """A child's environment, which is `given` unless that would lose the alias. None stands for this process's."""
    own: Mapping[str, str]
    own = os.environ if given is None else {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    needed = {_VARIABLE: own.get(_VARIABLE, _choice), "PYTHONPATH": _search_path(own)}
    return given if needed[_VARIABLE] in ("", "0") or needed.items() <= own.items() else {**own, **needed}


def _completing(start: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`start`, whose argument `env` is at `position`, with that completed."""

    @functools.wraps(start)
    def started(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return start(*args[:position], _completed(args[position]), *args[position + 1 :], **kwargs)
        return start(*args, **kwargs | {"env": _completed(kwargs.get("env"))})

    return started


class _Call:
    """Makes a call when it is unpickled."""

    def __init__(self, function: Callable[..., None], *args: Any) -> None:
        self.reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def watch_starts(install: Callable[[bool], None]) -> None:
    """Reach the children that are given an environment of their own, and those of `multiprocessing`."""
    subprocess.Popen.__init__ = _completing(subprocess.Popen.__init__, 11)  # type: ignore[method-assign]
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            setattr(os, name, _completing(getattr(os, name), 2))

    # A worker may be sent JAX's functions without ever importing `jax`, so it installs the alias at once: a spawned
    # process unpickles its parent's preparation data before it imports the main module.
    def prepare(name: str, plain: Any = multiprocessing.spawn.get_preparation_data) -> dict[str, Any]:
        choice = os.environ.get(_VARIABLE, _choice)
        return plain(name) | ({} if choice in ("", "0") else {"jax_alias": _Call(install, choice == "strict")})

    multiprocessing.spawn.get_preparation_data = prepare
    multiprocessing.set_forkserver_preload([])  # The server would import the main module before that.
