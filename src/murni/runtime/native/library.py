"""Loads `native.ll`, the code that every compiled program shares, and starts its threads.

A call's frame is an array of words: Python's thread state, the host function, the cycles spent since signals were
last handled, the scratch space and its size for each thread, the calling thread, when that should next handle signals,
whether a handler has raised, then one address for each array of the call, and then whatever the program keeps there.
"""

import ctypes
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from murni.runtime.native import cache, loader, system
from murni.runtime.native.threads import MAX_THREADS, thread_count

SPENT, FIRST_BUFFER = 2, 8
DECLARATIONS = (
    "declare i32 @murni_parallel(ptr, ptr, i64)",
    "declare i32 @murni_poll(ptr)",
    "declare i32 @murni_interrupted(ptr)",
    "declare i32 @murni_host(ptr, i64, ptr)",
    "declare i32 @murni_start(ptr, ptr, i64, ptr, ptr)",
    "declare i32 @murni_wait(ptr, ptr, i64)",
    "declare void @murni_advance(ptr)",
)
_SERVICES = [declaration.partition("@")[2].partition("(")[0] for declaration in DECLARATIONS]
_GLOBALS = ("array_type", "threads", "sleepers", "busy", "mutex", "wake", "queues")
_SPINS = 20_000  # About half a millisecond: longer than the gap between two calls in a Python loop.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_CONTIGUOUS_AND_ALIGNED = 0x101


def source(processor: loader.Processor) -> str:
    """`native.ll` and `link.ll` for this processor and for the layout of this Python's objects."""
    on_x86 = processor.triple.startswith("x86_64")
    values = {
        "pause_declaration": "declare void @llvm.x86.sse2.pause()" if on_x86 else "",
        "pause": "call void @llvm.x86.sse2.pause()" if on_x86 else "",
        "object_size": object.__basicsize__,
        "object_type": object.__basicsize__ - _WORD,
        "tuple_items": tuple.__basicsize__,
        "array_flags": object.__basicsize__ + 6 * _WORD,
        "usable_flags": _CONTIGUOUS_AND_ALIGNED,
        "first_buffer_less_two": FIRST_BUFFER - 2,
        "max_threads": MAX_THREADS,
        "spins": _SPINS,
        **system.constants(),
        "advance_nanoseconds": 50_000,
        "idle_nanoseconds": 3_000,
        "poll_nanoseconds": 100_000_000,
        "attend_nanoseconds": 50_000_000,
    }
    text = "".join(Path(__file__).with_name(name).read_text() for name in ("native.ll", "link.ll"))
    for name, value in values.items():
        text = text.replace(f"${name}", str(value))
    return text


def _check_layouts() -> None:
    pair = (array := np.zeros(3), None)
    found = (
        ctypes.c_size_t.from_address(id(pair) + tuple.__basicsize__).value,
        ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value,
        ctypes.c_int.from_address(id(array) + object.__basicsize__ + 6 * _WORD).value,
    )
    if _WORD != 8 or found != (id(array), array.ctypes.data, array.flags.num):
        raise RuntimeError("Murni's jit needs 64-bit CPython and NumPy 2. Use those, or run under murni.disable_jit().")


class Runtime:
    def __init__(self) -> None:
        _check_layouts()
        self.threads, processor = thread_count(), loader.host_processor()
        text = source(processor)
        key = hashlib.sha256(repr((text, processor, loader.llvm_version())).encode()).hexdigest()
        if (code := cache.read(key)) is None:
            with loader.Assembler(processor) as assembler:
                assembler.add(text)
                cache.write(key, code := assembler.finish()[0])
        self.library = loader.load(
            [code], {}, [*_SERVICES, *(f"murni_{name}" for name in ("enter", "worker", *_GLOBALS))]
        )
        # Worker threads run this code until the process ends, so it must never be unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.services = {name: self.library[name] for name in _SERVICES}
        self.enter: Any = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(self.library["murni_enter"])
        self._word("array_type").value = id(np.ndarray)
        self._start_workers()
        system.at_fork(after_in_child=self._start_workers)

    def _word(self, name: str) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self.library[f"murni_{name}"])

    def _start_workers(self) -> None:
        """A forked child has none of its parent's threads, so it starts the pool afresh."""
        libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
        ctypes.memset(self.library["murni_queues"], 0, MAX_THREADS * 128)
        self._word("sleepers").value = self._word("busy").value = 0
        libc.pthread_mutex_init(pointer(self.library["murni_mutex"]), None)
        libc.pthread_cond_init(pointer(self.library["murni_wake"]), None)
        started, worker = 1, pointer(self.library["murni_worker"])
        while (
            started < self.threads and libc.pthread_create(ctypes.byref(pointer()), None, worker, pointer(started)) == 0
        ):
            started += 1
        self._word("threads").value = started


@functools.cache
def _runtime() -> Runtime:
    return Runtime()


def runtime() -> Runtime:
    with loader.lock:
        return _runtime()
