"""Dotted paths into a pytree, such as `layers.0.weight`, and patterns that match them."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from murni.core import tree
from murni.core.source import at, user_source

_KEYS = (tree.SequenceKey, tree.DictKey, tree.GetAttrKey, tree.FlattenedIndexKey)
_WILDCARDS = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}


def segment(key: Any) -> str:
    return str(getattr(key, dataclasses.fields(key)[0].name) if isinstance(key, _KEYS) else key)


def join(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def named_leaves(root: Any) -> list[tuple[str, Any]]:
    """Each leaf of a pytree after its dotted path, in the order of `tree.leaves`."""
    return [(".".join(map(segment, path)), leaf) for path, leaf in tree.leaves_with_paths(root)]


def within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(ancestor + ".")


def normalised(pattern: str) -> str:
    """`layers[0].weight` as `layers.0.weight`."""
    if not isinstance(pattern, str):
        raise TypeError(f"A path is a string such as 'layers.0.weight', not {pattern!r:.80}.{at(user_source())}")
    return re.sub(r"\[(\d+|\*)\]", r".\1", pattern).removeprefix(".")


def matcher(pattern: str, descendants: bool = False) -> Callable[[str], Any]:
    """A test for paths: `*` stands for any text within one name, and `**` for any number of names."""
    pieces = re.split(r"(\*\*\.|\*\*|\*)", normalised(pattern))
    expression = "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces)
    return re.compile(expression + r"(?:\..*)?" * descendants, re.DOTALL).fullmatch


def no_match(pattern: str, paths: Iterable[str]) -> ValueError:
    paths, anywhere = list(paths), f"**.{normalised(pattern)}"
    closest = ", ".join(map(repr, difflib.get_close_matches(pattern, paths, 3, 0)))
    remedy = f"The closest are {closest}." if closest else "The tree is empty."
    if any(map(matcher(anywhere, descendants=True), paths)):
        remedy += f" Paths start at the top: the pattern {anywhere!r} finds that name at any depth."
    return ValueError(f"Nothing in the tree has the path {pattern!r}. {remedy}{at(user_source())}")


def matching(patterns: Sequence[str], paths: Sequence[str]) -> set[str]:
    """Those of `paths` that lie at or below a pattern. A pattern that finds nothing is an error."""
    found: set[str] = set()
    for pattern in patterns:
        hits = set(filter(matcher(pattern, descendants=True), paths))
        if not hits:
            raise no_match(pattern, paths)
        found |= hits
    return found
