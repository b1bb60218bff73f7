"""What operations mean on floats of at most 8 bits and integers of at most 4, eagerly and compiled alike.

An operation either moves the elements, or is computed in float32 or an 8-bit integer and converted back once.
"""

from collections.abc import Sequence

from murni.core import dtypes
from murni.core.array import Array
from murni.core.primitive import Primitive
from murni.core.tracing import EAGER, EagerTrace, Params, under
from murni.core.types import ArrayType
from murni.primitives.arithmetic import clz, population_count, shift_right_arithmetic, shift_right_logical, sub
from murni.primitives.elementwise import and_, bitcast_p, convert, convert_p, xor

# The primitives that only move elements, each with the position at which its indices start.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(["broadcast", "reshape", "transpose", "reverse", "slice", "pad", "concatenate", "window"]),
    **dict.fromkeys(["select", "stop_gradient", "constrain"]),
    **{"gather": 1, "dynamic_slice": 1, "scatter": 2, "dynamic_update_slice": 2},
}


def widen_small(x: Array) -> Array:
    """`x` in an ordinary type, if it has a small one."""
    return convert(x, dtypes.holding(x.dtype), x.type.weak)


def is_computed(primitive: Primitive, types: Sequence[ArrayType], params: Params) -> bool:
    """Whether this operation has a small type, and needs the values of its elements and not just their bytes."""
    if primitive.multiple or primitive is convert_p or primitive is bitcast_p:
        return False
    if primitive.name in _MOVES and params.get("combine", "set") == "set":
        start = _MOVES[primitive.name]
        return start is not None and any(type.is_small for type in types[start:])
    return any(type.is_small for type in types) or params.get("dtype") in dtypes.SMALL


def compute(primitive: Primitive, operands: Sequence[Array], params: Params) -> Array:
    """The operation, by way of wider types."""
    type = primitive.infer(*(x.type for x in operands), **params)
    wide = [*map(widen_small, operands)]
    if params.get("dtype") in dtypes.SMALL:
        params = params | {"dtype": dtypes.SMALL[params["dtype"]]}
    width = dtypes.bits(type.dtype)
    # These four see the bits above a small integer's own, which must be zeros or copies of its top bit.
    if primitive in (shift_right_logical, population_count, clz):
        wide[0] = and_(wide[0], (1 << width) - 1)
    elif primitive is shift_right_arithmetic and dtypes.kind(type.dtype) == "u":
        wide[0] = sub(xor(wide[0], 1 << width - 1), 1 << width - 1)
    result = primitive.bind(*wide, **params)
    return convert(sub(result, 8 - width) if primitive is clz else result, type.dtype, type.weak)


def _eagerly(primitive: Primitive, operands: Sequence[Array], params: Params) -> Array | None:
    if not is_computed(primitive, [x.type for x in operands], params):
        return None
    with under(EAGER):
        return compute(primitive, operands, params)


EagerTrace.on_small_types = staticmethod(_eagerly)
