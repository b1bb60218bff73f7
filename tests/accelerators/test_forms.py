"""The forms that keep XLA fast: each is in the text, and gives what NumPy or JAX does."""

import re

import jax
import numpy as np
import pytest
from accelerators.test_text import run
from compiler.harness import array, normal

import murni
import murni.image
import murni.numpy as mnp
from murni import lax
from murni.compiler.stablehlo import portable
from murni.compiler.stablehlo.lowering import Target


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(portable, "Target", lambda: Target(is_cpu=True))


@pytest.fixture(params=[False, True], ids=["portable", "cpu"])
def is_cpu(request, monkeypatch):
    monkeypatch.setattr(portable, "Target", lambda: Target(is_cpu=request.param))
    return request.param


def products(function, *arguments):
    """The name and element types of each product, in order."""
    pattern = r'stablehlo\.(dot_general|convolution)".*x(\w+)>, tensor<\S*x(\w+)>\) -> tensor<\S*x(\w+)>'
    return re.findall(pattern, murni.to_stablehlo(function, *arguments))


def whole_numbers(dtype, *shape):
    """Integers of all sizes, or floats whose products and sums are exact."""
    high = 2 if dtype == "bool" else 4 if "float" in dtype else 2**15
    return np.random.default_rng(shape).integers(-high, high, shape).astype(dtype)


@pytest.mark.parametrize(
    ("left", "right", "result", "handed"),
    [
        ("int8", "int8", "int32", ("i8", "i8", "i32")),
        ("int8", "int8", "int8", ("i8", "i8", "i32")),
        ("uint8", "int8", "int32", ("i8", "i8", "i32")),
        ("int8", "uint8", "int16", ("i8", "i8", "i32")),
        ("uint8", "uint8", "uint32", ("i8", "i8", "i32")),
        ("bool", "int8", "int32", ("i8", "i8", "i32")),
        ("int16", "int16", "int32", ("i16", "i16", "i32")),
        ("int8", "int16", "int32", ("i32", "i32", "i32")),
        ("bfloat16", "bfloat16", "float32", ("bf16", "bf16", "f32")),
        ("bfloat16", "bfloat16", "bfloat16", ("bf16", "bf16", "f32")),
        ("float16", "float16", "float32", ("f16", "f16", "f32")),
        ("float16", "bfloat16", "float32", ("f32", "f32", "f32")),
    ],
)
def test_a_product_gets_its_operands_narrow(left, right, result, handed, is_cpu):
    def product(x, y):
        return mnp.einsum("bik,kbj->bji", x.astype(result), y.astype(result)[::-1])

    x, y = whole_numbers(left, 2, 9, 72), whole_numbers(right, 72, 2, 11)
    handed = (handed[2],) * 3 if is_cpu and handed[0] in ("i16", "f16") else handed  # A CPU has no library for these.
    assert products(product, array(x), array(y))[0] == ("dot_general", *handed)
    expected = np.einsum("bik,kbj->bji", x.astype(np.int64), y.astype(np.int64)[::-1]).astype(result)
    np.testing.assert_array_equal(run(product, array(x), array(y))[0], expected, strict=True)


@pytest.mark.parametrize("terms", [2, 5, 33, 65, 1001])
def test_a_gpu_gets_no_bytes_in_a_sum_that_it_might_double(terms):
    def product(x, y):
        return x.astype("int32") @ y.astype("int32")

    x, y = whole_numbers("int8", 16, terms), whole_numbers("uint8", terms, 16)
    assert products(product, array(x), array(y)) == [("dot_general", "i32", "i32", "i32")]
    np.testing.assert_array_equal(run(product, array(x), array(y))[0], product(x, y))


def test_a_conversion_that_changes_values_or_padding_that_does_not_fit_is_kept(is_cpu):
    def function(x, y):
        padded = [mnp.pad(z.astype("int32"), 1, constant_values=300) for z in (x, y)]
        return x.astype("uint16").astype("int32") @ y.astype("int32"), padded[0] @ padded[1]

    x, y = whole_numbers("int8", 9, 20), whole_numbers("int8", 20, 9)
    padded = [np.pad(z.astype("int32"), 1, constant_values=300) for z in (x, y)]
    first, second = run(function, array(x), array(y))
    np.testing.assert_array_equal(first, x.astype("uint16").astype("int32") @ y.astype("int32"))
    np.testing.assert_array_equal(second, padded[0] @ padded[1])


def test_no_transpose_is_folded_into_a_product_of_bfloat16(on_cpu):
    def product(x, y):
        return mnp.einsum("ki,mnk->min", x, y, preferred_element_type="float32")

    x, y = whole_numbers("bfloat16", 64, 130), whole_numbers("bfloat16", 16, 16, 64)
    expected = np.einsum("ki,mnk->min", np.float32(x), np.float32(y))
    np.testing.assert_array_equal(run(product, array(x), array(y))[0], expected)


