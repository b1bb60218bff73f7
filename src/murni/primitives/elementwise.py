"""The family of elementwise primitives, which broadcast as in NumPy, and its members that do no arithmetic."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, Concrete, NumpyArray, as_array
from murni.core.dtypes import DType
from murni.core.primitive import Factors, Linear, Primitive, Rule, context, registry
from murni.core.types import ArrayType
from murni.primitives.base import Batched, broadcast_shapes, common_dtype, same_dtype, zero
from murni.primitives.cotangents import Cotangent, Mask
from murni.primitives.shapes import broadcast_to, reshape, unbroadcast

ELEMENTWISE: set[Primitive] = set()


class Elementwise(Primitive):
    """Calling it binds it, with Python numbers allowed among the operands."""

    costly = False  # Whether keeping a result is cheaper than computing it again.
    # The hook that makes symbolic shapes broadcast, if they can. It needs primitives that are built on these.
    align: "staticmethod[[Sequence[Array]], list[Array]]"

    def bind(self, *operands: Any, **params: Any) -> Any:
        try:
            return context.trace.process(self, operands, params)
        except TypeError:
            if not all(isinstance(x, Array) for x in operands) or not any(x.type.is_symbolic for x in operands):
                raise
            if all(map(operator.is_, fitted := self.align(operands), operands)):
                raise
        return context.trace.process(self, fitted, params)

    def __call__(self, *operands: Any, **params: Any) -> Array:
        return self.bind(*same_dtype(*operands), **params)


def elementwise(
    name: str,
    evaluate: Rule,
    kinds: str = "fc",
    *,
    tangents: Sequence[Rule | None] = (),
    cotangents: Sequence[Rule | None] = (),
    scales: bool = False,
    costly: bool = False,
    dtype: Callable[[DType], DType] | None = None,
    infer: Rule | None = None,
    **rules: Any,
) -> Elementwise:
    """Define an elementwise primitive on operands of one dtype, which is of one of `kinds`.

    `tangents[i](tangent, result, *operands)` is operand i's share of the result's tangent, and
    `cotangents[i](cotangent, *operands)` is its cotangent where the operation is linear in it. `scales` says that
    this multiplies by the other operand. `dtype` maps the operands' dtype to the result's.
    """

    def infer_uniform(*types: ArrayType, **_: Any) -> ArrayType:
        shared = common_dtype(types, kinds)
        result = dtype(shared) if dtype else shared
        weak = all(type.weak for type in types) and result != dtypes.bool_
        return ArrayType(broadcast_shapes(*(type.shape for type in types)), result, weak)

    def jvp(primals: Sequence[Array], given: Sequence[Array | None], **params: Any) -> tuple[Array, Array | None]:
        result = primitive.bind(*primals, **params)
        if not dtypes.is_inexact(result.dtype):
            return result, None
        terms = [rule(t, result, *primals, **params) for rule, t in zip(tangents, given) if rule and t is not None]
        return result, broadcast_to(functools.reduce(registry["add"].bind, terms), result.shape) if terms else None

    def transposed(cotangent: Cotangent, *operands: Any, **params: Any) -> list[Cotangent | None]:
        linear = [isinstance(operand, Linear) for operand in operands]
        if (scales and all(linear)) or any(flag and rule is None for flag, rule in zip(linear, cotangents)):
            raise TypeError(f"This use of {name} is not linear, so it has no transpose. Use vjp instead.")
        results: list[Cotangent | None] = []
        for operand, rule in zip(operands, cotangents):
            if rule is None or not isinstance(operand, Linear):
                results.append(None)
                continue
            value = rule(cotangent.value, *operands, **params)
            mask = cotangent.mask
            if scales and mask and not _harmless_factor(name, operands):
                flags = mask.force()
                mask = None if isinstance(flags, Concrete) and flags.buffer.all() else mask
                value = where(flags, value, 0) if mask else value
            results.append(_summed_to(operand.type, value, mask))
        return results

    def batch(operands: Sequence[Array], batched: Batched, **params: Any) -> Array:
        return primitive.bind(*align_batched(operands, batched), **params)

    if cotangents:
        rules = {"masked_transpose": transposed, "transpose": _unmasked(transposed)} | rules
    rules = {"jvp": jvp, "batch": batch, "factors": _factors} | rules
    primitive = Elementwise(name, functools.lru_cache(maxsize=1024)(infer or infer_uniform), evaluate, **rules)
    primitive.costly = costly
    ELEMENTWISE.add(primitive)
    return primitive


def align_batched(operands: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
    """Give batched operands the axes they need for their batch axes to line up in broadcasting."""
    rank = max(x.ndim - flag for x, flag in zip(operands, batched))
    return [
        reshape(x, x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:]) if flag else x
        for x, flag in zip(operands, batched)
    ]


def broadcast_labels(type: ArrayType, shape: Sequence[int]) -> list[int | None]:
    return [axis if size == shape[axis] else None for axis, size in enumerate(type.shape, len(shape) - type.ndim)]


def _factors(*types: ArrayType, **_: Any) -> Factors:
    shape = broadcast_shapes(*(type.shape for type in types))
    return Factors([broadcast_labels(type, shape) for type in types], [range(len(shape))])


def _harmless_factor(name: str, operands: Sequence[Any]) -> bool:
    """Whether zero times, or over, the operand that is not linear is provably zero."""
    factor = next(operand for operand in operands if not isinstance(operand, Linear))
    if not isinstance(factor, Concrete) or factor.size != 1:
        return False
    return bool(np.isfinite(factor.buffer).all()) and (name == "mul" or bool(factor.buffer.all()))


def _summed_to(type: ArrayType, value: Array, mask: Mask | None) -> Cotangent:
    if value.shape == type.shape:
        return Cotangent(value, mask)
    return Cotangent(unbroadcast(value, type.shape), mask and Mask(lambda m: unbroadcast(m, type.shape), mask))


def _unmasked(masked_transpose: Rule) -> Rule:
    def transpose(cotangent: Array, *operands: Any, **params: Any) -> list[Array | None]:
        return [result and result.value for result in masked_transpose(Cotangent(cotangent), *operands, **params)]

    return transpose


def in_float32_if_half(function: Rule) -> Rule:
    def evaluate(*operands: NumpyArray, **params: Any) -> NumpyArray:
        if operands[0].dtype.itemsize == 2 and operands[0].dtype in dtypes.HALVES:
            return function(*(x.astype(np.float32) for x in operands), **params)
        return function(*operands, **params)

    return evaluate


def _to_bool(dtype: DType) -> DType:
    return dtypes.bool_


eq = elementwise("eq", np.equal, "biufc", dtype=_to_bool)
ne = elementwise("ne", np.not_equal, "biufc", dtype=_to_bool)
lt = elementwise("lt", np.less, "biuf", dtype=_to_bool)
le = elementwise("le", np.less_equal, "biuf", dtype=_to_bool)
and_ = elementwise("and", np.bitwise_and, "biu")
or_ = elementwise("or", np.bitwise_or, "biu")
xor = elementwise("xor", np.bitwise_xor, "biu")
not_ = elementwise("not", np.invert, "biu")


def gt(x: Any, y: Any) -> Array:
    return lt(y, x)


def ge(x: Any, y: Any) -> Array:
    return le(y, x)


def select(predicate: Array, on_true: Any, on_false: Any) -> Array:
    """Choose elementwise. The unselected side's cotangent is a plain zero, which an infinite factor turns to NaN."""
    return select_p.bind(as_array(predicate), *same_dtype(on_true, on_false), masks=False)


