"""Writing one class for all submodules whose code is equal but for numbers, which its constructor takes."""

import ast
import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from murni import numpy as jnp
from murni.torch import _syntax as syntax
from murni.torch._members import Member, Members
from murni.torch._writing.methods import Methods


@functools.lru_cache(maxsize=64)
def _without_numbers(methods: tuple[ast.FunctionDef, ...]) -> str:
    return syntax.without_numbers(list(methods))


@functools.lru_cache(maxsize=64)
def _reads_mode(methods: tuple[ast.FunctionDef, ...]) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "inference" for m in methods for node in ast.walk(m))


@dataclasses.dataclass
class _Draft:
    """One submodule's own code."""

    module: torch.nn.Module
    values: dict[str, ast.expr]  # What `__init__` assigns to each field.
    declarations: dict[str, ast.expr | None]
    methods: tuple[ast.FunctionDef, ...]  # Equal layers have the very same ones.

    def kind(self) -> Any:
        fields = [(name, syntax.text_of(declaration)) for name, declaration in self.declarations.items()]
        return type(self.module).__name__, tuple(fields), _without_numbers(self.methods)


class _Options:
    """The values that differ between the submodules of one class."""

    def __init__(self, drafts: Sequence[_Draft], taken: set[str]) -> None:
        self.modules, self.taken = [draft.module for draft in drafts], taken
        self.fields = set(drafts[0].values)
        self.values: dict[str, list[ast.expr]] = {}

    def name(self, nodes: list[Any], context: str) -> str:
        for name, values in self.values.items():
            if syntax.same(values, nodes):
                return name
        is_constant = all(isinstance(node, ast.Constant) for node in nodes)
        attributes = [
            name
            for name in vars(self.modules[0])
            if is_constant and name != "training" and not name.startswith("_") and name not in self.taken
            if all(type(x := vars(m).get(name)) is type(n.value) and x == n.value for m, n in zip(self.modules, nodes))
        ]
        title = context if context in attributes or not attributes else attributes[0]
        title = f"{title}_count" if is_constant and title in self.fields else title
        name = syntax.unique(title or "size", self.values, self.taken if is_constant else syntax.RESERVED)
        self.values[name] = nodes
        return name


def _listed(items: Sequence[ast.expr]) -> ast.expr:
    """A list in which each run of equal layers is a comprehension."""
    parts: list[ast.expr] = []
    for _, run in itertools.groupby(items, syntax.text_of):
        first, *rest = run
        is_repeated = rest and isinstance(first, ast.Call | ast.List | ast.ListComp)
        repeated = syntax.code("[_0 for _ in range(_1)]", first, len(rest) + 1)
        parts += [ast.Starred(repeated, ast.Load())] if is_repeated else [first, *rest]
    return parts[0].value if len(parts) == 1 and isinstance(parts[0], ast.Starred) else syntax.literal(parts)


def _annotation(node: Any) -> str:
    if isinstance(node, ast.List | ast.ListComp | ast.Dict):
        items = (
            [node.elt] if isinstance(node, ast.ListComp) else node.elts if isinstance(node, ast.List) else node.values
        )
        kinds = {_annotation(item.value.elt if isinstance(item, ast.Starred) else item) for item in items}  # type: ignore[attr-defined]
        inner = kinds.pop() if len(kinds) == 1 else "Any"
        return f"dict[str, {inner}]" if isinstance(node, ast.Dict) else f"list[{inner}]"
    if isinstance(node, ast.Constant):
        return "Any" if node.value is None else type(node.value).__name__
    if isinstance(node, ast.Attribute) and not isinstance(getattr(jnp, node.attr, None), type):
        return "Callable"
    title = syntax.source_of(node.func) if isinstance(node, ast.Call) else ""
    return "Array" if isinstance(node, ast.BinOp) or title.startswith("jnp.") else title or "Any"


def _first_values(member: Member) -> ast.expr:
    """A plausible start for training from nothing; `load` replaces it."""
    x = member.value
    typed = [tuple(x.shape)] + [x.dtype] * (x.dtype != torch.float32)
    if x.ndim > 1 and x.is_floating_point() and not member.is_buffer:
        return syntax.code("0.02 * _0", syntax.call(syntax.code("random.normal"), syntax.code("next(keys)"), *typed))
    is_factor = any(word in member.name for word in ("weight", "scale", "gamma", "var"))
    return syntax.call(syntax.code("jnp.ones" if is_factor else "jnp.zeros"), *typed)


def _as_function(draft: _Draft) -> ast.expr | None:
    """What stands for a submodule that has no weights and only applies one function, such as `nn.relu`."""
    if draft.values or len(draft.methods) > 1:
        return None
    if not draft.methods:
        return syntax.code("nn.Identity()")
    arguments, (*others, last) = draft.methods[0].args, draft.methods[0].body
    if others or len(arguments.args) != 2 or arguments.kwonlyargs or not isinstance(last, ast.Return):
        return None
    x, result = syntax.name(arguments.args[1].arg), last.value
    if syntax.same(result, x):
        return syntax.code("nn.Identity()")
    is_simple = isinstance(result, ast.Call) and syntax.same(result.args, [x]) and not result.keywords
    return result.func if is_simple and syntax.names_in([result.func]) <= {"nn", "jnp", "aten"} else None  # type: ignore[union-attr]


