"""Masks and compaction, for the routines that keep some lanes of each vector."""

from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.target import Target


class Vectors:
    def __init__(self, w: Builder, lanes: int, target: Target) -> None:
        self.w, self.lanes, self.target = w, lanes, target

    def append(self, element: str, row: str, count: str, values: str, mask: str) -> str:
        """Store the chosen lanes after `count` elements, and anything after them. Gives the new count."""
        w, type = self.w, self.of(element)
        if self.target.has_avx512:
            name = f"llvm.experimental.vector.compress.v{self.lanes}{element}"
            packed = w(f"call {type} @{name}({type} {values}, {self.of('i1')} {mask}, {type} {values})")
        else:
            packed = self._permuted(element, values, mask)
        w.do(f"store {type} {packed}, ptr {w.element(element, row, count)}, align 4")
        return w(f"add i64 {count}, {self.count(mask)}")

    def _permuted(self, element: str, values: str, mask: str) -> str:
        """With the chosen lanes first. A table holds their numbers for each mask, in four bits each."""
        w, type, lanes = self.w, self.of(element), range(self.lanes)
        chosen = ([lane for lane in lanes if bits >> lane & 1] for bits in range(1 << self.lanes))
        rows = ", ".join(f"i32 {sum(lane << 4 * n for n, lane in enumerate(own))}" for own in chosen)
        w.declarations.add(f"@chosen{self.lanes} = private unnamed_addr constant [{1 << self.lanes} x i32] [{rows}]")
        row = self.splat("i32", w.load("i32", f"@chosen{self.lanes}", self._bits(mask)))
        picks = w(f"lshr {self.of('i32')} {row}, <{', '.join(f'i32 {4 * n}' for n in lanes)}>")
        picks, result = w(f"and {self.of('i32')} {picks}, splat (i32 {self.lanes - 1})"), "poison"
        for lane in lanes:  # LLVM makes one permutation of these.
            pick = w(f"extractelement {self.of('i32')} {picks}, i32 {lane}")
            value = w(f"extractelement {type} {values}, i32 {pick}")
            result = w(f"insertelement {type} {result}, {element} {value}, i32 {lane}")
        return result

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def splat(self, element: str, value: str) -> str:
        first = self.w(f"insertelement {(type := self.of(element))} poison, {element} {value}, i32 0")
        return self.w(f"shufflevector {type} {first}, {type} poison, {self.of('i32')} zeroinitializer")

    def both(self, mask: str, other: str) -> str:
        return self.w(f"and {self.of('i1')} {mask}, {other}") if other else mask

    def _bits(self, mask: str) -> str:
        bits = self.w(f"bitcast {self.of('i1')} {mask} to i{self.lanes}")
        return self.w(f"zext i{self.lanes} {bits} to i64")

    def count(self, mask: str) -> str:
        return self.w(f"call i64 @llvm.ctpop.i64(i64 {self._bits(mask)})")
