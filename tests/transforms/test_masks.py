"""A result that nobody asked for spoils no derivative. Each is checked against the same program on clean data."""

import numpy as np
import pytest

import murni
from murni import compiler, lax
from murni import numpy as jnp
from murni.compiler.simplify.tidying import tidy
from murni.core.graph import all_ops

RNG = np.random.default_rng(0)
W, KERNEL = jnp.asarray(RNG.normal(size=(3, 3))), jnp.asarray(RNG.normal(size=(2, 3, 2)))
ROWS = RNG.uniform(1, 2, (5, 3)).astype("f4")
IS_REAL = jnp.arange(5) < 4


def recurrent(w, rows):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + jnp.sqrt(x)),) * 2, jnp.ones(3), rows)[1]


def looped(w, rows):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sqrt(c[1]) * (c[1] @ w) ** 2), (0, rows))[1]


def convolved(w, rows):
    return lax.conv(jnp.sqrt(rows).T[None], KERNEL * w[:2, :, None], (1,), "VALID")[0].T ** 2


@murni.custom_vjp
def root(x):
    return jnp.sqrt(x)


root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g / 2 / jnp.sqrt(x),))

PROGRAMS = {
    "element": lambda w, rows: jnp.sqrt(rows)[0, 0],
    "slice": lambda w, rows: (jnp.sqrt(rows) @ w)[:4].sum(),
    "gather": lambda w, rows: jnp.tanh(jnp.log(rows) @ w)[jnp.array([0, 2, 2])].sum(),
    "dynamic slice": lambda w, rows: lax.dynamic_slice(jnp.sqrt(rows) @ w, (jnp.argmax(w) % 2, 0), (2, 3)).sum(),
    "columns": lambda w, rows: (w @ jnp.sqrt(rows).T)[:, 1].sum(),
    "triangle": lambda w, rows: jnp.triu(jnp.sqrt(rows) * w[0]).sum(),
    "scan": lambda w, rows: jnp.where(IS_REAL[:, None], recurrent(w, rows), 0).sum(),
    "step of a scan": lambda w, rows: recurrent(w, rows)[3].sum(),
    "unused last carry": lambda w, rows: lax.scan(lambda h, x: (h @ w * jnp.sqrt(x), h), jnp.ones(3), rows)[1].sum(),
    "fori": lambda w, rows: lax.fori_loop(0, 2, lambda i, x: jnp.sqrt(x) * (x @ w) ** 2, rows)[:4].sum(),
    "while": lambda w, rows: jnp.where(IS_REAL[:, None], looped(w, rows), 0).sum(),
    "convolution": lambda w, rows: jnp.where(IS_REAL[1:, None], convolved(w, rows), 0).sum(),
    "overwritten": lambda w, rows: jnp.sqrt(rows).at[4].set(w[0]).sum(),
    "closed over": lambda w, rows: (lambda s: lax.fori_loop(0, 4, lambda i, c: c + s[i] @ w[0], 0.0))(jnp.sqrt(rows)),
    "custom rule": lambda w, rows: murni.vmap(root)(rows)[:4].sum(),
    "jacobian": lambda w, rows: murni.jacrev(lambda w: (jnp.sqrt(rows) @ w)[:, 0] ** 2)(w)[:4].sum(),
}


@pytest.mark.parametrize("mode", [lambda f: f, murni.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_bad_last_row_spoils_nothing(program, mode):
    spoilt, gradient = ROWS.copy(), mode(murni.grad(program, (0, 1)))
    spoilt[4] = -1
    clean, got = gradient(W, ROWS), gradient(W, spoilt)
    for found, right in zip(got, clean):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-5)
    direction = RNG.normal(size=ROWS.shape).astype("f4")
    slope = (program(W, ROWS + 1e-3 * direction) - program(W, ROWS - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose((clean[1] * direction).sum(), slope, rtol=0.02, atol=0.01)


def test_what_is_asked_for_still_shows_its_nan():
    spoilt = jnp.asarray(ROWS).at[1, 0].set(jnp.nan)
    assert jnp.isnan(murni.grad(lambda w: (spoilt @ w)[:2].sum())(W)[0]).all()
    assert not jnp.isfinite(murni.grad(lambda v: jnp.sqrt(v)[0] ** 2)(jnp.zeros(2))[0])
    rows = murni.jacrev(lambda w: spoilt @ w)(W[0])
    assert jnp.isnan(rows[1, 0]) and (rows[2:] == spoilt[2:]).all()


def test_second_derivatives_are_masked_too():
    x, w = jnp.array([[4.0], [0.0]]), jnp.ones((1, 1))
    slope = murni.grad(lambda x, w: jnp.where(x > 0, jnp.sqrt(x) @ w, 0).sum(), 1)
    assert murni.jvp(lambda x: slope(x, w), (x,), (jnp.ones_like(x),))[1] == 0.25
    assert murni.grad(lambda x: slope(x, w).sum())(x).tolist() == [[0.25], [0]]


def simplified(function, *args):
    graph = compiler.closing.close(murni.make_jaxpr(function)(*args).graph).graph
    return list(all_ops(tidy(graph)))


def test_masks_that_are_always_true_cost_nothing():
    def loss(w, rows, labels):
        def step(h, x):
            a, b = jnp.split(jnp.concatenate([h, h], 1) * jnp.tanh(jnp.concatenate([x @ w, h @ w], 1)), 2, 1)
            return (state := a * b), state

        logits = lax.scan(step, jnp.ones((2, 3)), rows)[1]
        return jnp.take_along_axis(murni.nn.log_softmax(logits), labels, -1, mode="clip").sum()

    ops = simplified(murni.grad(loss), W, jnp.ones((50, 2, 3)), jnp.zeros((50, 2, 1), int))
    assert not [op for op in ops if op.primitive.name == "select" and op.output.type.dtype.kind == "f"]


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: murni.vmap(f, (None, 0, 0))], ids=["one", "mapped"])
def test_picking_one_class_masks_nothing(transform):
    slope = murni.grad(lambda w, x, label: murni.nn.log_softmax(jnp.tanh(x @ w) @ w)[label])
    shape = (20,) * (transform(abs) is not abs)
    ops = simplified(transform(slope), W, jnp.ones((*shape, 3)), jnp.zeros(shape, int))
    assert not [op for op in ops if op.primitive.name == "select" and op.output.type.dtype.kind == "f"]


def test_a_jacobian_shares_its_weights():
    w = jnp.ones((30, 40))
    ops = simplified(lambda w, x: murni.jacrev(lambda x: jnp.tanh(w @ x))(x), w, jnp.ones(40))
    assert max(var.type.size for op in ops for var in op.outputs) == w.size
