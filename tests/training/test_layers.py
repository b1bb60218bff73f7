"""Layers against Equinox and PyTorch, in value and gradient on the same weights."""

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from table import bools, floats

import murni
import murni.numpy as jnp
from murni import nn, random, tree

KEY = random.key(0)
KEYED = ("Linear", "MLP", "Embedding", "Conv", "Multihead", "GRU", "LSTM")


def close(found, expected, tolerance=2e-5):
    assert np.shape(found) == np.shape(expected)
    assert_allclose(found, expected, tolerance, tolerance)


def row(name, *args, x, **kwargs):
    return pytest.param(name, args, kwargs, x if isinstance(x, tuple) else (x,), id=name)


LIKE_EQUINOX = [
    row("Linear", 3, 4, x=floats(3)),
    row("Linear", "scalar", "scalar", False, x=floats()),
    row("MLP", 3, 2, 5, 2, use_final_bias=False, x=floats(3)),
    row("MLP", 3, "scalar", 5, 0, x=floats(3)),
    row("Embedding", 5, 3, x=np.int32(4)),
    row("Conv1d", 4, 6, 3, 2, "SAME_LOWER", 2, 2, x=floats(4, 10)),
    row("Conv1d", 2, 3, 4, 3, "same", padding_mode="CIRCULAR", x=floats(2, 8)),
    row("Conv2d", 2, 3, (3, 2), (2, 1), ((1, 0), (2, 1)), x=floats(2, 6, 5)),
    row("Conv2d", 2, 2, 3, padding=(1, 2), padding_mode="REFLECT", use_bias=False, x=floats(2, 4, 5)),
    row("Conv3d", 1, 2, 2, padding=1, padding_mode="REPLICATE", x=floats(1, 2, 3, 2)),
    row("Conv", 2, 1, 2, 2, padding="VALID", x=floats(1, 3, 3)),
    row("ConvTranspose1d", 4, 2, 3, 3, 1, 2, 2, 2, x=floats(4, 5)),
    row("ConvTranspose1d", 2, 2, 5, 2, padding="SAME", x=floats(2, 4)),
    row("ConvTranspose1d", 2, 2, 2, 3, padding="SAME", x=floats(2, 4)),
    row("ConvTranspose1d", 2, 2, 4, 3, 1, padding="SAME_LOWER", x=floats(2, 4)),
    row("ConvTranspose1d", 2, 2, 5, 2, padding="SAME", padding_mode="CIRCULAR", x=floats(2, 4)),
    row("ConvTranspose2d", 2, 3, (3, 2), (2, 1), (1, 0), ((1, 0), (0, 1)), x=floats(2, 3, 4)),
    row("ConvTranspose3d", 1, 2, 2, 2, padding="VALID", x=floats(1, 2, 2, 3)),
    row("ConvTranspose", 1, 1, 2, 3, 2, 1, 0, x=floats(1, 4)),
    row("MaxPool1d", 3, x=floats(2, 7)),
    row("MaxPool2d", (3, 2), 2, ((1, 0), (0, 1)), x=floats(2, 6, 5)),
    row("AvgPool3d", 2, 2, 1, x=floats(2, 3, 4, 3)),
    row("LayerNorm", (3, 4), 1e-2, x=floats(3, 4)),
    row("LayerNorm", 4, use_weight=False, x=floats(4)),
    row("RMSNorm", 5, x=floats(5)),
    row("GroupNorm", 2, 6, x=floats(6, 3, 2)),
    row("GroupNorm", 3, channelwise_affine=False, x=floats(6)),
    row("GRUCell", 3, 4, x=(floats(3), floats(4))),
    row("GRUCell", 3, 4, False, x=(floats(3), floats(4))),
    row("LSTMCell", 3, 4, x=(floats(3), (floats(4), floats(4, seed=1)))),
    row("RotaryPositionalEmbedding", 6, 100.0, x=floats(5, 6)),
    row("MultiheadAttention", 2, 6, x=(floats(4, 6), floats(4, 6, seed=1), floats(4, 6, seed=2))),
    row(
        "MultiheadAttention",
        *(2, 4, 5, 6, 7, 3, 2, True, True, True, True),
        x=(floats(3, 4), floats(5, 5), floats(5, 6), bools(2, 3, 5) & np.array([[True], [False], [True]])),
    ),
]


def weighted(library, outputs):
    return sum((y * floats(*y.shape, seed=i)).sum() for i, y in enumerate(library.tree.leaves(outputs)))


def arrays_by_path(library, model):
    pairs = library.tree_util.tree_leaves_with_path(model)
    return {library.tree_util.keystr(path): x for path, x in pairs if getattr(x, "dtype", None) == np.float32}


