"""Where arrays live, and moving trees of them between there and NumPy."""

from typing import Any

import numpy as np

from murni.core import dtypes, tree
from murni.core.array import Array, as_array, is_array_like
from murni.core.devices import CPU


def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """The tree `x` with its NumPy arrays and numbers as Arrays. The keywords only permit savings."""
    if any(leaf != CPU for leaf in tree.leaves(device)):
        raise TypeError(f"device_put needs one of murni.devices() or None, not {device!r:.80}.")
    return tree.tree_map(lambda leaf: as_array(leaf) if is_array_like(leaf) else leaf, x)


def device_get(x: Any) -> Any:
    """The tree `x` with its Arrays as read-only NumPy arrays. Random keys stay as they are."""
    return tree.tree_map(lambda a: np.asarray(a) if isinstance(a, Array) and a.dtype != dtypes.key else a, x)


def block_until_ready(x: Any) -> Any:
    """Give the tree `x` once all its arrays are computed. On the CPU a call returns only when they are."""
    return x
