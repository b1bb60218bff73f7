"""Compiled code stays inside its arguments and results: each lies against a page that may not be touched."""

import ctypes
import mmap

import numpy as np
import pytest
from compiler.harness import array, eagerly, traced
from compiler.test_random_programs import assert_close, seeds
from programs import Program

import murni.numpy as mnp
from murni import compiler


def guarded(type, at_start):
    pages = -(-type.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE if at_start else (pages - 1) * mmap.PAGESIZE - type.nbytes
    return memory[start : start + type.nbytes].view(type.dtype).reshape(type.shape)


def run_guarded(function, arguments, at_start=False):
    graph = traced(function, *arguments)
    inputs, outputs = ([guarded(type, at_start) for type in types] for types in (graph.input_types, graph.output_types))
    for buffer, argument in zip(inputs, arguments):
        buffer[...] = argument.buffer
    return compiler.executable(graph).run(inputs, outputs=outputs)


@pytest.mark.parametrize("seed", seeds(60))
def test_random_programs(seed):
    program = Program(seed + 2 * 10**6, large=seed % 5 == 0)
    arguments = program.arguments()
    expected = eagerly(program, *arguments)
    for at_start in (False, True):
        assert_close(run_guarded(program, arguments, at_start), expected, program)


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "int16"), ("int32", "int8"), ("int64", "int32")])
@pytest.mark.parametrize("length", [5, 9, 17, 33, 41])
def test_a_narrowing_store_of_one_last_lane(wide, narrow, length):
    data = np.arange(6 * length, dtype=wide).reshape(6, length)
    (found,) = run_guarded(lambda x: [mnp.roll(x, 3, 1).astype(narrow)], [array(data)])
    np.testing.assert_array_equal(found, np.roll(data, 3, 1).astype(narrow))
