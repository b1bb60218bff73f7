"""This machine's peak rates of arithmetic and of memory traffic, measured once a process on the compiler's threads."""

import ctypes
import functools
import time
from collections.abc import Sequence

import numpy as np

from murni.compiler.cpu import target
from murni.runtime.native import library, loader

_CHAINS = 12  # Independent multiply-adds: enough to hide their latency, and few enough for 16 registers.
_STEPS = 200_000
_STREAMED_BYTES = 256 << 20  # More than a cache holds.
_SECONDS = 0.08  # Each loop is tried for this long, and at least three times.
_DATA = library.FIRST_BUFFER


def _fastest(
    state: Sequence[tuple[str, str, str]], body: Sequence[str], steps: int, data: np.ndarray, tasks: int
) -> float:
    """The seconds for `tasks` parallel loops over `body`. Each of `state` is a (type, first value, next value)."""
    phis = [f"%s{n} = phi {type} [{first}, %start], [{new}, %loop]" for n, (type, first, new) in enumerate(state)]
    keep = [f"store volatile {type} {new}, ptr %kept" for type, _, new in state]
    lines = [
        *library.DECLARATIONS,
        "define void @task(ptr %frame, i64 %task, ptr %scratch) #0 {",
        "start:",
        "%kept = alloca [64 x i8], align 64",
        f"%data.at = getelementptr ptr, ptr %frame, i64 {_DATA}",
        "%data = load ptr, ptr %data.at",
        f"%first = mul i64 %task, {steps}",
        "br label %loop",
        "loop:",
        "%i = phi i64 [0, %start], [%next, %loop]",
        *phis,
        *body,
        "%next = add i64 %i, 1",
        f"%more = icmp ne i64 %next, {steps}",
        "br i1 %more, label %loop, label %end",
        "end:",
        *keep,
        "ret void\n}",
        f"define void @run(ptr %frame) {{\ncall i32 @murni_parallel(ptr @task, ptr %frame, i64 {tasks})\nret void\n}}",
        'attributes #0 = { nounwind "min-legal-vector-width"="512" }',
    ]
    runtime = library.runtime()
    with loader.Assembler(target.host().processor) as assembler:
        assembler.add("\n".join(lines))
        loaded = loader.load(assembler.finish(), runtime.services, ["run"])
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
    state = [(type, f"splat ({element} {n + 2}.0)", f"%n{n}") for n in range(_CHAINS)]
    body = [f"%n{n} = call {type} {name}({type} %s{n}, {half}, {half})" for n in range(_CHAINS)]
    return 2 * lanes * _CHAINS * _STEPS * tasks / _fastest(state, body, _STEPS, np.empty(0), tasks)


@functools.cache
def bytes_per_second() -> float:
    """The better of reading a large array and updating it in place, in four streams a thread."""
    type, tasks, data = "<16 x i32>", 8 * library.runtime().threads, np.ones(_STREAMED_BYTES + 64, np.uint8)
    steps, aligned = _STREAMED_BYTES // 256 // tasks, data[-data.ctypes.data % 64 :]
    read, write = ["%row = add i64 %first, %i"], []
    for n in range(4):
        read += [
            f"%at{n} = getelementptr [1 x {type}], ptr %data, i64 %row, i64 {n * steps * tasks}",
            f"%x{n} = load {type}, ptr %at{n}",
            f"%n{n} = add {type} %s{n}, %x{n}",
        ]
        write.append(f"store {type} %n{n}, ptr %at{n}")
    state, size = [(type, "zeroinitializer", f"%n{n}") for n in range(4)], 256 * steps * tasks
    return max(
        passes * size / _fastest(state, body, steps, aligned, tasks) for passes, body in [(1, read), (2, read + write)]
    )
