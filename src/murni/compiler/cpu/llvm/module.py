"""The whole program as LLVM IR: a function for each distinct nest, one for each kernel's task, and `main`.

Every function reaches its buffers through the call's frame (`runtime/native/library.py`), so the code holds no address.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.nest import Branch, Buffer, Kernel, Loop, Nest, Program, Routine, Step
from murni.compiler.cpu.llvm.interrupts import LOOK_CYCLES, steps_between_looks
from murni.compiler.cpu.llvm.kernel import FunctionWriter
from murni.compiler.cpu.llvm.sort import sort_rows
from murni.compiler.cpu.llvm.sort_network import sort_network
from murni.compiler.cpu.llvm.timers import CLOCK, Stamp, stamp_body
from murni.compiler.cpu.passes.arena import Arena, plan_arena
from murni.compiler.cpu.schedule.choices import Schedule, schedule
from murni.compiler.cpu.schedule.to_loops import LoopBuilder
from murni.compiler.cpu.target import Target
from murni.core.dtypes import DType
from murni.core.source import Source
from murni.runtime.distributed.link import Transfer
from murni.runtime.native import library

_POLL_CYCLES = 50_000_000  # About how long a loop may run before it looks for Ctrl-C.
_CALLS_PER_FUNCTION = 256  # LLVM's time grows faster than the length of a function.
_MODULE_CHARACTERS = 20_000
_EXCHANGE_CYCLES = 50_000
_SORT_TASK = 8192  # Keys


class Module(NamedTuple):
    frame_slots: int
    arena: Arena
    cycles: float
    transfers: list[Transfer]
    sources: dict[str, set[Source]]  # For reports: the lines that each function works for,
    schedules: dict[str, tuple[Nest, Schedule]]  # and how those that run a nest do so.


class Parameter(NamedTuple):
    """Stands for a buffer, so that nests which differ only in their buffers are equal."""

    number: int
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"p{self.number}"


def emit(program: Program, target: Target, publish: Callable[[str], None]) -> Module:
    """Gives `publish` the text of one LLVM module after another, so that each can compile while the next is written."""
    writer = _ModuleWriter(program, target, publish)
    main = _Caller(writer)
    cycles = main.block(program.steps, runs=1)
    writer.define("i32 @murni_main(ptr %frame)", [*main.lines, "ret i32 0", "failed:", "ret i32 1"], leaf=False)
    writer.publish([*writer.callers, *writer.leaves, *writer.published, *writer.literals])
    return Module(writer.frame_slots, writer.arena, cycles, program.transfers, writer.sources, writer.schedules)


class _ModuleWriter:
    def __init__(self, program: Program, target: Target, sink: Callable[[str], None]) -> None:
        self.target, self.sink, self.arena = target, sink, plan_arena(program.steps)
        self.link_slot = library.FIRST_BUFFER + program.slots if program.transfers else None
        self.arena_slot = library.FIRST_BUFFER + program.slots + bool(program.transfers)
        self.unlooked_cycles = 0.0  # Of the steps since the last look for Ctrl-C.
        self.in_flight = 0  # How many exchanges have started and not ended.
        self.frame_slots = self.arena_slot + 1
        self.callers: list[str] = []
        self.leaves: list[str] = []  # Functions that call no other of ours, and so can go in any module.
        self.published: list[str] = []  # The declarations of those that have gone.
        self.literals: dict[str, None] = {}
        self.declarations = set(library.DECLARATIONS)
        self.functions: dict[Any, str] = {}
        self.sources: dict[str, set[Source]] = defaultdict(set)
        self.schedules: dict[str, tuple[Nest, Schedule]] = {}
        self.moving: dict[Buffer, int] = {}  # The frame slots of buffers that the enclosing loops swap.
        self.counters: dict[str, int] = {}  # The frame slots of those loops' counters.

    def new_slots(self, count: int = 1) -> int:
        self.frame_slots += count
        return self.frame_slots - count

    def publish(self, definitions: Sequence[str]) -> None:
        wide = self.target.vector_bytes * 8
        footer = [
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{wide}" "prefer-vector-width"="{wide}" }}',
            '!0 = !{!"branch_weights", i32 1, i32 1000}',
        ]
        self.sink("\n".join([*definitions, *sorted(self.declarations), *footer]))

    def define(self, signature: str, lines: Sequence[str], leaf: bool) -> None:
        if sum(map(len, self.leaves)) > _MODULE_CHARACTERS:
            self.publish(self.leaves)
            self.published += [text[: text.index(" {")].replace("define", "declare", 1) for text in self.leaves]
            self.leaves = []
        text = "\n".join([f"define {signature} #0 {{", *lines, "}"])
        (self.leaves if leaf else self.callers).append(text)

    def function(self, key: Any, parameters: str, body: Callable[[], Sequence[str]], result: str = "void") -> str:
        """The name of the function for `key`, which is defined from `body()` the first time."""
        if key not in self.functions:
            self.functions[key] = name = f"@f{len(self.functions)}"
            self.define(f"{result} {name}({parameters})", body(), leaf="%frame" not in parameters)
        return self.functions[key]

    def literal(self, buffer: Buffer) -> str:
        data = "".join(f"\\{byte:02X}" for byte in buffer.contents or b"")
        self.literals[f'@{buffer} = private constant [{buffer.nbytes} x i8] c"{data}", align 64'] = None
        return f"@{buffer}"

    def nest_function(self, nest: Nest, runs: int) -> tuple[str, list[Buffer], list[Node], bool]:
        """A function that runs `nest`, the buffers and outer counters to pass, and whether it looks for Ctrl-C."""
        buffers = list(dict.fromkeys(access.buffer for access in nest.accesses))
        counters = [x for x in nest.nodes if x.op == "axis" and x not in nest.axes]
        stand_ins = {b: Parameter(number, b.dtype, b.size) for number, b in enumerate(buffers)}
        general, look_steps = nest.renamed(stand_ins.__getitem__), steps_between_looks(nest)

        def body() -> list[str]:
            plan = schedule(general, self.target, runs)
            self.schedules[self.functions[key]] = general, plan
            writer = FunctionWriter(self.target, plan.lanes, counters, self.declarations, look_steps)
            return [*writer.body(LoopBuilder(general, plan).build()), "ret i32 0" if look_steps else "ret void"]

        parameters = [f"ptr noalias %p{n}" for n in range(len(buffers))] + [f"i64 %c{n}" for n in range(len(counters))]
        key = (general.axes, general.serial, general.outputs, tuple(counters))
        if look_steps:
            return self.function(key, ", ".join([*parameters, "ptr %call"]), body, "i32"), buffers, counters, True
        return self.function(key, ", ".join(parameters), body), buffers, counters, False


class _Caller:
    """Writes a function that calls others: `main`, a part of it, or the task of a kernel."""

    def __init__(self, module: _ModuleWriter) -> None:
        self.module, self.numbers = module, itertools.count()
        self.lines: list[str] = []
        self.arena = self.read(module.arena_slot)

    def write(self, text: str) -> str:
        self.lines.append(f"{(name := f'%v{next(self.numbers)}')} = {text}")
        return name

    def slot(self, number: int) -> str:
        return self.write(f"getelementptr i64, ptr %frame, i64 {number}")

    def read(self, slot: int, type: str = "ptr") -> str:
        return self.write(f"load {type}, ptr {self.slot(slot)}")

    def keep(self, slot: int, value: str, type: str = "ptr") -> None:
        self.lines.append(f"store {type} {value}, ptr {self.slot(slot)}")

    def address(self, buffer: Buffer) -> str:
        module = self.module
        if buffer in module.moving:
            return self.read(module.moving[buffer])
        if buffer in module.arena.tile_offsets:
            return self.write(f"getelementptr i8, ptr %scratch, i64 {module.arena.tile_offsets[buffer]}")
        if buffer.temporary:
            return self.write(f"getelementptr i8, ptr {self.arena}, i64 {module.arena.offsets[buffer]}")
        return module.literal(buffer) if buffer.slot is None else self.read(library.FIRST_BUFFER + buffer.slot)

    def leave_if_failed(self, call: str) -> None:
        failed, label = self.write(f"icmp ne i32 {self.write(call)}, 0"), f"B{next(self.numbers)}"
        self.lines += [f"br i1 {failed}, label %failed, label %{label}, !prof !0", f"{label}:"]

    def block(self, steps: Sequence[Step], runs: int) -> float:
        """Write `steps`, which run `runs` times in a call. Gives a guess of the cycles that they take once."""
        if len(steps) > _CALLS_PER_FUNCTION:
            return sum(
                self.outlined(steps[n : n + _CALLS_PER_FUNCTION], runs)
                for n in range(0, len(steps), _CALLS_PER_FUNCTION)
            )
        cycles = 0.0
        for step in steps:
            if isinstance(step, Kernel):
                self.kernel(step, runs)
                cycles += step.cycles + 10
            elif isinstance(step, Loop):
                cycles += self.loop(step, runs)
            elif isinstance(step, Branch):
                cycles += self.branch(step, runs)
            elif isinstance(step, Routine) and step.name in ("start", "wait"):
                cycles += self.exchange(step)
            elif isinstance(step, Stamp):
                self.stamp(step)
            elif isinstance(step, Routine):
                cycles += self.host(step) if step.name == "host" else self.sort(step)
        return cycles

    def outlined(self, steps: Sequence[Step], runs: int) -> float:
        part = _Caller(self.module)
        cycles = part.block(steps, runs)
        name = self.module.function(
            part, "ptr %frame", lambda: [*part.lines, "ret i32 0", "failed:", "ret i32 1"], "i32"
        )
        self.leave_if_failed(f"call i32 {name}(ptr %frame)")
        return cycles

    def call_nests(self, nests: Sequence[Nest], runs: int) -> None:
        for nest in nests:
            name, buffers, counters, looks = self.module.nest_function(nest, runs)
            self.module.sources[name] |= nest.sources
            values = [
                "%task" if x.data[0] == "task" else self.read(self.module.counters[x.data[0]], "i64") for x in counters
            ]
            arguments = [f"ptr {self.address(buffer)}" for buffer in buffers] + [f"i64 {value}" for value in values]
            if looks:
                self.leave_if_failed(f"call i32 {name}({', '.join(arguments)}, ptr %frame)")
            else:
                self.lines.append(f"call void {name}({', '.join(arguments)})")

    def look(self) -> None:
        self.leave_if_failed("call i32 @murni_interrupted(ptr %frame)")

    def new_task(self, cycles: float) -> "_Caller":
        """The task of a kernel that takes this long in all."""
        task = _Caller(self.module)
        if cycles > LOOK_CYCLES:
            task.look()
        return task

    def count_work(self, cycles: float) -> None:
        """Look for Ctrl-C now and then in a long run of short kernels."""
        self.module.unlooked_cycles += cycles
        if self.module.unlooked_cycles > LOOK_CYCLES:
            self.module.unlooked_cycles = 0
            self.look()

    def in_parallel(self, task: "_Caller", count: int) -> None:
        task.advance_transfers()
        lines = [*task.lines, "ret void", "failed:", "ret void"]
        name = self.module.function(tuple(lines), "ptr %frame, i64 %task, ptr %scratch", lambda: lines)
        self.leave_if_failed(f"call i32 @murni_parallel(ptr {name}, ptr %frame, i64 {count})")

    def kernel(self, kernel: Kernel, runs: int) -> None:
        self.count_work(kernel.cycles)
        if kernel.task.op != "axis":
            self.call_nests(kernel.nests, runs)
            return self.advance_transfers()
        task = self.new_task(kernel.cycles)
        if kernel.last:
            is_last = task.write(f"icmp eq i64 %task, {kernel.task.high}")
            task.lines += [f"br i1 {is_last}, label %last, label %usual", "last:"]
            task.call_nests(kernel.last, runs)
            task.lines += ["ret void", "usual:"]
        task.call_nests(kernel.nests, runs * kernel.task.extent)
        return self.in_parallel(task, kernel.task.extent)

    def branch(self, branch: Branch, runs: int) -> float:
        assert branch.selector
        name, chosen = f"B{next(self.numbers)}", self.write(f"load i32, ptr {self.address(branch.selector)}")
        cases = " ".join(f"i32 {number}, label %{name}.{number}" for number in range(1, len(branch.bodies)))
        self.lines.append(f"switch i32 {chosen}, label %{name}.0 [{cases}]")
        cycles = 0.0
        for number, block in enumerate(branch.bodies):
            self.lines.append(f"{name}.{number}:")
            cycles = max(cycles, self.block(block, runs))
            self.lines.append(f"br label %{name}.end")
        self.lines.append(f"{name}.end:")
        return cycles

    def loop(self, loop: Loop, runs: int) -> float:
        module, name, outer = self.module, f"B{next(self.numbers)}", self.module.moving
        homes = {buffer: self.address(buffer) for pair in loop.swaps for buffer in pair}
        module.moving = outer | {buffer: module.new_slots() for buffer in homes}
        for buffer, home in homes.items():
            self.keep(module.moving[buffer], home)
        if loop.counter:
            module.counters[loop.counter.data[0]] = counter = module.new_slots()
            self.keep(counter, "0", "i64")
        self.lines += [f"br label %{name}", f"{name}:"]
        cycles = 0.0
        if loop.selector:
            cycles = self.block(loop.bodies[0], runs * loop.trips)
            going = self.write(f"icmp ne i8 {self.write(f'load i8, ptr {self.address(loop.selector)}')}, 0")
        else:
            going = self.write(f"icmp slt i64 {self.read(counter, 'i64')}, {loop.trips}")
        self.lines += [f"br i1 {going}, label %{name}.body, label %{name}.end", f"{name}.body:"]
        cycles += self.block(loop.bodies[-1], runs * loop.trips) + 10
        for carry, new in loop.swaps:
            addresses = self.address(carry), self.address(new)
            self.keep(module.moving[new], addresses[0])
            self.keep(module.moving[carry], addresses[1])
        if loop.counter:
            self.keep(counter, self.write(f"add i64 {self.read(counter, 'i64')}, 1"), "i64")
        self.poll(name, cycles)
        self.lines += [f"br label %{name}", f"{name}.end:"]
        for carry, _ in loop.swaps:  # After an odd number of steps the carry is away from home.
            at_home = self.write(f"icmp eq ptr {self.address(carry)}, {homes[carry]}")
            size = self.write(f"select i1 {at_home}, i64 0, i64 {carry.nbytes}")
            self.lines.append(
                f"call void @llvm.memmove.p0.p0.i64(ptr {homes[carry]}, ptr {self.address(carry)}, i64 {size}, i1 0)"
            )
        module.moving = outer
        return cycles * loop.trips if loop.counter else _POLL_CYCLES

    def poll(self, name: str, cycles: float) -> None:
        spent = self.write(f"add i64 {self.read(library.SPENT, 'i64')}, {int(min(cycles, _POLL_CYCLES / 4))}")
        self.keep(library.SPENT, spent, "i64")
        self.lines += [
            f"br i1 {self.write(f'icmp sgt i64 {spent}, {_POLL_CYCLES}')}, label %{name}.poll, label %{name}, !prof !0",
            f"{name}.poll:",
        ]
        self.leave_if_failed("call i32 @murni_poll(ptr %frame)")

    def exchange(self, step: Routine) -> float:
        assert self.module.link_slot
        arguments = f"ptr %frame, ptr {self.read(self.module.link_slot)}, i64 {step.number}"
        if step.name == "start":
            arguments += f", ptr {self.address(step.inputs[0])}, ptr {self.address(step.results[0])}"
        self.leave_if_failed(f"call i32 @murni_{step.name}({arguments})")
        self.module.in_flight += 1 if step.name == "start" else -1
        return _EXCHANGE_CYCLES

    def advance_transfers(self) -> None:
        if self.module.in_flight and self.module.link_slot:
            self.lines.append(f"call void @murni_advance(ptr {self.read(self.module.link_slot)})")

    def stamp(self, step: Stamp) -> None:
        self.module.declarations.add(CLOCK)
        name = self.module.function(Stamp, "ptr %log, i64 %number", lambda: stamp_body(step))
        self.lines.append(f"call void {name}(ptr {self.address(step.log)}, i64 {step.number})")

    def host(self, step: Routine) -> float:
        buffers = [*step.inputs, *step.results]
        first = self.module.new_slots(len(buffers))
        for slot, buffer in enumerate(buffers, first):
            self.keep(slot, self.address(buffer))
        self.leave_if_failed(f"call i32 @murni_host(ptr %frame, i64 {step.number}, ptr {self.slot(first)})")
        return 1000

    def sort(self, step: Routine) -> float:
        keys, result = step.types
        self.count_work(cycles := 20.0 * keys.size)
        task = self.new_task(cycles)
        length, count, rows = keys.shape[-1], result.shape[-1], math.prod(keys.shape[:-1])
        width, height = keys.dtype.itemsize, -(-_SORT_TASK // length)

        def body() -> list[str]:
            if step.name == "argsort":
                return [*sort_rows(width, length, count), "ret i32 0"]
            return [*sort_network(width, length, step.number, self.module.target), "ret i32 0"]

        parameters = "ptr %keys, ptr %result, ptr %scratch, i64 %rows, ptr %call"
        name = self.module.function((step.name, width, length, count, step.number), parameters, body, "i32")
        self.module.sources[name] |= step.sources
        first = task.write(f"mul i64 %task, {height}")
        own = task.write(f"call i64 @llvm.umin.i64(i64 {task.write(f'sub i64 {rows}, {first}')}, i64 {height})")
        source = task.write(
            f"getelementptr [{length * keys.dtype.itemsize} x i8], ptr {task.address(step.inputs[0])}, i64 {first}"
        )
        target = task.write(
            f"getelementptr [{count * result.dtype.itemsize} x i8], ptr {task.address(step.results[0])}, i64 {first}"
        )
        task.leave_if_failed(f"call i32 {name}(ptr {source}, ptr {target}, ptr %scratch, i64 {own}, ptr %frame)")
        self.in_parallel(task, -(-rows // height))
        return cycles
