"""Primitives defined in JAX's way, with a table for each kind of rule. One Murni primitive carries them all."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.compat._core import array_type, get_aval
from murni.core import dtypes
from murni.core import primitive as native
from murni.core.array import Array, NumpyArray, adopt, as_array
from murni.core.primitive import Linear, Rule, context
from murni.core.staging import stage
from murni.core.tracing import EAGER, Trace, under
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add
from murni.primitives.base import Batched, broadcast_shapes
from murni.primitives.effects import callback, whole_factors
from murni.primitives.elementwise import align_batched
from murni.primitives.shapes import all_batched, broadcast_to, move_axis, zeros

primitive_jvps: dict[Any, Rule] = {}
primitive_transposes: dict[Any, Rule] = {}
primitive_batchers: dict[Any, Rule] = {}
axis_primitive_batchers: dict[Any, Rule] = {}
fancy_primitive_batchers: dict[Any, Rule] = {}
vmappables: set[type] = set()
_lowerings: dict[Any, Rule] = {}


class Primitive:
    """An operation that a library defines."""

    multiple_results = call_primitive = map_primitive = False
    impl: Rule | None = None
    _abstract: Rule | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def def_impl(self, impl: Rule) -> Rule:
        self.impl = impl
        return impl

    def def_abstract_eval(self, abstract_eval: Rule) -> Rule:
        self._abstract = abstract_eval
        return abstract_eval

    def bind(self, *args: Any, **params: Any) -> Any:
        use = _Use(self, params)
        results = use.run(args) if context.trace is EAGER else _foreign_p.bind(*map(as_array, args), use=use)
        return use.unlisted(results)

    def bind_with_trace(self, trace: Trace, args: Sequence[Any], avals: Any, params: dict[str, Any]) -> Any:
        with under(trace):
            return self.bind(*args, **params)

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return params


@dataclasses.dataclass(eq=False)
class _Use:
    """A library's primitive with its parameters, which need not be hashable."""

    primitive: Primitive
    params: dict[str, Any]

    def __repr__(self) -> str:
        return self.primitive.name

    def listed(self, result: Any) -> list[Any]:
        return list(result) if self.primitive.multiple_results else [result]

    def unlisted(self, results: Sequence[Any]) -> Any:
        return list(results) if self.primitive.multiple_results else results[0]

    def required(self, rule: Rule | None, what: str) -> Rule:
        if rule is None:
            raise NotImplementedError(f"The primitive {self} has no {what} rule. Register one for it.")
        return functools.partial(rule, **self.params)

    def run(self, args: Sequence[Any]) -> list[Any]:
        return self.listed(self.required(self.primitive.impl, "evaluation")(*args))


@dataclasses.dataclass
class Zero:
    """A tangent or cotangent that is known to be zero."""

    aval: Any

    @staticmethod
    def from_primal_value(value: Any) -> "Zero":
        return Zero(get_aval(value).to_tangent_aval())


@dataclasses.dataclass
class UndefinedPrimal:
    """In a transpose rule, an operand in which the operation is linear."""

    aval: Any


def is_undefined_primal(x: Any) -> bool:
    return type(x) is UndefinedPrimal


def instantiate_zeros(tangent: Any) -> Any:
    if type(tangent) is not Zero:
        return tangent
    aval = tangent.aval
    return np.zeros(aval.shape, aval.dtype) if aval.dtype == dtypes.float0 else zeros(array_type(aval))


def _nonzero(tangent: Any) -> Array | None:
    if tangent is None or tangent is Zero or type(tangent) is Zero or getattr(tangent, "dtype", None) == dtypes.float0:
        return None
    tangent = as_array(tangent)
    return tangent if dtypes.is_inexact(tangent.dtype) else None


def _infer(*types: ArrayType, use: _Use) -> list[ArrayType]:
    if use.primitive._abstract is None:
        return stage(lambda *xs: list(map(as_array, use.run(xs))), types, f"the primitive {use}")[0].output_types
    return [array_type(aval) for aval in use.listed(use.primitive._abstract(*map(get_aval, types), **use.params))]


def _evaluate(*buffers: NumpyArray, use: _Use) -> list[NumpyArray]:
    with under(EAGER):
        return [as_array(result).buffer for result in use.run([adopt(buffer) for buffer in buffers])]


def _expand(*operands: Array, use: _Use) -> list[Array]:
    types, lowering = _infer(*(x.type for x in operands), use=use), _lowerings.get(use.primitive)
    if lowering is None:
        return callback(functools.partial(_evaluate, use=use), types, *operands)
    results = [as_array(result) for result in use.listed(lowering(*operands, **use.params))]
    if [x.type.strong for x in results] != [type.strong for type in types]:
        raise TypeError(f"The primitive {use} computes {[x.type for x in results]}, but declares {types}.")
    return results


def _jvp(primals: Sequence[Array], tangents: Sequence[Array | None], use: _Use) -> Any:
    given = [Zero.from_primal_value(x) if t is None else t for x, t in zip(primals, tangents)]
    results, moved = use.required(primitive_jvps.get(use.primitive), "differentiation")(tuple(primals), tuple(given))
    return list(map(as_array, use.listed(results))), list(map(_nonzero, use.listed(moved)))


