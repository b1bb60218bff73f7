"""Elementary functions as straight-line arithmetic, so that they vectorise and fuse like everything else.

Each is within 4 ULP over its whole range. What has no entry for a dtype is left to the C library, a lane at a time.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.loop import UnlessRare
from murni.compiler.cpu.ir.nodes import Apply, Dot, Value
from murni.compiler.cpu.ir.opcodes import Opcode
from murni.compiler.cpu.target import Target
from murni.core import dtypes
from murni.core.dtypes import DType
from murni.primitives.arithmetic import THREEFRY_PARITY, THREEFRY_ROTATIONS

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")
_LARGEST_REDUCED_ANGLE = 2.0**20  # Its quadrant number times a 30-bit piece of pi/2 is exact in float64.


def _method(op: Opcode) -> Callable[..., "X"]:
    return lambda self, *others: X(ex.apply(op, self.node, *map(self.like, others)))


class X:
    """A value with operators. Python numbers take its dtype."""

    def __init__(self, node: Value) -> None:
        self.node, self.dtype = node, node.dtype

    def like(self, other: Any) -> Value:
        return other.node if isinstance(other, X) else ex.constant(other, self.dtype)

    def to(self, dtype: DType) -> "X":
        return X(ex.convert(self.node, dtype))

    def read_as(self, dtype: DType) -> "X":
        return X(ex.apply(Opcode.BITCAST, self.node, dtype=dtype))

    def choose(self, on_true: Any, on_false: Any) -> "X":
        like = (on_true if isinstance(on_true, X) else on_false).like
        return X(ex.select(self.node, like(on_true), like(on_false)))

    @property
    def single(self) -> bool:
        return self.dtype == dtypes.float32

    @property
    def bits(self) -> "X":
        return self.read_as(dtypes.unsigned(self.dtype))

    __neg__, __invert__, __lt__ = _method(Opcode.NEG), _method(Opcode.NOT), _method(Opcode.LT)
    __add__, __sub__ = _method(Opcode.ADD), _method(Opcode.SUB)
    __mul__, __truediv__ = _method(Opcode.MUL), _method(Opcode.DIV)
    __and__, __or__, xor = _method(Opcode.AND), _method(Opcode.OR), _method(Opcode.XOR)
    __lshift__, __rshift__ = _method(Opcode.SHIFT_LEFT), _method(Opcode.SHIFT_RIGHT_LOGICAL)
    eq, ne, min, max = _method(Opcode.EQ), _method(Opcode.NE), _method(Opcode.MIN), _method(Opcode.MAX)
    abs, sqrt, floor = _method(Opcode.ABS), _method(Opcode.SQRT), _method(Opcode.FLOOR)
    copysign, multiply_add = _method(Opcode.COPYSIGN), _method(Opcode.MULTIPLY_ADD)
    scaled, scalef = _method(Opcode.SCALE), _method(Opcode.SCALEF)

    def __gt__(self, other: Any) -> "X":
        return X(self.like(other)) < self

    def __rsub__(self, other: Any) -> "X":
        return X(self.like(other)) - self

    def __rtruediv__(self, other: Any) -> "X":
        return X(self.like(other)) / self


def _horner(x: X, coefficients: Sequence[float]) -> X:
    total = X(x.like(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _pieces(value: Fraction, bits: int, count: int) -> list[float]:
    """`value` as a sum of floats. All but the last have only `bits` digits, so small multiples of them are exact."""
    parts = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(value)[1] - bits)
        parts.append(round(value / unit) * unit)
        value -= parts[-1]
    return [*map(float, parts), float(value)]


def _shifter(dtype: Any) -> float:
    """Adding this rounds to an integer, and leaves it in the low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant


