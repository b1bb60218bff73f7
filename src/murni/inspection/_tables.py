"""Numbers and tables as text."""

import itertools
import linecache
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from murni.core.source import Source


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    numeric: int  # How many of the first columns hold numbers.
    rows: Sequence[tuple[Sequence[str], frozenset[Source]]]  # The cells, and the user's lines that they are about.

    def text(self, limit: int = 20) -> str:
        rows = [self.header, *(cells for cells, _ in self.rows[:limit])]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join(f"{cell:{'>' if n < self.numeric else '<'}{widths[n]}}" for n, cell in enumerate(cells)).rstrip()
            for cells in rows
        ]
        lines += [f"and {len(self.rows) - limit} more"] * (len(self.rows) > limit)
        return "\n  ".join([self.title, *lines])


def count(number: float, unit: str) -> str:
    """Such as 4.23 MFLOP."""
    power = min((len(f"{number:.0f}") - 1) // 3, 6)
    value = number / 1000**power
    return f"{value:.{3 - len(str(int(value)))}f} {'kMGTPE'[power - 1]}{unit}" if power else f"{number:.0f} {unit}"


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1}f} {unit}"


def places(sources: Iterable[Source]) -> str:
    """Such as model.py:3-5,9."""
    files = []
    for file, group in itertools.groupby(sorted(sources), key=lambda source: source.file):
        numbers = [source.line for source in group]
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        files.append(f"{os.path.basename(file)}:{','.join(spans)}")
    return " ".join(files)


def line_text(source: Source) -> str:
    return linecache.getline(*source).rstrip()
