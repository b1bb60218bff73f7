"""The inspection part of the Python array API standard."""

import sys
from types import ModuleType
from typing import Any

from murni.core import devices, dtypes
from murni.core.array import Array
from murni.core.dtypes import DType
from murni.core.sharding import check_placement
from murni.numpy._types import isdtype

VERSION = "2024.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", VERSION)


def array_namespace(self: Array, *, api_version: str | None = None) -> ModuleType:
    """The module whose functions work on this array."""
    if api_version is not None and api_version not in _VERSIONS:
        raise ValueError(f"Version {api_version!r} of the array API is not available. Use one of {_VERSIONS}.")
    return sys.modules["murni.numpy"]


class NamespaceInfo:
    """The devices, dtypes and optional features that are available."""

    def capabilities(self) -> dict[str, Any]:
        # Shapes that depend on data work eagerly, but the standard asks for what always works.
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> devices.Device:
        return devices.devices()[0]

    def devices(self) -> list[Any]:
        return list(devices.devices())

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        check_placement(device)
        kinds = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}
        return {name: dtypes.explicit(python_type) for name, python_type in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        check_placement(device)
        standard = [dtype for dtype in dtypes.KINDS if dtype not in (*dtypes.HALVES, *dtypes.SMALL, dtypes.key)]
        return {d.name: d for d in standard if dtypes.explicit(d) == d and (kind is None or isdtype(d, kind))}
