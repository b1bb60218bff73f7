"""Giving values the names that the original code assigns them to."""

import ast
import collections
import functools
import itertools
import linecache
from collections.abc import Sequence

from murni.core.source import Source
from murni.torch._program import Scope, Step, Value, values_in


@functools.cache
def _statements(text: str) -> dict[int, tuple[int, tuple[str, ...]]]:
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    except (SyntaxError, ValueError):
        return {}
    found = {}
    for node in nodes:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        items = target.elts if isinstance(target, ast.Tuple) else [target]
        names = tuple(item.id for item in items if isinstance(item, ast.Name))
        names = () if any(isinstance(inner, ast.Lambda) for inner in ast.walk(node)) else names
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
            found[line] = node.lineno, names if len(names) == len(items) else ()
    return found


@functools.lru_cache(maxsize=4096)
def _assignment(frame: Source) -> tuple[str, int, tuple[str, ...]]:
    """The file and first line of the statement at `frame`, and the variables that it assigns."""
    return frame.file, *_statements("".join(linecache.getlines(frame.file))).get(frame.line, (frame.line, ()))


def name_values(scope: Scope) -> dict[Value, str]:
    """Set `name` on what each statement of the original leaves behind, and give a fitting name for other values."""
    users: dict[Value, set[Step | None]] = collections.defaultdict(set)
    items: dict[Value, list[Step]] = collections.defaultdict(list)
    for step in scope.steps:
        for operand in step.operands():
            users[operand].add(step)
        if step.key is not None and isinstance(step.args[0].example, tuple | list):
            items[step.args[0]].append(step)
    for result in values_in(scope.results):
        users[result].add(None)

    def unpacked(value: Value) -> list[Value]:
        return [part for step in items[value] for part in unpacked(step.results[0])] or [value]

    def name_group(group: Sequence[Step], names: tuple[str, ...]) -> None:
        inside = set(group)
        values = [x for step in group if step.results for x in unpacked(step.results[0]) if users[x] - inside]
        whole = group[-1].results[0] if group[-1].results else None
        if whole and items[whole] and len(whole.example) == len(names) > 1:
            pairs = [(step.results[0], names[step.key]) for step in items[whole]]
        else:
            pairs = list(zip(values, names)) if len(values) == len(names) else []
        for value, name in pairs:
            if not (name.endswith("outputs") and value.origin and value.origin.name):
                value.name = name if name.strip("_") else None
        if len(names) == 1 and names[0].strip("_"):
            for step in group:
                fallbacks.update((x, names[0]) for x in step.results[:1] if x not in fallbacks)

    fallbacks: dict[Value, str] = {}
    steps = [step for step in scope.steps if step.frames]
    for depth in reversed(range(1, max((len(step.frames) for step in steps), default=0) + 1)):
        for places, group in itertools.groupby(steps, lambda step: tuple(map(_assignment, step.frames[:depth]))):  # noqa: B023
            if len(places) == depth:
                name_group(list(group), places[-1][2])
    return fallbacks
