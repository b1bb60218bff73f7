"""Names that libraries need in order to import, for features that Murni lacks. Using one raises."""

from typing import Any, NoReturn

from murni.compat._primitives import Primitive

_REFS = "Murni has no mutable arrays. Return the new value, or carry it through the loop."
_PALLAS = "Murni has no Pallas kernels. Write the kernel in jax.numpy, which the compiler fuses."
_CLUSTERS = "It needs XLA's distributed runtime. Save arrays of several processes with murni.store."


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported: `jax` is an alias for Murni in this process. {reason}")


class _Absent(type):
    """Such a class can be subclassed, and named in annotations and in `isinstance`, but not called."""

    _reason: str

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(cls.__name__, cls._reason)


def absent(names: str, reason: str) -> dict[str, Any]:
    return {name: _Absent(name, (), {"_reason": reason}) for name in names.split()}


class Effect:
    """A library may declare an effect, but no primitive can have it."""


class ExtendedDType:
    """A library may declare a dtype, but no array can have it."""


class HiPrimitive(Primitive):
    def bind(self, *args: Any, **params: Any) -> NoReturn:
        refuse(f"The hijax primitive {self}", _REFS)


class _Declared:
    """Part of the declaration of a hijax type. No value has such a type, as only a HiPrimitive could make one."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    add_type = __init__


_SPLASH = "jax.experimental.pallas.ops.tpu.splash_attention"
MODULES: dict[str, list[Any]] = {
    "jax": [absent("Ref freeze new_ref", _REFS)],
    "jax.experimental": [absent("cur_qdd", _REFS)],
    "jax.experimental.array_serialization.serialization": [
        absent("GlobalAsyncCheckpointManager GlobalAsyncCheckpointManagerBase get_tensorstore_spec", _CLUSTERS)
    ],
    "jax.experimental.colocated_python": [
        absent("colocated_cpu_devices colocated_python colocated_python_class", _CLUSTERS)
    ],
    "jax.experimental.colocated_python.func": [],
    "jax.experimental.colocated_python.serialization": [absent("DeviceList", _CLUSTERS)],
    "jax.experimental.hijax": [
        "jax.core:AbstractValue",
        "jax.interpreters.ad",
        absent("AvalMutableQDD AvalQDD HiPrim HiType MutableHiType VJPHiPrimitive", _REFS),
        dict.fromkeys(("aval_method", "aval_property", "register_hitype"), _Declared),
        {"HiPrimitive": HiPrimitive, "control_flow_allowed_effects": _Declared()},
    ],
    "jax.experimental.pallas": [absent("BlockSpec pallas_call program_id", _PALLAS)],
    "jax.experimental.pallas.triton": [absent("CompilerParams atomic_add load store", _PALLAS)],
    f"{_SPLASH}.splash_attention_kernel": [absent("SegmentIds make_splash_mha", _PALLAS)],
    f"{_SPLASH}.splash_attention_mask": [absent("CausalMask MultiHeadMask NumpyMask", _PALLAS)],
    "jax.extend.core": [{"Effect": Effect}],
    "jax.extend.ifrt_programs": [absent("ifrt_programs", _CLUSTERS)],
    "jax.interpreters.pxla": [],
    "jax._src.dtypes": [{"ExtendedDType": ExtendedDType}],
    "jax._src.state.types": [absent("AbstractRef", _REFS)],
}
