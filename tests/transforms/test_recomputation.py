"""Values that reverse mode computes again must lead to the decisions of the first computation."""

import numpy as np

import murni
import murni.numpy as mnp
from murni import lax


def test_a_maximum_in_a_scan_finds_its_element_again():
    def loss(w, xs):
        def step(total, x):
            product = x * w
            return total + (product + 0.3).max(), product

        total, products = lax.scan(step, 0.0, xs)
        return total + products.sum()

    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=40).astype("f4"), rng.normal(size=(200, 40)).astype("f4")
    expected = (xs * (1 + np.eye(40)[(xs * w).argmax(1)])).sum(0)
    np.testing.assert_allclose(murni.jit(murni.grad(loss))(w, xs), expected, atol=1e-3)


def test_a_while_loop_replays_decisions_that_hang_on_rounding():
    def grow(x):
        def step(state):
            count, y = state
            product = y * 1.1
            noise = (y * 1.3 - y) - y * 0.3
            return count + 1, mnp.where(noise > 0, product, y * 0.9)

        return lax.while_loop(lambda state: state[0] < 60, step, (0, x))[1]

    x = np.linspace(1, 2, 16, dtype="f4")
    value, gradient = murni.jit(murni.vmap(murni.value_and_grad(grow)))(x)
    np.testing.assert_allclose(gradient * x, value, rtol=1e-4)  # Along the path taken, the result is linear in x.
