"""Finding the files of a pretrained model. None of them is code, and none is unpickled."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from murni.core.source import at, user_source
from murni.torch._errors import ConversionError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = "pytorch_model.bin", "pytorch_model.bin.index.json"

Finder = Callable[[str], Path | None]


def refusal(name: Any, cause: str) -> ConversionError:
    return ConversionError(f"Cannot load {name}: {cause}{at(user_source())}")


class Origin(NamedTuple):
    """A folder by its absolute path, or a repository on the hub."""

    name: str
    revision: str | None = None

    @classmethod
    def of(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Origin":
        if not isinstance(name, str | os.PathLike):
            raise TypeError(
                f"A pretrained model is given by its name or its folder, not as a {type(name).__name__}. "
                f"For a torch.nn.Module, use murni.torch.convert.{at(user_source())}"
            )
        path = Path(name).expanduser()
        if path.is_file():
            raise refusal(name, f"it is a file. Give the folder that holds {CONFIG} and {WEIGHTS}.")
        if path.is_dir() and revision is not None:
            raise refusal(name, "it is a folder, and only a name on the hub has a revision. Leave that out.")
        if path.is_dir():
            return cls(str(path.resolve()))
        if not isinstance(name, str) or path.is_absolute() or name.startswith("."):
            raise refusal(name, "there is no such folder.")
        return cls(name, revision)

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.name)

    def on_disk(self, file: str) -> Path | None:
        """Raises KeyError if only the hub knows whether there is such a file."""
        if self.is_folder:
            return path if os.path.lexists(path := Path(self.name, file)) else None
        if (found := self._hub("try_to_load_from_cache", file)) is None:
            raise KeyError(file)
        return Path(found) if isinstance(found, str) else None

    def fetched(self, file: str) -> Path | None:
        if self.is_folder:
            return self.on_disk(file)
        found = self._hub("hf_hub_download", file)
        return Path(found) if found else None

    def found(self, file: str) -> Path | None:
        try:
            return self.on_disk(file)
        except KeyError:
            return self.fetched(file)

    def _hub(self, function: str, file: str) -> Any:
        try:
            import huggingface_hub  # noqa: PLC0415 (A folder does not need it.)
        except ImportError:
            raise refusal(
                self.name, "it is no folder, and the hub needs huggingface_hub. Install Murni with its `hub` extra."
            ) from None
        try:
            return getattr(huggingface_hub, function)(self.name, file, revision=self.revision)
        except huggingface_hub.errors.EntryNotFoundError:  # Also where the hub cannot be reached.
            return None
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise refusal(self.name, f"it is no folder, and the hub answers: {cause}") from error


class Files(NamedTuple):
    origin: Origin
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    weights: list[Path]


def read_json(origin: Origin, path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise refusal(origin.name, f"{path} cannot be read as JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(found, dict):
        raise refusal(origin.name, f"{path} holds no JSON object. Repair it, or fetch it again.")
    return found


def _shards(origin: Origin, index: Path, find: Finder) -> list[Path]:
    table, paths = read_json(origin, index).get("weight_map"), []
    if not isinstance(table, dict) or not table:
        raise refusal(origin.name, f"{index} has no weight_map. Repair it, or fetch it again.")
    for name in sorted(set(map(str, table.values()))):
        if Path(name).name != name or (path := find(name)) is None:
            raise refusal(origin.name, f"{INDEX} names the file {name!r}, which is not beside it. Fetch it again.")
        paths.append(path)
    return paths


def _weights(origin: Origin, config: dict[str, Any], find: Finder) -> list[Path]:
    chosen = config.get("transformers_weights")
    names = [Path(str(chosen)).name] if chosen else [WEIGHTS, INDEX]
    for name in names:
        if path := find(name):
            return _shards(origin, path, find) if name.endswith(".json") else [path]
    is_pickled = origin.is_folder and any(map(origin.on_disk, _PICKLES))
    cause = "its weights are pickled" if is_pickled else f"it has no {' and no '.join(names)}"
    cause += "" if origin.is_folder else ", or the hub is out of reach"
    raise refusal(
        origin.name,
        f"{cause}. Murni unpickles nothing, as that can run code. "
        "If you trust the weights, load them with transformers, and call save_pretrained.",
    )


def settings(origin: Origin, find: Finder) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Its config and its generation config."""
    if (path := find(CONFIG)) is None:
        place = "the folder has" if origin.is_folder else "it is no folder, and the hub is out of reach or has"
        raise refusal(origin.name, f"{place} no {CONFIG}. Check the name.")
    config, generation = read_json(origin, path), find(GENERATION_CONFIG)
    return config, read_json(origin, generation) if generation else None


def _files(origin: Origin, find: Finder) -> Files:
    config, generation_config = settings(origin, find)
    if config.get("quantization_config"):
        raise refusal(origin.name, "its weights are quantised. Load the original ones, and use murni.nn.quantize.")
    return Files(origin, config, generation_config, _weights(origin, config, find))


def locate(origin: Origin) -> Files:
    """The hub is asked only where its cache lacks a file, and then for all, so that they are of one revision."""
    try:
        return _files(origin, origin.on_disk)
    except KeyError:
        return _files(origin, origin.fetched)