def _reduced(x: X, period: Fraction, bits: int, count: int) -> tuple[X, X]:
    """x = n * period + r, with n the nearest integer. Gives r, and a word whose low bits are n's."""
    shifter = _shifter(x.dtype)
    shifted = x.multiply_add(float(1 / period), shifter)
    for piece in _pieces(period, bits, count):
        x = (shifted - shifter).multiply_add(-piece, x)
    return x, shifted.bits


def _power_of_two(n: X, dtype: Any) -> X:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).read_as(dtype)


def _exp_parts(x: X) -> tuple[X, X]:
    """exp(x) = 2**n * (1 + p). Gives p and n's word."""
    r, n = _reduced(x, _LN2, 12 if x.single else 32, 2)
    series = _horner(r, [1 / math.factorial(k) for k in range(2, 8 if x.single else 14)])
    return (r * r).multiply_add(series, r), n


def _scale_in_two_steps(value: X, n: X) -> X:
    """value * 2**n, such that results near overflow and below the normal range are right."""
    return value * _power_of_two(n >> 1, value.dtype) * _power_of_two(n - (n >> 1), value.dtype)


def _scale_by_instruction(value: X, n: X) -> X:
    return value.scalef(n.read_as(value.dtype) - _shifter(value.dtype))


def exp(x: X) -> X:
    vanishes = x < (-104 if x.single else -746)  # Scaling that underflows is many times slower.
    p, n = _exp_parts(vanishes.choose(0, x).min(89 if x.single else 710))
    return vanishes.choose(0, (p + 1).scaled(n))


def _moderate_expm1(x: X) -> X:
    p, n = _exp_parts(x)
    scale = _power_of_two(n, x.dtype)
    return scale.multiply_add(p, scale - 1)


def expm1(x: X) -> X:
    p, n = _exp_parts(x.max(-40).min(89 if x.single else 710))
    scale = _power_of_two(n, x.dtype)
    return x.eq(0).choose(x, (x > 40).choose((p + 1).scaled(n), scale.multiply_add(p, scale - 1)))


def tanh(x: X) -> X:
    grown = _moderate_expm1((x.abs() * 2).min(40))
    return (grown / (grown + 2)).copysign(x)


def logistic(x: X) -> X:
    small = exp(-x.abs())
    return (x < 0).choose(small, 1) / (small + 1)


def _hyperbolic(x: X, sign: int) -> X:
    """sinh for sign -1, and cosh for +1."""
    size = x.abs()
    p, n = _exp_parts(size.min(90 if x.single else 711))
    half = (p + 1).scaled(n - 1)  # It is finite a little further than the exponential itself.
    result = half + (0.25 * sign) / half.min(1e18)
    if sign > 0:
        return result
    series = _horner(x * x, [1 / math.factorial(k) for k in range(3, 13 if x.single else 21, 2)])
    return (size < 1).choose((size * (x * x)).multiply_add(series, size), result).copysign(x)


def _log_parts(x: X) -> tuple[X, X]:
    """x = 2**e * (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)), if x is positive and finite. Gives e and f."""
    info, root_half = np.finfo(x.dtype), int(np.array(math.sqrt(0.5), x.dtype).view(dtypes.unsigned(x.dtype)))
    tiny = x < float(info.tiny)
    shifted = tiny.choose(x * 2.0**64, x).bits + (((info.maxexp - 1) << info.nmant) - root_half)
    e = (shifted >> info.nmant).to(dtypes.int32).to(x.dtype) - tiny.choose(X(x.like(info.maxexp + 63)), info.maxexp - 1)
    return e, ((shifted & ((1 << info.nmant) - 1)) + root_half).read_as(x.dtype) - 1