def _transpose(cotangents: Sequence[Array | None], *operands: Any, use: _Use) -> list[Array | None]:
    types = _infer(*(x.type for x in operands), use=use)
    given = [Zero.from_primal_value(type) if c is None else c for c, type in zip(cotangents, types)]
    arguments = [UndefinedPrimal(get_aval(x.type)) if isinstance(x, Linear) else x for x in operands]
    results = use.required(primitive_transposes.get(use.primitive), "transpose")(use.unlisted(given), *arguments)
    return [None] * len(operands) if results is Zero else list(map(_nonzero, results))


def _batch(operands: Sequence[Array], batched: Batched, use: _Use) -> tuple[list[Array], list[bool]]:
    rule: Any = primitive_batchers.get(use.primitive)
    if use.primitive in axis_primitive_batchers:
        rule = functools.partial(axis_primitive_batchers[use.primitive], batched.size, batched.name, None)
    elif use.primitive in fancy_primitive_batchers:
        rule = functools.partial(fancy_primitive_batchers[use.primitive], batched)
    results, axes = use.required(rule, "batching")(tuple(operands), tuple(0 if flag else None for flag in batched))
    pairs = list(zip(map(as_array, use.listed(results)), use.listed(axes), strict=True))
    return [x if axis is None else move_axis(x, axis, 0) for x, axis in pairs], [axis is not None for _, axis in pairs]


_foreign_p = native.Primitive(
    "foreign",
    infer=_infer,
    evaluate=_evaluate,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    factors=whole_factors(_infer),
    expand=_expand,
    multiple=True,
    has_fixed_width=True,
)


def add_tangents(x: Any, y: Any) -> Any:
    return y if type(x) is Zero else x if type(y) is Zero else add(x, y)


def defjvp2(primitive: Primitive, *rules: Rule | None) -> None:
    """`rules[i](tangent, result, *primals)` is operand i's share of the result's tangent."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        result = primitive.bind(*primals, **params)
        pairs = [(rule, t) for rule, t in zip(rules, tangents) if rule and type(t) is not Zero]
        shares = [rule(t, result, *primals, **params) for rule, t in pairs]
        return result, functools.reduce(add_tangents, shares, Zero.from_primal_value(result))

    primitive_jvps[primitive] = jvp


def defjvp(primitive: Primitive, *rules: Rule | None) -> None:
    """Like `defjvp2`, for rules that do not take the result."""

    def without_result(rule: Rule) -> Rule:
        return lambda tangent, _, *primals, **params: rule(tangent, *primals, **params)

    defjvp2(primitive, *(rule and without_result(rule) for rule in rules))


def deflinear(primitive: Primitive, transpose_rule: Rule) -> None:
    deflinear2(primitive, lambda cotangent, *_, **params: transpose_rule(instantiate_zeros(cotangent), **params))


def deflinear2(primitive: Primitive, transpose_rule: Rule) -> None:
    primitive_jvps[primitive] = lambda primals, tangents, **params: (
        primitive.bind(*primals, **params),
        primitive.bind(*map(instantiate_zeros, tangents), **params),
    )
    primitive_transposes[primitive] = transpose_rule


def defvectorized(primitive: Primitive) -> None:
    def batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
        if None in axes:
            raise ValueError(f"The primitive {primitive} can only be batched over all of its operands at once.")
        return primitive.bind(*args, **params), 0

    primitive_batchers[primitive] = batch


def broadcast(x: Any, sz: int, axis: int, mesh_axis: Any = None) -> Array:
    return move_axis(all_batched([as_array(x)], Batched([False], sz, None))[0], 0, axis)


def bdim_at_front(x: Any, bdim: int | None, size: int, mesh_axis: Any = None) -> Array:
    return broadcast(x, size, 0) if bdim is None else move_axis(as_array(x), bdim, 0)


def defbroadcasting(primitive: Primitive) -> None:
    def batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
        operands = align_batched(args, [axis is not None for axis in axes])
        shape = broadcast_shapes(*(x.shape for x in operands))
        results = primitive.bind(*(broadcast_to(x, shape) if x.ndim else x for x in operands), **params)
        return results, [0] * len(results) if primitive.multiple_results else 0

    primitive_batchers[primitive] = batch


def register_vmappable(data_type: type, *rules: Any) -> None:
    """`vmap` then refuses this type, rather than map it as an ordinary tree."""
    vmappables.add(data_type)


@dataclasses.dataclass
class lower_fun:
    """A lowering that is written in array operations."""

    fun: Rule
    multiple_results: bool = True


def register_lowering(prim: Any, rule: Any, platform: str | None = None, **_: Any) -> Any:
    """Compiled code inlines a `lower_fun`. Murni reads no MLIR, so for any other rule it calls the primitive's impl."""
    if isinstance(rule, lower_fun) and (platform == "cpu" or (platform is None and prim not in _lowerings)):
        _lowerings[prim] = rule.fun
    return rule


def apply_primitive(prim: Primitive, *args: Any, **params: Any) -> Any:
    """An impl that runs the primitive's lowering."""
    return _Use(prim, params).required(_lowerings.get(prim), "lower_fun lowering")(*map(as_array, args))
