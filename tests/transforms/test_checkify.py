"""`murni.checkify`, against JAX's and against the checks that raise."""

import types

import jax
import jax.experimental.checkify
import numpy as np
import pytest
from numpy.testing import assert_allclose

import murni
from murni import checkify, lax
from murni import numpy as jnp

pytestmark = pytest.mark.filterwarnings("ignore::murni.errors.RecompilationWarning")
MURNI = types.SimpleNamespace(top=murni, np=jnp, lax=lax, ck=checkify)
JAX = types.SimpleNamespace(top=jax, np=jax.numpy, lax=jax.lax, ck=jax.experimental.checkify)


def halved(m, x):
    m.ck.check(x > 1, "{} is below {limit}", x, limit=m.np.int32(1))
    return x / 2


def with_jvp(m, x):
    f = m.top.custom_jvp(lambda x: halved(m, x))
    f.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    return f(x)


def in_a_test(m, x):
    return m.lax.while_loop(lambda s: (halved(m, s[1]) > -1) & (s[0] < 2), lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]


PROGRAMS = {
    "twice": lambda m, x: halved(m, halved(m, x)),
    "jit": lambda m, x: halved(m, m.top.jit(lambda x: halved(m, x))(x)),
    "scan": lambda m, x: m.lax.scan(lambda x, _: (halved(m, x), x), x, None, length=3)[1].sum(),
    "while": lambda m, x: m.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, halved(m, s[1])), (0, x))[1],
    "the test of a while": in_a_test,
    "cond": lambda m, x: m.lax.cond(x > 1, lambda: halved(m, x - 1), lambda: halved(m, x + 0.25)),
    "vmap": lambda m, x: m.top.vmap(lambda x: halved(m, x))(m.np.stack([9.0, x])).sum(),
    "grad": lambda m, x: m.top.grad(lambda x: halved(m, x) ** 2)(x),
    "checkpoint": lambda m, x: m.top.checkpoint(lambda x: halved(m, x))(x),
    "custom_jvp": with_jvp,
}
POINTS = np.float32([0.5, 1.5, 3, 100])


@pytest.mark.parametrize("name", PROGRAMS)
def test_messages_and_results_are_those_of_jax(name):
    ours, theirs = (m.ck.checkify(lambda x, m=m: PROGRAMS[name](m, x)) for m in (MURNI, JAX))
    compiled, theirs = murni.jit(ours), jax.jit(theirs)
    errors, results = murni.vmap(ours)(POINTS)
    for i, x in enumerate(POINTS):
        expected, value = theirs(x)
        example = murni.tree.map(lambda leaf, i=i: leaf[i], (errors, results))
        for error, result in ours(jnp.asarray(x)), compiled(x), example:
            assert error.get() == expected.get()
            assert_allclose(result, value)
    assert errors.get().startswith("at mapped index 0: ")


@pytest.mark.parametrize("name", PROGRAMS)
def test_differentiation_changes_no_error_and_checkify_no_gradient(name):
    def f(x):
        return PROGRAMS[name](MURNI, x)

    checked = checkify.checkify(f, checkify.all_checks)
    gradient = murni.grad(lambda x: checked(x)[::-1], has_aux=True)
    assert_allclose(gradient(100.0)[0], murni.grad(f)(100.0))
    assert gradient(100.0)[1].get() is None
    assert gradient(0.5)[1].get() == checked(jnp.float32(0.5))[0].get() is not None


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (lambda m, x: m.np.log(x - 1), "NaNError"),
        (lambda m, x: m.lax.map(lambda y: m.np.sqrt(1 - y), x), "NaNError"),
        (lambda m, x: 1 / x, "DivisionByZeroError"),
        (lambda m, x: m.np.ones(3) / m.np.zeros(3), "DivisionByZeroError"),
        (lambda m, x: m.lax.div(m.np.ones(3, int), x.astype(int)), "DivisionByZeroError"),
        (lambda m, x: x[x.astype(int) + 1], "OOBError"),
        (lambda m, x: x.at[-7].set(1), "OOBError"),
        (lambda m, x: m.lax.dynamic_slice(x, (2,), (2,)), "OOBError"),
        (lambda m, x: x.at[7].get(mode="clip"), "NoneType"),
        (lambda m, x: m.np.where(x < 5, x, np.nan), "NoneType"),
    ],
)
def test_automatic_checks(f, kind):
    def outcome(m, errors, wrap=lambda f: f):
        error, result = wrap(m.ck.checkify(lambda x: f(m, x), errors))(m.np.arange(3.0))
        return type(error.get_exception()).__name__, result

    expected = outcome(JAX, JAX.ck.all_checks, jax.jit)
    for found in outcome(MURNI, checkify.all_checks), outcome(MURNI, checkify.all_checks, murni.jit):
        assert found[0] == expected[0] == kind
        assert_allclose(found[1], expected[1], rtol=1e-6)


