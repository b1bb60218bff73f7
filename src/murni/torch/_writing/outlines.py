"""All that the code of a call is written from, as a key, so that equal layers are written once."""

from collections.abc import Mapping
from typing import Any

import torch

from murni.torch import _structures as structures
from murni.torch._members import Members
from murni.torch._program import Scope, Step, Value


def _form(example: Any) -> Any:
    if structures.is_container(example):
        return type(example), *((key, _form(part)) for key, part in structures.parts(example).items())
    return example.ndim if isinstance(example, torch.Tensor) else None


class Outline:
    def __init__(self, members: Members, methods: Mapping[Scope, Any]) -> None:
        self.members, self.methods = members, methods
        self.values: dict[Value, int] = {}  # In the same order wherever the keys are equal.

    def of(self, scope: Scope) -> Any:
        steps = (self._step(scope, step) for step in scope.steps)
        return scope.function, self._item(scope.parameters), *steps, self._item(scope.results)

    def _item(self, item: Any) -> Any:
        if isinstance(item, Value):
            if item in self.values:
                return self.values[item]
            self.values[item] = len(self.values)
            return _form(item.example), item.name, item.known_name(), item.origin and item.origin.name
        if isinstance(item, slice):
            return slice, *map(self._item, (item.start, item.stop, item.step))
        if structures.is_container(item):
            kind = (item.name, item.is_tuple) if isinstance(item, structures.Record) else type(item)
            return kind, *((key, self._item(part)) for key, part in structures.parts(item).items())
        return type(item), repr(item)

    def _step(self, scope: Scope, step: Step) -> Any:
        members, details = self.members, None
        if step.weight:
            route, module, member = step.weight
            is_changed = id(member.value) in members.changed
            details = route, type(module), module in members.matches, member.name, member.route, is_changed
        if callee := step.callee:
            given = [(parameter, callee.arguments.get(parameter)) for parameter in callee.parameters]
            match = members.matches.get(callee.module)
            route = members.routes(scope.module)[callee.module]
            inside = self.of(callee) if callee.function else self.methods[callee]
            details = route, match and match.ndim, inside, self._item(given)  # type: ignore[assignment]
        return step.template, step.frames, step.title, step.key, details, self._item([step.args, step.results])
