"""Running the source of a converted model as a Python module."""

import hashlib
import linecache
import sys
import types
from typing import Any

from murni import nn
from murni.transforms.guards.ownership import CONVERTED


class _Source(str):
    """Unpickling it runs it, so that the classes of the model behind it in the pickle can be found."""

    def __reduce__(self) -> tuple[Any, ...]:
        return run_source, (str(self),)


def _after(_: Any, function: Any, args: tuple[Any, ...]) -> Any:
    return function(*args)


def run_source(source: str) -> types.ModuleType:
    """Equal source gives the same module, so two conversions of one architecture have the same tree structure."""
    name = f"{CONVERTED}.model_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    sys.modules.setdefault(CONVERTED, types.ModuleType(CONVERTED))  # pickle imports it.
    if name not in sys.modules:
        module, file, marked = types.ModuleType(name), f"<{name}>", _Source(source)
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # For tracebacks.
        sys.modules[name] = module
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == name:
                value.__reduce__ = lambda self: (_after, (marked, *nn.Module.__reduce__(self)))  # type: ignore[method-assign]
    return sys.modules[name]
