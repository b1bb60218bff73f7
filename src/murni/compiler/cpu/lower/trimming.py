"""Trimming: how much of each padded array matters, so that its loops can stop there.

A forward sweep finds the masks, and where an array is known to be blank. A sum of blanks can stop where they begin. A
backward sweep then finds what is read, and a mask of which only the true part is read goes.

    y = exp(x); z = select(iota < n, y, 0); s = sum(z)
    ->  y = exp(x), for i < n;  s = sum(y), over i < n
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.lower.fusion import summed_terms
from murni.compiler.cpu.lower.limits import Limit, Limits, by_labels, to_operand, to_result, union
from murni.core import dtypes
from murni.core.array import Concrete
from murni.core.graph import Atom, Graph, Op, Var, all_ops, map_subgraphs, pruned, subgraphs, variables
from murni.core.lists import cut
from murni.primitives.arithmetic import add, fma, mul, neg, sub
from murni.primitives.bounded_scan import SCANS
from murni.primitives.control import cond_p, while_p
from murni.primitives.elementwise import ELEMENTWISE, convert_p, lt, select_p
from murni.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, scatter_p
from murni.primitives.products import dot_p
from murni.primitives.reductions import cumulative_p, identity, reduce_p
from murni.primitives.shapes import broadcast_p, iota_p, reshape_p, reverse_p, transpose_p
from murni.primitives.sizes import extent_p, prefix_p
from murni.primitives.slicing import concatenate_p, pad_p, slice_p, window_p

_MOVES = (broadcast_p, reshape_p, transpose_p, reverse_p, slice_p, window_p, dynamic_slice_p)
_EXACT = (0, 1, math.inf, -math.inf)  # In every floating type.
_ATTEMPTS = 4  # At settling what a loop reads of its carries, which a shift would make grow for ever.


class Trimmed(NamedTuple):
    graph: Graph
    needed: dict[Var, Limits]  # Beyond these, a value may be anything.
    terms: dict[Var, Limits]  # For the result of a sum: its terms must stop at these, by axis of its first operand.
    updates: dict[Var, Limits]  # For the result of a scatter: its updates do not matter beyond these.


class _Blank(NamedTuple):
    """Beyond each limit, every element is `fill`."""

    fill: Any
    limits: Limits


def trim(graph: Graph) -> Trimmed:
    if not any(op.primitive in (extent_p, prefix_p) for op in all_ops(graph)):
        return Trimmed(graph, {}, {}, {})
    trimmer = _Trimmer()
    trimmer.forward(graph := _copied(graph))
    trimmer.backward(graph, [{}] * len(graph.outputs))
    return Trimmed(trimmer.rewritten(graph), trimmer.needed, trimmer.terms, trimmer.updates)


def _copied(graph: Graph) -> Graph:
    """With variables of its own, also where two operations hold one graph, and each length as early as it can be."""
    fresh = {var: Var(var.type) for var in (*graph.inputs, *(own for op in graph.ops for own in op.outputs))}
    ready, after = dict[Var, int](), defaultdict[int, list[Op]](list)

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [fresh[atom] if type(atom) is Var else atom for atom in atoms]

    for position, op in enumerate(graph.ops):
        if (op.primitive in ELEMENTWISE or op.primitive is extent_p) and not op.output.type.ndim:
            is_index = all(atom.type.dtype.kind == "i" for atom in (*op.inputs, op.output))
            position = max((ready.get(var, -1) for var in variables(op.inputs)), default=-1) if is_index else position
        ready.update(dict.fromkeys(op.outputs, position))
        params = map_subgraphs(op.params, _copied) if op.primitive.multiple else op.params
        after[position].append(Op(op.primitive, renamed(op.inputs), params, renamed(op.outputs), op.source))
    return Graph(renamed(graph.inputs), [op for n in sorted(after) for op in after[n]], renamed(graph.outputs))


def _passed(op: Op) -> Sequence[Atom]:
    """The operands that the first inputs of the graphs of `op` always equal."""
    return op.inputs[1:] if op.primitive is cond_p else op.inputs[: op.params.get("constants", 0)]


class _Trimmer:
    def __init__(self) -> None:
        self.same: dict[Var, Var] = {}  # The outermost variable that is known to equal each.
        self.lengths: set[Var] = set()
        self.counters: set[Var] = set()  # Results of `iota`.
        self.masks: dict[Var, Limits] = {}  # Each is true exactly within its one limit.
        self.prefixes: dict[Var, Limits] = {}
        self.blanks: dict[Var, _Blank] = {}
        self.times: dict[Var, int] = {}  # The order in which variables are defined.
        self.needed: dict[Var, Limits] = {}
        self.terms: dict[Var, Limits] = {}
        self.updates: dict[Var, Limits] = {}

    def origin(self, atom: Atom) -> Any:
        return self.same.get(atom, atom) if type(atom) is Var else None

    def fill(self, atom: Atom) -> Any:
        return atom.buffer.item() if isinstance(atom, Concrete) and atom.size == 1 and not atom.dtype.names else None

    def forward(self, graph: Graph) -> None:
        self.times |= {var: len(self.times) for var in graph.inputs}
        for op in graph.ops:
            for inner in subgraphs(op.params) if op.primitive.multiple else ():
                self.same |= {var: own for var, x in zip(inner.inputs, _passed(op)) if (own := self.origin(x))}
                self.forward(inner)
            self.times |= {var: len(self.times) for var in op.outputs}
            if not op.primitive.multiple:
                self.learn(op, [*map(self.origin, op.inputs)])

    def learn(self, op: Op, operands: list[Any]) -> None:
        primitive, result = op.primitive, op.output
        if primitive is iota_p:
            self.counters.add(result)
        elif primitive is extent_p and operands[0]:
            self.same[result] = operands[0]
            self.lengths.add(operands[0])
        elif primitive is prefix_p:
            self.prefixes[result] = {axis: Limit(own) for axis, own in zip(op.params["axes"], operands[1:]) if own}
        elif primitive is lt and operands[0] in self.counters and operands[1] in self.lengths:
            self.masks[result] = {0: Limit(operands[1])}
        elif primitive in (broadcast_p, reshape_p, transpose_p) and (mask := self.masks.get(operands[0])):
            if [*(moved := to_result(op, 0, mask)).values()] == [*mask.values()]:
                self.masks[result] = moved
        elif (blank := self.blank(op, [self.blanks.get(own) for own in operands])) and blank.limits:
            self.blanks[result] = blank

    def blank(self, op: Op, known: list[_Blank | None]) -> _Blank | None:
        primitive = op.primitive
        zeros = [to_result(op, n, own.limits) if own and own.fill == 0 else {} for n, own in enumerate(known)]
        if primitive is select_p and (fill := self.fill(op.inputs[2])) is not None:
            earlier = to_result(op, 1, known[1].limits) if known[1] and known[1].fill == fill else {}
            return _Blank(fill, {**earlier, **self.mask_of(op)})
        if not any(known):
            return None
        if known[0] and (primitive in _MOVES or primitive is convert_p):
            is_kept = primitive is not convert_p or (
                {dtypes.kind(x.type.dtype) for x in (op.output, *op.inputs)} == {"f"} and known[0].fill in _EXACT
            )
            return _Blank(known[0].fill, to_result(op, 0, known[0].limits) if is_kept else {})
        if primitive is pad_p and self.fill(op.inputs[1]) == 0:
            return _Blank(0, zeros[0])
        if primitive in (mul, dot_p, fma) and any(isinstance(atom, Concrete) for atom in op.inputs[:2]):
            product = {**zeros[0], **zeros[1]}
            return _Blank(0, union(product, zeros[2]) if primitive is fma else product)
        if primitive in (add, sub, neg, concatenate_p):
            limits = zeros[0]
            for own in zeros[1:]:
                limits = union(limits, own)
            return _Blank(0, limits)
        return None

    def mask_of(self, op: Op) -> Limits:
        """Beyond which a `select` takes its last operand."""
        return to_result(op, 0, self.masks.get(self.origin(op.inputs[0]), {}))

    def summed(self, op: Op) -> Limits:
        """Where the terms of a sum become blank, by axis of its first operand."""
        if summed_terms(op) <= cost_model.UNROLLED_TERMS:
            return {}
        known = [self.blanks.get(self.origin(atom)) for atom in op.inputs]
        if op.primitive is reduce_p:
            is_neutral = known[0] and known[0].fill == identity(op.params["kind"], op.output.type.dtype)
            return (
                {a: own for a, own in known[0].limits.items() if a in op.params["axes"]}
                if known[0] and is_neutral
                else {}
            )
        left, right, result = op.params["labels"]
        found: dict[int, Limit] = {}
        for labels, own in zip((left, right), known):
            found |= by_labels(own.limits, labels, left) if own and own.fill == 0 else {}
        return {axis: limit for axis, limit in found.items() if left[axis] not in result}

    def backward(self, graph: Graph, results: Sequence[Limits | None]) -> list[Limits | None]:
        """What is read of each input, given what is of each result. None is nothing."""
        read, inputs = dict[Var, Limits](), set(graph.inputs)

        def note(atoms: Sequence[Atom], needs: Sequence[Limits | None]) -> None:
            for atom, limits in zip(atoms, needs, strict=True):
                if type(atom) is Var and limits is not None:
                    known = limits if atom in inputs else self.known(atom, limits)
                    read[atom] = union(read[atom], known) if atom in read else known

        note(graph.outputs, results)
        for op in reversed(graph.ops):
            own = [read.get(var) for var in op.outputs]
            note(op.inputs, self.held(op, own) if any(subgraphs(op.params)) else self.operands(op, own))
        self.needed |= {var: read.get(var, {}) for op in graph.ops for var in op.outputs}
        self.needed |= {var: self.known(var, read.get(var, {})) for var in graph.inputs}
        return [read.get(var) for var in graph.inputs]

    def known(self, var: Var, limits: Limits) -> Limits:
        """Those whose lengths are computed before `var` is."""
        return {axis: own for axis, own in limits.items() if self.times[own.length] < self.times[var]}

    def operands(self, op: Op, results: list[Limits | None]) -> list[Limits | None]:
        if op.primitive.name == "barrier":
            return results
        if op.primitive.multiple:
            return [{}] * len(op.inputs)
        if (limits := results[0]) is None:
            return [None] * len(op.inputs)
        primitive, params = op.primitive, op.params
        found = [dict(to_operand(op, position, limits)) for position in range(len(op.inputs))]
        if primitive is prefix_p:
            found[0] |= self.prefixes[op.output]
        elif primitive is select_p:
            found[1] |= to_operand(op, 1, self.mask_of(op))
        elif primitive in (reduce_p, dot_p):
            terms = self.terms[op.output] = self.summed(op)
            found[0] |= terms
            if primitive is dot_p:
                found[1] |= by_labels(terms, *params["labels"][:2])
        elif primitive in (scatter_p, dynamic_update_slice_p):
            found[0] = dict(limits)
            if primitive is scatter_p:
                self.updates[op.output] = self.prefixes.get(self.origin(op.inputs[1]), {})
        else:
            for position, own in enumerate(found[: len(found) if primitive is concatenate_p else 1]):
                own |= {a: moved for a, limit in limits.items() if (moved := _along(op, position, a, limit))}
        return [*found]

    def held(self, op: Op, results: list[Limits | None]) -> list[Limits | None]:
        if op.primitive is cond_p:
            return [{}, *_joined([self.backward(branch, results) for branch in op.params["branches"]])]
        body = op.params["body"]
        if op.primitive not in (*SCANS, while_p):
            self.backward(body, [{}] * len(results))
            return [{}] * len(op.inputs)
        constants, carries = op.params["constants"], op.params.get("carries", len(results))
        start = self.times[body.inputs[0]] if op.primitive in SCANS else self.times[op.params["test"].inputs[0]]

        def outside(limits: Limits | None) -> Limits | None:
            return limits and {axis: own for axis, own in limits.items() if self.times[own.length] < start}

        state, stacks = cut([*map(outside, results)], carries)
        rows = [own and {axis - 1: limit for axis, limit in own.items() if axis} for own in stacks]
        for attempt in range(_ATTEMPTS + 1):
            state = [{}] * carries if attempt == _ATTEMPTS else state
            found = [self.backward(body, state + rows)]
            found += [self.backward(op.params["test"], [{}])] if op.primitive is while_p else []
            fixed, carried, slices = cut([*map(outside, _joined(found))], constants, carries)
            before, state = state, _joined([state, carried])
            if state == before:
                break
        return [*fixed, *state, *(own and {axis + 1: limit for axis, limit in own.items()} for own in slices)]

    def rewritten(self, graph: Graph) -> Graph:
        """Without the markers, and without the masks that hide nothing which is read."""
        ops, replaced = [], dict[Var, Atom]()

        def current(atoms: Sequence[Atom]) -> list[Atom]:
            return [replaced.get(atom, atom) if type(atom) is Var else atom for atom in atoms]

        for op in graph.ops:
            primitive, inputs, params = op.primitive, current(op.inputs), op.params
            if primitive is select_p and (mask := self.mask_of(op)):
                read = self.needed[op.output]
                if all(axis in read and limit.covers(read[axis]) for axis, limit in mask.items()):
                    shape, inputs = op.output.type.shape, inputs[1:2]
                    primitive = prefix_p if inputs[0].type.shape == shape else broadcast_p
                    params = {"shape": shape, "axes": tuple(range(len(shape) - inputs[0].type.ndim, len(shape)))}
            if primitive in (prefix_p, extent_p):
                replaced[op.output] = inputs[0]
            else:
                params = map_subgraphs(params, self.rewritten) if primitive.multiple else params
                ops.append(Op(primitive, inputs, params, op.outputs, op.source))
        outputs = current(graph.outputs)
        lengths = [var for op in ops for var in op.outputs if var in self.lengths]
        return Graph(graph.inputs, pruned(Graph([], ops, outputs + lengths)).ops, outputs)


def _joined(alternatives: Sequence[Sequence[Limits | None]]) -> list[Limits | None]:
    def both(first: Limits | None, second: Limits | None) -> Limits | None:
        return first if second is None else second if first is None else union(first, second)

    return [functools.reduce(both, own) for own in zip(*alternatives)]


def _along(op: Op, position: int, axis: int, limit: Limit) -> Limit | None:
    """The limit on an operand along an axis on which the operation moves elements."""
    primitive, params = op.primitive, op.params
    if primitive is slice_p:
        return limit.plus(-1).times(params["strides"][axis]).plus(params["starts"][axis] + 1)
    if primitive is pad_p:
        return limit.plus(-params["padding"][axis][0]).over(params["padding"][axis][2] + 1)
    if axis != params.get("axis"):
        return None
    if primitive is window_p:
        return limit.plus(-1).times(params["stride"]).plus((params["size"] - 1) * params["dilation"] + 1)
    if primitive is concatenate_p:
        return limit.plus(-sum(atom.type.shape[axis] for atom in op.inputs[:position]))
    return limit if primitive is cumulative_p and not params["reverse"] else None