@pytest.mark.parametrize("dtypes", [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")])
@pytest.mark.parametrize(
    ("channels", "options", "has_library"),
    [
        (24, {"padding": "SAME", "rhs_dilation": (1, 2)}, True),
        (20, {"padding": ((-1, 2), (1, 0))}, True),
        (24, {"padding": ((1, 1), (2, 0)), "lhs_dilation": (2, 1)}, True),  # Each phase is a plain one.
        (20, {"padding": "SAME", "feature_group_count": 2}, False),
        (3, {"padding": "SAME"}, False),
    ],
)
def test_a_convolution_of_bytes_multiplies_bytes(dtypes, channels, options, has_library, is_cpu):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x.astype("int32"), kernel.astype("int32"), (1, 2), **options)

    x = whole_numbers(dtypes[0], 2, channels, 7, 8)
    kernel = whole_numbers(dtypes[1], 16, channels // options.get("feature_group_count", 1), 3, 3)
    name = "convolution" if is_cpu and has_library else "dot_general"
    handed = "i8" if is_cpu or kernel.shape[1] % 8 == 0 else "i32"
    assert products(convolve, array(x), array(kernel))[0] == (name, handed, handed, "i32")
    expected = jax.lax.conv_general_dilated(np.int32(x), np.int32(kernel), (1, 2), **options)
    np.testing.assert_array_equal(run(convolve, array(x), array(kernel))[0], expected)


def test_a_convolution_of_halves_may_give_float32():
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", preferred_element_type="float32")

    x, kernel = whole_numbers("bfloat16", 2, 90, 9), whole_numbers("bfloat16", 4, 90, 3)
    assert products(convolve, array(x), array(kernel)) == [("convolution", "bf16", "bf16", "f32")]
    expected = jax.lax.conv(np.float32(x), np.float32(kernel), (1,), "SAME")
    np.testing.assert_array_equal(run(convolve, array(x), array(kernel))[0], expected)


def largest_array(function, *arguments):
    shapes = re.findall(r"tensor<((?:\d+x)+)", murni.to_stablehlo(function, *arguments))
    return max(np.prod([*map(int, shape[:-1].split("x"))]) for shape in shapes)


@pytest.mark.parametrize("shape", [(3, 70, 120), (3, 6, 7), (3, 300, 256)])
def test_resizing_stores_no_terms(shape, on_cpu):
    def both(resize, vjp, x):
        y, pull = vjp(lambda x: resize(x, shape, "linear"), x)
        return y, pull(y)[0]

    x = normal(3, 210, 256)
    assert largest_array(lambda x: both(murni.image.resize, murni.vjp, x), x) <= max(x.size, np.prod(shape))
    found = run(lambda x: both(murni.image.resize, murni.vjp, x), x)
    for ours, expected in zip(found, both(jax.image.resize, jax.vjp, np.asarray(x))):
        np.testing.assert_allclose(ours, expected, atol=5e-4)


@pytest.mark.parametrize("count", [5, 32, 75])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("sum", "float32"), ("sum", "bfloat16"), ("max", "uint8"), ("any", "bool")]
)
def test_gathered_rows_are_reduced_as_they_are_read(count, kind, dtype, on_cpu):
    def reduced(x, places, keep, np=mnp):
        return getattr(np, kind)(np.where(keep[..., None], x[places], x[0]), 1)

    rng = np.random.default_rng(0)
    arguments = whole_numbers(dtype, 50, 128), rng.integers(0, 50, (110, count), np.int32), rng.random(count) < 0.7
    assert largest_array(reduced, *map(array, arguments)) <= 110 * 128 * max(count // 32, 1)
    np.testing.assert_array_equal(run(reduced, *map(array, arguments))[0], reduced(*arguments, np))


def test_a_long_chain_is_stored_only_where_it_would_run_again_for_each_read(on_cpu):
    def drawn(seed, shape, random=murni.random):
        return random.uniform(random.key(seed), shape)

    def looked_up(seed, table, random=murni.random):
        return table[(drawn(seed, (600,), random) * 50).astype("int32")]

    def barriers(function):
        return murni.to_stablehlo(function, 3, table).count("optimization_barrier")

    table = normal(50, 16)
    assert barriers(looked_up) == barriers(lambda seed, table: drawn(seed, (600, 1)) * table[0]) == 1
    assert barriers(lambda seed, table: drawn(seed, (600, 16)) * table[0]) == 0
    assert barriers(lambda seed, table: drawn(seed, ()) * mnp.tile(table, 9)) == 0
    found = run(looked_up, array(np.int32(3)), table)[0]
    np.testing.assert_array_equal(found, looked_up(3, np.asarray(table), jax.random))
