"""`verify`: running a PyTorch module and a Murni model side by side, and finding where they part."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import murni
from murni import nn
from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.nn._module import with_layout, with_parts
from murni.nn._paths import join
from murni.torch import _structures as structures
from murni.torch._converting import call_arguments
from murni.torch._output import Output
from murni.torch._tensors import state_dict, to_array, to_tensor
from murni.torch._tracing.capturing import unchanged
from murni.torch._trying import arrays_in, with_first_state
from murni.transforms.batching import Example


class Drift(NamedTuple):
    submodule: str  # PyTorch's name for it; "" is the top module.
    kind: str  # "output" or "gradient".
    error: float


@dataclasses.dataclass(frozen=True)
class Report:
    """Errors are relative to the norms of PyTorch's values. A report is true if nothing drifts."""

    output_errors: dict[str, float]  # By submodule, in the order in which they end.
    gradient_errors: dict[str, float]  # By parameter, and for the inputs under "input 0" and so on.
    first_drift: Drift | None

    def __bool__(self) -> bool:
        return self.first_drift is None

    def __str__(self) -> str:
        if drift := self.first_drift:
            return f"The first to drift is {drift.submodule or 'the top module'}: its {drift.kind} is off by {drift.error:.1e}."
        outputs, gradients = (max(errors.values(), default=0) for errors in (self.output_errors, self.gradient_errors))
        return (
            f"{len(self.output_errors)} modules agree with PyTorch: outputs within {outputs:.1e}, "
            f"and {len(self.gradient_errors)} gradients within {gradients:.1e}."
        )


@dataclasses.dataclass
class _Call:
    """What one call of a submodule gave, and the gradients at its first floating argument and its first such result."""

    name: str
    caller: str = ""
    outputs: list[Any] = dataclasses.field(default_factory=list)
    gradients: dict[str, Any] = dataclasses.field(default_factory=dict)


def relative_error(found: Any, expected: torch.Tensor, floor: float = 0.0) -> float:
    """Infinities and NaNs must be the same, and count for nothing if they are."""
    x, y = (np.asarray(z, np.complex128 if expected.is_complex() else np.float64) for z in (found, to_array(expected)))
    finite = np.isfinite(y)
    if x.shape != y.shape or not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        return math.inf
    x, y = (x, y) if finite.all() else (x[finite], y[finite])
    distance = float(np.linalg.norm(x - y))
    return distance / max(float(np.linalg.norm(y)), floor, 1e-300) if math.isfinite(distance) else math.inf


def _is_floating(x: Any) -> bool:
    return (
        x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, Array) and dtypes.kind(x.dtype) == "f"
    )


def _is_variable(x: torch.Tensor) -> bool:
    """Whether an input gets a gradient. One with infinities is a mask, which PyTorch may replace by a flag."""
    return x.is_floating_point() and bool(x.isfinite().all())


def _whole(x: Any) -> Any:
    """The value of `x` for all examples of each vmap around it, or None where it has none yet, as in a loop."""
    while isinstance(x, Example):
        x = x.batch
    return x if isinstance(x, Concrete) else None


class _Tap:
    """Stands in for a submodule, and notes what passes through it: values going forward, or else gradients."""

    def __init__(self, inner: Any, name: str, calls: list[_Call], is_backward: bool) -> None:
        self._inner, self._name, self._calls, self._is_backward = inner, name, calls, is_backward

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return (
            _Tap(found, self._name, self._calls, self._is_backward)
            if name.startswith("call_") and callable(found)
            else found
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(call := _Call(self._name))
        if not self._is_backward:
            result = self._inner(*args, **kwargs)
            call.outputs = list(map(_whole, arrays_in(result)))
            return result
        return self._watched(self._inner(*self._watched(args, call, "input"), **kwargs), call, "output")

    @staticmethod
    def _watched(value: Any, call: _Call, side: str) -> Any:
        def note(_: None, gradient: Array) -> tuple[Array]:
            call.gradients[side] = _whole(gradient)
            return (gradient,)

        identity = murni.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), note)
        first = next(filter(_is_floating, arrays_in(value)), None)
        watched = None if first is None else identity(first)
        return murni.tree.map(lambda x: watched if x is first else x, value)


def _tapped(node: Any, name: str, tap: Callable[[Any, str], Any]) -> Any:
    if isinstance(node, nn.Module):
        changes = {}
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            original = field.metadata.get("torch_name", field.name)
            changes[field.name] = _tapped(getattr(node, field.name), join(name, original) if original else name, tap)
        node = with_parts(with_layout(node, ties=()), changes)
    elif isinstance(node, list | dict):
        items = {key: _tapped(x, join(name, key), tap) for key, x in structures.parts(node).items()}
        return items if isinstance(node, dict) else list(items.values())
    return tap(node, name) if callable(node) and name else node


