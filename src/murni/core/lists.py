"""Small operations on lists that come with a flag for each item."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Flags = Sequence[bool]


def keep(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def drop(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if not flag]


def merge(flags: Flags, flagged: Iterable[T], others: Iterable[T]) -> list[T]:
    """The inverse of `keep` and `drop`."""
    sources = iter(others), iter(flagged)
    return [next(sources[flag]) for flag in flags]


def spread(flags: Flags, flagged: Iterable[T]) -> list[T | None]:
    """The inverse of `keep`, with None in the gaps."""
    source = iter(flagged)
    return [next(source) if flag else None for flag in flags]


def cut(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Runs of these lengths, and then the rest."""
    runs, start = [], 0
    for count in counts:
        runs.append(list(items[start : start + count]))
        start += count
    return [*runs, list(items[start:])]


def either(*flag_lists: Flags) -> list[bool]:
    return [any(flags) for flags in zip(*flag_lists, strict=True)]


def present(items: Iterable[object]) -> list[bool]:
    return [item is not None for item in items]
