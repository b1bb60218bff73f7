"""Selection in a row of unsigned keys, in linear time, after Floyd and Rivest (1975).

A sorted sample gives two keys between which the wanted one probably lies. One pass of vectors keeps the keys between
those, and counts the ones below. That repeats until the sample holds all that are left.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.program import SAMPLED_KEYS
from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.llvm.sort import each
from murni.compiler.cpu.llvm.sort_network import Network
from murni.compiler.cpu.llvm.vectors import Vectors
from murni.compiler.cpu.target import Target

_GOLDEN = 0x9E3779B1  # Multiples of it spread evenly over 32 bits.

# Gets a vector of keys, its positions, the mask of its lanes that are in the row, and counts; gives the new counts.
Visit = Callable[[str, str, str, Sequence[str]], list[str]]


class _Candidates(NamedTuple):
    """Keys of consecutive ranks, among them the wanted one."""

    keys: str
    size: str
    first_rank: str
    floor: str  # The wanted key is at least this,
    ceiling: str  # and at most this.


class Selection(Vectors):
    """`%scratch` holds the sample, and two rows between which the candidates go back and forth."""

    def __init__(self, w: Builder, keys: str, key_bytes: int, length: int, target: Target) -> None:
        super().__init__(w, target.vector_bytes // key_bytes, target)
        self.keys, self.key_bytes, self.key, self.length = keys, key_bytes, f"i{8 * key_bytes}", length
        self.sample = "%scratch"
        self.copies = [w.element(self.key, "%scratch", SAMPLED_KEYS + n * (length + self.lanes)) for n in (0, 1)]
        self.everything = _Candidates(keys, str(length), "0", "0", "-1")
        self.types = ["ptr", "i64", "i64", self.key, self.key]  # Of candidates.

    def at_ranks(self, ranks: str, result: str, count: int) -> None:
        """The positions of the keys of these ranks. A rank beside the one before it is usually among its candidates."""
        w = self.w
        with w.counted(count, *zip(self.types, self.everything)) as loop:
            rank = w(f"call i32 @llvm.smax.i32(i32 {w.load('i32', ranks, loop.index)}, i32 0)")
            rank, earlier = w.least(w(f"zext i32 {rank} to i64"), self.length - 1), _Candidates(*loop.values)
            is_near = w(f"icmp ult i64 {w(f'sub i64 {rank}, {earlier.first_rank}')}, {earlier.size}")
            loop.values[:] = found = self._narrowed(self._either(is_near, earlier, self.everything), rank)
            w.store("i32", result, loop.index, w(f"trunc i64 {self._position(*self._wanted(found, rank))} to i32"))

    def smallest(self, result: str, count: int) -> None:
        """The positions of the `count` least keys, in rising order. Of equal keys, the first are taken."""
        w, rank = self.w, str(count - 1)
        limit, ties = self._wanted(self._narrowed(self.everything, rank), rank)
        limits = self.splat(self.key, limit)

        def taking(last: str | None) -> str:
            def keep(keys: str, positions: str, inside: str, kept: Sequence[str]) -> list[str]:
                chosen = self._compare("ule", keys, limits)
                if last:
                    is_early = w(f"icmp ule {self.of('i32')} {positions}, {last}")
                    is_less = self._compare("ult", keys, limits)
                    chosen = w(f"or {self.of('i1')} {is_less}, {self.both(chosen, is_early)}")
                return [self.append("i32", self.copies[0], kept[0], positions, self.both(chosen, inside))]

            return self._sweep(self.keys, str(self.length), keep, 1)[0]

        with w.when(w(f"icmp ne i64 {taking(None)}, {count}")):
            taking(self.splat("i32", w(f"trunc i64 {self._position(limit, ties)} to i32")))
        with each(w, count) as i:
            w.store("i32", result, i, w.load("i32", self.copies[0], i))

    def _narrowed(self, start: _Candidates, rank: str) -> _Candidates:
        """Candidates that are all in the sorted sample, or all equal."""
        w, key = self.w, self.key
        with w.loop(*zip(self.types, start), ("i1", "false"), ("i64", "0")) as loop:
            now, (missed, stalls) = _Candidates(*loop.values[:-2]), loop.values[-2:]
            self._take_sample(now)
            is_open = w(f"or i1 {missed}, {w(f'icmp ne {key} {now.floor}, {now.ceiling}')}")
            loop.leave_unless(w(f"and i1 {is_open}, {w(f'icmp ugt i64 {now.size}, {SAMPLED_KEYS}')}"))
            own_rank = w(f"sub i64 {rank}, {now.first_rank}")
            low, high = self._pivots(now, own_rank, missed, stalls)
            is_taken = w(f"icmp eq ptr {now.keys}, {self.copies[0]}")
            copy = self._select(is_taken, "ptr", self.copies[1], self.copies[0])
            below, kept = self._filter(now, low, high, copy)
            is_hit = w(f"icmp ult i64 {w(f'sub i64 {own_rank}, {below}')}, {kept}")
            is_lower = w(f"icmp ult i64 {own_rank}, {below}")
            hit = _Candidates(copy, kept, w(f"add i64 {now.first_rank}, {below}"), low, high)
            miss = now._replace(
                floor=self._select(is_lower, key, now.floor, w(f"add {key} {high}, 1")),
                ceiling=self._select(is_lower, key, w(f"sub {key} {low}, 1"), now.ceiling),
            )
            is_stall = w(f"icmp ugt i64 {w(f'mul i64 {kept}, 4')}, {w(f'mul i64 {now.size}, 3')}")
            stalls = self._select(is_hit, "i64", self._select(is_stall, "i64", w(f"add i64 {stalls}, 1"), 0), stalls)
            loop.values[:] = [*self._either(is_hit, hit, miss), w(f"xor i1 {is_hit}, true"), stalls]
            if self.length > cost_model.LOOK_CYCLES:
                w.look()
        return now

    def _take_sample(self, now: _Candidates) -> None:
        """One key from a scattered place in each of as many equal stretches; or all the keys, and padding."""
        w, words, keys = self.w, self.of("i64"), self.of(self.key)
        span = w(f"call i64 @llvm.umax.i64(i64 {now.size}, i64 {SAMPLED_KEYS})")
        span = self.splat("i64", w(f"and i64 {span}, {2**32 - 1}"))  # A product of halves is one instruction.
        last = self.splat("i32", w(f"trunc i64 {w(f'sub i64 {now.size}, 1')} to i32"))
        for start in range(0, SAMPLED_KEYS, self.lanes):
            fractions = ((n << 32 | n * _GOLDEN % 2**32) // SAMPLED_KEYS for n in range(start, start + self.lanes))
            scaled = w(f"mul {words} {span}, <{', '.join(f'i64 {fraction}' for fraction in fractions)}>")
            places = w(f"trunc {words} {w(f'lshr {words} {scaled}, splat (i64 32)')} to {self.of('i32')}")
            is_padding = w(f"icmp sgt {self.of('i32')} {places}, {last}")
            places = w(f"select {self.of('i1')} {is_padding}, {self.of('i32')} {last}, {self.of('i32')} {places}")
            addresses = w(f"getelementptr {self.key}, ptr {now.keys}, {self.of('i32')} {places}")
            operands = f"{self.of('ptr')} align 4 {addresses}, {self.of('i1')} splat (i1 1), {keys} poison"
            found = w(f"call {keys} @llvm.masked.gather.v{self.lanes}{self.key}.v{self.lanes}p0({operands})")
            padding = w(f"sext {self.of('i1')} {is_padding} to {keys}")
            w.store(keys, self.sample, start // self.lanes, w(f"or {keys} {found}, {padding}"))
        Network(w, self.key_bytes, SAMPLED_KEYS, SAMPLED_KEYS, self.target).sort(self.sample, self.sample)

    def _pivots(self, now: _Candidates, rank: str, missed: str, stalls: str) -> tuple[str, str]:
        """The least and the greatest key to keep: those two standard deviations from the rank's place in the sample.

        After a miss they are the bounds, which cannot miss. Where a pass has kept nearly all, the next tries the one
        likeliest key, which ends a run of equals; and the next halves the bounds, which limits the passes on any input.
        """
        w, key = self.w, self.key
        share = w(f"fdiv float {w(f'sitofp i64 {rank} to float')}, {w(f'sitofp i64 {now.size} to float')}")
        place = w(f"fmul float {share}, {SAMPLED_KEYS}.0")
        variance = w(f"fmul float {place}, {w(f'fsub float 1.0, {share}')}")
        deviation = w(f"call float @llvm.sqrt.f32(float {variance})")
        reach = w(f"fadd float {w(f'fmul float {deviation}, 2.0')}, 1.5")
        is_single = w(f"trunc i64 {stalls} to i1")
        reach = self._select(is_single, "i64", 0, w(f"fptosi float {reach} to i64"))
        middle, ends = w.least(w(f"fptosi float {place} to i64"), SAMPLED_KEYS - 1), []
        halves = w(f"and i1 {w(f'icmp ne i64 {stalls}, 0')}, {w(f'xor i1 {is_single}, true')}")
        width = w(f"sub {key} {now.ceiling}, {now.floor}")
        half = w(f"add {key} {now.floor}, {w(f'lshr {key} {width}, 1')}")
        for step, bound, halved in (("sub", now.floor, now.floor), ("add", now.ceiling, half)):
            end = w(f"{step} i64 {middle}, {reach}")
            sampled = w.load(key, self.sample, w.least(end, SAMPLED_KEYS - 1))
            pivot = self._select(w(f"icmp ult i64 {end}, {SAMPLED_KEYS}"), key, sampled, bound)
            ends.append(self._select(missed, key, bound, self._select(halves, key, halved, pivot)))
        return ends[0], ends[1]

    def _filter(self, now: _Candidates, low: str, high: str, copy: str) -> list[str]:
        """Copy the keys from `low` to `high`. Gives how many are below those, and how many those are."""
        w, lows, highs = self.w, self.splat(self.key, low), self.splat(self.key, high)

        def keep(keys: str, _: str, inside: str, counts: Sequence[str]) -> list[str]:
            is_below = self.both(self._compare("ult", keys, lows), inside)
            is_kept = w(f"xor {self.of('i1')} {self.both(self._compare('ule', keys, highs), inside)}, {is_below}")
            below = w(f"add i64 {counts[0]}, {self.count(is_below)}")
            return [below, self.append(self.key, copy, counts[1], keys, is_kept)]

        return self._sweep(now.keys, now.size, keep, 2)

    def _wanted(self, found: _Candidates, rank: str) -> tuple[str, str]:
        """The key of this rank, and how many equal ones come before it."""
        w = self.w
        ties = w(f"sub i64 {rank}, {found.first_rank}")
        key = w.load(self.key, self.sample, w.least(ties, SAMPLED_KEYS - 1))
        wanted = self.splat(self.key, key)
        for start in range(0, SAMPLED_KEYS, self.lanes):
            ties = w(f"sub i64 {ties}, {self.count(self._compare('ult', self._load(self.sample, start), wanted))}")
        return key, ties

    def _position(self, key: str, ties: str) -> str:
        """Of `key` in the row, after that many equal ones. Whole vectors are skipped first."""
        w, wanted = self.w, self.splat(self.key, key)
        with w.loop(("i64", "0"), ("i64", ties)) as loop:
            start, ties = loop.values
            loop.leave_unless(w(f"icmp sle i64 {start}, {self.length - self.lanes}"))
            left = w(f"sub i64 {ties}, {self.count(self._compare('eq', self._load(self.keys, start), wanted))}")
            loop.leave_unless(w(f"icmp sge i64 {left}, 0"))
            loop.values[:] = w(f"add i64 {start}, {self.lanes}"), left
        with w.loop(("i64", start), ("i64", ties)) as loop:
            position, ties = loop.values
            is_equal = w(f"icmp eq {self.key} {w.load(self.key, self.keys, position)}, {key}")
            left = w(f"sub i64 {ties}, {w(f'zext i1 {is_equal} to i64')}")
            loop.values[:], loop.again = [w(f"add i64 {position}, 1"), left], w(f"icmp sge i64 {left}, 0")
        return position

    def _sweep(self, keys: str, length: str, visit: Visit, counts: int) -> list[str]:
        """Visit a row of at least one whole vector. The last vector overlaps the one before it."""
        w, lanes, integers = self.w, self.lanes, self.of("i32")
        first = f"<{', '.join(f'i32 {n}' for n in range(lanes))}>"
        whole, last = w(f"and i64 {length}, {-lanes}"), w(f"sub i64 {length}, {lanes}")
        with w.loop(("i64", "0"), (integers, first), *[("i64", "0")] * counts) as loop:
            start, positions, *totals = loop.values
            totals = visit(self._load(keys, start), positions, "", totals)
            following = w(f"add i64 {start}, {lanes}")
            loop.values[:] = [following, w(f"add {integers} {positions}, splat (i32 {lanes})"), *totals]
            loop.again = w(f"icmp ne i64 {following}, {whole}")
        ends = [self.splat("i32", w(f"trunc i64 {end} to i32")) for end in (last, whole)]
        positions = w(f"add {integers} {first}, {ends[0]}")
        return visit(self._load(keys, last), positions, w(f"icmp sge {integers} {positions}, {ends[1]}"), totals)

    def _load(self, row: str, start: object) -> str:
        return self.w(f"load {self.of(self.key)}, ptr {self.w.element(self.key, row, start)}, align 4")

    def _compare(self, predicate: str, x: str, y: str) -> str:
        return self.w(f"icmp {predicate} {self.of(self.key)} {x}, {y}")

    def _select(self, condition: str, type: str, x: object, y: object) -> str:
        return self.w(f"select i1 {condition}, {type} {x}, {type} {y}")

    def _either(self, condition: str, x: _Candidates, y: _Candidates) -> _Candidates:
        return _Candidates(*(self._select(condition, *own) for own in zip(self.types, x, y)))
