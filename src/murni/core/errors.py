"""Murni's own exceptions and warnings, and the filter that keeps its frames out of users' tracebacks."""

import os
import warnings
from types import TracebackType
from typing import Any

from murni.core.source import Source, is_internal, user_source

_warned: dict[Any, Any] = {}


class ConcretizationTypeError(TypeError):
    """Python needed the value of an array that is only being traced."""


class TracerBoolConversionError(ConcretizationTypeError):
    """A traced array was the condition of a Python `if` or `while`."""


class TracerIntegerConversionError(ConcretizationTypeError):
    """A traced array was used as a Python integer."""


class TracerArrayConversionError(ConcretizationTypeError):
    """A traced array was handed to NumPy."""


class NonConcreteBooleanIndexError(IndexError):
    """The shape of a result would depend on a traced mask."""


class UnexpectedTracerError(RuntimeError):
    """A traced value was used after its transformation had ended."""


class DonatedArrayError(RuntimeError):
    """An array was used after it had been donated or deleted."""


class CheckError(AssertionError):
    """The condition of `murni.check` was false."""


class VerificationError(AssertionError):
    """A graph is malformed: a fault in Murni or in a user-defined primitive."""


class KeyReuseWarning(UserWarning):
    """A traced function draws twice from one random key."""


class RecompilationWarning(UserWarning):
    """A jitted function has been traced many times."""


def warn(category: type[Warning], message: str, source: Source | None = None) -> None:
    """A warning at `source`, or else at the user's line."""
    warnings.warn_explicit(message, category, *(source or user_source() or ("<unknown>", 0)), registry=_warned)


def without_internal_frames(error: BaseException) -> BaseException:
    """Drop Murni's frames from the traceback of `error`, unless MURNI_TRACEBACK=full."""
    if os.environ.get("MURNI_TRACEBACK") == "full":
        return error
    entries, entry = [], error.__traceback__
    while entry is not None:
        if not is_internal(entry.tb_frame):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(kept)
