"""Stable argsort of rows of unsigned keys, as LLVM IR: insertion for a few results, a radix sort for many."""

import itertools
from collections.abc import Callable

from murni.compiler.cpu.ir.sorts import DIGIT_BITS, selects_few
from murni.compiler.cpu.llvm.interrupts import look

_INSERTED = 48  # Rows this short are sorted by insertion.
_BLOCK = 16
_STRIP = 1 << 14  # Steps of a long pass between two looks for Ctrl-C.


class ScalarWriter:
    """Writes the instructions of a routine that is no loop nest."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def __call__(self, text: str) -> str:
        self.lines.append(f"{(name := f'%s{next(self.numbers)}')} = {text}")
        return name

    def read(self, type: str, base: str, index: str, align: int = 4) -> str:
        return self(f"load {type}, ptr {self(f'getelementptr {type}, ptr {base}, i64 {index}')}, align {align}")

    def write(self, type: str, base: str, index: str, value: str, align: int = 4) -> None:
        address = self(f"getelementptr {type}, ptr {base}, i64 {index}")
        self.lines.append(f"store {type} {value}, ptr {address}, align {align}")

    def loop(self, first: str, going: Callable[[str], str], body: Callable[[str], str]) -> str:
        """A while loop over one i64, whose last value it gives."""
        name = f"S{next(self.numbers)}"
        self.lines += [f"br label %{name}.pre", f"{name}.pre:", f"br label %{name}", f"{name}:", ""]
        phi = len(self.lines) - 1
        self.lines += [f"br i1 {going(f'%{name}.i')}, label %{name}.body, label %{name}.end", f"{name}.body:"]
        self.lines[phi] = f"%{name}.i = phi i64 [{first}, %{name}.pre], [{body(f'%{name}.i')}, %{name}.latch]"
        self.lines += [f"br label %{name}.latch", f"{name}.latch:", f"br label %{name}", f"{name}.end:"]
        return f"%{name}.i"

    def each(self, count: int | str, body: Callable[[str], object]) -> None:
        def between(first: str, end: int | str) -> str:
            return self.loop(
                first, lambda i: self(f"icmp slt i64 {i}, {end}"), lambda i: (body(i), self(f"add i64 {i}, 1"))[1]
            )

        def strip(first: str) -> str:
            self.lines += look(f"S{next(self.numbers)}")
            far = self(f"add i64 {first}, {_STRIP}")
            return between(first, self(f"call i64 @llvm.umin.i64(i64 {far}, i64 {count})"))

        if isinstance(count, int) and count > _STRIP:
            self.loop("0", lambda i: self(f"icmp slt i64 {i}, {count}"), strip)
        else:
            between("0", count)


def sort_rows(key_bytes: int, length: int, count: int) -> list[str]:
    """The body of a function of (ptr %keys, ptr %result, ptr %scratch, i64 %rows, ptr %call)."""
    w, key = ScalarWriter(), f"i{8 * key_bytes}"
    total = w("alloca i32")
    key_copies = ["%scratch", w(f"getelementptr {key}, ptr %scratch, i64 {length + 1}")]
    first_positions = w(f"getelementptr {key}, ptr %scratch, i64 {2 * length + 2}")
    position_copies = [first_positions, w(f"getelementptr i32, ptr {first_positions}, i64 {length + 1}")]
    counts = w(f"getelementptr i32, ptr {first_positions}, i64 {2 * length + 2}")

    def insertion(keys: str, result: str) -> None:
        kept, positions = key_copies[0], position_copies[0]

        def insert(i: str) -> None:
            new = w.read(key, keys, i)

            def larger_before(j: str) -> str:
                before = w(f"call i64 @llvm.usub.sat.i64(i64 {j}, i64 1)")
                is_larger = w(f"icmp ugt {key} {w.read(key, kept, before)}, {new}")
                return w(f"select i1 {w(f'icmp ne i64 {j}, 0')}, i1 {is_larger}, i1 0")

            def shift(j: str) -> str:
                before = w(f"sub i64 {j}, 1")
                w.write(key, kept, j, w.read(key, kept, before))
                w.write("i32", positions, j, w.read("i32", positions, before))
                return before

            place = w.loop(w(f"call i64 @llvm.umin.i64(i64 {i}, i64 {count})"), larger_before, shift)
            w.write(key, kept, place, new)
            w.write("i32", positions, place, w(f"trunc i64 {i} to i32"))

        def insert_block(number: str) -> None:
            """Most blocks of a long row hold nothing below the largest key that is kept."""
            start = w(f"add i64 {w(f'mul i64 {number}, {_BLOCK}')}, {head}")
            block = w(f"load <{_BLOCK} x {key}>, ptr {w(f'getelementptr {key}, ptr {keys}, i64 {start}')}, align 1")
            least = w(f"call {key} @llvm.vector.reduce.umin.v{_BLOCK}{key}(<{_BLOCK} x {key}> {block})")
            matters = w(f"icmp ult {key} {least}, {w.read(key, kept, str(count - 1))}")
            w.each(w(f"select i1 {matters}, i64 {_BLOCK}, i64 0"), lambda i: insert(w(f"add i64 {start}, {i}")))

        blocks = (length - count) // _BLOCK
        w.each(head := length - blocks * _BLOCK, insert)
        w.each(blocks, insert_block)
        w.each(count, lambda i: w.write("i32", result, i, w.read("i32", positions, i)))

    def radix_pass(number: int, keys: str) -> None:
        source, target = (number + 1) % 2, number % 2

        def take_slot(value: str) -> str:
            shifted = w(f"trunc {key} {w(f'lshr {key} {value}, {number * DIGIT_BITS}')} to i{DIGIT_BITS}")
            digit = w(f"zext i{DIGIT_BITS} {shifted} to i64")
            w.write("i32", counts, digit, w(f"add i32 {(slot := w.read('i32', counts, digit))}, 1"))
            return w(f"zext i32 {slot} to i64")

        def running_total(digit: str) -> None:
            own, before = w.read("i32", counts, digit), w(f"load i32, ptr {total}")
            w.write("i32", counts, digit, before)
            w.write("i32", total, "0", w(f"add i32 {before}, {own}"))

        def move(i: str) -> None:
            slot = take_slot(value := w.read(key, keys, i))
            w.write(key, key_copies[target], slot, value)
            position = w.read("i32", position_copies[source], i) if number else w(f"trunc i64 {i} to i32")
            w.write("i32", position_copies[target], slot, position)

        w.each(1 << DIGIT_BITS, lambda digit: w.write("i32", counts, digit, "0"))
        w.each(length, lambda i: take_slot(w.read(key, keys, i)))
        w.write("i32", total, "0", "0")
        w.each(1 << DIGIT_BITS, running_total)
        w.each(length, move)

    def sort_row(row: str) -> None:
        keys = w(f"getelementptr [{length} x {key}], ptr %keys, i64 {row}")
        result = w(f"getelementptr [{count} x i32], ptr %result, i64 {row}")
        if length <= _INSERTED or selects_few(length, count):
            return insertion(keys, result)
        for number in range(8 * key_bytes // DIGIT_BITS):
            radix_pass(number, key_copies[(number + 1) % 2] if number else keys)
        return w.each(count, lambda i: w.write("i32", result, i, w.read("i32", position_copies[1], i)))

    w.each("%rows", sort_row)
    return w.lines
