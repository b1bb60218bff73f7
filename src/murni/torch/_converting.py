"""`convert`: tracing a module, writing it as source, running that, and filling in the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import murni
from murni import random
from murni.core import tree
from murni.nn._paths import named_leaves
from murni.torch._errors import ConversionError
from murni.torch._loading import run_source
from murni.torch._members import Members
from murni.torch._tensors import to_array
from murni.torch._tracing.forking import meanwhile
from murni.torch._tracing.modes import modes_of
from murni.torch._tracing.snapshots import unchanged
from murni.torch._tracing.tracing import Parameters, cause_of, trace, trace_wrapper
from murni.torch._writing.decoding import Decoding
from murni.torch._writing.files import Written, write


def call_arguments(function: str, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"{function} takes a tuple of positional arguments and then a dict of keyword arguments, "
            f"not a {type(args).__name__} and a {type(kwargs).__name__}. For keywords alone, give () first."
        )
    return tuple(args), dict(kwargs or {})


def _decoding(members: Members, parts: Callable[[Any], Any], kept: Parameters) -> Decoding:
    try:
        with unchanged(members.root, kept):
            calls, settings = parts(members.root.eval())
            traces = {name: trace_wrapper(members.wrapped(call), args, kept) for name, (call, args) in calls.items()}
            return Decoding(traces, settings)
    except ConversionError as error:
        return Decoding({}, {}, cause_of(error))


def _decoding_apart(module: Any, parts: Callable[[Any], Any], kept: Parameters) -> Decoding | None:
    """With members of its own. None if it has added to them, as the model's classes would then lack that."""
    members = Members(module, modes_of(module, kept).pinned)
    before = members.count()
    decoding = _decoding(members, parts, kept)
    return decoding if members.count() == before else None


def written(
    module: Any,
    args: Any,
    kwargs: Any,
    fills: Mapping[str, Any],
    stands_alone: bool = False,
    parts: Callable[[Any], Any] | None = None,
    is_private: bool = False,
) -> Written:
    """`parts` is `decoder_parts` for a model that generates. Nobody else holds a private module, so no copy is kept."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Only a torch.nn.Module can be converted, not a {type(module).__name__}. Wrap it in one.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ConversionError("torch.export cannot trace TorchScript. Convert the module as it was before torch.jit.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ConversionError("The module has lazy layers that have no weights yet. Call it once first.")
    kept = [] if is_private else list(module.parameters())
    args, kwargs = call_arguments("convert", args, kwargs)
    if parts is None:
        return write(trace(module, args, kwargs, fills, kept), stands_alone)
    with meanwhile(module, lambda: _decoding_apart(module, parts, kept)) as waited:
        traced = trace(module, args, kwargs, fills, kept)
        decoding = waited()
    return write(traced, stands_alone, decoding or _decoding(traced.members, parts, kept))


def filled(code: Written) -> Any:
    like = murni.eval_shape(run_source(code.source).build, random.key(0))
    arrays = [to_array(code.tensors[path]).reshape(leaf.shape) for path, leaf in named_leaves(like)]
    return tree.flatten(like)[1].unflatten(arrays)


def convert_wrapper(wrapper: torch.nn.Module, args: tuple[Any, ...]) -> Any:
    """`convert` for the modules of `decoder_parts`, whose caller has kept a copy of the weights."""
    return filled(write(trace_wrapper(Members(wrapper), args, []), stands_alone=False))


def convert(module: torch.nn.Module, example_args: Any = (), example_kwargs: Mapping[str, Any] | None = None) -> Any:
    """A `murni.nn.Module` with copies of `module`'s weights, called as `module(*example_args, **example_kwargs)` is.

    Sizes may differ from the example's unless the module's code fixes them; arguments that are no tensors may not.
    The model starts in `module`'s mode, and `nn.inference_mode` switches it. In training, dropout takes `key=`, and
    running statistics take `state=`, which makes the result `(output, state)`.
    """
    return filled(written(module, example_args, example_kwargs, {}))
