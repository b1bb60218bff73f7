"""Shapes as text, such as "b, 2*n, ...", and finding the values of their names in the shapes of arguments."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from murni.core.sizes import polynomials as poly
from murni.core.sizes.arithmetic import Size, maximum, minimum, of_atom, of_terms
from murni.core.sizes.polynomials import Symbol
from murni.core.sizes.scopes import Scope

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": maximum, "min": minimum}
_HIGHEST_POWER = 16


@functools.lru_cache(maxsize=256)
def _syntax(text: str) -> ast.expr:
    try:
        return ast.parse(f"({text.replace('^', '**')}\n)", mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is no shape. Write sizes between commas, as in 'b, n, 3'.") from None


def _size(node: ast.expr, scope: Scope) -> Any:
    match node:
        case ast.Constant(value=int(value)) if type(value) is int:
            return value
        case ast.Name(id=name) if name != "_":
            return of_atom(scope.symbol(name))
        case ast.UnaryOp(op=ast.USub()):
            return -_size(node.operand, scope)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(exponent))) if exponent <= _HIGHEST_POWER:
            return _size(node.left, scope) ** exponent
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_size(node.left, scope), _size(node.right, scope))
        case ast.Call(func=ast.Name(id=name), args=[x, y], keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_size(x, scope), _size(y, scope))
    raise ValueError(
        f"{ast.unparse(node)!r} is no size. Use names, integers, +, -, *, ^, floordiv, mod, max and min; "
        "_ keeps one size, and ... keeps the rest."
    )


def parse_shape(text: str | None, scope: Scope, like: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """The sizes that `text` lists. `_` and `...` take theirs from `like`."""
    root = _syntax("..." if text is None else text)
    nodes = list(root.elts) if isinstance(root, ast.Tuple | ast.List) else [root]
    gaps = [n for n, node in enumerate(nodes) if isinstance(node, ast.Constant) and node.value is Ellipsis]
    if gaps and like is not None:
        nodes[gaps[0] : gaps[0] + 1] = [ast.Name("_")] * (len(like) - len(nodes) + 1)
    if like is not None and len(nodes) != len(like):
        raise ValueError(f"it has {len(like)} axes, and {text!r} has {len(nodes)}. Give a size or _ for each.")
    is_kept = [isinstance(node, ast.Name) and node.id == "_" for node in nodes]
    if (gaps or any(is_kept)) and (like is None or any(kept and x is None for kept, x in zip(is_kept, like))):
        raise ValueError(f"{text!r} keeps sizes with _ or ..., but there is no shape to take them from. Pass like=.")
    return tuple(like[axis] if is_kept[axis] else _size(node, scope) for axis, node in enumerate(nodes))  # type: ignore[index]


def parse_constraint(text: str, scope: Scope) -> tuple[Any, Any, bool]:
    """The sides of text such as "n >= 4", the greater first, and whether they are equal."""
    match _syntax(text):
        case ast.Compare(left=left, ops=[ast.GtE() | ast.LtE() | ast.Eq() as op], comparators=[right]):
            left, right = (right, left) if isinstance(op, ast.LtE) else (left, right)
            return _size(left, scope), _size(right, scope), isinstance(op, ast.Eq)
    raise ValueError(f"{text!r} is no constraint. Compare two sizes with >=, <= or ==.")


def solve(equations: Sequence[tuple[Size, Any]]) -> dict[Symbol, Any]:
    """Each symbol that some size is linear in, once the others in it are known, given the value of each size."""
    values: dict[Symbol, Any] = {}
    for _ in equations:
        count = len(values)
        for size, value in equations:
            if len(unknown := size.symbols.difference(values)) == 1 and type(left := size.at(values)) is Size:
                (symbol,) = unknown
                factor, rest = map(of_terms, poly.factored(left.terms, symbol))
                if type(factor) is int and factor and symbol not in getattr(rest, "symbols", ()):
                    values[symbol] = (value - rest) // factor
        if len(values) == count:
            break
    return values
