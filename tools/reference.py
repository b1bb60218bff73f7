#!/usr/bin/env python3
"""Write docs/reference/ from the signatures and docstrings of all that Murni exports."""

import enum
import functools
import inspect
import re
import textwrap
import typing
from pathlib import Path
from types import ModuleType

import numpy as np

import murni

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference"
INTRODUCTION = """\
# Reference

`tools/reference.py` writes these pages from the docstrings, which `help()` shows too. They list all that is public.
[Training](../training.md) and [Running JAX programs](../jax-programs.md) say how they differ from their namesakes.

| Module | Holds |
|---|---|"""
OWNERS = {"numpy": "NumPy", "ml_dtypes": "ml_dtypes"}  # Their docstrings and signatures change with their versions.


def exports(module):
    """What `__all__` lists, and at the top also the names that load at first use."""
    names = dir(murni) if module is murni else module.__all__
    return {name: getattr(module, name) for name in sorted(names, key=lambda name: (name.lower(), name))}


def modules(module=murni):
    """`module` and the public ones below it."""
    yield module
    for name, value in exports(module).items():
        if isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            yield from modules(value)


def page_of(module):
    """A package has a page, and a module of one file shares that of its package."""
    top = [*module.__name__.split("."), ""][1]
    return top if top and hasattr(getattr(murni, top), "__path__") else "murni"


def markdown(doc):
    """Stars and angle brackets in a docstring are arithmetic, except in code, where they need no escape."""
    paragraphs = inspect.cleandoc(doc or "").split("\n\n")
    escape = functools.partial(re.sub, r"(`[^`]*`)|([*<])", lambda found: found[1] or "\\" + found[2])
    return "\n\n".join(text if text.startswith("    ") else escape(text) for text in paragraphs)


class Spelled(str):
    __repr__ = str.__str__


def spelled(default):
    """A default value, without an address or anything else that differs between runs."""
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    if isinstance(default, np.dtype):
        return default.name
    text = getattr(default, "__name__", None) or repr(default)
    return "..." if "<" in text else text


def signature(function, is_method=False):
    parameters = [*inspect.signature(function).parameters.values()][is_method:]
    defaults = [one.empty if one.default is one.empty else Spelled(spelled(one.default)) for one in parameters]
    bare = [one.replace(annotation=one.empty, default=default) for one, default in zip(parameters, defaults)]
    return str(inspect.Signature(bare))


def item(title, text="", below=()):
    head = f"- `{title}`" + (f"\\\n{text}" if text else "")
    return textwrap.indent("\n".join([head, *below]), "  ").removeprefix("  ")


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "murni"


def members(cls):
    """The methods and properties of a class, with those that it inherits from Murni's. Bare properties share a line."""
    found = {name: value for base in reversed(cls.__mro__) if is_ours(base) for name, value in vars(base).items()}
    bare = []
    for name, value in sorted(found.items()):
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(value, property | functools.cached_property):
            yield from [item(name, markdown(value.__doc__))] if value.__doc__ else []
            bare += [] if value.__doc__ else [name]
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            yield item(name + signature(function, not isinstance(value, staticmethod)), markdown(function.__doc__))
    if bare:
        yield item("`, `".join(bare))


def class_entry(name, cls):
    doc = "" if (cls.__doc__ or "").startswith(f"{cls.__name__}(") else markdown(cls.__doc__)  # A dataclass's default.
    if issubclass(cls, enum.Enum):
        return item(f"class {name}", f"{doc} One of {', '.join(f'`{one}`' for one in cls.__members__)}.".strip())
    if issubclass(cls, BaseException):
        return item(f"class {name}({', '.join(base.__name__ for base in cls.__bases__)})", doc)
    is_built = inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)
    is_built = is_built and typing.Protocol not in cls.__bases__
    return item(f"class {name}{signature(cls) if is_built else ''}", doc, members(cls))


def entry(name, value):
    if value is murni.Array and name != "Array":
        return item(name, "`murni.Array`.")
    if callable(value) and (owner := OWNERS.get(getattr(value, "__module__", "").partition(".")[0])):
        return item(name, f"{owner}'s own.")
    if not callable(value) or not is_ours(value):
        return item(name, markdown(value.__doc__) if is_ours(value) else "")
    if inspect.isclass(value):
        return class_entry(name, value)
    return item(name + signature(value), markdown(value.__doc__))


def section(module):
    listed = {name: value for name, value in exports(module).items() if not isinstance(value, ModuleType)}
    entries = "\n".join(entry(name, value) for name, value in listed.items())
    return "\n\n".join(filter(None, [f"## `{module.__name__}`", markdown(module.__doc__), entries]))


def pages():
    """The text of each file."""
    index, sections = [INTRODUCTION], {}
    for module in modules():
        name, page = module.__name__, page_of(module)
        sections.setdefault(page, ["# Reference: " + ("murni" if page == "murni" else name)]).append(section(module))
        if name.count(".") < 2 or getattr(module, "__file__", None):
            summary = markdown(module.__doc__).partition("\n\n")[0].replace("\n", " ").replace("|", "\\|")
            index.append(f"| [`{name}`]({page}.md#{name.replace('.', '')}) | {summary} |")
    return {"README.md": "\n".join(index) + "\n"} | {f"{k}.md": "\n\n".join(v) + "\n" for k, v in sections.items()}


if __name__ == "__main__":
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for stale in {path.name for path in FOLDER.glob("*.md")} - written.keys():
        (FOLDER / stale).unlink()
    for name, text in written.items():
        (FOLDER / name).write_text(text, encoding="utf-8")
