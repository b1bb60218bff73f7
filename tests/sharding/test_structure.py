"""What the usual kinds of parallelism communicate and hold, and that it is no more than JAX sends."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sharding import scenarios

import murni
import murni.numpy as jnp
from murni import P, lax, sharding
from murni.compiler.cpu import pipeline, target
from murni.compiler.cpu.ir.program import AwaitTransfer, Kernel, Routine, StartTransfer, all_steps


def planned(name):
    function, arguments = getattr(scenarios, name)(murni)
    return sharding.plan(function, *arguments)


def kinds(plan):
    return [found.kind for found in plan.collectives]


def steps(plan):
    closed = plan._closed
    program = pipeline.plan(closed.graph, len(closed.constants), (), target.host())
    return [step for step in all_steps(program.steps) if isinstance(step, Kernel | Routine)]


def outline(plan):
    """A letter for each step: ( starts an exchange, ) ends one, P holds a product."""
    marks = {StartTransfer: "(", AwaitTransfer: ")"}
    return "".join(
        marks.get(type(step), "") if isinstance(step, Routine) else "P" * any(nest.factors for nest in step.nests)
        for step in steps(plan)
    )


def nbytes(tree):
    return sum(x.nbytes for x in murni.tree.leaves(tree))


@pytest.mark.parametrize("name", scenarios.ALL)
def test_a_scenario_gives_the_unsharded_result(name):
    function, arguments = getattr(scenarios, name)(murni)
    found, expected = (murni.jit(function)(*own) for own in (arguments, murni.device_get(arguments)))
    for ours, theirs in zip(*map(murni.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_data_parallelism_sums_each_gradient_once_and_gathers_nothing():
    plan, parameters = planned("data_parallel"), scenarios.data_parallel(murni)[1][0]
    assert set(kinds(plan)) == {"all-reduce"}
    assert sum(found.operand.nbytes for found in plan.collectives) == nbytes(parameters) + 4


def test_the_gradient_of_a_tied_embedding_travels_once():
    table = np.random.default_rng(0).standard_normal((50, 8), np.float32)
    tokens = sharding.data_parallel(np.arange(30).reshape(10, 3), murni.make_mesh([4], ["data"]))
    gradient = murni.jit(murni.grad(lambda table, tokens: jnp.tanh(table.take(tokens, 0, mode="clip") @ table.T).sum()))
    assert [found.operand.shape for found in sharding.plan(gradient, table, tokens).collectives] == [table.shape]
    np.testing.assert_allclose(gradient(table, tokens), gradient(table, np.asarray(tokens)), atol=1e-4)


def test_a_column_then_row_mlp_has_one_all_reduce():
    assert kinds(planned("tensor_parallel")) == ["all-reduce"]


def test_heat_exchanges_only_its_edges():
    plan = planned("heat")
    assert set(kinds(plan)) == {"neighbour exchange"}
    assert plan.bytes_moved <= scenarios.HEAT_STEPS * 4 * 256 * 4


def test_fully_sharded_training_holds_a_share_and_never_all_layers():
    function, arguments = scenarios.fully_sharded(murni)
    _, *state = murni.jit(function)(*arguments)
    held = [sum(x.addressable_shards[n].data.nbytes for x in murni.tree.leaves(state)) for n in range(4)]
    assert max(held) <= 0.35 * nbytes(state)
    plan = planned("fully_sharded")
    assert {"all-gather", "reduce-scatter"} <= set(kinds(plan))
    assert plan.temporary_bytes < nbytes(arguments[0])


def jax_bytes(text):
    """What one of four devices sends in a compiled XLA program, counted as `Collective.bytes` counts."""
    shares = {"all-reduce": 1.5, "all-gather": 0.75, "reduce-scatter": 3, "all-to-all": 0.75, "collective-permute": 1}
    total = 0
    for result, kind in re.findall(rf"= (\(.*?\)|\S+) ({'|'.join(shares)})(?:-start)?\(", text):
        for bits, sizes in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result):
            total += shares[kind] * int(bits) // 8 * np.prod([int(n) for n in sizes.split(",") if n])
    return total


def test_no_scenario_moves_more_than_in_jax():
    code = (
        "import jax, json, scenarios\n"
        "made = {name: getattr(scenarios, name)(jax) for name in scenarios.ALL}\n"
        "print(json.dumps({name: jax.jit(f).lower(*xs).compile().as_text() for name, (f, xs) in made.items()}))"
    )
    options = {"cwd": Path(__file__).parent, "env": os.environ | {"JAX_NUM_CPU_DEVICES": "4"}}
    programs = json.loads(subprocess.check_output([sys.executable, "-c", code], **options))
    for name, text in programs.items():
        theirs = jax_bytes(text) * (scenarios.HEAT_STEPS if name == "heat" else 1)
        assert 0 < planned(name).bytes_moved <= theirs, name


def test_small_gradients_travel_together():
    mesh = murni.make_mesh([4], ["data"])
    layers = [np.ones((8, 8), np.float32)] * 20

    def loss(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x.sum()

    plan = sharding.plan(murni.value_and_grad(loss), layers, sharding.data_parallel(np.ones((16, 8), np.float32), mesh))
    assert len(plan.collectives) == 21
    assert outline(plan).count("(") == 1


def test_gradients_travel_while_earlier_layers_are_differentiated():
    found = outline(planned("data_parallel"))
    assert found.count("(") >= 4
    assert found[found.index("(") : found.index(")")].count("P") >= 8


def test_the_next_layer_is_gathered_during_this_one():
    assert len(re.findall(r"\(P+\)", outline(planned("fully_sharded")))) >= 8


def test_a_sum_over_steps_is_completed_once_after_the_loop():
    x = sharding.data_parallel(np.ones((8, 3), np.float32), murni.make_mesh([4], ["data"]))

    def total(x):
        return lax.fori_loop(0, 50, lambda i, carry: (carry[0] + carry[1].sum(0), carry[1] * 0.5), (jnp.ones(3), x))[0]

    assert [(found.kind, found.times) for found in sharding.plan(total, x).collectives] == [("all-reduce", 1)]
    np.testing.assert_allclose(murni.jit(total)(x), 17)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.sort(x, 0), {"all-to-all"}),
        (lambda x: jnp.fft.fft(x, axis=0), {"all-to-all"}),
        (lambda x: jnp.cumsum(x, 0)[:, 0], {"all-gather"}),
        (lambda x: x[::-1] + jnp.pad(x, ((1, 0), (0, 0)))[:-1], {"neighbour exchange"}),
        (lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1, mode="clip"), set()),
        (lambda x: murni.vmap(lambda row: row.at[row.argmax()].add(1.0, mode="drop"))(x), set()),
        (lambda x: murni.vmap(jnp.linalg.det)(x.reshape(64, 8, 8)), set()),
        (lambda x: x + murni.random.normal(murni.random.key(0), x.shape), set()),
        (lambda x: x[5], {"all-reduce"}),
    ],
)
def test_an_operation_along_a_split_axis_does_not_gather_its_operand(function, expected):
    x = sharding.data_parallel(np.ones((64, 64), np.float32), murni.make_mesh([4], ["data"]))
    plan = sharding.plan(function, x)
    assert set(kinds(plan)) == expected
    assert plan.bytes_moved < x.nbytes / 2


def test_a_convolution_and_its_gradients_exchange_halos():
    mesh, kernel = murni.make_mesh([4], ["rows"]), np.ones((2, 2, 3, 3), np.float32)
    x = murni.device_put(np.ones((1, 2, 256, 16), np.float32), murni.NamedSharding(mesh, P(None, None, "rows")))
    gradient = murni.grad(lambda x, k: (lax.conv(x, k, (1, 1), "SAME") ** 2).sum(), (0, 1))
    plan = sharding.plan(gradient, x, kernel)
    assert set(kinds(plan)) == {"neighbour exchange", "all-reduce"}
    assert plan.bytes_moved < x.nbytes / 8


def test_the_last_resort_is_reported():
    mesh = murni.make_mesh([2], ["data"])
    x = sharding.data_parallel(np.ones(64, np.float32), mesh)
    (found,) = sharding.plan(lambda x: jnp.fft.rfft(x), x).collectives
    assert found.is_last_resort and "fft needs the whole" in found.reason and found.source.file == __file__
    large = sharding.data_parallel(np.zeros(1 << 23, np.float32), mesh)
    with pytest.warns(murni.errors.GatherWarning, match="16 MiB.*scan runs along a split axis"):
        murni.jit(lambda x: lax.scan(lambda total, y: (total + y, None), 0.0, x)[0])(large)


def test_a_plan_for_1024_devices_is_the_same_program_as_for_4():
    function, arguments = scenarios.fully_sharded(murni)

    def abstract(count):
        mesh = sharding.AbstractMesh([count], ["data"])
        large = murni.tree.map(lambda x: murni.ShapeDtypeStruct([16 * n for n in x.shape], x.dtype), arguments[:3])
        batch = sharding.data_parallel([murni.ShapeDtypeStruct((8192, 4096), np.float32)] * 2, mesh)
        return sharding.plan(function, *sharding.fully_sharded(large, mesh), *batch), nbytes_of(large)

    def nbytes_of(tree):
        return sum(4 * x.size for x in murni.tree.leaves(tree))

    (small, _), (large, state) = abstract(4), abstract(1024)
    assert kinds(small) == kinds(large)
    assert len(small._closed.graph.ops) == len(large._closed.graph.ops)
    assert large.argument_bytes == (state + 2 * 8192 * 4096 * 4) // 1024
    assert large.memory_per_device < small.memory_per_device and "1024" in repr(large)


@pytest.mark.parametrize(("solve", "columns"), [(jnp.linalg.solve, 3), (murni.vmap(jnp.linalg.solve, (None, 0)), 1)])
def test_sharded_sides_of_one_matrix_are_solved_where_they_are(solve, columns):
    a, b = np.float32([[1, 2], [3, 1]]), np.arange(16 * columns, dtype=np.float32).reshape(8, 2, columns)
    sides = sharding.data_parallel(b)
    assert not sides.sharding.is_fully_replicated
    assert not kinds(sharding.plan(solve, a, sides))
    np.testing.assert_allclose(murni.jit(solve)(a, sides), np.linalg.solve(a, b), atol=1e-5)
