"""Writing the steps of one call as Python statements."""

import ast
import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from murni.torch import _structures as structures
from murni.torch import _syntax as syntax
from murni.torch._members import Item, Members, expression
from murni.torch._program import Scope, Step, Value, values_in
from murni.torch._writing.collecting import collect
from murni.torch._writing.naming import name_values

_LONGEST = 75  # The estimated length at which an expression gets a variable.


class Method(NamedTuple):
    name: str = "__call__"
    is_random: bool = False
    is_stateful: bool = False


def needs(scope: Scope, members: Members, methods: Mapping[Scope, Method]) -> tuple[bool, bool]:
    """Whether a call needs a key, and whether it needs a state."""
    is_random = is_stateful = False
    for step in scope.steps:
        if step.callee:
            inner = needs(step.callee, members, methods) if step.callee.function else methods[step.callee][1:]
        else:
            inner = "next(keys)" in step.template, bool(step.weight and id(step.weight.member.value) in members.changed)
        is_random, is_stateful = is_random or inner[0], is_stateful or inner[1]
    return is_random, is_stateful


class Body:
    """Values that are used once are written where they are used. A variable is assigned again once it is dead."""

    def __init__(
        self, scope: Scope, members: Members, methods: Mapping[Scope, Method], state: str, reserved: frozenset[str]
    ) -> None:
        self.scope, self.members, self.methods, self.state, self.reserved = scope, members, methods, state, reserved
        self.fallbacks = name_values(scope)
        collect(scope, members)
        self.names: dict[Value, str] = {}
        self._steps = sorted(scope.steps, key=lambda step: not self._is_argument_size(step))
        self._users: dict[Value, list[Step | None]] = collections.defaultdict(list)
        for step in [*self._steps, None]:
            for operand in step.operands() if step else values_in(scope.results):
                self._users[operand].append(step)
        self._patterns: dict[Value, list[Step]] = {}
        for step in self._steps:
            if step.key is None or step.args[0] in self._patterns:
                self._patterns |= {value: items for value in step.results if (items := self._items(step, value))}
        absorbed = {step for items in self._patterns.values() for step in items}
        self._steps = [step for step in self._steps if step not in absorbed]
        self._inlined: dict[Value, Step] = {}
        self._choose_inlined()
        self._definitions = {step.results[0]: step for step in self._steps if step.callee and step.callee.function}
        self._steps = [step for step in self._steps if not (step.results and step.results[0] in self._inlined)]
        self._last = {x: place for place, step in enumerate(self._steps) for x in self._variables(step.operands())}
        self._last |= dict.fromkeys(self._variables(values_in(scope.results)), len(self._steps))
        self._holders: dict[str, Value] = {}
        self._place = -1

    def _is_argument_size(self, step: Step) -> bool:
        return step.template == "_0.shape[_1]" and step.args[0] in self.scope.parameters

    def _items(self, step: Step, value: Value) -> list[Step]:
        """The steps that unpack `value`, if it is a tuple to be unpacked where it is assigned."""
        users = self._users[value]
        if not isinstance(value.example, tuple | list) or not all(user and user.key is not None for user in users):
            return []
        is_worthwhile = len(users) > 1 or (len(value.example) > 1 and step.callee) or step.key is not None
        return [user for user in users if user] if is_worthwhile or self._is_pinned(step) else []

    def _is_changing(self, step: Step) -> bool:
        return bool(step.weight and id(step.weight.member.value) in self.members.changed)

    def _is_pinned(self, step: Step) -> bool:
        if not step.callee:
            return self._is_changing(step) or self._is_argument_size(step)
        if step.callee.function or len(step.results) > 1 or self.methods[step.callee].is_stateful:
            return True
        return any(isinstance(hop, Item) and hop.length for hop in self._route(step.callee))  # It may become a loop.

    def _route(self, callee: Scope) -> Any:
        return self.members.routes(self.scope.module)[callee.module]

    def _choose_inlined(self) -> None:
        lengths: dict[Value, int] = {}
        for step in self._steps:
            if len(step.results) != 1 or self._is_pinned(step) or step.results[0] in self._patterns:
                continue
            value, users = step.results[0], self._users[step.results[0]]
            length = (len(step.template) or 22) + sum(lengths.get(x, 8) for x in step.operands())
            is_captured = any(user and user.callee and user.callee.function for user in users)
            is_short = length + (len(users[0].template) if users and users[0] else 20) <= _LONGEST
            is_short |= bool(users and users[0] and users[0].template.startswith("require("))
            if not is_captured and (step.weight or (len(users) == 1 and not value.name and is_short)):
                self._inlined[value], lengths[value] = step, length

    def _variables(self, values: list[Value]) -> Iterator[Value]:
        for value in values:
            if value not in self._inlined:
                yield value
            if step := self._inlined.get(value) or self._definitions.get(value):
                yield from self._variables(step.operands())

    def bind(self, value: Value, wanted: str, reserved: frozenset[str] = frozenset()) -> str:
        """Give `value` a variable, as close to `wanted` as the live ones allow."""
        live = {name for name, holder in self._holders.items() if self._last.get(holder, -1) > self._place}
        wanted = syntax.identifier(wanted)
        wanted = f"{wanted}_" if wanted in self.reserved or (wanted in reserved and self._place < 0) else wanted
        return self.keep(value, syntax.unique(wanted, live, self.reserved, reserved))

    def keep(self, value: Value, name: str) -> str:
        self.names[value], self._holders[name] = name, value
        self._last[value] = max(self._last.get(value, 0), self._place + 1)
        return name

    def _target(self, value: Value, step: Step) -> ast.expr:
        if value in self._patterns:
            items = {item.key: item for item in self._patterns[value]}
            targets = [
                self._target(items[key].results[0], step) if key in items else syntax.name("_")
                for key in range(len(value.example))
            ]
            return ast.Tuple(targets, ast.Store())
        if not self._users[value]:
            return syntax.name("_")
        return syntax.name(self.bind(value, self._wanted_name(value, step)))

    def _wanted_name(self, value: Value, step: Step) -> str:
        if step.callee and step.callee.function:
            return step.callee.function
        if known := value.name or self.fallbacks.get(value) or value.known_name():
            return known
        if structures.is_container(value.example):
            return "outputs"
        dying = [x for x in self._variables(step.operands()) if self._last[x] == self._place and _are_arrays(x, value)]
        return re.sub(r"_\d+$", "", self.names[dying[0]]) if dying and step.title == "x" else step.title

    def written(self, item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*self.written((item.start, item.stop, item.step)))
        if structures.is_container(item):
            return structures.mapped(self.written, item)
        if not isinstance(item, Value):
            return item
        return self._expression(self._inlined[item]) if item in self._inlined else syntax.name(self.names[item])

    def _expression(self, step: Step) -> ast.expr:
        if step.callee:
            return self._call(step.callee)
        if not step.weight:
            return syntax.code(step.template, *self.written(step.args))
        route, module, member = step.weight
        holder, state = expression(route), syntax.name(self.state)
        if not step.results:
            values = {member.route[0]: self.written(step.args[0])}
            return syntax.call(syntax.code("_0.write_buffers", holder), state, **values)
        if self._is_changing(step):
            return syntax.code("_0.read_buffer(_1, _2)", holder, state, member.route[0])
        is_spread = module in self.members.matches and hasattr(module, "kernel_size") and member.name == "bias"
        return syntax.code("_0.ravel()" if is_spread else "_0", expression(route + member.route))

    def _call(self, callee: Scope) -> ast.expr:
        method, function = self.methods[callee], expression(self._route(callee))
        args = self.written([callee.arguments[parameter] for parameter in callee.parameters])
        if (match := self.members.matches.get(callee.module)) and match.ndim is not None:
            extra = 1 if match.ndim < 0 else callee.parameters[0].example.ndim - match.ndim
            if extra > 1:
                return syntax.call(syntax.name("batched"), function, *args, *[match.ndim] * (match.ndim != 1))
            function = syntax.code("murni.vmap(_0)", function) if extra else function
        if method.name != "__call__":
            function = ast.Attribute(function, method.name, ast.Load())
        keywords = {"state": syntax.name(self.state)} if method.is_stateful else {}
        return syntax.call(
            function, *args, **keywords, **({"key": syntax.code("next(keys)")} if method.is_random else {})
        )

    def _inner_function(self, step: Step, callee: Scope) -> ast.stmt:
        captured = {parameter: self.names[given] for parameter, given in callee.arguments.items()}
        body = Body(callee, self.members, self.methods, self.state, self.reserved | set(captured.values()))
        body.names |= captured
        parameters = [body.bind(x, x.name or "x") for x in callee.parameters if x not in captured]
        statements = [*body.statements(), syntax.statement("return _0", body.results()[0])]
        target: Any = self._target(step.results[0], step)
        return syntax.function(target.id, ", ".join(parameters), statements)

    def statements(self) -> list[ast.stmt]:
        written: list[ast.stmt] = []
        sizes: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for place, step in enumerate(self._steps):
            self._place = place
            if step.callee and step.callee.function:
                written.append(self._inner_function(step, step.callee))
                continue
            if self._is_argument_size(step):  # These come first, and take no argument's name.
                name = self.bind(step.results[0], step.title, frozenset(self._holders))
                sizes[self.names[step.args[0]]][step.args[1]] = name
                continue
            value = self._expression(step)
            targets = [self._target(result, step) for result in step.results]
            if (step.callee and self.methods[step.callee].is_stateful) or (step.weight and not step.results):
                targets.append(syntax.name(self.state))
            target = targets[0] if len(targets) == 1 else ast.Tuple(targets, ast.Store())
            written.append(syntax.assign(target, value) if targets else ast.Expr(value))
        return [*(_unpacking(array, names) for array, names in sizes.items()), *written]

    def results(self) -> list[Any]:
        return self.written(self.scope.results)


def _are_arrays(*values: Value) -> bool:
    return all(isinstance(value.example, torch.Tensor) for value in values)


def _unpacking(array: str, names: dict[int, str]) -> ast.stmt:
    """`batch, length = x.shape[:2]`."""
    first, last = min(names), max(names)
    targets = ", ".join(names.get(axis, "_") for axis in range(first, last + 1))
    return syntax.statement(
        f"{targets} = {array}.shape[_0]", first if first == last else slice(first or None, last + 1)
    )
