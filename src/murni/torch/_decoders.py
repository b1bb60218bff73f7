"""Converting a Hugging Face language model into a step over a key/value cache of fixed capacity."""

import inspect
from typing import Any

import torch

from murni.torch._converting import convert
from murni.torch._generation import Decoder
from murni.torch._structures import described
from murni.torch._tensors import dtype_of
from murni.torch._tracing.capturing import unchanged


def _fixed_cache(tensors: Any, positions: torch.Tensor) -> Any:
    from transformers.cache_utils import Cache, DynamicLayer  # noqa: PLC0415 (Only this function needs it.)

    class Layer(DynamicLayer):
        is_compileable = True
        keys: torch.Tensor
        values: torch.Tensor

        def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
            self.keys, self.values, self.is_initialized = keys, values, True

        def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self.keys = self.keys.index_copy(2, positions, key_states)
            self.values = self.values.index_copy(2, positions, value_states)
            return self.keys, self.values

        def get_seq_length(self) -> Any:
            return positions[0]

        def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
            return self.keys.shape[2], 0

    return Cache(layers=[Layer(*pair) for pair in tensors])


class Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> Any:
        parameters, cache = inspect.signature(self.model.forward).parameters, _fixed_cache(cache, positions)
        options = {"cache" if "cache" in parameters else "past_key_values": cache}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        logits = self.model(tokens, use_cache=True, **options).logits
        return logits[:, -1], tuple((layer.keys, layer.values) for layer in cache.layers)


def convert_decoder(module: Any) -> Decoder:
    """A causal language model of transformers, such as GPT-2 or Llama, in inference mode and ready for `generate`."""
    if not isinstance(module, torch.nn.Module) or getattr(getattr(module, "config", None), "is_encoder_decoder", True):
        raise TypeError(
            f"convert_decoder needs a causal language model of transformers, not a {type(module).__name__}."
        )
    tokens = torch.arange(6).reshape(2, 3)
    with unchanged(module):
        with torch.no_grad():
            fields = getattr(described(module.eval()(tokens, use_cache=True), lambda x: x), "fields", {})
        layers = fields.get("cache") or fields.get("past_key_values")
        if fields.get("logits") is None or not isinstance(layers, tuple):
            raise TypeError(f"{type(module).__name__} gives no logits and key/value cache. Use AutoModelForCausalLM.")
        cache = tuple(tuple(x.new_zeros(2, x.shape[1], 7, x.shape[3]) for x in layer) for layer in layers)
        step = convert(Step(module).eval(), (tokens, torch.arange(3), cache))
    shapes = tuple(tuple((x.shape[1], x.shape[3]) for x in layer) for layer in layers)
    return Decoder(step, shapes, dtype_of(layers[0][0].dtype).name)
