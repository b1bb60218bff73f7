"""Clock readings between the steps of a program, for `murni.profile`.

They go to a log of int64 pairs: (the last reading, how many there were), then (nanoseconds, count) for each number,
and then (number, time) for as many readings as fit.
"""

from murni.compiler.cpu.ir.program import Stamp
from murni.compiler.cpu.llvm.builder import Builder


def write_stamp(w: Builder, stamp: Stamp) -> None:
    """The body of a function of (ptr %log, i64 %number)."""

    def add(pair: str, position: int, amount: object) -> str:
        w.store("i64", pair, position, w(f"add i64 {(old := w.load('i64', pair, position))}, {amount}"))
        return old

    now, first_event = w.call("i64", "murni_nanoseconds", []), 1 + stamp.numbers
    passed = w(f"sub i64 {now}, {w.load('i64', '%log', 0)}")
    w.store("i64", "%log", 0, now)
    account = w.element("[2 x i64]", "%log", "%number")
    add(account, 2, passed)
    add(account, 3, 1)
    count = add("%log", 1, 1)
    with w.when(w(f"icmp ult i64 {count}, {stamp.log.size // 2 - first_event}")):
        event = w.element("[2 x i64]", "%log", count)
        w.store("i64", event, 2 * first_event, "%number")
        w.store("i64", event, 2 * first_event + 1, now)
