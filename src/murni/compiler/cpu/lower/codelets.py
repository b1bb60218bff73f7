"""The Fourier transform of a few values as straight-line arithmetic, which runs in registers.

[a, b]  ->  [a + b, a - b]
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.nodes import Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.primitives.short_fft import roots_of_unity


def _negative(x: Value) -> Value:
    return x.operands[0] if ex.is_a(x, Opcode.NEG) else ex.apply(Opcode.NEG, x)  # type: ignore[attr-defined]


def _plus(x: Value, factor: float, y: Value) -> Value:
    """x + factor * y"""
    if abs(factor) == 1:
        return ex.apply(Opcode.ADD if factor > 0 else Opcode.SUB, x, y)
    return ex.apply(Opcode.MULTIPLY_ADD, y, ex.constant(factor, y.dtype), x) if factor else x


class Complex(NamedTuple):
    re: Value
    im: Value

    @property
    def conjugate(self) -> "Complex":
        return Complex(self.re, _negative(self.im))

    def plus(self, factor: float, z: "Complex") -> "Complex":
        return Complex(_plus(self.re, factor, z.re), _plus(self.im, factor, z.im))

    def plus_i(self, factor: float, z: "Complex") -> "Complex":
        """self + i * factor * z"""
        return Complex(_plus(self.re, -factor, z.im), _plus(self.im, factor, z.re))

    def scaled(self, factor: float) -> "Complex":
        return Complex(*(ex.apply(Opcode.MUL, x, ex.constant(factor, x.dtype)) for x in self))

    def times(self, z: "Complex") -> "Complex":
        crossed = _negative(ex.apply(Opcode.MUL, self.im, z.im)), ex.apply(Opcode.MUL, self.re, z.im)
        return Complex(*(ex.apply(Opcode.MULTIPLY_ADD, x, z.re, term) for x, term in zip(self, crossed)))


def dft(values: Sequence[Complex], sign: int) -> list[Complex]:
    """For each k, the sum of values[j] exp(sign 2 pi i j k / len(values))."""
    count = len(values)
    roots = roots_of_unity(np.arange(count), count, sign).tolist()
    if count % 2:
        return _of_odd_length(values, roots)
    low, high = zip(*map(_butterfly, dft(values[::2], sign), roots, dft(values[1::2], sign)))
    return [*low, *high]


def _butterfly(x: Complex, root: complex, y: Complex) -> tuple[Complex, Complex]:
    """x + root * y and x - root * y. With the root's larger part factored out, they take six multiply-adds."""
    if abs(root.real) >= abs(root.imag):
        turned = y.plus_i(root.imag / root.real, y)
        return x.plus(root.real, turned), x.plus(-root.real, turned)
    turned = y.plus_i(-root.real / root.imag, y)
    return x.plus_i(root.imag, turned), x.plus_i(-root.imag, turned)


def _of_odd_length(values: Sequence[Complex], roots: Sequence[complex]) -> list[Complex]:
    """Values j and -j share a cosine and, but for its sign, a sine. So do results k and -k."""
    count, half = len(values), range(1, len(values) // 2 + 1)
    sums, differences = ({j: values[j].plus(sign, values[-j]) for j in half} for sign in (1, -1))
    results = [functools.reduce(lambda total, z: total.plus(1, z), sums.values(), values[0])] * count
    for k in half:
        even, odd, sine = values[0], differences[1], roots[k].imag
        for j in half:
            even = even.plus(roots[j * k % count].real, sums[j])
            odd = odd.plus(roots[j * k % count].imag / sine, differences[j]) if j > 1 else odd
        results[k], results[-k] = even.plus_i(sine, odd), even.plus_i(-sine, odd)
    return results
