"""Shapes that depend on data."""

import numpy as np
import pytest
from compiler.harness import assert_close, eagerly, normal

import murni
import murni.numpy as mnp
from murni import jit, lax, nn
from murni.errors import ConcretizationTypeError


@murni.custom_vjp
def scaled(x):
    return x / x.sum()


scaled.defvjp(lambda x: (scaled(x), x), lambda x, g: (g * mnp.log(x) - g.mean(),))

FUNCTIONS = {
    "mask": lambda x: x[x > 0],
    "rows": lambda x: mnp.log(x[x[:, 0] > 0, :1]) * x[0, 1],
    "one mask twice": lambda x: x[x > 0] * (x + 1)[x > 0],
    "put back": lambda x: x.at[x > 0].set(mnp.cumsum(x[x > 0])),
    "count": lambda x: x[x > 0].sum() / (x[x > 0].shape[0] + 1),
    "of a selection": lambda x: (y := x[x > -1])[y < 1][::-1],
    "nonzero": lambda x: x[mnp.nonzero(x > 0.5)] * mnp.argwhere(x > 0.5)[:, 0].sum(),
    "compress": lambda x: mnp.compress(x[:, 1] > 0, x, 0) @ x[:3],
    "slices": lambda x: (x[: (n := (x[:, 0] > 0).sum())], x[n:, 1], x[-n : n + 2], x.at[:n].multiply(2.0)),
    "softmax": lambda x: nn.softmax(mnp.concatenate([x[x > 0], x[0]])),
    "sorted": lambda x: mnp.sort(x[x > 0])[:4],
    "scanned": lambda x: lax.scan(lambda c, y: (c * 0.5 + y,) * 2, 0.0, x[x > 0]),
    "in a loop": lambda x: lax.scan(lambda c, row: (c + mnp.log(row[row > c]).sum() ** 2 / 99, c), 0.0, x),
    "in a branch": lambda x: lax.cond(x[0, 0] > 0, lambda: x[x > 0].sum(), lambda: mnp.sqrt(-x[x < 0]).sum()),
    "custom": murni.checkpoint(lambda x: (scaled(x[x > 0]) ** 2).sum() + nn.relu(x[x < 1]).sum()),
    "inner jit twice": lambda x: mnp.concatenate([(inner := jit(lambda x: x[x > 0]))(x), inner(-x)]),
    "mapped": murni.vmap(jit(lambda row: mnp.log(row[row > 0]).sum())),
}


@pytest.mark.parametrize("shapes", [None, "n, _"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, shapes):
    def loss(function):
        return lambda x: sum(mnp.sin(y).sum() for y in murni.tree.leaves(function(x)))

    function = FUNCTIONS[name]
    plain = (lambda x: mnp.stack([mnp.log(row[row > 0]).sum() for row in x])) if name == "mapped" else function
    compiled = jit(lambda x: (function(x), murni.grad(loss(function))(x)), shapes=shapes)
    for x in (normal(7, 3), normal(7, 3, seed=1), -abs(normal(7, 3)) - 2, abs(normal(7, 3))):
        assert_close(compiled(x), expected := eagerly(lambda x: (plain(x), murni.grad(loss(plain))(x)), x))
    if shapes is None:
        assert_close(murni.grad(loss(jit(function)))(x), expected[-1])


def test_a_short_result_does_not_hold_its_capacity():
    result = jit(lambda x: x[x < 3])(mnp.arange(100_000))
    assert result.tolist() == [0, 1, 2] and result.buffer.base is None


def test_what_a_length_must_be_is_checked():
    compiled = jit(lambda x, values: (x.at[x > 0].set(values), x[x > 0].reshape(-1, 2)))
    x, values = mnp.array([1.0, -1.0, 2.0]), mnp.array([5.0, 6.0])
    assert [y.tolist() for y in compiled(x, values)] == [[5, -1, 6], [[1, 2]]]
    with pytest.raises(ValueError, match=r"(?s)length_at_line_\d+ is 3, but .* needs .*test_lengths\.py"):
        compiled(abs(x), values)
    with pytest.raises(IndexError, match="index 0 is out of bounds for axis 0 with size 0"):
        jit(lambda x: x[x > 9][0])(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (murni.vmap(lambda row: row[row > 0].sum()), "Put murni.jit round"),
        (lambda x: lax.scan(lambda _, row: (None, row[row > 0]), None, x), "Only jit can return one"),
        (lambda x: mnp.repeat(x[0], (x[0] > 0) * 2), "total_repeat_length"),
        (lambda x: [*x[x > 0]], "lax.scan"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ConcretizationTypeError, match=rf"(?s){message}.*test_lengths\.py"):
        jit(function)(normal(4, 3))


def test_two_masks_give_two_lengths():
    x = np.array([1.0, -2.0, 3.0, -4.0], np.float32)
    with pytest.raises(TypeError, match="select with one mask"):
        jit(lambda x: x[x > 0] + x[x < 0])(x)
    assert jit(lambda x: (y := x[x > 0]) + x[x < 0].reshape(y.shape))(x).tolist() == [-1, -1]
