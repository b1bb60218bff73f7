"""The two switches that change what a program means.

`x64` (off) makes Python numbers and NumPy arrays default to 64 bits. `strict` (on) makes an index out of range raise,
where JAX would clamp, drop or fill.
"""

import contextlib
from typing import Any

from murni.core import settings

__all__ = ["enable_x64", "read", "strict", "update"]

_SWITCHES = ("x64", "strict")


def _known(name: str) -> str:
    if name not in _SWITCHES:
        raise ValueError(f"There is no switch {name!r}. Choose from {_SWITCHES}.")
    return name


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"A switch is True or False, not {value!r}.")
    return bool(value)


def read(name: str) -> bool:
    """Whether a switch is on in this thread."""
    return getattr(settings.current(), _known(name))


def update(name: str, value: bool) -> None:
    """Set a switch for the whole process."""
    settings.update(**{_known(name): _flag(value)})


def enable_x64(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A block in which this thread's `x64` switch is set."""
    return settings.using(x64=_flag(enabled))


def strict(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """A block in which this thread's `strict` switch is set."""
    return settings.using(strict=_flag(enabled))