@contextlib.contextmanager
def _watching(module: torch.nn.Module, started: list[_Call], ended: list[_Call]) -> Iterator[None]:
    names, running = {part: name for name, part in module.named_modules()}, []

    def watch(x: torch.Tensor | None, call: _Call, side: str) -> None:
        if x is not None and x.requires_grad:
            x.register_hook(lambda gradient: call.gradients.update({side: gradient}))

    def start(part: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        started.append(_Call(names[part], running[-1].name if running else ""))
        running.append(started[-1])
        first = next(filter(_is_floating, structures.tensors_in(args)), None)
        if first is None or not first.requires_grad or getattr(part, "inplace", False):
            return None
        own = first.view_as(first)  # Its gradient is only what comes through this call.
        watch(own, running[-1], "input")
        return tuple(own if x is first else x for x in args), {k: own if x is first else x for k, x in kwargs.items()}

    def end(part: torch.nn.Module, args: Any, result: Any) -> None:
        ended.append(running.pop())
        tensors = structures.tensors_in(result)
        ended[-1].outputs = [x.detach().clone() for x in tensors]
        watch(next(filter(_is_floating, tensors), None), ended[-1], "output")

    with contextlib.ExitStack() as stack:
        for part in list(names)[1:]:
            stack.enter_context(part.register_forward_pre_hook(start, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(end))
        yield


def is_random(module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether the module draws numbers in its present mode."""
    with unchanged(module), torch.no_grad():
        before, (args, kwargs) = torch.get_rng_state(), structures.replaced((args, kwargs), torch.clone)
        module(*args, **kwargs)
        return not before.equal(torch.get_rng_state())


def plain_arguments(args: Any, kwargs: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """The arguments of a module as a converted model takes them, with `function` applied to each tensor."""

    def plain(structure: Any) -> Any:
        if not structures.is_container(structure):
            return structure
        parts = {key: plain(part) for key, part in structures.parts(structure).items()}
        if isinstance(structure, structures.Record):
            return Output(**parts)
        return parts if isinstance(structure, dict) else tuple(parts.values())

    return plain(structures.described((args, kwargs), function))


class _Comparison:
    def __init__(self, module: torch.nn.Module, model: Any, args: Any, kwargs: Any) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.model, self.extras = with_first_state(model)
        self.tensors = structures.tensors_in((args, kwargs))
        self.started: list[_Call] = []
        self.ended: list[_Call] = []

    def run_module(self) -> dict[str, torch.Tensor]:
        """Run forward and backward, and give the gradients of the parameters and the floating inputs."""
        inputs = [x.detach().clone().requires_grad_(_is_variable(x)) for x in self.tensors]
        remaining = iter(inputs)
        with _watching(self.module, self.started, self.ended), torch.enable_grad():
            args, kwargs = structures.replaced((self.args, self.kwargs), lambda _: next(remaining).clone())
            outputs = structures.tensors_in(self.module(*args, **kwargs))
        self.ended.append(_Call("", outputs=[y.detach() for y in outputs]))
        self.seeds = [torch.randn_like(y) for y in outputs if _is_floating(y)]
        pairs = [pair for pair in zip(filter(_is_floating, outputs), self.seeds) if pair[0].requires_grad]
        wanted = dict(self.module.named_parameters()) | {f"input {place}": x for place, x in enumerate(inputs)}
        wanted = {name: x for name, x in wanted.items() if x.requires_grad}
        if not pairs or not wanted:
            return {}
        ends, seeds = zip(*pairs)
        return dict(zip(wanted, torch.autograd.grad(ends, list(wanted.values()), seeds, materialize_grads=True)))

    def run_model(self, model: Any, floating: dict[int, Array], calls: list[_Call], is_backward: bool) -> list[Array]:
        inputs = (floating[place] if place in floating else to_array(x) for place, x in enumerate(self.tensors))
        args, kwargs = plain_arguments(self.args, self.kwargs, lambda _: next(inputs))
        parts = dict(self.module.named_modules(remove_duplicate=False))
        names = {part: name for name, part in self.module.named_modules()}
        model = _tapped(
            model, "", lambda x, name: _Tap(x, names[parts[name]], calls, is_backward) if name in parts else x
        )
        return arrays_in(model(*args, **kwargs, **self.extras))

    def paired(self, calls: list[_Call]) -> dict[int, _Call]:
        """The model's call for the id of each of the module's, where both call that submodule equally often."""
        own, theirs = collections.defaultdict(list), collections.defaultdict(list)
        for group, source in ((own, calls), (theirs, self.started)):
            for call in source:
                group[call.name].append(call)
        return {
            id(a): b for name in own if len(own[name]) == len(theirs[name]) for a, b in zip(theirs[name], own[name])
        }

    def output_errors(self) -> Iterator[tuple[str, float]]:
        calls: list[_Call] = []
        outputs = self.run_model(self.model, {}, calls, is_backward=False)
        pairs = self.paired(calls) | {id(self.ended[-1]): _Call("", outputs=outputs)}
        for call in (call for call in self.ended if id(call) in pairs):
            found = pairs[id(call)].outputs
            errors = [relative_error(x, y) for x, y in zip(found, call.outputs) if x is not None]
            yield call.name, math.inf if not call.name and len(found) != len(call.outputs) else max(errors, default=0.0)

    def gradient_errors(self, expected: dict[str, torch.Tensor], calls: list[_Call]) -> dict[str, float]:
        def floating_outputs(model: Any, floating: dict[int, Array]) -> list[Array]:
            return list(filter(_is_floating, self.run_model(model, floating, calls, is_backward=True)))

        floating = {place: to_array(x) for place, x in enumerate(self.tensors) if _is_variable(x)}
        _, pull_back = murni.vjp(floating_outputs, self.model, floating)
        of_model, of_inputs = pull_back(list(map(to_array, self.seeds)))
        found = state_dict(of_model) | {f"input {place}": to_tensor(x) for place, x in of_inputs.items()}
        # A gradient that is zero but for rounding, like that of the keys' bias in attention, has no scale of its own.
        floor = 1e-3 * max(float(x.nan_to_num(0, 0, 0).norm()) for x in expected.values())
        return {
            name: relative_error(to_array(found[name]), x, floor) if name in found else math.inf
            for name, x in expected.items()
        }

    def gradient_drift(self, errors: dict[str, float], calls: list[_Call], tolerance: float) -> Drift:
        """Going backward, the first call that gets right gradients and gives wrong ones; or its caller, if it gets wrong ones."""
        pairs = self.paired(calls)
        for call in reversed(self.started):
            found = pairs[id(call)].gradients if id(call) in pairs else {}
            sides = {
                s: relative_error(found[s], x)
                for s, x in call.gradients.items()
                if found.get(s) is not None and x is not None
            }
            own = [error for name, error in errors.items() if name.rpartition(".")[0] == call.name]
            if sides.get("output", 0) > tolerance:
                return Drift(call.caller, "gradient", sides["output"])
            if (error := max([sides.get("input", 0), *own * self._is_only(call)])) > tolerance:
                return Drift(call.name, "gradient", error)
        name = max(errors, key=errors.__getitem__)
        return Drift(name.rpartition(".")[0], "gradient", errors[name])

    def _is_only(self, call: _Call) -> bool:
        """Whether the gradients of a submodule's parameters come from this call alone."""
        own = set(self.module.get_submodule(call.name).parameters(recurse=False))
        return (
            sum(not own.isdisjoint(self.module.get_submodule(c.name).parameters(recurse=False)) for c in self.started)
            == 1
        )


def verify(
    module: torch.nn.Module,
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float = 1e-4,
    gradient_tolerance: float = 1e-3,
) -> Report:
    """Compare the outputs of all submodules that have the same names in both, and then the gradients.

    The two libraries draw different numbers, so a module that draws any, as dropout does, is compared in inference.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(model, nn.Module):
        raise TypeError(
            "verify takes a torch.nn.Module and then a murni.nn.Module, "
            f"not a {type(module).__name__} and a {type(model).__name__}."
        )
    args, kwargs = call_arguments("verify", args, kwargs)
    with unchanged(module):
        if is_random(module, args, kwargs):
            module, model = module.eval(), nn.inference_mode(model)
            if is_random(module, args, kwargs):
                raise ValueError("verify: the module draws numbers even in eval(). Make its noise an argument.")
        comparison = _Comparison(module, model, args, kwargs)
        expected = comparison.run_module()
    outputs: dict[str, float] = {}
    drift = None
    for name, error in comparison.output_errors():
        outputs[name] = max(error, outputs.get(name, 0))
        drift = drift or (Drift(name, "output", error) if error > tolerance else None)
    if drift or not expected:
        return Report(outputs, {}, drift)
    calls: list[_Call] = []
    gradients = comparison.gradient_errors(expected, calls)
    agree = max(gradients.values()) <= gradient_tolerance
    return Report(
        outputs, gradients, None if agree else comparison.gradient_drift(gradients, calls, gradient_tolerance)
    )
