"""Making a model of transformers from its settings, with nothing that would fetch or run other people's code."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from murni.torch._errors import ConversionError
from murni.torch._pretrained.files import CONFIG, GENERATION_CONFIG

_KERNELS = re.compile(r"_?(attn|experts)_implementation(_internal)?|fusion_config")  # They may name a repository.
_OWN_KERNELS = "eager", "sdpa"
_TRUST = "Murni runs no remote code. If you trust it, load the model with transformers, and use murni.torch.convert."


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
