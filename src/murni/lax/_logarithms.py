"""Logarithms and powers to the bases 2 and 10."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, as_array, from_numpy
from murni.lax._common import ArrayLike, at_least_float32
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as ew
from murni.primitives import transcendental as tr
from murni.primitives.indexing import gather


def _logarithm(base: int, evaluate: Any, is_power: Callable[[Array, Array], Array]) -> ew.Elementwise:
    """A logarithm that is exact where `is_power(x, nearest exponent)`, so that its floor can be trusted."""

    def expand(x: Array) -> Array:
        wide = ew.convert(x, dtypes.computed_in(x.dtype), x.type.weak)
        natural, factor = tr.log(wide), 1 / math.log(base)
        if dtypes.kind(x.dtype) == "c":  # A complex product would mix an infinite part into the other.
            result = ew.complex_(ar.mul(ew.real(natural), factor), ar.mul(ew.imag(natural), factor))
        else:
            nearest = ar.round_(result := ar.mul(natural, factor))
            result = ew.select(is_power(wide, nearest), nearest, result)
        return ew.convert(result, x.dtype, x.type.weak)

    def in_64_bits(x: NumpyArray) -> NumpyArray:
        return evaluate(x.astype(np.complex128 if x.dtype.kind == "c" else np.float64))

    tangents = [lambda t, _, x: ar.div(ar.mul(t, 1 / math.log(base)), x)]
    return ew.elementwise(f"log{base}", in_64_bits, "fc", tangents=tangents, costly=True, expand=expand)


def _has_no_mantissa(x: Array, _: Array) -> Array:
    return ew.eq(ew.and_(ew.bitcast(x, dtypes.unsigned(x.dtype)), (1 << np.finfo(x.dtype).nmant) - 1), 0)


def _is_a_power_of_ten(x: Array, exponent: Array) -> Array:
    info = np.finfo(x.dtype)
    exponents = range(math.ceil(math.log10(info.smallest_subnormal)), math.floor(math.log10(info.max)) + 1)
    powers = from_numpy(np.array([f"1e{n}" for n in exponents]).astype(x.dtype), x.dtype)
    return ew.eq(gather(powers, [ar.sub(ew.convert(exponent, dtypes.int32), exponents[0])], [0]), x)


log2_p = _logarithm(2, np.log2, _has_no_mantissa)
log10_p = _logarithm(10, np.log10, _is_a_power_of_ten)


def log2(x: ArrayLike, *, accuracy: Any = None) -> Array:
    """The base-2 logarithm, which is exact for powers of 2."""
    return log2_p(as_array(x))


def log2p1(x: ArrayLike) -> Array:
    """log2(1 + x), accurate near zero."""
    return at_least_float32("log2p1", lambda x: ew.where(abs(x) < 0.5, tr.log1p(x) / math.log(2), log2_p(1 + x)), x)


def exp2m1(x: ArrayLike) -> Array:
    """2 ** x - 1, accurate near zero."""
    return at_least_float32("exp2m1", lambda x: ew.where(abs(x) < 1, tr.expm1(x * math.log(2)), tr.pow_(2, x) - 1), x)
