"""Complex numbers become pairs of real ones, so that no later stage knows them.

Within a graph a value is its two parts. Where it crosses a boundary, such as an argument or a loop's carry, it is
one real array with a last axis of two, which is how complex arrays lie in memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.compiler.closing import constant_p, host_effect_p, host_p
from murni.core import dtypes
from murni.core.array import Array, Concrete, adopt
from murni.core.graph import Graph, Op, all_ops, map_subgraphs
from murni.core.primitive import registry
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives import transcendental as real
from murni.primitives.arithmetic import abs_, add, div, max_, min_, mul, neg, sub
from murni.primitives.base import broadcast_shapes
from murni.primitives.control import scan_p
from murni.primitives.elementwise import and_, bitcast, convert, eq, ge, lt, ne, or_, select
from murni.primitives.indexing import gather, scatter
from murni.primitives.shapes import broadcast_to, full, reshape
from murni.primitives.slicing import concatenate, pad_axis, slice_axis


class Pair(NamedTuple):
    re: Any
    im: Any

    def map(self, function: Callable[[Array], Array]) -> "Pair":
        return Pair(function(self.re), function(self.im))


def _is_complex(type: ArrayType) -> bool:
    return type.dtype.kind == "c"


def real_type(type: ArrayType) -> ArrayType:
    return ArrayType((*type.shape, 2), dtypes.real_part(type.dtype)) if _is_complex(type) else type


def split_complex(graph: Graph) -> Graph:
    types = [*graph.input_types, *graph.output_types]
    types += [atom.type for op in all_ops(graph) for atom in (*op.inputs, *op.outputs)]
    if not any(map(_is_complex, types)):
        return graph

    def function(*arguments: Array) -> list[Array]:
        results = graph.run([_unpacked(x, type) for x, type in zip(arguments, graph.input_types)], _apply)
        return [_packed(_parts(result)) for result in results]

    return graph_of(function, [real_type(type) for type in graph.input_types])


def _parts(x: Any) -> Any:
    if isinstance(x, Concrete) and _is_complex(x.type):
        return Pair(adopt(x.buffer.real.copy()), adopt(x.buffer.imag.copy()))
    return x


def _packed(x: Any) -> Array:
    return concatenate([reshape(part, (*part.shape, 1)) for part in x], x.re.ndim) if isinstance(x, Pair) else x


def _unpacked(x: Array, type: ArrayType) -> Any:
    return Pair(*(reshape(slice_axis(x, type.ndim, n, n + 1), type.shape) for n in (0, 1))) if _is_complex(type) else x


def _apply(op: Op, operands: list[Any]) -> Sequence[Any]:
    primitive, operands, params = op.primitive, [_parts(x) for x in operands], op.params
    if primitive.multiple or primitive is constant_p:
        if primitive is constant_p:
            params = params | {"type": real_type(params["type"])}
        elif primitive in (host_p, host_effect_p):
            params = params | {"types": tuple(map(real_type, params["types"]))}
        results = primitive.bind(*map(_packed, operands), **map_subgraphs(params, split_complex))
        return [_unpacked(x, var.type) for x, var in zip(results if primitive.multiple else [results], op.outputs)]
    if not any(isinstance(x, Pair) for x in operands) and not _is_complex(op.output.type):
        return op.apply(operands)
    combines = params.get("kind") or params.get("combine")
    rule = _RULES.get(f"{primitive.name} {combines}") or _RULES.get(primitive.name)
    if rule:
        result = rule(*operands, **params)
    else:  # The operation is linear over the reals, or only moves elements.
        result = Pair(
            *(primitive.bind(*(x[n] if isinstance(x, Pair) else x for x in operands), **params) for n in (0, 1))
        )
    shape = op.output.type.shape
    return [result.map(lambda part: broadcast_to(part, shape)) if isinstance(result, Pair) else result]


def _times(z: Pair, w: Pair, multiply: Callable[..., Array] = mul) -> Pair:
    return Pair(sub(multiply(z.re, w.re), multiply(z.im, w.im)), add(multiply(z.re, w.im), multiply(z.im, w.re)))


def _over(z: Pair, w: Pair) -> Pair:
    """Smith's division, which avoids the overflow of |w| squared."""
    flat = ge(abs_(w.re), abs_(w.im))
    large, small = select(flat, w.re, w.im), select(flat, w.im, w.re)
    ratio = select(eq(large, 0), 0, div(small, large))
    scale, first, second = add(large, mul(small, ratio)), select(flat, z.re, z.im), select(flat, z.im, z.re)
    im = div(sub(second, mul(first, ratio)), scale)
    return Pair(div(add(first, mul(second, ratio)), scale), select(flat, im, neg(im)))


