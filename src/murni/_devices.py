"""Where arrays live, and moving trees of them between there and NumPy."""

import dataclasses
from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, as_array, is_array_like


@dataclasses.dataclass(frozen=True)
class Device:
    """A processor with its own memory. All the cores of this machine are one device."""

    id: int = 0
    platform: str = "cpu"
    device_kind: str = "cpu"
    process_index: int = 0

    def __str__(self) -> str:
        return f"{self.platform}:{self.id}"


_CPU = Device()


def devices(backend: str | None = None) -> list[Device]:
    """The devices that can hold arrays."""
    if backend not in (None, _CPU.platform):
        raise RuntimeError(f"There is no {backend!r} device. Leave out the argument to list those that exist.")
    return [_CPU]


def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """The tree `x` with its NumPy arrays and numbers as Arrays. The keywords only permit savings."""
    if any(leaf != _CPU for leaf in tree.leaves(device)):
        raise TypeError(f"device_put needs one of murni.devices() or None, not {device!r:.80}.")
    return tree.tree_map(lambda leaf: as_array(leaf) if is_array_like(leaf) else leaf, x)


def device_get(x: Any) -> Any:
    """The tree `x` with its Arrays as read-only NumPy arrays. Random keys stay as they are."""
    return tree.tree_map(lambda a: np.asarray(a) if isinstance(a, Array) and a.dtype != dtypes.key else a, x)


def block_until_ready(x: Any) -> Any:
    """Wait until every array of the tree `x` is computed, and give `x`."""
    for leaf in tree.leaves(x):
        if isinstance(leaf, Array):
            leaf.block_until_ready()
    return x
