"""What a module does that no graph records, and so its Murni model will not do."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from murni.core.source import user_source
from murni.torch._structures import tensors_in
from murni.torch._tracing.capturing import unchanged
from murni.torch._tracing.exporting import Exported, Exporter

_HOOK = "is left out, so gradients differ if it changes them. Write it as a torch.autograd.Function"


def _generators() -> dict[str, Any]:
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state())}


def _numbers(module: torch.nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if type(value) in (int, float) and value == value
    }


def _registered_hooks(module: torch.nn.Module) -> Iterator[str]:
    hooked = [name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks]
    hooked += [name for name, x in module.named_parameters() if x._backward_hooks]
    if hooked:
        others = f" and {len(hooked) - 1} more" * (len(hooked) > 1)
        yield f"The backward hook on {hooked[0] or 'the top module'}{others} {_HOOK}."


def _own_switches(module: torch.nn.Module) -> Iterator[str]:
    for cls in dict.fromkeys(type(part) for part in module.modules()):
        if not cls.train.__module__.startswith(("torch.", "transformers.")):
            yield f"nn.inference_mode does not run {cls.__name__}.train. Convert the module in the mode that you need."


def _seen_in_calls(exporter: Exporter) -> list[str]:
    module, register, found = exporter.members.root, torch.Tensor.register_hook, []

    def noted(tensor: torch.Tensor, hook: Any) -> Any:
        found.append(f"The backward hook that {user_source()} registers {_HOOK}.")
        return register(tensor, hook)

    def call() -> dict[str, Any]:
        tensors = tensors_in((exporter.args, exporter.kwargs))
        exporter.run([x.detach().requires_grad_(x.is_floating_point()).clone() for x in tensors])
        return _numbers(module)

    generators, start = _generators(), _numbers(module)
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)  # No backward pass follows.
    # A module that cannot run like this, as with torch.func inside, is converted without these warnings.
    with contextlib.suppress(Exception), unchanged(module), torch.enable_grad(), forgetting:
        with mock.patch.object(torch.Tensor, "register_hook", noted):
            first = call()
        if first != start and (counters := [name for name, value in call().items() if first.get(name) != value]):
            found.append(
                f"{counters[0]} changes with every call, but stays at its present value. "
                "Make it a buffer with register_buffer, and it becomes explicit state."
            )
    for name in (name for name, state in _generators().items() if state != generators[name]):
        found.append(
            f"In {'training' if module.training else 'inference'} it draws from {name}, and one draw is kept for "
            "every call. Draw with PyTorch's functions, which take a key in Murni."
        )
    return found


def omissions(exporter: Exporter, exported: Exported) -> list[str]:
    """A sentence and a remedy for each, in the module's present mode."""
    module = exporter.members.root
    found = [*_registered_hooks(module), *_own_switches(module), *_seen_in_calls(exporter)]
    is_contiguous = all(x.is_contiguous() for x in tensors_in((exporter.args, exporter.kwargs)))
    if not is_contiguous and any("as_strided" in str(node.target) for node in exported.program.graph.nodes):
        found.append("as_strided takes every argument for contiguous, and one of the example's is not. Use unfold.")
    return found
