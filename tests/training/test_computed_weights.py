"""Quantised weights, adapters, and what they share."""

import numpy as np
import pytest
from compiler.harness import assert_close, eagerly, normal

import murni
import murni.numpy as mnp
from murni import jit, nn, optim, random, sharding, store
from murni.core.graph import all_ops

KEY = random.key(0)


class Model(nn.Module, ties={"head.weight": "embedding.weight"}):
    embedding: nn.Embedding
    blocks: nn.Stack
    extra: dict
    conv: nn.Conv1d
    head: nn.Linear
    table: murni.Array = nn.buffer()

    def __init__(self, dtype="float32"):
        keys = iter(random.split(KEY, 8))
        self.embedding, self.table = (
            nn.Embedding(50, 40, dtype=dtype, key=next(keys)),
            mnp.asarray(normal(40, 40), dtype),
        )
        self.blocks = nn.Stack([nn.Linear(40, 40, dtype=dtype, key=next(keys)) for _ in range(2)])
        self.extra = {"w": random.normal(next(keys), (40, 40), dtype) / 6, "f": mnp.tanh}
        self.conv = nn.Conv1d(40, 40, 3, padding=1, dtype=dtype, key=next(keys))
        self.head = nn.Linear(40, 50, use_bias=False, dtype=dtype, key=next(keys))

    def __call__(self, tokens):
        x = murni.vmap(self.blocks)(self.embedding(tokens)) + self.table[tokens % 40]
        return murni.vmap(self.head)(self.conv(self.extra["f"](x @ self.extra["w"]).T).T)


TOKENS = np.array([3, 49, 0, 17, 8])
run = jit(lambda model: model(TOKENS))


def paths_of(model, kind):
    return [path for path, part in nn._module.walk(model) if type(part) is kind]


def error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def decoded(weight, **options):
    return np.asarray(nn.merge(nn.quantize({"w": weight}, **options))["w"])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("shape", [(16, 32), (37, 100), (3, 20, 64), (24, 5, 3, 3)])
def test_eight_bits_are_within_half_a_step_of_each_group(shape, scale):
    weight = np.float32(normal(*shape) * scale)
    rows = [np.reshape(x, (shape[0], -1) if len(shape) == 4 else shape) for x in (weight, decoded(weight))]
    for start in range(0, rows[0].shape[-1], 32):
        old, new = (x[..., start : start + 32] for x in rows)
        assert (abs(new - old) <= abs(old).max(-1, keepdims=True) / 127 * 0.505).all()


def test_four_bits_are_closer_on_large_elements_than_scaling_by_the_peak():
    weight = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    groups = weight.reshape(-1, 32)
    step = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.round(groups / step), -8, 7) * step
    found = decoded(weight, bits=4).reshape(-1, 32)
    assert error(found, groups) < 1.02 * error(plain, groups)
    assert error(found * groups, groups**2) < 0.95 * error(plain * groups, groups**2)
    assert max(len(set(group)) for group in found) <= 16


@pytest.mark.parametrize(("bits", "dtype"), [(8, "float16"), (4, "float16"), (8, "float32"), (4, "bfloat16")])
def test_the_largest_numbers_stay_finite(bits, dtype):
    weight = np.linspace(0.9, 1, 16)[:, None] * np.linspace(-1, 1, 32) ** np.arange(16)[:, None]
    weight = mnp.asarray(weight * float(mnp.finfo(dtype).max), dtype)
    weight = weight.at[0].set(mnp.finfo(dtype).max)
    assert error(decoded(weight, bits=bits), weight) < (0.01 if bits == 8 else 0.15)


