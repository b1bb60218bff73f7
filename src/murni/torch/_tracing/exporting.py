"""Running `torch.export`, with a mark in the graph wherever a submodule starts or ends."""

import contextlib
import dataclasses
import functools
import inspect
import io
import itertools
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn as layers
from torch._guards import detect_fake_mode
from torch.autograd.function import FunctionMeta
from torch.fx.experimental import proxy_tensor
from torch.fx.proxy import TracerBase
from tqdm import tqdm

from murni.core.source import Source
from murni.torch import _structures as structures
from murni.torch._members import Members
from murni.torch._tracing import shims
from murni.torch._tracing.repeats import MARK, Repeats, bind_likes, like
from murni.torch._tracing.snapshots import Snapshot, returning_to, state_of

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep


_MOST_GUARDS = 100
# The files and functions of PyTorch that work out strides, or refuse sizes that Murni's operators judge for themselves.
_ABOUT_LAYOUT = re.compile(r"_prims|contiguous|stride|reshape|view|shape_check|verify_batch|:conv$|:infer_size$")

Axes = frozenset[tuple[int, int]]  # (position of the tensor, its axis)


class TooManyConditions(Exception):
    """So much depends on the free sizes, as with Swin's windows, that hardly any other size would do."""


def assumptions(shapes: Any) -> list[Any]:
    """The guards of a shape environment, but for those about memory layouts, which mean nothing to Murni."""

    def is_about_layout(guard: Any) -> bool:
        file, name = (getattr(guard.sloc.framework_loc, field, "") for field in ("filename", "name"))
        if guard.expr.is_Equality or not file.startswith(_TORCH):
            return False
        is_native = file == torch._ops.__file__ and getattr(guard.expr, "rel_op", None) == "!="
        return is_native or bool(_ABOUT_LAYOUT.search(f"{file.removeprefix(_TORCH)}:{name}"))

    return [guard.expr for guard in shapes.guards if not is_about_layout(guard)]


def stride_orders(shapes: Any) -> dict[Any, Any]:
    """The guards by which native code sorts the strides of `x[:, 1:]`, each with the size that must exceed 2."""
    native = (g.expr for g in shapes.guards if getattr(g.sloc.framework_loc, "filename", "") == torch._ops.__file__)
    sizes = {
        guard: shapes.replace(guard.rhs / guard.lhs + 1) for guard in native if getattr(guard, "rel_op", "") == "<"
    }
    return {guard: size for guard, size in sizes.items() if size.is_Symbol}


class Slot:
    """Stands for one of a mark's tensors."""

    def __init__(self, index: int) -> None:
        self.index = index


class Event(NamedTuple):
    subject: Any  # A module, or a subclass of `torch.autograd.Function`.
    is_start: bool
    structure: Any  # The arguments by name, or the result, with a `Slot` for each tensor.


@dataclasses.dataclass
class Exported:
    program: Any
    events: list[Event]
    result: Any = None
    reads_mode: bool = False  # Whether code that is not a matched layer's looked at `self.training`.

    def placeholders(self) -> dict[Any, torch.Tensor | None]:
        """The weight or constant that each input of the graph stands for, or None for an argument."""
        stored = self.program.state_dict | self.program.constants
        nodes = self.program.graph.find_nodes(op="placeholder")
        return {node: stored.get(spec.target) for node, spec in zip(nodes, self.program.graph_signature.input_specs)}

    def inputs(self) -> list[torch.Tensor]:
        return [node.meta["val"] for node, stored in self.placeholders().items() if stored is None]


@functools.lru_cache(maxsize=4096)
def _is_model_code(path: str, function: str) -> bool:
    if path.startswith(_TORCH):
        file = path.removeprefix(_TORCH).replace(os.sep, "/")
        is_layer = file.startswith("nn/modules/") and not file.endswith(("/module.py", "/container.py"))
        return is_layer or function in ("multi_head_attention_forward", "_in_projection_packed")
    return not path.startswith((_OWN, contextlib.__file__, "<frozen", "<eval_with_key>"))


def model_frames(frames: Sequence[Any]) -> tuple[Source, ...]:
    """The model's own code among the files, lines and functions of a stack that passes through an export."""
    start = next((i for i, frame in enumerate(frames) if (frame[0], frame[2]) == (__file__, "forward")), 0)
    return tuple(Source(frame[0], frame[1]) for frame in frames[start:] if _is_model_code(frame[0], frame[2]))


