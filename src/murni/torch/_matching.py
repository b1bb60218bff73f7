"""The PyTorch layers that a layer of Murni's matches."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn as layers

from murni.torch._syntax import call, code


class Match(NamedTuple):
    constructor: ast.Call
    ndim: int | None = None  # The axes of the one example that it takes; -1 for all but the first; None for a batch.
    is_random: bool = False
    is_stateful: bool = False

    @property
    def has_modes(self) -> bool:
        return self.is_random or self.is_stateful


def _made(title: str, module: Any, has_key: bool = False, **options: Any) -> ast.Call:
    for tensor in [*module.parameters(), *module.buffers()][:1]:
        options["dtype"] = None if tensor.dtype == torch.float32 else tensor.dtype
    return call(code(title), **options, **({"key": code("next(keys)")} if has_key else {}))


def _short(sizes: Any) -> Any:
    return sizes[0] if isinstance(sizes, tuple | list) and len(set(sizes)) == 1 else sizes


def _linear(m: Any) -> Match:
    outputs, inputs = m.weight.shape
    return Match(_made("nn.Linear", m, True, in_features=inputs, out_features=outputs, use_bias=m.bias is not None), 1)


def _embedding(m: Any) -> Match | None:
    if m.padding_idx is not None or m.max_norm is not None or m.scale_grad_by_freq:
        return None
    return Match(_made("nn.Embedding", m, True, num_embeddings=m.weight.shape[0], embedding_size=m.weight.shape[1]))


def _convolution(m: Any) -> Match:
    outputs, inputs, *kernel = m.weight.shape
    options = {name: _short(getattr(m, name)) for name in ("stride", "padding", "dilation", "groups")}
    sizes = {"in_channels": inputs * m.groups, "out_channels": outputs, "kernel_size": _short(tuple(kernel))}
    options |= {"use_bias": m.bias is not None, "padding_mode": m.padding_mode.upper()}
    return Match(_made(f"nn.Conv{len(kernel)}d", m, True, **sizes, **options), len(kernel) + 1)


def _whole_norm(m: Any) -> Match | None:
    shape, bias = tuple(m.normalized_shape), getattr(m, "bias", None)
    if m.eps is None and getattr(m.weight, "dtype", None) != torch.float32:  # It then depends on the input's dtype.
        return None
    options: dict[str, Any] = {
        "eps": torch.finfo(torch.float32).eps if m.eps is None else m.eps,
        "use_weight": m.weight is not None,
        "use_bias": bias is not None,
    }
    title = "nn.LayerNorm" if isinstance(m, layers.LayerNorm) else "nn.RMSNorm"
    return Match(_made(title, m, shape=shape if len(shape) > 1 else shape[0], **options), len(shape))


def _group_norm(m: Any) -> Match | None:
    if (m.weight is None) != (m.bias is None):
        return None
    options = {"groups": m.num_groups, "channels": m.num_channels, "eps": m.eps, "channelwise_affine": m.affine}
    return Match(_made("nn.GroupNorm", m, **options), -1)


def _batch_norm(m: Any) -> Match | None:
    if not m.track_running_stats or len(list(m.buffers())) != 3 or (m.weight is None) != (m.bias is None):
        return None
    options = {"channels": m.num_features, "eps": m.eps, "momentum": m.momentum, "affine": m.weight is not None}
    return Match(_made("BatchNorm", m, **options), is_stateful=True)


def _pool(title: str, m: Any) -> Match | None:
    unusual = getattr(m, "return_indices", False) or getattr(m, "divisor_override", None)
    if unusual or getattr(m, "ceil_mode", False) or _short(getattr(m, "dilation", 1)) != 1:
        return None
    if hasattr(m, "output_size"):
        options = {"target_shape": _short(m.output_size)}
    elif getattr(m, "count_include_pad", True) or _short(m.padding) == 0:
        options = {name: _short(getattr(m, name)) for name in ("kernel_size", "stride", "padding")}
    else:
        return None
    if any(size is None or (isinstance(size, tuple | list) and None in size) for size in options.values()):
        return None
    return Match(_made(f"nn.{title}", m, **options), int(title[-2]) + 1)


_RULES: dict[type, Callable[[Any], Match | None]] = {
    layers.Linear: _linear,
    layers.Embedding: _embedding,
    layers.Dropout: lambda m: Match(_made("nn.Dropout", m, p=m.p), is_random=True),
    layers.GroupNorm: _group_norm,
    **dict.fromkeys((layers.LayerNorm, layers.RMSNorm), _whole_norm),
    **dict.fromkeys((layers.Conv1d, layers.Conv2d, layers.Conv3d), _convolution),
    **dict.fromkeys((layers.BatchNorm1d, layers.BatchNorm2d, layers.BatchNorm3d), _batch_norm),
    **{
        getattr(layers, title): lambda m, title=title: _pool(title, m)  # type: ignore[misc]
        for title in (f"{kind}Pool{rank}d" for kind in ("Max", "Avg", "AdaptiveAvg") for rank in (1, 2, 3))
    },
}
_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


def behaves_as(module: layers.Module, base: type) -> bool:
    """Whether `module` is a `base` that neither a subclass nor a hook has changed."""
    if not isinstance(module, base) or module._forward_hooks or module._forward_pre_hooks:
        return False
    methods = ("forward", "_conv_forward", "__call__", "__iter__", "__getitem__")
    return all(getattr(type(module), m, None) is getattr(base, m, None) and m not in vars(module) for m in methods)


def match(module: layers.Module) -> Match | None:
    base = next((cls for cls in type(module).__mro__ if cls in _RULES), None)
    if base is None or not behaves_as(module, base) or module._modules or module._non_persistent_buffers_set:
        return None
    buffers = set(module._buffers) & {"weight", "bias"}
    if buffers or set(module.state_dict()) - _TENSORS or {"weight", "bias"} & set(vars(module)):
        return None
    return _RULES[base](module)
