"""Murni: composable `jit`, `grad` and `vmap` for NumPy-style Python."""

from murni.core.array import Array
from murni.transforms.autodiff import grad, jvp, linear_transpose, linearize, value_and_grad, vjp
from murni.transforms.checkpoint import checkpoint
from murni.transforms.custom import custom_jvp, custom_vjp
from murni.transforms.jacobians import hessian, jacfwd, jacrev
from murni.transforms.jit import disable_jit, jit
from murni.transforms.shapes import ShapeDtypeStruct, eval_shape, make_jaxpr
from murni.transforms.vmap import vmap

__all__ = [
    "Array",
    "ShapeDtypeStruct",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "disable_jit",
    "eval_shape",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linear_transpose",
    "linearize",
    "make_jaxpr",
    "value_and_grad",
    "vjp",
    "vmap",
]