@pytest.mark.parametrize(("name", "args", "kwargs", "inputs"), LIKE_EQUINOX)
def test_matches_equinox(name, args, kwargs, inputs):
    keyed = name.startswith(KEYED)
    ours = getattr(nn, name)(*args, **kwargs, **{"key": KEY} if keyed else {})
    theirs = getattr(eqx.nn, name)(*args, **kwargs, **{"key": jax.random.key(0)} if keyed else {})
    initial, expected = arrays_by_path(murni, ours), arrays_by_path(jax, theirs)
    assert initial.keys() == expected.keys()
    for path, weights in initial.items():
        close(weights, expected[path])

    def evaluate(library, value_and_grad, jit, layer):
        def loss(both):
            outputs = both[0](*both[1])
            return weighted(library, outputs), outputs

        layer = library.tree.map(lambda x: floats(*x.shape, low=-1, high=1) if hasattr(x, "shape") else x, layer)
        (_, outputs), gradients = jit(value_and_grad(loss, has_aux=True))((layer, inputs))
        return arrays_by_path(library, (outputs, gradients))

    expected = evaluate(jax, eqx.filter_value_and_grad, eqx.filter_jit, theirs)
    for jit in (lambda function: function, murni.jit):
        found = evaluate(murni, murni.value_and_grad, jit, ours)
        assert found.keys() == expected.keys()
        for path, value in found.items():
            close(value, expected[path])


def torch_value_and_grad(function, *arrays):
    tensors = [torch.tensor(np.asarray(x), requires_grad=True) for x in arrays]
    y = function(*tensors)
    (y * torch.tensor(floats(*y.shape))).sum().backward()
    return y.detach().numpy(), [tensor.grad.numpy() for tensor in tensors]


def assert_like_torch(ours, theirs, *arrays):
    (y, pull), (expected, gradients) = murni.vjp(ours, *arrays), torch_value_and_grad(theirs, *arrays)
    close(y, expected)
    for found, gradient in zip(pull(floats(*y.shape)), gradients, strict=True):
        close(found, gradient)


@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pools_place_windows_as_pytorch_does(kind):
    for shape, kernel, stride, padding in [((7,), 2, 2, 0), ((5,), 2, 2, 1), ((6, 8), 3, 2, 1), ((4, 5, 6), 3, 3, 0)]:
        name, x = f"{kind}Pool{len(shape)}d", floats(2, *shape)
        ours = getattr(nn, name)(kernel, stride, padding, use_ceil=True)
        assert_like_torch(ours, getattr(torch.nn, name)(kernel, stride, padding, ceil_mode=True), x)
    for shape, target in [((7,), 3), ((2,), 5), ((6, 5), (2, 3)), ((4, 5, 3), 1)]:
        name = f"Adaptive{kind}Pool{len(shape)}d"
        assert_like_torch(getattr(nn, name)(target), getattr(torch.nn, name)(target), floats(2, *shape))


def batched(model, state, x):
    return murni.vmap(lambda x: model(x, state=state), out_axes=(0, None), axis_name="batch")(x)


@pytest.mark.parametrize("space", [(), (3, 2)])
def test_batch_norm_matches_pytorch_and_its_running_statistics(space):
    ours, state = nn.init_state(nn.BatchNorm(4, "batch"))
    theirs = (torch.nn.BatchNorm2d if space else torch.nn.BatchNorm1d)(4)
    for step in range(3):
        x = floats(5, 4, *space, seed=step) + 3
        y, state = murni.jit(batched)(ours, state, x)
        close(y, theirs(torch.tensor(x)).detach())
        close(state["self"]["running_mean"], theirs.running_mean)
        close(state["self"]["running_var"], theirs.running_var)
    y, after = batched(nn.inference_mode(ours), state, x)
    close(y, theirs.eval()(torch.tensor(x)).detach())
    assert_array_equal(tree.leaves(after), tree.leaves(state))
    assert_like_torch(
        lambda x, weight, bias: batched(nn.replace(nn.replace(ours, "weight", weight), "bias", bias), state, x)[0],
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
        *(x, floats(4), floats(4, seed=1)),
    )


def test_causal_grouped_rotary_attention_matches_pytorch():
    layer = nn.MultiheadAttention(4, 16, num_kv_heads=2, causal=True, rotary=True, key=KEY)
    turns = torch.polar(torch.ones(5, 2), torch.arange(5.0)[:, None] * torch.tensor([1, 0.01]))

    def rotated(x):
        z = torch.complex(x[..., :2], x[..., 2:]) * turns
        return torch.cat([z.real, z.imag], -1)

    def reference(x, *weights):
        q, k, v = ((x @ w.T).reshape(5, -1, 4).transpose(0, 1) for w in weights[:3])
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        return y.transpose(0, 1).reshape(5, 16) @ weights[3].T

    weights, structure = tree.flatten(layer)
    assert_like_torch(lambda x, *weights: structure.unflatten(weights)(x), reference, floats(5, 16), *weights)


