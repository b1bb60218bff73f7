"""Work reaches many threads, in tasks that depend on shapes alone: grids, loops over examples, scans and scatters."""

import hashlib

import numpy as np
import pytest
from combinations.guards import guard_pages
from compiler.harness import array, assert_close, eagerly, normal, output_of, start_python, translated

import murni
import murni.nn
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.program import Kernel, Loop, Sort, Within


def floats(*shape):
    return mnp.broadcast_to(mnp.float32(0), shape)


def integers(high, *shape, low=0):
    return array(np.random.default_rng([high, *shape]).integers(low, high, shape, np.int32))


def speed_up(function, *arguments, cores=16):
    return cost_model.speed_up(translated(function, *arguments).program.steps, cores)


def check(function, *arguments, tolerance=1e-4):
    with guard_pages(at_start=False):
        assert_close(murni.jit(function)(*arguments), eagerly(function, *arguments), tolerance)


@pytest.mark.parametrize("shapes", [[(128, 700), (700, 512)], [(200, 900), (900, 384)], [(3, 20, 300), (300, 1024)]])
def test_a_product_of_few_rows_has_a_second_dimension_of_tasks(shapes):
    def layer(x, w):
        return mnp.tanh(x @ w / 30) + 1

    arguments = [normal(*shape) for shape in shapes]
    assert max(kernel.tasks for kernel in translated(layer, *arguments).steps(Kernel)) >= 12
    assert any(
        len(kernel.grid) == 2 for kernel in translated(layer, floats(512, 1024), floats(1024, 1024)).steps(Kernel)
    )
    check(layer, *arguments)


@pytest.fixture
def few_tasks(monkeypatch):
    """Then small programs have more tiles than tasks, as huge ones do."""
    monkeypatch.setattr(cost_model, "MOST_TASKS", 3)
    monkeypatch.setattr(cost_model, "MANY_TASKS", 16)


@pytest.mark.parametrize("rows", [4096, 5003])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: mnp.sin(x).sum(0),
        lambda x: (x.max(), x.argmin(0)),
        lambda x: x.T @ x,
        lambda x: murni.nn.softmax(x).prod(0),
    ],
)
def test_a_task_carries_its_sums_from_tile_to_tile(few_tasks, function, rows):
    translation = translated(function, x := normal(rows, 70))
    kernels = [k for k in translation.steps(Kernel) if any(out.carried for n in k.nests for out in n.outputs)]
    assert kernels and all(translation.steps(Loop, k.body) and translation.steps(Within, k.body) for k in kernels)
    check(function, x)


def test_no_kernel_has_more_than_a_few_hundred_tasks():
    kernels = translated(lambda x: (mnp.tanh(x), murni.nn.softmax(x).sum(0)), floats(1 << 20, 500)).steps(Kernel)
    assert 64 <= max(kernel.tasks for kernel in kernels) <= 256


def swing(state, kicks):
    def step(state, kick):
        speed = 0.9 * state[1] - 0.1 * mnp.sin(state[0]) + kick
        return mnp.stack([state[0] + 0.1 * speed, speed]), speed

    return lax.scan(step, state, kicks)


def settle(x):
    """It writes to a row as it goes, and takes more steps for some examples than for others."""

    def step(state):
        count, x, row = state
        return count + 1, 0.7 * x, row.at[count % 5].set(x[0], mode="drop")

    return lax.while_loop(lambda state: mnp.abs(state[1]).max() > 0.01, step, (0, x, mnp.zeros(5)))


def diffuse(u):
    return lax.fori_loop(0, 9, lambda _, u: mnp.tanh(mnp.pad(u, 1)[2:] + mnp.pad(u, 1)[:-2] - mnp.roll(u, 3)), u)


def with_shared_state(x, weights):
    def step(state, weight):
        scale, x = state
        x = lax.cond(scale > 1, mnp.sin, mnp.cos, x)
        return (scale * 0.9 + weight, lax.fori_loop(0, 2, lambda _, x: mnp.tanh(x * scale), x)), scale

    return lax.scan(step, (mnp.float32(1), x), weights)


def recurrent_loss(w, b, xs):
    return lax.scan(lambda h, x: (mnp.tanh(h @ w / 8 + b + x), None), mnp.zeros(xs.shape[1:]), xs)[0].sum()


