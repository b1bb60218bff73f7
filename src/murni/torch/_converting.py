"""`convert`: tracing a module, writing it as source, running that, and filling in the weights."""

from collections.abc import Mapping
from typing import Any

import torch

import murni
from murni import random
from murni.core import tree
from murni.nn._paths import named_leaves
from murni.torch._errors import ConversionError
from murni.torch._loading import run_source
from murni.torch._tensors import to_array
from murni.torch._tracing.tracing import trace
from murni.torch._writing.files import Written, write


def call_arguments(function: str, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"{function} takes a tuple of positional arguments and then a dict of keyword arguments, "
            f"not a {type(args).__name__} and a {type(kwargs).__name__}. For keywords alone, give () first."
        )
    return tuple(args), dict(kwargs or {})


def written(module: Any, args: Any, kwargs: Any, fills: Mapping[str, Any], stands_alone: bool) -> Written:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Only a torch.nn.Module can be converted, not a {type(module).__name__}. Wrap it in one.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ConversionError("torch.export cannot trace TorchScript. Convert the module as it was before torch.jit.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ConversionError("The module has lazy layers that have no weights yet. Call it once first.")
    return write(trace(module, *call_arguments("convert", args, kwargs), fills, [*module.parameters()]), stands_alone)


def filled(code: Written) -> Any:
    like = murni.eval_shape(run_source(code.source).build, random.key(0))
    arrays = [to_array(code.tensors[path]).reshape(leaf.shape) for path, leaf in named_leaves(like)]
    return tree.flatten(like)[1].unflatten(arrays)


def convert(module: torch.nn.Module, example_args: Any = (), example_kwargs: Mapping[str, Any] | None = None) -> Any:
    """A `murni.nn.Module` with copies of `module`'s weights, called as `module(*example_args, **example_kwargs)` is.

    Sizes may differ from the example's unless the module's code fixes them; arguments that are no tensors may not.
    The model starts in `module`'s mode, and `nn.inference_mode` switches it. In training, dropout takes `key=`, and
    running statistics take `state=`, which makes the result `(output, state)`.
    """
    return filled(written(module, example_args, example_kwargs, {}, stands_alone=False))
