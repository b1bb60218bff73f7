"""How an error on an asynchronous device reaches Python.

A program that can fail has a status as its last result: an array of uint32, whose first word is 0, RAISED, or
FIRST_CHECK plus the number of the check that failed first. The other words are the values for that check's message,
or the ticket of the exception that a callback raised.
"""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import NumpyArray
from murni.core.types import ArrayType
from murni.primitives.effects import check_p

RAISED, FIRST_CHECK = 1, 2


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

    __slots__ = ("causes", "error", "is_sound", "read", "status")

    def __init__(
        self, causes: Sequence["Call"], status: Any = None, read: Callable[[Any], BaseException | None] = lambda _: None
    ) -> None:
        self.causes, self.status, self.read = causes, status, read
        self.error: BaseException | None = None
        self.is_sound = False  # True once it is known not to have failed.


class Ledger:
    """The calls whose outcome is not known yet, in the order in which they started."""

    def __init__(self) -> None:
        self.pending: collections.deque[Call] = collections.deque()
        self.unreported: BaseException | None = None
        self.has_failed = False
        self._lock = threading.RLock()

    def _settle_oldest(self) -> None:
        call = self.pending[0]
        try:
            own = call.read(call.status)
        except Exception as error:  # The device itself has failed.
            own = error
        call.error = next((cause.error for cause in call.causes if cause.error is not None), own)
        call.is_sound, call.causes, call.status = call.error is None, (), None
        if own is not None and call.error is own:
            self.has_failed, self.unreported = True, own if self.unreported is None else self.unreported
        self.pending.popleft()

    def add(self, call: Call) -> None:
        with self._lock:
            while self.pending and (self.pending[0].status is None or self.pending[0].status.is_ready()):
                self._settle_oldest()
            self.pending.append(call)

    def raise_first(self, call: Call | None = None) -> None:
        """Wait for every call so far. Raise the first failure that nobody has seen, or else the one behind `call`."""
        with self._lock:
            while self.pending:
                self._settle_oldest()
            error, self.unreported = call.error if call and self.unreported is None else self.unreported, None
        if error is not None:
            raise error
