"""Writing one LLVM function as text. Every loop and branch of the back end is written here."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence

Typed = tuple[str, str]  # An LLVM type, and a value of it.

UNLIKELY = '!0 = !{!"branch_weights", i32 1, i32 1000}'  # A module that uses a builder must have this line.


class OpenLoop:
    """A loop whose body is being written. `values` are its state; the body replaces those that change."""

    def __init__(self, builder: "Builder", name: str, values: list[str]) -> None:
        self._builder, self._name, self.values = builder, name, values
        self.index = ""  # For a counted loop.
        self.again = "true"  # Whether another step follows this one.

    def leave_unless(self, condition: str) -> None:
        label = self._builder.label()
        self._builder.lines += [f"br i1 {condition}, label %{label}, label %{self._name}.end", f"{label}:"]


class Builder:
    """Calling it with an instruction appends that, and gives the name of its result.

    A function that can fail takes the call's frame as `%frame`, and then ends with `failure`. Its results are
    incomplete, so its callers fail too.
    """

    def __init__(self, declarations: set[str], failure: str = "ret i32 1") -> None:
        self.declarations, self.failure = declarations, failure
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def __call__(self, instruction: str) -> str:
        self.lines.append(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def label(self) -> str:
        return f"L{next(self._numbers)}"

    def here(self) -> "Builder":
        """A builder that keeps writing at this depth, ahead of any loop that is still open, and so hoists."""
        twin = Builder(self.declarations, self.failure)
        twin.lines, twin._numbers = self.lines, self._numbers
        return twin

    def call(self, result: str, name: str, arguments: Sequence[Typed]) -> str:
        """Of a function that another module may hold."""
        self.declarations.add(f"declare {result} @{name}({', '.join(t.split(' align')[0] for t, _ in arguments)})")
        instruction = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self(instruction)
        self.do(instruction)
        return ""

    def element(self, type: str, base: str, index: object) -> str:
        return self(f"getelementptr {type}, ptr {base}, i64 {index}")

    def load(self, type: str, base: str, index: object, align: int = 4) -> str:
        return self(f"load {type}, ptr {self.element(type, base, index)}, align {align}")

    def store(self, type: str, base: str, index: object, value: object, align: int = 4) -> None:
        self.do(f"store {type} {value}, ptr {self.element(type, base, index)}, align {align}")

    def least(self, x: object, y: object) -> str:
        return self(f"call i64 @llvm.umin.i64(i64 {x}, i64 {y})")

    @contextlib.contextmanager
    def loop(self, *state: Typed) -> Iterator[OpenLoop]:
        """It ends by `leave_unless`, or when `again` is false."""
        name, outer = self.label(), self.lines
        phis = [f"%{name}.{number}" for number in range(len(state))]
        self.lines = []
        yield (loop := OpenLoop(self, name, [*phis]))
        body, self.lines = self.lines, outer
        outer += [f"br label %{name}.pre", f"{name}.pre:", f"br label %{name}", f"{name}:"]
        for phi, (type, first), following in zip(phis, state, loop.values, strict=True):
            outer.append(f"{phi} = phi {type} [{first}, %{name}.pre], [{following}, %{name}.latch]")
        outer += [*body, f"br label %{name}.latch", f"{name}.latch:"]
        outer += [f"br i1 {loop.again}, label %{name}, label %{name}.end", f"{name}.end:"]

    @contextlib.contextmanager
    def counted(self, stop: object, *state: Typed, start: object = 0, strip: int = 0) -> Iterator[OpenLoop]:
        """From `start`, which must be below `stop`. With a `strip`, it looks for Ctrl-C after that many steps."""
        with self.loop(("i64", str(start)), *state) as loop:
            index = loop.values.pop(0)
            if strip:
                following = self.least(self(f"add i64 {index}, {strip}"), stop)
                with self.counted(following, *zip((t for t, _ in state), loop.values), start=index) as inner:
                    yield inner
                loop.values = [following, *inner.values]
                self.look()
            else:
                inner = copy.copy(loop)
                inner.index = index
                yield inner
                loop.values = [following := self(f"add nuw nsw i64 {index}, 1"), *inner.values]
            loop.again = self(f"icmp ne i64 {following}, {stop}")

    @contextlib.contextmanager
    def each(self, stop: object, start: object = 0, strip: int = 0) -> Iterator[str]:
        """The index of a counted loop with no state, which may take no step."""
        with self.when(self(f"icmp slt i64 {start}, {stop}")), self.counted(stop, start=start, strip=strip) as loop:
            yield loop.index

    @contextlib.contextmanager
    def when(self, condition: str, unlikely: bool = False) -> Iterator[str]:
        """Gives the label of the block that the skipping path comes from, for a `phi`."""
        name, outer, weights = self.label(), self.lines, ", !prof !0" if unlikely else ""
        self.lines = []
        yield name
        body, self.lines = self.lines, outer
        outer += [f"br label %{name}", f"{name}:", f"br i1 {condition}, label %{name}.then, label %{name}.end{weights}"]
        outer += [
            f"{name}.then:",
            *body,
            f"br label %{name}.last",
            f"{name}.last:",
            f"br label %{name}.end",
            f"{name}.end:",
        ]

    def merged(self, when: str, type: str, skipped: str, taken: str) -> str:
        """Right after a `when`: one of two values, by whether its block ran."""
        return self(f"phi {type} [{skipped}, %{when}], [{taken}, %{when}.last]")

    def cases(self, selector: str, count: int) -> Iterator[int]:
        """The number of each case of an i32, while its block is being written."""
        name = self.label()
        labels = " ".join(f"i32 {number}, label %{name}.{number}" for number in range(1, count))
        self.do(f"switch i32 {selector}, label %{name}.0 [{labels}]")
        for number in range(count):
            self.do(f"{name}.{number}:")
            yield number
            self.do(f"br label %{name}.end")
        self.do(f"{name}.end:")

    def check(self, status: str) -> None:
        """Fail if an i32 is not zero."""
        name, failed = self.label(), self(f"icmp ne i32 {status}, 0")
        self.lines += [f"br i1 {failed}, label %{name}.failed, label %{name}, !prof !0", f"{name}.failed:"]
        self.lines += [self.failure, f"{name}:"]

    def look(self) -> None:
        """Fail after Ctrl-C. A look reads the clock at most, and Python is asked a few times a second."""
        self.check(self.call("i32", "murni_interrupted", [("ptr", "%frame")]))