def _modulus(z: Pair) -> Array:
    large, small = max_(abs_(z.re), abs_(z.im)), min_(abs_(z.re), abs_(z.im))
    ratio = div(small, large)
    finite = select(eq(large, 0), 0, mul(large, real.sqrt(add(mul(ratio, ratio), 1))))
    return select(or_(eq(abs_(z.re), math.inf), eq(abs_(z.im), math.inf)), math.inf, finite)


def _with_sign(x: Array, source: Array) -> Array:
    negative = lt(bitcast(source, dtypes.int32 if source.itemsize == 4 else dtypes.int64), 0)
    return select(negative, neg(abs_(x)), abs_(x))


def _scaled(scale: Array, factor: Array) -> Array:
    """A product in which a factor of exactly zero wins over an infinite scale."""
    return select(eq(factor, 0), factor, mul(scale, factor))


def _exp(z: Pair) -> Pair:
    return Pair(mul(real.exp(z.re), real.cos(z.im)), _scaled(real.exp(z.re), real.sin(z.im)))


def _expm1(z: Pair) -> Pair:
    half = real.sin(mul(z.im, 0.5))
    return Pair(sub(mul(real.expm1(z.re), real.cos(z.im)), mul(mul(half, half), 2)), _exp(z).im)


def _log(z: Pair) -> Pair:
    return Pair(real.log(_modulus(z)), real.atan2(z.im, z.re))


def _log1p(z: Pair) -> Pair:
    far = _log(Pair(add(z.re, 1), z.im))
    near = mul(real.log1p(add(mul(z.re, add(z.re, 2)), mul(z.im, z.im))), 0.5)
    return Pair(select(lt(_modulus(z), 0.5), near, far.re), far.im)


def _sqrt(z: Pair) -> Pair:
    large = real.sqrt(add(mul(_modulus(z), 0.5), mul(abs_(z.re), 0.5)))
    small, right = select(eq(large, 0), 0, div(abs_(z.im), mul(large, 2))), ge(z.re, 0)
    return Pair(select(right, large, small), _with_sign(select(right, small, large), z.im))


def _one(z: Pair) -> Pair:
    return Pair(full((), 1, z.re.dtype), full((), 0, z.re.dtype))


