"""Layers, losses and optimisers under `jit(shapes=)`. Sizes of 1 to 4 share a program."""

import numpy as np
import pytest
from compiler.harness import assert_close, eagerly, normal
from sizes.test_named import Counted

import murni
import murni.numpy as mnp
from murni import data, jit, lax, nn, optim, random, vmap

pytestmark = pytest.mark.filterwarnings("ignore::murni.errors.KeyReuseWarning")
KEY = random.key(0)
SIZES = ((1, 1), (3, 4), (2, 3), (4, 2))


def each(*layers, **options):
    """Layers of [channels, length], for an input of [batch, length, channels]."""
    return lambda x: [vmap(lambda own: layer(own.T, **options))(x) for layer in layers]  # noqa: B023


def labels_of(x):
    return (x[..., 0] > 0).astype(int) + (x[..., 1] > 0)


def attention(x):
    layer = nn.MultiheadAttention(2, 4, dropout_p=0.3, num_kv_heads=1, causal=True, rotary=True, key=KEY)
    return vmap(lambda x, key: layer(x, mask=x[:, 0] > -1, key=key))(x, random.split(KEY, x.shape[0]))


def cached_attention(x):
    layer = nn.MultiheadAttention(2, 4, causal=True, rotary=True, key=KEY)
    first, cache = layer(x[0], cache=layer.init_cache(x.shape[1] + 2))
    return first, layer(x[0, :1], cache=cache)[0], layer(x[:, 0], x[0])


def windowed_attention(x):
    heads, lengths = x.reshape(*x.shape[:2], 2, 2), mnp.arange(x.shape[0]) + 1
    options = {"local_window_size": (1, 2), "key_value_seq_lengths": lengths, "query_seq_lengths": lengths}
    bias = (x @ x.mT)[:, None]
    return nn.dot_product_attention(heads, heads[:, :, :1], heads[:, :, 1:], bias, bias > -1, is_causal=True, **options)


def recurrent(x):
    lstm, gru, start = nn.LSTMCell(4, 2, key=KEY), nn.GRUCell(2, 2, key=KEY), mnp.zeros(2)

    def tagger(rows):
        _, forward = lax.scan(lambda state, row: (new := lstm(row, state), new[0]), (start, start), rows)
        return lax.scan(lambda state, row: (gru(row, state),) * 2, start, forward, reverse=True)

    return vmap(tagger)(x)


def batch_norm(x):
    layer, state = nn.init_state(nn.BatchNorm(2, "batch"))
    examples = x.reshape(x.shape[0], 2, -1)
    return vmap(layer, (0, None), (0, None), axis_name="batch")(examples, state)


def dense(x):
    blocks = [nn.Sequential([nn.Linear(4, 4, key=key), nn.LayerNorm(4)]) for key in random.split(KEY)]
    model = nn.Sequential([nn.Stack(blocks, remat=True), nn.RMSNorm(4), nn.MLP(4, "scalar", 3, 1, nn.tanh, key=KEY)])
    return vmap(vmap(model))(x + nn.Embedding(3, 4, key=KEY)(labels_of(x)))


def functions(x):
    along = [f(x, 1, where=x > -1) for f in (nn.softmax, nn.logmeanexp)]
    halves = nn.glu(mnp.concatenate([x, x], 1), 1)
    return along, halves, nn.log_softmax(x, 0), nn.standardize(x, (1, 2)), nn.one_hot(labels_of(x), x.shape[1])


def losses(x):
    targets, classes = nn.softmax(x[::-1], 1), mnp.zeros(x[:, 0].shape, int)
    by_class = optim.softmax_cross_entropy, optim.kl_divergence, optim.cosine_similarity
    return (
        [loss(x, optim.smooth_labels(targets, 0.1, axis=1) * 0.9 + 0.1).mean() for loss in by_class],
        [loss(x, targets).mean() for loss in (optim.sigmoid_focal_loss, optim.huber_loss, optim.log_cosh)],
        optim.softmax_cross_entropy_with_integer_labels(x, labels_of(x)),
        optim.softmax_cross_entropy_with_integer_labels(x, classes, axis=1),
    )


