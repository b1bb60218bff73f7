"""Calling a model once, as the checks of a port do. `main` runs in a process that cannot import PyTorch."""

import inspect
import pickle
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import murni
from murni import nn
from murni import numpy as jnp
from murni.core.array import Array
from murni.nn._state import slots


def arrays_in(result: Any) -> list[Array]:
    """The arrays of a result in PyTorch's order, which for a dict is not a pytree's."""
    if isinstance(result, Mapping) and not isinstance(result, nn.State):
        result = [result[key] for key in result]
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays_in(part)]
    return [result] if isinstance(result, Array) else []


def with_first_state(model: Any) -> tuple[Any, dict[str, nn.State]]:
    """The model, and the keyword that gives it its first state, if it has one."""
    if not slots(model):
        return model, {}
    name = "running_state" if "running_state" in inspect.signature(model.__call__).parameters else "state"
    model, state = nn.init_state(model)
    return model, {name: state}


def main(name: str) -> None:
    folder = Path(name)
    arguments, is_inference = pickle.loads((folder / "call.pickle").read_bytes())
    arguments = murni.tree.map(lambda x: jnp.asarray(x, x.dtype) if isinstance(x, np.ndarray) else x, arguments)
    model = runpy.run_path(str(folder / "model.py"))["load"]()
    model, extras = with_first_state(nn.inference_mode(model) if is_inference else model)
    outputs = murni.jit(lambda model, args, kwargs: arrays_in(model(*args, **kwargs, **extras)))(model, *arguments)
    (folder / "outputs.pickle").write_bytes(pickle.dumps(list(map(np.asarray, outputs))))
