"""From a graph of whole arrays and its plan to the graph that each device runs: the walk, loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.compiler.closing import Closed
from murni.compiler.partition.choices import Chooser, Side, extended, used
from murni.compiler.partition.member import Local, Member
from murni.compiler.partition.operations import lower_operation
from murni.compiler.partition.propagation import Plan
from murni.compiler.partition.signatures import Signature
from murni.compiler.partition.values import Values
from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Atom, Graph, Op, Var, used_inputs
from murni.core.lists import cut
from murni.core.sharding import Axes, Layout, block_shape
from murni.core.source import replay
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add
from murni.primitives.control import barrier, barrier_p, cond_p, scan_p, while_p
from murni.primitives.elementwise import convert_p
from murni.primitives.placement import constrain_p
from murni.primitives.shapes import reshape_p, transpose_p, zeros

POSITION = ArrayType((), dtypes.int32)
_CARRIED = "a loop's carry keeps one layout"


class _Inner(NamedTuple):
    """The graph of a loop's or a branch's block, which takes the position first."""

    graph: Graph
    results: Sequence[Local]
    values: Values


class _Lowering:
    def __init__(self, closed: Closed, chooser: Chooser) -> None:
        self.closed, self.chooser = closed, chooser
        self.rules = {
            constrain_p: self.constraint,
            barrier_p: self.barrier,
            cond_p: self.branches,
            scan_p: self.loop,
            while_p: self.loop,
        }

    def walk(self, plan: Plan, position: Array, arguments: Sequence[Local]) -> Values:
        values, outer = Values(Member(self.chooser.mesh, position), plan, arguments), replay.source
        try:
            for op in plan.graph.ops:
                replay.source, rule = op.source, self.rules.get(op.primitive)
                results = rule(values, op) if rule else lower_operation(self.closed, self.chooser, values, op)
                values.held.update(zip(op.outputs, results))
                if op.primitive in (reshape_p, transpose_p, convert_p, barrier_p):
                    values.parameters.update(y for x, y in zip(op.inputs, op.outputs) if values.is_parameter(x))
        finally:
            replay.source = outer
        return values

    def inner(self, plan: Plan, arguments: Sequence[Local], finish: Callable[[Values], Sequence[Local]]) -> _Inner:
        found: list[Any] = []

        def function(position: Array, *arrays: Array) -> list[Array]:
            values = self.walk(plan, position, [x._replace(array=array) for x, array in zip(arguments, arrays)])
            found.extend((finish(values), values))
            return [x.array for x in found[0]]

        return _Inner(graph_of(function, [POSITION, *(x.array.type for x in arguments)]), *found)

    def constraint(self, values: Values, op: Op) -> list[Local]:
        asked, present = values.plan.slots[op.output].fixed or (), values.read(op.inputs[0]).layout
        fixed = tuple(axes or () for axes in asked)
        kept = tuple(own if axes is None else axes for own, axes in zip(present, asked))
        return [values.laid_out(op.inputs[0], extended(fixed, kept), "a sharding constraint asks for it")]

    def barrier(self, values: Values, op: Op) -> list[Local]:
        operands = [values.read(atom) for atom in op.inputs]
        return [x._replace(array=y) for x, y in zip(operands, barrier(*(x.array for x in operands)))]

    def branches(self, values: Values, op: Op) -> list[Local]:
        index, *operands = map(values.read, op.inputs)
        layouts, reason = [values.plan.slots[var].layout for var in op.outputs], "all branches must give one layout"

        def finish(own: Values) -> list[Local]:
            return [own.result(atom, layout, reason) for atom, layout in zip(own.plan.graph.outputs, layouts)]

        branches = tuple(self.inner(plan, operands, finish).graph for plan in values.plan.inner[op])
        arrays = cond_p.bind(index.array, values.member.position, *(x.array for x in operands), branches=branches)
        return [Local(array, var.type.shape, layout) for array, var, layout in zip(arrays, op.outputs, layouts)]

    def loop(self, values: Values, op: Op) -> list[Local]:
        (body, *tests), constants, member = values.plan.inner[op], op.params["constants"], values.member
        count = op.params.get("carries", len(op.outputs))
        atoms, carries = cut(op.inputs, constants, count), cut(body.graph.inputs, constants, count)[1]
        fixed, stacks = [values.read(atom) for atom in atoms[0]], [self.stack(values, atom) for atom in atoms[2]]
        rows = [Local(zeros(x.array.type.with_shape(x.array.shape[1:])), x.shape[1:], x.layout[1:]) for x in stacks]
        state = [values.laid_out(atom, body.slots[var].layout, _CARRIED) for atom, var in zip(atoms[1], carries)]

        def step(state: list[Local]) -> _Inner:
            def finish(own: Values) -> list[Local]:
                new, ys = cut(body.graph.outputs, count)
                carried = [own.peek(y) if x.pending else own.result(y, x.layout, _CARRIED) for x, y in zip(state, new)]
                return carried + [_stacked_result(own, y) for y in ys]

            return self.inner(body, fixed + state + rows, finish)

        lowered, tested = step(state), used_inputs(tests[0].graph)[constants:] if tests else [False] * count
        sums = [() if t else _accumulated(lowered.values, x, y) for t, x, y in zip(tested, carries, body.graph.outputs)]
        if any(sums):  # Such a carry stays a partial sum until the loop has ended.
            partial = [
                x._replace(array=member.only_on_first(x.array, axes), pending=axes) if axes else x
                for x, axes in zip(state, sums)
            ]
            again = step(partial)
            if all((x[1:], x.array.type) == (y[1:], y.array.type) for x, y in zip(partial, again.results) if x.pending):
                state, lowered = partial, again
        params = op.params | {"body": lowered.graph, "constants": constants + 1}
        for test in tests:
            params["test"] = self.inner(test, fixed + state, lambda own: [own.read(own.plan.graph.outputs[0])]).graph
        arrays = op.primitive.bind(member.position, *(x.array for x in fixed + state + stacks), **params)
        ys = [
            y._replace(shape=(op.params["length"], *y.shape), layout=((), *y.layout)) for y in lowered.results[count:]
        ]
        return [x._replace(array=array) for x, array in zip(state + ys, arrays)]

    def stack(self, values: Values, atom: Atom) -> Local:
        """What a scan runs along, whole along that axis. If it was split there, another axis takes the split."""
        if not (x := values.read(atom)).layout[0]:
            return x
        labels, row = [*range(1, len(x.shape))], atom.type.with_shape(x.shape[1:])
        signature = Signature([[None, *labels]], [labels])
        choice = self.chooser.choose(signature, [Side(atom.type, x.layout)], [Side(row, ((),) * row.ndim)])
        return values.laid_out(atom, choice.operands[0], "last resort: scan runs along a split axis")


def _stacked_result(values: Values, atom: Atom) -> Local:
    """One exchange after the loop serves all its steps, unless that exchange would shrink the result."""
    x = values.peek(atom)
    return x if x.pending and used(values.plan.slot(atom).layout).isdisjoint(x.pending) else values.read(atom)


def _accumulated(values: Values, carry: Var, result: Atom) -> Axes:
    """If all that a step does with `carry` is add partial sums to it: the axes along which they are pending."""
    axes: set[Axes] = set()
    rest = [result]
    while len(rest) == 1 and values.is_used_once(last := rest[0]):
        if last is carry:
            return axes.pop() if len(axes) == 1 else ()
        if (op := values.producers.get(last)) is None or op.primitive is not add:  # type: ignore[arg-type]
            break
        terms = [values.were_pending.get(atom) if isinstance(atom, Var) else None for atom in op.inputs]
        axes |= {x.pending for x in terms if x and x.kind == "sum" and x.narrow is None}
        rest = [atom for atom, x in zip(op.inputs, terms) if x is None]
    return ()


def lower(closed: Closed, chooser: Chooser, plan: Plan, inputs: Sequence[Layout]) -> tuple[Graph, list[Layout]]:
    """The graph of one device, whose last input is its position in the mesh, and the layouts of its outputs."""
    graph = plan.graph
    layouts: list[Layout] = []

    def function(*arrays: Array) -> list[Array]:
        given = [Local(array, type.shape, own) for array, type, own in zip(arrays, graph.input_types, inputs)]
        values = _Lowering(closed, chooser).walk(plan, arrays[-1], given)
        results = [values.result(atom, None, "the blocks of a result are evened out") for atom in graph.outputs]
        layouts.extend(x.layout for x in results)
        return [x.array for x in results]

    types = [t.with_shape(block_shape(chooser.mesh, own, t.shape)) for t, own in zip(graph.input_types, inputs)]
    return graph_of(function, [*types, POSITION]), layouts
