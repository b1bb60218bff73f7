"""Minimisation of a smooth function by BFGS (Nocedal and Wright, Numerical Optimization, chapters 3 and 6)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import murni.numpy as mnp
from murni.core import tree
from murni.core.array import Array
from murni.numpy.linalg import norm as vector_norm
from murni.numpy.linalg._operands import epsilon, inexact
from murni.transforms.autodiff.gradients import value_and_grad
from murni.transforms.control.while_loop import while_loop
from murni.transforms.diagnostics.key_reuse import allowing_reuse

__all__ = ["OptimizeResults", "minimize"]

_DECREASE, _CURVATURE = 1e-4, 0.9  # The constants of the strong Wolfe conditions.
_Objective = Callable[[Array], tuple[Array, Array]]


class OptimizeResults(NamedTuple):
    """`status` is 0 on convergence, 1 if the iterations ran out, and 3 if a line search found no acceptable step."""

    x: Array
    success: Array
    status: Array
    fun: Array
    jac: Array
    hess_inv: Array
    nfev: Array
    njev: Array
    nit: Array


class _Point(NamedTuple):
    step: Array
    value: Array
    slope: Array
    gradient: Array


def _either(condition: Array, first: Any, second: Any) -> Any:
    return tree.tree_map(lambda x, y: mnp.where(condition, x, y), first, second)


def _line_search(objective: _Objective, now: OptimizeResults, direction: Array, first: Array, limit: int) -> Any:
    """Narrows a bracket, which starts unbounded. Gives the number of trials, whether one was accepted, and that one."""
    origin = _Point(mnp.zeros_like(first), now.fun, now.jac @ direction, now.jac)
    noise = 4 * epsilon(now.x) * abs(now.fun)  # Near a minimum, values differ by less than their rounding.

    def attempt(state: Any) -> Any:
        count, _, best, bound, step = state
        value, gradient = objective(now.x + step * direction)
        trial = _Point(step, value, gradient @ direction, gradient)
        lower = value <= mnp.minimum(origin.value + _DECREASE * step * origin.slope, best.value) + noise
        passed = trial.slope * mnp.sign(bound.step - best.step) >= 0
        best, bound = _either(lower, (trial, _either(passed, best, bound)), (best, trial))
        width = bound.step - best.step
        vertex = -0.5 * best.slope * width / (bound.value - best.value - best.slope * width)
        inside = best.step + width * mnp.clip(mnp.where(mnp.isnan(vertex), 0.5, vertex), 0.1, 0.9)
        accepted = lower & (abs(trial.slope) <= -_CURVATURE * origin.slope)
        return count + 1, accepted, best, bound, mnp.where(mnp.isinf(width), 4 * step, inside)

    start = 0, mnp.asarray(False), origin, origin._replace(step=mnp.full_like(first, mnp.inf)), first
    return while_loop(lambda state: ~state[1] & (state[0] < limit), attempt, start)[:3]


def _bfgs(
    objective: _Objective,
    x: Array,
    maxiter: int | None = None,
    norm: Any = mnp.inf,
    gtol: Any = 1e-5,
    line_search_maxiter: int = 30,
) -> OptimizeResults:
    def iterate(now: OptimizeResults) -> OptimizeResults:
        direction = -now.hess_inv @ now.jac
        first = mnp.where(now.nit == 0, mnp.minimum(1, 1 / vector_norm(direction)), 1)
        count, accepted, point = _line_search(objective, now, direction, first, line_search_maxiter)
        step, change = point.step * direction, point.gradient - now.jac
        curvature, image = step @ change, now.hess_inv @ change
        grown = (
            (1 + change @ image / curvature) * mnp.outer(step, step) - mnp.outer(step, image) - mnp.outer(image, step)
        )
        inverse = mnp.where(curvature > 0, now.hess_inv + grown / curvature, now.hess_inv)
        success, calls = vector_norm(point.gradient, norm) < gtol, now.nfev + count
        status = mnp.where(success, 0, mnp.where(accepted, 1, 3))
        return OptimizeResults(
            now.x + step, success, status, point.value, point.gradient, inverse, calls, calls, now.nit + 1
        )

    (value, gradient), one = objective(x), mnp.asarray(1)
    success, limit = vector_norm(gradient, norm) < gtol, 200 * x.size if maxiter is None else maxiter
    start = OptimizeResults(
        x, success, mnp.where(success, 0, 1), value, gradient, mnp.eye(x.size, dtype=x.dtype), one, one, one - 1
    )
    return while_loop(lambda now: (now.status == 1) & (now.nit < limit), iterate, start)


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimise the scalar `fun(x, *args)` from the vector `x0`, with the `method` "BFGS".

    It converges when the `norm` of the gradient is below `gtol`, which defaults to `tol`. Those two, `maxiter` and
    `line_search_maxiter` are the `options`.
    """
    (x,) = inexact(x0)
    if method.lower() != "bfgs" or x.ndim != 1:
        raise ValueError(f"minimize got the method {method!r} and the start {x.type}. Use 'BFGS' and a vector.")
    if not isinstance(args, tuple):
        raise TypeError(f"minimize needs a tuple as args, not {type(args).__name__}. Write args=(value,).")
    chosen: dict[str, Any] = ({} if tol is None else {"gtol": tol}) | dict(options or {})
    return _bfgs(value_and_grad(allowing_reuse(lambda x: fun(x, *args))), x, **chosen)
