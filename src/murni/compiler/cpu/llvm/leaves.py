"""The functions that do the work: one for each distinct nest or sort.

Each is named by a digest of all that decides its code, so that another program can use the same machine code.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, Protocol

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Axis, Constant, Load, Node, Value
from murni.compiler.cpu.ir.program import MergeRuns, Sort
from murni.compiler.cpu.ir.verify import Verifier
from murni.compiler.cpu.llvm.builder import UNLIKELY, Builder
from murni.compiler.cpu.llvm.kernel import NestWriter
from murni.compiler.cpu.llvm.matrix_unit import matrix_product, write_matrix_product
from murni.compiler.cpu.llvm.runs import RUNS_PARAMETERS, write_runs
from murni.compiler.cpu.llvm.sort_rows import sort_parameters, write_sort
from murni.compiler.cpu.schedule.plan import Schedule, schedule
from murni.compiler.cpu.schedule.to_loops import to_loops
from murni.compiler.cpu.schedule.wide_loads import with_wide_loads
from murni.compiler.cpu.target import Target
from murni.core.source import Source


class Sink(Protocol):
    """Where LLVM modules go."""

    def has(self, name: str) -> bool:
        """Whether it has found machine code for this function, which then need not be written."""

    def add(self, text: str, names: list[str]) -> None:
        """Take a module, and the names of its functions that other programs may use."""


class Leaf(NamedTuple):
    name: str
    looks: bool  # For Ctrl-C. It then takes the frame last, and gives a status.


def module_text(definitions: list[str], declarations: set[str], target: Target) -> str:
    bits = target.vector_bytes * 8
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}'
    return "\n".join(
        [*definitions, *sorted(declarations), attributes, "attributes #1 = { nounwind noinline optnone }", UNLIKELY]
    )


def _spelling(nest: Nest, buffers: list[Buffer]) -> str:
    """Equal for nests that differ only in which buffers they use."""
    numbers: dict[Node | Buffer | None, str] = {x: str(n) for n, x in enumerate([None, *buffers, *nest.nodes])}
    parts = [
        f"{buffer.dtype.num} {buffer.size} {buffer.bounds} {buffer.is_short} {buffer.is_cold}" for buffer in buffers
    ]
    for x in nest.nodes:
        args = [numbers[arg] for arg in x.args]
        if type(x) is Load:
            parts.append(f"{numbers[x.buffer]}{args}")
        elif isinstance(x, Value):
            parts.append(f"{x.bits.hex() if type(x) is Constant else x.spelt(args)} {x.dtype.type} {x.low} {x.high}")
        else:
            parts.append(f"{x.spelt(args)} {x.high}")
    parts += [f"{axis} {axis.high} {axis in nest.serial}" for axis in nest.axes]
    for out in nest.outputs:
        roles = (out.buffer, out.offset, out.value, out.guard, out.carried)
        parts.append(f"{[numbers[x] for x in roles]} {out.mode} {out.combine}")
        parts += [f"{[numbers[x] for x in own]}" for own in (out.limits, out.terms) if out.gaps]
    parts += [numbers[x] for x in nest.span or ()]
    return "\n".join([*(str(buffer.dtype.type) for buffer in buffers), *parts])


def _look_steps(nest: Nest) -> int | None:
    """How many statements of `nest` may run between two looks, or None if all of it is too short to need one."""
    each = cost_model.instructions(nest) + (0 if nest.factors else cost_model.LATENCY * len(nest.accesses))
    return max(1, cost_model.LOOK_CYCLES // each) if nest.points * each > 8 * cost_model.LOOK_CYCLES else None


class LeafWriter:
    """Gives `sink` one module after another, so that each can compile while the next is written."""

    def __init__(self, target: Target, sink: Sink, verifier: Verifier | None) -> None:
        self.target, self.sink, self.verifier = target, sink, verifier
        self.known: dict[Hashable, Leaf] = {}
        self.pending: dict[str, str] = {}  # Definitions, by name, that have not gone to the sink.
        self.declarations: set[str] = set()  # That they need.
        self.flushed = 0  # Characters
        self.sources: dict[str, set[Source]] = defaultdict(set)
        self.schedules: dict[str, tuple[Nest, Schedule]] = {}

    def flush(self) -> None:
        if self.pending:
            self.sink.add(module_text([*self.pending.values()], self.declarations, self.target), [*self.pending])
        self.flushed += sum(map(len, self.pending.values()))
        self.pending, self.declarations = {}, set()

    def _define(self, key: Hashable, parameters: list[str], looks: bool, write: Callable[[Builder, str], None]) -> Leaf:
        name = f"f{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
        if not self.sink.has(name):
            limit = max(cost_model.MODULE_CHARACTERS, self.flushed // cost_model.MODULE_SHARE)
            if sum(map(len, self.pending.values())) > limit:
                self.flush()
            write(builder := Builder(self.declarations), name)
            result, last = ("i32", ["ptr %frame"]) if looks else ("void", [])
            signature = f"{result} @{name}({', '.join([*parameters, *last])})"
            # Object files from the cache may hold the same function twice.
            lines = [
                f"define weak_odr hidden {signature} #0 {{",
                *builder.lines,
                "ret i32 0" if looks else "ret void",
                "}",
            ]
            self.pending[name] = "\n".join(lines)
        return Leaf(name, looks)

    def nest(self, nest: Nest, runs: int) -> tuple[Leaf, list[Buffer], list[Axis]]:
        """The function for a nest that runs this often in a call, and the buffers and counters to pass it."""
        buffers = list(dict.fromkeys([access.buffer for access in nest.accesses]))
        if (key := _spelling(nest, buffers)) not in self.known:
            look_steps = _look_steps(nest)

            def write(builder: Builder, name: str) -> None:
                own = {b: replace(b, name=f"p{n}", slot=n, contents=None) for n, b in enumerate(buffers)}
                general = with_wide_loads(nest.renamed(own.__getitem__))
                if product := matrix_product(general, self.target):
                    writer = NestWriter(builder, self.target, 1, nest.counters, look_steps)
                    return write_matrix_product(writer, general, product)
                self.schedules[name] = general, (plan := schedule(general, self.target, runs))
                statements = to_loops(general, plan)
                if self.verifier:
                    self.verifier.statements(statements, frozenset(nest.counters))
                return NestWriter(builder, self.target, plan.lanes, nest.counters, look_steps).run(statements)

            parameters = [f"ptr noalias %p{n}" for n in range(len(buffers))]
            parameters += [f"i64 %c{n}" for n in range(len(nest.counters))]
            self.known[key] = self._define((key, runs, look_steps), parameters, bool(look_steps), write)
        self.sources[self.known[key].name] |= nest.sources
        return self.known[key], buffers, nest.counters

    def runs(self, runs: MergeRuns) -> Leaf:
        if (key := ("runs", runs.inputs[1].dtype, runs.inputs[1].size, runs.combine)) not in self.known:
            self.known[key] = self._define(key, RUNS_PARAMETERS, False, lambda w, _: write_runs(w, runs, self.target))
        self.sources[self.known[key].name] |= runs.sources
        return self.known[key]

    def sort(self, sort: Sort) -> Leaf:
        """A function of the inputs, the results, scratch space, the first row and the row to stop at."""
        key = (sort.method, sort.inputs[0].dtype, sort.length, sort.count, sort.pitch, cost_model.sort_height(sort))
        if key not in self.known:
            self.known[key] = self._define(
                key, sort_parameters(sort), True, lambda w, _: write_sort(w, sort, self.target)
            )
        self.sources[self.known[key].name] |= sort.sources
        return self.known[key]
