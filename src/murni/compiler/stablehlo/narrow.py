"""Products of narrow operands. A graph widens them first, but a library is fast only if it is handed them narrow."""

import functools
from collections.abc import Callable, Sequence

from murni.compiler.stablehlo.barriers import VIEWS
from murni.compiler.stablehlo.lowering import Lowering
from murni.compiler.stablehlo.writing import Value
from murni.core import dtypes
from murni.primitives.arithmetic import add, mul
from murni.primitives.elementwise import bitcast_p, convert_p, xor
from murni.primitives.slicing import pad_p

_BYTES = (dtypes.int8, dtypes.uint8, dtypes.bool_)
# The types of product that narrow operands can give. One of integers wraps, so it may be cut from an int32.
_WIDER = {
    **dict.fromkeys(_BYTES, (dtypes.int16, dtypes.uint16, dtypes.int32, dtypes.uint32)),
    **dict.fromkeys(dtypes.HALVES, (dtypes.float32,)),
    dtypes.int16: (dtypes.int32,),
}


def narrowed(lower: Lowering, x: Value, y: Value) -> tuple[Value, Value]:
    """The operands of a product as they were before they were widened, if devices multiply those types together."""
    a, b = _unwidened(lower, x), _unwidened(lower, y)
    return (a, b) if a.dtype == b.dtype or are_bytes(a, b) else (x, y)


def are_bytes(*operands: Value) -> bool:
    return all(x.dtype in _BYTES for x in operands)


def _unwidened(lower: Lowering, x: Value) -> Value:
    if x.operation == "convert" and x.dtype in _WIDER.get(x.inputs[0].dtype, ()):
        return x.inputs[0]
    if x.primitive not in VIEWS or (x.primitive is pad_p and not x.operands[1].is_zero):
        return x
    if (inner := _unwidened(lower, x.operands[0])) is x.operands[0]:
        return x
    return lower.apply(x.primitive, inner, *[lower.constant(0, inner.dtype)] * (x.primitive is pad_p), **x.params)


def of_bytes(
    lower: Lowering,
    product: Callable[[Value, Value], Value],
    operands: Sequence[Value],
    shapes: Sequence[Sequence[int]],
) -> Value:
    """The `product` in int32 of any bytes, from products of signed ones, which are all that libraries have.

    An unsigned byte is a signed one plus 128. `shapes` are the operands', with 1 for each axis along which the product
    of a constant operand would only repeat.
    """
    parts = []
    for x, shape in zip(operands, shapes):
        if x.dtype == dtypes.uint8:
            signed = lower.apply(bitcast_p, lower.apply(xor, x, lower.constant(128, x.dtype)), dtype=dtypes.int8)
            parts.append([(1, signed), (128, lower.broadcast(lower.constant(1, dtypes.int8), shape))])
        else:
            parts.append([(1, lower.apply(convert_p, x, dtype=dtypes.int8, weak=False))])
    terms = [
        lower.apply(mul, product(x, y), lower.constant(a * b, dtypes.int32)) if a * b > 1 else product(x, y)
        for a, x in parts[0]
        for b, y in parts[1]
    ]
    return functools.reduce(functools.partial(lower.apply, add), terms)
