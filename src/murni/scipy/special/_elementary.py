"""Special functions that are short expressions in logarithms and exponentials."""

from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray
from murni.lax._common import at_least_float32
from murni.lax._special.densities import deviance
from murni.lax._special.series import INF, NAN, first_of, polynomial
from murni.numpy._promotion import as_inexact, promote_inexact
from murni.primitives.arithmetic import abs_
from murni.primitives.elementwise import Elementwise, elementwise, select, where
from murni.primitives.transcendental import expm1, log, log1p, logistic, sin
from murni.transforms.custom.derivatives import custom_jvp


def expit(x: Any) -> Array:
    """1 / (1 + exp(-x))."""
    return logistic(as_inexact(x))


@custom_jvp
def _logit(x: Array) -> Array:
    """Near 1/2 it is log1p of a quotient: the same logarithm, and what adding 1 has lost."""
    near = abs_(x - 0.5) < 0.17
    quotient = select(near, 2 * x - 1, x) / (1 - x)
    odds = select(near, quotient + 1, quotient)
    return log(odds) + select(near, (quotient - (odds - 1)) / odds, 0)


_logit.defjvps(lambda t, _, x: t / (x * (1 - x)))


def logit(x: Any) -> Array:
    """log(x / (1 - x)), the inverse of `expit`."""
    return _logit(as_inexact(x))


def _times_logarithm(name: str, logarithm: Elementwise, offset: int) -> Elementwise:
    """x * log(offset + y), which is 0 where `x` is 0 and the logarithm is not finite. Its slope by `x` is not."""

    def guarded(x: Array, y: Array) -> Array:
        return select((x == 0) & ((y <= -offset) | (y == INF)), 1 - offset, y)

    def evaluate(x: NumpyArray, y: NumpyArray) -> NumpyArray:
        return np.where((x == 0) & ~np.isnan(y), 0, x * logarithm.evaluate(y))

    tangents = [lambda t, _, x, y: t * logarithm(y), lambda t, _, x, y: t / (offset + guarded(x, y)) * x]
    return elementwise(name, evaluate, tangents=tangents, costly=True, expand=lambda x, y: x * logarithm(guarded(x, y)))


xlogy_p, xlog1py_p = _times_logarithm("xlogy", log, 0), _times_logarithm("xlog1py", log1p, 1)


def xlogy(x: Any, y: Any) -> Array:
    """x * log(y), which is 0 where `x` is 0, unless `y` is NaN."""
    return xlogy_p(*promote_inexact(x, y))


def xlog1py(x: Any, y: Any) -> Array:
    """x * log(1 + y), which is 0 where `x` is 0, unless `y` is NaN."""
    return xlog1py_p(*promote_inexact(x, y))


def entr(x: Any) -> Array:
    """-x * log(x), and -inf below 0."""
    x = as_inexact(x)
    return where(x < 0, -INF, 0 - xlogy(x, x))


def rel_entr(p: Any, q: Any) -> Array:
    """p * log(p / q), which is 0 where p is 0, and inf outside its domain."""
    p, q = promote_inexact(p, q)
    log_ratio = where((p < 2 * q) & (q < 2 * p), log1p((p - q) / q), log(p) - log(q))
    edge = first_of(((p != p) | (q != q), NAN), ((p == 0) & (q >= 0), 0), promote_inexact(p, INF)[1])
    edge = where((p == 0) & (q > 0), xlogy(p, 0), edge)  # Zero, with a slope of -inf.
    return where((p > 0) & (q > 0), p * log_ratio, edge)


def kl_div(p: Any, q: Any) -> Array:
    """rel_entr(p, q) - p + q."""
    p, q = promote_inexact(p, q)
    close = (p < 2 * q) & (q < 2 * p)  # Here the terms would cancel.
    return where(close, deviance(p, q, p - q, log(p / q)), rel_entr(p, q) - p + q)


def _box_cox(logarithm: Array, power: Array) -> Array:
    scaled = power * select(power == 0, select(abs_(logarithm) == INF, 0, logarithm), logarithm)
    # The series keeps the derivatives by the power right where that is zero.
    series = logarithm * polynomial(scaled, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040, 1 / 40320])
    return where(abs_(scaled) < 0.03, series, expm1(scaled) / power)


def boxcox(x: Any, lmbda: Any) -> Array:
    """(x ** lmbda - 1) / lmbda, which is log(x) where `lmbda` is 0."""
    x, lmbda = promote_inexact(x, lmbda)
    return _box_cox(log(x), lmbda)


def boxcox1p(x: Any, lmbda: Any) -> Array:
    """boxcox(1 + x, lmbda), accurate for small `x`."""
    x, lmbda = promote_inexact(x, lmbda)
    return _box_cox(log1p(x), lmbda)


def cosm1(x: Any) -> Array:
    """cos(x) - 1, accurate where that is small."""
    return at_least_float32("cosm1", lambda x: -2 * sin(x / 2) ** 2, as_inexact(x))
