"""From a graph of whole arrays and its plan to the graph that each device runs, with the communication written out.

Sums over a split axis stay pending through linear operations and loops, and are completed where they are first needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from murni.compiler.closing import Closed, host_effect_p, host_p
from murni.compiler.partition import lookups  # noqa: F401  It adds its handlers.
from murni.compiler.partition.choices import Chooser, Side, extended, used
from murni.compiler.partition.member import Local, Member
from murni.compiler.partition.moving import HANDLERS, Site
from murni.compiler.partition.propagation import Plan
from murni.compiler.partition.resharding import resharded, settled
from murni.compiler.partition.signatures import PICK, Signature
from murni.compiler.rewriting import use_counts
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.graph import Atom, Graph, Op, Var
from murni.core.lists import cut
from murni.core.primitive import Effect
from murni.core.sharding import Layout, block_shape
from murni.core.source import replay
from murni.core.staging import graph_of
from murni.core.types import ArrayType, Shape
from murni.primitives.arithmetic import add, div, mul, neg, sub
from murni.primitives.control import barrier, barrier_p, cond_p, scan_p, while_p
from murni.primitives.effects import callback_p, check_p
from murni.primitives.elementwise import and_, convert_p, eq
from murni.primitives.placement import constrain_p
from murni.primitives.reductions import identity, reduce_p
from murni.primitives.shapes import reshape_p, transpose_p

POSITION = ArrayType((), dtypes.int32)
FOR_ERROR = "only to describe a check that has failed"
_KEPT_SHARE = 16  # A gathered parameter this many times smaller than the largest is never gathered twice.


class Block:
    """Lowers one graph. It works inside the trace that records the device's graph."""

    def __init__(
        self, closed: Closed, chooser: Chooser, plan: Plan, position: Array, arguments: Sequence[Local]
    ) -> None:
        self.closed, self.chooser, self.plan, self.mesh = closed, chooser, plan, chooser.mesh
        self.member, graph = Member(self.mesh, position), plan.graph
        self.values, self.uses = dict(zip(graph.inputs, arguments)), use_counts(graph.ops, graph.outputs)
        self.producers = {var: op for op in graph.ops for var in op.outputs}
        self.were_pending: dict[Var, Local] = {}
        self.parameters = set(graph.inputs)  # And what is only a view or a conversion of one.
        self.copies: dict[Any, tuple[Local, int]] = {}  # Each with the bytes that had been gathered at its last use.
        self.gathered = self.largest = 0
        outer = replay.source
        try:
            for op in graph.ops:
                replay.source = op.source
                self.values.update(zip(op.outputs, getattr(self, f"_{op.primitive.name}", self._operation)(op)))
                if op.primitive in (reshape_p, transpose_p, convert_p) and self._is_parameter(op.inputs[0]):
                    self.parameters.add(op.output)
        finally:
            replay.source = outer

    def _is_parameter(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.parameters

    def _peek(self, atom: Atom) -> Local:
        return self.values[atom] if isinstance(atom, Var) else Local.whole(atom)

    def read(self, atom: Atom) -> Local:
        """The value of `atom`, with nothing pending."""
        if not (x := self._peek(atom)).pending:
            return x
        assert isinstance(atom, Var)
        outer, op = replay.source, self.producers.get(atom)
        replay.source = op.source if op else outer
        reason = (
            "each device holds some of the elements asked for" if x.kind == PICK else f"a {x.kind} over a split axis"
        )
        self.were_pending[atom], self.values[atom] = x, settled(self.member, x, self.plan.slots[atom].layout, reason)
        replay.source = outer
        return self.values[atom]

    def laid_out(self, atom: Atom, layout: Layout, reason: str, blocks: Shape | None = None) -> Local:
        """A parameter is gathered again if others have been since, so that they are never all whole at once."""
        x = self.read(atom)
        blocks = block_shape(self.mesh, layout, x.shape) if blocks is None else blocks
        if (x.layout, x.array.shape) == (layout, blocks):
            return x
        key, size = (id(x.array), layout, blocks), x.array.type.with_shape(blocks).nbytes
        grows = self._is_parameter(atom) and size > x.array.nbytes
        copy, before = self.copies.get(key, (None, 0))
        if copy is None or (grows and self.gathered - before > size and _KEPT_SHARE * size > self.largest):
            copy = resharded(self.member, x, layout, blocks, reason, self.gathered * (copy is not None))
            self.gathered, self.largest = self.gathered + size * grows, max(self.largest, size * grows)
        self.copies[key] = copy, self.gathered
        return copy

    def result(self, atom: Atom, layout: Layout | None, reason: str) -> Local:
        """An output: in `layout`, or else as it is."""
        outer = replay.source
        if isinstance(atom, Var) and atom in self.producers:
            replay.source = self.producers[atom].source
        if layout is None:
            layout = extended(self.read(atom).layout, self.plan.slot(atom).layout)
        found, replay.source = self.laid_out(atom, layout, reason), outer
        return found

    def _passes_pending(self, op: Op) -> Local | None:
        """The operand whose pending combination can wait until after `op`, if there is one."""
        primitive, operands = op.primitive, [self._peek(atom) for atom in op.inputs]
        if not operands or not (x := operands[0]).pending or self.uses[op.inputs[0]] > 1:  # type: ignore[index]
            return None
        if primitive in (reshape_p, transpose_p):
            return x
        if x.kind != "sum" or x.array.dtype in dtypes.HALVES:
            return None
        if primitive in (add, sub):
            y = operands[1]
            same = (y.pending, y.kind, y.shape, y.layout, y.array.shape) == (x.pending, x.kind, x.shape, x.layout, x.array.shape)  # fmt: skip
            return x if same and self.uses[op.inputs[1]] == 1 else None  # type: ignore[index]
        if primitive in (mul, div):  # Only shrinking is safe: a term could overflow where the sum would not.
            y = op.inputs[1]  # type: ignore[assignment]
            scale = abs(float(y)) if isinstance(y, Concrete) and not y.ndim and dtypes.kind(y.dtype) == "f" else 0.0
            return x if (0 < scale <= 1 if primitive is mul else scale >= 1) else None
        return x if primitive is neg or (primitive is reduce_p and op.params["kind"] == "sum") else None

    def _operation(self, op: Op) -> list[Local]:
        signature, passed = self.plan.signatures[op], self._passes_pending(op)
        given = [self._peek(atom) if passed else self.read(atom) for atom in op.inputs]
        pending = passed.pending if passed else ()
        wishes = [self.plan.slots[var].layout for var in op.outputs]
        choice = self.chooser.choose(
            signature,
            [Side(atom.type, x.layout) for atom, x in zip(op.inputs, given)],
            [Side(var.type, ((),) * var.type.ndim if passed else wish) for var, wish in zip(op.outputs, wishes)],
        )
        if passed and any(x.layout != layout for x, layout in zip(given, choice.operands)):
            self.read(op.inputs[0])
            return self._operation(op)
        blocks = self._blocks(op, signature, choice.axes, given)
        operands = given if passed else [
            self._operand(op, position, x, layout, blocks) for position, (x, layout) in enumerate(zip(given, choice.operands))
        ]  # fmt: skip
        for position, labels in enumerate(signature.operands):
            for dim, label in enumerate(labels):
                # A scatter's indices need no mask once its updates have one, nor does a lookup ever reach padding.
                if label in signature.reduced and signature.kind != PICK and position < 2 and label in choice.axes:
                    x = operands[position]
                    operands[position] = self.member.masked(x, dim, identity(signature.kind, x.array.dtype))
        pending, kind = tuple(sorted(pending + choice.pending)), passed.kind if passed else signature.kind
        if op.primitive in (host_p, host_effect_p):
            return self._on_host(op, operands, choice.results)
        if choice.axes and op.primitive in HANDLERS:
            arrays = [HANDLERS[op.primitive](Site(self.member, op, signature, choice, blocks), *operands, **op.params)]
        else:
            arrays = list(op.apply([x.array for x in operands]))
        return [Local(a, var.type.shape, own, pending, kind) for a, var, own in zip(arrays, op.outputs, choice.results)]

    def _blocks(self, op: Op, signature: Signature, axes: dict[Any, Any], given: Sequence[Local]) -> dict[Any, int]:
        """The block for each label: that of the largest operand that is already split so, or else the shortest."""
        blocks = {}
        for labels, atom in zip([*signature.operands, *signature.results][::-1], [*op.inputs, *op.outputs][::-1]):
            blocks |= {a: -(-n // self.member.parts(axes[a])) for a, n in zip(labels, atom.type.shape) if a in axes}
        for position in sorted(range(len(given)), key=lambda position: op.inputs[position].type.size):
            x = given[position]
            for label, own, block in zip(signature.operands[position], x.layout, x.array.shape):
                if own and axes.get(label) == own:
                    blocks[label] = block
        return blocks

    def _operand(self, op: Op, position: int, x: Local, layout: Layout, blocks: dict[Any, int]) -> Local:
        signature = self.plan.signatures[op]
        labels, shortest = signature.operands[position], block_shape(self.mesh, layout, x.shape)
        wanted, shape = list(layout), list(shortest)
        for dim, label in enumerate(labels):
            merged = op.primitive is reshape_p
            if label in signature.resized or merged:
                if x.layout[dim] == layout[dim] and (not merged or sum(bool(a) for a, b in zip(layout, labels) if b == label) < 2):  # fmt: skip
                    shape[dim] = x.array.shape[dim]
                elif not x.layout[dim] and not merged and not (op.primitive.name == "dynamic_update_slice" and not position):  # fmt: skip
                    wanted[dim], shape[dim] = (), x.shape[dim]  # It needs no halo while it is whole.
            elif layout[dim]:
                shape[dim] = blocks[label]
        name = self.closed.sites[op.params["site"]].primitive.name if "site" in op.params else op.primitive.name
        if name == check_p.name:
            reason = FOR_ERROR
        elif any(own and label is None and not used(layout) & set(own) for own, label in zip(x.layout, labels)):
            reason = f"last resort: {name} needs the whole of a split axis"
        else:
            reason = f"an operand of {name} is split otherwise than {name} needs"
        return self.laid_out(op.inputs[position], tuple(wanted), reason, tuple(shape))

    def _on_host(self, op: Op, operands: Sequence[Local], layouts: Sequence[Layout]) -> list[Local]:
        """Prints and callbacks run once, on the first device. A failed check raises on all."""
        site, arrays, everyone = self.closed.sites[op.params["site"]], [x.array for x in operands], ()
        if site.primitive is callback_p or site.primitive.effects & Effect.IO:
            arrays[0] = and_(arrays[0], eq(self.member.position, 0))
            everyone = tuple(axis for axis, size in enumerate(self.mesh) if size > 1)  # type: ignore[assignment]
        types = site.primitive.infer(*(array.type for array in arrays), **site.params)
        types = tuple(type.strong for type in (types if site.primitive.multiple else [types]))
        self.closed.sites.append(site._replace(operand_types=[array.type for array in arrays], result_types=types))
        results = op.primitive.bind(*arrays, site=len(self.closed.sites) - 1, types=types)
        return [Local(y, var.type.shape, own, everyone, PICK) for y, var, own in zip(results, op.outputs, layouts)]

    def _constrain(self, op: Op) -> list[Local]:
        assert op.primitive is constrain_p
        slot, x = self.plan.slots[op.output], self.read(op.inputs[0])
        fixed = tuple(axes or () for axes in slot.fixed or ())
        kept = tuple(own if axes is None else axes for own, axes in zip(x.layout, slot.fixed or ()))
        return [self.laid_out(op.inputs[0], extended(fixed, kept), "a sharding constraint asks for it")]

    def _barrier(self, op: Op) -> list[Local]:
        assert op.primitive is barrier_p
        operands = [self.read(atom) for atom in op.inputs]
        self.parameters.update(var for var, atom in zip(op.outputs, op.inputs) if self._is_parameter(atom))
        return [x._replace(array=y) for x, y in zip(operands, barrier(*(x.array for x in operands)))]

    def _inner(self, plan: Plan, arguments: Sequence[Local], finish: Callable[["Block"], Sequence[Local]]) -> Any:
        """The graph of a loop's or a branch's block, which takes the position first; its results; and its Block."""
        found: list[Any] = []

        def function(position: Array, *arrays: Array) -> list[Array]:
            given = [x._replace(array=array) for x, array in zip(arguments, arrays)]
            found.extend((finish(block := Block(self.closed, self.chooser, plan, position, given)), block))
            return [x.array for x in found[0]]

        return graph_of(function, [POSITION, *(x.array.type for x in arguments)]), *found

    def _cond(self, op: Op) -> list[Local]:
        index, *operands = map(self.read, op.inputs)
        layouts, reason = [self.plan.slots[var].layout for var in op.outputs], "all branches must give one layout"

        def finish(block: Block) -> list[Local]:
            return [block.result(atom, layout, reason) for atom, layout in zip(block.plan.graph.outputs, layouts)]

        branches = tuple(self._inner(plan, operands, finish)[0] for plan in self.plan.inner[op])
        arrays = cond_p.bind(index.array, self.member.position, *(x.array for x in operands), branches=branches)
        return [Local(array, var.type.shape, layout) for array, var, layout in zip(arrays, op.outputs, layouts)]

    def _loop(self, op: Op) -> list[Local]:
        (body, *test), params = self.plan.inner[op], op.params
        count, reason = params.get("carries", len(op.outputs)), "a loop's carry keeps one layout"
        atoms, carries = (
            cut(op.inputs, params["constants"], count),
            cut(body.graph.inputs, params["constants"], count)[1],
        )
        fixed = [self.read(atom) for atom in atoms[0]]
        state = [self.laid_out(atom, body.slots[var].layout, reason) for atom, var in zip(atoms[1], carries)]
        stacks = [self._stack(atom) for atom in atoms[2]]
        rows = [
            Local(_Described(x.array.type.with_shape(x.array.shape[1:])), x.shape[1:], x.layout[1:]) for x in stacks
        ]

        def finish(block: Block) -> list[Local]:
            new, ys = cut(body.graph.outputs, count)
            carried = [block._peek(y) if x.pending else block.result(y, x.layout, reason) for x, y in zip(state, new)]
            return carried + [block._stacked(y) for y in ys]

        graph, results, block = self._inner(body, fixed + state + rows, finish)
        unread = [not test or not use_counts(test[0].graph.ops, test[0].graph.outputs)[test[0].graph.inputs[len(fixed) + n]] for n in range(count)]  # fmt: skip
        sums = [block._accumulates(*pair) if flag else () for *pair, flag in zip(carries, body.graph.outputs, unread)]
        if any(sums):  # Such a carry stays a partial sum until the loop has ended.
            plain = state
            state = [x._replace(array=self.member.only_on_first(x.array, a), pending=a) if a else x for x, a in zip(state, sums)]  # fmt: skip
            second = self._inner(body, fixed + state + rows, finish)
            if all((x.pending, x.layout, x.array.type) == (y.pending, y.layout, y.array.type) for x, y in zip(state, second[1])):  # fmt: skip
                graph, results, _ = second
            else:
                state = plain
        params = params | {"body": graph, "constants": params["constants"] + 1}
        if test:
            params["test"] = self._inner(test[0], fixed + state, lambda b: [b.read(b.plan.graph.outputs[0])])[0]
        arrays = op.primitive.bind(self.member.position, *(x.array for x in fixed + state + stacks), **params)
        stacked = [y._replace(shape=(params["length"], *y.shape), layout=((), *y.layout)) for y in results[count:]]
        return [x._replace(array=array) for x, array in zip(state + stacked, arrays)]

    _scan = _while = _loop
    assert (scan_p.name, while_p.name) == ("scan", "while")

    def _stack(self, atom: Atom) -> Local:
        """What a scan runs along, whole along that axis. If it was split there, another axis takes the split."""
        x = self.read(atom)
        if not x.layout[0]:
            return x
        ndim = len(x.shape)
        labels, row = [None, *range(1, ndim)], atom.type.with_shape(x.shape[1:])
        signature = Signature([labels], [labels[1:]])
        choice = self.chooser.choose(signature, [Side(atom.type, x.layout)], [Side(row, ((),) * (ndim - 1))])
        return self.laid_out(atom, choice.operands[0], "last resort: scan runs along a split axis")

    def _stacked(self, atom: Atom) -> Local:
        """A step's result. One exchange after the loop serves all steps, unless the result is to be split by it."""
        x = self._peek(atom)
        return x if x.pending and used(self.plan.slot(atom).layout).isdisjoint(x.pending) else self.read(atom)

    def _accumulates(self, carry: Var, result: Atom) -> tuple[int, ...]:
        """If all that a step does with `carry` is add partial sums to it: the axes along which they are pending."""
        axes, chain = set(), [result]
        while chain and isinstance(last := chain.pop(), Var) and self.uses[last] == 1:
            if last is carry:
                return axes.pop() if len(axes) == 1 else ()
            if (op := self.producers.get(last)) is None or op.primitive is not add:
                break
            terms = [self.were_pending.get(atom) if isinstance(atom, Var) else None for atom in op.inputs]
            axes |= {x.pending for x in terms if x and x.kind == "sum"}
            chain = [atom for atom, x in zip(op.inputs, terms) if x is None]
        return ()


class _Described(Array):
    """Stands for an array of which only the type is needed."""

    def __init__(self, type: ArrayType) -> None:
        self.type = type


def lower(closed: Closed, chooser: Chooser, plan: Plan, inputs: Sequence[Layout]) -> tuple[Graph, list[Layout]]:
    """The graph of one device, whose last input is its position in the mesh, and the layouts of its outputs."""
    graph, layouts = plan.graph, []

    def function(*arrays: Array) -> list[Array]:
        given = [Local(array, type.shape, own) for array, type, own in zip(arrays, graph.input_types, inputs)]
        block = Block(closed, chooser, plan, arrays[-1], given)
        results = [block.result(atom, None, "the blocks of a result are evened out") for atom in graph.outputs]
        layouts.extend(x.layout for x in results)
        return [x.array for x in results]

    types = [t.with_shape(block_shape(chooser.mesh, own, t.shape)) for t, own in zip(graph.input_types, inputs)]
    return graph_of(function, [*types, POSITION]), layouts
