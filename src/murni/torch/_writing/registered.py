"""Copying the functions that a user registered into a ported file, which must run without the user's PyTorch code."""

import ast
import inspect
import textwrap
import types
from typing import Any

from murni.torch import _syntax as syntax
from murni.torch import aten
from murni.torch._errors import ConversionError


def _refusal(operator: str, reason: str) -> ConversionError:
    return ConversionError(
        f"The function that is registered for {operator} cannot be copied into the ported file: {reason}. "
        "Define it with `def`, and let it use only its arguments, constants, and modules other than torch."
    )


def _definition(operator: str, function: Any) -> ast.FunctionDef:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (AttributeError, OSError, SyntaxError, TypeError):
        raise _refusal(operator, "its source cannot be read") from None
    lambdas = [inner for inner in ast.walk(node) if isinstance(inner, ast.Lambda)]
    if function.__name__ == "<lambda>" and len(lambdas) == 1:
        node = syntax.function("function", ast.unparse(lambdas[0].args), [ast.Return(lambdas[0].body)])
    if not isinstance(node, ast.FunctionDef) or hasattr(function, "__wrapped__"):
        raise _refusal(operator, "it is no plain function")
    node.decorator_list, node.returns = [], None
    for argument in (inner for inner in ast.walk(node.args) if isinstance(inner, ast.arg)):
        argument.annotation = None
    return node


def _binding(operator: str, name: str, value: Any) -> ast.stmt | None:
    """The statement that gives a global of the function its value, or None if the file's own imports do."""
    if isinstance(value, int | float | str) and name not in syntax.RESERVED:
        return syntax.assign(syntax.name(name), syntax.literal(value))
    if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] == "torch":
        raise _refusal(operator, f"it reads {name}")
    if name not in syntax.RESERVED:
        return ast.Import([ast.alias(value.__name__, None if value.__name__ == name else name)])
    if value.__name__ != ".".join(filter(None, syntax.IMPORTS.get(name, ()))).partition(" ")[0]:
        raise _refusal(operator, f"the file has another use for the name {name}")
    return None


def registrations(nodes: list[Any], taken: set[str]) -> list[ast.stmt]:
    """Statements that define and register each operator that `nodes` look up by name. Imports come first."""
    calls = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Call))
    lookups = [call.args[0].value for call in calls if syntax.same(call.func, syntax.code("aten.lookup"))]  # type: ignore[attr-defined]
    bindings: dict[str, ast.stmt | None] = {}
    definitions: list[ast.stmt] = []
    for operator in dict.fromkeys(map(str, lookups)):
        function: Any = aten.lookup(operator)
        definition = _definition(operator, function)
        outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)} | set(
            function.__code__.co_varnames
        )
        for name in sorted((syntax.names_in([definition]) - own) & outer.keys()):
            binding = _binding(operator, name, outer[name])
            if name in taken or not syntax.same(bindings.setdefault(name, binding), binding):
                raise _refusal(operator, f"the file has another use for the name {name}")
        definition.name = syntax.unique(operator.split(".")[1], taken, outer, syntax.RESERVED)
        taken = taken | {definition.name}
        definition.decorator_list = [syntax.code("aten.register(_0)", operator)]
        definitions.append(definition)
    return [*sorted(filter(None, bindings.values()), key=lambda node: not isinstance(node, ast.Import)), *definitions]
