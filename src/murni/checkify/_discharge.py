"""Turning the checks of a graph into results: a code that names the first failure, and its message's values."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.checkify._errors import (
    DivisionByZeroError,
    ErrorCategory,
    FailedCheckError,
    Layout,
    NaNError,
    OOBError,
    Site,
    Slot,
    all_checks,
)
from murni.core import dtypes
from murni.core.array import Array, scalar
from murni.core.errors import CheckError
from murni.core.graph import Graph, Op, Var, all_ops, map_subgraphs, subgraphs, without_effects
from murni.core.lists import cut
from murni.core.source import Source
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add, div
from murni.primitives.control import bind_scan, call_p, checkpoint_p, cond_p, custom_p, scan_p, while_p
from murni.primitives.effects import check_p
from murni.primitives.elementwise import and_, convert, eq, ne, select, stop_gradient
from murni.primitives.indexing import gather
from murni.primitives.reductions import reduce
from murni.primitives.shapes import iota, reshape, zeros
from murni.transforms.custom.custom_calls import JvpRule, rewritten_rule

Categories = frozenset[ErrorCategory]
Identity = tuple[type, str | None]  # A check's exception and message; None stands for any message.

# These pass a NaN on without arithmetic, as from a table whose gaps are NaN to the `where` that discards it.
_MOVERS = frozenset(
    """abs all_gather barrier bitcast broadcast callback ceil complex concatenate constrain convert dynamic_slice
    dynamic_update_slice floor gather imag io_callback match max min neg pad real reshape reverse round scatter select
    sign slice sort stop_gradient transpose vectorized_callback window""".split()  # noqa: SIM905
)


def _category(error: Any) -> ErrorCategory | None:
    return error if error in all_checks else {CheckError: FailedCheckError, IndexError: OOBError}.get(error)


class Checked(NamedTuple):
    graph: Graph  # Its results, and then the arrays of an Error.
    layout: Layout

    def parts(self, outputs: Sequence[Array]) -> list[list[Array]]:
        """The results, and the arrays of the Error."""
        return cut(outputs, len(outputs) - len(self.layout.types))


class Ledger:
    """Runs graphs, and keeps the first of their failures that is `wanted`. Other checks still raise."""

    def __init__(self, wanted: Categories) -> None:
        self.wanted = wanted
        self.sites: list[Site] = []
        self.code: Array = scalar(0, dtypes.int32)
        self.values: dict[Slot, Array] = {}

    @property
    def layout(self) -> Layout:
        return Layout(tuple(self.sites), tuple(self.values))

    @property
    def arrays(self) -> list[Array]:
        return [self.code, *self.values.values()]

    def absorb(self, layout: Layout, arrays: Sequence[Array]) -> None:
        """Take in the Error of something that ran after all that is here."""
        if not layout.sites:
            return
        clean = eq(self.code, 0)
        self.code = select(and_(clean, ne(arrays[0], 0)), add(arrays[0], len(self.sites)), self.code)
        self.sites += layout.sites
        for slot, value in zip(layout.slots, arrays[1:]):
            self.values[slot] = select(clean, value, self.values[slot]) if slot in self.values else value

    def note(self, category: ErrorCategory, message: str, source: Source | None, failed: Array, *values: Array) -> None:
        """Take in one check, whose `values` start with the axes of `failed`."""
        if not failed.size:
            return
        values = tuple(convert(stop_gradient(x), x.dtype) for x in values)
        if failed.ndim and values:
            count = failed.size
            first = reduce(select(reshape(failed, (count,)), iota(dtypes.int32, (count,), 0), count), "min", [0])
            values = tuple(gather(reshape(x, (count, *x.shape[failed.ndim :])), [first], [0]) for x in values)
        seen, slots = collections.Counter[ArrayType](), []
        for value in values:
            slots.append((value.type, seen[value.type]))
            seen[value.type] += 1
        code = convert(reduce(failed, "or", range(failed.ndim)), dtypes.int32)
        self.absorb(Layout((Site(category, message, tuple(slots), source),), tuple(slots)), [code, *values])

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        return graph.run(arguments, self._apply)

    def _apply(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        if op.primitive is check_p and (category := _category(op.params["error"])) in self.wanted:
            prefix = "out-of-bounds indexing: " if op.params["error"] is IndexError else ""
            message = prefix + op.params["message"] if prefix else op.params["message"]
            self.note(category, message, op.params["source"], *operands)  # type: ignore[arg-type]
            return []
        if op.primitive.multiple and any(discharged(g, self.wanted).layout.sites for g in subgraphs(op.params)):
            layout, outputs = _HOLDERS.get(op.primitive, _by_expansion)(op, operands, self.wanted)
            results, arrays = cut(outputs, len(op.outputs))
            self.absorb(layout, arrays)
            return results
        computed = op.apply(operands)
        self._inspect(op, operands, computed)
        return computed

    def _inspect(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """The automatic checks of one operation."""
        if op.primitive is div and DivisionByZeroError in self.wanted:
            self.note(DivisionByZeroError, "division by zero", op.source, eq(operands[1], 0))
        if NaNError in self.wanted and op.primitive.name not in _MOVERS and not any(subgraphs(op.params)):
            for result in results:
                if dtypes.is_inexact(result.dtype):
                    message = f"nan generated by primitive: {op.primitive.name}."
                    self.note(NaNError, message, op.source, ne(result, result))


def _record(function: Callable[..., list[Array]], types: Sequence[ArrayType], wanted: Categories) -> Checked:
    """The graph of `function(ledger, *arguments)`, with the ledger's arrays as further results."""
    ledger = Ledger(wanted)
    graph = graph_of(lambda *arguments: function(ledger, *arguments) + ledger.arrays, types)
    return Checked(graph, ledger.layout)


