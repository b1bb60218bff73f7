"""The derivatives and batches of an `eager_call`: other such calls, which transform the function as it runs."""

import functools
from collections.abc import Sequence
from typing import Any

from murni.compiler.padding.host import EagerFunction, eager_call_p
from murni.core import dtypes
from murni.core.array import Array
from murni.core.lists import cut, drop, keep, merge, present, spread
from murni.core.types import ArrayType
from murni.primitives.base import Batched
from murni.primitives.control import stacked
from murni.primitives.shapes import reshape, zeros
from murni.primitives.slicing import concatenate, slice_axis
from murni.transforms.autodiff.backward import linear_flags
from murni.transforms.autodiff.forward import Tangents
from murni.transforms.autodiff.gradients import jvp, vjp

Types = tuple[ArrayType, ...]


def _restricted(function: EagerFunction, varying: list[bool], fixed: Sequence[Array], wanted: list[bool]) -> Any:
    return lambda *own: keep(function(*merge(varying, own, fixed)), wanted)


def _pushed(function: EagerFunction, moving: list[bool], wanted: list[bool], *values: Array) -> list[Array]:
    primals, tangents = cut(values, len(moving))
    return jvp(_restricted(function, moving, drop(primals, moving), wanted), keep(primals, moving), tangents)[1]


def _jvp(primals: Sequence[Array], tangents: Tangents, function: EagerFunction, types: Types) -> Any:
    moving, wanted = [*present(tangents)], [dtypes.is_inexact(type.dtype) for type in types]
    pushed = functools.partial(_pushed, function, moving, wanted)
    moved = eager_call_p.bind(*primals, *keep(tangents, moving), function=pushed, types=tuple(keep(types, wanted)))
    return eager_call_p.bind(*primals, function=function, types=types), spread(wanted, moved)


def _transpose(cotangents: Tangents, *operands: Any, function: EagerFunction, types: Types) -> Any:
    linear, wanted = linear_flags(operands), [*present(cotangents)]
    goals = tuple(x.type.strong for x in keep(operands, linear))

    def pulled(*values: Array) -> list[Array]:
        origin, fixed, given = cut(values, len(goals), linear.count(False))
        return [*vjp(_restricted(function, linear, fixed, wanted), *origin)[1](list(given))]

    given = [*map(zeros, goals), *drop(operands, linear), *keep(cotangents, wanted)]
    return spread(linear, eager_call_p.bind(*given, function=pulled, types=goals))


def _batch(operands: Sequence[Array], batched: Batched, function: EagerFunction, types: Types) -> Any:
    flags, stacks = list(batched), tuple(stacked(type, batched.size) for type in types)

    def example(values: Sequence[Array], n: int) -> list[Array]:
        own = [reshape(slice_axis(x, 0, n, n + 1), x.shape[1:]) if flag else x for x, flag in zip(values, flags)]
        return [reshape(x, (1, *x.shape)) for x in function(*own)]

    def each(*values: Array) -> list[Array]:
        examples = [example(values, n) for n in range(keep(values, flags)[0].shape[0])]
        return [concatenate(parts, 0) for parts in zip(*examples)]

    results = map(zeros, stacks) if batched.size == 0 else eager_call_p.bind(*operands, function=each, types=stacks)
    return [*results], [True] * len(types)


eager_call_p.define(jvp=_jvp, transpose=_transpose, batch=_batch)
