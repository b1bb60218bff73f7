"""`jet` against nested `jvp`, JAX's `jet` and known series."""

import math

import jax
import jax.experimental.jet
import numpy as np
import pytest
from numpy.testing import assert_allclose

import murni
from murni import lax
from murni import numpy as jnp
from murni.core.graph import all_ops
from murni.scipy import linalg, special

RNG = np.random.default_rng(0)
POINT, *TERMS = (jnp.asarray(x, "float64") for x in [RNG.uniform(0.2, 0.8, (3, 3)), *RNG.normal(size=(3, 3, 3))])


def positive(x):
    return x @ x.T + jnp.eye(3)


def looping(x):
    """Its rule has a loop that reads its own result."""
    f = murni.custom_jvp(jnp.exp)
    f.defjvp(lambda xs, ts: (y := f(*xs), lax.fori_loop(0, 2, lambda _, t: t * jnp.sqrt(y), *ts)))
    return f(x)


def scanned(x):
    """One carry stays constant, at a singularity."""
    return lax.scan(lambda c, row: ((jnp.sin(c[0] + row), c[1]), c[0] + jnp.sqrt(c[1])), (0 * POINT[0], 0.0), x)[1]


UNARY = """sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp expm1 log log1p log2 sqrt cbrt reciprocal
abs floor sort cumsum cumprod prod max var sinc"""
SPECIAL = "erf erfc erfinv expit gammaln digamma ndtri i0 i0e logsumexp expi"
FUNCTIONS = {
    **{name: getattr(jnp, name) for name in UNARY.split()},
    **{name: getattr(special, name) for name in SPECIAL.split()},
    "arithmetic": lambda x: x**x.T / (1 + x**-2) - jnp.arctan2(x, x.T) + jnp.maximum(x, 0.5) ** 2.5 + 3 * x % x.T,
    "indexing": lambda x: jnp.pad(x.at[np.array([0, 0])].add(x[1:] ** 2), 1)[::-1].at[1].max(0.4) * x[0, 0],
    "complex": lambda x: jnp.abs(jnp.fft.fft(jnp.exp(1j * x))),
    "convolution": lambda x: jnp.convolve(x[0], x[1]),
    "gammainc": lambda x: special.gammainc(2.5, x),
    "activations": lambda x: murni.nn.softplus(x) * murni.nn.relu(x - 0.5) + murni.nn.softmax(x),
    "solve": lambda x: jnp.linalg.solve(positive(x), x),
    "cholesky": lambda x: jnp.linalg.cholesky(positive(x)),
    "eigh": lambda x: jnp.linalg.eigh(positive(x))[0],
    "svd": lambda x: jnp.linalg.svd(x)[1],
    "qr": lambda x: jnp.linalg.qr(x)[1],
    "lu": lambda x: linalg.lu_factor(positive(x))[0],
    "det": jnp.linalg.det,
    "implicit": lambda x: lax.custom_linear_solve(lambda y: (1 + x) * y, x.T, lambda _, b: b / (1 + x)),
    "scan": scanned,
    "while": lambda x: lax.while_loop(lambda c: c.sum() < 20, lambda c: c * (1 + x), jnp.ones_like(x)),
    "cond": lambda x: lax.cond(x[0, 0] > 0, murni.checkpoint(jnp.exp), jnp.ones_like, x),
    "grad": murni.grad(lambda x: jnp.tanh(x @ x).sum()),
    "vmap": murni.vmap(murni.sequential_vmap(jnp.cumprod)),
    "linear_call": lambda x: murni.linear_call(jnp.matmul, lambda r, t: r.T @ t, x, x),
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "a loop in a rule": looping,
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_nested_jvp(name):
    def along(t):
        return FUNCTIONS[name](POINT + sum(term * t**k / math.factorial(k) for k, term in enumerate(TERMS, 1)))

    zero, expected = jnp.zeros((), "float64"), []
    for _ in range(4):
        expected.append(along(zero))
        along = lambda t, f=along: murni.jvp(f, (t,), (zero + 1,))[1]  # noqa: E731
    value, series = murni.jet(FUNCTIONS[name], (POINT,), (TERMS,))
    assert_allclose([value, *series], expected, 1e-7, 1e-9)


@pytest.mark.parametrize("scaled", [True, False])
def test_against_jax(scaled):
    def results(np_, jet):
        def f(x, y):
            return {"a": np_.tanh(x @ y), "b": (np_.exp(x) / y, np_.ones(2))}

        x, *terms = (np_.asarray(np.float32(x)) for x in (POINT, *TERMS))
        return jet(f, (x, x.T), (terms, terms[::-1]), factorial_scaled=scaled)

    expected = jax.jit(lambda: results(jax.numpy, jax.experimental.jet.jet))()
    for found in results(jnp, murni.jet), murni.jit(lambda: results(jnp, murni.jet))():
        jax.tree.map(lambda x, y: assert_allclose(x, y, 2e-4, 1e-4), found, expected)


def test_high_orders_cost_a_polynomial():
    def coefficients(f, x, order):
        return murni.jet(f, (x,), ([1.0] + [0.0] * (order - 1),), factorial_scaled=False)[1]

    assert_allclose(murni.jet(jnp.exp, (0.0,), ([1.0] + [0.0] * 39,))[1], 1)  # 40! is beyond float32.
    zero = jnp.zeros((), "float64")
    assert_allclose(coefficients(lambda x: (1 - x) ** -2.0, zero, 30), np.arange(2, 32))
    assert_allclose(coefficients(lambda x: jnp.log(jnp.exp(jnp.arcsin(jnp.sin(x)))), zero, 20), np.eye(20)[0], 0, 1e-9)
    for name in "tanh", "arithmetic", "solve", "cholesky", "activations", "scan", "i0":
        low, high = (
            len(
                [
                    *all_ops(
                        murni.make_jaxpr(lambda x, n=n, f=FUNCTIONS[name]: murni.jet(f, (x,), ([x] * n,)))(POINT).graph
                    )
                ]
            )
            for n in (6, 12)
        )
        assert high < 8 * low, name


def test_under_other_transformations():
    def second(x):
        return murni.jet(murni.jit(jnp.sin), (x,), ([jnp.ones_like(x), jnp.zeros_like(x)],))[1][1]

    x = np.linspace(0, 1, 8, dtype=np.float32)
    placed = murni.device_put(x, murni.NamedSharding(murni.make_mesh((4,), ("i",)), murni.P("i")))
    assert_allclose(murni.jit(second)(placed), -np.sin(x), 1e-5)
    assert_allclose(murni.vmap(murni.grad(second))(x), -np.cos(x), 1e-5)
    assert_allclose(murni.jet(second, (x,), ([np.ones_like(x)],))[1][0], -np.cos(x), 1e-5)


def test_effects_happen_once():
    seen = []

    @murni.custom_jvp
    def f(x):
        murni.debug.callback(seen.append, x)
        return jnp.exp(x)

    f.defjvp(lambda xs, ts: (y := f(*xs), y * ts[0]))
    assert_allclose(murni.jet(lambda x: f(murni.jit(f)(x) - 1), (0.0,), ([1.0, 0.0, 0.0],))[1], [1, 2, 5], 1e-6)
    assert len(seen) == 2


def test_bad_arguments():
    for primals, series in (1.0, [1.0]), ((1.0,), (1.0,)), ((1.0, 2.0), ([1.0], [1.0, 2.0])):
        with pytest.raises(ValueError, match=r"jet takes(.|\n)*test_jet.py"):
            murni.jet(jnp.add, primals, series)
    with pytest.raises(TypeError, match="series term"):
        murni.jet(jnp.sin, (1.0,), ([np.ones(2)],))
