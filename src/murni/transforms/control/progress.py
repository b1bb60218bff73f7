"""`progress=True`: a loop tells Python how far it is, about a thousand times at most."""

import importlib
import sys
import threading
import time
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.graph import Graph
from murni.core.source import at, user_source
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add, div, rem, sub
from murni.primitives.control import cond_p
from murni.primitives.effects import notify, notify_p
from murni.primitives.elementwise import convert, eq, or_
from murni.primitives.shapes import iota

COUNT = ArrayType((), dtypes.int64)
_REPORTS = 1000
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 5.0  # On a terminal, where the line is rewritten; elsewhere, where it is added.


class Bar(threading.local):
    """Shows on standard error how many of a loop's steps are done."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.done = self.total = 0
        self.started = self.shown = 0.0

    def __call__(self, done: Any, total: Any) -> None:
        done, total, now = int(done), int(total), time.monotonic()
        if done == 1 and not (self.done == 1 and total <= self.total > 1):
            self.total, self.started, self.shown = total, now, now
        elif total < self.total or done <= self.done:  # Under vmap, every example may report. The longest one counts.
            return
        self.done, terminal = done, sys.stderr.isatty()
        if done in (1, total) or now - self.shown >= (_REDRAW_SECONDS if terminal else _LOG_SECONDS):
            self.shown, end = now, "\n" * (done == total)
            text = self.text(now - self.started)
            print(f"\r{text}\x1b[K{end}" if terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    def backward(self) -> "Bar":
        return Bar(f"{self.label}, backward")

    def text(self, seconds: float) -> str:
        # Only its formatting: a tqdm object rewrites its line in a log too, and stays open if the loop is interrupted.
        meter = importlib.import_module("tqdm").tqdm.format_meter  # Importing it is slow.
        return meter(self.done, self.total, seconds, prefix=self.label, ascii=True, unit="step", initial=1)


def bar_for(name: str, progress: Any) -> Bar | None:
    if not isinstance(progress, bool | str):
        raise TypeError(f"{name}: progress is True, False or a label, not {progress!r:.80}.{at(user_source())}")
    return Bar(name if progress is True else progress) if progress else None


def report(bar: Bar, done: Array, total: Array | int) -> None:
    """After a step. Compiled code leaves for Python only after the first, the last and evenly spaced ones."""
    total = convert(total, COUNT.dtype) if isinstance(total, Array) else scalar(total, COUNT.dtype)
    done = convert(done, COUNT.dtype)
    due = or_(or_(eq(done, 1), eq(done, total)), eq(rem(done, add(div(total, _REPORTS), 1)), 0))
    tell = graph_of(lambda *counts: notify(bar, *counts) or [], [COUNT, COUNT])  # type: ignore[func-returns-value]
    cond_p.bind(convert(due, dtypes.int32), done, total, branches=(Graph(tell.inputs, [], []), tell))


def counting(body: Graph, constants: int, bar: Bar, total: int) -> Graph:
    """The body of a scan, with a first carry that counts its steps and reports them."""

    def step(*values: Array) -> list[Array]:
        results, done = body(*values[:constants], *values[constants + 1 :]), add(values[constants], 1)
        report(bar, done, total)
        return [done, *results]

    types = body.input_types
    return graph_of(step, [*types[:constants], COUNT, *types[constants:]])


def countdown(total: int, reverse: bool) -> Array:
    """For each slice of a scan, how many steps the loop in the other direction has done with it."""
    places = iota(COUNT.dtype, (total,), 0)
    return add(places, 1) if reverse else sub(total, places)


def bar_of(body: Graph) -> Bar | None:
    """The bar that a loop with this body reports to."""
    inner = (op for outer in body.ops if outer.primitive is cond_p for op in outer.params["branches"][-1].ops)
    functions = (op.params["function"] for op in inner if op.primitive is notify_p)
    return next((function for function in functions if isinstance(function, Bar)), None)
