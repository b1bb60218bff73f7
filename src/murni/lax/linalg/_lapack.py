"""The family of primitives that apply a LAPACK routine, or compiled loops like it, to each matrix of a stack."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array
from murni.core.dtypes import DType
from murni.core.primitive import Factors, Primitive, Rule
from murni.core.source import at, user_source
from murni.core.types import ArrayType, Shape
from murni.lax.linalg import _lanes
from murni.lax.linalg._matrices import not_a_number
from murni.primitives.base import Batched, common_dtype, scipy_module
from murni.primitives.elementwise import convert
from murni.primitives.shapes import all_batched, reshape
from murni.transforms.autodiff.forward import Tangents, push_forward

# Matrices up to this size are not cut into groups. Their operations then fuse with their neighbours, and a loop round
# them can still be distributed over its examples.
_FUSED, _FUSED_IN_LOOPS = 2, 16


class MatrixPrimitive(Primitive):
    """Calling it binds it. Half-precision operands are computed in float32."""

    loops: Rule | None  # The same operation in other primitives, on the whole stack at once,
    is_small: Callable[..., bool]  # and whether that beats LAPACK for operands of these types.

    def __call__(self, *operands: Array, **params: Any) -> list[Array]:
        dtype = operands[0].dtype
        if dtype not in dtypes.NARROW_FLOATS:
            return self.bind(*operands, **params)
        results = self.bind(*(convert(x, dtypes.computed_in(x.dtype)) for x in operands), **params)
        return [convert(x, dtype) if x.dtype == dtypes.float32 else x for x in results]


@functools.cache
def routine(name: str, dtype: DType, library: str = "lapack") -> Callable[..., Any]:
    return getattr(scipy_module("linalg"), f"get_{library}_funcs")(name, dtype=dtype)


def succeeded(results: Sequence[Any]) -> Sequence[Any]:
    """A LAPACK routine's results without its status, which must be zero."""
    if results[-1]:
        raise np.linalg.LinAlgError
    return results[:-1]


def by_columns(x: NumpyArray) -> NumpyArray:
    """A copy in Fortran's order, which a routine may overwrite."""
    return np.array(x, order="F")


def workspace(size: Any) -> int:
    """The answer to a routine's workspace query, which comes as a float and may have been rounded down."""
    return int(size.real * (1 + 2.0**-23)) + 1


def with_workspace(name: str, dtype: DType, *arguments: Any, **options: Any) -> Sequence[Any]:
    """The results of a routine that answers its own workspace query, without its work array and status."""
    run = routine(name, dtype)
    size = succeeded(run(*arguments, lwork=-1, **options))[-1][0]
    return succeeded(run(*arguments, lwork=workspace(size), **options))[:-1]


