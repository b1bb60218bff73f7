"""Cases at the edges of sharding: shared blocks, custom derivatives in `shard_map`, and periodic borders."""

import numpy as np
import pytest

import murni
import murni.numpy as jnp
from murni import P, lax, optim, sharding

X = np.arange(32, dtype=np.float32).reshape(8, 4) / 10
W = np.arange(16, dtype=np.float32).reshape(4, 4) / 30


@pytest.fixture
def line():
    return murni.make_mesh([4], ["i"])


@pytest.fixture
def grid():
    return murni.make_mesh([2, 2], ["i", "j"])


def with_rule(function, backward):
    custom = murni.custom_vjp(function)
    custom.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return custom


def gradients(loss, mesh):
    """Of the sum of `loss(W, block of X)` by W: taken outside `shard_map`, and inside."""
    specs = (P(), P("i"))
    total = murni.shard_map(lambda w, x: lax.psum(loss(w, x), "i"), mesh, specs, P())
    return murni.grad(total)(W, X), murni.shard_map(murni.grad(loss), mesh, specs, P())(W, X)


def test_an_array_and_its_prefix_change_layout_apart(grid):
    x = murni.device_put(np.arange(8.0), murni.NamedSharding(grid, P("i")))
    prefix, whole = murni.jit(lambda x: (x[:-1], x), out_shardings=murni.NamedSharding(grid, P("j")))(x)
    np.testing.assert_array_equal(prefix, np.arange(7))
    np.testing.assert_array_equal(whole, np.arange(8))


def test_a_rule_that_sums_its_own_cotangent_counts_once(line):
    product = with_rule(lambda w, x: x @ w, lambda saved, g: (lax.psum(saved[1].T @ g, "i"), g @ saved[0].T))
    for found in gradients(lambda w, x: (product(w, x) ** 2).sum(), line):
        np.testing.assert_allclose(found, 2 * X.T @ X @ W, rtol=1e-5)


def test_a_rule_gets_the_whole_cotangent_of_a_repeated_value(line):
    clipped = with_rule(lambda w: w, lambda _, g: (jnp.minimum(g, 13.0),))
    for found in gradients(lambda w, x: (x @ clipped(w)).sum(), line):
        np.testing.assert_allclose(found, np.minimum(X.T @ np.ones_like(X), 13), rtol=1e-5)


def test_a_rule_may_name_an_axis_that_its_function_does_not(line):
    entering = with_rule(lambda x: x, lambda _, g: (lax.pmean(g, "i"),))
    layer = murni.shard_map(lambda x, w: entering(x) @ w, line, (P(), P(None, "i")), P(None, "i"))
    np.testing.assert_allclose(murni.grad(lambda x: layer(x, W).sum())(X), np.ones_like(X) @ W.T, rtol=1e-5)


def test_a_custom_sum_does_not_vary(line):
    leaving = with_rule(lambda x: lax.psum(x, "i"), lambda _, g: (lax.pcast(g, "i", to="varying"),))
    found = murni.grad(lambda x: (murni.shard_map(leaving, line, P("i"), P())(x) ** 2).sum())(X)
    np.testing.assert_allclose(found, np.tile(2 * X.reshape(4, 2, 4).sum(0), (4, 1)), rtol=1e-5)


def test_an_inner_shard_map_takes_the_mesh_of_the_outer(grid):
    inner = murni.shard_map(lambda y: lax.psum(y, "j"), in_specs=P(None, "j"), out_specs=P(), axis_names={"j"})
    found = murni.shard_map(inner, grid, P("i"), P("i"), axis_names={"i"})(X)
    np.testing.assert_allclose(found, X[:, :2] + X[:, 2:], rtol=1e-6)


def test_without_in_specs_an_explicit_mesh_takes_the_arguments_own():
    mesh, blocks = murni.make_mesh([4], ["i"], [sharding.AxisType.Explicit]), X.reshape(4, 8)
    found = murni.shard_map(lambda x: x - x.mean(), mesh, out_specs=P("i"))(sharding.data_parallel(X, mesh))
    np.testing.assert_allclose(found.reshape(4, 8), blocks - blocks.mean(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("optimizer", [optim.adam, optim.adafactor])
def test_optimiser_state_is_split_as_its_parameter_is(optimizer, line):
    w = sharding.fully_sharded(np.ones((32, 16), np.float32), line)
    assert {x.sharding for x in murni.tree.leaves(optimizer(1e-3).init(w)) if x.shape == w.shape} == {w.sharding}


@pytest.mark.parametrize("mode", ["wrap", "edge", "reflect"])
def test_padding_a_split_axis_sends_only_a_few_rows(mode, line):
    data = np.arange(1024, dtype=np.float32).reshape(256, 4)
    x, padded = sharding.data_parallel(data, line), murni.jit(lambda x: jnp.pad(x, ((1, 1), (0, 0)), mode))
    np.testing.assert_array_equal(padded(x), np.pad(data, ((1, 1), (0, 0)), mode))
    assert sharding.plan(padded, x).bytes_moved <= 16 * data[0].nbytes


def test_a_roll_sends_no_more_rows_on_many_devices():
    x = sharding.data_parallel(murni.ShapeDtypeStruct((4096, 64), np.float32), sharding.AbstractMesh([64], ["i"]))
    assert sharding.plan(lambda x: x + jnp.roll(x, 1, 0), x).bytes_moved <= 3 * 64 * 4
