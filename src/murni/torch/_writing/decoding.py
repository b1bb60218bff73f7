"""Writing how a language model reads tokens into a key/value cache, beside how it is called."""

import ast
import textwrap
from typing import Any, NamedTuple

from murni.torch import _syntax as syntax
from murni.torch._tracing.tracing import Trace
from murni.torch._writing.classes import Classes


class Decoding(NamedTuple):
    wrappers: dict[str, Trace]
    settings: dict[str, Any]
    obstacle: str | None = None  # Why the model cannot generate, if it cannot.


def add_decoding(decoding: Decoding, classes: Classes) -> None:
    """Each wrapper becomes a class that holds the model, whose own class has been written last."""
    top, calls = classes.definitions[-1], {}
    for name, trace in decoding.wrappers.items():
        wrapper = trace.roots[0].module
        classes.members.wrapped(wrapper)
        classes.taken.add(title := syntax.unique(type(wrapper).__name__, classes.taken, syntax.RESERVED))
        definition = syntax.statement(f"class {title}(nn.Module): model: {classes.top}")
        definition.body += classes.methods.write(wrapper)
        classes.definitions.append(definition)
        calls[name] = syntax.code(f"{title}(self)")
    body = syntax.statement("return _0, _1", calls, decoding.settings)
    if decoding.obstacle:
        lines = textwrap.wrap(decoding.obstacle, break_long_words=False, break_on_hyphens=False)
        body = ast.Expr(syntax.call(syntax.code("self.refuse"), *lines))
    top.bases = [base for base in top.bases if not syntax.same(base, syntax.code("nn.Module"))]
    top.bases.append(syntax.name("Generating"))
    top.body.append(syntax.function("decoder_parts", "self", [body]))
