"""Rolling statements that repeat for each layer of a list into a loop. They must be equal as code, but for indices."""

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from murni.torch import _syntax as syntax
from murni.torch._writing.collecting import SUFFIX

_LONGEST = 60  # Statements in a loop's body.

Statements = list[Any]


def _is_layer(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and node.slice.kind is not None


def _indexed(node: Any, change: Any) -> Any:
    """A copy in which `change(subscript)`, or None to keep it, has replaced each item of a list of layers in turn."""

    def visit(node: Any) -> Any:
        if not _is_layer(node):
            return None
        inner = ast.Subscript(syntax.rewritten(node.value, visit), node.slice, ast.Load())
        return change(inner) or inner

    return syntax.rewritten(node, visit)


def _layers(statements: Sequence[ast.stmt]) -> list[Any]:
    found: list[Any] = []
    _indexed(list(statements), found.append)
    return found


def _shifted(body: Sequence[ast.stmt], strides: Sequence[int], count: int) -> list[ast.stmt]:
    steps = iter(strides)

    def shift(node: Any) -> ast.expr:
        return ast.Subscript(
            node.value, ast.Constant(node.slice.value + next(steps) * count, node.slice.kind), ast.Load()
        )

    return _indexed(list(body), shift)


def _targets(statement: ast.stmt) -> list[ast.expr]:
    return getattr(statement, "targets", [])


def _assigned(statement: ast.stmt) -> set[str]:
    return syntax.names_in(_targets(statement))


def _are_alike(first: ast.stmt, second: ast.stmt) -> bool:
    return type(first) is type(second) and isinstance(first, ast.Assign | ast.Expr)


def _start(first: Sequence[Any], body: Sequence[Any]) -> dict[str, ast.expr] | None:
    """The values that `body`'s own variables must start with for it to mean `first`."""
    carried, done, values = set().union(*map(_assigned, body)), set[str](), dict[str, Any]()

    def fits(actual: Any, general: Any) -> bool:
        if isinstance(general, ast.Name) and general.id in carried - done:
            is_early = done.isdisjoint(syntax.names_in([actual]))
            return is_early and syntax.same(values.setdefault(general.id, actual), actual)
        if isinstance(general, list):
            return len(actual) == len(general) and all(map(fits, actual, general))
        if type(actual) is not type(general) or not isinstance(general, ast.AST):
            return type(actual) is type(general) and actual == general
        return all(
            fits(getattr(actual, name), x) for name, x in ast.iter_fields(general) if name not in ("ctx", "kind")
        )

    for actual, general in zip(first, body):
        if not _are_alike(actual, general) or not syntax.same(_targets(actual), _targets(general)):
            return None
        if not fits(actual.value, general.value):
            return None
        done |= _assigned(general)
    return {name: value for name, value in values.items() if not syntax.same(value, syntax.name(name))}


def _ends(last: Sequence[Any], body: Sequence[Any], later: Sequence[ast.stmt]) -> bool:
    """Whether `body` means `last`, which may throw away what only another round would read."""

    def fits(actual: Any, general: Any, needed: set[str]) -> bool:
        if isinstance(actual, ast.Tuple) and isinstance(general, ast.Tuple) and len(actual.elts) == len(general.elts):
            return all(fits(*pair, needed) for pair in zip(actual.elts, general.elts))
        is_unused = syntax.same(actual, syntax.name("_")) and needed.isdisjoint(syntax.names_in([general]))
        return is_unused or syntax.same(actual, general)

    return len(last) == len(body) and all(
        _are_alike(actual, general)
        and syntax.same(actual.value, general.value)
        and all(
            fits(*pair, syntax.names_in([*last[place + 1 :], *later]))
            for pair in zip(_targets(actual), _targets(general))
        )
        for place, (actual, general) in enumerate(zip(last, body))
    )


def _over_layers(body: Statements, strides: Sequence[int], count: int, taken: set[str]) -> Any:
    """`for layer in self.layers:`, if the body takes one item in turn from each of its lists."""
    moving = {syntax.text_of(node): (node, stride) for node, stride in zip(_layers(body), strides) if stride}
    sources = [node.value for node, _ in moving.values()]
    is_nested = any(syntax.text_of(inner) in moving for inner in _layers(sources))
    appends = [node for s in body for node in ast.walk(s) if isinstance(node, ast.Attribute) and node.attr == "append"]
    grows = {syntax.text_of(node.value) for node in appends}
    are_distinct = len(set(map(syntax.text_of, sources)) - grows) == len(moving)
    if set(map(abs, strides)) - {0} != {1} or is_nested or not are_distinct:
        return None
    names: dict[str, str] = {}
    lists = []
    for key, (node, stride) in moving.items():
        title = getattr(node.value, "id", None) or getattr(node.value, "attr", "layers").removesuffix("s")
        title = title.removesuffix(SUFFIX)
        names[key] = syntax.unique(title if len(moving) > 1 else "layer", taken, names.values(), syntax.RESERVED)
        start = min(node.slice.value, node.slice.value + stride * (count - 1))
        part = slice(start or None, start + count if start + count < int(node.slice.kind) else None)
        items = node.value if part == slice(None) else syntax.code("_0[_1]", node.value, part)
        lists.append(items if stride > 0 else syntax.code("reversed(_0)", items))
    source = lists[0] if len(lists) == 1 else syntax.call(syntax.name("zip"), *lists, strict=True)
    loop, steps = syntax.statement(f"for {', '.join(names.values())} in _0: pass", source), iter(strides)
    loop.body = _indexed(body, lambda node: syntax.name(names[syntax.text_of(node)]) if next(steps) else None)
    return loop


def _over_numbers(body: Statements, strides: Sequence[int], count: int, taken: set[str]) -> Any:
    index, steps = syntax.unique("i", taken) if any(strides) else "_", iter(strides)

    def counted(node: Any) -> Any:
        start, stride = node.slice.value, next(steps)
        term = index if abs(stride) == 1 else f"{abs(stride)} * {index}"
        place = f"{start} - {term}" if stride < 0 else f"{term} + {start}" if start else term
        return syntax.code(f"_0[{place}]", node.value) if stride else None

    loop = syntax.statement(f"for {index} in range({count}): pass")
    loop.body = _indexed(body, counted)
    return loop


def _rounds(statements: Statements, body: Statements, strides: Sequence[int], outside: Statements) -> int:
    """How many rounds of `body` the statements begin with, given that they begin with one."""
    count, period = 1, len(body)
    while True:
        actual, expected = statements[count * period : (count + 1) * period], _shifted(body, strides, count)
        if not syntax.same(actual, expected):
            return count + _ends(actual, expected, statements[(count + 1) * period :] + outside)
        count += 1


class _Roller:
    def __init__(self, statements: Statements, taken: set[str], is_in_loop: bool = False) -> None:
        self.statements, self.taken = statements, taken
        self.outside = [syntax.code(name) for name in taken] if is_in_loop else []  # Any variable may be read later.
        self.indices = [[node.slice.value for node in _layers([statement])] for statement in statements]
        self.texts = list(map(syntax.text_of, statements))

    def rolled(self) -> Statements:
        result: Statements = []
        done = 0
        while done < len(self.statements):
            periods = range(1, min(_LONGEST, (len(self.statements) - done) // 2) + 1)
            length, written = 1, [self.statements[done]]
            repeating: list[tuple[int, int]] = []
            for period in periods:
                # Several rounds of a shorter body, taken as one, reach no further than it does.
                if not any(period % short == 0 and 2 * period <= reach for short, reach in repeating):
                    loop = self._loop(done, period)
                    repeating += [(period, loop[0])] if loop else []
                    length, written = loop if loop and loop[0] > length else (length, written)
            result, done = result + written, done + length
        return result

    def _loop(self, start: int, period: int) -> tuple[int, Statements] | None:
        """How many statements from `start` a loop with a body of this length can replace, and what replaces them."""
        first, second = slice(start, start + period), slice(start + period, start + 2 * period)
        before, after = (list(itertools.chain.from_iterable(self.indices[part])) for part in (first, second))
        strides = [b - a for a, b in zip(before, after)]
        if len(before) != len(after):
            return None
        if not any(strides) and self.texts[first] != self.texts[second]:
            return None
        if not all(map(_are_alike, self.statements[first], self.statements[second])):
            return None
        for body in (self.statements[first], _shifted(self.statements[second], strides, -1)):
            values = _start(self.statements[first], body)
            count = 0 if values is None else _rounds(self.statements[start:], body, strides, self.outside)
            if count >= (2 if any(strides) else 3):
                loop = _over_layers(body, strides, count, self.taken) or _over_numbers(body, strides, count, self.taken)
                loop.body = _Roller(loop.body, self.taken | syntax.names_in([loop]), is_in_loop=True).rolled()
                opening = (
                    [syntax.statement(f"{', '.join(values)} = _0", _one_or_all(values.values()))] if values else []
                )
                return count * period, [*opening, loop]
        return None


def _one_or_all(nodes: Iterable[ast.expr]) -> Any:
    first, *rest = nodes
    return (first, *rest) if rest else first


def _whole_list(node: Any) -> Any:
    """`outputs` for `[outputs[0], outputs[1]]`, if it has no more."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else []
    if not items or not _is_layer(items[0]) or len(items) != int(items[0].slice.kind):  # type: ignore[attr-defined]
        return None
    source = items[0].value  # type: ignore[attr-defined]
    if not syntax.same(items, [syntax.code("_0[_1]", source, place) for place in range(len(items))]):
        return None
    return source if isinstance(node, ast.List) else syntax.code("tuple(_0)", source)


def rolled(statements: Statements, parameters: Sequence[str]) -> Statements:
    loops = _Roller(statements, syntax.names_in(statements) | set(parameters)).rolled()
    return syntax.rewritten(loops, _whole_list)
