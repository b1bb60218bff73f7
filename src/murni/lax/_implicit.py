"""Solvers whose derivatives come from the equation that they solve, not from the steps that they take."""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Graph, map_subgraphs, without_effects
from murni.core.lists import Flags, cut, present
from murni.core.primitive import Linear, Primitive, context
from murni.core.skeleton import Skeleton, split
from murni.core.source import at, user_source
from murni.core.staging import graph_of, stage
from murni.core.types import ArrayType
from murni.primitives.arithmetic import neg, sub
from murni.primitives.base import Batched
from murni.primitives.control import interpret
from murni.primitives.effects import whole_factors
from murni.primitives.elementwise import convert
from murni.primitives.shapes import instantiate
from murni.transforms.arguments import Function, user_facing
from murni.transforms.autodiff import backward
from murni.transforms.autodiff.forward import Tangents, push_forward
from murni.transforms.autodiff.gradients import linearize
from murni.transforms.autodiff.partial import split_graph
from murni.transforms.batching.interpreter import batched_graph, raised, with_flags
from murni.transforms.batching.predication import predicated
from murni.transforms.control.carries import share_captures
from murni.transforms.custom.custom_calls import CustomCall, Renaming
from murni.transforms.diagnostics.key_reuse import allowing_reuse

__all__ = ["custom_linear_solve", "custom_root"]


class _Unknowns:
    """The tree that an equation is solved for, and the staging of functions that return one like it."""

    def __init__(self, caller: str, example: Any) -> None:
        arrays, self.skeleton = split(example)
        self.arrays = [convert(x, x.dtype) for x in arrays]
        self.caller, self.types = caller, [x.type for x in self.arrays]
        self.aux: dict[str, Skeleton] = {}

    def stage(self, name: str, function: Function, has_aux: bool = False, count: int = 1) -> tuple[Graph, list[Array]]:
        """`function` of `count` such trees as a graph, whose outputs are one such tree and then any auxiliary data."""

        def flat(*values: Array) -> list[Array]:
            result, extra = function(*map(self.skeleton.fill, cut(values, *[len(self.types)] * count)[:-1])), None
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise TypeError(f"{self.caller}: with has_aux, {name} must return a pair.{at(user_source())}")
                result, extra = result
            aux, self.aux[name] = split(extra)
            return self._checked(name, result) + aux

        return stage(allowing_reuse(flat), self.types * count, self.caller)

    def _checked(self, name: str, result: Any) -> list[Array]:
        arrays, skeleton = split(result)
        if skeleton.structure == self.skeleton.structure and len(arrays) == len(self.types):
            arrays = [convert(x, type.dtype) if x.type.weak else x for x, type in zip(arrays, self.types)]
            if [x.type for x in arrays] == self.types:
                return arrays
        error = ValueError if skeleton.structure == self.skeleton.structure else TypeError
        raise error(
            f"{self.caller}: {name} returned {skeleton.fill(x.type for x in arrays)}, but the unknowns are "
            f"{self.skeleton.fill(self.types)}. Make their structures, shapes and dtypes equal.{at(user_source())}"
        )

    def solution(self, results: Sequence[Array], has_aux: bool) -> Any:
        found, aux = cut(results, len(self.types))
        return (self.skeleton.fill(found), self.aux["solve"].fill(aux)) if has_aux else self.skeleton.fill(found)


def _drift(equation: Graph, captured: Sequence[Array], tangents: Tangents, solution: Sequence[Array]) -> Tangents:
    """How the equation's value at a fixed solution moves with the values that it captured."""
    return push_forward(lambda *values: equation(*values, *solution), captured, tangents)[1]


def _padded(tangents: Sequence[Array], results: Sequence[Array]) -> Tangents:
    """Integers and auxiliary results have no tangent."""
    kept = [t if dtypes.is_inexact(t.dtype) else None for t in tangents]
    return [*kept, *[None] * (len(results) - len(kept))]


@user_facing
def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """The root `solve(f, initial_guess)`, differentiated by what `f` closes over with the implicit function theorem.

    `tangent_solve(g, y)` must give the `x` with `g(x) == y` for a linear `g`. With `has_aux`, `solve` returns a
    pair (root, auxiliary data), and so does this.
    """
    unknowns = _Unknowns("custom_root", initial_guess)
    (equation, solver, tangent_solver), captured = share_captures(
        [
            unknowns.stage("f", f),
            unknowns.stage("solve", lambda guess: solve(f, guess), has_aux),
            unknowns.stage("tangent_solve", lambda x, y: tangent_solve(linearize(f, x)[1], y), count=2),
        ]
    )
    count = len(captured)

    def jvp(primals: Sequence[Array], tangents: Tangents, renaming: Renaming) -> tuple[list[Array], Tangents]:
        results = root(primals)
        solution = results[: len(unknowns.types)]
        drift = _drift(equation, primals[:count], tangents[:count], solution)
        if not any(present(drift)):
            return results, [None] * len(results)
        moved = tangent_solver(*primals[:count], *solution, *map(instantiate, drift, unknowns.types))
        return results, _padded([neg(tangent) for tangent in moved], results)

    def root(operands: Sequence[Array]) -> list[Array]:
        return context.trace.process_custom(CustomCall(solver, jvp), operands)

    return unknowns.solution(root(captured + unknowns.arrays), has_aux)


