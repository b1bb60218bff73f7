"""Elementwise activations. The common ones bring their own slope, so that the backward pass is one product."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.sizes import agree
from murni.core.source import at, user_source
from murni.core.types import canonical_axis
from murni.lax._special.series import log_complement, typed_like
from murni.numpy._floats import binade
from murni.numpy._promotion import as_inexact, promote_inexact, strong, widened
from murni.primitives import transcendental
from murni.primitives.arithmetic import abs_, add, clamp, div, integer_pow, max_, min_, mul, neg, sub
from murni.primitives.elementwise import and_, convert, ge, gt, lt, select, where
from murni.primitives.slicing import slice_axis
from murni.primitives.transcendental import erfc, exp, expm1, log1p, logistic, sqrt
from murni.transforms.custom.derivatives import custom_jvp
from murni.transforms.jit.fast_eager import LARGE, fast_eager

Unary = Callable[[Array], Array]


def _number(x: Any) -> Array:
    x = as_array(x)
    return convert(x, dtypes.default_int(), True) if x.dtype == dtypes.bool_ else x


def _piecewise_linear(value: Unary, passes: Unary) -> Unary:
    """A function that is either constant or the identity; `passes(result)` says where it is the identity."""
    function = custom_jvp(value)

    @function.defjvp
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result = function(primals[0])
        return result, select(passes(result), tangents[0], 0)

    return function


def _fused(function: Unary) -> Callable[[Any], Array]:
    """`function` for any numbers, with one rounding for half types and one pass over large arrays."""
    kernel = fast_eager(lambda x: typed_like(function(widened(x)), x), jit_from=LARGE)
    return lambda x: kernel(as_inexact(x))


def _smooth(function: Callable[[Array], tuple[Array, Callable[[], Array]]]) -> Callable[[Any], Array]:
    """An activation from a `function` that gives its value, and a way to get its slope from the same parts."""
    custom = custom_jvp(lambda x: function(x)[0])

    @custom.defjvp
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        value, slope = function(primals[0])
        return value, mul(tangents[0], slope())

    return _fused(custom)


_relu = _piecewise_linear(lambda x: max_(x, 0), lambda y: gt(y, 0))
_relu6 = _piecewise_linear(lambda x: clamp(x, 0, 6), lambda y: and_(gt(y, 0), lt(y, 6)))


@custom_jvp
def _log1p_exp(x: Array) -> Array:
    return add(max_(x, 0), log1p(exp(neg(abs_(x)))))


# The rule calls the function again, so that the kink in its formula never reaches a higher derivative.
_log1p_exp.defjvps(lambda t, _, x: mul(t, logistic(x)))
_softplus = _fused(_log1p_exp)


@_smooth
def _silu(x: Array) -> tuple[Array, Callable[[], Array]]:
    gate = logistic(x)
    value = mul(x, gate)
    return value, lambda: add(gate, mul(value, sub(1, gate)))


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@_smooth
def _tanh_gelu(x: Array) -> tuple[Array, Callable[[], Array]]:
    square = mul(x, x)
    gate = logistic(mul(x, add(mul(square, _GELU_CUBIC), _GELU_LINEAR)))  # (1 + tanh(u)) / 2 is logistic(2u).
    value = mul(x, gate)

    def slope() -> Array:
        rate = add(mul(min_(square, 1e30), 3 * _GELU_CUBIC), _GELU_LINEAR)  # An overflow would meet a zero.
        return add(gate, mul(mul(value, sub(1, gate)), rate))

    return value, slope


@_smooth
def _exact_gelu(x: Array) -> tuple[Array, Callable[[], Array]]:
    gate = mul(erfc(mul(x, -math.sqrt(0.5))), 0.5)
    return mul(x, gate), lambda: add(gate, mul(mul(x, 1 / math.sqrt(2 * math.pi)), exp(mul(mul(x, x), -0.5))))


@_smooth
def _soft_sign(x: Array) -> tuple[Array, Callable[[], Array]]:
    size = add(abs_(x), 1)
    return div(x, size), lambda: div(div(1, size), size)


def identity(x: Any) -> Array:
    """`x` itself, as an array."""
    return as_array(x)


@fast_eager
def relu(x: Any) -> Array:
    """max(x, 0). Its slope at 0 is 0."""
    return _relu(_number(x))


@fast_eager
def relu6(x: Any) -> Array:
    """`x` confined to [0, 6]. Its slope at both ends is 0."""
    return _relu6(as_inexact(x))


@fast_eager
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Array:
    """`x` from 0 on, and `negative_slope * x` below."""
    x, slope = promote_inexact(x, negative_slope)
    return select(ge(x, 0), x, mul(x, slope))


def sigmoid(x: Any) -> Array:
    """1 / (1 + exp(-x))."""
    return logistic(as_inexact(x))


def tanh(x: Any, /) -> Array:
    """The hyperbolic tangent."""
    return transcendental.tanh(as_inexact(x))


@fast_eager
def softplus(x: Any) -> Array:
    """log(1 + exp(x)), without overflow."""
    return _softplus(x)


@fast_eager
def log_sigmoid(x: Any) -> Array:
    """log(sigmoid(x)), without underflow."""
    return neg(_softplus(neg(as_inexact(x))))


@fast_eager
def silu(x: Any) -> Array:
    """x * sigmoid(x)."""
    return _silu(x)


@fast_eager
def gelu(x: Any, approximate: bool = True) -> Array:
    """`x` times the normal distribution function at `x`, or times its usual approximation by tanh."""
    return strong(_tanh_gelu(x) if approximate else _exact_gelu(x))


@fast_eager
def mish(x: Any) -> Array:
    """x * tanh(softplus(x))."""
    x = as_inexact(x)
    return mul(x, transcendental.tanh(_softplus(x)))


@fast_eager
def elu(x: Any, alpha: Any = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x, alpha = promote_inexact(x, alpha)
    positive = gt(x, 0)
    return select(positive, x, mul(alpha, expm1(select(positive, 0, x))))


@fast_eager
def celu(x: Any, alpha: Any = 1.0) -> Array:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    x, alpha = promote_inexact(x, alpha)
    positive = gt(x, 0)
    return select(positive, x, mul(alpha, expm1(div(select(positive, 0, x), alpha))))


@fast_eager
def selu(x: Any) -> Array:
    """`elu`, with the constants that keep a layer's mean at 0 and its variance at 1 (Klambauer et al., 2017)."""
    return mul(elu(x, 1.6732632423543772), 1.0507009873554805)