def where(predicate: Array, on_true: Any, on_false: Any) -> Array:
    """Choose elementwise. The unselected side contributes exactly zero to a gradient."""
    return select_p.bind(as_array(predicate), *same_dtype(on_true, on_false), masks=True)


def _infer_select(predicate: ArrayType, on_true: ArrayType, on_false: ArrayType, masks: bool) -> ArrayType:
    common_dtype([predicate], "b")
    shape = broadcast_shapes(predicate.shape, on_true.shape, on_false.shape)
    return ArrayType(shape, common_dtype([on_true, on_false]), on_true.weak and on_false.weak)


def _jvp_select(primals: Sequence[Array], tangents: Sequence[Array | None], masks: bool) -> tuple[Array, Array]:
    result = select_p.bind(*primals, masks=masks)
    sides = [zero(result.dtype, True) if tangent is None else tangent for tangent in tangents[1:]]
    return result, broadcast_to(select_p.bind(primals[0], *sides, masks=masks), result.shape)


def _transpose_select(cotangent: Cotangent, predicate: Array, *sides: Any, masks: bool) -> list[Cotangent | None]:
    value, nothing = cotangent.value, zero(cotangent.value.dtype, True)

    def side_mask(taken: bool) -> Mask | None:
        if not masks:
            return cotangent.mask
        chosen = Mask(lambda: broadcast_to(predicate if taken else not_(predicate), value.shape))
        return Mask(and_, cotangent.mask, chosen) if cotangent.mask else chosen

    results: list[Cotangent | None] = [None]
    for side, taken in zip(sides, (True, False)):
        if isinstance(side, Linear):
            kept = select_p.bind(predicate, *((value, nothing) if taken else (nothing, value)), masks=masks)
            results.append(_summed_to(side.type, kept, side_mask(taken)))
        else:
            results.append(None)
    return results


