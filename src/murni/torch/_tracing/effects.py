"""Refusing what a call does that no graph records: changes to Python's state, backward hooks and reads of strides."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from murni.core.source import at, user_source
from murni.torch import _structures as structures
from murni.torch._errors import ConversionError, listed
from murni.torch._tracing.calls import finding_kinds
from murni.torch._tracing.capturing import capture
from murni.torch._tracing.dataflow import second_call_differs
from murni.torch._tracing.exporting import Exported, Exporter, named_arguments
from murni.torch._tracing.probing import Guarded, are_close, resized
from murni.torch._tracing.snapshots import Change, Snapshot, same, state_of, unchanged

_HOOK = "would be left out of the gradients. Remove it, or write it as a torch.autograd.Function"
_STRIDES = (
    "its result depends on the strides of the example, and arrays have none. "
    "Use unfold in place of as_strided, or give it a contiguous copy"
)


def _refusal(module: torch.nn.Module, text: str) -> ConversionError:
    return ConversionError(f"Cannot convert {type(module).__name__}: {text}.{at(user_source())}")


def _stateful(module: torch.nn.Module, names: Iterable[str]) -> ConversionError:
    return _refusal(
        module,
        f"a call changes {listed(names) or 'something outside PyTorch, such as a clock or an unseeded generator'}, "
        "so each call depends on those before it. Keep state in a tensor of fixed shape, given to register_buffer, "
        "or pass it in and return it. Draw random numbers with PyTorch's functions, which take a key in Murni",
    )


def refuse_registered_hooks(module: torch.nn.Module) -> None:
    registry = torch.nn.modules.module
    hooked = ["every module"] if registry._global_backward_hooks or registry._global_backward_pre_hooks else []
    hooked += [name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks]
    hooked += [name for name, x in module.named_parameters() if x._backward_hooks or x._post_accumulate_grad_hooks]
    if hooked:
        raise _refusal(module, f"the backward hook on {listed(name or 'the top module' for name in hooked)} {_HOOK}")


@contextlib.contextmanager
def _refusing_new_hooks(module: torch.nn.Module) -> Iterator[None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise _refusal(module, f"the backward hook that {user_source()} registers {_HOOK}")

    with (
        mock.patch.multiple(torch.Tensor, register_hook=refuse, register_post_accumulate_grad_hook=refuse),
        mock.patch.object(torch.autograd.Function, "_register_hook", refuse),  # For those on a `grad_fn`.
    ):
        yield
    refuse_registered_hooks(module)


class _Refusing:
    """Stands in for an iterator, which could not be rewound."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.error = lambda: _stateful(module, [name])

    def __iter__(self) -> "_Refusing":
        return self

    def __next__(self, *_: Any) -> Any:
        raise self.error()

    send = __next__


def withhold_iterators(module: torch.nn.Module, saved: Snapshot) -> None:
    """Until `saved` is restored, advancing an iterator that the module holds is refused."""
    for place, entries in saved.places:
        found = [key for key, x in entries.items() if isinstance(x, Iterator) and not isinstance(x, io.IOBase)]
        if found and not isinstance(place.holder, set):
            place.write(entries | {key: _Refusing(module, place.name(key)) for key in found})


