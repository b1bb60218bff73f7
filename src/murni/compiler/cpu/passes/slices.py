"""Whether several nests split into independent slices, as the columns of a tile or the examples of a loop do.

They do if each has an axis that alone decides the same digit, `offset // stride % count`, of every access to a buffer
that any of them writes. Here it is `b`, with a stride of 1 in `t1` and of 3 in `t2`:

    for k < 3, b < 100: t1[100*k + b] = in0[k]
    for n < 300: t2[n] = t1[100 * (n % 3) + n // 3]
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import flat_index, normalised
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Access, Mode, Nest
from murni.compiler.cpu.ir.nodes import Apply, Axis, Bounds, Index, Value, affine
from murni.compiler.cpu.ir.opcodes import Opcode


class Slices:
    """`follow` finds them, from one axis of one nest. Nests that it does not reach are the same for every slice."""

    def __init__(
        self,
        nests: Sequence[Nest],
        count: int,
        swaps: Sequence[tuple[Buffer, Buffer]] = (),
        flags: Collection[Buffer] = (),
        ignored: Collection[Buffer] = (),
    ) -> None:
        """Swapped buffers are sliced alike. Each slice may have its own `flags`, reduced over itself alone.

        The `ignored` buffers are written in one place and not read, so any slices of that nest are independent.
        """
        self.count, self.flags = count, flags
        self.partners: dict[Buffer, list[Buffer]] = defaultdict(list)
        for carry, new in swaps:
            self.partners[carry].append(new)
            self.partners[new].append(carry)
        self.written = set(self.partners).union(*(nest.writes for nest in nests)).difference(ignored)
        self.users: dict[Buffer, list[Nest]] = defaultdict(list)
        for nest in nests:
            for buffer in self.written.intersection(nest.reads | nest.writes):
                self.users[buffer].append(nest)
        self.strides: dict[Buffer, int] = {}
        self.axes: dict[Nest, tuple[Nest, Axis]] = {}  # Each nest, split so that one axis counts the slices.

    def follow(self, nest: Nest, sliced: tuple[Nest, Axis]) -> bool:
        """Slice `nest` in this way, and all that it shares memory with. False if that cannot be done."""
        self.axes[nest], pending = sliced, [nest]
        while pending:
            split, axis = self.axes[pending.pop()]
            sums = (out for out in split.outputs if out.mode is not Mode.STORE)
            if axis in split.serial and not all(out.buffer in self.flags for out in sums):
                return False
            for access in split.accesses:
                if access.buffer not in self.written or access.buffer in self.flags:
                    continue
                if axis not in access.offset.axes and not access.writes:
                    continue  # `is_sound` sees whether the buffer is the same for every slice.
                stride = dict(access.offset.terms).get(axis, 0)
                if stride <= 0 or _around(access, axis) is None or not self._fix(access.buffer, stride, pending):
                    return False
        return True

    def include(self, nest: Nest) -> bool:
        """Slice a nest that shares no written memory with those so far, along an axis that divides evenly."""
        scales = dict((offset := nest.outputs[0].offset).terms)
        suited = (a for a in nest.parallel_axes if a.extent % self.count == 0 and scales.get(a, 0) > 0)
        axis = min(suited, key=lambda axis: axis.extent != self.count, default=None)
        found = axis and _exposed(nest, offset, scales[axis] * axis.extent // self.count, self.count)
        return self.follow(nest, found) if found else False

    def _fix(self, buffer: Buffer, stride: int, pending: list[Nest]) -> bool:
        if buffer in self.strides:
            return self.strides[buffer] == stride
        if buffer.size % (stride * self.count):
            return False
        self.strides[buffer] = stride
        for nest in (nest for nest in self.users[buffer] if nest not in self.axes):
            offset = next(access.offset for access in nest.accesses if access.buffer is buffer)
            if (found := _exposed(nest, offset, stride, self.count)) is None:
                return False
            self.axes[nest] = found
            pending.append(nest)
        return all(self._fix(other, stride, pending) for other in self.partners.get(buffer, ()))

    def is_sound(self) -> bool:
        return all(
            axis in access.offset.axes
            for nest, axis in self.axes.values()
            for access in nest.accesses
            if access.buffer in self.strides
        )

    def compact_size(self, buffer: Buffer, height: int) -> int:
        """Of a private buffer for this many slices."""
        return buffer.size // self.count * height if buffer in self.strides else buffer.size

    def part(self, nest: Nest, start: Index, length: int, height: int, private: Mapping[Buffer, Buffer]) -> Nest:
        """What `nest` does for `length` slices. `private` buffers hold only `height` slices, from `start` on."""
        if nest not in self.axes:
            return nest.renamed(lambda buffer: private.get(buffer, buffer))
        nest, axis = self.axes[nest]
        local = ex.axis("slice", length)

        def move(buffer: Buffer, offset: Index, guard: Value | None) -> tuple[Buffer, Index]:
            if buffer not in private or buffer not in self.strides:
                return private.get(buffer, buffer), offset
            around = _around(Access(buffer, offset, False, guard), axis)
            assert around is not None
            stride = self.strides[buffer]
            return private[buffer], around[0] * (stride * height) + local * stride + around[1]

        if any(access.buffer in private for access in nest.accesses):
            nest = nest.moved(move)
        axes = [local if other is axis else other for other in nest.axes]
        serial = [*nest.serial, local] if axis in nest.serial else nest.serial
        return normalised(nest.reindexed(axes, serial, {axis: start + local}))


def _exposed(nest: Nest, offset: Index, stride: int, count: int) -> tuple[Nest, Axis] | None:
    """`nest` with an axis split, if need be, so that one of the pieces is this digit of `offset`."""
    for axis, scale in offset.terms:
        is_own = type(axis) is Axis and axis in nest.axes and scale > 0
        if is_own and stride % scale == 0 and scale * axis.extent % (stride * count) == 0:
            assert type(axis) is Axis
            if axis.extent == count:
                return nest, axis
            extents = [scale * axis.extent // (stride * count), count, stride // scale]
            digit = Axis(axis.name, count)
            pieces = [ex.axis(f"{axis.name}o", extents[0]), digit, ex.axis(f"{axis.name}i", extents[2])]
            axes = [new for old in nest.axes for new in (pieces if old is axis else [old])]
            serial = [*nest.serial, *pieces] if axis in nest.serial else nest.serial
            return nest.reindexed(axes, serial, {axis: flat_index(pieces, extents)}), digit
    return None


def _around(access: Access, axis: Axis) -> tuple[Index, Index] | None:
    """(outer, inner) with offset = (outer * extent + axis) * stride + inner, if 0 <= inner < stride where it counts."""
    stride = dict(access.offset.terms)[axis]
    span, rest = stride * axis.extent, access.offset - axis * stride
    outer = affine([(atom, scale // span) for atom, scale in rest.terms if scale % span == 0])
    low, high = _bounds(inner := rest - outer * span, access.guard)
    carry = low // span
    return (outer + carry, inner - carry * span) if high - carry * span < stride else None


def _bounds(x: Index, guard: Value | None) -> Bounds:
    """Of `x` where `guard` holds. For `x = 3*i + j - 1` under `1 <= j` and `j < 3`, it is `3*i` plus 0 to 1.

    The guard bounds some sums of atoms. Each in turn is taken out of `x`, if its bounds are tighter than its atoms'.
    """
    known: dict[Index, Bounds] = {}
    for gap in _gaps(guard) if guard else ():
        if not (terms := [*gap.terms]):
            continue
        is_rising = terms[0][1] > 0
        own = (gap - gap.constant) * (1 if is_rising else -1)
        low, high = known.get(own, (own.low, own.high))
        known[own] = (max(low, -gap.constant), high) if is_rising else (low, min(high, gap.constant))
    low = high = 0
    for own, bounds in known.items():
        atom, scale = next(iter(own.terms))
        factor = dict(x.terms).get(atom, 0) // scale
        rest, ends = x - own * factor, sorted(end * factor for end in bounds)
        if rest.high - rest.low + ends[1] - ends[0] < x.high - x.low:
            x, low, high = rest, low + ends[0], high + ends[1]
    return low + x.low, high + x.high


def _gaps(guard: Value) -> Iterator[Index]:
    """Indices that are not negative where `guard` holds."""
    if type(guard) is Apply and guard.op is Opcode.AND:
        for operand in guard.operands:
            yield from _gaps(operand)
    elif type(guard) is Apply and guard.op in (Opcode.LE, Opcode.LT) and guard.operands[0].dtype.kind == "i":
        smaller, larger = map(ex.as_index, guard.operands)
        yield larger - smaller - int(guard.op is Opcode.LT)
