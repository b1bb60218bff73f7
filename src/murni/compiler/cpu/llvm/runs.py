"""Merging the updates of a tile that go to one place, by a segmented scan of each vector.

places 3 3 3 4 | 4 7 7 -1,  values a b c d | e f g h   ->   places 3 4 4 7,  values a+b+c d e f+g,  count 4
"""

from murni.compiler.cpu.ir.program import RUNS_MARGIN, MergeRuns
from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.llvm.instructions import Instructions, element_type
from murni.compiler.cpu.llvm.vectors import Vectors
from murni.compiler.cpu.target import Target

RUNS_PARAMETERS = [f"ptr noalias %{name}" for name in ("places", "values", "run_places", "run_values", "count")]


def write_runs(w: Builder, runs: MergeRuns, target: Target) -> None:
    dtype = runs.inputs[1].dtype
    lanes, element, word = target.vector_bytes // dtype.itemsize, element_type(dtype), f"i{8 * dtype.itemsize}"
    vectors, build = Vectors(w, lanes, target), Instructions(w, lanes, target.has_fma)
    integers, type = vectors.of("i32"), vectors.of(element)

    def is_same(places: str, start: str, by: int) -> str:
        """As the place `by` lanes before, if the vector has it. A load costs less than a shuffle."""
        others = w(f"load {integers}, ptr {w.element('i32', start, -by)}, align 4")
        inside = ", ".join(f"i1 {int(0 <= lane - by < lanes)}" for lane in range(lanes))
        return vectors.both(w(f"icmp eq {integers} {places}, {others}"), f"<{inside}>")

    with w.counted(runs.inputs[1].size // lanes, ("i64", "0")) as loop:
        (count,), start = loop.values, w.element(integers, w.element("i32", "%places", RUNS_MARGIN), loop.index)
        places, values = w.load(integers, start, 0), w.load(type, "%values", loop.index)
        if runs.combine:
            for by in (1 << step for step in range(lanes.bit_length() - 1)):
                picks = ", ".join(f"i32 {(lane - by) % lanes}" for lane in range(lanes))
                earlier = w(f"shufflevector {type} {values}, {type} poison, {integers} <{picks}>")
                merged = build.operation(runs.combine, dtype, dtype, [earlier, values], False)
                values = build.select(is_same(places, start, by), type, merged, values)
        differs = w(f"xor {vectors.of('i1')} {is_same(places, start, -1)}, splat (i1 1)")
        is_last = vectors.both(differs, w(f"icmp sge {integers} {places}, zeroinitializer"))
        vectors.append("i32", "%run_places", count, places, is_last)
        words = w(f"bitcast {type} {values} to {vectors.of(word)}")
        loop.values[0] = vectors.append(word, "%run_values", count, words, is_last)
    w.store("i32", "%count", 0, w(f"trunc i64 {loop.values[0]} to i32"))