def log(x: X) -> X:
    e, f = _log_parts(x)
    s, half_square = f / (f + 2), f * f * 0.5
    tail = _horner(s * s, [2 / (2 * k + 1) for k in range(1, 5 if x.single else 11)]) * (s * s)
    high, low = _pieces(_LN2, 12 if x.single else 32, 2)
    result = e.multiply_add(high, s.multiply_add(half_square + tail, e * low) - half_square + f)
    special = x.eq(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def log1p(x: X) -> X:
    u = x + 1
    lost = ((u > 0) & (u < 1e18)).choose((x - (u - 1)) / u, 0)
    return x.eq(0).choose(x, log(u) + lost)


def _sine_and_cosine(x: X) -> tuple[X, X]:
    r, n = _reduced(x.to(dtypes.float64), _HALF_PI, 30, 2 if x.single else 4)
    r, n, terms = r.to(x.dtype), n.to(dtypes.unsigned(x.dtype)), 5 if x.single else 9
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)]
    sine = (r * (r * r)).multiply_add(_horner(r * r, odd), r)
    cosine = _horner(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])

    def in_quadrant(quadrant: X) -> X:
        value = (quadrant & 1).eq(0).choose(sine, cosine)
        return value.bits.xor((quadrant & 2) << (8 * x.dtype.itemsize - 2)).read_as(x.dtype)

    return x.eq(0).choose(x, in_quadrant(n)), in_quadrant(n + 1)


def _unless_rare(op: Opcode, rare: X, usual: X, *operands: X) -> X:
    return X(UnlessRare(op, rare.node, usual.node, tuple(x.node for x in operands)))


def _trigonometric(op: Opcode, x: X) -> X:
    sine, cosine = _sine_and_cosine(x)
    usual = {Opcode.SIN: sine, Opcode.COS: cosine, Opcode.TAN: sine / cosine}[op]
    return _unless_rare(op, x.abs() > _LARGEST_REDUCED_ANGLE, usual, x)


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a nearly best polynomial for `function` on an interval."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(f"{c:.12g}") for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


@functools.cache
def _erf_series() -> tuple[list[float], list[float]]:
    near = _fit(lambda s: math.erf(math.sqrt(s)) / math.sqrt(s) - 1, 0, 1, 6)
    return near, _fit(lambda a: math.log(math.erfc(a + 1)), 0, 3, 8)


def erf(x: X) -> X:
    near, far = _erf_series()
    p, n = _exp_parts(_horner(x.abs().min(4) - 1, far))
    tail = (p + 1) * _power_of_two(n, x.dtype)
    return (x.abs() < 1).choose(x.multiply_add(_horner(x * x, near), x), 1 - tail).copysign(x)


@functools.cache
def _erfc_series() -> list[float]:
    """erfc(a) * exp(a * a) * (1 + 2a) - 1, as a polynomial in u = (a - 2) / (a + 2)."""
    return _fit(lambda u: math.erfc(a := 2 * (1 + u) / (1 - u)) * math.exp(a * a) * (1 + 2 * a) - 1, -1, 0.68, 11)


