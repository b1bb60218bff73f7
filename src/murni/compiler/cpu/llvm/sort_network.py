"""Sorting rows of unsigned integers with a bitonic network, which has no branch on the data and runs on vectors.

Every comparison puts the smaller element first, so padding of the largest value stays at the end and is skipped.
"""

from collections.abc import Callable, Iterable, Sequence

from murni.compiler.cpu.llvm.sort import ScalarWriter
from murni.compiler.cpu.target import Target


def _halvings(distance: int, last: int = 1) -> list[int]:
    return [distance >> n for n in range(distance.bit_length()) if distance >> n >= last]


def sort_network(key_bytes: int, length: int, used: int, target: Target) -> list[str]:
    """The body of a function of (ptr %keys, ptr %result, ptr %scratch, i64 %rows, ptr %call)."""
    w, key, lanes = ScalarWriter(), f"i{8 * key_bytes}", min(length, target.vector_bytes // key_bytes)
    type, vectors = f"<{lanes} x {key}>", length // lanes
    held = min(target.registers // 2, vectors)  # The vectors that are sorted together in registers.
    block = held * lanes
    blocks = -(-used // block)

    def shuffle(x: str, y: str, picks: Iterable[int]) -> str:
        return w(f"shufflevector {type} {x}, {type} {y}, <{lanes} x i32> <{', '.join(f'i32 {n}' for n in picks)}>")

    def compare(values: list[str], pattern: int) -> None:
        """Order each element i of these vectors with element i ^ pattern."""
        across, within = divmod(pattern, lanes)

        def facing(x: str) -> str:
            return shuffle(x, "poison", (lane ^ within for lane in range(lanes))) if within else x

        for first in (n for n in range(len(values)) if n <= n ^ across):
            operands = f"{type} {values[first]}, {type} {facing(values[first ^ across])}"
            low, high = (w(f"call {type} @llvm.{name}.v{lanes}{key}({operands})") for name in ("umin", "umax"))
            if across:
                values[first], values[first ^ across] = low, facing(high)
            else:
                values[first] = shuffle(low, high, (lane + lanes * (lane > lane ^ within) for lane in range(lanes)))

    def visit(source: str, result: str, places: Sequence[str], patterns: Iterable[int]) -> None:
        values = [w.read(type, source, place, key_bytes) for place in places]
        for pattern in patterns:
            compare(values, pattern)
        for place, value in zip(places, values):
            w.write(type, result, place, value, key_bytes)

    def by_blocks(source: str, result: str, patterns: Sequence[int]) -> None:
        def one(number: str) -> None:
            start = w(f"mul i64 {number}, {held}")
            visit(source, result, [w(f"add i64 {start}, {n}") for n in range(held)], patterns)

        w.each(blocks, one)

    def by_groups(
        row: str, size: int, apart: str, places: Callable[[str, str], list[str]], patterns: Sequence[int]
    ) -> None:
        """One pass over groups of `size` vectors that lie `apart`. `places` gets a run's start and a place in it."""

        def one(number: str) -> None:
            offset = w(f"and i64 {number}, {w(f'sub i64 {apart}, 1')}")
            chosen = places(w(f"mul i64 {w(f'sub i64 {number}, {offset}')}, {size}"), offset)
            real = w(f"zext i1 {w(f'icmp ult i64 {chosen[1]}, {blocks * held}')} to i64")
            w.each(real, lambda _: visit(row, row, chosen, patterns))

        w.each(vectors // size, one)

    def halve(row: str, size: int, distance: str) -> str:
        """The comparisons at `distance` and at the next shorter ones, as many as `size` vectors allow."""
        apart = w(f"udiv i64 {distance}, {size // 2}")

        def places(start: str, offset: str) -> list[str]:
            first = w(f"add i64 {start}, {offset}")
            return [w(f"add i64 {first}, {w(f'mul i64 {apart}, {n}')}") for n in range(size)]

        by_groups(row, size, apart, places, _halvings(size // 2 * lanes, lanes))
        return w(f"udiv i64 {distance}, {size}")

    def merge(row: str, run: str) -> str:
        """Merge sorted runs of `run` vectors in pairs."""
        twice = w(f"shl i64 {run}, 1")

        def mirrored(start: str, offset: str) -> list[str]:
            last = w(f"add i64 {start}, {w(f'sub i64 {twice}, 1')}")
            return [w(f"add i64 {start}, {offset}"), w(f"sub i64 {last}, {offset}")]

        by_groups(row, 2, run, mirrored, [2 * lanes - 1])
        distance = w(f"lshr i64 {run}, 1")
        for size in (size for size in (8, 4, 2) if size // 2 * held <= vectors // 4):
            least = size // 2 * held
            distance = w.loop(distance, lambda d: w(f"icmp uge i64 {d}, {least}"), lambda d: halve(row, size, d))  # noqa: B023
        by_blocks(row, row, _halvings(block // 2))
        return twice

    def sort_row(number: str) -> None:
        keys, row = (w(f"getelementptr [{length} x {key}], ptr {base}, i64 {number}") for base in ("%keys", "%result"))
        sizes = _halvings(block, 2)[::-1]
        by_blocks(keys, row, [pattern for size in sizes for pattern in (size - 1, *_halvings(size // 4))])
        padding = w(f"getelementptr {key}, ptr {row}, i64 {blocks * block}")
        w.each(vectors - blocks * held, lambda i: w.write(type, padding, i, f"splat ({key} -1)", key_bytes))
        if vectors > held:
            w.loop(str(held), lambda run: w(f"icmp ult i64 {run}, {vectors}"), lambda run: merge(row, run))

    w.each("%rows", sort_row)
    return w.lines
