"""Rolling statements that repeat for each layer of a list into a loop. They must be equal as code, but for indices."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from murni.torch import _syntax as syntax

_LONGEST = 60  # Statements in a loop's body.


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


def _assigned(statement: ast.stmt) -> set[str]:
    return syntax.names_in(getattr(statement, "targets", ()))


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
        are_assignments = isinstance(actual, ast.Assign) and isinstance(general, ast.Assign)
        if (
            not are_assignments
            or not syntax.same(actual.targets, general.targets)
            or not fits(actual.value, general.value)
        ):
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
        isinstance(actual, ast.Assign)
        and syntax.same(actual.value, general.value)
        and fits(actual.targets[0], general.targets[0], syntax.names_in([*last[place + 1 :], *later]))
        for place, (actual, general) in enumerate(zip(last, body))
    )


def _loop(body: Sequence[ast.stmt], strides: Sequence[int], count: int, taken: set[str]) -> ast.For:
    moving = [node for node, stride in zip(_layers(body), strides) if stride]
    lists = {syntax.text_of(node): node for node in moving}
    is_nested = any(syntax.text_of(inner) in lists for node in moving for inner in _layers([node.value]))
    stride, steps = max(strides, key=abs, default=0), iter(strides)
    if not moving:
        header = f"for _ in range({count}): pass", []
    elif stride == 1 and not is_nested and len({syntax.text_of(node.value) for node in moving}) == len(lists):
        names, sources = {}, []
        for key, node in lists.items():
            title = getattr(node.value, "attr", "layer").removesuffix("s") if len(lists) > 1 else "layer"
            names[key] = syntax.unique(title, taken, names.values(), syntax.RESERVED)
            start, stop = node.slice.value, node.slice.value + count
            part = slice(start or None, stop if stop < int(node.slice.kind) else None)
            sources.append(node.value if part == slice(None) else syntax.code("_0[_1]", node.value, part))
        source = sources[0] if len(sources) == 1 else syntax.call(syntax.name("zip"), *sources, strict=True)
        header = f"for {', '.join(names.values())} in _0: pass", [source]
        body = _indexed(list(body), lambda node: syntax.name(names[syntax.text_of(node)]) if next(steps) else None)
    else:
        index, start = syntax.unique("i", taken), min(node.slice.value for node in moving)
        bounds = [start, start + count * stride, stride][start == 0 and stride == 1 : 3 - (stride == 1)]
        header = f"for {index} in _0: pass", [syntax.call(syntax.name("range"), *bounds)]

        def counted(node: Any) -> Any:
            offset = node.slice.value - start
            return syntax.code(f"_0[{index}{' + _1' * bool(offset)}]", node.value, offset) if next(steps) else None

        body = _indexed(list(body), counted)
    loop = syntax.statement(header[0], *header[1])
    loop.body = _rolled(list(body), taken | syntax.names_in([loop]), in_loop=True)
    return loop


def _rolled(statements: list[ast.stmt], taken: set[str], in_loop: bool = False) -> list[ast.stmt]:
    indices = [[node.slice.value for node in _layers([statement])] for statement in statements]
    forms = [syntax.text_of(_indexed(s, lambda node: node.value)) for s in statements]
    calls = [
        any(isinstance(n, ast.Call) and "self" in syntax.names_in([n.func, *n.args[:1]]) for n in ast.walk(s))
        for s in statements
    ]
    result: list[ast.stmt] = []
    done = 0

    def flat(start: int, period: int) -> list[int]:
        return list(itertools.chain.from_iterable(indices[start : start + period]))

    def attempt(start: int, period: int) -> tuple[int, list[ast.stmt]] | None:
        """A loop from `start`, whose first or second round is its body, and the number of its rounds."""
        first, second = statements[start : start + period], statements[start + period : start + 2 * period]
        before, after = flat(start, period), flat(start + period, period)
        strides = [b - a for a, b in zip(before, after)]
        if (
            len(before) != len(after)
            or len(set(strides) - {0}) > 1
            or not all(isinstance(s, ast.Assign) for s in first)
        ):
            return None
        if not any(strides) and (
            forms[start : start + period] != forms[start + period : start + 2 * period]
            or not any(calls[start : start + period])
        ):
            return None
        for body in (first, _shifted(second, strides, -1)):
            if (values := _start(first, body)) is None:
                continue
            count, end = 1, start + period
            while _ends(
                statements[end : end + period],
                expected := _shifted(body, strides, count),
                statements if in_loop else statements[end + period :],
            ):
                count, end = count + 1, end + period
                if not syntax.same(statements[end - period : end], expected):
                    break
            if count > 1 + (not any(strides)):
                targets, sources = [syntax.name(name) for name in values], list(values.values())
                opening = (
                    [syntax.assign(*(syntax.literal(x[0] if len(x) == 1 else tuple(x)) for x in (targets, sources)))]
                    if values
                    else []
                )
                return count * period, [*opening, _loop(body, strides, count, taken)]
        return None

    while done < len(statements):
        periods = range(1, min(_LONGEST, (len(statements) - done) // 2) + 1)
        found = [loop for period in periods if (loop := attempt(done, period))]
        length, written = max(found, key=lambda loop: loop[0], default=(1, [statements[done]]))
        result, done = result + written, done + length
    return result


def rolled(statements: list[ast.stmt], parameters: Sequence[str]) -> list[ast.stmt]:
    return _rolled(statements, syntax.names_in(statements) | set(parameters))
