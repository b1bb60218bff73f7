"""The paths of a model's weights, and which of them are tied, frozen or in inference mode."""

from collections.abc import Iterator
from typing import Any

import torch

from murni.nn._paths import join, within
from murni.torch._errors import ConversionError
from murni.torch._members import Members, path_of


def _walk(members: Members, module: Any, path: str, skipped: Any = ()) -> Iterator[tuple[str, Any]]:
    for member in members.of[module]:
        below = join(path, path_of(member.route))
        if member.value is not None and below not in skipped:
            yield below, member.value
            if isinstance(member.value, torch.nn.Module) and below not in skipped:  # The caller may just have added it.
                yield from _walk(members, member.value, below, skipped)


def _has_tensors(members: Members, module: Any) -> bool:
    return any(isinstance(x, torch.Tensor) for _, x in _walk(members, module, ""))


def ties_and_tensors(members: Members) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """The source of each tied path, and the tensor at each other. A shared layer is tied whole where Murni allows."""
    apart: set[int] = set()
    while True:
        ties: dict[str, str] = {}
        first: dict[int, str] = {}
        for path, part in _walk(members, members.root, "", ties):
            is_layer = isinstance(part, torch.nn.Module) and id(part) not in apart and _has_tensors(members, part)
            if is_layer and first.setdefault(id(part), path) != path:
                ties[path] = first[id(part)]
        found = {path: x for path, x in _walk(members, members.root, "", ties) if isinstance(x, torch.Tensor)}
        layers = list(ties.values())
        for path in sorted(found, key=lambda path: not any(within(path, source) for source in layers)):
            if first.setdefault(id(found[path]), path) != path:
                ties[path] = first[id(found[path])]
        clashes = {
            key for key, path in first.items() if path in layers and any(within(target, path) for target in ties)
        }
        if not clashes:
            break
        apart |= clashes
    for path in ties:
        if path in found and id(found[path]) in members.changed:
            raise ConversionError(f"The buffer {path} changes in a call, and is also {ties[path]}. Give each its own.")
    return ties, {path: x for path, x in found.items() if path not in ties}


def frozen_paths(tensors: dict[str, torch.Tensor]) -> list[str]:
    """The fewest paths below which lie all the frozen parameters and no others; "" is the whole model."""
    parameters = {path: x for path, x in tensors.items() if isinstance(x, torch.nn.Parameter) and x.is_floating_point()}

    def ancestors(path: str) -> list[str]:
        names = path.split(".")
        return [".".join(names[:count]) for count in range(len(names) + 1)]

    trained = {above for path, x in parameters.items() if x.requires_grad for above in ancestors(path)}
    frozen = (path for path, x in parameters.items() if not x.requires_grad)
    return list(dict.fromkeys(next(above for above in ancestors(path) if above not in trained) for path in frozen))


def mode_changes(members: Members, has_mode: Any, ties: dict[str, str]) -> dict[str, bool]:
    """From the top down, each path whose mode differs from the one above it, and whether that is inference."""
    changes = {"": not members.root.training}
    for path, part in _walk(members, members.root, "", ties):
        if isinstance(part, torch.nn.Module) and has_mode(part):
            above = max((p for p in changes if not p or within(path, p)), key=len)
            changes |= {path: not part.training} if changes[above] == part.training else {}
    return changes
