"""Looking at values while transformed code runs. All of this keeps program order, whatever `ordered` says."""

import bdb
import builtins
import contextlib
import functools
import logging
import pdb
import string
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from murni.core import dtypes, tree
from murni.core.array import Array, NumpyArray, adopt
from murni.core.sizes import Condition, Size
from murni.core.skeleton import split
from murni.core.source import at, is_internal, user_source
from murni.core.tracing import Tracer
from murni.primitives.effects import notify
from murni.transforms.diagnostics.nans.watching import watching
from murni.transforms.guards.closures import in_progress

__all__ = ["breakpoint", "callback", "log", "nans", "print"]

_Valued = Array | Size | Condition  # What has its value only when the program runs.


def nans(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A block in which a call that would return a NaN raises FloatingPointError, which says where that was made.

    It names the operation, its line, the step of each loop round it, and the forward or backward pass. A NaN that
    is discarded before the call returns, as by `where`, is no error. It can also decorate a function.
    """
    return watching(bool(enabled))


def callback(
    callback: Callable[..., Any], *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> None:
    """Call a function with the concrete values of the arguments: once for each loop step or `vmap` example."""
    if not callable(callback):
        raise TypeError(f"debug.callback takes a function first, not {callback!r:.80}.{at(user_source())}")
    leaves, structure = tree.flatten((args, kwargs))
    arrays, skeleton = split([leaf if isinstance(leaf, _Valued) else None for leaf in leaves])
    others = [None if isinstance(leaf, _Valued) else leaf for leaf in leaves]

    def call(*buffers: NumpyArray) -> None:
        values = skeleton.fill(map(adopt, buffers))
        args, kwargs = structure.unflatten([other if value is None else value for value, other in zip(values, others)])
        callback(*args, **kwargs)

    notify(call, *arrays)


class _Fields(string.Formatter):
    """Checks that a format uses every argument and no other, without looking at any value."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[None, Any]:
        return None, super().get_field(field_name.partition(".")[0].partition("[")[0], args, kwargs)[1]

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def check_unused_args(self, used_args: Any, args: Any, kwargs: Any) -> None:
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args]:
            raise ValueError(
                f"The format does not use the arguments {unused}. Write print('x = {{}}', x), not an f-string."
                + at(user_source())
            )


class _Text(string.Formatter):
    """Formats a scalar as the Python number that it equals."""

    def format_field(self, value: Any, format_spec: str) -> str:
        is_number = isinstance(value, Array) and not value.ndim and value.dtype != dtypes.key
        return format(value.item() if is_number else value, format_spec)


def _emit(write: Callable[[str], Any], fmt: str, args: Any, kwargs: dict[str, Any], checked: bool) -> None:
    if not isinstance(fmt, str):
        raise TypeError(
            f"The first argument must be a format, as in print('{{}}', x), not {fmt!r:.80}.{at(user_source())}"
        )
    if checked:
        _Fields().vformat(fmt, args, kwargs)
    callback(lambda args, kwargs: write(_Text().vformat(fmt, args, kwargs)), args, kwargs)


def print(
    fmt: str,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Any,
) -> None:
    """Print `fmt.format(*args, **kwargs)` when the values are known."""
    _emit(builtins.print, fmt, args, kwargs, not skip_format_check)


def log(
    fmt: str,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Any,
) -> None:
    """Like `print`, but to the logger "murni.debug", at level INFO."""
    _emit(logging.getLogger(__name__).info, fmt, args, kwargs, not skip_format_check)


class _Snapshot:
    """A frame of the traced program: its place, and its variables, of which those that hold tracers are kept apart."""

    def __init__(self, frame: FrameType) -> None:
        stand_in = compile("\n" * (frame.f_lineno - 1) + "__enter__()", frame.f_code.co_filename, "exec")
        self.code, self.globals = stand_in.replace(co_name=frame.f_code.co_name), frame.f_globals
        self.variables = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)

    def take_traced(self) -> dict[str, Any]:
        return {name: self.variables.pop(name) for name, value in list(self.variables.items()) if _is_traced(value)}


def _is_traced(value: Any) -> bool:
    try:
        tracers = [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tracer)]
    except Exception:  # A variable may hold anything, such as a half-built object or a list that contains itself.
        return False
    return bool(tracers) and all(tracer.owner in in_progress() for tracer in tracers)


def _interact(options: dict[str, Any]) -> None:
    options = {"nosigint": True, **options}
    debugger = pdb.Pdb(**options)
    debugger.reset()
    debugger.interaction(sys._getframe(1), None)
    if debugger.quitting:
        raise bdb.BdbQuit


def breakpoint(*, num_frames: int | None = None, ordered: bool = False, **kwargs: Any) -> None:
    """Open pdb when this point runs, with concrete values in the variables of the innermost `num_frames` frames.

    `continue` goes on and `quit` raises BdbQuit. Changing a variable changes no result. `kwargs` go to `pdb.Pdb`.
    """
    snapshots: list[_Snapshot] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (not snapshots or len(snapshots) != num_frames):
        if not is_internal(frame):
            snapshots.append(_Snapshot(frame))
        frame = frame.f_back

    def stop(values: list[dict[str, Any]]) -> None:
        # Real frames that stand at the same lines, so that pdb's `list`, `up` and `where` work.
        enter: Any = functools.partial(_interact, kwargs)
        for snapshot, own in zip(snapshots, values):
            variables = snapshot.variables | own | {"__enter__": enter}
            enter = functools.partial(exec, snapshot.code, snapshot.globals, variables)
        enter()

    callback(stop, [snapshot.take_traced() for snapshot in snapshots])
