"""Noting what passes through each submodule, in PyTorch by hooks and in Murni by stand-ins."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

import murni
from murni import nn
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.nn._module import with_layout, with_parts
from murni.nn._paths import join
from murni.torch import _structures as structures
from murni.torch._tensors import to_array
from murni.torch._trying import arrays_in
from murni.transforms.batching.interpreter import Example


@dataclasses.dataclass
class Call:
    """What one call of a submodule gave, and the gradients at its first floating argument and its first such result."""

    name: str
    caller: str = ""
    outputs: list[Any] = dataclasses.field(default_factory=list)
    gradients: dict[str, Any] = dataclasses.field(default_factory=dict)


def is_floating(x: Any) -> bool:
    return (
        x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, Array) and dtypes.kind(x.dtype) == "f"
    )


def _whole(x: Any) -> Any:
    """The value of `x` for all examples of each vmap around it, or None where it has none yet, as in a loop."""
    while isinstance(x, Example):
        x = x.batch
    return x if isinstance(x, Concrete) else None


def _like(x: Any, whole: Array) -> Array:
    """The reverse of `_whole`: `whole` under the vmaps that `x` is under."""
    return Example(x.owner, _like(x.batch, whole)) if isinstance(x, Example) else whole


def _watched(value: Any, call: Call, side: str, substitute: torch.Tensor | None = None) -> Any:
    """`value`, whose first floating array notes its gradient in `call`, and takes on the values of `substitute`."""

    def note(_: None, gradient: Array) -> tuple[Array, None]:
        call.gradients[side] = _whole(gradient)
        return gradient, None

    first = next(filter(is_floating, arrays_in(value)), None)
    if first is None:
        return value
    second = murni.custom_vjp(lambda x, y: y)
    second.defvjp(lambda x, y: (y, None), note)
    watched = second(first, first if substitute is None else _like(first, to_array(substitute).astype(first.dtype)))
    return _with(value, first, watched)


def _with(value: Any, old: Array, new: Array) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_with(item, old, new) for item in value)
    if type(value) is dict:
        return {key: _with(item, old, new) for key, item in value.items()}
    return murni.tree.map(lambda x: new if x is old else x, value)


class Tap:
    """Stands in for a submodule of the Murni model, and notes its outputs; or given `guides`, its gradients.

    Rounding can move a number across the kink of a ReLU, which changes gradients by far more than rounding does. So
    for gradients, each call gives the values of its guide, which is the same call in PyTorch.
    """

    def __init__(self, inner: Any, name: str, calls: list[Call], guides: list[Call | None] | None) -> None:
        self._inner, self._context = inner, (name, calls, guides)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return Tap(found, *self._context) if name.startswith("call_") and callable(found) else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, calls, guides = self._context
        guide = guides[len(calls)] if guides and len(calls) < len(guides) else None
        calls.append(call := Call(name))
        if guides is None:
            result = self._inner(*args, **kwargs)
            call.outputs = list(map(_whole, arrays_in(result)))
            return result
        result = self._inner(*_watched(args, call, "input"), **kwargs)
        return _watched(result, call, "output", next(filter(is_floating, guide.outputs), None) if guide else None)


def tapped(node: Any, name: str, tap: Callable[[Any, str], Any]) -> Any:
    if isinstance(node, nn.Module):
        changes = {}
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            original = field.metadata.get("torch_name", field.name)
            changes[field.name] = tapped(getattr(node, field.name), join(name, original) if original else name, tap)
        node = with_parts(with_layout(node, ties=()), changes)
    elif isinstance(node, list | dict):
        items = {key: tapped(x, join(name, key), tap) for key, x in structures.parts(node).items()}
        return items if isinstance(node, dict) else list(items.values())
    return tap(node, name) if callable(node) and name else node


@contextlib.contextmanager
def watching(module: torch.nn.Module, started: list[Call], ended: list[Call]) -> Iterator[None]:
    names = {part: name for name, part in module.named_modules()}
    running: list[Call] = []

    def watch(x: torch.Tensor | None, call: Call, side: str) -> None:
        if x is not None and x.requires_grad:
            x.register_hook(lambda gradient: call.gradients.update({side: gradient}))

    def start(part: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In a branch of torch.cond.
            return None
        started.append(Call(names[part], running[-1].name if running else ""))
        running.append(started[-1])
        first = next(filter(is_floating, structures.tensors_in(args)), None)
        if first is None or not first.requires_grad or getattr(part, "inplace", False):
            return None
        own = first.view_as(first)  # Its gradient is only what comes through this call.
        watch(own, running[-1], "input")
        return tuple(own if x is first else x for x in args), {k: own if x is first else x for k, x in kwargs.items()}

    def end(part: torch.nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        ended.append(running.pop())
        tensors = structures.tensors_in(result)
        ended[-1].outputs = [x.detach().clone() for x in tensors]
        watch(next(filter(is_floating, tensors), None), ended[-1], "output")

    with contextlib.ExitStack() as stack:
        for part in list(names)[1:]:
            stack.enter_context(part.register_forward_pre_hook(start, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(end))
        yield
