"""What a compiled program does: its kernels with their arithmetic and traffic, and the copies that remain."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import footprint
from murni.compiler.cpu.ir.nest import Buffer, Control, Kernel, Loop, Mode, Nest, Output, Program, Routine, Step
from murni.core import dtypes
from murni.core.source import Source

_FREE = {"across", "bitcast", "const", "convert", "load", "select", "value", "widen_float16", "narrow_float16"}
_FLOPS = {"fma": 2, "multiply_add": 2, "pair_product": 3}  # Any other operation, `exp` too, counts as one.
_ROUTINES = {"argsort": "sort", "network": "sort", "host": "call of Python"}
_ROUTINES |= {"start": "start of a collective", "wait": "wait for a collective"}
_SMALL_COPY = 256  # Bytes. Less stays in registers or a few cache lines, and is not worth a report.


class Part(NamedTuple):
    """One loop nest of a kernel, over all its tasks."""

    sources: frozenset[Source]
    flops: int
    bytes: int
    weight: float  # A guess of its cost, beside the other parts'.


class KernelReport(NamedTuple):
    """One step of the program. Its figures are for one run of it."""

    number: int
    kind: str
    sources: frozenset[Source]
    tasks: int
    runs: int  # In one call, given the loops round it; a `while_loop` counts as one step.
    exact: bool  # False inside a branch or a `while_loop`.
    double: bool  # Whether it computes in float64.
    parts: Sequence[Part]

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @property
    def bytes(self) -> int:
        """What it reads and writes outside its own tiles, each buffer counted once."""
        return sum(part.bytes for part in self.parts)


class CopyReport(NamedTuple):
    bytes: int
    runs: int
    reason: str
    sources: frozenset[Source]


def _walk(steps: Sequence[Step], runs: int = 1, exact: bool = True) -> Iterator[tuple[Step, int, bool]]:
    for step in steps:
        counted = isinstance(step, Loop) and step.counter is not None
        yield step, runs, exact
        for block in step.blocks:
            yield from _walk(block, runs * step.trips if counted else runs, exact and counted)  # type: ignore[attr-defined]


def kernels(program: Program) -> dict[Step, KernelReport]:
    found: dict[Step, KernelReport] = {}
    for step, runs, exact in _walk(program.steps):
        if isinstance(step, Kernel):
            kind = " + ".join(
                f"{n} {k.replace('copy', 'copie')}s" if n > 1 else k for k, n in Counter(map(_kind, step.nests)).items()
            )
            double = any(x.dtype is not None and x.dtype == dtypes.float64 for nest in step.nests for x in nest.nodes)
            parts, tasks = _parts(step), step.task.extent
        elif isinstance(step, Routine):
            moved = sum(buffer.nbytes for buffer in step.reads | step.writes) * (step.name != "start")
            parts = [Part(step.sources, 0, moved, 1)]
            kind, tasks, double = _ROUTINES.get(step.name, step.name), 1, False
        else:
            continue
        found[step] = KernelReport(len(found) + 1, kind, step.sources, tasks, runs, exact, double, parts)
    return found


def _kind(nest: Nest) -> str:
    modes = {out.mode for out in nest.outputs}
    if modes == {Mode.STORE}:
        return "copy" if all(map(_is_copy, nest.outputs)) else "map"
    return "product" if nest.factors else "scatter" if Mode.UPDATE in modes else "reduction"


def _is_copy(out: Output) -> bool:
    return out.mode is Mode.STORE and [x for x in ex.walk([out.value]) if x.op == "load"] == [out.value]


def _flops(nest: Nest) -> int:
    work = (x for x in nest.nodes if x.dtype is not None and dtypes.is_inexact(x.dtype) and x.op not in _FREE)
    sums = sum(out.combine is not None and dtypes.is_inexact(out.buffer.dtype) for out in nest.outputs)
    return sum(_FLOPS.get(x.op, 1) * footprint(x, nest.axes) for x in work) + sums * nest.points


def _parts(kernel: Kernel) -> list[Part]:
    parts, usual = [], kernel.task.extent - bool(kernel.last)
    counted = {(buffer, writes): buffer.nbytes for buffer in kernel.scratch for writes in (False, True)}
    for position, nest in enumerate(kernel.nests):
        tiles = [(nest, usual), *([(kernel.last[position], 1)] if kernel.last else [])]
        moved = 0
        for tile, repeats in tiles:
            for buffer, offset, writes in tile.accesses:
                own = repeats if any(axis.data[0] == "task" for axis in offset.axes if axis.op == "axis") else 1
                touched = footprint(offset, tile.axes) * buffer.dtype.itemsize * own
                touched = min(touched, buffer.nbytes - counted.get((buffer, writes), 0))
                counted[buffer, writes], moved = counted.get((buffer, writes), 0) + touched, moved + touched
        counted |= {(buffer, False): buffer.nbytes for buffer in nest.writes}  # Later parts find these in the cache.
        cost = 1 if nest.factors else sum(map(cost_model.of_node, nest.nodes)) + len(nest.accesses)
        flops, points = sum(_flops(tile) * n for tile, n in tiles), sum(tile.points * n for tile, n in tiles)
        parts.append(Part(nest.sources, flops, moved, points * cost + moved))
    return parts


def copies(program: Program, unpacked: int, donated: Sequence[bool]) -> list[CopyReport]:
    """Before kernels are formed. The first `unpacked` temporary buffers are older than the packing of operands."""
    steps = list(_walk(program.steps))
    carries = {buffer for step, _, _ in steps if isinstance(step, Loop) for buffer in step.carries}
    writers = Counter(buffer for step, _, _ in steps if not isinstance(step, Control) for buffer in step.writes)
    kept = {buffer for buffer, flag in itertools.zip_longest(program.inputs, donated) if not flag}
    found = []
    for nest, runs in ((step, runs) for step, runs, _ in steps if isinstance(step, Nest)):
        for out in filter(_is_copy, nest.outputs):
            if (size := nest.points * out.buffer.dtype.itemsize) >= _SMALL_COPY:
                packs = out.buffer.temporary and int(out.buffer.name[1:]) > unpacked
                changed = out.buffer in carries or writers[out.buffer] > 1
                reason = "puts an operand in the order of its reads" if packs else _reason(nest, out, kept, changed)
                found.append(CopyReport(size, runs, reason, nest.sources))
    return sorted(found, key=lambda copy: -copy.bytes * copy.runs)


def _reason(nest: Nest, out: Output, kept: set[Buffer], changed: bool) -> str:
    origin: Buffer = out.value.data
    if nest.points < out.buffer.size:
        return "writes one part of a stacked, joined or updated array"
    if origin.size != out.buffer.size or out.value.args != (out.offset,):
        return "stores a slice, transpose or broadcast that is needed in memory"
    if changed and origin in kept:
        return "an argument is updated: donate it, and use the old value no more"
    if changed:
        return "an update or a loop changes an array whose old value is still needed"
    return "a result needs memory of its own"
