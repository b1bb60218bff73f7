"""Stable argsort of a row of unsigned keys, as LLVM IR: insertion for a few results, a radix sort for many."""

from contextlib import AbstractContextManager

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.program import DIGIT_BITS
from murni.compiler.cpu.llvm.builder import Builder


def each(w: Builder, count: int | str) -> AbstractContextManager[str]:
    """A loop of a sort, which looks for Ctrl-C if it is long."""
    is_long = isinstance(count, int) and count > cost_model.LOOK_STEPS
    return w.each(count, strip=cost_model.LOOK_STEPS if is_long else 0)


def sort_by_insertion(w: Builder, keys: str, result: str, key_bytes: int, length: int, count: int) -> None:
    """The least `count` keys so far stay in order in `%scratch`, with their positions."""
    key, kept = f"i{8 * key_bytes}", "%scratch"
    positions = w.element(key, kept, count + 1)

    def insert(i: str) -> None:
        new = w.load(key, keys, i)
        with w.loop(("i64", w.least(i, count))) as loop:
            (place,) = loop.values
            loop.leave_unless(w(f"icmp ne i64 {place}, 0"))
            loop.values[0] = before = w(f"sub i64 {place}, 1")
            loop.leave_unless(w(f"icmp ugt {key} {(larger := w.load(key, kept, before))}, {new}"))
            w.store(key, kept, place, larger)
            w.store("i32", positions, place, w.load("i32", positions, before))
        w.store(key, kept, place, new)
        w.store("i32", positions, place, w(f"trunc i64 {i} to i32"))

    width = cost_model.INSERTION_BLOCK
    blocks = (length - count) // width
    with each(w, head := length - blocks * width) as i:
        insert(i)
    with each(w, blocks) as number:  # Most blocks of a long row hold nothing below the largest key that is kept.
        start = w(f"add i64 {w(f'mul i64 {number}, {width}')}, {head}")
        block = w(f"load <{width} x {key}>, ptr {w.element(key, keys, start)}, align 1")
        least = w(f"call {key} @llvm.vector.reduce.umin.v{width}{key}(<{width} x {key}> {block})")
        with w.when(w(f"icmp ult {key} {least}, {w.load(key, kept, count - 1)}")), each(w, width) as i:
            insert(w(f"add i64 {start}, {i}"))
    with each(w, count) as i:
        w.store("i32", result, i, w.load("i32", positions, i))


def sort_by_radix(w: Builder, keys: str, result: str, key_bytes: int, length: int, count: int) -> None:
    """Keys and positions go back and forth between two copies in `%scratch`, a digit at a time."""
    key = f"i{8 * key_bytes}"
    key_copies = ["%scratch", w.element(key, "%scratch", length + 1)]
    first_positions = w.element(key, "%scratch", 2 * length + 2)
    position_copies = [first_positions, w.element("i32", first_positions, length + 1)]
    counts = w.element("i32", first_positions, 2 * length + 2)

    def take_slot(value: str, number: int) -> str:
        shifted = w(f"trunc {key} {w(f'lshr {key} {value}, {number * DIGIT_BITS}')} to i{DIGIT_BITS}")
        digit = w(f"zext i{DIGIT_BITS} {shifted} to i64")
        w.store("i32", counts, digit, w(f"add i32 {(slot := w.load('i32', counts, digit))}, 1"))
        return w(f"zext i32 {slot} to i64")

    for number in range(8 * key_bytes // DIGIT_BITS):
        source, target = (number + 1) % 2, number % 2
        unsorted = key_copies[source] if number else keys
        with each(w, 1 << DIGIT_BITS) as digit:
            w.store("i32", counts, digit, 0)
        with each(w, length) as i:
            take_slot(w.load(key, unsorted, i), number)
        with w.counted(1 << DIGIT_BITS, ("i32", "0")) as digits:
            (before,), own = digits.values, w.load("i32", counts, digits.index)
            w.store("i32", counts, digits.index, before)
            digits.values[0] = w(f"add i32 {before}, {own}")
        with each(w, length) as i:
            slot = take_slot(value := w.load(key, unsorted, i), number)
            w.store(key, key_copies[target], slot, value)
            position = w.load("i32", position_copies[source], i) if number else w(f"trunc i64 {i} to i32")
            w.store("i32", position_copies[target], slot, position)
    with each(w, count) as i:
        w.store("i32", result, i, w.load("i32", position_copies[1], i))
