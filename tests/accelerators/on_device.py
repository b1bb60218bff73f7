"""The PJRT runtime. test_platforms.py and suite.py run this file in a process whose platform is not the CPU's own."""

import gc
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from compiler.harness import assert_close, normal
from compiler.test_random_programs import assert_close as assert_close_for
from compiler.test_random_programs import eagerly
from programs import ALL_DTYPES, Program
from sharding.layouts import random_sharding

import murni
import murni.numpy as mnp
import murni.scipy.stats
from murni import jit, lax
from murni.core.devices import platform
from murni.core.placed import Placed
from murni.core.primitive import registry
from murni.runtime.pjrt import uploads

several = pytest.mark.skipif(murni.device_count() < 4, reason="it needs four devices")
calls_python = pytest.mark.skipif(not platform().client.callback, reason="this platform cannot call Python")
take = jit(lambda x, i: x[i])


def address(x):
    return x.shards[0].array.unsafe_buffer_pointer()


def test_results_stay_on_the_device_and_arguments_cross_once(monkeypatch):
    moves, double, x = [], jit(lambda x, y: 2 * x + y), normal(50)
    for name in ("put", "get"):
        method = getattr(platform(), name)
        monkeypatch.setattr(platform(), name, lambda *args, n=name, m=method: moves.append(n) or m(*args))
    y = x
    for _ in range(5):
        y = mnp.tanh(double(y, x))
    assert type(y) is Placed and moves == ["put"]
    expected = np.asarray(x)
    for _ in range(5):
        expected = np.tanh(2 * expected + np.asarray(x))
    assert_close(y, expected)
    key = id(x)
    del x
    gc.collect()
    assert key not in uploads._copies


def test_a_call_returns_before_its_result_is_ready():
    spin = jit(lambda x: lax.fori_loop(0, 100, lambda _, x: mnp.tanh(x @ x), x))
    side = 300 if platform().name == "xla-cpu" else 4000
    y = spin(spin(normal(side, side)).block_until_ready())
    assert not y.shards[0].array.is_ready()
    assert y.block_until_ready().shards[0].array.is_ready()


def test_every_dtype_and_shape_makes_the_round_trip():
    arrays = [mnp.arange(6).astype(dtype).reshape(2, 3).T for dtype in ALL_DTYPES] + [mnp.zeros((0, 3)), mnp.float32(2)]
    for found, expected in zip(jit(lambda xs: xs)(arrays), arrays):
        assert found.type is expected.type and found.tobytes() == expected.tobytes()
    key = jit(murni.random.split)(murni.random.key(1))
    assert (murni.random.key_data(key) == murni.random.key_data(murni.random.split(murni.random.key(1)))).all()
    assert pickle.loads(pickle.dumps(take(arrays[-3], 0))).tolist() == arrays[-3][0].tolist()


def test_eager_operations_and_their_gradients():
    def function(x):
        return (mnp.linalg.eigvalsh(x @ x.T) * mnp.sort(x[mnp.array([0, 2, 1]), 1])).sum()

    x, both = normal(3, 3), murni.value_and_grad(function)
    assert_close(both(murni.device_put(x, murni.devices()[0])), both(x))


def test_host_arrays_move_for_device_put_and_for_a_transformed_jit():
    x, function = normal(3), jit(lambda x: mnp.sin(x).sum())
    found = murni.device_put(x), murni.grad(function)(x), murni.vmap(function)(x)
    assert [type(y) for y in found] == [Placed] * 3
    assert_close(found, (x, np.cos(x), np.sin(x)))


def test_donation_reuses_memory_that_nothing_else_can_see():
    step = jit(lambda x: x + 1, donate_argnums=0)
    x = step(mnp.zeros(1000)).block_until_ready()
    before = address(x)
    y = step(x)
    assert address(y) == before and x.is_deleted()
    with pytest.raises(murni.errors.DonatedArrayError):
        step(x)

    view, twin = np.asarray(y), murni.device_put(y, murni.devices()[0])
    assert [float(step(y)[0]), view[0], float(twin[0])] == [3, 2, 2]
    assert float(jit(lambda a, b: a + b, donate_argnums=(0, 1))(twin, twin)[0]) == 4
    host = mnp.zeros(1 << 16)
    host_view = np.asarray(host)
    assert float(step(host)[0]) == 1 and not host_view.any() and host.is_deleted()


def test_a_failure_raises_at_the_next_read_and_the_first_wins():
    x = mnp.arange(3.0)
    good, bad, worse = take(x, 1), take(x, 5), take(x, 7)
    derived = jit(lambda a, b: a + b)(good, bad)
    later = take(x, 0)
    assert float(good) == 1
    with ThreadPoolExecutor() as pool:  # Another thread hears only of what it reads.
        assert pool.submit(float, later).result() == 0
    with pytest.raises(IndexError, match=r"(?s)index 5 .*on_device.py:\d+: take ="):
        float(later)
    assert float(later) == 0
    for spoilt, index in ((bad, 5), (worse, 7), (derived, 5), (derived * 2, 5)):
        with pytest.raises(IndexError, match=f"index {index} "):
            spoilt.block_until_ready()
    assert float(take(x, 2)) == 2


