"""Bessel functions of integer order. For complex numbers, all four come from I and K in the right half-plane."""

import functools
import math
from typing import Any

import numpy as np

from murni import numpy as mnp
from murni.core import dtypes
from murni.core.array import Array, as_array, from_numpy
from murni.lax._common import require
from murni.lax._special.series import INF, NAN, in_working_precision, typed_like
from murni.numpy._promotion import as_inexact
from murni.primitives.elementwise import complex_, convert, select
from murni.primitives.transcendental import cos, exp, log, sin, sqrt
from murni.scipy.special._real_bessel import power_series, real_bessel
from murni.transforms.control.while_loop import fori_loop
from murni.transforms.custom.derivatives import custom_jvp
from murni.transforms.jit.fast_eager import fast_eager

_TERMS = 14  # Of the power series, for |z| < 2.
_STEP, _NODES = 0.2, 34  # Of the trapezoidal rule, for |z| > 2.
_FAR = 40  # Beyond this, the rule holds in the left half-plane too: its integrand is singular only where it is tiny.
# The derivative of order n is (below * order n - 1 + above * order n + 1) / 2.
_NEIGHBOURS = {"jn": (1, -1), "yn": (1, -1), "iv": (1, 1), "kn": (-1, -1)}

# A value that may be out of range: a complex number, times the exponential of a real one.
Scaled = tuple[Array, Array]


def _value(scaled: Scaled, factor: Any = 1) -> Array:
    z, half = scaled[0] * factor, exp(scaled[1] / 2)
    return complex_(*(select(part == 0, part, part * half * half) for part in (z.real, z.imag)))


def _first_two(z: Array, root: Array) -> tuple[Array, Array]:
    """K0 and K1, times exp(z). `root` is the square root of z on the side of the cut that is meant."""
    zeroth, first = power_series(z, 1, _TERMS)[1]
    # With t = s * s, the integrals of exp(-t) (t + t * t / 2z) ** (n - 1/2) have even and smooth integrands.
    nodes = from_numpy((np.arange(_NODES) + 0.5) * _STEP, dtypes.float64) ** 2
    roots, weights, scale = sqrt(1 + nodes * (0.5 / z)[..., None]), exp(-nodes), _STEP * math.sqrt(2) / root
    near = abs(z) < 2
    return (
        select(near, zeroth * exp(z), scale * (weights / roots).sum(-1)),
        select(near, first * exp(z), 2 * scale * (weights * nodes * roots).sum(-1)),
    )