select_p = elementwise(
    "select",
    lambda predicate, on_true, on_false, masks: np.where(predicate, on_true, on_false),
    infer=_infer_select,
    jvp=_jvp_select,
    masked_transpose=_transpose_select,
    transpose=_unmasked(_transpose_select),
)


def convert(x: Array, dtype: DType, weak: bool = False) -> Array:
    """`x` in another dtype. Floats saturate to integers, with NaN as 0; complex numbers lose their imaginary part."""
    if x.type.dtype == dtype and x.type.weak == weak:
        return x
    if dtypes.kind(x.dtype) == "c" and dtypes.kind(dtype) != "c":
        x = ne(x, 0) if dtype == dtypes.bool_ else real(x)
    return convert_p.bind(x, dtype=dtype, weak=weak)


def _infer_convert(x: ArrayType, dtype: DType, weak: bool) -> ArrayType:
    if dtypes.key in (x.dtype, dtype):
        raise TypeError("a random key is not a number. Use murni.random.key_data or wrap_key_data.")
    if dtypes.kind(x.dtype) == "c" != dtypes.kind(dtype):
        raise TypeError(f"{x} has no value in {dtypes.name(dtype)}. Take its real part first.")
    return x.with_dtype(dtype, weak)


def _evaluate_convert(x: NumpyArray, dtype: DType, weak: bool) -> NumpyArray:
    if x.dtype == dtype:
        return x
    if x.dtype in dtypes.SMALL:
        x = x.astype(dtypes.SMALL[x.dtype])
    if dtype in dtypes.SMALL:
        if dtypes.kind(x.dtype) == "f" and dtypes.is_integer(dtype):
            x = np.clip(_evaluate_convert(x, dtypes.int8, weak), dtypes.lowest(dtype), dtypes.highest(dtype))
        return (x if x.dtype == dtypes.float64 else x.astype(dtypes.SMALL[dtype])).astype(dtype)
    if x.dtype in dtypes.HALVES or dtype == dtypes.bfloat16:
        x = x.astype(np.float32)
    if not (dtypes.kind(x.dtype) == "f" and dtypes.is_integer(dtype)):
        return x.astype(dtype, copy=False)
    if dtype.kind == "i" and np.abs(x).max(initial=0) < 2.0 ** (8 * dtype.itemsize - 1):
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    high, low = x >= float(limits.max + 1), x <= float(limits.min)
    inside = np.where(high | low | np.isnan(x), 0, x).astype(dtype)
    return np.where(high, dtype.type(limits.max), np.where(low, dtype.type(limits.min), inside))


