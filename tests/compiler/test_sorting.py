import functools
import tracemalloc

import numpy as np
import pytest
from compiler.harness import array, run_for, runnable, translated

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu.ir.program import Sort, SortMethod
from murni.primitives.reductions import argsort
from murni.primitives.selection import argselect

SHAPES = [(3, 1), (5, 2), (4, 13), (70, 129), (2, 256), (3, 1000), (70_001,), (140_000,)]


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_sorts_match_numpy(shape, dtype):
    data = np.random.default_rng(0).normal(0, 40, shape).round().astype(dtype)
    if dtype == "float32":
        data.flat[::7], data.flat[::11], data.flat[::13] = -np.nan, np.inf, -np.inf
    values, order = murni.jit(lambda x: (mnp.sort(x), mnp.argsort(x)))(mnp.asarray(data, dtype))
    np.testing.assert_array_equal(values, np.sort(data))
    np.testing.assert_array_equal(order, np.argsort(data, stable=True))


@pytest.mark.parametrize(("length", "count"), [(5, 5), (100, 3), (1000, 40), (30_000, 60)])
def test_top_k_prefers_the_first_of_equals(length, count):
    data = np.random.default_rng(1).integers(0, 500, (3, length), np.int32)
    positions = murni.jit(lambda x: lax.top_k(x, count)[1])(data)
    np.testing.assert_array_equal(positions, np.argsort(-data, stable=True)[:, :count])


def awkward_rows(length, dtype):
    """Random keys, and those that a sample judges badly: few values, one very common one, in order, and periodic."""
    rng, steps = np.random.default_rng(length), np.arange(length)
    noise = rng.integers(-(2**30), 2**30, length)
    rows = [noise, noise % 2, noise % 7, noise * (noise % 16 == 0), steps, -steps, steps % 64, 0 * steps]
    rows += [
        1 << noise % 31,
        np.where(noise % 3, np.iinfo(dtype).max, noise),
        np.where(noise % 3, np.iinfo(dtype).min, 0),
    ]
    return np.array(rows, dtype)


@pytest.mark.parametrize("cpu", ["host", "avx2", "sse2"])
@pytest.mark.parametrize(("length", "dtype"), [(259, np.int32), (1500, np.int64)])
def test_selection_finds_every_rank_in_stable_order(length, dtype, cpu):
    keys = awkward_rows(length, dtype).view(np.dtype(dtype).str.replace("i", "u"))
    ranks = np.tile(
        np.r_[-1 : length + 1, np.random.default_rng(2).permutation(length)].astype(np.int32), (len(keys), 1)
    )
    found = run_for(runnable(cpu), lambda *xs: (argselect(*xs), argsort(xs[0], 37)), array(keys), array(ranks))
    order = np.argsort(keys, stable=True)
    np.testing.assert_array_equal(found[0], np.take_along_axis(order, ranks.clip(0, length - 1), 1))
    np.testing.assert_array_equal(found[1], order[:, :37])
    np.testing.assert_array_equal(argselect(array(keys), array(ranks[:, ::50])), found[0][:, ::50])


PARTS = {
    "least": lambda xp, x: xp.argsort(x, stable=True)[:, 2:30],
    "greatest": lambda xp, x: xp.argsort(x, stable=True)[:, ::-1][:, :30],
    "middle": lambda xp, x: xp.sort(x.T, 0)[499:501] * 2,
    "two slices": lambda xp, x: (lambda y: y[:, 3] - y[:, 20])(xp.sort(x)),
    "partition": lambda xp, x: xp.partition(x, 300)[:, 300],
    "argpartition": lambda xp, x: xp.sort(xp.take_along_axis(x, xp.argpartition(x, 10)[:, :10], 1)),
    "top partition": lambda xp, x: xp.sort(xp.partition(x, -10)[:, -10:]),
    "top argpartition": lambda xp, x: xp.sort(xp.take_along_axis(x, xp.argpartition(x, -10)[:, -10:], 1)),
    "median": lambda xp, x: xp.median(x, 1),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_few_ranks_of_a_row_are_selected_without_sorting_it(name):
    data = np.random.default_rng(3).normal(0, 40, (9, 1000)).round().astype(np.float32)
    part = functools.partial(PARTS[name], mnp)
    np.testing.assert_array_equal(murni.jit(part)(data), PARTS[name](np, data))
    sorts = translated(part, array(data)).steps(Sort)
    assert {sort.method for sort in sorts if sort.length > 64} in ({SortMethod.PARTITION}, {SortMethod.SELECTION})


def test_the_greatest_of_one_long_row_are_selected_by_many_tasks():
    data = np.random.default_rng(4).integers(-5000, 0, 300_001, np.int32)
    data[-3:], data[: len(data) // 2] = 0, np.iinfo(np.int32).min
    positions = murni.jit(lambda x: lax.top_k(x, 90)[1])(data)
    np.testing.assert_array_equal(positions, np.argsort(~data, stable=True)[:90])
    assert translated(lambda x: lax.top_k(x, 90), array(data)).steps(Sort)[0].rows >= 8


def test_quantiles_by_selection_skip_nans_and_have_gradients():
    data, q = np.random.default_rng(5).normal(size=(3, 2001)).astype(np.float32), np.float32([0, 0.3, 0.77, 1])
    slopes = murni.jit(murni.grad(lambda x: mnp.median(x, 1).sum()))(data)
    np.testing.assert_array_equal(slopes, data == np.median(data, 1, keepdims=True))
    data[0, ::3], data[1, 5:] = np.nan, -np.nan
    for run in (mnp.nanquantile, murni.jit(mnp.nanquantile, static_argnums=2)):
        np.testing.assert_allclose(run(data, q, 1), np.nanquantile(data, q, 1), atol=1e-5)


@pytest.mark.parametrize("kth", [0, 7, 148, 150, -1])
def test_argpartition_gives_the_others_in_their_order(kth):
    data = np.random.default_rng(6).integers(0, 50, (300, 4), np.int32)
    low, high = np.split(np.argsort(data, 0, stable=True), [kth % 300 + 1])
    np.testing.assert_array_equal(murni.jit(lambda x: mnp.argpartition(x, kth, 0))(data), [*low, *np.sort(high, 0)])


def test_many_eager_quantiles_take_no_copy_of_the_row_each():
    data, q = np.random.default_rng(7).integers(0, 9, 100_000).astype(np.float32), np.arange(9, dtype=np.float32) / 8
    np.testing.assert_array_equal(mnp.quantile(data, q), np.quantile(data, q))
    tracemalloc.start()
    try:
        mnp.quantile(data, q)
        assert tracemalloc.get_traced_memory()[1] < 12 * data.nbytes
    finally:
        tracemalloc.stop()


def test_quantiles_reach_ranks_that_float32_cannot_hold():
    def quantiles():
        return mnp.quantile((mnp.arange(2**24 + 5) - 2**23).astype(np.float32), np.float32([0.5, 1]))

    np.testing.assert_array_equal(murni.jit(quantiles)(), [2, 2**23 + 4])
