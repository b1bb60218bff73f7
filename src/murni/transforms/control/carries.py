"""Tracing the body of a loop, whose carry must come out as it went in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.core import dtypes
from murni.core.array import Array, is_python_scalar, scalar
from murni.core.digits import as_argument, unrounded
from murni.core.graph import Graph, Var
from murni.core.lists import Flags, cut, either
from murni.core.skeleton import Skeleton, split, split_leaves
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.core.types import ArrayType
from murni.primitives.elementwise import convert, widen
from murni.transforms.guards.draws import without_draws


class Counted(NamedTuple):
    """The carry of a `fori_loop`, of which messages show only the user's part."""

    counter: Array
    value: Any


def carry_paths(carry: Skeleton) -> list[str]:
    paths = carry.paths("the carry")
    return ["the index", *(p.replace(".value", "", 1) for p in paths[1:])] if carry.structure.cls is Counted else paths


def _shown(carry: Skeleton, arrays: Sequence[Array]) -> Any:
    types = carry.fill(x.type for x in arrays)
    return types.value if type(types) is Counted else types


class Body(NamedTuple):
    graph: Graph  # From the captures, the carries and the slices to the carries and the other results.
    captured: list[Array]
    initial: list[Array]
    carry: Skeleton
    results: Skeleton


def trace_body(
    name: str,
    step: Callable[..., tuple[Any, Any]],
    initial: Any,
    slices: Sequence[ArrayType] = (),
    slice_paths: Callable[[], list[str]] = list,
) -> Body:
    """Trace `step(carry, *slices) -> (carry, results)`. A weak initial value adopts the dtype that comes out."""
    leaves, carry = split_leaves(initial)
    called = "fori_loop" if isinstance(initial, Counted) else name
    arrays, skeletons = [as_argument(leaf) for leaf in leaves], []

    def flat(*values: Array) -> list[Array]:
        state, sliced = cut(values, len(leaves))
        new, extra = step(carry.fill(state), *sliced)
        (new_arrays, new_carry), (extra_arrays, results) = split(new), split(extra)
        if new_carry != carry:
            raise TypeError(
                f"{called}: the carry must keep its structure and its static values, but it goes in as "
                f"{_shown(carry, state)} and comes out as {_shown(new_carry, new_arrays)}. "
                f"Return it in the form in which it arrives.{at(user_source())}"
            )
        skeletons.append(results)
        kept = [convert(y, y.dtype) if y.type.weak and not x.type.weak else y for x, y in zip(state, new_arrays)]
        return kept + extra_arrays

    while True:
        types = [*(x.type for x in arrays), *slices]
        with without_draws(step):
            graph, captured = stage(flat, types, name, lambda: carry_paths(carry) + slice_paths())
        promoted = [_promoted(*triple) for triple in zip(leaves, arrays, graph.output_types)]
        if all(new is old for new, old in zip(promoted, arrays)):
            break
        arrays = promoted
    for position, (array, type) in enumerate(zip(arrays, graph.output_types)):
        if array.type.strong is not type.strong:
            raise TypeError(
                f"{called}: {carry_paths(carry)[position]} goes in as {array.type} and comes out as {type}. "
                f"Give its initial value the shape and dtype that the body returns.{at(user_source())}"
            )
    return Body(graph, captured, arrays, carry, skeletons[-1])


def _promoted(leaf: Any, array: Array, result: ArrayType) -> Array:
    if unrounded(array) is not None and result.dtype == dtypes.WIDENED[array.dtype]:
        return widen(array, result.dtype, array.type.weak and result.weak)
    if not array.type.weak or array.dtype == result.dtype:
        return array
    dtype, weak = dtypes.promote((array.dtype, True), (result.dtype, result.weak))
    if (dtype, weak) == (array.dtype, True):
        return array
    return scalar(leaf, dtype, weak) if is_python_scalar(leaf) else widen(array, dtype, weak)


def settle(
    flags: Flags, constants: int, carries: int, reached: Callable[[list[bool], list[bool]], Flags]
) -> list[bool]:
    """Spread a flag from a body's inputs to every carry that it can reach.

    `reached(input flags, carry flags)` says which of the body's outputs have it.
    """
    flags, state = list(flags), slice(constants, constants + carries)
    while (grown := either(flags[state], reached(flags, flags[state])[:carries])) != flags[state]:
        flags[state] = grown
    return flags


def share_captures(staged: Sequence[tuple[Graph, list[Array]]]) -> tuple[list[Graph], list[Array]]:
    """Give several graphs the same inputs: everything that any of them captured, and then their own."""
    captured = list({id(value): value for _, values in staged for value in values}.values())
    graphs = []
    for graph, values in staged:
        own = {id(value): var for value, var in zip(values, graph.inputs)}
        inputs = [own.get(id(value)) or Var(value.type) for value in captured] + graph.inputs[len(values) :]
        graphs.append(Graph(inputs, graph.ops, graph.outputs))
    return graphs, captured


def regrouped(graph: Graph, inputs: Sequence[Sequence[Any]], outputs: Sequence[Sequence[Any]]) -> Graph:
    """`graph` with these runs of its inputs and outputs, in this order."""
    return Graph([var for run in inputs for var in run], graph.ops, [atom for run in outputs for atom in run])
