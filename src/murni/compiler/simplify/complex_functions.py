"""Arithmetic and elementary functions of complex numbers, in terms of their real and imaginary parts.

Each part is accurate on its own, however much smaller than the other it is. The sign of a zero picks the side of a
branch cut, and infinite operands give the values of C99.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import Array
from murni.primitives import transcendental as real
from murni.primitives.arithmetic import abs_, add, div, fma, is_finite, max_, min_, mul, neg, rounded, sign, sub
from murni.primitives.elementwise import and_, bitcast, eq, ge, gt, lt, ne, not_, or_, select
from murni.primitives.shapes import full

_LOG_2 = math.log(2)
_FAR = 1e9  # Beyond this, 1 + x * x rounds to x * x.


class Pair(NamedTuple):
    re: Any
    im: Any

    def map(self, function: Callable[[Array], Array]) -> "Pair":
        return Pair(function(self.re), function(self.im))


class Real(Pair):
    """A pair whose imaginary part is known to be zero."""


def _choose(condition: Array, on_true: Pair, on_false: Pair) -> Pair:
    return Pair(*(select(condition, a, b) for a, b in zip(on_true, on_false)))


def _square(x: Array) -> Array:
    return mul(x, x)


def _is_infinite(x: Array) -> Array:
    return eq(abs_(x), math.inf)


def _has_infinity(z: Pair) -> Array:
    return or_(_is_infinite(z.re), _is_infinite(z.im))


def _is_zero(z: Pair) -> Array:
    return and_(eq(z.re, 0), eq(z.im, 0))


def _with_sign(x: Array, source: Array) -> Array:
    negative = lt(bitcast(source, dtypes.int32 if source.itemsize == 4 else dtypes.int64), 0)
    return select(negative, neg(abs_(x)), abs_(x))


def _scaled(scale: Array, factor: Array) -> Array:
    """A product in which a factor of exactly zero wins over an infinite scale."""
    return select(eq(factor, 0), factor, mul(scale, factor))


def _larger(z: Pair) -> Array:
    return max_(abs_(z.re), abs_(z.im))


def _rescaling(z: Pair, root: int = 1) -> Array:
    """A power of four, or its `root`, that moves `z` away from both ends of the range."""
    info, size = np.finfo(z.re.dtype), _larger(z)
    small = select(lt(size, float(info.tiny) * 2**54), 2.0 ** (54 // root), full((), 1, size.dtype))
    return select(gt(size, float(info.max) / 4), 0.5 ** (2 // root), small)


def _one(z: Pair) -> Pair:
    return Pair(full((), 1, z.re.dtype), full((), 0, z.re.dtype))


def _shift(z: Pair, by: float) -> Pair:
    return Pair(add(z.re, by), z.im)


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i f(iz), which turns a hyperbolic function into its circular twin, and back."""
    return lambda z: Pair((w := function(Pair(neg(z.im), z.re))).im, neg(w.re))


def times(z: Pair, w: Pair, multiply: Callable[..., Array] = mul) -> Pair:
    return Pair(sub(multiply(z.re, w.re), multiply(z.im, w.im)), add(multiply(z.re, w.im), multiply(z.im, w.re)))


def _over(z: Pair, w: Pair) -> Pair:
    """Smith's division, which avoids the overflow of |w| squared."""
    if isinstance(w, Real):
        ratio, scale = select(lt(w.re, 0), neg(w.im), w.im), add(w.re, w.im)  # The zeros keep their signs as below.
        return Pair(div(add(z.re, mul(z.im, ratio)), scale), div(sub(z.im, mul(z.re, ratio)), scale))
    largest = float(np.finfo(w.re.dtype).max)
    shrink = select(gt(max_(_larger(z), _larger(w)), largest / 2), 0.5, _one(w).re)
    z, w = (v.map(lambda part: mul(part, shrink)) for v in (z, w))
    flat = ge(abs_(w.re), abs_(w.im))
    large, small = select(flat, w.re, w.im), select(flat, w.im, w.re)
    ratio = select(or_(_is_zero(w), _is_infinite(small)), 0, div(small, large))
    scale, first, second = add(large, _scaled(small, ratio)), select(flat, z.re, z.im), select(flat, z.im, z.re)
    im = div(sub(second, mul(first, ratio)), scale)
    return Pair(div(add(first, mul(second, ratio)), scale), select(flat, im, neg(im)))


