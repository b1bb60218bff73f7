#!/usr/bin/env python3
"""Write docs/coverage.md: which of JAX's public functions Murni has, and which the table in tests/table tests.

It needs the real JAX, which supplies the lists of names.
"""

import importlib
import inspect
import sys
import textwrap
import typing
from pathlib import Path

import jax

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "coverage.md"
MAIN = ("numpy", "lax", "nn", "random")
OTHERS = (
    "numpy.linalg", "numpy.fft", "lax.linalg", "nn.initializers", "ops", "image", "scipy.special", "scipy.linalg",
    "scipy.signal", "scipy.sparse.linalg",
)  # fmt: skip
INTRODUCTION = """\
# Coverage of JAX's functions

`conformance/coverage.py` writes this page from the table in `tests/table/` and the names in JAX {version}.
A function is tested if the table has a case for it. Each case is compared with JAX in value, dtype, gradient, `vmap`
and `jit`, except in the ways that it names as not applying, such as `jit` where the result's shape depends on data.
JAX cannot run `lax.pbroadcast` and `nn.scaled_matmul` on one CPU, so these are compared with their formulas in JAX.

| Module | Public functions | In Murni | Tested | Share tested |
|---|--:|--:|--:|--:|"""


class Coverage(typing.NamedTuple):
    tested: list[str]
    untested: list[str]
    missing: list[str]

    @property
    def total(self):
        return sum(map(len, self))


def public_functions(module):
    values = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    callables = {name: value for name, value in values.items() if callable(value) and not inspect.isclass(value)}
    return sorted(name for name, value in callables.items() if typing.get_origin(value) is None)  # No type aliases.


def coverage(path, cases):
    """How the functions of `jax.<path>` stand, given the names that have a case."""
    ours, result = importlib.import_module(f"murni.{path}"), Coverage([], [], [])
    for name in public_functions(importlib.import_module(f"jax.{path}")):
        found = result.tested if f"{path}.{name}" in cases else result.untested
        (found if hasattr(ours, name) else result.missing).append(name)
    return result


def survey(families):
    cases = {case.name for family in families.values() for case in family}
    return {path: coverage(path, cases) for path in MAIN + OTHERS}


def page(modules):
    lines = [INTRODUCTION.format(version=jax.__version__)]
    for path, one in modules.items():
        tested, present = len(one.tested), one.total - len(one.missing)
        lines.append(f"| `jax.{path}` | {one.total} | {present} | {tested} | {tested / one.total:.1%} |")
    for path, one in modules.items():
        lines += ["", f"## `jax.{path}`"]
        for title, names in (("Missing", one.missing), ("Without a case", one.untested), ("Tested", one.tested)):
            if names:
                lines += ["", textwrap.fill(f"**{title}:** " + ", ".join(f"`{name}`" for name in names), 120)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "tests"))
    PAGE.write_text(page(survey(importlib.import_module("table").families())))