def test_checks_keep_program_order_in_loops_and_branches():
    @jit
    def function(x, limit):
        def step(total, value):
            lax.cond(value > 2, lambda: murni.check(value < limit, "late {}", value), lambda: None)
            murni.check(value != limit - 9, "early {} {} {}", value, value > 0, mnp.stack([value * 1j, total + 0j]))
            return total + value, None

        return lax.scan(step, 0, x)[0]

    x = mnp.arange(6)
    assert int(function(x, 6)) == 15
    for limit, message in ((0, "late 3"), (10, r"early 1 True \[0.\+1.j 0.\+0.j\]")):
        with pytest.raises(murni.CheckError, match=message):
            int(function(x, limit))
    with pytest.raises(murni.CheckError, match=r"-1\.5 -1099511627776"):  # Without results, the call itself raises.
        jit(lambda a, b: murni.check(False, "{} {}", a, b))(mnp.bfloat16(-1.5), mnp.array(-(2**40), "int64"))


def test_a_loop_that_only_a_failure_ends():
    search = jit(lambda x: lax.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))
    assert int(search(mnp.array([1, 1, 0]))) == 2
    with pytest.raises(IndexError, match="index 3 "):
        int(search(mnp.ones(3, int)))


def test_no_while_loop_starts_on_the_result_of_a_failed_call():
    count = jit(lambda step: lax.while_loop(lambda total: total < 10, lambda total: total + step, 0.0))
    steps = mnp.array([1.0, 2.0, 0.0])
    failed = take(steps, 9)
    for _ in range(2):  # Before the failure has been reported, and after.
        with pytest.raises(IndexError, match="index 9 "):
            count(failed + 0)
    assert float(count(take(steps, 1))) == 10


@calls_python
def test_no_callback_sees_the_result_of_a_failed_call():
    seen, failed = [], take(mnp.arange(5.0), 9)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 9 "):
            jit(lambda x: murni.io_callback(seen.append, None, x))(failed)
    assert not seen


@calls_python
def test_prints_keep_their_order_and_stop_at_a_failure():
    log, sign = [], take(-mnp.ones(2), 0)  # A callback may use an array that is on the device.

    @jit
    def function(x, places):
        def step(_, i):
            murni.debug.callback(lambda v: log.append(float(v)), x[i])
            return None, murni.io_callback(lambda v: jit(mnp.multiply)(v, sign), x[0], x[i])

        return lax.scan(step, None, places)[1]

    result = function(x := mnp.arange(4.0), mnp.array([2, 0, 3]))
    assert log == [2, 0, 3] and result.tolist() == [-2, 0, -3]
    with pytest.raises(IndexError):
        function(x, mnp.array([1, 8, 2]))
    assert log[3:] == [1]


@calls_python
def test_a_callbacks_own_exception_arrives():
    def refuse(x):
        time.sleep(0.01)
        raise KeyError(float(x))

    with pytest.raises(KeyError, match=r"2\.0"):
        float(jit(lambda x: murni.pure_callback(refuse, x, x))(mnp.float32(2)))


def test_bytes_wrap_around_a_reduction():
    x = np.random.default_rng(0).integers(0, 9, (64, 64), np.uint8)
    pool = jit(lambda x: lax.reduce_window(x + x, np.uint8(0), lax.max, (4, 4), (4, 4)) - 99)
    assert_close(jit(lambda x: x - x.max())(x), x - x.max())
    assert_close(pool(x), (x + x).reshape(16, 4, 16, 4).max((1, 3)) - 99)


@calls_python
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int8", "int8", "int32"),
        ("uint8", "int8", "int32"),
        ("uint8", "uint8", "uint32"),
        ("int16", "int16", "int32"),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float16", "float32"),
    ],
)
def test_narrow_operands_give_the_whole_of_a_wide_product(left, right, result):
    def whole_numbers(dtype, *shape):
        high = 30 if result == "float32" else 2**15  # So that the sums of floats are exact.
        return np.random.default_rng(shape).integers(-high, high, shape).astype(dtype)

    def convolve(x, kernel):
        return lax.conv(x.astype(result), kernel.astype(result), (1, 1), "VALID")

    for rows, terms, columns in [(1, 5, 3), (20, 16, 24), (16, 65, 16), (9, 70, 11), (128, 256, 64)]:
        x, y = whole_numbers(left, 2, rows, terms), whole_numbers(right, terms, columns)
        found = jit(lambda x, y: x.astype(result) @ y.astype(result))(x, y)
        np.testing.assert_array_equal(found, x.astype(result) @ y.astype(result))
    x, kernel = whole_numbers(left, 2, 20, 7, 8), whole_numbers(right, 16, 20, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(result), (3, 3), (2, 3))
    expected = np.einsum("bcyxij,ocij->boyx", windows, kernel.astype(result))
    np.testing.assert_array_equal(jit(convolve)(x, kernel), expected)


