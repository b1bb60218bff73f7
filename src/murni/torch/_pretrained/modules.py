"""Making a model of transformers from its settings, with nothing that would fetch or run other people's code."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from murni.torch._errors import ConversionError, listed
from murni.torch._pretrained.files import CONFIG, GENERATION_CONFIG, Files, refusal

_KERNELS = re.compile(r"_?(attn|experts)_implementation(_internal)?|fusion_config")  # They may name a repository.
_OWN_KERNELS = "eager", "sdpa"
_TRUST = "Murni runs no remote code. If you trust it, load the model with transformers, and use murni.torch.convert."

Tensors = dict[str, torch.Tensor]


def _without_kernels(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_kernels(x) for name, x in value.items() if x in _OWN_KERNELS or not _KERNELS.fullmatch(name)}


def configs(config: dict[str, Any], generation_config: dict[str, Any] | None) -> tuple[Any, Any]:
    """The objects that transformers makes of these files."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        remedy = _TRUST if "auto_map" in config else "Check it, or upgrade transformers."
        raise ConversionError(f"transformers knows no model_type {kind!r}, which its {CONFIG} has. {remedy}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_without_kernels(config)))
        Path(folder, GENERATION_CONFIG).write_text(json.dumps(generation_config))
        older = {"config_file_name": CONFIG, "_from_model_config": True} if generation_config is None else {}
        return (
            transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False),
            transformers.GenerationConfig.from_pretrained(folder, **older),  # type: ignore[arg-type]
        )


def class_of(config: Any) -> Any:
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    name = str(config.architectures[0])
    cls = getattr(transformers, name, None)
    if not isinstance(cls, type) or not issubclass(cls, transformers.PreTrainedModel):
        remedy = _TRUST if hasattr(config, "auto_map") else f"Name its class under architectures in {CONFIG}."
        raise ConversionError(f"it is a {name}, which transformers lacks. {remedy}")
    return cls


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' bars and reports, as whatever matters in them is an error here."""
    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def loaded(files: Files, dtype: np.dtype[Any]) -> tuple[Any, dict[str, Any], Tensors]:
    """The module, transformers' report, and the stored tensors, whose memory it shares where it takes them whole."""
    own = getattr(torch, dtype.name)
    stored = {key: x for path in files.weights for key, x in safetensors.torch.load_file(path).items()}
    stored = {key: x.to(own) if x.is_floating_point() else x for key, x in stored.items()}
    try:
        config, generation_config = configs(files.config, files.generation_config)
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module, report = class_of(config).from_pretrained(
                None,
                config=config,
                generation_config=generation_config,
                state_dict=dict(stored),
                dtype=own,
                use_kernels=False,  # By default it fetches them from the hub.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except ConversionError as error:
        raise refusal(files.origin.name, str(error)) from None
    except Exception as error:  # A config may hold anything.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise refusal(files.origin.name, f"transformers fails on its settings with {cause}") from error
    if mismatched := sorted(report["mismatched_keys"]):
        names = listed(f"{key} is {list(found)} and not {list(wanted)}" for key, found, wanted in mismatched)
        raise refusal(files.origin.name, f"its weights do not fit its {CONFIG}: {names}. Use files of one model.")
    return module, report, stored
