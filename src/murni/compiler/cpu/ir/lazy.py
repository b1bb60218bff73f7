"""An attribute that is computed when it is first read."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as lazy
else:

    class lazy:
        """Python 3.11's `cached_property` has one lock for all instances, on which compiling threads deadlock."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self.compute = compute

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.compute.__name__] = self.compute(instance)
            return value


__all__ = ["lazy"]
