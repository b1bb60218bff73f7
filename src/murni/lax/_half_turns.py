"""Trigonometry in half turns, as in IEEE 754. Reducing the argument is exact, so whole numbers give exact zeros."""

import math

from murni.core.array import Array
from murni.lax._common import ArrayLike, at_least_float32
from murni.primitives.arithmetic import abs_, rem, round_
from murni.primitives.elementwise import select
from murni.primitives.transcendental import acos, asin, atan, atan2, cos, sin
from murni.transforms.custom.derivatives import custom_jvp


def _reduced(x: Array) -> tuple[Array, Array]:
    """The distance from the nearest whole number, and whether that number is odd."""
    whole = round_(x)
    return x - whole, rem(whole, 2) != 0


@custom_jvp
def _sine(x: Array) -> Array:
    rest, odd = _reduced(x)
    return select(rest == 0, x * 0, sin(math.pi * select(odd, -rest, rest)))


@custom_jvp
def _cosine(x: Array) -> Array:
    rest, odd = _reduced(x)
    size = select(abs_(rest) < 0.25, cos(math.pi * rest), sin(math.pi * (0.5 - abs_(rest))))
    return select(odd & (size != 0), -size, size)


_sine.defjvps(lambda t, y, x: t * (math.pi * _cosine(x)))
_cosine.defjvps(lambda t, y, x: t * (-math.pi * _sine(x)))


def sinpi(x: ArrayLike) -> Array:
    """sin(pi * x)."""
    return at_least_float32("sinpi", _sine, x)


def cospi(x: ArrayLike) -> Array:
    """cos(pi * x)."""
    return at_least_float32("cospi", _cosine, x)


def tanpi(x: ArrayLike) -> Array:
    """tan(pi * x)."""
    return at_least_float32("tanpi", lambda x: _sine(x) / _cosine(x), x)


def asinpi(x: ArrayLike) -> Array:
    """asin(x) / pi."""
    return at_least_float32("asinpi", lambda x: asin(x) / math.pi, x)


def acospi(x: ArrayLike) -> Array:
    """acos(x) / pi."""
    return at_least_float32("acospi", lambda x: acos(x) / math.pi, x)


def atanpi(x: ArrayLike) -> Array:
    """atan(x) / pi."""
    return at_least_float32("atanpi", lambda x: atan(x) / math.pi, x)


def atan2pi(x: ArrayLike, y: ArrayLike) -> Array:
    """atan2(x, y) / pi."""
    return at_least_float32("atan2pi", lambda x, y: atan2(x, y) / math.pi, x, y)
