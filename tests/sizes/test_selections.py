"""Computing with a selection: its slices, and derivatives that are taken after it has been padded."""

import math

import numpy as np
import pytest
from compiler.harness import assert_close, eagerly, normal

import murni
import murni.numpy as mnp
from murni import grad, jit, lax, vmap


def selecting(count):
    """The first element is not selected, and its logarithm is NaN, so that is what the padding holds."""
    return mnp.array([-1, *np.where(np.arange(7) < count, [1.5, 0.4, 3, 2.2, 0.7, 5, 1.1], -2)], mnp.float32)


SLICED = {
    "a periodic rest": lambda y: (y[(whole := y.shape[0] // 4 * 4) :] * (y + 1)[whole:], y.at[whole:].set(0)),
    "a periodic split": lambda y: [*mnp.split(y, [y.shape[0] // 4 * 4]), y[: y.shape[0] % 3]],
    "the first": lambda y: (y - y[:1], mnp.where(y > y[:1], y[-1:], y), y[1:] * y[1:2]),
    "pairs": lambda y: [y[::2][: y.shape[0] // 2] + y[1::2]],
}


@pytest.mark.parametrize("name", SLICED)
def test_slices(name):
    def function(x):
        return SLICED[name](x[x > 0]), grad(lambda x: SLICED[name](x[x > 0])[0].sum())(x)

    compiled = jit(function)
    for count in (0, 1, 2, 4, 7):
        assert_close(compiled(selecting(count)), eagerly(function, selecting(count)))


def test_a_slice_keeps_its_size_once_more_is_known():
    def function(x):
        first = (y := x[x > 0])[:1]
        return lax.top_k(y, 1)[0], mnp.stack([first, y[:1]])

    assert [y.tolist() for y in jit(function)(selecting(3))] == [[3], [[1.5], [1.5]]]


def test_a_slice_that_is_too_short_to_broadcast_is_refused():
    compiled = jit(lambda x: (x[x > 0][:1] * x, x[x > 0][:2] * mnp.array([2.0, 10.0])))
    assert_close(compiled(selecting(2)), (1.5 * selecting(2), np.float32([3, 4])))
    with pytest.raises(ValueError, match=r"(?s)is 1, but .* needs .*test_selections\.py"):
        compiled(selecting(1))
    with pytest.raises(ValueError, match=r"(?s)must have one element.*test_selections\.py"):
        jit(lambda x: x[x > 0][:1] * x)(selecting(0))


def test_a_branch_that_selects_for_itself_needs_its_length_only_if_it_runs():
    compiled = jit(lambda x: lax.cond((x > 0).sum() >= 2, lambda: lax.top_k(x[x > 0], 2)[0].sum(), lambda: 0.0))
    assert [compiled(selecting(count)).item() for count in (1, 3)] == [0, 4.5]


@murni.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

LOSSES = {
    "sort": lambda y: mnp.cumsum(mnp.sort(y)).sum(),
    "median": mnp.median,
    "custom_vjp": lambda y: mnp.sin(doubled(y)).sum(),
    "fft": lambda y: (abs(mnp.fft.fft(y)) ** 3).sum(),
    "cholesky": lambda y: mnp.linalg.cholesky(mnp.outer(y, y) + mnp.eye(y.shape[0])).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_a_jitted_function_sees_no_padding(name):
    def loss(w, x):
        return LOSSES[name](w * mnp.log(x[x > 0]))

    compiled = grad(jit(loss), (0, 1))
    for x in map(selecting, (1, 4)):
        assert_close(compiled(1.3, x), eagerly(grad(loss, (0, 1)), 1.3, x))


def test_what_runs_at_its_real_size_has_higher_derivatives_and_batches():
    def loss(w, x):
        return LOSSES["fft"](mnp.sin(w * x[x > 0]))

    xs = np.stack([selecting(2), selecting(5)])
    found = vmap(grad(grad(jit(loss))), (None, 0))(1.3, xs)
    assert_close(found, np.stack([grad(grad(loss))(1.3, mnp.asarray(x)) for x in xs]))


def test_a_custom_derivative_may_close_over_a_size():
    def function(x):
        n, identity = x.shape[0], murni.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * mnp.arange(n) / n,))
        return mnp.sort(identity(x)[x > 0]), mnp.sort(x[x > 0]).sum()

    compiled = jit(function, shapes="n")
    for x in (normal(5), normal(7)):
        found = grad(lambda x: sum(y.sum() for y in compiled(x)))(x)
        assert_close(found, np.float32((x > 0) * (1 + np.arange(len(x)) / len(x))))


def test_sizes_and_their_comparisons_act_as_python_numbers():
    def function(x):
        n = x.shape[0]
        long = n > 3
        numbers = [n * (n - 1) / 2, n**2 * 0.5, long * 2.0, n + long, 1 - long, n >> 1, n << 1, round(n), math.ceil(n)]
        return [*numbers, long == (n > 9), long != (n > 9), long ^ (n > 9), n * n > 9]

    compiled = jit(function, shapes="n")
    for x in (np.ones(5), np.ones(2**16)):
        np.testing.assert_allclose([float(value) for value in compiled(x)], np.float64(function(x)), 1e-6)


def test_a_size_that_does_not_fit_an_integer_is_refused():
    compiled = jit(lambda x: x[0] + x.shape[0] ** 2, shapes="n")
    assert compiled(np.zeros(40_000, np.int32)) == 40_000**2
    with pytest.raises(OverflowError, match=r"(?s)2500000000, which does not fit in int32.*test_selections\.py"):
        compiled(np.zeros(50_000, np.int32))
