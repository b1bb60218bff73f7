"""Floats of at most 8 bits and integers of at most 4, against ml_dtypes and JAX."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import murni
import murni.nn
import murni.numpy as mnp
import murni.random
from murni import lax
from murni.sharding import NamedSharding, PartitionSpec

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


def every_value(name):
    return BYTES[: 2 ** murni.dtypes.itemsize_bits(name)].view(name)


def assert_same_values(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(np.asarray(found).astype(np.float32), np.asarray(expected).astype(np.float32))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn"])
def test_all_pairs_of_floats_compute_as_in_ml_dtypes(name):
    def results(lib, x, y):
        tests = [lib.isfinite(x), lib.isinf(x), lib.isnan(x), x < y, x == y]
        return [x + y, x * y, x / y, lib.maximum(x, y), abs(x), *tests]

    x = every_value(name)
    with np.errstate(all="ignore"):
        expected = results(np, x[:, None], x)
    for found in both_ways(lambda x: results(mnp, x[:, None], x), x):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_values(ours, theirs)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn"])
def test_sorting_and_neighbours_follow_the_values(name):
    x = every_value(name)
    wide = x.astype(np.float32)
    assert_same_values(mnp.sort(x), np.sort(wide).astype(name))
    np.testing.assert_array_equal(mnp.argsort(x), np.argsort(wide, kind="stable"))
    np.testing.assert_array_equal(mnp.signbit(x), np.signbit(wide))
    ladder = np.unique(wide[np.isfinite(wide)]).astype(name)
    assert_same_values(mnp.nextafter(ladder[:-1], ladder[-1]), ladder[1:])
    assert_same_values(mnp.nextafter(ladder[1:], ladder[0]), ladder[:-1])


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_all_pairs_of_integers_compute_as_in_jax(name):
    def results(module, x):
        numpy, lax = module.numpy, module.lax
        x, y = numpy.broadcast_arrays(x[:, None], x)
        shifts = [lax.shift_left(x, y), lax.shift_right_logical(x, y), lax.shift_right_arithmetic(x, y)]
        packed = [y.view("uint8"), y.view("uint8").view(name), lax.bitcast_convert_type(y[:, :4], "int16")]
        return [x + y, x * y, x < y, ~x, lax.clz(x), numpy.sort(y), numpy.arange(16)[y & 7], *shifts, *packed]

    x = every_value(name)
    expected = jax.jit(lambda x: results(jax, x))(x)
    for found in both_ways(lambda x: results(murni, x), x):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_values(ours, theirs)
    wide = np.outer(x.astype(np.int32), np.arange(16)).astype(name).astype(np.int32)
    for found in both_ways(lambda x: [x @ x, mnp.matmul(x, x, preferred_element_type="int32")], wide.astype(name)):
        assert_same_values(found[0], (wide @ wide).astype(name))
        assert_same_values(found[1], wide @ wide)
    assert mnp.arange(16)[x].tolist() == list(range(16))  # A negative index counts from the end.
    assert lax.population_count(x).tolist() == np.bitwise_count(BYTES[:16]).tolist()


def test_sums_and_products_round_once():
    ones = np.ones(256, E4M3)  # Adding in this type would stop at 16.
    totals = lambda x: [x.sum(), x @ x, x.cumsum()[-1], x[:1].at[np.zeros(255, int)].add(x[1:])[0]]  # noqa: E731
    for found in both_ways(totals, ones):
        assert [(total.dtype, float(total)) for total in found] == [(E4M3, 256)] * 4
    large = np.full(3, 448, E4M3)
    assert lax.dot(large, large.astype(E5M2), preferred_element_type="float32") == 3 * 448**2


def test_a_running_sum_of_small_integers_does_not_wrap_unseen():
    with pytest.raises(OverflowError, match="does not fit in int4"):
        mnp.cumsum(mnp.ones(20, "int4"))


def test_a_masked_softmax_needs_no_infinity():
    assert murni.nn.softmax(mnp.ones(3, E4M3), where=np.array([True, False, True])).tolist() == [0.5, 0, 0.5]


def test_cotangents_add_up_in_float32():
    def loss(w):
        return lax.scan(lambda total, _: (total + w.astype("float32"), None), 0.0, length=256)[0]

    for slope in both_ways(murni.grad(loss), np.ones((), E4M3)):
        assert (slope.dtype, float(slope)) == (E4M3, 256)
    ties = murni.grad(lambda x: x.max().astype("float32"))(mnp.ones(512, E4M3))
    assert ties.tolist() == [1 / 512] * 512


def test_batched_gradients_of_a_quantised_product_are_jaxs():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(5, 8)).astype("float32"), rng.normal(size=(8, 3)).astype("float32")

    def slopes(module):
        def loss(w, x):
            return module.numpy.dot(x.astype(E4M3), w.astype(E4M3), preferred_element_type="float32").sum()

        return module.jit(module.vmap(module.grad(loss), (None, 0)))(w, x)

    np.testing.assert_array_equal(slopes(murni), slopes(jax))


def test_loops_constants_and_callbacks_carry_the_bytes():
    table = BYTES.view(E5M2)  # It has several NaNs, which arithmetic would merge.

    def shuffle(x):
        x = lax.fori_loop(0, 3, lambda i, x: mnp.roll(x, 1).at[i].set(mnp.asarray(table)[255 - i]), x)
        return murni.pure_callback(lambda x: np.asarray(x)[::-1], murni.ShapeDtypeStruct(x.shape, x.dtype), x)

    expected = table
    for i in range(3):
        expected = np.roll(expected, 1)
        expected[i] = table[255 - i]
    for found in both_ways(shuffle, table):
        assert_same_bits(found, expected[::-1])


def test_sharded_arrays():
    x = np.random.default_rng(0).integers(-3, 4, (10, 6)).astype(E4M3)
    rows = murni.device_put(x, NamedSharding(murni.make_mesh((4,), ("x",)), PartitionSpec("x")))
    function = lambda x: (x[::-1], x * 2, x.sum(0), x.max(0), x.T @ x)  # noqa: E731
    for found in (function(rows), murni.jit(function)(rows)):
        for ours, theirs in zip(found, function(x.astype(np.float32))):
            assert_same_values(ours, theirs.astype(E4M3))
    views = [np.asarray(shard.data) for shard in rows.addressable_shards]  # These make donation copy.
    assert_same_values(murni.jit(lambda x: x.at[0].set(0), donate_argnums=0)(rows)[1:], x[1:])
    assert_same_values(views[0], x[:3])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_pytorch_tensors_come_and_go(name):
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    assert_same_bits(murni.jit(lambda x: x)(tensor), BYTES.view(name))
    back = torch.from_dlpack(mnp.asarray(tensor))
    assert back.dtype == tensor.dtype and back.view(torch.uint8).tolist() == BYTES.tolist()


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.uniform(random.key(0), (50,), E4M3),
        lambda random: random.normal(random.key(0), (50,), E5M2),
        lambda random: random.randint(random.key(0), (50,), -3, 6, "int4"),
    ],
)
def test_random_values_are_jaxs(draw):
    assert_same_values(draw(murni.random), draw(jax.random))


def test_random_refuses_types_that_cannot_hold_its_distributions():
    with pytest.raises(ValueError, match="Draw in float32"):
        murni.random.normal(murni.random.key(0), (3,), "float4_e2m1fn")
