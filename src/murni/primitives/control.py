"""The primitives that hold graphs: loops, branches and calls. `murni.transforms` supplies their other rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray
from murni.core.errors import ConcretizationTypeError
from murni.core.graph import Graph, subgraphs
from murni.core.lists import cut, keep, present, spread
from murni.core.primitive import Effect, Factors, Linear, Primitive, Rule
from murni.core.types import ArrayType
from murni.primitives.effects import whole_factors


def interpret(graph: Graph, buffers: Sequence[NumpyArray]) -> list[NumpyArray]:
    """Run a graph on NumPy arrays, one operation at a time."""
    return [result.buffer for result in graph(*map(Concrete, buffers, graph.input_types))]


def _check_types(what: str, found: Sequence[ArrayType], expected: Sequence[ArrayType]) -> None:
    if [type.strong for type in found] != [type.strong for type in expected]:
        raise TypeError(f"its {what} are {list(found)}, but should be {list(expected)}.")


def _holder(name: str, infer: Rule, evaluate: Rule, **rules: Any) -> Primitive:
    def checked(*operands: ArrayType, **params: Any) -> list[ArrayType]:
        for graph in subgraphs(params):
            if graph.effects and Effect.LENGTH in graph.effects:
                raise ConcretizationTypeError(
                    f"its function returns {graph.output_types}, with a length that depends on data. Only jit can "
                    "return one. Reduce that array inside, or fix its length with size= or where."
                )
        return infer(*operands, **params)

    return Primitive(name, checked, evaluate, factors=whole_factors(infer), multiple=True, **rules)


def _infer_call(*operands: ArrayType, body: Graph, **_: Any) -> list[ArrayType]:
    _check_types("operands", operands, body.input_types)
    return body.output_types


def call_like(name: str) -> Primitive:
    return _holder(
        name,
        _infer_call,
        lambda *buffers, body, **_: interpret(body, buffers),
        expand=lambda *operands, body, **_: body(*operands),
    )


call_p = call_like("call")  # A jitted function inside another transformation.
checkpoint_p = call_like("checkpoint")  # Reverse mode keeps only its operands, and computes `body` again.
custom_p = call_like("custom")  # A function with its own derivative `rule`; the first operands are its captures.


def stacked(type: ArrayType, length: int) -> ArrayType:
    return type.with_shape((length, *type.shape))


def _infer_scan(*operands: ArrayType, body: Graph, length: int, constants: int, carries: int, **_: Any) -> list[Any]:
    fixed, state, slices = cut(body.input_types, constants, carries)
    new_state, results = cut(body.output_types, carries)
    _check_types("operands", operands, [*fixed, *state, *(stacked(type, length) for type in slices)])
    _check_types("new carries", new_state, state)
    return [*new_state, *(stacked(type, length) for type in results)]


def interpret_scan(*buffers: NumpyArray, body: Graph, length: int, constants: int, carries: int, reverse: bool) -> Any:
    fixed, state, sequences = cut(buffers, constants, carries)
    results = [np.empty((length, *type.shape), type.dtype) for type in body.output_types[carries:]]
    for step in reversed(range(length)) if reverse else range(length):
        state, slices = cut(interpret(body, [*fixed, *state, *(xs[step, ...] for xs in sequences)]), carries)
        for result, value in zip(results, slices):
            result[step] = value
    return [*state, *results]


# Operands: `constants` values for every step, `carries` initial values, and sequences to slice.
# `body` maps those to the new carries and one slice of each stacked result.
scan_p = _holder("scan", _infer_scan, interpret_scan)


def _infer_while(*operands: ArrayType, test: Graph, body: Graph, constants: int) -> list[ArrayType]:
    _check_types("operands", operands, body.input_types)
    _check_types("test's inputs", test.input_types, body.input_types)
    _check_types("test's results", test.output_types, [ArrayType((), dtypes.bool_)])
    _check_types("new carries", body.output_types, operands[constants:])
    return body.output_types


def _interpret_while(*buffers: NumpyArray, test: Graph, body: Graph, constants: int) -> list[NumpyArray]:
    fixed, state = cut(buffers, constants)
    while interpret(test, fixed + state)[0]:
        state = interpret(body, fixed + state)
    return state


# Operands: `constants` values and then the initial carries. `test` and `body` both take all of them.
while_p = _holder("while", _infer_while, _interpret_while)


def _infer_cond(index: ArrayType, *operands: ArrayType, branches: Sequence[Graph]) -> list[ArrayType]:
    _check_types("index", [index], [ArrayType((), dtypes.int32)])
    for branch in branches:
        _check_types("operands", operands, branch.input_types)
        _check_types("results", branch.output_types, branches[0].output_types)
    alternatives = zip(*(branch.output_types for branch in branches))
    return [types[0] if all(type.weak for type in types) else types[0].strong for types in alternatives]


# Operands: the int32 index of a branch, which must be in range, and then the operands of every branch.
cond_p = _holder("cond", _infer_cond, lambda index, *buffers, branches: interpret(branches[int(index)], buffers))


def barrier(*operands: Array) -> list[Array]:
    """The operands, unchanged. The compiler shares nothing across it, and starts nothing after it early."""
    return barrier_p.bind(*operands)


def _jvp_barrier(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array | None]]:
    return barrier(*primals), spread(present(tangents), barrier(*keep(tangents, present(tangents))))


def _barrier_factors(*types: ArrayType) -> Factors:
    labels = [[(position, axis) for axis in range(type.ndim)] for position, type in enumerate(types)]
    return Factors(labels, labels)


barrier_p = Primitive(
    "barrier",
    infer=lambda *types: list(types),
    evaluate=lambda *buffers: buffers,
    jvp=_jvp_barrier,
    transpose=lambda cotangents, *xs: [c if isinstance(x, Linear) else None for c, x in zip(cotangents, xs)],
    masked_transpose=lambda cotangents, *xs: [c if isinstance(x, Linear) else None for c, x in zip(cotangents, xs)],
    batch=lambda operands, batched: (barrier(*operands), batched),
    factors=_barrier_factors,
    multiple=True,
)


def bind_scan(body: Graph, fixed: Sequence[Any], state: Sequence[Any], sequences: Sequence[Any], **params: Any) -> Any:
    return scan_p.bind(*fixed, *state, *sequences, body=body, constants=len(fixed), carries=len(state), **params)
