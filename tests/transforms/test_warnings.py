"""The warnings for a reused key and for repeated compilation: what they say, and that sound programs get neither."""

import inspect
import re
import warnings

import numpy as np
import pytest

import murni
from murni import lax, nn, optim, random
from murni import numpy as jnp
from murni.errors import KeyReuseWarning, RecompilationWarning
from murni.random import normal, split
from murni.scipy.sparse.linalg import cg
from murni.transforms.jit.fast_eager import fast_eager

KEY = random.key(0)
noise = murni.jit(lambda key: normal(key))


def warned(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [warning for warning in caught if warning.category in (KeyReuseWarning, RecompilationWarning)]


def traced(function, key=KEY):
    return warned(murni.eval_shape, function, key)


@pytest.mark.parametrize("key", [KEY, random.PRNGKey(0)], ids=["typed", "raw"])
@pytest.mark.parametrize("transform", [murni.jit, lambda f: murni.vmap(f, None, axis_size=2)], ids=["jit", "vmap"])
def test_two_draws_name_both_lines(key, transform):
    def sample(key):
        first = random.normal(key)
        return first + random.uniform(key)

    (warning,) = warned(transform(sample), key)
    line = sample.__code__.co_firstlineno
    assert (warning.filename, warning.lineno) == (__file__, line + 2)
    assert f"random.normal at {__file__}:{line + 1}: first = " in str(warning.message)
    assert f"random.uniform at {__file__}:{line + 2}: return first" in str(warning.message)


def test_draws_in_a_helper_name_its_callers():
    def model(key):
        one = noise(key)
        return one + noise(key)

    (warning,) = traced(model)
    assert re.search(r"(?s)normal\(key.*from .*one = noise.*normal\(key.*from .*return one", str(warning.message))


def loop(step, carry):
    return lax.scan(lambda carry, _: step(carry), carry, length=3)


REUSES = {
    "a Python loop": lambda key: [normal(key) for _ in range(3)],
    "one element twice": lambda key: (normal((keys := split(key))[0]), normal(keys[0])),
    "two splits": lambda key: (normal(split(key)[1]), normal(split(key)[1])),
    "two equal folds": lambda key: [normal(random.fold_in(key, 3)), normal(random.fold_in(key, 3))],
    "a constant": lambda _: (normal(KEY), normal(random.key(0))),
    "an inner jit": lambda key: (noise(key), noise(key)),
    "one key as two arguments": lambda key: murni.jit(lambda a, b: (normal(a), normal(b)))(key, key),
    "checkpoint": lambda key: (normal(key), murni.checkpoint(normal)(key)),
    "under grad": lambda key: murni.grad(lambda x: x * normal(key) + noise(key))(1.0),
    "two vmaps": lambda key: (murni.vmap(normal)(keys := split(key)), murni.vmap(noise)(keys)),
    "before a branch": lambda key: lax.cond(normal(key) > 0, lambda: normal(key), lambda: 0.0),
    "within a branch": lambda key: lax.cond(True, lambda: normal(key) + normal(key), lambda: 0.0),
    "a loop's closure": lambda key: loop(lambda x: (x + normal(key), None), 0.0),
    "a carry that never changes": lambda key: loop(lambda key: (key, normal(split(key)[1])), key),
    "while_loop": lambda key: lax.while_loop(lambda x: x < 1, lambda x: x + random.uniform(key), 0.0),
    "nd_loop": lambda key: lax.nd_loop((3,), lambda i, x: x + normal(key), 0.0),
    "mixed precision": lambda key: optim.mixed_value_and_grad(lambda x: x * normal(key) * normal(key))(jnp.ones(())),
    "a jit in a solver": lambda key: lax.map(murni.jit(lambda x: normal(key) + normal(key)), jnp.ones(3)),
    "after a solver": lambda key: (lax.map(jnp.sin, jnp.ones(3), batch_size=3), normal(key), normal(key)),
    "layers": lambda key: [nn.Dropout(0.5)(jnp.ones(3), key=key) for _ in range(2)],
}


def advancing(key):
    key, own = split(key)
    return key, normal(own)


@murni.custom_vjp
def dropped(x, key):
    return x * random.bernoulli(key)


dropped.defvjp(lambda x, key: (dropped(x, key), key), lambda key, ct: (ct * random.bernoulli(key), None))


def searched(loss, x):
    optimizer, (value, slope) = optim.lbfgs(2), murni.value_and_grad(loss)(x)
    return optimizer.update(slope, optimizer.init(x), x, value=value, grad=slope, value_fn=loss)


SOUND = {
    "split": lambda key: [normal(own) for own in split(key, 3)],
    "fold_in": lambda key: [normal(random.fold_in(key, i)) for i in range(3)] + [normal(key)],
    "a chain": lambda key: (normal(key), advancing(advancing(key)[0])),
    "branches": lambda key: lax.switch(1, [normal, random.uniform, noise], key),
    "two conds": lambda key: [lax.cond(p, normal, lambda _: 0.0, key) for p in (True, False)],
    "an advancing carry": lambda key: loop(advancing, key),
    "a weak carry, traced twice": lambda key: loop(lambda c: ((advancing(c[0])[0], c[1] + normal(c[0])), 0), (key, 0)),
    "keys as xs": lambda key: lax.scan(lambda _, own: (None, noise(own)), None, split(key, 3)),
    "a folded counter": lambda key: lax.fori_loop(0, 3, lambda i, x: x + normal(random.fold_in(key, i)), 0.0),
    "one step": lambda key: lax.scan(lambda *_: (None, normal(key)), None, length=1),
    "a shared key in vmap": lambda key: murni.vmap(lambda x: x + normal(key))(jnp.ones(3)),
    "a shared key in map": lambda key: lax.map(lambda x: x + normal(key), jnp.ones(3), batch_size=2),
    "clone": lambda key: (normal(key), normal(random.clone(key))),
    "a split clone": lambda key: (normal(split(key)[0]), normal(split(random.clone(key))[0])),
    "a cloned constant": lambda _: (normal(split(KEY)[0]), normal(split(random.clone(KEY))[0])),
    "recomputation": lambda key: murni.hessian(murni.jit(murni.checkpoint(lambda x: jnp.sin(x * noise(key)))))(1.0),
    "a backward rule": lambda key: murni.grad(murni.jit(dropped))(1.0, key),
    "a solver": lambda key: (
        murni.scipy.optimize.minimize(lambda x: ((x - normal(key)) ** 2).sum(), jnp.ones(1), method="BFGS").x
    ),
    "conjugate gradients": lambda key: cg(lambda x: x * random.uniform(key), jnp.ones(2)),
    "a root": lambda key: lax.custom_root(lambda x: x - normal(key), 0.0, lambda f, x: x - f(x - f(x)), lambda _, y: y),
    "a line search": lambda key: searched(lambda x: ((x - normal(key)) ** 2).sum(), jnp.ones(1)),
    "a model": lambda key: nn.MLP(2, 2, 4, 2, key=key),
}


@pytest.mark.parametrize("function", REUSES.values(), ids=REUSES)
def test_reuse_is_found(function):
    assert traced(function)


@pytest.mark.parametrize("function", SOUND.values(), ids=SOUND)
def test_sound_use_is_silent(function):
    assert not traced(function)


def test_no_sampler_warns_of_itself():
    special = {"multivariate_normal": (jnp.zeros(2), jnp.eye(2)), "triangular": (0.0, 0.5, 1.0), "randint": ((), 0, 3)}
    special |= dict.fromkeys(["categorical", "dirichlet"], (jnp.ones(2),)) | {"multinomial": (3, jnp.ones(2) / 2)}
    samplers = [name for name in random.__all__ if "key" not in name.lower()]
    for name in samplers:
        sampler = getattr(random, name)
        needed = [p for p in inspect.signature(sampler).parameters.values() if p.default is p.empty][1:]
        assert not traced(lambda key: sampler(key, *special.get(name, [1] * len(needed)))), name  # noqa: B023


def test_untraced_draws_are_silent():
    assert not warned(lambda: [normal(KEY), normal(KEY), noise(KEY), noise(KEY)])


def only_warning(function, calls):
    jitted = murni.jit(function)
    shapes = murni.vmap(lambda _, make: jitted(*make()), (0, None))  # Any transformation but jit counts.
    (warning,) = warned(lambda: [shapes(jnp.ones(1), lambda n=n: calls(n)) for n in range(12)])
    assert (warning.category, warning.filename) == (RecompilationWarning, __file__)
    return str(warning.message)


class Layer(nn.Module):
    rate: float


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (lambda n: [{"x": np.ones(n + 17), "y": 1.0}], "batch['x'] changed from float32[23] to float32[24]. One trace"),
        (lambda n: [{"name": f"run {n}"}], "the static value batch['name'] changed from 'run 6' to 'run 7'"),
        (lambda n: [[1.0] * n], "batch[6] appeared"),
        (lambda n: [[1.0, Layer(n / 2)]], "static part of batch[1] changed from Layer(rate=3.0) to Layer(rate=3.5)"),
    ],
)
def test_recompiling_warns_once_and_says_what_changed(calls, message):
    assert message in only_warning(lambda batch: None, calls)


