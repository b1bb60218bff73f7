"""Which modules `jax` has under the alias, and where their names come from."""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import murni
from murni.compat import _callbacks, _checkpointing, _core, _derivatives, _primitives, _sharding, _stages
from murni.compat._config import SWITCHES, config
from murni.core import dtypes
from murni.core.source import is_internal
from murni.primitives.elementwise import stop_gradient
from murni.transforms.forward import Dual

# A module or the names themselves. A string is loaded at first use: "module", or "module:name" for one of its names.
Source = str | types.ModuleType | Mapping[str, Any]

# These packages of Murni, with their public submodules, have JAX's layout.
MIRRORED = frozenset(
    [
        "debug",
        "dtypes",
        "errors",
        "flatten_util",
        "image",
        "lax",
        "numpy",
        "ops",
        "random",
        "scipy",
        "tree",
        "tree_util",
    ]
)
# What `import jax` loads, so that it costs a program's first call nothing.
LOADED_WITH_JAX = (
    "core", "custom_derivatives", "debug", "dlpack", "dtypes", "errors", "image", "lax", "lax.linalg", "nn",
    "nn.initializers", "numpy", "numpy.fft", "numpy.linalg", "ops", "random", "scipy", "sharding", "stages", "tree",
    "tree_util", "typing",
)  # fmt: skip
RELEASE = "0.10.2"  # The one whose interface this is.
_VERSION = {"__version__": RELEASE, "__version_info__": tuple(map(int, RELEASE.split(".")))}


class TypePromotionError(ValueError):
    """What JAX raises under strict promotion. Libraries catch it; Murni always promotes."""


def _pick(module: types.ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _nothing_pending() -> None:
    """Every effect has happened by the time its call returns."""


@contextlib.contextmanager
def _named_scope(name: str) -> Iterator[None]:
    """Names only label XLA's profiles. Murni labels each operation with its source line."""
    yield


def _backend(platform: str | None = None) -> Any:
    return types.SimpleNamespace(platform=murni.devices(platform)[0].platform, devices=murni.devices)


_TOP = {
    **_pick(murni, "Array Device ShapeDtypeStruct block_until_ready device_get devices disable_jit eval_shape"),
    **_pick(murni, "grad hessian jacfwd jacrev jvp linear_transpose linearize value_and_grad vjp vmap"),
    **_pick(_checkpointing, "checkpoint checkpoint_policies remat"),
    **_pick(_core, "ensure_compile_time_eval make_jaxpr"),
    **_pick(_derivatives, "closure_convert custom_gradient custom_jvp custom_vjp"),
    **_pick(murni, "NamedSharding P device_count device_put local_device_count local_devices pmap set_mesh shard_map"),
    **_pick(murni, "make_array_from_callback make_array_from_process_local_data make_array_from_single_device_arrays"),
    **_pick(murni, "process_count process_index"),
    **_pick(_sharding, "device_put_replicated device_put_sharded make_mesh"),
    **_pick(_stages, "clear_caches jit"),
    "checking_leaks": SWITCHES["check_tracer_leaks"],
    "config": config,
    "default_backend": lambda: murni.devices()[0].platform,
    "effects_barrier": _nothing_pending,
    "float0": dtypes.float0,
    "host_count": murni.process_count,
    "host_id": murni.process_index,
    "jacobian": murni.jacrev,
    "named_call": lambda fun, *, name=None: fun,
    "named_scope": _named_scope,
    "pure_callback": _callbacks.pure_callback,
    "reshard": murni.with_sharding_constraint,
    "typeof": _core.get_aval,
}

MODULES: dict[str, list[Source]] = {
    "jax": [_TOP, SWITCHES, _VERSION],
    "jax.ad_checkpoint": [_checkpointing],
    "jax.core": [_core, _pick(_primitives, "Primitive")],
    "jax.custom_derivatives": [_derivatives],
    "jax.debug": [{"visualize_array_sharding": lambda arr, **style: murni.sharding.visualize(arr)}],
    "jax.distributed": [{"initialize": _sharding.initialize, "shutdown": _nothing_pending}],
    "jax.dlpack": ["murni.numpy:from_dlpack"],
    "jax.dtypes": [{"TypePromotionError": TypePromotionError}],
    "jax.errors": [_pick(_callbacks, "JaxRuntimeError")],
    "jax.experimental": [
        _pick(_callbacks, "io_callback"),
        {"enable_x64": SWITCHES["enable_x64"], "disable_x64": lambda: SWITCHES["enable_x64"](False)},
    ],
    "jax.experimental.compilation_cache": [],
    "jax.experimental.compilation_cache.compilation_cache": [
        {"set_cache_dir": lambda path: config.update("jax_compilation_cache_dir", path)}
    ],
    "jax.experimental.mesh_utils": [_pick(_sharding, "create_device_mesh")],
    "jax.experimental.multihost_utils": [
        _pick(_sharding, "broadcast_one_to_all host_local_array_to_global_array process_allgather sync_global_devices")
    ],
    "jax.experimental.pjit": [{"pjit": _stages.jit}],
    "jax.experimental.shard_map": [_pick(murni, "shard_map")],
    "jax.experimental.ode": ["murni.scipy.integrate:odeint"],
    "jax.extend": [],
    "jax.extend.backend": [{"get_backend": _backend}],
    "jax.extend.core": [_core, _pick(_primitives, "Primitive")],
    "jax.interpreters": [],
    "jax.interpreters.ad": [
        _pick(_primitives, "UndefinedPrimal Zero defjvp deflinear2 instantiate_zeros is_undefined_primal"),
        _pick(_primitives, "primitive_jvps primitive_transposes"),
        {"JVPTracer": Dual},
    ],
    "jax.interpreters.batching": [
        _pick(_primitives, "axis_primitive_batchers defvectorized fancy_primitive_batchers primitive_batchers"),
        {"not_mapped": None},
    ],
    "jax.interpreters.mlir": [_pick(_primitives, "lower_fun register_lowering")],
    "jax.interpreters.xla": [_pick(_primitives, "apply_primitive")],
    "jax.lax": [
        {"stop_gradient_p": stop_gradient},
        "murni.numpy:broadcast_shapes",
    ],
    "jax.nn": ["murni.nn.functions"],
    "jax.nn.initializers": ["murni.nn.initializers"],
    # These only label a profile, and none can be started.
    "jax.profiler": [
        dict.fromkeys(("StepTraceAnnotation", "TraceAnnotation"), lambda name, **labels: _named_scope(name)),
        {"annotate_function": lambda func, name=None, **labels: func},
    ],
    "jax.sharding": [
        _pick(murni.sharding, "AbstractMesh AxisType Mesh NamedSharding PartitionSpec Sharding SingleDeviceSharding"),
        _pick(_sharding, "get_abstract_mesh"),
        {"reshard": murni.with_sharding_constraint, "set_mesh": murni.set_mesh, "use_mesh": murni.set_mesh},
    ],
    "jax.stages": [_stages],
    "jax.test_util": ["murni.testing"],
    "jax.typing": [
        {
            "ArrayLike": murni.Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex,
            "DTypeLike": str | type | np.dtype,
        }
    ],
    "jax.version": [_VERSION],
    # The private modules that Equinox and jaxtyping import.
    "jax._src": [],
    "jax._src.dispatch": [_pick(_primitives, "apply_primitive")],
    "jax._src.dtypes": [{"TypePromotionError": TypePromotionError}],
    # JAX hides the frames of registered files from tracebacks. Murni hides only its own.
    "jax._src.traceback_util": [
        {"register_exclusion": lambda path: None, "include_frame": lambda frame: not is_internal(frame)}
    ],
}
