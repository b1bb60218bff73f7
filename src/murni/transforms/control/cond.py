"""`cond` and `switch`: running one of several functions."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes, settings
from murni.core.array import Array, as_array, is_array_like
from murni.core.graph import Graph, Var
from murni.core.lists import Flags, cut, drop, either, keep, merge, present, spread
from murni.core.skeleton import FlatFunction, split
from murni.core.source import at, user_source
from murni.core.staging import graph_of, stage
from murni.core.tracing import concrete_value
from murni.core.types import ArrayType
from murni.primitives.arithmetic import clamp
from murni.primitives.base import Batched
from murni.primitives.control import cond_p
from murni.primitives.elementwise import convert, eq, select, stop_gradient, where, widen
from murni.primitives.indexing import as_position
from murni.primitives.shapes import zeros
from murni.transforms.arguments import user_facing
from murni.transforms.autodiff import backward
from murni.transforms.autodiff.backward import Form
from murni.transforms.autodiff.forward import Tangents, jvp_graph
from murni.transforms.autodiff.partial import PartialTrace, split_graph
from murni.transforms.batching.interpreter import batched_graph, run_batched, with_flags
from murni.transforms.batching.predication import predicated, run_predicated
from murni.transforms.control.carries import share_captures
from murni.transforms.diagnostics import key_reuse

Branches = tuple[Graph, ...]
_ABSENT: Any = object()


@user_facing
def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true, else `false_fun(*operands)`. Only one of them runs."""
    if not is_array_like(pred) or as_array(pred).ndim:
        raise TypeError(
            f"cond needs one boolean to choose by, not {pred!r:.80}. "
            f"To choose element by element, use murni.numpy.where.{at(user_source())}"
        )
    index = convert(convert(as_array(pred), dtypes.bool_), dtypes.int32)
    return _choose("cond", index, [false_fun, true_fun], operands if operand is _ABSENT else (operand,))


@user_facing
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _ABSENT) -> Any:
    """`branches[index](*operands)`, with `index` clamped into range."""
    index = as_position(index)
    if index.ndim or not branches:
        raise TypeError(f"switch needs a scalar index and at least one branch, but the index is {index.type}.")
    index = convert(clamp(index, 0, len(branches) - 1), dtypes.int32)
    return _choose("switch", index, branches, operands if operand is _ABSENT else (operand,))


