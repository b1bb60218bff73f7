"""The functions and keywords that the JAX of the table lacks, against NumPy or the values that JAX 0.12.2 gives."""

import fractions

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import murni
import murni.numpy as jnp
from murni import lax, random
from murni.sharding import PartitionSpec as P

X = np.float32([-0.9, -0.3, 1e-9, 0.2, 0.7])
FORMULAS = {
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "tanpi": lambda x: np.tan(np.pi * x),
    "asinpi": lambda x: np.arcsin(x) / np.pi,
    "acospi": lambda x: np.arccos(x) / np.pi,
    "atanpi": lambda x: np.arctan(x) / np.pi,
    "exp2m1": lambda x: np.expm1(x * np.log(2)),
    "log2p1": lambda x: np.log1p(x) / np.log(2),
    "one_minus_square": lambda x: 1 - x * x,
}


def test_values_and_slopes():
    def every(x):
        return [murni.value_and_grad(getattr(lax, name))(x) for name in FORMULAS]

    for found in (murni.vmap(every)(X), murni.jit(murni.vmap(every))(X)):
        for (value, slope), (name, formula) in zip(found, FORMULAS.items()):
            assert_allclose(value, formula(np.float64(X)), 1e-6, err_msg=name)
            assert_allclose(slope, formula(np.float64(X) + 1e-30j).imag * 1e30, 1e-6, err_msg=name)
    with pytest.raises(TypeError, match="sinpi takes real floats"):
        lax.sinpi(jnp.arange(2))


def test_special_points_are_exact():
    x = jnp.array([0.5, 1, -3, 1.5, 1e7 + 1, 1e20])
    assert_array_equal(murni.jit(lax.sinpi)(x), [1, 0, 0, -1, 0, 0])
    assert_array_equal(lax.cospi(x), [0, -1, -1, 0, -1, 1])
    assert_array_equal(lax.tanpi(x[:4]), [np.inf, 0, 0, -np.inf])
    assert [lax.atan2pi(1.0, -1.0), lax.log2(8.0), lax.log2p1(7.0), lax.exp2m1(10.0)] == [0.75, 3, 3, 1023]
    a = np.float32(1.1)
    lost = float(fractions.Fraction(float(a)) ** 2 - fractions.Fraction(float(a * a)))
    assert murni.jit(lax.fma)(a, a, -(a * a)) == lax.fma(a, a, -(a * a)) == lost != 0
    assert lax.fmuladd(2.0, 3.0, 1.0) == 7


@pytest.mark.parametrize("count", [0, 1, 4, 12])
def test_polynomial(count):
    terms = np.arange(count, dtype=np.float32) + 1
    assert_allclose(lax.polynomial(X, terms), np.polyval(terms[::-1], X), 1e-4)


def test_a_loop_over_tiles():
    x = np.arange(24).reshape(4, 6)

    @lax.nd_loop((2, 3), init=jnp.zeros((4, 6), int))
    def weighted(i, j, out):
        return lax.block_update(out, (3 * i + j) * lax.block_slice(x, (2, 2), (2 * i, 2 * j)), (2 * i, 2 * j))

    assert_array_equal(weighted, x * np.kron(np.arange(6).reshape(2, 3), np.ones((2, 2))))


def test_scaled_and_sparse_products():
    def dense(x, **options):
        identity = np.eye(8, dtype=np.int8)
        return lax.dot_general_ext(np.int8([x]), identity, (((1,), (0,)), ((), ())), None, np.float32, **options)[0]

    strided = lax.BlockScaling(np.float32([[0.5, 10]]), np.int8([[1, 0]]), (4,), (2,))
    assert dense(range(8), lhs_block_scaling=strided).tolist() == [-0.5, 0, 20, 30, 1.5, 2, 60, 70]
    padded = lax.BlockScaling(np.float32([[1, 2, 9]]), block_sizes=(5,))
    assert dense([1] * 8, lhs_block_scaling=padded).tolist() == [1] * 5 + [2] * 3
    sparsity = lax.StructuredSparsity(np.int32([[0, 2]]), 1, 4, 2, 1)
    assert dense([7, 9], lhs_sparsity=sparsity).tolist() == [7, 0, 0, 0, 0, 9, 0, 0]
    with pytest.raises(TypeError, match="do not tile an axis of 8"):
        dense(range(8), lhs_block_scaling=lax.BlockScaling(np.ones((1, 3))))


def test_ragged_all_to_all():
    def exchange(x, *tables):
        return lax.ragged_all_to_all(x, jnp.full(4, -1.0), *tables, axis_name="i")

    x, tables = (
        np.float32([[1, 2, 5], [3, 4, 0]]),
        np.int32([[[0, 1]] * 2, [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]]),
    )
    mapped, expected = murni.vmap(exchange, axis_name="i"), np.float32([[1, 3, -1, -1], [2, 5, 4, -1]])
    assert_array_equal(mapped(x, *tables), expected)
    assert_array_equal(murni.grad(lambda x: (mapped(x, *tables) ** 2).sum())(x), 2 * x)
    sharded = murni.shard_map(exchange, mesh=murni.make_mesh([2], ["i"]), in_specs=P("i"), out_specs=P("i"))
    assert_array_equal(sharded(x.ravel(), *tables.reshape(4, 4)), expected.ravel())
    with pytest.raises(IndexError, match="do not fit"):
        mapped(x[:, :2], *tables)


def test_extremes():
    x = np.float32([1, -np.nan, 3, 0, 3])
    assert jnp.top_k(x, 3)[1].tolist() == [1, 2, 4] and jnp.top_k(x, 2, mode="smallest")[0].tolist() == [0, 1]
    assert jnp.minmax(x, initial=(2, 7), where=x > 0) == (1, 7)


def test_keywords():
    x, layout = jnp.ones((4, 4)), murni.NamedSharding(murni.make_mesh([2], ["i"]), P("i"))
    placed = jnp.sum(x, 0, out_sharding=layout, reduction_order="unordered"), jnp.logspace(0, 1, 4, device=layout)
    assert all(y.sharding == layout for y in (*placed, murni.nn.one_hot(x[0], 2, out_sharding=layout)))
    assert jnp.nanvar(jnp.array([1, 3, jnp.nan]), correction=1) == 2
    with pytest.raises(NotImplementedError, match="write a scan"):
        jnp.dot(x, x, reduction_order="linear")


def test_random_modes():
    key = random.key(0)
    assert [x[0] for x in random.bits(key, (2,), num_streams=2)] == [1797259609, 2579123966]
    assert [x[1] for x in random.bits(key, (2,), "uint8", num_streams=4)] == [36, 120, 47, 127]
    assert_allclose(random.normal(key, (3,), mode="high"), [-1.6226428, -2.0252647, 0.96326005], 1e-6)
    assert_allclose(random.normal(key, (3,), mode="highest"), [1.3947681, 0.5718714, -1.8160866], 1e-6)
    drawn = random.truncated_normal(key, 5, 9, (2000,), mode="high")
    assert drawn.dtype == np.float32 and scipy.stats.kstest(drawn, scipy.stats.truncnorm(5, 9).cdf).pvalue > 0.01
    with pytest.raises(ValueError, match="method is one of"):
        random.gamma(key, 1.0, method="quick")
