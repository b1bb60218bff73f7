"""A program of steps as text."""

from collections.abc import Iterator, Sequence

from murni.compiler.cpu.nests import Branch, Copy, Kernel, Loop, Mode, Nest, Routine, Step


def format_steps(steps: Sequence[Step]) -> str:
    return "\n".join(line for step in steps for line in _lines(step))


def _indented(steps: Sequence[Step]) -> Iterator[str]:
    return (f"  {line}" for step in steps for line in _lines(step))


def _lines(step: Step) -> Iterator[str]:
    if isinstance(step, Nest):
        axes = ", ".join(f"{axis} < {axis.extent}{' in order' * (axis in step.serial)}" for axis in step.axes)
        yield f"for {axes}:" if axes else "once:"
        for out in step.outputs:
            how = f"{out.combine}=" if out.combine and out.mode is not Mode.RUNNING else "="
            value = f"running {out.combine} of {out.value}" if out.mode is Mode.RUNNING else out.value
            yield f"  {out.buffer}[{out.offset}] {how} {value}{f' if {out.guard}' if out.guard else ''}"
    elif isinstance(step, Kernel) and step.task.op != "axis":
        yield from (line for nest in step.nests for line in _lines(nest))
    elif isinstance(step, Kernel):
        yield f"in parallel, task < {step.task.extent}{f', with tiles {step.scratch}' if step.scratch else ''}:"
        yield from _indented(step.nests)
    elif isinstance(step, Loop):
        yield f"loop {step.counter} < {step.trips}:" if step.counter else "loop:"
        for block in step.bodies[:-1]:
            yield from (*_indented(block), f"  stop unless {step.selector}")
        yield from (*_indented(step.bodies[-1]), *(f"  swap {carry}, {new}" for carry, new in step.swaps))
    elif isinstance(step, Branch):
        for number, block in enumerate(step.bodies):
            yield from (f"if {step.selector} is {number}:", *_indented(block))
    elif isinstance(step, Routine):
        yield f"{step.results} = {step.name}({step.inputs})"
    else:
        yield f"{step.target} = copy of {step.source}" if isinstance(step, Copy) else "fence"
