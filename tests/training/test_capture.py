"""`nn.capture` against layers that are called by hand, and against PyTorch's hooks."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from table import floats

import murni
import murni.numpy as jnp
import murni.torch
from murni import lax, nn, random, tree

pytestmark = pytest.mark.filterwarnings("ignore::murni.errors.RecompilationWarning")  # Cases share their lines.
KEYS = random.split(random.key(0), 4)
LAYER, X, XS = nn.Linear(3, 3, key=KEYS[0]), floats(3), floats(4, 3)


class Uses(nn.Module):
    layer: nn.Module
    how: object

    def __call__(self, x):
        return self.how(self.layer, x)


def assert_close(found, expected):
    assert tree.structure(found) == tree.structure(expected)
    for a, b in zip(tree.leaves(found), tree.leaves(expected)):
        assert a.shape == b.shape
        assert_allclose(a, b, 1e-5, 1e-5)


def apply(layer, x):
    return jnp.sin(layer(x))


def rows(layer, xs):
    return xs @ layer.weight.T + layer.bias


JITTED, SIZED = murni.jit(apply), murni.jit(lambda f, xs: murni.vmap(f)(xs).sum(0), shapes=(None, "n, _"))
# How a model uses its layer on [4,3], and what the layer has then given.
USES = {
    "twice": (lambda f, xs: f(2 * f(xs[0])), lambda f, xs: [f(xs[0]), f(2 * f(xs[0]))]),
    "unused": (lambda f, xs: (f(xs[0]), xs)[1], lambda f, xs: f(xs[0])),
    "vmap": (lambda f, xs: murni.vmap(f)(xs).sum(), rows),
    "scan": (lambda f, xs: lax.scan(lambda c, x: (c + f(x).sum(), None), 0, xs, reverse=True)[0], rows),
    "a cached jit": (lambda f, xs: JITTED(f, xs[0]) + JITTED(f, xs[1]), lambda f, xs: [f(xs[0]), f(xs[1])]),
    "named sizes": (lambda f, xs: SIZED(f, xs[:3]), lambda f, xs: rows(f, xs[:3])),
    "checkpoint": (lambda f, xs: murni.checkpoint(apply)(f, xs[0]), lambda f, xs: f(xs[0])),
    "grad": (lambda f, xs: murni.grad(lambda x: murni.checkpoint(apply)(f, x).sum())(xs[0]), lambda f, xs: f(xs[0])),
    "grad by the layer": (lambda f, xs: murni.grad(lambda f: lax.map(f, xs).max())(f), rows),
    "nested": (
        lambda f, xs: murni.vmap(lambda ys: lax.map(lambda y: JITTED(f, y), ys))(jnp.stack([xs, 2 * xs])),
        lambda f, xs: rows(f, jnp.stack([xs, 2 * xs])),
    ),
    "nested the other way": (
        lambda f, xs: lax.map(lambda ys: murni.vmap(JITTED, (None, 0))(f, ys), jnp.stack([xs, 2 * xs])),
        lambda f, xs: rows(f, jnp.stack([xs, 2 * xs])),
    ),
    "another capture": (lambda f, xs: nn.capture(Uses(f, apply), "layer")(xs[0]), lambda f, xs: f(xs[0])),
}


@pytest.mark.parametrize("use", USES)
def test_outputs_and_their_gradients_come_out_of_every_transformation(use):
    how, by_hand = USES[use]

    def found(layer, xs):
        return nn.capture(Uses(layer, how), "layer")(xs)

    def expected(layer, xs):
        return how(layer, xs), {"layer": by_hand(layer, xs)}

    def with_gradients(function):
        def loss(layer, xs):
            results = murni.vmap(function, (None, 0))(layer, xs)
            return sum(jnp.cos(y).sum() for y in tree.leaves(results)), results

        return murni.grad(loss, (0, 1), has_aux=True)

    assert_close(found(LAYER, XS), expected(LAYER, XS))
    batch = floats(2, 4, 3)
    assert_close(murni.jit(with_gradients(found))(LAYER, batch), with_gradients(expected)(LAYER, batch))


def test_patterns_reach_nested_layers_and_plain_functions():
    model = nn.Sequential([LAYER, nn.relu, nn.Sequential([nn.Dropout(0.5), LAYER])])
    y, outputs = nn.capture(model, "layers.1", "layers.2", "layers.2.**")(X, key=KEYS[1])
    assert list(outputs) == ["layers.1", "layers.2.layers.0", "layers.2.layers.1", "layers.2"]
    assert_close([y, outputs["layers.2"], LAYER(outputs["layers.2.layers.0"])], [model(X, key=KEYS[1])] * 3)
    assert_close(outputs["layers.1"], nn.relu(LAYER(X)))


@pytest.mark.parametrize("remat", [False, True])
def test_a_stack_gives_a_row_for_each_layer(remat):
    layers = [nn.MLP(3, 3, 5, 1, key=key) for key in KEYS]
    x, hidden, results = X, [], []
    for layer in layers:
        hidden.append(layer.layers[0](x))
        results.append(x := layer(x))
    expected = x, {"layers": jnp.stack(results), "layers.layers.0": jnp.stack(hidden)}
    captured = nn.capture(nn.Stack(layers, remat), "layers", "layers.layers.0")
    assert_close(captured(X), expected)
    with murni.disable_jit():
        assert_close(captured(X), expected)


def test_ties_freezing_and_state_keep_working():
    model = nn.Sequential([LAYER, nn.BatchNorm(3, "batch"), nn.Linear(3, 3, key=KEYS[1])])
    model, state = nn.init_state(nn.freeze(nn.tie(model, "layers.2.weight", to="layers.0.weight"), "layers.0.bias"))

    def batched(model):
        return murni.vmap(model, (0, None), (0, None), "batch")(XS, state)

    def loss(model, run):
        y, state = run(model)
        return jnp.sin(y).sum(), state

    gradient = murni.grad(loss, has_aux=True)
    assert_close(gradient(model, lambda m: nn.capture(m, "**", call=batched)()[0]), gradient(model, batched))


def test_named_sizes():
    model = Uses(LAYER, lambda f, xs: lax.map(f, xs).sum(0))
    compiled = murni.jit(lambda model, xs: nn.capture(model, "layer")(xs)[1], shapes=(None, "n, _"))
    for n in (2, 3):
        assert_close(compiled(model, XS[:n]), {"layer": rows(LAYER, XS[:n])})


def custom(layer, x):
    function = murni.custom_jvp(lambda layer, x: layer(x))
    function.defjvp(lambda primals, tangents: (primals[0](primals[1]), tangents[1]))
    return function(layer, x)


def branch(f, x):
    return lax.cond(x[0] > 0, f, jnp.sin, x)


@pytest.mark.parametrize("transform", [lambda f: f, murni.jit, lambda f: murni.grad(lambda x: f(x)[0].sum())])
@pytest.mark.parametrize(
    ("how", "place"),
    [
        (branch, "a branch"),
        (lambda f, x: murni.vmap(branch, (None, 0))(f, jnp.stack([x, -x])), "a branch"),
        (lambda f, x: lax.while_loop(lambda y: y[0] > 9, f, x), "a loop"),
        (murni.jit(lambda f, x: murni.vmap(f)(jnp.diag(x)[x > 0]).sum(0)), "an inner jit"),
        (custom, "a function with a custom derivative"),
        (lambda f, x: murni.jit(custom)(f, x), "a function with a custom derivative"),
    ],
)
def test_what_has_no_single_output_is_refused(how, place, transform):
    with pytest.raises(TypeError, match=f"(?s)output of 'layer', because it is called in {place}.*test_capture.py"):
        transform(nn.capture(Uses(LAYER, how), "layer"))(X)
    assert_close(nn.capture([Uses(LAYER, how)], "0", call=lambda m: m[0](X))()[1], {"0": how(LAYER, X)})


def test_mistakes():
    model = nn.tie(nn.Sequential([LAYER, LAYER]), "layers.1", to="layers.0")
    assert len(nn.capture(model, "layers.*")(X)[1]["layers.0"]) == 2
    messages = {"layer.0": "closest", "layers": "container", "layers.1": "tied", "**.bias": "cannot be called"}
    for pattern, message in messages.items():
        with pytest.raises(ValueError, match=message):
            nn.capture(model, pattern)
    with pytest.raises(ValueError, match="nothing at 'layer' was called"):
        nn.capture(Uses(LAYER, rows), "layer")(XS)
    kept = []
    nn.capture(Uses(LAYER, lambda f, x: kept.append(f) or f(x)), "layer")(X)
    with pytest.raises(TypeError, match="after the capture has ended"):
        kept[0](X)


class Gate(torch.nn.Module):
    def forward(self, x, doubled=False):
        return x.sin() * 2 if doubled else x.sigmoid()


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.ReLU(), torch.nn.Linear(3, 2))
        self.gate = Gate()

    def forward(self, x):
        return self.gate(self.gate(self.features(x)), doubled=True)


def test_a_converted_model_gives_what_pytorchs_hooks_see():
    original, x, seen = Original(), torch.tensor(floats(5, 2, 4)), {}
    model = murni.torch.convert(original, (x,))
    for name, part in original.named_modules():
        if name not in ("", "features"):
            part.register_forward_hook(lambda _, __, y, n=name: seen.setdefault(n, []).append(y.detach().numpy()))
    original(x)
    outputs = murni.jit(lambda model, x: nn.capture(model, "features.*", "gate")(x)[1])(model, x)
    assert_close(outputs, {name: ys if len(ys) > 1 else ys[0] for name, ys in seen.items()})
    assert np.shape(outputs["features.2"]) == (5, 3, 2)
