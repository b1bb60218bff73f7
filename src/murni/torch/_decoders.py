"""Converting a Hugging Face language model into a step over a key/value cache of fixed capacity."""

import inspect
import re
from typing import Any

import torch

from murni import numpy as jnp
from murni.core.source import at, user_source
from murni.torch._converting import convert
from murni.torch._errors import ConversionError
from murni.torch._generation import Decoder
from murni.torch._structures import described
from murni.torch._tensors import dtype_of, to_array
from murni.torch._tracing.snapshots import unchanged
from murni.torch._verifying import relative_error, tolerances

_FIRST_TOKENS = 1000  # Later ones may be special, or have no embedding.
_LONGEST_CHECK = 520  # Tokens. A wider window is checked by a cache that is larger than it, and mostly empty.


def _fixed_cache(tensors: Any, positions: torch.Tensor, order: torch.Tensor | None) -> Any:
    """The model sees the slots as they are, or else in `order`."""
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
            return tuple(x if order is None else x.index_select(2, order) for x in (self.keys, self.values))

        def get_seq_length(self) -> Any:
            return positions[0] if order is None else order.shape[0] - positions.shape[0]

        def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
            return self.keys.shape[2], 0

    return Cache(layers=[Layer(*pair) for pair in tensors])


class Step(torch.nn.Module):
    """Some models, such as GPT-Neo, take the queries for the last of the keys. With `pads_left` they are."""

    def __init__(self, model: Any, pads_left: bool) -> None:
        super().__init__()
        self.model, self.pads_left = model, pads_left

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> Any:
        parameters, order = inspect.signature(self.model.forward).parameters, None
        options: dict[str, Any] = {"logits_to_keep": 1}
        if self.pads_left:
            capacity = cache[0][0].shape[2]
            places = torch.arange(capacity) + (positions[-1:] + 1 - capacity)
            order = places % capacity
            options["attention_mask"] = (places >= 0).long().expand(tokens.shape[0], -1)
            options["position_ids"] = positions.expand(tokens.shape[0], -1)
        options = {name: value for name, value in options.items() if name in parameters}
        options["cache" if "cache" in parameters else "past_key_values"] = cache = _fixed_cache(cache, positions, order)
        logits = self.model(tokens, use_cache=True, **options).logits
        return logits[:, -1], tuple((layer.keys, layer.values) for layer in cache.layers)


def _sizes_to_check(config: Any) -> tuple[int, int]:
    """A length, and a capacity beyond it. Both exceed the model's windows where they can."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 2**31
    settings = config.to_dict().items()
    windows = [n for name, n in settings if re.search("window(_size)?$|chunk_size$", name) and type(n) is int]
    length = min(max([4, *(n for n in windows if n + 4 <= _LONGEST_CHECK)]) + 4, limit - 1)
    return length, min(max([64, *(n for n in windows if n < limit)]) + 2 * length, limit)


def _fault(decoder: Decoder, module: Any, vocabulary: int) -> str | None:
    """Read a prompt and then two tokens, with a cache that they fill and with a larger one."""
    length, larger = _sizes_to_check(module.config.get_text_config())
    tokens, tolerance = torch.randint(vocabulary, (1, length)), tolerances(module.parameters())[0]
    ends = [length - 2, length - 1, length]
    with torch.no_grad():
        expected = module(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    for capacity in (length, larger):
        cache = decoder.init_cache(1, capacity)
        for start, end in zip([0, *ends], ends):
            try:
                logits, cache = decoder.step(to_array(tokens[:, start:end]), jnp.arange(start, end), cache)
            except (ValueError, IndexError) as error:
                return f"with a cache of {capacity} it fails: {str(error).splitlines()[0]}"
            if (distance := relative_error(logits, expected[:, end - 1])) > tolerance:
                return f"with a cache of {capacity}, the logits after {end} tokens are off by {distance:.1e}."
    return None


def convert_decoder(module: Any) -> Decoder:
    """A causal language model of transformers, such as GPT-2 or Llama, in inference mode and ready for `generate`.

    Its step has been compared with `module` at two capacities of the cache.
    """
    if not isinstance(module, torch.nn.Module) or getattr(getattr(module, "config", None), "is_encoder_decoder", True):
        raise TypeError(
            f"convert_decoder needs a causal language model of transformers, not a {type(module).__name__}."
        )
    tokens, faults = torch.zeros(2, 3, dtype=torch.long), []
    with unchanged(module, module.parameters()):
        with torch.no_grad():
            fields = getattr(described(module.eval()(tokens, use_cache=True), lambda x: x), "fields", {})
        layers = fields.get("cache") or fields.get("past_key_values")
        if fields.get("logits") is None or not isinstance(layers, tuple):
            raise TypeError(f"{type(module).__name__} gives no logits and key/value cache. Use AutoModelForCausalLM.")
        vocabulary = min(fields["logits"].shape[-1], _FIRST_TOKENS)
        cache = tuple(tuple(x.new_zeros(2, x.shape[1], 7, x.shape[3]) for x in layer) for layer in layers)
        shapes = tuple(tuple((x.shape[1], x.shape[3]) for x in layer) for layer in layers)
        example = torch.randint(vocabulary, (2, 3)), torch.arange(3), cache
        for pads_left in (False, True):  # The second copies the cache at every step.
            try:
                step = convert(Step(module, pads_left).eval(), example)
            except ConversionError as error:
                faults.append(error)
                continue
            decoder = Decoder(step, shapes, dtype_of(layers[0][0].dtype).name)
            if (fault := _fault(decoder, module, vocabulary)) is None:
                return decoder
            faults.append(
                ConversionError(
                    f"{type(module).__name__} does not work with a key/value cache of fixed capacity: {fault} "
                    f"Use murni.torch.convert with use_cache=False, and call it on the whole text.{at(user_source())}"
                )
            )
    raise faults[0]
