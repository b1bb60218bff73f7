"""What `jax.experimental.sparse` has besides the names of `murni.sparse`."""

import sys

import murni
from murni.sparse import BCOO, BCSR, SparseEfficiencyWarning

__all__ = ["CuSparseEfficiencyWarning"]


class CuSparseEfficiencyWarning(SparseEfficiencyWarning):
    """Programs filter it. Murni uses no cuSPARSE, so it never warns of that."""


# Keras knows a sparse array by the module of its class.
if getattr(sys.modules.get("jax"), "Array", None) is murni.Array:
    BCOO.__module__ = BCSR.__module__ = "jax.experimental.sparse"
