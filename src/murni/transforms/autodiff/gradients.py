"""Derivatives of functions of pytrees. Reverse mode is forward mode, then partial evaluation, then transposition."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, as_array, is_array_like, is_python_scalar, scalar, type_of
from murni.core.digits import as_argument
from murni.core.graph import Graph
from murni.core.lists import keep, spread
from murni.core.primitive import Linear
from murni.core.skeleton import FlatFunction, Skeleton, split
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.core.types import ArrayType
from murni.primitives.axes import as_tangent_of
from murni.primitives.cotangents import Cotangent, Mask
from murni.primitives.elementwise import convert, ne
from murni.primitives.shapes import full, instantiate
from murni.transforms.arguments import Function, as_tuple, like, name_of, user_facing
from murni.transforms.autodiff.backward import plain, pull_back, values_of
from murni.transforms.autodiff.forward import Tangents, push_forward
from murni.transforms.autodiff.hidden_weights import refuse_hidden_weights
from murni.transforms.autodiff.nan_marks import observe
from murni.transforms.autodiff.partial import PartialTrace
from murni.transforms.shapes import abstract_split


def public_tangent(tangent: Array | None, type: ArrayType) -> Any:
    """A tangent as users see it: real zeros in place of None, and float0 for integers."""
    if not dtypes.is_inexact(type.dtype):
        # NumPy has no symbolic sizes, and there is nothing in it to read.
        return np.zeros([size if isinstance(size, int) else 0 for size in type.shape], dtypes.float0)
    return convert(instantiate(tangent, type), type.dtype, type.weak)


def public_tangents(skeleton: Skeleton, types: Sequence[ArrayType], tangents: Tangents) -> Any:
    return skeleton.fill(map(public_tangent, tangents, types), keep_statics=False)


def internal_tangents(
    skeleton: Skeleton, types: Sequence[ArrayType], given: Any, what: str, from_rule: bool = False
) -> list[Array | None]:
    """A user's tangents or cotangents, one for each array of `skeleton`. None stands for a whole subtree of zeros.

    `from_rule` allows what a backward rule may give: another width, and one array for all the leaves of a subtree.
    """
    tangents: list[Array | None] = []

    def refuse(position: int, found: Any) -> NoReturn:
        raise TypeError(
            f"The {what}{skeleton.paths()[position]} is {found}, but it belongs to a {types[position]} value. "
            f"Give it that shape and dtype.{at(user_source())}"
        )

    values = skeleton.at_arrays(_per_leaf(skeleton.structure, given, from_rule))
    for position, (value, type) in enumerate(zip(values, types)):
        if not is_array_like(value):
            if dtypes.is_inexact(type.dtype) and any(map(is_array_like, tree.leaves(value))):
                refuse(position, f"a {value.__class__.__name__}")
            tangents.append(None)
            continue
        if not dtypes.is_inexact(type.dtype):
            if not from_rule and not is_python_scalar(value) and type_of(value).shape != type.shape:
                refuse(position, type_of(value))
            tangents.append(None)
            continue
        value = scalar(value, type.dtype) if is_python_scalar(value) else as_argument(value)
        fits = dtypes.kind(value.dtype) == dtypes.kind(type.dtype) if from_rule else value.dtype == type.dtype
        if value.shape != type.shape or not (fits or value.type.weak):
            refuse(position, value.type)
        tangents.append(convert(value, type.dtype, value.type.weak))
    return tangents


def _per_leaf(structure: tree.TreeDef, given: Any, spreads: bool) -> list[Any]:
    if given is None or structure.cls is None or (spreads and is_array_like(given)):
        return [given] * structure.num_leaves
    if structure.cls in (tuple, list) and type(given) in (tuple, list):
        given = structure.cls(given)
    shallow = tree.TreeDef(structure.cls, structure.data, (tree.LEAF,) * len(structure.subtrees))
    return [
        leaf for pair in zip(structure.subtrees, shallow.flatten_up_to(given)) for leaf in _per_leaf(*pair, spreads)
    ]


class _Evaluation:
    """Runs a function in forward mode, and sorts its results into the main part and the auxiliary one."""

    def __init__(
        self, function: Function, arguments: Skeleton, primals: Any, tangents: Tangents, has_aux: bool
    ) -> None:
        given: list[Any] = []
        refuse_hidden_weights(arguments)

        def paired(*args: Any) -> tuple[Any, Any]:
            result = function(*args)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"With has_aux=True, {name_of(function)} must return a pair (value, auxiliary data).")
            given.append(result[1] if has_aux else None)
            return result[0] if has_aux else result, [leaf for leaf in tree.leaves(given) if isinstance(leaf, Array)]

        flat = FlatFunction(paired, arguments)
        results, moved = push_forward(flat, primals, tangents)
        self.value, self._untraced = flat.out.fill(results)
        self.arrays, self.skeleton = split(self.value)
        self.types, self.tangents = [array.type for array in self.arrays], moved[: len(self.arrays)]
        self._aux = (given[0],) if has_aux else ()

    def aux(self) -> tuple[Any, ...]:
        """Call it outside this transformation: a node may note where it is built, as flax's variables do."""
        fresh = iter(self._untraced)  # Every other leaf of the auxiliary data stays as it was given.
        return tree.tree_map(lambda leaf: next(fresh) if isinstance(leaf, Array) else leaf, self._aux)


