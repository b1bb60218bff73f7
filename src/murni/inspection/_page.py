"""The page of an explanation. All that it shows travels as JSON, and reaches the document only as text."""

import html
import itertools
import json
import linecache
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from murni.core.printing import Line
from murni.core.source import Source
from murni.inspection._tables import Table, line_text

_CONTEXT = 3  # Lines of source on either side of one that made an operation.


def render(
    title: str, facts: Sequence[Sequence[str]], tables: Sequence[Table], listings: Mapping[str, Sequence[Line]]
) -> str:
    used = frozenset[Source]().union(*{line.sources for lines in listings.values() for line in lines})
    numbers = {source: number for number, source in enumerate(sorted(used))}

    def marks(sources: frozenset[Source]) -> list[int]:
        return sorted(numbers[source] for source in sources if source in numbers)

    def blocks(lines: Sequence[Line]) -> list[Any]:
        runs = itertools.groupby(lines, key=lambda line: line.sources)
        return [["\n".join(line.text for line in run), marks(sources)] for sources, run in runs]

    data = {
        "title": title,
        "facts": facts,
        "files": [_excerpt(file, numbers) for file in dict.fromkeys(source.file for source in numbers)],
        "tables": [[*table[:3], [[cells, marks(sources)] for cells, sources in table.rows]] for table in tables],
        "stages": [[name, blocks(lines)] for name, lines in listings.items()],
    }
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    # Without a "<", nothing in the data can end the script that holds it.
    return template.replace("$DATA", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


def _excerpt(file: str, numbers: Mapping[Source, int]) -> list[Any]:
    """The file's name, and for some lines: (line number, text, the number by which stages refer to it or None)."""
    own, length = {source.line for source in numbers if source.file == file}, len(linecache.getlines(file))
    near = {n for line in own for n in range(max(line - _CONTEXT, 1), min(line + _CONTEXT, length) + 1)}
    sources = [Source(file, line) for line in sorted(own | near)]
    return [
        os.path.basename(file),
        [[s.line, line_text(s) if length else "(no source)", numbers.get(s)] for s in sources],
    ]


def framed(page: str) -> str:
    """The page inside a notebook's, with which it then shares no style, script or origin."""
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:6px"
    return (
        f'<iframe title="murni.explain" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
    )
