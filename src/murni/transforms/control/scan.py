"""`scan`: a loop of a fixed number of steps over stacked inputs, with stacked results."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes, settings
from murni.core.array import Array
from murni.core.graph import Graph, Op, Var, between, pruned, variables
from murni.core.lists import Flags, cut, drop, keep, merge, present, spread
from murni.core.primitive import Linear
from murni.core.sizes import as_size, surely
from murni.core.skeleton import split
from murni.core.source import at, user_source
from murni.core.staging import graph_of
from murni.primitives import arithmetic
from murni.primitives.base import Batched
from murni.primitives.control import bind_scan, scan_p, stacked
from murni.primitives.elementwise import ELEMENTWISE
from murni.primitives.shapes import broadcast_p, instantiate, move_axis, reshape, reshape_p, transpose_p, zeros
from murni.primitives.slicing import concatenate, slice_axis, slice_p
from murni.transforms.arguments import user_facing
from murni.transforms.autodiff import backward
from murni.transforms.autodiff.forward import Tangents, jvp_graph
from murni.transforms.autodiff.partial import PartialTrace, settle_carries
from murni.transforms.batching.interpreter import batched_graph, raised, with_flags
from murni.transforms.batching.predication import predicated
from murni.transforms.control import marks
from murni.transforms.control import progress as bars
from murni.transforms.control.carries import regrouped, settle, trace_body
from murni.transforms.control.reversal import BackwardState
from murni.transforms.diagnostics import key_reuse


@user_facing
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    progress: bool | str = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Gives the last carry and the stacked ys.

    `unroll` is a hint about speed that changes no result; a compiled step has no dispatch for it to save.
    `progress` is True or a label, to show a bar on standard error while the loop runs.
    """
    sequences, skeleton = split(xs)
    steps, bar = _length(sequences, length, skeleton.paths), bars.bar_for("scan", progress)

    def step(carry: Any, *slices: Array) -> tuple[Any, Any]:
        result = f(carry, skeleton.fill(slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan: the body must return a pair (carry, y); use None for no y.{at(user_source())}")
        return result[0], result[1]

    if settings.current().disable_jit and type(steps) is int and steps and not marks.levels():  # Marks need stacking.
        return _python_scan(step, init, sequences, steps, reverse, bar)
    body = trace_body(
        "scan", step, init, [x.type.with_shape(x.shape[1:]) for x in sequences], lambda: skeleton.paths("xs")
    )
    if not surely(steps, 1):
        key_reuse.note_loop(body.graph, body.captured, body.initial)
    (graph, marked), count = marks.returning_marks(body.graph), []
    if bar:
        graph, count = bars.counting(graph, len(body.captured), bar, steps), [zeros(bars.COUNT)]
    results = bind_scan(graph, body.captured, count + body.initial, sequences, length=steps, reverse=bool(reverse))
    _, carry, ys = cut(marks.marked_again(marked, results), len(count), len(body.initial))
    return body.carry.fill(carry), body.results.fill(ys)


def _length(sequences: Sequence[Array], length: int | None, paths: Callable[[str], list[str]]) -> int:
    sizes = {x.shape[0] if x.ndim else None for x in sequences} | ({as_size(length)} if length is not None else set())
    if len(sizes) != 1 or (size := sizes.pop()) is None or size < 0:
        found = [f"{path} is {x.type}" for path, x in zip(paths("xs"), sequences)] + [f"length is {length}"]
        raise ValueError(
            f"scan needs one number of steps, but {', '.join(found)}. "
            f"Give every array in xs the same first axis, or give a length.{at(user_source())}"
        )
    return size


def _python_scan(
    step: Callable[..., Any], carry: Any, sequences: Sequence[Array], length: int, reverse: bool, bar: bars.Bar | None
) -> Any:
    arrays, skeleton = split(carry)
    carry, rows = skeleton.fill(arrays), {}
    for i in reversed(range(length)) if reverse else range(length):
        carry, y = step(carry, *(reshape(slice_axis(x, 0, i, i + 1), x.shape[1:]) for x in sequences))
        rows[i], skeleton = split(y)
        if bar:
            bar(len(rows), length)
    columns = zip(*(rows[i] for i in range(length)))
    return carry, skeleton.fill(concatenate([reshape(y, (1, *y.shape)) for y in column], 0) for column in columns)


def _jvp(primals: Sequence[Array], tangents: Tangents, body: Graph, constants: int, carries: int, **params: Any) -> Any:
    padding = [False] * (len(body.outputs) - carries)
    moving = settle(
        present(tangents), constants, carries, lambda flags, state: jvp_graph(body, flags, state + padding)[1]
    )
    flag_runs = cut(moving, constants, carries)
    graph, flags = jvp_graph(body, moving, flag_runs[1] + padding)
    counts = [sum(run) for run in flag_runs]

    def interleaved(values: Sequence[Any]) -> list[list[Any]]:
        own, moved = cut(values, len(moving))
        return [a + b for a, b in zip(cut(own, constants, carries), cut(moved, *counts[:2]))]

    state, ys, moved_state, moved_ys = cut(graph.outputs, carries, len(padding), counts[1])
    graph = regrouped(graph, interleaved(graph.inputs), [state, moved_state, ys, moved_ys])
    given = [instantiate(t, x.type) for x, t in keep(zip(primals, tangents), moving)]
    results = bind_scan(graph, *interleaved([*primals, *given]), **params)
    state, moved_state, ys, moved_ys = cut(results, carries, counts[1], len(padding))
    return state + ys, spread(flags, moved_state + moved_ys)


_STEPS = (arithmetic.floor, arithmetic.ceil, arithmetic.round_, arithmetic.sign, arithmetic.rem)
_VIEWS = (broadcast_p, reshape_p, transpose_p)


def _is_cheap(op: Op) -> bool:
    primitive = op.primitive
    if primitive in ELEMENTWISE:
        # A value may be recomputed with other rounding, so a decision that was made of it is kept instead.
        reads_floats = any(dtypes.is_inexact(atom.type.dtype) for atom in op.inputs)
        decides = reads_floats and (primitive in _STEPS or not dtypes.is_inexact(op.output.type.dtype))
        return not (primitive.costly or decides)  # type: ignore[attr-defined]
    return primitive in _VIEWS or primitive is slice_p


def _choose_residuals(
    known: Graph, residuals: Sequence[Any], constants: int, carries: int
) -> tuple[list[Var], list[Var]]:
    """What the backward loop needs of the forward one: values that never change, and values to stack step by step.

    Whatever is cheap to compute from those is not kept.
    """
    invariant, needed = set(known.inputs[:constants]), set(variables(residuals))
    for op in known.ops:
        if not op.ordered and invariant.issuperset(variables(op.inputs)):
            invariant.update(op.outputs)
    for op in reversed(known.ops):
        if op.primitive in _VIEWS and op.output in needed and op.output not in invariant:
            needed.update(variables(op.inputs))
    saved = [var for var in known.inputs[constants : constants + carries] if var in needed]
    saved += known.inputs[constants + carries :]
    available = invariant | set(saved)
    for op in known.ops:
        if _is_cheap(op) and available.issuperset(variables(op.inputs)):
            available.update(op.outputs)
        saved += [var for var in op.outputs if var in needed and var not in available]
        available.update(needed.intersection(op.outputs))
    fixed = [var for var in (*known.inputs, *(v for op in known.ops for v in op.outputs)) if var in invariant]
    again = between(known, fixed + saved, residuals)
    used = set(variables(residuals)).union(*(variables(op.inputs) for op in again.ops))
    return [var for var in fixed if var in used], [var for var in saved if var in used]


def _partial(
    trace: PartialTrace,
    operands: Sequence[Array],
    unknown: Flags,
    body: Graph,
    constants: int,
    carries: int,
    **params: Any,
) -> list[Array]:
    unknown, parts = settle_carries(body, unknown, constants, carries)
    runs = list(zip(cut(operands, constants, carries), cut(unknown, constants, carries)))
    (fixed, state, sequences), later = [drop(*run) for run in runs], [keep(*run) for run in runs]
    known = parts.known
    outputs, residuals = cut(known.outputs, parts.known_count)
    invariants, saved = _choose_residuals(known, residuals, len(fixed), len(state))

    stacks = dict(zip(known.inputs[len(fixed) + len(state) :], sequences))
    fresh = [var for var in saved if var not in stacks]
    results, new_stacks = cut(
        bind_scan(pruned(known, outputs + fresh), fixed, state, sequences, **params), len(outputs)
    )
    stacks.update(zip(fresh, new_stacks))

    again = between(known, invariants + saved, residuals)
    types = [var.type for var in invariants] + keep(body.input_types, unknown) + [var.type for var in saved]

    bar = bars.bar_of(body)
    counts = [bars.countdown(params["length"], params["reverse"])] if bar else []

    def step(*values: Array) -> list[Array]:
        hoisted, own, slices, done = cut(values, len(invariants), sum(unknown), len(saved))
        if bar:  # It needs nothing linear, so the transposed loop runs it as it is.
            bars.report(bar.backward(), done[0], params["length"])
        return parts.unknown(*again(*hoisted, *slices), *own)

    hoisted = between(known, known.inputs[: len(fixed)], invariants)(*fixed)
    params |= {
        "body": graph_of(step, types + [bars.COUNT] * len(counts)),
        "constants": len(hoisted) + len(later[0]),
        "carries": len(later[1]),
    }
    sequences = [*later[2], *(stacks[var] for var in saved), *counts]
    staged = trace.record(scan_p, [*hoisted, *later[0], *later[1], *sequences], params)
    return merge(parts.flags, staged, results)


def _transpose(
    cotangents: backward.Cotangents,
    *operands: Any,
    body: Graph,
    constants: int,
    carries: int,
    length: int,
    reverse: bool,
) -> backward.Cotangents:
    """A loop in the other direction, which carries the carries' cotangents and sums those of the constants."""
    fixed, _, sequences = cut(operands, constants, carries)
    linear_fixed, linear_sequences = backward.linear_flags(fixed), backward.linear_flags(sequences)
    fixed_types, state_types, slice_types = cut(body.input_types, constants, carries)
    sum_types, y_types = keep(fixed_types, linear_fixed), body.output_types[carries:]
    forms = backward.forms_of(cotangents[carries:])
    result_forms: list[backward.Form] = []
    carried = BackwardState(sum_types, state_types, cotangents[:carries])
    known_types, slices_known = drop(fixed_types, linear_fixed), drop(slice_types, linear_sequences)

    def step(*values: Array) -> list[Array]:
        known, state, slices, packed = cut(values, len(known_types), len(carried.types), len(slices_known))
        arguments: list[Any] = [
            *merge(linear_fixed, map(Linear, sum_types), known),  # type: ignore[misc]
            *map(Linear, state_types),
            *merge(linear_sequences, map(Linear, keep(slice_types, linear_sequences)), slices),  # type: ignore[misc]
        ]
        found = backward.pull_back(body, arguments, carried.carries(state) + backward.unpack(packed, forms), wide=True)
        to_fixed, to_state, to_slices = cut(found, constants, carries)
        to_slices = [*map(backward.in_dtype_of, to_slices, body.inputs[constants + carries :])]
        result_forms[:] = backward.forms_of(to_slices)
        state = carried.advanced(state, keep(to_fixed, linear_fixed), to_state)
        return state + backward.pack(to_slices, slice_types, result_forms)

    y_slices = backward.packed_types(y_types, forms)
    graph = carried.settled(lambda: graph_of(step, known_types + carried.types + slices_known + y_slices))
    packed = backward.pack(cotangents[carries:], [stacked(type, length) for type in y_types], forms)
    sequences = drop(sequences, linear_sequences) + packed
    results = bind_scan(
        graph, drop(fixed, linear_fixed), carried.initial(), sequences, length=length, reverse=not reverse
    )
    state, packed = cut(results, len(carried.types))
    to_fixed, to_state = cut(carried.results(state), len(sum_types))
    return [*spread(linear_fixed, to_fixed), *to_state, *backward.unpack(packed, result_forms)]


def _batch(
    operands: Sequence[Array], batched: Batched, body: Graph, constants: int, carries: int, **params: Any
) -> Any:
    padding = [False] * (len(body.outputs) - carries)

    def batched_body(flags: list[bool], state: list[bool]) -> tuple[Graph, list[bool]]:
        return batched_graph(body, with_flags(batched, flags), state + padding)

    def swapped(stacks: Sequence[Array], flags: Flags) -> list[Array]:
        return [move_axis(x, 0, 1) if flag else x for x, flag in zip(stacks, flags)]

    flags = settle(batched, constants, carries, lambda flags, state: batched_body(flags, state)[1])
    graph, result_flags = batched_body(flags, flags[constants : constants + carries])
    fixed, state, sequences = cut(raised(operands, batched, flags), constants, carries)
    state, ys = cut(bind_scan(graph, fixed, state, swapped(sequences, flags[constants + carries :]), **params), carries)
    return state + swapped(ys, result_flags[carries:]), result_flags


def _predicate(*operands: Array, body: Graph, constants: int, **params: Any) -> list[Array]:
    return scan_p.bind(*operands, body=predicated(body), constants=constants + 1, **params)


scan_p.define(jvp=_jvp, partial=_partial, masked_transpose=_transpose, batch=_batch, predicate=_predicate)
