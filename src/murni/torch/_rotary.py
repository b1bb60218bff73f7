"""Rotary embeddings whose frequencies depend on the length of the text, as pure functions.

transformers keeps such frequencies in a buffer, and picks them by the longest text of the batch.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


def _scaled_kinds(module: Any) -> set[Any]:
    kinds = getattr(module, "rope_type", None)
    return set(kinds.values() if isinstance(kinds, dict) else [kinds]) & {"dynamic", "longrope"}


def _parameters(module: Any, layer_type: str | None) -> dict[str, Any]:
    return module.config.rope_parameters if layer_type is None else module.config.rope_parameters[layer_type]


def _rotations(
    module: Any, lengths: torch.Tensor | None, x: torch.Tensor, position_ids: torch.Tensor, layer_type: Any = None
) -> Any:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # noqa: PLC0415 (An optional dependency.)

    parameters = _parameters(module, layer_type)
    if parameters["rope_type"] not in ("dynamic", "longrope"):
        return type(module).forward(module, x, position_ids, layer_type)
    frequencies_for = functools.partial(
        ROPE_INIT_FUNCTIONS[parameters["rope_type"]], module.config, x.device, layer_type=layer_type
    )
    lengths = (position_ids.max() + 1 if lengths is None else lengths).reshape(-1, 1)
    if parameters["rope_type"] == "dynamic":
        frequencies, scale = frequencies_for(seq_len=lengths)
    else:
        switch = parameters["original_max_position_embeddings"]
        (short, scale), (long, _) = frequencies_for(seq_len=switch), frequencies_for(seq_len=switch + 1)
        frequencies = torch.where(lengths > switch, long, short)
    angles = position_ids[..., None].float() * frequencies[:, None].float()
    angles = torch.cat([angles, angles], -1)
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)


@contextlib.contextmanager
def pure_rotary(model: torch.nn.Module, lengths: torch.Tensor | None = None) -> Iterator[None]:
    """Pick each row's frequencies by its entry in `lengths`, or else all by the greatest position."""
    with contextlib.ExitStack() as stack:
        for module in filter(_scaled_kinds, model.modules()):
            stack.enter_context(mock.patch.object(module, "forward", functools.partial(_rotations, module, lengths)))
        yield


def frequency_switch(model: torch.nn.Module) -> int | None:
    """The length beyond which LongRoPE takes other frequencies, so that the keys in a cache are out of date."""
    for module in (module for module in model.modules() if "longrope" in _scaled_kinds(module)):
        for layer_type in module.rope_type if isinstance(module.rope_type, dict) else [None]:
            if (parameters := _parameters(module, layer_type))["rope_type"] == "longrope":
                return int(parameters["original_max_position_embeddings"])
    return None
