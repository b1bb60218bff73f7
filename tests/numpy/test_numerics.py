"""Types, accuracy and derivatives where the obvious formula goes wrong."""

import itertools
import math

import jax
import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import grad
from murni.core import settings

EAGER_AND_COMPILED = pytest.mark.parametrize("run", [lambda f: f, murni.jit], ids=["eager", "jit"])
NARROW = ["bool", "uint8", "uint32", "int8", "int32", "float16", "bfloat16", "float32", "complex64"]
WIDE = ["uint64", "int64", "float64", "complex128"]
SPECIAL = np.float32([0, -0.0, 1, -1, 2.5, -3.5, 3e37, -1e-30, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("x64", [False, True])
def test_promotion_matches_jax(x64):
    with jax.enable_x64(x64), settings.using(x64=x64):
        operands = [True, 1, 1.0, 1j, *(np.ones((), name) for name in NARROW + WIDE * x64)]
        for a, b in itertools.product(operands, repeat=2):
            found = mnp.asarray(a) * b
            assert (found.dtype, found.weak_type) == jax.dtypes.result_type(a, b, return_weak_type_flag=True), (a, b)


def test_an_explicit_64_bit_dtype_keeps_its_digits():
    x = mnp.array([0.1, 0.7], dtype=mnp.float64)
    data = np.array([0.1, 0.7])
    for function in (
        lambda xp, x: x * 0.1 + data,
        lambda xp, x: xp.where(x > 0.5, x, 0.3).mean(),
        lambda xp, x: xp.logaddexp(x, 0.1) * xp.sinc(x) * xp.hypot(x, 0.2) * xp.i0(x) * xp.log10(x),
        lambda xp, x: xp.linspace(0.1, x, 3).var(0),
        lambda xp, x: xp.full(2, 0.1, xp.float64) @ xp.arange(0.1, 0.25, 0.1, dtype="float64"),
        lambda xp, x: xp.stack([x, data]).clip(0.2, 0.6) ** 0.3,
        lambda xp, x: xp.array([x[0], 0.3]),
    ):
        np.testing.assert_allclose(np.asarray(function(mnp, x)), function(np, data), 1e-14, strict=True)
    assert x.at[0].set(0.3).tolist() == [0.3, 0.7]
    assert (mnp.int64([2**40]) + 2**41).sum().item() == 3 * 2**40
    assert (mnp.ones(1, mnp.float_).dtype, mnp.asarray(data).dtype) == (np.float32, np.float32)


@EAGER_AND_COMPILED
def test_half_types_accumulate_in_float32(run):
    def statistics(x):
        return x.mean(), x.std(), mnp.average(x, weights=x), mnp.nanmean(x), mnp.hypot(x[0], x[1])

    found = run(statistics)(mnp.tile(np.float16([3000, 4000]), 50000))
    assert {x.dtype for x in found} == {np.dtype("float16")}
    np.testing.assert_allclose(np.float32(found), [3500, 500, 25000 / 7, 3500, 5000], 1e-3)


def test_python_integers_beyond_a_narrow_type():
    x = mnp.uint8([0, 200])
    assert ((x < 300).all(), (x == 456).any(), (x > -1).all(), (x & ~8).tolist()) == (True, False, True, [0, 192])
    assert (x.clip(-5, 300).tolist(), (x / 400).tolist()) == ([0, 200], [0, 0.5])
    with pytest.raises(OverflowError, match="does not fit"):
        x % 256


BINARY = "floor_divide remainder fmod hypot logaddexp logaddexp2 copysign heaviside fmax minimum isclose"
UNARY = "trunc rint signbit nan_to_num log2 log10 exp2 modf frexp"


@EAGER_AND_COMPILED
def test_special_values_match_numpy(run):
    def results(xp, x):
        pairs = {name: getattr(xp, name)(x[:, None], x) for name in BINARY.split()}
        return pairs | {name: getattr(xp, name)(x) for name in UNARY.split()}

    found = run(lambda x: results(mnp, x))(SPECIAL)
    with np.errstate(all="ignore"):
        for name, expected in results(np, SPECIAL).items():
            np.testing.assert_allclose(np.float64(found[name]), np.float64(expected), 1e-6, err_msg=name)


@EAGER_AND_COMPILED
def test_nextafter_steps_through_zero(run):
    with np.errstate(all="ignore"):
        expected = np.nextafter(SPECIAL[:, None], SPECIAL)
    np.testing.assert_array_equal(run(mnp.nextafter)(SPECIAL[:, None], SPECIAL), expected)


@EAGER_AND_COMPILED
def test_logarithms_of_powers_are_exact(run):
    assert run(mnp.log2)(np.float32(2.0 ** np.arange(-120, 120))).tolist() == list(range(-120, 120))
    assert run(mnp.log10)(np.float32(10.0 ** np.arange(11))).tolist() == list(range(11))


def test_integer_corners():
    assert (mnp.array([7, -7]) // 0).tolist() == (mnp.array([7, -7]) % 0).tolist() == [0, 0]
    assert mnp.power(mnp.array([-1, -1, 0, 2, 2, -1]), mnp.array([64, 65, 64, 64, -1, -3])).tolist() == [
        1,
        -1,
        0,
        0,
        0,
        -1,
    ]
    assert mnp.round(mnp.array([15, 25, -15, 26]), -1).tolist() == [20, 20, -20, 30]


def test_complex_extremes_go_by_real_then_imaginary_part():
    z = np.complex64([1 + 5j, 2 - 1j, 2 + 1j, 1 - 2j])
    assert (mnp.argmax(z), mnp.argmin(z), mnp.max(z)) == (2, 3, 2 + 1j)


@pytest.mark.parametrize(
    ("function", "x", "first", "second"),
    [
        (lambda x: mnp.logaddexp(x, 1.0), 1.0, 0.5, 0.25),
        (lambda x: mnp.logaddexp(x, x), 1.0, 1, 0),
        (lambda x: mnp.logaddexp(x, -np.inf), 1.0, 1, 0),
        (lambda x: mnp.logaddexp(x, 0.0), -40.0, math.exp(-40), math.exp(-40)),
        (lambda x: mnp.logaddexp2(0.0, x), 0.0, 0.5, math.log(2) / 4),
        (lambda x: mnp.hypot(x, x), 0.0, 0, 0),
        (lambda x: mnp.hypot(x, 2.0), 0.0, 0, 0.5),
        (lambda x: mnp.hypot(x, 4e30), 3e30, 0.6, 0.128e-30),
        (mnp.sinc, 0.0, 0, -(math.pi**2) / 3),
        (mnp.sinc, 1e-4, -(math.pi**2) / 3e4, -(math.pi**2) / 3),
        (mnp.i0, 0.0, 0, 0.5),
        (lambda x: x**0 + x**1 + x**2, 0.0, 1, 2),
        (lambda x: x**0.0 + x**1.0 + x**2.0, 0.0, 1, 2),
        (lambda x: (x ** mnp.arange(3)).sum(), 0.0, 1, 2),
        (lambda x: 0.0**x, 2.0, 0, 0),
        (lambda x: mnp.abs(x) ** 2, 0.0, 0, 2),
        (lambda x: mnp.ldexp(x, 3), 0.0, 8, 0),
        (lambda x: mnp.nansum(mnp.sqrt(x * mnp.array([1.0, -1.0]))), 4.0, 0.25, -1 / 32),
        (lambda x: mnp.log(x * mnp.array([1.0, 0.0])).mean(where=np.array([True, False])), 2.0, 0.5, -0.25),
    ],
)
def test_derivatives_at_awkward_points(function, x, first, second):
    np.testing.assert_allclose([grad(function)(x), grad(grad(function))(x)], [first, second], 1e-5)


def operations(function, *shapes):
    return [
        op.primitive.name for op in murni.make_jaxpr(function)(*(np.ones(shape, "f4") for shape in shapes)).graph.ops
    ]


def test_products_go_straight_to_one_primitive():
    assert operations(mnp.matmul, (5, 2, 3), (3, 4)) == operations(mnp.matmul, (3,), (5, 3, 4)) == ["dot"]
    assert operations(lambda q, k: mnp.einsum("bqhd,bkhd->bhqk", q, k), (2, 3, 4, 5), (2, 6, 4, 5)) == ["dot"]
    assert operations(lambda x: (x**2).mean(), (3,)) == ["integer_pow", "reduce", "div"]


def test_einsum_orders_its_products():
    graph = murni.make_jaxpr(lambda a, v: mnp.einsum("ij,jk,kl,l", a, a, a, v))(np.ones((9, 9)), np.ones(9)).graph
    assert [op.outputs[0].type.shape for op in graph.ops] == [(9,)] * 3


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all"])
def test_eager_reductions_of_many_short_rows(name, dtype):
    x = np.random.default_rng(0).integers(-2, 3, (2, 900, 4)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, 7, 1] = np.nan
    for axis in (2, (0, 2)):
        np.testing.assert_array_equal(getattr(mnp, name)(mnp.asarray(x), axis), getattr(np, name)(x, axis))