def test_stored_layout():
    """Checkpoints hold these arrays."""
    weight = np.zeros((32, 64), np.float32)
    weight[18, 32], weight[18, 41] = -16, 6
    four = nn.quantize([weight], bits=4)[0]
    codes, scales = np.zeros((2, 2, 4, 16), np.uint32), np.zeros((2, 2, 16))
    codes[1, 1, 0, 2], codes[1, 1, 1, 2], scales[1, 1, 2] = 8, 3 << 4, 2
    assert (four.codes.tolist(), four.scales.tolist()) == (
        codes.reshape(2, -1).tolist(),
        scales.reshape(2, -1).tolist(),
    )
    eight = np.asarray(nn.quantize([weight])[0].codes).reshape(2, 64, 16)
    assert (np.argwhere(eight).tolist(), eight.dtype) == ([[1, 32, 2], [1, 41, 2]], np.int8)


def test_zeros_groups_and_the_other_axis():
    weight = np.float32(normal(64, 48)) * (np.arange(64) >= 32)[:, None]
    assert not decoded(weight, bits=4)[:32].any() and not decoded(weight)[:32].any()
    assert (decoded(weight, bits=4, axis=-2, group_size=16) == decoded(weight.T, bits=4, group_size=16).T).all()


@pytest.mark.parametrize(
    ("bits", "dtype", "tolerance"), [(8, "float32", 0.02), (4, "float32", 0.3), (4, "bfloat16", 0.3)]
)
def test_a_quantised_model_is_its_decoded_one(bits, dtype, tolerance):
    small = nn.quantize(model := Model(dtype), bits=bits)
    assert paths_of(small, nn.Quantized) == ["embedding.weight", "blocks.layers.weight", "extra.w", "conv.weight"]
    assert murni.tree.structure(nn.merge(small)) == murni.tree.structure(model)
    assert run(small).dtype == run(model).dtype and 0 < error(run(small), run(model)) < tolerance
    for found in (run(small), small(TOKENS)):
        assert error(found, nn.merge(small)(TOKENS)) < (1e-5 if dtype == "float32" else 0.02)


def test_patterns_and_refusals():
    model = Model()
    assert paths_of(nn.quantize(model, "blocks", "**.w"), nn.Quantized) == ["blocks.layers.weight", "extra.w"]
    for call, message in [
        (lambda: nn.quantize(model, "blokcs"), "The closest are"),
        (lambda: nn.lora(model, "w", key=KEY), r"'\*\*\.w' finds that name at any depth"),
        (lambda: nn.quantize(model, "head"), "tied to 'embedding.weight'"),
        (lambda: nn.quantize(model, "**.bias"), "no floating matrix"),
        (lambda: nn.quantize(nn.quantize(model)), "left to quantise"),
        (lambda: nn.quantize(model, bits=3), "not 3"),
        (lambda: nn.quantize({"{w}": np.full((16, 32), np.inf, "f")}, bits=4), r"'\{w\}' holds a NaN"),
        (lambda: nn.lora(model, rank=0, key=KEY), "rank"),
        (lambda: nn.lora(nn.lora(model, key=KEY), "conv", key=KEY), "without an adapter"),
    ]:
        with pytest.raises(ValueError, match=rf"(?s){message}.*test_computed_weights"):
            call()


def test_checkpoints_and_sharding(tmp_path):
    def make():
        return nn.lora(nn.quantize(Model(), bits=4), "extra", key=KEY)

    store.save(tmp_path / "small", small := make())
    assert (run(store.load(tmp_path / "small", like=murni.eval_shape(make))) == run(small)).all()
    layer, x = nn.quantize(nn.Linear(1024, 512, key=KEY), bits=4), normal(1024)
    call, mesh = jit(lambda layer, x: layer(x)), murni.make_mesh((4,), ("model",))
    assert_close(call(sharding.fully_sharded(layer), x), layer(x), 1e-4)
    for spec, collectives in [(murni.P("model", None), 0), (murni.P(None, "model"), 1)]:
        split = nn.modify(layer, "weight", lambda w, spec=spec: murni.device_put(w, murni.NamedSharding(mesh, spec)))
        assert_close(call(split, x), layer(x), 1e-4)
        assert len(sharding.plan(call, split, x).collectives) == collectives


