"""Histograms."""

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.torch.aten._operands import Scalar, cast, floating, require
from murni.torch.aten._registry import operator
from murni.torch.aten._scattering import index_add


@operator()
def bincount(self: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    """The shape of the result depends on data, so this works only outside `jit`."""
    length = max(int(jnp.max(self, initial=0)) + 1 if self.size else 0, minlength)
    dtype = dtypes.int64 if weights is None else weights.dtype if weights.dtype == dtypes.float32 else dtypes.float64
    return index_add(jnp.zeros(length, dtype), 0, self, jnp.ones_like(self) if weights is None else weights)


@operator()
def histc(self: Array, bins: int = 100, min: Scalar = 0, max: Scalar = 0) -> Array:
    require(min <= max, "histc", f"min, {min}, must not be above max, {max}.")
    x = cast(lax.stop_gradient(self).ravel(), dtypes.float64 if self.dtype == dtypes.float64 else dtypes.float32)
    if min == max:
        margin = jnp.min(x) == jnp.max(x)
        min, max = jnp.min(x) - margin, jnp.max(x) + margin
    else:
        min, max = (cast(cast(bound, floating(self.dtype)), x.dtype) for bound in (min, max))
    places = jnp.minimum(cast((x - min) * bins / (max - min), dtypes.int32), bins - 1)
    counts = jnp.zeros(bins, dtypes.int64).at[jnp.where((x >= min) & (x <= max), places, bins)].add(1, mode="drop")
    return cast(counts, self.dtype)