def _shift(z: Pair, by: float) -> Pair:
    return Pair(add(z.re, by), z.im)


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i f(iz), which turns a hyperbolic function into its circular twin, and back."""
    return lambda z: Pair((w := function(Pair(neg(z.im), z.re))).im, neg(w.re))


def _sinh(z: Pair) -> Pair:
    return Pair(mul(real.sinh(z.re), real.cos(z.im)), _scaled(real.cosh(z.re), real.sin(z.im)))


def _cosh(z: Pair) -> Pair:
    return Pair(mul(real.cosh(z.re), real.cos(z.im)), _scaled(real.sinh(z.re), real.sin(z.im)))


def _tanh(z: Pair) -> Pair:
    t, u = real.tanh(z.re), real.tan(z.im)
    scale, secant = add(mul(mul(t, u), mul(t, u)), 1), div(1, real.cosh(z.re))
    return Pair(div(mul(t, add(mul(u, u), 1)), scale), div(mul(u, mul(secant, secant)), scale))


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
def _asin(z: Pair) -> Pair:
    minus, plus = _sqrt(_shift(z.map(neg), 1)), _sqrt(_shift(z, 1))
    return Pair(real.atan2(z.re, _times(minus, plus).re), real.asinh(_times(Pair(minus.re, neg(minus.im)), plus).im))


def _acos(z: Pair) -> Pair:
    minus, plus = _sqrt(_shift(z.map(neg), 1)), _sqrt(_shift(z, 1))
    return Pair(mul(real.atan2(minus.re, plus.re), 2), real.asinh(_times(Pair(plus.re, neg(plus.im)), minus).im))


def _acosh(z: Pair) -> Pair:
    minus, plus = _sqrt(_shift(z, -1)), _sqrt(_shift(z, 1))
    return Pair(real.asinh(_times(Pair(minus.re, neg(minus.im)), plus).re), mul(real.atan2(minus.im, plus.re), 2))


def _atanh(z: Pair) -> Pair:
    return Pair(*(mul(sub(a, b), 0.5) for a, b in zip(_log1p(z), _log1p(z.map(neg)))))


def _is_zero(z: Pair) -> Array:
    return and_(eq(z.re, 0), eq(z.im, 0))


def _pow(z: Pair, w: Pair) -> Pair:
    vanishes, usual = and_(_is_zero(z), lt(0, w.re)), _exp(_times(w, _log(z)))
    return Pair(*(select(_is_zero(w), one, select(vanishes, 0, part)) for part, one in zip(usual, _one(z))))


def _convert(x: Any, dtype: Any, weak: bool) -> Pair:
    part = dtypes.real_part(dtype)
    return x.map(lambda v: convert(v, part)) if isinstance(x, Pair) else Pair(convert(x, part), full((), 0, part))


def _running_product(z: Pair, kind: str, axis: int, reverse: bool) -> Pair:
    for step in range(max(z.re.shape[axis] - 1, 0).bit_length()):
        shift = (-1 if reverse else 1) << step
        z = _times(z, Pair(pad_axis(z.re, 1, axis, shift, -shift), pad_axis(z.im, 0, axis, shift, -shift)))
    return z


def _product(z: Pair, kind: str, axes: Sequence[int]) -> Pair:
    for axis in sorted(axes, reverse=True):
        shape = z.re.shape
        z = Pair(pad_axis(z.re, 1, axis, 0, 1), pad_axis(z.im, 0, axis, 0, 1))  # So that an empty product is one.
        z = _running_product(z, kind, axis, reverse=True)
        z = Pair(*(reshape(slice_axis(part, axis, 0, 1), shape[:axis] + shape[axis + 1 :]) for part in z))
    return z


def _scatter_product(z: Pair, updates: Pair, *indices: Array, axes: Sequence[int], combine: str, unique: bool) -> Pair:
    """A loop over the updates, as each must see the products before it."""
    grid = broadcast_shapes(*(index.shape for index in indices))
    count = math.prod(grid)
    sequences = [reshape(part, (count, *part.shape[len(grid) :])) for part in updates]
    sequences += [reshape(broadcast_to(index, grid), (count,)) for index in indices]

    def step(re: Array, im: Array, by_re: Array, by_im: Array, *place: Array) -> list[Array]:
        product = _times(Pair(gather(re, place, axes), gather(im, place, axes)), Pair(by_re, by_im))
        return [scatter(old, new, place, axes) for old, new in zip((re, im), product)]

    body = graph_of(step, [z.re.type, z.im.type, *(x.type.with_shape(x.shape[1:]) for x in sequences)])
    return Pair(*scan_p.bind(*z, *sequences, body=body, constants=0, carries=2, length=count, reverse=False))


_RULES: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "complex": Pair,
    "convert": _convert,
    "iota": lambda dtype, size: _convert(registry["iota"].bind(dtype=dtypes.real_part(dtype), size=size), dtype, False),
    "eq": lambda z, w: and_(eq(z.re, w.re), eq(z.im, w.im)),
    "ne": lambda z, w: or_(ne(z.re, w.re), ne(z.im, w.im)),
    "mul": _times,
    "div": _over,
    "dot": lambda z, w, labels: _times(z, w, lambda x, y: registry["dot"].bind(x, y, labels=labels)),
    "abs": _modulus,
    "sign": lambda z: z.map(lambda part: select(_is_zero(z), part, div(part, _modulus(z)))),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _over(_one(z), _sqrt(z)),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "logistic": lambda z: _over(_one(z), _shift(_exp(z.map(neg)), 1)),
    "pow": _pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda z: _cosh(Pair(neg(z.im), z.re)),
    "tan": _turned(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _turned(_atanh),
    "asinh": _turned(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "reduce prod": _product,
    "cumulative prod": _running_product,
    "scatter mul": _scatter_product,
}
