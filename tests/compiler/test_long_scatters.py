"""Long scatters give NumPy's results whichever way they are split, and whatever the order of their places."""

import numpy as np
import pytest
from combinations.guards import guard_pages
from compiler.harness import array, run_for, runnable, translated

import murni
import murni.numpy as mnp
from murni.compiler.cpu.ir.program import Branch, Kernel, Loop

COUNT = 150_001
UFUNCS = {"add": np.add, "max": np.maximum, "multiply": np.multiply}


def orders(size):
    """Places in no order, and rising: plainly, with padding, with one huge segment, and but for one of them."""
    random = np.random.default_rng(size).integers(0, size, COUNT, np.int32)
    rising = np.sort(random)
    nearly, huge = rising.copy(), rising.copy()
    nearly[77_777], huge[1000:90_000] = 0, huge[1000]
    return [random, rising, rising + 900, huge, nearly, rising - 900, 0 * rising, 0 * rising + size]


def expected(method, x, places, updates):
    result, inside = x.copy(), (places >= 0) & (places < len(x))
    if method == "set":
        result[places[inside]] = updates[inside]
    else:
        UFUNCS[method].at(result, places[inside], updates[inside])
    return result


@pytest.mark.parametrize(
    ("method", "table"),
    [("add", (9000,)), ("add", (400_000,)), ("add", (30_000, 3)), ("add", (40,)),
     ("max", (20_000,)), ("set", (20_000,)), ("multiply", (50_000,))],
    ids=str,
)  # fmt: skip
def test_places_in_any_order(method, table):
    scatter = murni.jit(lambda x, i, u: getattr(x.at[i], method)(u, mode="drop", wrap_negative_indices=False))
    rng = np.random.default_rng(0)
    x, updates = (rng.integers(-9, 9, shape).astype(np.float32) for shape in (table, (COUNT, *table[1:])))
    x[::2] = -0.0
    updates = np.where(updates < 0, -1, 1).astype(np.float32) if method == "multiply" else updates + 0.5
    for places in orders(table[0]):
        assert np.asarray(scatter(x, places, updates)).tobytes() == expected(method, x, places, updates).tobytes()


def test_a_histogram_for_each_column_is_split_along_the_rows():
    def histograms(bins):
        return mnp.zeros((16, 9), "int32").at[bins, mnp.arange(9)].add(1, mode="drop")

    bins = np.random.default_rng(1).integers(0, 16, (20_001, 9), np.int32)
    np.testing.assert_array_equal(murni.jit(histograms)(bins).T, [np.bincount(column) for column in bins.T])
    assert max(kernel.tasks for kernel in translated(histograms, array(bins)).steps(Kernel)) > 9


def test_a_loop_tests_the_order_of_its_segments_once():
    def passes(x, source, target):
        def step(_, x):
            return murni.ops.segment_max(x.at[source].get(mode="clip"), target, len(x))

        return murni.lax.fori_loop(0, 3, step, x)

    x, (source, target, *_) = np.arange(9000, dtype=np.float32), orders(9000)
    translation = translated(passes, *map(array, (x, source, target)))
    (branch,) = translation.steps(Branch, translation.steps(Loop)[-1:])
    assert branch.selector not in translation.steps(Loop)[-1].writes
    assert all(max(k.tasks for k in translation.steps(Kernel, body)) >= 8 for body in branch.bodies)
    found = murni.jit(passes)(x, source, target)
    for _ in range(3):
        x = expected("max", np.full_like(x, -np.inf), target, x[source])
    np.testing.assert_array_equal(found, x)


@pytest.mark.parametrize(("cpu", "dtype"), [("avx2", np.float32), ("avx2", np.int64), ("sse2", np.int32)])
def test_vectors_of_any_width_merge_the_updates_of_a_segment(cpu, dtype):
    places, updates = orders(9000)[2], np.random.default_rng(2).integers(-99, 99, COUNT).astype(dtype)
    with guard_pages(at_start=False):
        (found,) = run_for(runnable(cpu), lambda *xs: murni.ops.segment_max(*xs, 9000), array(updates), array(places))
    lowest = np.full(9000, -np.inf if dtype == np.float32 else np.iinfo(dtype).min, dtype)
    np.testing.assert_array_equal(found, expected("max", lowest, places, updates))