def _choose(name: str, index: Array, functions: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    if not all(map(callable, functions)):
        raise TypeError(f"{name}: each branch must be a function. Wrap a value as `lambda: value`.{at(user_source())}")
    if settings.current().disable_jit and (chosen := concrete_value(index)) is not None:
        return functions[int(chosen)](*operands)
    arrays, arguments = split(tuple(operands))
    flats = [FlatFunction(function, arguments) for function in functions]
    types = [array.type for array in arrays]
    staged = [stage(flat, types, name, lambda: arguments.paths("operands")) for flat in flats]
    key_reuse.note_branches([(graph, [*own, *arrays]) for graph, own in staged])
    branches, captured = share_captures(staged)
    if all(flat.out == flats[0].out for flat in flats):
        joined = [_joined(alternatives) for alternatives in zip(*(branch.output_types for branch in branches))]
        if None not in joined:
            converted = tuple(_with_result_types(branch, joined) for branch in branches)
            return flats[0].out.fill(cond_p.bind(index, *captured, *arrays, branches=converted))
    found = " and ".join(str(flat.out.fill(branch.output_types)) for flat, branch in zip(flats, branches))
    raise TypeError(
        f"{name}: every branch must return the same structure, shapes, dtypes and static values, but they return "
        f"{found}. Make them agree, with .astype or zeros where needed.{at(user_source())}"
    )


def _joined(types: Sequence[ArrayType]) -> ArrayType | None:
    """The one type that all branches can return: only a weak dtype may give way."""
    dtype, weak = dtypes.promote(*((type.dtype, type.weak) for type in types))
    fits = all(type.shape == types[0].shape and (type.weak or type.dtype == dtype) for type in types)
    return ArrayType(types[0].shape, dtype, weak) if fits else None


def _with_result_types(branch: Graph, types: Sequence[Any]) -> Graph:
    if all(found.dtype == type.dtype for found, type in zip(branch.output_types, types)):
        return branch
    return graph_of(lambda *xs: [widen(y, t.dtype, t.weak) for y, t in zip(branch(*xs), types)], branch.input_types)


def _agreeing(branches: Branches, transform: Callable[[Graph, Any], Any]) -> tuple[Branches, list[bool]]:
    """Transform every branch so that an output is flagged in all of them if it is in any."""
    flags = either(*(transform(branch, None)[1] for branch in branches))
    return tuple(transform(branch, flags)[0] for branch in branches), flags


def _jvp(primals: Sequence[Array], tangents: Tangents, branches: Branches) -> tuple[Any, Any]:
    moving = present(tangents[1:])
    graphs, flags = _agreeing(branches, lambda branch, forced: jvp_graph(branch, moving, forced))
    results, moved = cut(cond_p.bind(*primals, *keep(tangents[1:], moving), branches=graphs), len(flags))
    return results, spread(flags, moved)


def _partial(trace: PartialTrace, operands: Sequence[Array], unknown: Flags, branches: Branches) -> list[Array]:
    """Every branch returns the residuals of all, with zeros for the others'. Operands need no returning."""
    (index, *operands), unknown = operands, unknown[1:]
    flags = either(*(split_graph(branch, unknown).flags for branch in branches))
    splits, count = [split_graph(branch, unknown, flags) for branch in branches], flags.count(False)
    computed = [[var for var in s.known.outputs[count:] if var not in s.known.inputs] for s in splits]
    known, every = drop(operands, unknown), [var for own in computed for var in own]

    def first_part(position: int) -> Graph:
        own = splits[position].known
        graph = Graph(own.inputs, own.ops, own.outputs[:count] + computed[position])

        def padded(*values: Array) -> list[Array]:
            results, residuals = cut(graph(*values), count)
            runs = [residuals if i == position else [zeros(v.type) for v in run] for i, run in enumerate(computed)]
            return results + [value for run in runs for value in run]

        return graph_of(padded, own.input_types)

    def second_part(position: int) -> Graph:
        own, rest, start = splits[position].known, splits[position].unknown, sum(map(len, computed[:position]))
        places = dict(zip(own.inputs, range(len(known))))
        places |= {var: len(known) + start + i for i, var in enumerate(computed[position])}  # type: ignore[misc]
        inputs, residuals = [Var(value.type) for value in (*known, *every)], own.outputs[count:]
        for residual, var in zip(residuals, rest.inputs):
            inputs[places[residual]] = var  # type: ignore[index]
        return Graph(inputs + rest.inputs[len(residuals) :], rest.ops, rest.outputs)

    results, residuals = cut(cond_p.bind(index, *known, branches=tuple(map(first_part, range(len(splits))))), count)
    params = {"branches": tuple(map(second_part, range(len(splits))))}
    return merge(flags, trace.record(cond_p, [index, *known, *residuals, *keep(operands, unknown)], params), results)


def _transpose(
    cotangents: backward.Cotangents, index: Array, *operands: Any, branches: Branches
) -> backward.Cotangents:
    linear, forms = backward.linear_flags(operands), backward.forms_of(cotangents)
    natural = zip(*(backward.transposed_graph(branch, linear, forms)[1] for branch in branches))
    joined = tuple(own[0] if len(set(own)) == 1 else Form.MASKED for own in natural)
    graphs = tuple(backward.transposed_graph(branch, linear, forms, joined)[0] for branch in branches)
    packed = backward.pack(cotangents, branches[0].output_types, forms)
    results = cond_p.bind(index, *drop(operands, linear), *packed, branches=graphs)
    return [None, *spread(linear, backward.unpack(results, joined))]


def _passed_on(branches: Branches) -> list[int | None]:
    """For each result, the operand that every branch hands back as it is. That one needs no choosing."""
    sources = []
    for branch in branches:
        places = {id(var): position for position, var in enumerate(branch.inputs)}
        sources.append([places.get(id(atom)) for atom in branch.outputs])
    return [own[0] if len(set(own)) == 1 else None for own in zip(*sources)]


def _batch(operands: Sequence[Array], batched: Batched, branches: Branches) -> tuple[Any, Flags]:
    if not batched[0]:
        inner = with_flags(batched, batched[1:])
        graphs, flags = _agreeing(branches, lambda branch, forced: batched_graph(branch, inner, forced))
        return cond_p.bind(*operands, branches=graphs), flags

    def every_branch(index: Array, *values: Array) -> list[Array]:
        results: list[Array] = []
        for number, branch in enumerate(branches):
            taken = eq(index, number)
            # A mask stops at some primitives, so this keeps what an untaken branch makes of them out of the gradient.
            guarded = [
                select(taken, x, stop_gradient(x)) if flag and dtypes.is_inexact(x.dtype) else x
                for x, flag in zip(values, batched[1:])
            ]
            found = run_predicated(branch, taken, *guarded)
            results = [where(taken, new, old) for new, old in zip(found, results)] if number else found
        return [result if source is None else values[source] for result, source in zip(results, _passed_on(branches))]

    return run_batched(every_branch, operands, batched)


def _predicate(active: Array, index: Array, *operands: Array, branches: Branches) -> list[Array]:
    return cond_p.bind(index, active, *operands, branches=tuple(map(predicated, branches)))


cond_p.define(jvp=_jvp, partial=_partial, masked_transpose=_transpose, batch=_batch, predicate=_predicate)