@fast_eager
def glu(x: Any, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    x = as_inexact(x)
    axis = canonical_axis(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if not agree(odd, 0):
        raise ValueError(f"glu: axis {axis} of {x.type} has an odd size. It must hold two halves.{at(user_source())}")
    return mul(slice_axis(x, axis, 0, half), logistic(slice_axis(x, axis, half, 2 * half)))


@fast_eager
def hard_tanh(x: Any) -> Array:
    """`x` confined to [-1, 1]. Its slope at both ends is 1."""
    x = _number(x)
    x = select(gt(x, 1), 1, x)
    return x if dtypes.kind(x.dtype) == "u" else select(lt(x, -1), -1, x)


@fast_eager
def hard_sigmoid(x: Any) -> Array:
    """relu6(x + 3) / 6."""
    return div(_relu6(add(as_inexact(x), 3)), 6)


@fast_eager
def hard_silu(x: Any) -> Array:
    """x * hard_sigmoid(x)."""
    x = as_inexact(x)
    return mul(x, hard_sigmoid(x))


@fast_eager
def soft_sign(x: Any) -> Array:
    """x / (1 + |x|)."""
    return _soft_sign(x)


@fast_eager
def sparse_plus(x: Any) -> Array:
    """0 below -1, `x` above 1, and the parabola (x + 1) ** 2 / 4 between."""
    x = as_inexact(x)
    shifted = add(select(lt(abs_(x), 1), x, -1), 1)
    return select(lt(x, 1), mul(mul(shifted, shifted), 0.25), x)


@fast_eager
def sparse_sigmoid(x: Any) -> Array:
    """The slope of `sparse_plus`: (x + 1) / 2, confined to [0, 1]."""
    return mul(clamp(add(as_inexact(x), 1), 0, 2), 0.5)


@fast_eager
def squareplus(x: Any, b: Any = 4) -> Array:
    """(x + sqrt(x ** 2 + b)) / 2."""
    x, b = promote_inexact(x, b)
    wide, offset = widened(x), widened(b)
    unit, inverse = binade(select(gt(abs_(wide), 2.0**20), wide, 1))  # So that the square cannot overflow.
    root = mul(sqrt(add(integer_pow(mul(wide, inverse), 2), mul(mul(offset, inverse), inverse))), mul(unit, 0.5))
    half = mul(wide, 0.5)
    # Below zero the sum would cancel, so its conjugate is used.
    return typed_like(where(lt(wide, 0), div(mul(offset, 0.25), sub(root, half)), add(half, root)), x)


@fast_eager
def log1mexp(x: Any) -> Array:
    """log(1 - exp(-x)), accurate for all positive `x`."""
    return log_complement(neg(as_inexact(x)))
