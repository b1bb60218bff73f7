"""Different treatment for different parameters."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from murni.core import tree
from murni.core.source import at, user_source
from murni.nn import _paths as paths
from murni.optim._base import GradientTransformation, extra_for, filled_in, require_transformation, run, transformation


class MaskedState(NamedTuple):
    inner_state: Any


class PartitionState(NamedTuple):
    inner_states: dict[Hashable, MaskedState]


def _per_leaf(description: Any, values: Any) -> list[Any]:
    """One entry for each leaf of `values`, from a prefix of its tree or a function that makes one."""
    if callable(description) and tree.kind_of(type(description)) is None:  # A mask that is a Module is callable too.
        description = description(values)
    return tree.broadcast_prefix(description, values, lambda node: node is None)


def _names(values: Any) -> list[str]:
    return [name for name, _ in paths.named_leaves(values)]


def mask_flags(mask: Any, values: Any) -> list[bool]:
    if isinstance(mask, str):
        chosen = paths.matching([mask], _names(values))
        return [name in chosen for name in _names(values)]
    flags = _per_leaf(mask, values)
    if any(isinstance(flag, str) for flag in flags):
        raise TypeError(f"A mask holds booleans. For several paths, use nn.select(model, *paths).{at(user_source())}")
    return [bool(flag) for flag in flags]


def _masked(inner: Any, flags_of: Any) -> GradientTransformation:
    require_transformation(inner)

    def kept(values: Any, flags: list[bool]) -> Any:
        leaves, structure = tree.flatten(values)
        return structure.unflatten(leaf if flag else None for leaf, flag in zip(leaves, flags))

    def update(updates: Any, state: MaskedState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        flags = flags_of(updates)
        extra = extra_for(extra, lambda values: kept(values, flags), params)
        new, inner_state = run(inner, kept(updates, flags), state.inner_state, kept(params, flags), extra)
        return filled_in(new, updates), MaskedState(inner_state)

    return transformation(lambda params: MaskedState(inner.init(kept(params, flags_of(params)))), update)


def masked(inner: Any, mask: Any) -> GradientTransformation:
    """Applies `inner` where `mask` is true. Other updates pass unchanged, so this freezes nothing; `nn.freeze` does.

    `mask` is a path pattern such as "**.weight", a prefix of the parameters' tree, or a function that makes one.
    """
    return _masked(inner, lambda values: mask_flags(mask, values))


def _labels_by_path(patterns: list[Any], values: Any) -> list[Any]:
    names = _names(values)
    found = [(pattern, paths.matching([pattern], names)) for pattern in patterns]
    return [next((pattern for pattern, hits in found if name in hits), None) for name in names]


def partition(transforms: Mapping[Hashable, Any], param_labels: Any = None) -> GradientTransformation:
    """Applies to each parameter the transformation of its label.

    `param_labels` is a prefix of the parameters' tree, or a function that makes one. Without it, the labels are path
    patterns, and the first that matches wins: `partition({"head": adam(1e-3), "**": sgd(1e-4)})`.
    """
    transforms = dict(transforms)

    def labels(values: Any) -> list[Any]:
        found = _labels_by_path(list(transforms), values) if param_labels is None else _per_leaf(param_labels, values)
        for name, label in zip(_names(values), found):
            if label not in transforms:
                problem = "matches no pattern" if param_labels is None else f"has the unknown label {label!r}"
                raise ValueError(f"partition: {name} {problem}. Add to {list(transforms)}.{at(user_source())}")
        return found

    def part(label: Hashable, found: list[Any]) -> GradientTransformation:
        return _masked(transforms[label], lambda _: [own == label for own in found])

    def init(params: Any) -> PartitionState:
        found = labels(params)
        return PartitionState({label: part(label, found).init(params) for label in transforms})

    def update(updates: Any, state: PartitionState, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        found, states = labels(updates), {}
        for label in transforms:
            updates, states[label] = part(label, found).update(updates, state.inner_states[label], params, **extra)
        return updates, PartitionState(states)

    return transformation(init, update)