def test_a_rebound_variable_is_named():
    rate = 0

    def rebind(n):
        nonlocal rate
        rate = n
        return []

    assert "the variable rate, which it reads, changed from 6 to 7" in only_warning(lambda: rate, rebind)


def test_a_new_jit_for_every_call():
    (warning,) = warned(lambda: [murni.jit(lambda x: x)(1.0) for _ in range(12)])
    assert "Call jit once" in str(warning.message)


def test_sound_programs_compile_in_silence():
    first, inner = murni.jit(lambda x: None), murni.jit(lambda x: x + 1)
    assert not warned(lambda: [first(np.ones(2**n)) for n in range(12)])
    assert not warned(lambda: [first(np.ones(3 + n % 3)) for n in range(30)])
    assert not warned(murni.eval_shape, lambda: [inner(jnp.ones(n + 17)) for n in range(12)])
    own = fast_eager(lax.neg, jit_from=0)
    assert not warned(lambda: [murni.vmap(own)(jnp.ones((0, n + 17))) for n in range(9)])


def test_a_pytree_that_checks_its_leaves_still_works():
    class Checked:
        def __init__(self, x):
            self.x, self.size = x, x.size

    murni.tree_util.register_pytree_node(Checked, lambda node: ([node.x], None), lambda _, leaves: Checked(*leaves))
    assert "its arguments changed" in only_warning(lambda batch: None, lambda n: [Checked(np.ones(n + 17))])