DISTRIBUTED = {
    "scan": lambda n: (murni.vmap(swing), normal(n, 2), normal(n, 40)),
    "while": lambda n: (murni.vmap(settle), mnp.exp(3 * normal(n, 2))),
    "nested while": lambda n: (
        murni.vmap(lambda x: lax.fori_loop(0, 3, lambda _, x: 9 * settle(x)[1], x)),
        normal(n, 2),
    ),
    "stencil": lambda n: (murni.vmap(diffuse), normal(n, 45)),
    "shared state": lambda n: (with_shared_state, normal(n, 40), normal(12)),
    "gradient": lambda n: (murni.grad(recurrent_loss, (1, 2)), normal(64, 64), normal(64), normal(9, n, 64)),
}


@pytest.mark.parametrize("count", [512, 1009])
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_loop_over_independent_examples_forks_once(name, count):
    function, *arguments = DISTRIBUTED[name](count)
    translation = translated(function, *arguments)
    assert not translation.steps(Loop)
    assert any(kernel.tasks > 1 and translation.steps(Loop, kernel.body) for kernel in translation.steps(Kernel))
    check(function, *arguments)


@pytest.mark.parametrize("name", ["while", "shared state"])
def test_a_task_runs_several_blocks(few_tasks, name):
    check(*DISTRIBUTED[name](1009))


