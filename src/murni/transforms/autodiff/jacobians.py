"""Whole Jacobians and Hessians, by batching derivatives over a basis."""

import itertools
from collections.abc import Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, type_of
from murni.core.skeleton import Skeleton, split
from murni.core.tree import tree_map
from murni.primitives.arithmetic import add
from murni.primitives.elementwise import convert, eq
from murni.primitives.shapes import iota, reshape, zeros
from murni.primitives.slicing import slice_axis
from murni.transforms.arguments import Function, like
from murni.transforms.autodiff.gradients import focus, jvp, require_inexact, vjp
from murni.transforms.batching.vmap import vmap


def _starts(arrays: Sequence[Array]) -> list[int]:
    return [0, *itertools.accumulate(array.size for array in arrays)]


def _basis(arrays: Sequence[Array], skeleton: Skeleton) -> Any:
    """A batch of trees like `arrays`, each with a single one in it."""
    starts, pieces = _starts(arrays), []
    for array, start in zip(arrays, starts):
        grid = (starts[-1], array.size)
        ones = eq(iota(dtypes.int32, grid, 0), add(iota(dtypes.int32, grid, 1), start))
        pieces.append(reshape(convert(ones, array.dtype), (starts[-1], *array.shape)))
    return skeleton.fill(pieces, keep_statics=False)


def _unstack(stacked: Array, axis: int, arrays: Sequence[Array], skeleton: Skeleton) -> Any:
    """`stacked` cut along `axis`, which runs over a basis, into a tree like `arrays`."""
    before, after = stacked.shape[:axis], stacked.shape[axis + 1 :]
    pieces = [
        reshape(slice_axis(stacked, axis, start, start + array.size), (*before, *array.shape, *after))
        for array, start in zip(arrays, _starts(arrays))
    ]
    return skeleton.fill(pieces, keep_statics=False)


def _require_kind(arrays: Sequence[Array], holomorphic: bool, name: str, what: str) -> None:
    for array in arrays:
        if dtypes.kind(array.dtype) != "fc"[holomorphic]:
            raise TypeError(
                f"{name} with holomorphic={holomorphic} requires {'complex' if holomorphic else 'real floating'} "
                f"{what}, but got {array.type}. Convert it, or use jvp or vjp."
            )


def _is_float0(value: Any) -> bool:
    return getattr(value, "dtype", None) is dtypes.float0


def jacfwd(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """A function that gives the Jacobian of `fun` a column at a time, which suits few inputs."""

    @like(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        focused, chosen = focus(fun, argnums, args, kwargs)
        inputs, skeleton = split(chosen[0] if isinstance(argnums, int) else chosen)
        _require_kind(inputs, holomorphic, "jacfwd", "inputs")

        def column(tangent: Any) -> tuple[Any, ...]:
            return jvp(focused, chosen, (tangent,) if isinstance(argnums, int) else tangent, has_aux)[1:]

        batch = vmap(column, out_axes=(-1, None)[: 1 + has_aux], axis_size=_starts(inputs)[-1])
        columns, *aux = batch(_basis(inputs, skeleton))
        outputs, results = split(columns)
        blocks = results.fill(_unstack(output, output.ndim - 1, inputs, skeleton) for output in outputs)
        return (blocks, *aux) if has_aux else blocks

    return jacobian


def jacrev(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """A function that gives the Jacobian of `fun` a row at a time, which suits few outputs."""

    @like(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        focused, chosen = focus(fun, argnums, args, kwargs)
        if not allow_int:
            require_inexact(chosen, "jacrev")
        value, pull, *aux = vjp(focused, *chosen, has_aux=has_aux)
        outputs, results = split(value)
        _require_kind(outputs, holomorphic, "jacrev", "outputs")
        starts = _starts(outputs)

        def row(cotangent: Any) -> Any:  # As in JAX, the blocks of an integer input are zeros of its own dtype.
            found = pull.apply([cotangent], is_selection=starts[-1] > 1)
            return (
                tree_map(lambda x, g: zeros(type_of(x)) if _is_float0(g) else g, chosen, found) if allow_int else found
            )

        rows = vmap(row, axis_size=starts[-1])(_basis(outputs, results))
        inputs, skeleton = split(rows[0] if isinstance(argnums, int) else rows)
        blocks = results.fill(
            (
                skeleton.fill(reshape(slice_axis(x, 0, start, start + y.size), y.shape + x.shape[1:]) for x in inputs)
                for y, start in zip(outputs, starts)
            ),
            keep_statics=False,
        )
        return (blocks, *aux) if has_aux else blocks

    return jacobian


def hessian(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """A function that gives the second derivatives of `fun`, by forward mode over reverse mode."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