def _second_kind(n: Array, z: Array, root: Array) -> tuple[Scaled, Array]:
    """K of order n, and the ratio of the next to it, by the recurrence upwards."""

    def step(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, exponent, ratio = state
        size = abs(ratio)
        return value * (ratio / size), exponent + log(size), 1 / ratio + convert(2 * k + 2, dtypes.float64) / z

    zeroth, first = _first_two(z, root)
    start = zeroth * complex_(cos(z.imag), -sin(z.imag)), -z.real, first / zeroth
    value, exponent, ratio = fori_loop(0, n, step, start)
    return (value, exponent), ratio


def _both_kinds(n: Array, z: Array) -> tuple[Scaled, Scaled]:
    """I and K of order n, for a `z` in the first quadrant."""
    size, order = abs(z), convert(n, dtypes.float64)
    (values, exponents), ratios = _second_kind(n, mnp.stack([z, -z]), mnp.stack([sqrt(z), -1j * sqrt(z)]))
    # Far out, I is the jump of K across its cut. The recurrence for K(-z) loses a factor exp(n * n * Re(1 / z)).
    far = (size > _FAR) & (size > 2 * order) & (order * order * (z.real / size) < 4 * size)
    jump = (values[1] - (1 - 2 * (order % 2)) * values[0] * exp(exponents[0] - exponents[1])) * (-1j / math.pi)
    # Elsewhere, the recurrence downwards gives the ratio of I's, and the Wronskian their size.
    reach = mnp.minimum(size, 10 * sqrt(size) + (size - z.real) * _FAR) + 12 * size ** (1 / 3) + 20
    own_steps = convert(select(far | ~(size < INF), 0, reach), dtypes.int32)
    steps = mnp.max(own_steps, initial=0)

    def step(k: Array, ratio: Array) -> Array:
        return select(steps - k <= own_steps, z / (2 * (order + convert(steps - k, dtypes.float64)) + z * ratio), 0)

    near = 1 / (z * (ratios[0] + fori_loop(0, steps, step, mnp.zeros_like(z))) * values[0])
    return (select(far, jump, near), select(far, exponents[1], -exponents[0])), (values[0], exponents[0])


def _of_real(name: str, n: Array, x: Array) -> Array:
    value = select(abs(x) == INF, INF if name == "iv" else 0, real_bessel(name, n, abs(x)))
    return select(x < 0, NAN if name in ("kn", "yn") else select(n % 2 == 0, value, -value), value)


def _of_complex(name: str, n: Array, z: Array) -> Array:
    left, below = z.real < 0, z.imag < 0
    x, y = abs(z.real), abs(z.imag)
    parity, quarter = convert(1 - 2 * (n % 2), dtypes.float64), from_numpy(np.array([1, 1j, -1, -1j]), z.dtype)[n % 4]
    # `value` is the function at x + iy. Where z is on the left, `mirrored` is it at -x - iy.
    if name in ("iv", "kn"):
        first, second = _both_kinds(n, complex_(x, y))
        value = _value(first if name == "iv" else second)
        mirrored = _value(first, parity) if name == "iv" else _value(second, parity) + _value(first, 1j * math.pi)
    else:
        first, second = _both_kinds(n, complex_(y, x))
        first, second = ((part.conj(), exponent) for part, exponent in (first, second))
        hankel = _value(second, -2 / math.pi * quarter.conj())
        value = _value(first, quarter) if name == "jn" else hankel + _value(first, 1j * quarter)
        mirrored = _value(first, quarter * parity)
        if name == "yn":
            mirrored = _value(second, -2 / math.pi * quarter) + _value(first, -1j * quarter.conj())
    result = select(left, mirrored, value)
    return select(left != below, result.conj(), result)


@fast_eager(jit_from=0)
def _evaluated(n: Array, z: Array, *, name: str) -> Array:
    if dtypes.kind(z.dtype) == "f":
        result = in_working_precision(functools.partial(_of_real, name, n))(z)
    else:
        result = typed_like(_of_complex(name, n, convert(z, dtypes.complex128)), z)
    at_zero = {"kn": INF, "yn": -INF}.get(name, n == 0)
    return typed_like(select(z == 0, convert(as_array(at_zero), z.dtype), result), z)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _bessel(name: str, n: int, z: Array) -> Array:
    value = _evaluated(as_array(abs(n)), z, name=name)
    return -value if n < 0 and n % 2 and name in ("jn", "yn") else value


@_bessel.defjvp
def _bessel_jvp(name: str, n: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,), (below, above) = primals, _NEIGHBOURS[name]
    return _bessel(name, n, z), tangents[0] * ((below * _bessel(name, n - 1, z) + above * _bessel(name, n + 1, z)) / 2)


def _of_order(name: str, n: Any, z: Any) -> Array:
    is_whole = np.ndim(n) == 0 and (n % 1 == 0 if isinstance(n, float) else hasattr(n, "__index__"))
    require(is_whole, f"{name} takes one static integer as its order, not {n!r:.60}. Call it once for each order.")
    return _bessel(name, int(n), as_inexact(z))


def jn(n: int, z: Any) -> Array:
    """The Bessel function J of a static integer order, for real or complex `z`."""
    return _of_order("jn", n, z)


def yn(n: int, z: Any) -> Array:
    """The Bessel function Y of a static integer order, for real or complex `z`."""
    return _of_order("yn", n, z)


def iv(v: int, z: Any) -> Array:
    """The modified Bessel function I of a static integer order, for real or complex `z`."""
    return _of_order("iv", v, z)


def kn(n: int, z: Any) -> Array:
    """The modified Bessel function K of a static integer order, for real or complex `z`."""
    return _of_order("kn", n, z)
