"""Checking derivatives against finite differences."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from murni.core import dtypes
from murni.core.array import Array, NumpyArray, from_numpy
from murni.core.skeleton import FlatFunction, split
from murni.transforms.autodiff.gradients import jvp, linearize, vjp

__all__ = ["check_grads"]

Flat = Callable[..., list[Array]]  # Between lists of floating or complex arrays.
Vector = list[NumpyArray]
Tolerance = float | Mapping[Any, float] | None


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Raise AssertionError unless the derivatives of `f` at `args`, up to `order`, match central differences.

    Each is tried in one pseudo-random direction. The step `eps` and the tolerances default to what the dtypes allow.
    A tolerance may be a mapping from dtypes to numbers. The modes are "fwd", "rev", and "lin" for `linearize`.
    """
    if order < 1 or not modes or not set(modes) <= _MODES.keys():
        raise ValueError(f"check_grads needs an order of 1 or more and modes in {[*_MODES]}, not {order} and {modes}.")
    arrays, skeleton = split(tuple(args))
    places = [place for place, x in enumerate(arrays) if dtypes.is_inexact(x.dtype)]
    if not places:
        raise ValueError("check_grads has no floating argument to differentiate by. Write 1.0 for 1.")

    def flat(*values: Array) -> list[Array]:
        given = dict(zip(places, values))
        results = FlatFunction(f, skeleton)(*(given.get(place, x) for place, x in enumerate(arrays)))
        return [y for y in results if dtypes.is_inexact(y.dtype)]

    point = [arrays[place] for place in places]
    # A step of the cube root of the rounding error balances that against the error of truncation.
    coarsest = max((x.dtype for x in (*point, *flat(*point))), key=lambda dtype: float(ml_dtypes.finfo(dtype).eps))
    step = float(ml_dtypes.finfo(coarsest).eps) ** (1 / 3)
    tolerances = [_tolerance(given, coarsest, max(step, 1e-5)) for given in (rtol, atol)]
    _Checker(modes, step / 4 if eps is None else eps, *tolerances).check(flat, point, order, "f")


def _tolerance(given: Tolerance, dtype: dtypes.DType, default: float) -> float:
    if isinstance(given, Mapping):
        given = {np.dtype(key): value for key, value in given.items()}.get(dtype)
    return default if given is None else given


def _wide(arrays: Sequence[Array]) -> Vector:
    return [np.asarray(x).astype(np.complex128 if dtypes.kind(x.dtype) == "c" else np.float64) for x in arrays]


def _pairing(first: Vector, second: Vector) -> float:
    return sum(float(np.sum(x * y).real) for x, y in zip(first, second))


def _pushed(function: Flat, count: int, *values: Array) -> list[Array]:
    return jvp(function, values[:count], values[count:])[1]


def _pulled(function: Flat, count: int, *values: Array) -> list[Array]:
    return list(vjp(function, *values[:count])[1](list(values[count:])))


def _linearized(function: Flat, count: int, *values: Array) -> list[Array]:
    return linearize(function, *values[:count])[1](*values[count:])


_MODES = {"fwd": ("jvp", _pushed), "rev": ("vjp", _pulled), "lin": ("linearization", _linearized)}


class _Checker:
    def __init__(self, modes: Sequence[str], step: float, rtol: float, atol: float) -> None:
        self.modes, self.step, self.rtol, self.atol = modes, step, rtol, atol
        self.random = np.random.default_rng(0)

    def _direction(self, arrays: Sequence[Array]) -> list[Array]:
        def normal(x: Array) -> Any:
            real, imaginary = self.random.standard_normal((2, *x.shape))
            return real + 1j * imaginary if dtypes.kind(x.dtype) == "c" else real

        return [from_numpy(normal(x), x.dtype) for x in arrays]

    def _difference(self, function: Flat, point: Sequence[Array], direction: Sequence[Array]) -> Vector:
        def moved(step: float) -> Vector:
            return _wide(
                function(*(from_numpy(x + step * d, p.dtype) for x, d, p in zip(_wide(point), _wide(direction), point)))
            )

        return [(ahead - behind) / (2 * self.step) for ahead, behind in zip(moved(self.step), moved(-self.step))]

    def check(self, function: Flat, point: list[Array], order: int, name: str) -> None:
        direction = self._direction(point)
        expected = self._difference(function, point, direction)
        for mode in self.modes:
            label, atol = f"{_MODES[mode][0]} of {name}", self.atol
            derivative = functools.partial(_MODES[mode][1], function, len(point))
            extra = self._direction(function(*point)) if mode == "rev" else direction
            found = _wide(derivative(*point, *extra))
            pairs: Any = zip(found, expected)
            if mode == "rev":  # One number, in which the errors of all elements add up at random.
                pairs = [(_pairing(found, _wide(direction)), _pairing(_wide(extra), expected))]
                atol *= max(sum(y.size for y in expected), 1) ** 0.5
            for ours, theirs in pairs:
                message = f"The {label} differs from finite differences."
                np.testing.assert_allclose(ours, theirs, self.rtol, atol, equal_nan=False, err_msg=message)
            if order > 1:
                self.check(derivative, point + extra, order - 1, label)
