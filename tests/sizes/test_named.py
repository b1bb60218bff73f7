"""`jit(shapes=)`."""

import math
import pickle

import numpy as np
import pytest
from compiler.harness import assert_close, eagerly, normal

import murni
import murni.numpy as mnp
from murni import jit, lax, nn, random
from murni.compiler import native
from murni.errors import InconclusiveDimensionOperation


class Counted:
    """A function that counts its traces."""

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *arguments):
        self.calls.append(None)
        return self.function(*arguments)


@pytest.fixture
def programs(monkeypatch):
    """One entry for each program that is compiled or loaded."""
    found, linker = [], native.linker
    monkeypatch.setattr(native, "linker", lambda *arguments: found.append(None) or linker(*arguments))
    return found


def convolved(x):
    return lax.conv_general_dilated(x[None], normal(3, 3, 2), (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def recurrent(x):
    return lax.scan(lambda h, row: (mnp.tanh(h @ normal(3, 3) + row),) * 2, mnp.zeros(3), x, reverse=True)


def attention(x):
    n = x.shape[0]
    return nn.softmax(mnp.where(mnp.arange(n)[:, None] >= mnp.arange(n), x @ x.T, -mnp.inf)) @ x


@murni.custom_vjp
def centred(x):
    return x - x.mean(0)


centred.defvjp(lambda x: (centred(x), None), lambda _, g: (2 * (g - g.mean(0)),))

FUNCTIONS = {
    "numbers": lambda x: (x.sum() / x.shape[0], x.shape[0] ** -0.5 * x, x * mnp.where(x.shape[0] > 4, 1, x.size // 2)),
    "reshape": lambda x: (x.T.reshape(-1), x.reshape(3, -1), x.reshape(-1, 1, 3)),
    "slices": lambda x: (x[1:] - x[:-1], x[-1], x[::2], x[::-1], x[x.shape[0] // 2 :], x.at[0].set(1.0)),
    "table": lambda x: x + normal(300, 3)[: x.shape[0]],
    "joined": lambda x: (mnp.concatenate([x, x[:1], x]), mnp.pad(x, ((1, 2), (0, 0)))),
    "convolved": convolved,
    "recurrent": recurrent,
    "attention": attention,
    "loops": lambda x: lax.fori_loop(0, x.shape[0], lambda i, total: total * 0.5 + x[i], x[0]),
    "branches": lambda x: lax.cond(x.shape[0] > 4, lambda: x.max(0), lambda: x.min(0)),
    "checkpoint": murni.checkpoint(lambda x: mnp.log(x**2).mean(0)),
    "vmap": murni.vmap(lambda row: row / mnp.linalg.norm(row)),
    "custom": centred,
    "random": lambda x: x * random.normal(random.key(1), x.shape) + random.uniform(random.key(2), x.shape[::-1]).T,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_with_one_trace(name):
    def with_gradient(x):
        results, pull = murni.vjp(FUNCTIONS[name], x)
        return results, pull(murni.tree.map(mnp.cos, results))

    compiled = jit(counted := Counted(with_gradient), shapes="n, _")
    for n in (5, 16, 7, 3, 5, 7):
        assert_close(compiled(normal(n, 3)), eagerly(with_gradient, normal(n, 3)))
    assert len(counted.calls) == 1


def test_lengths_from_10_to_200_take_three_programs(programs):
    compiled = jit(lambda x, y: (x * y[:, None]).mean(1), shapes=("b, n", "b"))
    for n in range(10, 201, 5):
        x, y = normal(8, n), normal(8)
        np.testing.assert_allclose(compiled(x, y), np.mean(x, 1) * y, atol=1e-6)
    assert len(programs) == 3


def test_bits_depend_on_the_arguments_alone():
    def results(lengths):
        compiled = jit(lambda x: attention(x[:100]).sum(0), shapes="n, _")
        return {n: np.asarray(compiled(normal(n, 40))).tobytes() for n in lengths}

    assert results([70, 200, 99]) == results([200, 99, 70])


def test_random_bits_are_those_of_the_exact_size():
    draw = lambda x: random.bits(random.key(3), x.shape)  # noqa: E731
    for shape in ((3, 5), (4, 16), (2, 9)):
        np.testing.assert_array_equal(jit(draw, shapes="b, n")(mnp.zeros(shape)), draw(mnp.zeros(shape)))


def test_transformations_outside_share_the_trace_and_the_programs(programs):
    compiled = jit(counted := Counted(lambda w, x: mnp.log(recurrent(x @ w)[1] ** 2).mean()), shapes=(None, "n, _"))
    for n in (5, 9, 16):
        w, x = normal(3, 3), normal(n, 3)
        assert_close(murni.grad(compiled)(w, x), eagerly(murni.grad(counted.function), w, x), 1e-3)
        mapped = murni.vmap(compiled, (0, None))(mnp.stack([w, 2 * w]), x)
        assert_close(mapped, np.stack([eagerly(counted.function, own, x)[0] for own in (w, 2 * w)]), 1e-3)
    assert (len(counted.calls), len(programs)) == (1, 3)
    assert_close(jit(lambda x: compiled(w, x), shapes="m, _")(x), compiled(w, x))
    assert murni.eval_shape(jit(attention, shapes="n, _"), x).shape == (16, 3)


def test_a_slice_that_is_cut_short_and_an_empty_axis_get_traces_of_their_own():
    compiled = jit(counted := Counted(lambda x: x[:3] * x.sum()), shapes="n")
    for n in (7, 2, 0, 3, 1, 16):
        assert_close(compiled(normal(n)), counted.function(normal(n)))
    assert len(counted.calls) == 3


def test_an_axis_that_has_one_element_in_some_calls_keeps_its_padding_out():
    def function(x):
        tail = x[: x.shape[0] % 3]
        edged = mnp.pad(x, [(1, 1 + x.shape[0] % 2), (0, 0)], "reflect")
        return (tail * x[0] + 1).sum(0), tail.T.reshape(-1), (edged**2).sum(0)

    def with_gradient(x):
        results, pull = murni.vjp(function, x)
        return results, pull(murni.tree.map(mnp.cos, results))

    compiled = jit(with_gradient, shapes="n, _")
    for n in (7, 10, 8, 9):
        assert_close(compiled(normal(n, 3)), eagerly(with_gradient, normal(n, 3)))


def test_ways_to_write_specs():
    def function(tree, scale, y=None):
        return tree["a"].sum(-1) * scale + tree["b"][::2] + (0 if y is None else y)

    tree = {"a": normal(5, 2, 4), "b": normal(10, 2)}
    specs = {"a": "n, ..., 4", "b": "(2*n, _)"}
    for shapes, options in [
        ((specs, None, "n, 2"), {}),
        ([specs, "n, 2"], {"static_argnums": 1}),
        ({"tree": specs, "y": "n, ..."}, {}),
    ]:
        assert_close(jit(function, shapes=shapes, **options)(tree, 2, y=normal(5, 2)), function(tree, 2, normal(5, 2)))
    assert pickle.loads(pickle.dumps(jit(attention, shapes="n, _")))(normal(5, 2)).shape == (5, 2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (("b, n", "b"), r"y is float32\[4\].*4 is not b\. b is 3, as x is float32\[3,5\]"),
        (("b, 4", None), r"x is float32\[3,5\].*5 is not 4"),
        (("b, 2*n", None), r"x is float32\[3,5\].*5 is not 2\*n"),
        (("b", None), r"x is float32\[3,5\].*has 2 axes"),
        (("b, n*m", None), "no argument gives the value of m"),
        (("b, n",), "1 specs for 2 positional"),
        ({"z": "n"}, "names 'z'"),
        (("b, n!", None), "is no shape"),
        (({"a": "n"}, None), "prefix"),
    ],
)
def test_arguments_that_contradict_a_spec_are_refused_by_name(shapes, message):
    with pytest.raises(ValueError, match=message):
        jit(lambda x, y: x, shapes=shapes)(normal(3, 5), normal(4))


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x: x if x.shape[0] > 3 else -x, "lax.cond"),
        (lambda x: x if x.shape == (5,) else -x, "lax.cond"),
        (lambda x: x[: min(x.shape[0], 3)], "minimum"),
        (lambda x: [x[i] for i in range(x.shape[0])], "lax.scan"),
        (lambda x: [*x], "lax.scan"),
        (lambda x: x / len(x), r"x\.shape\[0\]"),
        (lambda x: x / math.sqrt(x.shape[0]), "murni.numpy"),
        (lambda x: x / np.sqrt(x.shape[0]), "murni.numpy"),
    ],
)
def test_python_cannot_have_a_size(function, remedy):
    with pytest.raises(InconclusiveDimensionOperation, match=rf"(?s){remedy}.*test_named\.py"):
        jit(function, shapes="n")(normal(5))


def test_index_checks_and_callbacks_see_the_real_shapes():
    seen = []

    def function(x, places):
        murni.debug.callback(seen.append, x)
        lax.scan(lambda _, value: (murni.debug.callback(seen.append, value), None), None, places)
        return x[places] + murni.pure_callback(np.sort, murni.ShapeDtypeStruct(x.shape, x.dtype), x)[0]

    compiled, x = jit(function, shapes=("n", "m")), normal(5)
    assert_close(compiled(x, np.array([4, -5])), x[np.array([4, 0])] + x.min())
    assert [np.shape(value) for value in seen] == [(5,), (), ()]
    with pytest.raises(IndexError, match="index 5 is out of bounds for axis 0 with size 5"):
        compiled(x, np.array([1, 5]))


def test_donation():
    compiled = jit(lambda w, x: (w + x.sum(), x * 2), shapes=(None, "n"), donate_argnums=(0, 1))
    for n in (5, 6, 5, 6):
        w, x = mnp.ones(9), mnp.ones(n)
        assert_close(compiled(w, x), (np.full(9, n + 1, np.float32), np.full(n, 2, np.float32)))
        assert w.is_deleted() and x.is_deleted()


def test_compiling_ahead(programs):
    compiled = jit(attention, shapes="n, _").lower(murni.ShapeDtypeStruct((5, 3), "float32")).compile()
    assert compiled.out_info.shape == (5, 3)
    assert_close(compiled(normal(9, 3)), attention(normal(9, 3)))
    assert len(programs) == 1


def test_data_parallelism():
    mesh = murni.make_mesh((4,), ("data",))
    rows = murni.NamedSharding(mesh, murni.P("data"))

    def step(w, x):
        return murni.grad(lambda w: mnp.log(mnp.abs(x @ w)).mean())(w), x * 2

    compiled = jit(counted := Counted(step), shapes=(None, "b, n, _"))
    for b, n in ((8, 5), (12, 7), (6, 16)):
        w, x = normal(3, 2), normal(b, n, 3)
        found = compiled(w, murni.device_put(x, rows))
        assert_close(found, step(w, x), 1e-3)
        assert found[1].sharding.is_equivalent_to(rows, 3)
    assert len(counted.calls) == 1


def test_what_has_no_padded_form_runs_at_its_real_size():
    function = lambda x: mnp.linalg.cholesky(x @ x.T + mnp.eye(x.shape[0]))  # noqa: E731
    compiled = jit(function, shapes="n, _")
    for n in (5, 9):
        assert_close(compiled(normal(n, 3)), function(normal(n, 3)))
