"""Building Python syntax trees. A model's strings enter only as constants, and its names only through `identifier`."""

import ast
import functools
import keyword
import math
import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch

from murni.torch import support
from murni.torch._errors import ConversionError
from murni.torch._structures import Record
from murni.torch._tensors import dtype_of

# The names that written code may read, and the module and name to import each from.
IMPORTS = {
    **{name: ("", name) for name in ("dataclasses", "math", "murni")},
    **{name: ("murni", name) for name in ("Array", "lax", "nn", "random", "store")},
    **{name: (support.__name__, name) for name in support.__all__},
    "Any": ("typing", "Any"),
    "Callable": ("collections.abc", "Callable"),
    "Path": ("pathlib", "Path"),
    "aten": ("murni.torch", "aten"),
    "jnp": ("", "murni.numpy as jnp"),
    "namedtuple": ("collections", "namedtuple"),
}
BUILTINS = {"abs", "dict", "float", "int", "list", "max", "min", "next", "range", "reversed", "round", "tuple", "zip"}
RESERVED = frozenset({*IMPORTS, *BUILTINS, "self", "keys", "build", "load", "l", "I", "O"})


def identifier(text: str) -> str:
    """A harmless name that is close to `text`. One that starts with two underscores would be mangled in a class."""
    name = re.sub(r"^_+(?=_)", "", re.sub(r"\W+", "_", text, flags=re.ASCII))
    name = name if name.strip("_")[:1].isalpha() else f"item_{name.strip('_')}"
    return f"{name}_" if keyword.iskeyword(name) else name


def unique(text: str, *taken: Container[str]) -> str:
    base = name = identifier(text)
    count = 1
    while any(name in names for names in taken):
        count += 1
        name = f"{base.rstrip('_')}{'' if base[0].isupper() else '_'}{count}"
    return name


def rewritten(node: Any, function: Callable[[Any], Any]) -> Any:
    """A copy in which `function` has replaced the outermost nodes for which it gives anything but None."""
    if isinstance(node, list):
        return [rewritten(item, function) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if (replacement := function(node)) is not None:
        return replacement
    return type(node)(**{name: rewritten(value, function) for name, value in ast.iter_fields(node)})


@functools.cache
def _parsed(template: str) -> ast.stmt:
    return ast.parse(template).body[0]


def statement(template: str, *values: Any) -> Any:
    """`template` with its names `_0`, `_1` and so on replaced by the `literal` of each value."""

    def fill(node: ast.AST) -> Any:
        is_hole = isinstance(node, ast.Name) and re.fullmatch(r"_\d+", node.id)
        return literal(values[int(node.id[1:])]) if is_hole else None  # type: ignore[attr-defined]

    return rewritten(_parsed(template), fill)


def code(template: str, *values: Any) -> Any:
    return statement(template, *values).value


def name(text: str) -> ast.Name:
    return ast.Name(text, ast.Load())


def assign(target: ast.expr, value: ast.expr) -> ast.stmt:
    return ast.Assign([target], value, None)


def call(function: ast.expr, /, *args: Any, **keywords: Any) -> ast.Call:
    return ast.Call(function, list(map(literal, args)), [ast.keyword(k, literal(v)) for k, v in keywords.items()])


def function(title: str, parameters: str, body: list[Any], *defaults: Any) -> ast.FunctionDef:
    definition = statement(f"def {title}({parameters}): pass", *defaults)
    definition.body = body or definition.body
    return definition


def literal(value: Any) -> Any:
    if isinstance(value, ast.AST):
        return value
    if isinstance(value, torch.dtype):
        value = dtype_of(value)
    if isinstance(value, np.dtype):
        return code(f"jnp.{value.name}" + "_" * (value.kind == "b"))
    if isinstance(value, tuple | list):
        return (ast.List if isinstance(value, list) else ast.Tuple)(list(map(literal, value)), ast.Load())
    if isinstance(value, dict):
        return ast.Dict(list(map(literal, value)), list(map(literal, value.values())))
    if isinstance(value, slice):
        return ast.Slice(*(None if x is None else literal(x) for x in (value.start, value.stop, value.step)))
    if isinstance(value, Record):
        for field in value.fields:
            if not isinstance(field, str) or identifier(field) != field:
                raise ConversionError(f"The field {field!r} of {value.name} is no plain name. Use a dict instead.")
        return call(name(value.name if value.is_tuple else "Output"), **value.fields)
    if value is None or value is Ellipsis:
        return ast.Constant(value)
    value = value.item() if isinstance(value, np.generic) else value
    for plain in (bool, int, float, complex):
        if isinstance(value, plain):
            return ast.Constant(plain(value))  # type: ignore[arg-type]
    if isinstance(value, str):
        return ast.Constant(str.__str__(value))
    raise ConversionError(
        f"A {type(value).__name__} cannot be an argument or a result of a converted model: {value!r:.80}. "
        "Convert a wrapper module that takes and returns only tensors, numbers, strings and containers of them."
    )


def same(first: Any, second: Any) -> bool:
    return text_of(first) == text_of(second)


def text_of(node: Any) -> str:
    """A key under which equal code is equal."""
    if isinstance(node, list):
        return f"[{','.join(map(text_of, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (value for field, value in ast.iter_fields(node) if field not in ("ctx", "kind", "type_comment"))
    return f"{type(node).__name__}({','.join(map(text_of, fields))})"


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name)}