FUNCTIONS = {f.__name__: f for f in (attention, cached_attention, windowed_attention, recurrent, batch_norm, dense)}
FUNCTIONS |= {f.__name__: f for f in (functions, losses)}
FUNCTIONS |= {
    "convolutions": each(nn.Conv1d(4, 2, 3, 2, "SAME", groups=2, key=KEY), nn.Conv1d(4, 2, 2, 3, "SAME", key=KEY)),
    "padding modes": each(
        *(nn.Conv1d(4, 1, 4, 2, "SAME", padding_mode=mode, key=KEY) for mode in ("REFLECT", "REPLICATE", "CIRCULAR"))
    ),
    "transposes": each(
        *(nn.ConvTranspose1d(4, 1, 5, 2, 0, "SAME", padding_mode=mode, key=KEY) for mode in ("ZEROS", "CIRCULAR"))
    ),
    "images": lambda x: nn.MaxPool2d(2, 2, 1)(nn.Conv2d(4, 2, 3, 2, 1, key=KEY)(x.T)),
    "pools": each(nn.MaxPool1d(2, 2, use_ceil=True), nn.AvgPool1d(3, 2, 1, True), nn.AvgPool1d(2, 3, 1, True)),
    "adaptive pools": each(nn.AdaptiveAvgPool1d(1), nn.AdaptiveAvgPool1d(3), nn.AdaptiveMaxPool1d(2)),
    "group norm": each(nn.GroupNorm(1, 4)),
}


def with_gradient(function):
    def both(x):
        results, pull = murni.vjp(function, x)
        return results, pull(murni.tree.map(mnp.cos, results))

    return both


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_with_one_trace(name):
    compiled = jit(counted := Counted(with_gradient(FUNCTIONS[name])), shapes="b, n, _")
    for shape in SIZES:
        found, expected = murni.tree.leaves(compiled(x := normal(*shape, 4))), eagerly(counted.function, x)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4, strict=True)
    assert len(counted.calls) == 1


def test_dropout_has_the_bits_of_the_exact_size():
    compiled = jit(drop := lambda x: nn.Dropout()(x, key=KEY), shapes="b, n")
    for shape in ((1, 1), (3, 2), (5, 13)):
        np.testing.assert_array_equal(compiled(normal(*shape)), drop(normal(*shape)))


@pytest.mark.parametrize("layer", [nn.Conv1d(1, 1, 4, key=KEY), nn.MaxPool1d(4)])
def test_an_input_that_is_too_short_is_refused_after_one_that_is_not(layer):
    compiled = jit(lambda x: layer(x), shapes="_, n")
    assert compiled.lower(normal(1, 9)).out_info.shape == (1, 6)
    with pytest.raises(ValueError, match="does not fit"):
        compiled(normal(1, 3))


def test_training_on_padded_batches():
    rows = [np.arange(n) % 5 for n in (1, 3, 2, 4, 1, 2)]
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(0.1))

    def step(model, state, tokens, mask):
        def loss(model):
            return optim.softmax_cross_entropy_with_integer_labels(model(tokens), tokens).mean(where=mask)

        updates, state = optimizer.update(murni.grad(loss)(model), state, model)
        return optim.apply_updates(model, updates), state

    compiled = jit(counted := Counted(step), shapes=(None, None, "b, n", "b, n"))
    ours = theirs = (model := nn.Embedding(5, 5, key=KEY), optimizer.init(model))
    for batch in (rows[:1], rows[1:3], rows[3:]):
        ours, theirs = compiled(*ours, *data.pad(batch)), step(*theirs, *data.pad(batch))
    assert_close(ours, theirs)
    assert len(counted.calls) == 1


@pytest.mark.parametrize("name", ["adafactor", "lamb", "muon"])
def test_optimisers_take_parameters_of_a_named_size(name):
    optimizer = getattr(optim, name)(0.1)
    compiled = jit(step := lambda x: optimizer.update(mnp.cos(x), optimizer.init(x), x)[0], shapes="n, _")
    for n in (2, 3):
        assert_close(compiled(normal(n, 4)), eagerly(step, normal(n, 4)), 1e-3)
