"""Results are computed as soon as their operands exist, beside the last step that reads the same data.

An optimiser written as one `tree.map` for each moment then visits each parameter once, and frees its gradient early:

    g0 = ...; g1 = ...; out0 = f(g0); out1 = f(g1)   ->   g0 = ...; out0 = f(g0); g1 = ...; out1 = f(g1)
"""

from collections.abc import Collection
from dataclasses import replace

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest, Step
from murni.compiler.cpu.ir.program import Control, Loop, Program


def advance_results(program: Program) -> None:
    program.steps = _ordered(program.steps, ())


def _ordered(block: list[Step], carries: Collection[Buffer]) -> list[Step]:
    """Each step gets a key that sorts after those of all the steps that it conflicts with."""
    keys: dict[Step, tuple[int, ...]] = {}
    written: dict[Buffer, tuple[int, ...]] = {}
    touched: dict[Buffer, tuple[int, ...]] = {}
    fence: tuple[int, ...] = (-1,)
    for position, step in enumerate(block):
        if isinstance(step, Control):
            own = set(step.carries) if isinstance(step, Loop) else set()
            step = replace(step, bodies=[_ordered(body, own) for body in step.bodies])
        key: tuple[int, ...] = (position,)
        # These buffers exist all along, or are scalars such as a learning rate, so writing them early costs no memory.
        if isinstance(step, Nest) and all(
            not b.temporary or b in carries or (b.size == 1 and not step.axes) for b in step.writes
        ):
            size = max(buffer.size for buffer in step.writes)
            anchors = [(touched if buffer.size >= size else written).get(buffer, fence) for buffer in step.reads]
            key = (*max([fence, *anchors, *(touched.get(buffer, fence) for buffer in step.writes)]), position)
            key = key if len(key) <= cost_model.ADVANCED_CHAIN else (position,)
        keys[step] = key
        fence = key if step.ordered else fence
        written.update(dict.fromkeys(step.writes, key))
        touched.update({buffer: max(key, touched.get(buffer, key)) for buffer in step.reads | step.writes})
    return sorted(keys, key=keys.__getitem__)