def matrices(name: str, x: Any, square: bool = False) -> Array:
    """`x` as an Array, which must be a stack of floating matrices."""
    x = as_array(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "[..., n, n]" if square else "[..., m, n]"
        raise ValueError(f"{name} needs matrices of shape {wanted}, but got {x.type}. Reshape it.{at(user_source())}")
    if not dtypes.is_inexact(x.dtype):
        raise TypeError(f"{name} needs floating matrices, not {x.type}. Use .astype(float).{at(user_source())}")
    return x


def batch_stacks(primitive: Callable[[], Primitive]) -> Rule:
    """The batch rule of an operation on stacks: the batch is one more leading axis."""

    def batch(operands: Sequence[Array], batched: Batched, **params: Any) -> tuple[list[Array], list[bool]]:
        outputs = primitive().bind(*all_batched(operands, batched), **params)
        return outputs, [True] * len(outputs)

    return batch


def stack_factors(depth: int, operands: Sequence[ArrayType], results: Sequence[ArrayType]) -> Factors:
    """Only the `depth` leading axes can be split."""
    labels = [[*range(depth), *[None] * (type.ndim - depth)] for type in (*operands, *results)]
    return Factors(labels[: len(operands)], labels[len(operands) :])


def matrix_primitive(
    name: str,
    results: Callable[..., Sequence[ArrayType]],
    evaluate_one: Rule,
    *,
    ranks: Sequence[int] = (2,),
    kernel: _lanes.Kernel | None = None,
    is_small: Callable[..., bool] = lambda *_, **__: True,
    converges: bool = False,
    tiled: Rule | None = None,
    finish: Rule = lambda results, operands: results,
    iterative: bool = False,
    **rules: Any,
) -> MatrixPrimitive:
    """Define an operation on stacks, whose operands have `ranks` axes of their own after equal leading ones.

    `results` gives the result types and `evaluate_one` the results for one item of the stack; a LinAlgError there
    gives NaN. `finish` may then rework those of the whole stack. An `iterative` routine never sees NaN or infinity, on
    which it might not end.

    Compiled code runs the `kernel` of `_lanes`, to which a vector is a column, if `is_small` holds for types of the
    shape [count, rows, columns]. That is also the default derivative. One that `converges` runs until all its lanes
    are done. Otherwise the CPU runs `tiled` on operands of that shape, unless it gives NotImplemented.
    """

    @functools.lru_cache(maxsize=256)
    def own_types(*operands: tuple[Shape, DType], **params: Any) -> tuple[Shape, Sequence[ArrayType]]:
        depth = len(operands[0][0]) - ranks[0]
        types = [ArrayType(shape[depth:], dtype) for shape, dtype in operands]
        return operands[0][0][:depth], results(*types, **params)

    @functools.lru_cache(maxsize=256)
    def infer(*types: ArrayType, **params: Any) -> list[ArrayType]:
        if dtypes.is_inexact(types[0].dtype):
            common_dtype(types)
        stacks = {type.shape[: type.ndim - rank] if type.ndim >= rank else None for type, rank in zip(types, ranks)}
        if len(stacks) > 1 or None in stacks:
            raise ValueError(
                f"{list(types)} must have equal leading axes before their last {list(ranks)}. Broadcast them."
            )
        stack, own = own_types(*[(type.shape, type.dtype) for type in types], **params)
        return [type.with_shape(stack + type.shape) for type in own]

    def attempt(operands: Sequence[NumpyArray], own: Sequence[ArrayType], params: dict[str, Any]) -> Sequence[Any]:
        try:
            return evaluate_one(*operands, **params)
        except np.linalg.LinAlgError:
            return [_failed(type) for type in own]

    def careful(operands: Sequence[NumpyArray], own: Sequence[ArrayType], params: dict[str, Any]) -> Sequence[Any]:
        if not all(x.size for x in operands):
            return [_of_nothing(type) for type in own]
        if iterative and not all(np.isfinite(x).all() for x in operands):
            return [_failed(type) for type in own]
        return attempt(operands, own, params)

    def evaluate(*operands: NumpyArray, **params: Any) -> list[NumpyArray]:
        stack, own = own_types(*[(x.shape, x.dtype) for x in operands], **params)
        if not stack:
            return finish(
                [np.asarray(value, type.dtype) for value, type in zip(careful(operands, own, params), own)], operands
            )
        outputs = [np.empty(stack + type.shape, type.dtype) for type in own]
        is_ordinary = all(x.size and (not iterative or np.isfinite(x).all()) for x in operands)
        for place in itertools.product(*map(range, stack)):
            found = (attempt if is_ordinary else careful)([x[place] for x in operands], own, params)
            for output, value in zip(outputs, found):
                output[place] = value
        return finish(outputs, operands)

    def factors(*types: ArrayType, **params: Any) -> Factors:
        return stack_factors(types[0].ndim - ranks[0], types, infer(*types, **params))

    def flattened(operands: Sequence[Any]) -> list[Shape]:
        depth = operands[0].ndim - ranks[0]
        return [(math.prod(x.shape[:depth]), *x.shape[depth:], 1)[:3] for x in operands]

    def on_flat_stacks(function: Rule, operands: Sequence[Array], params: dict[str, Any]) -> Any:
        found, types = function([*map(reshape, operands, flattened(operands))]), [x.type for x in operands]
        if found is NotImplemented:
            return found
        return [reshape(y, type.shape) for y, type in zip(found, infer(*types, **params), strict=True)]

    def suits_kernel(*types: ArrayType, **params: Any) -> bool:
        flat = [type.with_shape(shape) for type, shape in zip(types, flattened(types))]
        is_static = not any(type.is_symbolic for type in types)
        return kernel is not None and is_static and all(type.size for type in types) and is_small(*flat, **params)

    def by_kernel(arrange: Rule, *operands: Array, **params: Any) -> list[Array]:
        assert kernel
        return on_flat_stacks(functools.partial(arrange, functools.partial(kernel, **params)), operands, params)

    def expand_on_cpu(in_loop: bool, *operands: Array, **params: Any) -> Any:
        if suits_kernel(*(x.type for x in operands), **params):
            side = max(max(shape[1:]) for shape in flattened(operands))
            if not converges and side <= (_FUSED_IN_LOOPS if in_loop else _FUSED):
                return by_kernel(_lanes.side_by_side, *operands, **params)
            return by_kernel(functools.partial(_lanes.in_groups, converges=converges), *operands, **params)
        if tiled and all(x.size for x in operands):
            return on_flat_stacks(lambda stacks: tiled(*stacks, **params), operands, params)
        return NotImplemented

    def jvp(primals: Sequence[Array], tangents: Tangents, **params: Any) -> Any:
        if primitive.loops is None:
            raise NotImplementedError(f"{name} has no derivative. Use stop_gradient on its operand.{at(user_source())}")
        if not all(x.size for x in primals):
            return (results := primitive.bind(*primals, **params)), [None] * len(results)
        return push_forward(functools.partial(primitive.loops, **params), primals, tangents)

    rules = {"jvp": jvp, "batch": batch_stacks(lambda: primitive), "factors": factors} | rules
    primitive: MatrixPrimitive = MatrixPrimitive(
        name,
        infer,
        evaluate,
        multiple=True,
        on_host=True,
        borrows=True,
        expand_on_cpu=kernel and expand_on_cpu,
        **rules,
    )
    primitive.loops, primitive.is_small = kernel and functools.partial(by_kernel, _lanes.side_by_side), suits_kernel
    return primitive


def _of_nothing(type: ArrayType) -> NumpyArray:
    """A factor of an empty matrix: the identity, as a matrix or as a permutation."""
    return np.eye(type.shape[0], type.shape[1]) if type.ndim == 2 else np.arange(type.size)


def _failed(type: ArrayType) -> NumpyArray:
    return np.full(type.shape, not_a_number(type.dtype)) if dtypes.is_inexact(type.dtype) else np.arange(type.size)