def erfc(x: X) -> X:
    a = x.abs().min(10.2)
    high = (a.bits & 0xFFFFF000).read_as(x.dtype)  # Its square is exact, and exp takes the rest once it is reduced.
    r, n = _reduced(-(high * high), _LN2, 12, 2)
    r = (high - a).multiply_add(high + a, r)
    p = (r * r).multiply_add(_horner(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    q = _horner((a - 2) / (a + 2), _erfc_series())
    result = ((p.multiply_add(q, p + q) + 1) / a.multiply_add(2, 1)).scaled(n)
    return x.ne(x).choose(x, (x < 0).choose(2 - result, result))


@functools.cache
def _inverse_series() -> tuple[list[float], list[float]]:
    """(f(t) - t) / t**3 as a polynomial in t * t: for the arctangent up to 1, and the arcsine up to 1/2."""

    def rest(function: Callable[[float], float]) -> Callable[[float], float]:
        return lambda s: (function(math.sqrt(s)) / math.sqrt(s) - 1) / s

    return _fit(rest(math.atan), 0, 1, 8), _fit(rest(math.asin), 0, 0.25, 5)


def _arctangent(y: X, x: X) -> X:
    """In [0, pi/2], for operands that are not negative."""
    steep = x < y
    small, large = steep.choose(x, y), steep.choose(y, x)
    t = small.eq(0).choose(small, small.eq(large).choose(1, small / large))
    angle = (t * t * t).multiply_add(_horner(t * t, _inverse_series()[0]), t)
    return (x + y).ne(x + y).choose(x + y, steep.choose(math.pi / 2 - angle, angle))


def _small_arcsine(x: X) -> tuple[X, X]:
    """Whether |x| is below 1/2; and then its arcsine, or else half of its arccosine."""
    is_near = x.abs() < 0.5
    square = is_near.choose(x * x, x.abs().multiply_add(-0.5, 0.5))
    t = is_near.choose(x.abs(), square.sqrt())
    return is_near, (t * square).multiply_add(_horner(square, _inverse_series()[1]), t)


def asin(x: X) -> X:
    is_near, angle = _small_arcsine(x)
    return is_near.choose(angle, angle.multiply_add(-2, math.pi / 2)).copysign(x)


def acos(x: X) -> X:
    is_near, angle = _small_arcsine(x)
    return is_near.choose(math.pi / 2 - angle.copysign(x), (x < 0).choose(math.pi - angle * 2, angle * 2))


def atan2(y: X, x: X) -> X:
    angle = _arctangent(y.abs(), x.abs())
    return (X(x.like(1)).copysign(x) < 0).choose(math.pi - angle, angle).copysign(y)


@functools.cache
def _power_series() -> tuple[list[float], list[float]]:
    """log2(1 + f) / f and (2**r - 1) / r, to about eleven digits."""
    logarithm = _fit(lambda f: math.log1p(f) / f / math.log(2), math.sqrt(0.5) - 1, math.sqrt(2) - 1, 13)
    return logarithm, _fit(lambda r: math.expm1(r * math.log(2)) / r, -0.5, 0.5, 7)


def power(x: X, y: X) -> X:
    """The exponent, of up to 150, must be right to float32's last digit after the point, so it is a float64."""
    size, wide, (logarithm, growth) = x.abs(), dtypes.float64, _power_series()
    e, f = _log_parts(size)
    e, f = size.eq(0).choose(-math.inf, (size < math.inf).choose(e, size)).to(wide), f.to(wide)
    exponent = (f.multiply_add(_horner(f, logarithm), e) * y.to(wide)).max(-200).min(200)
    shifted = exponent + _shifter(wide)
    r = exponent - (shifted - _shifter(wide))
    result = (r.multiply_add(_horner(r, growth), 1) * _power_of_two(shifted.bits, wide)).to(x.dtype)
    result = (size.eq(1) | y.eq(0)).choose(1, result)
    whole = y.floor().eq(y)
    odd = whole & (y * 0.5).floor().ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return undefined.choose(math.nan, odd.choose(result.copysign(x), result))


def exp2(x: X) -> X:
    vanishes = x < -151
    near = vanishes.choose(0, x).min(129)
    shifted = near + _shifter(x.dtype)
    series = _horner(near - (shifted - _shifter(x.dtype)), [float(_LN2) ** k / math.factorial(k) for k in range(8)])
    return vanishes.choose(0, series.scaled(shifted.bits))


def _area(x: X, rest: X) -> X:
    """log(1 + x + rest), where `rest` approaches a large `x` but may overflow on its way."""
    is_large = x > 2.0**30
    return log1p(is_large.choose(x, x + rest)) + is_large.choose(X(x.like(float(_LN2))), 0)


def cube_root(x: X) -> X:
    """One of Newton's steps mends the digits that a large logarithm loses."""
    guess = exp(log(size := x.abs()) * (1 / 3))
    root = (size / (guess * guess) - guess).multiply_add(1 / 3, guess)
    return ((size > 0) & (size < math.inf)).choose(root.copysign(x), x)


def remainder(x: X, y: X) -> X:
    """In float64, a quotient below 2**28 truncates rightly and its product with `y` is exact."""
    wide_x, wide_y = x.abs().to(dtypes.float64), y.abs().to(dtypes.float64)
    quotient = wide_x / wide_y
    usual = (wide_x - quotient.floor() * wide_y).to(x.dtype).copysign(x)
    return _unless_rare(Opcode.REM, ~((quotient < 2.0**28) & (wide_y < math.inf)), usual, x, y)


def _fused_remainder(x: X, y: X) -> X:
    """A multiply-add gives the exact rest of the true quotient, and a negative one if that was rounded up."""
    quotient = (x.abs() / y.abs()).floor()
    rest = (-quotient).multiply_add(y.abs(), x.abs())
    rare = ~((quotient < 2.0**52) & (y.abs() < math.inf) & ~(rest < 0))
    return _unless_rare(Opcode.REM, rare, rest.copysign(x), x, y)


def threefry(key: X, counter: X) -> X:
    def halves(x: X) -> list[X]:
        return [(x >> 32).to(dtypes.uint32), x.to(dtypes.uint32)]

    keys = halves(key)
    keys.append(keys[0].xor(keys[1]).xor(THREEFRY_PARITY))
    x, y = (word + k for word, k in zip(halves(counter), keys))
    for group in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << rotation) | (y >> (32 - rotation))).xor(x)
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return (x.to(dtypes.uint64) << 32) | y.to(dtypes.uint64)


