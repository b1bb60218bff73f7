"""Runs as a child of an aliased program starts, and makes the alias if that child ever imports `jax`.

It must be quick, and work in any Python 3 that the program starts, with or without Murni.
"""

import os
import sys
from importlib.machinery import ModuleSpec

_CHOICE = os.environ.get("MURNI_JAX", "")
_REAL = "For the real JAX, start it with MURNI_JAX=0 in its environment."


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return ModuleSpec(name, self, is_package=True) if name == "jax" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Only now is `jax` being imported, not merely looked for. The alias's own loader takes over."""
        spec.loader = self._install().find_spec("jax").loader  # type: ignore[attr-defined]

    def exec_module(self, module: object) -> None:
        raise ImportError("`jax` has not been created by its loader. Import it with an import statement.")

    def find_distributions(self, context: object = None) -> object:
        is_jax = getattr(context, "name", None) == "jax"
        return self._install().find_distributions(context) if is_jax else []  # type: ignore[attr-defined]

    def _install(self) -> object:
        if _CHOICE not in ("1", "strict"):
            raise ImportError(f"MURNI_JAX is {_CHOICE!r}. Set it to 1 or strict for Murni, or to 0 for the real JAX.")
        try:
            from murni.compat import _alias  # noqa: PLC0415
        except ImportError as error:
            # A ModuleNotFoundError would read as "there is no JAX", and many libraries then go on without it.
            raise ImportError(
                f"This Python was started by a program in which `jax` is an alias for Murni, but {sys.executable} "
                f"cannot import Murni: {error}. Install Murni there. {_REAL}"
            ) from None
        if _alias.FINDER not in sys.meta_path:
            _alias.install(_CHOICE == "strict")
        return _alias.FINDER


if _CHOICE not in ("", "0"):
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