def _modulus(z: Pair) -> Array:
    large, small = _larger(z), min_(abs_(z.re), abs_(z.im))
    finite = select(eq(large, 0), 0, mul(large, real.sqrt(add(_square(div(small, large)), 1))))
    return select(_has_infinity(z), math.inf, finite)


def _sign(z: Pair) -> Pair:
    w = z.map(lambda part: mul(part, _rescaling(z)))

    def share(own: Array, other: Array) -> Array:
        return select(and_(_is_infinite(own), is_finite(other)), sign(own), div(own, _modulus(w)))

    return _choose(_is_zero(z), z, Pair(share(w.re, w.im), share(w.im, w.re)))


def _grown(overflows: Array, size: Array, root: Array, factor: Array) -> Array:
    """size * factor. Where `size` overflows, the product may not, and is taken from the fourth `root` of `size`."""
    far = mul(mul(mul(mul(root, factor), root), root), root)
    return select(eq(factor, 0), factor, select(overflows, far, mul(size, factor)))


def _exp(z: Pair) -> Pair:
    overflows = gt(z.re, math.floor(math.log(np.finfo(z.re.dtype).max)))
    size = real.exp(select(overflows, mul(z.re, 0.25), z.re))
    usual = Pair(real.cos(z.im), real.sin(z.im)).map(lambda factor: _grown(overflows, size, size, factor))
    return _choose(and_(_is_infinite(z.re), not_(is_finite(z.im))), Pair(size, mul(size, 0)), usual)


def _expm1(z: Pair) -> Pair:
    near = sub(mul(real.expm1(z.re), real.cos(z.im)), mul(_square(real.sin(mul(z.im, 0.5))), 2))
    far = _exp(z)
    return Pair(select(lt(abs_(z.re), 1), near, sub(far.re, 1)), far.im)


def _plus_squares(start: Array, z: Pair) -> Array:
    """start + |z| ** 2, without the rounding of the squares, which may be most of the result."""
    large, small = _larger(z), min_(abs_(z.re), abs_(z.im))
    first, second = rounded(_square(large)), rounded(_square(small))
    partial = add(start, first)
    taken = sub(partial, start)
    lost = add(sub(start, sub(partial, taken)), sub(first, taken))
    return add(add(partial, second), add(lost, add(fma(large, large, neg(first)), fma(small, small, neg(second)))))


def _log_modulus(z: Pair) -> Array:
    large, small = _larger(z), min_(abs_(z.re), abs_(z.im))
    near_one = and_(gt(large, 0.5), lt(large, 2))
    excess = select(near_one, _plus_squares(neg(_one(z).re), z), select(eq(large, 0), 0, _square(div(small, large))))
    usual = add(real.log(select(near_one, 1, large)), mul(real.log1p(excess), 0.5))
    return select(_has_infinity(z), math.inf, usual)


def _log(z: Pair) -> Pair:
    return Pair(_log_modulus(z), real.atan2(z.im, z.re))


def _log1p(z: Pair) -> Pair:
    far, near = _log(_shift(z, 1)), mul(real.log1p(_plus_squares(mul(z.re, 2), z)), 0.5)
    return Pair(select(and_(lt(abs_(z.re), 0.5), lt(abs_(z.im), 2)), near, far.re), far.im)


def _sqrt(z: Pair) -> Pair:
    w = z.map(lambda part: mul(part, _rescaling(z)))
    large = div(real.sqrt(mul(add(_modulus(w), abs_(w.re)), 0.5)), _rescaling(z, 2))
    small, right = select(eq(large, 0), 0, div(abs_(z.im), mul(large, 2))), ge(z.re, 0)
    large, small = (select(_is_infinite(z.im), math.inf, part) for part in (large, small))
    return Pair(select(right, large, small), _with_sign(select(right, small, large), z.im))


def _logistic(z: Pair) -> Pair:
    negative = lt(z.re, 0)
    small = _exp(_choose(negative, z, z.map(neg)))
    return _over(_choose(negative, small, _one(z)), _shift(small, 1))