convert_p = elementwise(
    "convert",
    _evaluate_convert,
    infer=_infer_convert,
    tangents=[lambda t, result, x, dtype, weak: convert(t, dtype, weak)],
    cotangents=[lambda cotangent, x, dtype, weak: convert(cotangent, x.type.dtype, x.type.weak)],
)


def widen(x: Array, dtype: DType, weak: bool = False) -> Array:
    """`convert`, but a value that is float32 only by Murni's choice reaches 64 bits with all its digits."""
    if x.type.dtype not in dtypes.WIDENED or dtype not in dtypes.WIDENED.values():
        return convert(x, dtype, weak)
    return convert(widen_p.bind(x, dtype=dtypes.WIDENED[x.dtype], weak=weak), dtype, weak)


def _conversion(name: str) -> Elementwise:
    primitive: Elementwise = elementwise(
        name,
        _evaluate_convert,
        infer=_infer_convert,
        tangents=[lambda t, result, x, **params: primitive.bind(t, **params)],
        cotangents=[lambda cotangent, x, dtype, weak: convert(cotangent, x.type.dtype, x.type.weak)],
        expand=convert,
    )
    return primitive


widen_p = _conversion("widen")
narrow_p = _conversion("narrow")  # From 64 bits to 32 by Murni's choice, which a later `widen` undoes.


def bitcast(x: Array, dtype: DType) -> Array:
    """The bits of `x` read as another dtype of the same width."""
    return x if x.dtype == dtype else bitcast_p.bind(x, dtype=dtype)


def _infer_bitcast(x: ArrayType, dtype: DType) -> ArrayType:
    if x.dtype.itemsize != dtype.itemsize or {dtypes.kind(x.dtype), dtypes.kind(dtype)} & {"b", "c"}:
        raise TypeError(f"{x} cannot be read as {dtypes.name(dtype)}. Both must be real numbers of one width.")
    return x.with_dtype(dtype)


bitcast_p = elementwise("bitcast", lambda x, dtype: x.view(dtype), infer=_infer_bitcast, has_fixed_width=True)


def _evaluate_complex(re: NumpyArray, im: NumpyArray) -> NumpyArray:
    result = np.empty(np.broadcast_shapes(re.shape, im.shape), np.result_type(re.dtype, np.complex64))
    result.real, result.imag = re, im
    return result


def _complex_dtype(part: DType) -> DType:
    if part in dtypes.NARROW_FLOATS:
        raise TypeError(f"there is no complex type with {part} parts. Convert them to float32.")
    return dtypes.complex64 if part == dtypes.float32 else dtypes.complex128


def _negated(x: Array) -> Array:
    return registry["neg"].bind(x)


real: Elementwise = elementwise(
    "real",
    np.real,
    "c",
    dtype=dtypes.real_part,
    tangents=[lambda t, *_: real(t)],
    cotangents=[lambda cotangent, x: complex_(cotangent, 0)],
)
imag: Elementwise = elementwise(
    "imag",
    np.imag,
    "c",
    dtype=dtypes.real_part,
    tangents=[lambda t, *_: imag(t)],
    cotangents=[lambda cotangent, x: complex_(0, _negated(cotangent))],
)
complex_: Elementwise = elementwise(
    "complex",
    _evaluate_complex,
    "f",
    dtype=_complex_dtype,
    tangents=[lambda t, *_: complex_(t, 0), lambda t, *_: complex_(0, t)],
    cotangents=[lambda cotangent, *_: real(cotangent), lambda cotangent, *_: _negated(imag(cotangent))],
)


def conj(x: Array) -> Array:
    return complex_(real(x), _negated(imag(x))) if dtypes.kind(x.dtype) == "c" else x


stop_gradient = elementwise("stop_gradient", lambda x: x, "biufck", cotangents=[lambda c, x: c], expand=lambda x: x)
