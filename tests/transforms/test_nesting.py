"""Control flow, calls and custom rules, nested in every order and then transformed, against JAX."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from table import floats

import murni

# Each wrapper makes a function of (x, w) from another. They close over w, and choose or stop by the data.


def scan(m, f):
    def looped(x, w):
        carry, ys = m.lax.scan(lambda c, k: (f(c, w) * k, c), x, m.numpy.stack([w[0], w[1]]), reverse=True)
        return carry + ys[0]

    return looped


def while_loop(m, f):
    def looped(x, w):
        if m is jax:  # JAX has no reverse mode for `while_loop`.
            once = f(x, w)
            return m.numpy.where(x[0] > 0, f(once, w), once)
        return m.lax.while_loop(lambda s: s[0] < 1 + (x[0] > 0), lambda s: (s[0] + 1, f(s[1], w)), (0, x))[1]

    return looped


def cond(m, f):
    return lambda x, w: m.lax.cond(x[1] > 0, lambda x: f(x, w), lambda x: x * w, x)


def switch(m, f):
    return lambda x, w: m.lax.switch((x > 0).sum(), [lambda: w, lambda: f(w, x), lambda: f(x, w) + 1])


def fori_loop(m, f):
    return lambda x, w: m.lax.fori_loop(1, 3, lambda i, s: (s[1], f(s[0], w) / i), (x, m.numpy.zeros(2)))[0]


def jit(m, f):
    return lambda x, w: m.jit(lambda x: f(x, w))(x)


def checkpoint(m, f):
    return lambda x, w: m.checkpoint(lambda x: f(x, w))(x)


def vmap(m, f):
    return lambda x, w: m.vmap(f, (1, None))(m.numpy.stack([x, -x], 1), w).sum(0) + x


def custom_jvp(m, f):
    g = m.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), 0.5 * m.jvp(f, primals, tangents)[1]))
    return g


def custom_vjp(m, f):
    g = m.custom_vjp(f)
    g.defvjp(lambda x, w: (f(x, w), (x, w)), lambda saved, ct: m.vjp(f, *saved)[1](2 * ct))
    return g


WRAPPERS = [scan, while_loop, cond, switch, fori_loop, jit, checkpoint, vmap, custom_jvp, custom_vjp]
XS, W = np.float32([[0.7, 0.4], [-0.3, 0.9], [0.5, -0.8], [-0.6, -0.2]]), floats(2, low=0.5, high=1)


def nested(m, wrappers):
    def function(x, w):
        return m.numpy.sin(x * w + x[::-1])

    for wrapper in reversed(wrappers):
        function = wrapper(m, function)
    return lambda x, w: (function(x, w) ** 2).sum()


def per_example(m, f, xs, w):
    return m.vmap(m.value_and_grad(f, (0, 1)), (0, None))(xs, w)


def of_the_batch(m, f, xs, w):
    return m.grad(lambda xs, w: m.vmap(f, (0, None))(xs, w).sum(), (0, 1))(xs, w)


def forward_over_reverse(m, f, xs, w):
    return m.hessian(f, 1)(xs[0], w)


def reverse_over_reverse(m, f, xs, w):
    return m.grad(lambda x, w: m.grad(f, 1)(x, w).sum(), (0, 1))(xs[0], w)


def compare(transform, wrappers, compiled=False):
    expected = jax.jit(transform, static_argnums=(0, 1))(jax, nested(jax, wrappers), XS, W)
    run = murni.jit(transform, static_argnums=(0, 1)) if compiled else transform
    found = run(murni, nested(murni, wrappers), XS, W)
    for ours, theirs in zip(murni.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(ours, theirs, 2e-4, 2e-4)


TRANSFORMS = [per_example, of_the_batch, forward_over_reverse, reverse_over_reverse]
PAIRS = [
    (outer, inner)
    for outer, inner in itertools.product(enumerate(WRAPPERS), repeat=2)
    if (outer[1], inner[1]) != (custom_jvp, custom_vjp)  # That rule would need forward mode.
]


@pytest.mark.parametrize(("outer", "inner"), PAIRS, ids=lambda pair: pair[1].__name__)
def test_every_pair(outer, inner):
    """The transformations take turns, so that each meets every wrapper on both sides."""
    turn = outer[0] + inner[0]
    second_order = not {outer[1], inner[1]} & {while_loop, custom_vjp}
    compare(TRANSFORMS[turn % (4 if second_order else 2)], (outer[1], inner[1]), compiled=turn % 5 == 0)


@pytest.mark.parametrize("transform", [forward_over_reverse, reverse_over_reverse])
def test_second_derivatives_of_while_loop(transform):
    compare(transform, [while_loop])


@pytest.mark.parametrize("wrapper", [scan, cond, fori_loop, while_loop, jit])
def test_disable_jit_changes_no_result(wrapper):
    function = murni.value_and_grad(nested(murni, [wrapper]), 1)
    with murni.disable_jit():
        value, gradient = function(murni.numpy.asarray(XS[0]), W)
    assert_allclose(np.r_[value, gradient], np.r_[function(XS[0], W)], 1e-5)
