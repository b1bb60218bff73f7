"""Expressions as LLVM instructions. Each is computed once, in the outermost loop that can."""

from collections.abc import Hashable, Sequence

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.loop import Across, Active, Horizontal, Register, Reload, Shuffle, UnlessRare
from murni.compiler.cpu.ir.math import expanded
from murni.compiler.cpu.ir.nodes import (
    Affine,
    Apply,
    AsIndex,
    AsValue,
    Axis,
    Clamp,
    Constant,
    Division,
    Dot,
    Index,
    Lane,
    Load,
    Mod,
    Node,
    Value,
)
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.llvm.instructions import Instructions, element_type, lane_mask, literal
from murni.compiler.cpu.target import Target
from murni.core import dtypes


class Scope:
    """The body of one loop, or one statement, and the values that have been computed in it."""

    def __init__(self, builder: Builder, depth: int) -> None:
        self.builder, self.depth = builder.here(), depth
        self.known: dict[Hashable, str] = {}


class ExpressionWriter:
    """Buffers are the function's parameters, by their names, and the counters of enclosing loops are %c0, %c1, ..."""

    def __init__(self, builder: Builder, target: Target, lanes: int, counters: Sequence[Axis]) -> None:
        self.builder, self.target, self.lanes = builder, target, lanes
        self.scopes = [Scope(builder, 0)]
        self.scopes[0].known.update({counter: f"%c{number}" for number, counter in enumerate(counters)})
        self.depths: dict[Node, int] = {}  # Of the counters of the open loops.
        self.deepest: dict[frozenset[Node], int] = {}  # For each set of variables so far. -1 is the statement.
        self.statement = Scope(builder, 0)  # For values that depend on a register.
        self.registers: dict[Node, str] = {}

    def load(self, x: Load | Reload, build: Instructions) -> str:
        raise NotImplementedError

    def open_scope(self, counter: Axis, value: str) -> None:
        self.depths[counter] = len(self.scopes)
        self.scopes.append(inner := Scope(self.builder, len(self.scopes)))
        inner.known[counter] = value
        self.deepest.clear()

    def scope_of(self, x: Node) -> Scope:
        depth = self.deepest.get(x.axes)
        if depth is None:
            depths = [-1 if type(axis) is Register else self.depths.get(axis, 0) for axis in x.axes]
            depth = self.deepest[x.axes] = -1 if -1 in depths else max(depths, default=0)
        return self.statement if depth < 0 else self.scopes[depth]

    def instructions(self, scope: Scope, vector: bool) -> Instructions:
        return Instructions(scope.builder, self.lanes if vector else 1, self.target.has_fma)

    def element(self, x: Node) -> str:
        if isinstance(x, Value):
            return element_type(x.dtype)
        return element_type(ex.holder(x.low, x.high)) if x.vector else "i64"  # Vectors are as narrow as they can be.

    def operand(self, x: Node, vector: bool) -> str:
        """`x`, repeated across the lanes if a vector is wanted and it is a scalar."""
        if x.vector or not vector:
            return self.value(x)
        element, scope = self.element(x), self.scope_of(x)
        if type(x) is Constant:
            return f"splat ({element} {self.value(x)})"
        if (x, "splat") not in scope.known:
            value, build = self.value(x), self.instructions(scope, True)
            first = build.write(f"insertelement {build.of(element)} poison, {element} {value}, i32 0")
            mask = f"{build.of('i32')} zeroinitializer"
            scope.known[x, "splat"] = build.write(
                f"shufflevector {build.of(element)} {first}, {build.of(element)} poison, {mask}"
            )
        return scope.known[x, "splat"]

    def value(self, x: Node) -> str:
        if type(x) is Constant:
            return literal(x.bits, x.dtype)
        if type(x) is Register:
            return self.registers[x]
        scope = self.scope_of(x)
        if x not in scope.known:
            if isinstance(x, Value) and (simpler := expanded(x, self.target, self.lanes)) is not None:
                scope.known[x] = self.operand(simpler, x.vector)
            else:
                self.prepare(x)
                build = self.instructions(scope, x.vector)
                scope.known[x] = self.compute(x, build, scope) if isinstance(x, Value) else self.index(x, build)
        return scope.known[x]

    def prepare(self, x: Node) -> None:
        """Compute the arithmetic under `x` from the bottom up, as it may be too deep for recursion."""
        pending = [(arg, False) for arg in x.args]
        while pending:
            arg, ready = pending.pop()
            if ready:
                self.value(arg)
            elif (
                isinstance(arg, Value) and type(arg) not in (Constant, Register) and arg not in self.scope_of(arg).known
            ):
                pending.append((arg, True))
                pending += [(inner, False) for inner in arg.args if isinstance(inner, Value)]

    def resized(self, x: Node, build: Instructions, element: str, signed: bool = True) -> str:
        own = self.element(x)
        return build.resize(self.operand(x, build.lanes > 1), int(own[1:]), int(element[1:]), signed)

    def index(self, x: Node, build: Instructions) -> str:
        element = self.element(x)
        match x:
            case Affine(atoms=()):
                return str(x.constant)
            case Affine():
                (rest, atom, scale), type = self.peel(x), build.of(element)
                term = self.resized(atom, build, element)
                term = term if scale == 1 else build.write(f"mul {type} {term}, {build.repeated(element, scale)}")
                if rest is ex.index(0):
                    return term
                return build.write(f"add {type} {self.resized(rest, build, element)}, {term}")
            case Lane():
                return f"<{', '.join(f'i32 {n}' for n in range(self.lanes))}>"
            case AsIndex():
                return self.resized(x.value, build, element, x.value.dtype.kind == "i")
            case Clamp():
                dtype = dtypes.int64 if element == "i64" else ex.holder(x.operand.low, x.operand.high)
                result = self.resized(x.operand, build, element_type(dtype))
                result = build.intrinsic("smax", dtype, result, build.number(x.low, dtype))
                result = build.intrinsic("smin", dtype, result, build.number(x.high, dtype))
                return build.resize(result, 8 * dtype.itemsize, int(element[1:]), True)
        assert isinstance(x, Division), f"{x} has no value here."
        inner, divisor = x.dividend, x.divisor
        lift = max(0, -(inner.low // divisor))  # Unsigned division floors; signed does not.
        dtype = dtypes.int64 if element == "i64" else ex.holder(inner.low, max(inner.high + lift * divisor, divisor))
        result, wide = self.resized(inner, build, element_type(dtype)), build.type(dtype)
        if lift:
            result = build.write(f"add {wide} {result}, {build.number(lift * divisor, dtype)}")
        result = build.write(
            f"{'urem' if isinstance(x, Mod) else 'udiv'} {wide} {result}, {build.number(divisor, dtype)}"
        )
        if lift and not isinstance(x, Mod):
            result = build.write(f"sub {wide} {result}, {build.number(lift, dtype)}")
        return build.resize(result, 8 * dtype.itemsize, int(element[1:]), True)

    def peel(self, x: Index) -> tuple[Index, Index, int]:
        """A sum as (the rest, its innermost atom, that atom's scale), so that the rest is computed further out."""
        atom, scale = max(x.terms, key=lambda term: (term[0].vector, self.scope_of(term[0]).depth))
        return x.without(atom), atom, scale

    def address(self, buffer: Buffer, offset: Index) -> str:
        if offset is ex.index(0):
            return f"%{buffer}"
        scope = self.scope_of(offset)
        if (buffer, offset) not in scope.known:
            if offset.constant:
                base, step = self.address(buffer, offset - offset.constant), str(offset.constant)
            else:
                rest, atom, scale = self.peel(offset)
                base, step = self.address(buffer, rest), self.value(atom * scale)
            scope.known[buffer, offset] = scope.builder.element(element_type(buffer.dtype, in_memory=True), base, step)
        return scope.known[buffer, offset]

    def compute(self, x: Value, build: Instructions, scope: Scope) -> str:
        match x:
            case Apply():
                last = x.operands[-1]
                plain = type(last) is Constant and last.scalar == last.scalar
                operands = [self.operand(arg, x.vector) for arg in x.operands]
                if x.op is Opcode.SELECT:
                    return build.select(operands[0], build.type(x.dtype), *operands[1:])
                return build.operation(x.op, x.operands[0].dtype, x.dtype, operands, plain)
            case Load() | Reload():
                return self.load(x, build)
            case AsValue():
                return self.resized(x.index, build, element_type(x.dtype))
            case Dot():
                return build.dot(x.instruction, *(self.operand(arg, True) for arg in x.operands))
            case Shuffle():
                return build.shuffle(build.type(x.dtype), self.value(x.args[0]), self.value(x.args[1]), x.pattern)
            case Across():
                return self.value(x.operand)
            case Active():
                return lane_mask(x.lane.extent, self.lanes)
            case Horizontal():
                return self.horizontal(x, scope)
        assert isinstance(x, UnlessRare)
        return build.unless_rare(x.op, x.dtype, *(self.operand(arg, x.vector) for arg in x.args))

    def horizontal(self, x: Horizontal, scope: Scope) -> str:
        """Combine the lanes by halves, in a fixed order."""
        value, build, element = self.operand(x.operand, True), self.instructions(scope, True), element_type(x.dtype)
        while (width := build.lanes) > 2:
            type, build = build.of(element), build.with_lanes(width // 2)
            halves = [build.shuffle(type, value, "poison", range(n, n + width // 2)) for n in (0, width // 2)]
            value = build.operation(x.op, x.dtype, x.dtype, halves, False)
        pair = [build.write(f"extractelement {build.of(element)} {value}, i32 {n}") for n in (0, 1)]
        return build.with_lanes(1).operation(x.op, x.dtype, x.dtype, pair, False)
