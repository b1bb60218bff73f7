"""Floats of at most 8 bits and integers of at most 4, against ml_dtypes and JAX."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

import murni
import murni.numpy as mnp

FLOATS = [name for name in dir(jax.numpy) if name.startswith(("float4_", "float6_", "float8_"))]
INTEGERS = ["int1", "int2", "int4", "uint1", "uint2", "uint4"]
BYTES = np.arange(256, dtype=np.uint8)
E4M3, E5M2 = np.dtype("float8_e4m3fn"), np.dtype("float8_e5m2")

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))


def both_ways(function, *arguments):
    return function(*map(mnp.asarray, arguments)), murni.jit(function)(*arguments)


def hard_floats():
    """Every tie of every format, the float32 on each side of it, and all the special values."""
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    return np.concatenate([high, high + 1, high - 1]).view(np.float32)


@pytest.mark.parametrize("name", FLOATS)
def test_float_conversions_have_the_bits_of_ml_dtypes(name):
    codes, wide = BYTES.view(name), hard_floats()
    for decoded, encoded in both_ways(lambda x, y: (x.astype("float32"), y.astype(name)), codes, wide):
        assert_same_bits(decoded, codes.astype(np.float32))
        assert_same_bits(encoded, wide.astype(name))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "float8_e8m0fnu"])
def test_float64_is_rounded_once(name):
    ties = hard_floats()[: 1 << 16].astype(np.float64)
    wide = np.concatenate([ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [1e300, -1e300, 1e-300, -1e-300]])
    with murni.config.enable_x64():
        for encoded in both_ways(lambda x: x.astype(name), wide):
            assert_same_bits(encoded, wide.astype(name))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_and_floats_saturate(name):
    codes, whole, limits = BYTES.view(name), np.arange(-300, 300, dtype=np.int32), ml_dtypes.iinfo(name)
    floats = np.float32([np.nan, np.inf, -np.inf, 1e20, *np.arange(-20, 20, 0.7)])
    convert = lambda x, y, z: (x.astype("int32"), y.astype(name), z.astype(name))  # noqa: E731
    for decoded, wrapped, saturated in both_ways(convert, codes, whole, floats):
        assert_same_bits(decoded, codes.astype(np.int32))
        assert_same_bits(wrapped, whole.astype(name))
        assert_same_bits(saturated, np.nan_to_num(floats).clip(limits.min, limits.max).astype(np.int32).astype(name))


def test_questions_about_types_have_jaxs_answers():
    categories = [np.floating, np.inexact, np.integer, np.signedinteger, np.unsignedinteger, np.number, np.float32]
    for name in FLOATS + INTEGERS:
        assert murni.dtypes.itemsize_bits(name) == jax.dtypes.itemsize_bits(np.dtype(name))
        for category in categories:
            assert mnp.issubdtype(getattr(mnp, name), category) == jax.numpy.issubdtype(np.dtype(name), category)


def test_promotion_is_jaxs():
    others = [bool, int, float, complex, *map(np.dtype, ["int8", "uint32", "bfloat16", "float32", "int4", E5M2])]
    for small, other in itertools.product(map(np.dtype, FLOATS + INTEGERS), others):
        try:
            expected = jax.numpy.result_type(small, other)
        except ValueError:
            with pytest.raises(murni.dtypes.TypePromotionError, match=f"{small.name}.*astype"):
                mnp.result_type(small, other)
        else:
            assert mnp.result_type(small, other) == expected