@user_facing
def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """The `x` with `matvec(x) == b`, found by `solve(matvec, b)` and differentiated by solving again.

    Reverse mode needs `transpose_solve(vecmat, b)`, which gets the transpose of `matvec`, unless the map is
    `symmetric`. With `has_aux`, the solvers return a pair (solution, auxiliary data), and so does this.
    """
    unknowns = _Unknowns("custom_linear_solve", b)
    product, closed_over = unknowns.stage("matvec", matvec)

    def vecmat(y: Any) -> Any:
        return unknowns.skeleton.fill(_transposed(product)(*closed_over, *split(y)[0]))

    staged = [(without_effects(product), closed_over), unknowns.stage("solve", lambda y: solve(matvec, y), has_aux)]
    if transpose_solve is not None:
        operator = matvec if symmetric else vecmat
        staged.append(unknowns.stage("transpose_solve", lambda y: transpose_solve(operator, y), has_aux))
    elif symmetric:
        staged.append(staged[1])
    (operator_graph, *solvers), captured = share_captures(staged)
    params = {"matvec": operator_graph, "solvers": tuple(solvers), "symmetric": bool(symmetric)}
    results = linear_solve_p.bind(*captured, *unknowns.arrays, **params)
    return unknowns.solution(results, has_aux)


def _transposed(matvec: Graph) -> Graph:
    """For a graph from captures and a vector to a vector: the same with the transposed map."""
    size = len(matvec.outputs)
    count = len(matvec.inputs) - size

    def vecmat(*values: Array) -> list[Array]:
        parts = split_graph(matvec, [False] * count + [True] * size, [True] * size)
        residuals, types = parts.known(*values[:count]), matvec.input_types[count:]
        found = backward.pull_back(parts.unknown, [*residuals, *map(Linear, types)], backward.plain(values[count:]))
        return list(map(instantiate, backward.values_of(found[len(residuals) :]), types))

    return matvec.derived("vecmat", lambda: graph_of(vecmat, matvec.input_types))


def _infer(*operands: ArrayType, solvers: Sequence[Graph], **_: Any) -> list[ArrayType]:
    return solvers[0].output_types


def _jvp(primals: Sequence[Array], tangents: Tangents, matvec: Graph, **params: Any) -> Any:
    results, size = linear_solve_p.bind(*primals, matvec=matvec, **params), len(matvec.outputs)
    count = len(primals) - size
    drift = _drift(matvec, primals[:count], tangents[:count], results[:size])
    sides = [db if d is None else neg(d) if db is None else sub(db, d) for db, d in zip(tangents[count:], drift)]
    if not any(present(sides)):
        return results, [None] * len(results)
    filled = map(instantiate, sides, matvec.output_types)
    return results, _padded(linear_solve_p.bind(*primals[:count], *filled, matvec=matvec, **params)[:size], results)


def _transpose(
    cotangents: Tangents, *operands: Any, matvec: Graph, solvers: Sequence[Graph], symmetric: bool
) -> Tangents:
    captured, sides = cut(operands, len(operands) - len(matvec.outputs))
    if len(solvers) < 2:
        raise TypeError("Reverse mode of custom_linear_solve needs a transpose_solve, or symmetric=True. Pass one.")
    if any(backward.linear_flags(captured)):
        raise TypeError("custom_linear_solve is linear only in b, so this use has no transpose. Use vjp instead.")
    filled = map(instantiate, cotangents, matvec.output_types)
    vecmat = matvec if symmetric else _transposed(matvec)  # The map that the transposed solver inverts.
    results = linear_solve_p.bind(*captured, *filled, matvec=vecmat, solvers=solvers[::-1], symmetric=symmetric)
    return [*[None] * len(captured), *(x if isinstance(b, Linear) else None for x, b in zip(results, sides))]


def _rebound(operands: Sequence[Array], params: dict[str, Any], change: Callable[[Graph], Graph]) -> list[Array]:
    return linear_solve_p.bind(*operands, **map_subgraphs(params, change))


def _batch(operands: Sequence[Array], batched: Batched, **params: Any) -> tuple[list[Array], Flags]:
    size = len(params["matvec"].outputs)
    flags = with_flags(batched, [*batched[: len(operands) - size], *[True] * size])
    results = _rebound(
        raised(operands, batched, flags), params, lambda g: batched_graph(g, flags, [True] * len(g.outputs))[0]
    )
    return results, [True] * len(results)


# Operands: the captures of all its graphs, and then the right-hand side. Every graph takes both. `solvers` holds the
# solver, and then that of the transposed system if there is one.
linear_solve_p: Primitive = Primitive(
    "linear_solve",
    infer=_infer,
    evaluate=lambda *buffers, solvers, **_: interpret(solvers[0], buffers),
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    factors=whole_factors(_infer),
    predicate=lambda *operands, **params: _rebound(operands, params, predicated),
    expand=lambda *operands, solvers, **_: solvers[0](*operands),
    multiple=True,
)
