"""Running a graph so that every floating element carries the time at which its NaN was born. All is graph IR."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, scalar
from murni.core.graph import Graph, Op, Var
from murni.core.lists import Flags, cut, keep, present, spread
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add, min_
from murni.primitives.control import cond_p, scan_p, while_p
from murni.primitives.effects import check_p
from murni.primitives.elementwise import ELEMENTWISE, ne, select, select_p
from murni.primitives.reductions import reduce
from murni.primitives.shapes import broadcast, broadcast_to, full, transpose
from murni.transforms.autodiff.nan_marks import ObservedNan
from murni.transforms.diagnostics.nans.timeline import CALLS, Period, Timeline

NEVER = 2**63 - 1
_CLOCK = ArrayType((), dtypes.int64)
# These only move elements, so births move in the same way.
_MOVES = {
    "barrier", "broadcast", "concatenate", "constrain", "dynamic_slice", "dynamic_update_slice", "gather", "pad",
    "reshape", "reverse", "slice", "stop_gradient", "transpose", "window",
}  # fmt: skip


class Births(NamedTuple):
    """For each element of an array, when its NaN was born; NEVER if it is none."""

    times: Array
    complete: bool = False  # Otherwise it may also hold NaNs from an argument or a constant, which have no time yet.


Known = Sequence[Births | None]


def is_floating(type: ArrayType) -> bool:
    return dtypes.is_inexact(type.dtype)


def follow(period: Period, clock: Array, operands: Sequence[Array], births: Known) -> tuple[Sequence[Array], Known]:
    """Apply an operation that starts at `clock`. Gives its results and their births."""
    op = period.op
    if period.parts:
        rule = _call if op.primitive in CALLS else _HOLDERS[op.primitive]
        results, times = cut(rule(period, clock, operands, births, **op.params), len(op.outputs))
        return results, spread([is_floating(x.type) for x in results], [Births(x) for x in times])
    if op.primitive is check_p and op.params["error"] is ObservedNan:
        born = _dated(operands[1], births[1], clock)
        return check_p.bind(operands[0], born, **op.params | {"message": "{}", "source": None}), []
    made = op.apply(operands)
    return made, births_of(op, clock, operands, births, made)


def births_of(op: Op, clock: Array, operands: Sequence[Array], births: Known, results: Sequence[Array]) -> Known:
    """For an operation that holds no graph."""
    floating = [is_floating(x.type) for x in results]
    if not any(floating):
        return [None] * len(results)
    if op.primitive.name in _MOVES or op.params.get("combine") == "set":
        if not any(present(births)):
            return [None] * len(results)
        complete = all(_is_complete(x, b) for x, b in zip(operands, births))
        return [Births(x, complete) if flag else None for x, flag in zip(_moved(op, operands, births), floating)]
    dated = [None if _is_complete(x, b) and not b else _dated(x, b, clock) for x, b in zip(operands, births)]
    found: list[Births | None] = [None] * len(results)
    for position, result in keep(enumerate(results), floating):
        earliest = functools.reduce(min_, _inherited(op, operands, dated, position), add(clock, 1))
        found[position] = Births(select(ne(result, result), earliest, NEVER), True)
    return found


def _is_complete(x: Array, births: Births | None) -> bool:
    if births or not is_floating(x.type):
        return births.complete if births else True
    return type(x) is Concrete and x.size == 1 and not np.isnan(x.buffer).any()


def _dated(x: Array, births: Births | None, clock: Array) -> Array:
    """The times of all the NaNs in `x`. Those that had none get this one."""
    if births and births.complete:
        return births.times
    return select(ne(x, x), min_(births.times, clock) if births else clock, NEVER)


def _times(x: Array, births: Births | None) -> Array:
    return births.times if births else full(x.shape, NEVER, dtypes.int64)


def _moved(op: Op, operands: Sequence[Array], births: Known) -> Sequence[Array]:
    return op.apply([_times(x, b) if is_floating(x.type) else x for x, b in zip(operands, births)])


def _inherited(op: Op, operands: Sequence[Array], dated: Sequence[Array | None], position: int) -> list[Array]:
    """Arrays that broadcast to one result: the times of the NaNs that each of its elements can depend on."""
    given = [times for times in dated if times is not None]
    if not given:
        return []
    if op.primitive is select_p or op.primitive.name == "scatter":
        moving = op if op.primitive is select_p else Op(op.primitive, [], op.params | {"combine": "min"}, [], None)
        return list(_moved(moving, operands, [None if times is None else Births(times) for times in dated]))
    if op.primitive in ELEMENTWISE:
        return given
    if op.primitive.factors is None:
        return [reduce(times, "min", range(times.ndim)) for times in given]
    factors, shape = op.primitive.factors(*(x.type for x in operands), **op.params), op.outputs[position].type.shape
    places = {label: axis for axis, label in enumerate(factors.results[position]) if _is_plain(label)}
    return [_gathered(x, labels, places, shape) for x, labels in zip(dated, factors.operands) if x is not None]


def _is_plain(label: Any) -> bool:
    return label is not None and not isinstance(label, list)


def _gathered(times: Array, labels: Sequence[Any], places: dict[Any, int], shape: Sequence[int]) -> Array:
    """The earliest time over the axes that the result mixes, along those that it keeps."""
    kept = {
        axis: places[label]
        for axis, label in enumerate(labels)
        if _is_plain(label) and label in places and shape[places[label]] == times.shape[axis]
    }
    times, targets = reduce(times, "min", [a for a in range(times.ndim) if a not in kept]), [*kept.values()]
    return broadcast(transpose(times, sorted(range(len(targets)), key=targets.__getitem__)), shape, sorted(targets))


def _followed(line: Timeline, clock: Array, values: Sequence[Array], times: Sequence[Array | None]) -> list[Array]:
    """Run a graph. Gives its results, and then the times of the floating ones."""
    periods = zip(line.periods, line.starts)

    def apply(op: Op, given: list[Any]) -> list[Any]:
        period, start = next(periods)
        operands, births = zip(*map(_pair, given)) if given else ((), ())
        return list(zip(*follow(period, add(clock, start), operands, births)))

    pairs = line.graph.run([(x, None if t is None else Births(t)) for x, t in zip(values, times)], apply)
    results = [_pair(result) for result in pairs]
    return [x for x, _ in results] + [broadcast_to(_times(x, b), x.shape) for x, b in results if is_floating(x.type)]


def _pair(value: Any) -> tuple[Array, Births | None]:
    return value if type(value) is tuple else (value, None)  # A graph's constants come bare.


def _graph(line: Timeline, flags: Flags, start: int = 0) -> Graph:
    """From the clock, the inputs and the times of the flagged ones, to what `_followed` gives."""

    def function(clock: Array, *given: Array) -> list[Array]:
        values, times = cut(given, len(flags))
        return _followed(line, add(clock, start), values, spread(flags, times))

    types = line.graph.input_types
    types = [_CLOCK, *types, *(type.with_dtype(dtypes.int64) for type in keep(types, flags))]
    return line.graph.derived((line, tuple(flags), start), lambda: graph_of(function, types))


def _given(births: Known) -> list[Array]:
    return [b.times for b in births if b]


def _call(period: Period, clock: Array, operands: Sequence[Array], births: Known, body: Graph, **params: Any) -> Any:
    graph = _graph(period.parts[0], present(births))
    return period.op.primitive.bind(clock, *operands, *_given(births), body=graph, **params)


def _cond(period: Period, clock: Array, operands: Sequence[Array], births: Known, branches: Any) -> Any:
    graphs = tuple(_graph(part, present(births[1:]), start) for part, start in zip(period.parts, period.starts))
    return cond_p.bind(operands[0], clock, *operands[1:], *_given(births), branches=graphs)


def _loop(period: Period, clock: Array, operands: Sequence[Array], births: Known, constants: int, **params: Any) -> Any:
    """The clock is a carry, which stops at a constant limit. Times follow the values of their own kind."""
    (line,), carries = period.parts, params.get("carries", len(period.op.outputs))
    value_runs, birth_runs = cut(operands, constants, carries), cut(births, constants, carries)
    birth_runs[1] = [
        Births(_times(x, b)) if is_floating(x.type) else None for x, b in zip(value_runs[1], birth_runs[1])
    ]
    flags, counts = present([b for run in birth_runs for b in run]), [len(_given(run)) for run in birth_runs]
    inner = _graph(line, flags)

    def arranged(limit: Any, now: Any, values: Sequence[Any], times: Sequence[Any]) -> list[Any]:
        fixed, state, slices = (a + b for a, b in zip(cut(values, constants, carries), cut(times, *counts[:2])))
        return [limit, *fixed, now, *state, *slices]

    def extended() -> dict[str, Graph]:
        def step(limit: Array, now: Array, *given: Array) -> list[Array]:
            state, ys, state_times, y_times = cut(inner(now, *given), carries, stacked, counts[1])
            return [min_(add(now, period.step_span), limit), *state, *state_times, *ys, *y_times]

        body = graph_of(step, [_CLOCK, *inner.input_types])
        limit, now, *rest = body.inputs
        graphs = {"body": Graph(arranged(limit, now, *cut(rest, len(flags))), body.ops, body.outputs)}
        if test := params.get("test"):
            unused = [Var(var.type) for var in inner.inputs[1 + len(flags) :]]
            graphs["test"] = Graph(arranged(Var(_CLOCK), Var(_CLOCK), test.inputs, unused), test.ops, test.outputs)
        return graphs

    stacked = len(period.op.outputs) - carries
    params |= inner.derived((period.op.primitive, constants, carries, params.get("test")), extended)
    if "carries" in params:
        params["carries"] = 1 + carries + counts[1]
    limit, times = add(clock, period.span - period.step_span), [x for run in birth_runs for x in _given(run)]
    results = period.op.primitive.bind(
        *arranged(limit, clock, operands, times), constants=1 + constants + counts[0], **params
    )
    state, state_times, ys, y_times = cut(results[1:], carries, counts[1], stacked)
    return state + ys + state_times + y_times


_HOLDERS: dict[Any, Any] = {cond_p: _cond, scan_p: _loop, while_p: _loop}


def at_time(time: int) -> Array:
    return scalar(time, dtypes.int64)
