"""Continuous distributions that are a function of a fixed number of uniform or normal variates."""

import functools
import math
from typing import Any

from murni import lax
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.dtypes import DType
from murni.core.types import Shape
from murni.lax._special.quantiles import erf_inv_p, ndtri_p
from murni.primitives.arithmetic import abs_, clamp, clz, fma, max_, neg, shift_left, shift_right_logical, sign
from murni.primitives.elementwise import convert, select, stop_gradient, where
from murni.primitives.reductions import reduce
from murni.primitives.transcendental import erf, erfc, exp, log, log1p, pow_, sqrt, tan
from murni.random._draw import (
    between,
    check_option,
    draw,
    epsilon,
    positive_unit,
    result_shape,
    signed_unit,
    standard_exponential,
    standard_normal,
    tiny,
    unit,
)
from murni.random._keys import child, random_bits, static_shape, streams
from murni.transforms.arguments import Function
from murni.transforms.jit.fast_eager import LARGE, fast_eager
from murni.transforms.jit.placement import places_result

_MODES = "low", "high", "highest"


@places_result
@fast_eager
def uniform(
    key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0, *, out_sharding: Any = None
) -> Array:
    """Uniform values in [minval, maxval)."""
    if isinstance(minval, int | float) and isinstance(maxval, int | float) and (minval, maxval) == (0, 1):
        return draw("uniform", unit, key, shape, dtype)
    return draw("uniform", between, key, shape, dtype, minval, maxval)


@fast_eager(jit_from=LARGE)
def _fine_normal(key: Array, *, shape: Shape, dtype: DType, words: int) -> Array:
    """The first bit is the sign, and the rest are the mass within the value's distance from zero."""
    if dtypes.kind(dtype) == "c":
        parts = (_fine_normal(child(key, i), shape=shape, dtype=dtypes.real_part(dtype), words=words) for i in (0, 1))
        return lax.complex(*parts) * math.sqrt(0.5)
    word = dtypes.unsigned(dtypes.computed_in(dtype))
    noise, width = streams(key, words, shape, word), 8 * word.itemsize

    def fraction(first: Array, *rest: Array) -> Array:
        below = sum((convert(x, dtypes.float64) for x in rest), 0.5) * 2.0 ** (-width * len(rest))
        return (convert(first & (2 ** (width - 1) - 1), dtypes.float64) + below) * 2.0 ** (1 - width)

    within, beyond = fraction(*noise), fraction(*(~x for x in noise))
    size = select(within < 0.5, math.sqrt(2) * erf_inv_p(within), -ndtri_p(beyond / 2))
    return convert(select(noise[0] >> (width - 1) == 1, -size, size), dtype)


@places_result
@fast_eager
def normal(key: Any, shape: Any = (), dtype: Any = None, *, mode: str | None = None, out_sharding: Any = None) -> Array:
    """Normal values of mean 0 and variance 1, real or complex.

    In float32 they reach 5.4. The modes "high" and "highest" use more bits, and reach 6.3 and 9.2.
    """
    check_option("normal", "mode", mode, None, *_MODES)
    kernel = functools.partial(_fine_normal, words=_MODES.index(mode)) if mode and mode != "low" else standard_normal
    return draw("normal", kernel, key, shape, dtype, kinds="fc")


