"""`custom_jvp`, `custom_vjp` and `checkpoint`."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import murni
from murni import lax
from murni import numpy as jnp
from murni.core.graph import all_ops
from murni.errors import UnexpectedTracerError

X = np.float32([1, 2, 3])
CONTEXTS = {
    "plain": lambda f: f,
    "jit": murni.jit,
    "vmap": lambda f: lambda x, k: murni.vmap(f)(x[None], k[None])[0],
    "vmap of the closure": lambda f: lambda x, k: murni.vmap(f, (None, 0))(x, k[None])[0],
    "scan": lambda f: lambda x, k: lax.scan(lambda x, k: (f(x, k), None), x, k[None])[0],
    "cond": lambda f: lambda x, k: lax.cond(k > 0, f, lambda x, k: x, x, k),
    "while_loop": lambda f: lambda x, k: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, f(s[1], k)), (0, x))[1],
    "checkpoint": murni.checkpoint,
    "vmap of jit": lambda f: lambda x, k: murni.vmap(murni.jit(f))(x[None], k[None])[0],
    "jit of jit": lambda f: murni.jit(lambda x, k: murni.jit(lambda x: f(x, k))(x)),
}

# Each is x * k, with a rule that claims the slope 10 * k.


def jvp_closure(x, k):
    f = murni.custom_jvp(lambda x: x * k)
    f.defjvp(lambda primals, tangents: (f(*primals), 10 * k * tangents[0]))
    return f(x)


def vjp_closure(x, k):
    f = murni.custom_vjp(lambda x: x * k)
    f.defvjp(lambda x: (f(x), None), lambda _, ct: (10 * k * ct,))
    return f(x)


def jvp_closure_of_the_rule_alone(x, k):
    f = murni.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (f(*primals), 10 * tangents[0] * k / k))
    return f(x) * k


def vjp_closure_of_the_rule_alone(x, k):
    f, saved = murni.custom_vjp(lambda x: x), {"k": k}
    f.defvjp(lambda x: (x, None), lambda _, ct: (10 * ct * saved["k"] / k,))
    return f(x) * k


@functools.partial(murni.custom_jvp, nondiff_argnums=(0, 2))
def _jvp_fixed(operation, x, k):
    return operation(x, k)


_jvp_fixed.defjvp(lambda operation, k, xs, ts: (operation(xs[0], k), 10 * k * ts[0]))


@functools.partial(murni.custom_vjp, nondiff_argnames=("operation",))
def _vjp_fixed(pair, operation=jnp.multiply):
    return {"y": operation(*pair), "count": jnp.int32(1)}


_vjp_fixed.defvjp(
    lambda pair, op: (_vjp_fixed(pair, op), (pair[1], "text")), lambda op, saved, ct: ((10 * saved[0] * ct["y"], None),)
)
RULES = {
    "jvp with a closure": jvp_closure,
    "vjp with a closure": vjp_closure,
    "jvp whose rule alone has a closure": jvp_closure_of_the_rule_alone,
    "vjp whose rule alone has a closure": vjp_closure_of_the_rule_alone,
    "jvp with fixed arguments": lambda x, k: _jvp_fixed(jnp.multiply, x, k),
    "vjp of trees": lambda x, k: _vjp_fixed(pair=(x, k))["y"],
}


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
@pytest.mark.parametrize("function", RULES.values(), ids=RULES)
def test_a_rule_survives(context, function):
    x, k = jnp.float32(2), jnp.float32(3)
    assert murni.value_and_grad(context(function))(x, k) == (6, 30)
    assert context(lambda x, k: murni.grad(function)(x, k))(x, k) == 30


def test_defjvps_and_second_derivatives():
    f = murni.custom_jvp(lambda x, y: x * y)
    f.defjvps(lambda t, result, x, y: t * result, None)
    assert murni.grad(f, (0, 1))(2.0, 3.0) == (6, 0)
    assert murni.grad(murni.grad(f))(2.0, 3.0) == 6


def test_symbolic_zeros_say_what_is_not_differentiated():
    seen = []
    f = murni.custom_vjp(lambda x, y: (x, y))

    def forward(x, y):
        seen.append((x.perturbed, y.perturbed))
        return (x.value, y.value), None

    def backward(_, cotangents):
        seen.append(tuple(isinstance(c, murni.Array) for c in cotangents))
        return cotangents[0], None

    f.defvjp(forward, backward, symbolic_zeros=True)
    assert murni.grad(lambda x: f(x, 1.0)[0])(1.0) == 1
    assert seen == [(True, False), (True, False)]


def _with_vjp(backward, forward=lambda x: (x, None)):
    f = murni.custom_vjp(lambda x: x)
    f.defvjp(forward, backward)
    return lambda x: f(x).sum()


def test_a_cotangent_of_another_width_is_converted():
    gradient = murni.grad(_with_vjp(lambda _, ct: (2 * ct.astype(np.float32),)))(X.astype(np.float16))
    assert (gradient.dtype, gradient.tolist()) == (np.float16, [2, 2, 2])


def test_under_vmap_a_backward_rule_sees_one_example_even_of_a_shared_argument():
    g = murni.custom_vjp(lambda x, w: x * w)
    g.defvjp(lambda x, w: (x * w, x), lambda x, ct: (None, jnp.minimum(ct * x, 2)))
    assert murni.grad(lambda w: murni.vmap(g, (0, None))(X, w).sum())(1.0) == 1 + 2 + 2


REFUSED = {
    "no rule": (lambda: murni.grad(murni.custom_jvp(jnp.sin))(1.0), AttributeError, "defjvp"),
    "a bare cotangent": (lambda: murni.grad(_with_vjp(lambda _, ct: ct))(X), TypeError, "tuple"),
    "a cotangent's shape": (lambda: murni.grad(_with_vjp(lambda _, ct: (ct[:1],)))(X), TypeError, r"float32\[1\]"),
    "no residuals": (lambda: murni.grad(_with_vjp(lambda _, ct: (ct,), lambda x: x))(X), TypeError, "pair"),
    "forward mode": (lambda: murni.jvp(_with_vjp(lambda _, ct: (ct,)), (X,), (X,)), TypeError, "forward-mode"),
    "by a closure": (lambda: murni.grad(murni.jit(jvp_closure), 1)(1.0, 2.0), TypeError, "closes over"),
    "by a closure, eagerly": (lambda: murni.grad(jvp_closure, (0, 1))(1.0, 2.0), UnexpectedTracerError, "closes over"),
    "by a closure alone, eagerly": (lambda: murni.grad(vjp_closure, 1)(1.0, 2.0), UnexpectedTracerError, "closes over"),
}


@pytest.mark.parametrize(("call", "error", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_rules_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def _layers(x):
    return jnp.sin(jnp.sin(jnp.outer(x, x) @ x))


def _residuals(function):
    return [leaf.shape for leaf in murni.tree.leaves(murni.eval_shape(lambda x: murni.vjp(function, x)[1], X))]


def test_checkpoint_keeps_only_arguments_and_what_the_policy_saves():
    assert len(_residuals(_layers)) > 3
    assert _residuals(murni.checkpoint(_layers)) == [(3,)]
    saving = murni.checkpoint(_layers, policy=lambda primitive, *_, **__: primitive.name == "dot")
    assert _residuals(saving) == [(3,), (3,)]
    assert_allclose(murni.jacrev(saving)(X), murni.jacfwd(_layers)(X), 1e-4)


def test_checkpoint_in_a_scan_stacks_only_the_carries():
    def looped(x):
        return lax.scan(murni.checkpoint(lambda x, _: (_layers(x), None)), x, length=5)[0]

    assert _residuals(looped) == [(5, 3)]


def test_checkpoint_computes_again_and_takes_static_arguments():
    function = murni.checkpoint(lambda x, n: functools.reduce(lambda x, _: jnp.exp(x), range(n), x), static_argnums=1)
    graph = murni.make_jaxpr(murni.grad(lambda x: function(x, 2)))(0.0).graph
    assert [op.primitive.name for op in all_ops(graph)].count("exp") == 4
