"""Where each temporary buffer lives: one arena for a call, in which buffers that are never live together overlap.

t1 = f(in0); t2 = g(t1); t3 = h(t2); out0 = k(t3)   ->   t1 and t3 at offset 0, and t2 behind them
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Step
from murni.compiler.cpu.ir.program import Control, Kernel, Loop, Program, Sort, all_steps
from murni.core.array import LINE_BYTES


class Arena(NamedTuple):
    offsets: dict[Buffer, int]
    size: int
    tile_offsets: dict[Buffer, int]  # Within the scratch space that each thread has.
    scratch: int


def plan_arena(program: Program) -> Arena:
    """The functions that `program` calls share one region behind its own buffers."""
    offsets, own = _place(_lifetimes(program.steps))
    size, scratch, tile_offsets = own, 0, dict[Buffer, int]()
    for callee in program.callees:
        placed, needed = _place(_lifetimes(callee.steps))
        offsets |= {buffer: own + offset for buffer, offset in placed.items()}
        size = max(size, own + needed)
    for step in (step for part in program.parts for step in all_steps(part.steps)):
        if isinstance(step, Kernel) and step.scratch:
            lifetimes = _lifetimes(step.body)
            placed, needed = _place({buffer: lifetimes[buffer] for buffer in step.scratch})
            tile_offsets |= placed
            scratch = max(scratch, needed)
        elif isinstance(step, Sort):
            scratch = max(scratch, _rounded(step.scratch_bytes))
    return Arena(offsets, size, tile_offsets, scratch)


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    lifetimes: dict[Buffer, list[int]] = {}
    loops: list[tuple[int, int, set[Buffer]]] = []
    _walk(steps, itertools.count(), lifetimes, loops)
    for start, end, buffers in loops:  # What is used both inside a loop and outside it lasts through all its steps.
        for life in (lifetimes[buffer] for buffer in buffers if buffer.temporary):
            if life[0] <= start or life[1] > end:
                life[:] = min(life[0], start), max(life[1], end)
    return lifetimes


def _touch(lifetimes: dict[Buffer, list[int]], buffers: Iterable[Buffer], time: int) -> None:
    for buffer in buffers:
        if buffer.temporary:
            life = lifetimes.setdefault(buffer, [time, time])
            life[:] = min(life[0], time), max(life[1], time)


def _walk(
    steps: Sequence[Step], clock: "itertools.count[int]", lifetimes: dict[Buffer, list[int]], loops: list[Any]
) -> None:
    for step in steps:
        start = next(clock)
        if not isinstance(step, Control):
            _touch(lifetimes, step.reads | step.writes, start)
            continue
        _touch(lifetimes, step.held, start)
        for block in step.bodies:
            _walk(block, clock, lifetimes, loops)
        if isinstance(step, Loop):
            loops.append((start, next(clock), step.reads | step.writes))


def _rounded(size: int) -> int:
    # An odd line keeps large buffers from starting in the same cache set.
    return -(-size // LINE_BYTES) * LINE_BYTES + LINE_BYTES * 3 * (size >= 4 * cost_model.PAGE_BYTES)


def _place(lifetimes: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    """In order of birth, each buffer takes the smallest gap among the live ones that holds it."""
    offsets, peak = {}, 0
    live: list[tuple[int, int, int]] = []  # Start, end and time of death, by start.
    for buffer, (birth, death) in sorted(
        lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes, item[0].name)
    ):
        live, size = [entry for entry in live if entry[2] >= birth], _rounded(buffer.nbytes)
        ends = [0, *(end for _, end, _ in live)]
        gaps = [(start - end, end) for end, (start, _, _) in zip(ends, live) if start - end >= size]
        offsets[buffer] = offset = min(gaps)[1] if gaps else ends[-1]
        bisect.insort(live, (offset, offset + size, death))
        peak = max(peak, offset + size)
    return offsets, peak
