"""Tables of embeddings."""

import murni.numpy as jnp
from murni import lax
from murni.core import dtypes
from murni.core.array import Array
from murni.torch.aten._indexing import rows
from murni.torch.aten._operands import cast, chosen, require
from murni.torch.aten._registry import operator
from murni.transforms.custom.derivatives import custom_jvp


@custom_jvp
def _with_slope(x: Array, slope: Array) -> Array:
    return x


_with_slope.defjvps(lambda tangent, _, x, slope: tangent * slope, None)


@operator()
def embedding(
    weight: Array, indices: Array, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Array:
    result = rows(weight, 0, indices)
    if scale_grad_by_freq:
        counts = jnp.zeros(weight.shape[0], dtypes.int32).at[indices].add(1)
        result = _with_slope(result, 1 / cast(counts[indices][..., None], weight.dtype))
    if padding_idx >= 0:
        result = _with_slope(result, cast(indices[..., None] != padding_idx, weight.dtype))
    return result


@operator(".default", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array, Array, Array, Array]:
    """The sum, mean or maximum of each bag; then the bag of each index, the bags' sizes, and the rows of the maxima.

    PyTorch fills the last three only as far as its backward pass needs them. Here the first two are always filled.
    """
    name, count = "embedding_bag", offsets.shape[0] - include_last_offset
    kind = chosen(name, "mode", mode, {0: "sum", 1: "mean", 2: "max"})
    require(not scale_grad_by_freq, name, "scale_grad_by_freq is not supported. Use embedding.", NotImplementedError)
    require(per_sample_weights is None or kind == "sum", name, "per_sample_weights go only with sums.")
    bags = jnp.cumsum(jnp.zeros(indices.size, dtypes.int32).at[offsets].add(1, mode="drop")) - 1
    targets = jnp.where(indices == padding_idx, count, bags)  # Past the end: dropped.
    sizes = jnp.zeros(count, dtypes.int32).at[targets].add(1, mode="drop")
    values, shape = rows(weight, 0, indices), (count, weight.shape[1])
    if kind == "max":
        plain, last = lax.stop_gradient(values), indices.size
        peaks = jnp.full(shape, -jnp.inf, weight.dtype).at[targets].max(plain, mode="drop")
        reached = (plain == jnp.take(peaks, targets, 0, mode="clip")) | jnp.isnan(plain)
        first = jnp.full(shape, last).at[targets].min(jnp.where(reached, jnp.arange(last)[:, None], last), mode="drop")
        result = jnp.take_along_axis(values, first, 0, mode="fill", fill_value=0)
        winners = jnp.take(indices, first, mode="fill", fill_value=0)
    else:
        values = values if per_sample_weights is None else values * per_sample_weights[:, None]
        result, winners = jnp.zeros(shape, weight.dtype).at[targets].add(values, mode="drop"), jnp.zeros_like(sizes)
        result = result / cast(jnp.maximum(sizes, 1), weight.dtype)[:, None] if kind == "mean" else result
    return result, cast(bags, indices.dtype), cast(sizes, indices.dtype), cast(winners, indices.dtype)


@operator(".default", ".padding_idx")
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`_embedding_bag`, except that a negative `padding_idx` counts from the end."""
    options = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    padding = -1 if padding_idx is None else range(weight.shape[0])[padding_idx]
    return _embedding_bag(weight, indices, offsets, *options, padding)
