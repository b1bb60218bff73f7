"""Which modules `jax` has under the alias, and where their names come from."""

import types
from collections.abc import Mapping
from typing import Any

# A module, its name (so that it is loaded at first use), or the names themselves.
Source = str | types.ModuleType | Mapping[str, Any]

# These packages of Murni, with their public submodules, have JAX's layout.
MIRRORED = frozenset(
    ["debug", "dtypes", "errors", "flatten_util", "image", "lax", "numpy", "ops", "random", "scipy", "tree", "tree_util"]
)

MODULES: dict[str, list[Source]] = {
    "jax": ["murni", {"block_until_ready": lambda x: x}],
    "jax.nn": ["murni.nn.functions"],
    "jax.nn.initializers": ["murni.nn.initializers"],
}
