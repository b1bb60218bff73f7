"""Murni: composable `jit`, `grad` and `vmap` for NumPy-style Python."""

import importlib
from typing import Any

from murni import config, errors, lax, numpy, tree, tree_util
from murni._callbacks import check, io_callback, pure_callback
from murni._devices import (
    block_until_ready,
    device_get,
    device_put,
    make_array_from_callback,
    make_array_from_process_local_data,
    make_array_from_single_device_arrays,
)
from murni._stablehlo import to_stablehlo
from murni.core.array import Array
from murni.core.devices import (
    Device,
    device_count,
    devices,
    local_device_count,
    local_devices,
    process_count,
    process_index,
)
from murni.core.errors import CheckError
from murni.core.mesh import Mesh, make_mesh, set_mesh
from murni.core.sharding import NamedSharding, PartitionSpec
from murni.transforms.autodiff.gradients import grad, jvp, linear_transpose, linearize, value_and_grad, vjp
from murni.transforms.autodiff.jacobians import hessian, jacfwd, jacrev
from murni.transforms.batching.vmap import vmap
from murni.transforms.control.checkpoint import checkpoint
from murni.transforms.custom.custom_batching import custom_vmap, sequential_vmap
from murni.transforms.custom.derivatives import custom_jvp, custom_vjp
from murni.transforms.custom.linear_call import linear_call
from murni.transforms.jit.jitted import disable_jit, jit
from murni.transforms.jit.placement import with_sharding_constraint
from murni.transforms.jit.stages import Compiled, Lowered
from murni.transforms.parallel.pmap import pmap
from murni.transforms.parallel.shard_map import shard_map
from murni.transforms.shapes import ShapeDtypeStruct, eval_shape, make_jaxpr
from murni.transforms.taylor import jet

__version__ = "0.1.0"
__all__ = [
    "Array",
    "CheckError",
    "Compiled",
    "Device",
    "Lowered",
    "Mesh",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "ShapeDtypeStruct",
    "block_until_ready",
    "check",
    "checkpoint",
    "config",
    "custom_jvp",
    "custom_vjp",
    "custom_vmap",
    "device_count",
    "device_get",
    "device_put",
    "devices",
    "disable_jit",
    "errors",
    "eval_shape",
    "grad",
    "hessian",
    "io_callback",
    "jacfwd",
    "jacrev",
    "jet",
    "jit",
    "jvp",
    "lax",
    "linear_call",
    "linear_transpose",
    "linearize",
    "local_device_count",
    "local_devices",
    "make_array_from_callback",
    "make_array_from_process_local_data",
    "make_array_from_single_device_arrays",
    "make_jaxpr",
    "make_mesh",
    "numpy",
    "pmap",
    "process_count",
    "process_index",
    "pure_callback",
    "remat",
    "sequential_vmap",
    "set_mesh",
    "shard_map",
    "to_stablehlo",
    "tree",
    "tree_util",
    "value_and_grad",
    "vjp",
    "vmap",
    "with_sharding_constraint",
]  # fmt: skip

remat = checkpoint
P = PartitionSpec

# These load at first use, so that `import murni` stays fast.
_LAZY = (
    "checkify", "compat", "data", "debug", "dtypes", "export", "extend", "flatten_util", "image", "inspection", "nn",
    "ops", "optim", "random", "scipy", "sharding", "sparse", "store", "testing", "torch",
)  # fmt: skip
_INSPECTION = ("explain", "profile")


def __getattr__(name: str) -> Any:
    if name in _INSPECTION:
        return getattr(importlib.import_module(f"{__name__}.inspection"), name)
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'murni' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_LAZY, *_INSPECTION])
