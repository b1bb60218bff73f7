"""Tracing a module in training and in inference, with the signature and the conditions of its top call."""

import ast
import collections
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tqdm import tqdm

from murni.torch import _structures as structures
from murni.torch import _syntax as syntax
from murni.torch._errors import ConversionError, DataDependentError, UnsupportedOperatorError, listed
from murni.torch._members import Members
from murni.torch._program import CONTROL_FLOW_REMEDY, Scope, Value, prune
from murni.torch._tracing.building import Builder
from murni.torch._tracing.bundling import bundle
from murni.torch._tracing.capturing import Capture, capture
from murni.torch._tracing.effects import (
    refuse_effects,
    refuse_registered_hooks,
    refuse_strided_views,
    withhold_iterators,
)
from murni.torch._tracing.exporting import Exporter, named_arguments
from murni.torch._tracing.modes import Modes, modes_of
from murni.torch._tracing.printing import in_integers, printed
from murni.torch._tracing.reading import Reader
from murni.torch._tracing.snapshots import unchanged

Parameters = Sequence[torch.Tensor]


@dataclasses.dataclass
class Trace:
    members: Members
    arguments: dict[str, Any]  # By name: fixed values, and code that describes each tensor.
    defaults: dict[str, Any]
    positional: int  # How many of the arguments may be given by position.
    roots: list[Scope]  # The call in the module's own mode, and then, if that matters, with every mode switched.
    obstacle: str | None = None  # Why the other mode does not convert, if it does not.


def trace(
    module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any], fills: Mapping[str, Any], kept: Parameters
) -> Trace:
    """The numbers in `kept` are copied, and put back if a call changes them."""
    refuse_registered_hooks(module)
    modes = modes_of(module, kept)
    return _trace(Members(module, modes.pinned), args, kwargs, fills, kept, modes)


def trace_wrapper(members: Members, args: Sequence[Any], kept: Parameters) -> Trace:
    """A module that calls a model in another way, such as with a cache. It is traced in its present mode alone.

    Tensors of one shape within an argument, such as the layers of a cache, must always have one shape.
    """
    traced = _trace(members, args, {}, {}, kept, None)
    bundle(traced.roots[0])
    _prune(members, traced.roots[0])
    return traced


def _trace(
    members: Members,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fills: Mapping[str, Any],
    kept: Parameters,
    modes: Modes | None,
) -> Trace:
    """`modes` is None for a wrapper."""
    module, (pinned, obstacle) = members.root, modes or Modes()
    try:
        named = structures.described(named_arguments(module, args, kwargs), lambda x: x)
    except TypeError as error:
        raise TypeError(f"The example does not fit {type(module).__name__}.forward: {error}.") from None
    progress = tqdm(desc=f"Tracing {type(module).__name__}", unit="layer", leave=False, disable=None)
    exporter, order = (
        Exporter(members, args, kwargs, progress, is_wrapper=modes is None),
        structures.tensors_in((args, kwargs)),
    )
    with progress, unchanged(module, kept) as saved:
        withhold_iterators(module, saved)
        refuse_effects(exporter, saved)
        first = capture(exporter)
        refuse_strided_views(module, first.exported, order)
        result = Trace(members, {}, {}, 0, [_program(members, first, named, order, first)], obstacle)
        if first.exported.reads_mode and not obstacle and modes is not None:
            for part in members.names.keys() - pinned:
                part.training = not part.training
            try:
                refuse_effects(exporter, saved)
                result.roots.append(_program(members, capture(exporter, first), named, order, first))
            except ConversionError as error:
                result.obstacle = cause_of(error)
    names = _size_names(members, first, named, order)
    shapes = iter(_in_named_order(first.sizes(), named, order))

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return syntax.call(syntax.name("Shaped"), leaf.dtype, *(names.get(n) or int(n) for n in next(shapes)))

    _add_signature(result, structures.mapped(described, named), len(args))
    for name, fill in fills.items():
        if not isinstance(named.get(name), torch.Tensor):
            raise ValueError(f"fills names {name!r}, which is no tensor argument of the example.")
        result.arguments[name].keywords.append(ast.keyword("fill", syntax.literal(fill)))
        result.defaults[name] = None
    return result


def cause_of(error: ConversionError) -> str:
    """An error's words for a place in generated code: on one line, and without the paths of this computer."""
    lines = (line.strip() for line in str(error).splitlines())
    text = " ".join(line for line in lines if not line.startswith("at "))
    return re.sub(r"\S*[/\\](?=[^/\\]+\.py:)", "", text)


def _in_named_order(items: Sequence[Any], named: Any, order: Sequence[torch.Tensor]) -> list[Any]:
    """Items that go with the tensors in the order of the call, in the order of the signature."""
    waiting: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for tensor, item in zip(order, items):
        waiting[id(tensor)].append(item)
    return [waiting[id(leaf)].popleft() for leaf in structures.leaves(named) if isinstance(leaf, torch.Tensor)]


