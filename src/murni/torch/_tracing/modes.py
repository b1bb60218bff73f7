"""What a module's own `train` and `eval` do, where `nn.inference_mode` just sets every flag."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from murni.core.source import at, user_source
from murni.torch._errors import ConversionError
from murni.torch._tracing.snapshots import returning_to, same, state_of


class Modes(NamedTuple):
    pinned: frozenset[torch.nn.Module] = frozenset()  # Those that keep their mode, such as a frozen batch norm.
    obstacle: str | None = None  # Why no switch of flags gives the other mode.


def modes_of(module: torch.nn.Module, parameters: Iterable[torch.Tensor]) -> Modes:
    names = {part: name for name, part in module.named_modules()}
    methods = (getattr(part, title) for part in names for title in ("train", "eval"))
    own = [method.__qualname__ for method in methods if method.__module__ != torch.nn.Module.__module__]
    if not own:
        return Modes()
    flags, obstacle, saved = [], None, state_of(module, parameters)
    for is_training in (False, True):
        with returning_to(saved):
            module.train() if is_training else module.eval()
            flags.append({part: part.training for part in names})
            changed = [c.name for c in saved.changes() if not same(c.old, c.new) or c.holder is c.new]
        others = [name for name in changed if name.rpartition(".")[2] != "training"]
        if others and is_training != module.training:
            obstacle = f"{own[0]} changes {others[0]}. Convert the module once in each mode."
    pinned = frozenset(part for part in names if flags[0][part] or not flags[1][part])
    for part in (part for part in names if part in pinned and {flag[part] for flag in flags} != {part.training}):
        raise ConversionError(
            f"{own[0]} decides the mode of {names[part] or 'the top module'}, which is not in that mode now. "
            f"Call the module's train() or eval() first.{at(user_source())}"
        )
    return Modes(pinned, obstacle)
