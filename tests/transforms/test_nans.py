"""`debug.nans` names the operation, line, loop step and pass that made a NaN, and only for one that survives."""

import re
import sys

import numpy as np
import pytest

import murni
from murni import lax
from murni import numpy as jnp

X = np.float32([3, 2, 1, -1, 5, -2])


@pytest.fixture(params=[lambda f: f, murni.jit], ids=["eager", "jit"])
def blame(request):
    def run(function, *args):
        with murni.debug.nans(), pytest.raises(FloatingPointError) as caught:
            request.param(function)(*map(jnp.asarray, args))
        assert sys.getprofile() is None
        return str(caught.value)

    return run


def says(message, *parts):
    return re.search("(?s)" + ".*".join(map(re.escape, parts)), message)


def test_the_maker_is_blamed_and_not_what_follows(blame):
    def model(x):
        y = jnp.log(x)
        return (jnp.tanh(y)[::-1].reshape(2, 3) @ jnp.ones((3, 2))).sum()

    assert says(blame(model, X), "forward pass: log(float32[6]) made it", f"{__file__}:", "y = jnp.log(x)")


def test_a_discarded_nan_is_not_blamed_for_a_later_one(blame):
    def model(x):
        safe = jnp.where(x > 0, jnp.log(x), 0)
        return safe + jnp.sqrt(x - 4)

    assert says(blame(murni.vmap(model), X), "sqrt(", "safe + jnp.sqrt")


def test_a_product_keeps_the_rows_apart():
    def model(x):
        first = jnp.log(x[:2] - 2.5)  # A NaN in row 1, which is dropped.
        second = jnp.sqrt(x[:2] * -1 + 2.5)  # One in row 0.
        return (jnp.stack([first, second], 1) @ jnp.ones((2, 3))).at[jnp.array([1])].set(0).cumsum(1)

    with murni.debug.nans(), pytest.raises(FloatingPointError, match="second = "):
        murni.jit(model)(X)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_step_of_a_scan(blame, reverse):
    def loop(xs):
        return lax.scan(lambda total, x: (total + jnp.sqrt(x), None), 0.0, xs, reverse=reverse)[0]

    assert says(blame(loop, X), "sqrt(", f"in step {5 if reverse else 3} of the loop", "lax.scan(")


def test_the_earliest_example_and_the_steps_of_nested_loops(blame):
    def inner(state):
        return state[0] + 1, lax.fori_loop(0, 4, lambda i, x: x + 0 * jnp.log(x - i - 10 * state[0]), state[1])

    def outer(x):
        return lax.while_loop(lambda state: state[0] < x, inner, (0, x))[1]

    message = blame(murni.vmap(outer), [45.5, 21.5])
    assert says(message, "log(", "in step 2 of", "fori_loop", "in step 2 of", "while_loop")


def test_a_late_step_of_a_long_loop(blame):
    def loop(x):
        return lax.while_loop(lambda s: s[0] < 200_000, lambda s: (s[0] + 1, s[1] + jnp.sqrt(x - s[0])), (0, 0.0))

    assert "in step 123457 of" in blame(loop, 123456.5)


def test_a_branch(blame):
    def choose(x):
        return lax.cond(x > 0, lambda: jnp.log(-x), lambda: jnp.sqrt(x))

    assert "log(" in blame(choose, 1.0) and "sqrt(" in blame(choose, -1.0)


def test_the_backward_pass(blame):
    def norm(x):
        squares = x * x
        return jnp.sqrt(squares.sum())

    assert says(blame(murni.grad(norm), np.zeros(2)), "backward pass: mul(", "squares = x * x")


def test_the_backward_pass_of_a_scan_keeps_the_forward_numbers(blame):
    def loss(xs):
        return lax.scan(lambda total, x: (total + jnp.sqrt(x * x), None), 0.0, xs)[0]

    assert says(blame(murni.grad(loss), X - 2), "backward pass", "in step 1 of")


def test_a_nan_loss_counts_although_its_gradient_is_finite(blame):
    assert says(blame(murni.grad(murni.checkpoint(lambda x: jnp.log(x).sum())), X), "forward pass: log(")


def test_a_nan_in_the_data_is_told_apart(blame):
    assert says(blame(lambda x: x[::-1] * 2, [1, np.nan]), "mul(", "an argument or a constant")


def test_constants_and_factorisations(blame):
    assert "log(" in blame(lambda x: x + jnp.log(-1.0), X)
    assert "cholesky(" in blame(lambda x: jnp.linalg.cholesky(-jnp.eye(3) * x), 1.0)


def test_effects_happen_once(blame):
    seen = []

    def model(x):
        murni.debug.callback(seen.append, x)
        return jnp.log(x)

    assert "log(" in blame(model, -1.0) and len(seen) == 1


def guarded(x):
    return jnp.where(x > 0, jnp.log(x), 0).sum()


SOUND = {
    "jit": murni.jit(guarded),
    "grad": murni.grad(guarded),
    "jit of grad": murni.jit(murni.grad(guarded)),
    "vjp": lambda x: murni.vjp(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), x)[1](1.0)[0],
    "an inner jit": murni.vmap(lambda x: jnp.where(x > 0, murni.jit(jnp.log)(x), 0)),
    "an untaken branch": murni.vmap(lambda x: lax.cond(x > 0, jnp.log, jnp.abs, x)),
    "inside the library": lambda x: jnp.logaddexp(x - jnp.inf, -jnp.inf) + jnp.sinc(0 * x),
    "missing data": lambda x: jnp.nanmean(jnp.asarray(np.where(X > 0, X, np.nan))[1:]),
    "with a print": murni.jit(lambda x: (murni.debug.callback(lambda: None), guarded(x))[1]),
}


@pytest.mark.parametrize("function", SOUND.values(), ids=SOUND)
def test_a_nan_that_never_reaches_the_user_is_no_error(function):
    with murni.debug.nans():
        found = function(jnp.asarray(X))
    np.testing.assert_allclose(found, function(jnp.asarray(X)), 1e-6)


def test_it_is_off_outside_its_block_and_reaches_a_warm_function():
    function = murni.jit(jnp.log)
    assert all(np.isnan(function(-1.0)) for _ in range(3))
    with murni.debug.nans():
        with murni.debug.nans(False):
            assert np.isnan(function(-1.0))
        with pytest.raises(FloatingPointError):
            function(-1.0)
    assert np.isnan(function(-1.0))


def test_it_decorates_and_refuses_to_begin_inside_a_trace():
    decorated = murni.debug.nans()(lambda x: jnp.log(x) * 2)
    with pytest.raises(FloatingPointError):
        decorated(-1.0)
    with pytest.raises(RuntimeError, match="round the outermost call"):
        murni.jit(decorated)(1.0)


def test_the_option_of_jax_maps_to_it():
    from murni.compat._config import SWITCHES, config

    with SWITCHES["debug_nans"](), pytest.raises(FloatingPointError):
        jnp.log(-1.0)
    config.update("jax_debug_nans", True)
    try:
        assert config.jax_debug_nans
        with pytest.raises(FloatingPointError):
            murni.jit(jnp.log)(-1.0)
    finally:
        config.update("jax_debug_nans", False)
    assert np.isnan(jnp.log(-1.0))