def test_a_stack_of_small_matrices_never_loops_over_lapack(monkeypatch):
    def function(a, b):
        square = a @ a.mT + mnp.eye(a.shape[-1])
        return mnp.linalg.solve(square, b), mnp.linalg.cholesky(square), mnp.linalg.eigvalsh(square)

    for name in ("lu", "triangular_solve", "cholesky", "eigh"):
        monkeypatch.setattr(registry[name], "evaluate", None)
    for size in (12, 36):
        a, b = np.float64(normal(2, 20, size, size)) / 6, np.float64(normal(2, 20, size, 1))
        square = a @ a.mT + np.eye(size)
        expected = np.linalg.solve(square, b), np.linalg.cholesky(square), np.linalg.eigvalsh(square)
        for found, wanted in zip(jit(function)(np.float32(a), np.float32(b)), expected):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_too_large_a_result_is_a_memory_error():
    with pytest.raises(MemoryError, match="smaller batch"):
        jit(lambda x: x[:, None, None] * x[:, None] * x)(mnp.ones(1 << 16)).block_until_ready()


def test_threads_may_call_at_once():
    x = mnp.arange(8.0)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: sum(float(take(x, i)) for i in range(8)), range(4)))
    assert totals == [28] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_instead_of_hanging():
    x = take(mnp.ones((2, 2)), 0)
    if not (child := os.fork()):
        try:
            take(x, 0)
        except RuntimeError as error:
            os._exit(7 * ("spawn" in str(error)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@several
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_on_a_shuffled_mesh(seed):
    program, rng = Program(seed + 500), np.random.default_rng(seed)
    mesh = murni.make_mesh((2, 2), ("a", "b"), devices=list(rng.permutation(murni.devices()[:4])))
    arguments = [murni.device_put(x, random_sharding(mesh, x.ndim, rng)) for x in program.arguments()]
    found = jit(program, donate_argnums=[(), (0, 1, 2)][seed % 2])(*arguments)
    assert_close_for(found, eagerly(program, *program.arguments()), program)


@several
def test_every_collective():
    def function(x):
        rows = murni.with_sharding_constraint(x @ x.T, murni.P("a"))
        return mnp.roll(x, 1, 0), x.max(), rows, murni.with_sharding_constraint(x, murni.P(None, "a")), x.T @ x

    with murni.make_mesh((4,), ("a",)):
        x = murni.device_put(data := normal(8, 8), murni.P("a"))
        split = jit(function, out_shardings=(None, None, None, None, murni.P("a")))
        text, found = murni.to_stablehlo(split, x), split(x)
    for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute"):
        assert name in text
    assert_close(found, (np.roll(data, 1, 0), data.max(), data @ data.T, data, data.T @ data))


@several
def test_a_failure_on_one_device_ends_a_loop_that_communicates():
    def own(x):
        def step(state):
            return state[0] + 1, lax.psum(x[state[0] * lax.axis_index("a")], "a")

        return lax.while_loop(lambda state: state[1] > 0, step, (0, 1.0))[0][None]

    mesh = murni.make_mesh((4,), ("a",))
    function = jit(murni.shard_map(own, mesh=mesh, in_specs=murni.P("a"), out_specs=murni.P("a")))
    with pytest.raises(IndexError, match="index 6 "):
        function(mnp.ones(20)).block_until_ready()


def test_small_types_pass_as_bytes():
    x = np.float32([1.5, -2, 448]).astype("float8_e4m3fn")
    halved, whole = jit(lambda x: (x / 2, x.astype("int4")))(x)
    assert np.asarray(halved).dtype == x.dtype and halved.tolist() == [0.75, -1, 224] and whole.tolist() == [1, -2, 7]
    assert (halved + halved).tolist() == x.tolist()
    with pytest.raises(Exception, match=r"got 0\.75"):
        jit(lambda x: (murni.check(x[0] > 1, "got {}", x[0]), x)[1])(halved).block_until_ready()


def test_named_sizes_and_lengths_that_depend_on_data():
    traces = []
    function = jit(lambda x: traces.append(None) or (mnp.log(x * x).mean(0), x[x[:, 0] > 0]), shapes="n, _")
    for n in (5, 9):
        x = np.asarray(normal(n, 3))
        assert_close(function(x), (np.log(x * x).mean(0), x[x[:, 0] > 0]))
    assert len(traces) == 1


def test_a_budget_is_checked():
    x = normal(64, 64)
    with pytest.raises(MemoryError, match=r"budget of 1000 B.*memory=\d+"):
        jit(lambda x: mnp.tanh(x @ x) @ x, memory="1kB")(x)
    assert_close(jit(lambda x: x @ x, memory="1MB")(x), np.asarray(x) @ np.asarray(x), 1e-2)


@several
def test_a_loop_that_communicates_and_whose_carries_xla_folds_away():
    x = np.linspace(0.5, 4, 6, dtype=np.float32)
    found = jit(lambda x: murni.scipy.stats.gamma.cdf(x, 2.5))(murni.sharding.data_parallel(x))
    np.testing.assert_allclose(found, scipy.stats.gamma.cdf(x, 2.5), rtol=1e-5)