def _hyperbolic(z: Pair, odd: bool) -> Pair:
    """sinh if `odd`, and else cosh."""
    root, cosh = mul(real.exp(mul(abs_(z.re), 0.25)), 0.5**0.25), real.cosh(z.re)

    def sinh_times(factor: Array) -> Array:
        product = _grown(_is_infinite(cosh), real.sinh(abs_(z.re)), root, mul(factor, _with_sign(_one(z).re, z.re)))
        return select(and_(eq(z.re, 0), ne(factor, factor)), z.re, product)

    def cosh_times(factor: Array) -> Array:
        return _grown(_is_infinite(cosh), cosh, root, factor)

    first, second = (sinh_times, cosh_times) if odd else (cosh_times, sinh_times)
    aimless = and_(_is_infinite(z.re), not_(is_finite(z.im)))
    return Pair(select(aimless, math.inf, first(real.cos(z.im))), second(real.sin(z.im)))


def _tanh(z: Pair) -> Pair:
    t, u = real.tanh(z.re), real.tan(select(and_(_is_infinite(z.re), not_(is_finite(z.im))), 0, z.im))
    scale, secant = add(_square(mul(t, u)), 1), div(1, real.cosh(z.re))
    return Pair(_scaled(div(add(_square(u), 1), scale), t), _scaled(div(_square(secant), scale), u))


def _arc(z: Pair) -> tuple[Array, Array]:
    """The side that makes the angle Re asin z with an opposite side of Re z, and |Im asin z|.

    These are from Kahan, "Branch cuts for complex elementary functions" (1987). No term cancels another.
    """
    w = z.map(abs_)
    minus, plus = _sqrt(_shift(w.map(neg), 1)).map(abs_), _sqrt(_shift(w, 1))
    adjacent = add(mul(minus.re, plus.re), mul(minus.im, plus.im))
    height = real.asinh(add(mul(minus.re, plus.im), mul(minus.im, plus.re)))
    is_far = or_(gt(w.re, _FAR), gt(w.im, _FAR))
    return select(is_far, w.im, adjacent), select(is_far, add(_log_modulus(z), _LOG_2), height)


def _asin(z: Pair) -> Pair:
    adjacent, height = _arc(z)
    return Pair(select(eq(z.re, 0), z.re, real.atan2(z.re, adjacent)), _with_sign(height, z.im))


def _acos(z: Pair) -> Pair:
    adjacent, height = _arc(z)
    return Pair(select(eq(z.re, 0), math.pi / 2, real.atan2(adjacent, z.re)), _with_sign(height, neg(z.im)))


def _acosh(z: Pair) -> Pair:
    turned = _acos(z)
    return Pair(abs_(turned.im), _with_sign(turned.re, z.im))


def _atanh(z: Pair) -> Pair:
    x, y = z.map(abs_)
    gap = _modulus(Pair(sub(1, x), y))
    beside_pole = mul(sub(_log_modulus(Pair(add(1, x), y)), real.log(gap)), 0.5)
    re = select(lt(gap, 1 / _FAR), beside_pole, mul(real.log1p(div(div(mul(x, 4), gap), gap)), 0.25))
    im = mul(real.atan2(mul(y, 2), neg(_plus_squares(neg(_one(z).re), z))), 0.5)
    is_far, inverse = or_(gt(x, _FAR), gt(y, _FAR)), _over(_one(z), Pair(x, y))
    re = select(or_(_has_infinity(z), eq(x, 0)), 0, select(is_far, inverse.re, re))
    im = select(is_far, add(select(_has_infinity(z), 0, inverse.im), math.pi / 2), im)
    im = select(or_(ne(y, y), and_(eq(y, 0), ge(1, x))), y, im)
    return Pair(_with_sign(re, z.re), _with_sign(im, z.im))


def _pow(z: Pair, w: Pair) -> Pair:
    # A part of `w` that is zero adds nothing, even where the logarithm is infinite.
    return _choose(_is_zero(w), _one(z), _exp(times(_log(z), w, _scaled)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mul": times,
    "div": _over,
    "abs": _modulus,
    "sign": _sign,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _over(_one(z), _sqrt(z)),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "logistic": _logistic,
    "pow": _pow,
    "sinh": lambda z: _hyperbolic(z, odd=True),
    "cosh": lambda z: _hyperbolic(z, odd=False),
    "tanh": _tanh,
    "sin": _turned(lambda z: _hyperbolic(z, odd=True)),
    "cos": lambda z: _hyperbolic(Pair(neg(z.im), z.re), odd=False),
    "tan": _turned(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _turned(_atanh),
    "asinh": _turned(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