class _OutOfPlace(TorchFunctionMode):
    """`inplace=True` saves memory, and is no way to give the caller a result."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return function(*args, **(kwargs | {"inplace": False} if kwargs.get("inplace") else kwargs))


class _Calls:
    """Calls of a module on its example, between which only Python's state is carried over."""

    def __init__(self, exporter: Exporter, saved: Snapshot) -> None:
        self.exporter, self.module, self.saved = exporter, exporter.members.root, saved
        self.example = structures.tensors_in((exporter.args, exporter.kwargs))
        self.with_gradients = True  # Code often registers a hook only on a tensor that has one.
        self.lost: list[Change] = []  # What the last call did to its arguments, and did not return.
        self.is_given, self.draws = True, False
        parts = list(self.module.modules())
        self._buffers = {id(part._buffers) for part in parts}
        attributes = (x for part in parts for x in vars(part).values() if isinstance(x, torch.Tensor))
        self._weights = set(map(id, [*self.module.parameters(), *self.module.buffers(), *attributes]))

    def _is_traced(self, change: Change) -> bool:
        """Writes to weights are in the graph, and draws from PyTorch's generators take a key."""
        is_assigned = all(isinstance(x, torch.Tensor) for x in (change.old, change.new))
        is_buffer = id(change.holder) in self._buffers and is_assigned and id(change.old) in self._weights
        is_written = change.holder is change.new and id(change.holder) in self._weights
        return is_buffer or is_written or isinstance(change.holder, torch.Generator)

    def changes(self, since: Snapshot) -> list[Change]:
        return [change for change in since.changes() if not self._is_traced(change)]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        seeded = torch.manual_seed(0).get_state()
        with torch.set_grad_enabled(self.with_gradients):
            leaves = (x.detach().clone().requires_grad_(self.with_gradients and x.is_floating_point()) for x in tensors)
            args, kwargs = self.exporter.arguments([x.clone() for x in leaves])
            given = Snapshot(named_arguments(self.module, args, kwargs))
            try:
                with contextlib.nullcontext() if self.is_given else Guarded():
                    result = self.module(*args, **kwargs)
                outputs = [x.detach().clone() for x in structures.tensors_in(result)]
                returned = Snapshot({"": result}).reached
                self.lost = [c for c in given.changes() if id(c.holder) not in returned and id(c.new) not in returned]
                self.draws = not seeded.equal(torch.get_rng_state())
                return outputs
            finally:
                given.restore(lambda change: change.holder is not change.new)
                self.saved.restore(self._is_traced)

    def outputs(self, *inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """What the last of these calls gives, or None if the module refuses any of them."""
        with contextlib.suppress(Exception), unchanged(self.module), Guarded():
            return [self.run(tensors) for tensors in inputs][-1]
        return None

    def remembers_sizes(self) -> bool:
        for axis in (0, 1):
            size = next((x.shape[axis] for x in self.example if x.ndim > axis), 0)
            axes = frozenset((i, axis) for i, x in enumerate(self.example) if x.shape[axis : axis + 1] == (size,))
            other = resized(self.example, axes, size + 1) if size else self.example
            for first, second in ((other, self.example), (self.example, other)):
                late, alone = self.outputs(first, second), self.outputs(second)
                if late is not None and alone is not None and not are_close(late, alone):
                    return True
        return False


def _first_call(calls: _Calls, start: Snapshot) -> list[torch.Tensor]:
    """A batch of one is also tried as two, which batch norm needs in training."""
    given, errors = calls.example, []
    ones = frozenset((place, 0) for place, x in enumerate(given) if x.shape[:1] == (1,))
    for calls.example in [given, resized(given, ones, 2)] if ones else [given]:
        calls.is_given = calls.example is given
        for calls.with_gradients in (True, False):
            try:
                return calls.run(calls.example)
            except ConversionError:
                raise
            except Exception as error:
                errors.append(error)
                start.restore()
    capture(calls.exporter)  # Where export fails too, it names the submodule and the line.
    raise _refusal(
        calls.module, f"it fails on its example with {errors[1]!r:.200}. Give one that it accepts"
    ) from errors[1]


def refuse_strided_views(module: torch.nn.Module, exported: Exported, example: Sequence[torch.Tensor]) -> None:
    """`as_strided` reads the memory round a view too, which no copy of it has."""
    is_plain = all(x.is_contiguous() and not x.storage_offset() for x in example)
    if not is_plain and any("as_strided" in str(node.target) for node in exported.program.graph.nodes):
        raise _refusal(module, _STRIDES)


def refuse_effects(exporter: Exporter, saved: Snapshot) -> None:
    """Raise unless every call in the present mode does as the first does. `saved` has the module's parameters.

    So a call may fill a cache, or leave a value in an attribute for others to read.
    """
    module, calls = exporter.members.root, _Calls(exporter, saved)
    with unchanged(module) as start, _refusing_new_hooks(module):
        first = _first_call(calls, start)
        changed, settled = [change.name for change in calls.changes(start)], state_of(module)
        try:
            with finding_kinds(exporter.members, exporter.kinds):
                second = calls.run(calls.example)
        except Exception as error:
            raise _stateful(module, changed) from error
        if moving := [change.name for change in calls.changes(settled) if not same(change.old, change.new)]:
            raise _stateful(module, moving)
        if not are_close(second, first):
            raise _stateful(module, changed)
        is_plain = all(x.is_contiguous() for x in calls.example)
        if not (is_plain or calls.draws or are_close(calls.run([x.contiguous() for x in calls.example]), first)):
            raise _refusal(module, _STRIDES)
        if calls.lost:
            with _OutOfPlace():
                calls.run(calls.example)
        for change in calls.lost:
            remedy = "Return it too, or change a copy"
            raise _refusal(module, f"a call changes its argument {change.name}, which a pure function cannot. {remedy}")
    if changed and (calls.remembers_sizes() or second_call_differs(exporter, calls.example)):
        raise _stateful(module, changed)