def _widen_half(x: X, natively: bool) -> X:
    bits = x.read_as(dtypes.uint16).to(dtypes.uint32)
    if x.dtype == dtypes.bfloat16:
        return (bits << 16).read_as(dtypes.float32)
    if natively:
        return X(ex.apply(Opcode.WIDEN_FLOAT16, x.node, dtype=dtypes.float32))
    moved = (bits & 0x7FFF) << 13
    size = (moved < 0x7C00 << 13).choose((moved.read_as(dtypes.float32) * 2.0**112).bits, moved | 0x7F800000)
    return (size | ((bits & 0x8000) << 16)).read_as(dtypes.float32)


def _narrow_to_half(x: X, dtype: Any, natively: bool) -> X:
    """Rounds to the nearest, ties to even."""
    if dtype == dtypes.bfloat16:
        rounded = (x.bits + ((x.bits >> 16) & 1) + 0x7FFF) >> 16
        return x.ne(x).choose(0x7FC0, rounded).to(dtypes.uint16).read_as(dtype)
    if natively:
        return X(ex.apply(Opcode.NARROW_FLOAT16, x.node, dtype=dtype))
    size = x.abs()
    normal = (size.bits - (112 << 23) + ((size.bits >> 13) & 1) + 0xFFF) >> 13
    subnormal = (size + 0.5).bits - 0x3F000000  # Adding 1/2 leaves exactly the ten digits that are kept.
    finite = (size < 65520).choose((size < 2.0**-14).choose(subnormal, normal), 0x7C00)
    return (x.ne(x).choose(0x7E00, finite) | ((x.bits >> 16) & 0x8000)).to(dtypes.uint16).read_as(dtype)


def _unpacked_dot(dot: Dot) -> X:
    """For vectors of a width that the instruction does not have."""

    def element(side: int, number: int) -> X:
        operand = dot.instruction.operands[side]
        bits = (X(dot.operands[side]) >> 8 * operand.itemsize * number).to(dtypes.unsigned(operand))
        return bits.read_as(operand).to(dot.instruction.result)

    products = [element(0, n) * element(1, n) for n in range(dot.instruction.group)]
    return functools.reduce(operator.add, [*products, *map(X, dot.operands[2:])])


def _rounded_to_odd(x: X) -> X:
    """A float64 as a float32 that rounds to a narrower type as the original would."""
    near = x.to(dtypes.float32)
    toward_zero = near.bits - (x.abs() < near.to(x.dtype).abs()).to(dtypes.uint32)
    return (toward_zero | near.to(x.dtype).ne(x).to(dtypes.uint32)).read_as(dtypes.float32)


