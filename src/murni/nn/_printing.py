"""How a Module prints: its tree, with shapes and parameter counts."""

import math
from typing import Any

from murni.core import dtypes, tree
from murni.nn import _paths as paths
from murni.nn._containers import ARRAYS, is_dynamic
from murni.nn._module import Module, layout_of, parts, trainable_flags


def install() -> None:
    Module.__repr__ = lambda self: _describe(self, "", frozenset())  # type: ignore[method-assign]


def _sizes(node: Any) -> tuple[int, int]:
    """How many numbers are trained, and how many there are."""
    sizes = [math.prod(leaf.shape) if isinstance(leaf, ARRAYS) else 0 for leaf in tree.leaves(node)]
    return sum(size for size, flag in zip(sizes, trainable_flags(node)) if flag), sum(sizes)


def _describe(node: Any, path: str, frozen: frozenset[str]) -> str:
    if isinstance(node, ARRAYS):
        return f"{dtypes.name(node.dtype)}[{','.join(map(str, node.shape))}]" + " (frozen)" * (path in frozen)
    if isinstance(node, Module):
        if node._layout is None:
            return f"<unfinished {type(node).__name__}>"
        frozen, (trained, total) = layout_of(node).frozen, _sizes(node)
        entries = [
            f"{k}={_describe(v, k, frozen)}" + " (buffer)" * (k in node._buffers) for k, v in parts(node).items()
        ]
        note = f"  # {trained:,} parameter{'s' * (trained != 1)}"
        note += f", {total - trained:,} not trained" * (total > trained)
        return _block(f"{type(node).__name__}(", entries, ")", note if total else "")
    if isinstance(node, list | tuple | dict) and is_dynamic(node):
        entries = [_describe(part, paths.join(path, name), frozen) for name, part in parts(node).items()]
        if isinstance(node, dict):
            return _block("{", [f"{name!r}: {entry}" for name, entry in zip(parts(node), entries)], "}")
        return _block("[", entries, "]") if isinstance(node, list) else _block("(", entries, ")")
    return getattr(node, "__name__", repr(node)) if callable(node) else repr(node)


def _block(opening: str, entries: list[str], closing: str, note: str = "") -> str:
    line = ", ".join(entries)
    if len(line) <= 100 and "\n" not in line and "  # " not in line:
        return f"{opening}{line}{closing}{note}"
    body = "".join("\n  " + entry.replace("\n", "\n  ") for entry in entries)
    return f"{opening}{note}{body}\n{closing}"
