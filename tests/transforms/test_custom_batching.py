"""`custom_vmap`, `sequential_vmap` and `linear_call`. The rules differ from the functions, to show which one ran."""

import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import murni
from murni import lax
from murni import numpy as jnp
from murni.core.graph import all_ops

X = np.float32([[0.5, 1, 2], [3, 0.25, 1.5]])
JAX = types.SimpleNamespace(**vars(jax) | vars(jax.custom_batching) | vars(jax.custom_derivatives))


def marked(m):
    f = m.custom_vmap(lambda x, y: {"a": m.numpy.sin(x) * y, "b": y * y})

    @f.def_vmap
    def rule(size, batched, x, y):
        return {"a": size * m.numpy.cos(x) * y, "b": y * y}, {"a": True, "b": batched[1]}

    return lambda x, y: sum(f(x, y=y).values())


def scaled(m):
    return lambda x, y: m.linear_call(lambda r, x: x / r, lambda r, t: 10 * t / r, y, x)


USES = {
    "plain": lambda m, f: f(X[0], X[1]),
    "vmap": lambda m, f: m.vmap(f, (0, None))(X[0], 2.0),
    "vmap of jit": lambda m, f: m.vmap(m.jit(f))(X[0], X[1]),
    "nested": lambda m, f: m.jit(m.vmap(m.vmap(f), 1))(X, X),
    "scan": lambda m, f: m.vmap(lambda x: m.lax.scan(lambda c, y: (f(c, y), c), x, X[1])[0])(X[0]),
    "cond": lambda m, f: m.vmap(lambda x: m.lax.cond(x > 0.7, f, lambda x, y: x, x, 2.0))(X[0]),
    "vmap of jvp": lambda m, f: m.vmap(lambda x, t: m.jvp(lambda x: f(x, 2.0), (x,), (t,)))(*X),
    "jacfwd": lambda m, f: m.jacfwd(f)(X[0], X[1]),
    "grad of vmap": lambda m, f: m.grad(lambda x: m.vmap(f)(x, X[1]).sum())(X[0]),
}


@pytest.mark.parametrize("name", [name for name in USES if name != "jacfwd"])  # JAX fails on that one.
def test_custom_vmap_agrees_with_jax(name):
    assert_allclose(USES[name](murni, marked(murni)), USES[name](JAX, marked(JAX)), 1e-5)


@pytest.mark.parametrize("name", USES)
def test_sequential_vmap_and_an_honest_linear_call_change_no_result(name):
    def f(x, y):
        return x / y

    for g in murni.sequential_vmap(f), lambda x, y: murni.linear_call(*[lambda y, x: x / y] * 2, y, x):
        assert_allclose(USES[name](murni, g), USES[name](murni, f), 1e-5)


def test_jacfwd_and_reverse_mode_inside_vmap_differentiate_the_function():
    assert_allclose(murni.jacfwd(marked(murni))(*X), np.diag(np.cos(X[0]) * X[1]), 1e-5)
    value, slope = murni.vmap(murni.value_and_grad(marked(murni)))(*X)
    assert_allclose(value, 3 * np.cos(X[0]) * X[1] + X[1] ** 2, 1e-5)
    assert_allclose(slope, np.cos(X[0]) * X[1], 1e-5)


def test_sequential_vmap_is_a_loop_for_each_vmap_and_may_close_over_the_batch():
    f = murni.vmap(lambda y: murni.vmap(murni.sequential_vmap(lambda x: jnp.sin(x) * y))(X[0]))
    ops = [op for op in all_ops(murni.make_jaxpr(f)(X[1]).graph) if op.primitive.name == "sin"]
    assert [op.output.type.shape for op in ops] == [()]
    assert_allclose(f(X[1]), np.outer(X[1], np.sin(X[0])), 1e-6)


def test_closures_and_shards():
    def f(x, k):
        g = murni.custom_vmap(lambda x: x * k)
        g.def_vmap(lambda size, batched, x: (10 * x * k, True))
        return g(x)

    assert_allclose(murni.vmap(murni.jit(f), (0, None))(X, 2.0), 20 * X)
    assert_allclose(murni.grad(lambda k: murni.vmap(f, (0, None))(X, k).sum())(2.0), 10 * X.sum())
    with pytest.raises(ValueError, match="closes over"):
        murni.vmap(f)(*X)
    mesh = murni.make_mesh((2,), ("i",))
    placed = murni.device_put(X, murni.NamedSharding(mesh, murni.P("i")))
    assert_allclose(murni.jit(murni.vmap(f, (0, None)))(placed, 2.0), 20 * X)
    assert_allclose(f(placed, 2.0), 2 * X)
    assert_allclose(murni.shard_map(lambda x: f(x, 2.0), mesh, murni.P("i"), murni.P("i"))(X), 2 * X)
    assert_allclose(murni.jit(murni.grad(lambda x: scaled(murni)(x, 2.0).sum()))(placed), np.full((2, 3), 5))


def test_checks_stay_silent_for_examples_in_another_branch():
    table = jnp.arange(3.0)
    read = murni.custom_vmap(lambda i: table[i])
    read.def_vmap(lambda size, batched, i: (table[i] + 10, True))
    guarded = murni.vmap(lambda i, limit: lax.cond(i < limit, read, lambda i: -1.0, i), (0, None))
    assert guarded(np.int32([7, 1, 9, 2]), 3).tolist() == [-1, 11, -1, 12]
    assert guarded(np.int32([7, 9]), 3).tolist() == [-1, -1]
    with pytest.raises(IndexError, match="index 7"):
        guarded(np.int32([7, 1]), 8)


def test_linear_call_transposes_as_in_jax():
    def results(m):
        def f(x):
            return scaled(m)(x, X[1])

        def transposed(g):
            return lambda y: m.linear_transpose(g, X[0])(y)[0]

        return [g(X[0]) for g in (f, transposed(f), transposed(transposed(f)), m.jit(m.grad(lambda x: f(x).sum())))]

    assert_allclose(results(murni), results(JAX), 1e-6)
    slopes = murni.vmap(murni.grad(scaled(murni), (0, 1)))(*X)
    assert_allclose(slopes, [10 / X[1], -X[0] / X[1] ** 2], 1e-6)


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (lambda size, batched, x: x, TypeError, "a pair"),
        (lambda size, batched, x: ([x], [True]), ValueError, "structure"),
        (lambda size, batched, x: (x, [True]), ValueError, "structure"),
        (lambda size, batched, x: (x, False), TypeError, r"returned float32\[2,3\]"),
        (None, AttributeError, "def_vmap"),
    ],
)
def test_bad_rules(rule, error, words):
    f = murni.custom_vmap(jnp.sin)
    f.def_vmap(rule)
    with pytest.raises(error, match=words):
        murni.vmap(f)(X)


def test_a_bad_transpose():
    with pytest.raises(TypeError, match=r"the linear arguments are float32\[3\](.|\n)*test_custom_batching"):
        murni.linear_call(lambda _, x: x.sum(), lambda _, t: t, (), X[0])
