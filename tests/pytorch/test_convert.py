"""Converted modules compute what PyTorch does: at other sizes, compiled, in both modes, and through every idiom."""

import collections
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn as layers

import murni
import murni.numpy as jnp
import murni.torch
from murni import nn, optim, random, store
from murni.torch import convert, state_dict, verify
from murni.torch._tensors import to_tensor


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(found), expected.detach().numpy(), tolerance, tolerance, strict=True)


def agrees(module, model, *args, **kwargs):
    report = verify(module, model, args, kwargs)
    assert report, str(report)
    return report


class Holder(layers.Module):
    """A module with these parts, whose `forward` is a function of itself and one tensor."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class UNet(layers.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return layers.Sequential(
                layers.Conv2d(inputs, outputs, 3, padding=1), layers.BatchNorm2d(outputs), layers.ReLU(inplace=True)
            )

        self.down = layers.ModuleList([block(2, 4), block(4, 8)])
        self.pool, self.up = layers.MaxPool2d(2), layers.ConvTranspose2d(8, 4, 2, stride=2)
        self.merge, self.head = block(8, 4), layers.Conv2d(4, 1, 1)

    def forward(self, x):
        skip = self.down[0](x)
        x = self.up(self.down[1](self.pool(skip)))
        x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
        return self.head(self.merge(torch.cat([skip, x], 1)))


def test_a_unet_trains_with_explicit_state_and_goes_back(tmp_path):
    module, x = UNet(), torch.randn(3, 2, 6, 11)
    model = convert(module, (torch.randn(1, 2, 8, 8),))
    assert len(agrees(module, model, x).gradient_errors) == len(list(module.parameters())) + 1
    with pytest.raises(ValueError, match=r"needs a state.*init_state"):
        model(x)
    model, state = nn.init_state(model)
    y, state = murni.jit(lambda model, x, state: model(x, state=state))(model, x, state)
    close(y, module(x))
    for name, tensor in state_dict(model, state).items():
        close(tensor, module.state_dict()[name])
    UNet().load_state_dict(state_dict(model, state))
    trained = nn.inference_mode(murni.torch.with_state(model, state))
    store.save(tmp_path / "unet", trained)
    close(store.load(tmp_path / "unet", nn.inference_mode(model))(x), module.eval()(x))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_recurrent_layers_take_any_length(kind):
    module = kind(3, 4, num_layers=2, bidirectional=True).eval()
    agrees(module, convert(module, (torch.randn(5, 2, 3),)), torch.randn(7, 1, 3))


def test_transformer_with_masks():
    def example(batch, source, target):
        masks = {
            "tgt_mask": layers.Transformer.generate_square_subsequent_mask(target),
            "src_key_padding_mask": torch.arange(source) > torch.arange(batch)[:, None] + 1,
        }
        return (torch.randn(source, batch, 8), torch.randn(target, batch, 8)), masks

    with pytest.warns(UserWarning, match="nested"):
        module = layers.Transformer(8, 2, 1, 1, 16).eval()
    args, kwargs = example(3, 6, 2)
    agrees(module, convert(module, *example(2, 5, 4)), *args, **kwargs)


def test_dropout_takes_a_key_whichever_mode_was_converted():
    def forward(m, x):
        return m.drop(x) - x, F.dropout(x, 0.25, m.training), x + 1 if m.training else x.sin()

    x = torch.ones(40, 50)
    for is_training in (False, True):
        model = convert(Holder(forward, drop=layers.Dropout(0.5)).train(is_training), (x,))
        assert model.inference != is_training
        for found, expected in zip(nn.inference_mode(model)(x), (0 * x, x, x.sin())):
            close(found, expected)
        training = nn.inference_mode(model, False)
        first, second, third = training(x, key=random.key(0))
        assert set(np.unique(first)) == {-1, 1} and abs(np.mean(second == 0) - 0.25) < 0.05 and np.all(third == 2)
        assert abs(np.mean((first == -1) & (second == 0)) - 0.125) < 0.03  # Independent draws.
        with pytest.raises(ValueError, match="needs a key"):
            training(x)


def test_ties_frozen_weights_buffers_and_odd_names():
    shared = layers.Linear(4, 4)
    module = Holder(
        lambda m, x: m.head(getattr(m, "in")(m.steps[1](m.steps[0](m.embed(x)))) * m.scale + m.table + m.plain),
        embed=layers.Embedding(5, 4),
        steps=layers.ModuleList([shared, shared]),
        head=layers.Linear(4, 5),
        scale=layers.Buffer(torch.randn(4)),
        table=layers.Buffer(torch.randn(4), persistent=False),
        plain=torch.randn(4),
        **{"in": layers.Linear(4, 4).requires_grad_(False), "unused-'\n": layers.LayerNorm(3)},
    )
    module.head.weight, x = module.embed.weight, torch.tensor([[0, 4, 2]])
    model = convert(module, (x,))
    agrees(module, model, x)
    assert sorted(state_dict(model)) == sorted(module.state_dict())
    assert nn.parameter_count(model) == sum(p.numel() for p in module.parameters() if p.requires_grad)
    optimizer = optim.adamw(0.1, weight_decay=0.1)
    updates, _ = optimizer.update(murni.grad(lambda m: m(x).sum())(model), optimizer.init(model), model)
    after = state_dict(optim.apply_updates(model, updates))
    assert {name for name, x in module.state_dict().items() if x.equal(after[name])} >= {"in.weight", "scale"}
    assert after["head.weight"].equal(after["embed.weight"]) and not after["head.weight"].equal(module.head.weight)
    close(pickle.loads(pickle.dumps(model))(x), module(x))
    close(murni.vmap(model)(jnp.asarray(x)[None])[0], module(x))


class Doubling(layers.Module):
    def forward(self, x):
        x[:, 1:].mul_(2)


def in_place(m, x):
    y = x.clone()
    row, flipped, (left, right) = y[0], y.t(), y.chunk(2, 1)[0:1] * 2
    m.double_(y)
    flipped[1] += 1
    y.view(-1)[3] = 7
    y.permute(1, 0).diagonal().zero_()
    y[y > 1] = 0.5
    counts = torch.zeros(4, dtype=torch.int32)
    counts += torch.arange(4)
    z = torch.empty_like(x)
    z[:, ::2], z[:, 1::2] = x[:, :2].sin(), left.detach() + right.detach()
    return y, row * 1, counts, torch.relu_(z.unsqueeze_(0))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient * context.saved_tensors[0].cos(), None


class Negation(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=2):
        return x

    @staticmethod
    def setup_context(context, inputs, output):
        context.factor = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient, None


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return 5 * gradient


reverse, negate = Reversal.apply, Negation.apply


def at_bounds(m, x):
    y = x + (x.round() - x).detach()
    low, high = y.flip(0), y.flip(1)
    hinge = F.margin_ranking_loss(y, low, torch.ones_like(y), reduction="none")
    return y.clamp(-1, 0), y.clamp(low, high), y.clamp_min(low), y.clone().clamp_max_(0), y.fmax(high), hinge


def without_gradient(m, x):
    with torch.no_grad():
        target = m.linear(x).exp()
    return m.linear(x) * target + x.detach() * x


def unrecorded_writes(m, x):
    a, b, c, d = (m.linear(x + shift) for shift in range(4))
    a.data.clamp_(-0.1, 0.1)
    b.data = b.data.sign()
    c.detach()[:, 1:].mul_(3)
    with torch.no_grad():
        d[:, 0] = 3
        d.add_(x * 2)
    return a * a, b * x, c * c, d * d


def branches(m, x):
    y = torch.cond(x.sum() > 0, lambda x: m.linear(x).sin(), lambda x: x * x.shape[0], (x,))
    return y + torch.cond(x.sum() <= 0, lambda x: x + 1, lambda x: x.cos(), (x,))


def loop(m, x):
    start = torch.zeros((), dtype=torch.long), x.detach()
    return torch.while_loop(lambda i, y: y.abs().sum() < 100, lambda i, y: (i + 1, y * 2), start)


def dtypes(m, x):
    count = (x > 0).sum(1, keepdim=True)
    return x.double() * 0.1, count * 2**40 + 1, count / 3, x * count, (x * 3).long() // 2, x * x.max().item()


Pair = collections.namedtuple("Pair", "low high")
IDIOMS = {
    "in place": in_place,
    "autograd.Function": lambda m, x: Reversal.apply(m.linear(x), 3.0) * x,
    "a kept apply": lambda m, x: reverse(m.linear(x), 3.0) * negate(x) * x,
    "a function in place": lambda m, x: InPlace.apply(x + 1) * x,
    "slopes at bounds": at_bounds,
    ".data": lambda m, x: x * m.linear.bias.data + x.data,
    "no_grad": without_gradient,
    "writes that autograd does not see": unrecorded_writes,
    "cond": branches,
    "while_loop": loop,
    "dtypes": dtypes,
    "sizes": lambda m, x: (x.reshape(2 * len(x), -1)[len(x) // 2 :] / x.numel() ** 0.5, x[-1, None] * len(x)),
    "structures": lambda m, x: {"b": Pair(x.min(0), None), "a": [x + 1, 3]},
    "constants": lambda m, x: (
        x @ torch.tensor(np.arange(16.0).reshape(4, 4)).float() + torch.tensor([1.0, -np.inf, 2, 3]).exp()
    ),
    "decomposed": lambda m, x: torch.special.xlog1py(x, x * x) + F.softshrink(x) + F.cosine_similarity(x, x + 1).sum(),
    "ranks": lambda m, x: m.linear(x[0]) + m.linear(x[None, None]) + F.linear(x, m.linear.weight),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(name):
    module = Holder(IDIOMS[name], linear=layers.Linear(4, 4), double_=Doubling())
    model, x = convert(module, (torch.randn(3, 4),)), torch.randn(5, 4)
    agrees(module, model, x)
    expected = [y for y in torch.utils._pytree.tree_leaves(module(x)) if isinstance(y, torch.Tensor)]
    assert sorted(str(y.dtype) for y in murni.tree.leaves(model(x)) if isinstance(y, murni.Array)) == sorted(
        str(y.dtype).removeprefix("torch.") for y in expected
    )


def skips(m, x):
    kept = []
    for layer in m.down:
        x = layer(x).sin()
        kept.append(x)
        x = x * 2
    for layer in m.up:
        x = layer(x) * kept.pop()
    return x


def alternating(m, x):
    y = 2 * x
    for layer in reversed(m.down):
        x, y = y, x + layer(y)
    return x, y


def every_output(m, x):
    outputs = [x]
    for first, second in zip(m.down, m.up):
        outputs.append(second(first(outputs[-1])) + outputs[len(outputs) // 2])
    return outputs, torch.stack(outputs[1:])


@pytest.mark.parametrize(("function", "loops"), [(skips, 2), (alternating, 0), (every_output, 0)])
def test_loops_over_layers_keep_their_meaning(function, loops):
    lists = {name: layers.ModuleList(layers.Linear(4, 4) for _ in range(5)) for name in ("down", "up")}
    module, x = Holder(function, **lists), torch.randn(3, 4)
    model = convert(module, (x,))
    agrees(module, model, x)
    assert inspect.getsource(type(model).__call__).count("    for ") >= loops


def test_records_go_in_and_out():
    @dataclasses.dataclass
    class Result:
        total: torch.Tensor
        nothing: None = None

    class Net(layers.Module):
        def forward(self, pair, key, scale=2, *, state):
            return Result(pair.low * scale + pair.high + key["k"] + state), Pair(state, 1)

    x = torch.randn(2, 3)
    model = convert(Net(), (Pair(x, x), {"k": x}), {"state": x})
    result, pair = murni.jit(model)(Pair(x, 2 * x), {"k": 3 * x}, 2, state=4 * x)
    assert list(result) == ["total"] and result.nothing is None and result[0] is result["total"] and pair.high == 1
    close(result.total, 11 * x)
    with pytest.raises(murni.CheckError, match="scale is fixed at 2, but is 3"):
        murni.jit(model)(Pair(x, x), {"k": x}, 3, state=x)
    with pytest.raises(ValueError, match="scale must be 2, not 3"):
        model(Pair(x, x), {"k": x}, 3, state=x)


def test_buffers_that_change_are_state():
    def forward(m, x):
        m.count += 1
        m.mean = 0.5 * m.mean + 0.5 * x.mean(0).detach()
        return m.norm(x[None].transpose(1, 2)) + m.average(x).sum() + m.count * m.mean[0]

    module = Holder(
        forward,
        count=layers.Buffer(torch.tensor(0)),
        mean=layers.Buffer(torch.zeros(4)),
        norm=layers.InstanceNorm1d(4, track_running_stats=True),
        average=layers.BatchNorm1d(4, momentum=None),
    )
    model, state = nn.init_state(convert(module, (torch.randn(3, 4),)))
    assert module.count == 0
    for x in torch.randn(2, 3, 4):
        y, state = model(x, state=state)
        close(y, module(x))
    for name, tensor in state_dict(model, state).items():
        close(tensor, module.state_dict()[name])


def test_a_mode_that_does_not_trace_is_refused_when_called():
    module, x = Holder(lambda m, x: x * bool(x.sum() > 0) if m.training else x + 1).eval(), torch.ones(3)
    with torch.inference_mode():
        model = convert(module, (x,))
    close(model(x), x + 1)
    with pytest.raises(ValueError, match=r"inference mode, the only one that traces.*Control flow depends"):
        nn.inference_mode(model, False)(x)


def test_what_depends_on_strides_is_refused():
    with pytest.raises(murni.torch.UnsupportedOperatorError, match=r"as_strided.* permuted"):
        convert(Holder(lambda m, x: (x.T * 2).as_strided((2,), (1,))), (torch.ones(3, 4),))

    with pytest.raises(murni.torch.ConversionError, match="strides of the example"):
        convert(Holder(lambda m, x: x.as_strided((2,), (1,))), (torch.ones(4, 3)[:, 1:],))
    with pytest.raises(murni.torch.ConversionError, match="strides of the example"):
        convert(Holder(lambda m, x: x * x.stride(0)), (torch.ones(4, 3).T,))

    def forward(m, x):
        y = x + 1
        y[:, 1:].contiguous().zero_()  # A copy, except in a batch of one.
        return y

    module, x = Holder(forward), torch.ones(1, 4)
    close(convert(module, (x,))(x), module(x))
    with pytest.raises(ValueError, match="batch != 1"):
        convert(module, (torch.ones(3, 4),))(x)


def test_weights_that_the_other_mode_would_clip_stay_as_they_are():
    def forward(m, x):
        if m.training:
            m.weight.data.clamp_(-1, 1)
        return x * m.weight

    module = Holder(forward, weight=layers.Parameter(torch.tensor(5.0))).eval()
    assert convert(module, (torch.ones(3),))(np.ones(2)).tolist() == [5, 5] and module.weight == 5


def test_mixed_modes_and_a_norm_at_the_top():
    module, x = layers.Sequential(layers.BatchNorm1d(4).eval(), layers.BatchNorm1d(4)), torch.randn(3, 4)
    for part in (module, module[1]):
        agrees(part, convert(part, (x,)), 3 * x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_floating_types(dtype):
    module = layers.Sequential(layers.Linear(4, 4), layers.LayerNorm(4), layers.GELU()).to(dtype)
    x = torch.randn(3, 4, dtype=dtype)
    model = convert(module, (x,))
    assert verify(module, model, (x,), tolerance=8 * torch.finfo(dtype).eps, gradient_tolerance=0.1)
    assert state_dict(model)["0.weight"].equal(module[0].weight)
    assert model(x).dtype == model.layers[0].weight.dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_numbers_where_pytorch_does(dtype):
    def forward(m, x):
        wide = torch.tensor(1e5)
        products = x * -1e9, x / 1e5, x // 1e5, x * wide, x / wide, x / (x.shape[0] * 20000), x * x.float().sum().item()
        return *products, x + 7e4, 7e4 - x, x % 0.1, x > 1e5, x**1e-9, torch.lerp(x, 0 * x, 1e-9), x.add(x, alpha=0.1)

    module, x = Holder(forward), torch.tensor([0, 1e-5, 0.1, 1000, 30000, 60000, -9000], dtype=dtype)
    model = convert(module, (x,))
    for function in (model, murni.jit(model)):
        for found, expected in zip(function(x), module(x), strict=True):
            torch.testing.assert_close(to_tensor(found), expected, atol=0, rtol=torch.finfo(dtype).eps, equal_nan=True)


def test_distributions_keep_their_validation(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile turns it off.

    def forward(m, x):
        mean, scale, D = x[0], x[1], torch.distributions
        families = D.Normal(mean, scale), D.MultivariateNormal(mean, scale.diag() + 0.1), D.Gamma(scale, 2.0)
        counts = D.Geometric(scale.sigmoid()), D.Categorical(logits=mean)
        return [d.log_prob(x[2]) for d in families] + [d.log_prob(torch.arange(3)) for d in counts]

    module, x = Holder(forward), torch.rand(3, 3) + 0.5
    model = convert(module, (x,))
    agrees(module, model, x)
    for row in (1, 2):
        with pytest.raises(murni.CheckError, match="distribution"):
            model(x.index_fill(0, torch.tensor(row), -1))


def test_nearest_follows_the_kernel_that_the_memory_format_chooses():
    module = Holder(lambda m, x: [F.interpolate(y, scale_factor=2.004) for y in (x, x.permute(0, 3, 1, 2))])
    x = torch.randn(2, 70, 66, 4)
    for found, expected in zip(convert(module, (x,))(x), module(x)):
        close(found, expected)


def test_kernels_that_trust_their_offsets_see_only_the_example(capsys):
    bags = torch.library.custom_op(
        "murni_tests::bags",
        lambda x, ends: print(ends.tolist()) or x[ends - 1],
        mutates_args=(),
        schema="(Tensor x, Tensor ends) -> Tensor",
    )
    bags.register_fake(lambda x, ends: x.new_empty(ends.shape[0], x.shape[1]))
    murni.torch.register("murni_tests::bags", lambda x, ends: x[ends - 1])

    class Bags(layers.Module):
        def forward(self, table, ids, offsets):
            largest = F.embedding_bag(ids, table, offsets, mode="max", include_last_offset=True)
            return largest, bags(table, offsets[1:]) * (2 if len(ids) == 1 else 1)

    example = torch.randn(5, 2), torch.tensor([1, 3, 1]), torch.tensor([0, 1, 2, 3])
    model = convert(Bags(), example)
    assert set(capsys.readouterr().out.splitlines()) == {"[1, 2, 3]"}
    for found, expected in zip(model(*example), Bags()(*example)):
        close(found, expected)
    with pytest.raises(ValueError, match="!= 1"):
        model(example[0], example[1][:1], torch.tensor([0, 1, 1, 1]))


def test_sizes_that_the_code_decides_on_are_checked():
    def forward(m, x):
        return x * 2 if len(x) == 1 else x[:, :3] if x.shape[1] % 2 else x

    module = Holder(forward)
    model = convert(module, (torch.ones(2, 4),))
    assert model(np.ones((3, 6))).shape == (3, 6)
    for shape, message in [
        ((1, 4), "batch != 1"),
        ((2, 5), "length % 2"),
        ((4,), r"x must be float32\[batch, length\]"),
    ]:
        with pytest.raises(ValueError, match=rf"(?s){message}.*test_convert\.py"):
            model(np.ones(shape))
    with pytest.raises(TypeError, match="takes the arguments of its example, x, but"):
        model(np.ones((2, 4)), mask=np.ones(2))
    close(convert(module, (torch.ones(1, 4),))(np.ones((1, 4))), module(torch.ones(1, 4)))


for _name in ("first", "second"):
    torch.library.custom_op(
        f"murni_tests::{_name}", lambda x, n: x * n, mutates_args=(), schema="(Tensor x, int n) -> Tensor"
    ).register_fake(lambda x, n: torch.empty_like(x))


def test_unsupported_operators_are_listed_together_and_can_be_registered():
    inner = Holder(lambda m, x: torch.ops.murni_tests.first(x, 2))
    module = Holder(lambda m, x: torch.ops.murni_tests.second(m.inner(x), 3), inner=inner)
    with pytest.raises(murni.torch.UnsupportedOperatorError) as error:
        convert(module, (torch.ones(3),))
    assert error.match(r"murni_tests.first.default, in inner \(Holder\)\n.*test_convert.py:\d+: inner = Holder")
    assert error.match(r"murni_tests.second.default, in the top module.*\n.*test_convert.py:\d+: module = Holder")
    murni.torch.register("murni_tests::first", lambda x, n: x * n)
    murni.torch.register(torch.ops.murni_tests.second.default, lambda x, factor: x * factor)
    close(convert(module, (torch.ones(3),))(np.ones(5)), torch.full([5], 6.0))


@pytest.mark.parametrize("function", [lambda m, x: x if x.sum() > 0 else -x, lambda m, x: x if len(x[x > 0]) else -x])
def test_dependence_on_data_says_where_and_what_to_do(function):
    with pytest.raises(murni.torch.DataDependentError, match=r"(?s)inner \(Holder\).*test_convert.py:\d+.*torch.where"):
        convert(Holder(lambda m, x: m.inner(x), inner=Holder(function)), (torch.ones(3),))


def test_bad_examples():
    linear = layers.Linear(2, 2)
    with pytest.raises(murni.torch.ConversionError, match="Check that the module runs on the example"):
        convert(linear, (torch.ones(2, 3),))
    with pytest.raises(TypeError, match=r"does not fit Linear\.forward"):
        convert(linear, ())
    with pytest.raises(TypeError, match="Wrap it in one"):
        convert(torch.sin, (torch.ones(2),))
    assert not linear._forward_hooks and "training" not in vars(layers.Module)


def test_verify_names_the_first_to_drift():
    def block():
        return Holder(lambda m, x: x + m.act(m.linear(x)), linear=layers.Linear(4, 4), act=layers.Tanh())

    module, x = (
        Holder(lambda m, x: m.blocks(x), blocks=layers.Sequential(block(), block(), block())),
        torch.randn(2, 3, 4),
    )
    model = convert(module, (x,))
    report = verify(module, nn.modify(model, "blocks.1.linear.bias", lambda bias: bias + 0.01), (x,))
    assert not report and report.first_drift[:2] == ("blocks.1.linear", "output") and "blocks.1.linear" in str(report)
    straight_through = nn.replace(model, "blocks.1.act", lambda x: x + murni.lax.stop_gradient(jnp.tanh(x) - x))
    assert verify(module, straight_through, (x,)).first_drift[:2] == ("blocks.1.act", "gradient")
    assert verify(module, nn.freeze(model, "blocks.0.linear"), (x,)).first_drift[:2] == ("blocks.0.linear", "gradient")


def test_a_sharded_batch_has_the_statistics_of_the_whole():
    module, x = layers.Sequential(layers.Linear(4, 6), layers.BatchNorm1d(6)), torch.randn(8, 4)
    model, state = nn.init_state(convert(module, (x,)))
    with murni.make_mesh((len(murni.devices()),), ("data",)) as mesh:
        rows = murni.device_put(jnp.asarray(x), murni.NamedSharding(mesh, murni.P("data")))
        y, state = murni.jit(lambda model, x, state: model(x, state=state))(model, rows, state)
    close(y, module(x))
    close(state["layers.1"]["running_var"], module[1].running_var)