class Classes:
    def __init__(self, members: Members, methods: Methods, taken: set[str]) -> None:
        self.members, self.methods = members, methods
        self.top = syntax.unique(type(members.root).__name__, taken, syntax.RESERVED)
        self.taken = {*taken, self.top}
        self.definitions: list[ast.ClassDef] = []
        self.constructors: dict[Any, ast.expr] = {m: match.constructor for m, match in members.matches.items()}
        self._variants: dict[str, list[set[str]]] = collections.defaultdict(list)
        self._modal: set[Any] = set()
        self._heights: dict[Any, int] = {}
        modules = [m for m in members.names if m not in members.matches and m not in members.containers]
        for _, level in itertools.groupby(sorted(modules, key=self._height), self._height):
            kinds = collections.defaultdict(list)
            for draft in map(self._draft, level):
                if draft.module is not members.root and (function := _as_function(draft)):
                    self.constructors[draft.module] = function
                else:
                    kinds[draft.kind()].append(draft)
            for drafts in sorted(kinds.values(), key=lambda drafts: len(drafts[0].values)):
                self._write(drafts)

    def _height(self, module: Any) -> int:
        if module not in self._heights:
            below = [self._height(m.value) for m in self.members.of[module] if isinstance(m.value, torch.nn.Module)]
            self._heights[module] = max(below, default=0) + (module not in self.members.containers)
        return self._heights[module]

    def _value(self, member: Member) -> ast.expr:
        if member.value is None or isinstance(member.value, torch.Tensor):
            return syntax.literal(None) if member.value is None else _first_values(member)
        if member.value not in self.members.containers:
            return self.constructors[member.value]
        items = {inner.name: self._value(inner) for inner in self.members.of[member.value]}
        return syntax.literal(items) if self.members.containers[member.value] is dict else _listed(list(items.values()))

    def _draft(self, module: torch.nn.Module) -> _Draft:
        draft = _Draft(module, {}, {}, self.methods.write(module))
        fields = collections.defaultdict(list)
        for member in self.members.of[module]:
            fields[str(member.route[0])].append(member)
        for field, (member, *others) in fields.items():
            if len(member.route) > 1:
                draft.values[field], original = _listed([self._value(m) for m in (member, *others)]), ""
            elif self._is_idle(member.value):
                continue
            else:
                draft.values[field], original = self._value(member), member.name
            notes: dict[str, Any] = {"state": True} if id(member.value) in self.members.changed else {}
            notes |= (
                {"torch_name": original if member.is_saved else None}
                if original != field or not member.is_saved
                else {}
            )
            function = syntax.code("nn.buffer" if member.is_buffer else "dataclasses.field")
            draft.declarations[field] = (
                syntax.call(function, **({"metadata": notes} if notes else {})) if notes or member.is_buffer else None
            )
        if _reads_mode(draft.methods):
            draft.values["inference"], draft.declarations["inference"] = syntax.literal(False), None
            self._modal.add(module)
        return draft

    def _is_idle(self, value: Any) -> bool:
        if not isinstance(value, torch.nn.Module):
            return False
        below = self.members.routes(value)
        holds = any(isinstance(member.value, torch.Tensor) for module in below for member in self.members.of[module])
        return not holds and not any(map(self.methods.is_called, below))

    def has_mode(self, module: Any) -> bool:
        match = self.members.matches.get(module)
        is_modal = match.has_modes if match else module in self._modal
        return is_modal and not self._is_idle(module)

    def _title(self, draft: _Draft) -> str:
        if draft.module is self.members.root:
            return self.top
        base = syntax.identifier(type(draft.module).__name__).lstrip("_")
        base = base[0].upper() + base[1:]
        earlier = self._variants[base]
        extra = [field for field in draft.values if earlier and field not in earlier[0] and field != "inference"]
        earlier.append(set(draft.values))
        suffix = "With" + extra[0].title().replace("_", "") if extra else ""
        self.taken.add(title := syntax.unique(base + suffix, self.taken, syntax.RESERVED))
        return title

    def _write(self, drafts: Sequence[_Draft]) -> None:
        first, title = drafts[0], self._title(drafts[0])
        options = _Options(drafts, self.members.fields(first.module) | syntax.RESERVED | {"key"})
        statics: dict[str, None] = {}

        def static(nodes: list[Any], context: str) -> ast.expr:
            statics[name := options.name(nodes, context)] = None
            return syntax.code(f"self.{name}")

        values = {}
        for field in first.values:
            is_array = _annotation(first.values[field]) == "Array"
            values[field] = syntax.generalised(
                [draft.values[field] for draft in drafts],
                lambda nodes, context: syntax.name(options.name(nodes, context)),
                "size" if is_array else field,
            )
        methods = syntax.generalised([list(draft.methods) for draft in drafts], static)
        versions = {field: [draft.values[field] for draft in drafts] for field in values} | {
            n: options.values[n] for n in statics
        }
        values |= {name: syntax.name(name) for name in statics}
        is_random = "keys" in syntax.names_in(values.values())
        lines = [syntax.statement("keys = key_stream(key)")] * is_random
        lines += [syntax.statement(f"self.{field} = _0", value) for field, value in values.items()]
        parameters = ", ".join(["self", *options.values, *["*, key"] * is_random])
        is_stateful = any(id(member.value) in self.members.changed for member in self.members.of[first.module])
        definition = syntax.statement(f"class {title}({'Stateful' if is_stateful else 'nn.Module'}): pass")
        definition.body = []
        for field, nodes in versions.items():
            kinds, declaration = set(map(_annotation, nodes)), first.declarations.get(field)
            annotation = kinds.pop() if len(kinds) == 1 else "Any"
            definition.body.append(
                syntax.statement(f"{field}: {annotation}" + " = _0" * bool(declaration), declaration)
            )
        definition.body += [syntax.function("__init__", parameters, lines)] * bool(lines) + methods
        self.definitions.append(definition)
        for place, draft in enumerate(drafts):
            keywords = {name: nodes[place] for name, nodes in options.values.items()}
            keywords |= {"key": syntax.code("next(keys)")} if is_random else {}
            self.constructors[draft.module] = syntax.call(syntax.name(title), **keywords)
