"""Giving each `widen` of a graph all the digits that Murni rounded off (see `core/digits.py`).

    %2: float32 = mul(%0, 0.1)            %2: float64 = mul(%0's twin, 0.1)
    %3: float64 = widen(%2)         ->    %4: float64 = add(%2, %1)
    %4: float64 = add(%3, %1)

It runs last, when nothing more will differentiate the graph, so calls and custom rules are simply inlined.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import digits, dtypes
from murni.core.array import Array, Concrete, adopt, importing
from murni.core.graph import Graph, Op, Var, all_ops, pruned, subgraphs, used_inputs
from murni.core.lists import Flags, cut, either, keep, present, spread
from murni.core.primitive import Primitive
from murni.core.staging import graph_of
from murni.core.tracing import EagerTrace, Params, infer
from murni.primitives.control import call_p, checkpoint_p, cond_p, custom_p, scan_p, while_p
from murni.primitives.elementwise import convert, narrow_p, widen_p
from murni.primitives.sizes import extent_p
from murni.transforms.control.carries import settle


class _Twinned(NamedTuple):
    value: Array
    twin: Array
    # A constant, or a count as a float, lends its twin to those that it meets. Alone it stays the float32 that it is.
    is_lent: bool = False


def has_widening(graph: Graph) -> bool:
    return graph.derived("widens", lambda: any(op.primitive is widen_p for op in all_ops(graph)))


def _may_decide_twice(graph: Graph) -> bool:
    """Whether comparisons may have twins. A length that depends on data is one number, so all must agree with it."""
    return not any(op.primitive is extent_p for op in all_ops(graph))


def twin_of(x: Array) -> Concrete | None:
    twin = digits.unrounded(x)
    return None if twin is None else adopt(np.array(twin, dtypes.WIDENED[x.dtype], order="C"))


def _parts(values: Sequence[Any]) -> tuple[list[Array], list[Array | None]]:
    found = [x if isinstance(x, _Twinned) else (x, twin_of(x), False) for x in values]
    return [x for x, _, _ in found], [None if is_lent else twin for _, twin, is_lent in found]


def _joined(values: Sequence[Array], twins: Sequence[Array | None]) -> list[Any]:
    return [x if twin is None else _Twinned(x, twin) for x, twin in zip(values, twins)]


def _converted(x: Array) -> Array:
    return convert(x, dtypes.WIDENED[x.dtype]) if x.dtype in dtypes.WIDENED else x


def _filled(values: Sequence[Array], twins: Sequence[Array | None], flags: Flags) -> list[Array]:
    return [_converted(x) if twin is None else twin for x, twin in keep(zip(values, twins), flags)]


def _apply(deciding: bool, op: Op, operands: list[Any]) -> Sequence[Any]:
    primitive, params, (values, twins) = op.primitive, op.params, _parts(operands)
    if primitive is widen_p:
        return [convert(values[0] if twins[0] is None else twins[0], **params)]
    if primitive is narrow_p:
        return [_Twinned(convert(values[0], **params), values[0])]
    if primitive in (call_p, custom_p) or (primitive is checkpoint_p and not params["recomputing"]):
        return params["body"].run(operands, functools.partial(_apply, deciding))
    if primitive in (scan_p, while_p):
        return _loop(deciding, primitive, values, twins, params)
    if primitive in (cond_p, checkpoint_p):
        return _branches(deciding, primitive, values, twins, params)
    if any(subgraphs(params)):
        if (expand := primitive.expand) and any(present(twins)):
            expanded = graph_of(lambda *xs: expand(*xs, **params), [x.type for x in values])
            return expanded.run(operands, functools.partial(_apply, deciding))
        return op.apply(values)
    return _twice(deciding, op, operands)


def _twice(deciding: bool, op: Op, operands: list[Any]) -> Sequence[Any]:
    """The results of an operation that holds no graph, with their twins if all its floating operands can give one."""
    values, twins = _parts(operands)
    results, wide = op.apply(values), []
    for operand, x, twin in zip(operands, values, twins):
        twin = operand.twin if isinstance(operand, _Twinned) else twin
        if twin is None and dtypes.is_inexact(x.dtype) and not digits.is_uniform(x):
            return results
        wide.append(_converted(x) if twin is None else twin)
    rounded = [x.type for x, twin in zip(values, twins) if twin is not None]
    is_float = any(dtypes.is_inexact(y.dtype) for y in results)
    params = digits.twin_params(op.primitive, op.params, [x.type for x in values], [y.type for y in results])
    is_argument = any(not type.weak and type.dtype in dtypes.WIDENED for type in rounded)
    if params is None:
        return results
    if op.primitive.multiple or (op.primitive.is_composite and not is_float):
        # Two factorisations may differ in signs, and two orders in ties. Both widths take the one in 64 bits.
        if not is_argument:
            return results
        pairs = zip(results, op.apply(wide, params))
        return [_Twinned(convert(t, y.dtype, y.type.weak), t) if y.dtype != t.dtype else t for y, t in pairs]
    # A comparison or a position has a twin too, since rounding may have made two values equal.
    if not (is_float or (rounded and deciding)):
        return results
    is_lent = is_float and not (is_argument or results[0].type.weak)
    return [_Twinned(results[0], op.apply(wide, params)[0], is_lent)]


def _with_twins(deciding: bool, graph: Graph, flags: Flags, forced: Flags | None = None) -> tuple[Graph, list[bool]]:
    """A graph from the inputs and the twins of the flagged ones, to the outputs and theirs, and those flags."""

    def make() -> tuple[Graph, list[bool]]:
        found: list[bool] = []

        def function(*arguments: Array) -> list[Array]:
            own, given = cut(arguments, len(flags))
            values, twins = _parts(graph.run(_joined(own, spread(flags, given)), functools.partial(_apply, deciding)))
            found.extend(present(twins) if forced is None else forced)
            return values + _filled(values, twins, found)

        return graph_of(function, graph.input_types + [*map(digits.wide, keep(graph.input_types, flags))]), found

    return graph.derived(("twins", deciding, tuple(flags), None if forced is None else tuple(forced)), make)


def _branches(deciding: bool, primitive: Primitive, values: list[Array], twins: list[Any], params: Params) -> list[Any]:
    graphs, flags = list(subgraphs(params)), present(twins)[primitive is cond_p :]
    found = either(*(_with_twins(deciding, graph, flags)[1] for graph in graphs))
    graphs = [_with_twins(deciding, graph, flags, found)[0] for graph in graphs]
    held = {"branches": tuple(graphs)} if primitive is cond_p else {"body": graphs[0]}
    results, more = cut(primitive.bind(*values, *keep(twins, present(twins)), **params | held), len(found))
    return _joined(results, spread(found, more))


def _loop(deciding: bool, primitive: Primitive, values: list[Array], twins: list[Any], params: Params) -> list[Any]:
    body, constants = params["body"], params["constants"]
    carries = params.get("carries", len(body.outputs))
    # A carry keeps its twin only if every step does, or it would stand for what is really float32.
    lacking = [twin is None for twin in twins]
    lacking = settle(lacking, constants, carries, lambda ns, _: _negated(_with_twins(deciding, body, _negated(ns))[1]))
    flags = _negated(lacking)
    runs = cut(flags, constants, carries)
    found = runs[1] + _with_twins(deciding, body, flags)[1][carries:]
    graph = _with_twins(deciding, body, flags, found)[0]

    def interleaved(items: Sequence[Any]) -> list[Any]:
        own, more = cut(items, len(flags))
        return [x for a, b in zip(cut(own, constants, carries), cut(more, *map(sum, runs[:2]))) for x in a + b]

    state, ys, more_state, more_ys = cut(graph.outputs, carries, len(found) - carries, sum(runs[1]))
    changes = {"body": Graph(interleaved(graph.inputs), graph.ops, state + more_state + ys + more_ys)}
    if primitive is while_p:
        test = _with_twins(deciding, params["test"], flags, [False])[0]
        changes["test"] = Graph(interleaved(test.inputs), test.ops, test.outputs)
    counts = {"constants": constants + sum(runs[0])} | (
        {"carries": carries + sum(runs[1])} if "carries" in params else {}
    )
    results = primitive.bind(*interleaved([*values, *keep(twins, flags)]), **params | changes | counts)
    last, last_twins, stacks, stack_twins = cut(results, carries, sum(runs[1]), len(found) - carries)
    return _joined(last + stacks, spread(found, last_twins + stack_twins))


def _negated(flags: Flags) -> list[bool]:
    return [not flag for flag in flags]


def widened(graph: Graph, flags: Flags) -> tuple[Graph, list[bool]]:
    """`graph` without `widen`, given which inputs have twins. Those that it needs are its last inputs, and flagged."""

    def make() -> tuple[Graph, list[bool]]:
        whole = pruned(_with_twins(_may_decide_twice(graph), graph, flags, [False] * len(graph.outputs))[0])
        own, twins = cut(whole.inputs, len(flags))
        used = used_inputs(whole)[len(flags) :]
        return Graph(own + keep(twins, used), whole.ops, whole.outputs), [*map(bool, spread(flags, used))]

    return graph.derived(("widened", tuple(flags)), make)


def rounded_flags(arrays: Sequence[Array]) -> list[bool]:
    return [digits.unrounded(x) is not None for x in arrays]


def _eagerly(primitive: Primitive, operands: Sequence[Any], params: Params) -> Any:
    if primitive is widen_p:
        twin = twin_of(operands[0])
        return None if twin is None else convert(twin, **params)
    if primitive is custom_p and importing.rounded and any(rounded_flags(operands)):
        return params["body"](*operands)
    if not any(map(has_widening, subgraphs(params))):
        return None
    if primitive is call_p:  # It stays a call, and so is compiled once.
        body, needed = widened(params["body"], rounded_flags(operands))
        return call_p.bind(*operands, *map(twin_of, keep(operands, needed)), **params | {"body": body})
    types = infer(primitive, [x.type for x in operands], params)
    return _parts(
        _apply(
            all(map(_may_decide_twice, subgraphs(params))),
            Op(primitive, [], params, [*map(Var, types)], None),
            list(operands),
        )
    )[0]


EagerTrace.widened = staticmethod(_eagerly)
