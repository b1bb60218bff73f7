"""Meshes, placement, and what every other feature does with sharded arrays."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import murni
import murni.numpy as jnp
from murni import NamedSharding, P, lax, nn, optim, sharding, store
from murni.core.devices import Device

DATA = np.random.default_rng(0).standard_normal((10, 6), np.float32)


@pytest.fixture
def mesh():
    with murni.make_mesh((4, 2), ("a", "b")) as found:
        yield found


def test_the_last_axis_of_a_mesh_stays_within_a_host(monkeypatch):
    devices = [Device(n, host_index=n % 3) for n in range(8)]
    monkeypatch.setattr(murni.core.devices.platform(), "devices", devices)
    rows = murni.make_mesh((-1, 2), ("a", "b")).devices
    assert [len({device.host_index for device in row}) for row in rows] == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: murni.make_mesh((3, 3), ("a", "b")), "does not fit the 8 devices.*MURNI_DEVICES"),
        (lambda: murni.make_mesh((2, 2), ("a", "a")), "a name of its own"),
        (lambda: murni.Mesh(murni.devices()[:1] * 2, "a"), "distinct devices"),
        (lambda: murni.device_put(DATA, P("c")), r"names \['c'\], but the mesh has"),
        (lambda: murni.device_put(DATA, P("a", "a")), "twice"),
        (lambda: murni.device_put(DATA[0], P("a", "b")), "describes 2 axes, but the array has 1"),
        (lambda: murni.device_put(DATA, "a"), "must be a sharding"),
        (lambda: murni.device_put([DATA], (P(), P())), "prefix"),
        (lambda: murni.device_put(DATA, NamedSharding(sharding.AbstractMesh([2], "a"), P())), "no devices"),
        (
            lambda: murni.make_array_from_callback((10, 6), P("a"), lambda index: DATA),
            r"must be data of shape \(3, 6\)",
        ),
        (lambda: murni.shard_map(jnp.sin, in_specs=P("a"), out_specs=P("a"))(DATA), "size 10 into 4 blocks"),
        (lambda: murni.shard_map(jnp.sin, in_specs=P("b"), out_specs=P())(DATA), "may differ along 'b'"),
    ],
)
def test_a_mistake_is_explained(mesh, mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_a_bare_spec_needs_a_mesh():
    with pytest.raises(ValueError, match="no mesh is set"):
        murni.jit(lambda x: lax.with_sharding_constraint(x, P("a")))(DATA)


def test_results_follow_the_arguments_and_the_constraints(mesh):
    x = murni.device_put(DATA, P("a", "b"))
    assert (jnp.tanh(x).sharding.spec, x.T.sharding.spec, x.sum(1).sharding.spec) == (P("a", "b"), P("b", "a"), P("a"))
    assert murni.grad(lambda x: (x**2).sum())(x).sharding == x.sharding == optim.adam(1.0).init(x)[0].mu.sharding
    laid_out = murni.jit(lambda n, x: (x * n, x), static_argnums=0, in_shardings=(P("b"),), out_shardings=(None, P()))
    assert [y.sharding.spec for y in laid_out(2, DATA)] == [P("b"), P()]
    partly = murni.jit(lambda x: lax.with_sharding_constraint(x, P(P.UNCONSTRAINED, None)))(x)
    assert partly.sharding.spec == P("a")
    assert jnp.zeros((8, 2), device=NamedSharding(mesh, P("a"))).addressable_shards[0].data.shape == (2, 2)
    assert murni.jit(lambda: murni.random.normal(murni.random.key(0), (8,), out_sharding=P("b")))().sharding.spec == P(
        "b"
    )


def test_arrays_of_different_meshes_and_devices_meet(mesh):
    flat, odd = murni.make_mesh([8], ["x"]), murni.Mesh(murni.devices()[::-3], "x")
    homes = [NamedSharding(mesh, P("b", "a")), NamedSharding(flat, P("x")), NamedSharding(odd, P(None, "x"))]
    for source in [*homes, murni.devices()[5]]:
        for target in homes:
            x, y = murni.device_put(DATA, source), murni.device_put(DATA, target)
            moved, result = murni.device_put(x, target), murni.jit(jnp.add, out_shardings=target)(x, y)
            assert moved.sharding == result.sharding == target
            np.testing.assert_array_equal(result, moved + y)
            np.testing.assert_array_equal(result, 2 * DATA)
    assert (murni.device_put(DATA, murni.devices()[5]) + 1).device == murni.devices()[5]


def test_a_closure_stays_sharded_and_is_traced_once(mesh):
    x, traces = murni.device_put(DATA, P("a")), []
    scaled = murni.jit(lambda n: traces.append(n) or x * n)
    assert scaled(2.0).sharding == scaled(3.0).sharding == x.sharding and len(traces) == 1
    np.testing.assert_allclose(lax.fori_loop(0, 3, lambda _, total: total + x, 0 * DATA), 3 * DATA)


def test_donation_reuses_the_shards(mesh):
    x = murni.device_put(DATA, P("a", "b")) + 0
    kept, step = jnp.copy(x), murni.jit(lambda x: x + 1, donate_argnums=0)
    y = step(x)
    with pytest.raises(murni.errors.DonatedArrayError):
        x + 1
    np.testing.assert_array_equal(kept, DATA)
    addresses = [shard.ctypes.data for shard in y.shards]
    assert [shard.ctypes.data for shard in step(y).shards] == addresses


def test_checks_see_every_shard_and_no_padding(mesh):
    table, ids = murni.device_put(DATA, P("b")), murni.device_put(np.arange(10), P("a"))
    lookup = murni.jit(lambda table, ids: table[ids - 10])
    np.testing.assert_array_equal(lookup(table, ids), DATA)
    with pytest.raises(IndexError, match=r"(?s)10.*size 10.*test_interface"):
        lookup(table, ids + 11)
    murni.jit(lambda ids: murni.check(ids < 10, "padding"))(murni.jit(lambda ids: ids + jnp.arange(10) * 0)(ids))


def test_effects_happen_once_and_in_order(mesh):
    x, seen = murni.device_put(DATA, P("a", "b")), []

    def body(total, row):
        murni.debug.callback(lambda value: seen.append(float(value)), row.sum())
        return total + murni.pure_callback(np.abs, row, row), None

    np.testing.assert_allclose(murni.jit(lambda x: lax.scan(body, 0 * x[0], x)[0])(x), np.abs(DATA).sum(0), rtol=1e-5)
    np.testing.assert_allclose(seen, DATA.sum(1), atol=1e-5)
    with pytest.raises(ZeroDivisionError):
        murni.jit(lambda x: (murni.debug.callback(lambda: 1 / 0), x.sum()))(x)


def test_special_values_survive_a_reduction(mesh):
    x = murni.device_put(np.array([-0.0, np.nan, -np.inf, 1, 2], np.float32), P(("a", "b")))
    assert np.isnan(x.max()) and np.isnan(x.min()) and x.argmax() == 1 and np.signbit(x[0]) and x[2:].min() == -np.inf


def test_half_types_are_rounded_once_after_the_whole_sum(mesh):
    x = murni.device_put(np.array([6e4, 6e4, -6e4, -6e4, 1, 1, 1, 1], np.float16), P("a"))
    assert x @ jnp.ones(8, jnp.float16) == lax.reduce_sum(x, [0]) == 4


def test_copies_and_shards_stay_where_they_are(mesh):
    x = murni.device_put(DATA, P("a"))
    assert copy.deepcopy(x).sharding == x.sharding
    assert [shard.data.device for shard in x.addressable_shards] == murni.devices()


def test_masked_gradients_and_the_reverse_of_a_while_loop(mesh):
    def f(x):
        y = jnp.where(x > 0, jnp.sqrt(x), 0.0)
        return lax.while_loop(lambda y: y.sum() < 500, lambda y: y * 1.5 + 0.1, y).sum()

    found = murni.jit(murni.grad(f))(murni.device_put(DATA, P("a", "b")))
    np.testing.assert_allclose(found, murni.grad(f)(DATA), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + lax.psum(x, "x").sum(), "all-reduce"),
        (lambda x: lax.all_gather(x, "x", tiled=True) * x[0], "all-gather"),
        (lambda x: lax.psum_scatter(x, "x", tiled=True), "reduce-scatter"),
        (lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True), "all-to-all"),
        (lambda x: lax.ppermute(x, "x", [(0, 2), (1, 0)]), "neighbour exchange"),
    ],
)
def test_a_manual_collective_is_one_exchange(function, kind):
    mesh = murni.make_mesh([4], ["x"])
    mapped = murni.shard_map(function, mesh, P("x"), P("x"))
    x = sharding.data_parallel(np.ones((16, 8), np.float32), mesh)
    assert [found.kind for found in sharding.plan(mapped, x).collectives] == [kind]


def test_shard_map_takes_missing_specs_from_its_arguments(mesh):
    total = murni.shard_map(lambda x: lax.psum(x.sum(), "b"), out_specs=P())
    assert total(murni.device_put(DATA, P("b"))) == pytest.approx(DATA.sum(), rel=1e-5)
    with pytest.raises(TypeError, match="needs in_specs"):
        murni.jit(total)(DATA)


def test_threads_share_a_sharded_function(mesh):
    x, total, results = murni.device_put(DATA, P("a")), murni.jit(lambda x, n: (x * n).sum()), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: total(x, n)})) for n in (1.0, 2.0, 3.0, 4.0)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    np.testing.assert_allclose([results[n] / n for n in range(1, 5)], DATA.sum(), rtol=1e-5)


def test_ctrl_c_stops_every_device():
    code = """if True:
        import murni, numpy, threading, time
        def endless(x):
            murni.debug.print("spinning")
            return murni.lax.while_loop(lambda pair: pair[0] > 0, lambda pair: (pair[0], pair[1] * 0.5), (x.sum(), x))
        try:
            murni.jit(endless)(murni.sharding.data_parallel(numpy.ones(4)))
        except KeyboardInterrupt:
            print(threading.active_count())
    """
    process = subprocess.Popen([sys.executable, "-uc", code], stdout=-1, env=os.environ | {"MURNI_DEVICES": "2"})
    assert process.stdout.readline() == b"spinning\n"
    process.send_signal(signal.SIGINT)
    try:
        assert process.communicate(timeout=60)[0] == b"1\n"
    finally:
        process.kill()


def test_a_module_is_saved_pickled_and_loaded_on_another_mesh(mesh, tmp_path):
    model = sharding.fully_sharded(nn.MLP(6, 3, 50, depth=2, key=murni.random.key(0)))
    store.save(tmp_path / "model", model)
    like = sharding.fully_sharded(model, murni.make_mesh([3], ["x"]))
    for loaded in (store.load(tmp_path / "model", like), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(loaded(DATA[0]), model(DATA[0]), rtol=1e-5)
    assert store.load(tmp_path / "model", like).layers[1].weight.sharding.num_devices == 3


def test_the_picture_of_a_layout(mesh):
    assert sharding.picture(murni.device_put(DATA, P(None, "b"))).splitlines()[1:] == [
        "┌─────────────────┬─────────────────┐",
        "│ devices 0,2,4,6 │ devices 1,3,5,7 │",
        "│     [:, 0:3]    │     [:, 3:6]    │",
        "└─────────────────┴─────────────────┘",
    ]


def test_the_twelve_workloads_with_every_first_axis_on_three_devices():
    script = Path(__file__).parents[2] / "benchmarks" / "sharded_workloads.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("agrees") == 12, done.stdout + done.stderr
