"""A finished conversion, and its place in the disk cache. It holds for any weights of the same names and shapes."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import murni
from murni.core.array import NumpyArray
from murni.runtime.native import cache
from murni.torch import aten
from murni.torch._pretrained.files import Files
from murni.torch._pretrained.weights import Checkpoint, Piece


@dataclasses.dataclass
class Conversion:
    """The source of a model, and for the path of each of its arrays one of three ways to get it."""

    source: str
    stored: dict[str, list[Piece]]
    constants: dict[str, NumpyArray]  # Those that follow from the config, as flat bytes.
    derived: dict[str, str]  # Those that only transformers can make from the stored ones, by its names for them.
    equal: list[list[str]]  # Pairs of stored tensors that transformers has tied because they are equal.

    def fits(self, checkpoint: Checkpoint) -> bool:
        return all(np.array_equal(checkpoint.mapped(x), checkpoint.mapped(y)) for x, y in self.equal)


@functools.cache
def _versions() -> list[str | None]:
    digest, package = hashlib.sha256(murni.__version__.encode()), Path(murni.__file__).parent
    for path in sorted(path for part in ("nn", "torch") for path in (package / part).rglob("*.py")):
        digest.update(path.read_bytes())
    versions: list[str | None] = [digest.hexdigest()]
    for name in ("torch", "transformers"):
        versions.append(next((found.version for found in importlib.metadata.distributions(name=name)), None))
    return versions


def _registered() -> dict[str, Any]:
    """What written code depends on of the operators that are not Murni's own."""
    found: dict[str, Any] = {}
    for name in aten.names():
        function: Any = aten.lookup(name)
        if aten.BUILT_IN.get(title := getattr(function, "__name__", "")) is function:
            found[name] = title
        else:
            code = getattr(function, "__code__", None)
            found[name] = [list(inspect.signature(function).parameters), getattr(function, "needs_key", False)]
            found[name] += [code.co_code.hex(), code.co_names] if code else []
    return found


def key_of(files: Files, checkpoint: Checkpoint, dtype: np.dtype[Any]) -> str:
    parts = _versions(), _registered(), files.config, files.generation_config, checkpoint.layout(), dtype.name
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def write(key: str, conversion: Conversion) -> None:
    constants = conversion.constants
    header = json.dumps(vars(conversion) | {"constants": {path: x.size for path, x in constants.items()}})
    cache.write(key, zlib.compress(b"".join([header.encode(), b"\n", *map(bytes, constants.values())]), 1))


def read(key: str) -> Conversion | None:
    """None also for an entry that is damaged, or that others could have written."""
    if (data := cache.read(key)) is None:
        return None
    header, _, data = zlib.decompress(data).partition(b"\n")
    fields = json.loads(header)
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum([*fields["constants"].values()], dtype=int))
    fields["constants"] = {path: part.copy() for path, part in zip(fields["constants"], parts)}
    fields["stored"] = {path: [Piece(*piece) for piece in pieces] for path, pieces in fields["stored"].items()}
    return Conversion(**fields)
