"""Dead code, also inside loops and branches: unused results, carries and operands go."""

from murni.core.graph import Graph, Op, used_inputs, variables
from murni.core.lists import Flags, either, keep
from murni.primitives.control import barrier_p, call_p, cond_p, scan_p, while_p


def prune(graph: Graph, wanted: Flags | None = None) -> Graph:
    """`graph` with only the `wanted` outputs, and only what they or its effects need. It keeps all its inputs."""
    flags = tuple([True] * len(graph.outputs) if wanted is None else wanted)

    def make() -> Graph:
        outputs = keep(graph.outputs, flags)
        live, kept = set(variables(outputs)), []
        for op in reversed(graph.ops):
            if op.ordered or not live.isdisjoint(op.outputs):
                if op.primitive in _TRIMMERS:
                    op = _TRIMMERS[op.primitive](op, [var in live for var in op.outputs])
                kept.append(op)
                live.update(variables(op.inputs))
        return Graph(graph.inputs, kept[::-1], outputs)

    return graph.derived(("prune", flags), make)


def _with_inputs(graph: Graph, used: Flags) -> Graph:
    return Graph(keep(graph.inputs, used), graph.ops, graph.outputs)


def _trim_loop(op: Op, live: list[bool]) -> Op:
    params, constants = dict(op.params), op.params["constants"]
    carries = params.get("carries", len(live))
    state, test = slice(constants, constants + carries), prune(params["test"]) if "test" in params else None
    while True:
        body = prune(params["body"], live)
        used = either(used_inputs(body), used_inputs(test)) if test else used_inputs(body)
        used[state] = either(used[state], live[:carries])
        if used[state] == live[:carries]:
            break
        live = used[state] + live[carries:]
    params |= {"body": _with_inputs(body, used), "constants": sum(used[:constants])}
    params |= {"test": _with_inputs(test, used)} if test else {"carries": sum(used[state])}
    return Op(op.primitive, keep(op.inputs, used), params, keep(op.outputs, live), op.source)


def _trim_cond(op: Op, live: list[bool]) -> Op:
    branches = [prune(branch, live) for branch in op.params["branches"]]
    used = either(*map(used_inputs, branches))
    params = {"branches": tuple(_with_inputs(branch, used) for branch in branches)}
    return Op(op.primitive, keep(op.inputs, [True, *used]), params, keep(op.outputs, live), op.source)


def _trim_call(op: Op, live: list[bool]) -> Op:
    body = prune(op.params["body"], live)
    used = used_inputs(body)
    params = {"body": body.derived(_trim_call, lambda: _with_inputs(body, used))}
    return Op(op.primitive, keep(op.inputs, used), params, keep(op.outputs, live), op.source)


def _trim_barrier(op: Op, live: list[bool]) -> Op:
    return Op(op.primitive, keep(op.inputs, live), op.params, keep(op.outputs, live), op.source)


_TRIMMERS = {scan_p: _trim_loop, while_p: _trim_loop, cond_p: _trim_cond, call_p: _trim_call, barrier_p: _trim_barrier}
