"""Passing a cache whole. It reaches each layer through an object, so as traced, each tensor travels by itself.

    def call(self, x, k0, v0, k1, v1):                 def call(self, x, cache):
        x, k0, v0 = self.layers[0](x, k0, v0)    ->        x, new0 = self.layers[0](x, cache[0])
        x, k1, v1 = self.layers[1](x, k1, v1)              x, new1 = self.layers[1](x, cache[1])
        return x, k0, v0, k1, v1                           return x, (new0, new1)

The layers can then become a loop.
"""

import collections
import itertools
from typing import Any

from murni.torch import _structures as structures
from murni.torch._members import Item, index_of
from murni.torch._program import Scope, Step, Value, values_in

Path = tuple[Any, ...]  # A parameter that holds tuples, and the indices of a part of it.


def _calls(scope: Scope) -> list[tuple[Step, Scope]]:
    return [(step, step.callee) for step in scope.steps if step.callee and not step.callee.function]


def _are_equal(items: tuple[Any, ...]) -> bool:
    return len(set(items)) == 1


def _bundle_arguments(scope: Scope, paths: dict[Value, Path]) -> None:
    values = {path: value for value, path in paths.items()}
    for _, callee in _calls(scope):
        groups = collections.defaultdict(list)
        inner: dict[Value, Path] = {}
        for parameter, given in callee.arguments.items():
            if isinstance(given, Value) and given in paths:
                groups[paths[given][0]].append((parameter, paths[given]))
        for root, group in ((root, group) for root, group in groups.items() if group[1:]):
            common = tuple(step for step, *_ in itertools.takewhile(_are_equal, zip(*(path for _, path in group))))
            parts = {(): (whole := Value(values[common].example, callee, root.name))}
            callee.parameters.append(whole)
            callee.arguments[whole], steps = values[common], []
            for parameter, path in group:
                callee.parameters.remove(parameter)
                del callee.arguments[parameter]
                rest = path[len(common) :]
                for below in (rest[: end + 1] for end in range(len(rest)) if rest[: end + 1] not in parts):
                    above, example = parts[below[:-1]], values[common + below].example
                    is_layer = isinstance(example, tuple)
                    parts[below] = Value(example, callee) if is_layer else parameter
                    index = index_of(Item(below[-1], len(above.example))) if is_layer else below[-1]
                    steps.append(Step("_0[_1]", (above, index), [parts[below]], title=root.name))
            callee.steps[:0] = steps
            inner |= {value: (whole, *path) for path, value in parts.items()}
        _bundle_arguments(callee, inner)


def _bundled(scope: Scope, part: Any, uses: collections.Counter[Value], name: str) -> Any:
    """`part` of a result, with one value for each tuple that just passes on further results of one call."""
    if not isinstance(part, tuple) or not (leaves := values_in(part)):
        return part
    for step, callee in _calls(scope):
        if all(uses[value] == 1 and value in step.results[1:] for value in leaves):
            inner = dict(zip(step.results, callee.results))
            step.results = [value for value in step.results if value not in leaves]
            callee.results = [inner[value] for value in step.results]
            step.results.append(Value(None, scope, name))
            callee.results.append(_replaced(part, inner))
            callee.results[-1] = _bundled(callee, callee.results[-1], _uses(callee), name)
            return step.results[-1]
    return tuple(_bundled(scope, item, uses, name) for item in part)


def _replaced(part: Any, values: dict[Value, Any]) -> Any:
    return structures.mapped(lambda x: values[x] if isinstance(x, Value) else x, part)


def _uses(scope: Scope) -> collections.Counter[Value]:
    return collections.Counter([*values_in(scope.results), *(x for step in scope.steps for x in step.operands())])


def bundle(root: Scope) -> None:
    """For the top call of a wrapper, which must be pruned before and after."""
    paths: dict[Value, Path] = {x: (x,) for x in root.parameters if isinstance(x.example, tuple)}
    for step in root.steps:
        if step.key is not None and step.args[0] in paths:
            paths[step.results[0]] = (*paths[step.args[0]], step.key)
    _bundle_arguments(root, paths)
    root.results[0] = _bundled(root, root.results[0], _uses(root), "new_cache")
