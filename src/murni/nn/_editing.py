"""Edited copies of models, and masks over them, by path."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from murni.core import tree
from murni.core.source import at, user_source
from murni.nn import _module as modules
from murni.nn import _paths as paths
from murni.nn._containers import hide_statics
from murni.nn._module import Module, Tied, dynamic_parts, layout_of, parts, walk, with_layout, with_parts

T = TypeVar("T")


def modify(model: T, path: str, function: Callable[[Any], Any]) -> T:
    """A copy of `model` with `function` applied to each outermost part that matches `path`.

    A path is dotted, like `layers.0.weight`; `*` stands for any text within one name, `**` for any number of names.
    """
    matches, hits = paths.matcher(path), []

    def visit(node: Any, place: str, in_module: bool) -> Any:
        changes, children, in_module = {}, dynamic_parts(node), in_module or isinstance(node, Module)
        for name, part in parts(node).items():
            below = paths.join(place, name)
            if matches(below) and not isinstance(part, Tied):
                hits.append(below)
                changes[name] = function(part)
                if in_module:
                    changes[name] = hide_statics(changes[name])
                    modules.refuse_hidden_weights(below, changes[name])
            elif name in children and (new := visit(part, below, in_module)) is not part:
                changes[name] = new
        return with_parts(node, changes)

    edited = visit(model, "", False)
    if hits:
        return edited
    for place, part in walk(model):
        if matches(place) and isinstance(part, Tied):
            raise ValueError(
                f"{place!r} is tied to {part.source!r}. Edit that instead, or call nn.untie first.{at(user_source())}"
            )
    raise paths.no_match(path, [place for place, _ in walk(model) if place])


def replace(model: T, path: str, value: Any) -> T:
    """A copy of `model` with `value` at each place that matches `path`; see `modify`."""
    return modify(model, path, lambda _: value)


def map_modules(function: Callable[[str, Any], Any], node: Any, path: str = "") -> Any:
    """Apply `function(path, module)` to every Module in a tree, the innermost first."""
    children = dynamic_parts(node)
    mapped = {name: map_modules(function, child, paths.join(path, name)) for name, child in children.items()}
    node = with_parts(node, {name: child for name, child in mapped.items() if child is not children[name]})
    return function(path, node) if isinstance(node, Module) else node


def inference_mode(model: T, value: bool = True) -> T:
    """A copy of `model` in which every field named `inference` is `value`: no dropout, and running statistics."""
    return map_modules(lambda _, m: with_parts(m, {"inference": value}) if "inference" in parts(m) else m, model)


def _freezable(model: Any) -> list[str]:
    """A computed weight has a flag of its own, for the array that `merge` will put in its place."""
    computed = [path for path, part in walk(model) if path and isinstance(part, modules.ComputedWeight)]
    return [name for name, _ in paths.named_leaves(model)] + computed


def _chosen(model: Any, patterns: tuple[str, ...]) -> set[str]:
    names = _freezable(model)
    return paths.matching(patterns, names) if patterns else set(names)


def _with_frozen(model: Any, patterns: tuple[str, ...], frozen: bool) -> Any:
    pending = _chosen(model, patterns)

    def mark(path: str, module: Module) -> Any:
        own = {name for name in _freezable(module) if paths.join(path, name) in pending}
        pending.difference_update(paths.join(path, name) for name in own)
        before = layout_of(module).frozen
        own = {name for name in own if name.partition(".")[0] not in module._buffers}
        return with_layout(module, frozen=before | own if frozen else before - own) if own else module

    model = map_modules(mark, model)
    if pending:
        raise TypeError(
            f"Only arrays inside a Module can be frozen, unlike {min(pending)!r}. "
            f"For other trees, use optim.partition with optim.set_to_zero.{at(user_source())}"
        )
    return model


def freeze(model: T, *patterns: str) -> T:
    """A copy of `model` whose arrays at or below these paths, or all its arrays, are not trained.

    Their gradient is zero, optimisers keep no state for them, and `apply_updates` leaves them as they are.
    """
    return _with_frozen(model, patterns, True)


def unfreeze(model: T, *patterns: str) -> T:
    """The reverse of `freeze`. Buffers stay untrained."""
    return _with_frozen(model, patterns, False)


def tie(model: T, path: str, *, to: str) -> T:
    """A copy of the Module `model` in which the weight or layer at `path` is the one at `to`, and is stored once."""
    if not isinstance(model, Module):
        raise TypeError(f"nn.tie needs a Module that holds both weights, not a {type(model).__name__}.")
    return modules.tied(model, path, to)


def untie(model: T, path: str) -> T:
    """A copy of `model` in which the tied weight at `path` is a separate one, with its source's value."""
    path = paths.normalised(path)
    targets: list[str] = []

    def release(place: str, module: Module) -> Any:
        own = {paths.join(place, target): target for target, _ in layout_of(module).ties}
        targets.extend(own)
        return modules.untied(module, own[path]) if path in own else module

    model = map_modules(release, model)
    if path not in targets:
        raise ValueError(f"{path!r} is not tied. The tied paths are {targets}.{at(user_source())}")
    return model


def select(model: Any, *patterns: str) -> Any:
    """A tree like `model` of booleans, true at or below these paths: a mask for optimisers."""
    named = paths.named_leaves(model)
    chosen = paths.matching(patterns, [name for name, _ in named])
    return tree.flatten(model)[1].unflatten(name in chosen for name, _ in named)


def parameters(model: T) -> T:
    """`model` with None for each leaf that is not trained: frozen arrays, buffers, integers and static values."""
    leaves, structure = tree.flatten(model)
    return structure.unflatten(leaf if flag else None for leaf, flag in zip(leaves, modules.trainable_flags(model)))


def parameter_count(model: Any) -> int:
    """How many numbers in `model` are trained."""
    return sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree.leaves(parameters(model)))
