"""Sparing Python's collector the work of tracing and compiling, which make many objects and free few."""

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 500_000  # New objects between collections; by default 700 to 2,000.


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    before = gc.get_threshold()
    if is_frequent := 0 < before[0] < _RARELY:
        gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        if is_frequent:
            gc.set_threshold(*before)
