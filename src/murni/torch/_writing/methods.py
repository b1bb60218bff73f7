"""Writing the calls of one module as methods, each of which serves training and inference."""

import ast
import collections
import difflib
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from murni.torch import _structures as structures
from murni.torch import _syntax as syntax
from murni.torch._program import Scope, Value
from murni.torch._tracing.tracing import Trace
from murni.torch._writing.bodies import Body, Method, needs
from murni.torch._writing.loops import rolled
from murni.torch._writing.outlines import Outline


def _by_mode(inference: list[ast.stmt], training: list[ast.stmt]) -> list[ast.stmt]:
    """Statements that run as the first list in inference, and as the second in training."""

    def choice(pair: list[Any], _: str) -> ast.expr:
        if {syntax.text_of(node) for node in pair} == {"Constant(True)", "Constant(False)"}:
            return syntax.code("self.inference" if pair[0].value else "not self.inference")
        return syntax.code("_0 if self.inference else _1", *pair)

    merged: list[ast.stmt] = []
    keys = [list(map(syntax.without_numbers, statements)) for statements in (inference, training)]
    for kind, *ends in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        first, second = inference[ends[0] : ends[1]], training[ends[2] : ends[3]]
        if kind == "equal":
            merged += syntax.generalised([first, second], choice)
        elif first:
            merged.append(ast.If(syntax.code("self.inference"), first, second))
        else:
            merged.append(ast.If(syntax.code("not self.inference"), second, []))
    return merged


def _returning_directly(statements: list[Any]) -> list[ast.stmt]:
    """`return f(x)` for `y = f(x)` and `return y`."""
    *earlier, last = statements
    ends_so = earlier and isinstance(earlier[-1], ast.Assign) and isinstance(last, ast.Return)
    if (
        ends_so
        and syntax.same(earlier[-1].targets[0], last.value)
        and not isinstance(getattr(last.value, "elts", [None])[0], ast.Tuple)
    ):
        return [*earlier[:-1], ast.Return(earlier[-1].value)]
    return statements


def _paired(modes: Sequence[list[Scope]]) -> Iterator[list[Scope]]:
    """Each call in one mode with its counterpart in the other, where they take the same arguments."""
    for pair in itertools.zip_longest(*modes):
        scopes = [scope for scope in pair if scope]
        are_alike = len({tuple(x.name for x in scope.parameters) for scope in scopes}) == 1
        yield from [scopes] if are_alike else [[scope] for scope in scopes]


class _Written(NamedTuple):
    definitions: tuple[ast.FunctionDef, ...]
    methods: list[Method]  # For each group of calls.
    values: list[Value]


