"""Clock readings between the steps of a program, for `murni.profile`.

They go to a log of int64 pairs: (the last reading, how many there were), then (nanoseconds, count) for each number,
and then (number, time) for as many readings as fit.
"""

import time
from dataclasses import dataclass

from murni.compiler.cpu.ir.nest import Buffer, Step

CLOCK = "declare i32 @clock_gettime(i32, ptr)"


@dataclass(eq=False)
class Stamp(Step):
    """Charges the time since the last stamp to `number`, which is below `numbers`."""

    log: Buffer
    number: int
    numbers: int


def stamp_body(stamp: Stamp) -> list[str]:
    first_event = 1 + stamp.numbers
    text = f"""
        %reading = alloca [2 x i64]
        call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %reading)
        %parts = load <2 x i64>, ptr %reading, align 8
        %scaled = mul <2 x i64> %parts, <i64 1000000000, i64 1>
        %now = call i64 @llvm.vector.reduce.add.v2i64(<2 x i64> %scaled)
        %last = load i64, ptr %log
        store i64 %now, ptr %log
        %passed = sub i64 %now, %last
        %charge = insertelement <2 x i64> <i64 0, i64 1>, i64 %passed, i32 0
        %account.at = getelementptr [2 x i64], ptr %log, i64 %number, i64 2
        %account = load <2 x i64>, ptr %account.at, align 8
        %charged = add <2 x i64> %account, %charge
        store <2 x i64> %charged, ptr %account.at, align 8
        %count.at = getelementptr i64, ptr %log, i64 1
        %count = load i64, ptr %count.at
        %more = add i64 %count, 1
        store i64 %more, ptr %count.at
        %fits = icmp ult i64 %count, {stamp.log.size // 2 - first_event}
        br i1 %fits, label %record, label %done
        record:
        %number.at = getelementptr [2 x i64], ptr %log, i64 %count, i64 {2 * first_event}
        store i64 %number, ptr %number.at
        %time.at = getelementptr i64, ptr %number.at, i64 1
        store i64 %now, ptr %time.at
        br label %done
        done:
        ret void
    """
    return [line.strip() for line in text.strip().splitlines()]