def test_what_is_not_asked_for_behaves_as_without_checkify():
    x = jnp.arange(3.0)
    assert checkify.checkify(lambda: jnp.log(-x) / 0)()[0].get() is None
    with pytest.raises(IndexError):
        checkify.checkify(lambda i: x[i])(jnp.int32(3))
    with pytest.raises(murni.CheckError):
        checkify.checkify(lambda: murni.check(x > 0, "no"), checkify.nan_checks)()
    ignoring = checkify.checkify(lambda x: murni.jit(lambda x: with_jvp(MURNI, x))(x), checkify.nan_checks)
    assert ignoring(0.5)[0].get() is None
    assert murni.grad(lambda x: ignoring(x)[1])(0.5) == 7


def test_murni_check_and_sharded_operands():
    def f(x):
        murni.check(x < 10, "{} is too large", x)
        return x * 2

    mesh = murni.make_mesh((4,), ("i",))
    x = murni.device_put(jnp.arange(16), murni.NamedSharding(mesh, murni.P("i")))
    mapped = murni.shard_map(f, mesh, murni.P("i"), murni.P("i"))
    for checked in checkify.checkify(f), murni.jit(checkify.checkify(f)), checkify.checkify(mapped):
        error, result = checked(x)
        assert error.get() == "10 is too large"
        assert_allclose(result, np.arange(16) * 2)


def test_throw_names_the_line_and_check_error_passes_a_failure_on():
    inner = checkify.checkify(lambda x: halved(MURNI, x))
    with pytest.raises(checkify.JaxRuntimeError, match=r"0.5 is below 1.*\n.*m.ck.check\(x > 1"):
        inner(0.5)[0].throw()
    assert murni.device_get(inner(0.5)[0]).get() == inner(0.5)[0].get()
    relay = murni.jit(lambda x: checkify.check_error(inner(x)[0]))
    assert checkify.checkify(relay)(0.5)[0].get() == inner(0.5)[0].get()
    assert checkify.checkify(relay)(2.0)[0].get() is checkify.init_error.get() is None
    with pytest.raises(checkify.FailedCheckError, match="is below 1"):
        relay(0.5)


def test_debug_check_acts_only_inside_checkify():
    f = murni.jit(lambda x: checkify.debug_check(x > 0, "{!s} is negative", x))
    f(-1)
    assert checkify.checkify(f)(-1)[0].get().startswith("-1 is negative")
    f(-1)


def test_a_branch_of_other_examples_stays_silent():
    f = murni.vmap(lambda x: lax.cond(x > 1, lambda: halved(MURNI, x), lambda: x))
    assert checkify.checkify(f)(POINTS)[0].get() is None


def test_a_check_inside_a_solver():
    def solve(b):
        return lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, b: halved(MURNI, b), lambda _, b: b / 2)

    checked = checkify.checkify(solve)
    assert checked(jnp.float32(0.5))[0].get().startswith("0.5 is below")
    assert murni.grad(lambda b: checked(b)[1])(0.5) == 0.5


def test_an_error_does_not_grow_with_the_checks_and_a_jit_is_rewritten_once():
    f = murni.jit(lambda x: [halved(MURNI, x + i) for i in range(20)])
    assert len(murni.tree.leaves(checkify.checkify(f)(0.5)[0])) == 3
    first, second = (murni.make_jaxpr(checkify.checkify(f))(0.5).graph for _ in range(2))
    assert first.ops[0].params["body"] is second.ops[0].params["body"]


def test_bad_arguments():
    assert "do not fit this message" in checkify.checkify(lambda: checkify.check(False, "{x}", 1))()[0].get()
    with pytest.raises(TypeError, match=r"scalar pred(.|\n)*test_checkify.py"):
        checkify.check(jnp.ones(2, bool), "no")
    with pytest.raises(TypeError, match="a set such as"):
        checkify.checkify(abs, "nan")
    with pytest.raises(TypeError, match="takes the Error"):
        checkify.check_error(True)
