"""Whole optimisers: chains of the other transformations, with optax's arguments and defaults.

Every `learning_rate` is a number or a schedule, and every mask takes the forms that `masked` describes.
"""

from collections.abc import Sequence
from typing import Any

from murni.core import dtypes, tree
from murni.core.array import Array
from murni.core.sizes.arithmetic import greater
from murni.optim import _moments as moments
from murni.optim import _scaling as scaling
from murni.optim._base import GradientTransformation, Rate, chain, stateless
from murni.optim._masks import mask_flags, partition
from murni.optim._scaling import add_decayed_weights, scale_by_learning_rate


def _momentum(momentum: float | None, nesterov: bool, dtype: Any = None) -> GradientTransformation:
    if nesterov and momentum is None:
        raise ValueError("nesterov=True needs a momentum, such as momentum=0.9.")
    return scaling.identity() if momentum is None else moments.trace(momentum, nesterov, dtype)


def sgd(
    learning_rate: Rate, momentum: float | None = None, nesterov: bool = False, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Gradient descent, with or without momentum."""
    return chain(_momentum(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam."""
    direction = moments.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam with decoupled weight decay, where `mask` is true."""
    direction = moments.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, add_decayed_weights(weight_decay, mask), scale_by_learning_rate(learning_rate))


def adagrad(learning_rate: Rate, initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> GradientTransformation:
    """Adagrad: steps shrink as squared gradients add up."""
    return chain(moments.scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate))


def rmsprop(
    learning_rate: Rate,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp. PyTorch's is `decay=0.99, eps_in_sqrt=False`."""
    normalise = moments.scale_by_stddev if centered else moments.scale_by_rms
    direction = normalise(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    return chain(direction, scale_by_learning_rate(learning_rate), _momentum(momentum, nesterov))


def lamb(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: Rate = 0.0,
    mask: Any = None,
) -> GradientTransformation:
    """LAMB: AdamW with each array's step sized by that array's norm, for very large batches."""
    return chain(
        moments.scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def lion(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-3,
    mask: Any = None,
) -> GradientTransformation:
    """Lion: every element moves by the learning rate, and the state is one array a parameter."""
    direction = moments.scale_by_lion(b1, b2, mu_dtype)
    return chain(direction, add_decayed_weights(weight_decay, mask), scale_by_learning_rate(learning_rate))


def adafactor(
    learning_rate: Rate | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: float | None = 1.0,
    momentum: float | None = None,
    dtype_momentum: Any = dtypes.float32,
    weight_decay_rate: float | None = None,
    eps: float = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Adafactor, whose state for a large matrix is two vectors."""
    steps = [moments.scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)]
    if clipping_threshold is not None:
        steps.append(scaling.clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        steps.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        steps.append(scaling.scale_by_param_block_rms())
    if momentum is not None:
        steps.append(moments.ema(momentum, debias=False, accumulator_dtype=dtype_momentum))
    if weight_decay_rate is not None:
        steps.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return chain(*steps, scaling.scale(-1))


def muon(
    learning_rate: Rate,
    ns_coeffs: Sequence[float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate | None = None,
    consistent_rms: float | None = None,
    mask: Any = None,
    output_axis: int = -1,
) -> GradientTransformation:
    """Muon where `mask` is true, by default for arrays of two axes, and AdamW for the rest.

    A matrix's step grows by sqrt(outputs / inputs) if that exceeds 1, or is sized to `consistent_rms`. As in optax,
    outputs lie along the last axis; for the weights of `nn.Linear`, set `output_axis=-2`.
    """
    if output_axis not in (-1, -2):
        raise ValueError(f"muon: output_axis must be -1 or -2, not {output_axis}.")

    def sized(x: Array) -> Array:
        inputs, outputs = x.shape[-3 - output_axis], x.shape[output_axis]
        longer = greater(inputs, outputs)
        if consistent_rms is None:
            return x * (greater(longer, 1) / greater(inputs, 1)) ** 0.5
        return x * (consistent_rms * longer**0.5)

    def labels(params: Any) -> Any:
        leaves, structure = tree.flatten(params)
        flags = [x.ndim == 2 for x in leaves] if mask is None else mask_flags(mask, params)
        return structure.unflatten("muon" if flag else "adam" for flag in flags)

    matrices = chain(
        moments.scale_by_muon(ns_coeffs, ns_steps, beta, eps, mu_dtype, nesterov=nesterov),
        stateless(lambda updates, _: tree.tree_map(sized, updates)),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    others = adamw(rate, adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay, nesterov=nesterov)
    return partition({"muon": matrices, "adam": others}, labels)
