"""The work of a lookup or an update, and of its gradient, does not grow with the array that it is made in."""

import jax
import numpy as np
import pytest
from compiler.harness import array, assert_close, normal, translated

import murni
from murni.compiler.cpu.ir.program import Kernel, Loop
from murni.core import settings

TOKENS = np.int32([[3, 0, 7, 3], [1, -1, 2, 3], [5, 5, 0, 6]])


def largest_in_loops(translation):
    kernels = translation.steps(Kernel, translation.steps(Loop))
    return max(kernel.tasks * nest.points for kernel in kernels for nest in kernel.nests)


def losses(m):
    """Each takes a table of rows, in JAX or in Murni."""
    jnp, lax = m.numpy, m.lax

    def loop(step, start):
        return lax.fori_loop(1, 7, step, start).sum()

    def recur(x, tokens):
        return lax.scan(lambda h, i: (jnp.tanh(h + x[i]), None), jnp.zeros(8), tokens)[0]

    def blend(i, y):
        return lax.dynamic_update_slice(y, jnp.sin(lax.dynamic_slice(y, (i, 2), (3, 4))), (i + 1, 0))

    return {
        "scan": lambda x: recur(x, TOKENS[1]).sum(),
        "batch of scans": lambda x: m.vmap(recur, (None, 0))(x, TOKENS).sum(),
        "two rows": lambda x: loop(lambda i, h: jnp.tanh(h + x[i] * x[i - 1]), jnp.ones(8)),
        "rows and an element": lambda x: loop(lambda i, h: jnp.sin(h + x[TOKENS[0] + i].sum(0) * x[i, 2]), jnp.ones(8)),
        "first row": lambda x: loop(lambda i, h: jnp.tanh(h * x[0] + x[i]), jnp.ones(8)),
        "where": lambda x: loop(lambda i, h: jnp.where(x[i] > 0, jnp.sqrt(abs(x[i - 1])) * h, h), jnp.ones(8)),
        "set": lambda x: loop(lambda i, y: y.at[i].set(jnp.tanh(y[i - 1] + x[i])), jnp.zeros_like(x)),
        "add": lambda x: loop(lambda i, y: y.at[i].add(jnp.sin(y[i - 1]) * y[i]), x),
        "swap": lambda x: loop(lambda i, y: y.at[i].set(y[0] * 2).at[0].set(jnp.sin(y[i])), x),
        "blocks": lambda x: loop(blend, x),
        "masked result": lambda x: jnp.where(x[0, 0] > -9, loop(lambda i, y: y.at[i].set(y[i - 1] * x[i]), x), 0.0),
    }


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", losses(murni))
def test_no_step_of_a_loop_or_its_gradient_visits_the_whole_table(name, strict):
    x, function = normal(500, 8), murni.value_and_grad(losses(murni)[name])
    with settings.using(strict=strict):
        translation, found = translated(function, x), murni.jit(function)(x)
    assert largest_in_loops(translation) < x.size // 8
    assert_close(found, jax.value_and_grad(losses(jax)[name])(jax.numpy.asarray(np.asarray(x))))


CHOICES = {
    "set": lambda jnp, x, y, i: jnp.where(x[i, 0] > 0, y.at[i].set(y[i - 1] * x[i]), y),
    "add": lambda jnp, x, y, i: jnp.where(x[i] > 0, y, y.at[TOKENS[0] + i].add(x[i] ** 2)),
    "by row": lambda jnp, x, y, i: jnp.where(x[:, :1] > 0, y.at[TOKENS[2] + i].set(x[i]), y),
}


@pytest.mark.parametrize("name", CHOICES)
def test_an_update_that_may_not_happen_is_in_place(name):
    def function(m):
        return lambda x: m.lax.fori_loop(1, 7, lambda i, y: CHOICES[name](m.numpy, x, y, i), x)

    x = normal(500, 8)
    assert largest_in_loops(translated(function(murni), x)) < x.size // 8
    assert_close(murni.jit(function(murni))(x), function(jax)(jax.numpy.asarray(np.asarray(x))))


def test_a_batch_of_while_loops_writes_only_its_rows():
    def record(m):
        def step(state):
            i, log = state
            return i + 1, log.at[i].set(log[i - 1] + i).at[0, 1].set(i * 2.0)

        return m.vmap(lambda n, log: m.lax.while_loop(lambda state: state[0] < n, step, (1, log))[1])

    counts, logs = array(np.int32([0, 9, 4])), normal(3, 500, 8)
    assert largest_in_loops(translated(record(murni), counts, logs)) < 500
    assert_close(murni.jit(record(murni))(counts, logs), record(jax)(np.asarray(counts), np.asarray(logs)))


def batched(m):
    def loss(x, tokens):
        return m.numpy.tanh(m.vmap(lambda i: x[i])(tokens)).sum()

    return {
        "gradient of a batch": m.grad(lambda x: m.vmap(loss, (None, 0))(x, TOKENS).sum()),
        "mean of gradients": lambda x: m.vmap(m.grad(loss), (None, 0))(x, TOKENS).mean(0),
        "windows": m.grad(lambda x: m.vmap(lambda i: m.lax.dynamic_slice(x, (i, i), (2, 3)))(TOKENS[0]).var()),
    }


@pytest.mark.parametrize("name", batched(murni))
def test_a_batch_of_lookups_shares_one_table_of_gradients(name):
    x = normal(500, 8)
    assert translated(batched(murni)[name], x).module.arena.size < 1.5 * x.nbytes
    assert_close(murni.jit(batched(murni)[name])(x), batched(jax)[name](jax.numpy.asarray(np.asarray(x))))
