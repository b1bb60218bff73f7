"""Settings that change what a traced function means, and so belong to every trace's key."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple


class Settings(NamedTuple):
    x64: bool = False  # Python numbers and NumPy arrays default to 64 bits.
    explicit_64: bool = True  # A 64-bit dtype that is asked for by name is honoured even without `x64`.
    strict: bool = True  # An index out of range raises, where JAX would clamp, drop or fill.
    disable_jit: bool = False
    paired_words: bool = False  # Random bits come in the order of JAX before 0.5.
    nans: bool = False  # `debug.nans` is looking.
    checks: frozenset[str] = frozenset()  # Which of "user", "index", "nan" and "div" `checkify` is looking for.
    mesh: Any = None  # The one that a bare PartitionSpec refers to.
    manual: tuple[Any, ...] = ()  # The axes that `shard_map` has taken over.
    extra: frozenset[tuple[str, Any]] = frozenset()  # The options of a higher layer, as pairs of name and value.


class _Local(threading.local):
    override: Settings | None = None


_local = _Local()
_defaults = Settings()


def current() -> Settings:
    """The settings in force on this thread."""
    return _local.override or _defaults


def update(**changes: Any) -> None:
    """Change the settings of the whole process."""
    global _defaults
    _defaults = _defaults._replace(**changes)
    if _local.override:
        _local.override = _local.override._replace(**changes)


@contextlib.contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change this thread's settings for the length of a block."""
    before, _local.override = _local.override, current()._replace(**changes)
    try:
        yield
    finally:
        _local.override = before
