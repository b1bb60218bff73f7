import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import lax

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