@pytest.mark.parametrize("order", ["plain", "quantize first", "adapt first"])
def test_only_adapters_learn_and_merging_keeps_the_answers(order):
    model = nn.quantize(Model(), bits=4) if order == "quantize first" else Model()
    tuned = nn.lora(model, rank=2, alpha=4, key=KEY)
    if order == "adapt first":
        model, tuned = nn.quantize(model), nn.quantize(tuned)
    assert nn.parameter_count(tuned) == 2 * (90 + 2 * 80 + 80 + 160)
    assert_close(run(tuned), run(model), 1e-4)
    adam = optim.adamw(1e-2)

    @jit
    def step(tuned, moments):
        loss, gradients = murni.value_and_grad(lambda m: -nn.log_softmax(m(TOKENS))[:, 7].mean())(tuned)
        updates, moments = adam.update(gradients, moments, tuned)
        return optim.apply_updates(tuned, updates), moments, loss

    before, moments, losses = tuned, adam.init(tuned), []
    for _ in range(5):
        tuned, moments, loss = step(tuned, moments)
        losses.append(loss)
    changed = [(old != new).any() for old, new in zip(*map(murni.tree.leaves, (before, tuned)))]
    assert losses[-1] < losses[0] - 1 and changed == murni.tree.leaves(nn.select(tuned, "**.up", "**.down"))
    assert_close(run(merged := nn.merge(tuned)), run(tuned), 1e-4)
    assert nn.parameter_count(merged) == 0
    assert murni.tree.structure(nn.unfreeze(merged)) == murni.tree.structure(Model())
    assert murni.tree.structure(nn.merge(nn.unfreeze(tuned))) == murni.tree.structure(Model())


def adapted_layer():
    layer = nn.lora(nn.Linear(96, 80, use_bias=False, key=KEY), rank=2, alpha=6, key=KEY)
    return nn.replace(layer, "weight.up", mnp.asarray(normal(80, 2)))


def test_gradients_of_an_adapter_need_no_whole_matrix():
    layer, x = adapted_layer(), normal(5, 96)
    base, up, down = murni.tree.leaves(layer)

    def loss(y):
        return mnp.where(np.arange(5) < 3, mnp.sin(y).sum(1), 0).sum()

    expected = eagerly(murni.grad(lambda up, down: loss(x @ (base + 3 * up @ down).T), (0, 1)), up, down)
    for forward in (lambda m: murni.vmap(m)(x), lambda m: x @ m.weight.T):
        gradient = jit(lambda m, forward=forward: nn.parameters(murni.grad(lambda m: loss(forward(m)))(m)))
        assert_close(murni.tree.leaves(gradient(layer)), expected, 1e-4)
        products = [op for op in all_ops(murni.make_jaxpr(gradient)(layer).graph) if op.primitive.name == "dot"]
        assert products and max(op.output.type.size for op in products) < base.size


@pytest.mark.parametrize(
    "use",
    [
        lambda w: (w[3], w.T[1:, 0], -w * 2 + w, 1 - w, np.ones(96, "f") * w, w > 0, w.sum(0), w.at[0].set(1.0)),
        lambda w: (np.ones(80, "f") @ w, w @ w.T, w.mT @ normal(2, 80, 3), mnp.einsum("oi,oi", w, w), len(w) + w.size),
        lambda w: (w, jit(mnp.sin)(w), murni.vmap(mnp.max)(w), mnp.stack([w, w]), murni.lax.map(mnp.sum, w)),
    ],
)
def test_an_adapted_weight_serves_as_any_array(use):
    layer = adapted_layer()
    assert_close(jit(lambda layer: use(layer.weight))(layer), jit(use)(nn.merge(layer).weight), 1e-4)


def test_a_computed_weight_of_ones_own():
    class Positive(nn.ComputedWeight):
        logarithm: murni.Array

        def compute(self):
            return mnp.exp(self.logarithm)

    layer = nn.modify(plain := nn.Linear(3, 2, key=KEY), "weight", Positive)
    gradient = murni.grad(lambda layer: layer(mnp.ones(3)).sum())(layer)
    assert_close(murni.tree.leaves(gradient)[0], np.exp(plain.weight))
