"""Murni: composable `jit`, `grad` and `vmap` for NumPy-style Python."""

import importlib
from typing import Any

from murni import config, errors, lax, numpy, tree, tree_util
from murni._callbacks import check, io_callback, pure_callback
from murni._devices import block_until_ready, device_get, device_put
from murni.core.array import Array
from murni.core.devices import Device, devices
from murni.core.errors import CheckError
from murni.transforms.autodiff import grad, jvp, linear_transpose, linearize, value_and_grad, vjp
from murni.transforms.checkpoint import checkpoint
from murni.transforms.custom import custom_jvp, custom_vjp
from murni.transforms.jacobians import hessian, jacfwd, jacrev
from murni.transforms.jit import disable_jit, jit
from murni.transforms.shapes import ShapeDtypeStruct, eval_shape, make_jaxpr
from murni.transforms.vmap import vmap

__version__ = "0.1.0"
__all__ = [
    "Array", "CheckError", "Device", "ShapeDtypeStruct", "block_until_ready", "check", "checkpoint", "config",
    "custom_jvp", "custom_vjp", "device_get", "device_put", "devices", "disable_jit", "errors", "eval_shape", "grad",
    "hessian", "io_callback", "jacfwd", "jacrev", "jit", "jvp", "lax", "linear_transpose", "linearize", "make_jaxpr",
    "numpy", "pure_callback", "remat", "tree", "tree_util", "value_and_grad", "vjp", "vmap",
]  # fmt: skip

remat = checkpoint

# These load at first use, so that `import murni` stays fast.
_LAZY = (
    "compat", "data", "debug", "dtypes", "extend", "flatten_util", "image", "nn", "ops", "optim", "random", "scipy",
    "store", "testing",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'murni' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_LAZY])
