"""Whose code is read for guards, and warned of. That goes by its package, never by where it is installed."""

import sys
import types
from typing import Any

CONVERTED = "converted_by_murni"  # The package of the code that the importer writes and runs, which has no state.
_PLUMBING = {*sys.stdlib_module_names, CONVERTED, "llvmlite", "ml_dtypes", "numpy", "scipy", "torch", "_pytest"} - {
    "__main__",
    "configparser",
}
_HAVE_GLOBALS = (types.FunctionType, types.FrameType, types.ModuleType)
_COMPILED = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class written in Python has.
# These keep their own state in step with `jit`, and call back the user's functions. They also reuse keys and
# compile for many shapes on purpose.
_FRAMEWORKS = frozenset([
    "absl", "beartype", "blackjax", "chex", "diffrax", "distrax", "dynamax", "einops", "equinox", "evosax", "flax",
    "haiku", "interpax", "jax", "jax_md", "jaxlib", "jaxopt", "jaxtyping", "keras", "lineax", "mujoco", "murni",
    "numpyro", "optax", "optimistix", "orbax", "ott", "tensorflow_probability", "typeguard",
])  # fmt: skip


def module_of(value: Any) -> str:
    """The module of a function, frame, class or module, or else of the value's class."""
    if isinstance(value, types.FunctionType):  # `functools.wraps` makes its `__module__` that of another.
        name = value.__globals__.get("__name__")
    elif isinstance(value, types.FrameType):
        name = value.f_globals.get("__name__")
    elif isinstance(value, types.ModuleType):
        name = vars(value).get("__name__")
    else:
        name = getattr(value if isinstance(value, type) else type(value), "__module__", None)
    return name if isinstance(name, str) else ""


def package_of(value: Any) -> str:
    return module_of(value).partition(".")[0]


def own_dict(value: Any) -> Any:
    """The `__dict__` of `value`, or None. A proxy's `__getattr__` is not asked, as it may answer anything."""
    try:
        return type(value).__getattribute__(value, "__dict__")  # type: ignore[call-arg, arg-type]
    except AttributeError:
        return None


def is_framework(value: Any) -> bool:
    return package_of(value) in _FRAMEWORKS


def is_followed(value: Any) -> bool:
    cls = value if isinstance(value, type) else type(value)
    if cls.__flags__ & _COMPILED and not isinstance(value, _HAVE_GLOBALS):
        return False
    package = package_of(value)
    return package not in _PLUMBING and package not in _FRAMEWORKS
