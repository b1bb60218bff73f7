"""Whole-sequence LSTM and GRU against PyTorch on the same weights."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from table import floats
from torch.nn.utils import rnn

import murni
import murni.numpy as jnp
from murni import nn, random, tree
from murni.core.graph import all_ops

KEY = random.key(0)


def pair(name, layers, bias, bidirectional):
    """PyTorch's layer, and a function from its parameters, or their gradients, to Murni's."""
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(3, 4, layers, bias, batch_first=True, bidirectional=bidirectional)
    ours = getattr(nn, name)(3, 4, layers, bias, bidirectional=bidirectional, key=KEY)

    def leaves(ih, hh, b_ih=None, b_hh=None, are_gradients=False):
        if b_ih is None:
            return [ih, hh]
        if name == "LSTM":
            return [ih, hh, b_ih if are_gradients else b_ih + b_hh]
        return [ih, hh, b_ih if are_gradients else np.concatenate([(b_ih + b_hh)[:8], b_ih[8:]]), b_hh[8:]]

    def converted(are_gradients=False):
        cells = [[(w.grad if are_gradients else w.detach()).numpy() for w in cell] for cell in theirs.all_weights]
        return tree.unflatten(tree.structure(ours), [x for c in cells for x in leaves(*c, are_gradients=are_gradients)])

    return theirs, converted


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert_allclose(a, b.detach() if isinstance(b, torch.Tensor) else b, tolerance, tolerance)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize(("layers", "bias", "bidirectional"), [(1, False, False), (2, True, True)])
def test_padded_batches_and_their_gradients_equal_pytorchs(name, layers, bias, bidirectional):
    theirs, converted = pair(name, layers, bias, bidirectional)
    x, lengths = floats(3, 5, 3), np.array([2, 5, 1])
    states = [floats(layers * (1 + bidirectional), 3, 4, seed=seed) for seed in range(1 + (name == "LSTM"))]
    given = tuple(states) if name == "LSTM" else states[0]
    their_x, their_state = tree.map(lambda a: torch.tensor(a, requires_grad=True), (x, given))
    packed, last = theirs(rnn.pack_padded_sequence(their_x, lengths, True, False), their_state)
    expected = rnn.pad_packed_sequence(packed, True)[0], last
    sum(y.sin().sum() for y in tree.leaves(expected)).backward()

    def loss(layer, x, state):
        results = murni.vmap(layer, (0, 1, 0), (0, 1))(x, state, lengths)
        return sum(jnp.sin(y).sum() for y in tree.leaves(results)), results

    x = np.where(np.arange(5)[:, None] < lengths[:, None, None], x, np.nan)
    gradients, found = murni.grad(loss, (0, 1, 2), has_aux=True)(converted(), x, given)
    assert_close(found, expected)
    assert_close(gradients, (converted(True), tree.map(lambda a: a.grad, (their_x, their_state))))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_one_trace_serves_all_sizes(name):
    theirs, converted = pair(name, 1, True, True)
    traces = []

    def run(layer, x, lengths):
        traces.append(x.shape)
        padded = murni.vmap(lambda x, length: layer(x, length=length))
        return murni.vmap(layer)(x)[0], murni.grad(lambda x: jnp.sin(padded(x, lengths)[0]).sum())(x)

    compiled = murni.jit(run, shapes=(None, "b, n, _", "b"))
    for lengths in ([5, 3], [7, 9, 1]):
        x = torch.tensor(floats(len(lengths), max(lengths), 3), requires_grad=True)
        theirs(rnn.pack_padded_sequence(x, lengths, True, False))[0].data.sin().sum().backward()
        assert_close(compiled(converted(), x.detach(), np.array(lengths)), (theirs(x)[0], x.grad))
    assert len(traces) == 1


def test_an_empty_sequence_keeps_its_state():
    gru, state = nn.GRU(3, 4, 2, bidirectional=True, key=KEY), floats(4, 4)
    for steps, length in [(0, None), (2, np.uint8(0))]:
        outputs, last = gru(floats(steps, 3), state, length)
        assert_array_equal(outputs, np.zeros((steps, 8)))
        assert_array_equal(last, state)


def test_dropout_acts_between_layers_and_ignores_padding():
    x, plain, lstm = floats(4, 3), *(nn.LSTM(3, 4, 2, dropout=p, key=KEY) for p in (0, 0.5))
    assert_close(nn.inference_mode(lstm)(x), plain(x), 0)
    outputs, (h, _) = lstm(x, key=KEY)
    assert_array_equal(h[0], plain(x)[1][0][0])
    assert outputs.all() and not np.allclose(outputs, plain(x)[0])
    assert_close(lstm(np.concatenate([x, x]), length=4, key=KEY)[0][:4], outputs)
    with pytest.raises(ValueError, match="needs a key"):
        lstm(x)


def test_the_input_product_is_outside_the_loop():
    graph = murni.make_jaxpr(lambda lstm, x: lstm(x))(nn.LSTM(3, 4, key=KEY), floats(5, 3)).graph
    (loop,) = [op for op in graph.ops if op.primitive.name == "scan"]
    shapes = {atom.type.shape for op in all_ops(loop.params["body"]) for atom in op.inputs}
    assert (16, 4) in shapes and not any(3 in shape for shape in shapes)


@pytest.mark.parametrize(
    ("weights", "inputs"), [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "int8")]
)
def test_dtypes_promote(weights, inputs):
    results = nn.LSTM(3, 4, dtype=weights, key=KEY)(jnp.ones((2, 3), inputs), length=1)
    assert {y.dtype for y in tree.leaves(results)} == {jnp.result_type(weights, inputs)}


def test_mistakes():
    lstm, x = nn.LSTM(3, 4, key=KEY), floats(5, 3)
    for message, mistake in {
        "use murni.vmap": lambda: lstm(x[None]),
        "must be a pair": lambda: lstm(x, floats(2, 1, 4)),
        r"cell state must have the shape \[1,4\]": lambda: lstm(x, (floats(1, 4), floats(4))),
        "must be one integer": lambda: lstm(x, length=2.0),
        "length 6 must lie between 0 and the 5 steps": lambda: murni.jit(lambda n: lstm(x, length=n))(6),
        "length -1": lambda: lstm(x, length=-1),
        "between layers": lambda: nn.GRU(3, 4, dropout=0.1, key=KEY),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
