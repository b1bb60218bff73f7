"""Checking an argument that is one of a few names."""

from typing import Any


def choice(name: str, value: Any, *options: Any) -> Any:
    if value not in options:
        raise ValueError(f"{name} cannot be {value!r}. Use one of {', '.join(map(repr, options))}.")
    return value
