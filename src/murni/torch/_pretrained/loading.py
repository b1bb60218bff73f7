"""`load`: a pretrained model by its name. Only the first time needs PyTorch and transformers."""

import collections
import contextlib
import gc
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

import murni
from murni import random
from murni.core import dtypes, tree
from murni.core.array import adopt
from murni.core.source import at, user_source
from murni.nn._paths import named_leaves
from murni.torch._loading import run_source
from murni.torch._pretrained import conversions
from murni.torch._pretrained.files import Files, Origin, locate, refusal
from murni.torch._pretrained.weights import Checkpoint, opened

_DTYPES = "float32", "bfloat16", "float16", "float64"
_converting = threading.Lock()  # An export patches PyTorch for the whole process.
# For each class, where this process has loaded it from. In the model, that would make two of one architecture differ.
ORIGINS: dict[type, dict[Origin, None]] = collections.defaultdict(dict)


@contextlib.contextmanager
def _with_transformers(files: Files) -> Iterator[Any]:
    """Importing and tracing make millions of objects that last, which the collector would walk again and again."""
    with _converting:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            try:
                converting = importlib.import_module("murni.torch._pretrained.converting")
            except ImportError as error:
                remedy = "Install Murni with its `hub` extra."
                raise refusal(files.origin.name, f"converting it needs {error.name}. {remedy}") from error
            yield converting
        finally:
            if was_enabled:
                gc.enable()


def _model(files: Files, checkpoint: Checkpoint, dtype: np.dtype[Any]) -> Any:
    key, derived = conversions.key_of(files, checkpoint, dtype), {}
    if (conversion := conversions.read(key)) is None or not conversion.fits(checkpoint):
        with _with_transformers(files) as converting:
            conversion, derived, is_repeatable = converting.converted(files, dtype)
        if is_repeatable:
            conversions.write(key, conversion)
    elif conversion.derived:
        with _with_transformers(files) as converting:
            derived = converting.derived_arrays(files, dtype, conversion.derived)
    like = murni.eval_shape(run_source(conversion.source).build, random.key(0))
    leaves = dict(named_leaves(like))
    arrays = checkpoint.arrays({path: (pieces, leaves[path].dtype) for path, pieces in conversion.stored.items()})
    arrays |= conversion.constants | derived
    return tree.flatten(like)[1].unflatten(
        adopt(arrays[path].view(leaf.dtype).reshape(leaf.shape)) for path, leaf in leaves.items()
    )


def _dtype(dtype: Any) -> np.dtype[Any]:
    with contextlib.suppress(TypeError, ValueError):
        found = dtypes.explicit(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
        if dtype is not None and found.name in _DTYPES:
            return found
    raise ValueError(f"load: dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.{at(user_source())}")


def load(name_or_folder: str | os.PathLike[str], *, dtype: Any = "float32", revision: str | None = None) -> Any:
    """A model of transformers as a `murni.nn.Module` in inference mode, from a folder or by its name on the hub.

    It is called as the original is, and has the same paths. One that generates text has `generate` and `stream`.
    The conversion is cached, so later processes import neither PyTorch nor transformers. Weights that are stored as
    `dtype` are mapped from their files, and not copied. No code of the model's authors runs, and nothing is unpickled.
    """
    dtype, files = _dtype(dtype), locate(Origin.of(name_or_folder, revision))
    with opened(files) as checkpoint:
        model = _model(files, checkpoint, dtype)
    ORIGINS[type(model)][files.origin] = None
    return model