@user_facing
def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes its primals and tangents as tuples: jvp(f, (x,), (dx,)).")
    arrays, skeleton = split(tuple(primals))
    given = internal_tangents(skeleton, [array.type for array in arrays], tangents, "tangent")
    run = _Evaluation(fun, skeleton, arrays, given, has_aux)
    return run.value, public_tangents(run.skeleton, run.types, run.tangents), *run.aux()


class _Side:
    """The arguments or the results of a linear map, and which of their arrays its graph holds."""

    def __init__(self, skeleton: Skeleton, types: list[ArrayType], held: list[bool]) -> None:
        self.skeleton, self.types, self.held = skeleton, types, held

    def take(self, given: Any, what: str) -> list[Array | None]:
        return keep(internal_tangents(self.skeleton, self.types, given, what), self.held)

    def give(self, tangents: Tangents) -> Any:
        return public_tangents(self.skeleton, self.types, spread(self.held, tangents))


class LinearMap:
    """A function's derivative at a point, or its transpose. It is a pytree, so it can leave a `jit`."""

    def __init__(self, graph: Graph, inputs: _Side, outputs: _Side, transposed: bool, residuals: Sequence[Any]) -> None:
        self.graph, self.inputs, self.outputs, self.transposed = graph, inputs, outputs, transposed
        self.residuals = list(residuals)

    @user_facing
    def __call__(self, *given: Any) -> Any:
        return self.apply(given, False)

    def apply(self, given: Sequence[Any], is_selection: bool) -> Any:
        """With `is_selection`, the results whose cotangents are zero have not been asked for."""
        types = self.graph.input_types[len(self.residuals) :]
        if not self.transposed:
            tangents = map(instantiate, self.inputs.take(given, "tangent"), types)
            return self.outputs.give(self.graph(*self.residuals, *tangents))
        if len(given) != 1:
            raise TypeError(f"A vjp takes one argument, shaped like the function's result, but got {len(given)}.")
        cotangents = plain(self.outputs.take(given[0], "cotangent"))
        if is_selection:
            cotangents = [c and Cotangent(c.value, Mask(functools.partial(ne, c.value, 0))) for c in cotangents]
        results = pull_back(self.graph, [*self.residuals, *map(Linear, types)], cotangents)
        return self.inputs.give(values_of(results[len(self.residuals) :]))


tree.register(
    LinearMap,
    tree.NodeKind(
        lambda node: (node.residuals, (node.graph, node.inputs, node.outputs, node.transposed)),
        lambda data, residuals: LinearMap(*data, residuals=residuals),  # type: ignore[misc]
    ),
)


def _linear_map(
    trace: PartialTrace, inputs: _Side, skeleton: Skeleton, types: Any, results: Any, transposed: bool
) -> Any:
    held = [trace.owns(result) for result in results]
    graph, residuals = trace.finish(keep(results, held))
    return LinearMap(graph, inputs, _Side(skeleton, types, held), transposed, residuals)


def _differentiable(skeleton: Skeleton, types: list[ArrayType]) -> _Side:
    return _Side(skeleton, types, [dtypes.is_inexact(type.dtype) for type in types])


def _crossing(tangents: Tangents, primals: Sequence[Array], how: str) -> Tangents:
    return [None if tangent is None else as_tangent_of(tangent, x, how) for tangent, x in zip(tangents, primals)]


def _linearize(function: Function, primals: Sequence[Any], has_aux: bool, transposed: bool) -> tuple[Any, ...]:
    arrays, skeleton = split(tuple(primals))
    inputs = _differentiable(skeleton, [array.type for array in arrays])
    with PartialTrace() as trace:
        tangents = spread(inputs.held, map(trace.new_input, keep(inputs.types, inputs.held)))
        run = _Evaluation(function, skeleton, arrays, _crossing(tangents, arrays, "enters"), has_aux)
        results = _crossing(run.tangents, run.arrays, "leaves")
        linear = _linear_map(trace, inputs, run.skeleton, run.types, results, transposed)
    return run.value, linear, *run.aux()