def _size_names(members: Members, captured: Capture, named: Any, order: Sequence[torch.Tensor]) -> dict[Any, str]:
    is_time_first = any(getattr(module, "batch_first", None) is False for module in members.names)
    names: dict[Any, str] = {}
    for tensor, shape in zip(*(_in_named_order(x, named, order) for x in (order, captured.sizes()))):
        titles = ["batch", "length", "size"]
        if tensor.is_floating_point() and tensor.ndim == 3 and is_time_first:
            titles = ["length", "batch", "size"]
        elif tensor.is_floating_point() and tensor.ndim > 3:
            titles = ["batch", "channels", *["depth", "height", "width"][max(5 - tensor.ndim, 0) :]]
        for size, title in zip(shape, titles + ["size"] * tensor.ndim):
            if not size.is_Integer and size not in names:
                names[size] = syntax.unique(title, names.values())
    return names


def _add_signature(result: Trace, named: dict[str, Any], given_by_position: int) -> None:
    """Keep the original's order. Omitted arguments with plain defaults stay, as fixed values."""
    parameters = inspect.signature(result.members.root.forward).parameters
    ordered: dict[str, Any] = {}
    is_positional = True
    for name, parameter in parameters.items():
        default = parameter.default
        if parameter.kind == parameter.VAR_POSITIONAL:
            ordered |= dict(list(named.items())[len(ordered) : given_by_position])
        elif name in named or (default is not None and isinstance(default, int | float | str)):
            ordered[name] = named.get(name, default)
        else:
            is_positional = False
        if is_positional and parameter.kind != parameter.KEYWORD_ONLY:
            result.positional = len(ordered)
    result.arguments = ordered | named
    for name, value in result.arguments.items():
        if syntax.identifier(name) != name or name in syntax.RESERVED - {"l", "I", "O", "build", "load"}:
            raise ConversionError(f"A converted model cannot have an argument called {name!r}. Rename it.")
        default = parameters[name].default if name in parameters else None
        # Hugging Face's None means "as configured", so an example's flag may be left out later.
        if isinstance(value, int | float | str | None) and (
            value == default or (default is None and type(value) is bool)
        ):
            result.defaults[name] = value


def _program(members: Members, captured: Capture, named: Any, order: Sequence[torch.Tensor], first: Capture) -> Scope:
    reader = Reader(members, captured.exported)
    builder, root = reader.builder, reader.builder.scope
    builder.size_names = _size_names(members, captured, named, order)
    examples = iter(_in_named_order(captured.exported.inputs(), named, order))
    values: list[Value] = []
    for name, given in named.items():
        if any(isinstance(leaf, torch.Tensor) for leaf in structures.leaves(given)):
            example = structures.mapped(lambda x: next(examples) if isinstance(x, torch.Tensor) else None, given)
            values += builder.tensors(builder.argument(name, example))
    places = _in_named_order(range(len(order)), named, order)
    values = [value for _, value in sorted(zip(places, values), key=lambda pair: pair[0])]
    for symbol in [size for size in builder.size_names if size.is_Symbol]:
        builder.size(symbol, root)
    start = len(root.steps)
    root.results = [reader.read(values)]
    body, root.steps, builder.frames = root.steps[start:], root.steps[:start], ()
    _require(builder, captured, first, values)  # Only now, as decomposing may add conditions.
    root.steps += body
    _prune(members, root)
    _refuse_problems(members, root)
    return root


def _prune(members: Members, root: Scope) -> None:
    def has_effects(scope: Scope) -> bool:
        calls = list(scope.walk())
        is_stateful = any(call.module in members.matches and members.matches[call.module].is_stateful for call in calls)
        return is_stateful or any(step.is_effect() for call in calls for step in call.steps)

    prune(root, has_effects)


def _require(builder: Builder, captured: Capture, first: Capture, values: Sequence[Value]) -> None:
    """Check at the start of the call all that its arguments' descriptions do not say."""
    builder.restart(values)
    seen: dict[tuple[int, Any], tuple[int, int]] = {}
    for position, (value, *shapes) in enumerate(zip(values, captured.sizes(), first.sizes())):
        for axis, (size, described) in enumerate(zip(*shapes)):
            here, there = (
                n if n.is_Integer else seen.setdefault((i, n), (position, axis))
                for i, n in enumerate((size, described))
            )
            if (here != there and here != (position, axis)) or not size.is_Atom:
                expected = builder.size(size, builder.scope)
                text = f"axis {axis} of {value.name or 'an argument'} has the size {printed(size, builder.size_names)}"
                builder.effect(f"require(_0.shape[{axis}] == _1, _2)", value, expected, text)
    for condition in captured.conditions():
        text = printed(in_integers(condition), builder.size_names)
        builder.effect("require(_0, _1)", builder.size(condition, builder.scope), text)


def _refuse_problems(members: Members, root: Scope) -> None:
    places: dict[Any, list[str]] = collections.defaultdict(list)
    for scope in root.walk():
        for step in (step for step in scope.steps if step.problem):
            name = f"{members.names[scope.module] or 'the top module'} ({type(scope.module).__name__})"
            places[step.problem, step.frames[-1].quoted() if step.frames else ""].append(name)
    if not places:
        return
    lines = []
    for (problem, line), found in places.items():
        lines.append(f"  {problem.text}, in {listed(found)}" + f"\n    at {line}" * bool(line))
    remedies = list(dict.fromkeys(problem.remedy for problem, _ in places))
    error = DataDependentError if remedies == [CONTROL_FLOW_REMEDY] else UnsupportedOperatorError
    raise error("\n".join([f"Cannot convert {type(members.root).__name__}. It uses:", *lines, *remedies]))