def named_arguments(module: layers.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(module.forward)
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind == inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}_{position}": item for position, item in enumerate(value)}
        else:
            named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def _slotted(value: Any, caches: bool = True) -> tuple[Any, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def slot(tensor: torch.Tensor) -> Slot:
        tensors.append(tensor)
        return Slot(len(tensors) - 1)

    return structures.described(value, slot, caches), tensors


def is_transformed() -> bool:
    """Whether this runs in a branch of torch.cond or under torch.vmap, where submodules are not told apart."""
    return torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active()


def _told_apart(result: Any, arguments: Sequence[torch.Tensor]) -> Any:
    """An argument that comes back gets a node of its own, so that later uses of the two can be told apart."""
    if type(result) in (tuple, list):
        return type(result)(_told_apart(item, arguments) for item in result)
    return torch.ops.aten.alias.default(result) if any(result is x for x in arguments) else result


def _settled(before: dict[Any, dict[str, Any]], results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Turn `self.buffer = new`, which export forgets, into a write to the buffer."""
    changes = []
    for module, buffers in before.items():
        for name, old in buffers.items():
            if old is None or (new := module._buffers.get(name)) is old:
                continue
            if new is None or new.shape != old.shape:
                raise ValueError(f"the buffer {name} changes its shape, and a state cannot")
            changes.append((old, new.detach().clone()))
    results = [x.clone() for x in results] if changes else results
    for old, new in changes:
        old.copy_(new)
    return results


def _alike(args: Sequence[Any]) -> dict[int, int]:
    """For each tensor that has the shape of an earlier one in its argument, the position of that."""
    places, alike = itertools.count(), {}
    for argument in args:
        firsts: dict[Any, int] = {}
        for x, place in zip(structures.tensors_in(argument), places):
            if (first := firsts.setdefault((x.shape, x.dtype), place)) != place:
                alike[place] = first
    return alike


class Exporter:
    """Exports a module as a function from the tensors among its arguments to those in its result."""

    def __init__(
        self, members: Members, args: Sequence[Any], kwargs: dict[str, Any], progress: tqdm, is_wrapper: bool
    ) -> None:
        self.members, self.args, self.kwargs, self.progress = members, args, kwargs, progress
        self.kinds: dict[layers.Module, int] = {}  # Equal for layers that may repeat one another.
        self.is_wrapper = is_wrapper  # It reads its cache for itself, so no submodule's result need hold that.
        self.alike = _alike(args) if is_wrapper else {}
        self.start: Snapshot | None = None  # The module's present state, where that is known.
        self._repeats = Repeats({})
        self.running: list[Any] = []  # After a failure, the submodules that had not ended.
        self._exported = Exported(None, [])
        self._shapes: Any = None

    def trial(self) -> contextlib.AbstractContextManager[Snapshot]:
        """A block that leaves the module as it is."""
        return returning_to(self.start or state_of(self.members.root))

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        remaining = iter(tensors)
        return structures.replaced((self.args, self.kwargs), lambda _: next(remaining))

    def run(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        args, kwargs = self.arguments(tensors)
        return _slotted(self.members.root(*args, **kwargs))

    def program(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor], free: Axes = frozenset()) -> Any:
        """Export a function that runs the module on a list of tensors. No fake tensor stays behind."""
        parts = list(self.members.names)

        class Flat(layers.Module):
            def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
                # Export refuses tensors that a call leaves in attributes, even where nothing reads them.
                tables = [(table, dict(table)) for part in parts for table in (vars(part), part._buffers)]
                results = function(tensors)
                for table, entries in tables:
                    table.clear()
                    table.update(entries)
                return results

        flat = Flat()
        flat.root = self.members.root
        shapes = [{axis: torch.export.Dim.AUTO for i, axis in free if i == place} for place in range(len(tensors))]
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        with _quiet(), self.trial(), _noting_frames(), shims.installed(self.members), torch.enable_grad():
            return torch.export.export(flat, (copies,), dynamic_shapes=(shapes,) if free else None)

    def export(self, tensors: Sequence[torch.Tensor], free: Axes, is_limited: bool) -> Exported:
        try:
            return self._export(tensors, free, is_limited)
        except Exception as error:
            if isinstance(error, TooManyConditions) or not self._repeats.is_in_doubt:
                raise
        self.kinds.clear()
        return self._export(tensors, free, is_limited)

    def _export(self, tensors: Sequence[torch.Tensor], free: Axes, is_limited: bool) -> Exported:
        self._exported, self.running, self._repeats = Exported(None, []), [], Repeats(self.kinds)
        self.progress.reset(len(self.members.names) - len(self.members.containers))

        def marked(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            if mode := detect_fake_mode(tensors):
                mode.cache_enabled = False  # With symbolic sizes, filling and reading it costs more than it saves.
            tensors = [like(tensors[self.alike[i]], i) if i in self.alike else x for i, x in enumerate(tensors)]
            self._shapes = tensors[0].fake_mode.shape_env if is_limited else None  # type: ignore[attr-defined]
            before = {module: dict(module._buffers) for module in self.members.names}
            with self._watching(), self._repeats if self.kinds else contextlib.nullcontext():
                self._exported.result, results = self.run(tensors)
                return _settled(before, results)

        program = self.program(marked, tensors, frozenset(place for place in free if place[0] not in self.alike))
        self._exported.program = program
        self._repeats.expand(program.graph_module)
        bind_likes(program.graph, [node for node, stored in self._exported.placeholders().items() if stored is None])
        return self._exported

    def _mark(self, subject: Any, is_start: bool, value: Any) -> list[torch.Tensor]:
        if self._shapes and len(self._shapes.guards) > _MOST_GUARDS:
            raise TooManyConditions
        structure, tensors = _slotted(value, caches=not is_start and not self.is_wrapper)
        MARK(tensors, len(self._exported.events))
        self._exported.events.append(Event(subject, is_start, structure))
        return tensors

    def _start(self, module: layers.Module, _: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_transformed():
            return None
        try:
            arguments = named_arguments(module, args, kwargs)
        except TypeError:  # A later hook may still change them.
            arguments = {f"x_{position}": value for position, value in enumerate(args)} | kwargs
        self._repeats.start(module, self._mark(module, True, arguments))
        self.running.append(module)
        if module in self.members.matches and not getattr(module, "inplace", False):
            # In inference, dropout gives back its very input, whose later uses must not become uses of the result.
            return structures.replaced((args, kwargs), torch.ops.aten.alias.default)
        return None

    def _end(self, module: layers.Module, _: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if is_transformed():
            return None
        self._repeats.end(module)
        self.progress.update(self.progress.n < self.progress.total)
        result = _told_apart(result, _slotted((args, kwargs), caches=False)[1])
        self._mark(module, False, result)
        self.running.pop()
        return result

    def _marked_forward(self, cls: Any) -> Any:
        """The `forward` of a `torch.autograd.Function`. Code often keeps its `apply`, which no patch would reach."""
        forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)).__get__(None, cls)
        if cls.__module__.startswith("torch.") or torch.is_grad_enabled() or is_transformed():
            return forward

        @functools.wraps(forward)
        def marked(*args: Any, **kwargs: Any) -> Any:
            takes_context = cls.setup_context is torch.autograd.Function.setup_context
            versions = [(x, x._version) for x in structures.tensors_in((args, kwargs))]
            self._mark(cls, True, (args[takes_context:], kwargs))
            result = forward(*args, **kwargs)
            result = _told_apart(result, [x for x, version in versions if x._version == version])
            self._mark(cls, False, result)
            return result

        return marked

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        members = self.members

        def get_mode(module: layers.Module) -> bool:
            if not any(vars(module) is vars(last) and last in members.matches for last in self.running[-1:]):
                self._exported.reads_mode = True
            return vars(module)["training"]

        mode = property(get_mode, lambda module, value: vars(module).update(training=value))
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(layers.Module, "training", mode, create=True))
            stack.enter_context(mock.patch.object(FunctionMeta, "forward", property(self._marked_forward), create=True))
            for module in members.names:
                if module is not members.root and module not in members.containers:
                    # Where any submodule is shared, export calls hooks with a proxy of their module.
                    start, end = (functools.partial(hook, module) for hook in (self._start, self._end))
                    stack.enter_context(module.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(end, with_kwargs=True))
            yield


@contextlib.contextmanager
def _noting_frames() -> Iterator[None]:
    """Give each node its `frames`, in place of PyTorch's stack traces and summaries of tensors, which are slow."""
    create = TracerBase.create_node

    def create_node(tracer: TracerBase, *args: Any, **kwargs: Any) -> torch.fx.Node:
        tracer.record_stack_traces = False
        node = create(tracer, *args, **kwargs)
        if node.op == "call_function":
            stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(None)]
            node.meta["frames"] = model_frames(stack[::-1])
        return node

    with (
        mock.patch.object(TracerBase, "create_node", create_node),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *_: None),
    ):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """An export that fails prints its graph and logs, though another attempt or a shorter message follows."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
