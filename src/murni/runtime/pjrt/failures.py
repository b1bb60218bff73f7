"""How an error on an asynchronous device reaches Python.

A program that can fail has a status as its last result: an array of uint32, whose first word is 0, RAISED, or
FIRST_CHECK plus the number of the check that failed first. The other words are the values for that check's message,
or the ticket of the exception that a callback raised.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import NumpyArray
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.primitives.effects import check_p

RAISED, FIRST_CHECK = 1, 2


def explained(error: Exception, what: str = "The device could not run a jitted function") -> Exception:
    """An error of the plugin's, with a remedy."""
    if "RESOURCE_EXHAUSTED" in str(error):
        remedy = "Use a smaller batch, murni.checkpoint, or more devices."
        return MemoryError(f"{what}: it has too little memory. {remedy}\n{error}{at(user_source())}")
    return RuntimeError(f"{what}. MURNI_PLATFORM=cpu does without it.\n{error}{at(user_source())}")


def words_of(type: ArrayType) -> int:
    """An element takes a whole number of words, with its lowest bits first."""
    return type.size * max(type.dtype.itemsize // 4, 1)


class Check(NamedTuple):
    params: dict[str, Any]
    shown: Sequence[ArrayType]

    def error(self, words: NumpyArray) -> BaseException:
        values = []
        for type in self.shown:
            own, words = np.split(words, [words_of(type)])
            narrow = own.astype(dtypes.unsigned(type.dtype)) if type.dtype.itemsize < 4 else own
            values.append(narrow.view(type.dtype).reshape(type.shape))
        try:
            check_p.evaluate(np.array(True), *values, **self.params)
        except Exception as error:
            return error.with_traceback(None)
        raise AssertionError("A check that has failed must raise.")


class Call:
    """One run of a program that can fail, or whose arguments come from several such runs."""

    __slots__ = ("causes", "error", "is_sound", "read", "status", "thread", "turn")

    def __init__(
        self, causes: Sequence["Call"], status: Any = None, read: Callable[[Any], BaseException | None] = lambda _: None
    ) -> None:
        self.causes, self.status, self.read = causes, status, read
        self.thread: threading.Thread | None = threading.current_thread()  # The one to tell of a failure.
        self.turn = 0
        self.error: BaseException | None = None
        self.is_sound = False  # True once it is known not to have failed.


class Ledger:
    """The calls whose outcome is not known yet, in the order in which they started."""

    def __init__(self) -> None:
        self.turn = 0  # That of the latest call.
        self.pending: collections.deque[Call] = collections.deque()
        self.unreported: list[Call] = []  # Those that failed by themselves, and that nobody has heard of.
        self.has_failed = False
        self._lock = threading.RLock()

    def _settle_oldest(self) -> None:
        call = self.pending[0]
        try:
            own = call.read(call.status)
        except Exception as error:  # The device itself has failed.
            own = explained(error)
        call.error = next((cause.error for cause in call.causes if cause.error is not None), own)
        call.is_sound, call.causes, call.status = call.error is None, (), None
        if own is not None and call.error is own:
            self.has_failed = True
            self.unreported += [call] * (call.thread is not None)
        self.pending.popleft()

    def add(self, call: Call) -> None:
        with self._lock:
            while self.pending and (self.pending[0].status is None or self.pending[0].status.is_ready()):
                self._settle_oldest()
            call.turn = self.turn = self.turn + 1
            self.pending.append(call)

    def settle(self, turn: int) -> None:
        """Wait for the calls up to this turn, but without the lock, as a callback of theirs may read an array."""
        while True:
            with self._lock:
                if not self.pending or (call := self.pending[0]).turn > turn:
                    return
                status = call.status
            if status is not None:
                with contextlib.suppress(Exception):  # Reading it will raise that again.
                    status.block_until_ready()
            with self._lock:
                if self.pending and self.pending[0] is call:
                    self._settle_oldest()

    def raise_first(self, turn: int, call: Call | None = None) -> None:
        """Raise this thread's first unreported failure up to this turn, or else the one behind `call`.

        Reporting one also drops those of the later calls, which would never have started on a CPU.
        """
        self.settle(turn)
        thread = threading.current_thread()
        with self._lock:
            earlier = (failed for failed in self.unreported if failed.thread is thread and failed.turn <= turn)
            if (first := next(earlier, call)) is None or first.error is None:
                return
            if first in self.unreported:
                for later in [*self.pending, *self.unreported]:
                    later.thread = None if later.thread is first.thread and later is not first else later.thread
            self.unreported = [
                failed for failed in self.unreported if failed.thread and failed.error is not first.error
            ]
        raise first.error
