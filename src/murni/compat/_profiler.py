"""`jax.profiler`: a timeline of jitted calls and annotated blocks, in the format that Perfetto and Chrome read."""

import contextlib
import functools
import gzip
import json
import os
import pathlib
import platform
import threading
import time
from collections.abc import Iterator
from typing import Any

from murni.compat._absent import refuse
from murni.compat._stages import Wrapped
from murni.transforms.arguments import Function, name_of

__all__ = ["StepTraceAnnotation", "TraceAnnotation", "annotate_function", "start_trace", "stop_trace", "trace"]


class _Recording:
    def __init__(self, folder: pathlib.Path, for_perfetto: bool) -> None:
        self.events: list[dict[str, Any]] = []
        self.folder, self.start = folder, time.perf_counter()
        self.names = [f"{platform.node()}.trace.json.gz", *["perfetto_trace.json.gz"] * for_perfetto]
        self.own_call = vars(Wrapped).get("__call__")


_recording: _Recording | None = None


class TraceAnnotation:
    """A block that shows in the timeline."""

    def __init__(self, name: str, **labels: Any) -> None:
        self.name, self.labels = name, labels

    def __enter__(self) -> "TraceAnnotation":
        self.start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        if recording := _recording:
            times = {"ts": 1e6 * (self.start - recording.start), "dur": 1e6 * (time.perf_counter() - self.start)}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            recording.events.append({"name": self.name, "ph": "X", "args": self.labels, **times, **place})


StepTraceAnnotation = TraceAnnotation


def annotate_function(func: Function, name: str | None = None, **labels: Any) -> Function:
    @functools.wraps(func)
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with TraceAnnotation(name or getattr(func, "__qualname__", name_of(func)), **labels):
            return func(*args, **kwargs)

    return annotated


def start_trace(
    log_dir: Any, create_perfetto_link: bool = False, create_perfetto_trace: bool = False, profiler_options: Any = None
) -> None:
    global _recording
    if _recording:
        raise RuntimeError("A trace is being recorded already. Call stop_trace first.")
    if create_perfetto_link:
        refuse("create_perfetto_link", "Set create_perfetto_trace, and open that file in Perfetto.")
    folder = pathlib.Path(log_dir, "plugins", "profile", time.strftime("%Y_%m_%d_%H_%M_%S"))
    folder.mkdir(parents=True, exist_ok=True)
    _recording, call = _Recording(folder, create_perfetto_trace), Wrapped.__call__

    def timed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with TraceAnnotation(f"jit({name_of(self.__wrapped__)})"):
            return call(self, *args, **kwargs)

    Wrapped.__call__ = timed  # type: ignore[method-assign]  # Only for now, so that other calls cost nothing.


def stop_trace() -> None:
    global _recording
    if not _recording:
        raise RuntimeError("No trace is being recorded. Call start_trace first.")
    recording, _recording = _recording, None
    del Wrapped.__call__
    if recording.own_call:
        Wrapped.__call__ = recording.own_call  # type: ignore[method-assign]
    text = json.dumps({"displayTimeUnit": "ns", "traceEvents": recording.events}, default=str)
    for name in recording.names:
        (recording.folder / name).write_bytes(gzip.compress(text.encode()))


@contextlib.contextmanager
def trace(log_dir: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    start_trace(log_dir, *args, **kwargs)
    try:
        yield
    finally:
        stop_trace()
