"""Sorting a row of unsigned integers with a bitonic network, which has no branch on the data and runs on vectors.

Every comparison puts the smaller element first, so padding of the largest value stays at the end and is skipped.
"""

from collections.abc import Callable, Iterable, Sequence

from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.llvm.sort import each
from murni.compiler.cpu.target import Target


def _halvings(distance: int, last: int = 1) -> list[int]:
    return [distance >> n for n in range(distance.bit_length()) if distance >> n >= last]


class Network:
    """For a row of `length` keys, of which the first `used` are no padding. Distances are in vectors."""

    def __init__(self, w: Builder, key_bytes: int, length: int, used: int, target: Target) -> None:
        self.w, self.key_bytes, self.key = w, key_bytes, f"i{8 * key_bytes}"
        self.lanes = min(length, target.vector_bytes // key_bytes)
        self.type, self.vectors = f"<{self.lanes} x {self.key}>", length // self.lanes
        self.held = min(target.registers // 2, self.vectors)  # The vectors that are sorted together in registers.
        self.block = self.held * self.lanes
        self.blocks = -(-used // self.block)

    def sort(self, keys: str, row: str) -> None:
        w, sizes = self.w, _halvings(self.block, 2)[::-1]
        self._by_blocks(keys, row, [pattern for size in sizes for pattern in (size - 1, *_halvings(size // 4))])
        padding = w.element(self.key, row, self.blocks * self.block)
        with each(w, self.vectors - self.blocks * self.held) as i:
            w.store(self.type, padding, i, f"splat ({self.key} -1)", self.key_bytes)
        if self.vectors == self.held:
            return
        with w.loop(("i64", str(self.held))) as loop:  # Sorted runs are merged in pairs.
            (run,) = loop.values
            loop.values[0] = twice = w(f"shl i64 {run}, 1")

            def mirrored(start: str, offset: str) -> list[str]:
                last = w(f"add i64 {start}, {w(f'sub i64 {twice}, 1')}")
                return [w(f"add i64 {start}, {offset}"), w(f"sub i64 {last}, {offset}")]

            self._by_groups(row, 2, run, mirrored, [2 * self.lanes - 1])
            self._finish(row, w(f"lshr i64 {run}, 1"), self.vectors // 4)
            loop.again = w(f"icmp ult i64 {twice}, {self.vectors}")

    def merge(self, row: str) -> None:
        """Sort a row that is bitonic."""
        self._finish(row, str(self.vectors // 2), self.vectors // 2)

    def _finish(self, row: str, distance: str, longest: int) -> None:
        """The comparisons at `distance`, which is at most `longest`, and at each half of it."""
        w = self.w
        for size in (size for size in (8, 4, 2) if size // 2 * self.held <= longest):
            with w.loop(("i64", distance)) as loop:
                (distance,) = loop.values
                loop.leave_unless(w(f"icmp uge i64 {distance}, {size // 2 * self.held}"))
                self._halve(row, size, w(f"udiv i64 {distance}, {size // 2}"))
                loop.values[0] = w(f"udiv i64 {distance}, {size}")
        self._by_blocks(row, row, _halvings(self.block // 2))

    def _halve(self, row: str, size: int, apart: str) -> None:
        """As many stages as `size` vectors allow, of which the last compares those that lie `apart`."""
        w = self.w

        def places(start: str, offset: str) -> list[str]:
            first = w(f"add i64 {start}, {offset}")
            return [w(f"add i64 {first}, {w(f'mul i64 {apart}, {n}')}") for n in range(size)]

        self._by_groups(row, size, apart, places, _halvings(size // 2 * self.lanes, self.lanes))

    def _by_blocks(self, source: str, result: str, patterns: Sequence[int]) -> None:
        w = self.w
        with each(w, self.blocks) as number:
            start = w(f"mul i64 {number}, {self.held}")
            self._visit(source, result, [w(f"add i64 {start}, {n}") for n in range(self.held)], patterns)

    def _by_groups(
        self, row: str, size: int, apart: str, places: Callable[[str, str], list[str]], patterns: Sequence[int]
    ) -> None:
        """One pass over groups of `size` vectors that lie `apart`. `places` gets a run's start and a place in it."""
        w = self.w
        with each(w, self.vectors // size) as number:
            offset = w(f"and i64 {number}, {w(f'sub i64 {apart}, 1')}")
            chosen = places(w(f"mul i64 {w(f'sub i64 {number}, {offset}')}, {size}"), offset)
            with w.when(w(f"icmp ult i64 {chosen[1]}, {self.blocks * self.held}")):
                self._visit(row, row, chosen, patterns)

    def _visit(self, source: str, result: str, places: Sequence[str], patterns: Iterable[int]) -> None:
        values = [self.w.load(self.type, source, place, self.key_bytes) for place in places]
        for pattern in patterns:
            self._compare(values, pattern)
        for place, value in zip(places, values):
            self.w.store(self.type, result, place, value, self.key_bytes)

    def _compare(self, values: list[str], pattern: int) -> None:
        """Order each element i of these vectors with element i ^ pattern."""
        w, type, lanes = self.w, self.type, self.lanes
        across, within = divmod(pattern, lanes)

        def shuffle(x: str, y: str, picks: Iterable[int]) -> str:
            return w(f"shufflevector {type} {x}, {type} {y}, <{lanes} x i32> <{', '.join(f'i32 {n}' for n in picks)}>")

        def facing(x: str) -> str:
            return shuffle(x, "poison", (lane ^ within for lane in range(lanes))) if within else x

        for first in (n for n in range(len(values)) if n <= n ^ across):
            operands = f"{type} {values[first]}, {type} {facing(values[first ^ across])}"
            low, high = (w(f"call {type} @llvm.{name}.v{lanes}{self.key}({operands})") for name in ("umin", "umax"))
            if across:
                values[first], values[first ^ across] = low, facing(high)
            else:
                values[first] = shuffle(low, high, (lane + lanes * (lane > lane ^ within) for lane in range(lanes)))