def is_number(node: Any) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def without_numbers(node: Any) -> str:
    """A key under which code is equal if only its numbers and flags differ."""
    return text_of(rewritten(node, lambda x: ast.Constant(0) if is_number(x) else None))


def generalised(nodes: list[Any], hole: Callable[[list[Any], str], Any], context: str = "") -> Any:
    """What `nodes` have in common, with `hole(expressions, nearest keyword)` at each place where they differ."""
    first = nodes[0]
    if all(node == first for node in nodes) and isinstance(first, list | ast.AST):  # Nodes compare by identity.
        return first
    if len(set(map(text_of, nodes))) == 1:
        return first
    if isinstance(first, list):
        return [generalised(list(items), hole, context) for items in zip(*nodes)]
    if len(set(map(_head, nodes))) > 1:
        return hole(nodes, context)
    context = first.arg or context if isinstance(first, ast.keyword) else context
    fields = [field for field, _ in ast.iter_fields(first)]
    return type(first)(**{f: generalised([getattr(n, f, None) for n in nodes], hole, context) for f in fields})


def _head(node: Any) -> Any:
    """All of a node but the expressions that may differ below it."""
    if isinstance(node, ast.Call):
        return _head(node.func), len(node.args), tuple(keyword.arg for keyword in node.keywords)
    if isinstance(node, ast.ListComp):  # One layer that is passed in cannot stand for several new ones.
        return ast.ListComp, without_numbers(node.elt)
    if isinstance(node, ast.List | ast.Tuple):
        return type(node), tuple(_head(item.value) if isinstance(item, ast.Starred) else None for item in node.elts)
    if isinstance(node, ast.Dict):
        return ast.Dict, text_of(node.keys)
    if isinstance(node, ast.Attribute):
        return node.attr, _head(node.value) if isinstance(node.value, ast.Name) else None
    if isinstance(node, ast.Constant | ast.Name):
        return text_of(node)
    lengths = [len(value) if isinstance(value, list) else value is None for _, value in ast.iter_fields(node)]
    return type(node), type(getattr(node, "op", None)), tuple(lengths)


def source_of(node: ast.AST) -> str:
    def spelled(node: ast.AST) -> Any:
        value = node.value if isinstance(node, ast.Constant) else None
        if not isinstance(value, int | float) or isinstance(value, bool):
            return None
        if math.isnan(value):
            return code("math.nan")
        size = code("math.inf") if math.isinf(value) else ast.Constant(abs(value))
        return ast.UnaryOp(ast.USub(), size) if math.copysign(1, value) < 0 else size

    return ast.unparse(ast.fix_missing_locations(rewritten(node, spelled)))
