"""Integrals of samples, and of ordinary differential equations."""

from typing import Any

import murni.numpy as mnp
from murni.core.array import Array
from murni.scipy._ode import odeint

__all__ = ["odeint", "trapezoid"]


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` by the trapezoidal rule, for samples at `x` or else `dx` apart."""
    return mnp.trapezoid(y, x, dx, axis)