@places_result
@fast_eager
def exponential(key: Any, shape: Any = (), dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Exponential values of rate 1."""
    return draw("exponential", standard_exponential, key, shape, dtype)


@fast_eager(jit_from=LARGE)
def _truncated_normal(key: Array, lower: Array, upper: Array, *, shape: Shape, dtype: DType, is_fine: bool) -> Array:
    u = unit(key, shape=shape, dtype=dtypes.float64 if is_fine else dtype)
    u, start, end = (convert(x, dtypes.computed_in(u.dtype)) for x in (u, lower, upper))
    # Beyond 40 the tail is empty in every dtype, and an infinite bound would spoil the derivative.
    a, b = (clamp(bound, -40, 40) * math.sqrt(0.5) for bound in (start, end))
    centred = fma(u, erf(b) - erf(a), erf(a))
    # Far out, `centred` rounds to -1 or 1, so the mass beyond the value is interpolated instead.
    right = centred > 0
    beyond = (1 - u) * select(right, erfc(a), erfc(-a)) + u * select(right, erfc(b), erfc(-b))
    tail = ndtri_p(max_(0.5 * beyond, tiny(u.dtype)))
    value = where(abs_(centred) < 0.99, math.sqrt(2) * erf_inv_p(centred), select(right, neg(tail), tail))
    least, most = dtypes.lowest(lower.dtype), dtypes.highest(lower.dtype)
    inside = lax.nextafter(stop_gradient(lower), most), lax.nextafter(stop_gradient(upper), least)
    return clamp(convert(value, dtype), *inside)


@places_result
@fast_eager
def truncated_normal(
    key: Any,
    lower: Any,
    upper: Any,
    shape: Any = None,
    dtype: Any = None,
    *,
    out_sharding: Any = None,
    mode: str = "low",
) -> Array:
    """Standard normal values, confined to the open interval from `lower` to `upper`. "high" draws in float64."""
    check_option("truncated_normal", "mode", mode, "low", "high")
    return draw(
        "truncated_normal",
        functools.partial(_truncated_normal, is_fine=mode == "high"),
        key,
        shape,
        dtype,
        lower,
        upper,
    )


def _fraction_of(bits: Array) -> Array:
    """A uint64 over 2**64, as a float32 that is rounded toward zero."""
    kept = shift_right_logical((2**24 - 1) << 40, clz(bits))
    return convert(bits & kept, dtypes.float32) * 2.0**-64


@fast_eager(jit_from=LARGE)
def standard_gumbel(key: Array, *, shape: Shape, dtype: DType, mode: str) -> Array:
    if mode == "low":
        return neg(log(neg(log(positive_unit(key, shape, dtype)))))
    if mode == "highest" and dtype == dtypes.float32:
        high, low = convert(random_bits(key, shape=(2, *shape), dtype=dtypes.uint32), dtypes.uint64)
        bits, small = shift_left(high, 32) | low, high < 2**31
        nearer_end = max_(_fraction_of(select(small, bits, neg(bits))), 2.0**-65)
        return -log(-select(small, log1p(-nearer_end), log(nearer_end)))
    coarse, fine = unit(key, shape=(2, *shape), dtype=dtype)
    return -log(-log1p(-select(coarse < 0.5, coarse + epsilon(dtype) * fine + tiny(dtype), coarse)))


def gumbel_kernel(name: str, mode: str | None) -> Function:
    check_option(name, "mode", mode, None, *_MODES)
    return functools.partial(standard_gumbel, mode=mode or "low")


@places_result
@fast_eager
def gumbel(key: Any, shape: Any = (), dtype: Any = None, mode: str | None = None, *, out_sharding: Any = None) -> Array:
    """Gumbel values. The modes "high" and "highest" spend twice the bits to reach further into the tails."""
    return draw("gumbel", gumbel_kernel("gumbel", mode), key, shape, dtype)


@fast_eager(jit_from=LARGE)
def _cauchy(key: Array, *, shape: Shape, dtype: DType) -> Array:
    low, high = (convert(as_array(bound), dtype) for bound in (epsilon(dtype), 1))
    return tan(math.pi * (between(key, low, high, shape=shape, dtype=dtype) - 0.5))


@places_result
def cauchy(key: Any, shape: Any = (), dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Standard Cauchy values."""
    return draw("cauchy", _cauchy, key, shape, dtype)


@fast_eager(jit_from=LARGE)
def _laplace(key: Array, *, shape: Shape, dtype: DType) -> Array:
    u = signed_unit(key, shape=shape, dtype=dtype)
    return sign(u) * log1p(-abs_(u))


@places_result
def laplace(key: Any, shape: Any = (), dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Laplace values, of density exp(-|x|) / 2."""
    return draw("laplace", _laplace, key, shape, dtype)


@fast_eager(jit_from=LARGE)
def _logistic(key: Array, *, shape: Shape, dtype: DType) -> Array:
    u = positive_unit(key, shape, dtype)
    return log(u) - log1p(-u)


@places_result
def logistic(key: Any, shape: Any = (), dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Standard logistic values."""
    return draw("logistic", _logistic, key, shape, dtype)


@fast_eager(jit_from=LARGE)
def _lognormal(key: Array, sigma: Array, *, shape: Shape, dtype: DType) -> Array:
    return exp(sigma * standard_normal(key, shape=shape, dtype=dtype))


@places_result
def lognormal(key: Any, sigma: Any = 1.0, shape: Any = None, dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Values whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    return draw("lognormal", _lognormal, key, shape, dtype, sigma, kinds="fc")


@fast_eager(jit_from=LARGE)
def _pareto(key: Array, b: Array, *, shape: Shape, dtype: DType) -> Array:
    return exp(standard_exponential(key, shape=shape, dtype=dtype) / b)


@places_result
def pareto(key: Any, b: Any, shape: Any = None, dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Pareto values, of density b / x ** (b + 1) from 1 on."""
    return draw("pareto", _pareto, key, shape, dtype, b)


@fast_eager(jit_from=LARGE)
def _rayleigh(key: Array, scale: Array, *, shape: Shape, dtype: DType) -> Array:
    u = max_(unit(key, shape=shape, dtype=dtype), epsilon(dtype) / 2)  # Zero would give infinity.
    return scale * sqrt(-2 * log(u))


@places_result
def rayleigh(key: Any, scale: Any, shape: Any = None, dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Rayleigh values: the length of a normal vector in the plane."""
    return draw("rayleigh", _rayleigh, key, shape, dtype, scale)


@fast_eager(jit_from=LARGE)
def _weibull(key: Array, scale: Array, concentration: Array, *, shape: Shape, dtype: DType) -> Array:
    return scale * pow_(standard_exponential(key, shape=shape, dtype=dtype), 1 / concentration)


def weibull_min(key: Any, scale: Any, concentration: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Weibull values. Without a shape, they have that of the parameters."""
    shape = static_shape("weibull_min", shape) or None
    return draw("weibull_min", _weibull, key, shape, dtype, scale, concentration)


@fast_eager(jit_from=LARGE)
def _triangular(key: Array, left: Array, mode: Array, right: Array, *, shape: Shape, dtype: DType) -> Array:
    u, width = unit(key, shape=shape, dtype=dtype), right - left
    rising, falling = left + sqrt(u * width * (mode - left)), right - sqrt((1 - u) * width * (right - mode))
    return where(u * width < mode - left, rising, falling)


@places_result
def triangular(
    key: Any, left: Any, mode: Any, right: Any, shape: Any = None, dtype: Any = None, *, out_sharding: Any = None
) -> Array:
    """Values whose density rises in a line from `left` to `mode`, and falls in one to `right`."""
    return draw("triangular", _triangular, key, shape, dtype, left, mode, right)


@fast_eager(jit_from=LARGE)
def _wald(key: Array, mean: Array, *, shape: Shape, dtype: DType) -> Array:
    # Michael, Schucany and Haas (1976). The two roots are mean / ratio and mean * ratio: neither cancels.
    half = 0.5 * mean * standard_normal(child(key, 0), shape=shape, dtype=dtype) ** 2
    ratio = 1 + half + sqrt(half) * sqrt(2 + half)
    smaller = unit(child(key, 1), shape=shape, dtype=dtype) <= ratio / (ratio + 1)
    return mean * select(smaller, 1 / ratio, ratio)


@places_result
def wald(key: Any, mean: Any, shape: Any = None, dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Inverse Gaussian values with this mean and the shape parameter 1."""
    return draw("wald", _wald, key, shape, dtype, mean)


@fast_eager(jit_from=LARGE)
def _maxwell(key: Array, *, shape: Shape, dtype: DType) -> Array:
    velocity = standard_normal(key, shape=(*shape, 3), dtype=dtype)
    return sqrt(reduce(velocity * velocity, "sum", [len(shape)]))


@places_result
def maxwell(key: Any, shape: Any = (), dtype: Any = None, *, out_sharding: Any = None) -> Array:
    """Maxwell values: the length of a normal vector in space."""
    return draw("maxwell", _maxwell, key, shape, dtype)


@fast_eager(jit_from=LARGE)
def random_sign(key: Array, *, shape: Shape, dtype: DType) -> Array:
    return convert(select(unit(key, shape=shape, dtype=dtypes.default_float()) < 0.5, 1, -1), dtype)


@fast_eager(jit_from=LARGE)
def _double_sided_maxwell(key: Array, loc: Array, scale: Array, *, shape: Shape, dtype: DType) -> Array:
    speed = _maxwell(child(key, 0), shape=shape, dtype=dtype)
    return random_sign(child(key, 1), shape=shape, dtype=dtype) * speed * scale + loc


def double_sided_maxwell(key: Any, loc: Any, scale: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Maxwell values with a random sign, scaled and shifted.

    The parameters' shape follows `shape` in the result; as in JAX, it also stands in for an empty `shape`.
    """
    name = "double_sided_maxwell"
    own = result_shape(name, None, as_array(loc).shape, as_array(scale).shape)
    return draw(name, _double_sided_maxwell, key, (static_shape(name, shape) or own) + own, dtype, loc, scale)
