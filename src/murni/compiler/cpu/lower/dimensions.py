"""A graph as layout assignment sees it: places where arrays meet, with one label for axes that are walked together."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.graph.tasks import is_a_task
from murni.core.graph import Atom, Graph, Op, Var
from murni.core.lists import cut
from murni.core.types import Shape
from murni.primitives.bounded_scan import SCANS
from murni.primitives.control import cond_p, while_p
from murni.primitives.elementwise import ELEMENTWISE
from murni.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p, gather_p, scatter_p
from murni.primitives.products import dot_p
from murni.primitives.reductions import cumulative_p, reduce_p
from murni.primitives.shapes import broadcast_p, reshape_p, reverse_p, transpose_p
from murni.primitives.slicing import concatenate_p, pad_p, slice_p

Labels = Sequence[Hashable]  # None is an axis that no other is tied to.
Labelled = tuple[Atom, Labels]


class Site(NamedTuple):
    arrays: list[tuple[Var, Labels]]  # The result comes last.
    extents: Mapping[Hashable, int]  # Of the axes that vectors could run along.
    points: int
    runs: int  # In one call.
    instructions: int  # For each vector, and so wasted on one that is not full.
    summed: Labels = ()
    scattered: Labels = ()  # Along these, elements are reached one by one in any layout.
    defines: bool = True  # Whether the result is made here,
    inherits: bool = True  # and takes its layout from an operand.


def _site(arrays: Sequence[Labelled], walked: Labelled, runs: int, instructions: int = 0) -> Site:
    """Work on each element of `walked`."""
    kept = [(atom, labels) for atom, labels in arrays if type(atom) is Var]
    extents = {label: size for label, size in zip(walked[1], walked[0].type.shape) if label is not None}
    return Site(kept, extents, walked[0].type.size, runs, instructions)


def _plain(atom: Atom, skipped: int = 0) -> Labelled:
    return atom, [None] * skipped + [*range(atom.type.ndim - skipped)]


def _copy(source: Labelled, target: Labelled, runs: int, defines: bool = True) -> Site:
    smaller = min(source, target, key=lambda array: array[0].type.ndim)
    return _site([source, target], smaller, runs)._replace(defines=defines, inherits=False)


def _in_row_major(atom: Atom, runs: int) -> Site:
    return _copy(_plain(atom), _plain(Var(atom.type)), runs, defines=False)


def _broadcast(atom: Atom, labels: Labels) -> Labelled:
    own = labels[len(labels) - atom.type.ndim :]
    return atom, [label if size > 1 else None for label, size in zip(own, atom.type.shape)]


def _reshaped(shape: Shape, other: Shape) -> Labels:
    """Axes are named by the elements that follow them, so the last of a run that merges or splits is tied."""
    names = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    others = {math.prod(other[axis + 1 :]) for axis in range(len(other))}
    return [name if size > 1 and name in others else None for name, size in zip(names, shape)]


def _lookup(op: Op, table: Atom, selection: Atom, indices: Sequence[Atom], runs: int) -> Site:
    axes, labels = op.params["axes"], range(selection.type.ndim)
    places, rest = cut([*labels], len(labels) - table.type.ndim + len(axes))
    own = [None if axis in axes else rest.pop(0) for axis in range(table.type.ndim)]
    ends = [(table, own), (selection, labels)]
    arrays = [*(_broadcast(index, places) for index in indices), *(ends if op.primitive is gather_p else ends[::-1])]
    return _site(arrays, (selection, labels), runs, cost_model.FUSED_NEIGHBOURS)._replace(
        scattered=places, inherits=False
    )


def makes_pairs(op: Op) -> bool:
    """Whether a concatenation interleaves two arrays, such as the parts of complex numbers."""
    return [atom.type.shape[op.params["axis"] :] for atom in op.inputs] == [(1,), (1,)]


def _operation(op: Op, runs: int, invariant: Collection[Var]) -> Iterator[Site]:
    primitive, x, result, busy = op.primitive, op.inputs[0], _plain(op.output), cost_model.FUSED_NEIGHBOURS
    if primitive in ELEMENTWISE:  # Arrays of one shape and layout are walked as one long row.
        repeats = any(1 < atom.type.size < op.output.type.size for atom in op.inputs)
        yield _site([*(_broadcast(atom, result[1]) for atom in op.inputs), result], result, runs, busy * repeats)
    elif primitive is broadcast_p:
        yield _site([_broadcast(x, op.params["axes"]), result], result, runs, busy * (x.type.size > 1))
    elif primitive is transpose_p:
        yield _site([_plain(x), (op.output, op.params["order"])], _plain(x), runs)
    elif primitive is reshape_p:
        shapes = x.type.shape, op.output.type.shape
        result = op.output, _reshaped(*shapes[::-1])
        yield _site([(x, _reshaped(*shapes)), result], result, runs)
    elif primitive in (slice_p, dynamic_slice_p, pad_p, reverse_p):
        yield _site([_plain(x), result], result, runs, busy)
    elif primitive is cumulative_p:
        yield _site([_plain(x), result], result, runs, busy)._replace(scattered=[op.params["axis"]], inherits=False)
    elif primitive is concatenate_p:
        for piece in op.inputs:
            yield _site([_plain(piece), result], _plain(piece), runs, busy)._replace(inherits=not makes_pairs(op))
    elif primitive is reduce_p:
        kept = [axis for axis in range(x.type.ndim) if axis not in op.params["axes"]]
        yield _site([_plain(x), (op.output, kept)], _plain(x), runs, busy)._replace(summed=op.params["axes"])
    elif primitive is dot_p:
        arrays = [*zip([*op.inputs, op.output], op.params["labels"])]
        extents = {label: size for atom, labels in arrays for label, size in zip(labels, atom.type.shape)}
        summed = [label for label in extents if label not in arrays[-1][1]]
        # What a loop leaves unchanged is packed before it, in any layout that suits.
        site = _site(
            [array for array in arrays if type(array[0]) is Var and array[0] not in invariant], arrays[-1], runs, 1
        )
        yield site._replace(extents=extents, points=math.prod(extents.values()), summed=summed, inherits=False)
    elif primitive is gather_p:
        yield _lookup(op, x, op.output, op.inputs[1:], runs)
    elif primitive in (scatter_p, dynamic_update_slice_p):
        yield _site([_plain(x), result], result, runs)
        update = _plain(op.inputs[1])
        is_scatter = primitive is scatter_p
        yield (
            _lookup(op, op.output, update[0], op.inputs[2:], runs)
            if is_scatter
            else _site([update, result], update, runs, busy)
        )
    else:
        yield from (_in_row_major(atom, runs) for atom in op.inputs)


def _loop(op: Op, runs: int) -> Iterator[Site]:
    body, constants = op.params["body"], op.params["constants"]
    carries, steps = (
        op.params.get("carries", len(body.outputs)),
        runs * op.params.get("length", cost_model.GUESSED_TRIPS),
    )
    for number, (outer, inner) in enumerate(zip(op.inputs, body.inputs)):
        if number < constants + carries:
            yield _copy(_plain(outer), _plain(inner), runs)._replace(inherits=number < constants)
        else:  # A sequence is converted once, whole.
            yield _copy(_plain(outer, 1), _plain(inner), runs * op.params["length"])._replace(inherits=True)
    if test := op.params.get("test"):
        for own, tested in zip(body.inputs, test.inputs):
            yield _copy(_plain(own), _plain(tested), steps)._replace(inherits=True)
        yield from _inside(test, steps)
    yield from _inside(body, steps, set(body.inputs[:constants]))
    for number, (inner, outer) in enumerate(zip(body.outputs, op.outputs)):
        if number < carries:
            carry = _plain(body.inputs[constants + number])
            yield _copy(_plain(inner), carry, steps, defines=False)
            yield _copy(carry, _plain(outer), runs)
        else:
            yield _copy(_plain(inner), _plain(outer, 1), steps)


def _branches(op: Op, runs: int) -> Iterator[Site]:
    for branch in op.params["branches"]:
        for outer, inner in zip(op.inputs[1:], branch.inputs):
            yield _copy(_plain(outer), _plain(inner), runs)._replace(inherits=True)
        yield from _inside(branch, runs)
        yield from (_copy(_plain(inner), _plain(outer), runs) for inner, outer in zip(branch.outputs, op.outputs))


def _inside(graph: Graph, runs: int, invariant: Collection[Var] = ()) -> Iterator[Site]:
    for op in graph.ops:
        if op.primitive in (*SCANS, while_p):
            if not is_a_task(op.params["body"]):  # The pass that made it has chosen its layouts.
                yield from _loop(op, runs)
        elif op.primitive is cond_p:
            yield from _branches(op, runs)
        elif op.primitive.multiple:
            yield from (_in_row_major(atom, runs) for atom in op.inputs)
        elif op.inputs and any(atom.type.ndim > 1 for atom in (*op.inputs, op.output)):
            yield from _operation(op, runs, invariant)


def sites(graph: Graph) -> Iterator[Site]:
    """In program order, with those inside loops and branches."""
    yield from _inside(graph, 1)
    yield from (_in_row_major(atom, 1) for atom in graph.outputs)
