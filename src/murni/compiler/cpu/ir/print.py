"""A program of steps, and the loop IR of one nest, as text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.loop import Assign, For, Prefetch, Statement
from murni.compiler.cpu.ir.nest import Branch, Copy, Kernel, Loop, Mode, Nest, Routine, Step
from murni.core.printing import Line, indented

_WIDEST = 72  # A longer expression gets a name, and a line of its own.


def format_steps(steps: Sequence[Step]) -> str:
    return "\n".join(line.text for line in step_lines(steps))


def step_lines(steps: Sequence[Step]) -> Iterator[Line]:
    for step in steps:
        yield from (Line(line, step.sources) if isinstance(line, str) else line for line in _lines(step))


class _Names:
    """Writes expressions. What is used twice is written once, as the text could otherwise grow exponentially."""

    def __init__(self, roots: Iterable[Node]) -> None:
        roots = list(roots)
        self.uses = Counter([*roots, *(arg for x in ex.walk(roots) for arg in x.args)])
        self.texts: dict[Node, str] = {}
        self.count = 0
        self.pending: list[str] = []

    def __call__(self, root: Node) -> str:
        waiting = [root]
        while waiting:
            if missing := [arg for arg in waiting[-1].args if arg not in self.texts]:
                waiting += missing[::-1]
            elif (x := waiting.pop()) not in self.texts:
                self.texts[x] = text = _spelt(x, [self.texts[arg] for arg in x.args])
                is_work = x.dtype is not None and x.op not in ("const", "register", "load")
                if (is_work and self.uses[x] > 1) or (len(text) > _WIDEST and x is not root):
                    self.texts[x], self.count = f"v{self.count}", self.count + 1
                    self.pending.append(f"{self.texts[x]} = {text}")
        return self.texts[root]

    def after_definitions(self, statement: str) -> list[str]:
        lines, self.pending = [*self.pending, statement], []
        return lines


def _spelt(x: Node, args: Sequence[str]) -> str:
    if not x.args or x.op == "register":
        return repr(x)
    if x.op == "affine":
        terms = [arg if scale == 1 else f"{scale}*{arg}" for arg, scale in zip(args, x.data[0])]
        return f"({' + '.join(terms + [str(x.data[1])] * (x.data[1] != 0))})"
    if x.op in ("load", "reload"):
        return f"{x.data}[{' if '.join(args) if x.op == 'load' else args[0]}]"
    return f"{x.op}({', '.join([*args, *([] if x.data is None else [str(x.data)])])})"


def _nest_lines(nest: Nest) -> Iterator[str]:
    axes = ", ".join(f"{axis} < {axis.extent}{' in order' * (axis in nest.serial)}" for axis in nest.axes)
    yield f"for {axes}:" if axes else "once:"
    text = _Names(x for out in nest.outputs for x in (out.offset, out.value, out.guard) if x)
    for out in nest.outputs:
        how = f"{out.combine}=" if out.combine and out.mode is not Mode.RUNNING else "="
        value = f"running {out.combine} of " * (out.mode is Mode.RUNNING) + text(out.value)
        statement = f"{out.buffer}[{text(out.offset)}] {how} {value}{f' if {text(out.guard)}' if out.guard else ''}"
        yield from (f"  {line}" for line in text.after_definitions(statement))


def _inner(steps: Sequence[Step]) -> Iterator[Line]:
    return indented(step_lines(steps))


def _lines(step: Step) -> Iterator[str | Line]:
    """A bare string belongs to the step's own lines."""
    if isinstance(step, Nest):
        yield from _nest_lines(step)
    elif isinstance(step, Kernel) and step.task.op != "axis":
        yield from step_lines(step.nests)
    elif isinstance(step, Kernel):
        yield f"in parallel, task < {step.task.extent}{f', with tiles {step.scratch}' if step.scratch else ''}:"
        yield from _inner(step.nests)
    elif isinstance(step, Loop):
        yield f"loop {step.counter} < {step.trips}:" if step.counter else "loop:"
        for block in step.bodies[:-1]:
            yield from _inner(block)
            yield f"  stop unless {step.selector}"
        yield from _inner(step.bodies[-1])
        yield from (f"  swap {carry}, {new}" for carry, new in step.swaps)
    elif isinstance(step, Branch):
        for number, block in enumerate(step.bodies):
            yield f"if {step.selector} is {number}:"
            yield from _inner(block)
    elif isinstance(step, Routine):
        yield f"{step.results} = {step.name}({step.inputs})"
    else:
        yield f"{step.target} = copy of {step.source}" if isinstance(step, Copy) else "fence"


def statement_lines(statements: Sequence[Statement]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, For):
            yield f"for {statement.counter} < {statement.counter.extent}:"
            yield from (f"  {line}" for line in statement_lines(statement.body))
        elif isinstance(statement, Assign):
            text = _Names([statement.value])
            yield from text.after_definitions(f"{statement.register} = {text(statement.value)}")
        elif isinstance(statement, Prefetch):
            yield f"prefetch {statement.buffer}[{statement.offset}]"
        else:
            text = _Names(x for write in statement.writes for x in (write.offset, write.value))
            for write in statement.writes:
                yield from text.after_definitions(f"{write.buffer}[{text(write.offset)}] = {text(write.value)}")
