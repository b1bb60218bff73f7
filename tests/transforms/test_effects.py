"""Prints and checks happen once, in program order, and only for the examples that reach them."""

import numpy as np
import pytest

import murni
from murni import CheckError, lax
from murni import numpy as jnp


class Log(list):
    def __call__(self, x):
        murni.debug.callback(lambda x: self.append(x.item()), x)
        return x


@pytest.fixture
def log():
    return Log()


@pytest.fixture(params=[lambda f: f, murni.jit], ids=["eager", "jit"])
def run(request):
    return lambda function, *args: request.param(function)(*map(jnp.asarray, args))


def test_effects_keep_program_order_and_are_never_shared_pruned_or_hoisted(log, run):
    def program(x):
        log(x + 1)
        log(x + 1)
        lax.fori_loop(0, 2, lambda i, _: (log(x), log(i), None)[2], None)
        lax.cond(x > 0, lambda: log(x + 2), lambda: log(x + 3))
        lax.while_loop(lambda i: log(i) < 11, lambda i: i + 1, 10)
        murni.jit(log)(x + 4)

    run(program, 5)
    assert log == [6, 6, 5, 0, 5, 1, 7, 10, 11, 9]


WRAPPERS = {
    "jit": murni.jit,
    "checkpoint": murni.checkpoint,
    "checkpoint twice": lambda f: murni.checkpoint(lambda x: murni.checkpoint(f)(x) * x),
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "scan of checkpoint": lambda f: lambda x: lax.scan(lambda x, _: (murni.checkpoint(f)(x), None), x, length=1)[0],
    "while_loop": lambda f: lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, f(s[1])), (0, x))[1],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.sin, x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_derivatives_repeat_no_effect(log, run, wrap):
    run(murni.grad(wrap(lambda x: jnp.sin(log(x * x)))), 2.0)
    assert log == [4]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_effect_in_a_backward_rule_happens(log, wrap):
    f = murni.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, ct: (log(ct),))
    murni.grad(wrap(f))(1.0)
    assert log == [1]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_only_examples_that_take_a_branch_have_its_effects(log, run, wrap):
    def guarded(x):
        murni.check(x > 0, "negative")
        return log(x)

    batched = murni.vmap(lambda x: lax.cond(x > 0, wrap(guarded), jnp.negative, x))
    run(murni.grad(lambda x: batched(x).sum()), [1.0, -2, 3])
    assert log == [1, 3]


def test_a_backward_rule_in_an_untaken_branch_is_silent(log):
    f = murni.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, ct: (ct + 0 * log(x),))
    murni.vmap(murni.grad(lambda x: lax.cond(x > 0, f, jnp.negative, x)))(np.float32([1, -2]))
    assert log == [1]


def test_finished_examples_of_a_loop_have_no_effects(log, run):
    table = jnp.arange(3)

    def walk(start):
        return lax.while_loop(lambda i: i < 3, lambda i: log(table[i]) + 1, start)

    assert run(murni.vmap(walk), [0, 2, 7]).tolist() == [3, 3, 7]
    assert log == [0, 2, 1, 2]


def test_a_loop_in_an_untaken_branch_does_not_run(run):
    def countdown(n):
        return lax.cond(n >= 0, lambda: lax.while_loop(lambda i: i != 0, lambda i: i - 1, n), lambda: n)

    assert run(murni.vmap(countdown), [2.0, -0.5]).tolist() == [0, -0.5]


def test_the_first_failure_wins_and_stops_later_effects(log, run):
    def program(xs):
        def step(_, x):
            murni.check(x < 3, "{} is too large", x)
            return None, log(x)

        lax.scan(step, None, xs)
        murni.check(xs[0] > 5, "never reached")

    with pytest.raises(CheckError, match=r"(?s)^4 is too large.*murni.check\(x < 3"):
        run(program, [1, 4, 2, 9])
    assert log == [1]


def test_a_loop_of_no_steps_raises_nothing(run):
    def program(x, steps):
        return lax.fori_loop(0, steps, lambda i, c: (murni.check(x > 0, "negative"), c)[1], x)

    assert run(program, -1.0, 0) == -1


def test_check_shows_the_values_at_the_first_failure(run):
    with pytest.raises(CheckError, match=r"^-2.0 at 1"):
        run(lambda x: murni.check(x > 0, "{:.1f} at {}", x, jnp.arange(3)), [1.0, -2, -3])
    with pytest.raises(CheckError, match=r"^\[0 1\]"):
        run(murni.vmap(lambda x: murni.check(x > 0, "{}", jnp.arange(2))), [[1.0, 2, 3], [1, -2, 3]])
    with pytest.raises(TypeError, match="boolean"):
        murni.check(1.0, "a number")
