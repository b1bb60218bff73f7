"""PyTorch's expressions of sizes as Python, in which a size may be an integer, a symbolic size or an array."""

import ast
import re
from typing import Any

import sympy
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from murni.torch._syntax import rewritten

_ROUNDINGS = (functions.FloorToInt, functions.CeilToInt, functions.TruncToInt)
_DIVISIONS = (functions.IntTrueDiv, functions.FloatTrueDiv)
_FINEST = 1 << 10  # Sums and products of sizes and multiples of 1 / _FINEST are exact as floats.


class _Printer(PythonPrinter):
    def __init__(self, is_code: bool, is_rounded: bool) -> None:
        super().__init__()
        self.is_code, self.is_rounded = is_code, is_rounded

    def _print_ToFloat(self, expr: Any) -> str:
        """A symbolic size divides to an array. What is rounded to a size needs Python's own floats."""
        return ("float({})" if self.is_rounded else "(({}) / 1)").format(self._print(expr.args[0]))

    def _print_IntTrueDiv(self, expr: Any) -> str:
        return f"({self._print_ToFloat(expr) if self.is_rounded else self._operand(expr)} / {self._operand(expr, 1)})"

    def _print_FloorDiv(self, expr: Any) -> str:
        return f"({self._operand(expr)} // {self._operand(expr, 1)})"

    def _operand(self, expr: Any, place: int = 0) -> str:
        return f"({self._print(expr.args[place])})"

    def _helper_sqrt(self, expr: Any) -> str:
        return ("math.sqrt({})" if self.is_rounded else "(({}) ** 0.5)").format(self._print(expr))

    def _print_Max(self, expr: Any) -> str:
        return f"sym_{super()._print_Max(expr)}"

    def _print_Min(self, expr: Any) -> str:
        return f"sym_{super()._print_Min(expr)}"

    def _print_And(self, expr: Any) -> str:
        return self._joined(expr, " & " if self.is_code else " and ")

    def _print_Or(self, expr: Any) -> str:
        return self._joined(expr, " | " if self.is_code else " or ")

    def _joined(self, expr: Any, word: str) -> str:
        return word.join(self._operand(expr, place) for place in range(len(expr.args)))


def printed(expression: Any, names: dict[Any, str], is_code: bool = False) -> str:
    """With these names for its symbols. Code cannot ask whether a part is true, as its sizes may be symbolic."""
    if getattr(expression, "is_Relational", False) and expression.lhs.is_number:
        expression = expression.reversed
    is_rounded = expression.has(*_ROUNDINGS, functions.RoundToInt)
    text = _Printer(is_code, is_rounded).doprint(expression).replace("torch._sym_", "math.")
    spellings = {str(symbol): name for symbol, name in names.items()}
    text = re.sub(r"\w+", lambda word: spellings.get(word[0], word[0]), text)
    return ast.unparse(rewritten(ast.parse(text), _with_constant_last))


def _with_constant_last(node: Any) -> Any:
    """`n - 1` for SymPy's `-1 + n`."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add):
        return None
    is_negative = isinstance(node.left, ast.UnaryOp) and isinstance(node.left.op, ast.USub)
    constant = node.left.operand if is_negative else node.left  # type: ignore[attr-defined]
    if not isinstance(constant, ast.Constant):
        return None
    return ast.BinOp(rewritten(node.right, _with_constant_last), ast.Sub() if is_negative else ast.Add(), constant)


def _exact(expression: Any) -> Any:
    """As a rational expression, if floats compute it without rounding. Otherwise NaN."""
    if isinstance(expression, functions.ToFloat):
        return expression.args[0]
    if expression.is_Float:
        return sympy.Rational(float(expression)) if float(expression * _FINEST).is_integer() else sympy.nan
    if expression.is_Add or expression.is_Mul:
        return expression.func(*map(_exact, expression.args))
    return expression if expression.is_integer else sympy.nan


def _rounded(rounding: Any) -> Any:
    terms = sympy.Add.make_args(rounding.args[0])
    if sum(isinstance(term, _DIVISIONS) for term in terms) > 1:
        return rounding
    value: Any = sum(_exact(x.args[0]) / _exact(x.args[1]) if isinstance(x, _DIVISIONS) else _exact(x) for x in terms)
    top, bottom = sympy.together(value).as_numer_denom()
    if value.has(sympy.nan) or not bottom.is_positive:
        return rounding
    if isinstance(rounding, functions.CeilToInt):
        return functions.FloorDiv(top + bottom - 1, bottom)
    if isinstance(rounding, functions.FloorToInt) or top.is_nonnegative:
        return functions.FloorDiv(top, bottom)
    return functions.FloorDiv(functions.Max(top, 0), bottom) - functions.FloorDiv(functions.Max(-top, 0), bottom)


def in_integers(expression: Any) -> Any:
    """`(n + 3) // 4` for `ceil(n / 4)`, and so on wherever the two are equal, as symbolic sizes have no floats."""
    return expression.replace(lambda part: isinstance(part, _ROUNDINGS), _rounded)
