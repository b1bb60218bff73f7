"""This machine's peak rates of arithmetic and of memory traffic, measured once a process on the compiler's threads."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from murni.compiler.cpu import target
from murni.compiler.cpu.llvm.builder import Builder, Typed
from murni.compiler.cpu.llvm.leaves import module_text
from murni.runtime.native import library, loader

_CHAINS = 12  # Independent multiply-adds: enough to hide their latency, and few enough for 16 registers.
_STEPS = 200_000
_STREAMED_BYTES = 256 << 20  # More than a cache holds.
_SECONDS = 0.08  # Each loop is tried for this long, and at least three times.
_DATA = library.FIRST_BUFFER

Step = Callable[[Builder, str, str, list[str]], list[str]]  # Of the data's address, the step's number and the state.


def _fastest(state: Sequence[Typed], step: Step, steps: int, data: np.ndarray, tasks: int) -> float:
    """The seconds for `tasks` parallel loops. `step` gives the next values of `state`."""
    task, main = Builder(declarations := set[str]()), Builder(declarations)
    kept, address = task("alloca [64 x i8], align 64"), task.load("ptr", "%frame", _DATA)
    first = task(f"mul i64 %task, {steps}")
    with task.counted(steps, *state) as loop:
        loop.values[:] = step(task, address, task(f"add i64 {first}, {loop.index}"), loop.values)
    for (type, _), value in zip(state, loop.values):
        task.do(f"store volatile {type} {value}, ptr {kept}")
    main.call("i32", "murni_parallel", [("ptr", "@task"), ("ptr", "%frame"), ("i64", str(tasks))])
    definitions = [
        *("define void @task(ptr %frame, i64 %task, ptr %scratch) #0 {", *task.lines, "ret void\n}"),
        *("define void @run(ptr %frame) {", *main.lines, "ret void\n}"),
    ]
    with loader.Assembler(target.host().processor) as assembler:
        assembler.add(module_text(definitions, declarations, target.host()))
        objects = assembler.finish()
    loaded = loader.load(objects, library.runtime().services, ["run"])
    run, frame = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded["run"]), np.zeros(_DATA + 1, np.uint64)
    frame[_DATA], times = data.ctypes.data, list[float]()
    while len(times) < 3 or sum(times) < _SECONDS:
        start = time.perf_counter()
        run(frame.ctypes.data)
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def flops_per_second(double: bool) -> float:
    """Of multiply-adds on whole vectors in registers, in float32 or float64."""
    element, lanes = "double" if double else "float", target.host().vector_bytes // (8 if double else 4)
    type, name = f"<{lanes} x {element}>", f"@llvm.fmuladd.v{lanes}f{64 if double else 32}"
    half, tasks = f"{type} splat ({element} 0.5)", 8 * library.runtime().threads

    def step(w: Builder, data: str, row: str, values: list[str]) -> list[str]:
        return [w(f"call {type} {name}({type} {value}, {half}, {half})") for value in values]

    state = [(type, f"splat ({element} {n + 2}.0)") for n in range(_CHAINS)]
    return 2 * lanes * _CHAINS * _STEPS * tasks / _fastest(state, step, _STEPS, np.empty(0), tasks)


@functools.cache
def bytes_per_second() -> float:
    """The better of reading a large array and updating it in place, in four streams a thread."""
    type, tasks, array = "<16 x i32>", 8 * library.runtime().threads, np.ones(_STREAMED_BYTES + 64, np.uint8)
    steps, aligned = _STREAMED_BYTES // 256 // tasks, array[-array.ctypes.data % 64 :]

    def step(passes: int, w: Builder, data: str, row: str, values: list[str]) -> list[str]:
        places = [w(f"add i64 {row}, {n * steps * tasks}") for n in range(len(values))]
        sums = [w(f"add {type} {value}, {w.load(type, data, place, 64)}") for value, place in zip(values, places)]
        for place, value in zip(places, sums) if passes == 2 else ():
            w.store(type, data, place, value, 64)
        return sums

    state, size = [(type, "zeroinitializer")] * 4, 256 * steps * tasks
    return max(n * size / _fastest(state, functools.partial(step, n), steps, aligned, tasks) for n in (1, 2))
