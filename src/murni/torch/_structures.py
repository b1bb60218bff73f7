"""The nested arguments and results of PyTorch modules, as tuples, lists, dicts and records."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


@dataclasses.dataclass
class Record:
    """A named tuple, a dataclass or a Hugging Face `ModelOutput`."""

    name: str
    fields: dict[str, Any]
    is_tuple: bool = False


_CONTAINERS = tuple, list, dict, Record


def _cache_layers(value: Any) -> list[list[Any]] | None:
    """For a key/value cache of transformers, the objects that hold each layer's `keys` and `values`."""
    if not any(cls.__name__ == "Cache" and cls.__module__.startswith("transformers") for cls in type(value).__mro__):
        return None
    if hasattr(value, "self_attention_cache"):
        return [list(pair) for pair in zip(value.self_attention_cache.layers, value.cross_attention_cache.layers)]
    return [[layer] for layer in value.layers] if all(hasattr(layer, "keys") for layer in value.layers) else None


def described(value: Any, function: Callable[[Any], Any], caches: bool = True) -> Any:
    """`value` in plain containers and records, with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)

    def visit(part: Any) -> Any:  # If it called itself, its cycle would keep the tensors alive.
        return described(part, function, caches)

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        fields |= dict(value) if isinstance(value, Mapping) else {}
        return Record(type(value).__name__, visit(fields))
    if isinstance(value, tuple) and (names := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        return Record(type(value).__name__, visit(dict(zip(names, value))), is_tuple=True)
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(visit, value))
    if isinstance(value, Mapping):
        return {key: visit(item) for key, item in value.items()}
    if caches and (layers := _cache_layers(value)) is not None:
        return tuple(tuple(visit(x) for part in layer for x in (part.keys, part.values)) for layer in layers)
    return value


def replaced(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of `value`, in its own types, with `function` applied to the tensors that `described` finds, in order."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) not in (tuple, list, dict) and not tensors_in(value):
        return value
    if isinstance(value, tuple | list):
        items = [replaced(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _cache_layers(value) is not None:
        value = copy.deepcopy(value, {id(x): x for x in tensors_in(value)})
        for part in (part for layer in _cache_layers(value) or () for part in layer):
            part.keys, part.values = replaced((part.keys, part.values), function)
        return value
    value = copy.copy(value)
    for name in list(parts(described(value, lambda x: x))):
        if dataclasses.is_dataclass(value):
            vars(value)[name] = item = replaced(getattr(value, name), function)
            if isinstance(value, dict) and name in value:
                value[name] = item
        else:
            value[name] = replaced(value[name], function)
    return value


def is_container(value: Any) -> bool:
    return isinstance(value, _CONTAINERS)


def parts(structure: Any) -> dict[Any, Any]:
    if isinstance(structure, Record):
        return structure.fields
    return structure if isinstance(structure, dict) else dict(enumerate(structure))


def mapped(function: Callable[[Any], Any], structure: Any) -> Any:
    if not is_container(structure):
        return function(structure)
    items = {key: mapped(function, item) for key, item in parts(structure).items()}
    if isinstance(structure, Record):
        return dataclasses.replace(structure, fields=items)
    return items if isinstance(structure, dict) else (list if isinstance(structure, list) else tuple)(items.values())


def leaves(structure: Any) -> Iterator[Any]:
    if isinstance(structure, slice):
        structure = structure.start, structure.stop, structure.step
    if is_container(structure):
        for item in parts(structure).values():
            yield from leaves(item)
    else:
        yield structure


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    described(value, found.append)
    return found
