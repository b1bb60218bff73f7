"""The last stages as listings, in which each line knows the user's lines that it works for."""

import re
from collections.abc import Iterator, Mapping, Sequence

from murni.compiler.cpu.ir.nodes import interning
from murni.compiler.cpu.ir.print import statement_lines
from murni.compiler.cpu.ir.program import Program
from murni.compiler.cpu.llvm.module import Module
from murni.compiler.cpu.schedule.to_loops import to_loops
from murni.core.printing import Line
from murni.core.source import Source
from murni.runtime.native import loader

Sources = Mapping[str, set[Source]]  # By the name of a function, without its @.

_LLVM = re.compile(r"define .*?@(\w+)\("), re.compile(r"}$"), re.compile(r"@(f[0-9a-f]{24}|task\d+)\b")
_ASSEMBLY = (
    re.compile(r"_?(f[0-9a-f]{24}|task\d+|murni_main):"),
    re.compile(r"\.Lfunc_end|\s*\.globl"),
    re.compile(r"\b_?(f[0-9a-f]{24}|task\d+)\b"),
)
_FOR_THE_LINKER = re.compile(r"\s*\.(file|globl|hidden|weak|p2align|section|size|text|type|Lfunc_end\d+)\b")


def loop_lines(program: Program, module: Module) -> Iterator[Line]:
    """The loop IR of each distinct nest."""
    for name, (nest, plan) in module.schedules.items():
        notes = [f"{plan.lanes} lanes along {plan.vector}" if plan.vector else "scalar"]
        notes += [f"{axis} unrolled {times} times" for axis, times in plan.unroll.items() if times > 1]
        notes += [f"sums in blocks of {plan.block}"] * bool(plan.block)
        with interning(program.expressions):
            body = [f"  {text}" for text in statement_lines(to_loops(nest, plan))]
        yield from (Line(text, frozenset(module.sources[name])) for text in (f"{name}: {', '.join(notes)}", *body))


def llvm_lines(modules: Sequence[str], sources: Sources) -> Iterator[Line]:
    for line in _attributed(modules, _with_callers(modules, sources), *_LLVM):
        is_inner = not line.text.endswith((":", "{", "}")) and not line.text.startswith(("declare", "attrib", "!", "@"))
        yield line._replace(text="  " * is_inner + line.text)


def assembly_lines(modules: Sequence[str], sources: Sources, processor: loader.Processor) -> Iterator[Line]:
    texts = [loader.assembly(text, processor).expandtabs() for text in modules]
    lines = _attributed(texts, _with_callers(modules, sources), *_ASSEMBLY)
    return (line for line in lines if not _FOR_THE_LINKER.match(line.text))


def _with_callers(modules: Sequence[str], sources: Sources) -> Sources:
    """A kernel's task works for the lines of all the nests that it calls."""
    tasks = (re.findall(r"define internal void @(task\d+)\(ptr %frame(.*?)\n}", text, re.DOTALL) for text in modules)
    return dict(sources) | {
        name: set().union(*(sources.get(callee, ()) for callee in re.findall(r"@(f\w+)", body)))
        for found in tasks
        for name, body in found
    }


def _attributed(
    texts: Sequence[str], sources: Sources, start: re.Pattern[str], end: re.Pattern[str], mention: re.Pattern[str]
) -> Iterator[Line]:
    """A line belongs to the function that it names, or else to the one that it is in."""
    known, nothing = {name: frozenset(lines) for name, lines in sources.items()}, frozenset[Source]()
    current = nothing
    for text in "\n".join(texts).splitlines():
        if begun := start.match(text):
            current = known.get(begun[1], nothing)
        named = mention.search(text)
        yield Line(text, known.get(named[1], current) if named else current)
        current = nothing if end.match(text) else current
