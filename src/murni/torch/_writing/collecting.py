"""Putting into a list what each of a list of layers leaves for much later, such as a U-Net's skips.

Otherwise each such value would need a variable of its own, and the layers could not become a loop.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from murni.torch import _structures as structures
from murni.torch._members import Item, Members, index_of
from murni.torch._program import Scope, Step, Value, values_in

SUFFIX = "_by_layer"


def _starts(scope: Scope, steps: list[Step], members: Members) -> Iterator[list[int]]:
    """For each list of layers, the place of the first call of each of its items."""
    lists: dict[Any, dict[Item, int]] = collections.defaultdict(dict)
    for place, step in enumerate(steps):
        route = members.routes(scope.module)[step.callee.module] if step.callee else ()
        depth = next((i for i, hop in enumerate(route) if isinstance(hop, Item) and hop.length), None)
        if depth is not None:
            lists[route[:depth]].setdefault(route[depth], place)  # type: ignore[arg-type]
    return (list(starts.values()) for starts in lists.values() if len(starts) > 1)


def _series(scope: Scope, members: Members) -> Iterator[list[tuple[Step, Step, Value]]]:
    """Runs of values that the same step gives in each round, and that outlive all rounds.

    Each comes after the step that gives it, and the last step that may read it from its variable.
    """
    steps = [step for step in scope.steps if step.results and (step.frames or step.callee or step.key is not None)]
    uses = collections.defaultdict(list)
    for place, operands in enumerate([*(step.operands() for step in steps), values_in(scope.results)]):
        for operand in operands:
            uses[operand].append(place)
    for starts in _starts(scope, steps, members):
        period, *others = {b - a for a, b in itertools.pairwise(starts)}
        end = min(starts[-1] + period, len(steps))
        for offset in range(0 if others else end - starts[-1]):
            makers = [steps[start + offset] for start in starts]
            is_regular = len({(step.template, len(step.results)) for step in makers}) == 1
            for values in zip(*(step.results for step in makers)) if is_regular else ():
                if all(max(uses[x], default=0) >= end for x in values[:-1]):
                    # Where each round hands its value to the next, the last hands its own to what follows.
                    following = [place for place in uses[values[-1]] if end <= place < len(steps)]
                    is_handed = any(starts[1] <= place < end for place in uses[values[0]]) and len(following) > 1
                    readers = [steps[end - 1]] * (len(values) - 1) + [steps[following[0] if is_handed else end - 1]]
                    yield list(zip(makers, readers, values))


def _replaced(structure: Any, old: Value, new: Value) -> Any:
    return structures.mapped(lambda x: new if x is old else x, structure)


def _read_from_list(scope: Scope, value: Value, start: int, args: tuple[Any, ...]) -> None:
    """Make the steps from `start` on, and the result, take `value` out of its list."""
    for place in reversed(range(start, len(scope.steps) + 1)):
        user, item = scope.steps[place] if place < len(scope.steps) else None, Value(value.example, scope)
        if value not in (user.operands() if user else values_in(scope.results)):
            continue
        if user is None:
            scope.results = _replaced(scope.results, value, item)
        elif user.callee:
            user.callee.arguments = _replaced(user.callee.arguments, value, item)
        else:
            user.args = _replaced(user.args, value, item)
        scope.steps.insert(place, Step("_0[_1]", args, [item]))


def collect(scope: Scope, members: Members) -> None:
    done: set[Value] = set()
    for series in list(_series(scope, members)):
        (step, _, first), values = series[0], [value for *_, value in series]
        if not done.isdisjoint(values) or structures.is_container(first.example):
            continue
        done.update(values)
        whole = Value(None, scope, (first.known_name() or "x") + SUFFIX)
        begin = max(place for place, earlier in enumerate(scope.steps[: scope.steps.index(step) + 1]) if earlier.callee)
        scope.steps.insert(begin, Step("[]", (), [whole]))
        for index, (maker, reader, value) in enumerate(series):
            item = whole, index_of(Item(index, len(series)))
            _read_from_list(scope, value, scope.steps.index(reader) + 1, item)
            scope.steps.insert(scope.steps.index(maker) + 1, Step("_0.append(_1)", (whole, value), []))