def test_a_cache_continues_the_sequence():
    keys, x = random.split(KEY, 2), floats(6, 8)
    stack = nn.Stack([nn.MultiheadAttention(2, 8, num_kv_heads=1, causal=True, rotary=50.0, key=k) for k in keys])
    extend = murni.jit(lambda x, caches: stack.scan(lambda layer, x, cache: layer(x, cache=cache), x, caches))
    caches, pieces = stack.layers.init_cache(6), []
    for piece in np.split(x, [3, 4, 5]):
        y, caches = extend(piece, caches)
        pieces.append(y)
    close(np.concatenate(pieces), stack[1](stack[0](x)))
    with pytest.raises(IndexError, match="7 positions do not fit a cache of 6"):
        extend(x[:1], caches)
    unmasked = nn.MultiheadAttention(2, 8, key=KEY)
    close(unmasked(x, cache=unmasked.init_cache(9))[0], unmasked(x))


@pytest.mark.parametrize("remat", [False, True])
def test_a_stack_equals_its_layers_in_sequence(remat):
    def block(key):
        return nn.Sequential([nn.Linear(3, 3, key=key), nn.BatchNorm(3, "batch"), jnp.tanh, nn.Dropout(0.3)])

    def evaluate(model):
        model, state = nn.init_state(model)

        def loss(model):
            y, new = batched(lambda x, state: model(x, state=state, key=KEY), state, floats(4, 3))
            return weighted(murni, y), new

        return murni.value_and_grad(loss, has_aux=True)(model)

    blocks = [block(key) for key in random.split(KEY, 3)]
    (value, state), gradients = evaluate(nn.Stack(blocks, remat))
    (expected, states), separate = evaluate(nn.Sequential(blocks))
    close(value, expected)
    close(state["layers.layers.1"]["running_var"], [own["running_var"] for own in states.values()])
    close(gradients.layers[0].weight, [own[0].weight for own in separate])


def test_an_mlp_is_the_same_with_scan():
    close(nn.MLP(3, 2, 4, 4, scan=True, key=KEY)(floats(3)), nn.MLP(3, 2, 4, 4, key=KEY)(floats(3)))


def test_dropout_draws_the_mask_that_equinox_draws():
    x = floats(40)
    close(nn.Dropout(0.3)(x, key=KEY), eqx.nn.Dropout(0.3)(x, key=jax.random.key(0)))
    assert_array_equal(murni.grad(lambda x: nn.Dropout(1)(x, key=KEY).sum())(x), np.zeros(40))


def test_norms_of_half_precision_neither_overflow_nor_widen():
    x = (floats(64) * 1000).astype(np.float16)
    for layer in (nn.LayerNorm(64), nn.RMSNorm(64), nn.GroupNorm(2, 64)):
        assert layer(x).dtype == np.float16
        close(layer(x), layer(x.astype(np.float32)), 2e-3)


MISTAKES = {
    "use murni.vmap": lambda: nn.Linear(3, 3, key=KEY)(floats(3, 3)),
    r"shape \[4\], but is float32\[2,4\]": lambda: nn.LayerNorm(4)(floats(2, 4)),
    r"shape \[3,size,size\]": lambda: nn.Conv2d(3, 4, 3, key=KEY)(floats(8, 8, 3)),
    "kernel does not fit": lambda: nn.Conv1d(1, 1, 5, key=KEY)(floats(1, 4)),
    "window does not fit": lambda: nn.MaxPool1d(5)(floats(1, 4)),
    "must divide both": lambda: nn.Conv1d(3, 4, 1, groups=2, key=KEY),
    "index -1 is outside": lambda: murni.jit(nn.Embedding(5, 2, key=KEY))(np.array([0, -1])),
    "mask must be boolean": lambda: nn.MultiheadAttention(1, 2, key=KEY)(floats(3, 2), mask=floats(3, 3)),
    "between 0 and 1": lambda: nn.Dropout(10),
    "nn.init_state": lambda: nn.Sequential([nn.BatchNorm(2, "batch")])(floats(2)),
    "train inside vmap": lambda: nn.BatchNorm.__call__(*with_input(floats(2))),
    "more than one value": lambda: batched(*nn.init_state(nn.BatchNorm(2, "batch")), floats(1, 2)),
    "differ only in the values": lambda: nn.Stack([nn.Dropout(0.1), nn.Dropout(0.2)]),
    r"float16\[2\] in one layer": lambda: nn.Stack([nn.LayerNorm(2), nn.LayerNorm(2, dtype=jnp.float16)]),
}


def with_input(x):
    layer, state = nn.init_state(nn.BatchNorm(2, "batch"))
    return layer, x, state


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_their_cause_and_line(message):
    with pytest.raises((ValueError, IndexError), match=f"(?s){message}.*test_layers.py"):
        MISTAKES[message]()
