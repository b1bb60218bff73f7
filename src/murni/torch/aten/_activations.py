"""Activations and normalised exponentials. At a kink, each takes the side that PyTorch takes."""

import math

import murni.numpy as jnp
from murni.core import dtypes
from murni.core.array import Array
from murni.nn import functions
from murni.torch.aten._arithmetic import scaled
from murni.torch.aten._operands import Scalar, along, cast, chosen, computed, scalar_as_vector, wide
from murni.torch.aten._registry import operator
from murni.torch.aten._unary import inexact

inexact("silu", functions.silu)
inexact("mish", functions.mish)
inexact("log_sigmoid", functions.log_sigmoid)
inexact("hardsigmoid", functions.hard_sigmoid)
inexact("hardswish", functions.hard_silu)
inexact("selu", functions.selu)


@operator()
def relu(self: Array) -> Array:
    return functions.relu(self)


@operator()
def hardtanh(self: Array, min_val: Scalar = -1, max_val: Scalar = 1) -> Array:
    low, high = cast(min_val, self.dtype), cast(max_val, self.dtype)
    x = jnp.where(self <= low, low, self)
    return jnp.where(x >= high, high, x)


@operator()
def relu6(self: Array) -> Array:
    return hardtanh(self, 0, 6)


@operator()
def leaky_relu(self: Array, negative_slope: Scalar = 0.01) -> Array:
    return computed(lambda x: jnp.where(x > 0, x, x * negative_slope), self)


@operator()
def prelu(self: Array, weight: Array) -> Array:
    return jnp.where(self > 0, self, self * (weight.reshape(()) if weight.size == 1 else along(weight, 1, self.ndim)))


@operator()
def elu(self: Array, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Array:
    def function(x: Array) -> Array:
        return scaled(jnp.where(x > 0, x, scaled(jnp.expm1(scaled(x, input_scale)), alpha)), scale)

    return computed(function, self)


@operator()
def celu(self: Array, alpha: Scalar = 1.0) -> Array:
    return elu(self, alpha, 1, 1 / alpha)


@operator()
def gelu(self: Array, *, approximate: str = "none") -> Array:
    return functions.gelu(self, chosen("gelu", "approximate", approximate, {"none": False, "tanh": True}))


@operator()
def glu(self: Array, dim: int = -1) -> Array:
    return functions.glu(self, dim)


@operator()
def softplus(self: Array, beta: Scalar = 1, threshold: Scalar = 20) -> Array:
    def function(x: Array) -> Array:
        steep = scaled(x, beta)
        return jnp.where(steep > threshold, x, scaled(functions.softplus(steep), 1 / beta))

    return computed(function, self)


@operator()
def threshold(self: Array, threshold: Scalar, value: Scalar) -> Array:
    return jnp.where(wide(self) <= threshold, cast(value, self.dtype), self)


@operator()
def hardshrink(self: Array, lambd: Scalar = 0.5) -> Array:
    return jnp.where(jnp.abs(self) <= lambd, 0, self)


@operator()
def softshrink(self: Array, lambd: Scalar = 0.5) -> Array:
    return computed(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x - jnp.sign(x) * lambd), self)


@operator(".int")
@scalar_as_vector
def softmax(self: Array, dim: int, dtype: dtypes.DType | None = None) -> Array:
    return functions.softmax(self if dtype is None else self.astype(dtype), dim)


@operator(".int")
@scalar_as_vector
def log_softmax(self: Array, dim: int, dtype: dtypes.DType | None = None) -> Array:
    return functions.log_softmax(self if dtype is None else self.astype(dtype), dim)


@operator()
def _softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return softmax(self, dim, dtypes.float32 if half_to_float else None)


@operator()
def _log_softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return log_softmax(self, dim, dtypes.float32 if half_to_float else None)


@operator()
@scalar_as_vector
def _safe_softmax(self: Array, dim: int, dtype: dtypes.DType | None = None) -> Array:
    """`softmax`, with zeros for a row that is all -inf."""
    empty = jnp.all(self == -math.inf, dim, keepdims=True)
    return jnp.where(empty, 0, softmax(jnp.where(empty, 0, self), dim, dtype))
