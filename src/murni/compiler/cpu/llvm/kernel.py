"""From the loop IR of one nest to one LLVM function. Each expression is computed in the outermost loop that can."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.expr import Node
from murni.compiler.cpu.ir.loop import Assign, For, Prefetch, Statement, Store, Write, lane_of
from murni.compiler.cpu.ir.math import expanded
from murni.compiler.cpu.llvm.instructions import Instructions, element_type, literal
from murni.compiler.cpu.llvm.interrupts import look
from murni.compiler.cpu.schedule.choices import SHUFFLED_STRIDE, is_spread
from murni.compiler.cpu.target import Target
from murni.core import dtypes

_NEARBY = 1024  # Elements


class _Scope:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.known: dict[Any, str] = {}


class FunctionWriter:
    """Buffers are the parameters %p0, %p1, ...; the counters of enclosing loops are %c0, %c1, ..."""

    def __init__(
        self, target: Target, lanes: int, counters: Sequence[Node], declarations: set[str], look_steps: int | None
    ) -> None:
        self.target, self.lanes, self.declarations, self.look_steps = target, lanes, declarations, look_steps
        self.scopes = [_Scope([])]
        self.scopes[0].known.update({counter: f"%c{number}" for number, counter in enumerate(counters)})
        self.depths: dict[Node, int] = {}
        self.statement = _Scope(self.scopes[0].lines)  # For values that depend on a register.
        self.registers: dict[Node, str] = {}
        self.numbers = itertools.count()

    def body(self, statements: Sequence[Statement]) -> list[str]:
        self.run(statements)
        return self.scopes[0].lines

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.statement = _Scope(self.scopes[-1].lines)
            if isinstance(statement, For):
                self.loop(statement)
            elif isinstance(statement, Assign):
                self.registers[statement.register] = self.operand(statement.value, statement.register.vector)
            elif isinstance(statement, Prefetch):
                arguments = [
                    ("ptr", self.address(*statement[:2])),
                    *(("i32", str(n)) for n in (0, statement.nearness, 1)),
                ]
                self.builder(self.scopes[-1], False).call("void", "llvm.prefetch.p0", arguments)
            else:
                self.store(statement)

    def loop(self, loop: For) -> None:
        name, carried = (
            f"L{next(self.numbers)}",
            [r for r in dict.fromkeys(_assigned(loop.body)) if r in self.registers],
        )
        initial = [self.registers[register] for register in carried]
        self.registers.update({register: f"%{name}.{number}" for number, register in enumerate(carried)})
        self.depths[loop.counter] = len(self.scopes)
        self.scopes.append(inner := _Scope([]))
        inner.known[loop.counter] = f"%{name}.i"
        self.run(loop.body)
        self.scopes.pop()
        lines = self.scopes[-1].lines
        phis = [("i", "i64", "0", f"%{name}.next")] + [
            (str(number), self.builder(inner, r.vector).type(r.dtype), first, self.registers[r])
            for number, (r, first) in enumerate(zip(carried, initial))
        ]
        extent, strip = loop.counter.extent, 0
        if self.look_steps and _steps([loop]) > self.look_steps:  # It runs in strips, with a look after each.
            strip = max(1, self.look_steps // _steps(loop.body))
            lines += [f"br label %{name}.top", f"{name}.top:"]
        lines += [f"br label %{name}.pre", f"{name}.pre:"]
        if strip:
            lines += [f"%{name}.{x}.0 = phi {t} [{a}, %{name}.top], [{b}, %{name}.on]" for x, t, a, b in phis]
            lines.append(f"%{name}.far = add i64 %{name}.i.0, {strip}")
            lines.append(f"%{name}.limit = call i64 @llvm.umin.i64(i64 %{name}.far, i64 {extent})")
            phis = [(x, type, f"%{name}.{x}.0", last) for x, type, _, last in phis]
        lines += [f"br label %{name}", f"{name}:"]
        lines += [f"%{name}.{x} = phi {t} [{a}, %{name}.pre], [{b}, %{name}.latch]" for x, t, a, b in phis]
        lines += [
            *inner.lines,
            f"br label %{name}.latch",
            f"{name}.latch:",
            f"%{name}.next = add nuw nsw i64 %{name}.i, 1",
        ]
        lines.append(f"%{name}.more = icmp ne i64 %{name}.next, {f'%{name}.limit' if strip else extent}")
        lines += [f"br i1 %{name}.more, label %{name}, label %{name}.end", f"{name}.end:"]
        if strip:
            lines += [*look(f"{name}.on"), f"%{name}.again = icmp ne i64 %{name}.next, {extent}"]
            lines += [f"br i1 %{name}.again, label %{name}.pre, label %{name}.done", f"{name}.done:"]

    def scope_of(self, x: Node) -> _Scope:
        depth = 0
        for axis in x.axes:
            if axis.op == "register":
                return self.statement
            depth = max(depth, self.depths.get(axis, 0))
        return self.scopes[depth]

    def builder(self, scope: _Scope, vector: bool) -> Instructions:
        def write(text: str) -> str:
            name = f"%v{next(self.numbers)}"
            scope.lines.append(text if text.startswith(("store", "call void")) else f"{name} = {text}")
            return name

        return Instructions(write, self.declarations, self.lanes if vector else 1, self.target.has_fma)

    def element(self, x: Node) -> str:
        if x.dtype is None:  # Vectors of indices are as narrow as their bounds allow.
            return element_type(ex.holder(x.low, x.high)) if x.vector else "i64"
        return element_type(x.dtype)

    def operand(self, x: Node, vector: bool) -> str:
        """`x`, repeated across the lanes if a vector is wanted and it is a scalar."""
        if x.vector or not vector:
            return self.value(x)
        element, scope = self.element(x), self.scope_of(x)
        if x.op == "const":
            return f"splat ({element} {self.value(x)})"
        if (x, "splat") not in scope.known:
            value, build = self.value(x), self.builder(scope, True)
            first = build.write(f"insertelement {build.of(element)} poison, {element} {value}, i32 0")
            mask = f"{build.of('i32')} zeroinitializer"
            scope.known[x, "splat"] = build.write(
                f"shufflevector {build.of(element)} {first}, {build.of(element)} poison, {mask}"
            )
        return scope.known[x, "splat"]

    def value(self, x: Node) -> str:
        if x.op == "const":
            return literal(x.data, x.dtype)
        if x.op == "register":
            return self.registers[x]
        scope = self.scope_of(x)
        if x not in scope.known:
            if (simpler := expanded(x, self.target, self.lanes)) is not None:
                scope.known[x] = self.operand(simpler, x.vector)
            else:
                self.prepare(x)
                build = self.builder(scope, x.vector)
                scope.known[x] = self.index(x, build) if x.dtype is None else self.compute(x, build, scope)
        return scope.known[x]

    def prepare(self, x: Node) -> None:
        """Compute the arithmetic under `x` from the bottom up, as it may be too deep for recursion."""
        pending = [(arg, False) for arg in x.args]
        while pending:
            arg, ready = pending.pop()
            if ready:
                self.value(arg)
            elif arg.dtype is not None and arg.op not in ("const", "register") and arg not in self.scope_of(arg).known:
                pending += [(arg, True), *((inner, False) for inner in arg.args)]

    def resized(self, x: Node, build: Instructions, element: str, signed: bool = True) -> str:
        own = self.element(x)
        return build.resize(self.operand(x, build.lanes > 1), int(own[1:]), int(element[1:]), signed)

    def index(self, x: Node, build: Instructions) -> str:
        element = self.element(x)
        type = build.of(element)
        if x.op == "lane":
            return f"<{', '.join(f'i32 {n}' for n in range(self.lanes))}>"
        if x.op == "index":
            return self.resized(x.args[0], build, element, x.args[0].dtype.kind == "i")
        if x.op == "affine":
            if not x.args:
                return str(x.data[1])
            rest, atom, scale = self.peel(x)
            term = self.resized(atom, build, element)
            term = term if scale == 1 else build.write(f"mul {type} {term}, {build.repeated(element, scale)}")
            return (
                term if rest is ex.index(0) else build.write(f"add {type} {self.resized(rest, build, element)}, {term}")
            )
        inner = x.args[0]
        lift = 0 if x.op == "clamp" else max(0, -(inner.low // x.data))  # Unsigned division floors; signed does not.
        dtype = ex.holder(inner.low, inner.high + (lift and lift * x.data)) if x.vector else dtypes.int64
        dtype = dtypes.int64 if element == "i64" or (x.op != "clamp" and x.data >= 2**31) else dtype
        result, wide = self.resized(inner, build, element_type(dtype)), build.type(dtype)
        if x.op == "clamp":
            result = build.intrinsic("smax", dtype, result, build.number(x.data[0], dtype))
            result = build.intrinsic("smin", dtype, result, build.number(x.data[1], dtype))
        else:
            result = build.write(f"add {wide} {result}, {build.number(lift * x.data, dtype)}") if lift else result
            result = build.write(
                f"{'urem' if x.op == 'mod' else 'udiv'} {wide} {result}, {build.number(x.data, dtype)}"
            )
            result = (
                build.write(f"sub {wide} {result}, {build.number(lift, dtype)}") if lift and x.op != "mod" else result
            )
        return build.resize(result, 8 * dtype.itemsize, int(element[1:]), True)

    def peel(self, x: Node) -> tuple[Node, Node, int]:
        """A sum as (the rest, its innermost atom, that atom's scale), so that the rest is computed further out."""
        atom, scale = max(ex.terms(x), key=lambda term: (term[0].vector, self.scopes.index(self.scope_of(term[0]))))
        return x - atom * scale, atom, scale

    def address(self, buffer: Any, offset: Node) -> str:
        if offset is ex.index(0):
            return f"%{buffer}"
        scope = self.scope_of(offset)
        if (buffer, offset) not in scope.known:
            if constant := ex.offset_of(offset):
                base, step = self.address(buffer, offset - constant), str(constant)
            else:
                rest = self.peel(offset)[0]
                base, step = self.address(buffer, rest), self.value(offset - rest)
            element = element_type(buffer.dtype, in_memory=True)
            scope.known[buffer, offset] = self.builder(scope, False).write(
                f"getelementptr {element}, ptr {base}, i64 {step}"
            )
        return scope.known[buffer, offset]

    def compute(self, x: Node, build: Instructions, scope: _Scope) -> str:
        first = x.args[0]
        if x.op in ("load", "reload"):
            return self.load(x, build)
        if x.op == "value":
            return self.resized(first, build, element_type(x.dtype))
        if x.op == "across":
            return self.value(first)
        if x.op == "active":
            return self.lane_mask(first.extent, self.lanes)
        if x.op == "horizontal":
            return self.horizontal(x, scope)
        operands, type = [self.operand(arg, x.vector) for arg in x.args], build.type(x.dtype)
        match x.op:
            case "select":
                return build.select(operands[0], type, *operands[1:])
            case "convert":
                return build.convert(operands[0], first.dtype, x.dtype)
            case "bitcast":
                return build.write(f"bitcast {build.type(first.dtype)} {operands[0]} to {type}")
            case "shuffle":
                return build.shuffle(type, operands[0], operands[1], x.data)
            case "widen_float16":
                half = build.write(f"bitcast {build.of('i16')} {operands[0]} to {build.of('half')}")
                return build.write(f"fpext {build.of('half')} {half} to {type}")
            case "narrow_float16":
                half = build.write(f"fptrunc {build.of('float')} {operands[0]} to {build.of('half')}")
                return build.write(f"bitcast {build.of('half')} {half} to {type}")
            case "unless_rare":
                return self.unless_rare(x, build, scope, *operands)
        last = x.args[-1]
        plain = last.op == "const" and ex.constant_value(last) == ex.constant_value(last)
        return build.operation(x.op, first.dtype, operands, plain)

    def horizontal(self, x: Node, scope: _Scope) -> str:
        """Combine the lanes by halves, in a fixed order."""
        value, build, element = self.operand(x.args[0], True), self.builder(scope, True), element_type(x.dtype)
        while (width := build.lanes) > 2:
            type, build.lanes = build.of(element), width // 2
            halves = [build.shuffle(type, value, "poison", range(n, n + width // 2)) for n in (0, width // 2)]
            value = build.operation(x.data, x.dtype, halves, False)
        pair = [build.write(f"extractelement {build.of(element)} {value}, i32 {n}") for n in (0, 1)]
        return self.builder(scope, False).operation(x.data, x.dtype, pair, False)

    def unless_rare(self, x: Node, build: Instructions, scope: _Scope, rare: str, usual: str, *operands: str) -> str:
        """`usual`, except in lanes that are `rare`: those ask the C library, behind a branch."""
        name, type = f"R{next(self.numbers)}", build.type(x.dtype)
        taken = (
            build.call("i1", f"llvm.vector.reduce.or.{build.suffix('i1')}", [(build.of("i1"), rare)])
            if x.vector
            else rare
        )
        scope.lines += [
            f"br label %{name}",
            f"{name}:",
            f"br i1 {taken}, label %{name}.rare, label %{name}.end, !prof !0",
            f"{name}.rare:",
        ]
        mended = build.select(rare, type, build.library(x.data, x.dtype, operands), usual)
        scope.lines += [f"br label %{name}.end", f"{name}.end:"]
        return build.write(f"phi {type} [{usual}, %{name}], [{mended}, %{name}.rare]")

    @staticmethod
    def lane_mask(count: int, width: int) -> str:
        return f"<{', '.join(f'i1 {int(n < count)}' for n in range(width))}>"

    def mask(self, build: Instructions, lane: Node, guard: Node | None) -> str | None:
        active = self.lane_mask(lane.extent, self.lanes) if lane.extent < self.lanes else None
        if guard is None:
            return active
        allowed = self.operand(guard, True)
        return build.write(f"and {build.of('i1')} {allowed}, {active}") if active else allowed

    def pointers(self, build: Instructions, buffer: Any, offset: Node) -> tuple[str, str]:
        """One address for each lane."""
        varying = ex.affine([term for term in ex.terms(offset) if term[0].vector])
        base, element = self.address(buffer, offset - varying), element_type(buffer.dtype, in_memory=True)
        step = f"{build.of(self.element(varying))} {self.operand(varying, True)}"
        return f"{build.of('ptr')} align {buffer.dtype.itemsize}", build.write(
            f"getelementptr {element}, ptr {base}, {step}"
        )

    def load(self, x: Node, build: Instructions) -> str:
        buffer, offset, guard = x.data, x.args[0], x.args[1] if x.op == "load" and x.args[1:] else None
        element, align = element_type(buffer.dtype, in_memory=True), f"align {buffer.dtype.itemsize}"
        type = build.of(element)
        if not x.vector:
            address = self.address(buffer, offset)
            if guard:
                address = build.select(self.value(guard), "ptr", address, f"%{buffer}")
            result = build.write(f"load {type}, ptr {address}, {align}")
        else:
            step = ex.stride(offset, lane := lane_of(x))
            if step == 1 and x.op == "reload" and lane.extent < self.lanes:
                result = self.load_in_pieces(build, buffer, offset - lane, lane.extent)
            elif step == 1:
                first = offset - lane
                if guard and (first.low < -_NEARBY or first.high > buffer.size + _NEARBY):
                    # Even a masked load is very slow on an unmapped page, so one that reads nothing stays near.
                    first = ex.clamp(first, -self.lanes, buffer.size - 1)
                address, mask = self.address(buffer, first), self.mask(build, lane, guard)
                result = (
                    self.masked_load(build, element, (f"ptr {align}", address), mask)
                    if mask
                    else build.write(f"load {type}, ptr {address}, {align}")
                )
            elif step and abs(step) <= SHUFFLED_STRIDE and not guard:
                last, wide = lane.high * abs(step), self.builder(self.scope_of(x), True)
                wide.lanes = 1 << (self.lanes * abs(step) - 1).bit_length()
                address = self.address(buffer, offset - lane * step - last * (step < 0))
                row = self.masked_load(wide, element, (f"ptr {align}", address), self.lane_mask(last + 1, wide.lanes))
                picks = [min(n, lane.high) * step + last * (step < 0) for n in range(self.lanes)]
                result = build.shuffle(wide.of(element), row, "poison", picks)
            else:
                mask = self.mask(build, lane, guard) or "splat (i1 1)"
                result = self.masked_load(build, element, self.pointers(build, buffer, offset), mask)
        return build.write(f"icmp ne {type} {result}, zeroinitializer") if buffer.dtype == dtypes.bool_ else result

    def load_in_pieces(self, build: Instructions, buffer: Any, first: Node, lanes: int) -> str:
        element, result = element_type(buffer.dtype, in_memory=True), "zeroinitializer"
        for start, count in _pieces(lanes):
            type, address = f"<{count} x {element}>", self.address(buffer, first + start)
            piece = build.write(f"load {type}, ptr {address}, align {buffer.dtype.itemsize}")
            piece = build.shuffle(type, piece, "poison", [n % count for n in range(self.lanes)])
            picks = [n + self.lanes * (start <= n < start + count) for n in range(self.lanes)]
            result = build.shuffle(build.of(element), result, piece, picks)
        return result

    @staticmethod
    def masked_load(build: Instructions, element: str, address: tuple[str, str], mask: str) -> str:
        name = (
            f"load.{build.suffix(element)}.p0"
            if address[0].startswith("ptr")
            else f"gather.{build.suffix(element)}.{build.suffix('ptr')}"
        )
        return build.call(
            build.of(element),
            f"llvm.masked.{name}",
            [address, (build.of("i1"), mask), (build.of(element), "zeroinitializer")],
        )

    def store(self, statement: Store) -> None:
        values = [self.operand(write.value, write.offset.vector) for write in statement.writes]
        for write, value in zip(statement.writes, values):
            self.write(write, value)

    def write(self, write: Write, value: str) -> None:
        buffer, offset = write.buffer, write.offset
        build, element = self.builder(self.scopes[-1], offset.vector), element_type(buffer.dtype, in_memory=True)
        type, align = build.of(element), f"align {buffer.dtype.itemsize}"
        if buffer.dtype == dtypes.bool_:
            value = build.resize(value, 1, 8, False)
        if not offset.vector:
            build.write(f"store {type} {value}, ptr {self.address(buffer, offset)}, {align}")
            return
        step: Any = ex.stride(offset, lane := lane_of(offset))
        if is_spread(step, buffer.dtype, self.target):
            build.lanes = 1 << (self.lanes * step - 1).bit_length()
            spread = build.shuffle(type, value, "poison", [min(n // step, lane.high) for n in range(build.lanes)])
            mask = ", ".join(f"i1 {int(n % step == 0 and n // step < lane.extent)}" for n in range(build.lanes))
            where = f"ptr {align}", self.address(buffer, offset - lane * step)
            arguments = [(build.of(element), spread), where, (build.of("i1"), f"<{mask}>")]
            build.call("void", f"llvm.masked.store.{build.suffix(element)}.p0", arguments)
            return
        if step != 1:
            name, where = f"scatter.{build.suffix(element)}.{build.suffix('ptr')}", self.pointers(build, buffer, offset)
            mask = self.mask(build, lane, None) or "splat (i1 1)"
            build.call("void", f"llvm.masked.{name}", [(type, value), where, (build.of("i1"), mask)])
            return
        for start, count in _pieces(lane.extent):
            piece = value if count == self.lanes else build.shuffle(type, value, "poison", range(start, start + count))
            build.write(
                f"store <{count} x {element}> {piece}, ptr {self.address(buffer, offset - lane + start)}, {align}"
            )


def _pieces(lanes: int) -> Iterator[tuple[int, int]]:
    """(first lane, how many) for the powers of two that make up a vector, largest first.

    A masked store is slow on AMD's processors, and stalls a load that soon reads it or its neighbours.
    LLVM 22 also miscompiles a truncating one of one lane.
    """
    for bit in reversed(range(lanes.bit_length())):
        if lanes >> bit & 1:
            yield lanes >> bit + 1 << bit + 1, 1 << bit


def _steps(statements: Sequence[Statement]) -> int:
    """How many statements run, when these do."""
    return sum(s.counter.extent * _steps(s.body) if isinstance(s, For) else 1 for s in statements)


def _assigned(statements: Sequence[Statement]) -> Iterator[Node]:
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement.register
        elif isinstance(statement, For):
            yield from _assigned(statement.body)