COUPLED = {
    "mean": lambda x: lax.fori_loop(0, 9, lambda _, x: mnp.tanh(x - x.mean()), x),
    "neighbour": lambda x: lax.fori_loop(0, 9, lambda _, x: mnp.tanh(x + mnp.roll(x, (1, 1), (0, 1))), x),
    "flat shift": lambda x: lax.fori_loop(0, 9, lambda _, x: mnp.tanh(mnp.pad(x.ravel(), 1)[2:]).reshape(x.shape), x),
    "transpose": lambda x: lax.fori_loop(0, 9, lambda _, x: mnp.tanh(x + 2 * x.T), x),
    "until all": lambda x: lax.while_loop(lambda x: (mnp.abs(x) > 0.1).any(), lambda x: 0.7 * mnp.sin(x), x),
    "partly masked": lambda x: lax.while_loop(
        lambda s: s[0].any(), lambda s: (s[0] & (mnp.abs(s[1]) > 0.1), 0.7 * mnp.sin(s[1])), (x < 9, x)
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loop_whose_examples_meet_stays_whole(name):
    assert translated(COUPLED[name], normal(128, 128)).steps(Loop)
    check(COUPLED[name], normal(128, 128))


@pytest.mark.parametrize("shape", [(300_000,), (200_003, 3), (2, 150_001)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_long_scans_are_blocked(shape, dtype):
    axis, data = int(np.argmax(shape)), (9 * np.random.default_rng(0).random(shape)).astype(dtype)
    data[data > 8] = 0

    def scans(x):
        return lax.cumsum(x, axis), lax.cumsum(x, axis, reverse=True), lax.cummax(x * x, axis)

    with guard_pages(at_start=True):
        forward, backward, peak = map(np.asarray, murni.jit(scans)(array(data)))
    np.testing.assert_allclose(forward, np.cumsum(data, axis, np.float64), rtol=1e-7)
    np.testing.assert_allclose(backward, np.flip(np.cumsum(np.flip(data, axis), axis, np.float64), axis), rtol=1e-7)
    np.testing.assert_array_equal(peak, np.maximum.accumulate(data * data, axis))
    assert (np.diff(forward, axis=axis) >= 0).all()
    assert speed_up(scans, array(data)) > 6


def test_a_running_product_does_not_overflow_within_a_block():
    data = np.ones(400_000, np.float32)
    data[0], data[200_000:200_002] = 1e-30, 1e30
    np.testing.assert_allclose(murni.jit(mnp.cumprod)(data)[-1], 1e30, rtol=1e-6)


@pytest.mark.parametrize("method", ["add", "set", "max", "multiply"])
@pytest.mark.parametrize(("table", "count"), [((700_001,), 90_001), ((30_000, 24), 40_000)], ids=str)
def test_a_scatter_is_split_by_destination_and_keeps_its_order(method, table, count):
    def scatter(x, places, updates):
        return getattr(x.at[places], method)(updates, mode="drop")

    x, updates = normal(*table), normal(count, *table[1:])
    places = np.array(integers(table[0] + 99, count))
    places[::50] = 7
    arguments = x, array(places), updates
    assert any(k.tasks >= 8 and k.nests[0].span for k in translated(scatter, *arguments).steps(Kernel))
    expected, inside = np.array(x), places < table[0]
    if method == "set":
        expected[places[inside]] = np.asarray(updates)[inside]
    else:
        {"add": np.add, "max": np.maximum, "multiply": np.multiply}[method].at(
            expected, places[inside], np.asarray(updates)[inside]
        )
    with guard_pages(at_start=False):
        np.testing.assert_array_equal(murni.jit(scatter)(*arguments), expected)


def test_scatters_share_their_bins_across_the_steps_of_a_loop():
    def passes(x, source, target):
        return lax.fori_loop(
            0, 3, lambda _, x: mnp.tanh(murni.ops.segment_sum(x.at[source].get(mode="clip"), target, len(x))), x
        )

    arguments = normal(20_000, 32), integers(20_000, 50_000), integers(20_001, 50_000)
    translation = translated(passes, *arguments)
    inside = [nest for kernel in translation.steps(Kernel, translation.steps(Loop)) for nest in kernel.nests]
    assert any(nest.span for nest in inside) and not any(len(nest.outputs) == 3 for nest in inside)
    check(passes, *arguments)


@pytest.mark.parametrize("shape", [(16_385,), (65_536,), (3, 150_000), (1_100_000,)], ids=str)
def test_a_long_row_is_sorted_by_many_tasks(shape):
    data = np.asarray(integers(50_000, *shape, low=-50_000))
    with guard_pages(at_start=False):
        values, order = murni.jit(lambda x: (mnp.sort(x), mnp.argsort(x)))(data)
    np.testing.assert_array_equal(values, np.sort(data))
    np.testing.assert_array_equal(order, np.argsort(data, kind="stable"))
    assert all(sort.length < shape[-1] for sort in translated(mnp.sort, array(data)).steps(Sort))


def test_small_independent_kernels_share_a_fork():
    def function(*xs):
        return [mnp.tanh(x) for x in xs]

    arguments = [normal(3000 + n) for n in range(10)]
    assert [kernel.tasks for kernel in translated(function, *arguments).steps(Kernel)] == [10]
    check(function, *arguments)


def digest():
    """Of the results of a program of each kind."""

    def program(x, w, places, chains):
        product = mnp.tanh(x @ w)
        return (
            product,
            x.T @ product,
            product.sum(0),
            mnp.cumsum(product.ravel()),
            mnp.zeros(600_000).at[places].add(product.ravel()),
            mnp.sort(product.ravel()),
            murni.vmap(settle)(chains),
            murni.grad(recurrent_loss, (0, 1))(w[:64, :64], w[0, :64], product.reshape(8, -1, 64)),
        )

    results = murni.jit(program)(normal(300, 700), normal(700, 512), integers(600_000, 300 * 512), normal(3001, 2))
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in murni.tree.leaves(results))).hexdigest()


def test_the_bits_are_the_same_on_any_number_of_threads():
    expected, code = digest(), "from compiler.test_tasks import digest; print(digest())"
    children = [start_python(code, MURNI_NUM_THREADS=threads) for threads in (1, 2, 5, 64)]
    assert [*map(output_of, children)] == [expected] * 4


def test_the_blocks_of_a_loop_and_those_of_a_long_sum_are_told_apart():
    def settled(a, w):
        return lax.scan(lambda c, _: (mnp.mean(mnp.tanh(c * w + a)), None), 0.5, None, length=2)[0]

    a, w = normal(500), normal(31 * 4096)
    found = murni.jit(murni.vmap(settled, (0, None)))(a, w)
    np.testing.assert_allclose(found[::50], [settled(own, w) for own in a[::50]], atol=1e-4)


@pytest.mark.parametrize(
    ("pair", "dtype"), [((1000.1, -1000), "f4"), ((1e36, -1e36), "f4"), ((1e12 + 0.1, -1e12), "f8")]
)
def test_terms_that_cancel_within_a_step_still_do(pair, dtype):
    terms = np.zeros(256, dtype)
    terms[:2] = pair

    def total(terms, times):
        return lax.scan(lambda g, t: (g + mnp.sum(terms * t), None), mnp.zeros((), dtype), times)[0]

    found = murni.jit(total)(array(terms), array(np.ones(10_000, dtype)))
    np.testing.assert_allclose(found, 10_000 * terms.sum(), rtol=1e-3)


def test_private_tables_leave_a_negative_zero_alone():
    found = murni.jit(lambda i: (-mnp.zeros(4)).at[i].add(1.0, mode="drop"))(np.zeros(70_001, np.int32))
    assert found[0] == 70_001 and np.signbit(found[1:]).all()
