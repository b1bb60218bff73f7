"""The public forms of differentiation and `vmap`, against JAX, finite differences and closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from table import complexes, floats, ints

import murni
from murni import lax
from murni import numpy as jnp
from murni.testing import check_grads

PARAMS, X = {"w": floats(3, 2), "b": floats()}, floats(3)


def model(m):
    return lambda params, x: (m.numpy.tanh(x @ params["w"]) + params["b"], {"norm": (x * x).sum()})


def scalar(m):
    return lambda params, x: (model(m)(params, x)[0].prod(), x.argmax())


def strided(m):
    return lambda x, y: m.numpy.concatenate([x[::2] * 3, m.numpy.cumsum(y), (x @ PARAMS["w"])])


def linear_scan(m):
    return lambda c, xs: m.lax.scan(lambda c, x: (2 * c - x, c + x), c, xs)


PROGRAMS = {
    "jvp": lambda m: m.jvp(model(m), (PARAMS, X), (PARAMS, X)),
    "jvp with integers": lambda m: m.jvp(lambda x, i: x[i], (X, ints(2, high=3)), (X, np.zeros(2, jax.dtypes.float0))),
    "vjp": lambda m: m.vjp(model(m), PARAMS, X)[1]((floats(2), {"norm": floats()})),
    "vjp out of a jit": lambda m: m.jit(lambda x: m.vjp(m.numpy.sin, x))(X)[1](X),
    "linearize": lambda m: m.linearize(model(m), PARAMS, X)[1](PARAMS, X),
    "grad with aux": lambda m: m.value_and_grad(scalar(m), (1, 0), has_aux=True)(PARAMS, X),
    "grad of a constant": lambda m: m.grad(lambda x: 1.0)(X),
    "grad through a dtype": lambda m: m.grad(lambda x: (x.astype("f4") ** 2).sum())(X.astype(np.float16)),
    "complex to real": lambda m: m.grad(lambda z: (abs(z) + (z * z).imag).sum())(complexes(2)),
    "holomorphic": lambda m: m.grad(lambda z: m.numpy.sin(z) * z, holomorphic=True)(complexes()),
    "jacfwd": lambda m: m.jacfwd(model(m), (0, 1))(PARAMS, X),
    "jacrev": lambda m: m.jacrev(model(m), (0, 1))(PARAMS, X),
    "jacfwd to complex": lambda m: m.jacfwd(lambda x: m.numpy.exp(1j * x))(X),
    "jacrev from complex": lambda m: m.jacrev(abs)(complexes(2)),
    "jacobians of nothing": lambda m: [f(lambda x: x.sum())(floats(0)) for f in (m.jacfwd, m.jacrev)],
    "hessian": lambda m: m.hessian(scalar(m), has_aux=True)(PARAMS, X),
    "no confusion of levels": lambda m: m.grad(lambda x: x * m.grad(lambda y: x + y)(1.0))(1.0),
    "linear_transpose": lambda m: m.linear_transpose(strided(m), X, X)(floats(7)),
    "transpose twice": lambda m: m.linear_transpose(m.linear_transpose(strided(m), X, X), floats(7))((X, X)),
    "transpose of a scan": lambda m: m.linear_transpose(linear_scan(m), floats(), X)((floats(), X)),
    "transpose of a jit": lambda m: m.linear_transpose(m.jit(strided(m)), X, X)(floats(7)),
    "vmap by a prefix": lambda m: m.vmap(model(m), ({"w": -1, "b": None}, 0), (1, {"norm": -1}))(
        {"w": floats(3, 2, 4), "b": 1.0}, floats(4, 3)
    ),
    "vmap of keywords": lambda m: m.vmap(lambda x, y: x - y, 1)(floats(2, 3), y=X),
    "vmap of a constant": lambda m: m.vmap(lambda: (X, X), out_axes=(1, None), axis_size=2)(),
    "vmap of no examples": lambda m: m.vmap(m.grad(lambda x: x.max()))(floats(0, 3)),
    "vmap of vmap": lambda m: m.vmap(m.vmap(m.numpy.dot, (None, 1)), (0, None))(floats(2, 3), floats(3, 4)),
    "a weak carry": lambda m: m.lax.scan(lambda c, x: (c + x, None), 0, X.astype(np.float16)),
    "weak branches": lambda m: m.lax.cond(X[0] > 0, lambda: 1.0, lambda: m.numpy.float32(2)),
    "no steps": lambda m: m.grad(
        lambda c: linear_scan(m)(c, floats(0))[0] + m.lax.fori_loop(3, 1, lambda i, c: c * c, c)
    )(2.0),
    "a collective in a loop": lambda m: m.vmap(
        m.grad(lambda x: m.lax.fori_loop(0, 2, lambda _, c: c * m.lax.psum(c * x, "i"), 1.0)), axis_name="i"
    )(X),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_matches_jax(program):
    (ours, structure), (theirs, expected) = map(jax.tree.flatten, (program(murni), jax.jit(lambda: program(jax))()))
    assert structure == expected
    for found, wanted in zip(ours, theirs):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(found, wanted, 1e-4, 1e-5)


def test_unmapped_arguments_and_auxiliary_data_stay_as_they_were_given():
    shared, seen = (True, 2, 0.1, np.ones(2)), []
    murni.vmap(lambda x, shared: seen.extend(shared), (0, None))(X, shared)
    _, (*aux, doubled) = murni.grad(lambda x: (x, (*shared, 2 * x)), has_aux=True)(1.0)
    assert list(map(id, seen)) == list(map(id, aux)) == list(map(id, shared))
    assert doubled.item() == 2


def test_gradients_of_static_and_integer_leaves():
    gradient = murni.grad(lambda p: p["f"](p["x"]) * p["n"])({"f": jnp.square, "x": 3.0, "n": 2})
    assert (gradient["f"], gradient["x"], gradient["n"].dtype) == (None, 12, murni.dtypes.float0)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 7, 8, 33])
def test_reverse_mode_of_while_loop_visits_every_step(steps):
    def step(state, w):
        return state[0] + 1, state[1] + jnp.sin(state[1] * w + state[0]) / 4

    def looped(x, w):
        return lax.while_loop(lambda state: state[0] < steps, lambda state: step(state, w), (0, x))[1]

    def scanned(x, w):
        return lax.scan(lambda state, _: (step(state, w), None), (0, x), length=steps)[0][1]

    assert_allclose(murni.grad(looped, (0, 1))(0.3, 0.7), murni.jacfwd(scanned, (0, 1))(0.3, 0.7), 1e-4, 1e-6)


def test_while_loop_against_finite_differences():
    def root(a):
        return lax.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)

    check_grads(murni.vmap(root), (jnp.array([2.0, 30.0], np.float64),), 1)


def _divides_then_stops(x):
    return lax.while_loop(lambda x: x > 0, lambda x: jnp.sqrt(x) - 1, x)


def _logarithms(x):
    return lax.scan(lambda _, x: (None, jnp.log(x)), None, x)[1]


ZERO_ONE, KEEP = np.float32([0, 1]), np.array([False, True])
# Each is the logarithm of [0, 1], or has its slope at 1. The first element is never selected.
MASKED = {
    "elementwise": lambda x: jnp.log(x) * x,
    "index maps": lambda x: jnp.pad(jnp.log(x)[::-1], 1).reshape(2, 2).T.T.ravel()[2:0:-1],
    "concatenation": lambda x: jnp.concatenate([jnp.log(x[:1]), jnp.log(x[1:])]),
    "gather": lambda x: jnp.log(x)[jnp.array([0, 1])],
    "scatter": lambda x: jnp.zeros(2).at[jnp.array([0, 1])].add(jnp.log(x)),
    "dynamic slices": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(jnp.log(x), [0], [2]), [0]),
    "a sum of rows": lambda x: jnp.log(x[:, None] * jnp.ones(3)).sum(1) / 3,
    "a running sum": lambda x: lax.cumsum(jnp.log(x), reverse=True),
    "rows of a product": lambda x: jnp.log(x)[:, None] @ x[1:],
    "a conversion": lambda x: jnp.log(x).astype(np.float16).astype(np.float32),
    "two uses": lambda x: (lambda y: (y + y) / 2)(jnp.log(x)),
    "jit": murni.jit(jnp.log),
    "checkpoint": murni.checkpoint(jnp.log),
    "vmap": murni.vmap(jnp.log),
    "scan": _logarithms,
    "cond": lambda x: lax.cond(x[1] > 0, jnp.log, jnp.sin, x),
    "a barrier": lambda x: lax.optimization_barrier(jnp.log(x)),
}


@pytest.mark.parametrize("function", MASKED.values(), ids=MASKED)
def test_the_unselected_side_of_where_has_exactly_zero_gradient(function):
    gradient = murni.grad(lambda x: jnp.where(KEEP, function(x), 0).sum())
    assert_allclose(gradient(ZERO_ONE), [0, 1], 1e-6)
    assert_allclose(murni.jit(gradient)(ZERO_ONE), [0, 1], 1e-6)


def test_masks_leave_calls_and_reach_higher_derivatives():
    def guarded(x):
        return murni.jit(jnp.where)(x > 0, x * jnp.log(x), 0).sum()

    def chosen_by_a_branch(x):
        return lax.cond(x[1] > 0, lambda y: jnp.where(KEEP, y, 0), lambda y: jnp.where(KEEP, 0, y), jnp.log(x)).sum()

    assert murni.grad(guarded)(ZERO_ONE).tolist() == murni.grad(chosen_by_a_branch)(ZERO_ONE).tolist() == [0, 1]
    assert murni.hessian(guarded)(ZERO_ONE).tolist() == [[0, 0], [0, 1]]
    assert murni.jacrev(murni.grad(guarded))(ZERO_ONE).tolist() == [[0, 0], [0, 1]]


def test_a_selected_singularity_still_shows():
    assert not np.isfinite(murni.grad(lambda x: jnp.where(x >= 0, jnp.sqrt(x), 0))(0.0))


def test_examples_that_skip_a_branch_or_a_step_get_no_gradient_from_it():
    branching = murni.vmap(lambda x, w: lax.cond(x > 0, lambda: jnp.log(x * w), lambda: x), (0, None))
    by_x, by_w = murni.grad(lambda x, w: branching(x, w).sum(), (0, 1))(ZERO_ONE, 2.0)
    assert (by_x.tolist(), by_w) == ([1, 1], 0.5)
    slopes = murni.grad(lambda x: murni.vmap(_divides_then_stops)(x).sum())(np.float32([-1, 1, 4]))
    assert slopes.tolist() == [1, 0.5, 0.125]


REFUSED = {
    "a vector loss": (lambda: murni.grad(jnp.sin)(X), TypeError, r"float32\[3\].*Sum or average"),
    "an integer input": (lambda: murni.grad(lambda x: 1.0 * x)(1), TypeError, "Write 1.0"),
    "a missing argument": (lambda: murni.grad(jnp.sin, 1)(1.0), TypeError, "by position"),
    "no auxiliary data": (lambda: murni.grad(jnp.sin, has_aux=True)(1.0), TypeError, "pair"),
    "a float() in a loss": (lambda: murni.grad(lambda x: float(x))(1.0), TypeError, "float()"),
    "a tangent's shape": (lambda: murni.jvp(model(murni), (PARAMS, X), ({"w": X, "b": 1.0}, X)), TypeError, r"\['w'\]"),
    "a product's transpose": (lambda: murni.linear_transpose(lambda x: x * x, 1.0)(1.0), TypeError, "not linear"),
    "a sine's transpose": (lambda: murni.linear_transpose(jnp.sin, 1.0)(1.0), TypeError, "not linear"),
    "batch sizes": (lambda: murni.vmap(lambda a, b: a)(X, floats(4)), ValueError, "3 for a, 4 for b"),
    "a mapped scalar": (lambda: murni.vmap(model(murni))(PARAMS, X), ValueError, r"params\['b'\]"),
    "a short in_axes": (lambda: murni.vmap(jnp.add, (0,))(X, X), ValueError, "prefix"),
    "a shared result": (lambda: murni.vmap(jnp.sin, out_axes=None)(X), ValueError, "differs between"),
    "an example's shape": (lambda: murni.vmap(lax.add)(floats(5, 2), floats(5, 3)), TypeError, r"\(2,\), \(3,\)"),
    "a growing carry": (lambda: lax.scan(lambda c, x: ({"h": X}, x), {"h": 0.0}, X), TypeError, r"carry\['h'\]"),
    "a carry's structure": (lambda: lax.while_loop(lambda c: False, lambda c: (c, c), 0), TypeError, "structure"),
    "a body without a pair": (lambda: lax.scan(lambda c, x: c, 0.0, X), TypeError, "pair"),
    "lengths": (lambda: lax.scan(lambda c, x: (c, x), 0, (X, floats(4))), ValueError, r"xs\[1\] is float32\[4\]"),
    "a vector condition": (lambda: lax.while_loop(lambda x: x > 0, jnp.sin, X), TypeError, "one boolean"),
    "a vector predicate": (lambda: lax.cond(X > 0, lambda: 1, lambda: 2), TypeError, "where"),
    "unlike branches": (lambda: lax.cond(True, lambda: X, lambda: ints(3)), TypeError, r"int32\[3\] and float32"),
    "floating bounds": (lambda: lax.fori_loop(0, 2.0, lambda i, c: c, 0), TypeError, "integer"),
    "an eager operation's line": (lambda: lax.add(X, floats(4)), TypeError, r"test_derivatives.py:\d+"),
}


@pytest.mark.parametrize(("call", "error", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