_ANY_TYPE: dict[Opcode, Callable[..., X]] = {
    Opcode.THREEFRY: threefry,
    Opcode.EXP: exp,
    Opcode.EXPM1: expm1,
    Opcode.TANH: tanh,
    Opcode.LOGISTIC: logistic,
    Opcode.LOG: log,
    Opcode.LOG1P: log1p,
    Opcode.SINH: lambda x: _hyperbolic(x, -1),
    Opcode.COSH: lambda x: _hyperbolic(x, 1),
    Opcode.RSQRT: lambda x: 1 / x.sqrt(),
    **{op: functools.partial(_trigonometric, op) for op in (Opcode.SIN, Opcode.COS, Opcode.TAN)},
}
_FLOAT32: dict[Opcode, Callable[..., X]] = {
    Opcode.REM: remainder,
    Opcode.ERF: erf,
    Opcode.ERFC: erfc,
    Opcode.POW: lambda x, y: exp2(y) if x.node is x.like(2) else power(x, y),
    Opcode.ATAN2: atan2,
    Opcode.ATAN: lambda x: atan2(x, X(x.like(1))),
    Opcode.ASIN: asin,
    Opcode.ACOS: acos,
    Opcode.ATANH: lambda x: (log1p(x.abs() * 2 / (1 - x.abs())) * 0.5).copysign(x),
    Opcode.ASINH: lambda x: _area(x.abs(), x * x / ((x * x + 1).sqrt() + 1)).copysign(x),
    Opcode.ACOSH: lambda x: (x < 1).choose(math.nan, _area(x - 1, ((x - 1) * (x + 1)).sqrt())),
    Opcode.CBRT: cube_root,
}


def _converted(source: X, dtype: DType, target: Target) -> X | None:
    if source.dtype in dtypes.HALVES:
        return _widen_half(source, target.converts_float16).to(dtype)
    if dtype not in dtypes.HALVES:
        return None
    is_double = source.dtype == dtypes.float64 and dtype == dtypes.float16
    single = _rounded_to_odd(source) if is_double else source.to(dtypes.float32)
    return _narrow_to_half(single, dtype, target.converts_float16)


def _word_of_int4(x: Value) -> Value | None:
    """The int32 of which `x` is the lowest four bits, with their sign."""
    for op in (Opcode.SHIFT_RIGHT_ARITHMETIC, Opcode.SHIFT_LEFT):
        if type(x) is not Apply or x.op is not op or x.operands[1] is not ex.constant(28, dtypes.int32):
            return None
        x = x.operands[0]
    return x


def expanded(x: Value, target: Target, lanes: int) -> Value | None:
    """`x` in simpler operations, if it is not one that LLVM has for vectors of this many lanes."""
    bits = 8 * lanes * x.dtype.itemsize if x.vector else 0
    if type(x) is Dot:
        return None if bits in dict(x.instruction.intrinsics) and len(x.operands) == 3 else _unpacked_dot(x).node
    if type(x) is not Apply:
        return None
    if x.op is Opcode.CONVERT:
        if x.dtype == dtypes.float32 and target.has_avx512 and bits == 512 and (word := _word_of_int4(x.operands[0])):
            return ex.apply(Opcode.WIDEN_INT4, word, dtype=x.dtype)
        converted = _converted(X(x.operands[0]), x.dtype, target)
        return converted.node if converted else None
    function = _ANY_TYPE.get(x.op) or (_FLOAT32.get(x.op) if x.dtype == dtypes.float32 else None)
    if x.op is Opcode.REM and x.dtype == dtypes.float64 and target.has_fma:
        function = _fused_remainder
    elif x.op is Opcode.SCALE:
        function = _scale_by_instruction if target.has_avx512 and bits >= 512 else _scale_in_two_steps
    return function(*map(X, x.operands)).node if function else None
