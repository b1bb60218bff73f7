import numpy as np

from table import bools, case, complexes, floats, ints

X, Y, POSITIVE, UNIT = floats(2, 3), floats(3, seed=1), floats(2, 3, low=0.2), floats(2, 3, low=-0.9, high=0.9)
N, M = ints(2, 3, low=-20, high=20), ints(3, low=1, high=6, seed=1)
Z, W = complexes(2, 3), complexes(3, seed=1)
SPECIAL = np.float32([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan])


def each(names, *args, **options):
    return [case(f"numpy.{name}", *args, **options) for name in names.split()]


def method(name):
    return lambda function, library, *args, **kwargs: getattr(function, name)(*args, **kwargs)


def from_scalars(name):
    def call(frompyfunc, library, *args, **kwargs):
        return getattr(frompyfunc(lambda x, y: x * 0.5 + y, 2, 1), name)(*args, **kwargs)

    return call


CASES = [
    *each("abs absolute fabs negative positive square sign floor ceil trunc rint round around modf frexp", X),
    *each("sin cos tan arctan atan sinh cosh tanh arcsinh asinh exp exp2 expm1 cbrt sinc i0", X),
    *each("deg2rad radians rad2deg degrees", X),
    *each("sqrt log log2 log10 log1p reciprocal", POSITIVE),
    *each("arcsin asin arccos acos arctanh atanh", UNIT),
    *each("arccosh acosh", POSITIVE + 1),
    *each("real imag conj conjugate angle abs iscomplex isreal", Z),
    *each("isnan isinf isfinite isposinf isneginf signbit nan_to_num logical_not", SPECIAL),
    *each("add subtract multiply divide true_divide remainder mod fmod maximum minimum fmax fmin", X, Y),
    *each("arctan2 atan2 hypot copysign heaviside logaddexp logaddexp2 floor_divide divmod", X, Y),
    *each("power pow float_power", POSITIVE, Y),
    *each("divmod fmod gcd lcm power left_shift bitwise_left_shift right_shift bitwise_right_shift", N, M),
    *each("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor", N, M),
    *each("equal not_equal less less_equal greater greater_equal", N // 4, M),
    *each("invert bitwise_not bitwise_invert bitwise_count", N),
    *each("less maximum logaddexp", Z, W),
    *each("add multiply", bools(2, 3), bools(3)),
    *each("isclose allclose", SPECIAL, SPECIAL * np.float32(1.000001), equal_nan=True),
    *each("array_equal array_equiv", N, N),
    case("numpy.power", X, -3),
    case("numpy.power", 0.9, M),
    case("numpy.divide", N.astype(np.uint8), 256),
    case("numpy.remainder", N, -M),
    case("numpy.round", X, 1),
    case("numpy.ldexp", X, M),
    case("numpy.nextafter", X, Y, skip="grad", tolerance=0),
    case("numpy.spacing", X, skip="grad", tolerance=0),
    case("numpy.clip", X, -0.5, Y),
    case("numpy.where", bools(2, 3), X, 1),
    case("numpy.where", bools(2, 3), size=4, fill_value=-1),
    case("numpy.select", [bools(2, 3), bools(3, seed=1)], [X, Y], 7),
    case("numpy.add", X, via=method("reduce"), axis=1, initial=2.0),
    case("numpy.subtract", X, via=method("reduce"), axis=1),
    case("numpy.logaddexp", X, via=method("reduce"), axis=None, where=bools(2, 3)),
    case("numpy.bitwise_xor", N, via=method("reduce")),
    case("numpy.maximum", X, via=method("accumulate"), axis=1),
    case("numpy.logical_or", bools(4), via=method("accumulate")),
    case("numpy.multiply", X, Y, via=method("outer")),
    case("numpy.add", Y, np.int32([0, 2, 0]), Y, via=method("at"), inplace=False),
    case("numpy.add", floats(6), np.int32([0, 4, 1, 5]), via=method("reduceat"), skip="grad"),
    case("numpy.frompyfunc", X, Y, via=from_scalars("__call__")),
    case("numpy.frompyfunc", X, via=from_scalars("accumulate"), axis=1),
    case("numpy.frompyfunc", Y, np.int32([0, 2, 0]), Y, via=from_scalars("at"), inplace=False),
    case("numpy.ufunc", X, via=from_scalars("reduce")),
    case(
        "numpy.vectorize",
        floats(2, 1, 4, 3),
        floats(5, 3),
        via=lambda f, _, *args: f(lambda a, b: a @ b, signature="(n,m),(m)->(n)")(*args),
    ),
    case("numpy.vectorize", X, 2, Y, via=lambda f, _, *args: f(lambda a, n, b: (a**n, a + b), excluded={1})(*args)),
]