@user_facing
def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the linear function from tangents of the arguments to the tangent of the result."""
    return _linearize(fun, primals, has_aux, transposed=False)


@user_facing
def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function from a cotangent of the result to a tuple of the arguments' cotangents."""
    return _linearize(fun, primals, has_aux, transposed=True)


@user_facing
def linear_transpose(fun: Function, *primals: Any) -> Function:
    """The transpose of `fun`, which must be linear. Only the shapes and dtypes of `primals` matter."""
    types, skeleton = abstract_split(primals)
    inputs, flat = _differentiable(skeleton, types), FlatFunction(fun, skeleton)
    if types and all(dtypes.is_integer(type.dtype) for type in types):
        return _integer_transpose(flat, types)
    if not all(inputs.held):
        raise TypeError(f"linear_transpose needs arguments that are all inexact or all integers, but got {types}.")
    with PartialTrace() as trace:
        results = flat(*map(trace.new_input, types))
        return _linear_map(trace, inputs, flat.out, [result.type for result in results], results, transposed=True)


def _integer_transpose(flat: FlatFunction, types: list[ArrayType]) -> Function:
    """Integers have no tangents, so here the cotangents are ordinary integers."""
    graph, captured = stage(flat, types, "linear_transpose")
    expected = [type.strong for type in graph.output_types]
    if not all(dtypes.is_integer(type.dtype) for type in expected):
        raise TypeError(f"linear_transpose of a function of integers needs integer results, but got {expected}.")

    @user_facing
    def transposed(cotangent: Any) -> Any:
        given = [as_array(x) for x in flat.out.at_arrays(flat.out.structure.flatten_up_to(cotangent))]
        if [x.type.strong for x in given] != expected:
            raise TypeError(f"The cotangents are {[x.type for x in given]}, but the function returns {expected}.")
        results = values_of(pull_back(graph, [*captured, *map(Linear, types)], plain(given)))
        return flat.arguments.fill(map(instantiate, results[len(captured) :], types), keep_statics=False)

    return transposed


def focus(
    fun: Function, argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, Any]:
    """`fun` as a function of the arguments at `argnums` alone, and those arguments."""
    if not all(-len(args) <= position < len(args) for position in as_tuple(argnums)):
        raise TypeError(
            f"Cannot differentiate argument {argnums} of {name_of(fun)}, which got {len(args)} positional arguments. "
            "Pass it by position."
        )
    positions = [position % len(args) for position in as_tuple(argnums)]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice. Name each once.")

    def focused(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen))
        return fun(*(replaced.get(position, x) for position, x in enumerate(args)), **kwargs)

    focused.__name__ = name_of(fun)
    return focused, tuple(args[position] for position in positions)


def require_inexact(arguments: Sequence[Any], what: str) -> None:
    """An argument may hold integer arrays beside its floating ones, but not alone."""
    for argument in arguments:
        types = [array.type for array in split(argument)[0]]
        if types and not any(dtypes.is_inexact(type.dtype) for type in types):
            raise TypeError(
                f"{what} requires real- or complex-valued inputs, but got {types[0]}. "
                f"Write 1.0 for 1, convert with .astype(float), or choose other argnums.{at(user_source())}"
            )


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """A function that gives the scalar value of `fun` and its gradient by the arguments at `argnums`.

    With `has_aux`, `fun` returns (value, auxiliary data), and the result is ((value, data), gradient).
    In a gradient, static leaves become None and integer arrays become float0 zeros.
    """

    @like(fun)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        focused, chosen = focus(fun, argnums, args, kwargs)
        if not allow_int:
            require_inexact(chosen, "grad")
        value, pull, *aux = _linearize(focused, chosen, has_aux, transposed=True)
        if not isinstance(value, Array) or value.ndim or dtypes.kind(value.dtype) != "fc"[holomorphic]:
            found = value.type if isinstance(value, Array) else f"a {type(value).__name__}"
            raise TypeError(
                f"grad needs {name_of(fun)} to return one {'complex' if holomorphic else 'real floating'} scalar, "
                f"but it returned {found}. Sum or average it, set has_aux=True for extra results, "
                f"or use jacrev or vjp.{at(user_source())}"
            )
        gradients = pull(full((), 1, value.dtype, value.type.weak))
        return (value, *aux) if has_aux else value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """A function that gives the gradient of `fun`; with `has_aux`, the pair (gradient, auxiliary data)."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @like(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        observe(value[0] if has_aux else value)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