class Methods:
    def __init__(self, trace: Trace, wrappers: Mapping[str, Trace], reserved: frozenset[str]) -> None:
        self.members, self.reserved = trace.members, reserved
        self.of_call: dict[Scope, Method] = {}
        self._traces = {root: found for found in (trace, *wrappers.values()) for root in found.roots}
        self._groups: dict[Any, list[tuple[str, list[Scope]]]] = collections.defaultdict(list)  # One for a method.
        self._written: dict[Any, _Written] = {}
        for name, found in {"": trace, **wrappers}.items():
            calls: dict[Any, list[list[Scope]]] = collections.defaultdict(lambda: [[], []])
            for mode, root in enumerate(found.roots):
                for scope in root.walk():
                    if not scope.function:
                        calls[scope.module][mode].append(scope)
                    if match := self.members.matches.get(scope.module):
                        self.of_call[scope] = Method("__call__", match.is_random, match.is_stateful)
            for module, modes in calls.items():
                self._groups[module] += [(name, group[:: -1 if module.training else 1]) for group in _paired(modes)]

    def is_called(self, module: Any) -> bool:
        return bool(self._groups[module])

    def write(self, module: Any) -> tuple[ast.FunctionDef, ...]:
        """Its submodules must have been written. Calls whose code differs get a method each."""
        groups, outline = self._groups[module], Outline(self.members, self.of_call)
        outlines = ((name, *map(outline.of, group)) for name, group in groups)
        is_top = any(group[0].parent is None for _, group in groups)
        key = module if is_top else (frozenset(self.members.fields(module)), *outlines)
        if key not in self._written:
            self._written[key] = self._write(module, list(outline.values))
        written = self._written[key]
        for value, model in zip(outline.values, written.values):
            value.name = model.name  # The caller names its own variables after them.
        for (_, group), method in zip(groups, written.methods):
            self.of_call |= dict.fromkeys(group, method)
        return written.definitions

    def _write(self, module: Any, values: list[Value]) -> "_Written":
        written: dict[str, ast.FunctionDef] = {}
        methods = []
        for name, group in self._groups[module]:
            definition, method = self._method(group)
            key = syntax.text_of(definition)
            if key not in written:
                taken = [other.name for other in written.values()]
                title = syntax.unique(f"call_{name or len(written) + 1}", self.members.fields(module), taken)
                definition.name, written[key] = title if written else "__call__", definition
            methods.append(method._replace(name=written[key].name))
        return _Written(tuple(written.values()), methods, values)

    def _method(self, scopes: Sequence[Scope]) -> tuple[ast.FunctionDef, Method]:
        """One method for a call in one mode, or for a call in inference and one in training."""
        is_random, is_stateful = map(any, zip(*(needs(scope, self.members, self.of_call) for scope in scopes)))
        is_root = scopes[0].parent is None
        given = self._traces[scopes[0]].arguments if is_root else {}
        key, state = "rng_key" if "key" in given else "key", "running_state" if "state" in given else "state"
        versions, parameters = [], []
        for scope in scopes:
            body = Body(
                scope, self.members, self.of_call, state, self.reserved | {state} if is_stateful else self.reserved
            )
            if is_root:
                parameters = [body.keep(x, str(x.name)) for x in scope.parameters]
            else:
                own = frozenset([key] * is_random)
                parameters = [body.bind(x, x.known_name() or "x", own) for x in scope.parameters]
            statements, results = body.statements(), body.results() + [syntax.name(state)] * is_stateful
            statements.append(syntax.statement("return _0", results[0] if len(results) == 1 else tuple(results)))
            versions.append(rolled(statements, [*parameters, *given, key]))
        statements = _returning_directly(_by_mode(*versions) if len(versions) == 2 else versions[0])
        statements = [syntax.statement(f"keys = key_stream({key})")] * is_random + statements
        extras = [f"{state}=None"] * is_stateful + [f"{key}=None"] * (is_random or (is_root and key == "key"))
        if is_root:
            return self._top_method(self._traces[scopes[0]], statements, extras), Method()
        definition = syntax.function(
            "__call__", ", ".join(["self", *parameters, *["*"] * bool(extras), *extras]), statements
        )
        return definition, Method("__call__", is_random, is_stateful)

    def _top_method(self, trace: Trace, statements: list[ast.stmt], extras: list[str]) -> ast.FunctionDef:
        names, defaults = list(trace.arguments), dict(trace.defaults)
        required = [place for place, name in enumerate(names[: trace.positional]) if name not in defaults]
        words = [
            f"{name}=_{place}" if name in defaults and place > max(required, default=-1) else name
            for place, name in enumerate(names)
        ] + extras
        if len(words) > trace.positional:
            words.insert(trace.positional, "*")
        if trace.obstacle:
            is_training = trace.members.root.training
            mode = "training" if is_training else "inference"
            condition = syntax.code(f"{'not ' * is_training}self.inference")
            message = f"it runs in {mode} mode, the only one that traces"
            cause = textwrap.wrap(trace.obstacle, break_long_words=False, break_on_hyphens=False)
            statements = [ast.Expr(syntax.call(syntax.name("require"), condition, message, *cause)), *statements]
        definition = syntax.function("__call__", ", ".join(["self", *words]), statements, *map(defaults.get, names))
        described = {name: _as_outputs(value) for name, value in trace.arguments.items()}
        definition.decorator_list = [syntax.call(syntax.name("expects"), **described)]
        return definition


def _as_outputs(structure: Any) -> Any:
    """Any record among the arguments is read by its attributes."""
    if not structures.is_container(structure):
        return structure
    parts = {key: _as_outputs(part) for key, part in structures.parts(structure).items()}
    if isinstance(structure, structures.Record):
        return structures.Record(structure.name, parts)
    return parts if isinstance(structure, dict) else tuple(parts.values())
