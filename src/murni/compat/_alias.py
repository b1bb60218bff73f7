"""The import hook behind `import jax`."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

from murni.compat._attributes import add_attributes
from murni.compat._children import pass_on, watch_starts
from murni.compat._config import read_environment
from murni.compat._modules import LOADED_WITH_JAX, MIRRORED, MODULES, Source
from murni.compat._release import RELEASE
from murni.core import settings


def _mirror_of(name: str) -> str | None:
    """The public Murni module that stands where the JAX module `name` does, if there is one."""
    _, *path = name.split(".")
    if not path or path[0] not in MIRRORED or any(part.startswith("_") for part in path):
        return None
    ours = ".".join(["murni", *path])
    try:
        return ours if ours in sys.modules or importlib.util.find_spec(ours) else None
    except ModuleNotFoundError:
        return None


def _sources(name: str) -> list[Source] | None:
    """Where the names of the JAX module `name` come from; later sources win. None if there is no such module."""
    mirror = _mirror_of(name)
    if name not in MODULES:
        return [mirror] if mirror else None
    return [mirror, *MODULES[name]] if mirror else list(MODULES[name])


def _names(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, types.ModuleType):
        public = getattr(source, "__all__", None) or [name for name in vars(source) if not name.startswith("_")]
        return {name: vars(source)[name] for name in public if name in vars(source)}  # The rest are lazy submodules.
    path, _, name = source.partition(":")
    module = importlib.import_module(path)
    return {name: getattr(module, name)} if name else _names(module)


def _submodule_or_error(module: str, name: str) -> types.ModuleType:
    if _sources(f"{module}.{name}") is None:
        raise AttributeError(
            f"{module}.{name} is missing: `jax` is an alias for Murni in this process, and Murni has no such name. "
            "The page docs/jax-programs.md lists what is left out."
        )
    return importlib.import_module(f"{module}.{name}")


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata.version("jax")` reads."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: jax\nVersion: {RELEASE}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return pathlib.Path(__file__).parent / path


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "jax":
            return None
        # With an empty search path, a submodule that is missing here is never taken from the real JAX.
        return None if _sources(name) is None else importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        name, names = module.__name__, dict[str, Any]()
        for source in _sources(name) or ():
            names |= _names(source)
        for key, value in list(names.items()):
            if isinstance(value, types.ModuleType) and _sources(f"{name}.{key}") is not None:
                del names[key]  # Left to `__getattr__`, so that it too is an alias.
        public = [key for key in names if not key.startswith("_")]
        missing = functools.partial(_submodule_or_error, name)
        vars(module).update(names, __all__=public, __getattr__=missing, __file__=__file__)
        for submodule in LOADED_WITH_JAX if name == "jax" else ():
            importlib.import_module(f"jax.{submodule}")

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        return [_Distribution()] if getattr(context, "name", None) == "jax" else []


FINDER = _Finder()


def install(strict: bool = False) -> None:
    """Make `import jax` give Murni in this process and every Python that it starts, whether or not JAX is installed.

    Indices out of range then follow JAX's rules, unless `strict` makes them raise. 64-bit types need `jax_enable_x64`.
    """
    if FINDER not in sys.meta_path:
        if "jax" in sys.modules:
            raise RuntimeError(
                "The real JAX has been imported already, so `jax` cannot become an alias for Murni. Call "
                "murni.compat.install() before anything imports jax, or start the program with `murni run --jax`."
            )
        settings.update(explicit_64=False)
        read_environment()
        add_attributes()
        watch_starts(install)
        sys.meta_path.insert(0, FINDER)
    settings.update(strict=strict)
    pass_on(strict)