def discharged(graph: Graph, wanted: Categories) -> Checked:
    return graph.derived(
        ("checkify", wanted), lambda: _record(lambda ledger, *xs: ledger.run(graph, xs), graph.input_types, wanted)
    )


def _earlier(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    """Of two Errors with one layout, the first if it holds a failure."""
    failed = ne(first[0], 0)
    return [select(failed, x, y) for x, y in zip(first, second)]


# Each of these binds an operation that holds graphs, and gives a layout, and its results followed by an Error's arrays.
Outcome = tuple[Layout, Sequence[Array]]


def _call(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    body = discharged(op.params["body"], wanted)
    return body.layout, op.primitive.bind(*operands, **op.params | {"body": body.graph})


def _cond(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    branches = [discharged(branch, wanted) for branch in op.params["branches"]]
    slots = tuple(dict.fromkeys(slot for branch in branches for slot in branch.layout.slots))

    def widened(branch: Checked, offset: int, *arguments: Array) -> list[Array]:
        results, (code, *values) = branch.parts(branch.graph(*arguments))
        own = dict(zip(branch.layout.slots, values))
        padded = [own[slot] if slot in own else zeros(slot[0]) for slot in slots]
        return [*results, select(ne(code, 0), add(code, offset), code), *padded]

    sites, graphs = list[Site](), []
    for branch in branches:
        graphs.append(graph_of(functools.partial(widened, branch, len(sites)), branch.graph.input_types))
        sites += branch.layout.sites
    return Layout(tuple(sites), slots), cond_p.bind(*operands, branches=tuple(graphs))


def _carrying(body: Checked, constants: int, carries: int) -> Graph:
    """A loop's body with an Error after its carries, which keeps the failure of the earliest step."""
    before, after = cut(body.graph.input_types, constants + carries)

    def step(*values: Array) -> list[Array]:
        head, error, slices = cut(values, len(before), len(body.layout.types))
        results, found = body.parts(body.graph(*head, *slices))
        return [*results[:carries], *_earlier(error, found), *results[carries:]]

    return graph_of(step, before + body.layout.types + after)


def _scan(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    params = dict(op.params)
    body, constants, carries = discharged(params.pop("body"), wanted), params.pop("constants"), params.pop("carries")
    fixed, state, sequences = cut(operands, constants, carries)
    clean = [zeros(type) for type in body.layout.types]
    outputs = bind_scan(_carrying(body, constants, carries), fixed, state + clean, sequences, **params)
    state, error, stacks = cut(outputs, carries, len(clean))
    return body.layout, state + stacks + error


def _while(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    """The test can return nothing but its verdict, so it moves: to before the loop, and to the end of the body."""
    test, constants, ledger = op.params["test"], op.params["constants"], Ledger(wanted)

    def step(ledger: Ledger, *values: Array) -> list[Array]:
        state = ledger.run(op.params["body"], values[:-1])
        return state + ledger.run(test, [*values[:constants], *state])

    initial = [*operands, *ledger.run(test, operands)]
    body = _record(step, test.input_types + test.output_types, wanted)
    graph = _carrying(body, constants, len(initial) - constants)
    inputs = [Var(type) for type in graph.input_types]
    params = op.params | {"test": Graph(inputs, [], [inputs[len(operands)]]), "body": graph}
    state, error = body.parts(while_p.bind(*initial, *map(zeros, body.layout.types), **params))
    ledger.absorb(body.layout, error)
    return ledger.layout, state[:-1] + ledger.arrays


def _with_rule(original: Graph, rule: JvpRule, operands: Sequence[Array], wanted: Categories, **params: Any) -> Outcome:
    """The Error comes from the function even where the rule replaces it, so that differentiation does not change it."""
    body = discharged(original, wanted)
    caught = [op.params for op in all_ops(original) if op.primitive is check_p]
    repeated = frozenset((own["error"], own["message"]) for own in caught if _category(own["error"]) in wanted)

    def checked_rule(primals: Sequence[Array], tangents: Sequence[Array | None]) -> Any:
        results, moved = _rule_without(rule, repeated)(primals, tangents)
        error = body.parts(without_effects(body.graph)(*map(stop_gradient, primals)))[1]
        return [*results, *error], [*moved, *[None] * len(error)]

    return body.layout, custom_p.bind(*operands, **params | {"body": body.graph, "rule": checked_rule})


def _custom(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    others = {name: value for name, value in op.params.items() if name not in ("body", "rule")}
    return _with_rule(op.params["body"], op.params["rule"], operands, wanted, **others)


def _by_expansion(op: Op, operands: Sequence[Array], wanted: Categories) -> Outcome:
    """A composite is its expansion, with a derivative of its own."""
    expand, jvp = op.primitive.expand, op.primitive.jvp
    if expand is None or jvp is None:
        raise NotImplementedError(f"checkify cannot look inside {op.primitive.name}. Move the check out of it.")
    body = graph_of(functools.partial(expand, **op.params), [operand.type for operand in operands])
    return _with_rule(body, functools.partial(jvp, **op.params), operands, wanted)


_HOLDERS = {call_p: _call, checkpoint_p: _call, cond_p: _cond, scan_p: _scan, while_p: _while, custom_p: _custom}


def without_checks(graph: Graph, unwanted: frozenset[Identity]) -> Graph:
    """`graph` without some of its checks, at any depth."""

    def make() -> Graph:
        ops = []
        for op in graph.ops:
            if op.primitive is check_p:
                error = op.params["error"]
                if (error, None) in unwanted or (error, op.params["message"]) in unwanted:
                    continue
            elif op.ordered:
                params = map_subgraphs(op.params, lambda inner: without_checks(inner, unwanted))
                if op.primitive is custom_p:
                    params["rule"] = _rule_without(params["rule"], unwanted)
                op = Op(op.primitive, op.inputs, params, op.outputs, op.source)
            ops.append(op)
        return Graph(graph.inputs, ops, graph.outputs)

    return graph.derived(("without checks", unwanted), make)


def _rule_without(rule: JvpRule, unwanted: frozenset[Identity]) -> JvpRule:
    return rewritten_rule(rule, lambda graph, values: without_checks(graph, unwanted)(*values))
