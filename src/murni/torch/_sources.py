"""Finding the module and the example that a `murni port` command names."""

import inspect
import json
import re
import runpy
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from murni.core import dtypes
from murni.torch._converting import call_arguments
from murni.torch._errors import ConversionError, listed
from murni.torch._pretrained import files, weights
from murni.torch._structures import tensors_in
from murni.torch._tracing.exporting import named_arguments
from murni.torch._tracing.snapshots import same, unchanged

_FILLS = {"attention_mask": 1, "token_type_ids": 0}  # What transformers assumes where these are left out.
_OWN_CLASS = (
    "Name its class under architectures in config.json, or make the module yourself, for murni.torch.convert or "
    "murni port file.py:factory."
)


class Example(NamedTuple):
    module: torch.nn.Module
    args: Any
    kwargs: Any
    fills: dict[str, int]
    left_out: str = ""  # What the source has and the module has not.


def find(spec: str) -> Example:
    if found := re.fullmatch(r"(.*\.py)(?::(.*))?", spec, re.DOTALL | re.IGNORECASE):
        return _from_factory(Path(found[1]), found[2])
    return _from_hugging_face(spec)


def _from_factory(file: Path, name: str | None) -> Example:
    if not file.is_file():
        raise ConversionError(f"There is no file {file}.")
    if not name:
        raise ConversionError(f"Name the function that gives the module and its example: {file}:factory.")
    if b"\0" in file.read_bytes():
        raise ConversionError(f"{file} holds zero bytes, as UTF-16 does, so Python cannot read it. Save it as UTF-8.")
    sys.path.insert(0, str(file.resolve().parent))  # As for a script, so that it finds its neighbours.
    factory = runpy.run_path(str(file), run_name=file.stem).get(name)
    if not callable(factory):
        raise ConversionError(f"{file} has no function called {name!r}.")
    result = factory()
    if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not isinstance(result[0], torch.nn.Module):
        raise ConversionError(f"{name}() must return (module, args) or (module, args, kwargs), not {result!r:.80}.")
    module, args, kwargs = result[0], result[1], result[2] if len(result) == 3 else {}
    try:
        args, kwargs = call_arguments(
            "A module", *(((), {**args, **kwargs}) if isinstance(args, Mapping) else (args, kwargs))
        )
        named_arguments(module, args, kwargs)
    except TypeError as error:
        raise ConversionError(f"The example that {name}() returns does not fit its module: {error}") from None
    return Example(module, args, kwargs, {})


def _from_hugging_face(name: str) -> Example:
    try:
        from murni.torch._pretrained import modules  # noqa: PLC0415 (Only this kind of SPEC needs transformers.)
    except ImportError:
        raise ConversionError("A Hugging Face name needs transformers. Install Murni with its `hub` extra.") from None
    found = files.locate(files.Origin.of(name))
    with weights.opened(found):  # For its account of a damaged file.
        module, loaded, _ = modules.loaded(found, dtypes.float32)
    example = checked_example(name, module, loaded)
    left_out = [*filter(None, [example.left_out]), *_later_stages(found.origin)]
    if not module.config.architectures:
        left_out.append(f"any head: its config.json names no architecture, so this is a bare {type(module).__name__}")
    return example._replace(left_out="; ".join(left_out))


def checked_example(name: str, module: Any, report: Mapping[str, Any]) -> Example:
    """For a model of transformers that has all the weights that it needs, by the `report` of its loading."""
    kwargs = example_inputs(module.eval())
    left_out = _unused_weights(name, module, report["unexpected_keys"])
    _refuse_missing_weights(name, module, report["missing_keys"], kwargs)
    return Example(module, (), kwargs, {key: x for key, x in _FILLS.items() if key in kwargs}, "".join(left_out))


def _layers(keys: Iterable[str]) -> str:
    return listed(sorted(key.rpartition(".")[0] or key for key in keys))


def _refuse_missing_weights(name: str, module: Any, keys: Collection[str], example: dict[str, Any]) -> None:
    """transformers draws them at random, which does no harm only if inference never reads them."""
    if not (missing := [x for key, x in module.state_dict(keep_vars=True).items() if key in keys]):
        return
    with unchanged(module, missing), torch.no_grad():
        before = tensors_in(module(**example))
        for x in missing:
            x.fill_(torch.nan if x.is_floating_point() else 1)
        if not same(tensors_in(module(**example)), before):
            title = type(module).__name__
            raise ConversionError(f"{name} has no weights for {_layers(keys)}, which a {title} needs. {_OWN_CLASS}")


def _unused_weights(name: str, module: Any, keys: Iterable[str]) -> list[str]:
    """A model with a head of its own may leave the others of its pretraining behind."""
    title, buffers = type(module).__name__, {key.rpartition(".")[2] for key, _ in module.named_buffers()}
    unused = [key for key in keys if key.rpartition(".")[2] not in buffers]
    if unused and module.base_model is module:
        raise ConversionError(f"{name} loads as a {title}, so its head would be lost: {_layers(unused)}. {_OWN_CLASS}")
    return [f"the weights of {_layers(unused)}, which a {title} does not use"] if unused else []


def _later_stages(origin: files.Origin) -> list[str]:
    """sentence-transformers keeps pooling and projections beside the model."""
    path = origin.found("modules.json")
    stages = json.loads(path.read_bytes())[1:] if path else []
    return [f"the {stage['type'].rpartition('.')[2]} stage of sentence-transformers" for stage in stages]


def example_inputs(module: Any) -> dict[str, Any]:
    """Seeded inputs of the kinds that a model of transformers takes, by keyword."""
    config, main = module.config, module.main_input_name
    taken, generator = inspect.signature(module.forward).parameters, torch.Generator().manual_seed(0)
    text, vision = (
        config.get_text_config(),
        getattr(config, "vision_config", None) or getattr(config, "encoder", config),
    )

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(3, min(text.vocab_size, 1000), (2, length), generator=generator)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(2, *shape, generator=generator).to(module.dtype)

    inputs: dict[str, Any] = {}
    if main == "input_ids" or (hasattr(config, "vision_config") and "input_ids" in taken):
        inputs["input_ids"] = tokens(9)
        if type(getattr(text, "eos_token_id", None)) is int and text.eos_token_id < text.vocab_size:
            inputs["input_ids"][:, 5] = text.eos_token_id  # Some classifiers read the state there.
        if "attention_mask" in taken:
            inputs["attention_mask"] = (torch.arange(9) < torch.tensor([[9], [7]])).long()
        if "token_type_ids" in taken and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = tokens(9) % 2
    if main == "pixel_values" or (hasattr(config, "vision_config") and "pixel_values" in taken):
        size = getattr(vision, "image_size", None) or 224
        inputs["pixel_values"] = noise(
            getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        )
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = noise(config.num_mel_bins, 2 * config.max_source_positions)
    if main == "input_values":
        inputs[main] = noise(8000)
    if not inputs:
        raise ConversionError(
            f"Murni knows no example of {main}. Give one to murni.torch.convert, or murni port file.py:factory."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = tokens(5)
    return inputs | ({"use_cache": False} if "use_cache" in taken and getattr(text, "use_cache", True) else {})
